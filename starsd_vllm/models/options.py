"""The options of `starsd serve` that say which model to load, and how."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from starsd_vllm.hub import HubOptions
from starsd_vllm.options import boolean, choice, number, option, size, text

# The defaults of --gpu-memory-utilization, for a service that has its GPU to itself and for one
# that may share it with an engine.
OWN_GPU_SHARE = 0.9
# vLLM 0.35 starts only if 92% of its GPU is free, and two CUDA contexts take about 2% of an H100.
SHARED_GPU_SHARE = 0.06


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value).lower()):
        raise ValueError("auto, cpu, cuda or cuda:N")
    return str(value).lower()


def _names(value: Any) -> str:
    """Parse model names, and join a list with commas, since a config file or Ray may give one."""
    if isinstance(value, list | tuple) and value:
        return ",".join(text(each).strip() for each in value)
    return text(value)


def _dtype(value: Any) -> str:
    aliases = {"half": "float16", "float": "float32"}
    parse = choice("auto", "float32", "bfloat16", "float16")
    return str(parse(aliases.get(str(value), value)))


@dataclass(frozen=True)
class ModelOptions(HubOptions):
    model: str | None = option(
        None,
        _names,
        "The draft model or head, as a Hugging Face name or a folder. "
        "To serve several, separate them with commas.",
    )
    target_model: str | None = option(
        None, text, "If the model is an EAGLE or EAGLE-3 head, the target that it was trained for."
    )
    device: str = option(
        "auto",
        _device,
        "Where the model runs: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one.",
    )
    threads: int | None = option(
        None,
        number(1, 1024, whole=True),
        "The number of CPU threads that run a forward pass. Each thread needs a core of its own.",
        shown_default="half the CPUs that its container may use, at most 8",
    )
    dtype: str = option(
        "auto",
        _dtype,
        "The model's data type: `float32`, `bfloat16` or `float16`. `auto` is `float32` on a CPU. "
        "On a GPU it is `bfloat16`, or `float16` if the GPU lacks that.",
    )
    quantization: str = option(
        "auto",
        choice("auto", "none", "int8"),
        "How the model's linear layers are quantized: `none` or `int8`. "
        "`auto` is `int8` on a CPU with `float32`, and otherwise `none`.",
    )
    enforce_eager: bool = option(False, boolean, "Run the model without CUDA graphs.")
    max_model_len: int | None = option(
        None,
        number(64, 1 << 20, whole=True),
        "The window, which is the most tokens of a request that the draft model sees. "
        "A longer request still gets drafts, from its first few tokens and its latest ones.",
        shown_default="256 to 2,048, as follows from the model and the device",
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        size,
        "The KV cache's size, such as `2G` or `512MiB`. If there are several models, "
        "each gets an equal part.",
        shown_default="2GiB for each model on a CPU",
    )
    gpu_memory_utilization: float | None = option(
        None,
        number(0.001, 1),
        "The fraction of the GPU's memory that the service may use. The KV cache gets what the "
        f"weights leave of it. Set it to {OWN_GPU_SHARE} if no engine uses the same GPU.",
        shown_default=f"{OWN_GPU_SHARE} if `--host` admits other machines, "
        f"and else {SHARED_GPU_SHARE}",
    )
