"""Compares plain decoding, `suffix`, `draft_model` and our drafts on real vLLM engines.

The figures are tokens a second, in all and for each GPU. The answers come from a log: under vLLM's
trace replay, an engine gives the logged answer, and accepts the drafts that equal it. So the target
needs only its config and tokenizer, and gets dummy weights. The draft model has its real weights.
Conversations run whole, with the prefix cache on, and prefills count in the time.

The engines take the first GPUs. The service takes the next, and counts as one more GPU. If none is
left, the service shares the last engine's. Without a GPU, everything runs on patches/cpu-ops. That
shows that the benchmark works, but its times mean nothing.
"""

import collections
import contextlib
import json
import os
import random
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.common import DRAFT_MODEL, arguments, save, show
from benchmarks.support.contender import ON_CPU, Contender, EngineError
from harness.launch import FRUGAL_CPU_ENV, Service, cpu_environment
from starsd_vllm.client.options import unshared_name
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.conversation import Trace, conversation_of
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer

OURS = "starsd"
METHODS = ("plain", "suffix", "draft_model", OURS)
# The share of a GPU's memory that its engine and its service have together.
GPU_SHARE = 0.9
WARM_UP_TOKENS = 16


class Placement(NamedTuple):
    """Each process's CUDA_VISIBLE_DEVICES. Without GPUs, they are all empty."""

    engines: list[str]
    service: str
    shares_gpu: bool


def place(gpus, num_engines, tensor_parallel_size):
    """Assign the GPUs to the engines and the service."""
    if not gpus:
        return Placement([""] * num_engines, service="", shares_gpu=False)
    needed = num_engines * tensor_parallel_size
    if needed > len(gpus):
        sys.exit(
            f"The engines need {needed} GPUs, and there are {len(gpus)}. "
            "Lower --engines or --tensor-parallel-size."
        )
    starts = range(0, needed, tensor_parallel_size)
    engines = [",".join(gpus[start : start + tensor_parallel_size]) for start in starts]
    shares_gpu = needed == len(gpus)
    return Placement(engines, service=gpus[-1 if shares_gpu else needed], shares_gpu=shares_gpu)


def visible_gpus():
    import torch

    count = torch.cuda.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[:count] if names else [str(index) for index in range(count)]


def longest_request(conversation):
    return max(len(trace.prompt) + len(trace.output) for trace in conversation)


def choose(conversations, max_len, num_answer_tokens):
    """Take the first conversations that fit whole, until they have `num_answer_tokens`.

    Return them, and the number of conversations that were left out as too long.
    """
    chosen = []
    num_too_long = 0
    for conversation in conversations:
        if num_answer_tokens <= 0:
            break
        if longest_request(conversation) > max_len:
            num_too_long += 1
        else:
            chosen.append(conversation)
            num_answer_tokens -= sum(len(trace.output) for trace in conversation)
    return chosen, num_too_long


def warm_up_traffic(concurrency):
    """Invent requests that end one after another, so that many batch sizes occur."""
    rng = random.Random(0)
    conversations = []
    for index in range(concurrency):
        text = rng.choices(range(100, 200), k=WARM_UP_TOKENS)
        conversations.append(conversation_of([Trace(text, text[: 4 + index])]))
    return conversations


class Fleet:
    """Measures one method at a time. Each run gets new engines, which do not know the answers."""

    def __init__(self, args, placement, conversations):
        self._args = args
        self._placement = placement
        self._conversations = conversations
        self._on_gpu = bool(placement.service)
        self._shares_gpu = placement.shares_gpu and not args.endpoint
        self._longest = max(WARM_UP_TOKENS * 2, *map(longest_request, conversations))

    def measure(self, method, k):
        args = self._args
        logs = args.out.resolve() / "real_vllm" / f"{method}-{k}"
        logs.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            endpoint = args.endpoint
            if method == OURS and not endpoint:
                service = stack.enter_context(self._start_service(logs / "service.log"))
                endpoint = service.wait_healthy(timeout_s=3600).endpoint
            speculative = self._speculative_config(method, k, endpoint)
            engines = []
            for index, gpus in enumerate(self._placement.engines):
                is_last = index == args.engines - 1
                llm = self._llm_arguments(
                    speculative, is_next_to_service=method == OURS and is_last
                )
                engine = Contender(llm, self._environment(gpus), logs / f"engine-{index}.log")
                engines.append(stack.enter_context(engine))
            self._replay(engines, [warm_up_traffic(args.concurrency)] * args.engines)
            shares = [self._conversations[index :: args.engines] for index in range(args.engines)]
            runs = self._replay(engines, shares)
        num_gpus = args.engines * args.tensor_parallel_size
        if method == OURS and not self._shares_gpu:
            num_gpus += 1
        return figures_of(runs, num_gpus)

    def _replay(self, engines, shares):
        for engine, share in zip(engines, shares, strict=True):
            engine.begin("replay", conversations=share, concurrency=self._args.concurrency)
        return [engine.result() for engine in engines]

    def _start_service(self, log):
        if self._on_gpu:
            share = self._args.service_memory if self._shares_gpu else GPU_SHARE
            flags = ["--device", "cuda", "--gpu-memory-utilization", share]
        else:
            flags = ["--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "256M"]
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": self._placement.service}
        return Service(self._args.draft, *flags, log=log, env=env)

    def _speculative_config(self, method, k, endpoint):
        if method == "plain":
            return None
        config = {"method": method, "num_speculative_tokens": k}
        config["enable_adaptive_verification"] = self._args.adaptive_verification
        if method == "draft_model":
            config["model"] = self._args.draft
            # Otherwise the draft model would get dummy weights, as the target does.
            config["draft_load_config"] = {"load_format": "auto"}
        if method == OURS:
            config["model"] = endpoint
            # `suffix` remembers earlier answers too. A new name keeps out those of other runs.
            options = {"overlap": True, "required": True, "scope": unshared_name()}
            config["speculator_options"] = options | self._args.speculator_options
        return config

    def _llm_arguments(self, speculative, is_next_to_service):
        args = self._args
        llm = {
            "model": args.target,
            "load_format": "dummy",
            "enable_trace_replay": True,
            "enable_prefix_caching": True,
            "disable_log_stats": False,
            "tensor_parallel_size": args.tensor_parallel_size,
            "max_num_seqs": args.concurrency,
            "max_model_len": self._longest + draft_margin(args),
            "speculative_config": speculative,
        }
        if not self._on_gpu:
            llm |= ON_CPU
        elif is_next_to_service and self._shares_gpu:
            llm["gpu_memory_utilization"] = GPU_SHARE - args.service_memory
        else:
            llm["gpu_memory_utilization"] = GPU_SHARE
        return llm | args.engine_arguments

    def _environment(self, gpus):
        if self._on_gpu:
            return {**os.environ, "CUDA_VISIBLE_DEVICES": gpus}
        return {**cpu_environment(), **FRUGAL_CPU_ENV}


def draft_margin(args):
    """Return how many tokens `max_model_len` must have beyond the longest request.

    vLLM shortens or drops the drafts of a request that comes any nearer to `max_model_len`.
    """
    return max(args.k) + 1


def figures_of(runs, num_gpus):
    """Combine the engines' runs. They begin together, so the slowest gives the fleet's time."""
    totals = collections.Counter()
    for run in runs:
        totals.update(run)
    seconds = max(run["seconds"] for run in runs)
    # An answer's first token comes from the prefill, not from a decode step.
    stepped_tokens = totals["answer_tokens"] - totals["answers"]
    num_steps = stepped_tokens - totals["accepted_tokens"]
    return {
        "tokens_per_s": totals["answer_tokens"] / seconds,
        "tokens_per_s_per_gpu": totals["answer_tokens"] / seconds / num_gpus,
        "gpus": num_gpus,
        "seconds": seconds,
        "answer_tokens": totals["answer_tokens"],
        "tokens_per_step": stepped_tokens / num_steps if num_steps else 1.0,
        "cached_share_of_prompts": totals["cached_prompt_tokens"] / totals["prompt_tokens"],
        "preemptions": totals["preemptions"],
    }


def verdict_of(runs):
    """Return the ratios of our best run to the best run of any rival."""
    ours = [run for run in runs if run["method"] == OURS]
    rivals = [run for run in runs if run["method"] != OURS]
    if not (ours and rivals):
        return None
    strongest = max(rivals, key=lambda run: run["tokens_per_s"])
    verdict = {"strongest_rival": strongest["method"]}
    for name in ("tokens_per_s", "tokens_per_s_per_gpu"):
        verdict[name] = max(run[name] for run in ours) / strongest[name]
    return verdict


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments():
    parser = arguments(__doc__)
    add = parser.add_argument
    add("logs", nargs="*", help="the request logs to replay (default: the built-in chats)")
    add("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--draft", default=DRAFT_MODEL)
    add("--methods", nargs="+", choices=METHODS, default=METHODS)
    add(
        "-k",
        nargs="+",
        type=positive,
        default=[4],
        help="run each method at each of these draft lengths",
    )
    add(
        "--adaptive-verification", action="store_true", help="turn it on for all methods that draft"
    )
    add(
        "--engines", type=positive, default=1, help="how many engines share the log and the service"
    )
    add("--tensor-parallel-size", type=positive, default=1)
    add(
        "--concurrency",
        type=positive,
        default=16,
        help="how many conversations each engine runs at once",
    )
    add(
        "--answer-tokens",
        type=positive,
        default=100_000,
        help="replay about this many tokens of answers",
    )
    add("--max-model-len", type=positive, help="longer conversations are left out")
    add(
        "--service-memory",
        type=float,
        default=0.15,
        help="the service's share of a GPU's memory, if it shares that GPU with an engine",
    )
    add("--endpoint", help="a running service to use, which counts as one GPU")
    add(
        "--engine-arguments",
        type=json.loads,
        default={},
        help="more arguments for vLLM's `LLM`, as JSON",
    )
    add(
        "--speculator-options",
        type=json.loads,
        default={},
        help="more options for our speculator, as JSON",
    )
    args = parser.parse_args()
    # The engines run in another folder.
    for name in ("target", "draft"):
        if Path(getattr(args, name)).is_dir():
            setattr(args, name, str(Path(getattr(args, name)).resolve()))
    return args


def read_traffic(args):
    from transformers import AutoConfig

    max_len = args.max_model_len
    if max_len is None:
        max_len = AutoConfig.from_pretrained(args.target).get_text_config().max_position_embeddings
    with read_logs(args.logs or [str(BUILT_IN_CHATS)], Renderer(args.target, None)) as logs:
        chosen, num_too_long = choose(logs.main, max_len - draft_margin(args), args.answer_tokens)
        for note in logs.notes():
            print(note)
    if not chosen:
        sys.exit(f"No conversation fits in {max_len:,} tokens. See --max-model-len.")
    if len(chosen) < 2 * args.engines * args.concurrency:
        print(f"With only {len(chosen)} conversations, the batches will often not be full.")
    return chosen, {"conversations": len(chosen), "left_out_as_too_long": num_too_long}


def main():
    args = parse_arguments()
    gpus = visible_gpus()
    placement = place(gpus, args.engines, args.tensor_parallel_size)
    conversations, traffic = read_traffic(args)
    show("traffic", traffic)
    fleet = Fleet(args, placement, conversations)
    runs = []
    failed = []
    for method in args.methods:
        for k in [0] if method == "plain" else args.k:
            label = f"{method}, k={k}"
            try:
                figures = fleet.measure(method, k)
            except (EngineError, RuntimeError, TimeoutError) as error:
                print(f"{label}: {error}", flush=True)
                failed.append(label)
            else:
                show(label, figures)
                runs.append({"method": method, "k": k, **figures})
    # Without a rival's run, a verdict could flatter us.
    verdict = None if failed else verdict_of(runs)
    show("starsd over the strongest rival", verdict)
    settings = {name: value for name, value in vars(args).items() if name != "out"}
    results = {"on_gpu": bool(gpus), "settings": settings, "traffic": traffic, "runs": runs}
    save(args, "real_vllm", {**results, "failed": failed, "verdict": verdict})
    if failed:
        sys.exit(f"These runs failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
