"""Each method beside its head on a real engine, against that head under its own name.

The EAGLE heads are overfitted to PROMPTS, and are sure but wrong on others. The rest are random.
"""

import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.launch import Service, free_port
from starsd_vllm import DraftClient
from tests.engine.conftest import run_offline
from tests.engine.tiny import MAX_LEN, K, greedy, prompt, start_service
from tests.support.sampling import NUM_SAMPLES, TOP_P, fit, next_token_probs
from tests.support.tiny_heads import PROMPTS

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]  # one fixture starts 17 engines
# Another engine of the scope has given the first part of each answer.
PROMPT, NUM_KNOWN, NUM_TOKENS = prompt(30, seed=1), 17, 24
HEADS = ("mtp", "mtp-modules", "eagle3", "eagle", "dflash", "dspark", "draft_model")
HEAD_TOKENS = 3
# One answer with a short lead-in would not overrule a head that is sure.
NUM_LESSONS = 2
METHODS = {"mtp-modules": "mtp", "dflash2": "dflash"}
LLM = {"max_model_len": MAX_LEN, "max_num_seqs": 4, "max_num_batched_tokens": 64}
LLM |= {"block_size": 32, "num_gpu_blocks_override": 24}
LLM |= {"worker_extension_cls": "tests.support.recorder.Extension"}
SABOTEUR = "tests.support.saboteur.Extension"


def target_of(heads, name):
    return heads / (name if name.startswith("mtp") else "target")


def job(heads, name, drafts, prompts=(PROMPT,), num_tokens=NUM_TOKENS, k=K, **options):
    """Without options, the head runs under its own name."""
    config = {"method": METHODS.get(name, name), "num_speculative_tokens": HEAD_TOKENS}
    if not name.startswith("mtp"):
        config["model"] = str(heads / name)
    if options:
        config |= {"method": f"starsd+{config['method']}", "num_speculative_tokens": k}
        config["speculator_options"] = {"head_tokens": HEAD_TOKENS} | options
    params = {"max_tokens": num_tokens, "ignore_eos": True}
    return {
        "llm": {"model": str(target_of(heads, name)), "speculative_config": config, **LLM},
        "batches": [[[{"prompt_token_ids": tokens}, params] for tokens in prompts]],
        "env": {"DRAFTS": str(drafts)},
    }


def sampling(job, tokens, *requests, **config):
    """The same job, but the head draws its drafts, and each request is a batch of its own."""
    config |= {"draft_sample_method": "probabilistic"}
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


def lines_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


def drafts_in(path):
    return {tuple(history): (draft, changed) for history, draft, changed, _ in lines_in(path)}


def by_request(path, prompt_len):
    """The lines of requests that ran one after the other."""
    requests = []
    for line in lines_in(path):
        requests += [[]] * (len(line[0]) == prompt_len + 1)
        requests[-1].append(line)
    return requests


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
        ks = dict.fromkeys(HEADS, K)
        if request.param == "0.34":  # which refuses more, as test_mistakes.py shows
            ks["mtp-modules"] = HEAD_TOKENS
        for name, k in ks.items():
            [answer] = greedy(target := target_of(heads, name), [PROMPT], NUM_KNOWN)
            for _ in range(NUM_LESSONS):
                teach(service.endpoint, target, name, PROMPT, answer)
            ours[name] = job(
                heads, name, folder / name, k=k, scope=name, timeout_ms=3000, **options
            )
            ours[name]["calls"] = ["start_as_on_a_gpu"]
            alone[f"{name}-alone"] = job(heads, name, folder / f"{name}-alone")
        longer = (heads, "eagle3", folder / "unread", PROMPTS[:3], 40)
        dead = options | {"endpoint": f"tcp://127.0.0.1:{free_port()}", "scope": "dead"}
        ours["dead"], alone["longer-alone"] = job(*longer, HEAD_TOKENS, **dead), job(*longer)
        own = {"scope": "own", "scope_all_requests": options["scope_all_requests"]}
        alone["twice"] = twice = job(heads, "eagle3", folder / "twice", [PROMPT], 66, 12, **own)
        [[(tokens, _)]], twice["calls"] = twice["batches"], ["count_captured"]
        twice["batches"] *= 2
        if request.param != "0.34":
            seeded = [[tokens, {"max_tokens": 16, "temperature": 0.05, "seed": 1}]]
            twice["batches"] = [seeded, *twice["batches"], seeded]
        if request.param == "0.36":  # which hides the request's temperature from the head
            twice["llm"]["speculative_config"]["draft_temperature_scale"] = 0
        runs = [(jobs, run_offline(request.param, folder, **jobs)) for jobs in (ours, alone)]
        found = {name: result(name) for jobs, result in runs for name in jobs}
        found["num_kept"] = (
            service.metric("starsd:memory_tokens") - len(HEADS) * NUM_KNOWN * NUM_LESSONS
        )
    return found | {"folder": folder, "ks": ks}


@pytest.mark.parametrize("name", HEADS)
def test_the_output_is_the_targets_own(results, heads, name):
    assert results[name]["batches"] == [[greedy(target_of(heads, name), [PROMPT], NUM_TOKENS)]]
    assert "Using the mailbox step" in results[name]["log"]
    assert "starsd failed" not in results[name]["log"]


@pytest.mark.parametrize("name", HEADS)
def test_an_answer_that_the_scope_has_seen_is_drafted_whole(results, name):
    text = PROMPT + results[name]["batches"][0][0][0][:NUM_KNOWN]
    drafts = drafts_in(results["folder"] / name)
    known, k = {len(history): draft for history, (draft, _) in drafts.items()}, results["ks"][name]
    for length in range(len(PROMPT) + 1, len(text) - k, k + 1):
        assert known[length] == text[length : length + k]


@pytest.mark.parametrize("name", HEADS)
def test_after_our_drafts_the_head_drafts_as_it_does_alone(results, name):
    ours, alone = (drafts_in(results["folder"] / each) for each in (name, f"{name}-alone"))
    first_change = min(len(history) for history, (_, changed) in ours.items() if changed)
    kept = [h for h, (_, changed) in ours.items() if not changed and len(h) > first_change]
    compared = [history for history in kept if history in alone and -1 not in ours[history][0]]
    assert len(compared) >= 3
    assert [ours[each][0][:HEAD_TOKENS] for each in compared] == [
        alone[each][0] for each in compared
    ]


@pytest.mark.parametrize("name", HEADS)
def test_the_head_runs_only_the_passes_of_its_own_tokens(results, name):
    counts = {passes for *_, passes in lines_in(results["folder"] / name)[:-1]}  # it ends with k=0
    assert counts == {1 if name in ("dflash", "dspark") else HEAD_TOKENS}


@pytest.mark.parametrize("name", HEADS)
def test_a_dummy_run_passes_and_the_head_leaves_the_targets_graph_sizes_alone(results, name):
    [[targets, after_the_heads]] = results[name]["start_as_on_a_gpu"]
    assert (results["ks"][name] + 1 in targets, after_the_heads) == (True, targets)


def test_the_heads_graphs_have_only_those_passes_and_each_has_our_kernels(results):
    assert results["twice"]["count_captured"] == [[HEAD_TOKENS, HEAD_TOKENS]]


def test_with_no_service_a_known_text_is_repeated_at_8_tokens_a_step(results, heads):
    [expected] = greedy(heads / "target", [PROMPT], 66)
    answers = [answer for [[answer]] in results["twice"]["batches"]]
    requests = zip(answers, by_request(results["folder"] / "twice", len(PROMPT)), strict=True)
    first, second = (len(steps) - 1 for answer, steps in requests if answer == expected)
    assert 65 / first < 2 < 8 <= 65 / second


def test_the_offline_llms_answers_are_kept(results):
    assert results["num_kept"] >= len(HEADS) * (NUM_TOKENS - K - 1)


def test_a_seeded_request_gains_from_the_scope_and_keeps_its_sample(results):
    first, *others, last = by_request(results["folder"] / "twice", len(PROMPT))
    if not others:
        pytest.skip("vLLM 0.34 hides seeds")
    assert len(last) < len(first) / 2
    assert results["twice"]["batches"][0] == results["twice"]["batches"][-1]
    assert first[0][0] == others[-1][0][0]  # so the scope knew its answer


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
        each["batches"] += sampling(each, prompts[0], seeded)["batches"]
        each["llm"] |= {"tensor_parallel_size": 2, "worker_extension_cls": SABOTEUR}
        each["llm"] |= {"async_scheduling": True, "max_model_len": 96, "num_gpu_blocks_override": 6}
        each["env"] = {"STARSD_CPU_OPS_ASYNC": "1", "SABOTAGE": str(tmp_path)}
    jobs["deaf"]["env"] = {"STARSD_CPU_OPS_ASYNC": "1", "DEAF": "1"}
    ours, deaf = map(run_offline("0.36", tmp_path, **jobs), jobs)

    assert ours["batches"][0] == [[each] for each in greedy(heads / "target", prompts, 14)]
    assert tokens_per_step(ours) > 1.7
    assert ours["counters"]["vllm:num_preemptions"] > 0
    assert "starsd failed with ZeroDivisionError" in ours["log"]
    assert "The head runs alone, since the mailbox cannot be used: its start-up" in deaf["log"]
    assert deaf["batches"][0] == ours["batches"][0]


@pytest.mark.matrix
@pytest.mark.parametrize("name", HEADS)
def test_two_ranks_give_the_targets_output_while_the_log_grows(
    heads, memory_service, tmp_path, name
):
    service, target = memory_service(), target_of(heads, name)
    prompts = [prompt(30, seed) for seed in range(2)]
    answers, done = greedy(target, prompts, NUM_TOKENS), threading.Event()
    one = job(heads, name, tmp_path / "drafts", prompts, endpoint=service.endpoint, scope="live")
    one["llm"]["tensor_parallel_size"] = 2

    def keep_teaching():
        for seed in itertools.takewhile(lambda _: not done.wait(0.2), itertools.count()):
            answer = answers[seed % 2][: NUM_KNOWN - seed % 5] + prompt(5, seed)
            teach(service.endpoint, target, "live", prompts[seed % 2], answer)

    with ThreadPoolExecutor(1) as pool:
        teaching = pool.submit(keep_teaching)
        try:
            found = run_offline("0.36", tmp_path, one=one)("one")
        finally:
            done.set()
    teaching.result()
    assert found["batches"] == [[[each] for each in answers]]
    assert tokens_per_step(found) > 1.7


@pytest.mark.matrix
def test_samples_have_the_targets_distribution_unless_the_sampler_is_misled(
    heads, drafter, tmp_path
):
    """The head draws one token from logits that have our evidence, and the next one is ours."""
    model = AutoModelForCausalLM.from_pretrained(heads / "target")
    text = PROMPTS[1] + greedy(heads / "target", PROMPTS[1:2], 30)[0]
    # Where the first two tokens are likely, and the third is not certain.
    best = {n: next_token_probs(model, [text[:n]]).max() for n in range(31, len(text))}
    text = text[: max(list(best)[:-2], key=lambda n: best[n] * best[n + 1] * (1 - best[n + 2]))]
    requests = [{"max_tokens": 4, "n": 100, "temperature": 0.7}] * (NUM_SAMPLES // 100)
    runs = {}
    for name, env in (("ours", {}), ("misled", {"UNTOLD": "1"})):
        one = sampling(job(heads, "eagle3", "", k=2, head_tokens=1, **drafter), text, *requests)
        one["llm"] |= {"worker_extension_cls": SABOTEUR, "max_num_seqs": 20}
        runs[name] = run_offline("0.36", tmp_path, **{name: one | {"env": env}})
    found = {n: [s for [batch] in run(n)["batches"] for s in batch] for n, run in runs.items()}
    ours, misled = (fit(heads / "target", text, samples, 0.7) for samples in found.values())
    assert misled < 0.001 < ours


@pytest.mark.matrix
@pytest.mark.parametrize("head_tokens", [K, HEAD_TOKENS])
def test_a_checkpoints_own_speculator_is_used_and_forgets_our_logits(
    heads, drafter, tmp_path, head_tokens
):
    """DFlash2 writes only its 4 candidates' logits. The recorder counts those that are finite."""
    [answer] = greedy(heads / "target", PROMPTS[:1], 12)
    for _ in range(NUM_LESSONS):
        teach(drafter["endpoint"], heads / "target", "known", PROMPTS[0], answer)
    one = job(
        heads, "dflash2", tmp_path / "drafts", head_tokens=head_tokens, scope="known", **drafter
    )
    one["llm"]["speculative_config"]["draft_load_config"] = {"load_format": "dummy"}
    requests = [{"max_tokens": 12, "temperature": 0.1}, {"max_tokens": 4, "seed": 1}]
    log = run_offline("0.36", tmp_path, one=sampling(one, PROMPTS[0], *requests))("one")["log"]
    counts = re.findall(r"StarSDDFlash2Speculator has \{(.*)\} finite", log)
    assert set(", ".join(counts).split(", ")) == {"1", "4"}


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["eagle3", "mtp-modules"])
def test_a_head_may_draft_one_token_of_a_k_that_changes_with_the_batch(heads, tmp_path, name):
    prompts = [prompt(30, seed) for seed in range(3)]
    one = job(heads, name, tmp_path / "drafts", prompts, head_tokens=1, scope="own")
    schedule = [[1, 1, K], [2, 2, 2], [3, 3, 0]]
    one["llm"]["speculative_config"]["num_speculative_tokens_per_batch_size"] = schedule
    one["batches"] = [one["batches"][0][:count] for count in (3, 2, 1)]
    found = run_offline("0.36", tmp_path, one=one)("one")
    answers = [[each] for each in greedy(target_of(heads, name), prompts, NUM_TOKENS)]
    assert found["batches"] == [answers[:count] for count in (3, 2, 1)]
    assert tokens_per_step(found) > 2


def test_a_head_in_the_engine_takes_translated_guesses_too(models, heads, tmp_path):
    with start_service(models, "stranger", tmp_path) as service:
        options = {"endpoint": service.wait_healthy().endpoint, "timeout_ms": 3000}
        ours = job(heads, "eagle3", tmp_path / "drafts", required=True, **options)
        found = run_offline("0.36", tmp_path, translated=ours)("translated")
        assert service.metric("starsd:model_translated_engines") == 1
        assert service.metric("starsd:awaited_drafts_total") > 0
    assert found["batches"] == [[greedy(heads / "target", [PROMPT], NUM_TOKENS)]]
    assert "so its drafts are translated" in found["log"]
