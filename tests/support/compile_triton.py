"""Compiles a pass's kernels to machine code for a GPU that need not be there, and names them.

The models have each family's real heads. Triton refuses a kernel that wants too much shared memory.
"""

import sys

import torch

from benchmarks.shapes import SHAPES, random_model
from starsd_vllm.models.batch import Span, make_batch
from starsd_vllm.models.cache import CacheSize
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.triton_runner import TritonRunner
from tests.support.absent_gpu import pretend

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}
LAYERS = {
    "llama-3.2-1b": {"layer_types": ["full_attention"]},
    "qwen3.5-0.8b": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2-350m": {"layer_types": ["conv"]},
    "gemma-4-e2b": {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1},
}

if __name__ == "__main__":
    arch, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
    pretend(arch, print, SHARED_MEMORY[arch])
    for name in SHAPES:
        small = {"vocab_size": 5000, "hidden_size": 1024, "intermediate_size": 384}
        small["num_hidden_layers"] = len(LAYERS[name]["layer_types"])
        model = random_model(name, "cpu", dtype, **small, **LAYERS[name])
        runner = TritonRunner(FusedModel(model, torch.device("cpu"), dtype), (1, 48))
        runner.allocate(CacheSize(4, 64, 4))
        batch = make_batch([Span([1], [0], 0, 1)])
        batch.copies = batch.carry_copies = batch.span_starts[:, None]
        runner.launch(batch)
        print("later passes")
        for length in (1, 7, 30, 31):
            runner.launch(make_batch([Span([1] * 64, [page, 2], 0, length) for page in (0, 1)]))
        print("first pass")
