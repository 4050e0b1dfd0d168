"""Llama-like models in int8 on x86 CPUs, with the whole pass in C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from starsd_vllm.models.batch import Batch, Ints
from starsd_vllm.models.cache import Cache, CacheSize, Slab, host_zeros, kv_slab
from starsd_vllm.models.interface import NUM_TOP_TOKENS, Candidates
from starsd_vllm.models.kernels import native
from starsd_vllm.models.kernels.native import Packed, padded
from starsd_vllm.models.llama_weights import LlamaWeights, Projection
from starsd_vllm.models.runner import DeviceCandidates


def supports(weights: LlamaWeights) -> bool:
    """The kernels take heads and hidden states in whole vectors."""
    return weights.head_dim % 16 == 0 and weights.embedding.shape[1] % 16 == 0


class NativeRunner:
    cache: Cache

    def __init__(self, weights: LlamaWeights, isa: str, threads: int) -> None:
        self._library = native.build(isa)
        self._tensors: list[Tensor] = []  # that the C structs point to
        self._packed: list[Packed] = []
        self._embedding = weights.embedding.to(torch.bfloat16, copy=True)
        self._inv_freq = weights.inv_freq.double().numpy()
        self._rope_scale = weights.rope_scale
        slab = kv_slab(weights.num_kv_heads, weights.head_dim, torch.float16)
        self.slabs: Sequence[Slab] = [slab] * len(weights.layers)
        # One block in the order of use, so that prefetching runs on from each layer to the next.
        used = [p for w in weights.layers for p in (w.qkv, w.out, w.gate_up, w.down)]
        shapes = [part.weight.shape for p in [*used, weights.output] for part in p.parts]
        size = sum(padded(outputs) * padded(inputs) for outputs, inputs in shapes)
        self._unused = host_zeros((size,), torch.uint8)
        self._layers = (native.Layer * len(weights.layers))()
        for layer, source in zip(self._layers, weights.layers, strict=True):
            layer.qkv = self._pack(source.qkv)
            layer.out = self._pack(source.out)
            layer.gate_up = self._pack(source.gate_up, num_halves=2)
            layer.down = self._pack(source.down)
            layer.attention_norm = self._keep(source.attention_norm)
            layer.mlp_norm = self._keep(source.mlp_norm)
            layer.qk_norm = None if source.qk_norm is None else self._keep(source.qk_norm)
            layer.window = source.window
        self._model = native.Model(
            layers=self._layers,
            output=self._pack(weights.output, padding_bias=-1e30),
            final_norm=self._keep(weights.final_norm),
            num_layers=len(weights.layers),
            hidden_size=self._embedding.shape[1],
            num_heads=weights.num_heads,
            num_kv_heads=weights.num_kv_heads,
            head_dim=weights.head_dim,
            threads=threads,
            eps=weights.eps,
        )
        self._batch = native.Batch()
        self._scratch: dict[str, NDArray[Any]] = {}
        self._columns: dict[str, Ints] = {}  # that `_batch` points to

    def allocate(self, size: CacheSize) -> None:
        self.cache = Cache(self.slabs, size, torch.device("cpu"))
        self._model.cache = self.cache[0].data_ptr()  # the other layers follow it
        self._model.num_cells = size.num_cells

    def logits(self, batch: Batch) -> Tensor:
        logits = self._stage(batch)
        self._library.forward(self._model, self._batch)
        return torch.from_numpy(logits[:, : len(self._embedding)].copy())

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        ids, probs = self.launch(batch)
        hidden = self._buffer("hidden", len(ids), self._model.output.inputs)
        return DeviceCandidates(
            *map(torch.from_numpy, (hidden[:, : self._model.hidden_size], ids, probs))
        )

    def launch(self, batch: Batch) -> Candidates:
        self._stage(batch)
        self._library.forward(self._model, self._batch)
        ids = np.empty((len(batch.logit_scales), NUM_TOP_TOKENS), np.int32)
        probs = np.empty(ids.shape, np.float32)
        self._library.top_k(
            self._model,
            self._batch,
            batch.logit_scales.ctypes.data,
            NUM_TOP_TOKENS,
            ids.ctypes.data,
            probs.ctypes.data,
        )
        return Candidates(ids, probs)

    def repeat_linear_layers(self) -> None:
        """Run only the linear layers of the last pass again, for benchmarks."""
        self._library.linear_layers(self._model, self._batch)

    def _stage(self, batch: Batch) -> NDArray[np.float32]:
        """Point the C struct at `batch`, and return where its logits will be."""
        c = self._batch
        model = self._model
        layer = self._layers[0]
        num_tokens = c.num_tokens = len(batch.token_ids)
        c.num_logits = len(batch.logit_scales)
        spans = batch.spans
        self._columns = {
            "indices": batch.indices,
            "first_cells": batch.first_cells[spans],
            "forks": batch.forks[spans],
            "shifts": batch.shifts[spans],
            "session_starts": batch.session_starts,
            "logit_indices": batch.logit_indices,
        }
        for name, column in self._columns.items():
            assert column.dtype == np.int32
            assert column.flags.c_contiguous
            setattr(c, name, column.ctypes.data)
        c.num_sessions = len(self._columns["session_starts"]) - 1
        num_cells = int((batch.indices + self._columns["shifts"]).max()) + 1
        c.scores_width = num_cells + -num_cells % native.MAX_STRIDE

        hidden = self._buffer("hidden", num_tokens, model.output.inputs)
        embedded = self._embedding.index_select(0, torch.from_numpy(batch.token_ids))
        hidden[:, : model.hidden_size] = embedded.float().numpy()
        hidden[:, model.hidden_size :] = 0
        angles = batch.positions[:, None] * self._inv_freq
        self._buffer("cos", *angles.shape)[:] = np.cos(angles) * self._rope_scale
        self._buffer("sin", *angles.shape)[:] = np.sin(angles) * self._rope_scale

        widest = max(layer.qkv.outputs, layer.gate_up.outputs, model.output.inputs)
        self._buffer("projected", num_tokens, widest)
        self._buffer("groups", num_tokens, widest // native.GROUP * native.GROUP_BYTES // 4)
        self._buffer("attended", num_tokens, layer.out.inputs)
        self._buffer("scores", model.threads * native.QUERIES, c.scores_width)
        return self._buffer("logits", c.num_logits, model.output.outputs)

    def _buffer(self, name: str, rows: int, columns: int) -> NDArray[np.float32]:
        """The scratch space of that name. It starts as zeros, and only grows."""
        buffer = self._scratch.get(name)
        if buffer is None or len(buffer) < rows * columns:
            buffer = self._scratch[name] = torch.zeros(rows * columns).numpy()  # 64-byte aligned
            setattr(self._batch, name, buffer.ctypes.data)
        return buffer[: rows * columns].reshape(rows, columns)

    def _keep(self, tensor: Tensor) -> int:
        self._tensors.append(tensor.to(torch.float32, copy=True).contiguous())
        return self._tensors[-1].data_ptr()

    def _pack(
        self, projection: Projection, num_halves: int = 1, padding_bias: float = 0
    ) -> native.Linear:
        halves = projection.weight.unflatten(0, (num_halves, -1))
        packed = Packed(halves, projection.bias, self._unused, padding_bias)
        self._packed.append(packed)
        self._unused = self._unused[len(packed.values) :]
        return packed.struct
