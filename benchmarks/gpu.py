"""Measures what our drafting adds to a GPU engine's step. It needs no vLLM and no download.

The engine is a stand-in that keeps the GPU busy for 10 ms a step and replays invented answers. The
mailbox, the drafter, the courier and the service are real. The service runs a toy draft model on
the CPU, so that it takes none of the GPU's time.

This program also times our kernels by themselves, both with and without a head, and the draft
model's pass and its attention. Lastly, it times what `--learn` adds to the service: an adapter in a
pass, and a slice of training.

Without a GPU, a few steps run under Triton's interpreter. That shows that the benchmark works, but
its times mean nothing.
"""

import contextlib
import itertools
import math
import os
import statistics
import time
import timeit

import numpy as np
import torch

from benchmarks.support.common import CPUS, arguments, running_service, save, show
from benchmarks.support.stand_in import (
    LIFE_STEPS,
    Forward,
    K,
    StandIn,
    as_graph,
    make_texts,
    seconds_of,
)
from starsd_vllm.client.local_log import STEP_TOKENS
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.client.retention import Lease
from starsd_vllm.client.session import Access, Admission
from starsd_vllm.engine.drafts import Drafts
from starsd_vllm.mailbox.layout import Layout, SharedMemory
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import Owner

STEP_S = 0.010
GOAL = 1.01  # The mailbox's step should take at most this multiple of a step with no speculator.
# A wait lengthens a step on purpose, so the cost of a step is measured without any.
CONTENDERS = {
    "no speculator": None,
    "mailbox": {"overlap": True, "timeout_ms": 0, "scope": "bench"},
    "blocking": {"overlap": False, "timeout_ms": 0, "scope": "bench"},
    "mailbox, waiting where it pays": {"overlap": True, "scope": "bench"},
    "blocking, waiting where it pays": {"overlap": False, "scope": "bench"},
}


def compare(forward, endpoint, device, batch_size, num_rounds, num_steps):
    """Run the contenders in turns, and return each one's median figures over the rounds."""
    texts = make_texts(batch_size * (3 + 2 * num_steps // LIFE_STEPS))  # No text comes twice.
    rounds = {name: [] for name in CONTENDERS}
    for _ in range(num_rounds):
        for name, options in CONTENDERS.items():
            engine = StandIn(forward, texts, batch_size, device, endpoint, options)
            with contextlib.closing(engine):
                engine.run(num_steps // 2)
                rounds[name].append(engine.run(num_steps))
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in rounds.items()
    }
    for figures in medians.values():
        figures["over_no_speculator"] = figures["step_ms"] / medians["no speculator"]["step_ms"]
    return medians


def kernel_costs(device, batch_size, length, num_slots=1024, max_len=1 << 17):
    """Measure the GPU's time in a step's kernels, with a full index of answers and whole drafts."""
    from starsd_vllm.drafting.device import TokenTable
    from starsd_vllm.mailbox.courier import Feed
    from starsd_vllm.mailbox.device import Device

    on_gpu = device.type == "cuda"
    rng = np.random.default_rng(0)
    if on_gpu:
        options = ClientOptions(scope="bench")
    else:
        options = ClientOptions(scope="bench", memory_tokens=1024)
    num_steps = 20 if on_gpu else 1

    def text(*shape):
        return (rng.zipf(1.3, shape) % 100_000).astype(np.int32)

    def fill_feed():
        tokens = text(min(STEP_TOKENS, feed.capacity)).tobytes()
        feed.add([Chunk(1, 0, 0, tokens, time.monotonic(), Owner())])

    def step():
        ours.propose(TokenTable(tokens, lengths), slots, num_sampled, batch_size, K)

    def grow_and_step():
        lengths.add_(2)
        step()

    def timed(count):
        if not on_gpu:
            return 1e6 * timeit.timeit(step, number=count) / count
        torch.cuda._sleep(10**8)  # The host gets ahead, so its time is left out.
        return 1e6 * seconds_of(grow_and_step, count)

    # vLLM keeps its token table in pinned host memory too.
    tokens = torch.from_numpy(text(batch_size, length + 4 * num_steps + 8))
    tokens = tokens.pin_memory() if on_gpu else tokens
    lengths = torch.full((batch_size,), length, dtype=torch.int32, device=device)
    slots = torch.arange(batch_size, device=device)
    num_sampled = lengths.clamp(max=1)
    admission = Admission(num_cached=0, temperature=0, access=Access.ALL, prompt_len=length)
    before = torch.cuda.memory_allocated() if on_gpu else 0
    with contextlib.closing(SharedMemory(Layout.of(num_slots, K, max_len, is_fed=True))) as memory:
        ours = Device(memory, options, *Drafts.zeros(num_slots, K, device), 100_000, max_len)
        feed = Feed(memory.arrays, options.memory_tokens, ours.drafter.labels, Lease(math.inf))
        with contextlib.closing(ours):
            for slot in range(batch_size):
                ours.begin(slot, admission, length)
            for _ in range(math.ceil(feed.capacity / STEP_TOKENS)):
                fill_feed()
                step()
                int(lengths[0])  # Reading a value waits for the device.
            figures = {"device_us": timed(num_steps)}
            ours.begin(0, admission, length)
            figures["with_a_new_prompt_us"] = timed(1)
            fill_feed()
            figures["with_a_full_feed_us"] = timed(1)
            used = torch.cuda.memory_allocated() - before if on_gpu else 0
            return figures | {"device_mib": used / 2**20, "pinned_mib": memory.words.nbytes / 2**20}


def head_costs(device, batch_size, samples, vocab_size, head_tokens=3, k=16):
    """Measure our kernels in a step beside a head, when we draft every position. No head runs."""
    from starsd_vllm.drafting.device import TokenTable
    from starsd_vllm.mailbox.beside_head import BesideHead, HeadTraits
    from starsd_vllm.mailbox.device import Device
    from starsd_vllm.mailbox.edits import Edits, Sampled

    on_gpu = device.type == "cuda"
    length = 1024
    tokens = (1 + torch.arange(length, dtype=torch.int32) % 32).repeat(batch_size, 1)  # a cycle
    lengths = torch.full((batch_size,), length, dtype=torch.int32, device=device)
    slots = torch.arange(batch_size, device=device)
    num_sampled = lengths.clamp(max=1)
    admission = Admission(num_cached=0, temperature=0, access=Access.ALL, prompt_len=length)
    drafts, own = (Drafts.zeros(batch_size, k, device) for _ in range(2))
    positions = torch.arange(k, device=device)
    temperatures = torch.full((batch_size,), 1.0 if samples else 0.0, device=device)
    own.ids[:] = 1 + positions  # as the head would go on from our logits
    dtype = torch.bfloat16 if on_gpu else torch.float32  # the interpreter has no bfloat16
    cache = torch.zeros((batch_size, k, vocab_size), dtype=dtype, device=device)
    logits = cache[:, 0].clone()
    edits = Edits(batch_size, k, head_tokens, device)
    with contextlib.closing(SharedMemory(Layout.of(batch_size, k, length, is_fed=False))) as memory:
        ours = Device(memory, ClientOptions(), *drafts, vocab_size, length)
        histories = TokenTable(tokens.pin_memory() if on_gpu else tokens, lengths)
        beside = BesideHead(
            ours, HeadTraits(head_tokens, vocab_size, mixes=True, samples=samples), edits
        )

        def in_graphs():
            for position in positions[:head_tokens]:
                beside.mix(logits, slots, own.ids, temperatures, position)

        def outside_graphs():
            beside.begin(histories, slots, num_sampled, batch_size, k)
            beside.finish(slots, batch_size, own.ids, temperatures)
            edits.apply(slots, batch_size, own, drafts, None)
            if samples:
                edits.write_rows(slots, batch_size, temperatures, Sampled(cache, cache))

        with contextlib.closing(ours):
            for slot in range(batch_size):
                ours.begin(slot, admission, length)
            outside_graphs()
            in_graphs()
            if on_gpu:
                torch.cuda._sleep(10**8)  # The host gets ahead, so its time is left out.
                torch.cuda.set_sync_debug_mode("error")
            host_s = min(timeit.repeat(outside_graphs, number=1, repeat=20 if on_gpu else 1))
            figures = {"host_us": 1e6 * host_s}
            if on_gpu:
                torch.cuda.set_sync_debug_mode("default")
                outside_s = seconds_of(outside_graphs, 20)
                inside_s = seconds_of(as_graph(in_graphs), 20)
                figures |= {
                    "device_us": 1e6 * (outside_s + inside_s),
                    "in_graphs_us": 1e6 * inside_s,
                }
            return figures | {"continued": (drafts.ids[:, -1] == k).float().mean().item()}


def learning_costs(device):
    """Measure `--learn` on a Llama with 1B random weights, or without a GPU on a tiny Llama."""
    from benchmarks.support.adapter_costs import adapter_costs
    from benchmarks.support.shapes import random_model
    from starsd_vllm.models.paths import Settings
    from tests.support.tiny_models import tiny_model

    if device.type == "cpu":
        settings = Settings(device, torch.float32, int8=False, kv_cache_memory_bytes=1 << 22)
        return adapter_costs(tiny_model("llama"), settings, sizes=(2,), num_rounds=2)
    model = random_model("llama-3.2-1b", device, torch.bfloat16)
    settings = Settings(device, torch.bfloat16, int8=False, kv_cache_memory_bytes=4 << 30)
    return adapter_costs(model, settings, sizes=(1, 32, 256), num_rounds=50)


def main():
    args = arguments(__doc__).parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    device = torch.device("cuda" if on_gpu else "cpu")
    results = {"device": torch.cuda.get_device_name() if on_gpu else "none: Triton's interpreter"}
    sizes = (1, 32, 256) if on_gpu else (2,)
    num_rounds = 3 if on_gpu else 1
    num_steps = 200 if on_gpu else 8
    torch.set_num_threads(1)
    forward = Forward(device, STEP_S)
    results["steps"] = {}
    flags = ("--max-model-len", "1024", "--kv-cache-memory-bytes", "1M")
    with running_service(*flags, model="toy", module="tests.support.toy") as service:
        os.sched_setaffinity(0, CPUS)  # the courier inherits this
        for size in sizes:
            figures = compare(forward, service.endpoint, device, size, num_rounds, num_steps)
            results["steps"][f"{size} requests"] = figures
            for name in figures:
                show(f"{size} requests, {name}", figures[name])
    for size, samples in itertools.product(sizes, (False, True)):
        label = f"beside a head that {'samples' if samples else 'is greedy'}, {size} requests"
        results[label] = head_costs(device, size, samples, 150_000 if on_gpu else 1000)
        show(label, results[label])
    # This import defines Triton kernels, so it must come after Triton's mode is set.
    from benchmarks.support.cuda_pass import attention_times, pass_times

    parts = {"pass": pass_times, "attention": attention_times, "learning": learning_costs}
    for part, measure in parts.items():
        results[part] = measure(device)
        for label, figures in results[part].items():
            show(f"{part}, {label}", figures)
    if on_gpu:
        worst = max(each["mailbox"]["over_no_speculator"] for each in results["steps"].values())
        results["meets_goal"] = worst <= GOAL
        print(f"The mailbox's step is at most {worst:.3f} of no speculator's. The goal is {GOAL}.")
    cases = itertools.product((1, 256), (1024, 1 << 15)) if on_gpu else [(1, 64)]
    limits = {} if on_gpu else {"num_slots": 2, "max_len": 128}
    for size, length in cases:
        label = f"kernels, {size} requests of {length} tokens"
        results[label] = kernel_costs(device, size, length, **limits)
        show(label, results[label])
    save(args, "gpu", results)


if __name__ == "__main__":
    main()
