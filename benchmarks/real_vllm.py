"""Real vLLM on one core, and the service on another, against vLLM's own methods.

The machine's speed drifts, so each rival takes turns with us, prompt by prompt.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import (
    CPUS,
    DRAFT_MODEL,
    ENGINE_CPUS,
    arguments,
    load_traces,
    running_service,
    save,
    show,
)
from examples.launch import ROOT, cpu_environment, free_port
from starsd_vllm import DraftClient
from starsd_vllm.bench.calibration import PATIENT

K = 4
VENVS = {"0.33": ROOT / ".venvs/vllm-0.33", "0.35": ROOT / ".venv"}
NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
DRAFT = {"method": "draft_model", "model": DRAFT_MODEL}


@contextlib.contextmanager
def contender(args, speculative, *, version="0.33", cpus=ENGINE_CPUS, env=(), **more):
    """Yield a function that runs a job. Between jobs the engine is stopped, and takes no CPU."""
    llm = {"model": args.target, "max_model_len": 1024, "max_num_seqs": 32, **more}
    llm |= {"enable_prefix_caching": False, "block_size": 32}
    if speculative:
        llm["speculative_config"] = {**speculative, "num_speculative_tokens": K}
    cores = ",".join(map(str, cpus))
    env = {**cpu_environment(), "OMP_NUM_THREADS": str(len(cpus)), "PYTHONPATH": ROOT, **dict(env)}
    # One process: a second would spin on the same core while it waits.
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "2"}
    if version == "0.33":
        # As for a custom proposer. The other runner's kernels are interpreted here, and slow.
        env["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        results = Path(folder, "results")
        command = [
            "taskset",
            "-c",
            cores,
            VENVS[version] / "bin/python",
            "-m",
            "benchmarks.vllm_worker",
        ]
        options = {"stdout": log, "stderr": log, "text": True, "start_new_session": True}
        process = subprocess.Popen(
            [*command, json.dumps(llm), results], stdin=subprocess.PIPE, env=env, **options
        )

        def run(prompts, temperature=0, max_tokens=args.max_tokens):
            results.write_text("")
            os.killpg(process.pid, signal.SIGCONT)
            job = {"prompts": prompts, "temperature": temperature, "max_tokens": max_tokens}
            print(json.dumps(job), file=process.stdin, flush=True)
            while not results.read_text().endswith("\n"):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text()[-4000:])
                time.sleep(0.2)
            os.killpg(process.pid, signal.SIGSTOP)
            return json.loads(results.read_text())

        try:
            run([[1, 2, 3]], max_tokens=8)
            run([[1, 2, 3]], temperature=1, max_tokens=4)
            yield run
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def duel(ours, rival, batches, **options):
    runs = [(ours(batch, **options), rival(batch, **options)) for batch in batches]
    rates = [
        sum(len(output) for run in side for output in run["outputs"])
        / sum(run["seconds"] for run in side)
        for side in zip(*runs, strict=True)
    ]
    figures = {"ours": rates[0], "rival": rates[1], "ratio": rates[0] / rates[1]}
    if not options.get("temperature"):
        figures["same_output"] = all(a["outputs"] == b["outputs"] for a, b in runs)
    return figures


def record_drafts(service, ours, prompts, path):
    """The service's draft at every point of each answer."""
    drafts = {}
    with DraftClient(service.endpoint, DRAFT_MODEL, **{**PATIENT, "ngram": True}) as client:
        client.wait_ready()
        for prompt, output in zip(prompts, ours(prompts)["outputs"], strict=True):
            client.open(0, prompt)
            for end, token in enumerate(output, 1):
                drafts[str(prompt + output[:end])] = client.propose({0: [token]}, K)[0]
    path.write_text(json.dumps(drafts))


def main():
    rivals = ("plain", "draft_model", "free_drafts", "draft_model_2_cores", "ngram", "dead_service")
    parser = arguments(__doc__, traces=True)
    parser.add_argument("--rivals", nargs="+", choices=rivals, default=rivals)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--num-prompts", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=128)
    args, results = parser.parse_args(), {}
    prompts = [trace.prompt for trace in load_traces(args.traces)]
    stride = max(1, len(prompts) // args.num_prompts)
    spread = prompts[stride // 2 :: stride][: args.num_prompts]
    singly, short = [[prompt] for prompt in spread], sorted(prompts, key=len) * 4

    def report(label, figures):
        results[label] = figures
        show(label, figures)

    proposer = {"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(running_service("--kv-cache-memory-bytes", "256M"))
        ours = stack.enter_context(
            contender(args, proposer, env={"STARSD_ENDPOINT": service.endpoint})
        )
        drafts = Path(stack.enter_context(tempfile.TemporaryDirectory()), "drafts.json")
        replay = {"method": "custom_class", "model": "benchmarks.vllm_worker.ReplayProposer"}
        setups = {
            "plain": (None, {}),
            "draft_model": (DRAFT, {}),
            "free_drafts": (replay, {"additional_config": {"drafts": str(drafts)}}),
            "draft_model_2_cores": (DRAFT, {"cpus": CPUS[:2]}),
            "ngram": (NGRAM, {}),
        }
        for name in [name for name in args.rivals if name in setups]:
            if name == "free_drafts":
                record_drafts(service, ours, spread, drafts)
            with contender(args, setups[name][0], **setups[name][1]) as rival:
                report(name, duel(ours, rival, singly))
                if name == "plain":
                    report(
                        "plain, temperature 0.7",
                        duel(ours, rival, singly[:2], temperature=0.7, max_tokens=64),
                    )
                    for size in (8, 32):
                        report(
                            f"plain, {size} at once",
                            duel(ours, rival, [short[:size]], max_tokens=48),
                        )
    if "dead_service" in args.rivals:
        dead = {"method": "starsd", "model": f"tcp://127.0.0.1:{free_port()}"}
        with (
            contender(args, dead, version="0.35") as ours,
            contender(args, None, version="0.35") as plain,
        ):
            report("plain on 0.35, our service dead", duel(ours, plain, singly[:2], max_tokens=32))
    save(args, "real_vllm", results)


if __name__ == "__main__":
    main()
