"""`forget`, the lease and `--memory-max-age`, in simulated time."""

import itertools

import pytest

from starsd_vllm.client.control import WAIT_S, ForgetOrder
from starsd_vllm.memory import erasures
from starsd_vllm.memory.log import Indexer
from starsd_vllm.protocol import cutoffs
from starsd_vllm.protocol.scopes import digest
from tests.service.test_memory import TEXT, kept_text, recalls, scoped
from tests.service.test_state_dir import LATER
from tests.service.test_syncing import idle
from tests.support.simulation import Network, World
from tests.support.unlucky_fleet import SALT, SCOPE, Fleet

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]


@pytest.mark.parametrize("seed", SEEDS)
def test_after_exit_0_older_text_is_never_drafted_held_or_passed_on_and_newer_text_stays(seed):
    num_saving = 2 - seed % 3
    fleet = Fleet(seed, num_saving=num_saving, right_clocks=seed % 2 == 0)

    def any_name():
        return fleet.rng.choice([SCOPE, SCOPE, "x", SALT])

    fleet.run(30)
    fleet.load()
    assert bool(fleet.forget_with_no_wait(any_name())) == (num_saving < 2)
    assert bool(fleet.forget_while_one_is_stopped(any_name())) == (num_saving > 0)
    for _ in range(12):
        fleet.run(30)
        fleet.forget(any_name())
        fleet.run(5)
        fleet.load()
        # An order from a clock that was ahead keeps every log out until that time has come.
        has_loaded = fleet.counts["loaded"] or not fleet.right_clocks
        has_excluded = fleet.counts["kept out"] or not num_saving
        if fleet.counts["forgotten"] >= 3 and has_loaded and has_excluded:
            break
    fleet.run(40)
    assert fleet.counts["recalled"] > 10
    assert fleet.counts["asked in vain"] > 20
    assert fleet.counts["forgotten"] >= 3
    assert has_loaded
    assert has_excluded
    assert fleet.right_clocks or fleet.counts["clock steps"]


@pytest.mark.parametrize("seed", SEEDS[:8])
def test_no_copy_outlives_the_age_limit(seed):
    fleet = Fleet(seed, max_age_s=40, num_saving=1)
    for _ in range(150):
        fleet.run(2)
        for replica in fleet.replicas:
            if not (replica.paused or replica.is_down):
                fleet.check(replica.text(), "held")
    assert fleet.counts["recalled"] > 10
    assert fleet.counts["asked in vain"] > 20


def command(*worlds, name="a", ahead_s=0, gone=()):
    first = worlds[0]
    number = int((first.now + ahead_s) * 1e9)
    return ForgetOrder(Network(worlds), digest(name), number, lambda: first.now, gone)


def progress_of(forgetting, meanwhile=lambda seconds: None):
    """Wait out the lease. Return how long that took, and the problems."""
    seconds = itertools.count()
    outcome = forgetting.wait(2, lambda part: meanwhile(next(seconds)))
    return next(seconds), outcome.problems


class TestTheCommand:
    def test_it_waits_for_one_lease_and_again_if_a_replica_loses_the_order(self):
        (forgetting := command(world := World(memory_only=True))).begin(2)
        assert progress_of(forgetting)[0] == pytest.approx(WAIT_S, abs=3)
        (forgetting := command(world)).begin(2)
        seconds, problems = progress_of(forgetting, lambda at: at == 30 and world.restart())
        assert (seconds, problems) == (pytest.approx(30 + WAIT_S, abs=3), {})

    def test_it_names_a_replica_that_keeps_restarting_or_is_missing_at_the_end(self):
        worlds = [World(memory_only=True) for _ in range(2)]
        (forgetting := command(*worlds)).begin(2)
        _, problems = progress_of(forgetting, lambda at: at % 40 or worlds[1].restart())
        assert problems == {"sim-1": "it keeps restarting, and losing the order."}
        (forgetting := command(*worlds)).begin(2)
        _, problems = progress_of(forgetting, lambda at: setattr(worlds[1], "paused", at > 30))
        assert problems == {"sim-1": "it has not confirmed in time."}

    def test_it_works_after_one_whose_clock_was_a_year_ahead(self):
        engine = scoped(world := World(memory_only=True))
        command(world, ahead_s=3e7).begin(2)
        engine.sleep(1)
        engine.answer(TEXT)
        assert recalls(engine)
        assert command(world).begin(2).erased["sim-0"].num_tokens == len(TEXT)
        assert not recalls(engine)

    def test_two_at_once_both_end(self):
        (first := command(world := World(memory_only=True))).begin(2)
        (second := command(world)).begin(2)
        seconds, problems = progress_of(first, lambda at: second.begin(2))
        assert (seconds < WAIT_S + 5, problems, progress_of(second)[1]) == (True, {}, {})

    def test_a_repeat_knows_the_scope_and_a_wrong_name_does_not(self):
        scoped(world := World(memory_only=True)).answer(TEXT, scope="x")
        replies = [command(world, name=name).begin(2).erased["sim-0"] for name in "xxXX"]
        assert [each.knows_scope for each in replies] == [True, True, False, False]
        assert [each.num_tokens for each in replies] == [len(TEXT), 0, 0, 0]

    def test_more_names_than_the_table_holds_are_refused_until_the_oldest_has_settled(
        self, monkeypatch
    ):
        for module in (cutoffs, erasures):
            monkeypatch.setattr(module, "MAX_NAMES", 2)
        world = World(memory_only=True)
        problems = [command(world, name=name).begin(2).problems for name in "abca"]
        assert list(map(bool, problems)) == [False, False, True, False]
        world.sleep(erasures.MIN_RETAINED_S + 1)
        assert not command(world, name="c").begin(2).problems


class TestTheLease:
    def test_a_cut_off_engine_keeps_only_its_last_minute_and_one_in_touch_keeps_all(self):
        worlds = [World(memory_only=True, memory_tokens=1) for _ in range(2)]
        engines = [scoped(world, timeout_ms=5) for world in worlds]
        worlds[0].paused = True
        for engine in engines:
            engine.answer(TEXT)
            for second in range(70):
                engine.sleep(1)
                engine.tend()
                if second == 30:
                    engine.answer(LATER)
        found = [[recalls(engine, text) for text in (TEXT, LATER)] for engine in engines]
        assert found == [[False, True], [True, True]]

    def test_a_renewal_that_lay_unread_renews_nothing(self):
        engine = scoped(world := World(memory_only=True), timeout_ms=5)
        engine.answer(TEXT)
        engine.sleep(1)
        engine.stepper.take_guesses()  # which asks
        engine.sleep(50)
        world.paused = True
        assert recalls(engine)
        engine.sleep(15)
        assert not recalls(engine)

    @pytest.mark.parametrize("name", ["a", "customer"])
    @pytest.mark.parametrize("has_drafter", [True, False], ids=["the engine's", "the service's"])
    def test_what_an_open_request_reads_goes_too(self, name, has_drafter):
        engine = scoped(world := World(memory_only=has_drafter), has_drafter=has_drafter)
        engine.answer(TEXT, scope="customer")
        engine.open("open", TEXT[:20], scope="customer")
        assert engine.say("open", []) == TEXT[20:24]
        world.forget(name)
        engine.sleep(0.1)
        assert not set(engine.say("open", [])) & set(TEXT[20:24])

    def test_one_that_was_cut_off_reads_the_older_text_again(self):
        engine = scoped(world := World(memory_only=True))
        engine.answer(TEXT)
        found = []
        for world.paused, seconds in ((True, 70), (False, 5)):
            for _ in range(seconds):
                engine.sleep(1)
                engine.tend()
            found.append(engine.answer([], TEXT[:20]))
        assert found == [[], TEXT[20:24]]


def test_answers_that_waited_in_a_frozen_replicas_socket_are_not_kept_after_the_order():
    engine = scoped(world := World(memory_only=True), timeout_ms=1)
    world.paused = True
    engine.answer(TEXT)
    world.forget("a")
    world.paused = False
    engine.sleep(1)
    assert not kept_text(world)


def test_a_newcomer_hears_a_slow_replica_before_it_uses_one_that_has_missed_the_order():
    stale = World(memory_only=True)
    informed = World(memory_only=True)
    scoped(stale).answer(TEXT)
    informed.run_until(stale.now)
    informed.forget("a")
    informed.paused = True
    engine = scoped(stale, informed, timeout_ms=5)
    assert not recalls(engine)
    informed.paused = False
    assert not any(recalls(engine) for _ in range(9))
    assert not kept_text(stale)
    engine.answer(TEXT)
    assert recalls(engine)


def test_a_replica_that_was_frozen_erases_its_old_text_before_it_is_read():
    engine = scoped(world := World(memory_only=True, memory_max_age=20))
    for _ in range(20):
        engine.answer(list(range(500, 1000)) * 8)
    engine.answer(TEXT)
    world.paused = True
    engine.sleep(30)
    world.paused = False
    assert not recalls(scoped(world))
    assert world.core.memory.num_tokens == 0


@pytest.mark.parametrize("memory_only", [True, False])
def test_forgetting_a_name_that_holds_nothing_rebuilds_no_index(memory_only, monkeypatch):
    engine = scoped(world := World(memory_only=memory_only))
    engine.answer(TEXT)
    engine.answer(LATER, scope="customer")
    rebuilt = []
    monkeypatch.setattr(Indexer, "rebuild", lambda indexer: rebuilt.append(indexer))
    for name, count in (("nobody", 0), ("customer", 1 if memory_only else 2)):
        world.forget(name)
        engine.sleep(0.1)
        assert recalls(engine)
        assert len(rebuilt) == count


def test_text_that_has_left_an_engines_log_is_still_erased_from_its_index():
    engine = scoped(world := World(memory_only=True))
    engine.answer(TEXT, scope="customer")
    engine.local_log.log.trim(len(TEXT))
    assert engine.answer([], TEXT[:20], scope="customer") == TEXT[20:24]
    world.forget("customer")
    engine.sleep(0.1)
    assert not recalls(engine, scope="customer")


def test_an_engine_that_hears_of_an_order_late_keeps_what_it_wrote_since():
    engine = scoped(world := World(memory_only=True), timeout_ms=1)
    engine.answer(TEXT)
    engine.wire.faults += ["lost"] * 10_000
    world.forget("a")
    engine.sleep(0.5)
    engine.answer(LATER)
    engine.wire.faults.clear()
    idle([engine], 5)
    assert (recalls(engine), recalls(engine, LATER)) == (False, True)
    assert (TEXT[0] in kept_text(world), LATER[0] in kept_text(world)) == (False, True)


def test_engines_stop_reporting_a_folder_that_is_gone():
    worlds = [World(memory_only=True) for _ in range(2)]
    worlds[1].core.forgetting.folder = b"folder"
    engine = scoped(*worlds)
    worlds[1].paused = True
    idle([engine], 2)
    assert [each.label for each in command(worlds[0]).begin(2).unreached] == ["sim-1"]
    assert not command(worlds[0], gone=[b"folder"]).begin(2).unreached
    idle([engine], 2)
    worlds[0].restart()
    idle([engine], 6)
    assert not command(worlds[0]).begin(2).unreached
    worlds[1].paused = False
    idle([engine], 6)
    assert command(worlds[0]).begin(2).unreached


class TestTenants:
    def test_a_tenants_text_goes_a_minute_after_its_last_key(self):
        world = World(memory_only=True)
        for tenant, text in (("ours", TEXT), ("theirs", LATER)):
            scoped(world, tenant=tenant).answer(text)

        def texts_after(seconds, tenants, service_key=b"key"):
            for _ in range(seconds):
                world.sleep(1)
                world.core.forgetting.note_tenants(tenants, service_key, world.now)
            return TEXT[0] in kept_text(world), LATER[0] in kept_text(world)

        texts_after(1, {"ours", "theirs"})
        assert texts_after(50, {"ours"}) == texts_after(1, {"ours", "theirs"}) == (True, True)
        assert texts_after(70, set(), b"the wrong folder's") == (True, True)
        assert (texts_after(50, {"ours"}), texts_after(15, {"ours"})) == (
            (True,) * 2,
            (True, False),
        )
