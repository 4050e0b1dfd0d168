"""Tokens per step by fleet size, through the real service, against `suffix` in each engine.

The targets are replayed, and each step waits for its drafts. The draft model's candidates are
recorded once, by teacher forcing, and a simulated device serves them.
"""

import contextlib
import itertools
import statistics
from pathlib import Path

from benchmarks import recorded_device
from benchmarks.common import arguments, running_service, save, show
from benchmarks.conversations import read_conversations, replay
from starsd_vllm import DraftClient
from starsd_vllm.bench.workload import BUILT_IN_CHATS
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.evaluate.suffix import Suffix

WAITING = {"timeout_ms": 60_000, "min_confidence": 0, "required": True}
# Whether each has the draft model, and a scope, and matches in a request's own history.
CONTENDERS = {
    "memory": (False, True, True),
    "model": (True, False, False),
    "model+history": (True, False, True),
    "model+memory": (True, True, True),
}


def numbered(conversations):
    """As the recorded device needs them."""
    numbers = itertools.count()
    return [
        [Trace([next(numbers), 0, *prompt[2:]], output) for prompt, output in turns]
        for turns in conversations
    ]


def ours(conversations, endpoint, num_engines, k, **options):
    vocabulary = recorded_device.vocabulary()
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(DraftClient(endpoint, vocabulary, **WAITING, **options))
            for _ in range(num_engines)
        ]
        return replay(conversations, clients, k)


def passed_near(verdicts, confidence):
    near = [passed for found, passed in verdicts if abs(found - confidence) <= 0.05]
    return statistics.mean(near) if near else None


def compare(conversations, endpoints, num_engines, k):
    rivals = [Suffix() for _ in range(num_engines)]
    figures = {"suffix": replay(conversations, rivals, k).tokens_per_step}
    for name, (has_model, has_scope, ngram) in CONTENDERS.items():
        if has_model in endpoints and (has_scope or num_engines == 8):  # else size can't matter
            scope = f"{num_engines} {k}" if has_scope else None
            found = ours(
                conversations, endpoints[has_model], num_engines, k, scope=scope, ngram=ngram
            )
            figures[name] = found.tokens_per_step
            figures[f"{name}, passed near 0.8"] = passed_near(found.verdicts, 0.8)
    return figures


def plot(results, sizes, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(results), 3.2), layout="constrained")
    for axes, (name, found) in zip(
        figure.subplots(1, len(results), squeeze=False, sharey=True)[0],
        results.items(),
        strict=True,
    ):
        for contender in ("model+memory", "model", "memory", "suffix"):
            alone = found.get("8 engines, k=4", {}).get(contender)
            values = [found[f"{n} engines, k=4"].get(contender, alone) for n in sizes]
            axes.plot(sizes, values, marker="o", label=contender)
        axes.set(title=name, xlabel="engines", xscale="log", ylim=(1, None))
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
    figure.axes[0].set_ylabel("tokens per step, k=4 (replayed)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="chats or traces")
    parser.add_argument("--chat-template", type=Path)
    parser.add_argument("--engines", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--no-model", action="store_true")
    parser.add_argument("--recordings", type=Path, default=Path("build/recordings"))
    args, results = parser.parse_args(), {}
    for path in map(Path, args.files):
        conversations = read_conversations(path, args.chat_template)
        with contextlib.ExitStack() as stack:
            endpoints = {
                False: stack.enter_context(running_service(model="--memory-only")).endpoint
            }
            if not args.no_model:
                traces = list(itertools.chain(*conversations))
                recording = recorded_device.recording_of(path, traces, args.recordings)
                device = {"model": f"{recording}@0.001", "module": recorded_device.__name__}
                service = running_service("--no-lookahead", **device)
                endpoints[True] = stack.enter_context(service).endpoint
            found = results[path.stem] = {}
            for size, k in [*((n, 4) for n in args.engines), (8, 8)]:
                label = f"{size} engines, k={k}"
                found[label] = compare(numbered(conversations), endpoints, size, k)
                show(f"{path.stem}, {label}", found[label])
    save(args, "sharing", results)
    plot(results, args.engines, args.out / "sharing.png")


if __name__ == "__main__":
    main()
