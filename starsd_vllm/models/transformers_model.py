"""Any `transformers` causal LM, run on packed tokens through its attention interface."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from starsd_vllm.models.inputs import Inputs
from starsd_vllm.models.kernels.int8 import int8_linear
from starsd_vllm.models.runner import KVShape
from starsd_vllm.models.torch_runner import Attend

_UNSUPPORTED = {
    "softcap": "soft-capped attention",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
}


class TransformersModel:
    """Raises NotImplementedError for a model whose attention we cannot stand in for."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, *, int8: bool) -> None:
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
        if int8:
            _quantize(self._model)
        elif device.type != "cpu":
            self._model = copy.deepcopy(self._model).to(device)
        self._model.set_attn_implementation("starsd")
        self._hidden: list[Tensor] = []
        keep = self._hidden.extend
        self._model.get_output_embeddings().register_forward_pre_hook(lambda _, args: keep(args))

        shapes, windows = [], set()

        def record(_: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
            shapes.append((k.shape[1:], v.shape[1:]))
            windows.add(window)
            return q.new_zeros((*q.shape[:2], v.shape[2]))

        with torch.no_grad():
            self.forward(Inputs(1, 1, torch.zeros(0, device=device)), record)
        if len({shape for pair in shapes for shape in pair}) != 1:
            raise NotImplementedError("its layers' keys and values do not all have one shape")
        has_window = getattr(config, "sliding_window", None) and layer_types != {"full_attention"}
        if has_window and not any(windows):
            raise NotImplementedError("it applies its sliding window through a mask")
        num_kv_heads, head_dim = shapes[0][0]
        self.kv_shape = KVShape(len(shapes), num_kv_heads, head_dim, dtype)

    def forward(self, inputs: Inputs, attend: Attend) -> tuple[Tensor, Tensor]:
        output = self._model(
            input_ids=inputs.token_ids[None].long(),
            position_ids=inputs.positions[None].long(),
            logits_to_keep=inputs.logit_indices.long(),
            use_cache=False,
            starsd=(attend, itertools.count()),
        )
        return self._hidden.pop()[0], output.logits[0]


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


def _quantize(model: torch.nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (torch.nn.Linear, Conv1D):
                layer: Any = child
                weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
                setattr(parent, name, int8_linear(weight.detach().contiguous(), layer.bias))
