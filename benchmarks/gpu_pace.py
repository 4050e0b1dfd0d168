"""Fleets at a GPU's pace, against `suffix` in each engine. The devices are simulated.

The service, the sockets and the clients are real. A client's time holds up its engine, as in the
blocking step, and `suffix` takes no time at all.
"""

import contextlib
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import recorded_device
from benchmarks.common import DRAFT_MODEL, arguments, load_traces, running_service, save, show
from benchmarks.recorded_device import laps
from starsd_vllm.evaluate.bench.calibration import calibrate
from starsd_vllm.evaluate.bench.fleet import Bench, drive, service_summary, summary
from starsd_vllm.evaluate.bench.replay import EngineSpec, ReplayEngine
from starsd_vllm.evaluate.capacity import batched
from starsd_vllm.evaluate.capacity.deployment import Deployment
from starsd_vllm.evaluate.capacity.options import PlanOptions
from starsd_vllm.evaluate.suffix import Suffix

K, WARM_UP_S = 4, 4
# Engines with `suffix` don't affect each other, so a few of them stand for a fleet.
NUM_RIVALS = 4


class Fleet(NamedTuple):
    engines: int
    requests: int
    step_s: float
    token_s: float
    slowdown: float = 1  # of the clock, where one core cannot run so many clients
    stretches: bool = True  # the clients' own time too. Else the hosts seem that much faster.

    @property
    def spec(self):
        return EngineSpec(
            self.step_s, self.token_s, self.requests, prompt_s_per_token=self.token_s, pads=True
        )


FLEETS = {
    "25ms": Fleet(8, 16, 0.025, 0.000060),
    "10ms": Fleet(8, 16, 0.010, 0.000025),
    "overloaded": Fleet(32, 64, 0.025, 0.000060, slowdown=4),
}


class SlowClock:
    """One engine's. The time that its thread computes may be stretched too."""

    def __init__(self, fleet):
        self._slowdown, self._stretches, self._cpu_s = fleet.slowdown, fleet.stretches, None

    def monotonic(self):
        return time.monotonic() / self._slowdown

    def sleep(self, seconds):
        computed_s = time.thread_time() - self._cpu_s if self._cpu_s and self._stretches else 0
        time.sleep(self._slowdown * seconds + (self._slowdown - 1) * computed_s)
        self._cpu_s = time.thread_time()


class FreeClock:
    """Only sleeping takes time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class FreeSuffix(Suffix):
    def stats(self):
        return {"hits": 0, "wait_seconds": 0}


def with_suffix(fleet, workloads, duration_s):
    engines = [
        ReplayEngine(fleet.spec, workload, FreeSuffix(), K, clock=FreeClock())
        for workload in workloads
    ]
    found = summary([drive(engine, 0, WARM_UP_S, 2 * duration_s) for engine in engines])
    return found | {"tokens_per_s": found["tokens_per_s"] * fleet.engines / len(engines)}


def with_us(fleet, bench, workloads, duration_s, **options):
    clock = SlowClock(fleet)
    with contextlib.ExitStack() as stack:
        engines = [
            ReplayEngine(
                fleet.spec,
                workload,
                stack.enter_context(bench.connect(name=f"bench-{n}", **options)),
                K,
                clock=SlowClock(fleet),
            )
            for n, workload in enumerate(workloads)
        ]
        pool = stack.enter_context(ThreadPoolExecutor(len(engines)))
        start = clock.monotonic() + WARM_UP_S
        runs = [
            pool.submit(drive, engine, n / len(engines), start, duration_s)
            for n, engine in enumerate(engines)
        ]
        clock.sleep(WARM_UP_S)
        before, cpu_s = bench.service_totals(), time.process_time()
        clock.sleep(duration_s)
        after, cpu_s = bench.service_totals(), time.process_time() - cpu_s
        return summary([run.result() for run in runs]) | {
            "engines_cpu": cpu_s / duration_s / fleet.slowdown,
            "service": service_summary(before, after, duration_s * fleet.slowdown),
        }


def predicted(fleet, calibration):
    """What `starsd plan` says, given the target's times and what `starsd bench` measures."""
    d = Deployment.from_calibration(
        calibration,
        k=K,
        verify_s=fleet.step_s,
        verify_s_per_token=fleet.token_s,
        prompt_s_per_token=fleet.token_s,
        concurrency=fleet.requests,
        sync_s=PlanOptions().sync_ms / 1000,
    )
    return batched.throughput(d, fleet.engines)


@contextlib.contextmanager
def bench_of(recording, traces, slowdown):
    model, sample = f"{recording}@{slowdown}", itertools.islice(laps(traces, 0, 1), len(traces))
    with running_service(model=model, module=recorded_device.__name__) as service:
        vocabulary, status = recorded_device.vocabulary(), f"{service.url}/status"
        yield Bench(service.endpoint, vocabulary, list(sample), K, status_url=status)


def compare(fleet, recording, traces, calibration, duration_s):
    with bench_of(recording, traces, fleet.slowdown) as bench:
        workloads = [laps(traces, n, fleet.engines) for n in range(fleet.engines)]
        ours = with_us(fleet, bench, workloads, duration_s)
    suffix = with_suffix(
        fleet, [laps(traces, n, NUM_RIVALS) for n in range(NUM_RIVALS)], duration_s
    )
    del ours["tokens_per_s_by_engine"]
    return {
        "over_suffix": ours["tokens_per_s"] / suffix["tokens_per_s"],
        "predicted_over_measured": predicted(fleet, calibration) / ours["tokens_per_s"],
        "slowdown": fleet.slowdown,
        "ours": ours,
        "suffix": {n: suffix[n] for n in ("tokens_per_s", "tokens_per_step", "p99_token_gap_ms")},
    }


def main():
    parser = arguments(__doc__, traces=True)
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=list(FLEETS))
    parser.add_argument("--duration-s", type=float, default=12, help="on the fleet's clock")
    parser.add_argument("--recording", type=Path, help="an .npz file to keep the drafts in")
    args = parser.parse_args()
    traces = load_traces(args.traces)
    with tempfile.TemporaryDirectory() as folder:
        recording = (args.recording or Path(folder, "drafts.npz")).resolve()
        if not recording.exists():
            recorded_device.record(DRAFT_MODEL, traces, recording)
        with bench_of(recording, traces, 1) as bench:
            results = {"calibration": (calibration := calibrate(bench))}
        show("calibration", calibration)
        for name in args.fleets:
            results[name] = compare(FLEETS[name], recording, traces, calibration, args.duration_s)
            show(name, results[name])
    save(args, "gpu_pace", results)


if __name__ == "__main__":
    main()
