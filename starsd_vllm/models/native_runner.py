"""Runs Llama-like models in int8 on x86 CPUs, with the whole pass in C.

The pass is `kernels/llama.c`, which allocates nothing. This module owns all of its memory: the
packed weights, the cache and the scratch buffers. C sees only their addresses, so the runner must
hold a reference to everything that a struct points to.
"""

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
from starsd_vllm.models.kernels.native import PackedLinear, padded
from starsd_vllm.models.llama_weights import LlamaWeights, Projection
from starsd_vllm.models.runner import DeviceCandidates


def supports(weights: LlamaWeights) -> bool:
    """Return whether heads and hidden states fill whole vectors of 16, as the kernels require."""
    return weights.head_dim % 16 == 0 and weights.embedding.shape[1] % 16 == 0


def _packed_bytes(weights: LlamaWeights) -> int:
    """Return enough bytes for the int8 weights of all linear layers, with their padding."""
    projections = [weights.output]
    for layer in weights.layers:
        projections += [layer.qkv, layer.out, layer.gate_up, layer.down]
    shapes = [part.weight.shape for projection in projections for part in projection.parts]
    return sum(padded(num_outputs) * padded(num_inputs) for num_outputs, num_inputs in shapes)


class NativeRunner:
    """A `Runner` whose passes have ended when they return. `isa` is "avx2" or "avx512"."""

    cache: Cache

    def __init__(self, weights: LlamaWeights, isa: str, threads: int) -> None:
        self._library = native.build(isa)
        # These two lists keep alive the weights that the C structs point to.
        self._norm_weights: list[Tensor] = []
        self._packed: list[PackedLinear] = []
        self._embedding = weights.embedding.to(torch.bfloat16, copy=True)
        self._inv_freq = weights.inv_freq.double().numpy()
        self._rope_scale = weights.rope_scale
        slab = kv_slab(weights.num_kv_heads, weights.head_dim, torch.float16)
        self.slabs: Sequence[Slab] = [slab] * len(weights.layers)

        # All int8 weights lie in one allocation, in the order of their use, so that prefetching
        # runs on from each linear layer into the next.
        self._free_space = host_zeros((_packed_bytes(weights),), torch.uint8)
        self._layers = (native.Layer * len(weights.layers))()
        for layer, source in zip(self._layers, weights.layers, strict=True):
            layer.qkv = self._pack(source.qkv)
            layer.out = self._pack(source.out)
            layer.gate_up = self._pack(source.gate_up, num_sections=2)
            layer.down = self._pack(source.down)
            layer.attention_norm = self._copy_norm(source.attention_norm)
            layer.mlp_norm = self._copy_norm(source.mlp_norm)
            layer.qk_norm = None if source.qk_norm is None else self._copy_norm(source.qk_norm)
            layer.sliding_window = source.sliding_window
        self._model = native.Model(
            layers=self._layers,
            # The outputs that pad the vocabulary get a logit so low that they never count.
            output=self._pack(weights.output, padding_bias=-1e30),
            final_norm=self._copy_norm(weights.final_norm),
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
        self._int_arrays: dict[str, Ints] = {}  # keeps alive what `_batch` points to

    def allocate(self, size: CacheSize) -> None:
        self.cache = Cache(self.slabs, size, torch.device("cpu"))
        self._model.cache = self.cache[0].data_ptr()  # The other layers' slabs follow this one.
        self._model.num_cells = size.num_cells

    def logits(self, batch: Batch) -> Tensor:
        logits = self._stage(batch)
        self._library.forward(self._model, self._batch)
        return torch.from_numpy(logits[:, : len(self._embedding)].copy())

    def launch_on_device(self, batch: Batch) -> DeviceCandidates:
        ids, probs = self.launch(batch)
        # The pass has left the output layer's input in the first rows of this buffer.
        hidden = self._buffer("hidden", len(ids), self._model.output.inputs)
        return DeviceCandidates(
            hidden=torch.from_numpy(hidden[:, : self._model.hidden_size]),
            ids=torch.from_numpy(ids),
            probs=torch.from_numpy(probs),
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
        """Fill in the C `Batch` for a pass, and return the buffer that will hold its logits.

        llama.c describes each buffer. The logits are [num_logits, padded vocab_size].
        """
        c_batch = self._batch
        model = self._model
        layer = self._layers[0]
        num_tokens = len(batch.token_ids)
        c_batch.num_tokens = num_tokens
        c_batch.num_logits = len(batch.logit_scales)
        spans = batch.spans
        self._int_arrays = {
            "indices": batch.indices,
            "first_cells": batch.first_cells[spans],
            "forks": batch.forks[spans],
            "shifts": batch.shifts[spans],
            "session_starts": batch.session_starts,
            "logit_indices": batch.logit_indices,
        }
        for name, array in self._int_arrays.items():
            assert array.dtype == np.int32
            assert array.flags.c_contiguous
            setattr(c_batch, name, array.ctypes.data)
        c_batch.num_sessions = len(self._int_arrays["session_starts"]) - 1
        # A row of attention scores reaches the furthest cell that any token has within its slot.
        num_cells = int((batch.indices + self._int_arrays["shifts"]).max()) + 1
        c_batch.scores_width = num_cells + -num_cells % native.MAX_STRIDE

        hidden = self._buffer("hidden", num_tokens, model.output.inputs)
        embedded = self._embedding.index_select(0, torch.from_numpy(batch.token_ids))
        hidden[:, : model.hidden_size] = embedded.float().numpy()
        hidden[:, model.hidden_size :] = 0
        angles = batch.positions[:, None] * self._inv_freq  # [num_tokens, head_dim / 2]
        num_pairs = len(self._inv_freq)
        self._buffer("cos", num_tokens, num_pairs)[:] = np.cos(angles) * self._rope_scale
        self._buffer("sin", num_tokens, num_pairs)[:] = np.sin(angles) * self._rope_scale

        widest = max(layer.qkv.outputs, layer.gate_up.outputs, model.output.inputs)
        self._buffer("projected", num_tokens, widest)
        self._buffer("groups", num_tokens, widest // native.GROUP * native.FLOATS_PER_GROUP)
        self._buffer("attended", num_tokens, layer.out.inputs)
        self._buffer("scores", model.threads * native.QUERIES, c_batch.scores_width)
        return self._buffer("logits", c_batch.num_logits, model.output.outputs)

    def _buffer(self, name: str, rows: int, columns: int) -> NDArray[np.float32]:
        """Return the buffer that this field of the C `Batch` points to, as [rows, columns].

        A buffer that is too small is replaced by a larger one of zeros. Buffers never shrink.
        """
        buffer = self._scratch.get(name)
        if buffer is None or len(buffer) < rows * columns:
            buffer = torch.zeros(rows * columns).numpy()  # torch aligns its memory to 64 bytes.
            self._scratch[name] = buffer
            setattr(self._batch, name, buffer.ctypes.data)
        return buffer[: rows * columns].reshape(rows, columns)

    def _copy_norm(self, tensor: Tensor) -> int:
        """Copy a norm's weight in float32, and return the copy's address."""
        self._norm_weights.append(tensor.to(torch.float32, copy=True).contiguous())
        return self._norm_weights[-1].data_ptr()

    def _pack(
        self, projection: Projection, num_sections: int = 1, padding_bias: float = 0
    ) -> native.Linear:
        """Quantize a projection into the free space. `PackedLinear` explains the arguments."""
        sections = projection.weight.unflatten(0, (num_sections, -1))
        packed = PackedLinear(sections, projection.bias, self._free_space, padding_bias)
        self._packed.append(packed)
        self._free_space = self._free_space[len(packed.values) :]
        return packed.struct
