"""The options of `starsd serve`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from starsd_vllm.options import boolean, choice, number, option, size, text


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value).lower()):
        raise ValueError("auto, cpu, cuda or cuda:N")
    return str(value).lower()


def _dtype(value: Any) -> str:
    aliases = {"half": "float16", "float": "float32"}
    parse = choice("auto", "float32", "bfloat16", "float16")
    return str(parse(aliases.get(str(value), value)))


@dataclass(frozen=True)
class ServiceOptions:
    model: str | None = option(
        None, text, "The draft model or head: a Hugging Face name or a folder."
    )
    target_model: str | None = option(
        None, text, "For an EAGLE or EAGLE-3 head: the target that it was trained for."
    )
    revision: str | None = option(None, text, "The model's branch, tag or commit.")
    trust_remote_code: bool = option(False, boolean, "Run code that comes with the model.")
    host: str = option("127.0.0.1", text, "The address that both ports bind to.")
    port: int = option(7400, number(1, 65535, whole=True), "The port that engines connect to.")
    http_port: int = option(
        7401, number(1, 65535, whole=True), "The port of /health, /status and /metrics."
    )
    ipc_path: str | None = option(None, text, "Also serve drafts on this Unix socket.")
    keys: str | None = option(
        None, text, "A folder from `starsd keygen`. Encrypt, and admit only its tenants."
    )
    insecure: bool = option(
        False, boolean, "Allow a host beyond loopback, with no encryption or authentication."
    )
    device: str = option("auto", _device, "`cpu`, `cuda` or `cuda:N`. `auto` prefers a GPU.")
    threads: int | None = option(
        None,
        number(1, 1024, whole=True),
        "CPU threads for a pass. Give each one a core of its own.",
        shown_default="half the CPUs, at most 8",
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
        shown_default="the model's, at most 8192",
    )
    max_num_seqs: int | None = option(
        None,
        number(1, 4096, whole=True),
        "The most rows in a pass.",
        shown_default="64 on a CPU, 256 on a GPU",
    )
    max_num_batched_tokens: int | None = option(
        None,
        number(1, 65536, whole=True),
        "The most tokens in a pass.",
        shown_default="128 on a CPU, 2048 on a GPU",
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        size,
        "The KV cache's size, such as `2G` or `512MiB`.",
        shown_default="2GiB on a CPU",
    )
    gpu_memory_utilization: float = option(
        0.9, number(0.001, 1), "The service's share of a GPU's memory, which sizes the KV cache."
    )
    lookahead: bool = option(
        True, boolean, "Draft the next round with spare capacity while a target verifies."
    )
    session_timeout_s: float = option(
        60, number(0.1, 86400), "Drop a session after this long without a word of it."
    )
    drain_timeout_s: float = option(
        8, number(0, 86400), "After SIGTERM, how long open sessions may go on. 0 stops at once."
    )
