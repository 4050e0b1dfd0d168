"""The options of `starsd serve` that say which model to load, and how."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from starsd_vllm.hub import HubOptions
from starsd_vllm.options import boolean, choice, number, option, size, text

OWN_GPU_SHARE = 0.9
# vLLM 0.35 starts only if 92% of its GPU is free, and two CUDA contexts take about 2% of an H100.
SHARED_GPU_SHARE = 0.06


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value).lower()):
        raise ValueError("auto, cpu, cuda or cuda:N")
    return str(value).lower()


def _names(value: Any) -> str:
    """A config file or Ray may give a list."""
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
        "The draft model or head: a Hugging Face name or a folder. Several have commas between.",
    )
    target_model: str | None = option(
        None, text, "For an EAGLE or EAGLE-3 head: the target that it was trained for."
    )
    device: str = option("auto", _device, "`cpu`, `cuda` or `cuda:N`. `auto` prefers a GPU.")
    threads: int | None = option(
        None,
        number(1, 1024, whole=True),
        "CPU threads for a pass. Give each one a core of its own.",
        shown_default="half the CPUs that its container may use, at most 8",
    )
    dtype: str = option(
        "auto", _dtype, "`float32`, `bfloat16` or `float16`. `auto` is 16 bits on a GPU only."
    )
    quantization: str = option(
        "auto", choice("auto", "none", "int8"), "`none` or `int8`. `auto` is int8 on a CPU only."
    )
    enforce_eager: bool = option(False, boolean, "Use no CUDA graphs.")
    max_model_len: int | None = option(
        None,
        number(64, 1 << 20, whole=True),
        "The window: a longer history is drafted from its start and its tail.",
        shown_default="256 to 2,048, as follows from the model and the device",
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        size,
        "The KV cache's size, such as `2G` or `512MiB`. Several models get equal parts.",
        shown_default="2GiB for each model on a CPU",
    )
    gpu_memory_utilization: float | None = option(
        None,
        number(0.001, 1),
        "The service's share of a GPU's memory, which sizes the KV cache. "
        f"Give {OWN_GPU_SHARE} if no engine uses that GPU.",
        shown_default=f"{OWN_GPU_SHARE} if `--host` admits other machines, "
        f"and else {SHARED_GPU_SHARE}",
    )
