"""Any `transformers` causal LM, run on packed tokens through its attention interface."""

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

_UNSUPPORTED = {
    "softcap": "soft-capped attention",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
}


class TransformersModel:
    """Raises NotImplementedError for a model whose attention we cannot stand in for."""

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, quantize: Quantize | None = None
    ) -> None:
        config = model.config.get_text_config()
        layer_types = set(getattr(config, "layer_types", None) or ())
        if others := layer_types - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"it has layers of type {', '.join(sorted(others))}")
        if not model.is_backend_compatible():
            raise NotImplementedError("it does not use transformers' attention interface")
        AttentionInterface.register("starsd", _attention)
        self.device = device
        # Modules of our own around the same weights, so that the caller's model stays as it is.
        self._model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        if quantize:
            _replace_linears(self._model, quantize)
        elif device.type != "cpu":
            self._model = copy.deepcopy(self._model).to(device)
        self._model.set_attn_implementation("starsd")
        slabs = []
        windows = set()

        def record(_: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
            if k.shape != v.shape:
                raise NotImplementedError("its keys and values have different shapes")
            slabs.append(kv_slab(k.shape[1], k.shape[2], dtype))
            windows.add(window)
            return torch.zeros_like(q)

        # The layers run on every token. The rest of the model runs later, on a few of their rows.
        decoder = self._model.get_decoder()
        self._layers = decoder.forward
        with torch.no_grad():
            first = torch.zeros(1, dtype=torch.long, device=device)
            self._output = self._run_layers(first, first, record)
        decoder.forward = lambda *_, **__: self._output
        has_window = getattr(config, "sliding_window", None) and layer_types != {"full_attention"}
        if has_window and not any(windows):
            raise NotImplementedError("it applies its sliding window through a mask")
        self.slabs: Sequence[Slab] = slabs

    def forward(self, ops: Ops) -> Tensor:
        output = self._run_layers(ops.token_ids.long(), ops.positions.long(), attend_with(ops))
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        self._output.last_hidden_state = hidden[None]
        unread = hidden.new_zeros((1, len(hidden)), dtype=torch.long)
        logits: Tensor = self._model(input_ids=unread, use_cache=False).logits[0]
        return logits

    def _run_layers(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Any:
        return self._layers(
            input_ids=token_ids[None],
            position_ids=positions[None],
            use_cache=False,
            starsd=(attend, itertools.count()),
        )


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **features: Any,
) -> tuple[Tensor, None]:
    for name, description in _UNSUPPORTED.items():
        if features.get(name) is not None:
            raise NotImplementedError(f"it uses {description}")
    attend, layers = features["starsd"]
    q, k, v = (heads[0].transpose(0, 1) for heads in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(next(layers), q, k, v, scale, sliding_window or 0)[None], None


def _replace_linears(model: torch.nn.Module, quantize: Quantize) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (torch.nn.Linear, Conv1D):
                layer: Any = child
                weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
                setattr(parent, name, quantize(weight.detach().contiguous(), layer.bias))
