"""The main job: real `vllm serve` engines, one real service, and real models."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest

from harness.launch import ROOT, TARGET_MODEL, Engine
from tests.engine.conftest import WINDOW, venv_of
from tests.support.prompts import PROMPTS
from tests.support.waiting import eventually

pytestmark = pytest.mark.vllm
FLAGS = ["--max-model-len", "512", "--max-num-seqs", "4", "--num-gpu-blocks-override", "17"]
STORY = "The lighthouse keeper's diary, 3 March: This morning a"
LONG_PROMPT = topics["exceptions"][:1900]
SEEDED = {"temperature": 1, "seed": 0, "max_tokens": 32}


@pytest.fixture(
    scope="module",
    params=["0.36", *(pytest.param(v, marks=pytest.mark.matrix) for v in ("0.35", "0.34"))],
)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def plain_answers(version, tmp_path_factory):
    """Plain vLLM's greedy answers, its answer to the long prompt, and its seeded answers."""
    log = tmp_path_factory.mktemp("plain") / "plain.log"
    with Engine(TARGET_MODEL, None, *FLAGS, log=log, venv=venv_of(version)) as plain:
        plain.wait_healthy()
        return SimpleNamespace(
            greedy=texts(plain),
            long=complete(plain, LONG_PROMPT).choices[0].text,
            seeded=texts(plain, **SEEDED),
        )


@pytest.fixture(scope="module")
def expected(plain_answers):
    return plain_answers.greedy


@pytest.fixture(scope="module")
def engines(version, expected, service, tmp_path_factory):
    """Two of our engines. They start after plain vLLM has ended, as three would take over 12 GB."""
    folder = tmp_path_factory.mktemp("engines")
    venv = venv_of(version)
    starsd = {"method": "starsd", "model": service.endpoint, "num_speculative_tokens": 4}
    # The machine is crowded, so one engine waits patiently, and one has the defaults.
    patient = {**starsd, "speculator_options": {"timeout_ms": 2000, "name": "patient"}}
    # All versions use one service, so each needs a scope that has none of the others' answers.
    options = {"venv": venv, "env": {"STARSD_SCOPE": version} if version >= "0.35" else {}}
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(
                Engine(TARGET_MODEL, config, *FLAGS, log=folder / f"{name}.log", **options)
            )
            for name, config in {"default": starsd, "patient": patient}.items()
        }
        yield {name: engine.wait_healthy() for name, engine in started.items()}


def complete(engine, prompt=PROMPTS, **options):
    """Request a completion. By default it is not stored, so it cannot speed up a later one."""
    usual = {"max_tokens": 48, "extra_body": {"vllm_xargs": {"starsd_scope": ""}}}
    options = {"model": TARGET_MODEL, "temperature": 0, **usual, **options}
    return engine.client().completions.create(prompt=prompt, **options)


def texts(engine, **options):
    return [choice.text for choice in complete(engine, **options).choices]


@pytest.mark.parametrize("name", ["default", "patient"])
def test_output_equals_plain_decoding_at_two_tokens_a_step(engines, expected, name):
    before = engines[name].speculation()
    assert texts(engines[name]) == expected
    assert engines[name].tokens_per_step(since=before) >= 2


def test_a_seed_gives_plain_decodings_sample_in_under_half_the_steps(
    engines, plain_answers, version
):
    if version == "0.34":
        pytest.skip("verification by equality needs vLLM 0.35 or later")
    before = engines["patient"].speculation()
    assert texts(engines["patient"], **SEEDED) == plain_answers.seeded
    assert engines["patient"].tokens_per_step(since=before) > 2


def test_a_prompt_of_several_windows_gets_the_models_drafts(engines, plain_answers, service):
    def from_the_model():
        return service.metric("starsd:engine_source_tokens_total", engine="patient", source="model")

    accepted_before = from_the_model()
    read_before = service.metric("starsd:prefill_tokens_total")
    completion = complete(engines["patient"], LONG_PROMPT)
    assert completion.usage.prompt_tokens > 3 * WINDOW
    assert completion.choices[0].text == plain_answers.long
    assert eventually(lambda: from_the_model() >= accepted_before + 8)
    assert service.metric("starsd:prefill_tokens_total") - read_before < 2 * WINDOW


def test_two_engines_share_passes_and_leave_no_session(engines, expected, service):
    before = service.metric("starsd:shared_passes_total")
    with ThreadPoolExecutor() as pool:
        for _ in range(3):  # The two engines' steps coincide only by chance.
            assert list(pool.map(texts, (engines["default"], engines["patient"]))) == [expected] * 2
            if service.metric("starsd:shared_passes_total") > before:
                break
    assert service.metric("starsd:shared_passes_total") > before
    assert service.metric("starsd:engine_accepted_tokens_total", engine="patient") > 0
    assert eventually(lambda: service.metric("starsd:num_sessions") == 0)


def test_a_request_outlives_the_service_and_drafting_resumes(engines, expected, service):
    engine = engines["patient"]
    pieces = []
    for chunk in complete(engine, PROMPTS[1], stream=True):
        pieces.append(chunk.choices[0].text)
        if len(pieces) == 3:
            service.kill()
    assert len(pieces) > 6
    assert "".join(pieces) == expected[1]

    service.start().wait_healthy()
    before = engine.speculation()
    assert texts(engine) == expected
    assert engine.tokens_per_step(since=before) >= 2


def test_an_answer_that_one_engine_gave_speeds_up_the_other_if_they_have_a_scope(
    engines, version, service
):
    answers = set()
    rates = []
    for engine, options in (("patient", {}), ("default", {"extra_body": {}}), ("patient", {})):
        before = engines[engine].speculation()
        answers.add(complete(engines[engine], STORY, **options).choices[0].text)
        rates.append(engines[engine].tokens_per_step(since=before))
    assert len(answers) == 1
    assert (rates[-1] > max(4, 1.3 * rates[0])) == (version >= "0.35"), rates
    assert (service.metric("starsd:memory_tokens") > 0) == (version >= "0.35")


def test_the_engine_warns_of_the_requests_that_vllm_refuses(engines, version):
    import openai

    log = engines["default"].log.read_text()
    [warning] = [line for line in log.splitlines() if "refuses requests that use" in line]
    for name, value in (("min_p", 0.1), ("logit_bias", {"5": 1})):
        options = {"temperature": 1, "max_tokens": 2, "extra_body": {name: value}}
        if version >= "0.35":
            assert complete(engines["default"], PROMPTS[0], **options).choices
            assert name not in warning
        else:
            with pytest.raises(openai.BadRequestError):
                complete(engines["default"], PROMPTS[0], **options)
            assert name in warning


def test_the_openai_example_runs(engines):
    command = [sys.executable, ROOT / "examples/openai_chat.py", engines["default"].url]
    assert "tokens" in subprocess.check_output(command, text=True)
