"""A draft model made of arithmetic. It reads its context from its cache.

`python -m tests.support.toy serve toy` runs the real service around it.
"""

import os
import sys
import time

import numpy as np

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import CELLS_PER_RING, MAX_LOOKBACK, STATES_PER_SLOT, slot_len
from starsd_vllm.models.interface import Candidates, Profile
from starsd_vllm.protocol.vocabulary import Vocabulary, load_vocabulary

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


def cells_of(batch, spans, indices):
    """Within their slots, for these indices of these spans' texts."""
    return np.where(indices < batch.forks[spans], indices, indices + batch.shifts[spans])


class ToyModel:
    """A cell holds its token's id and position. A recurrent toy's state is the sum of its ids."""

    def __init__(self, num_slots=64, max_len=256, cost=COST, pass_s=0, is_recurrent=False):
        self.profile = Profile(num_slots, max_len, POISON + 1, cost, "cpu", "toy", is_recurrent)
        self.kv = np.zeros((num_slots * slot_len(max_len), 2), np.int64)
        self._rings = np.zeros((num_slots, CELLS_PER_RING), np.int64)
        self._states = np.zeros((num_slots, STATES_PER_SLOT), np.int64)
        self._pass_s = pass_s

    def store(self, batch):
        if self._pass_s:
            time.sleep(self._pass_s)
        if POISON in batch.token_ids:
            raise RuntimeError(f"cannot read {POISON}")
        cells = batch.first_cells[batch.spans] + batch.cells_before(1)[0]
        self.kv[cells] = np.stack([batch.token_ids, batch.positions], 1)
        if self.profile.is_recurrent:
            self._rings.reshape(-1)[batch.ring_cells()[0]] = batch.token_ids
            for span in range(len(batch.slots)):
                self._recur(batch, span)

    def _recur(self, batch, span):
        """The state and the ring must agree with the text in the cells."""
        slot = batch.slots[span]
        side = batch.sides[span]
        start = batch.loaded_at[span]
        assert start <= batch.indices[batch.span_starts[span]]
        cells = cells_of(batch, span, np.arange(batch.indices[batch.span_starts[span + 1] - 1] + 1))
        text = self.kv[batch.first_cells[span] + cells, 0]
        recent = slice(max(start - MAX_LOOKBACK, 0), None)
        assert (self._rings[slot, cells[recent] % CELLS_PER_RING] == text[recent]).all()
        assert not start or self._states[slot, side] == text[:start].sum()
        if batch.saved_at[span] > start:
            assert batch.saved_at[span] <= len(text)
            self._states[slot, 1 - side] = text[: batch.saved_at[span]].sum()

    def launch(self, batch):
        self.store(batch)
        spans = batch.logit_spans[:, None]
        at = batch.indices[batch.logit_indices][:, None] + [-2, -1, 0]
        cells = batch.first_cells[spans] + cells_of(batch, spans, np.maximum(at, 0))
        return predict(self.kv[cells, 0] * (at >= 0))


def load(options):
    """The KV cache takes a byte a token. The model's name picks a variant."""
    from starsd_vllm.sources.model import ModelSource

    max_len = options.max_model_len or 4096
    model = ToyModel(
        num_slots=(options.kv_cache_memory_bytes or 1 << 22) // slot_len(max_len),
        max_len=max_len,
        pass_s=0.005 if options.model == "slow-toy" else 0,
    )
    vocabulary = OTHER_VOCABULARY if options.model == "other-toy" else VOCABULARY
    if os.path.isdir(options.model):  # which has a tokenizer
        vocabulary = load_vocabulary(options.model)
    return ModelSource(model, vocabulary, options)


if __name__ == "__main__":
    from starsd_vllm import cli
    from starsd_vllm.sources import loading

    loading.load_source = load
    sys.exit(cli.main())
