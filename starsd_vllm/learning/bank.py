"""Adapters at fixed places on the model's device, so that rows of different ones share a pass.

Applies each row's adapter to a pass, and keeps what training needs of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu

from starsd_vllm.learning.adapter import Adapter, PlainRows, score
from starsd_vllm.learning.samples import Unconfirmed
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates, Pass
from starsd_vllm.models.runner import DeviceCandidates
from starsd_vllm.models.transfer import Download, upload

Places = NDArray[np.int64]
PLAIN = -1  # in place of a place: no adapter


class Bank:
    def __init__(self, output: Tensor, num_places: int, *, in_torch: bool) -> None:
        """`output` is in bfloat16. A GPU's passes are adapted `in_torch`, and a CPU's need not."""
        self.in_torch = in_torch
        self._output = output
        self._stacks = Adapter.zeros(output, num_places)
        # The favourites' rows of `output`.
        shape = (*self._stacks.favourites.shape, output.shape[1])
        self._vectors = output.new_zeros(shape, dtype=torch.float32 if in_torch else None)
        if not in_torch:
            from starsd_vllm.learning.cpu_kernel import rerank  # which needs numba

            self._kernel = rerank
            tensors = output.view(torch.uint16), *self._stacks, self._vectors.view(torch.uint16)
            self._arrays = [tensor.numpy() for tensor in tensors]

    def __getitem__(self, place: int) -> Adapter:
        return Adapter._make(stack[place] for stack in self._stacks)

    def __setitem__(self, place: int, adapter: Adapter) -> None:
        for own, tensor in zip(self[place], adapter, strict=True):
            own.copy_(tensor)
        self._vectors[place] = self._output.index_select(0, self[place].favourites)

    def clear(self, place: int) -> None:
        self[place] = Adapter.zeros(self._output)

    def rerank(self, rows: PlainRows, places: Places) -> tuple[Tensor, Tensor]:
        """Each row's best tokens and their chances, by the adapter at its place.

        Every adapter from the lowest place to the highest multiplies every row, so the number of
        launches is fixed. What comes out for a PLAIN row means nothing.
        """
        first = int(places[places != PLAIN].min())
        used = slice(first, int(places.max()) + 1)
        own = upload(np.maximum(places - first, 0), self._output.device)
        down, bias, up, favourites = (stack[used] for stack in self._stacks)

        def times(x: Tensor, stack: Tensor) -> Tensor:
            products = x.expand(len(stack), -1, -1).bmm(stack)
            if len(stack) > 1:
                products = products.gather(0, own[None, :, None].expand_as(products[:1]))
            return products[0]

        corrections = times(gelu(times(rows.hidden, down) + bias.index_select(0, own)), up)
        logits = times(rows.hidden + corrections, self._vectors[used].mT)
        favourites = favourites.index_select(0, own)
        tokens, scores = score(rows, self._output, corrections, favourites, logits)
        probs, best = scores.softmax(1)[:, :-1].topk(NUM_CANDIDATES)
        return tokens.gather(1, best), probs

    def rerank_on_cpu(
        self, hidden: NDArray[np.float32], plain: Candidates, places: Places
    ) -> Candidates:
        """As `rerank`, but a PLAIN row stays as it is."""
        adapted = Candidates(plain.ids.copy(), plain.probs.copy())
        self._kernel(hidden, *adapted, places, *self._arrays)
        return adapted

    def best(self, rows: PlainRows, place: int) -> NDArray[Any]:
        """Each row's best token, by one adapter. This waits for the device."""
        places = np.full(len(rows.ids), place)
        if self.in_torch:
            return self.rerank(rows, places)[0][:, 0].cpu().numpy()
        hidden, *plain = (each.numpy() for each in rows)
        return self.rerank_on_cpu(hidden, Candidates(*plain), places).ids[:, 0]


# The most that one pass gives. A GPU makes far more than can be used, and each must be copied.
MAX_SAMPLES = 64


def adapt(
    found: DeviceCandidates,
    logit_scales: NDArray[np.float32],
    bank: Bank,
    places: Places,
    unconfirmed: Unconfirmed,
    keys: NDArray[np.int64],  # 0 for a row that must not become a sample
) -> Pass:
    # An adapter ranks only these, so an adapted pass offers a sampler's noise no others.
    found = found._replace(
        ids=found.ids[:, :NUM_CANDIDATES].contiguous(),
        probs=found.probs[:, :NUM_CANDIDATES].contiguous(),
    )
    sampled = keys.nonzero()[0][:MAX_SAMPLES]

    def finish(hidden: NDArray[Any], plain: Candidates, served: Candidates) -> Candidates:
        kept = Candidates(plain.ids[sampled], plain.probs[sampled])
        unconfirmed.add(keys[sampled], hidden, kept, served.ids[sampled, 0])
        return served

    if bank.in_torch:
        return _DevicePass(found, logit_scales, bank, places, sampled, finish)
    hidden, ids, probs = (each.numpy() for each in (found.hidden.float(), *found[1:]))
    hidden = hidden * logit_scales[:, None]
    plain = Candidates(ids, probs)
    return finish(hidden[sampled], plain, bank.rerank_on_cpu(hidden, plain, places))


class _DevicePass(Download):
    """Its work follows the model's in the device's stream. A CUDA graph knows nothing of it."""

    def __init__(
        self,
        plain: DeviceCandidates,
        logit_scales: NDArray[np.float32],
        bank: Bank,
        places: Places,
        sampled: NDArray[np.intp],
        finish: Callable[[NDArray[Any], Candidates, Candidates], Candidates],
    ) -> None:
        device = plain.hidden.device
        hidden = plain.hidden * upload(logit_scales[:, None], device)
        kept = hidden.index_select(0, upload(sampled, device)).to(torch.float16)
        self._is_adapted = places != PLAIN
        self._finish = finish
        rows = PlainRows(hidden, plain.ids, plain.probs)
        adapted = bank.rerank(rows, places) if self._is_adapted.any() else ()
        super().__init__(kept, plain.ids, plain.probs, *adapted)

    def result(self) -> Candidates:
        hidden, ids, probs, *adapted = self.arrays()
        served = Candidates(ids.copy(), probs.copy())
        for old, new in zip(served, adapted, strict=False):
            old[self._is_adapted] = new[self._is_adapted]
        return self._finish(hidden, Candidates(ids, probs), served)
