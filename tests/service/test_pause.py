"""`pause` and `resume`, in the simulation."""

import pytest
from msgspec.structs import replace

from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import VERSION, Pause, Pauses
from starsd_vllm.security.keys import OPERATOR
from starsd_vllm.security.users import guest
from tests.support.simulation import EXACT, Engine, World


def order(world, paused, tenant="", **fields):
    pause = Pause(VERSION, paused, **{"all_tenants": tenant == OPERATOR, **fields})
    world.core.receive(b"control", tenant, [codec.encode(pause)], world.now)


def running(*worlds, **options):
    engine = Engine(*worlds, **EXACT | options)
    engine.open("a", [1, 2, 3])
    engine.step()
    return engine


def test_no_step_waits_and_no_token_travels_until_it_resumes():
    world = World()
    engine = running(world, scope="a")
    order(world, True)
    engine.rate(0.05, 5)
    engine.open("b", [4, 5, 6])
    before = replace(engine.counters), world.totals.passes, world.core.memory.num_tokens
    sent = engine.wire.bytes_sent
    engine.rate(0.05, 60)
    engine.release("a")
    assert engine.counters.wait_seconds == before[0].wait_seconds
    assert engine.counters.misses == before[0].misses
    assert engine.counters.outcome_paused - before[0].outcome_paused == 120
    assert (world.totals.passes, world.core.memory.num_tokens) == before[1:]
    assert engine.wire.bytes_sent - sent < 600  # a few reports and renewals
    assert not world.sessions
    assert world.core.engine_totals.by_label["sim"].outcome_paused > 100

    order(world, False)
    engine.rate(0.05, 2)
    assert engine.has_exact_drafts()
    world.check_accounts()


def test_it_holds_for_engines_that_come_later_but_not_for_other_tenants():
    world = World()
    order(world, True, "ours")
    ours = running(world, tenant="ours")
    theirs = running(world, tenant="theirs")
    assert (ours.drafts["a"], theirs.has_exact_drafts()) == ([], True)
    order(world, False, "theirs")
    ours.rate(0.05, 3)
    assert ours.drafts["a"] == []


@pytest.mark.parametrize("giver", ["ours", OPERATOR])
def test_engines_carry_it_to_a_replica_that_missed_it_or_has_restarted(giver):
    worlds = [World(), World()]
    engine = running(*worlds, tenant="ours")

    def paused():
        engine.rate(0.2, 25)
        return [world.core.pausing.of("ours").is_paused for world in worlds]

    order(worlds[0], True, giver)
    assert paused() == [True, True]
    for world in worlds:
        world.restart()
    assert paused() == [True, True]
    assert not any(world.totals.passes for world in worlds)
    assert running(worlds[1], tenant="ours").drafts["a"] == []
    order(worlds[1], False, giver)
    assert paused() == [False, False]
    assert engine.has_exact_drafts()


def test_the_last_order_holds_though_an_earlier_one_came_from_a_clock_that_was_ahead():
    world = World()
    for paused, time in ((True, 10**18), (False, 5), (False, 4), (True, 3)):
        order(world, paused, time=time)
        assert world.core.pausing.of("").is_paused == paused


def test_no_tenant_can_lift_the_operators_pause_or_pause_another():
    world = World()
    other = World()
    order(world, True, OPERATOR, time=100)
    sealed = world.core.pausing.of("ours")
    order(world, False, "ours", time=200)
    order(world, False, "ours", time=200, all_tenants=True)
    world.core.pausing.hear("ours", Pauses(0, 200, sealed.signature))
    assert world.core.pausing.of("ours").is_paused
    for tenant in ("ours", guest(1000)):
        other.core.pausing.hear(tenant, sealed)
    assert other.core.pausing.paused() == ["ours"]
