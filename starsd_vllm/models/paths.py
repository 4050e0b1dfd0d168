"""Picks the fastest forward pass that gives the right logits on this machine, and sizes its cache.

A *path* is one way to run a model: in C, in Triton or in plain torch, and with or without int8.
`build_model` tries the paths from the fastest to the plainest. It takes the first that runs, and
whose logits agree with `transformers`' in the self-check.

The default window depends on what a pass costs, and timing a pass needs a cache. So the cache is
allocated first, as flat cells, and is divided into slots only after passes have been checked and
timed in it.
"""

from __future__ import annotations

import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from starsd_vllm.cost import Cost
from starsd_vllm.errors import StarSDError
from starsd_vllm.models import native_runner
from starsd_vllm.models.batch import BRANCH_CELLS, CELL_ALIGNMENT, Batch, slot_len
from starsd_vllm.models.cache import Cache, CacheSize, Slab, bytes_of
from starsd_vllm.models.fused_model import FusedModel, can_fuse
from starsd_vllm.models.interface import Profile
from starsd_vllm.models.kernels import native
from starsd_vllm.models.kernels.int8 import Quantize, int8_linear
from starsd_vllm.models.kernels.native import NativeLinear
from starsd_vllm.models.llama_weights import LlamaWeights, is_llama_like, rope_parameters
from starsd_vllm.models.ops import TorchModel
from starsd_vllm.models.options import OWN_GPU_SHARE, SHARED_GPU_SHARE
from starsd_vllm.models.runner import CachedModel, Runner, TorchRunner
from starsd_vllm.models.self_check import MIN_MODEL_LEN, SelfCheck
from starsd_vllm.models.timing import LONG_CONTEXT, measure_cost, num_timed_cells
from starsd_vllm.models.transformers_model import TransformersModel
from starsd_vllm.models.window import default_len

logger = logging.getLogger(__name__)

# Without --max-model-len, `max_len_of` allows no more than this. It is only an upper bound:
# `window.default_len` then picks the window.
MAX_DEFAULT_LEN = 8192
# Without --max-model-len, a recurrent model's memory is split between cells and rings as if the
# window had this length.
ASSUMED_LEN = 1024
MAX_SLOTS = 1 << 16
# A batch numbers its cells in 32 bits.
MAX_CELLS = (1 << 31) - 1
# The default size of the KV cache on a CPU.
CPU_KV_BYTES = 2 << 30
# This much of the service's share of a GPU is left free, for activations and CUDA graphs.
CUDA_HEADROOM_BYTES = 2 << 30
# Without --gpu-memory-utilization, the KV cache gets this much even if the weights fill the
# service's share.
MIN_CUDA_KV_BYTES = 1 << 30

# The largest self-check errors that rounding explains.
_FLOAT32_TOLERANCE = 0.01
_16_BIT_TOLERANCE = 0.15
_NATIVE_INT8_TOLERANCE = 0.15  # for the whole pass in C
_TORCH_INT8_TOLERANCE = 0.35  # for a pass in torch whose linear layers are in int8


@dataclass(frozen=True)
class Settings:
    """The `ModelOptions` that decide how a model runs, with each `auto` resolved."""

    device: torch.device
    dtype: torch.dtype
    int8: bool
    threads: int = 1
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None  # None leaves most of the GPU to an engine.
    enforce_eager: bool = False


def build_model(model: Any, sample: list[int], settings: Settings) -> CachedModel:
    """Find a path that runs a `transformers` causal LM correctly, and allocate and time it.

    `sample` is the tokens of some natural text, for the self-check.
    """
    longest = max_len_of(model.config.get_text_config(), settings.max_model_len)
    vocab_size = model.get_input_embeddings().num_embeddings
    # A CPU attends to a long text just as to a short one, so checking one would only slow start-up.
    checked_len = longest if settings.device.type == "cuda" else MIN_MODEL_LEN
    check = SelfCheck(model.to(settings.device), sample, checked_len)
    model.to("cpu")
    reason = ""
    for path, tolerance, make_runner in _paths(model, settings):
        try:
            runner = make_runner()
            runner.allocate(cache_size(runner.slabs, longest, settings))
            error = check.error(runner)
            if error <= tolerance:
                logger.info("Using the %s path (self-check error %.2g).", path, error)
                return _with_profile(
                    runner, settings, longest=longest, vocab_size=vocab_size, path=path
                )
            reason = f"its logits differ from transformers' by {error:.2g} of their spread"
        except StarSDError:
            raise
        except Exception as failure:
            reason = str(failure) or type(failure).__name__
        logger.warning("Not using the %s path: %s.", path, reason)
        # Free this path's cache before the next path allocates its own.
        runner = None  # type: ignore[assignment]
        gc.collect()
    raise StarSDError(
        f"cannot run {type(model).__name__} as a draft model: {reason}. "
        "Llama, Mistral, Qwen2 to 3.5, Gemma 3 and 4, LFM2 and GPT-2 models are known to work."
    )


def _paths(model: Any, settings: Settings) -> Iterator[tuple[str, float, Callable[[], Runner]]]:
    """Yield the paths to try, fastest first.

    Each has a name, the largest self-check error that is allowed, and a function that builds it.
    """
    device = settings.device
    dtype = settings.dtype
    model_classes: dict[str, Callable[..., TorchModel]] = {"transformers": TransformersModel}
    if can_fuse(model.config.get_text_config()):
        model_classes = {"fused": FusedModel, **model_classes}
    best = next(iter(model_classes))

    def torch_runner(kind: str, quantize: Quantize | None = None) -> Runner:
        return TorchRunner(model_classes[kind](model, device, dtype, quantize))

    def triton_runner(**options: Any) -> Runner:
        # This is imported late because torch's build for CPUs comes without Triton.
        from starsd_vllm.models.triton_runner import TritonRunner

        return TritonRunner(model_classes[best](model, device, dtype), **options)

    tolerance = _FLOAT32_TOLERANCE if dtype == torch.float32 else _16_BIT_TOLERANCE
    if settings.int8:
        isa = native.instruction_set()
        if isa and native.find_compiler():
            weights = LlamaWeights(model) if is_llama_like(model.config) else None
            if weights and native_runner.supports(weights):
                in_c = functools.partial(native_runner.NativeRunner, weights, isa, settings.threads)
                yield f"native int8 {isa}", _NATIVE_INT8_TOLERANCE, in_c
            # This path runs in torch, with only the linear layers in C, so it suits any family.
            linear = functools.partial(NativeLinear, isa, settings.threads)
            with_c_linears = functools.partial(torch_runner, best, linear)
            yield f"{best} int8 {isa}", _TORCH_INT8_TOLERANCE, with_c_linears
        elif isa:
            logger.warning("No C compiler was found. With one, drafting is much faster.")
        with_torch_linears = functools.partial(torch_runner, best, int8_linear)
        yield f"{best} int8", _TORCH_INT8_TOLERANCE, with_torch_linears
    if device.type == "cuda":
        if not settings.enforce_eager:
            yield f"{best} Triton graph", tolerance, triton_runner
        yield f"{best} Triton", tolerance, functools.partial(triton_runner, graph_sizes=())
    for kind in model_classes:
        yield kind, tolerance, functools.partial(torch_runner, kind)


def max_len_of(config: Any, max_model_len: int | None = None) -> int:
    """Return the longest window to use: `max_model_len`, or else what the model allows."""
    trained_len = getattr(config, "max_position_embeddings", None) or MAX_DEFAULT_LEN
    max_len = max_model_len or min(trained_len, MAX_DEFAULT_LEN)
    # Once a text outgrows the original length, LongRoPE rotates all of its positions by other
    # angles. New queries would then disagree with the keys that are already in the cache.
    for rope in rope_parameters(config):
        if rope.get("rope_type") == "longrope":
            max_len = min(max_len, rope["original_max_position_embeddings"])
    if max_len > trained_len:
        raise StarSDError(
            f"--max-model-len {max_model_len} exceeds the draft model's {trained_len} positions. "
            "Leave it out: longer histories still get drafts."
        )
    if max_model_len and max_len < max_model_len:
        logger.warning(
            "--max-model-len is lowered to %d, beyond which this model changes its position "
            "encoding (LongRoPE). Longer histories still get drafts.",
            max_len,
        )
    return max_len


def cache_size(slabs: Sequence[Slab], longest: int, settings: Settings) -> CacheSize:
    """Divide the cache's bytes between cells and rings. `longest` comes from `max_len_of`."""
    cell_bytes = bytes_of(slabs, per_ring=False)
    ring_bytes = bytes_of(slabs, per_ring=True)
    budget = settings.kv_cache_memory_bytes or _default_kv_bytes(settings)
    min_bytes = slot_len(MIN_MODEL_LEN) * cell_bytes + ring_bytes
    if budget < min_bytes:
        raise StarSDError(
            f"the KV cache needs at least {min_bytes} bytes, and has {max(budget, 0)}. "
            "Raise --kv-cache-memory-bytes or --gpu-memory-utilization."
        )
    num_rings = 0
    if ring_bytes:
        # Cells and rings run out together if the window turns out to have this length.
        assumed_len = longest if settings.max_model_len else min(longest, ASSUMED_LEN)
        slot_bytes = slot_len(assumed_len) * cell_bytes + ring_bytes
        num_rings = min(max(budget // slot_bytes, 1), MAX_SLOTS)
    num_cells = min((budget - num_rings * ring_bytes) // cell_bytes, MAX_CELLS)
    return CacheSize(num_cells - num_cells % CELL_ALIGNMENT, num_rings)


def measure_profile(
    run: Callable[[Batch], object],
    cache: Cache,
    settings: Settings,
    *,
    longest: int,
    vocab_size: int,
    path: str,
) -> Profile:
    """Warm a model up, time its passes, and choose its window.

    `run` runs a pass to its end. The timed passes overwrite the cache, which must hold no session.
    """
    device = cache.device.type
    fitting_len = cache.size.num_cells - BRANCH_CELLS  # the window of a slot that fills the cache
    cost = _time_passes(run, cache, max_len=min(longest, fitting_len, LONG_CONTEXT))
    max_len = longest
    if not settings.max_model_len:
        num_cells = cache.size.num_cells
        chosen_len = default_len(cost, device, lambda length: num_cells // slot_len(length))
        max_len = min(longest, chosen_len)
    if max_len > fitting_len:
        max_len = fitting_len
        logger.warning("The KV cache holds only %d tokens, so that is the window.", max_len)
    return Profile(
        num_slots=_num_slots(cache.size, max_len),
        max_len=max_len,
        vocab_size=vocab_size,
        cost=cost,
        device=device,
        path=path,
        is_recurrent=cache.is_recurrent,
    )


def _num_slots(size: CacheSize, max_len: int) -> int:
    return min(size.num_cells // slot_len(max_len), size.num_rings or MAX_SLOTS)


def _time_passes(run: Callable[[Batch], object], cache: Cache, max_len: int) -> Cost:
    def seconds_of(batch: Batch) -> float:
        start = time.perf_counter()
        run(batch)
        return time.perf_counter() - start

    device = cache.device.type
    num_slots = _num_slots(cache.size, max_len)
    # Host memory that was never written maps to one shared page of zeros, which is unrealistically
    # quick to read. So the cells are written first.
    cache.zero_first_cells(num_timed_cells(max_len, num_slots, device))
    return measure_cost(seconds_of, max_len, num_slots, device)


def _with_profile(
    runner: Runner, settings: Settings, *, longest: int, vocab_size: int, path: str
) -> CachedModel:
    def run(batch: Batch) -> None:
        runner.launch(batch).result()

    profile = measure_profile(
        run, runner.cache, settings, longest=longest, vocab_size=vocab_size, path=path
    )
    return CachedModel(runner, profile)


def _default_kv_bytes(settings: Settings) -> int:
    if settings.device.type != "cuda":
        return CPU_KV_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(settings.device)
    reserved = torch.cuda.memory_reserved(settings.device)
    num_bytes = cuda_kv_bytes(free, total, reserved, settings.gpu_memory_utilization)
    if settings.gpu_memory_utilization is None:
        logger.info(
            "The KV cache takes %.1f GiB, which leaves this GPU to an engine. If the service has "
            "it to itself, add --gpu-memory-utilization %s.",
            num_bytes / 2**30,
            OWN_GPU_SHARE,
        )
    return num_bytes


def cuda_kv_bytes(free: int, total: int, reserved: int, utilization: float | None) -> int:
    """Return the KV cache's size on a GPU that has `free` of its `total` bytes.

    This process has `reserved` bytes already. As in vLLM, `utilization` is the process's share of
    the GPU, weights included. If it is None, the share is one that leaves the GPU to an engine.
    """
    if utilization is None:
        shared = cuda_kv_bytes(free, total, reserved, SHARED_GPU_SHARE)
        return max(shared, min(MIN_CUDA_KV_BYTES, free // 2))
    available = min(int(total * utilization) - reserved, free)
    return available - min(CUDA_HEADROOM_BYTES, available // 2)
