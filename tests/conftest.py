import contextlib
import functools
import logging
import os
import random
import shutil
import signal
import sys
import warnings

import pytest
from hypothesis import HealthCheck, settings
from starsd_cpu_ops import speed_up_interpreter

from harness.launch import Service

# Triton reads this when it is imported.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Several engines share the cores, so none of them may spin. See patches/cpu-ops/env.sh.
os.environ.setdefault("STARSD_CPU_OPS_SLEEP", "1")

# A shell starts a background job with SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = any(map(item.get_closest_marker, ("vllm", "tools")))
    if report.skipped and required and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI must run this test. {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    if "triton" in sys.modules:
        speed_up_interpreter()


@pytest.fixture(autouse=True)
def logs_as_found():
    """A command that runs in this process sets them up for itself."""
    yield
    for name in ("starsd_vllm", "starsd_vllm.client"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def seeded_salts(monkeypatch):
    """A learner's salts decide which of its samples collide, and so where its trials end."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)


@pytest.fixture
def nan_where_unwritten():
    """Fills `torch.empty` with NaN. The rows of padding stay so, and must reach no other row."""
    import torch

    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def toy_service(tmp_path):
    """Starts real services with the toy model: all of the service but the model."""
    with contextlib.ExitStack() as stack:

        def start(*flags, model="toy", module="tests.support.toy", **options):
            log = tmp_path / "service.log"
            service = Service(model, *flags, log=log, module=module, **options)
            return stack.enter_context(service).wait_healthy()

        yield start


@pytest.fixture
def memory_service(toy_service):
    return functools.partial(toy_service, model="--memory-only", module="starsd_vllm.cli")


@pytest.fixture
def load(tmp_path):
    """Runs `starsd control load` on these records, into the scope "a". Returns its exit status."""
    from tests.support.loading import load

    return functools.partial(load, tmp_path)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.support.tiny_target import save_models

    save_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    from tests.support.tiny_heads import save_heads

    save_heads(folder := tmp_path_factory.mktemp("heads"))
    return folder
