"""What a whole step of vLLM costs, for a shape on some GPUs."""

from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.hardware.gpus import GIB, Gpu
from starsd_vllm.evaluate.hardware.shapes import Shape


def cost_on(shape: Shape, gpu: Gpu, tensor_parallel_size: int) -> Cost:
    size = tensor_parallel_size
    if shape.num_heads % size:
        raise StarSDError(f"{shape.num_heads} attention heads can't be split over {size} GPUs")
    reduced_bytes = 4 * shape.num_layers * shape.hidden_size if size > 1 else 0
    return Cost(
        fixed_s=3e-4 + shape.num_layers * (35e-6 if size == 1 else 50e-6),
        token_s=reduced_bytes / 200e9,
        context_s=shape.request_bytes(1, size) / size / gpu.bytes_per_s,
        weights_s=shape.weight_bytes / size / gpu.bytes_per_s,
        matmul_s=shape.weight_bytes / size / gpu.flops,
        pair_s=4 * shape.num_layers * shape.num_heads * shape.head_dim / size / gpu.flops,
    )


def kv_room_bytes(gpu: Gpu, tensor_parallel_size: int, weight_bytes: float) -> float:
    return tensor_parallel_size * (0.92 * gpu.memory_bytes - 4 * GIB) - weight_bytes
