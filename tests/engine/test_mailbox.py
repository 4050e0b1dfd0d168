"""The mailbox step in vLLM 0.36 with async scheduling. test_parallel.py has other set-ups."""

import contextlib
import json
import re
from types import SimpleNamespace

import psutil
import pytest

from harness.launch import Engine
from tests.engine.test_features import FORMS
from tests.engine.tiny import (
    FLAGS,
    K,
    abort,
    drafting,
    generate,
    greedy,
    prompt,
    start_engine,
    start_service,
)
from tests.mailbox.test_courier import has_ended
from tests.support.waiting import eventually, has_no_sessions

pytestmark = pytest.mark.vllm
# Without this setting, a random model would write white space for ever.
GRAMMAR = ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']


@pytest.fixture(scope="module")
def rig(models, tmp_path_factory):
    """Our engine and its service, and an engine with vLLM's `suffix` method for comparison."""
    folder = tmp_path_factory.mktemp("mailbox")
    target = models / "target"
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(start_service(models, "draft", folder))
        ours = start_engine(
            "0.36",
            target,
            service.endpoint,
            "--async-scheduling",
            *GRAMMAR,
            log=folder / "ours.log",
            env={"STARSD_CPU_OPS_FORK": "0"},  # `vllm serve` does not fork by default.
            options={"overlap": True, "scope": "tests"},
            num_speculative_tokens_per_batch_size=[[1, 4, K], [5, 5, 1], [6, 8, 0]],
        )
        stack.enter_context(ours)
        config = {"method": "suffix", "num_speculative_tokens": K}
        suffix = stack.enter_context(
            Engine(target, config, *FLAGS, *GRAMMAR, log=folder / "suffix.log")
        )
        for server in (service, ours, suffix):
            server.wait_healthy()

        def same(prompts, max_tokens, engine=ours, **fields):
            """Assert that the engine gives the target's greedy answers."""
            found = generate(engine, prompts, max_tokens, **fields)
            assert found == greedy(target, prompts, max_tokens)

        yield SimpleNamespace(service=service, ours=ours, suffix=suffix, same=same, target=target)


def courier_of(engine):
    processes = psutil.Process(engine.process.pid).children(recursive=True)
    [courier] = [each for each in processes if "starsd_vllm.mailbox" in each.cmdline()]
    return courier


def test_the_services_drafts_are_accepted(rig):
    with drafting(rig.ours):
        rig.same([prompt(length) for length in (3, 30, 200)], 24)
    assert rig.service.metric("starsd:engine_accepted_tokens_total") > 30
    assert list(rig.service.status()["engine_steps"].values()) == ["mailbox"]


def test_preempted_requests_are_the_same_and_leave_no_session(rig):
    with drafting(rig.ours):
        rig.same([prompt(150, seed) for seed in range(4)], 60)
    assert rig.ours.metric("vllm:num_preemptions_total") > 0
    assert has_no_sessions(rig.service)


def test_an_aborted_request_is_freed_and_its_id_can_be_used_again(rig):
    abort(rig.ours, "the-same")
    with drafting(rig.ours):
        rig.same([prompt(21)], 24, request_id="the-same")
    assert has_no_sessions(rig.service)


def test_a_json_schema_holds(rig):
    options = {"model": "tiny", "temperature": 0, "max_tokens": 150, **FORMS["schema"]}
    options["messages"] = [{"role": "user", "content": "Two colours?"}]
    expected, *found = (
        engine.client().chat.completions.create(**options).choices[0].message.content
        for engine in (rig.suffix, rig.ours, rig.ours)  # The second time, we know the answer.
    )
    assert found == [expected] * 2
    assert json.loads(expected)["a"] in ("red", "green")


def test_a_large_batch_gets_its_own_k(rig):
    before = rig.ours.speculation()
    rig.same([prompt(4, seed) for seed in range(8)], 12)
    assert (rig.ours.speculation()[1] - before[1]) < 8 * 12 / 4


def test_a_request_outlives_its_courier_and_drafting_resumes(rig):
    courier = courier_of(rig.ours)
    tokens = []
    body = {"ignore_eos": True, "return_token_ids": True}
    for chunk in rig.ours.client().completions.create(
        model="tiny", prompt=prompt(22), max_tokens=60, temperature=0, stream=True, extra_body=body
    ):
        if not tokens:
            courier.kill()
        tokens += chunk.choices[0].token_ids
    assert [tokens] == greedy(rig.target, [prompt(22)], 60)
    with drafting(rig.ours):
        rig.same([prompt(23)], 24)
    assert courier_of(rig.ours) != courier


def test_with_a_dead_service_it_drafts_as_well_as_suffix(rig):
    """Each prompt comes twice, and then once more with another start."""
    rig.service.kill()
    prompts = [prompt(24, seed) for seed in range(3)]
    rates = []
    for engine in (rig.ours, rig.suffix):
        before = engine.speculation()
        for batch in (prompts, prompts, [[5, *text] for text in prompts]):
            rig.same(batch, 18, engine)
        rates.append(engine.tokens_per_step(since=before))
    assert rates[0] >= 0.98 * rates[1] > 1.2


@pytest.mark.parametrize("fields", [{"starsd_scope": "customer-17"}, {"starsd": "off"}], ids=str)
def test_a_request_can_keep_its_answer_out_of_the_scope(rig, fields):
    rig.service.kill()

    def rate(**more):
        before = rig.ours.speculation()
        rig.same([prompt(24, str(fields))], 10, **more)
        return rig.ours.tokens_per_step(since=before)

    kept_out = rate(vllm_xargs=fields)
    unaided = rate()
    recalled = rate()
    assert max(kept_out, unaided) < 2 < recalled


def test_the_courier_ends_when_the_engine_is_killed(rig):
    assert not re.search("starsd failed|courier failed", rig.ours.log.read_text())
    courier = courier_of(rig.ours)
    rig.ours.kill()
    assert eventually(lambda: has_ended(courier))
