"""`pause` and `resume`, in the simulation."""

from msgspec.structs import replace

from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import VERSION, Pause
from tests.support.simulation import EXACT, Engine, World


def order(world, paused, tenant=""):
    world.core.receive(b"control", tenant, [codec.encode(Pause(VERSION, paused))], world.now)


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
    assert not world.core.sessions
    assert world.core.engine_totals.by_label["sim"].outcome_paused > 100

    order(world, False)
    engine.rate(0.05, 2)
    assert engine.has_exact_drafts()
    world.check_accounts()


def test_it_holds_for_engines_that_come_later_but_not_for_other_tenants():
    world = World()
    order(world, True, "ours")
    ours, theirs = running(world, tenant="ours"), running(world, tenant="theirs")
    assert (ours.drafts["a"], theirs.has_exact_drafts()) == ([], True)
    order(world, False, "theirs")
    ours.rate(0.05, 3)
    assert ours.drafts["a"] == []


def test_sessions_move_to_a_replica_that_is_not_paused():
    worlds = [World(), World()]
    engine = running(*worlds)
    own, other = worlds if worlds[0].core.sessions else worlds[::-1]
    order(own, True)
    engine.rate(0.05, 3)
    assert (len(own.core.sessions), len(other.core.sessions)) == (0, 1)
    assert engine.has_exact_drafts()
