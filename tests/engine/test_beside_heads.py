"""Each method beside its head on a real engine, against that head under its own name.

The EAGLE heads are overfitted to PROMPTS, and are sure but wrong on others. The rest are random.
"""

import json
import re

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.launch import Service, free_port
from starsd_vllm import DraftClient
from tests.engine.conftest import run_offline
from tests.engine.tiny import MAX_LEN, K, greedy, prompt, start_service
from tests.support.sampling import NUM_SAMPLES, TOP_P, fit, next_token_probs
from tests.support.tiny_heads import PROMPTS

pytestmark = pytest.mark.vllm
# Another engine of the scope has given the first part of each answer.
PROMPT, NUM_KNOWN, NUM_TOKENS = prompt(30, seed=1), 17, 24
HEADS = ("mtp", "mtp-modules", "eagle3", "eagle", "dflash")
METHODS = {"mtp-modules": "mtp", "dflash2": "dflash"}
LLM = {"max_model_len": MAX_LEN, "max_num_seqs": 4, "max_num_batched_tokens": 64}
LLM |= {"block_size": 32, "num_gpu_blocks_override": 24}
LLM |= {"worker_extension_cls": "tests.support.recorder.Extension"}
SABOTEUR = "tests.support.saboteur.Extension"


def target_of(heads, name):
    return heads / (name if name.startswith("mtp") else "target")


def job(heads, name, drafts, prompts=(PROMPT,), num_tokens=NUM_TOKENS, **options):
    """Without options, the head runs under its own name."""
    config = {"method": METHODS.get(name, name), "num_speculative_tokens": K}
    if not name.startswith("mtp"):
        config["model"] = str(heads / name)
    if options:
        config |= {"method": f"starsd+{config['method']}", "speculator_options": options}
    params = {"max_tokens": num_tokens, "ignore_eos": True}
    return {
        "llm": {"model": str(target_of(heads, name)), "speculative_config": config, **LLM},
        "batches": [[[{"prompt_token_ids": tokens}, params] for tokens in prompts]],
        "env": {"DRAFTS": str(drafts)},
    }


def sampling(job, tokens, k, *requests, **config):
    """The same job, but the head draws its drafts, and each request is a batch of its own."""
    config |= {"draft_sample_method": "probabilistic", "num_speculative_tokens": k}
    job["llm"]["speculative_config"] |= config
    params = {"temperature": 1, "top_p": TOP_P, "ignore_eos": True}
    batches = [[[{"prompt_token_ids": tokens}, params | each]] for each in requests]
    return job | {"batches": batches}


def teach(endpoint, target, scope, prompt, answer):
    tokenizer = AutoTokenizer.from_pretrained(target)
    with DraftClient(endpoint, tokenizer, scope=scope, required=True) as client:
        client.open("a", prompt)
        client.propose({"a": answer}, 0)
        client.release("a")


def drafts_in(path):
    lines = map(json.loads, path.read_text().splitlines())
    return {tuple(history): (draft, swapped) for history, draft, swapped in lines}


def tokens_per_step(results):
    counters = results["counters"]
    accepted = counters["vllm:spec_decode_num_accepted_tokens"]
    return 1 + accepted / counters["vllm:spec_decode_num_drafts"]


@pytest.fixture(
    scope="module",
    params=["0.36", *(pytest.param(v, marks=pytest.mark.matrix) for v in ("0.35", "0.34"))],
)
def results(request, heads, tmp_path_factory):
    folder, ours, alone = tmp_path_factory.mktemp("beside"), {}, {}
    with Service("--memory-only", log=folder / "service.log") as service:
        options = {"endpoint": service.wait_healthy().endpoint}
        options["scope_all_requests"] = request.param == "0.34"
        for name in HEADS:
            [answer] = greedy(target := target_of(heads, name), [PROMPT], NUM_KNOWN)
            teach(service.endpoint, target, name, PROMPT, answer)
            ours[name] = job(heads, name, folder / name, scope=name, timeout_ms=3000, **options)
            alone[f"{name}-alone"] = job(heads, name, folder / f"{name}-alone")
        longer = (heads, "eagle3", folder / "unread", PROMPTS[:3], 40)
        dead = options | {"endpoint": f"tcp://127.0.0.1:{free_port()}", "scope": "dead"}
        ours["dead"], alone["longer-alone"] = job(*longer, **dead), job(*longer)
        if request.param == "0.36":
            alone["cold"] = cold = job(
                heads, "eagle3", folder / "cold", [PROMPT[:4] * 8], **options
            )
            cold["llm"]["speculative_config"]["draft_temperature_scale"] = 0
            cold["batches"][0][0][1] = {"max_tokens": 8, "temperature": 0.05, "seed": 1}
            cold["batches"].append([[cold["batches"][0][0][0], {"max_tokens": 8}]])
        runs = [(jobs, run_offline(request.param, folder, **jobs)) for jobs in (ours, alone)]
        found = {name: result(name) for jobs, result in runs for name in jobs}
        found["num_kept"] = service.metric("starsd:memory_tokens") - len(HEADS) * NUM_KNOWN
    return found | {"folder": folder}


@pytest.mark.parametrize("name", HEADS)
def test_the_output_is_the_targets_own(results, heads, name):
    assert results[name]["batches"] == [[greedy(target_of(heads, name), [PROMPT], NUM_TOKENS)]]
    assert "Using the mailbox step" in results[name]["log"]
    assert "starsd failed" not in results[name]["log"]


@pytest.mark.parametrize("name", HEADS)
def test_an_answer_that_the_scope_has_seen_is_drafted_whole(results, name):
    text = PROMPT + results[name]["batches"][0][0][0][:NUM_KNOWN]
    drafts = drafts_in(results["folder"] / name)
    known = {len(history): draft for history, (draft, _) in drafts.items()}
    for length in range(len(PROMPT) + 1, len(text) - K, K + 1):
        assert known[length] == text[length : length + K]


@pytest.mark.parametrize("name", HEADS)
def test_after_our_drafts_the_head_drafts_as_it_does_alone(results, name):
    ours, alone = (drafts_in(results["folder"] / each) for each in (name, f"{name}-alone"))
    first_swap = min(len(history) for history, (_, swapped) in ours.items() if swapped)
    kept = [h for h, (_, swapped) in ours.items() if not swapped and len(h) > first_swap]
    compared = [history for history in kept if history in alone and -1 not in ours[history][0]]
    assert len(compared) >= 3
    assert [ours[history] for history in compared] == [alone[history] for history in compared]


def test_the_offline_llms_answers_are_kept(results):
    assert results["num_kept"] >= len(HEADS) * (NUM_TOKENS - K - 1)


def test_a_seeded_request_keeps_the_heads_drafts_where_those_are_greedy(results):
    """The same prompt follows at temperature 0, and then takes our drafts."""
    if "cold" not in results:
        pytest.skip("only vLLM 0.36 has draft_temperature_scale")
    lines = list(map(json.loads, (results["folder"] / "cold").read_text().splitlines()))
    second = [at for at, (history, _, _) in enumerate(lines) if len(history) == 33][-1]
    swaps = [is_swapped for _, _, is_swapped in lines]
    assert (second > 0, any(swaps[:second]), any(swaps[second:])) == (True, False, True)


def test_with_a_dead_service_it_drafts_as_well_as_the_head_alone(results):
    assert results["dead"]["batches"] == results["longer-alone"]["batches"]
    assert tokens_per_step(results["dead"]) >= 0.99 * tokens_per_step(results["longer-alone"]) > 1.5


@pytest.mark.matrix
def test_a_prefill_engine_that_verifies_no_drafts_runs_its_head_alone(heads, tmp_path):
    one = job(
        heads, "eagle3", tmp_path / "drafts", num_tokens=3, endpoint=f"127.0.0.1:{free_port()}"
    )
    one["llm"]["speculative_config"]["prefill_skip_draft_verification"] = True
    one["llm"]["kv_transfer_config"] = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "kv")},
    }
    found = run_offline("0.36", tmp_path, one=one)("one")
    assert found["batches"] == [[greedy(heads / "target", [PROMPT], 3)]]
    assert "The head runs alone, since this engine verifies no drafts" in found["log"]


@pytest.fixture(scope="module")
def drafter(heads, tmp_path_factory):
    """A service whose draft model is the target itself."""
    with start_service(heads, "target", tmp_path_factory.mktemp("drafter")) as service:
        yield {"endpoint": service.wait_healthy().endpoint, "timeout_ms": 3000}


@pytest.mark.matrix
def test_two_ranks_with_preemption_async_scheduling_and_faults_of_ours(heads, drafter, tmp_path):
    """The head has not seen these prompts, and alone makes under 1.4 tokens a step on them."""
    prompts, seeded = [prompt(60, seed) for seed in range(3)], {"seed": 7, "max_tokens": 8}
    options = drafter | {"min_confidence": 0}
    jobs = {name: job(heads, "eagle3", "", prompts, 14, **options) for name in ("ours", "deaf")}
    for each in jobs.values():
        each["batches"] += sampling(each, prompts[0], 3, seeded)["batches"]
        each["llm"] |= {"tensor_parallel_size": 2, "worker_extension_cls": SABOTEUR}
        each["llm"] |= {"async_scheduling": True, "max_model_len": 96, "num_gpu_blocks_override": 6}
        each["env"] = {"STARSD_CPU_OPS_ASYNC": "1", "SABOTAGE": str(tmp_path)}
    jobs["deaf"]["env"] = {"STARSD_CPU_OPS_ASYNC": "1", "DEAF": "1"}
    del jobs["deaf"]["batches"][0]
    ours, deaf = map(run_offline("0.36", tmp_path, **jobs), jobs)

    assert ours["batches"][0] == [[each] for each in greedy(heads / "target", prompts, 14)]
    assert tokens_per_step(ours) > 1.7
    assert ours["counters"]["vllm:num_preemptions"] > 0
    assert "starsd failed with ZeroDivisionError" in ours["log"]
    assert "The head runs alone, since the mailbox cannot be used: its start-up" in deaf["log"]
    assert ours["batches"][1] == deaf["batches"][0]  # a seed gives what it gives the head alone


@pytest.mark.matrix
def test_samples_have_the_targets_distribution_unless_the_choice_sees_the_heads(
    heads, drafter, tmp_path
):
    """The head knows this text, so it often draws the token that is our draft."""
    model = AutoModelForCausalLM.from_pretrained(heads / "target")
    text = PROMPTS[1] + greedy(heads / "target", PROMPTS[1:2], 30)[0]
    # Where the first token is nearly certain, and the second is not.
    best = {n: next_token_probs(model, [text[:n]]).max() for n in range(31, len(text))}
    text = text[: max(list(best)[:-1], key=lambda n: best[n] * best[n + 1] * (1 - best[n + 1]))]
    requests = [{"max_tokens": 3, "n": 100, "temperature": 0.7}] * (NUM_SAMPLES // 100)
    runs = {}
    for name, env in (("ours", {}), ("peeking", {"PEEK": "1"})):
        one = sampling(job(heads, "eagle3", "", **drafter), text, 1, *requests)
        one["llm"] |= {"worker_extension_cls": SABOTEUR, "max_num_seqs": 20}
        runs[name] = run_offline("0.36", tmp_path, **{name: one | {"env": env}})
    found = {n: [s for [batch] in run(n)["batches"] for s in batch] for n, run in runs.items()}
    ours, peeking = (fit(heads / "target", text, samples, 0.7) for samples in found.values())
    assert peeking < 0.001 < ours


@pytest.mark.matrix
def test_a_checkpoints_own_speculator_is_used_and_forgets_our_logits(heads, drafter, tmp_path):
    """DFlash2 writes only its 4 candidates' logits. The recorder counts those that are finite."""
    one = job(heads, "dflash2", tmp_path / "drafts", **drafter)
    dummy = {"draft_load_config": {"load_format": "dummy"}}
    requests = [{"max_tokens": 12}, {"max_tokens": 4, "seed": 1}]
    found = run_offline("0.36", tmp_path, one=sampling(one, PROMPTS[0], K, *requests, **dummy))(
        "one"
    )
    counts = set(re.findall(r"StarSDDFlash2Speculator has \{(.*)\} finite", found["log"]))
    assert counts == {"1", "4"}
