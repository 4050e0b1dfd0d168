"""One engine and several replicas, in memory."""

import logging
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import toy
from tests.support.simulation import EXACT, Engine, World

SYSTEM_PROMPT = list(range(100))


def fleet(size=3, engine=EXACT, **options):
    worlds = [World(model={"num_slots": 1024, "check": False}, **options) for _ in range(size)]
    return worlds, Engine(*worlds, **engine)


def homes(engine):
    return {
        tag: engine.network.listed_once[session.replica_label][0]
        for tag, session in engine.sessions.items()
    }


def open_chats(engine, count):
    for tag in range(count):
        engine.open(tag, SYSTEM_PROMPT + engine.rng.sample(range(1000), 10), num_cached=100)


def test_a_shared_system_prompt_does_not_send_everyone_to_one_replica():
    worlds, engine = fleet()
    engine.open("bare", SYSTEM_PROMPT)
    open_chats(engine, 60)
    assert min(Counter(homes(engine).values())[world] for world in worlds) >= 15


def test_sessions_stay_and_next_turns_return_to_their_pages():
    worlds, engine = fleet()
    open_chats(engine, 12)
    first = homes(engine)
    engine.rate(verify_s=0.1, steps=10)
    assert homes(engine) == first
    before = sum(world.totals.prefill_tokens for world in worlds)
    for tag in random.Random(0).sample(range(12), 12):
        history = engine.histories[tag]
        engine.open(tag, [*history, 1, 2, 3], num_cached=len(history))
    engine.step()
    assert homes(engine) == first
    assert sum(world.totals.prefill_tokens for world in worlds) - before < 12 * 32


def test_new_sessions_avoid_a_replica_that_another_engine_loads():
    (busy, idle), engine = fleet(2)
    other = Engine(busy, timeout_ms=0)
    for tag in range(40):
        other.open(tag, 5)
    for _ in range(40):
        other.step()
        engine.step()
        engine.sleep(0.1)
    open_chats(engine, 10)
    assert set(homes(engine).values()) == {idle}


def test_a_step_waits_once_for_all_replicas():
    def wait_s(size):
        _, engine = fleet(size, {**EXACT, "delay_s": 0.05}, lookahead=False, token_s=1e-5)
        open_chats(engine, 9)
        engine.step()
        assert engine.has_exact_drafts()
        assert len(set(homes(engine).values())) == size
        return engine.counters.wait_seconds

    assert wait_s(3) < 1.1 * wait_s(1)


def test_a_silent_replica_is_waited_for_once_and_its_sessions_move():
    worlds, engine = fleet(engine={**EXACT, "timeout_ms": 500}, lookahead=False, token_s=1e-5)
    open_chats(engine, 9)
    engine.rate(verify_s=0.1, steps=3)
    healthy = [tag for tag, world in homes(engine).items() if world is not worlds[1]]
    worlds[1].paused = True
    waited = engine.counters.wait_seconds
    for _ in range(50):
        engine.rate(verify_s=0.1, steps=1)
        assert all(len(engine.drafts[tag]) == 4 for tag in healthy)
    assert 0.5 <= engine.counters.wait_seconds - waited < 1
    assert engine.has_exact_drafts()


def test_a_draining_or_unlisted_replica_keeps_its_sessions_and_gets_no_more():
    (draining, unlisted, staying), engine = fleet()
    open_chats(engine, 9)
    first = homes(engine)
    draining.core.drain()
    engine.network.listed = {k: w for k, w in engine.network.listed.items() if unlisted not in w}
    engine.rate(verify_s=0.1, steps=2)
    assert homes(engine) == first
    open_chats(engine, 9)
    engine.step()
    assert set(homes(engine).values()) == {staying}
    assert not unlisted.wires

    draining.restart()
    engine.rate(verify_s=0.1, steps=30)
    open_chats(engine, 20)
    assert draining in homes(engine).values()


def test_each_replica_is_told_the_counters_of_its_own_sessions():
    worlds, engine = fleet()
    open_chats(engine, 9)
    engine.rate(verify_s=0.1, steps=5)
    told = [world.core.registry.all_engines()[0].counters for world in worlds]
    assert sum(each.drafts for each in told) == 45
    assert sum(each.accepted_tokens for each in told) == engine.counters.accepted_tokens > 0


def test_a_cut_off_engine_says_so_in_its_line_of_statistics(caplog):
    caplog.set_level(logging.INFO, "starsd_vllm")
    [world], engine = fleet(1, {"ngram": False})
    engine.open(0, 20)
    engine.rate(verify_s=0.5, steps=22)
    assert "Draft replicas up: 1 of 1" in caplog.messages[-1]
    world.paused = True
    engine.rate(verify_s=0.5, steps=42)
    last = [message for message in caplog.messages if "Draft replicas" in message][-1]
    assert "up: 0 of 1, Tokens per step: 1.00" in last
    assert "Missed: 100%" in last


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 4)
@given(st.integers())
def test_drafts_stay_true_through_any_events_and_recover(seed):
    rng = random.Random(seed)
    worlds, engine = fleet(engine={**EXACT, "timeout_ms": 100}, token_s=1e-5, lookahead=False)
    everything = engine.network.listed
    for _ in range(30):
        world = rng.choice(worlds)
        event = rng.randrange(8)
        if event == 0:
            world.restart()
        elif event == 1:
            world.core.drain()
        elif event == 2:
            world.paused = not world.paused
        elif event == 3:
            engine.network.listed = dict(rng.sample(list(everything.items()), rng.randrange(4)))
        else:
            engine.open(rng.randrange(5), rng.randint(1, 50))
        started = engine.world.now
        engine.step()
        assert engine.world.now - started <= 0.1 + 1e-6
        for tag, draft in engine.drafts.items():
            assert draft == toy.continuation(engine.histories[tag], len(draft))
        engine.sleep(rng.choice([0.01, 0.1, 2]))
        world.check_accounts()
    engine.network.listed = everything
    for world in worlds:
        world.paused = False
    engine.rate(verify_s=0.1, steps=150)
    assert engine.has_exact_drafts()
