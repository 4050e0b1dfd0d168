"""Measures tokens per step for answers that rewrite a file.

The answers are replayed at k=16 against the drafter, with no service and no shared answers. The
files are this package's own, each cut to 300 lines and given five small edits. The old file is
given as a prediction, or in the prompt in one of the forms that agents use.

For each log on the command line, this program also measures the most that converting between those
forms could add. It does so at k=8, by putting converted copies of a prompt's messages before the
prompt.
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
    """Return the first NUM_LINES lines of each of the package's modules that has so many."""
    paths = sorted(Path(starsd_vllm.__file__).parent.rglob("*.py"))
    texts = (path.read_text().splitlines(keepends=True)[:NUM_LINES] for path in paths)
    return [lines for lines in texts if len(lines) == NUM_LINES]


def edited(lines, rng):
    """Return a copy of the lines with NUM_EDITS random insertions, changes or deletions."""
    lines = list(lines)
    for at in sorted(rng.sample(range(len(lines)), NUM_EDITS), reverse=True):
        inserted = [f"    total_{at} = len(items) + {at}\n", lines[at]]
        changed = [re.sub(r"\w+", "renamed", lines[at], count=1)]
        lines[at : at + 1] = rng.choice([inserted, changed, []])
    return lines


def escaped(text):
    return json.dumps(text)[1:-1]


def forms(old, new):
    """Return each case's prompt, answer and prediction, by the case's name."""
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
    num_tokens = 0
    num_steps = 0
    for prompt, answer, prediction in requests:
        batch = ReplayBatch(client, k)
        batch.add(0, prompt, answer, prediction=prediction)
        while batch.requests:
            for step in batch.verify():
                num_tokens += len(step.tokens)
                num_steps += 1
            batch.propose()
    return num_tokens / num_steps


def measure_edits(client, tokenizer):
    rng = random.Random(0)
    cases = [forms(lines, edited(lines, rng)) for lines in files()]
    return {
        name: tokens_per_step(
            client, ([text and tokenizer.encode(text) for text in case[name]] for case in cases)
        )
        for name in cases[0]
    }


def measure_log(client, tokenizer, traces):
    """Return a log's tokens per step with each conversion of its prompts, by name."""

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
    requests["its prompt as a prediction"] = (
        (prompt, answer, prompt[-MAX_TOKENS:]) for prompt, answer in traces
    )
    return {name: tokens_per_step(client, each, k=8) for name, each in requests.items()}


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="the request logs to replay")
    parser.add_argument("--chat-template")
    parser.add_argument(
        "--conversations", type=int, help="replay only this many conversations of each log"
    )
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(DRAFT_MODEL)
    tokenizer.model_max_length = 1 << 30
    with starsd_vllm.DraftClient(None, tokenizer) as client:
        results = {"files": len(files()), "edits": measure_edits(client, tokenizer)}
        for path in args.files:
            with read_logs([str(path)], Renderer(DRAFT_MODEL, args.chat_template)) as logs:
                traces = list(itertools.chain(*itertools.islice(logs.main, args.conversations)))
            results[path.name] = measure_log(client, tokenizer, traces)
    show("tokens per step", results)
    save(args, "file_edits", results)


if __name__ == "__main__":
    main()
