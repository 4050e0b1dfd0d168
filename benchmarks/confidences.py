"""Measures how accurate the drafter's confidences are, and what adaptive verification gains.

The logs' answers are replayed against the drafter with shared answers, so no target runs. A step
takes the time that `starsd eval`'s default costs give, as in `scope_gain`.

`errors_by_tenth` compares the acceptance rate with the confidence, for each tenth of the scale from
0 to 1. `adaptive_over_fixed` is the speed with adaptive verification, as a ratio to the speed at
the best fixed k, for each batch size.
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

# A tenth of the scale needs this many tokens. With fewer, chance alone may put it 5 points off.
MIN_TOKENS = 400


def judged_tokens(recording):
    """Return each judged draft token's confidence, and whether the token was accepted.

    The target judges a token if it has accepted all those before it. An answer's last step is left
    out, and so are tokens with no confidence.
    """
    counted = slice(recording.first_counted, None)
    advances = recording.advances[counted, None]
    positions = np.arange(RECORDED_K)
    answer_continues = np.diff(recording.tags[counted], append=-1)[:, None] == 0
    is_judged = (positions < advances) & answer_continues & (recording.confidences > 0)
    is_accepted = (positions < advances - recording.ends_run[counted, None])[is_judged]
    return recording.confidences[is_judged] / 255, is_accepted


def errors_by_tenth(chances, is_accepted):
    """For each tenth of the scale, return the acceptance rate less the mean confidence, in points.

    A tenth with too few tokens gets None.
    """
    tenths = np.minimum(10 * chances, 9).astype(int)
    counts = np.bincount(tenths, minlength=10)
    errors = np.bincount(tenths, weights=is_accepted - chances, minlength=10)
    return [
        round(100 * error / count, 1) if count >= MIN_TOKENS else None
        for error, count in zip(errors, counts, strict=True)
    ]


def adaptive_over_fixed(recording, batch_size):
    engine = Costs().engine(batch_size, Workload())
    fixed = speed.best(recording, engine, may_adapt=False)
    return max(speed.ratio(speed.adapting(recording, engine, k).ms, fixed.ms) for k in (8, 16))


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "files", nargs="*", default=[BUILT_IN_CHATS], help="the request logs to replay"
    )
    parser.add_argument("--target", default=DRAFT_MODEL, help="the model whose tokenizer is used")
    parser.add_argument("--chat-template")
    parser.add_argument("--concurrency", type=int, default=AT_ONCE)
    args = parser.parse_args()
    results = {}
    for path in args.files:
        renderer = Renderer(args.target, args.chat_template)
        with read_logs([str(path)], renderer) as logs:
            engines = [FleetDrafter(renderer.vocabulary().size)]
            recording = record(logs.main, engines, args.concurrency, ROUND_ROBIN, lambda part: None)
        name = Path(path).name.partition(".")[0]
        results[name] = {
            "tokens_per_step": recording.tokens_per_step(4),
            "errors_by_tenth": errors_by_tenth(*judged_tokens(recording)),
            "adaptive_over_fixed": {n: adaptive_over_fixed(recording, n) for n in (1, 16, 64, 256)},
        }
        show(name, results[name])
    save(args, "confidences", results)


if __name__ == "__main__":
    main()
