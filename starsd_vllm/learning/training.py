"""Decides which weights serve, by how often each was right on the same tokens.

One adapter's life: samples come in, each lesson tries and then trains on them, winners serve.
"""

from __future__ import annotations

import enum
import logging
import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from starsd_vllm.learning.adapter import Adapter, PlainRows
from starsd_vllm.learning.bank import PLAIN
from starsd_vllm.learning.interface import Weights
from starsd_vllm.learning.samples import Records, Samples
from starsd_vllm.learning.trainer import Workspace
from starsd_vllm.models.transfer import upload

logger = logging.getLogger(__name__)

# Harm is found by the end of the next trial, so in twice this many tokens.
NUM_TOKENS = 512
# A clear lead is this many tokens, and this many standard deviations of a lead by luck.
CLEAR_TOKENS = 12
CLEAR_DEVIATIONS = 2.5
# The plain model is the safe choice, so it needs only more than a few lucky guesses.
PLAIN_TOKENS = 4


class Variant(enum.IntEnum):
    PLAIN = 0
    SERVING = 1
    CANDIDATE = 2


class Trial:
    def __init__(self) -> None:
        self._num_tokens = 0
        self._both_right = np.zeros((len(Variant), len(Variant)), np.int64)

    @property
    def is_over(self) -> bool:
        return self._num_tokens >= NUM_TOKENS

    def add(self, plain: ArrayLike, serving: ArrayLike, candidate: ArrayLike) -> None:
        """Whether each was right, token by token."""
        right = np.array([plain, serving, candidate], np.int64)
        self._both_right += right @ right.T
        self._num_tokens += right.shape[1]

    def share_right(self, variant: Variant) -> float:
        return float(self._both_right[variant, variant] / self._num_tokens)

    def winner(self, *, succeeds: bool) -> Variant:
        """`succeeds`: the serving weights are an earlier candidate, so that any lead will do."""
        plain, serving, candidate = Variant
        beats = self._lead(candidate, serving) > 0 if succeeds else self._clear(candidate, serving)
        if beats and self._clear(candidate, plain):
            return candidate
        return plain if self._lead(plain, serving) >= PLAIN_TOKENS else serving

    def _lead(self, a: Variant, b: Variant) -> int:
        return int(self._both_right[a, a] - self._both_right[b, b])

    def _clear(self, a: Variant, b: Variant) -> bool:
        right = self._both_right
        num_split = right[a, a] + right[b, b] - 2 * right[a, b]
        return self._lead(a, b) >= max(CLEAR_TOKENS, CLEAR_DEVIATIONS * math.sqrt(num_split))


# A lesson takes one batch of fresh samples, and then draws so many more from the older ones.
BATCH_SIZE = 64
NUM_DRAWS = 3


class Training:
    def __init__(self, workspace: Workspace, place: int, like: int = PLAIN) -> None:
        """Training starts from the adapter at the place `like`."""
        # Both are places in the bank.
        self.place = place
        self._candidate = place + workspace.num_places
        self.serving: Weights | None = None  # a copy of what its place holds, if that serves
        # How often the plain model was right lately, and how often what served.
        self.shares_right: tuple[float, float] | None = None
        self.num_learned = self.num_swaps = 0
        self._workspace = workspace
        self._bank = workspace.bank
        self._trainer = workspace.trainers[place]
        self._watch = Trial()
        self.start_over(like)

    @property
    def has_lesson(self) -> bool:
        return self.samples.num_fresh >= BATCH_SIZE

    def start_over(self, like: int) -> None:
        """Drop the samples and the candidate."""
        self.samples = Samples(self._workspace.base.hidden_size)
        self._trainer.start(None if like == PLAIN else self._bank[like])
        self._trial: Trial | None = None

    def restore(self, weights: Weights) -> None:
        self._bank[self.place] = Adapter(**{k: torch.tensor(v) for k, v in weights.items()})
        self.serving = weights
        self.start_over(self.place)

    def erase(self) -> None:
        self.serving = None
        self.start_over(PLAIN)
        for place in (self.place, self._candidate):
            self._bank.clear(place)

    def add(self, samples: Records) -> None:
        """An adapter that does harm is withdrawn here, since a busy service has no lessons."""
        self.samples.add(samples)
        right = samples["served"] == samples["token"]
        self._watch.add(samples["ids"][:, 0] == samples["token"], right, right)
        if (watch := self._watch).is_over:
            self._watch = Trial()
            plain, served = map(watch.share_right, (Variant.PLAIN, Variant.SERVING))
            self.shares_right = plain, served
            if watch.winner(succeeds=True) == Variant.PLAIN:
                self._serve(None)

    def lesson(self, fallback: int) -> Iterator[None]:
        """It pauses between slices. `fallback` is the place that serves while its own does not."""
        samples = self.samples.take_fresh(BATCH_SIZE)
        rows, said = self._on_device(samples)
        if self._trial:
            yield from self._try(self._trial, samples, rows, fallback)
        is_missed = (samples["ids"] != samples["token"][:, None]).all(1)
        self._trainer.look(rows.hidden, samples["token"][is_missed])
        yield
        yield from self._trainer.step(rows, said)
        self.num_learned += len(samples)
        for _ in range(NUM_DRAWS):
            yield
            if len(drawn := self.samples.draw(BATCH_SIZE)):
                yield from self._trainer.step(*self._on_device(drawn))
        if self._trial is None:
            yield
            self._nominate()

    def _try(
        self, trial: Trial, samples: Records, rows: PlainRows, fallback: int
    ) -> Iterator[None]:
        """The candidate was fixed before any of these samples was taken."""
        plain = samples["ids"][:, 0]
        best = [plain]
        for place in (self.place if self.serving else fallback, self._candidate):
            yield
            best.append(plain if place == PLAIN else self._bank.best(rows, place))
        trial.add(*(np.array(best) == samples["token"]))
        yield
        if trial.is_over:
            winner = trial.winner(succeeds=bool(self.serving))
            self._trial = None
            if winner != Variant.SERVING:
                self._serve(self._bank[self._candidate] if winner == Variant.CANDIDATE else None)
                yield

    def _nominate(self) -> None:
        candidate = self._trainer.candidate()
        if torch.stack([tensor.sum() for tensor in candidate[:3]]).isfinite().all():
            self._bank[self._candidate] = candidate
            self._trial = Trial()
        else:
            logger.warning("A candidate adapter is not finite, and is dropped with its samples.")
            self.start_over(self.place if self.serving else PLAIN)

    def _serve(self, adapter: Adapter | None) -> None:
        if adapter:
            self._bank[self.place] = adapter
            self.serving = {k: v.to("cpu", copy=True).numpy() for k, v in adapter._asdict().items()}
        elif self.serving:
            self.serving = None
            self._watch = Trial()
        else:
            return
        self.num_swaps += 1

    def _on_device(self, samples: Records) -> tuple[PlainRows, Tensor]:
        names = ("hidden", "ids", "probs", "token")
        device = self._workspace.device
        hidden, ids, probs, said = (upload(samples[name].copy(), device) for name in names)
        return PlainRows(hidden.float(), ids, probs), said
