"""The service's simulated GPU, which gives a draft model's recorded candidates.

The draft model has read the answers beforehand, and its likeliest next tokens after each of their
tokens have been recorded. A simulated pass looks those up, and is done after the time that a `Cost`
predicts for it. Everything above the forward pass is the service's real code.

The simulated GPU sees only what a real one would: the tokens in its KV cache, and their positions.
It is not told which answer a session belongs to. So a record is found by a *key*, which is a hash
of a position and of the tokens that lead up to it.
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

# The simulated KV cache holds no more sessions than this, however large the GPU is.
MAX_SLOTS = MAX_SESSIONS_PER_ENGINE
# A key hashes this many tokens. A default window always has at least as many in its tail.
KEY_TOKENS = 32
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 64, size=KEY_TOKENS, dtype=np.uint64)

Keys = NDArray[np.uint64]


def keys_of(tails: NDArray[np.integer], positions: NDArray[np.integer]) -> Keys:
    """[rows]: the keys for these tokens, whose newest is at each of `positions`.

    `tails` is [rows, KEY_TOKENS], with the newest token first, and zeros before a text's start.
    """
    return np.asarray(tails.astype(np.uint64) @ _MULTIPLIERS + positions.astype(np.uint64))


def keys_in(text: Sequence[int], positions: NDArray[np.int64]) -> Keys:
    """The keys of the candidates that follow each of these positions of a text."""
    padded = np.pad(np.asarray(text, np.uint32), (KEY_TOKENS - 1, 0))
    windows = np.lib.stride_tricks.sliding_window_view(padded, KEY_TOKENS)
    return keys_of(windows[positions, ::-1], positions)


class RecordedCandidates(NamedTuple):
    """A draft model's likeliest next tokens, by key."""

    keys: Keys  # [keys], sorted
    ids: NDArray[np.int32]  # [keys, NUM_CANDIDATES]
    probs: NDArray[np.float32]  # [keys, NUM_CANDIDATES]

    @classmethod
    def of(cls, parts: Iterable[tuple[Keys, Candidates]]) -> RecordedCandidates:
        """Join several parts. Of the records with the same key, the first stays."""
        all_keys, all_candidates = zip(*parts, strict=True)
        keys, rows = np.unique(np.concatenate(all_keys), return_index=True)
        ids = np.concatenate([each.ids for each in all_candidates])
        probs = np.concatenate([each.probs for each in all_candidates])
        return cls(keys, ids[rows], probs[rows])

    def look_up(self, keys: Keys) -> Candidates:
        """Find each key's record. A guess that has left its answer gets an unrelated record.

        No target accepts such a guess. But it looks as confident as any other, so the service
        cannot tell that it is wrong, and spends as much on it as it really would.
        """
        rows = self.keys.searchsorted(keys) % len(self.keys)
        return Candidates(self.ids[rows], self.probs[rows])


class ReplicaSpec(NamedTuple):
    """The costs and settings of one replica of a service with a draft model, on one GPU."""

    cost: Cost  # of the draft model
    window: int  # the most tokens of a session's history that the model sees
    num_slots: int = MAX_SLOTS  # the sessions that fit in the KV cache
    max_num_seqs: int | None = None
    looks_ahead: bool = True


class RecordedModel(NamedTuple):
    """A draft model's recorded candidates, and how they were recorded."""

    candidates: RecordedCandidates
    vocabulary: Vocabulary  # the target's
    window: int  # the most tokens of a history that the model saw
    own_vocabulary: Vocabulary | None = None  # the model's, if it differs from the target's


class SimulatedGpu:
    """Stands in for a draft model on a GPU, with the interface in `models/interface.py`.

    Only one pass runs at a time, so this object is also the `Pass` that `launch` returns.
    """

    def __init__(
        self, model: RecordedModel, replica: ReplicaSpec, clock: Callable[[], float]
    ) -> None:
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
        self.simulating_s = 0.0  # the CPU time that standing in for a GPU has taken
        # These three describe the last pass.
        self.done_at = 0.0
        self.num_rows = 0
        self.num_seeded_rows = 0  # those that use the target's noise

    def launch(self, batch: Batch) -> SimulatedGpu:
        started = time.thread_time()
        self.done_at = self._clock() + self._seconds(batch)
        self.num_rows = len(batch.slots)
        self._cache[batch.first_cells[batch.spans] + batch.cells_before(1)[0]] = batch.token_ids
        keys = keys_of(self._tails(batch), batch.positions[batch.logit_indices])
        self._result = self._candidates.look_up(keys)
        self.simulating_s += time.thread_time() - started
        return self

    def is_done(self) -> bool:
        return self._clock() >= self.done_at

    def result(self) -> Candidates:
        return self._result

    def _tails(self, batch: Batch) -> NDArray[np.integer]:
        """[logits, KEY_TOKENS]: the last tokens of each span that wants logits, from the cache."""
        spans = batch.logit_spans[:, None]
        indices = batch.indices[batch.logit_indices, None] - np.arange(KEY_TOKENS)
        cells = np.where(indices < batch.forks[spans], indices, indices + batch.shifts[spans])
        tails = self._cache[batch.first_cells[spans] + np.maximum(cells, 0)]
        return np.where(indices >= 0, tails, 0)

    def _seconds(self, batch: Batch) -> float:
        """The time of this pass on the Triton path.

        There, each tile of a session's tokens reads the session's cells once. The model's layers
        and its output layer are each padded to the size of a CUDA graph.
        """
        firsts = batch.session_starts[:-1]
        session_tokens = np.diff(batch.session_starts)
        num_tiles = -(-session_tokens // TILE_TOKENS)
        cells_seen = batch.cells_before(1)[0] + 1
        # A single tile reads up to its furthest token. The tiles of a prompt each read only as far
        # as their own tokens, so the mean stands for them.
        furthest = np.maximum.reduceat(cells_seen, firsts)
        mean = np.add.reduceat(cells_seen, firsts) / session_tokens
        context = np.average(np.where(num_tiles == 1, furthest, mean), weights=num_tiles)

        layers = self._cost.prefill or self._cost
        num_tokens = graph_size(len(batch.token_ids))
        layers_s = layers.pass_s(num_tokens, num_tiles.sum(), context)
        if not len(batch.logit_spans):
            return float(layers_s)
        num_logits = graph_size(len(batch.logit_spans))
        return float(layers_s + self._cost.pass_s(num_logits) - layers.pass_s(num_logits))


class RecordedSource(ModelSource):
    """The service's source of guesses, on a `SimulatedGpu`.

    A real model gets positions within the window. A record is found by its position in the whole
    history, so this source passes those instead.
    """

    def __init__(self, device: SimulatedGpu, options: SourceOptions) -> None:
        super().__init__(device, device.vocabulary, options)
        self._device = device

    def _run(self, batch: Batch, tails: Counts) -> Pass:
        num_skipped = self.state.windows["num_skipped"][batch.slots]
        batch.positions = batch.indices + num_skipped[batch.spans]
        noise_scales = self.state.sessions["noise_scale"][batch.slots]
        self._device.num_seeded_rows = int(np.count_nonzero(noise_scales))
        return super()._run(batch, tails)
