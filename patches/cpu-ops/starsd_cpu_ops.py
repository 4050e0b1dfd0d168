"""The CPU kernels that vLLM's official wheel lacks, in plain torch. Not for production."""

from __future__ import annotations

import functools
import os
from importlib import metadata
from typing import TYPE_CHECKING, Any
from unittest import mock

if TYPE_CHECKING:
    from torch import Tensor

# torch drops a library's operators when the library is collected.
_libraries: list[Any] = []


def platform() -> str | None:
    """To 0.22, vLLM does not choose its CPU platform by VLLM_TARGET_DEVICE."""
    wanted = os.environ.get("STARSD_CPU_OPS") == "1" and _predates_triton_on_cpu()
    return "vllm.platforms.cpu.CpuPlatform" if wanted else None


def _predates_triton_on_cpu() -> bool:
    return metadata.version("vllm").startswith(("0.21.", "0.22."))


def register() -> None:
    """vLLM's plugin entry point. It does nothing unless env.sh was sourced."""
    if os.environ.get("STARSD_CPU_OPS") != "1" or _libraries:
        return
    import torch

    library = torch.library.Library("_C", "FRAGMENT")
    _libraries.append(library)
    operators: dict[str, Any] = {
        "init_cpu_memory_env(int[] nodes) -> ()": lambda nodes: None,
        "greedy_argmax(Tensor logits) -> Tensor": lambda logits: logits.argmax(-1).view(-1),
        "fused_gumbel_argmax(Tensor logits, Tensor seeds) -> Tensor": _sample,
        "cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()": _keep_likeliest,
        # DFlash calls these two itself, and not through a layer.
        "rms_norm(Tensor(a!) out, Tensor x, Tensor weight, float epsilon) -> ()": _normalize,
        "rotary_embedding(Tensor positions, Tensor(a!) x, Tensor? key, int head_size, "
        "Tensor cos_sin, bool is_neox) -> ()": _rotate,
    }
    # GPT-2's activation and its like look their kernels up, even when they use their torch forms.
    activations = {
        "gelu_new": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        "gelu_fast": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    }
    for name, activation in activations.items():
        operators[f"{name}(Tensor(a!) out, Tensor x) -> ()"] = functools.partial(_into, activation)
    for schema, function in operators.items():
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")

    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers import utils, vocab_parallel_embedding
    from vllm.utils import cpu_resource_utils as numa
    from vllm.v1.attention.backends.cpu_attn import ops
    from vllm.v1.sample.ops import topk_topp_sampler

    ops.cpu_attn_get_scheduler_metadata = lambda *args, **kwargs: None
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
    utils.dispatch_cpu_unquantized_gemm = _prepack
    vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _prepack
    # Its top-p kernel does not run in Triton's interpreter. This selects vLLM's torch version.
    topk_topp_sampler.HAS_TRITON = False
    # Data-parallel ranks may share a NUMA node.
    numa.get_worker_memory_nodes = lambda assigned: numa.get_memory_affinity()
    # Norms, activations and rotary embeddings all have a torch form beside their kernel.
    CustomOp.enabled = classmethod(lambda cls: False)
    if _predates_triton_on_cpu():
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        # It would swap the Triton kernels for compiled ones, which this wheel lacks.
        CPUModelRunner._postprocess_triton = lambda self: None
    _keep_requested_settings()
    if os.environ.get("STARSD_CPU_OPS_STEP_MS"):
        _verify_adaptively_without_graphs(_read_step_costs(os.environ["STARSD_CPU_OPS_STEP_MS"]))

    import triton.language as tl
    from triton.language.extra import libdevice

    # The interpreter has no libdevice, which the sampler needs for a head's sampled drafts.
    libdevice.log1p = lambda x: tl.log(x + 1)
    speed_up_interpreter()


def speed_up_interpreter() -> None:
    """Triton's spends half of its time on two things that change no result."""
    from triton.runtime import interpreter

    # It would work out whether each sum overflows, and then not look at the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    # It would patch the language anew for each call within a kernel, where once is enough.
    call = interpreter.InterpretedFunction.__call__
    called = set()

    def call_patched(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function)
        return call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_patched


def _keep_requested_settings() -> None:
    """The CPU platform overrides two settings that do work there, if the environment asks."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config.__func__

    def update_the_rest(platform: Any, config: Any) -> None:
        is_async = config.scheduler_config.async_scheduling
        update(platform, config)
        if os.environ.get("STARSD_CPU_OPS_ASYNC") == "1":
            config.scheduler_config.async_scheduling = is_async
        # An engine's three processes then share one import of vLLM, in time and in memory.
        if os.environ.get("STARSD_CPU_OPS_FORK") == "1":
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = classmethod(update_the_rest)


def _read_step_costs(text: str) -> list[tuple[int, float]]:
    """A step's milliseconds for each number of tokens, from a text such as `1=10,64=16`."""
    try:
        pairs = [pair.split("=") for pair in text.split(",")]
        return sorted((int(tokens), float(ms)) for tokens, ms in pairs)
    except ValueError:
        raise ValueError(
            f"STARSD_CPU_OPS_STEP_MS is {text!r}. Give TOKENS=MS pairs, such as 1=10,64=16."
        ) from None


def _verify_adaptively_without_graphs(step_costs: list[tuple[int, float]]) -> None:
    """Let adaptive verification run eagerly, with these costs in place of measured ones.

    vLLM demands full CUDA graphs, since it times them to fill its table of costs. Its budget, the
    trimming of the batch and the verification need no graph, and run here unchanged.
    """
    import vllm.v1.worker.cpu.shm  # noqa: F401  It must patch torch before the runner is imported.

    # isort: split
    import numpy as np
    from vllm.config import CUDAGraphMode, VllmConfig
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.spec_decode import adaptive_verification

    validate = VllmConfig._validate_adaptive_verification
    create = model_runner.maybe_create_adaptive_verification_manager

    def validate_the_rest(config: Any) -> None:
        with mock.patch.object(config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL):
            validate(config)

    def create_with_costs(**arguments: Any) -> Any:
        manager = create(**arguments)
        if manager is not None:
            # vLLM would round a step up to the next listed size, as a graph pads it.
            sizes = range(1, manager.req_states.max_num_batched_tokens + 1)
            stated = np.array(step_costs)
            ms = np.interp(sizes, stated[:, 0], stated[:, 1])
            manager.set_cost_curves([(1, 0.0)], list(zip(sizes, ms, strict=True)))
        return manager

    VllmConfig._validate_adaptive_verification = validate_the_rest
    model_runner.maybe_create_adaptive_verification_manager = create_with_costs
    model_runner.resolve_adaptive_cudagraph_mode = lambda mode, **_: mode
    adaptive_verification.get_varlen_cudagraph_unsupported_backend = lambda *_, **__: None


def _sample(logits: Tensor, seeds: Tensor) -> Tensor:
    import torch

    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([probs.multinomial(1, generator=generator) for probs, generator in rows])


def _keep_likeliest(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def _into(activation: Any, out: Tensor, x: Tensor) -> None:
    out.copy_(activation(x))


def _normalize(out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
    """A weight of two dimensions has a row for each of x's first."""
    weight = weight.view(*weight.shape[:-1], *[1] * (x.ndim - weight.ndim), -1)
    out.copy_(x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight)


def _rotate(
    positions: Tensor, x: Tensor, key: None, head_size: int, cos_sin: Tensor, is_neox: bool
) -> None:
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    sizes = (head_size, cos_sin.shape[1])
    x.copy_(RotaryEmbedding.forward_static(positions, x, key, *sizes, cos_sin, is_neox)[0])


def _store(
    key: Tensor,  # [tokens, kv_heads, head_size]
    value: Tensor,
    key_cache: Tensor,  # [blocks, kv_heads, block_size, head_size]
    value_cache: Tensor,
    slots: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    real = (slots >= 0).nonzero().flatten()
    blocks = slots[real] // key_cache.shape[2]
    offsets = slots[real] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[real]
    value_cache[blocks, :, offsets] = value[real]


def _attend(
    *,
    query: Tensor,  # [tokens, heads, head_size]
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    **features: Any,
) -> None:
    import torch

    window = features.get("sliding_window")
    if (
        features.get("softcap")
        or window not in (None, -1, (-1, -1))
        or any(features.get(name) is not None for name in ("alibi_slopes", "s_aux"))
    ):
        raise NotImplementedError("patches/cpu-ops has plain attention only")
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        first = starts[row]
        end = starts[row + 1]
        if first == end:
            continue
        blocks = block_table[row, : -(-length // key_cache.shape[2])]
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - first, length, dtype=torch.bool)
        if features.get("causal", True):  # a DFlash head's queries see each other
            mask = mask.tril(length - (end - first))
        heads = torch.nn.functional.scaled_dot_product_attention(
            query[None, first:end].transpose(1, 2), key, value, mask, scale=scale, enable_gqa=True
        )
        output[first:end] = heads[0].transpose(0, 1).reshape(output[first:end].shape)


def _prepack(layer: Any, remove_weight: bool) -> None:
    """Use oneDNN's packed layout, in which verifying a few tokens costs little more than one."""
    import torch

    weight = layer.weight
    packable = weight.ndim == 2 and weight.dtype == torch.float32 and not weight.is_meta
    reloads = os.environ.get("STARSD_CPU_OPS_RELOAD") == "1"  # which writes weights in place
    if reloads or not (packable and torch.backends.mkldnn.is_available()):
        layer.cpu_linear = torch.nn.functional.linear
        return
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 8)
    layer.cpu_linear = lambda x, _, bias: torch.ops.mkldnn._linear_pointwise(
        x, packed, bias, "none", [], ""
    )
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
