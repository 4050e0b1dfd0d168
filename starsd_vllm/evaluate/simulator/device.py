"""A simulated GPU for the service. It gives recorded candidates, after a predicted time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from starsd_vllm.cost import Cost
from starsd_vllm.evaluate.simulator.candidates import KEY_TOKENS, RecordedCandidates, keys_of
from starsd_vllm.models.batch import PAGE_SIZE, Batch, pages_for
from starsd_vllm.models.interface import Candidates, Profile
from starsd_vllm.models.timing import measure_cost
from starsd_vllm.protocol.vocabulary import Vocabulary

# The simulated KV cache holds no more than this, however large the GPU is.
MAX_CACHE_TOKENS = 1 << 23
_BACK = np.arange(KEY_TOKENS, dtype=np.int32)


class Replica(NamedTuple):
    """What a draft model's service has on one GPU."""

    cost: Cost
    window: int  # the most tokens of a session that it keeps
    cache_tokens: int = MAX_CACHE_TOKENS
    max_num_seqs: int | None = None
    looks_ahead: bool = True


class RecordedModel(NamedTuple):
    candidates: RecordedCandidates
    vocabulary: Vocabulary
    window: int  # the most tokens of a history that it saw


class Device:
    """It is a `DraftModel`, and its own running pass."""

    def __init__(self, model: RecordedModel, replica: Replica, clock: Callable[[], float]) -> None:
        self._candidates = model.candidates
        self._cost = replica.cost
        self._clock = clock
        num_pages = pages_for(min(replica.cache_tokens, MAX_CACHE_TOKENS))
        # In place of each token's keys and values, the cache holds its id.
        self._cache = np.zeros((num_pages, PAGE_SIZE), np.uint32)
        self.profile = Profile(
            num_pages=num_pages,
            max_len=replica.window,
            vocab_size=model.vocabulary.size,
            relative_positions=True,
            cost=measure_cost(self._seconds, replica.window, num_pages, "cuda"),
            device="cuda",
            path="simulated",
        )
        self.done_at = 0.0
        self.num_rows = 0  # of the last pass

    def launch(self, batch: Batch) -> Device:
        self.done_at = self._clock() + self._seconds(batch)
        self.num_rows = len(batch.page_table)
        self._cache[batch.copies[1]] = self._cache[batch.copies[0]]
        self._cache.reshape(-1)[batch.slots] = batch.token_ids
        last = batch.logit_indices
        indices = batch.indices[last, None] - _BACK  # [rows, KEY_TOKENS]
        within = np.maximum(indices, 0)
        pages = np.take_along_axis(batch.page_table[: len(last)], within // PAGE_SIZE, axis=1)
        tails = self._cache[pages, within % PAGE_SIZE] * (indices >= 0)
        self._result = self._candidates.look_up(keys_of(tails, batch.positions[last]))
        return self

    def is_done(self) -> bool:
        return self._clock() >= self.done_at

    def result(self) -> Candidates:
        return self._result

    def _seconds(self, batch: Batch) -> float:
        contexts = batch.indices[batch.span_starts[1:] - 1] + 1
        return float(self._cost.pass_s(len(batch.token_ids), len(contexts), contexts.mean()))
