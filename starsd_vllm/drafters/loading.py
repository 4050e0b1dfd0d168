"""Loads the draft model that `starsd serve` was given."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from starsd_vllm.drafters.kv_cache import PAGE_SIZE
from starsd_vllm.drafters.paths import Settings, build_drafter
from starsd_vllm.drafters.self_check import SAMPLE_TEXT
from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.service.server import LoadedModel

logger = logging.getLogger(__name__)


def load_model(options: ServiceOptions) -> LoadedModel:
    settings = settings_for(options)
    torch.set_num_threads(settings.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = os.path.expanduser(str(options.model))
    logger.info("Loading %s on %s, with %d CPU threads.", name, settings.device, settings.threads)
    source = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    with _explained(name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=settings.dtype, output_loading_info=True, **source
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    if missing := sorted(report["missing_keys"]):
        raise StarSDError(
            f"cannot run {name} as {type(model).__name__}: its checkpoint lacks {missing[0]}."
        )
    if not (sample := tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False)):
        raise StarSDError(f"{name} has no tokenizer. Save one in the same folder.")
    num_ids = model.get_input_embeddings().num_embeddings
    drafter = build_drafter(model, [id_ % num_ids for id_ in sample], settings)
    vocabulary = Vocabulary.of(tokenizer, name)
    del model, tokenizer
    _return_memory()
    cache = drafter.cache
    num_tokens = cache.num_pages * PAGE_SIZE
    logger.info("The KV cache holds %d tokens, and the window is %d.", num_tokens, cache.max_len)
    return LoadedModel(drafter, vocabulary, settings.device.type, drafter.path)


def settings_for(options: ServiceOptions) -> Settings:
    wanted = options.device
    device = torch.device(
        wanted if wanted != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    )
    on_gpu = device.type == "cuda"
    if on_gpu:
        if (device.index or 0) >= torch.cuda.device_count():
            raise StarSDError(
                f"--device {wanted}: torch sees {torch.cuda.device_count()} GPUs. Check the "
                "driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
        torch.cuda.set_device(device.index or 0)
    dtype = options.dtype
    if dtype == "auto":
        has_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = "bfloat16" if has_bfloat16 else "float16" if on_gpu else "float32"
    can_quantize = not on_gpu and dtype == "float32"
    if options.quantization == "int8" and not can_quantize:
        raise StarSDError("--quantization int8 needs --device cpu, and --dtype auto or float32.")
    return Settings(
        device=device,
        dtype=getattr(torch, dtype),
        int8=can_quantize and options.quantization != "none",
        threads=options.threads or max(1, min(_num_cpus() // 2, 8)),
        max_model_len=options.max_model_len,
        kv_cache_memory_bytes=options.kv_cache_memory_bytes,
        gpu_memory_utilization=options.gpu_memory_utilization,
        enforce_eager=options.enforce_eager,
    )


def _num_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if it has one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count or 1, math.ceil(int(quota) / int(period)))
    return count or 1


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise StarSDError(f"cannot load the model {name!r}: there is no such folder.")
    try:
        yield
    except Exception as error:  # the hub, the file formats and the models each have their own
        raise StarSDError(
            f"cannot load the model {name!r}: {first_line(error)}. Give a causal LM's Hugging "
            "Face name or its folder, and set HF_TOKEN if it is gated."
        ) from None


def _return_memory() -> None:
    """glibc keeps the freed float32 weights for itself unless it is asked."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
