"""The time and memory of `starsd eval` with no draft model, for a log and for ten times as much.

The logs are chats whose prompts and answers are pieces of Python's own library.
"""

import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.common import DRAFT_MODEL, arguments, save, show

PROMPT_CHARS, ANSWER_CHARS = 1000, 800


def write_log(path, num_chats):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[!s]*/**/*.py"))
    text, rng = "".join(file.read_text("utf-8", "replace") for file in files), random.Random(0)
    size = PROMPT_CHARS + ANSWER_CHARS
    with path.open("w") as log:
        for start in rng.sample(range(0, len(text) - size, size), num_chats):
            said = text[start : start + PROMPT_CHARS], text[start + PROMPT_CHARS : start + size]
            turns = zip(("user", "assistant"), said, strict=True)
            print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}), file=log)


def measure(log, *flags):
    command = [sys.executable, "-m", "starsd_vllm.cli", "eval", log, "--target", DRAFT_MODEL]
    started, output = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, *flags, "--json", "-"], **output) as process:
        found = json.load(process.stdout)
        peak_kib, seconds = os.wait4(process.pid, 0)[2].ru_maxrss, time.perf_counter() - started
    num_tokens, figures = found["num_answer_tokens"], {"s": seconds, "peak_mib": peak_kib / 1024}
    figures |= {"tokens": num_tokens, "tokens_a_minute": 60 * num_tokens / seconds}
    return figures | found["tokens_per_step"]


def main():
    parser = arguments(__doc__)
    parser.add_argument("--num-chats", type=int, nargs="+", default=[400, 4000])
    args, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for count in args.num_chats:
            write_log(log := Path(folder, "log.jsonl"), count)
            for flags in ((), ("--concurrency", "16")):
                label = " ".join([f"{count} chats", *flags])
                results[label] = measure(log, *flags)
                show(label, results[label])
    save(args, "eval_speed", results)


if __name__ == "__main__":
    main()
