"""Real vLLM with our drafts, against plain decoding and vLLM's own methods.

On a GPU it compares plain decoding, `suffix`, the mailbox and the blocking step. On CPUs, vLLM has
one core and the service another. So a rival runs on one core, and again on both. Their speed
drifts, so each rival takes turns with us.
"""

import contextlib
import json
import random
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.support import real_steps
from benchmarks.support.common import (
    CPUS,
    DRAFT_MODEL,
    arguments,
    load_traces,
    running_service,
    save,
    show,
)
from benchmarks.support.contender import K, contender
from harness.launch import free_port, has_gpu
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.bench.calibration import PATIENT

NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
DRAFT = {"method": "draft_model", "model": DRAFT_MODEL}


def duel(ours, rival, batches, **options):
    runs = [(ours(batch, **options), rival(batch, **options)) for batch in batches]
    rates = [
        sum(len(output) for run in side for output in run["outputs"])
        / sum(run["seconds"] for run in side)
        for side in zip(*runs, strict=True)
    ]
    figures = {"ours": rates[0], "rival": rates[1], "ratio": rates[0] / rates[1]}
    figures["our_seconds"] = sum(a["seconds"] for a, _ in runs)
    each = [b["seconds"] / a["seconds"] for a, b in runs]
    if not options.get("temperature"):
        figures["range"] = [min(each), max(each)]
        figures["same_output"] = all(a["outputs"] == b["outputs"] for a, b in runs)
    return figures


def our_totals(service):
    return np.array([service.metric(f"starsd:engine_{n}_total") for n in ("steps", "wait_seconds")])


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
    rivals = ("plain", "draft_model", "plain_2_cores", "draft_model_2_cores", "ngram_2_cores")
    rivals += ("free_drafts", "sampled", "batches", "dead_service")
    parser = arguments(__doc__, traces=True)
    parser.add_argument("--rivals", nargs="+", choices=rivals, default=rivals)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--num-prompts", type=int, default=10)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--steps", action="store_true", help="run the GPU's comparison on CPUs")
    parser.add_argument("--draft", default=DRAFT_MODEL, help="for the GPU's comparison")
    parser.add_argument("--endpoint", help="the same: a running service, in place of --draft")
    args, results = parser.parse_args(), {}
    prompts = [trace.prompt for trace in load_traces(args.traces, args.target)]
    if (gpu := has_gpu()) or args.steps:
        save(args, "real_vllm", real_steps.compare(args, prompts, gpu))
        return
    drawn = random.Random(0).sample(prompts, min(args.num_prompts, len(prompts)))
    singly, short = [[prompt] for prompt in drawn], sorted(prompts, key=len) * 4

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
        replay = {
            "method": "custom_class",
            "model": "benchmarks.support.vllm_worker.ReplayProposer",
        }
        setups = {
            **dict.fromkeys(("plain", "sampled", "batches"), (None, {})),
            "plain_2_cores": (None, {"cpus": CPUS[:2]}),
            "draft_model": (DRAFT, {}),
            "free_drafts": (replay, {"additional_config": {"drafts": str(drafts)}}),
            "draft_model_2_cores": (DRAFT, {"cpus": CPUS[:2]}),
            "ngram_2_cores": (NGRAM, {"cpus": CPUS[:2]}),
        }
        for name in [name for name in args.rivals if name in setups]:
            if name == "free_drafts":
                record_drafts(service, ours, drawn, drafts)
            with contender(args, setups[name][0], **setups[name][1]) as rival:
                if name == "batches":
                    for size in (8, 32):
                        figures = duel(ours, rival, [short[:size]], max_tokens=48)
                        report(f"plain, {size} at once", figures)
                else:
                    before = our_totals(service)
                    figures = duel(ours, rival, singly, temperature=0.7 * (name == "sampled"))
                    steps, waited_s = our_totals(service) - before
                    report(name, figures | {"our_steps": steps, "our_waits_s": waited_s})
    if "dead_service" in args.rivals:
        dead = {"method": "starsd", "model": f"tcp://127.0.0.1:{free_port()}"}
        with (
            contender(args, dead, version="0.36") as ours,
            contender(args, None, version="0.36") as plain,
        ):
            report("plain on 0.36, our service dead", duel(ours, plain, singly[:2], max_tokens=32))
    save(args, "real_vllm", results)


if __name__ == "__main__":
    main()
