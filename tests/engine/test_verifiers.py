"""Which verifier a real engine chooses, and that it shares a seed only where that is safe."""

import pytest

from tests.engine.conftest import run_offline
from tests.engine.test_beside_heads import LLM, SABOTEUR
from tests.engine.tiny import K, prompt, sampled, start_service

pytestmark = pytest.mark.vllm
PROMPT = prompt(30)
SEED = 3
NUM_TOKENS = 16
RATIO_TEST = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}


@pytest.fixture(scope="module")
def service(heads, tmp_path_factory):
    with start_service(heads, "target", tmp_path_factory.mktemp("service")) as service:
        yield service.wait_healthy()


def job(heads, config=None, seeds=(SEED,), env=None, **llm):
    """Return a job for `run_offline`, in which each seed's request is a batch of its own."""
    params = {"temperature": 1, "max_tokens": NUM_TOKENS, "ignore_eos": True}
    llm = LLM | {"model": str(heads / "target"), "worker_extension_cls": SABOTEUR} | llm
    return {
        "llm": llm | {"speculative_config": config},
        "batches": [[[{"prompt_token_ids": PROMPT}, params | {"seed": seed}]] for seed in seeds],
        "env": env or {},
    }


@pytest.fixture(scope="module", params=["0.36", pytest.param("0.35", marks=pytest.mark.matrix)])
def results(request, heads, service, tmp_path_factory):
    """Each job's results. "sent" says how many prompts the service got, and whether any seed."""
    options = {"endpoint": service.endpoint, "timeout_ms": 3000}
    ours = {"method": "starsd", "num_speculative_tokens": K, "speculator_options": options}
    beside = ours | {"method": "starsd+eagle3", "model": str(heads / "eagle3")}
    jobs = {
        "no head": job(heads, ours | RATIO_TEST),
        "greedy head": job(heads, beside),
        "sampling head": job(heads, beside | RATIO_TEST, seeds=(SEED, None)),
        "unmoved": job(heads, ours, seeds=(SEED, None), env={"UNMOVED": "1"}),
        "fp64": job(heads, ours, use_fp64_gumbel=True),
        "plain fp64": job(heads, use_fp64_gumbel=True),
    }
    names = [f"starsd:{name}_tokens_total" for name in ("prefill", "seeded_draft")]
    found = {}
    for name, each in jobs.items():
        before = list(map(service.metric, names))
        result = run_offline(request.param, tmp_path_factory.mktemp("job"), job=each)("job")
        num_read, num_seeded = (service.metric(n) - b for n, b in zip(names, before, strict=True))
        result["sent"] = {"prompts": round(num_read / len(PROMPT)), "a seed": num_seeded > 0}
        found[name] = result
    return found


@pytest.mark.parametrize("name", ["no head", "greedy head"])
def test_a_seed_is_shared_and_gives_plain_decodings_tokens(results, heads, name):
    assert results[name]["batches"] == [[sampled(heads / "target", [PROMPT], NUM_TOKENS, SEED)]]
    assert results[name]["sent"] == {"prompts": 1, "a seed": True}


def test_the_log_says_what_replaces_probabilistic_drafts(results):
    assert "In their place, drafts use the target's own noise" in results["no head"]["log"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [("sampling head", 'the head is set to "probabilistic"'), ("unmoved", "our check failed")],
)
def test_with_the_stock_verifier_only_the_unseeded_request_leaves_and_with_no_seed(
    results, name, reason
):
    assert f"Using vLLM's own verifier, since {reason}" in results[name]["log"]
    assert results[name]["sent"] == {"prompts": 1, "a seed": False}


def test_with_noise_that_we_do_not_know_drafts_are_greedy_and_the_output_is_plain(results):
    assert results["fp64"]["batches"] == results["plain fp64"]["batches"]
    assert results["fp64"]["sent"] == {"prompts": 1, "a seed": False}
