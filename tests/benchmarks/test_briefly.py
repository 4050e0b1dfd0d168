"""Every benchmark runs, on very little. Its figures then mean nothing."""

import json
import random
import subprocess
import sys

import pytest

from harness.launch import DRAFT_MODEL, ROOT, cpu_environment

BRIEF = {
    "blocking_step": "",
    "confidences": "traces.jsonl",
    "cost_model": "",
    "courier_cost": "",
    "draft_model_pace": "traces.jsonl --pairs llama --batch-sizes 4",
    "draft_pass": "--only-32-rows --rounds 1 --no-llama-cpp",
    "file_edits": "traces.jsonl",
    "fit_mixer": "traces.jsonl --weights fit_mixer.json",
    "history_length": "--lengths 100 3000 --answer-len 9 --rounds 1",
    "learning_gain": "traces.jsonl",
    "live_gain": "traces.jsonl",
    "log_cost": "--duration-s 3",
    "mailbox_step": "",
    "memory_pace": "traces.jsonl --concurrency 8",
    "mixed_fleet": "--max-turns 4 --engines 1 --batch-sizes 2",
    "real_head": "real.jsonl",
    "resident_memory": "--thousands 1",
    "rollouts": "traces.jsonl --prompts 4",
    "sampled": f"traces.jsonl --target {DRAFT_MODEL} --prompts 4 --max-tokens 12 --pairs llama "
    "--batch-sizes 4",
    "scope_gain": "traces.jsonl",
    "scoreboard": "traces.jsonl --pairs llama --batch-sizes 4",
    "stand_in_head": "traces.jsonl",
    "translation": "--answers 2 --characters 80 --steps 20 --rounds 1",
    "two_cores": f"--rivals plain --target {DRAFT_MODEL} --num-prompts 1 --max-tokens 8",
    "window_length": "traces.jsonl --windows 64 --variants-at 64 --piece-len 16 --pieces 2",
}


def write_inputs(folder):
    rng = random.Random(0)
    texts = [rng.choices(range(100, 108), k=60) for _ in range(16)]
    traces = [{"prompt_token_ids": t[:20], "output_token_ids": t[20:]} for t in texts for _ in "ab"]
    heads = [
        {
            "prompt_token_ids": text[:20],
            "generated_token_ids": text[20:],
            "acc_eagle": {"acc_len": rng.choices(range(1, 7), k=40)},
        }
        for text in texts
    ]
    for name, records in (("traces", traces), ("real", heads)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))


def run(folder, *words):
    env = cpu_environment() | {"PYTHONPATH": str(ROOT)}
    env.pop("TRITON_INTERPRET", None)
    return subprocess.check_output([sys.executable, *words], cwd=folder, env=env, text=True)


@pytest.mark.matrix
@pytest.mark.parametrize("name", BRIEF)
def test_it_writes_its_figures(name, tmp_path):
    write_inputs(tmp_path)
    run(tmp_path, "-m", f"benchmarks.{name}", *BRIEF[name].split(), "--out", ".")
    assert json.loads((tmp_path / f"{name}.json").read_text()).keys() - {"machine"}


def test_none_is_left_out():
    names = {path.stem for path in (ROOT / "benchmarks").glob("[a-z]*.py")}
    with_their_own_tests = {"gpu", "gpu_report", "peak_memory", "real_vllm", "verification_cost"}
    assert names == {*BRIEF, *with_their_own_tests}


@pytest.mark.slow
def test_each_finds_what_it_imports(tmp_path):
    code = "; ".join(f"import benchmarks.{name}" for name in BRIEF)
    assert run(tmp_path, "-c", f"{code}; print('done')").endswith("done\n")
