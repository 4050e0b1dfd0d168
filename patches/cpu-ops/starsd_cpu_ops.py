"""A vLLM plugin that lets the official wheel run without a GPU. It is not for production.

That wheel has vLLM's CPU platform, but not the compiled CPU kernels that the platform calls. This
plugin supplies them in plain torch, and lets vLLM's Triton kernels run in Triton's interpreter. It
does nothing unless env.sh was sourced, which also lists its settings.

vLLM loads plugins in every process, so torch and vLLM are imported only where they are needed.
"""

from __future__ import annotations

import functools
import os
import time
from importlib import metadata
from typing import TYPE_CHECKING, Any
from unittest import mock

if TYPE_CHECKING:
    from torch import Tensor

# torch drops a library's operators when the library is collected, so this list keeps ours alive.
_libraries: list[Any] = []


def platform() -> str | None:
    """Select the CPU platform in vLLM 0.21 and 0.22, which ignore VLLM_TARGET_DEVICE for that."""
    wanted = os.environ.get("STARSD_CPU_OPS") == "1" and _predates_triton_on_cpu()
    return "vllm.platforms.cpu.CpuPlatform" if wanted else None


def _predates_triton_on_cpu() -> bool:
    return metadata.version("vllm").startswith(("0.21.", "0.22."))


def register() -> None:
    """Patch vLLM. This is the entry point of a general plugin, and may be called repeatedly."""
    if os.environ.get("STARSD_CPU_OPS") != "1" or _libraries:
        return
    _define_operators()
    _replace_compiled_code()
    _keep_requested_settings()
    if os.environ.get("STARSD_CPU_OPS_SLEEP") == "1":
        _sleep_between_polls()
    step_costs = os.environ.get("STARSD_CPU_OPS_STEP_MS")
    if step_costs:
        _verify_adaptively_without_graphs(_read_step_costs(step_costs))

    import triton.language as tl
    from triton.language.extra import libdevice

    # The interpreter has no libdevice, which the sampler needs for a head's sampled drafts.
    libdevice.log1p = lambda x: tl.log(x + 1)
    speed_up_interpreter()


def _define_operators() -> None:
    """Define the operators that vLLM looks for in `torch.ops._C`."""
    import torch

    library = torch.library.Library("_C", "FRAGMENT")
    _libraries.append(library)
    operators: dict[str, Any] = {
        "init_cpu_memory_env(int[] nodes) -> ()": lambda nodes: None,
        "greedy_argmax(Tensor logits) -> Tensor": lambda logits: logits.argmax(-1).view(-1),
        "fused_gumbel_argmax(Tensor logits, Tensor seeds) -> Tensor": _sample,
        "cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()": _apply_top_k_top_p,
        # DFlash calls the next two operators directly, and not through a layer.
        "rms_norm(Tensor(a!) out, Tensor x, Tensor weight, float epsilon) -> ()": _rms_norm,
        "rotary_embedding(Tensor positions, Tensor(a!) x, Tensor? key, int head_size, "
        "Tensor cos_sin, bool is_neox) -> ()": _rotate,
    }
    # These activations, such as GPT-2's, look their kernels up even if they use their torch forms.
    activations = {
        "gelu_new": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        "gelu_fast": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    }
    for name, activation in activations.items():
        operators[f"{name}(Tensor(a!) out, Tensor x) -> ()"] = functools.partial(
            _activate_into, activation
        )
    for schema, function in operators.items():
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")


def _replace_compiled_code() -> None:
    """Point vLLM's attention, linear layers and other compiled parts at code that runs here."""
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers import utils, vocab_parallel_embedding
    from vllm.utils import cpu_resource_utils as numa
    from vllm.v1.attention.backends.cpu_attn import ops
    from vllm.v1.sample.ops import topk_topp_sampler

    ops.cpu_attn_get_scheduler_metadata = lambda *args, **kwargs: None
    ops.cpu_attn_reshape_and_cache = _store_kv
    ops.cpu_attention_with_kv_cache = _attend
    utils.dispatch_cpu_unquantized_gemm = _prepack
    vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _prepack
    # vLLM's top-p kernel does not run in Triton's interpreter, so select its torch version.
    topk_topp_sampler.HAS_TRITON = False
    # Let data-parallel ranks share a NUMA node.
    numa.get_worker_memory_nodes = lambda assigned: numa.get_memory_affinity()
    # Norms, activations and rotary embeddings all have a torch form, which this selects.
    CustomOp.enabled = classmethod(lambda cls: False)
    if _predates_triton_on_cpu():
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        # This method would swap the Triton kernels for compiled ones, which the wheel lacks.
        CPUModelRunner._postprocess_triton = lambda self: None


def speed_up_interpreter() -> None:
    """Skip two things that take half of the time of Triton's interpreter, and change no result."""
    from triton.runtime import interpreter

    # The interpreter would work out whether each sum overflows, and then ignore the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    # The interpreter would patch `triton.language` again for each call of a function within a
    # kernel, where the function's first call is enough.
    call = interpreter.InterpretedFunction.__call__
    called = set()

    def call_patched(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function)
        return call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_patched


def _keep_requested_settings() -> None:
    """Undo the CPU platform's override of two settings, where env.sh's variables ask for that.

    The platform turns off async scheduling and forking, although both work on a CPU.
    """
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config.__func__

    def update_the_rest(platform: Any, config: Any) -> None:
        is_async = config.scheduler_config.async_scheduling
        update(platform, config)
        if os.environ.get("STARSD_CPU_OPS_ASYNC") == "1":
            config.scheduler_config.async_scheduling = is_async
        # With fork, an engine's three processes share one import of vLLM, in time and in memory.
        if os.environ.get("STARSD_CPU_OPS_FORK") == "1":
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = classmethod(update_the_rest)


def _sleep_between_polls() -> None:
    """Let a process sleep while it waits on one of vLLM's queues, where it would spin on a core."""
    from vllm.distributed.device_communicators import shm_broadcast

    shm_broadcast.sched_yield = functools.partial(time.sleep, 0.001)


def _read_step_costs(text: str) -> list[tuple[int, float]]:
    """Parse a text such as `1=10,64=16` into sorted pairs of a step's tokens and milliseconds."""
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
    # This module must patch torch before the model runner is imported.
    import vllm.v1.worker.cpu.shm  # noqa: F401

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
            # Every size is listed, since vLLM rounds a step up to the next listed size, as a CUDA
            # graph would pad it.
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
    """Sample a token from each row of [num_rows, vocab_size], with that row's seed."""
    import torch

    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([probs.multinomial(1, generator=generator) for probs, generator in rows])


def _apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def _activate_into(activation: Any, out: Tensor, x: Tensor) -> None:
    out.copy_(activation(x))


def _rms_norm(out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> None:
    """Norm the last dimension. A 2-D weight has a row for each index of x's first dimension."""
    weight = weight.view(*weight.shape[:-1], *[1] * (x.ndim - weight.ndim), -1)
    out.copy_(x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight)


def _rotate(
    positions: Tensor, x: Tensor, key: None, head_size: int, cos_sin: Tensor, is_neox: bool
) -> None:
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    rotary_dim = cos_sin.shape[1]
    rotated, _ = RotaryEmbedding.forward_static(
        positions, x, key, head_size, rotary_dim, cos_sin, is_neox
    )
    x.copy_(rotated)


def _store_kv(
    key: Tensor,  # [num_tokens, num_kv_heads, head_size]
    value: Tensor,  # [num_tokens, num_kv_heads, head_size]
    key_cache: Tensor,  # [num_blocks, num_kv_heads, block_size, head_size]
    value_cache: Tensor,  # [num_blocks, num_kv_heads, block_size, head_size]
    slots: Tensor,  # [num_tokens]: vLLM's slot mapping, which is negative for padding
    *args: Any,
    **kwargs: Any,
) -> None:
    """Write each token's key and value to the paged KV cache."""
    tokens = (slots >= 0).nonzero().flatten()
    block_size = key_cache.shape[2]
    blocks = slots[tokens] // block_size
    offsets = slots[tokens] % block_size
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


def _attend(
    *,
    query: Tensor,  # [num_tokens, num_heads, head_size]
    key_cache: Tensor,  # [num_blocks, num_kv_heads, block_size, head_size]
    value_cache: Tensor,  # [num_blocks, num_kv_heads, block_size, head_size]
    output: Tensor,  # as many values for each token as `query` has
    query_start_loc: Tensor,  # [num_requests + 1]: where each request begins in `query`
    seq_lens: Tensor,  # [num_requests]
    block_table: Tensor,  # [num_requests, max_blocks]
    scale: float,
    **features: Any,
) -> None:
    """Attend for one request at a time, on a copy of its blocks."""
    import torch

    has_sliding_window = features.get("sliding_window") not in (None, -1, (-1, -1))
    has_bias_or_sinks = any(features.get(name) is not None for name in ("alibi_slopes", "s_aux"))
    if features.get("softcap") or has_sliding_window or has_bias_or_sinks:
        raise NotImplementedError("patches/cpu-ops has plain attention only")
    block_size = key_cache.shape[2]
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        first = starts[row]
        end = starts[row + 1]
        if first == end:
            continue
        num_blocks = -(-length // block_size)
        blocks = block_table[row, :num_blocks]
        # Each is [1, num_kv_heads, length, head_size].
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - first, length, dtype=torch.bool)
        if features.get("causal", True):  # A DFlash head's attention is not causal.
            mask = mask.tril(length - (end - first))
        heads = torch.nn.functional.scaled_dot_product_attention(
            query[None, first:end].transpose(1, 2), key, value, mask, scale=scale, enable_gqa=True
        )
        output[first:end] = heads[0].transpose(0, 1).reshape(output[first:end].shape)


def _prepack(layer: Any, remove_weight: bool) -> None:
    """Give a linear layer its `cpu_linear`, with the weight in oneDNN's packed layout if possible.

    In that layout, verifying a few tokens costs little more than decoding one.
    """
    import torch

    weight = layer.weight
    packable = weight.ndim == 2 and weight.dtype == torch.float32 and not weight.is_meta
    # Reloading overwrites the weights in place, which would not reach a packed copy.
    reloads = os.environ.get("STARSD_CPU_OPS_RELOAD") == "1"
    if reloads or not (packable and torch.backends.mkldnn.is_available()):
        layer.cpu_linear = torch.nn.functional.linear
        return
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 8)
    layer.cpu_linear = lambda x, _, bias: torch.ops.mkldnn._linear_pointwise(
        x, packed, bias, "none", [], ""
    )
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)
