"""Fits one adapter's weights with Adam, and offers their running average as a candidate.

The constants did best on docstrings, code and JSON, for SmolLM2-135M.

All that learning keeps on the model's device. It is allocated once, before the KV cache.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, gelu, pad

from starsd_vllm.learning.adapter import Adapter, PlainRows, score
from starsd_vllm.learning.bank import Bank
from starsd_vllm.learning.interface import Base
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.models.transfer import upload

LEARNING_RATE = 1e-3
BETAS = (0.9, 0.99)
AVERAGED_STEPS = 50
# A candidate gives this part of the correction. The whole is too sure of what it was trained on,
# and memory, which knows the same text, would count that twice.
STRENGTH = 0.7
AVERAGED_LOOKS = 32  # for the hidden states' mean and spread
NUM_MISSES = 4096  # the newest, of which the most frequent are the favourites


class Trainer:
    """It reads hidden states less their mean and over their spread, and so learns faster."""

    def __init__(self, output: Tensor) -> None:
        self._output = output
        *self._weights, self._favourites = Adapter.zeros(output)
        self._averages = [torch.zeros_like(weight) for weight in self._weights]
        self._optimizer = torch.optim.Adam(self._weights, LEARNING_RATE, BETAS, fused=True)
        for weight in self._weights:
            weight.requires_grad_().grad = torch.zeros_like(weight)
        self._update()  # so that all its memory is taken now
        self.start(None)

    @torch.no_grad()
    def start(self, like: Adapter | None) -> None:
        """Forget all, and go on from these weights."""
        self._optimizer.zero_grad()
        for state in self._optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        first = like or Adapter.zeros(self._output)
        if like is None:
            size = len(first.down)
            generator = torch.Generator(first.down.device).manual_seed(0)
            first.down.normal_(std=size**-0.5, generator=generator)
        for weight, average, value in zip(self._weights, self._averages, first, strict=False):
            average.copy_(weight.copy_(value))
        self._is_new = like is None
        self._num_looks = 0
        self._mean = torch.zeros_like(first.up[0])
        self._spread = torch.ones_like(first.up[0])
        self._misses = first.favourites.cpu().numpy().copy() if like else np.zeros(0, np.int64)
        self._choose_favourites()

    @torch.no_grad()
    def look(self, hidden: Tensor, misses: NDArray[np.int32]) -> None:
        """Before training on new rows. `misses` are their tokens that were no candidates."""
        self._num_looks += 1
        rate = 1 / min(self._num_looks, AVERAGED_LOOKS)
        self._mean.lerp_(hidden.mean(0), rate)
        spread = (hidden - self._mean).square().mean(0).sqrt() + 0.01 * hidden.abs().mean()
        self._spread.lerp_(spread, rate)
        if self._num_looks == 1 and not self._is_new:  # the inverse of what `candidate` does
            for down, bias, up in (self._weights, self._averages):
                bias += self._mean @ down
                down *= self._spread[:, None]
                up /= STRENGTH
        known = misses[misses < len(self._output)]  # a target's vocabulary may be padded
        self._misses = np.append(self._misses, known)[-NUM_MISSES:]
        self._choose_favourites()

    def step(self, rows: PlainRows, said: Tensor) -> Iterator[None]:
        """One step on the log-likelihood of what the targets said. It pauses between its parts."""
        down, bias, up = self._weights
        corrections = gelu(((rows.hidden - self._mean) / self._spread) @ down + bias) @ up
        logits = (rows.hidden + corrections) @ self._vectors.T
        yield
        favourites = self._favourites.expand(len(said), -1)
        tokens, scores = score(rows, self._output, corrections, favourites, logits)
        # The first match, since a favourite that is also a candidate has no score of its own.
        columns = pad((tokens == said[:, None]).float(), (0, 1), value=1).argmax(1)
        yield
        gradients = torch.autograd.grad(cross_entropy(scores, columns), corrections)
        yield
        corrections.backward(gradients)
        yield
        self._update()

    def candidate(self) -> Adapter:
        down, bias, up = self._averages
        down = down / self._spread[:, None]
        return Adapter(down, bias - self._mean @ down, STRENGTH * up, self._favourites)

    @torch.no_grad()
    def _update(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.lerp_(weight, 1 / AVERAGED_STEPS)

    def _choose_favourites(self) -> None:
        """The lowest ids fill the places that misses leave."""
        count = len(self._favourites)
        listed = np.concatenate((self._misses, self._misses, np.arange(count)))
        ids, counts = np.unique(listed, return_counts=True)
        self._favourites = upload(ids[(-counts).argsort()[:count]], self._output.device)
        self._vectors = self._output.index_select(0, self._favourites).float()


_NUM_SIGNS = 1 << 14


class Workspace:
    def __init__(self, model: Any, device: torch.device, num_places: int) -> None:
        """`model` is a `transformers` causal LM."""
        output = model.get_output_embeddings().weight.detach()
        output = output.to(device, torch.bfloat16, copy=True)
        shapes = {name: tuple(v.shape) for name, v in Adapter.zeros(output)._asdict().items()}
        self.base = Base(identity_of(model), len(output), output.shape[1], shapes)
        self.device = device
        self.num_places = num_places
        # Those that serve, and then the candidates.
        self.bank = Bank(output, 2 * num_places, in_torch=device.type != "cpu")
        self.trainers = [Trainer(output) for _ in range(num_places)]
        self._warm_up()

    def _warm_up(self) -> None:
        """Compiling and loading kernels would make a first slice last for seconds."""
        hidden = torch.ones((1, self.base.hidden_size), device=self.device)
        ids = torch.arange(NUM_CANDIDATES, dtype=torch.int32, device=self.device)[None]
        rows = PlainRows(hidden, ids, torch.zeros(ids.shape, device=self.device))
        self.bank.best(rows, 0)
        for _ in self.trainers[0].step(rows, ids[:, 0]):
            pass


def identity_of(model: Any) -> str:
    """A digest of each tensor's shape and first signs.

    Training flips some signs, and rounding flips none. So replicas with other paths, devices or
    dtypes agree on it, and a fine-tuned copy under the same name differs.
    """
    digest = hashlib.blake2b(digest_size=16)
    for _, weight in sorted(model.named_parameters(), key=lambda item: item[0]):
        digest.update(repr(tuple(weight.shape)).encode())
        digest.update(weight.detach().flatten()[:_NUM_SIGNS].signbit().cpu().numpy().tobytes())
    return digest.hexdigest()
