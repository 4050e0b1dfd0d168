"""vLLM's real configuration, as it resolves on an H100 that is not there.

As a program, it reads a JSON list of the words of `vllm serve` lines. For each it prints a line of
JSON: vLLM's error, or else what it made of the line, and the warnings that our engine would log.
"""

import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton

MEMORY_BYTES = 81559 << 20
NAME = "NVIDIA H100 80GB HBM3"
RESULT = "result: "


def pretend():
    """Only the driver and the kernels are mocked, so vLLM runs its own CUDA platform."""
    for kernels in ("_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch"):
        sys.modules[f"vllm.{kernels}"] = mock.MagicMock()
    for kernels in ("_vllm_fa2_C", "_vllm_fa3_C"):
        sys.modules[f"vllm.vllm_flash_attn.{kernels}"] = mock.MagicMock()
    for question in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, f"cutlass_{question}", lambda capability: True)
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    triton.runtime.driver.set_active(mock.MagicMock())
    nvml = mock.MagicMock(NVMLError=OSError)
    nvml.nvmlDeviceGetCount.return_value = 1
    nvml.nvmlDeviceGetCudaComputeCapability.return_value = (9, 0)
    nvml.nvmlDeviceGetName.return_value = NAME
    nvml.nvmlDeviceGetMemoryInfo.return_value = SimpleNamespace(total=MEMORY_BYTES)
    nvml.nvmlSystemGetConfComputeState.return_value = SimpleNamespace(ccFeature=0)
    sys.modules["vllm.third_party.pynvml"] = nvml
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    importlib.import_module("vllm.third_party").pynvml = nvml


def resolve(words):
    from vllm import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from starsd_vllm.engine.draft_length import costs_of
    from starsd_vllm.engine.settings import read_settings

    assert current_platform.is_device_capability(90)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", *words[2:]]))
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    spec = config.speculative_config
    is_ours = spec.custom_method is not None
    options = read_settings(spec, config.additional_config)[1] if is_ours else {}
    return {
        "method": spec.method,
        "k": spec.num_speculative_tokens,
        "adapts": spec.enable_adaptive_verification,
        "is_hybrid": config.model_config.is_hybrid,
        "has_modules": spec.use_multi_module_mtp(),
        "graph_requests": config.compilation_config.max_decode_cudagraph_capture_requests,
        "warnings": list(costs_of(config, options.get("head_tokens"))),
    }


if __name__ == "__main__":
    pretend()
    for line in json.load(sys.stdin):
        try:
            result = resolve(line)
        except ValueError as error:
            result = {"error": str(error)}
        print(RESULT + json.dumps(result), flush=True)
