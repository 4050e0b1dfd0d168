"""A draft model made of arithmetic. It reads its context from its pages.

`python -m tests.support.toy serve toy` runs the real service around it.
"""

import sys
import time

import numpy as np

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.models.interface import Candidates, Profile
from starsd_vllm.protocol.vocabulary import Vocabulary

VOCAB_SIZE = 1000
VOCABULARY = Vocabulary("toy", {f"t{i}": i for i in range(VOCAB_SIZE)})
OTHER_VOCABULARY = Vocabulary("other-toy", {f"u{i}": i for i in range(VOCAB_SIZE)})
# A pass that reads this id raises.
POISON = 666_666
COST = Cost(fixed_s=12e-5, token_s=1e-5)
CHANCES = np.array([0.75, 0.125, 0.06, 0.001, 0, 0, 0, 0], np.float32)


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models

    vocabulary = {f"t{i}": i for i in range(VOCAB_SIZE)}
    Tokenizer(models.WordLevel(vocabulary, "t0")).save(str(folder / "tokenizer.json"))
    return folder


def candidates(history):
    a, b, c = [0, 0, *history[-3:]][-3:]
    return [(a * 7 + b * 31 + c * 101 + 1 + 211 * rank) % VOCAB_SIZE for rank in range(4)]


def continuation(history, k):
    tokens = list(history[-3:])
    for _ in range(k):
        tokens.append(candidates(tokens)[0])
    return tokens[len(tokens) - k :]


def verify(history, draft, rng, acceptance=0.75):
    """What a target commits. It mostly agrees with the toy, and else often with a runner-up."""
    committed = []
    for proposed in [*draft, None]:
        best, second, third, _ = candidates(history[-3:] + committed)
        others = [second, second, third, rng.randrange(VOCAB_SIZE)]
        committed.append(best if rng.random() < acceptance else rng.choice(others))
        if committed[-1] != proposed:
            break
    return committed


def predict(contexts):
    """`candidates`, for an array of [rows, 3]."""
    ids = ((contexts @ [7, 31, 101])[:, None] + 1 + 211 * np.arange(len(CHANCES))) % VOCAB_SIZE
    return Candidates(ids.astype(np.int32), np.tile(CHANCES, (len(ids), 1)))


class ToyModel:
    """Its cache holds each token's id and position. A carry has those, and the ids' sum."""

    def __init__(
        self,
        num_pages=256,
        max_len=256,
        relative=True,
        cost=COST,
        pass_s=0,
        num_carries=0,
    ):
        self.profile = Profile(
            num_pages, max_len, POISON + 1, relative, cost, "cpu", "toy", num_carries
        )
        self.kv = np.full((num_pages, PAGE_SIZE, 2), -1)
        self.carries = np.full((num_carries, PAGE_SIZE, 3), -1)
        self._pass_s = pass_s

    def store(self, batch):
        if self._pass_s:
            time.sleep(self._pass_s)
        if POISON in batch.token_ids:
            raise RuntimeError(f"cannot read {POISON}")
        self.kv[batch.copies[1]] = self.kv[batch.copies[0]]
        self.kv.reshape(-1, 2)[batch.slots] = np.stack([batch.token_ids, batch.positions], 1)
        if len(self.carries):
            self.carries[batch.carry_copies[1]] = self.carries[batch.carry_copies[0]]
            log, (own, before, *_) = self.carries.reshape(-1, 3), batch.recent_slots()
            for at, token in enumerate(batch.token_ids):
                total = log[before[at], 2] if before[at] >= 0 else 0
                log[own[at]] = token, batch.positions[at], total + token

    def launch(self, batch):
        self.store(batch)
        at = batch.indices[batch.logit_indices][:, None] + [-2, -1, 0]
        pages = np.take_along_axis(batch.page_table[: len(at)], at // PAGE_SIZE, 1)
        return predict(self.kv[pages, at % PAGE_SIZE, 0] * (at >= 0))


def load(options):
    """The KV cache takes a byte a token. The model's name picks a variant."""
    from starsd_vllm.sources.model import ModelSource

    model = ToyModel(
        num_pages=(options.kv_cache_memory_bytes or 1 << 17) // PAGE_SIZE,
        max_len=options.max_model_len or 4096,
        pass_s=0.005 if options.model == "slow-toy" else 0,
    )
    vocabulary = OTHER_VOCABULARY if options.model == "other-toy" else VOCABULARY
    return ModelSource(model, vocabulary, options)


if __name__ == "__main__":
    from starsd_vllm import cli
    from starsd_vllm.sources import loading

    loading.load_source = load
    sys.exit(cli.main())
