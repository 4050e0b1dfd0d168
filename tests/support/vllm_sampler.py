"""Our kernels' drafts under vLLM's own budget kernel and rejection sampler. It prints p-values.

The target and the head are Markov chains over four tokens. Our kernels are deterministic, so they
run once for each pair of tokens that the head can draw, and many requests then draw among those.
"""

import itertools
import json
from types import SimpleNamespace

import torch
from starsd_cpu_ops import register
from vllm.v1.worker.gpu.spec_decode.adaptive_verification import assign_draft_token_budget
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from starsd_vllm.client.session import Access
from starsd_vllm.mailbox.edits import Sampled
from tests.mailbox.rig import Rig, StandInHead
from tests.support.toy import VOCAB_SIZE

K = 3
SIZE = 4
NUM_REQUESTS = 400
TARGET = torch.tensor([[2, 5, 2, 1], [1, 1, 5, 3], [4, 2, 1, 3], [3, 3, 3, 1]]) / 10
HEAD = torch.tensor([[1, 4, 1, 4], [4, 1, 3, 2], [2, 2, 2, 4], [1, 6, 2, 1]]) / 10
# The drafter is sure of a 1 next, and less so after that.
PHRASE = [3, 3, 2, 2, 1, 1, 3, 0]
HISTORY = [*PHRASE, 1, 2, *PHRASE, 1, 0, *PHRASE, 1, 3, *PHRASE]
PAIRS = torch.tensor(list(itertools.product(range(SIZE), repeat=2)))


def drafted(mixes, samples):
    """For each of the head's pairs: its chance, and the draft with its confidences and logits."""
    with Rig(num_slots=len(PAIRS), k=K) as rig:
        head = StandInHead.on(rig, mixes=mixes, samples=samples)
        head.sampled = Sampled(*(torch.zeros(len(PAIRS), k, VOCAB_SIZE) for k in (K, 2)))
        head.temperatures[:] = 1
        chances = torch.ones(len(PAIRS))
        for tag in range(len(PAIRS)):
            rig.add(tag, HISTORY[:-1], Access.NONE, temperature=1.0)

        def logits_after(tag, before):
            return torch.nn.functional.pad(
                HEAD[[*HISTORY, *before][-1]], (0, VOCAB_SIZE - SIZE)
            ).log()

        def draw(logits, place):
            if not samples:
                return logits.argmax(1)
            head.sampled.heads[:, place] = logits
            chances.mul_(logits.softmax(1).gather(1, PAIRS[:, place, None])[:, 0])
            return PAIRS[:, place]

        head.step(dict.fromkeys(rig.requests, HISTORY[-1:]), logits_after, draw=draw)
        logits = head.sampled.logits[:, :, :SIZE] if samples else None
        assert (head.edits.words[:, 0] >= 0).all(), "we had no say in the first place"
        return chances, head.out.ids.clone(), head.out.confidences.clone(), logits


def p_value(chances, drafts, confidences, logits):
    """Of the committed tokens, given the place and the token before each."""
    torch.manual_seed(0)
    pairs = chances.multinomial(NUM_REQUESTS, True)
    slots = torch.arange(NUM_REQUESTS)
    counts = torch.full_like(slots, K).int()
    scratch = torch.empty(NUM_REQUESTS * K).int()
    assign_draft_token_budget(confidences[pairs], slots, counts, NUM_REQUESTS * 3 // 2, scratch)
    inputs = torch.nn.functional.pad(drafts[pairs], (1, 0), value=HISTORY[-1])
    rows, places = (torch.arange(K + 1) <= counts[:, None]).nonzero().T.contiguous()
    starts = torch.nn.functional.pad((counts + 1).cumsum(0), (1, 0)).int()
    cache = logits is not None and SimpleNamespace(values=logits[pairs], row_mapping=None)
    said, num_said = rejection_sample(
        *(TARGET[inputs[rows, places]].log(), cache or None, inputs[rows, places], starts),
        *(places + len(HISTORY), slots, rows, places.int(), torch.ones(NUM_REQUESTS), slots, K),
    )
    rows, places = (torch.arange(K + 1) < num_said[:, None]).nonzero().T
    seen = torch.zeros(K + 1, SIZE, SIZE)
    seen.index_put_((places, inputs[rows, places], said[rows, places]), torch.tensor(1.0), True)
    expected = seen.sum(2, keepdim=True) * TARGET
    is_enough = seen.sum(2) >= 30
    statistic = ((seen - expected) ** 2 / expected)[is_enough].sum()
    return torch.special.gammaincc(is_enough.sum() * (SIZE - 1) / 2, statistic / 2).item()


if __name__ == "__main__":
    register()
    cases = {
        "greedy drafts": drafted(mixes=True, samples=False),
        "drawn from our logits": drafted(mixes=True, samples=True),
        "swapped": drafted(mixes=False, samples=True),
    }
    chances, drafts, confidences, logits = cases["swapped"]
    agrees = PAIRS[:, 0] == drafts[:, 0]
    peeking = logits.clone()
    peeking[agrees, 0] = HEAD[HISTORY[-1]].log()
    cases["wrong: swapped only where the head drew another"] = chances, drafts, confidences, peeking
    chances, drafts, confidences, logits = cases["drawn from our logits"]
    of_draw = logits.softmax(2).gather(2, drafts[:, :, None])[:, :, 0]
    cases["wrong: as confident as the drawn token was likely"] = chances, drafts, of_draw, logits
    print(json.dumps({name: p_value(*case) for name, case in cases.items()}))
