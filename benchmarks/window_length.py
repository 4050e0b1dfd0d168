"""Measures tokens per step by the length of the draft model's window, and by what fills it.

Pieces of answers from deep in each log are replayed against the real draft model at k=4, with every
draft waited for and no shared answers. The model sees three quarters of a window on average, as in
a service. The figures are for the model alone, and mixed with the n-gram index, which sees the
whole history.

Two variants give a quarter of the window to other text than the latest tokens: `longer_start` to
more of the prompt's start, and `matched_passage` to the passage that best matches the history's
end.
"""

import itertools

import numpy as np

from benchmarks.support.common import DRAFT_MODEL, arguments, save, show
from starsd_vllm.drafting.host import Drafter
from starsd_vllm.drafting.index import LONG_MATCH
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.replay import steps_of_runs
from starsd_vllm.evaluate.simulator.recorder import Recorder
from starsd_vllm.hub import HubOptions
from starsd_vllm.models.window import SINK_LEN
from starsd_vllm.protocol.scopes import CONTEXT_LEN, Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, pack

K = 4


def pieces_of(traffic, count, length):
    """Yield histories and the tokens that follow them, evenly spaced over the counted answers."""
    traces = list(itertools.chain.from_iterable(traffic))[traffic.first_counted :]
    starts = [
        (prompt, output, at)
        for prompt, output in traces
        for at in range(1, max(len(output) - length, 2), length)
    ]
    for prompt, output, at in starts[:: max(len(starts) // count, 1)][:count]:
        yield prompt + output[:at], output[at : at + length]


def tail(history, length, extra):
    """Fill a window as the service does, with the history's first few and its latest tokens."""
    return history[:SINK_LEN] + history[SINK_LEN:][SINK_LEN - length :]


def longer_start(history, length, extra):
    """Fill a window that has `extra` more tokens of the history's start."""
    return history[: SINK_LEN + extra] + history[SINK_LEN + extra :][SINK_LEN + extra - length :]


def matched_passage(history, length, extra):
    """Fill a window that gives `extra` tokens to an earlier passage.

    The passage surrounds the latest of the longest matches that lie before the window's tail.
    """
    if len(history) <= length:
        return history
    tail_start = len(history) - (length - SINK_LEN - extra)
    text = np.array(history)
    ends = np.arange(CONTEXT_LEN, tail_start)
    for back in range(1, CONTEXT_LEN + 1):
        longer = ends[text[ends - back] == text[-back]]
        if not len(longer):
            break
        ends = longer
    start = max(min(ends[-1] - extra // 4, tail_start - extra), SINK_LEN)
    return history[:SINK_LEN] + history[start : start + extra] + history[tail_start:]


def mixed(vocab_size, history, answer, candidates):
    """Return the best token at each position, after blending the index's votes into the model's."""
    drafter = Drafter(vocab_size)
    slots = np.array([drafter.open(pack(history), True, None, Owner())])
    text = [NO_TOKEN] * LONG_MATCH + history + answer
    ids = candidates.ids.copy()
    probs = candidates.probs.copy()
    for at, token in enumerate(answer):
        last = np.array(text[len(history) + at :][:LONG_MATCH]).reshape(-1, 1)
        drafter.blend(slots, last, ids[at : at + 1], probs[at : at + 1])
        drafter.append(slots, [pack([token])])
    return ids[:, 0]


def num_steps(drafted, answer):
    """Count the steps that an answer takes, given the token that is drafted at each position."""
    run_ends = np.union1d(np.flatnonzero(drafted != answer) + 1, [len(answer)])
    return int(steps_of_runs(np.diff(run_ends, prepend=0), K).sum())


def measure(recorder, pieces, window, variant):
    steps = {"alone": 0, "mixed": 0}
    for history, answer in pieces:
        seen = variant(history, 3 * window // 4 - len(answer) // 2, extra=window // 4)
        rows = len(seen) - 1 + np.arange(len(answer))
        candidates = recorder.candidates(seen + answer[:-1], rows)
        best = mixed(recorder.vocabulary.size, history, answer, candidates)
        steps["alone"] += num_steps(candidates.ids[:, 0], answer)
        steps["mixed"] += num_steps(best, answer)
    num_tokens = sum(len(answer) for _, answer in pieces)
    return {name: num_tokens / count for name, count in steps.items()}


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "files", nargs="*", default=[str(BUILT_IN_CHATS)], help="the request logs to replay"
    )
    parser.add_argument("--chat-template")
    parser.add_argument("--model", default=DRAFT_MODEL)
    parser.add_argument("--windows", nargs="+", type=int, default=[256, 512, 1024, 2048])
    parser.add_argument(
        "--variants-at",
        type=int,
        default=512,
        help="the length of the window in which the two variants are tried",
    )
    parser.add_argument(
        "--pieces", type=int, default=40, help="take this many pieces from each log"
    )
    parser.add_argument("--piece-len", type=int, default=128)
    args = parser.parse_args()
    recorder = Recorder(args.model, HubOptions())
    cases = [(window, tail) for window in args.windows]
    cases += [(args.variants_at, longer_start), (args.variants_at, matched_passage)]
    results = {}
    for path in args.files:
        with read_logs([path], Renderer(args.model, args.chat_template)) as logs:
            pieces = list(pieces_of(logs.main, args.pieces, args.piece_len))
        for window, variant in cases:
            label = f"{path.rpartition('/')[2]}, {window}, {variant.__name__}"
            results[label] = measure(recorder, pieces, window, variant)
            show(label, results[label])
    save(args, "window_length", results)


if __name__ == "__main__":
    main()
