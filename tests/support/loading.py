"""Logs of token ids, for `starsd control load`."""

import json

from starsd_vllm.cli import main
from tests.support import toy


def record(tokens, **fields):
    return {"prompt_token_ids": [1, 2, 3], "output_token_ids": list(tokens), **fields}


def log_flags(folder, records, tail=""):
    """The words that name a log of these records, its target and the scope "a"."""
    log = folder / "log.jsonl"
    log.write_text("\n".join(map(json.dumps, records)) + tail)
    return [str(log), "--scope", "a", "--target", str(toy.save_tokenizer(folder))]


def load(folder, endpoint, *records, tail="", flags=()):
    return main(["control", endpoint, "load", *log_flags(folder, records, tail), *map(str, flags)])
