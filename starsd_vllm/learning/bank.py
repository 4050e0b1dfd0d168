"""Holds all adapters on the model's device, and applies them to the rows of a pass.

The *bank* stacks the adapters' weights, and an adapter is known by its *bank index* in that stack.
Each row of a pass has a bank index of its own, so rows of different adapters can share the pass.
`adapt` applies them, and also stores what training will need of each row.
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

BankIndices = NDArray[np.int64]  # [rows]
PLAIN = -1  # the bank index that stands for no adapter
# The most rows of one pass that are stored for training. A GPU makes far more than training can
# use, and each must be copied to the host.
MAX_SAMPLES = 64


class Bank:
    """A fixed number of adapters, which are read and written by their bank indices."""

    def __init__(self, output: Tensor, size: int, *, in_torch: bool) -> None:
        """`output` has the output layer's weights, as [vocabulary, hidden] in bfloat16.

        With `in_torch`, which a GPU needs, rows go through `rerank`. Without it they go through
        `rerank_on_cpu`, which is faster on a CPU.
        """
        self.in_torch = in_torch
        self._output = output
        self._stacks = Adapter.zeros(output, size)
        # [size, NUM_FAVOURITES, hidden]: the rows of `output` for each adapter's favourites.
        shape = (*self._stacks.favourites.shape, output.shape[1])
        self._vectors = output.new_zeros(shape, dtype=torch.float32 if in_torch else output.dtype)
        if not in_torch:
            from starsd_vllm.learning.cpu_kernel import rerank  # which needs numba

            self._kernel = rerank
            # The kernel's last arguments share the tensors' memory. NumPy has no bfloat16, so those
            # tensors go as their bits.
            tensors = [output.view(torch.uint16), *self._stacks, self._vectors.view(torch.uint16)]
            self._kernel_weights = [tensor.numpy() for tensor in tensors]

    def __getitem__(self, index: int) -> Adapter:
        """The adapter at this bank index, as views of the bank's own tensors."""
        return Adapter._make(stack[index] for stack in self._stacks)

    def __setitem__(self, index: int, adapter: Adapter) -> None:
        for stored, tensor in zip(self[index], adapter, strict=True):
            stored.copy_(tensor)
        self._vectors[index] = self._output.index_select(0, self[index].favourites)

    def clear(self, index: int) -> None:
        self[index] = Adapter.zeros(self._output)

    def rerank(self, rows: PlainRows, bank_indices: BankIndices) -> tuple[Tensor, Tensor]:
        """Each row's best tokens and their chances by its adapter, as [rows, NUM_CANDIDATES].

        Every adapter from the lowest bank index to the highest multiplies every row, so that the
        number of kernel launches is fixed. At least one row must have an adapter, and the result
        for a PLAIN row means nothing.
        """
        lowest = int(bank_indices[bank_indices != PLAIN].min())
        used = slice(lowest, int(bank_indices.max()) + 1)
        down, bias, up, favourites = (stack[used] for stack in self._stacks)
        # Each row's adapter, counted within those that are used.
        offsets = upload(np.maximum(bank_indices - lowest, 0), self._output.device)

        def multiply(x: Tensor, stack: Tensor) -> Tensor:
            """Multiply each row of `x` by its own adapter's matrix in the stack."""
            products = x.expand(len(stack), -1, -1).bmm(stack)
            if len(stack) > 1:
                products = products.gather(0, offsets[None, :, None].expand_as(products[:1]))
            return products[0]

        activations = gelu(multiply(rows.hidden, down) + bias.index_select(0, offsets))
        corrections = multiply(activations, up)
        favourite_logits = multiply(rows.hidden + corrections, self._vectors[used].mT)
        favourites = favourites.index_select(0, offsets)
        tokens, scores = score(rows, self._output, corrections, favourites, favourite_logits)
        # The last column stands for any other token.
        probs, columns = scores.softmax(1)[:, :-1].topk(NUM_CANDIDATES)
        return tokens.gather(1, columns), probs

    def rerank_on_cpu(
        self, hidden: NDArray[np.float32], plain: Candidates, bank_indices: BankIndices
    ) -> Candidates:
        """Compute what `rerank` does with the compiled kernel. A PLAIN row stays as it is."""
        ids = plain.ids.copy()
        probs = plain.probs.copy()
        self._kernel(hidden, ids, probs, bank_indices, *self._kernel_weights)
        return Candidates(ids, probs)

    def best_tokens(self, rows: PlainRows, index: int) -> NDArray[Any]:
        """Each row's best token by the adapter at this bank index. This waits for the device."""
        bank_indices = np.full(len(rows.ids), index)
        if self.in_torch:
            ids, _ = self.rerank(rows, bank_indices)
            return ids[:, 0].cpu().numpy()
        plain = Candidates(rows.ids.numpy(), rows.probs.numpy())
        return self.rerank_on_cpu(rows.hidden.numpy(), plain, bank_indices).ids[:, 0]


def adapt(
    found: DeviceCandidates,  # the plain model's results
    logit_scales: NDArray[np.float32],  # [rows], as in the pass's `Batch`
    bank: Bank,
    bank_indices: BankIndices,
    unconfirmed: Unconfirmed,
    keys: NDArray[np.int64],  # [rows]: each row's key, or 0 if it must not become a sample
) -> Pass:
    """Apply each row's adapter to a pass that has been launched, and return the adapted pass.

    By the time that it gives its result, up to MAX_SAMPLES of its rows are in `unconfirmed`.
    """
    # An adapter ranks only these, so an adapted pass offers shared noise no further tokens.
    found = found._replace(
        ids=found.ids[:, :NUM_CANDIDATES].contiguous(),
        probs=found.probs[:, :NUM_CANDIDATES].contiguous(),
    )
    sampled = keys.nonzero()[0][:MAX_SAMPLES]

    def store(sampled_hidden: NDArray[Any], plain: Candidates, served: Candidates) -> None:
        sampled_plain = Candidates(plain.ids[sampled], plain.probs[sampled])
        unconfirmed.add(keys[sampled], sampled_hidden, sampled_plain, served.ids[sampled, 0])

    if bank.in_torch:
        return _DevicePass(found, logit_scales, bank, bank_indices, sampled, store)
    hidden = found.hidden.float().numpy() * logit_scales[:, None]
    plain = Candidates(found.ids.numpy(), found.probs.numpy())
    served = bank.rerank_on_cpu(hidden, plain, bank_indices)
    store(hidden[sampled], plain, served)
    return served


class _DevicePass(Download):
    """A pass that is adapted in torch, without waiting for the device.

    Its work follows the model's in the device's stream, and is no part of the model's CUDA graphs.
    """

    def __init__(
        self,
        plain: DeviceCandidates,
        logit_scales: NDArray[np.float32],
        bank: Bank,
        bank_indices: BankIndices,
        sampled: NDArray[np.intp],  # the rows whose hidden states are copied to the host
        store: Callable[[NDArray[Any], Candidates, Candidates], None],
    ) -> None:
        device = plain.hidden.device
        hidden = plain.hidden * upload(logit_scales[:, None], device)
        sampled_hidden = hidden.index_select(0, upload(sampled, device)).to(torch.float16)
        self._is_adapted = bank_indices != PLAIN
        self._store = store
        tensors = [sampled_hidden, plain.ids, plain.probs]
        if self._is_adapted.any():
            tensors += bank.rerank(PlainRows(hidden, plain.ids, plain.probs), bank_indices)
        super().__init__(*tensors)

    def result(self) -> Candidates:
        sampled_hidden, plain_ids, plain_probs, *adapted = self.arrays()
        served = Candidates(plain_ids.copy(), plain_probs.copy())
        if adapted:
            adapted_ids, adapted_probs = adapted
            served.ids[self._is_adapted] = adapted_ids[self._is_adapted]
            served.probs[self._is_adapted] = adapted_probs[self._is_adapted]
        self._store(sampled_hidden, Candidates(plain_ids, plain_probs), served)
        return served
