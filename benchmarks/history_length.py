"""Measures the time to a request's first draft and to each later one, by the history's length.

A real service runs the draft model on one core, and a `DraftClient` waits for every draft. No
target runs: the history and the replayed answer are text from Python's own manual, and each step
commits 3 tokens. Every history ends with the same tokens, so only its length differs.
"""

import itertools
import statistics
import time
from pydoc_data.topics import topics

from benchmarks.support.common import DRAFT_MODEL, arguments, running_service, save, show
from starsd_vllm import DraftClient
from starsd_vllm.hub import HubOptions
from starsd_vllm.protocol.vocabulary import load_tokenizer

K = 4
TOKENS_PER_STEP = 3


def measure(client, history, answer):
    started = time.perf_counter()
    client.open("request", history)
    assert len(client.propose({"request": []}, K)["request"]) == K
    first_s = time.perf_counter() - started

    steps = [answer[at : at + TOKENS_PER_STEP] for at in range(0, len(answer), TOKENS_PER_STEP)]
    started = time.perf_counter()
    for tokens in steps:
        client.propose({"request": tokens}, K)
    step_s = (time.perf_counter() - started) / len(steps)
    client.release("request")
    return {"first_draft_ms": 1000 * first_s, "step_ms": 1000 * step_s}


def main():
    parser = arguments(__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[2000, 30_000, 100_000])
    parser.add_argument(
        "--answer-len",
        type=int,
        default=600,
        help="the answer's tokens. There should be enough to make the window slide once.",
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokenizer = load_tokenizer(DRAFT_MODEL, HubOptions())
    text = tokenizer.encode("".join(topics.values()), add_special_tokens=False)
    text = list(itertools.islice(itertools.cycle(text), max(args.lengths) + args.answer_len))
    history = text[: -args.answer_len]
    answer = text[-args.answer_len :]

    rounds = {length: [] for length in args.lengths}
    patient = {"timeout_ms": 60_000, "min_confidence": 0}
    with (
        running_service("--no-lookahead") as service,
        DraftClient(service.endpoint, DRAFT_MODEL, **patient) as client,
    ):
        client.wait_ready()
        for _ in range(args.rounds):
            for length, found in rounds.items():
                found.append(measure(client, history[-length:], answer))
    results = {}
    for length, found in rounds.items():
        label = f"{length} tokens"
        results[label] = {
            name: statistics.median(each[name] for each in found) for name in found[0]
        }
        show(label, results[label])
    save(args, "history_length", results)


if __name__ == "__main__":
    main()
