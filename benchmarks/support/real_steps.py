"""The comparison that real_vllm.py makes on a GPU: plain, `suffix`, and our two steps."""

import contextlib
import tempfile

from benchmarks.support.common import CPUS, show
from benchmarks.support.contender import contender
from harness.launch import Service

SIZES = (8, 32)


def workloads(prompts, num_singly):
    """No prompt comes twice, or `suffix` and our scope would simply recall its answer."""
    jobs, rest = {"1 at once": [[prompt] for prompt in prompts[:num_singly]]}, prompts[num_singly:]
    for size in SIZES:
        if len(rest) >= size:
            jobs[f"{size} at once"], rest = [rest[:size]], rest[size:]
    return jobs


@contextlib.contextmanager
def endpoint_of(args):
    """A service that we start shares the engine's GPU, and takes some of its time."""
    if args.endpoint:
        yield args.endpoint
        return
    flags = ["--kv-cache-memory-bytes", "1G", "--threads", "1"]
    with (
        tempfile.TemporaryDirectory() as folder,
        Service(args.draft, *flags, log=f"{folder}/log") as service,
    ):
        yield service.wait_healthy().endpoint


def compare(args, prompts, gpu):
    """One engine runs at a time, so that each has the GPU's memory."""
    jobs, runs, results = workloads(prompts, args.num_prompts), {}, {"gpu": gpu}
    more = {"gpu_memory_utilization": 0.7} if gpu else {"version": "0.36", "cpus": CPUS}
    with endpoint_of(args) as endpoint:
        configs = {"plain": None, "suffix": {"method": "suffix"}}
        for name, overlap in (("mailbox", True), ("blocking", False)):
            options = {"overlap": overlap, "required": True, "scope": "bench"}
            configs[name] = {"method": "starsd", "model": endpoint, "speculator_options": options}
        for name, config in configs.items():
            print(f"Running {name}", flush=True)
            with contender(args, config, gpu=gpu, **more) as run:
                runs[name] = {label: list(map(run, batches)) for label, batches in jobs.items()}
    for label in jobs:
        outputs = {name: [o for job in runs[name][label] for o in job["outputs"]] for name in runs}
        rates = {
            name: sum(map(len, outputs[name])) / sum(job["seconds"] for job in runs[name][label])
            for name in runs
        }
        for name in runs:
            same = [a == b for a, b in zip(outputs[name], outputs["plain"], strict=True)]
            results[f"{label}, {name}"] = figures = {
                "tokens_per_s": rates[name],
                "over_strongest_rival": rates[name] / max(rates["plain"], rates["suffix"]),
                "same_as_plain": sum(same) / len(same),  # in 16 bits, ties may fall either way
            }
            show(f"{label}, {name}", figures)
    return results
