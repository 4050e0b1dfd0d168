"""The time until a batch's last answer ends, which is what RL waits for, over `suffix`'s.

Targets are replayed, with `starsd eval`'s costs. A prompt's samples go to different engines. Each
contender runs at its best fixed k, and at its best schedule, whose k grows as a batch drains.
"""

import heapq
import itertools
from collections import deque

from benchmarks.support.common import DRAFT_MODEL, arguments, save, show
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.contenders import LAG_STEPS, FleetDrafter
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.options import STEP_MS, TOKEN_MS
from starsd_vllm.evaluate.replay import ReplayBatch, sample_groups
from starsd_vllm.evaluate.suffix import Suffix
from starsd_vllm.protocol.tokens import NO_TOKEN

NUM_ENGINES = 8
MAX_K = 16
# By name: the k for a batch's size.
FIXED = {f"k={k}": lambda size, k=k: k for k in (4, 8, 16)}
SCHEDULES = {
    f"{n} places": lambda size, n=n: min(max(n // size, 1), MAX_K) for n in (128, 256, 512)
}


def finish(answers, drafters, k_of, tags):
    """Return the milliseconds. The engine that is furthest behind takes the next step."""
    batches = [ReplayBatch(drafter, MAX_K) for drafter in drafters]
    for batch, (prompt, output) in zip(itertools.cycle(batches), answers):
        batch.add(next(tags), prompt, output)
    due = [(0.0, at) for at, batch in enumerate(batches) if batch.requests]
    now = 0.0
    while due:
        now, at = heapq.heappop(due)
        (batch := batches[at]).verify()
        batch.k = k_of(len(batch.requests))
        batch.propose()
        if size := len(batch.requests):
            heapq.heappush(due, (now + STEP_MS + TOKEN_MS * size * (1 + batch.k), at))
    return now


def ours():
    (fleet := FleetDrafter(NO_TOKEN)).on_the_way = deque([] for _ in range(LAG_STEPS * NUM_ENGINES))
    return [fleet] * NUM_ENGINES


def suffix():
    return [Suffix() for _ in range(NUM_ENGINES)]


def measure(warm_up, counted):
    """Both are lists of batches."""

    def best(start, rules):
        times = {}
        for name, k_of in rules.items():
            drafters = start()
            tags = itertools.count()
            for answers in warm_up:
                finish(answers, drafters, FIXED["k=16"], tags)
            times[name] = sum(finish(answers, drafters, k_of, tags) for answers in counted)
        return min(zip(times.values(), times, strict=True))

    found = {
        f"{start.__name__}, {kind}": best(start, rules)
        for start in (suffix, ours)
        for kind, rules in (("fixed", FIXED), ("schedule", SCHEDULES))
    }
    rival = min(found["suffix, fixed"], found["suffix, schedule"])[0]
    return {name: {"over_suffix": ms / rival, "at": at} for name, (ms, at) in found.items()}


def main():
    parser = arguments(__doc__)
    parser.add_argument("file", nargs="?", default=BUILT_IN_CHATS, help="samples are adjacent")
    parser.add_argument("--chat-template")
    parser.add_argument("--prompts", type=int, default=128, help="in a batch")
    parser.add_argument("--batches", type=int, default=4, help="only the first so many")
    parser.add_argument("--max-tokens", type=int, help="cuts longer answers, as RL does")
    args = parser.parse_args()
    with read_logs([str(args.file)], Renderer(DRAFT_MODEL, args.chat_template)) as logs:
        groups = itertools.islice(sample_groups(logs.main), args.prompts * args.batches)
        samples = [
            [(prompt, output[: args.max_tokens]) for prompt, output in itertools.chain(*group)]
            for group in groups
        ]

    def batches(which):
        return [
            [answer for each in samples[at : at + args.prompts] for answer in each[which]]
            for at in range(0, len(samples), args.prompts)
        ]

    results = {"all samples at once": measure([], batches(slice(None)))}
    results["the last, an epoch later"] = measure(batches(slice(-1)), batches(slice(-1, None)))
    for name, found in results.items():
        show(name, found)
    save(args, "rollouts", results)


if __name__ == "__main__":
    main()
