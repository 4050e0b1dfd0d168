"""A draft model's likeliest next tokens, recorded once for each token of some answers.

The simulated device sees only what a real one would: the tokens in its KV cache, and their
positions. So a record is found by its position and the tokens that lead up to it.

A simulated GPU for the service. It gives recorded candidates, after a predicted time.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.cost import Cost
from starsd_vllm.models.batch import TILE_TOKENS, Batch, slot_len
from starsd_vllm.models.interface import Candidates, Pass, Profile, graph_size
from starsd_vllm.models.timing import measure_cost
from starsd_vllm.protocol.messages import MAX_SESSIONS_PER_ENGINE
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.sources.interface import Counts
from starsd_vllm.sources.model import ModelSource
from starsd_vllm.sources.options import SourceOptions

# The tokens in a key. A default window always has as many in its tail.
KEY_TOKENS = 32
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 64, size=KEY_TOKENS, dtype=np.uint64)

Keys = NDArray[np.uint64]


def keys_of(tails: NDArray[np.integer], positions: NDArray[np.integer]) -> Keys:
    """`tails` is [rows, KEY_TOKENS], with the newest token first. Zeros precede a text."""
    return np.asarray(tails.astype(np.uint64) @ _MULTIPLIERS + positions.astype(np.uint64))


def keys_in(text: Sequence[int], positions: NDArray[np.int64]) -> Keys:
    padded = np.pad(np.asarray(text, np.uint32), (KEY_TOKENS - 1, 0))
    windows = np.lib.stride_tricks.sliding_window_view(padded, KEY_TOKENS)
    return keys_of(windows[positions, ::-1], positions)


class RecordedCandidates(NamedTuple):
    keys: Keys  # sorted
    ids: NDArray[np.int32]  # [keys, NUM_CANDIDATES]
    probs: NDArray[np.float32]

    @classmethod
    def of(cls, parts: Iterable[tuple[Keys, Candidates]]) -> RecordedCandidates:
        all_keys, found = zip(*parts, strict=True)
        keys, rows = np.unique(np.concatenate(all_keys), return_index=True)
        ids = np.concatenate([each.ids for each in found])
        probs = np.concatenate([each.probs for each in found])
        return cls(keys, ids[rows], probs[rows])

    def look_up(self, keys: Keys) -> Candidates:
        """A guess that has left its answer has no record, and gets an unrelated one.

        No target accepts such a guess. But it looks as confident as any other, so the service
        cannot tell that it is wrong, and spends as much on it as it really would.
        """
        rows = self.keys.searchsorted(keys) % len(self.keys)
        return Candidates(self.ids[rows], self.probs[rows])


# The simulated KV cache holds no more sessions than this, however large the GPU is.
MAX_SLOTS = MAX_SESSIONS_PER_ENGINE


class Replica(NamedTuple):
    """What a draft model's service has on one GPU."""

    cost: Cost
    window: int  # the most tokens of a session that it keeps
    num_slots: int = MAX_SLOTS
    max_num_seqs: int | None = None
    looks_ahead: bool = True


class RecordedModel(NamedTuple):
    candidates: RecordedCandidates
    vocabulary: Vocabulary  # the target's
    window: int  # the most tokens of a history that it saw
    own_vocabulary: Vocabulary | None = None  # if the model has other tokens than the target


class Device:
    """It is a `DraftModel`, and its own running pass."""

    def __init__(self, model: RecordedModel, replica: Replica, clock: Callable[[], float]) -> None:
        self.vocabulary = model.own_vocabulary or model.vocabulary
        self._candidates = model.candidates
        self._cost = replica.cost
        self._clock = clock
        num_slots = min(replica.num_slots, MAX_SLOTS)
        # In place of each token's keys and values, the cache holds its id.
        self._cache = np.zeros(num_slots * slot_len(replica.window), np.uint32)
        self.profile = Profile(
            num_slots=num_slots,
            max_len=replica.window,
            vocab_size=self.vocabulary.size,
            cost=measure_cost(self._seconds, replica.window, num_slots, "cuda"),
            device="cuda",
            path="simulated",
        )
        self.done_at = 0.0
        self.simulating_s = 0.0  # the host's time in standing in for a GPU
        # These two are of the last pass.
        self.num_rows = 0
        self.num_seeded_rows = 0

    def launch(self, batch: Batch) -> Device:
        started = time.thread_time()
        self.done_at = self._clock() + self._seconds(batch)
        self.num_rows = len(batch.slots)
        self._cache[batch.first_cells[batch.spans] + batch.cells_before(1)[0]] = batch.token_ids
        spans = batch.logit_spans[:, None]
        last = batch.logit_indices
        indices = batch.indices[last, None] - np.arange(KEY_TOKENS)  # [logits, KEY_TOKENS]
        cells = np.where(indices < batch.forks[spans], indices, indices + batch.shifts[spans])
        tails = self._cache[batch.first_cells[spans] + np.maximum(cells, 0)] * (indices >= 0)
        self._result = self._candidates.look_up(keys_of(tails, batch.positions[last]))
        self.simulating_s += time.thread_time() - started
        return self

    def is_done(self) -> bool:
        return self._clock() >= self.done_at

    def result(self) -> Candidates:
        return self._result

    def _seconds(self, batch: Batch) -> float:
        """As on the Triton path, where each tile of a session's tokens reads the session's cells.

        The layers and the output layer are each padded to the size of a CUDA graph.
        """
        firsts = batch.session_starts[:-1]
        num_tiles = -(-np.diff(batch.session_starts) // TILE_TOKENS)
        cells = batch.cells_before(1)[0]
        # The tiles of a prompt read only as far as their own tokens.
        contexts = np.add.reduceat(cells + 1, firsts) / np.diff(batch.session_starts)
        contexts = np.where(num_tiles == 1, np.maximum.reduceat(cells + 1, firsts), contexts)
        context = np.average(contexts, weights=num_tiles)

        layers = self._cost.prefill or self._cost
        num_tokens = graph_size(len(batch.token_ids))
        layers_s = layers.pass_s(num_tokens, num_tiles.sum(), context)
        if not len(batch.logit_spans):
            return float(layers_s)
        num_logits = graph_size(len(batch.logit_spans))
        return float(layers_s + self._cost.pass_s(num_logits) - layers.pass_s(num_logits))


class RecordedSource(ModelSource):
    """A record is found by its position in the whole history, so the device is told that."""

    def __init__(self, device: Device, options: SourceOptions) -> None:
        super().__init__(device, device.vocabulary, options)
        self._device = device

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        num_skipped = self.state.windows["num_skipped"][batch.slots]
        batch.positions = batch.indices + num_skipped[batch.spans]
        noise_scales = self.state.sessions["noise_scale"][batch.slots]
        self._device.num_seeded_rows = int(np.count_nonzero(noise_scales))
        return super()._run(batch, tails)
