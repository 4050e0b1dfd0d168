"""What `--learn` costs: an adapter in a pass, a slice of training, and an engine's wait."""

import collections
import contextlib
import itertools
import os
import signal
import statistics
import time
from dataclasses import replace

import numpy as np
import torch

from benchmarks.support.common import (
    CPUS,
    DRAFT_MODEL,
    arguments,
    load_traces,
    running_service,
    save,
    show,
)
from benchmarks.support.conversations import WAITING
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.replay import Request
from starsd_vllm.learning.bank import PLAIN, adapt
from starsd_vllm.learning.samples import Unconfirmed
from starsd_vllm.learning.trainer import Workspace
from starsd_vllm.learning.training import BATCH_SIZE, Training
from starsd_vllm.models.batch import Span, make_batch
from starsd_vllm.models.paths import Settings, build_model

CONTEXT = 128
NUM_ADAPTERS = 16
# Steps this short leave training a backlog, so nearly every request for drafts meets a slice.
STEP_S = 0.003
NUM_REQUESTS = 4
TURN_STEPS = 10


def timed(function, device):
    started = time.perf_counter()
    result = function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def adapter_costs(model, settings, sizes, num_rounds):
    """The adapters are trained on random answers, which takes as long as on any others."""
    workspace = Workspace(model, settings.device, NUM_ADAPTERS)
    rng = np.random.default_rng(0)
    cached = build_model(model, list(range(60)), replace(settings, max_model_len=CONTEXT))
    assert cached.profile.num_slots >= max(sizes)
    unconfirmed = Unconfirmed(workspace.base.hidden_size)
    vocab_size = workspace.base.vocab_size
    figures = {}
    for place in range(NUM_ADAPTERS):
        favourites = rng.permutation(vocab_size)[: len(workspace.bank[place].favourites)]
        workspace.bank[place] = (
            workspace.trainers[0].candidate()._replace(favourites=torch.tensor(favourites))
        )

    def run(size, num_adapters):
        texts = rng.integers(vocab_size, size=(size, CONTEXT))
        spans = [Span(text, CONTEXT - 1, CONTEXT, slot) for slot, text in enumerate(texts)]
        batch = make_batch(spans, CONTEXT)
        if not num_adapters:
            return timed(lambda: cached.launch(batch).result(), settings.device)[0]
        more = (
            batch.logit_scales,
            workspace.bank,
            np.arange(size) % num_adapters,
            unconfirmed,
            1 + np.arange(size),
        )
        seconds, *_ = timed(
            lambda: adapt(cached.launch_on_device(batch), *more).result(), settings.device
        )
        return seconds

    for size in sizes:
        rounds = np.array([[run(size, n) for n in (0, 1, NUM_ADAPTERS)] for _ in range(num_rounds)])
        _, one, many = np.median(rounds / rounds[:, :1], axis=0)
        figures[f"{size} rows"] = {
            "pass_ms": 1e3 * np.median(rounds[:, 0]),
            "one_adapter": one,
            "many_adapters": many,
        }

    training = Training(workspace, 0)
    slices = collections.defaultdict(list)
    for _ in range(num_rounds + 1):
        keys = 1 + np.arange(BATCH_SIZE) % max(sizes)
        training.add(unconfirmed.confirm(keys, rng.integers(vocab_size, size=BATCH_SIZE))[1])
        lesson = training.lesson(PLAIN)
        times = []
        goes_on = True
        while goes_on:
            seconds, goes_on = timed(lambda own=lesson: next(own, 0) is None, settings.device)
            times.append(1e3 * seconds)
        slices[len(times)].append(times)
    usual = np.median(max(slices.values(), key=len), axis=0)
    figures["training"] = {
        "slice_ms": np.median(usual),
        "longest_slice_ms": usual.max(),
        "us_per_token": 1e3 * usual.sum() / BATCH_SIZE,
    }
    return figures


def waits(service, traces):
    """Yields the wait of each step. The answers follow each other in a few endless requests."""
    with DraftClient(
        service.endpoint, DRAFT_MODEL, scope="bench", ngram=False, **WAITING
    ) as client:
        for start in itertools.count(0, NUM_REQUESTS):
            requests = {}
            for tag in range(NUM_REQUESTS):
                own = itertools.islice(itertools.cycle(traces), 4 * (start + tag), None)
                tokens = list(itertools.islice((t for _, answer in own for t in answer), 500))
                requests[tag] = Request(tokens[1:])
                client.open(tag, tokens[:1])
            while all(request.position < 499 for request in requests.values()):
                time.sleep(STEP_S)
                new = {t: r.verify() for t, r in requests.items()}
                started = time.perf_counter()
                for tag, draft in client.propose(new, 4).items():
                    requests[tag].draft = draft
                yield time.perf_counter() - started


def compare_waits(traces, num_steps):
    """The services take turns on one core, and each is stopped during the other's turn."""
    found = {"plain": [], "learning": []}
    with contextlib.ExitStack() as stack:
        services = [
            stack.enter_context(running_service("--no-lookahead", *flags))
            for flags in ((), ("--learn",))
        ]
        steps = [stack.enter_context(contextlib.closing(waits(s, traces))) for s in services]
        for _ in range(num_steps // TURN_STEPS):
            for own, other, seconds in zip(steps, services[::-1], found.values(), strict=True):
                other.signal(signal.SIGSTOP)
                try:
                    seconds += itertools.islice(own, TURN_STEPS)
                finally:
                    other.signal(signal.SIGCONT)
        num_learned = services[1].metric("starsd:learned_tokens_total")
    figures = {
        name: {"median_ms": 1e3 * statistics.median(each), "p99_ms": 1e3 * np.percentile(each, 99)}
        for name, each in found.items()
    }
    ratio = figures["learning"]["p99_ms"] / figures["plain"]["p99_ms"]
    return figures | {"p99_over_plain": ratio, "learned_tokens": num_learned}


def main():
    from transformers import AutoModelForCausalLM

    parser = arguments(__doc__, traces=True)
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    os.sched_setaffinity(0, CPUS[-1:])
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(DRAFT_MODEL, dtype=torch.float32)
    settings = Settings(torch.device("cpu"), torch.float32, int8=True)
    results = adapter_costs(model, settings, (1, 4, 16, 64), args.rounds)
    results["wait"] = compare_waits(load_traces(args.traces), 15 * args.rounds)
    for label, figures in results.items():
        show(label, figures)
    save(args, "learning_cost", results)


if __name__ == "__main__":
    main()
