"""Memory at a GPU's pace, against `suffix` in each engine. The devices are simulated.

The fleet is `gpu_pace`'s. It shares out the answers in order. Each lap shifts all ids by another
amount, so no answer comes twice, and each lap begins with nothing of use in any memory.
"""

import itertools
from pathlib import Path

from benchmarks import recorded_device
from benchmarks.common import arguments, running_service, save, show
from benchmarks.conversations import read_conversations
from benchmarks.gpu_pace import FLEETS, K, with_suffix, with_us
from starsd_vllm.evaluate.bench.fleet import Bench
from starsd_vllm.evaluate.bench.workload import BUILT_IN_CHATS

SHOWN = ("tokens_per_step", "p99_token_gap_ms", "wait_ms", "no_wait_rate")


def shared_laps(traces, fleet):
    def of(engine):
        for lap in itertools.count():
            for number in range(engine, len(traces), fleet.engines):
                yield recorded_device.in_lap(traces, number, lap)

    return [of(engine) for engine in range(fleet.engines)]


def compare(fleet, traces, recording, duration_s):
    services = {"memory": {"model": "--memory-only"}}
    if recording:
        device = {"model": f"{recording}@{fleet.slowdown}", "module": recorded_device.__name__}
        services |= {"model": device, "model+memory": device}
    found = {"suffix": with_suffix(fleet, shared_laps(traces, fleet), duration_s)}
    for name, options in services.items():
        with running_service(**options) as service:
            vocabulary, status = recorded_device.vocabulary(), f"{service.url}/status"
            bench = Bench(service.endpoint, vocabulary, traces, K, status_url=status)
            scope = "bench" if "memory" in name else None
            found[name] = with_us(fleet, bench, shared_laps(traces, fleet), duration_s, scope=scope)
    return {
        name: {"over_suffix": each["tokens_per_s"] / found["suffix"]["tokens_per_s"]}
        | {key: each[key] for key in SHOWN}
        for name, each in found.items()
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="chats or traces")
    parser.add_argument("--chat-template", type=Path)
    parser.add_argument("--fleet", choices=FLEETS, default="25ms")
    parser.add_argument(
        "--slowdowns", nargs="+", type=float, default=[1], help="3 is like hosts 3x as fast"
    )
    parser.add_argument("--duration-s", type=float, default=12, help="on the fleet's clock")
    parser.add_argument("--no-model", action="store_true")
    parser.add_argument("--recordings", type=Path, default=Path("build/recordings"))
    args, results = parser.parse_args(), {}
    for path in map(Path, args.files):
        traces = list(itertools.chain(*read_conversations(path, args.chat_template)))
        recording = not args.no_model and recorded_device.recording_of(
            path, traces, args.recordings
        )
        for slowdown in args.slowdowns:
            fleet = FLEETS[args.fleet]._replace(slowdown=slowdown, stretches=False)
            label = f"{path.stem}, {slowdown}"
            results[label] = compare(fleet, traces, recording, args.duration_s)
            show(label, results[label])
    save(args, "memory_pace", results)


if __name__ == "__main__":
    main()
