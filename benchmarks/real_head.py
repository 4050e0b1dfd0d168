"""The drafter beside a real EAGLE-3 head's recorded drafts, from the request's own history alone.

The files are data/llama3.1-8B/*.jsonl of SpecDecode-Bench/simulator (arXiv 2601.11580). They say
how far the head's draft passed from each token, but have neither its tokens nor its logits. So this
measures our rule for a head that hides its logits. The target is replayed, at that paper's costs.
"""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.confidences import errors_by_tenth
from benchmarks.support import head_rule
from benchmarks.support.common import arguments, save, show
from starsd_vllm.cost import Cost
from starsd_vllm.drafting.host import Drafter
from starsd_vllm.drafting.mixer import for_budget
from starsd_vllm.engine.draft_length import safe_schedule
from starsd_vllm.evaluate.contenders import FleetDrafter
from starsd_vllm.evaluate.conversation import ObjectFile, Spool, Trace, conversation_of
from starsd_vllm.evaluate.engine_model import EngineModel
from starsd_vllm.evaluate.head import HeadEstimate
from starsd_vllm.evaluate.options import HEAD_MS
from starsd_vllm.evaluate.replay import AT_ONCE, record
from starsd_vllm.evaluate.routing import ROUND_ROBIN
from starsd_vllm.evaluate.speed import FIXED_KS, adaptive_lengths
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import NO_TOKEN, num_common, pack

HEAD_TOKENS = 3
K = 16
MOST_HEAD_TOKENS = 5
# Llama-3.1-8B on an H100. The head's draft costs the same at any k, which favours the head alone.
STEP_MS = 7.09
TOKEN_MS = 0.021
KV_MS = 0.0000393
DRAFT_MS = 2.14
BATCH_SIZES = (1, 2, 4, 8, 16, 64)
NUM_LANES = 256
NUM_STEPS = 1500


class Drafts(NamedTuple):
    """From each place of the answers, but for their first tokens."""

    passed: np.ndarray
    confidences: np.ndarray | None = None  # [places, K]


def read(path):
    """Each request's trace, and how far the head's draft passed from each token of its answer."""
    requests = map(json.loads, Path(path).read_text().splitlines())
    found = [
        (Trace(each["prompt_token_ids"], each["generated_token_ids"]), each["acc_eagle"]["acc_len"])
        for each in requests
    ]
    return [
        (trace, np.subtract(runs, 1)) for trace, runs in found if len(runs) == len(trace.output)
    ]


def drafts_of(requests, head_tokens, head_chances):
    """The head's confidence is its usual rate at that place, which hides whether it is right."""
    drafter = Drafter(NO_TOKEN)
    rng = random.Random(0)
    passed = []
    confidences = []
    for (prompt, output), runs in requests:
        slot = drafter.open(pack(prompt), True, None, Owner())
        for at in range(1, len(output)):
            drafter.append([slot], [pack(output[at - 1 : at])])
            ahead = output[at:-1][:K]
            heads = ahead[: min(runs[at], head_tokens)]
            while len(heads) < head_tokens:
                # Its misses must not stand out, or the budget would spare them. So they are our
                # own token where that is wrong too, and otherwise one that we can go on from.
                ours = head_rule.continued(drafter, slot, heads, len(heads) + 1)[0]
                while not ours or [*heads, *ours] == ahead[: len(heads) + 1]:
                    ours = [rng.choice(prompt)]
                heads += ours
            draft, sure = head_rule.swapped(drafter, slot, heads, K)
            passed.append(num_common(pack(draft), pack(ahead)))
            told = [head_chances[n] if each is None else each / 255 for n, each in enumerate(sure)]
            confidences.append([*told, *[0] * K][:K])
        drafter.close(slot)
    return Drafts(np.array(passed), np.array(confidences))


class Answers:
    def __init__(self, requests):
        lengths = np.array([len(trace.output) - 1 for trace, _ in requests])
        self._ends = lengths.cumsum()
        self._starts = lengths.cumsum() - lengths
        self._contexts = np.concatenate([len(p) + np.arange(1, len(o)) for (p, o), _ in requests])
        left = np.repeat(self._ends, lengths) - np.arange(lengths.sum()) - 1
        self.head = Drafts(np.minimum(np.concatenate([runs[1:] for _, runs in requests]), left))

    def step_places(self, drafts, k):
        places = [0]
        passed = np.minimum(drafts.passed, k).tolist()
        while (place := places[-1] + passed[places[-1]] + 1) < len(passed):
            places.append(place)
        return np.array(places)

    def tokens_per_step(self, drafts, k):
        return len(drafts.passed) / len(self.step_places(drafts, k))

    def load(self, batch_size, draft_ms=0.0):
        fixed_ms = STEP_MS + draft_ms + KV_MS * batch_size * self._contexts.mean()
        cost = Cost(fixed_ms / 1000, TOKEN_MS / 1000)
        return EngineModel(cost, batch_size, drafter=Cost(HEAD_MS / 1000, 0))

    def at_fixed_k(self, drafts, batch_size, k, draft_ms=DRAFT_MS):
        """Tokens a millisecond, of each request."""
        ms = self.load(batch_size, draft_ms).step_ms(batch_size * k)
        return self.tokens_per_step(drafts, k) / ms

    def adapting(self, drafts, batch_size):
        """The same, with vLLM's budget. Each lane goes round all answers."""
        load = self.load(batch_size, DRAFT_MS)
        count = len(drafts.passed)
        places = np.random.default_rng(0).integers(count, size=NUM_LANES)
        is_start = np.isin(np.arange(count), self._starts)
        told = for_budget(drafts.confidences)
        stale = told[places]
        shape = (-1, batch_size, K)
        tokens = 0
        ms = 0
        for _ in range(NUM_STEPS):
            stale[is_start[places]] = 1  # as vLLM has it for a new request
            lengths = adaptive_lengths(stale.reshape(shape), told[places].reshape(shape), load)
            advances = np.minimum(lengths.ravel(), drafts.passed[places]) + 1
            tokens = tokens + advances.sum()
            ms = ms + load.step_ms(lengths.sum(1)).sum()
            stale = told[places]
            places = (places + advances) % count
        return tokens / batch_size / ms


def rates_of(answers, k):
    """As vLLM logs them."""
    passed = answers.head.passed[answers.step_places(answers.head, k)]
    return np.array([(passed > place).mean() for place in range(k)])


def estimate_of(requests, rates):
    with ObjectFile.temporary() as objects:
        traffic = Spool(objects)
        own = [FleetDrafter(NO_TOKEN, has_scope=False)]
        for trace, _ in requests:
            traffic.append(conversation_of([trace]))
        return HeadEstimate(record(traffic, own, AT_ONCE, ROUND_ROBIN, lambda part: None), rates)


def measure(requests):
    counted = requests[len(requests) // 2 :]
    answers = Answers(counted)
    rates = rates_of(answers, MOST_HEAD_TOKENS)
    chances = rates / np.append(1, rates[:-1])
    counts = range(1, MOST_HEAD_TOKENS + 1)
    by_count = {count: drafts_of(counted, count, chances) for count in counts}
    ours = by_count[HEAD_TOKENS]
    head = answers.head
    speeds = {}
    for size in BATCH_SIZES:
        alone = {k: answers.at_fixed_k(head, size, k) for k in range(1, K + 1)}
        adapting = answers.adapting(ours, size)
        safe_k = [k for first, _, k in safe_schedule(HEAD_TOKENS, K) if first <= size][-1]
        speeds[size] = {
            "over the same head": adapting / alone[HEAD_TOKENS],
            "over its best k": adapting / max(alone.values()),
            "by the safe schedule": answers.at_fixed_k(ours, size, safe_k) / alone[HEAD_TOKENS],
        }

    estimate = estimate_of(requests, rates)
    loads = [answers.load(size) for size in (1, 16, 64)]
    [steps] = estimate.num_steps(HEAD_TOKENS, [K])
    advice = {}
    for load, advised in zip(loads, estimate.best(loads), strict=True):
        real = {
            (count, k): answers.at_fixed_k(by_count[count], load.batch_size, k, count * HEAD_MS)
            for count in counts
            for k in (count, *FIXED_KS)
            if k >= count
        }
        choice = advised.head_tokens, advised.k
        advice[load.batch_size] = [*choice, real[choice] / max(real.values())]
    places = answers.step_places(ours, K)
    is_judged = (np.arange(K) <= ours.passed[places, None]) & (np.arange(K) >= HEAD_TOKENS)
    passes = np.arange(K) < ours.passed[places, None]
    return {
        "requests": len(counted),
        "the head alone": answers.tokens_per_step(head, HEAD_TOKENS),
        "overruled": answers.tokens_per_step(ours, HEAD_TOKENS),
        "and continued": answers.tokens_per_step(ours, K),
        "tokens a second": speeds,
        "errors by tenth, past the head": errors_by_tenth(
            ours.confidences[places][is_judged], passes[is_judged]
        ),
        "eval's estimate": len(ours.passed) / steps.sum(),
        "eval's head_tokens and k, and their share of the best speed": advice,
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--max-answer-tokens", type=int, default=1 << 20, help="drops longer ones")
    args = parser.parse_args()
    results = {}
    for path in args.files:
        results[path.stem] = measure(
            [each for each in read(path) if len(each[1]) <= args.max_answer_tokens]
        )
        show(path.stem, results[path.stem])
    save(args, "real_head", results)


if __name__ == "__main__":
    main()
