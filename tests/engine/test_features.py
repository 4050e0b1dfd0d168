"""vLLM's features and the service's faults, each compared with plain vLLM of the same version.

The target's vocabulary is padded by 128 rows. A step takes at most 64 tokens, and the KV cache
holds 768.
"""

import base64
import contextlib
import functools
import io
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.engine.tiny import (
    MAX_LEN,
    abort,
    drafting,
    generate,
    on_each,
    prompt,
    sampled,
    start_engine,
    start_service,
)
from tests.support.liar import Liar
from tests.support.sampling import NUM_SAMPLES, TOP_P, fit
from tests.support.tiny_target import HIDDEN, PADDING, VOCAB_SIZE
from tests.support.waiting import eventually, has_no_sessions

pytestmark = pytest.mark.vllm
MIXED = [prompt(length) for length in (3, 30, 90)]
SCHEMA = {
    "type": "object",
    "properties": {name: {"enum": ["red", "green"]} for name in "ab"},
    "required": ["a", "b"],
    "additionalProperties": False,
}
FORMS = {
    "schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": SCHEMA}}
    },
    "tool call": {
        "tools": [{"type": "function", "function": {"name": "c", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "c"}},
    },
}
# The sampling parameters with which a seeded request must still equal plain decoding.
SAMPLINGS = {
    "top-p": {"temperature": 0.6, "top_p": 0.8},
    "top-k": {"top_k": 3},
    "min-p": {"min_p": 0.2},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    "several samples": {"n": 3},
}


MORE_SETUPS = ("0.36 mailbox", "0.35", "0.35 mailbox", "0.34", "0.34 mailbox", "0.33")


@pytest.fixture(
    scope="module",
    params=["0.36", *(pytest.param(v, marks=pytest.mark.matrix) for v in MORE_SETUPS)],
)
def rig(request, models, tmp_path_factory):
    """A plain engine, and one of ours with its service."""
    version = request.param.split()[0]
    uses_mailbox = request.param.endswith("mailbox")
    folder = tmp_path_factory.mktemp("features")
    target = models / "padded-target"
    flags = ["--enable-lora", "--max-lora-rank", 8, "--lora-modules", f"tuned={models / 'lora'}"]
    flags.append("--enable-prefix-caching")
    if version >= "0.35":
        flags.append("--enable-prompt-embeds")
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    # Without this setting, a random model would write white space for ever.
    flags += [
        "--structured-outputs-config",
        '{"backend": "xgrammar", "disable_any_whitespace": true}',
    ]
    # That setting does not reach structural tags, so tool calls use a JSON schema instead.
    env = {"VLLM_ENFORCE_STRICT_TOOL_CALLING": "0"}
    env["STARSD_OVERLAP"] = str(uses_mailbox)
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(start_service(models, "draft", folder))
        plain, ours = (
            stack.enter_context(
                start_engine(version, target, endpoint, *flags, log=folder / name, env=env)
            )
            for name, endpoint in (("plain.log", None), ("ours.log", service.endpoint))
        )
        for server in (service, plain, ours):
            server.wait_healthy()

        def same(*args, **fields):
            """Assert that both engines give the same answers, and return those."""
            expected, found = on_each(
                (plain, ours), lambda engine: generate(engine, *args, **fields)
            )
            assert found == expected
            return found

        yield SimpleNamespace(
            version=version,
            service=service,
            plain=plain,
            ours=ours,
            same=same,
            folder=folder,
            # From 0.35 on, a request that samples with a seed equals plain decoding too.
            seeded={"temperature": 1, "seed": 5} if version >= "0.35" else {},
        )


@pytest.fixture
def seeded(rig):
    if not rig.seeded:
        pytest.skip("verification by equality needs vLLM 0.35 or later")
    return rig.seeded


def tokens_read(rig, *args, **fields):
    """Run a request, and return how many tokens the service prefilled for it."""
    before = rig.service.metric("starsd:prefill_tokens_total")
    generate(rig.ours, *args, **fields)
    return rig.service.metric("starsd:prefill_tokens_total") - before


def test_a_padded_target_drafts_with_a_padded_id_in_its_prompt(rig):
    with drafting(rig.ours):
        rig.same([*MIXED, [VOCAB_SIZE + PADDING - 1, *prompt(40)]], 24)


def test_prompts_that_end_near_the_length_limit_finish(rig):
    for short in range(1, 7):
        [tokens] = rig.same(prompt(MAX_LEN)[:-short], short)
        assert len(tokens) == short


def test_a_prompt_in_ten_chunks_in_a_batch_with_a_decoding_request(rig):
    with drafting(rig.ours):
        rig.same([prompt(5), prompt(600)], 24)


def test_preempted_requests_are_the_same_and_leave_no_session(rig):
    before = rig.ours.metric("vllm:num_preemptions_total")
    rig.same([prompt(150, seed) for seed in range(4)], 60)
    assert rig.ours.metric("vllm:num_preemptions_total") > before
    assert has_no_sessions(rig.service)


def test_a_disconnected_request_is_freed_and_its_id_can_be_used_again(rig):
    abort(rig.ours, "the-same")
    with drafting(rig.ours):
        rig.same(prompt(21), 24, request_id="the-same")
    assert has_no_sessions(rig.service)


def test_several_samples_and_beam_search_are_complete(rig):
    assert [len(each) for each in generate(rig.ours, prompt(12), 8, n=4, temperature=1)] == [8] * 4

    def beams(engine):
        options = {
            "n": 2,
            "max_tokens": 5,
            "temperature": 0,
            "extra_body": {"use_beam_search": True},
        }
        reply = engine.client().completions.create(model="tiny", prompt=prompt(12), **options)
        return [choice.text for choice in reply.choices]

    assert beams(rig.ours) == beams(rig.plain)
    assert has_no_sessions(rig.service)


def test_base_and_lora_requests_in_one_batch(rig):
    base, tuned = on_each(("tiny", "tuned"), lambda model: rig.same(prompt(25), 24, model=model))
    assert base != tuned


def test_logprobs_and_stop_strings(rig):
    def chat(engine, **fields):
        options = {"model": "tiny", "temperature": 0, "max_tokens": 20, "logprobs": True}
        messages = [{"role": "user", "content": "rain from the west"}]
        return (
            engine.client()
            .chat.completions.create(messages=messages, **options, **fields)
            .choices[0]
        )

    for top_logprobs in (0, 2):
        expected, found = (chat(e, top_logprobs=top_logprobs) for e in (rig.plain, rig.ours))
        assert found.message.content == expected.message.content
        logprobs = [
            [each.logprob for each in choice.logprobs.content] for choice in (found, expected)
        ]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    stop = next(char for char in expected.message.content[5:] if char.isalpha())
    expected, found = (chat(engine, stop=[stop]) for engine in (rig.plain, rig.ours))
    assert (found.message.content, found.finish_reason) == (expected.message.content, "stop")


def test_a_prefix_is_reused_as_far_as_the_engines_hit_and_never_across_salts(rig):
    text = prompt(300, seed=1)
    assert tokens_read(rig, text, 4, cache_salt="a") >= 300
    assert tokens_read(rig, text, 4, cache_salt="b") >= 300
    again = tokens_read(rig, text, 4, cache_salt="b")
    if rig.version == "0.33":  # It does not tell us of a cache hit.
        assert again >= 300
    else:
        assert again < 64


def test_a_request_is_not_taken_for_a_finished_one_of_the_same_length_and_end(rig):
    """The second prompt is new to the service, so the service must prefill it."""
    first = prompt(50, seed=6)
    [answer] = generate(rig.ours, first, 2)
    assert tokens_read(rig, prompt(10, seed=7) + first[10:] + answer, 4) >= 50


def test_requests_that_must_not_leave_the_engine(rig):
    """Which requests we can recognise depends on the version. docs/reference.md has the table."""
    one_token = tokens_read(rig, prompt(200, seed=2), 1)
    opted_out = tokens_read(rig, prompt(200, seed=3), 8, vllm_xargs={"starsd": "off"})
    assert (opted_out == 0) == (rig.version >= "0.35")
    assert one_token == 0 or rig.version == "0.33"
    if rig.version >= "0.35":  # Send prompt embeddings together with a request of text.
        data = io.BytesIO()
        torch.save(torch.linspace(-50, 50, 200 * HIDDEN).sin().view(200, HIDDEN), data)
        embedded = {"prompt": None, "prompt_embeds": base64.b64encode(data.getvalue()).decode()}
        before = rig.service.metric("starsd:prefill_tokens_total")
        on_each((embedded, {"prompt": prompt(20, seed=5)}), lambda fields: rig.same(**fields))
        assert 20 <= rig.service.metric("starsd:prefill_tokens_total") - before < 30


def test_sampling_keeps_the_targets_distribution(rig, models):
    text = prompt(6)
    before = rig.ours.speculation()
    fields = {"temperature": 1, "top_p": TOP_P, "n": 100}
    samples = [
        each for _ in range(NUM_SAMPLES // 100) for each in generate(rig.ours, text, 3, **fields)
    ]
    assert rig.ours.tokens_per_step(since=before) > 1.2
    assert fit(models / "padded-target", text, samples) > 0.001


def test_a_seed_gives_plain_decodings_tokens_in_under_half_the_steps(rig, seeded, models):
    with drafting(rig.ours, 2.1):
        found = rig.same(MIXED, 32, **seeded)
    assert found == sampled(models / "padded-target", MIXED, 32, seeded["seed"])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_seed_gives_plain_decodings_tokens_with(rig, seeded, sampling):
    with drafting(rig.ours, 1.5):
        found = rig.same(MIXED[:2], 20, **seeded | SAMPLINGS[sampling])
    assert len(set(map(tuple, found))) == len(found)


def test_a_seed_gives_plain_decodings_logprobs(rig, seeded):
    def logprobs(engine):
        options = {"model": "tiny", "prompt": MIXED[1], "max_tokens": 16, "logprobs": 2}
        return engine.client().completions.create(**options, **seeded).choices[0].logprobs

    expected, found = on_each((rig.plain, rig.ours), logprobs)
    assert found.tokens == expected.tokens
    assert found.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-3)
    assert list(map(set, found.top_logprobs)) == list(map(set, expected.top_logprobs))


def test_a_seed_gives_plain_decodings_structured_output(rig, seeded):
    fields = {"ignore_eos": False, **FORMS["schema"], **seeded}
    found = rig.same(MIXED[0], 60, n=4, **fields)
    assert len(set(map(tuple, found))) > 1


def test_preempted_samples_keep_their_seeds_whether_they_came_with_one_or_not(rig, seeded):
    def counts():
        tokens = [
            rig.service.metric(f"starsd:{kind}draft_tokens_total") for kind in ("", "seeded_")
        ]
        return np.array([rig.ours.metric("vllm:num_preemptions_total"), *tokens])

    prompts = [prompt(150, seed) for seed in range(4)]
    assert has_no_sessions(rig.service)
    for run in (functools.partial(rig.same, **seeded), functools.partial(generate, rig.ours)):
        before = counts()
        # Greedy drafts would make under 2 tokens a step.
        with drafting(rig.ours, 2.5):
            run(prompts, 60, temperature=1)
        assert has_no_sessions(rig.service)
        num_preemptions, num_drafted, num_seeded = counts() - before
        assert num_preemptions > 0
        assert num_seeded == num_drafted


def test_a_paused_service(rig):
    rig.service.signal(signal.SIGSTOP)
    try:
        rig.same(MIXED)
        rig.same(MIXED, **rig.seeded)
    finally:
        rig.service.signal(signal.SIGCONT)
    assert recovers(rig)


def recovers(rig):
    """Whether the engine gets good drafts from the service again, and leaves no session there."""

    def is_drafting():
        before = rig.ours.speculation()
        drafted_before = rig.service.metric("starsd:draft_tokens_total")
        rig.same(MIXED[0], 24)
        from_service = rig.service.metric("starsd:draft_tokens_total") > drafted_before
        return from_service and rig.ours.tokens_per_step(since=before) >= 2

    return eventually(is_drafting, 60) and has_no_sessions(rig.service)


@pytest.fixture(scope="class")
def port(rig):
    """Stop the service, and yield its port. Afterwards, the engine must use the service again."""
    rig.service.kill()
    yield rig.service.port
    rig.service.start().wait_healthy()
    assert recovers(rig)


def test_a_service_that_dies_in_the_middle_of_an_answer(rig):
    assert has_no_sessions(rig.service)
    with ThreadPoolExecutor(1) as pool:
        answering = pool.submit(rig.same, MIXED, 60, **rig.seeded)
        assert eventually(lambda: rig.service.metric("starsd:num_sessions"))
        rig.service.kill()
        answering.result()
    rig.service.start().wait_healthy()
    assert recovers(rig)


class TestAnotherServiceOnThePort:
    def test_that_drafts_impossible_ids(self, rig, port):
        rows = [[VOCAB_SIZE] * 5, [VOCAB_SIZE + PADDING] * 5, [2**32 - 1] * 5, list(range(3, 200))]
        with Liar(port, rows[0]) as liar:
            assert eventually(lambda: rig.same(MIXED[0], 4) and liar.num_tables)
            for row in rows:
                liar.row = row
                before = liar.num_tables
                rig.same(MIXED[1], 6)
                rig.same(MIXED[1], 6, **rig.seeded)
                assert liar.num_tables > before

    @pytest.mark.parametrize("form", FORMS)
    def test_whose_drafts_all_break_the_schema(self, rig, port, form):
        messages = [{"role": "user", "content": "Two colours?"}]
        options = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 150}
        options |= FORMS[form]

        def text(message):
            if form == "schema":
                return message.content or ""
            return "".join(call.function.arguments or "" for call in message.tool_calls or [])

        create = rig.ours.client().chat.completions.create
        with Liar(port, [1] * 5) as liar:  # Token 1 is <s>.
            assert eventually(lambda: rig.same(MIXED[0], 4) and liar.num_tables)
            whole = text(create(**options).choices[0].message)
            streamed = "".join(text(c.choices[0].delta) for c in create(**options, stream=True))
        assert json.loads(whole)["a"] in ("red", "green")
        expected = rig.plain.client().chat.completions.create(**options).choices[0].message
        assert whole == streamed == text(expected)

    def test_with_another_tokenizer(self, rig, port, models):
        """A random model's translated drafts are useless, so only check that they arrive."""
        with start_service(models, "stranger", rig.folder, port=port) as stranger:
            stranger.wait_healthy()
            assert eventually(lambda: rig.same(MIXED[0]) and stranger.status()["totals"]["passes"])
            assert all(map(rig.same, MIXED))
            assert rig.same(MIXED[1], **rig.seeded)
            assert stranger.metric("starsd:engine_outcomes_total", outcome="used")
            assert stranger.metric("starsd:failed_passes_total") == 0
        assert "stranger at" in rig.ours.log.read_text()
        assert "so its drafts are translated" in rig.ours.log.read_text()
