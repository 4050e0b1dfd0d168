"""The benchmarks' common arguments, their way to start a service, and their output."""

import argparse
import contextlib
import itertools
import json
import os
import platform
import re
import tempfile
from pathlib import Path

from harness.launch import DRAFT_MODEL, Service
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer

CPUS = sorted(os.sched_getaffinity(0))
# The service gets the last core to itself, and the engines the first.
SERVICE_CPUS = CPUS[-1:]
ENGINE_CPUS = CPUS[:1]


def arguments(doc, traces=False):
    """Make a parser that has `--out`, and whose `--help` shows `doc` with its paragraphs."""
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="the folder for JSON files and plots"
    )
    if traces:
        parser.add_argument(
            "--traces", help="JSON lines of token ids (default: the built-in chats)"
        )
    return parser


def load_traces(path, tokenizer=DRAFT_MODEL):
    with read_logs([str(path or BUILT_IN_CHATS)], Renderer(tokenizer, None)) as logs:
        return list(itertools.chain(*logs.main))


@contextlib.contextmanager
def running_service(*flags, model=DRAFT_MODEL, cpus=SERVICE_CPUS, **options):
    """Run a service with one CPU thread on the cores `cpus`.

    The calling process is pinned to ENGINE_CPUS, and stays so after the service has stopped.
    """
    os.sched_setaffinity(0, ENGINE_CPUS)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--device", "cpu", "--threads", "1", *flags]
        with Service(model, *flags, log=f"{folder}/log", cpus=cpus, **options) as service:
            yield service.wait_healthy()


def _rounded(value):
    """Round every float in a nested value to four significant digits."""
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(each) for each in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def show(label, figures):
    print(f"{label}: {json.dumps(_rounded(figures))}", flush=True)


def save(args, name, results):
    """Write the results, with a description of this machine, to NAME.json in the `--out` folder."""
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"cpu": cpu[1] if cpu else platform.machine(), "cores": len(CPUS)}
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{name}.json"
    path.write_text(json.dumps(_rounded({"machine": machine, **results}), indent=1) + "\n")
    print(f"Wrote {path}")
