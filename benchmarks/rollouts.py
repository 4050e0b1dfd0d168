"""Measures the time until a batch's last answer ends, which is what RL training waits for.

The figures are ratios to the best time of `suffix`, so less is better. We draft from shared
answers, with no draft model. The answers are replayed on 8 engines, and a step takes the time that
`starsd eval`'s default costs give. A prompt's samples go to different engines.

Each contender runs at its best fixed k, and at its best schedule, whose k grows as a batch drains.
There are two cases: all of a prompt's samples run at once, or its last sample runs an epoch after
the others.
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
# Each rule gives the k for a batch size. A schedule divides n draft positions among the requests.
FIXED = {f"k={k}": lambda size, k=k: k for k in (4, 8, 16)}
SCHEDULES = {
    f"{n} places": lambda size, n=n: min(max(n // size, 1), MAX_K) for n in (128, 256, 512)
}


def run_batch(answers, drafters, k_of, tags):
    """Replay one batch of answers, and return the milliseconds until the last one ends.

    The engine whose clock is furthest behind takes the next step.
    """
    batches = [ReplayBatch(drafter, MAX_K) for drafter in drafters]
    for batch, (prompt, output) in zip(itertools.cycle(batches), answers):
        batch.add(next(tags), prompt, output)
    due = [(0.0, at) for at, batch in enumerate(batches) if batch.requests]
    now = 0.0
    while due:
        now, at = heapq.heappop(due)
        batch = batches[at]
        batch.verify()
        batch.k = k_of(len(batch.requests))
        batch.propose()
        size = len(batch.requests)
        if size:
            heapq.heappush(due, (now + STEP_MS + TOKEN_MS * size * (1 + batch.k), at))
    return now


def ours():
    fleet = FleetDrafter(NO_TOKEN)
    # The engines take their steps in separate calls, so the lag is NUM_ENGINES times as many calls.
    fleet.on_the_way = deque([] for _ in range(LAG_STEPS * NUM_ENGINES))
    return [fleet] * NUM_ENGINES


def suffix():
    return [Suffix() for _ in range(NUM_ENGINES)]


def measure(warm_up, counted):
    """Time each contender on the `counted` batches, after it has seen the `warm_up` batches."""

    def best(start, rules):
        times = {}
        for name, k_of in rules.items():
            drafters = start()
            tags = itertools.count()
            for answers in warm_up:
                run_batch(answers, drafters, FIXED["k=16"], tags)
            times[name] = sum(run_batch(answers, drafters, k_of, tags) for answers in counted)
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
    parser.add_argument(
        "file",
        nargs="?",
        default=BUILT_IN_CHATS,
        help="a log in which each prompt's samples are adjacent",
    )
    parser.add_argument("--chat-template")
    parser.add_argument("--prompts", type=int, default=128, help="how many prompts a batch has")
    parser.add_argument("--batches", type=int, default=4, help="replay only this many batches")
    parser.add_argument("--max-tokens", type=int, help="cut answers at this length, as RL does")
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
