"""Runs a torch model over the paged cache, eagerly or through CUDA graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from starsd_vllm.models.batch import PAGE_SIZE, Batch, pages_for
from starsd_vllm.models.candidates import NUM_CANDIDATES, Candidates
from starsd_vllm.models.gather_attention import GatherAttention
from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.runner import KVShape, Predictions
from starsd_vllm.models.transfer import Download

# Batches of up to this many tokens are padded to the next size and replayed from a graph.
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)

# (layer, query, key, value, scale, window) -> output. Each tensor is [tokens, heads, head_dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int], Tensor]


class TorchModel(Protocol):
    kv_shape: KVShape
    device: torch.device

    def forward(self, inputs: Inputs, attend: Attend) -> tuple[Tensor, Tensor]:
        """The output layer's input and its logits, for the tokens at `inputs.logit_indices`."""


class _Outputs(NamedTuple):
    hidden: Tensor
    logits: Tensor
    # [2, rows, NUM_CANDIDATES]: ids, and the bits of their float32 probabilities
    candidates: Tensor


class _Pass(Download):
    def result(self) -> Candidates:
        [(ids, bits)] = self.arrays()
        return Candidates(ids, bits.view(np.float32))


class TorchRunner:
    kv: Tensor

    def __init__(self, model: TorchModel, *, triton: bool, graph_sizes: tuple[int, ...] = ()):
        assert triton or not graph_sizes, "gathered attention has no fixed shape"
        self.kv_shape = model.kv_shape
        self._model = model
        self._triton = triton
        self._graph_sizes = graph_sizes
        self._steps: list[tuple[Inputs, Callable[[], _Outputs]]] = []

    @torch.no_grad()
    def allocate(self, num_pages: int, max_len: int) -> None:
        device = self._model.device
        # Padding writes to one more page, which no span reads.
        self.kv = self.kv_shape.allocate(num_pages + bool(self._graph_sizes), device)
        self._spare_slot = num_pages * PAGE_SIZE
        self._table_width = pages_for(max_len)
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # Largest first, so that the smaller graphs fit in its memory.
        for size in sorted(self._graph_sizes, reverse=True):
            inputs = Inputs(size, size, self._page_table(size))
            inputs.slots.fill_(self._spare_slot)
            step: Callable[[], _Outputs] = functools.partial(self._forward, inputs, None)
            self._steps.insert(0, (inputs, step if pool is None else _capture(step, pool)))

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        logits = self._step(batch).logits[: len(batch.logit_scales)]
        return logits.to("cpu", torch.float32, copy=True)

    @torch.no_grad()
    def predict(self, batch: Batch) -> Predictions:
        outputs, count = self._step(batch), len(batch.logit_scales)
        ids, bits = outputs.candidates[:, :count]
        return Predictions(outputs.hidden[:count], ids, bits.view(torch.float32))

    @torch.no_grad()
    def launch(self, batch: Batch) -> _Pass:
        return _Pass(self._step(batch).candidates[:, : len(batch.logit_scales)].contiguous())

    def _step(self, batch: Batch) -> _Outputs:
        num_tokens = len(batch.token_ids)
        inputs, step = next((s for s in self._steps if len(s[0].slots) >= num_tokens), (None, None))
        if inputs is None or step is None:
            num_logits = max(1, len(batch.logit_scales))
            inputs = Inputs(num_tokens, num_logits, self._page_table(len(batch.page_table)))
            step = functools.partial(self._forward, inputs, batch)
        inputs.fill(batch, self._spare_slot)
        return step()

    def _page_table(self, num_spans: int) -> Tensor:
        return torch.zeros((num_spans, self._table_width), dtype=torch.int32, device=self.kv.device)

    def _forward(self, inputs: Inputs, batch: Batch | None) -> _Outputs:
        attention: Callable[..., Tensor]
        if self._triton:
            from starsd_vllm.models.kernels.paged_attention import paged_attention

            attention = functools.partial(paged_attention, inputs=inputs)
        else:
            assert batch is not None
            attention = GatherAttention(batch, self.kv.device)
        hidden, logits = self._model.forward(inputs, paged(self.kv, inputs.slots, attention))
        ids, probs = best_candidates(logits, inputs.logit_scales)
        return _Outputs(hidden, logits, torch.stack((ids.int(), probs.view(torch.int32))))


def paged(cache: Tensor, slots: Tensor, attention: Callable[..., Tensor]) -> Attend:
    """Stores each layer's keys and values at `slots`, and then attends."""
    slots = slots.long()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        kv = cache[layer]
        kv.flatten(2, 3).index_copy_(2, slots, torch.stack((k, v)).transpose(1, 2))
        return attention(q, kv, scale=scale, window=window)

    return attend


def best_candidates(logits: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Their columns, and their float32 probabilities once each row is scaled."""
    logits, scales = logits.float(), scales[:, None]
    best, ids = logits.topk(NUM_CANDIDATES)
    return ids, (best * scales - (logits * scales).logsumexp(1, keepdim=True)).exp()


def _capture(step: Callable[[], _Outputs], pool: torch.cuda._POOL_HANDLE) -> Callable[[], _Outputs]:
    step()  # Triton compiles, and cuBLAS allocates, outside the capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        outputs = step()

    def replay() -> _Outputs:
        graph.replay()
        return outputs

    return replay
