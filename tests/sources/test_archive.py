"""Memory's text and counts, against a count of the text that it says it has."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from starsd_vllm.protocol.scopes import CONTEXT_LEN
from starsd_vllm.protocol.tokens import pack, unpack
from starsd_vllm.sources.ledger import NO_TOKEN
from starsd_vllm.sources.memory.archive import Archive, Piece
from starsd_vllm.sources.memory.contexts import LENGTHS, hash_contexts
from starsd_vllm.memory.scopes import Key, Scopes


class Shelf:
    def __init__(self, capacity):
        self.scopes, self.time = Scopes(), 0
        self.archive = Archive(self.scopes, capacity)

    def scope(self, name, tenant="", narrowed=b""):
        return self.scopes.hold(self.scopes.add(Key(tenant, b"", name, narrowed=narrowed)))

    def add(self, scope, text):
        """Return it after its lead-in."""
        text, self.time = [NO_TOKEN] * CONTEXT_LEN + list(text), self.time + 1
        self.archive.add(scope, [Piece(self.time, self.archive.new_stamp(scope), pack(text))])
        self.archive.settle()
        self.archive.make_room(file_all=None)
        return text

    def size(self, scope):
        return sum(map(len, self.archive.pieces.get(scope, ())))

    def look_up(self, scope, texts):
        """[followers, counts, totals][length][place]"""
        tails = [text[end - CONTEXT_LEN : end] for text, end in places(texts)]
        hashes = hash_contexts(np.array(tails).T)
        return self.archive.counts.look_up(np.full(len(tails), scope), hashes)

    def found(self, scope, texts):
        """The part of their tokens that the longest context predicts."""
        followers, counts, _ = self.look_up(scope, texts)
        said = [text[end] for text, end in places(texts)]
        return np.mean((followers[-1] == said) & (counts[-1] > 0))


def places(texts):
    return [(text, end) for text in texts for end in range(CONTEXT_LEN, len(text))]


def noise(rng, count):
    return rng.choices(range(50_000), k=count)


@pytest.mark.parametrize("seed", range(3))
def test_a_context_names_the_follower_that_most_answers_gave_it(seed):
    rng, shelf, counted = random.Random(seed), Shelf(1 << 20), defaultdict(Counter)
    scope = shelf.scope(b"a")
    shelf.add(scope, [9] * 4000)  # so that the table has room to spare
    texts = [shelf.add(scope, rng.choices(range(3), k=12)) for _ in range(20)]
    for text in texts:
        pairs = {(*text[end - n : end + 1],) for _, end in places([text]) for n in LENGTHS}
        for *context, follower in pairs:
            counted[*context][follower] += 1
    followers, counts, totals = shelf.look_up(scope, texts)
    is_right = [
        (counts[row, column], totals[row, column]) == (max(true.values()), true.total())
        and true[followers[row, column]] == max(true.values())
        for row, n in enumerate(LENGTHS)
        for column, (text, end) in enumerate(places(texts))
        if NO_TOKEN not in (context := text[end - n : end]) and (true := counted[*context])
    ]
    assert np.mean(is_right) > 0.97  # contexts that share a bucket may push each other out


@pytest.mark.parametrize("seed", range(3))
def test_the_oldest_text_goes_first_and_takes_its_counts_with_it(seed):
    rng, shelf = random.Random(seed), Shelf(6000)
    scope = shelf.scope(b"a")
    texts = [shelf.add(scope, noise(rng, rng.randint(1, 400))) for _ in range(100)]
    kept = [t for piece in shelf.archive.pieces[scope] for t in unpack(piece.tokens)[CONTEXT_LEN:]]
    assert 5900 < len(kept) == shelf.archive.num_tokens <= 6000
    assert kept == [token for text in texts for token in text[CONTEXT_LEN:]][-len(kept) :]
    assert shelf.found(scope, texts[:50]) == 0
    assert shelf.found(scope, texts[-20:]) > 0.6  # text that never repeats overfills a table


def test_text_that_is_said_again_outlives_its_first_saying():
    rng, shelf = random.Random(0), Shelf(1 << 20)
    scope, twice = shelf.scope(b"a"), noise(rng, 50)
    again, once = shelf.add(scope, twice), shelf.add(scope, noise(rng, 50))
    shelf.add(scope, twice)
    shelf.archive.expire(before=shelf.time, max_tokens=1000)
    assert (shelf.size(scope), shelf.found(scope, [once])) == (50, 0)
    assert shelf.found(scope, [again]) > 0.9


def test_a_table_keeps_its_entries_as_it_grows_and_shrinks():
    rng, shelf = random.Random(0), Shelf(1 << 20)
    scope = shelf.scope(b"a")
    text = shelf.add(scope, noise(rng, 100))
    for num_tokens in (50_000, 3000, 9000, 100):
        shelf.archive.counts.fit(scope, num_tokens)
        assert shelf.found(scope, [text]) > 0.95


def test_an_erased_scopes_pages_show_nothing_to_the_next_one():
    shelf = Shelf(1 << 20)
    text = shelf.add(first := shelf.scope(b"a"), range(2000))
    assert shelf.archive.clear(first) == 2000
    shelf.add(second := shelf.scope(b"b"), [5000] * 2000)
    assert shelf.found(second, [text]) == shelf.found(first, [text]) == 0


@pytest.mark.parametrize("seed", range(3))
def test_tenants_share_equally_and_then_their_scopes_and_then_those_within(seed):
    rng, shelf = random.Random(seed), Shelf(12_000)
    shares = {
        shelf.scope(b"a", "alone"): 6000,
        shelf.scope(b"a", "crowd"): 3000,
        shelf.scope(b"b", "crowd"): 1000,
        shelf.scope(b"b", "crowd", b"one"): 1000,
        shelf.scope(b"b", "crowd", b"two"): 1000,
    }
    for _ in range(150):
        before = {scope: shelf.size(scope) for scope in shares}
        shelf.add(busy := rng.choice(list(shares)), noise(rng, 500))
        assert shelf.archive.num_tokens <= 12_000
        for scope in shares.keys() - {busy}:
            assert shelf.size(scope) >= min(before[scope], shares[scope])
    assert all(shelf.size(scope) > 0.8 * share for scope, share in shares.items())
