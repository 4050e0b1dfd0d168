"""Runs a torch model with our Triton kernels, and replays its passes from CUDA graphs.

A pass replays two graphs. The *body* runs the layers on all tokens, and copies the hidden states of
the tokens that want logits to a fixed buffer. The *output* graph turns that buffer into candidates.
Each is chosen by its own count, so a pass that is mostly prefill computes few logits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from starsd_vllm.models.batch import Batch
from starsd_vllm.models.cache import Cache, CacheSize
from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.interface import GRAPH_SIZES, MAX_GRAPH_LOGITS
from starsd_vllm.models.kernels import recurrent, rowwise
from starsd_vllm.models.kernels.rowwise import best_candidates
from starsd_vllm.models.kernels.tree_attention import tree_attention
from starsd_vllm.models.ops import Attention, Convolution, DeltaRule, Norm, TorchModel
from starsd_vllm.models.runner import Outputs, TorchRunner

Result = TypeVar("Result")


class TritonOps:
    """`Ops` in Triton. No launch depends on the batch's contents, so a graph can replay it."""

    def __init__(self, inputs: Inputs, cache: Cache) -> None:
        self._inputs = inputs
        self._cache = cache
        self.token_ids = inputs.token_ids
        self.positions = inputs.positions

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.add_norm(None, x.flatten(0, -2), None, 1.0, norm)[1].view(x.shape)

    def add_norm(
        self, residual: Tensor, x: Tensor, before: Norm | None, scale: float, after: Norm | None
    ) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(residual, x, before, scale, after)

    def gated(self, activation: str, gate: Tensor, x: Tensor) -> Tensor:
        return rowwise.gated(activation, gate, x)

    def attend(self, heads: Tensor, layer: Attention) -> Tensor:
        kv = self._cache[layer.slab]
        query = rowwise.rotate_and_store(heads, kv, self._inputs, layer)
        return tree_attention(query, kv, self._inputs, layer.scale, layer.sliding_window)

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        rings = self._cache[layer.slab].flatten(0, 2)
        recurrent.store(x, rings, self._inputs)
        return recurrent.convolve(rings, self._inputs, layer)

    def delta_rule(self, qkv: Tensor, gates: Tensor, layer: DeltaRule) -> Tensor:
        rings = self._cache[layer.inputs_slab].flatten(0, 2)
        states = self._cache[layer.state_slab][0]
        query, kv = qkv.tensor_split((layer.num_key_heads * states.shape[3],), 1)
        # A token's entry in the rings has its keys and values, and then its gates.
        recurrent.store(kv, rings, self._inputs)
        recurrent.store(gates, rings[:, kv.shape[1] :], self._inputs)
        return recurrent.delta_rule(query, rings, states, self._inputs, layer)


class TritonRunner(TorchRunner):
    """A `Runner` with a CUDA graph for each of `graph_sizes`. With no sizes, it runs eagerly.

    Without a GPU, as in tests under Triton's interpreter, nothing is captured. Each graph's code
    then runs anew for every pass, on the same padded buffers.
    """

    def __init__(self, model: TorchModel, graph_sizes: tuple[int, ...] = GRAPH_SIZES) -> None:
        super().__init__(model)
        self._graph_sizes = graph_sizes
        # Both lists are in ascending order of size.
        self._body_graphs: list[tuple[Inputs, Callable[[], None]]] = []
        self._output_graphs: list[tuple[int, Callable[[], Outputs]]] = []

    @torch.no_grad()
    def allocate(self, size: CacheSize) -> None:
        """Allocate the cache, and capture the graphs."""
        super().allocate(size)
        device = self.cache.device
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # A pass over one token of padding shows the hidden states' width and dtype.
        example = self.model.forward(TritonOps(Inputs(1, 1, self.cache), self.cache))
        # The body graphs write these two buffers, and the output graphs read them.
        self._hidden = example.new_zeros((MAX_GRAPH_LOGITS, example.shape[1]))
        self._scales = torch.ones(MAX_GRAPH_LOGITS, device=device)
        # The largest graph is captured first, so that the smaller ones fit in its memory. No graph
        # retains its logits, so the pool holds only those of the largest graph, which is 0.3 GB for
        # a vocabulary of 152,000 tokens.
        for count in sorted(self._graph_sizes, reverse=True):
            inputs = Inputs(count, min(count, MAX_GRAPH_LOGITS), self.cache)
            body = functools.partial(self._run_body, inputs)
            self._body_graphs.insert(0, (inputs, _capture(body, pool)))
            if count <= MAX_GRAPH_LOGITS:
                output = functools.partial(
                    self._run_output_layer, self._hidden[:count], self._scales[:count]
                )
                self._output_graphs.insert(0, (count, _capture(output, pool)))

    def step(self, batch: Batch) -> Outputs:
        num_tokens = len(batch.token_ids)
        num_logits = len(batch.logit_scales)
        # Take the smallest graphs that the batch fits in.
        body = next((each for each in self._body_graphs if each[0].num_tokens >= num_tokens), None)
        output = next((run for count, run in self._output_graphs if count >= num_logits), None)
        if body is None or output is None:
            return self._step_without_graphs(batch)
        inputs, run_body = body
        inputs.fill(batch)
        run_body()
        return output() if num_logits else Outputs.empty(self._hidden)

    def _step_without_graphs(self, batch: Batch) -> Outputs:
        num_logits = len(batch.logit_scales)
        inputs = Inputs(len(batch.token_ids), num_logits, self.cache)
        inputs.fill(batch)
        hidden = self.model.forward(TritonOps(inputs, self.cache))
        if not num_logits:
            return Outputs.empty(hidden)
        wanted = hidden.index_select(0, inputs.logit_indices)
        return self._run_output_layer(wanted, inputs.logit_scales)

    def _run_body(self, inputs: Inputs) -> None:
        hidden = self.model.forward(TritonOps(inputs, self.cache))
        count = len(inputs.logit_scales)
        torch.index_select(hidden, 0, inputs.logit_indices, out=self._hidden[:count])
        self._scales[:count].copy_(inputs.logit_scales)

    def _run_output_layer(self, hidden: Tensor, scales: Tensor) -> Outputs:
        return Outputs(hidden, best_candidates(self.model.logits(hidden), scales))


def _capture(
    step: Callable[[], Result], pool: torch.cuda._POOL_HANDLE | None
) -> Callable[[], Result]:
    """Capture `step` in a CUDA graph, and return a function that replays it.

    Every replay overwrites and returns the same tensors. With no pool, nothing is captured.
    """
    if pool is None:
        return step
    step()  # This run lets Triton compile and cuBLAS allocate before the capture.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = step()

    def replay() -> Result:
        graph.replay()
        return result

    return replay
