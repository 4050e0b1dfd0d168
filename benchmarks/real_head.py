"""Measures what our drafter adds to a real EAGLE-3 head, from each request's own history alone.

The files are data/llama3.1-8B/*.jsonl of SpecDecode-Bench/simulator (arXiv 2601.11580). They say
how many of the head's draft tokens were accepted from each position of an answer, but have neither
those tokens nor the head's logits. So this program measures our rule for a head that hides its
logits.

The target and the head are replayed, and a step takes the time that the paper's costs give. Only
the second half of each file is counted. `starsd eval`'s estimate and advice are checked too.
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
MAX_HEAD_TOKENS = 5
# Llama-3.1-8B on an H100. The head's draft costs the same at any k, which favours the head alone.
STEP_MS = 7.09
TOKEN_MS = 0.021
KV_MS = 0.0000393
DRAFT_MS = 2.14
BATCH_SIZES = (1, 2, 4, 8, 16, 64)
NUM_LANES = 256
NUM_STEPS = 1500


class Drafts(NamedTuple):
    """The draft from each position of the answers, except each answer's first position."""

    num_accepted: np.ndarray  # [positions]: how many of the draft's tokens the target accepts
    confidences: np.ndarray | None = None  # [positions, K]


def read(path):
    """Return each request's trace, and the head's accepted tokens from each answer position."""
    requests = map(json.loads, Path(path).read_text().splitlines())
    found = [
        (Trace(each["prompt_token_ids"], each["generated_token_ids"]), each["acc_eagle"]["acc_len"])
        for each in requests
    ]
    return [
        (trace, np.subtract(runs, 1)) for trace, runs in found if len(runs) == len(trace.output)
    ]


def drafts_of(requests, head_tokens, head_chances):
    """Draft from every position, with our drafter overruling and continuing the head.

    The confidence of a head's token is the head's usual acceptance rate at that position of a
    draft, so it does not give away whether the token is right.
    """
    drafter = Drafter(NO_TOKEN)
    rng = random.Random(0)
    num_accepted = []
    confidences = []
    for (prompt, output), runs in requests:
        slot = drafter.open(pack(prompt), True, None, Owner())
        for at in range(1, len(output)):
            drafter.append([slot], [pack(output[at - 1 : at])])
            ahead = output[at:-1][:K]
            head_draft = ahead[: min(runs[at], head_tokens)]
            while len(head_draft) < head_tokens:
                # The head's wrong tokens were not recorded, so they are invented. They must not
                # stand out, or adaptive verification would skip them. So each is our own token if
                # that is wrong too, and otherwise a token of the prompt, which we can continue.
                ours = head_rule.continued(drafter, slot, head_draft, len(head_draft) + 1)[0]
                while not ours or [*head_draft, *ours] == ahead[: len(head_draft) + 1]:
                    ours = [rng.choice(prompt)]
                head_draft += ours
            draft, our_confidences = head_rule.swapped(drafter, slot, head_draft, K)
            num_accepted.append(num_common(pack(draft), pack(ahead)))
            chances = [
                head_chances[n] if each is None else each / 255
                for n, each in enumerate(our_confidences)
            ]
            confidences.append(chances + [0] * (K - len(chances)))
        drafter.close(slot)
    return Drafts(np.array(num_accepted), np.array(confidences))


class Answers:
    """The counted answers laid end to end, and the speeds that some drafts give on them."""

    def __init__(self, requests):
        lengths = np.array([len(trace.output) - 1 for trace, _ in requests])
        ends = lengths.cumsum()
        self._starts = ends - lengths
        self._contexts = np.concatenate([len(p) + np.arange(1, len(o)) for (p, o), _ in requests])
        left = np.repeat(ends, lengths) - np.arange(lengths.sum()) - 1
        self.head = Drafts(np.minimum(np.concatenate([runs[1:] for _, runs in requests]), left))

    def step_starts(self, drafts, k):
        """Return the positions from which steps start, if drafts have at most k tokens."""
        num_accepted = np.minimum(drafts.num_accepted, k).tolist()
        positions = []
        position = 0
        while position < len(num_accepted):
            positions.append(position)
            position += num_accepted[position] + 1
        return np.array(positions)

    def tokens_per_step(self, drafts, k):
        return len(drafts.num_accepted) / len(self.step_starts(drafts, k))

    def load(self, batch_size, draft_ms=0.0):
        """Return the model of an engine whose head takes `draft_ms` in each step."""
        fixed_ms = STEP_MS + draft_ms + KV_MS * batch_size * self._contexts.mean()
        cost = Cost(fixed_ms / 1000, TOKEN_MS / 1000)
        return EngineModel(cost, batch_size, drafter=Cost(HEAD_MS / 1000, 0))

    def at_fixed_k(self, drafts, batch_size, k, draft_ms=DRAFT_MS):
        """Return one request's tokens a millisecond at a fixed k."""
        ms = self.load(batch_size, draft_ms).step_ms(batch_size * k)
        return self.tokens_per_step(drafts, k) / ms

    def adapting(self, drafts, batch_size):
        """Return one request's tokens a millisecond under vLLM's adaptive verification.

        Each lane is a request that starts at a random position and cycles through all the answers.
        """
        load = self.load(batch_size, DRAFT_MS)
        count = len(drafts.num_accepted)
        positions = np.random.default_rng(0).integers(count, size=NUM_LANES)
        is_start = np.isin(np.arange(count), self._starts)
        reported = for_budget(drafts.confidences)
        previous = reported[positions]
        shape = (-1, batch_size, K)
        tokens = 0
        ms = 0
        for _ in range(NUM_STEPS):
            previous[is_start[positions]] = 1  # vLLM assumes this of a new request.
            lengths = adaptive_lengths(
                previous.reshape(shape), reported[positions].reshape(shape), load
            )
            advances = np.minimum(lengths.ravel(), drafts.num_accepted[positions]) + 1
            tokens += advances.sum()
            ms += load.step_ms(lengths.sum(1)).sum()
            previous = reported[positions]
            positions = (positions + advances) % count
        return tokens / batch_size / ms


def rates_of(answers, k):
    """Return the head's acceptance rate at each of k positions, as vLLM logs them."""
    num_accepted = answers.head.num_accepted[answers.step_starts(answers.head, k)]
    return np.array([(num_accepted > position).mean() for position in range(k)])


def estimate_of(requests, rates):
    """Return `starsd eval`'s estimate for these requests, which knows only the head's rates."""
    with ObjectFile.temporary() as objects:
        traffic = Spool(objects)
        own = [FleetDrafter(NO_TOKEN, has_scope=False)]
        for trace, _ in requests:
            traffic.append(conversation_of([trace]))
        return HeadEstimate(record(traffic, own, AT_ONCE, ROUND_ROBIN, lambda part: None), rates)


def measure(requests):
    counted = requests[len(requests) // 2 :]
    answers = Answers(counted)
    rates = rates_of(answers, MAX_HEAD_TOKENS)
    chances = rates / np.append(1, rates[:-1])
    counts = range(1, MAX_HEAD_TOKENS + 1)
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
    positions = answers.step_starts(ours, K)
    is_judged = (np.arange(K) <= ours.num_accepted[positions, None]) & (np.arange(K) >= HEAD_TOKENS)
    is_accepted = np.arange(K) < ours.num_accepted[positions, None]
    return {
        "requests": len(counted),
        "the head alone": answers.tokens_per_step(head, HEAD_TOKENS),
        "overruled": answers.tokens_per_step(ours, HEAD_TOKENS),
        "and continued": answers.tokens_per_step(ours, K),
        "tokens a second": speeds,
        "errors by tenth, past the head": errors_by_tenth(
            ours.confidences[positions][is_judged], is_accepted[is_judged]
        ),
        "eval's estimate": len(ours.num_accepted) / steps.sum(),
        "eval's head_tokens and k, and their share of the best speed": advice,
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--max-answer-tokens", type=int, default=1 << 20, help="leave out longer answers"
    )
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
