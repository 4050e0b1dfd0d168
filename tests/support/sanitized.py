"""Runs the C kernels on awkward shapes. A test starts it under AddressSanitizer."""

import torch

from starsd_vllm.models import cache, native_runner
from starsd_vllm.models.kernels import native
from starsd_vllm.models.llama_weights import LlamaWeights
from tests.support.tiny_models import logit_error, several_passes, tiny_model


class ExactRunner(native_runner.NativeRunner):
    """A scratch buffer left over from a larger pass would hide an overrun."""

    def _stage(self, batch):
        self._scratch.clear()
        return super()._stage(batch)


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The sanitizer guards the heap, and not mapped memory.
    native_runner.host_zeros = native.host_zeros = cache.host_zeros = lambda shape, dtype: (
        torch.zeros(shape, dtype=dtype)
    )
    for isa in {"avx2", native.instruction_set()}:
        assert hasattr(native.build(isa), "__asan_init")
        linear = native.NativeLinear(isa, 3, torch.eye(70, 130), None)
        assert linear(torch.ones(11, 130)).allclose(torch.ones(11, 70))
        for threads, family in ((1, "llama"), (3, "qwen2"), (1, "qwen3")):
            model = tiny_model(family)
            assert logit_error(model, ExactRunner(LlamaWeights(model), isa, threads)) < 0.12
            assert list(several_passes(model, ExactRunner(LlamaWeights(model), isa, threads)))
