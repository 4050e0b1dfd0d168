"""The host's form of the drafter. tests/mailbox/test_kernels.py holds the device's equal to it."""

import random

import numpy as np
import pytest

from starsd_vllm.drafting import device, host
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.index import LONG_MATCH, SWEEP_S, Labels
from starsd_vllm.drafting.loops import ENTERED
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, pack, unpack
from tests.support.toy import CHANCES

PLAIN = Owner()
TEXT = list(range(100, 140))
# The last 32 tokens were once followed by a 7. Since then, the last 18 have often led to a 9.
ENUMERATION = [*TEXT[:32], 7, *[*TEXT[14:32], 9] * 8, *TEXT[:32]]
OWNERS = [
    Owner(adapter, narrowed, salt)
    for adapter in (b"", b"lora")
    for narrowed in (b"", b"x", b"y")
    for salt in (b"", b"s", b"t")
]


def answers_of(texts, capacity=4096, owner=PLAIN, time=0):
    answers = AnswerIndex(capacity, Labels(0, b"key"))
    answers.add([Chunk(0, 0, 0, pack(text), time, owner) for text in texts])
    return answers


def draft(history, answers=None, owner=PLAIN, k=4, guess=None, vocab_size=1000, ngram=True):
    drafter = Drafter(vocab_size)
    slot = drafter.open(pack(history), ngram, answers, owner)
    guesses = [(pack(guess[0]), bytes(guess[1]))] if guess else ()
    [(tokens, confidences, origin)] = drafter.draft([slot], k, guesses)
    return unpack(tokens), list(confidences), origin


def may_read(reader, writer):
    wider = {Owner(reader.adapter), reader._replace(salt=b""), reader}
    return writer in wider


@pytest.mark.parametrize("capacity", [3, 16, 100, 5000])
@pytest.mark.parametrize("seed", range(4))
def test_no_draft_or_confidence_reveals_another_owners_text(seed, capacity):
    """All say much the same, so a reader's contexts are those of text that it may not read."""
    rng = random.Random(seed)
    answers = AnswerIndex(capacity, Labels(0, bytes([seed])))
    owners = [None]
    phrases = [rng.choices(range(6), k=rng.randint(2, 9)) for _ in range(6)]
    num_drafted = 0
    for _ in range(150):
        writer = rng.choice(OWNERS)
        text = rng.choice(phrases) + rng.choice(phrases)
        answers.add([Chunk(0, 0, 0, pack(text), 0, writer)])
        owners += [writer] * len(text)
        reader = rng.choice([writer, *OWNERS[:9]])
        history = text[: rng.randint(1, len(text))]
        found = draft(history, answers, reader, ngram=False)

        records, _ = answers._text
        kept = records.copy()
        places = range(max(len(owners) - capacity, 1), len(owners))
        secret = [place % capacity for place in places if not may_read(reader, owners[place])]
        records[secret] = [rng.choice([0, rng.getrandbits(63), kept[at] ^ 1]) for at in secret]
        assert draft(history, answers, reader, ngram=False) == found
        records[:] = kept
        num_drafted += bool(found[0])
    assert num_drafted > 0 or capacity < 10


@pytest.mark.parametrize("writer", OWNERS)
def test_even_a_record_that_fits_by_chance_needs_its_owners_label(writer):
    answers = answers_of([TEXT], owner=writer)
    assert [r for r in OWNERS if draft(TEXT[:20], answers, r)[0]] == [
        reader for reader in OWNERS if may_read(reader, writer)
    ]
    answers._text[1][:] ^= 1 << 40
    assert not draft(TEXT[:20], answers, writer)[0]


def test_a_longer_match_outvotes_a_later_one_and_many_outvote_one():
    assert draft([*TEXT, 7, TEXT[19], 9, *TEXT[:20]])[0] == TEXT[20:24]
    split, agreed = (
        draft([1, 2], answers_of([[0, 1, 2, 3]] * 6 + [[0, 1, 2, last]]), k=1) for last in (4, 3)
    )
    assert (split[0], agreed[0], 0 < split[1][0] < agreed[1][0]) == ([3], [3], True)


def test_an_enumeration_goes_on_from_its_long_match_however_many_short_ones_are_later():
    assert draft(ENUMERATION, k=1)[0] == [7]
    assert draft([*ENUMERATION[:-32], 0, *ENUMERATION[-31:]], k=1)[0] == [9]


def test_a_draft_ends_with_its_answer_and_at_an_id_beyond_the_vocabulary():
    assert draft(TEXT[:38], answers_of([TEXT, [7, 8, 9]]))[0] == TEXT[38:]
    for beyond in (1000, NO_TOKEN, 2**32 - 1):
        text = [*TEXT[:22], beyond, 5]
        assert draft(TEXT[:20], answers_of([text]))[0] == draft(text + TEXT[:20])[0] == TEXT[20:22]
        assert draft([1], guess=([2, beyond, 3], [255] * 3))[0] == [2]


@pytest.mark.parametrize(
    ("guess", "confidences", "expected"),
    [
        ([120, 121], [9, 9], TEXT[20:24]),  # it goes on past the guess
        ([9, 9], [200, 200], [9, 9]),
        ([9, 9], [40, 200], TEXT[20:24]),
        ([120, 9, 9], [200, 40, 200], TEXT[20:24]),
    ],
)
def test_a_guess_stands_unless_the_index_is_much_surer(guess, confidences, expected):
    assert draft(TEXT + TEXT[:20], guess=(guess, confidences))[0] == expected


def test_a_repeat_is_found_a_hundred_thousand_tokens_back_however_the_history_came():
    history = [*range(100_000), *range(500, 509)]
    drafter = Drafter(1 << 17)
    slot = drafter.open(b"", True, None, PLAIN)
    for start in range(0, len(history), 777):
        drafter.append([slot], [pack(history[start : start + 777])])
    [(tokens, _, _)] = drafter.draft([slot], 3)
    assert unpack(tokens) == draft(history, k=3, vocab_size=1 << 17)[0] == [509, 510, 511]


def test_old_text_stops_voting_at_once_and_is_soon_erased():
    answers = answers_of([TEXT], time=10)
    answers.add([Chunk(0, 0, 0, pack(later := list(range(300, 340))), 20, PLAIN)])
    answers.expire(9)
    assert draft(TEXT[:20], answers)[0]
    answers.expire(10.01)
    assert not draft(TEXT[:20], answers)[0]
    for horizon in np.arange(10.1, 10.3 + SWEEP_S, 0.03):
        answers.expire(horizon)
    assert set((answers._text[0] & NO_TOKEN).tolist()) == {0, *later}


def test_places_start_again_before_they_would_overflow(monkeypatch):
    monkeypatch.setattr(host, "MAX_POSITIONS", 1000)
    answers = answers_of([], capacity=256)
    for first in range(0, 4000, 40):
        answers.add([Chunk(0, 0, 0, pack(range(first, first + 40)), 0, PLAIN)])
        history = range(max(first - 30, 0), max(first - 10, 20))
        assert draft(history, answers, k=1, vocab_size=4000)[0] == [history.stop]
    assert answers.words[ENTERED] < 1100


@pytest.mark.parametrize(
    ("probs", "num_matched", "winner"),
    [(CHANCES, 0, 10), ([1] + [0] * 7, 2, 10), (CHANCES, 20, 120), ([np.nan] * 8, 20, 120)],
)
def test_in_a_models_pass_only_a_good_match_overrules_it(probs, num_matched, winner):
    drafter = Drafter(1000)
    history = [*range(900, 932), *TEXT[20 - num_matched : 20]]
    slot = drafter.open(pack(history), True, answers_of([TEXT]), PLAIN)
    ids = np.arange(10, 18, dtype=np.int32)[None].copy()
    mixed = np.array([probs], np.float32)
    drafter.blend(np.array([slot]), np.array(history[-LONG_MATCH:])[:, None].copy(), ids, mixed)
    assert (ids[0, 0], 0 < mixed[0, 0] <= mixed.sum() <= 1.001) == (winner, True)


@pytest.mark.parametrize("seed", range(5))
def test_no_two_histories_share_a_devices_room_and_all_of_it_comes_back(seed, monkeypatch):
    monkeypatch.setattr(device, "RESERVED_TOKENS", 1 << 13)
    monkeypatch.setattr(device, "SHARED_TOKENS", 1 << 16)
    rng = random.Random(seed)
    ours = device.BuddyAllocator(7, 1 << 20)
    for _ in range(300):
        slot = rng.randrange(7)
        ours.free(slot) if rng.random() < 0.4 else ours.fit(slot, 2 ** rng.randint(8, 15))
        bounds = [
            at
            for start, size in sorted(map(ours.block_of, range(7)))
            for at in (start, start + size)
        ]
        assert [*bounds, ours.size] == sorted([*bounds, ours.size])
    for slot in range(7):
        ours.free(slot)
    assert (ours.fit(0, 1 << 20), ours.block_of(0)) == (True, (0, 1 << 16))
