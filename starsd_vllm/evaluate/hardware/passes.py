"""Predicts the cost of a whole step of vLLM with CUDA graphs, for a model's shape on some GPUs.

Each part of the shape gets a cost from the GPU's rates. A step is the sum of those, plus the
all-reduces, the small kernels between the parts, and sampling. Under tensor parallelism all GPUs
do the same work at once, so every time here is that of one GPU.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import fields, replace
from typing import Any

from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.hardware.gpus import GIB, Gpu
from starsd_vllm.evaluate.hardware.shapes import (
    BF16,
    FP8,
    MXFP4,
    Attention,
    Experts,
    Matrix,
    Part,
    Recurrence,
    Shape,
    UnknownShape,
)

GPUS_IN_A_MACHINE = 8

# The next four constants are estimates. No measurement that we have separates them from the rest.
# Preparing a step's inputs, embedding them and launching the sampler's kernels take this long.
STEP_S = 0.3e-3
# The sampler reads or writes each logit about four times, in float32.
SAMPLING_BYTES_PER_LOGIT = 16
# A layer has two norms. Each reads the hidden state and the residual, and writes both.
NORM_BYTES_PER_VALUE = 8 * BF16
# Activations, CUDA graphs and NCCL take this much of each GPU.
RESERVED_BYTES = 4 * GIB

# The delta rule takes a prompt's tokens in turn and its heads at once, so a token takes this long
# however many heads there are. The figure is rounded from an H100's kernels in the measurements
# that gpus.py names.
SCAN_S = 60e-9

# A layer's small kernels, and the gaps between all of its kernels, take this long on any GPU.
# `benchmarks.cost_model` fits it to whole runs of vLLM on H100s, from the same measurements.
LAYER_S = 19.7e-6


def cost_on(shape: Shape, gpu: Gpu, tensor_parallel_size: int) -> Cost:
    """The cost of a decode step, with that of a prefill in its `prefill` field.

    Raises StarSDError if vLLM would refuse to split this shape over that many GPUs.
    """
    num_gpus = tensor_parallel_size
    _check_split(shape, num_gpus)

    # Decode and prefill both have the `common` costs. Only decode has those of the `logits`.
    norms_s = shape.hidden_size * NORM_BYTES_PER_VALUE / gpu.bytes_per_s
    common = [Cost(fixed_s=STEP_S, token_s=0.0)]
    common += [Cost(fixed_s=LAYER_S, token_s=norms_s)] * shape.num_layers
    sampling_s = shape.head.outputs * SAMPLING_BYTES_PER_LOGIT / gpu.bytes_per_s
    logits = [part_cost(shape.head, gpu, num_gpus), Cost(fixed_s=0.0, token_s=sampling_s)]
    if num_gpus > 1:
        # One all-reduce follows the embedding, and one follows each half of a layer.
        common += [all_reduce_cost(shape.hidden_size, gpu)] * (1 + 2 * shape.num_layers)
        # Gathering the logits moves half of the bytes that reducing them would.
        logits.append(all_reduce_cost(shape.head.outputs / 2, gpu))
    for part in shape.parts:
        if isinstance(part, Matrix):
            # A small kernel reads what each product wrote, such as the activation or the rotation.
            values = (part.inputs + part.outputs - shape.hidden_size) / num_gpus
            common.append(Cost(fixed_s=0.0, token_s=max(values, 0) * BF16 / gpu.bytes_per_s))

    decoding = [part_cost(part, gpu, num_gpus) for part in shape.parts]
    prefill = [part_cost(part, gpu, num_gpus, is_prompt=True) for part in shape.parts]
    return replace(total(common + decoding + logits), prefill=total(common + prefill))


def kv_capacity_bytes(gpu: Gpu, tensor_parallel_size: int, weight_bytes: float) -> float:
    """The memory that is left for KV cache on all the GPUs. It is negative if nothing fits.

    By default, vLLM 0.36 gives the cache all the memory that it measures to be free.
    """
    return tensor_parallel_size * (gpu.memory_bytes - RESERVED_BYTES) - weight_bytes


def part_cost(part: Part, gpu: Gpu, num_gpus: int, is_prompt: bool = False) -> Cost:
    """The cost of one part's kernels in a decode step, or with `is_prompt` in a prefill."""
    match part:
        case Matrix():
            return _matrix_cost(part, gpu, num_gpus if part.is_split else 1)
        case Attention():
            return _attention_cost(part, gpu, num_gpus, is_prompt)
        case Recurrence():
            return _recurrence_cost(part, gpu, num_gpus, is_prompt)
        case Experts():
            return _experts_cost(part, gpu, num_gpus)


def all_reduce_cost(values_per_token: float, gpu: Gpu) -> Cost:
    token_s = values_per_token * BF16 / gpu.all_reduce_bytes_per_s
    return Cost(fixed_s=gpu.all_reduce_s, token_s=token_s)


def total(costs: list[Cost]) -> Cost:
    """The cost of running all of these in turn.

    The times add up. A model has at most one length of window and one `expert_share`, so the
    maximum picks those out.
    """
    counts = Counter(costs)
    times: dict[str, Any] = {
        field.name: sum(getattr(cost, field.name) * count for cost, count in counts.items())
        for field in fields(Cost)
        if field.name.endswith("_s")
    }
    return Cost(
        **times,
        window=max(cost.window for cost in counts),
        expert_share=max(cost.expert_share for cost in counts),
    )


def _matrix_cost(matrix: Matrix, gpu: Gpu, num_gpus: int) -> Cost:
    is_fp8 = matrix.value_bytes == FP8
    flops = gpu.fp8_flops if is_fp8 else gpu.flops
    # An FP8 product's input is read in bf16 and written in FP8 first.
    quantized_bytes = matrix.inputs * (BF16 + FP8) if is_fp8 else 0.0
    return Cost(
        fixed_s=gpu.fp8_product_s if is_fp8 else gpu.product_s,
        token_s=quantized_bytes / num_gpus / gpu.bytes_per_s,
        weights_s=matrix.weight_bytes / num_gpus / gpu.bytes_per_s,
        matmul_s=2 * matrix.inputs * matrix.outputs / num_gpus / flops,
    )


def _attention_cost(attention: Attention, gpu: Gpu, num_gpus: int, is_prompt: bool) -> Cost:
    num_kv_heads = attention.kv_heads_on_each(num_gpus)
    bytes_per_s = gpu.fp8_kv_bytes_per_s if attention.value_bytes == FP8 else gpu.kv_bytes_per_s
    context_s = num_kv_heads * attention.head_bytes / bytes_per_s
    pair_flops = attention.prompt_pair_flops if is_prompt else attention.pair_flops
    pair_s = attention.num_heads / num_gpus * pair_flops / gpu.attention_flops
    cost = Cost(fixed_s=gpu.attention_s, token_s=0.0, row_s=num_kv_heads * gpu.kv_head_s)
    if attention.window:
        return replace(
            cost, window=attention.window, window_context_s=context_s, window_pair_s=pair_s
        )
    return replace(cost, context_s=context_s, pair_s=pair_s)


def _recurrence_cost(recurrence: Recurrence, gpu: Gpu, num_gpus: int, is_prompt: bool) -> Cost:
    # The convolution and the delta rule are a kernel each.
    fixed_s = gpu.product_s * (2 if recurrence.has_delta_rule else 1)
    state_s = recurrence.state_bytes / num_gpus / gpu.bytes_per_s
    if is_prompt:
        scan_s = SCAN_S if recurrence.has_delta_rule else 0.0
        # In a prefill, a row reads its state once and writes it once.
        return Cost(fixed_s, token_s=scan_s, row_s=2 * state_s)
    # In a decode step, a row reads its state once, and writes a new one after each of its tokens.
    return Cost(fixed_s, token_s=state_s, row_s=state_s)


def _experts_cost(experts: Experts, gpu: Gpu, num_gpus: int) -> Cost:
    bytes_per_s = gpu.mxfp4_bytes_per_s if experts.value_bytes == MXFP4 else gpu.expert_bytes_per_s
    flops = gpu.expert_flops
    if experts.value_bytes == FP8:
        flops *= gpu.fp8_flops / gpu.flops
    # On every GPU, each expert that a token uses reads its hidden state and writes a result,
    # which is read again to be summed.
    routed_bytes = 3 * experts.num_active * experts.hidden_size * BF16
    matmul_s = 2 * experts.num_active * experts.weights_of_one / num_gpus / flops
    return Cost(
        fixed_s=gpu.experts_s,
        token_s=matmul_s + routed_bytes / gpu.bytes_per_s,
        experts_s=experts.weight_bytes / num_gpus / bytes_per_s,
        expert_share=experts.num_active / experts.num_experts,
    )


def _check_split(shape: Shape, num_gpus: int) -> None:
    if num_gpus < 1:
        raise StarSDError(f"the tensor-parallel size must be at least 1, and is {num_gpus}")
    # The matrices are checked last, since a count of heads is a cause that a user will recognise.
    for part in sorted(shape.parts, key=lambda part: isinstance(part, Matrix)):
        if uneven := _uneven_size(part, shape.hidden_size, num_gpus):
            raise StarSDError(f"vLLM can't split {uneven} over {num_gpus} GPUs")
    if num_gpus > GPUS_IN_A_MACHINE:
        raise UnknownShape(f"we have no costs for more than {GPUS_IN_A_MACHINE} GPUs in an engine")


def _uneven_size(part: Part, hidden_size: int, num_gpus: int) -> str | None:
    """Describe the size of this part that so many GPUs can't share evenly, if there is one."""
    match part:
        case Attention() if part.num_heads % num_gpus:
            return f"{part.num_heads} attention heads"
        case Attention() if part.num_kv_heads % num_gpus and num_gpus % part.num_kv_heads:
            return f"{part.num_kv_heads} KV heads"
        case Recurrence() if part.num_heads % num_gpus:
            return f"a recurrent layer's {part.num_heads} heads"
        case Experts() if part.width % num_gpus:
            return f"experts of width {part.width}"
        case Matrix() if part.outputs == hidden_size and part.inputs % num_gpus:
            return f"an MLP of width {part.inputs}"
    return None
