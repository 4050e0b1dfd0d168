"""The time and memory of `starsd eval` with no draft model, for a log and for ten times as much.

The log has a chat in each record. Each further copy of it swaps words for others that are about as
common, since memory would know a plain copy by heart, and replay it several times as fast.
"""

import contextlib
import io
import json
import multiprocessing
import random
import re
import resource
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.common import DRAFT_MODEL, arguments, save, show
from starsd_vllm import cli
from starsd_vllm.evaluate.bench.workload import BUILT_IN_CHATS
from starsd_vllm.evaluate.logs.records import read_records

WORD, NUM_ALIKE = re.compile("[A-Za-z]+"), 32


def write_copies(source, path, count):
    chats = [record.value["messages"] for record in read_records(str(source), lambda at: None)]
    counts = Counter(w for chat in chats for each in chat for w in WORD.findall(each["content"]))
    words, rng = [word for word, _ in counts.most_common()], random.Random(0)
    swaps = dict(zip(words, words, strict=True))
    with path.open("w") as log:
        for _ in range(count):
            for chat in chats:
                said = [
                    m | {"content": WORD.sub(lambda w: swaps[w[0]], m["content"])} for m in chat
                ]
                print(json.dumps({"messages": said}), file=log)
            for at in range(0, len(words), NUM_ALIKE):
                alike = words[at : at + NUM_ALIKE]
                swaps.update(zip(alike, rng.sample(alike, len(alike)), strict=True))


def measure(flags):
    """The memory is this process's peak, and that of its largest replay of `suffix`."""
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["eval", *flags, "--json", "-"]) == 0
    seconds, found = time.perf_counter() - started, json.loads(output.getvalue())
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return found["tokens_per_step"] | {
        "tokens": found["num_answer_tokens"],
        "s": seconds,
        "tokens_a_minute": 60 * found["num_answer_tokens"] / seconds,
        "peak_mib": [each.ru_maxrss / 1024 for each in usages],
    }


def main():
    parser = arguments(f"{__doc__} Other flags go to `starsd eval`.")
    parser.add_argument("--log", default=BUILT_IN_CHATS)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    (args, flags), results = parser.parse_known_args(), {}
    fresh = multiprocessing.get_context("forkserver")  # a fork would inherit our peak
    with tempfile.TemporaryDirectory() as folder:
        for count in args.copies:
            write_copies(args.log, log := Path(folder, "log.jsonl"), count)
            with ProcessPoolExecutor(1, fresh) as pool:
                figures = pool.submit(measure, [str(log), "--target", DRAFT_MODEL, *flags]).result()
            results[f"{count} times"] = figures
            show(f"{count} times", figures)
    save(args, "eval_speed", results)


if __name__ == "__main__":
    main()
