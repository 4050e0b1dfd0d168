"""Each method `starsd+METHOD` on a real engine, compared with the same head under plain METHOD.

The EAGLE heads are overfitted to PROMPTS, and are confident but wrong on other prompts. The other
heads have random weights.
"""

import functools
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

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]  # One fixture starts 17 engines.
PROMPT = prompt(30, seed=1)
NUM_TOKENS = 24
# Another engine of the scope has already given this many tokens of each answer.
NUM_KNOWN = 17
HEADS = ("mtp", "mtp-modules", "eagle3", "eagle", "dflash", "dspark", "draft_model")
HEAD_TOKENS = 3
# How often the scope has seen that answer. Once, after so short a prompt, would not overrule a
# confident head.
NUM_REPEATS = 2
METHODS = {"mtp-modules": "mtp", "dflash2": "dflash"}
LLM = {"max_model_len": MAX_LEN, "max_num_seqs": 4, "max_num_batched_tokens": 64}
LLM |= {"block_size": 32, "num_gpu_blocks_override": 24}
LLM |= {"worker_extension_cls": "tests.support.recorder.Extension"}
SABOTEUR = "tests.support.saboteur.Extension"


def target_of(heads, name):
    return heads / (name if name.startswith("mtp") else "target")


def job(heads, name, drafts, prompts=(PROMPT,), num_tokens=NUM_TOKENS, k=K, **options):
    """Return a job for `run_offline`. With no `options`, the head runs without our plugin."""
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
    """Change a job so that its head samples its drafts. Return it with one batch per request."""
    config |= {"draft_sample_method": "probabilistic"}
    job["llm"]["speculative_config"] |= config
    params = {"temperature": 1, "top_p": TOP_P, "ignore_eos": True}
    batches = [[[{"prompt_token_ids": tokens}, params | each]] for each in requests]
    return job | {"batches": batches}


def add_to_scope(endpoint, target, scope, prompt, answer):
    """Add an answer to a scope, as another engine would."""
    tokenizer = AutoTokenizer.from_pretrained(target)
    with DraftClient(endpoint, tokenizer, scope=scope, required=True) as client:
        client.open("a", prompt)
        client.propose({"a": answer}, 0)
        client.release("a")


def lines_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


def drafts_in(path):
    """Map each recorded history to its draft, and to whether we changed the head's part."""
    return {tuple(history): (draft, changed) for history, draft, changed, _ in lines_in(path)}


def by_request(path, prompt_len):
    """Split the recorder's lines by request, for requests that ran one after the other."""
    requests = []
    for line in lines_in(path):
        history = line[0]
        if len(history) == prompt_len + 1:
            requests.append([])
        requests[-1].append(line)
    return requests


def tokens_per_step(results):
    counters = results["counters"]
    accepted = counters["vllm:spec_decode_num_accepted_tokens"]
    return 1 + accepted / counters["vllm:spec_decode_num_drafts"]


def repeating_job(heads, drafts, version):
    """Return a job that asks the same prompt twice, in an engine with a scope but no service.

    From vLLM 0.35 on, a seeded request also comes before those two, and again after them.
    """
    options = {"scope": "own", "scope_all_requests": version == "0.34"}
    twice = job(heads, "eagle3", drafts, [PROMPT], num_tokens=66, k=12, **options)
    twice["calls"] = ["count_captured"]
    twice["batches"] *= 2
    if version != "0.34":
        params = {"max_tokens": 16, "temperature": 0.05, "seed": 1}
        seeded = [[{"prompt_token_ids": PROMPT}, params]]
        twice["batches"] = [seeded, *twice["batches"], seeded]
    if version == "0.36":
        # This setting hides the request's temperature from the head.
        twice["llm"]["speculative_config"]["draft_temperature_scale"] = 0
    return twice


@pytest.fixture(
    scope="module",
    params=["0.36", *(pytest.param(v, marks=pytest.mark.matrix) for v in ("0.35", "0.34"))],
)
def results(request, heads, tmp_path_factory):
    """Run all the jobs that the tests below share, and return their results by name."""
    version = request.param
    folder = tmp_path_factory.mktemp("beside")
    # These two groups of jobs run at the same time.
    ours = {}
    alone = {}
    with Service("--memory-only", log=folder / "service.log") as service:
        options = {"endpoint": service.wait_healthy().endpoint}
        options["scope_all_requests"] = version == "0.34"
        ks = dict.fromkeys(HEADS, K)
        if version == "0.34":  # It refuses a larger k for this head, as test_mistakes.py shows.
            ks["mtp-modules"] = HEAD_TOKENS
        for name, k in ks.items():
            target = target_of(heads, name)
            [answer] = greedy(target, [PROMPT], NUM_KNOWN)
            for _ in range(NUM_REPEATS):
                add_to_scope(service.endpoint, target, name, PROMPT, answer)
            ours[name] = job(
                heads, name, folder / name, k=k, scope=name, timeout_ms=3000, **options
            )
            ours[name]["calls"] = ["start_as_on_a_gpu"]
            alone[f"{name}-alone"] = job(heads, name, folder / f"{name}-alone")

        longer_job = functools.partial(job, heads, "eagle3", folder / "unread", PROMPTS[:3], 40)
        dead = options | {"endpoint": f"tcp://127.0.0.1:{free_port()}", "scope": "dead"}
        ours["dead"] = longer_job(k=HEAD_TOKENS, **dead)
        alone["longer-alone"] = longer_job()
        alone["twice"] = repeating_job(heads, folder / "twice", version)

        runs = [(jobs, run_offline(version, folder, **jobs)) for jobs in (ours, alone)]
        found = {name: result(name) for jobs, result in runs for name in jobs}
        num_added_here = len(HEADS) * NUM_KNOWN * NUM_REPEATS
        found["num_stored"] = service.metric("starsd:memory_tokens") - num_added_here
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
    known = {len(history): draft for history, (draft, _) in drafts.items()}
    k = results["ks"][name]
    for length in range(len(PROMPT) + 1, len(text) - k, k + 1):
        assert known[length] == text[length : length + k]


@pytest.mark.parametrize("name", HEADS)
def test_after_our_drafts_the_head_drafts_as_it_does_alone(results, name):
    ours = drafts_in(results["folder"] / name)
    alone = drafts_in(results["folder"] / f"{name}-alone")
    first_change = min(len(history) for history, (_, changed) in ours.items() if changed)
    unchanged = [h for h, (_, changed) in ours.items() if not changed and len(h) > first_change]
    compared = [history for history in unchanged if history in alone and -1 not in ours[history][0]]
    assert len(compared) >= 3
    assert [ours[each][0][:HEAD_TOKENS] for each in compared] == [
        alone[each][0] for each in compared
    ]


@pytest.mark.parametrize("name", HEADS)
def test_the_head_runs_only_the_passes_of_its_own_tokens(results, name):
    lines = lines_in(results["folder"] / name)[:-1]  # The last step has a k of 0.
    counts = {passes for *_, passes in lines}
    assert counts == {1 if name in ("dflash", "dspark") else HEAD_TOKENS}


@pytest.mark.parametrize("name", HEADS)
def test_a_dummy_run_passes_and_the_head_leaves_the_targets_graph_sizes_alone(results, name):
    [[targets, after_the_heads]] = results[name]["start_as_on_a_gpu"]
    assert results["ks"][name] + 1 in targets
    assert after_the_heads == targets


def test_the_heads_graphs_have_only_those_passes_and_each_has_our_kernels(results):
    assert results["twice"]["count_captured"] == [[HEAD_TOKENS, HEAD_TOKENS]]


def test_with_no_service_a_known_text_is_repeated_at_8_tokens_a_step(results, heads):
    [expected] = greedy(heads / "target", [PROMPT], 66)
    answers = [answer for [[answer]] in results["twice"]["batches"]]
    requests = zip(answers, by_request(results["folder"] / "twice", len(PROMPT)), strict=True)
    first, second = (len(steps) - 1 for answer, steps in requests if answer == expected)
    assert 65 / first < 2 < 8 <= 65 / second


def test_the_offline_llms_answers_are_stored(results):
    assert results["num_stored"] >= len(HEADS) * (NUM_TOKENS - K - 1)


def test_a_seeded_request_gains_from_the_scope_and_keeps_its_sample(results):
    first, *others, last = by_request(results["folder"] / "twice", len(PROMPT))
    if not others:
        pytest.skip("vLLM 0.34 hides seeds")
    assert len(last) < len(first) / 2
    assert results["twice"]["batches"][0] == results["twice"]["batches"][-1]
    assert first[0][0] == others[-1][0][0]  # So the scope already had the seeded answer.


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
def service_options(heads, tmp_path_factory):
    """Start a service whose draft model is the target itself. Yield an engine's options for it."""
    with start_service(heads, "target", tmp_path_factory.mktemp("drafter")) as service:
        yield {"endpoint": service.wait_healthy().endpoint, "timeout_ms": 3000}


@pytest.mark.matrix
def test_two_ranks_with_preemption_async_scheduling_and_faults_of_ours(
    heads, service_options, tmp_path
):
    """The head has not seen these prompts, and alone makes under 1.4 tokens a step on them."""
    prompts = [prompt(60, seed) for seed in range(3)]
    seeded = {"seed": 7, "max_tokens": 8}
    options = service_options | {"min_confidence": 0}
    jobs = {name: job(heads, "eagle3", "", prompts, 14, **options) for name in ("ours", "deaf")}
    for each in jobs.values():
        each["batches"] += sampling(each, prompts[0], seeded)["batches"]
        each["llm"] |= {"tensor_parallel_size": 2, "worker_extension_cls": SABOTEUR}
        each["llm"] |= {"async_scheduling": True, "max_model_len": 96, "num_gpu_blocks_override": 6}
        each["env"] = {"STARSD_CPU_OPS_ASYNC": "1", "SABOTAGE": str(tmp_path)}
    jobs["deaf"]["env"] = {"STARSD_CPU_OPS_ASYNC": "1", "DEAF": "1"}
    result = run_offline("0.36", tmp_path, **jobs)
    ours = result("ours")
    deaf = result("deaf")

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
    service = memory_service()
    target = target_of(heads, name)
    prompts = [prompt(30, seed) for seed in range(2)]
    answers = greedy(target, prompts, NUM_TOKENS)
    done = threading.Event()
    one = job(heads, name, tmp_path / "drafts", prompts, endpoint=service.endpoint, scope="live")
    one["llm"]["tensor_parallel_size"] = 2

    def keep_adding():
        for seed in itertools.count():
            if done.wait(0.2):
                return
            answer = answers[seed % 2][: NUM_KNOWN - seed % 5] + prompt(5, seed)
            add_to_scope(service.endpoint, target, "live", prompts[seed % 2], answer)

    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(keep_adding)
        try:
            found = run_offline("0.36", tmp_path, one=one)("one")
        finally:
            done.set()
    adding.result()
    assert found["batches"] == [[[each] for each in answers]]
    assert tokens_per_step(found) > 1.7


@pytest.mark.matrix
def test_samples_have_the_targets_distribution_unless_the_sampler_is_misled(
    heads, service_options, tmp_path
):
    """The head samples a draft's first token from logits that we edit, and the second is ours."""
    model = AutoModelForCausalLM.from_pretrained(heads / "target")
    text = PROMPTS[1] + greedy(heads / "target", PROMPTS[1:2], 30)[0]
    # Cut the text where the next two tokens are likely, and the third is not certain.
    best = {n: next_token_probs(model, [text[:n]]).max() for n in range(31, len(text))}
    text = text[: max(list(best)[:-2], key=lambda n: best[n] * best[n + 1] * (1 - best[n + 2]))]
    requests = [{"max_tokens": 4, "n": 100, "temperature": 0.7}] * (NUM_SAMPLES // 100)
    runs = {}
    for name, env in (("ours", {}), ("misled", {"UNTOLD": "1"})):
        one = sampling(
            job(heads, "eagle3", "", k=2, head_tokens=1, **service_options), text, *requests
        )
        one["llm"] |= {"worker_extension_cls": SABOTEUR, "max_num_seqs": 20}
        runs[name] = run_offline("0.36", tmp_path, **{name: one | {"env": env}})
    found = {n: [s for [batch] in run(n)["batches"] for s in batch] for n, run in runs.items()}
    ours, misled = (fit(heads / "target", text, samples, 0.7) for samples in found.values())
    assert misled < 0.001 < ours


@pytest.mark.matrix
@pytest.mark.parametrize("head_tokens", [K, HEAD_TOKENS])
def test_a_checkpoints_own_speculator_is_used_and_clears_our_logits(
    heads, service_options, tmp_path, head_tokens
):
    """DFlash2 writes only its 4 candidates' logits. The recorder counts those that are finite."""
    [answer] = greedy(heads / "target", PROMPTS[:1], 12)
    for _ in range(NUM_REPEATS):
        add_to_scope(service_options["endpoint"], heads / "target", "known", PROMPTS[0], answer)
    one = job(
        heads,
        "dflash2",
        tmp_path / "drafts",
        head_tokens=head_tokens,
        scope="known",
        **service_options,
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
