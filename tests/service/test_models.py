"""Several draft models in one service."""

import argparse

import pytest

from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.cli import main, serve
from starsd_vllm.cost import Cost
from starsd_vllm.protocol.messages import Refusal
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions
from tests.cli.reading import row_of
from tests.support import toy
from tests.support.reciter import (
    PROSE,
    Reciter,
    engine_with,
    ids_of,
    recite,
    small_tokenizer,
    vocabulary_of,
)
from tests.support.simulation import EXACT, Engine, World
from tests.support.watched import WatchedModelSource

MODEL = small_tokenizer("model")
TARGET = small_tokenizer("target")


class Models(World):
    """A toy, a toy of another family whose passes take `slowness` times as long, and a reciter."""

    def __init__(self, slowness=1, **options):
        self._slowness = {"toy": 1, "big/other-toy": slowness, "reciter": 1}
        super().__init__(model={"check": False}, **options)

    def restart(self):
        sources = {}
        for name, slowness in self._slowness.items():
            cost = Cost(slowness * self.fixed_s, slowness * self.token_s)
            if name == "reciter":
                model = Reciter(MODEL, [PROSE], cost=cost)
                vocabulary = vocabulary_of(MODEL)
            else:
                model = toy.ToyModel(num_slots=256, cost=cost)
                vocabulary = toy.VOCABULARY if name == "toy" else toy.OTHER_VOCABULARY
            sources[name] = WatchedModelSource(model, vocabulary, self._options)
            sources[name].world = self
        self.pass_ends_at = 0
        self.core = Core(sources, self._options)

    def note_pass(self, slots, lengths, contexts):
        self.pass_ends_at = self.now + self.core._running.source.cost.pass_s(int(lengths.sum()))

    def seconds(self):
        return [model.pass_seconds for model in self.core.device.models.values()]


def test_an_engine_gets_the_first_model_with_its_tokenizer_or_else_the_first_that_translates():
    world = Models()
    first = Engine(world, **EXACT)
    second = Engine(world, vocabulary=toy.OTHER_VOCABULARY, **EXACT)
    third = engine_with(TARGET, world)
    welcomes = [each.replica.welcome for each in (first, second, third)]
    assert [(each.model, each.translates) for each in welcomes] == [
        ("toy", False),
        ("big/other-toy", False),
        ("reciter", True),
    ]
    for engine in (first, second):
        engine.open("a", 9)
    for _ in range(5):
        assert all(each.step() and each.has_exact_drafts() for each in (first, second))
    assert recite(third, ids_of(TARGET, PROSE)) > 3


@pytest.mark.parametrize("name", ["big/other-toy", "other-toy"])
def test_an_engine_may_name_its_model(name):
    engine = Engine(Models(), vocabulary=toy.OTHER_VOCABULARY, draft_model=name)
    assert engine.replica.welcome.model == "big/other-toy"


def test_a_named_model_is_used_even_if_another_has_the_engines_tokenizer():
    refusal = Engine(Models(), draft_model="reciter").replica.link.refusal
    assert "cannot be translated" in refusal


def test_a_name_that_the_service_lacks_is_refused_with_those_that_it_has():
    refusal = Engine(Models(), draft_model="big").replica.link.refusal
    assert "no model named 'big'" in refusal
    assert "toy, big/other-toy, reciter" in refusal


def test_an_engine_is_told_how_to_get_its_own_head_before_it_gets_translated_drafts():
    world = Models()
    world.core.device.sources[0].refusal = lambda hello: Refusal("layers", "add them.", [2, 4])
    assert engine_with(TARGET, world).replica.link.wanted_layers == [2, 4]


@pytest.mark.parametrize(
    ("slowness", "weight", "num_others", "expected"),
    [(1, 1, 1, 1), (5, 1, 1, 1), (1, 3, 1, 3), (5, 1, 3, 1 / 3)],
    ids=["alike", "a slower model", "a heavier engine", "more engines"],
)
def test_a_busy_device_is_shared_by_the_engines_weights(slowness, weight, num_others, expected):
    """Every engine asks for more than the whole device."""
    world = Models(slowness, overlaps=True, token_s=0.0002)
    options = {"timeout_ms": 0, "ngram": False, "has_drafter": False}
    engines = [Engine(world, weight=weight, **options)]
    engines += [
        Engine(world, vocabulary=toy.OTHER_VOCABULARY, seed=seed, **options)
        for seed in range(num_others)
    ]
    for engine in engines:
        for tag in range(48):
            engine.open(tag, 3)
    for _ in range(120):
        for engine in engines:
            engine.step()
        world.sleep(0.03)
    first, second, _ = world.seconds()
    assert first + second > 0.9 * 120 * 0.03
    assert first / second == pytest.approx(expected, rel=0.3)


def test_a_draft_that_is_waited_for_goes_before_another_models_look_ahead():
    def wait_s(num_others):
        world = Models(overlaps=True)
        waiting = Engine(world, **EXACT)
        other = Engine(world, vocabulary=toy.OTHER_VOCABULARY, timeout_ms=0)
        waiting.open("a", 3)
        for tag in range(num_others):
            other.open(tag, 3)
        for _ in range(40):
            other.step()
            waiting.step()
            world.sleep(0.1)
        return waiting.counters.wait_seconds, waiting.counters.misses

    (alone_s, _) = wait_s(0)
    (shared_s, num_misses) = wait_s(100)
    assert num_misses == 0
    assert shared_s < alone_s + 40 * 0.05


def test_one_models_failed_pass_costs_no_other_its_sessions():
    world = Models(survives=True)
    poisoned = Engine(world, **EXACT | {"timeout_ms": 50})
    other = Engine(world, vocabulary=toy.OTHER_VOCABULARY, **EXACT)
    other.open("a", 9)
    other.step()
    poisoned.answer([toy.POISON])
    other.step()
    assert world.core.device.num_failures == world.totals.failed_passes > 0
    assert len(world.core.device.models["big/other-toy"].sessions) == 1


def read(*words, **environ):
    serve.add_arguments(parser := argparse.ArgumentParser())
    return serve.read_options(parser.parse_args(map(str, words)), environ)


def test_the_command_the_variable_and_the_file_all_take_several(tmp_path):
    (tmp_path / "config").write_text("model:\n  - a/b\n  - 1e3\n")
    found = read("a/b", "1e3"), read(STARSD_MODEL="a/b, 1e3"), read("--config", tmp_path / "config")
    assert [each.model_names for each in found] == [["a/b", "1e3"]] * 3


def test_one_folder_may_have_a_comma_in_its_name(tmp_path):
    (folder := tmp_path / "a,b").mkdir()
    assert read(folder).model_names == [str(folder)]


@pytest.mark.parametrize(
    ("words", "message"),
    [("a a", "named twice"), ("a,,b", "empty name"), ("a b --revision 1", "--revision describes")],
)
def test_a_mistake_in_the_list_is_named(words, message):
    with pytest.raises(StarSDError, match=message):
        read(*words.split())


def test_the_models_get_equal_parts_of_the_memory():
    options = ServiceOptions(model="a,b", kv_cache_memory_bytes=1000, gpu_memory_utilization=0.9)
    first, second = options.for_each_model()
    assert (first.kv_cache_memory_bytes, second.kv_cache_memory_bytes) == (500, 500)
    assert (first.gpu_memory_utilization, second.gpu_memory_utilization) == (0.45, 0.9)


@pytest.mark.slow
def test_a_real_service_runs_two_real_models_and_reports_on_each(
    toy_service, models, tmp_path, capsys, monkeypatch
):
    from tests.engine.tiny import greedy, prompt

    names = [str(models / name) for name in ("stranger", "target")]
    flags = ["--device", "cpu", "--quantization", "none", "--kv-cache-memory-bytes", "32M"]
    service = toy_service(*flags, model=",".join(names), module="starsd_vllm.cli")
    [expected] = greedy(models / "target", [prompt(9)], 4)
    options = {"ngram": False, "min_confidence": 0, "timeout_ms": 20_000, "required": True}
    with (
        DraftClient(service.endpoint, models / "target", name="same", **options) as same,
        DraftClient(service.endpoint, TARGET, name="other", **options) as other,
    ):
        same.open("a", prompt(9))
        other.open("a", ids_of(TARGET, PROSE))
        assert same.propose({"a": []}, 4)["a"] == expected
        assert other.propose({"a": []}, 4)["a"]
        for metric, values in (("sessions", [1, 1]), ("translated_engines", [1, 0])):
            assert [service.metric(f"starsd:model_{metric}", model=n) for n in names] == values
        assert service.metric("starsd:num_sessions") == 2
        assert all(service.metric("starsd:model_draft_tokens_total", model=n) for n in names)

    monkeypatch.setenv("COLUMNS", "400")
    assert main(["top", service.url, "--once"]) == 0
    shown = capsys.readouterr().out
    assert f"Drafts for other are translated from {names[0]}'s tokens." in shown
    assert row_of(shown, names[1])["engines"] == "1"
    check = ["check", service.endpoint, "--target", str(models / "target")]
    assert main(check) == 0
    assert f"serves {names[1]}, without encryption. The tokenizer" in capsys.readouterr().out
    assert main([*check, "--draft-model", "stranger"]) == 0
    shown = capsys.readouterr().out
    assert "so its drafts are translated" in shown
    assert "STARSD_DRAFT_MODEL=stranger vllm serve" in shown
