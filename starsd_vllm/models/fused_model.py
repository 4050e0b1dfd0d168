"""Our own forward pass for the model families that we know, built from a `transformers` model.

It runs fewer operations than the model's own code. Projections that read the same input are stacked
into one matrix product, and all that lies between the products goes through `Ops`, which fuses it.

A `FusedModel` is a list of decoder layers. Each has a *mixer*, which is the part that looks at
other tokens (`SelfAttention`, `ShortConvolution` or `GatedDelta`), and then a `FeedForward`. Every
class here is constructed from its counterpart in `transformers`. One class serves several families,
so it finds out what to do from the attributes that its counterpart has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from starsd_vllm.models import llama_weights
from starsd_vllm.models.batch import MAX_LOOKBACK, STATES_PER_SLOT
from starsd_vllm.models.cache import Slab, kv_slab, ring_slab
from starsd_vllm.models.kernels.int8 import Quantize
from starsd_vllm.models.llama_weights import Projection, sliding_window_of
from starsd_vllm.models.ops import ACTIVATIONS, Attention, Convolution, DeltaRule, Norm, Ops, Rotary

FAMILIES = (*llama_weights.FAMILIES, "gemma3_text", "gemma4_text", "lfm2", "qwen3_5_text")
# The checkpoints of these families store a norm's weights minus one.
_ZERO_CENTRED_NORMS = ("gemma3_text", "qwen3_5_text")

Linear = Callable[[Tensor], Tensor]


def can_fuse(config: Any) -> bool:
    """Return whether `FusedModel` can run a model that has this text config."""
    return (
        config.model_type in FAMILIES
        and _activation(config) in ACTIVATIONS
        and llama_weights.has_static_rope(config)
        and not getattr(config, "enable_moe_block", False)
    )


class FusedModel:
    """A `TorchModel` made from a `transformers` causal LM, or from a multimodal one's text part."""

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, quantize: Quantize | None = None
    ) -> None:
        config = model.config.get_text_config()
        decoder = model.get_decoder()
        loader = Loader(config, device, dtype, quantize)

        # `rotary_emb` has either one set of frequencies, or one for each type of layer. In the
        # second case its attributes begin with the type, as in `sliding_attention_inv_freq`.
        @functools.cache
        def rotary(prefix: str) -> Rotary:
            inv_freq = getattr(decoder.rotary_emb, f"{prefix}inv_freq").float()
            scale = getattr(decoder.rotary_emb, f"{prefix}attention_scaling")
            return Rotary(inv_freq, scale, device)

        has_one_rotary = hasattr(decoder.rotary_emb, "inv_freq")
        self._layers = []
        for index, layer in enumerate(decoder.layers):
            prefix = "" if has_one_rotary else f"{config.layer_types[index]}_"
            self._layers.append(DecoderLayer(layer, functools.partial(rotary, prefix), loader))
        # Each layer's input norm, and then the final norm.
        self._norms = [layer.input_norm for layer in self._layers]
        self._norms.append(loader.norm(_first_attr(decoder, "norm", "embedding_norm")))

        self._embedding = loader.copy(decoder.embed_tokens.weight)
        self._embedding_scale = float(getattr(decoder.embed_tokens, "embed_scale", 1))
        self._per_layer_embeddings = None
        if hasattr(decoder, "embed_tokens_per_layer"):
            self._per_layer_embeddings = PerLayerEmbeddings(decoder, loader)

        lm_head = model.get_output_embeddings()
        is_tied = lm_head.weight is decoder.embed_tokens.weight
        self._lm_head: Linear
        if is_tied and not quantize:
            self._lm_head = functools.partial(linear, weight=self._embedding)
        else:
            self._lm_head = loader.linear(lm_head)
        self._soft_cap = getattr(config, "final_logit_softcapping", None)
        self.device = device
        self.slabs: Sequence[Slab] = loader.slabs

    def forward(self, ops: Ops) -> Tensor:
        residual = self._embedding.index_select(0, ops.token_ids)  # [num_tokens, hidden_size]
        if self._embedding_scale != 1:
            residual *= self._embedding_scale
        per_layer = None
        if self._per_layer_embeddings:
            per_layer = self._per_layer_embeddings(residual, ops)
        normed = ops.norm(residual, self._norms[0])
        for index, layer in enumerate(self._layers):
            embedding = None if per_layer is None else per_layer[:, index]
            residual, normed = layer(residual, normed, embedding, self._norms[index + 1], ops)
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        if self._soft_cap:
            return self._lm_head(hidden / self._soft_cap).tanh_().mul_(self._soft_cap)
        return self._lm_head(hidden)


class DecoderLayer:
    """A mixer and an MLP, each of which adds its output to the residual stream."""

    def __init__(self, layer: Any, rotary: Callable[[], Rotary], loader: Loader) -> None:
        """`rotary` is called only if the layer has attention, since other layers may have none."""
        self._mixer: Callable[[Tensor, Ops], Tensor]
        if hasattr(layer, "linear_attn"):
            self._mixer = GatedDelta(layer.linear_attn, loader)
        elif hasattr(layer, "conv"):
            self._mixer = ShortConvolution(layer.conv, loader)
        else:
            self._mixer = SelfAttention(layer.self_attn, rotary(), loader)
        self._activation = _activation(loader.config)
        self._mlp = FeedForward(_first_attr(layer, "mlp", "feed_forward"), self._activation, loader)
        self.input_norm = loader.norm(_first_attr(layer, "input_layernorm", "operator_norm"))
        self._mlp_norm = loader.norm(
            _first_attr(layer, "pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm")
        )
        # Gemma also norms the outputs of the mixer and of the MLP.
        self._mixer_output_norm = None
        self._mlp_output_norm = None
        if hasattr(layer, "post_feedforward_layernorm"):
            self._mixer_output_norm = loader.norm(layer.post_attention_layernorm)
            self._mlp_output_norm = loader.norm(layer.post_feedforward_layernorm)
        # Gemma 4 has a third part, which adds the token's embedding for this layer.
        if hasattr(layer, "per_layer_projection"):
            self._embedding_gate = loader.linear(layer.per_layer_input_gate)
            self._embedding_proj = loader.linear(layer.per_layer_projection)
            self._embedding_output_norm = loader.norm(layer.post_per_layer_input_norm)
        self._scale = float(getattr(layer, "layer_scalar", 1))

    def __call__(
        self,
        residual: Tensor,  # [num_tokens, hidden_size]
        normed: Tensor,  # `residual` after `input_norm`
        embedding: Tensor | None,  # [num_tokens, width]: this layer's part of `PerLayerEmbeddings`
        next_norm: Norm,
        ops: Ops,
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual stream, and the same after `next_norm`.

        A layer applies the next layer's input norm, so that the norm is fused with the last sum.
        """
        output = self._mixer(normed, ops)
        residual, normed = ops.add_norm(
            residual, output, before=self._mixer_output_norm, scale=1, after=self._mlp_norm
        )
        output = self._mlp(normed, ops)
        output_norm = self._mlp_output_norm
        if embedding is not None:
            residual, _ = ops.add_norm(residual, output, before=output_norm, scale=1, after=None)
            gate = self._embedding_gate(residual)
            output = self._embedding_proj(ops.gated(self._activation, gate, embedding))
            output_norm = self._embedding_output_norm
        return ops.add_norm(
            residual, output, before=output_norm, scale=self._scale, after=next_norm
        )


class SelfAttention:
    """An attention layer. One product gives its queries, keys, values and any output gates."""

    def __init__(self, module: Any, rotary: Rotary, loader: Loader) -> None:
        num_heads = loader.config.num_attention_heads
        head_dim = module.head_dim
        sliding_window = sliding_window_of(module)
        projections = [module.q_proj]
        # Each norm, or None if the family lacks it, with the number of heads that it applies to.
        norms = [(_first_attr(module, "q_norm", "q_layernorm"), num_heads)]
        # Gemma 4's later layers have no keys and values. They read those of the last earlier layer
        # that has the same sliding window.
        if not getattr(module, "is_kv_shared_layer", False):
            num_kv_heads = module.k_proj.out_features // head_dim
            slab = loader.add_slab(kv_slab(num_kv_heads, head_dim, loader.dtype))
            loader.last_kv_slabs[sliding_window] = slab
            # A Gemma 4 layer may use one projection for its keys and for its values.
            projections += [module.k_proj, module.v_proj or module.k_proj]
            norms.append((_first_attr(module, "k_norm", "k_layernorm"), num_kv_heads))
        weights = [loader.norm(norm).weight.expand(count, -1) for norm, count in norms if norm]
        if hasattr(module, "v_norm"):  # Gemma 4 norms its values too, without a weight.
            weights.append(torch.ones_like(weights[-1]))
        self._layer = Attention(
            slab=loader.last_kv_slabs[sliding_window],
            num_heads=num_heads,
            scale=module.scaling,
            sliding_window=sliding_window,
            norm=Norm(torch.cat(weights), loader.eps) if weights else None,
            rotary=rotary,
        )

        # In Qwen3.5's q_proj, each head's query is followed by a gate for that head's output. The
        # stacked rows are reordered so that all gates come last. Other families have no such rows.
        rows = torch.arange(sum(projection.out_features for projection in projections))
        q_proj_rows, kv_rows = rows.tensor_split((module.q_proj.out_features,))
        rows_by_head = q_proj_rows.view(num_heads, -1)
        query_rows = rows_by_head[:, :head_dim].flatten()
        gate_rows = rows_by_head[:, head_dim:].flatten()
        order = torch.cat((query_rows, kv_rows, gate_rows))
        self._qkv_width = len(query_rows) + len(kv_rows)
        self._head_dim = head_dim
        self._in_proj = loader.linear(*projections, order=order)
        self._out_proj = loader.linear(_first_attr(module, "o_proj", "out_proj"))

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        qkv, gates = self._in_proj(x).tensor_split((self._qkv_width,), 1)
        heads = qkv.unflatten(1, (-1, self._head_dim))
        attended = ops.attend(heads, self._layer).flatten(1)  # [num_tokens, num_heads * head_dim]
        if gates.numel():
            attended = ops.gated("sigmoid", gates, attended)
        return self._out_proj(attended)


class ShortConvolution:
    """LFM2's mixer: a convolution over the last few tokens, with a gate before and one after."""

    def __init__(self, module: Any, loader: Loader) -> None:
        self._in_proj = loader.linear(module.in_proj)
        self._out_proj = loader.linear(module.out_proj)
        self._layer = loader.convolution(module.conv, "identity")

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        in_gate, out_gate, x = self._in_proj(x).chunk(3, 1)  # each [num_tokens, hidden_size]
        convolved = ops.convolve(ops.gated("identity", in_gate, x), self._layer)
        return self._out_proj(ops.gated("identity", out_gate, convolved))


class GatedDelta:
    """Qwen3.5's linear attention: a convolution, the gated delta rule, and a gated norm."""

    def __init__(self, module: Any, loader: Loader) -> None:
        # These give the queries, keys and values, the output gate, and the write and decay gates.
        self._in_proj = loader.linear(
            module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
        )
        self._out_proj = loader.linear(module.out_proj)
        gates_width = 2 * module.num_v_heads
        self._split_sizes = [module.conv_dim, module.value_dim, gates_width]
        self._convolution = loader.convolution(module.conv1d, module.activation)
        # The module's `key_dim` and `value_dim` are for all heads together.
        ring_width = module.key_dim + module.value_dim + gates_width
        state_shape = (STATES_PER_SLOT, module.num_v_heads, module.head_k_dim, module.head_v_dim)
        states = Slab(depth=1, shape=state_shape, dtype=torch.float32, per_ring=True)
        self._layer = DeltaRule(
            inputs_slab=loader.add_slab(ring_slab(ring_width, loader.dtype)),
            state_slab=loader.add_slab(states),
            num_key_heads=module.num_k_heads,
            rates=loader.copy(module.A_log, torch.float32).exp(),
            biases=loader.copy(module.dt_bias, torch.float32),
        )
        # Unlike the family's other norms, this one's weights are stored as they are used.
        self._norm = Norm(loader.copy(module.norm.weight, torch.float32), loader.eps)

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        qkv, out_gate, gates = self._in_proj(x).split(self._split_sizes, 1)
        qkv = ops.convolve(qkv, self._convolution)
        heads = ops.delta_rule(qkv, gates, self._layer)  # [num_tokens, num_heads, value_dim]
        normed = ops.norm(heads, self._norm).flatten(1)
        return self._out_proj(ops.gated("silu", out_gate, normed))


class FeedForward:
    """A gated MLP."""

    def __init__(self, module: Any, activation: str, loader: Loader) -> None:
        gate = _first_attr(module, "gate_proj", "w1")
        up = _first_attr(module, "up_proj", "w3")
        self._gate_up_proj = loader.linear(gate, up)
        self._activation = activation
        self._down_proj = loader.linear(_first_attr(module, "down_proj", "w2"))

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        gate, up = self._gate_up_proj(x).chunk(2, 1)  # each [num_tokens, intermediate_size]
        return self._down_proj(ops.gated(self._activation, gate, up))


class PerLayerEmbeddings:
    """Gemma 4's further embeddings of a token, of which each layer reads its own."""

    def __init__(self, decoder: Any, loader: Loader) -> None:
        table = decoder.embed_tokens_per_layer
        # On a CPU the table is not copied, as it is half of the model and most of it is never read.
        self._table = table.weight.detach().to(loader.device, loader.dtype)
        self._table_scale = float(table.embed_scale) * decoder.per_layer_input_scale
        self._proj = loader.linear(decoder.per_layer_model_projection)
        # The model scales the projection before this norm and after it. The first scale is folded
        # into the norm's epsilon, and the second into its weight.
        norm = loader.norm(decoder.per_layer_projection_norm)
        eps = norm.eps / decoder.per_layer_model_projection_scale**2
        self._norm = Norm(norm.weight * decoder.per_layer_input_scale, eps)

    def __call__(self, embedded: Tensor, ops: Ops) -> Tensor:
        """Turn [num_tokens, hidden_size] into [num_tokens, num_layers, width]."""
        projected = self._proj(embedded).unflatten(1, (-1, len(self._norm.weight)))
        looked_up = self._table.index_select(0, ops.token_ids).view(projected.shape)
        return ops.norm(projected, self._norm).add_(looked_up, alpha=self._table_scale)


class Loader:
    """Copies a model's weights to the device, and lists the slabs that its layers need."""

    def __init__(
        self, config: Any, device: torch.device, dtype: torch.dtype, quantize: Quantize | None
    ) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self._quantize = quantize
        self.eps: float = _first_attr(config, "rms_norm_eps", "norm_eps")
        self.slabs: list[Slab] = []
        # For each length of sliding window, the slab of the latest layer that has that length.
        self.last_kv_slabs: dict[int, int] = {}

    def add_slab(self, slab: Slab) -> int:
        """Add a slab to the list, and return its number."""
        self.slabs.append(slab)
        return len(self.slabs) - 1

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a contiguous copy on the device, by default in the model's dtype."""
        return tensor.detach().to(self.device, dtype or self.dtype, copy=True).contiguous()

    def linear(self, *modules: Any, order: Tensor | slice = slice(None)) -> Linear:
        """Stack linear layers that read the same input. `order` rearranges the stacked outputs."""
        stacked = Projection(list(modules))
        weight = stacked.weight[order]
        bias = stacked.bias
        if bias is not None:
            bias = self.copy(bias[order])
        if self._quantize:
            return self._quantize(weight, bias).forward
        return functools.partial(linear, weight=weight.to(self.device, self.dtype), bias=bias)

    def norm(self, module: Any) -> Norm:
        offset = 1 if self.config.model_type in _ZERO_CENTRED_NORMS else 0
        return Norm(self.copy(module.weight, torch.float32) + offset, self.eps)

    def convolution(self, module: Any, activation: str) -> Convolution:
        # torch's weight is [width, 1, num_taps], with the current token's tap last.
        weight = self.copy(module.weight[:, 0].flip(1).T)
        num_taps, width = weight.shape
        if num_taps > 1 + MAX_LOOKBACK:
            raise NotImplementedError(f"its convolutions span more than {1 + MAX_LOOKBACK} tokens")
        slab = self.add_slab(ring_slab(width, self.dtype))
        bias = None if module.bias is None else self.copy(module.bias)
        return Convolution(slab, weight, bias, activation)


def _activation(config: Any) -> str:
    return str(_first_attr(config, "hidden_activation", "hidden_act") or "silu")


def _first_attr(module: Any, *names: str) -> Any:
    """Return the first of these attributes that exists, or None. Families differ in names."""
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)
