"""The GPUs that we have costs for, which are the SXM models, eight to a machine.

`benchmarks.cost_model` fits every figure but the memory to the times of vLLM's kernels that NVIDIA
published in ai-dynamo/aiconfigurator (Apache-2.0) at commit 095f58a. Those kernels are from vLLM
0.24, and from 0.14 on the A100. So a rate is what the kernels reach, not what a data sheet says.
"""

from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Gpu:
    """One GPU's memory, and the speed of each kind of kernel on it.

    A field that ends in `_s`, but not in `_per_s`, is the fixed time of one call inside a CUDA
    graph. A field that ends in `flops` is in operations a second.
    """

    name: str
    memory_bytes: float

    # Matrix products. `bytes_per_s` also serves for the small kernels between them.
    product_s: float
    bytes_per_s: float
    flops: float
    fp8_product_s: float  # which includes quantizing the input
    fp8_flops: float

    # Attention.
    attention_s: float
    kv_head_s: float  # what each KV head of each row adds to a call
    kv_bytes_per_s: float
    fp8_kv_bytes_per_s: float
    attention_flops: float

    # Routed experts.
    experts_s: float
    expert_bytes_per_s: float
    mxfp4_bytes_per_s: float
    expert_flops: float  # in bf16

    # All-reduces between the GPUs of one machine.
    all_reduce_s: float
    all_reduce_bytes_per_s: float


GPUS = {
    "h100": Gpu(
        name="h100",
        memory_bytes=79.6 * GIB,
        product_s=3.81e-6,
        bytes_per_s=2.93e12,
        flops=806e12,
        fp8_product_s=7.53e-6,
        fp8_flops=1070e12,
        attention_s=12.3e-6,
        kv_head_s=8.98e-9,
        kv_bytes_per_s=3.02e12,
        fp8_kv_bytes_per_s=2.19e12,
        attention_flops=446e12,
        experts_s=39.8e-6,
        expert_bytes_per_s=2.93e12,
        mxfp4_bytes_per_s=2.15e12,
        expert_flops=688e12,
        all_reduce_s=4.93e-6,
        all_reduce_bytes_per_s=202e9,
    ),
    "a100": Gpu(
        name="a100",
        memory_bytes=80 * GIB,
        product_s=6.26e-6,
        bytes_per_s=1.49e12,
        flops=244e12,
        # An A100 reads FP8 weights, and computes with them in bf16. This was not measured.
        fp8_product_s=6.26e-6,
        fp8_flops=244e12,
        attention_s=20.5e-6,
        kv_head_s=1.43e-9,
        kv_bytes_per_s=1.45e12,
        # This was not measured.
        fp8_kv_bytes_per_s=1.45e12,
        attention_flops=154e12,
        experts_s=22.8e-6,
        expert_bytes_per_s=1.55e12,
        # This was not measured, so it is the same share of the line above as on an H100.
        mxfp4_bytes_per_s=1.14e12,
        expert_flops=161e12,
        all_reduce_s=5.95e-6,
        all_reduce_bytes_per_s=110e9,
    ),
    "h200": Gpu(
        name="h200",
        memory_bytes=140.4 * GIB,
        product_s=4.12e-6,
        bytes_per_s=4.03e12,
        flops=807e12,
        fp8_product_s=8.04e-6,
        fp8_flops=1060e12,
        attention_s=12.6e-6,
        kv_head_s=13.1e-9,
        kv_bytes_per_s=4.2e12,
        fp8_kv_bytes_per_s=2.39e12,
        attention_flops=446e12,
        experts_s=40.4e-6,
        expert_bytes_per_s=4.12e12,
        mxfp4_bytes_per_s=2.24e12,
        expert_flops=630e12,
        all_reduce_s=4.95e-6,
        all_reduce_bytes_per_s=214e9,
    ),
    "b200": Gpu(
        name="b200",
        memory_bytes=179 * GIB,
        product_s=3.85e-6,
        bytes_per_s=6.27e12,
        flops=1590e12,
        fp8_product_s=7.66e-6,
        fp8_flops=1920e12,
        attention_s=9.71e-6,
        kv_head_s=0.0,
        kv_bytes_per_s=6.94e12,
        fp8_kv_bytes_per_s=6.33e12,
        attention_flops=613e12,
        experts_s=29.1e-6,
        expert_bytes_per_s=6.8e12,
        mxfp4_bytes_per_s=2.84e12,
        expert_flops=843e12,
        all_reduce_s=7.8e-6,
        all_reduce_bytes_per_s=304e9,
    ),
}
