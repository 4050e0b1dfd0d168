"""EAGLE heads that run in the service, with real engines.

The heads are overfitted to these prompts so that drafts are accepted, which says nothing of their
quality. vLLM's own EAGLE methods are the reference for what a head should draft.
"""

import contextlib
import json
from types import SimpleNamespace

import pytest

from harness.launch import ROOT, Engine
from tests.engine.conftest import venv_of
from tests.engine.tiny import (
    FLAGS,
    K,
    drafting,
    generate,
    greedy,
    on_each,
    start_engine,
    start_service,
)
from tests.support.tiny_heads import AUX_LAYERS, HEADS, NUM_TOKENS, PROMPTS
from tests.support.waiting import has_no_sessions

pytestmark = pytest.mark.vllm
RECORDER = ["--worker-extension-cls", "tests.support.recorder.Extension"]
matrix = pytest.mark.matrix


@pytest.fixture(
    scope="module",
    params=[
        ("speculators", "0.36"),
        pytest.param(("eagle", "0.36"), marks=matrix),
        pytest.param(("eagle3", "0.34"), marks=matrix),
    ],
    ids="-".join,
)
def rig(request, heads, tmp_path_factory):
    """Two engines that share a head in the service, and one that runs the same head itself."""
    name, version = request.param
    folder = tmp_path_factory.mktemp("heads")
    eagle3 = HEADS[name][0]
    target = heads / "target"
    options = {"ngram": False}
    if eagle3:
        options["aux_layers"] = AUX_LAYERS
    built_in = {"method": "eagle3" if eagle3 else "eagle", "model": str(heads / name)}
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(start_service(heads, name, folder, "--target-model", target))
        engines = [
            start_engine(
                version, target, service.endpoint, *RECORDER, "--enable-prefix-caching",
                log=folder / f"{label}.log", env={"DRAFTS": folder / label}, options=options,
            )
            for label in ("ours", "second")
        ]  # fmt: skip
        reference = Engine(
            target, {**built_in, "num_speculative_tokens": K}, *FLAGS, *RECORDER,
            log=folder / "vllm.log", venv=venv_of(version),
            env={"DRAFTS": folder / "vllm", "PYTHONPATH": ROOT},
        )  # fmt: skip
        for engine in (*engines, reference):
            stack.enter_context(engine)
        for server in (*engines, reference, service):
            server.wait_healthy()
        expected = dict(zip(map(tuple, PROMPTS), greedy(target, PROMPTS, NUM_TOKENS), strict=True))

        def same(engine, prompts=PROMPTS, **fields):
            """Assert that the engine gives the target's greedy answers."""
            found = generate(engine, prompts, NUM_TOKENS, **fields)
            assert found == [expected[tuple(each)] for each in prompts]

        yield SimpleNamespace(
            service=service, ours=engines[0], second=engines[1], reference=reference, same=same,
            folder=folder, target=target,
        )  # fmt: skip


def drafts_by_history(path):
    lines = map(json.loads, path.read_text().splitlines())
    return {tuple(history): draft for history, draft, *_ in lines}


def test_our_drafts_equal_those_of_vllms_own_method(rig):
    """The longest prompt is prefilled in three chunks."""
    on_each((rig.ours, rig.reference), lambda engine: rig.same(engine, cache_salt="unseen"))
    ours = drafts_by_history(rig.folder / "ours")
    theirs = drafts_by_history(rig.folder / "vllm")
    # vLLM drafts once more after a request's last token.
    unfinished = [
        history
        for history in theirs
        if any(
            history[: len(p)] == tuple(p) and len(history) < len(p) + NUM_TOKENS for p in PROMPTS
        )
    ]
    assert len(unfinished) > 30
    assert [ours.get(history) for history in unfinished] == [theirs[h] for h in unfinished]
    assert 1.5 < rig.reference.tokens_per_step() < K  # Some tokens pass, and some do not.


def test_two_engines_share_the_head(rig):
    def run(engine):
        with drafting(engine, 1.5):
            rig.same(engine, cache_salt="shared")

    on_each((rig.ours, rig.second), run)
    engines = rig.service.status()["engines"].values()
    assert sum(each["accepted_tokens"] > 0 for each in engines) == 2
    assert has_no_sessions(rig.service)


def test_drafting_goes_on_after_a_prefix_cache_hit(rig):
    generate(rig.ours, PROMPTS[3], 2)
    before = rig.service.metric("starsd:prefill_tokens_total")
    with drafting(rig.ours, 1.2):
        rig.same(rig.ours, PROMPTS[3:])
    assert 0 < rig.service.metric("starsd:prefill_tokens_total") - before < 32


def test_drafting_goes_on_after_preemption(rig):
    before = rig.ours.metric("vllm:num_preemptions_total")
    with drafting(rig.ours, 1.2):
        on_each("abcdef", lambda salt: rig.same(rig.ours, PROMPTS[3:], cache_salt=salt))
    assert rig.ours.metric("vllm:num_preemptions_total") > before
    assert has_no_sessions(rig.service)


def test_a_request_outlives_the_service_and_drafting_resumes(rig):
    fields = {"ignore_eos": True, "return_token_ids": True}
    options = {"model": "tiny", "max_tokens": 100, "temperature": 0, "extra_body": fields}
    tokens = []
    before = rig.ours.speculation()
    for chunk in rig.ours.client().completions.create(prompt=PROMPTS[1], stream=True, **options):
        if not tokens:
            rig.service.kill()
        tokens += chunk.choices[0].token_ids
    assert [tokens] == greedy(rig.target, PROMPTS[1:2], 100)
    assert rig.ours.tokens_per_step(since=before) < 1.2
    rig.service.start().wait_healthy()
    with drafting(rig.ours, 1.2):
        rig.same(rig.ours, cache_salt="again")
