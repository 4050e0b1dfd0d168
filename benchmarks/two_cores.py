"""Compares our tokens a second with those of vLLM's own methods, on two CPU cores.

Nothing is replayed or simulated: vLLM 0.33 runs a target with its real weights. Our engine has one
core and the service has the other, while a rival has both. The machine's speed drifts, so each
rival takes turns with us, one prompt at a time.
"""

import contextlib
import random
import signal
import tempfile

from benchmarks.support.common import (
    CPUS,
    DRAFT_MODEL,
    ENGINE_CPUS,
    arguments,
    load_traces,
    running_service,
    save,
    show,
)
from benchmarks.support.contender import ON_CPU, Contender
from harness.launch import ROOT, cpu_environment

K = 4
# From 0.34 on, vLLM's steps have Triton kernels, and their interpreter would swamp the times.
VENV = ROOT / ".venvs/vllm-0.33"
OURS = {"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}
RIVALS = {
    "plain": None,
    "ngram": {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4},
    "draft_model": {"method": "draft_model", "model": DRAFT_MODEL},
}


@contextlib.contextmanager
def running_engine(target, speculative, cpus, **variables):
    """Yield a function that answers a prompt. Between answers the engine takes no CPU."""
    llm = {"model": target, "max_model_len": 1024, "max_num_seqs": 32, **ON_CPU}
    llm["enable_prefix_caching"] = False
    if speculative:
        llm["speculative_config"] = {**speculative, "num_speculative_tokens": K}
    env = {
        **cpu_environment(VENV),
        **variables,
        "OMP_NUM_THREADS": str(len(cpus)),
        "VLLM_CPU_KVCACHE_SPACE": "2",
        # A second process would spin on the same core while it waits.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # A custom proposer forces this runner, so the rivals get it too.
        "VLLM_USE_V2_MODEL_RUNNER": "0",
    }
    python = ["taskset", "-c", ",".join(map(str, cpus)), VENV / "bin/python"]
    with tempfile.NamedTemporaryFile() as log, Contender(llm, env, log.name, python) as engine:

        def answer(prompt, max_tokens):
            engine.signal(signal.SIGCONT)
            result = engine.run("generate", prompt=prompt, max_tokens=max_tokens)
            engine.signal(signal.SIGSTOP)
            return result

        answer([1, 2, 3], max_tokens=8)
        yield answer


def tokens_per_s(runs):
    return sum(len(run["output"]) for run in runs) / sum(run["seconds"] for run in runs)


def compare(ours, rival, service, prompts, max_tokens):
    """Let our engine and a rival answer each prompt in turn, and return their figures."""
    waited_before_s = service.metric("starsd:engine_wait_seconds_total")
    pairs = [(ours(prompt, max_tokens), rival(prompt, max_tokens)) for prompt in prompts]
    waited_s = service.metric("starsd:engine_wait_seconds_total") - waited_before_s
    our_runs, rival_runs = zip(*pairs, strict=True)
    ratios = [theirs["seconds"] / own["seconds"] for own, theirs in pairs]
    return {
        "ours": tokens_per_s(our_runs),
        "rival": tokens_per_s(rival_runs),
        "ratio": tokens_per_s(our_runs) / tokens_per_s(rival_runs),
        "range": [min(ratios), max(ratios)],
        "same_output": all(own["output"] == theirs["output"] for own, theirs in pairs),
        "share_of_waits": waited_s / sum(run["seconds"] for run in our_runs),
    }


def main():
    parser = arguments(__doc__, traces=True)
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=["ngram", "draft_model"])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--num-prompts", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()
    prompts = [trace.prompt for trace in load_traces(args.traces, args.target)]
    prompts = random.Random(0).sample(prompts, min(args.num_prompts, len(prompts)))
    results = {}
    with (
        running_service("--kv-cache-memory-bytes", "256M") as service,
        running_engine(args.target, OURS, ENGINE_CPUS, STARSD_ENDPOINT=service.endpoint) as ours,
    ):
        for name in args.rivals:
            with running_engine(args.target, RIVALS[name], CPUS[:2]) as rival:
                results[name] = compare(ours, rival, service, prompts, args.max_tokens)
            show(name, results[name])
    save(args, "two_cores", results)


if __name__ == "__main__":
    main()
