"""Both kinds of step under each kind of parallelism, and under async scheduling.

Here the draft model's vocabulary is padded. In test_features.py, the target's is.
"""

import contextlib
import random
import re

import pytest

from tests.engine.tiny import (
    drafting,
    generate,
    greedy,
    on_each,
    prompt,
    sampled,
    start_engine,
    start_service,
)
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, has_no_sessions

pytestmark = pytest.mark.vllm
PROMPTS = [prompt(length) for length in (3, 30, 90, 91)]
TIMEOUT_MS = 300
SEED = 11
TENSOR = ["--tensor-parallel-size", 2]
PIPELINE = ["--pipeline-parallel-size", 2, "--async-scheduling"]
DATA = ["--data-parallel-size", 2, "--api-server-count", 1]
# For each set-up: vLLM's version, whether the engine uses the mailbox, and its flags.
SETUPS = {
    "tensor": ("0.36", False, TENSOR),
    "tensor-mailbox": ("0.36", True, TENSOR),
    "tensor-0.33": ("0.33", False, TENSOR),
    "pipeline": ("0.36", False, PIPELINE),
    "pipeline-mailbox": ("0.36", True, PIPELINE),
    "async": ("0.36", False, ["--async-scheduling"]),
    "data": ("0.36", False, DATA),
    "data-mailbox": ("0.36", True, DATA),
    "0.34-mailbox": ("0.34", True, []),
}
IN_CI = ("tensor-mailbox",)


class JitteryProxy(Proxy):
    """A proxy whose round trip changes at random with each delivery, up to `jitter_s`."""

    jitter_s = 0

    def deliver(self, target, data):
        self.round_trip_s = random.uniform(0, self.jitter_s)
        super().deliver(target, data)


@pytest.fixture(scope="module")
def answers(models):
    """The target's answers at temperature 0, and at temperature 1."""
    target = models / "target"
    return greedy(target, PROMPTS, 24), sampled(target, PROMPTS, 24, SEED)


@pytest.fixture(scope="module")
def service(models, tmp_path_factory):
    with start_service(models, "padded-draft", tmp_path_factory.mktemp("parallel")) as service:
        yield service.wait_healthy()


@pytest.mark.parametrize(
    "setup", [pytest.param(s, marks=() if s in IN_CI else pytest.mark.matrix) for s in SETUPS]
)
def test_output_is_the_same_with_late_replies_and_faults_of_ours(
    setup, models, service, answers, tmp_path
):
    version, overlap, flags = SETUPS[setup]
    flags = [*flags, "--worker-extension-cls", "tests.support.saboteur.Extension"]
    env = {"SABOTAGE": str(tmp_path / "sabotage"), "STARSD_OVERLAP": str(overlap)}
    env["STARSD_NGRAM"] = "false"  # So every accepted token is the service's.
    options = {"log": tmp_path / "engine.log", "env": env, "timeout_ms": TIMEOUT_MS}
    temperatures = [0, 1, 0, 1] if version >= "0.35" else [0] * len(PROMPTS)
    expected = [answers[temperature][row] for row, temperature in enumerate(temperatures)]
    logged = len(service.log.read_text())
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(JitteryProxy(service.endpoint))
        engine = start_engine(version, models / "target", proxy.endpoint, *flags, **options)
        stack.enter_context(engine).wait_healthy()

        def output(row):
            fields = {"request_id": f"r{row}", "temperature": temperatures[row], "seed": SEED}
            return generate(engine, PROMPTS[row], 24, **fields)[0]

        def outputs():
            return on_each(range(len(PROMPTS)), output)

        assert f"Using the {'mailbox' if overlap else 'blocking'} step" in engine.log.read_text()
        with drafting(engine):
            assert outputs() == expected
        names = set(re.findall(r"Engine (\S+) connected", service.log.read_text()[logged:]))
        # A data-parallel rank is an engine of its own. Other ranks share one connection.
        assert len(names) == (2 if setup.startswith("data") else 1)

        proxy.jitter_s = 2 * TIMEOUT_MS / 1000
        assert outputs() == expected
        proxy.jitter_s = 0

        (tmp_path / "sabotage").touch()
        assert outputs() == expected
        assert eventually(lambda: "starsd failed with ZeroDivisionError" in engine.log.read_text())
        assert has_no_sessions(service)
