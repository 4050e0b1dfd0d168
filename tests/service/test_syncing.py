"""How text passes between engines and replicas, in simulated time."""

import random

import msgspec
import pytest

from starsd_vllm.client import local_log, log_sync
from starsd_vllm.memory import scope_logs
from starsd_vllm.protocol import chunks, codec
from starsd_vllm.protocol.chunks import Chunk, write_batch
from starsd_vllm.protocol.messages import MAX_HISTORY_LEN, Refusal, Sync
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import pack, unpack
from starsd_vllm.service import log_sync as service_log_sync
from tests.service.test_caps import replies_to
from tests.service.test_memory import TEXT, kept_text, recalls, scoped
from tests.service.test_pause import order
from tests.support.simulation import World


@pytest.fixture
def small_batches(monkeypatch):
    for module in (log_sync, service_log_sync):
        monkeypatch.setattr(module, "FULL_BATCH_BYTES", chunks.OVERHEAD_BYTES + 500)


def write(engine, first, count):
    """Answers of 40 tokens, of which none is said twice."""
    for start in range(first, first + 40 * count, 40):
        engine.answer(range(start, start + 40), prompt=[], k=0)
        engine.tend()
    return list(range(first, first + 40 * count))


def idle(engines, seconds):
    """As their `IdlePoller`s do."""
    end = engines[0].world.now + seconds
    while engines[0].world.now < end:
        engines[0].sleep(0.002 if any([each.tend() for each in engines]) else 0.5)  # noqa: C419


def indexed(engine):
    records, _ = engine.local_log.indexer.index._text
    return sorted(token for token in (records & 0xFFFFF).tolist() if token)


def logged(engine):
    text = engine.local_log.log.oldest_first()
    return sorted(token for each in text for token in unpack(each.tokens)[each.num_leading :])


def test_an_answer_in_flight_drafts_on_another_engine_two_steps_later():
    world = World(memory_only=True)
    writer = scoped(world)
    reader = scoped(world)
    writer.open("a", [1, 2, 3])
    reader.open("b", TEXT[:1])
    writer.say("a", TEXT[:5])
    drafts = []
    for _ in range(2):
        world.sleep(0.01)
        drafts.append(reader.say("b", []))
    assert drafts == [[], TEXT[1:5]]
    assert (world.core.device.num_sessions, world.core.memory.scope_logs[1].indexers) == (0, {})
    assert reader.counters.wait_seconds == 0


def test_a_new_engine_reads_the_newest_text_first_and_as_much_as_it_holds(small_batches):
    text = write(scoped(world := World(memory_only=True)), 1000, 50)
    idle([engine := scoped(world), small := scoped(world, memory_tokens=400)], 1)
    assert logged(engine) == indexed(engine) == text
    assert logged(small) == text[-400:]
    assert set(text[-360:]) <= set(indexed(small))


@pytest.mark.parametrize("how", ["new", "restarted", "restored", "only one engine's"])
def test_a_replica_catches_up_within_10_s_and_nothing_is_entered_twice(how, small_batches):
    first, second = worlds = [World(memory_only=True) for _ in range(2)]
    engines = [scoped(*worlds, seed=seed) for seed in range(3)]
    if how in ("new", "only one engine's"):
        for engine in engines:
            engine.network.listed = {"sim-0": (first,)}
    text = write(engines[0], 1000, 20)
    idle(engines, 1)
    saved = second.core.memory.contents()
    second.paused = True
    text += write(engines[1], 5000, 20)
    idle(engines, 5)
    second.restart()
    second.paused = False
    if how == "restored":
        second.core.memory.restore(saved, second.now)
    for engine in engines[how == "only one engine's" :]:
        engine.network.listed = engine.network.listed_once
    text += write(engines[0], 9000, 5)
    idle(engines, 9.5)
    assert [world.core.memory.num_tokens for world in worlds] == [len(text)] * 2
    assert [indexed(engine) for engine in engines] == [text] * 3


def test_full_replicas_and_engines_stop_offering_each_other_what_they_cannot_keep(small_batches):
    worlds = [World(memory_only=True, memory_tokens=size) for size in (300, 3000)]
    write(engine := scoped(*worlds, memory_tokens=1000), 1000, 60)
    idle([engine], 20)
    before = engine.wire.bytes_sent
    changes = [world.core.memory.num_tokens for world in worlds]
    idle([engine], 20)
    assert sum(r.link.transport.bytes_sent for r in engine.pool.replicas) - 2 * before < 25_000
    assert [world.core.memory.num_tokens for world in worlds] == changes


def test_an_answer_that_has_outlasted_its_place_in_the_log_is_still_entered_once():
    worlds = [World(memory_only=True) for _ in range(2)]
    writer = scoped(*worlds)
    reader = scoped(*worlds, memory_tokens=400, seed=1)
    writer.open("long", [1])
    writer.sleep(2)
    write(writer, 1000, 12)
    idle([reader], 1)
    writer.say("long", TEXT)
    idle([reader], 1)
    assert [token for token in indexed(reader) if token < 1000] == TEXT


def test_a_step_publishes_and_takes_in_only_so_much_and_the_rest_follows(monkeypatch):
    monkeypatch.setattr(log_sync, "STEP_BYTES", 1)
    world = World(memory_only=True)
    count = 3 * local_log.STEP_CHUNKS
    writer = scoped(world)
    reader = scoped(world)
    for tag in range(count):
        writer.open(tag, [1])
    sizes = []
    for new in ([7, 8], [], []):
        writer.say_each(dict.fromkeys(range(count), new))
        world.sleep(0.5)
        sizes.append(world.core.memory.num_tokens)
    for _ in range(4):
        reader.say_each({})
        world.sleep(0.01)
        sizes.append(reader.local_log.log.num_tokens)
    assert sizes == [2 * local_log.STEP_CHUNKS * n for n in (1, 2, 3, 0, 1, 2, 3)]


def test_in_a_large_fleet_an_engine_sends_fewer_and_longer_chunks():
    engine = scoped(world := World(memory_only=True))
    others = [scoped(world) for _ in range(100)]
    engine.catch_up()
    engine.open("a", [1])
    cursor = world.core.memory.scope_logs[1].journal.cursor
    for token in range(1000, 1100):
        engine.say("a", [token])
        world.sleep(0.01)
    idle([engine], 1)
    assert 8 < world.core.memory.scope_logs[1].journal.cursor - cursor < 14
    assert world.core.memory.num_tokens == 100
    assert recalls(others[0], list(range(1000, 1100)))


def test_an_engine_that_reads_nothing_costs_the_service_nothing(monkeypatch):
    monkeypatch.setattr(scope_logs, "MAX_BYTES", 2000)
    world = World(memory_only=True)
    writer = scoped(world)
    dead = scoped(world)
    write(writer, 1000, 50)
    assert not dead.wire.down
    assert sum(map(len, world.core.memory.scope_logs[1].journal.read(-1, 0, 1 << 20))) <= 2000


def good(**changes):
    return msgspec.structs.replace(Chunk(1, 0, 0, pack([5, 6]), 1.0, Owner()), **changes)


@pytest.mark.parametrize(
    "batch",
    [
        b"\xc1",
        write_batch([good()])[:-1],
        write_batch([good()], float("nan")),
        *(
            write_batch([good(answer=2), good(**changes)])
            for changes in (
                {"tokens": b"12345"},
                {"num_leading": 2},
                {"num_leading": 17, "tokens": pack(range(20))},
                {"tokens": pack(range(chunks.MAX_CHUNK_TOKENS + 1))},
                {"start": MAX_HISTORY_LEN},
                {"time": float("inf")},
                {"owner": Owner(salt=bytes(11))},
            )
        ),
    ],
)
@pytest.mark.parametrize("field", ["live", "backlog"])
def test_a_malformed_batch_is_refused_whole(batch, field):
    engine = scoped(world := World(memory_only=True))
    [reply] = replies_to(engine, Sync(1, b"", **{field: batch}))
    assert (type(reply), reply.code, kept_text(world)) == (Refusal, "protocol", [])
    assert not world.core.memory.scope_logs[1].journal.cursor


def test_no_id_beyond_the_vocabulary_is_drafted_and_no_time_lies_ahead():
    engine = scoped(world := World(memory_only=True, memory_max_age=30), vocab_size=1000)
    text = pack([*TEXT[:22], 1000, 5])
    message = Sync(0, b"", write_batch([good(tokens=text, time=1e11)]))
    world.core.receive(engine.wire.peer, "", [codec.encode(message)], world.now)
    engine.catch_up()
    assert engine.answer([], TEXT[:20]) == TEXT[20:22]
    idle([engine], 31)
    assert (kept_text(world), logged(engine)) == ([], [])


@pytest.mark.parametrize("seed", range(3))
def test_no_text_gets_younger_on_its_way_between_clocks(seed):
    rng = random.Random(seed)
    worlds = [World(memory_only=True) for _ in range(2)]
    for world in worlds:
        world.core.memory.offset_s = rng.uniform(1e9, 2e9)
    writer = scoped(worlds[0], delay_s=0.01)
    relay = scoped(*worlds, delay_s=0.02)
    began_at = worlds[0].now
    writer.answer(TEXT)
    idle([relay, writer], 12)
    [chunk] = scoped(worlds[1], delay_s=0.003).local_log.log.oldest_first()
    assert began_at - 2 < chunk.time <= began_at + 1e-6


def test_a_pause_takes_the_fleets_text_out_of_an_engine_until_it_resumes():
    scoped(world := World(memory_only=True)).answer(TEXT)
    engine = scoped(world)
    found = []
    for paused in (True, False):
        order(world, paused)
        idle([engine], 1)
        found.append(engine.answer([], TEXT[:20]))
    assert found == [[], TEXT[20:24]]
