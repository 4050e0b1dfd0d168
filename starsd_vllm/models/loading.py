"""Loads the draft model that `starsd serve` was given."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.model_files import model_config
from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.models.cpus import num_cpus
from starsd_vllm.models.eagle.checkpoint import read_checkpoint
from starsd_vllm.models.eagle.paged_head import PagedHead
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.models.paged_model import PagedModel
from starsd_vllm.models.paths import Settings, build_model
from starsd_vllm.models.self_check import SAMPLE_TEXT
from starsd_vllm.protocol.messages import Target
from starsd_vllm.protocol.target import describe, state_bytes
from starsd_vllm.protocol.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    model: PagedModel
    vocabulary: Vocabulary


class LoadedHead(NamedTuple):
    model: PagedHead
    vocabulary: Vocabulary
    target: Target  # the states that it reads


# It is shown a `transformers` causal LM and its device, before the KV cache fills that.
OnLoad = Callable[[Any, torch.device], None]


def load_model(options: ModelOptions, on_load: OnLoad | None = None) -> LoadedModel | LoadedHead:
    settings = settings_for(options)
    torch.set_num_threads(settings.threads)
    if settings.threads > num_cpus():
        logger.warning("--threads exceeds the %d CPUs allowed here, which is slower.", num_cpus())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = os.path.expanduser(str(options.model))
    logger.info("Loading %s on %s, with %d CPU threads.", name, settings.device, settings.threads)
    loaded: LoadedModel | LoadedHead
    if target := options.target_model or _named_target(name, options.revision):
        loaded = _load_head(name, os.path.expanduser(target), options, settings)
    else:
        loaded = _load_causal_lm(name, options, settings, on_load)
    _return_memory()
    profile = loaded.model.profile
    num_tokens = profile.num_pages * PAGE_SIZE
    logger.info("The KV cache holds %d tokens, and the window is %d.", num_tokens, profile.max_len)
    if profile.num_carries:
        logger.info("It holds the recurrent state of about %d sessions.", profile.num_carries // 2)
    return loaded


def _load_causal_lm(
    name: str, options: ModelOptions, settings: Settings, on_load: OnLoad | None
) -> LoadedModel:
    source = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    with _explained(name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=settings.dtype, output_loading_info=True, **source
        )
        if missing := sorted(report["missing_keys"]):
            raise StarSDError(
                f"cannot run {name} as {type(model).__name__}: its checkpoint lacks {missing[0]}. "
                "If it is an EAGLE head, add --target-model."
            )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
    if not (sample := tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False)):
        raise StarSDError(f"{name} has no tokenizer. Save one in the same folder.")
    if on_load:
        on_load(model, settings.device)
    num_ids = model.get_input_embeddings().num_embeddings
    paged = build_model(model, [id_ % num_ids for id_ in sample], settings)
    return LoadedModel(paged, Vocabulary.of(tokenizer, name))


def _named_target(name: str, revision: str | None) -> str | None:
    """A head from `speculators` names its target."""
    with _explained(name):
        config = model_config(name, revision=revision)
    target = config.get("speculators_config", {}).get("verifier", {}).get("name_or_path")
    if not target and "draft_vocab_size" in config:
        raise StarSDError(f"{name} is an EAGLE head. Add --target-model, with the model it is for.")
    return str(target) if target else None


def _load_head(name: str, target: str, options: ModelOptions, settings: Settings) -> LoadedHead:
    with _explained(target):
        source = {"trust_remote_code": options.trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(target, **source)
        vocabulary = Vocabulary.of(
            transformers.AutoTokenizer.from_pretrained(target, **source), target
        )
    with _explained(name):
        checkpoint = read_checkpoint(name, options.revision, target, config)
    layers = checkpoint.aux_layers
    described = describe(target, config.get_text_config().to_dict(), "float32", layers)
    head = PagedHead(checkpoint, settings, state_bytes(described))
    logger.info("This head reads %s of %s.", f"layers {layers}" if layers else "the end", target)
    return LoadedHead(head, vocabulary, described)


def settings_for(options: ModelOptions) -> Settings:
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
        threads=options.threads or max(1, min(num_cpus() // 2, 8)),
        max_model_len=options.max_model_len,
        kv_cache_memory_bytes=options.kv_cache_memory_bytes,
        gpu_memory_utilization=options.gpu_memory_utilization,
        enforce_eager=options.enforce_eager,
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise StarSDError(f"cannot load the model {name!r}: there is no such folder.")
    try:
        yield
    except StarSDError:
        raise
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
