"""Runs a `transformers` causal LM's own code, with our attention in place of its own.

This is the path for families that `fused_model.py` does not know. The model sees a pass's packed
tokens as one sequence with the batch's positions. Attention is the only part that looks at other
tokens, so it alone has to know better, and `transformers`' `AttentionInterface` lets us replace it.

A pass runs the layers on every token, and the output layer only on a few. But a model may do more
around its output layer, such as scale its logits, and only its own `forward` knows what. So the
decoder is called directly for the layers. For the logits the whole model is called, with the
decoder's `forward` replaced by a stub that returns the chosen hidden states.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from starsd_vllm.models.cache import Slab, kv_slab
from starsd_vllm.models.kernels.int8 import Quantize
from starsd_vllm.models.ops import Attend, Ops, attend_with

# The arguments of an attention function that ask for something that ours cannot do.
_UNSUPPORTED = {
    "softcap": "soft-capped attention",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
}


class TransformersModel:
    """A `TorchModel` that wraps a `transformers` causal LM.

    The constructor raises NotImplementedError if our attention cannot replace the model's.
    """

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, quantize: Quantize | None = None
    ) -> None:
        config = model.config.get_text_config()
        layer_types = set(getattr(config, "layer_types", None) or ())
        other_types = layer_types - {"full_attention", "sliding_attention"}
        if other_types:
            raise NotImplementedError(f"it has layers of type {', '.join(sorted(other_types))}")
        if not model.is_backend_compatible():
            raise NotImplementedError("it does not use transformers' attention interface")
        AttentionInterface.register("starsd", _attention)
        self.device = device
        # Copy the modules and share the weights, so that the caller's model stays as it is.
        shared_weights = {id(weight): weight for weight in model.parameters()}
        self._model = copy.deepcopy(model, memo=shared_weights)
        if quantize:
            _replace_linears(self._model, quantize)
        elif device.type != "cpu":
            self._model = copy.deepcopy(self._model).to(device)
        self._model.set_attn_implementation("starsd")

        # A trial pass over one token shows what each layer stores, and its sliding window.
        slabs = []
        sliding_windows = set()

        def record(_: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
            if k.shape != v.shape:
                raise NotImplementedError("its keys and values have different shapes")
            slabs.append(kv_slab(num_heads=k.shape[1], head_dim=k.shape[2], dtype=dtype))
            sliding_windows.add(window)
            return torch.zeros_like(q)

        decoder = self._model.get_decoder()
        self._decoder_forward = decoder.forward
        with torch.no_grad():
            zero = torch.zeros(1, dtype=torch.long, device=device)
            self._stub_output = self._run_layers(token_ids=zero, positions=zero, attend=record)
        decoder.forward = lambda *_, **__: self._stub_output
        has_window = getattr(config, "sliding_window", None) and layer_types != {"full_attention"}
        if has_window and not any(sliding_windows):
            raise NotImplementedError("it applies its sliding window through a mask")
        self.slabs: Sequence[Slab] = slabs

    def forward(self, ops: Ops) -> Tensor:
        output = self._run_layers(ops.token_ids.long(), ops.positions.long(), attend_with(ops))
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        self._stub_output.last_hidden_state = hidden[None]
        # The stub ignores these ids.
        dummy_ids = hidden.new_zeros((1, len(hidden)), dtype=torch.long)
        logits: Tensor = self._model(input_ids=dummy_ids, use_cache=False).logits[0]
        return logits

    def _run_layers(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Any:
        return self._decoder_forward(
            input_ids=token_ids[None],
            position_ids=positions[None],
            use_cache=False,
            # `transformers` passes this on to `_attention`, which numbers the layers as they run.
            starsd=(attend, itertools.count()),
        )


def _attention(
    module: Any,
    query: Tensor,  # [1, num_heads, num_tokens, head_dim]
    key: Tensor,  # [1, num_kv_heads, num_tokens, head_dim]
    value: Tensor,  # [1, num_kv_heads, num_tokens, head_dim]
    attention_mask: Tensor | None,  # unused, since the batch decides what each token sees
    scaling: float | None = None,
    sliding_window: int | None = None,
    **features: Any,
) -> tuple[Tensor, None]:
    """Attend for `transformers`, and return [1, num_tokens, num_heads, head_dim] and no weights."""
    for name, description in _UNSUPPORTED.items():
        if features.get(name) is not None:
            raise NotImplementedError(f"it uses {description}")
    attend, layer_numbers = features["starsd"]
    q, k, v = (heads[0].transpose(0, 1) for heads in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    output = attend(next(layer_numbers), q, k, v, scale, sliding_window or 0)
    return output[None], None


def _replace_linears(model: torch.nn.Module, quantize: Quantize) -> None:
    """Quantize every linear layer. GPT-2's `Conv1D` is one too, with a transposed weight."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (torch.nn.Linear, Conv1D):
                layer: Any = child
                weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
                setattr(parent, name, quantize(weight.detach().contiguous(), layer.bias))
