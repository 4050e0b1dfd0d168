"""The shared draft model at a GPU's pace, against `suffix` in each engine. Devices are simulated.

Beside each figure stand those that `starsd eval --draft` and `starsd plan` predict.
"""

import contextlib
import itertools
import json
import logging
import tempfile
from pathlib import Path

from benchmarks.support import recorded_device
from benchmarks.support.common import DRAFT_MODEL, arguments, save, show
from benchmarks.support.conversations import read_conversations
from benchmarks.support.recorded_device import FIXED_S, TOKEN_S, RecordedDevice
from benchmarks.support.simulated_fleet import Fleet, with_suffix, with_us
from benchmarks.support.timeline import LINK_S
from starsd_vllm.evaluate.bench.replay import BUILT_IN_CHATS
from starsd_vllm.evaluate.capacity import batched
from starsd_vllm.evaluate.capacity.deployment import Deployment
from starsd_vllm.evaluate.contenders import in_this_process, with_model
from starsd_vllm.evaluate.costs import ENGINES_PER_REPLICA, Load
from starsd_vllm.evaluate.engines import Engines
from starsd_vllm.evaluate.evaluation import DRAFT_LENGTHS, evaluate
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.routing import ROUND_ROBIN
from starsd_vllm.evaluate.verdict import MEMORY, MIX, MODEL, SUFFIX
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.model import ModelSource

RIVAL_KS, NO_SCOPE = (2, 4, 6), "no scope"
FLEETS = {
    "25ms": Fleet(8, 16, 0.025, 0.000060),
    "10ms": Fleet(8, 16, 0.010, 0.000025),
    "overloaded": Fleet(32, 64, 0.025, 0.000060),
    "light": Fleet(8, 1, 0.025, 0.000060),
    "small": Fleet(3, 8, 0.015, 0.000040),
    "wide": Fleet(16, 24, 0.040, 0.000080),
}


def measure(fleet, traces, recording, args):
    options = {"scope": "bench"} if args.scope else {}
    duration_s = args.steps * fleet.step_s
    suffix, arrivals = max(
        (with_suffix(fleet, traces, each, duration_s) for each in RIVAL_KS),
        key=lambda run: run[0]["tokens_per_s"],
    )
    runs = {k: with_us(fleet, traces, recording, k, duration_s, **options) for k in args.ks}
    k, ours = max(runs.items(), key=lambda run: run[1]["tokens_per_s"])
    found = {"k": k, "over_suffix": ours["tokens_per_s"] / suffix["tokens_per_s"]}
    if not args.brief:
        alone = with_us(fleet, traces, None, k, duration_s, **options)
        paced = with_us(fleet, traces, recording, k, duration_s, arrivals, **options)
        found["over_no_model"] = ours["tokens_per_s"] / alone["tokens_per_s"]
        found["p99_over_suffix_at_its_rate"] = paced["p99_gap_ms"] / suffix["p99_gap_ms"]
    return found | {"ours": ours, "suffix": suffix}


def as_in_eval(traces, recording, fleets, has_scope):
    """By number of engines. Its draft model is the recorded one."""
    vocabulary, served = recorded_device.vocabulary(), ServiceOptions(model="r", lookahead=False)
    source = ModelSource(RecordedDevice(recording, itertools.count().__next__), vocabulary, served)
    name = MIX if has_scope else MODEL
    contenders = in_this_process(EvalOptions(), vocabulary) | {
        NO_SCOPE: lambda: contextlib.nullcontext(Engines(vocabulary.size, has_scope=False)),
        name: with_model(source, served, vocabulary)[name],
    }
    with tempfile.NamedTemporaryFile("w") as log:
        lap = (recorded_device.in_lap(traces, number, 0) for number in range(len(traces)))
        json.dump([{"prompt_token_ids": p, "output_token_ids": o} for p, o in lap], log)
        log.flush()
        with read_logs([log.name], Renderer(DRAFT_MODEL, None)) as logs:
            return {
                count: evaluate(
                    EvalOptions(engines=count, routing=ROUND_ROBIN, adaptive_verification=False),
                    logs.main,
                    contenders,
                    [load_of(each) for each in fleets],
                )
                for count in {each.engines for each in fleets}
            }


def load_of(fleet):
    return Load("", 1000 * fleet.step_s, 1000 * fleet.token_s, fleet.requests)


def predicted(fleet, traces, evaluation, measured, args):
    name, own = (MIX, MEMORY) if args.scope else (MODEL, NO_SCOPE)
    case = evaluation.case(evaluation.fleets[0], load_of(fleet))
    num_prompted, num_answered = (sum(map(len, each)) for each in zip(*traces, strict=True))
    d = Deployment(
        k := measured["k"],
        *(evaluation.ours[each].by_k[k] for each in (name, own)),
        *(FIXED_S + TOKEN_S, TOKEN_S, fleet.step_s, fleet.token_s, 2 * LINK_S),
        concurrency=fleet.requests,
        prompt_ratio=num_prompted / num_answered,
        prompt_s_per_token=fleet.token_s,
    )
    by_eval = case.gain_with_prompts(name, SUFFIX, evaluation.traffic.prompt_ratio)
    by_plan = batched.throughput(d, fleet.engines)
    found = {"plan_over_measured": by_plan / measured["ours"]["tokens_per_s"]}
    if fleet.engines <= ENGINES_PER_REPLICA:
        found["eval_over_measured"] = by_eval / measured["over_suffix"]
    return found


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[BUILT_IN_CHATS], help="logs")
    parser.add_argument("--chat-template")
    parser.add_argument("--conversations", type=int, help="only the first so many of each file")
    parser.add_argument("--recordings", type=Path, default=Path("build/recordings"))
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=list(FLEETS))
    parser.add_argument("--steps", type=int, default=400, help="the time, in a fleet's fixed steps")
    parser.add_argument("--scope", action="store_true", help="all engines share one")
    parser.add_argument(
        "--ks",
        nargs="+",
        type=int,
        choices=DRAFT_LENGTHS,
        default=[2, 4],
        help="we run at the best",
    )
    parser.add_argument("--brief", action="store_true", help="compare only with suffix")
    args, results = parser.parse_args(), {}
    logging.getLogger("starsd_vllm.client").setLevel(logging.ERROR)  # of the fleets with no model
    for path in args.files:
        conversations = read_conversations(path, args.chat_template)[: args.conversations]
        traces = list(itertools.chain(*conversations))
        recording = recorded_device.recording_of(path, traces, args.recordings)
        evaluations = as_in_eval(traces, recording, [FLEETS[n] for n in args.fleets], args.scope)
        for name in args.fleets:
            found = measure(fleet := FLEETS[name], traces, recording, args)
            found |= predicted(fleet, traces, evaluations[fleet.engines], found, args)
            results[
                label := f"{path.name.partition('.')[0]}{' with a scope' * args.scope}, {name}"
            ] = found
            show(label, found)
    save(args, "draft_model_pace", results)


if __name__ == "__main__":
    main()
