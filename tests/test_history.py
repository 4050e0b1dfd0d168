import random

from hypothesis import given
from hypothesis import strategies as st

from starsd_vllm.client.history import LONG_MATCH, SHORT_MATCHES, History
from starsd_vllm.protocol.tokens import pack, unpack

# The bytes of these ids also match at offsets that are not whole tokens.
tokens = st.lists(st.sampled_from([0, 1, 256, 65536]), max_size=100)


def by_search(history, length, k):
    for end in range(len(history) - 1, length - 1, -1):
        if history[end - length : end] == history[-length:]:
            return (history[end:] * k)[:k]
    return []


@given(tokens, st.integers(1, 8))
def test_matches_equal_a_plain_search(history, k):
    subject = History(pack(history))
    assert unpack(subject.long_match(k)) == by_search(history, LONG_MATCH, k)
    found = (by_search(history, min(length, len(history)), k) for length in SHORT_MATCHES)
    assert unpack(subject.short_match(k)) == next(filter(None, found), [])


def test_the_index_finds_nearly_all_repeats_as_the_history_grows_and_invents_none():
    rng = random.Random(0)
    history, subject = [], History(b"")
    found = expected = 0
    while len(history) < 5000:
        start = rng.randrange(len(history) + 1)
        new = history[start : start + 7] if rng.random() < 0.3 else rng.sample(range(50_000), 3)
        history += new
        subject.data += pack(new)
        match, reference = unpack(subject.long_match(4)), by_search(history, LONG_MATCH, 4)
        assert match in ([], reference)
        found, expected = found + bool(match), expected + bool(reference)
    assert expected > 200
    assert found > 0.8 * expected


def test_a_repeat_is_found_a_hundred_thousand_tokens_back():
    history = History(pack([*range(100_000), *range(500, 506)]))
    assert unpack(history.long_match(3)) == [506, 507, 508]
