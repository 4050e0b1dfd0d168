"""The log, and what keeps an index filled with it, against plain sets of tokens."""

import math
import random
import tracemalloc

import pytest

from starsd_vllm.memory import log as indexing
from starsd_vllm.memory.log import Indexer, Log
from starsd_vllm.memory.options import MemoryOptions
from starsd_vllm.memory.scope_logs import JOURNAL_RETAINED_S, Journal, Memory
from starsd_vllm.memory.scopes import Key
from starsd_vllm.protocol.chunks import Chunk, read_batch, take, write_batch
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import pack, unpack

OWNERS = [Owner(), Owner(narrowed=b"x")]


def chunk_of(answer, start, end, owner=None):
    """A token tells its answer and its place there, and an answer's id is its time."""
    first = max(start - 16, 0)
    tokens = pack(range(10_000 * answer + first, 10_000 * answer + end))
    return Chunk(answer, start, start - first, tokens, answer, owner or OWNERS[answer % 2])


def tokens_of(chunks):
    for chunk in (chunks := list(chunks)):
        assert chunk == chunk_of(chunk.answer, chunk.start, chunk.end, chunk.owner)
    return [token for chunk in chunks for token in unpack(chunk.tokens)[chunk.num_leading :]]


def any_chunk(rng):
    start = rng.randrange(60)
    return chunk_of(rng.randrange(20), start, start + rng.randint(1, 20))


@pytest.mark.parametrize("seed", range(10))
def test_it_has_each_token_once_whatever_comes_and_goes(seed):
    rng = random.Random(seed)
    log = Log()
    held = set()
    for _ in range(200):
        chunks = [any_chunk(rng) for _ in range(3)]
        assert sorted(tokens_of(log.add(chunks))) == sorted(set(tokens_of(chunks)) - held)
        held |= set(tokens_of(chunks))
        count = rng.randrange(60)
        parity = rng.randrange(2)
        own = sorted(token for token in held if token // 10_000 % 2 == parity)
        action = rng.randrange(20)
        if action == 0:
            log.trim(count)
            held = set(sorted(held)[count:])
        elif action == 1 and own:
            log.trim(count, OWNERS[parity])
            held -= set(own[:count])
        elif action == 2:
            log.expire(count / 10)
            held = {token for token in held if token // 10_000 >= count / 10}
        elif action == 3:
            log.erase({OWNERS[parity]: count / 10, OWNERS[1 - parity]: -math.inf}.get)
            held -= {token for token in own if token // 10_000 < count / 10}
        assert tokens_of(log.oldest_first()) == sorted(held)
        assert log.num_tokens == sum(part.num_tokens for part in log.parts.values()) == len(held)


@pytest.mark.parametrize("seed", range(5))
def test_pages_give_all_of_it_once_though_answers_grow_meanwhile(seed):
    rng = random.Random(seed)
    log = Log()
    log.add(any_chunk(rng) for _ in range(50))
    before = set(tokens_of(log.oldest_first()))
    found = []
    position = None
    while position or not found:
        chunks, position = take(log.newest_first(position), rng.randint(1, 900))
        found += tokens_of(read_batch(write_batch(chunks, 5), 5, -math.inf, math.inf))
        log.add([any_chunk(rng)])
    assert len(set(found)) == len(found)
    assert set(found) >= before
    assert [t // 10_000 for t in found] == sorted((t // 10_000 for t in found), reverse=True)


def test_an_answers_id_cannot_add_to_another_owners_text():
    (log := Log()).add([chunk_of(2, 0, 5)])
    assert not log.add([chunk_of(2, 5, 9, OWNERS[1])])


class Listed:
    """An `Index` that lists what it is given."""

    def __init__(self):
        self.free_space = 1 << 20
        self.clear(64)

    def add(self, chunks):
        assert sum(chunk.size for chunk in chunks) <= self.free_space
        self.tokens += tokens_of(chunks)

    def expire(self, horizon):
        self.tokens = [token for token in self.tokens if token // 10_000 >= horizon]

    def clear(self, capacity):
        self.capacity = capacity
        self.tokens = []


@pytest.mark.parametrize("seed", range(10))
def test_an_index_gets_each_token_once_as_it_grows_stalls_and_starts_again(seed, monkeypatch):
    monkeypatch.setattr(indexing, "MAX_WAITING_CHUNKS", 8)
    rng = random.Random(seed)
    log = Log()
    index = Listed()
    horizon = 0
    indexer = Indexer(log, index, 4096)
    for _ in range(150):
        indexer.add(log.add(c for c in (any_chunk(rng), any_chunk(rng)) if c.time >= horizon))
        index.free_space = rng.choice([0, 0, 1030, 1 << 20])
        indexer.work(rng.randint(1, 200))
        if rng.random() < 0.05:
            indexer.rebuild()
        if rng.random() < 0.03:
            log.expire(horizon := horizon + 1)
            indexer.expire(horizon)
        assert len(set(index.tokens)) == len(index.tokens)
    index.free_space = 1 << 20
    while indexer.work(100) or indexer.has_work:
        pass
    assert sorted(index.tokens) == tokens_of(log.oldest_first())
    assert log.num_tokens <= index.capacity <= 4 * log.num_tokens


def test_a_journal_gives_a_reader_all_of_a_few_engines_and_soon_forgets():
    journal = Journal()
    for time in range(3):
        for origin in range(8):
            journal.add(origin, bytes([origin, time]), oldest=origin, time=time)
    assert journal.read(0, 8, 8) == [bytes([o, time]) for time in (1, 2) for o in (1, 2)]
    journal.expire(horizon=6, time=JOURNAL_RETAINED_S + 1.5)
    assert journal.read(0, 0, 99) == [bytes([6, 2]), bytes([7, 2])]


@pytest.mark.parametrize("seed", range(3))
def test_tenants_share_equally_and_then_their_scopes_and_then_those_within(seed):
    rng = random.Random(seed)
    memory = Memory(MemoryOptions(memory_tokens=12_000))
    shares = {Key("alone", b"", b"a"): 6000, Key("crowd", b"", b"a"): 3000}
    shares |= {Key("crowd", b"", b"b", narrowed=name): 1000 for name in (b"", b"one", b"two")}

    def sizes():
        texts = dict(memory.contents().texts)
        return {key: sum(chunk.size for chunk in texts.get(key, ())) for key in shares}

    for answer in range(150):
        before = sizes()
        busy = rng.choice(list(shares))
        memory.add(memory.join(busy.outer), [chunk_of(answer, 0, 500, busy.owner)])
        assert sum(sizes().values()) == memory.num_tokens <= 12_000
        for key in shares.keys() - {busy}:
            assert sizes()[key] >= min(before[key], shares[key])
    assert all(sizes()[key] > 0.8 * share for key, share in shares.items())


@pytest.mark.slow
@pytest.mark.parametrize(("answer_len", "num_owners"), [(2, 1), (3, 1000), (16, 1), (400, 1)])
def test_a_token_of_the_capacity_takes_under_60_bytes(answer_len, num_owners):
    capacity = 1 << 18
    owners = [Owner(narrowed=n.to_bytes(10)) for n in range(num_owners)]
    memory = Memory(MemoryOptions(memory_tokens=capacity))
    tokens = range(8 + answer_len)
    scope = memory.join(Key("", b"", b""))
    tracemalloc.start()
    for first in range(0, 2 * capacity // max(answer_len, 16), 128):
        numbers = range(first, first + 128)
        batch = [Chunk(n << 40, 0, 8, pack(tokens), n, owners[n % num_owners]) for n in numbers]
        memory.add(scope, read_batch(write_batch(batch), 0, 0, 1e9))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 60 * capacity
    assert memory.num_tokens > 0.95 * capacity * min(answer_len / 16, 1)
