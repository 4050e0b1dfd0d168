"""The verdict: tokens a second for each GPU, over total time, against the strongest rival."""

import json
import random

import numpy as np
import pytest

from benchmarks.support.pairs import PAIRS
from benchmarks.support.published_configs import CONFIGS
from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import EngineModel, Workload
from starsd_vllm.evaluate.results import of_case, price_remarks
from starsd_vllm.evaluate.shared_model import Bounds, Pace, ServicePlanner
from starsd_vllm.evaluate.speed import Speed, at_fixed_k
from starsd_vllm.evaluate.verdict import LABELS, RIVALS, SIMPLEST_FIRST, Case, percent, verdict_on
from starsd_vllm.hub import HubOptions
from tests.evaluate.test_eval import evaluate, phrases
from tests.support import toy

__all__ = ["evaluate"]

ENGINE = EngineModel(Cost(0.01, 0), batch_size=1)


def case_of(engine=ENGINE, **speeds):
    """Each speed is over plain decoding, for all of a log or for each of its conversations."""
    found = {}
    for name, each in {"plain": 1, **speeds}.items():
        if not isinstance(each, Speed):
            each = at_fixed_k(np.full(10, 100) / each, engine, 4)
        found[name] = each
    return Case(8, "prefix", engine, found)


@pytest.mark.parametrize(
    ("speeds", "advised"),
    [
        ((2, 1, 2.5, 2.4, 2.52), "memory"),
        ((2, 1, 2.16, 2.2, 2.46), "model+memory"),
        ((2, 1, 2, 3.1, 3.11), "model"),
        ((2, 1, 2.08, 2, 2.11), "model+memory"),
        ((2, 1, 1.5, 1.9, 2.08), "suffix"),
        ((2, 3, 2.2, 3, 3.1), "draft_model"),
        ((0.8, 0.8, 1.04, 0.9, 0.9), "plain"),
    ],
)
def test_the_best_set_up_that_passes_is_advised_and_of_equals_the_simplest(speeds, advised):
    names = "suffix", "draft_model", "memory", "model", "model+memory"
    assert case_of(**dict(zip(names, speeds, strict=True))).advised == advised


def test_the_gpus_saved_are_net_of_the_prompts_and_of_the_services_own():
    workload = Workload(prompt_tokens=np.full(10, 250))
    engine = EngineModel(Cost(0.01, 0), 1, workload=workload, prompt_token_ms=1, num_gpus=2)
    model = at_fixed_k(np.full(10, 50), engine, 4)._replace(num_replicas=2, service_share=2 / 16)
    case = case_of(engine, model=model)
    # A conversation takes 1,000 + 250 ms of 16 GPUs, or 500 + 250 ms of 18.
    assert case.gain("model") == pytest.approx(1250 * 16 / (750 * 18))
    said = verdict_on(case).text
    assert of_case(case)["gain"]["gpus_saved"] == pytest.approx(32.5)
    assert "2 replicas" in said
    assert "gets 133 tokens a second instead of 80" in said
    # A GPU's millisecond costs a millionth, and a plain token takes 12.5 ms of two GPUs.
    [price] = price_remarks(of_case(case), 3.6)
    assert "a million output tokens cost 16.9 instead of 25" in price


def test_a_gain_whose_interval_includes_a_loss_is_not_advised():
    case = case_of(suffix=1.2, memory=np.array([1.1] * 8 + [30] * 2))
    assert case.gain("memory") > 1.1
    assert case.advised == "suffix"
    assert verdict_on(case).text.startswith(
        "Do not deploy starsd yet, because this log cannot tell."
    )


@pytest.mark.parametrize(
    ("speeds", "advice", "reason"),
    [
        (
            {"suffix": 2, "model": 2.5},
            "Deploy a shared draft model: 25% more throughput than vLLM's suffix decoding.",
            "The gain frees 20 of every 100 GPUs.",
        ),
        (
            {"draft_model": 2, "model": 1.6},
            "Do not deploy starsd: use a local draft model.",
            "a shared draft model, which would give 20% less throughput than a local draft model.",
        ),
        (
            {"suffix": 0.8, "memory": 1},
            "Do not deploy starsd, and do not speculate at this load.",
            "shared answers, which would give the same throughput as plain decoding.",
        ),
    ],
)
def test_the_verdict_says_what_to_run_and_how_that_compares(speeds, advice, reason):
    verdict = verdict_on(case_of(**speeds))
    assert verdict.advice == advice
    assert reason in verdict.text
    assert verdict.text.count("Throughput is output tokens a second for each GPU") == 1


def test_every_contender_has_a_label_of_its_own():
    assert len({LABELS[name] for name in (*RIVALS, *SIMPLEST_FIRST)}) == len(LABELS)


def test_a_gain_that_falls_just_short_is_not_shown_as_enough():
    ratios = 1.044, 1.0499, 1.05, 0.999
    assert [percent(ratio) for ratio in ratios] == ["+4%", "+4.9%", "+5%", "+0%"]


def test_a_log_of_a_few_conversations_cannot_tell(evaluate):
    found, _ = evaluate(phrases(8, 3), "--engines", 8, "--concurrency", 1)
    assert found["gain"]["ratio"] > 1.2
    assert "too few conversations" in found["verdict"]
    assert found["setup"] == "nothing"


def test_the_interval_counts_the_prompts_of_answers_of_one_token(evaluate):
    rng = random.Random(1)
    labels = [Trace(rng.choices(range(1000), k=2000), [1]) for _ in range(120)]
    traces = [trace for pair in zip(phrases(), labels, strict=True) for trace in pair]
    gain = evaluate(traces, "--engines", 8, "--batch-size", 16)[0]["gain"]
    assert gain["interval"][0] < gain["ratio"] < gain["interval"][1]


def about_documents(num_documents, length):
    rng = random.Random(1)
    documents = [rng.choices(range(1000), k=length) for _ in range(num_documents)]
    return [Trace(rng.choice(documents) + prompt, output) for prompt, output in phrases()]


def test_each_router_is_judged_with_its_own_hits_in_the_prefix_cache(evaluate):
    traces = about_documents(16, 2000)
    [_, beside] = evaluate(traces, "--engines", 8, "--batch-size", 16)[0]["cases"]
    alone, _ = evaluate(traces, "--engines", 8, "--batch-size", 16, "--routing", "prefix")
    assert beside["gain"]["ratio"] == pytest.approx(alone["gain"]["ratio"], rel=0.01)


@pytest.mark.parametrize(("num_documents", "low", "high"), [(1, 64, 64), (12, 5, 8)])
def test_requests_take_less_memory_only_if_they_share_one_prefix(
    evaluate, target, num_documents, low, high
):
    """The KV cache holds about 60,000 tokens."""
    flags = "--gpu", "h100", "--engines", 1, "--batch-size", 64
    traces = about_documents(num_documents, 10_000)[:40]
    found, _ = evaluate(traces, *flags, target=target(CONFIGS["qwen3-32b"]))
    assert low <= found["running_requests"]["plain"] <= high


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({}, ""), ({"vocab_size": 152064}, "vocab_size"), ({"num_attention_heads": 6}, "6")],
)
def test_a_draft_model_that_vllm_would_refuse_is_no_rival(target, tmp_path, changes, reason):
    config = CONFIGS["qwen3-0.6b"] | {"num_key_value_heads": 2} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    folder = str(target(CONFIGS["qwen3-32b"]))
    costs = Costs(num_gpus=4).and_draft_model(str(tmp_path), folder, HubOptions())
    said = costs.why_not_local(Workload())
    assert reason in said
    assert bool(said) == bool(reason)


def test_a_system_prompt_that_chats_share_is_read_once_by_each_engine(evaluate):
    rng = random.Random(1)

    def with_prompts(make):
        return [Trace(make() + prompt, output) for prompt, output in phrases()]

    system = rng.choices(range(1000), k=2688)
    flags = "--engines", 8, "--batch-size", 16
    shared, _ = evaluate(with_prompts(lambda: system), *flags)
    assert shared["setup"] == "memory"
    assert shared["gain"]["ratio"] == pytest.approx(shared["gain"]["decoding"], rel=0.05)
    unshared, _ = evaluate(with_prompts(lambda: rng.choices(range(1000), k=2688)), *flags)
    assert unshared["gain"]["ratio"] < 1.3 < 3 < unshared["gain"]["decoding"]


@pytest.fixture
def target(tmp_path):
    def save(config):
        folder = tmp_path / "target"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return toy.save_tokenizer(folder)

    return save


def test_a_gpus_name_gives_steps_that_grow_with_the_logs_contexts(evaluate, target):
    flags = "--gpu", "h100", "--tensor-parallel-size", 4, "--engines", 1, "--batch-size", "16,64"
    folder = target(CONFIGS["llama-3.3-70b"])
    rng = random.Random(0)

    def cases(context, *more):
        traces = [Trace(rng.choices(range(1000), k=context), [1, 2, 3]) for _ in range(2)]
        return evaluate(traces, *flags, *more, target=folder)[0]["cases"]

    # Its kernels alone take 15.3 and 21.6 ms on four H100s.
    assert 15.3 < cases(1024)[0]["load"]["plain_step_ms"] < 1.2 * 15.3
    light, heavy = cases(15_000)
    assert 21.6 < light["load"]["plain_step_ms"] < 1.2 * 21.6
    # A request's KV cache has 4.9 GB, and the weights leave about 180.
    assert heavy["load"]["batch_size"] == 64
    assert 30 < heavy["running_requests"]["plain"] < 40
    load = cases(15_000, "--step-ms", 40)[0]["load"]
    assert load["step_ms"] == 40
    assert load["token_ms"] == light["load"]["token_ms"]


def test_a_target_that_does_not_fit_or_is_unknown_gets_the_flags_to_give(evaluate, target):
    folder = target(CONFIGS["llama-3.3-70b"])
    _, shown = evaluate(phrases(4), "--gpu", "h100", target=folder, status=1)
    assert "141 GB of weights" in shown
    assert "--tensor-parallel-size" in shown
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    evaluate(phrases(4), "--gpu", "h100", target=folder)

    target({"model_type": "mamba2"})
    _, shown = evaluate(phrases(4), "--gpu", "h100", target=folder, status=1)
    assert "mamba2" in shown
    assert "--step-ms and --token-ms" in shown


def test_a_local_draft_model_pays_for_its_passes_its_prompts_and_its_kv_cache():
    costs = PAIRS["qwen"].costs()
    engine = costs.engine(64, Workload(context=15_000, prompt_context=15_000))
    local = costs.with_draft_model(engine)
    # A token takes 256 KiB of the target's KV cache, and 112 of the draft model's.
    assert local.at(4).batch_size == pytest.approx(engine.at(4).batch_size * 256 / 368, abs=1)
    assert local.prompt_token_ms > 1.05 * engine.prompt_token_ms
    # For 16 such requests, its kernels alone take 5.9 ms a pass.
    assert local.at(4).drafting_ms == pytest.approx(4 * 5.9 * local.at(4).batch_size / 16, rel=0.25)


class StatedService(ServicePlanner):
    """A replica serves `capacity` sessions in full, and more of them in proportion."""

    capacity = 1000

    def pace(self, choice, num_engines, count):
        num_sessions = num_engines * choice.full.engine.batch_size / count
        return Pace(min(self.capacity / num_sessions, 1), 0)


def replicas_for(window, capacity, cost):
    costs = PAIRS["qwen"].costs()
    engine = costs.engine(16, Workload(context=window))
    service = StatedService(None, costs.replica(window), cost)
    service.capacity = capacity
    bounds = Bounds(*(at_fixed_k(np.array([steps]), engine, 4) for steps in (1.0, 3.0)))
    return service.best([bounds], num_engines=32).num_replicas


@pytest.mark.parametrize(
    ("window", "capacity", "cost", "expected"),
    [
        (512, 1000, 0.5, 1),
        (512, 256, 0.5, 2),
        (512, 32, 0.5, 16),
        (512, 32, 50, 1),
        (8192, 1000, 0.5, 7),  # One H100 holds about 80 full windows of Qwen3-0.6B.
    ],
)
def test_it_takes_the_replicas_that_pay_and_enough_to_hold_the_sessions(
    window, capacity, cost, expected
):
    assert replicas_for(window, capacity, cost) == expected
