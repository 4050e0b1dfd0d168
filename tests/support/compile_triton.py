"""Compiles a pass's kernels to machine code for GPUs that need not be there, and names them.

The models have their real shapes, and the caches their default sizes, on torch's meta device.
Triton refuses a kernel that wants too much shared memory.
"""

import sys
from unittest import mock

import torch

from benchmarks.support.shapes import SHAPES, random_model
from starsd_vllm.models import paths
from starsd_vllm.models.batch import Span, make_batch
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.triton_runner import TritonRunner
from tests.support.absent_gpu import pretend

# By architecture: a block's shared memory, and each GPU's own in GiB.
GPUS = {
    80: (163 << 10, {"A100": 80}),
    90: (227 << 10, {"H100": 80, "H200": 141}),
    100: (227 << 10, {"B200": 180}),
}
META = torch.device("meta")


def run_passes(model, dtype, num_bytes):
    with mock.patch.object(torch.Tensor, "__float__", return_value=2.0):  # Gemma's scales
        runner = TritonRunner(FusedModel(model, META, dtype), (1, 48))
    weights = sum(each.nbytes for each in model.parameters())
    budget = paths.cuda_kv_bytes(num_bytes - weights, num_bytes, weights, 0.9)
    settings = paths.Settings(META, dtype, int8=False, kv_cache_memory_bytes=budget)
    runner.allocate(paths.cache_size(runner.slabs, paths.max_len_of(model.config), settings))
    runner.launch_on_device(make_batch([Span([1], 0, 1)], 64))
    print("later passes")
    for length in (1, 7, 30, 31):
        spans = [Span([1] * 64, 0, length, slot) for slot in (0, 1)]
        runner.launch_on_device(make_batch(spans, 64))
    print("first pass")


if __name__ == "__main__":
    arch = int(sys.argv[1])
    dtype = getattr(torch, sys.argv[2])
    shared_bytes, sizes = GPUS[arch]
    pretend(arch, print, shared_bytes)
    for name in SHAPES:
        for gibibytes in sizes.values():
            run_passes(random_model(name, META, dtype), dtype, gibibytes << 30)
