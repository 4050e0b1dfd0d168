"""Measures tokens per step with and without `--learn`, on real services with the real draft model.

One engine replays a log's answers, 16 conversations at a time, with shared answers. Each step waits
for its drafts and then sleeps for 40 ms, in which the service is idle. The two services run at the
same time, each on a core of its own. The gain over time is plotted in learning.png.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.support.common import CPUS, DRAFT_MODEL, arguments, running_service, save, show
from benchmarks.support.conversations import WAITING, read_conversations, replay
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS

STEP_S = 0.04
CONTENDERS = {"plain": (), "learning": ("--learn",)}
POINT_TOKENS = 2000  # Each point of the plot covers this many tokens.


class Engine(DraftClient):
    """A client whose steps take time, and which lets the service reuse any cached prefix."""

    def open(self, tag, prompt):
        super().open(tag, prompt, num_cached_tokens=len(prompt))

    def propose(self, new_tokens, k):
        drafts = super().propose(new_tokens, k)
        time.sleep(STEP_S)
        return drafts


def compare(services, workloads, k, scope):
    """Replay the workloads in order, in one scope. Give each one's figures from all services."""

    def run(service):
        with Engine(service.endpoint, DRAFT_MODEL, scope=scope, **WAITING) as engine:
            return [replay(conversations, [engine], k) for conversations in workloads]

    with ThreadPoolExecutor() as pool:
        return zip(*pool.map(run, services), strict=True)


def gains(plain, learning):
    """Return the ratio of tokens per step, learning over plain, in each stretch of POINT_TOKENS."""
    ends = np.arange(0, sum(plain.committed), POINT_TOKENS)
    plain_steps = np.diff(np.cumsum(plain.committed).searchsorted(ends))
    learning_steps = np.diff(np.cumsum(learning.committed).searchsorted(ends))
    return (plain_steps / learning_steps).tolist()


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, figures in results.items():
        ratios = figures["gains"]
        axes.plot(POINT_TOKENS * (0.5 + np.arange(len(ratios))), ratios, marker="o", label=name)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="tokens of answers seen", ylabel="tokens per step, over no --learn")
    axes.set_xlim(left=0)
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=110)


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "files", nargs="*", default=[BUILT_IN_CHATS], help="the request logs to replay"
    )
    parser.add_argument("--chat-template", type=Path)
    args = parser.parse_args()
    results = {}
    workloads = {Path(f).stem: read_conversations(f, args.chat_template) for f in args.files}
    first = next(iter(workloads))
    last = next(reversed(workloads))
    # A run is the names of the workloads that follow each other, and a k.
    if first == last:
        runs = [((first,), 4)]
    else:
        # The last file follows the first as a change of traffic. The first also runs at k=8.
        runs = [((first, last), 4), ((first,), 8)]
        runs += [((name,), 4) for name in workloads if name != first]
    with contextlib.ExitStack() as stack:
        services = [
            stack.enter_context(running_service("--no-lookahead", *flags, cpus=[cpu]))
            for flags, cpu in zip(CONTENDERS.values(), (CPUS[0], CPUS[-1]), strict=True)
        ]
        for number, (names, k) in enumerate(runs):
            found = compare(services, [workloads[name] for name in names], k, f"run {number}")
            for at, (plain, learning) in enumerate(found):
                label = f"{' after '.join(names[at::-1])}, k={k}"
                results[label] = {
                    "plain": plain.tokens_per_step,
                    "learning": learning.tokens_per_step,
                    "gains": gains(plain, learning),
                }
                show(label, results[label])
    save(args, "learning_gain", results)
    plot(results, args.out / "learning.png")


if __name__ == "__main__":
    main()
