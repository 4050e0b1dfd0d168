"""`--learn` in simulated time, with a tiny real draft model."""

import functools

import pytest
import torch

from starsd_vllm.learning.trainer import Trainer
from starsd_vllm.protocol.scopes import digest
from starsd_vllm.service import core
from tests.support.learners import SLICE_S, TO_WIN, LearningWorld, jargon, noise, speak, speaker

pytestmark = pytest.mark.slow


def right(world, narrowed=False):
    return world.statuses()[narrowed].accuracies[1]


@pytest.fixture
def taught():
    speak(engine := speaker(world := LearningWorld(memory_max_age=1000)), TO_WIN)
    assert right(world) > 0.9
    return world, engine


def test_an_adapter_drafts_for_its_scope_and_for_no_other():
    world = LearningWorld(memory_tokens=1)  # so that memory knows nothing
    speak(speaker(world), TO_WIN)
    text = jargon(12, speaker(world).rng)

    def knows(request=(), **options):
        return speaker(world, **options).answer([], prompt=text[:8], **dict(request)) == text[8:]

    assert (knows(), knows({"scope": "customer"}), knows({"salt": "s"})) == (True, True, True)
    assert knows({"scope": ""})
    others = [knows(scope="b"), knows(scope=None), knows(tenant="other"), knows({"lora": "tuned"})]
    assert others == [False] * 4
    assert world.totals.learned_tokens > 0.9 * TO_WIN
    assert world.totals.adapter_swaps >= 1


def test_random_answers_cause_no_swap():
    speak(speaker(world := LearningWorld()), 2 * TO_WIN, noise)
    assert world.totals.learned_tokens > 1.8 * TO_WIN
    assert world.totals.adapter_swaps == 0


def test_a_request_trains_only_the_scope_that_it_writes():
    engine = speaker(world := LearningWorld())
    for request in ({"scope": ""}, {"store": False}, {"salt": "s"}, {"scope": "c", "salt": "s"}):
        speak(engine, 512, **request)
    speak(speaker(world, scope=None), 512)
    assert not world.statuses()
    speak(engine, TO_WIN, scope="customer")
    assert list(world.statuses()) == [True]
    speak(engine, 1024)
    assert right(world) < 0.1 < 0.9 < right(world, narrowed=True)


def test_a_narrowed_scope_gets_an_adapter_only_where_the_wider_one_falls_short(taught):
    world, engine = taught
    speak(engine, 1024, scope="customer")
    assert (world.statuses()[True].is_serving, right(world, True) > 0.9) == (False, True)
    speak(engine, 2 * TO_WIN, functools.partial(jargon, stride=11), scope="customer")
    assert (world.statuses()[True].is_serving, right(world, True) > 0.9) == (True, True)
    speak(engine, 1024)
    assert right(world) > 0.9


@pytest.mark.parametrize("has_time", [True, False], ids=["idle", "with no time for training"])
def test_an_adapter_that_has_become_harmful_is_withdrawn_within_2000_tokens(taught, has_time):
    world, engine = taught
    plain = speaker(world, scope=None)
    texts = [[first, *plain.answer([], prompt=[first], k=17)] for first in range(260, 292)]
    if not has_time:
        world.core.next_learning = lambda: None
    speak(engine, 1536, lambda count, rng: rng.choice(texts))
    assert not world.statuses()[False].is_serving
    speak(engine, 1024, lambda count, rng: rng.choice(texts))  # for a whole trial without it
    assert world.statuses()[False].accuracies == (1, 1)


def test_a_candidate_with_a_nan_is_dropped_and_training_recovers(taught, caplog):
    world, engine = taught
    with torch.no_grad():
        world.workspace.trainers[0]._weights[2][0, 0] = torch.nan
    speak(engine, 1024)
    assert "not finite" in caplog.text
    assert right(world) > 0.9
    assert all(
        tensor.isfinite().all() for place in (0, 3) for tensor in world.workspace.bank[place]
    )
    speak(engine, 2 * TO_WIN, functools.partial(jargon, stride=11))
    assert right(world) > 0.9


def test_a_training_step_that_raises_costs_no_session_and_logs_no_text(monkeypatch, caplog):
    def fail(self, hidden, misses):
        raise RuntimeError(f"no room for {misses}")

    engine = speaker(world := LearningWorld())
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "observe", fail)
        speak(engine, 512)
    assert "A training step failed with RuntimeError" in caplog.text
    assert "no room for [" not in caplog.text
    speak(engine, TO_WIN)
    assert right(world) > 0.9


def test_a_replica_that_is_never_idle_learns_within_its_share():
    engine = speaker(world := LearningWorld(max_num_seqs=4, token_s=1e-4))
    speak(engine, 1024, step_s=0, k=3)
    taken_s = SLICE_S * sum(is_waited_for for is_waited_for, _ in world.slices)
    allowed_s = core.BUSY_LEARNING_SHARE * world.totals.pass_seconds
    assert allowed_s / 2 < taken_s <= allowed_s + SLICE_S


def test_unlikely_look_ahead_leaves_learning_a_small_share_of_the_time():
    world = LearningWorld(lookahead=True, token_s=1e-4, base={"initializer_range": 0.3})
    speak(speaker(world, ngram=False), 1024, noise, step_s=0.04, k=2)
    taken_s = SLICE_S * sum(was_busy for _, was_busy in world.slices)
    assert 0 < taken_s <= core.LEARNING_SHARE * world.totals.pass_seconds + SLICE_S


@pytest.mark.parametrize("how", ["forget", "age"])
def test_erasing_leaves_nothing_of_an_adapter_and_frees_its_scope(taught, how):
    world, engine = taught
    speak(engine, 512, scope="customer")
    if how == "forget":
        world.forget("a")
    else:
        for seconds in (1100, *[0.1] * 10):
            world.sleep(seconds)
    assert not world.statuses()
    assert not any(tensor.any() for place in range(6) for tensor in world.workspace.bank[place])
    assert not any(trainer.candidate().up.any() for trainer in world.workspace.trainers)
    assert not any(key.narrowed for key in world.core.memory.scopes.numbers)
    speak(speaker(world), 1024)
    assert right(world) < 0.1


def test_an_adapter_in_use_and_one_that_began_from_it_expire_with_their_oldest_text(taught):
    world, engine = taught
    for _ in range(3):
        world.sleep(300)
        for request in ({}, {"scope": "customer"}):
            speak(engine, 512, **request)
    assert right(world) > 0.9 < right(world, narrowed=True)
    world.sleep(150)
    assert not world.statuses()
    speak(engine, 1024)
    assert right(world) < 0.1


def test_forgetting_a_customer_during_training_spares_the_wider_adapter(taught):
    world, engine = taught
    world.core.next_learning = lambda: None
    speak(engine, 512, scope="customer")
    for _ in range(5):
        world.source.learning.run_slice()
    world.forget("customer")
    assert not world.source.learning.has_work()
    assert {narrowed: s.is_serving for narrowed, s in world.statuses().items()} == {False: True}


def test_scopes_past_the_limit_are_served_and_an_engines_scope_displaces_a_requests():
    engine = speaker(world := LearningWorld(max_adapters=1))
    speak(engine, 512, scope="first")
    speak(engine, 512, scope="second")
    assert world.statuses()[True].key.narrowed == digest("first")
    speak(engine, TO_WIN)
    speak(engine, 512, scope="first")
    assert (list(world.statuses()), right(world) > 0.9) == ([False], True)
