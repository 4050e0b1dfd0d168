"""A real engine with a service that runs under `--learn`."""

import pytest

from tests.engine.tiny import generate, greedy, prompt, start_engine, start_service
from tests.support.waiting import eventually

pytestmark = [pytest.mark.vllm, pytest.mark.matrix]


def test_output_is_the_same_across_swaps_and_the_gain_outlasts_a_restart(models, tmp_path):
    """Any gain is the adapter's, since nothing else can improve the drafts.

    The service and the engine each hold only one token of shared answers, and `ngram` is off.
    """
    flags = ["--learn", "--memory-tokens", 1, "--state-dir", tmp_path / "state"]
    prompts = [prompt(5, seed) for seed in range(8)]
    expected = greedy(models / "target", prompts, 48)
    engine_options = {"scope": "a", "ngram": False, "memory_tokens": 1}
    options = {"log": tmp_path / "engine.log", "options": engine_options}
    with (
        start_service(models, "draft", tmp_path, *flags) as service,
        start_engine("0.36", models / "target", service.endpoint, **options) as engine,
    ):

        def tokens_per_step():
            before = engine.speculation()
            assert generate(engine, prompts, 48) == expected
            return engine.tokens_per_step(since=before)

        service.wait_healthy()
        engine.wait_healthy()
        assert eventually(lambda: "Drafting with" in engine.log.read_text())
        plain = max(tokens_per_step(), tokens_per_step())
        assert service.metric("starsd:adapter_swaps_total") == 0
        assert eventually(lambda: tokens_per_step() > 1.3 * plain, 300)
        assert service.metric("starsd:adapter_swaps_total") >= 1

        service.stop()
        service.start().wait_healthy()
        assert eventually(lambda: tokens_per_step() > 1.3 * plain, 30)
        assert service.metric("starsd:adapter_swaps_total") == 0
