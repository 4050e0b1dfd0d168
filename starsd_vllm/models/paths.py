"""Picks the fastest forward pass that gives the right logits on this machine."""

from __future__ import annotations

import functools
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from starsd_vllm.errors import StarSDError
from starsd_vllm.models import native_runner
from starsd_vllm.models.batch import MIN_CARRIES, PAGE_SIZE, pages_for
from starsd_vllm.models.cache import CacheSize, Slab, bytes_of
from starsd_vllm.models.fused_model import FusedModel, can_fuse
from starsd_vllm.models.interface import Profile
from starsd_vllm.models.kernels import native
from starsd_vllm.models.kernels.int8 import Quantize, int8_linear
from starsd_vllm.models.kernels.native_linear import NativeLinear
from starsd_vllm.models.llama_weights import LlamaWeights, has_static_rope, is_llama_like
from starsd_vllm.models.ops import TorchModel
from starsd_vllm.models.options import OWN_GPU_SHARE, SHARED_GPU_SHARE
from starsd_vllm.models.runner import PagedModel, Runner, time_passes
from starsd_vllm.models.self_check import SelfCheck
from starsd_vllm.models.torch_runner import TorchRunner
from starsd_vllm.models.transformers_model import TransformersModel

logger = logging.getLogger(__name__)

MIN_MODEL_LEN = 64
DEFAULT_MODEL_LEN = 8192
CPU_KV_BYTES = 2 << 30
# Left free on a GPU, for activations and graphs.
CUDA_HEADROOM_BYTES = 2 << 30
# A KV cache has this much by default, even where the weights fill the service's share.
MIN_CUDA_KV_BYTES = 1 << 30


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    int8: bool
    threads: int = 1
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None  # None leaves room for an engine
    enforce_eager: bool = False


def build_model(model: Any, sample: list[int], settings: Settings) -> PagedModel:
    """`model` is a `transformers` causal LM, and `sample` is the tokens of some natural text."""
    config = model.config.get_text_config()
    # A CPU splits no history, and a long text would only slow its start.
    checked_len = MIN_MODEL_LEN
    if settings.device.type == "cuda":
        checked_len = max_len_of(config, settings.max_model_len)
    check = SelfCheck(model.to(settings.device), sample, checked_len)
    model.to("cpu")
    reason = ""
    for path, tolerance, make_runner in _paths(model, settings):
        try:
            runner = make_runner()
            size = cache_size(runner.slabs, config, settings)
            runner.allocate(size)
            if (error := check.error(runner, size)) <= tolerance:
                logger.info("Using the %s path (self-check error %.2g).", path, error)
                return _warmed_up(runner, path, model, size)
            reason = f"its logits differ from transformers' by {error:.2g} of their spread"
        except StarSDError:
            raise
        except Exception as failure:
            reason = str(failure) or type(failure).__name__
        logger.warning("Not using the %s path: %s.", path, reason)
        runner = None  # type: ignore[assignment]  # frees its cache for the next path
        gc.collect()
    raise StarSDError(
        f"cannot run {type(model).__name__} as a draft model: {reason}. "
        "Llama, Mistral, Qwen2 to 3.5, Gemma 3 and 4, LFM2 and GPT-2 models are known to work."
    )


def _paths(model: Any, settings: Settings) -> Iterator[tuple[str, float, Callable[[], Runner]]]:
    """Each path's name, the self-check error that rounding explains, and how to make it."""
    device, dtype = settings.device, settings.dtype
    kinds: dict[str, Callable[..., TorchModel]] = {"transformers": TransformersModel}
    if can_fuse(model.config.get_text_config()):
        kinds = {"fused": FusedModel, **kinds}
    best = next(iter(kinds))

    def in_torch(kind: str, quantize: Quantize | None = None) -> Runner:
        return TorchRunner(kinds[kind](model, device, dtype, quantize))

    def in_triton(**options: Any) -> Runner:
        from starsd_vllm.models.triton_runner import TritonRunner  # a CPU's torch has no Triton

        return TritonRunner(kinds[best](model, device, dtype), **options)

    tolerance = 0.01 if dtype == torch.float32 else 0.15
    if settings.int8:
        isa = native.instruction_set()
        if isa and native.find_compiler():
            weights = LlamaWeights(model) if is_llama_like(model.config) else None
            if weights and native_runner.supports(weights):
                in_c = functools.partial(native_runner.NativeRunner, weights, isa, settings.threads)
                yield f"native int8 {isa}", 0.15, in_c
            linear = functools.partial(NativeLinear, isa, settings.threads)
            yield f"{best} int8 {isa}", 0.35, functools.partial(in_torch, best, linear)
        elif isa:
            logger.warning("No C compiler was found. With one, drafting is much faster.")
        yield f"{best} int8", 0.35, functools.partial(in_torch, best, int8_linear)
    if device.type == "cuda":
        if not settings.enforce_eager:
            yield f"{best} Triton graph", tolerance, in_triton
        yield f"{best} Triton", tolerance, functools.partial(in_triton, graph_sizes=())
    for kind in kinds:
        yield kind, tolerance, functools.partial(in_torch, kind)


def max_len_of(config: Any, max_model_len: int | None = None) -> int:
    """The length of a session's window."""
    trained_len = getattr(config, "max_position_embeddings", None) or DEFAULT_MODEL_LEN
    max_len = max_model_len or min(trained_len, DEFAULT_MODEL_LEN)
    if max_len > trained_len:
        raise StarSDError(
            f"--max-model-len {max_len} exceeds the draft model's {trained_len} positions. "
            "Leave it out: longer histories still get drafts."
        )
    return max_len


def cache_size(slabs: Sequence[Slab], config: Any, settings: Settings) -> CacheSize:
    max_len = max_len_of(config, settings.max_model_len)
    page_bytes, carry_bytes = bytes_of(slabs, carried=False), bytes_of(slabs, carried=True)
    budget = settings.kv_cache_memory_bytes or _default_kv_bytes(settings)
    least = pages_for(MIN_MODEL_LEN) * page_bytes + MIN_CARRIES * carry_bytes
    if budget < least:
        raise StarSDError(
            f"the KV cache needs at least {least} bytes, and has {max(budget, 0)}. "
            "Raise --kv-cache-memory-bytes or --gpu-memory-utilization."
        )
    # Both run out together when sessions fill a quarter of their windows, with two carries each.
    num_sessions = budget // (2 * carry_bytes + pages_for(max_len // 4) * page_bytes)
    num_carries = max(MIN_CARRIES, 2 * num_sessions) if carry_bytes else 0
    num_pages = (budget - num_carries * carry_bytes) // page_bytes
    if num_pages * PAGE_SIZE < max_len:
        max_len = num_pages * PAGE_SIZE
        logger.warning("The KV cache holds only %d tokens, so that is the window.", max_len)
    return CacheSize(num_pages, max_len // PAGE_SIZE * PAGE_SIZE, num_carries)


def _warmed_up(runner: Runner, path: str, model: Any, size: CacheSize) -> PagedModel:
    vocab_size, device = model.get_input_embeddings().num_embeddings, runner.cache.device
    relative = has_static_rope(model.config.get_text_config())
    num_pages, max_len, num_carries = size
    cost = time_passes(lambda batch: runner.launch(batch).result(), runner.cache, size)
    profile = Profile(
        num_pages, max_len, vocab_size, relative, cost, device.type, path, num_carries
    )
    return PagedModel(runner, profile)


def _default_kv_bytes(settings: Settings) -> int:
    if settings.device.type != "cuda":
        return CPU_KV_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(settings.device)
    ours = torch.cuda.memory_reserved(settings.device)
    num_bytes = cuda_kv_bytes(free, total, ours, settings.gpu_memory_utilization)
    if settings.gpu_memory_utilization is None:
        logger.info(
            "The KV cache takes %.1f GiB, which leaves this GPU to an engine. If the service has "
            "it to itself, add --gpu-memory-utilization %s.",
            num_bytes / 2**30,
            OWN_GPU_SHARE,
        )
    return num_bytes


def cuda_kv_bytes(free: int, total: int, ours: int, utilization: float | None) -> int:
    """As in vLLM, `utilization` is this process's share of the GPU, weights included."""
    if utilization is None:
        shared = cuda_kv_bytes(free, total, ours, SHARED_GPU_SHARE)
        return max(shared, min(MIN_CUDA_KV_BYTES, free // 2))
    room = min(int(total * utilization) - ours, free)
    return room - min(CUDA_HEADROOM_BYTES, room // 2)
