"""The part of learning that runs on the model's device: gradient steps, and the memory for them.

A `Trainer` fits one adapter's weights with Adam, and offers their running average as a candidate.
The `Workspace` holds all trainers and the bank. It is allocated once, before the KV cache.

The constants below did best on docstrings, code and JSON, for SmolLM2-135M.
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
from starsd_vllm.learning.interface import BaseModel
from starsd_vllm.models.interface import NUM_CANDIDATES
from starsd_vllm.models.transfer import upload

LEARNING_RATE = 1e-3
BETAS = (0.9, 0.99)
# A candidate's weights are a running average over about this many gradient steps.
AVERAGED_STEPS = 50
# A candidate applies only this part of the trained correction. The whole is too sure of the text
# that it was trained on. The index of the scope's shared answers knows the same text, so mixing the
# two would count it twice.
STRENGTH = 0.7
# The hidden states' mean and spread are running averages over about this many batches.
AVERAGED_BATCHES = 32
# A *miss* is a token that the target said and that was not among the model's candidates. The
# favourites are the most frequent among this many of the newest misses.
NUM_MISSES = 4096
# A model's identity covers this many weights of each tensor.
_NUM_SIGNS = 1 << 14


class Trainer:
    """Trains one adapter at a time, and can be started again for another.

    It learns faster from normalized inputs, so its own weights read hidden states less their mean
    and divided by their spread. `candidate` folds that into weights that read them as they are.
    """

    def __init__(self, output: Tensor) -> None:
        """`output` has the output layer's weights, as [vocabulary, hidden]."""
        self._output = output
        zeros = Adapter.zeros(output)
        self._weights = [zeros.down, zeros.bias, zeros.up]
        self._favourites = zeros.favourites
        self._averages = [torch.zeros_like(weight) for weight in self._weights]
        self._optimizer = torch.optim.Adam(self._weights, lr=LEARNING_RATE, betas=BETAS, fused=True)
        for weight in self._weights:
            weight.requires_grad_()
            weight.grad = torch.zeros_like(weight)
        self._apply_gradients()  # Adam allocates its state in its first step.
        self.start(None)

    @torch.no_grad()
    def start(self, adapter: Adapter | None) -> None:
        """Forget all training, and start from this adapter, or from one that corrects nothing."""
        self._optimizer.zero_grad()
        for state in self._optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

        self._began_from_adapter = adapter is not None
        if adapter is None:
            # As in LoRA, `down` starts at random and `up` at zero.
            adapter = Adapter.zeros(self._output)
            hidden_size = len(adapter.down)
            generator = torch.Generator(adapter.down.device).manual_seed(0)
            adapter.down.normal_(std=hidden_size**-0.5, generator=generator)
            self._misses = np.zeros(0, np.int64)
        else:
            # Its favourites count as one miss each, so they stay until real misses outnumber them.
            self._misses = adapter.favourites.cpu().numpy().copy()

        values = [adapter.down, adapter.bias, adapter.up]
        for weight, average, value in zip(self._weights, self._averages, values, strict=True):
            weight.copy_(value)
            average.copy_(weight)
        self._num_batches = 0
        self._mean = torch.zeros_like(adapter.up[0])  # [hidden]
        self._spread = torch.ones_like(adapter.up[0])  # [hidden]
        self._choose_favourites()

    @torch.no_grad()
    def observe(self, hidden: Tensor, misses: NDArray[np.int32]) -> None:
        """Update the normalization and the favourites from a fresh batch, before training on it.

        `hidden` is [rows, hidden], and `misses` are the batch's tokens that were not candidates.
        """
        self._num_batches += 1
        rate = 1 / min(self._num_batches, AVERAGED_BATCHES)
        self._mean.lerp_(hidden.mean(0), rate)
        deviation = (hidden - self._mean).square().mean(0).sqrt()
        # The second term keeps a dimension that hardly varies from being divided by almost 0.
        self._spread.lerp_(deviation + 0.01 * hidden.abs().mean(), rate)
        if self._num_batches == 1 and self._began_from_adapter:
            # That adapter was made by `candidate`. With a mean and a spread, this can be undone.
            for down, bias, up in (self._weights, self._averages):
                bias += self._mean @ down
                down *= self._spread[:, None]
                up /= STRENGTH

        known_misses = misses[misses < len(self._output)]  # A target's vocabulary may be padded.
        self._misses = np.append(self._misses, known_misses)[-NUM_MISSES:]
        self._choose_favourites()

    def gradient_step(self, rows: PlainRows, target_tokens: Tensor) -> Iterator[None]:
        """Take one step of Adam on the log-likelihood of what the targets said, which is [rows].

        It yields between its parts, so that no slice of training takes long.
        """
        down, bias, up = self._weights
        normalized = (rows.hidden - self._mean) / self._spread
        corrections = gelu(normalized @ down + bias) @ up
        favourite_logits = (rows.hidden + corrections) @ self._favourite_vectors.T
        yield
        favourites = self._favourites.expand(len(target_tokens), -1)
        tokens, scores = score(rows, self._output, corrections, favourites, favourite_logits)
        # A row's label is the first column that has the target's token, since a favourite that is
        # also a candidate has no score of its own. The padded column stands for any other token.
        has_token = (tokens == target_tokens[:, None]).float()
        labels = pad(has_token, (0, 1), value=1).argmax(1)
        yield
        gradients = torch.autograd.grad(cross_entropy(scores, labels), corrections)
        yield
        corrections.backward(gradients)
        yield
        self._apply_gradients()

    def candidate(self) -> Adapter:
        """The averaged weights as an adapter, with the normalization and STRENGTH folded in."""
        down, bias, up = self._averages
        down = down / self._spread[:, None]
        return Adapter(
            down=down, bias=bias - self._mean @ down, up=STRENGTH * up, favourites=self._favourites
        )

    @torch.no_grad()
    def _apply_gradients(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.lerp_(weight, 1 / AVERAGED_STEPS)

    def _choose_favourites(self) -> None:
        """Make the most frequent misses the favourites. If they are too few, low ids fill up."""
        count = len(self._favourites)
        # Each miss is listed twice, so that it outranks every id that only fills up.
        listed = np.concatenate((self._misses, self._misses, np.arange(count)))
        ids, counts = np.unique(listed, return_counts=True)
        most_frequent = ids[(-counts).argsort()[:count]]
        self._favourites = upload(most_frequent, self._output.device)
        self._favourite_vectors = self._output.index_select(0, self._favourites).float()


class Workspace:
    """All that learning holds on the model's device, for a fixed number of adapters.

    Adapter number i has trainer i. Its serving weights are at bank index i, and its candidate is at
    bank index `max_adapters` + i.
    """

    def __init__(self, model: Any, device: torch.device, max_adapters: int) -> None:
        """`model` is a `transformers` causal LM, whose output layer is copied."""
        output = model.get_output_embeddings().weight.detach()
        output = output.to(device, torch.bfloat16, copy=True)
        vocab_size, hidden_size = output.shape
        tensors = Adapter.zeros(output)._asdict()
        self.base = BaseModel(
            identity=identity_of(model),
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
        )
        self.device = device
        self.max_adapters = max_adapters
        self.bank = Bank(output, 2 * max_adapters, in_torch=device.type != "cpu")
        self.trainers = [Trainer(output) for _ in range(max_adapters)]
        self._warm_up()

    def _warm_up(self) -> None:
        """Run each kernel once, since compiling and loading would make a slice last for seconds."""
        ids = torch.arange(NUM_CANDIDATES, dtype=torch.int32, device=self.device)[None]
        rows = PlainRows(
            hidden=torch.ones((1, self.base.hidden_size), device=self.device),
            ids=ids,
            probs=torch.zeros(ids.shape, device=self.device),
        )
        self.bank.best_tokens(rows, 0)
        for _ in self.trainers[0].gradient_step(rows, ids[:, 0]):
            pass


def identity_of(model: Any) -> str:
    """A digest of a `transformers` model: each tensor's shape, and the signs of its first weights.

    Training flips some signs, and rounding flips none. So replicas with other forward passes,
    devices or dtypes agree on the digest, and a fine-tuned copy under the same name has another.
    """
    digest = hashlib.blake2b(digest_size=16)
    for _, weight in sorted(model.named_parameters(), key=lambda item: item[0]):
        signs = weight.detach().flatten()[:_NUM_SIGNS].signbit()
        digest.update(repr(tuple(weight.shape)).encode())
        digest.update(signs.cpu().numpy().tobytes())
    return digest.hexdigest()
