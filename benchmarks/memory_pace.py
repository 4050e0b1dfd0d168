"""Measures what shared answers gain over `suffix` when they must travel in real time.

The service, the sockets, the mailboxes and the 8 couriers are real. The answers are replayed, and
the GPUs are simulated: a step lasts as long as `starsd eval`'s default costs say, and the simulated
GPU does its work within that time. Our steps take 50 microseconds more, for our kernels.

The figures are ratios to `suffix` in each engine. `replayed_tokens_per_step` is what `starsd
eval`'s replay gives for the same traffic. `real_time_over_stated` shows whether this machine kept
up with the simulated GPUs.
"""

import contextlib
import os
import time
from pathlib import Path

import numpy as np

from benchmarks.support.common import CPUS, DRAFT_MODEL, arguments, running_service, save, show
from starsd_vllm.client.options import ClientOptions
from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.contenders import FleetDrafter
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.options import STEP_MS, TOKEN_MS
from starsd_vllm.evaluate.replay import replay
from starsd_vllm.evaluate.simulator.engine import DEVICE_S, SimulatedEngine
from starsd_vllm.evaluate.suffix import Suffix
from starsd_vllm.mailbox.supervisor import Supervisor

NUM_ENGINES = 8
K = 4


def stated_s(batch_size, k):
    return Cost(STEP_MS / 1000, TOKEN_MS / 1000).pass_s(batch_size * (k + 1))


class PacedEngine:
    """Makes an engine's steps follow each other in real time. A late step delays the next."""

    def __init__(self, drafter, extra_s):
        self.open = drafter.open
        self.release = drafter.release
        self._drafter = drafter
        self._extra_s = extra_s
        self._due_at = 0.0
        self.step_s = 0.0
        self.gaps = []

    def propose(self, new_tokens, k):
        time.sleep(max(0, self._due_at - time.monotonic()))
        late_s = time.monotonic() - self._due_at
        is_running = late_s < self.step_s  # Otherwise the engine was idle.
        self.step_s = stated_s(len(new_tokens), k) + self._extra_s
        self._due_at = (self._due_at if is_running else time.monotonic()) + self.step_s
        self.gaps.append(self.step_s)
        return self._drafter.propose(new_tokens, k)


def run(traffic, drafters, at_once):
    """Replay the traffic, and return the figures of the second half of its answers."""
    counts = []
    seconds = []
    for drafter, tag, _, tokens in replay(traffic, drafters, K, at_once):
        if tag >= traffic.first_counted:
            counts.append(len(tokens))
            seconds.append(getattr(drafter, "step_s", 1))
    return {
        "tokens_per_step": np.mean(counts),
        "tokens_per_s": sum(counts) / sum(seconds),
        "p99_gap_ms": 1000 * np.percentile(seconds, 99),
    }


class SuffixEngine:
    """An engine with `suffix`. It gets no text from others, so it need not run in real time."""

    def __init__(self):
        self._suffix = Suffix()
        self.step_s = 0.0
        self.open = self._suffix.open
        self.release = self._suffix.release

    def propose(self, new_tokens, k):
        self.step_s = stated_s(len(new_tokens), k)
        return self._suffix.propose(new_tokens, k)


def compare(traffic, vocabulary, at_once):
    suffix = run(traffic, [SuffixEngine() for _ in range(NUM_ENGINES)], at_once)
    replayed = run(traffic, [FleetDrafter(vocabulary.size)], at_once)
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(running_service(model="--memory-only", cpus=CPUS))
        os.sched_setaffinity(0, CPUS)
        options = ClientOptions(scope="bench")
        engines = [SimulatedEngine(vocabulary, K, options) for _ in range(NUM_ENGINES)]
        for engine in engines:
            courier = Supervisor(engine.courier_config(service.endpoint), lambda: None)
            stack.callback(courier.stop)
            assert not courier.start()
            engine.wake = courier.wake
        started = time.monotonic()
        paced = [PacedEngine(each, DEVICE_S) for each in engines]
        ours = run(traffic, paced, at_once)
        real_over_stated = (time.monotonic() - started) / max(sum(each.gaps) for each in paced)
    return {name: float(value / suffix[name]) for name, value in ours.items()} | {
        "replayed_tokens_per_step": float(replayed["tokens_per_step"] / suffix["tokens_per_step"]),
        "real_time_over_stated": real_over_stated,
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "files", nargs="*", default=[BUILT_IN_CHATS], help="the request logs to replay"
    )
    parser.add_argument("--chat-template")
    parser.add_argument(
        "--concurrency",
        type=int,
        default=128,
        help="how many conversations the whole fleet runs at once",
    )
    args = parser.parse_args()
    results = {}
    for path in args.files:
        renderer = Renderer(DRAFT_MODEL, args.chat_template)
        with read_logs([str(path)], renderer) as logs:
            name = Path(path).name.partition(".")[0]
            results[name] = compare(logs.main, renderer.vocabulary(), args.concurrency)
        show(f"{name}, over suffix", results[name])
    save(args, "memory_pace", results)


if __name__ == "__main__":
    main()
