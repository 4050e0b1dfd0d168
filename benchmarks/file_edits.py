"""Tokens per step where an answer rewrites a file. Targets are replayed, and there is no scope.

The files are this package's own, each cut to 300 lines and given five small edits. The file comes
as a prediction, or in the prompt in one of the forms that agents use. For logs, it measures the
most that converting between those forms could add, by giving each prompt all of them.
"""

import difflib
import functools
import itertools
import json
import random
import re
from pathlib import Path

from transformers import AutoTokenizer

import starsd_vllm
from benchmarks.support.common import DRAFT_MODEL, arguments, save, show
from starsd_vllm.drafting.prediction import MAX_TOKENS
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.replay import ReplayBatch

K = 16
NUM_LINES = 300
NUM_EDITS = 5
LINE_NUMBER = re.compile(r"^ *\d+[\t:|] ?", re.MULTILINE)


def files():
    paths = sorted(Path(starsd_vllm.__file__).parent.rglob("*.py"))
    texts = (path.read_text().splitlines(keepends=True)[:NUM_LINES] for path in paths)
    return [lines for lines in texts if len(lines) == NUM_LINES]


def edited(lines, rng):
    lines = list(lines)
    for at in sorted(rng.sample(range(len(lines)), NUM_EDITS), reverse=True):
        inserted = [f"    total_{at} = len(items) + {at}\n", lines[at]]
        changed = [re.sub(r"\w+", "renamed", lines[at], count=1)]
        lines[at : at + 1] = rng.choice([inserted, changed, []])
    return lines


def escaped(text):
    return json.dumps(text)[1:-1]


def forms(old, new):
    """By name: the prompt, the answer and the prediction."""
    before = "".join(old)
    after = "".join(new)
    numbered = "".join(f"{number:6}\t{line}" for number, line in enumerate(old, 1))
    return {
        "predicted, and not in the prompt": ("Edit it.", after, before),
        "neither": ("Edit it.", after, None),
        "in the prompt": (before, after, None),
        "read with line numbers": (numbered, after, None),
        "read with line numbers, and predicted": (numbered, after, before),
        "written as a diff": (before, "".join(difflib.unified_diff(old, new)), None),
        "written in JSON": (before, escaped(after), None),
        "written in JSON, and predicted": (before, escaped(after), escaped(before)),
    }


def tokens_per_step(client, requests, k=K):
    num_tokens = num_steps = 0
    for prompt, answer, prediction in requests:
        (batch := ReplayBatch(client, k)).add(0, prompt, answer, prediction=prediction)
        while batch.requests:
            for step in batch.verify():
                num_tokens = num_tokens + len(step.tokens)
                num_steps = num_steps + 1
            batch.propose()
    return num_tokens / num_steps


def of_edits(client, tokenizer):
    rng = random.Random(0)
    cases = [forms(lines, edited(lines, rng)) for lines in files()]
    return {
        name: tokens_per_step(
            client, ([text and tokenizer.encode(text) for text in case[name]] for case in cases)
        )
        for name in cases[0]
    }


def of_log(client, tokenizer, traces):
    def converted(convert):
        @functools.cache
        def copy_of(message):
            text = tokenizer.decode(message)
            return tokenizer.encode(convert(text)) if convert(text) != text else []

        for prompt, answer in traces:
            messages = itertools.groupby(prompt, tokenizer.bos_token_id.__eq__)
            copies = [token for _, message in messages for token in copy_of(tuple(message))]
            yield copies + prompt, answer, None

    rules = {
        "as it is": str,
        "also without line numbers": functools.partial(LINE_NUMBER.sub, ""),
        "also escaped": escaped,
        "also unescaped": lambda text: text.replace("\\n", "\n").replace('\\"', '"'),
    }
    requests = {name: converted(rule) for name, rule in rules.items()}
    requests["its prompt as a prediction"] = ((p, a, p[-MAX_TOKENS:]) for p, a in traces)
    return {name: tokens_per_step(client, each, 8) for name, each in requests.items()}


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="logs")
    parser.add_argument("--chat-template")
    parser.add_argument("--conversations", type=int, help="only the first so many of each file")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(DRAFT_MODEL)
    tokenizer.model_max_length = 1 << 30
    with starsd_vllm.DraftClient(None, tokenizer) as client:
        results = {"files": len(files()), "edits": of_edits(client, tokenizer)}
        for path in args.files:
            with read_logs([str(path)], Renderer(DRAFT_MODEL, args.chat_template)) as logs:
                traces = list(itertools.chain(*itertools.islice(logs.main, args.conversations)))
            results[path.name] = of_log(client, tokenizer, traces)
    show("tokens per step", results)
    save(args, "file_edits", results)


if __name__ == "__main__":
    main()
