"""How true the drafter's confidences are, and what adaptive verification makes of them.

Targets are replayed and costs are stated, as in `scope_gain`.
"""

from pathlib import Path

import numpy as np

from benchmarks.support.common import DRAFT_MODEL, arguments, save, show
from starsd_vllm.evaluate import speed
from starsd_vllm.evaluate.bench.fleet import BUILT_IN_CHATS
from starsd_vllm.evaluate.contenders import FleetDrafter
from starsd_vllm.evaluate.costs import Costs
from starsd_vllm.evaluate.engine_model import Workload
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.replay import AT_ONCE, RECORDED_K, record
from starsd_vllm.evaluate.routing import ROUND_ROBIN

MIN_TOKENS = 400  # in a tenth of the scale. With fewer, chance alone may make it 5 points off.


def judged_places(recording):
    """Their confidences, and whether they passed."""
    counted = slice(recording.first_counted, None)
    advances = recording.advances[counted, None]
    places = np.arange(RECORDED_K)
    goes_on = np.diff(recording.tags[counted], append=-1)[:, None] == 0
    is_judged = (places < advances) & goes_on & (recording.confidences > 0)
    passes = (places < advances - recording.ends_run[counted, None])[is_judged]
    return recording.confidences[is_judged] / 255, passes


def errors_by_tenth(chances, passes):
    """The share that passes, less the mean confidence, in points."""
    tenths = np.minimum(10 * chances, 9).astype(int)
    counts = np.bincount(tenths, None, 10)
    errors = np.bincount(tenths, passes - chances, 10)
    return [
        round(100 * e / n, 1) if n >= MIN_TOKENS else None
        for e, n in zip(errors, counts, strict=True)
    ]


def adaptive_over_fixed(recording, batch_size):
    engine = Costs().engine(batch_size, Workload())
    fixed = speed.best(recording, engine, may_adapt=False)
    return max(speed.ratio(speed.adapting(recording, engine, k).ms, fixed.ms) for k in (8, 16))


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="*", default=[BUILT_IN_CHATS], help="logs")
    parser.add_argument("--target", default=DRAFT_MODEL, help="for its tokenizer")
    parser.add_argument("--chat-template")
    parser.add_argument("--concurrency", type=int, default=AT_ONCE)
    args = parser.parse_args()
    results = {}
    for path in args.files:
        with read_logs([str(path)], renderer := Renderer(args.target, args.chat_template)) as logs:
            engines = [FleetDrafter(renderer.vocabulary().size)]
            recording = record(logs.main, engines, args.concurrency, ROUND_ROBIN, lambda part: None)
        results[name := Path(path).name.partition(".")[0]] = {
            "tokens_per_step": recording.tokens_per_step(4),
            "errors_by_tenth": errors_by_tenth(*judged_places(recording)),
            "adaptive_over_fixed": {n: adaptive_over_fixed(recording, n) for n in (1, 16, 64, 256)},
        }
        show(name, results[name])
    save(args, "confidences", results)


if __name__ == "__main__":
    main()
