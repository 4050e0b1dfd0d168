"""All that learning keeps on the model's device. It is allocated once, before the KV cache."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from starsd_vllm.learning.adapter import Adapter, PlainRows
from starsd_vllm.learning.bank import Bank
from starsd_vllm.learning.interface import Base
from starsd_vllm.learning.trainer import Trainer
from starsd_vllm.models.interface import NUM_CANDIDATES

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
