"""One adapter's training steps, and the trials that decide which weights serve.

Trained weights never serve untried. After a training step they are copied as the *candidate*, which
then stays fixed for a *trial* of `TRIAL_TOKENS` fresh samples. Each fresh batch is used for the
trial first and for training afterwards, so the candidate is judged on tokens that it has not seen.

A trial counts how often three variants foresaw the target's token: the plain model, what serves at
present, and the candidate. The winner serves from then on, and the next candidate's trial begins.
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

# The length of a trial. An adapter that begins to do harm is found out by the end of the next
# trial, so within twice this many tokens.
TRIAL_TOKENS = 512
# A clear lead has at least this many tokens, and this many standard deviations of a lead by luck.
CLEAR_TOKENS = 12
CLEAR_DEVIATIONS = 2.5
# The plain model is the safe choice, so it wins with a lead of this many tokens, which is only just
# more than a few lucky guesses.
PLAIN_TOKENS = 4

# A training step takes one batch of fresh samples, and then draws NUM_DRAWS batches of older ones.
BATCH_SIZE = 64
NUM_DRAWS = 3


class Variant(enum.IntEnum):
    """What a trial compares."""

    PLAIN = 0  # the draft model without an adapter
    SERVING = 1  # what the scope's requests get at present, which may be the plain model too
    CANDIDATE = 2


class Trial:
    """Counts how often each variant was right on the same tokens, and names the winner."""

    def __init__(self) -> None:
        self._num_tokens = 0
        # [a, b] counts the tokens that both variants got right, so [a, a] has all of a's.
        self._both_right = np.zeros((len(Variant), len(Variant)), np.int64)

    @property
    def is_over(self) -> bool:
        return self._num_tokens >= TRIAL_TOKENS

    def add(self, plain: ArrayLike, serving: ArrayLike, candidate: ArrayLike) -> None:
        """Count more tokens. Each argument says, token by token, whether that variant was right."""
        right = np.array([plain, serving, candidate], np.int64)
        self._both_right += right @ right.T
        self._num_tokens += right.shape[1]

    def accuracy(self, variant: Variant) -> float:
        return float(self._both_right[variant, variant] / self._num_tokens)

    def winner(self, *, is_successor: bool) -> Variant:
        """The variant that should serve.

        The candidate needs a clear lead over both others. But `is_successor` says that the serving
        weights are an earlier candidate of the same adapter, and over those any lead will do.
        """
        if is_successor:
            beats_serving = self._lead(Variant.CANDIDATE, Variant.SERVING) > 0
        else:
            beats_serving = self._leads_clearly(Variant.CANDIDATE, Variant.SERVING)
        if beats_serving and self._leads_clearly(Variant.CANDIDATE, Variant.PLAIN):
            return Variant.CANDIDATE
        if self._lead(Variant.PLAIN, Variant.SERVING) >= PLAIN_TOKENS:
            return Variant.PLAIN
        return Variant.SERVING

    def _lead(self, a: Variant, b: Variant) -> int:
        """How many more tokens `a` got right than `b`."""
        return int(self._both_right[a, a] - self._both_right[b, b])

    def _leads_clearly(self, a: Variant, b: Variant) -> bool:
        """Whether `a` is ahead of `b` by more than luck, according to a sign test.

        Only the n tokens that just one of them got right matter. If the two were equally good, the
        lead would have a standard deviation of sqrt(n).
        """
        right = self._both_right
        num_split = right[a, a] + right[b, b] - 2 * right[a, b]
        return self._lead(a, b) >= max(CLEAR_TOKENS, CLEAR_DEVIATIONS * math.sqrt(num_split))


class Training:
    """One scope's adapter: its samples, its trainer, its candidate and the weights that serve."""

    def __init__(self, workspace: Workspace, bank_index: int, start_from: int = PLAIN) -> None:
        """Use the workspace's trainer at `bank_index`. The adapter will serve from that index too.

        Training starts from the weights at the bank index `start_from`.
        """
        self.bank_index = bank_index
        self._candidate_index = bank_index + workspace.max_adapters
        # The host's copy of the weights at `bank_index`, or None while the adapter does not serve.
        self.serving: Weights | None = None
        # These three are as in `AdapterStatus`.
        self.accuracies: tuple[float, float] | None = None
        self.num_learned = 0
        self.num_swaps = 0
        self._workspace = workspace
        self._bank = workspace.bank
        self._trainer = workspace.trainers[bank_index]
        # A second trial, without a candidate, compares what really served with the plain model.
        self._monitor = Trial()
        self._start_over(start_from)

    @property
    def has_fresh_batch(self) -> bool:
        """Whether there are enough fresh samples for a training step."""
        return self._samples.num_fresh >= BATCH_SIZE

    def restore(self, weights: Weights) -> None:
        """Let saved weights serve, and train on from them."""
        tensors = {name: torch.tensor(array) for name, array in weights.items()}
        self._bank[self.bank_index] = Adapter(**tensors)
        self.serving = weights
        self._start_over(self.bank_index)

    def erase(self) -> None:
        """Drop the samples, and overwrite all weights that have learned from them."""
        self.serving = None
        self._start_over(PLAIN)
        self._bank.clear(self.bank_index)
        self._bank.clear(self._candidate_index)

    def add(self, samples: Records) -> None:
        """Take in new samples, and withdraw the adapter if they show that it does harm.

        That check cannot wait for a training step, since a busy service may have no time for any.
        """
        self._samples.add(samples)
        plain_right = samples["ids"][:, 0] == samples["token"]
        served_right = samples["served"] == samples["token"]
        monitor = self._monitor
        # A candidate that equals what served can never win.
        monitor.add(plain=plain_right, serving=served_right, candidate=served_right)
        if monitor.is_over:
            self._monitor = Trial()
            self.accuracies = monitor.accuracy(Variant.PLAIN), monitor.accuracy(Variant.SERVING)
            if monitor.winner(is_successor=True) == Variant.PLAIN:
                self._withdraw()

    def training_step(self, fallback: int) -> Iterator[None]:
        """Run one training step, and yield after each slice of it.

        `fallback` is the bank index that serves the scope while this adapter does not, or PLAIN.
        """
        samples = self._samples.take_fresh(BATCH_SIZE)
        rows, target_tokens = self._upload(samples)
        if self._trial is not None:
            yield from self._continue_trial(self._trial, samples, rows, fallback)

        is_missed = (samples["ids"] != samples["token"][:, None]).all(1)
        self._trainer.observe(rows.hidden, samples["token"][is_missed])
        yield
        yield from self._trainer.gradient_step(rows, target_tokens)
        self.num_learned += len(samples)
        for _ in range(NUM_DRAWS):
            yield
            drawn = self._samples.draw(BATCH_SIZE)
            if len(drawn):
                drawn_rows, drawn_tokens = self._upload(drawn)
                yield from self._trainer.gradient_step(drawn_rows, drawn_tokens)

        if self._trial is None:
            yield
            self._begin_trial()

    def _start_over(self, start_from: int) -> None:
        """Drop the samples and the trial, and train from the weights at this bank index."""
        self._samples = Samples(self._workspace.base.hidden_size)
        self._trainer.start(None if start_from == PLAIN else self._bank[start_from])
        self._trial: Trial | None = None

    def _begin_trial(self) -> None:
        """Make the trainer's present weights the candidate, unless training has diverged."""
        candidate = self._trainer.candidate()
        sums = torch.stack([candidate.down.sum(), candidate.bias.sum(), candidate.up.sum()])
        if sums.isfinite().all():
            self._bank[self._candidate_index] = candidate
            self._trial = Trial()
        else:
            logger.warning("A candidate adapter is not finite, and is dropped with its samples.")
            self._start_over(self.bank_index if self.serving else PLAIN)

    def _continue_trial(
        self, trial: Trial, samples: Records, rows: PlainRows, fallback: int
    ) -> Iterator[None]:
        """Add a fresh batch to the trial. If that ends the trial, let its winner serve."""
        serving_index = self.bank_index if self.serving else fallback
        plain_tokens = samples["ids"][:, 0]
        yield
        if serving_index == PLAIN:
            serving_tokens = plain_tokens
        else:
            serving_tokens = self._bank.best_tokens(rows, serving_index)
        yield
        candidate_tokens = self._bank.best_tokens(rows, self._candidate_index)
        trial.add(
            plain=plain_tokens == samples["token"],
            serving=serving_tokens == samples["token"],
            candidate=candidate_tokens == samples["token"],
        )
        yield
        if trial.is_over:
            winner = trial.winner(is_successor=bool(self.serving))
            self._trial = None
            if winner == Variant.CANDIDATE:
                self._serve_candidate()
                yield
            elif winner == Variant.PLAIN:
                self._withdraw()
                yield

    def _serve_candidate(self) -> None:
        candidate = self._bank[self._candidate_index]
        self._bank[self.bank_index] = candidate
        self.serving = {
            name: tensor.to("cpu", copy=True).numpy()
            for name, tensor in candidate._asdict().items()
        }
        self.num_swaps += 1

    def _withdraw(self) -> None:
        """Stop serving this adapter's weights, if they serve. Training goes on."""
        if self.serving:
            self.serving = None
            self._monitor = Trial()
            self.num_swaps += 1

    def _upload(self, samples: Records) -> tuple[PlainRows, Tensor]:
        """Copy samples to the device, as the plain model's rows and the targets' tokens."""

        def field(name: str) -> Tensor:
            return upload(samples[name].copy(), self._workspace.device)

        rows = PlainRows(hidden=field("hidden").float(), ids=field("ids"), probs=field("probs"))
        return rows, field("token")
