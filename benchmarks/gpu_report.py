"""Runs the tests and benchmarks that need a GPU, and packs their logs and figures into an archive.

A part that fails does not stop the next, but this program then fails too. The parts `steps` and
`pass` need no vLLM and no download. They need only torch, Triton, numba and transformers, and our
service's small wheels, which are msgpack, msgspec, prometheus-client, pyzmq, sortedcontainers and
waitress.
"""

import argparse
import json
import random
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from harness.launch import ROOT, cpu_environment, has_gpu

DESCRIBE_DEVICE = """
import shutil, subprocess, sys, torch, triton
print("Python", sys.version, "torch", torch.__version__, "Triton", triton.__version__, flush=True)
if shutil.which("nvidia-smi"):
    subprocess.run("nvidia-smi", check=True)
"""
PARTS = ("device", "cuda", "kernels", "steps", "pass", "verification", "vllm")


def commands(out):
    """Return the arguments of the `python` command that runs each part."""
    kernel_tests = ["-m", "not matrix", "tests/drafting", "tests/mailbox"]
    return {
        "device": ["-c", DESCRIBE_DEVICE],
        "cuda": ["-m", "pytest", "tests/models/test_cuda.py"],
        "kernels": ["-m", "pytest", *kernel_tests],
        "steps": ["-m", "benchmarks.gpu", "--out", out],
        "pass": ["-m", "benchmarks.draft_pass", "--out", out, "--no-llama-cpp"],
        "verification": ["-m", "benchmarks.verification_cost", "--out", out],
        "vllm": ["-m", "benchmarks.real_vllm", "--out", out],
    }


def full_sizes():
    """Return the further arguments that the parts get on a GPU."""
    return {"pass": ["--random", "llama-3.2-1b", "--long-rows", 16]}


def tiny_sizes(folder):
    """Write tiny models and a tiny log, and return the arguments that select them."""
    from tests.support.tiny_target import save_models

    save_models(folder)
    write_tiny_log(folder / "log.jsonl", folder / "draft")
    passes = ["--model", folder / "draft", "--rounds", 1, "--long-context", 768, "--long-rows", 2]
    engines = [folder / "log.jsonl", "--target", folder / "target", "--draft", folder / "draft"]
    engines += ["--concurrency", 2, "--engine-arguments", '{"num_gpu_blocks_override": 64}']
    # A CPU is so slow that an engine would otherwise never wait for the service.
    engines += ["--speculator-options", '{"timeout_ms": 10000, "min_confidence": 0}']
    return {"kernels": ["-k", "ids_outside_the_vocabulary"], "pass": passes, "vllm": engines}


def write_tiny_log(path, draft_model):
    """Write a log of three conversations, each of two turns.

    The first answer is the draft model's own, so that only its real weights can draft it. The
    second repeats the start of the prompt, which `suffix` can draft.
    """
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(draft_model)
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(3):
            prompt = rng.sample(range(3, 300), 48)
            options = {"do_sample": False, "max_new_tokens": 20, "eos_token_id": None}
            text = model.generate(torch.tensor([prompt]), **options)[0].tolist()
            turns = [(prompt, text[len(prompt) :]), ([*text, 5, 6, 7], prompt[:12])]
            for asked, answer in turns:
                record = {"prompt_token_ids": asked, "output_token_ids": answer}
                print(json.dumps(record), file=file)


def run_part(name, command, out, env):
    """Run one part, print the end of its log, and return whether it passed."""
    print(f"Running {name}", flush=True)
    log = out / f"{name}.log"
    started = time.monotonic()
    with log.open("w") as file:
        words = [sys.executable, *map(str, command)]
        code = subprocess.call(words, cwd=ROOT, env=env, stdout=file, stderr=file)
    for line in log.read_text(errors="replace").splitlines()[-20 if code else -3 :]:
        print(f"    {line}")
    outcome = "FAILED" if code else "passed"
    print(f"{name} {outcome} in {time.monotonic() - started:.0f} s", flush=True)
    return code == 0


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("build"), help="where gpu-report goes")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tiny", action="store_true", help="rehearse on a CPU, at tiny sizes")
    parser.add_argument("--replay", default="", help="arguments for benchmarks.real_vllm")
    args = parser.parse_args()
    if not (args.tiny or has_gpu()):
        sys.exit("torch finds no GPU. To rehearse on a CPU, run `make gpu-report TINY=1`.")
    out = args.out.resolve() / "gpu-report"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    env = cpu_environment() if args.tiny else None
    passed = {}
    with tempfile.TemporaryDirectory() as folder:
        sizes = tiny_sizes(Path(folder)) if args.tiny else full_sizes()
        sizes["vllm"] = sizes.get("vllm", []) + shlex.split(args.replay)
        for name in args.parts:
            passed[name] = run_part(name, commands(out)[name] + sizes.get(name, []), out, env)
    (out / "parts.json").write_text(json.dumps({"tiny": args.tiny, "passed": passed}) + "\n")
    archive = out.with_suffix(".tgz")
    with tarfile.open(archive, "w:gz") as file:
        file.add(out, arcname=out.name)
    print(f"Wrote {archive}")
    failed = [name for name in passed if not passed[name]]
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}. The archive has their logs.")


if __name__ == "__main__":
    main()
