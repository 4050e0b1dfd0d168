"""When an engine waits. Time is simulated, and a pass of one row takes 5.2 ms."""

import numpy as np
import pytest

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.pacing import NO_WAIT, Pacing, WaitRule
from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.simulator.device import ReplicaSpec
from starsd_vllm.evaluate.simulator.engine import DEVICE_S
from starsd_vllm.evaluate.simulator.fleet import SimulatedFleet, simulate
from starsd_vllm.evaluate.simulator.network import Wire
from starsd_vllm.evaluate.synthetic import invented_pacer
from starsd_vllm.protocol.tokens import pack
from tests.support.simulation import EXACT, Engine, World


def rate(verify_s, *, requests=1, steps=400, lookahead=True, **options):
    world = World(lookahead=lookahead, model={"num_slots": 1024, "check": False})
    engine = Engine(world, **options)
    for tag in range(requests):
        engine.open(tag, 20)
    world.sleep(2)
    return engine.rate(verify_s, steps)


@pytest.mark.slow
@pytest.mark.parametrize("lookahead", [True, False])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"verify_s": 0.3}, id="slow target"),
        pytest.param({"verify_s": 0.015}, id="fast target"),
        pytest.param({"verify_s": 0.3, "delay_s": 0.025}, id="slow link"),
        pytest.param({"verify_s": 0.02, "delay_s": 0.025}, id="slow link, fast target"),
        pytest.param({"verify_s": 0.03, "acceptance": 0.1}, id="high temperature"),
        pytest.param({"verify_s": 0.05, "requests": 48, "steps": 150}, id="large batch"),
    ],
)
def test_auto_is_near_the_better_of_always_and_never_waiting(case, lookahead):
    case = {**case, "lookahead": lookahead}
    always = rate(**case, timeout_ms=60_000, min_confidence=0)
    never = rate(**case, timeout_ms=0)
    assert rate(**case) > 0.9 * max(always, never)


@pytest.mark.parametrize("timeout_ms", ["auto", 100])
def test_a_silent_service_is_waited_for_three_times_and_then_no_more(timeout_ms):
    world = World()
    engine = Engine(world, ngram=False, timeout_ms=timeout_ms)
    engine.open(0, 20)
    engine.rate(verify_s=0.1, steps=10)
    world.paused = True
    waits = 0
    for _ in range(200):
        before = world.now
        engine.step()
        waits += world.now > before
        world.sleep(0.1)
    assert 1 <= waits <= 3
    world.paused = False
    engine.rate(verify_s=0.1, steps=5)
    assert engine.drafts[0]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("outage_s", [0.5, 2.9, 3.6, 5, 7.3, 40])
def test_drafting_resumes_within_two_seconds_of_an_outage(outage_s, restarts):
    world = World()
    engine = Engine(world, ngram=False, min_confidence=0)
    engine.open(0, 20)
    engine.rate(verify_s=0.1, steps=10)
    world.paused = True
    engine.rate(verify_s=0.1, steps=round(outage_s / 0.1))
    assert not engine.drafts[0]
    world.paused = False
    if restarts:
        world.restart()
    healthy_at = world.now
    while not engine.has_exact_drafts():
        assert world.now < healthy_at + 2
        world.sleep(0.1)
        engine.step()


def test_min_confidence_ends_a_draft_where_its_chance_falls_below():
    engine = Engine(World(), **{**EXACT, "min_confidence": 0.5})
    engine.open(0, 20)
    engine.step(k=8)
    assert len(engine.drafts[0]) == 2  # 0.75 ** 2 >= 0.5 > 0.75 ** 3


def test_good_drafts_that_are_at_hand_do_not_justify_waiting_for_bad_ones():
    engine = Engine(World(token_s=1e-5), delay_s=0.001)
    num_waits = 0
    for tag in range(8):
        engine.open(tag, [7] * 20)
    for _ in range(100):
        new = {
            session: [7] * 5 if tag < 4 else [engine.rng.randrange(1000)]
            for tag, session in engine.sessions.items()
        }
        before = engine.counters.wait_seconds
        engine.stepper.step({session: pack(tokens) for session, tokens in new.items()}, 4)
        num_waits += engine.counters.wait_seconds > before
        engine.sleep(0.025)
    assert 0 < num_waits < 20


@pytest.mark.parametrize(("length", "waits"), [(2, True), (16, False)])
def test_only_a_sure_draft_of_the_engines_own_needs_no_wait(length, waits):
    engine = Engine(World(), timeout_ms=60_000, acceptance=1)
    engine.open(0, [1, 2, 3])
    for _ in range(6):
        engine.step()
    earlier = engine.histories[0]
    waited = engine.counters.wait_seconds
    engine.open(0, earlier + earlier[: length - 1])
    engine.step()
    assert (engine.drafts[0] == earlier[length : length + 4]) != waits  # else the model overrules
    assert (engine.counters.wait_seconds > waited > 0) == waits


def test_an_engine_that_was_idle_for_long_gets_its_draft_in_the_same_step():
    world = World(session_timeout_s=1, lookahead=False)
    engine = Engine(world, **EXACT)
    engine.open(0, 20)
    for idle_s in (0, 2, 100):  # the second expires its session, and the third the engine
        world.sleep(idle_s)
        world.sleep(idle_s)
        engine.step()
        assert engine.has_exact_drafts()
    assert world.totals.expired_sessions == 2


def test_far_past_capacity_a_flood_is_told_not_to_wait_and_a_light_engine_is_not():
    world = World(model={"num_slots": 1024, "check": False})
    flood = Engine(world)
    light = Engine(world)
    for tag in range(600):
        flood.open(tag, 3)
    light.open(0, 3)
    for step in range(20):
        if step == 10:
            waited = flood.counters.wait_seconds
        flood.step()
        light.step()
        world.sleep(0.1)
    assert flood.replica.overloaded
    assert flood.counters.wait_seconds == waited
    assert not light.replica.overloaded


def test_a_wait_that_pays_for_one_engine_does_not_when_it_stalls_sixteen():
    def share_waited(num_in_lockstep):
        engine = Engine(World(lookahead=False), ngram=False, num_in_lockstep=num_in_lockstep)
        engine.open(0, 20)
        engine.rate(0.05, 20)
        before = engine.counters.wait_seconds
        started = engine.world.now
        engine.rate(0.05, 100)
        return (engine.counters.wait_seconds - before) / (engine.world.now - started)

    assert share_waited(16) < 0.02 < 0.2 < share_waited(1)


@pytest.mark.parametrize(
    ("wait_rule", "waited_s"), [(NO_WAIT, 0), (WaitRule(3, 0.03), 0.03), (WaitRule(4, 0.03), 0)]
)
def test_the_blocking_step_waits_for_just_as_long_as_its_terms_say(
    wait_rule, waited_s, monkeypatch
):
    engine = Engine(world := World(), ngram=False)
    for tag in range(3):
        engine.open(tag, 20)
    monkeypatch.setattr(Pacing, "wait_rule", lambda *args, **kwargs: wait_rule)
    world.paused = True
    engine.step()
    assert engine.counters.wait_seconds == pytest.approx(waited_s)


def mailbox_run(fleet, cost, num_steps, looks_ahead=True):
    """Real couriers and a real service, with a model whose tokens are right 70% of the time."""
    pacer = invented_pacer(0.7, 0.1, 0, 512)
    replica = ReplicaSpec(cost, 512, num_slots=256, looks_ahead=looks_ahead)
    return simulate(fleet, pacer.traffic, pacer.model, replica, num_steps)


def has_waited(run):
    return run.waits_s > 2 * DEVICE_S


def test_the_courier_fetches_the_drafts_that_its_device_waits_for(monkeypatch):
    """The engine's own rule would refuse these waits, which take longer than its steps."""
    monkeypatch.setattr(Pacing, "wait_rule", lambda *args, **kwargs: WaitRule(1, 1.0))
    monkeypatch.setattr(Pacing, "patience_s", lambda *args: 1.0)
    fleet = SimulatedFleet(1, 4, 4, step_s=0.01, options=ClientOptions(min_confidence=0))
    run = mailbox_run(fleet, Cost(0.01, 1e-5), num_steps=30, looks_ahead=False)
    assert run.totals["guessed"] > 0.95 * run.totals["drafts"]


@pytest.mark.slow
@pytest.mark.parametrize("timeout_ms", ["auto", 100])
def test_a_device_that_has_stopped_waiting_for_a_slow_link_starts_again(timeout_ms, monkeypatch):
    carry = Wire.carry
    times = []

    def carry_slowly_for_a_while(wire, queue, frames):
        times.append(wire.service.monotonic())
        wire.delay_s = 0.1 if 30 < times[-1] - times[0] < 36 else 0.0001
        carry(wire, queue, frames)

    monkeypatch.setattr(Wire, "carry", carry_slowly_for_a_while)
    fleet = SimulatedFleet(1, 1, 4, step_s=0.05, options=ClientOptions(timeout_ms=timeout_ms))
    run = mailbox_run(fleet, Cost(0.002, 4e-6), num_steps=800, looks_ahead=False)
    share_by_period = [period.mean() for period in np.array_split(has_waited(run), 20)]
    assert share_by_period[0] > 0.9
    assert min(share_by_period) < 0.1
    assert share_by_period[-1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fleet", "cost", "num_steps"),
    [
        pytest.param(SimulatedFleet(1, 32, 4, 0.04), Cost(0.001, 2e-6), 300, id="large batch"),
        pytest.param(SimulatedFleet(2, 32, 4, 0.03), Cost(0.001, 3e-5), 300, id="busy service"),
        pytest.param(
            SimulatedFleet(4, 4, 4, 0.03), Cost(0.001, 4.5e-4), 400, id="overloaded service"
        ),
        pytest.param(
            SimulatedFleet(1, 8, 4, 0.025, link_s=0.03), Cost(0.002, 4e-6), 1000, id="slow link"
        ),
    ],
)
def test_waits_that_gain_little_do_not_stretch_the_gaps_between_tokens(fleet, cost, num_steps):
    run = mailbox_run(fleet, cost, num_steps)
    gaps_without_waits_s = run.gaps_s - run.waits_s
    assert np.quantile(run.gaps_s, 0.99) < 1.1 * np.quantile(gaps_without_waits_s, 0.99)


@pytest.mark.parametrize("num_requests", [1, 32])
def test_long_waits_go_on_where_they_bring_all_of_the_drafts(num_requests):
    fleet = SimulatedFleet(1, num_requests, 4, step_s=0.3)
    run = mailbox_run(fleet, Cost(0.012, 2e-5), num_steps=60, looks_ahead=False)
    assert has_waited(run).mean() > 0.95
    assert run.waits_s.mean() > 0.1 * fleet.step_s
