"""Loads the draft model that `starsd serve` was given."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.hub import HubOptions, file_names
from starsd_vllm.models.interface import Profile
from starsd_vllm.models.options import ModelOptions
from starsd_vllm.models.paths import Settings, build_model
from starsd_vllm.models.runner import CachedModel
from starsd_vllm.models.self_check import SAMPLE_TEXT
from starsd_vllm.protocol.vocabulary import Vocabulary, load_tokenizer

logger = logging.getLogger(__name__)


# A quota and its period, in microseconds, under cgroup v2 and v1.
_LIMIT_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


class LoadedModel(NamedTuple):
    model: CachedModel
    vocabulary: Vocabulary


# It is shown a `transformers` causal LM and its device, before the KV cache fills that.
OnLoad = Callable[[Any, torch.device], None]


def load_model(options: ModelOptions, on_load: OnLoad | None = None) -> LoadedModel:
    settings = start_loading(options)
    loaded = _load_causal_lm(str(options.model), options, settings, on_load)
    finish_loading(loaded.model.profile)
    return loaded


def start_loading(options: ModelOptions) -> Settings:
    """Set this process up for the model's device and threads."""
    settings = settings_for(options)
    torch.set_num_threads(settings.threads)
    if settings.threads > num_cpus():
        logger.warning("--threads exceeds the %d CPUs allowed here, which is slower.", num_cpus())
    quieten_transformers()
    logger.info(
        "Loading %s on %s, with %d CPU threads.", options.model, settings.device, settings.threads
    )
    return settings


def finish_loading(profile: Profile) -> None:
    """Call it once nothing refers to the checkpoint's own weights."""
    _return_memory()
    logger.info(
        "The KV cache holds %d sessions, and the window is %d tokens.",
        profile.num_slots,
        profile.max_len,
    )


def read_config(name: str, options: HubOptions) -> dict[str, Any]:
    try:
        with explained(name):
            return options.config(name)
    except StarSDError:
        names = file_names(options.locate(name), options.revision, options.hf_token)
        if advice := foreign_format(name, names):
            raise StarSDError(f"cannot load the model {name!r}: {advice}.") from None
        raise


def quieten_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_pretrained(
    name: str, given: dict[str, Any], options: HubOptions, dtype: torch.dtype
) -> Any:
    """The draft model as `transformers` runs it. `given` is from `read_config`."""
    source = options.pretrained()
    advice = quantized_format(given)
    overrides = options.hf_overrides or {}
    with explained(name, advice):
        config = transformers.AutoConfig.from_pretrained(
            options.locate(options.hf_config_path or name), **source, **overrides
        )
        # `from_pretrained` passes over the fields that config.json lacks.
        config.update({k: v for k, v in overrides.items() if not hasattr(config, k)})
        if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "fp8":
            config.quantization_config["dequantize"] = True
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            options.locate(name, weights=True),
            config=config,
            generation_config=transformers.GenerationConfig(),  # or it would read config.json
            dtype=dtype,
            output_loading_info=True,
            **source,
        )
    if missing := sorted(report["missing_keys"]):
        fix = advice or "if it is an EAGLE head, add --target-model"
        raise StarSDError(
            f"cannot run {name} as {type(model).__name__}: its checkpoint lacks {missing[0]}. "
            f"{fix[0].upper()}{fix[1:]}."
        )
    if advice and getattr(model, "is_quantized", False):
        logger.warning("%s may draft slowly, since %s.", name, advice)
    return model


def _load_causal_lm(
    name: str, options: HubOptions, settings: Settings, on_load: OnLoad | None
) -> LoadedModel:
    model = load_pretrained(name, read_config(name, options), options, settings.dtype)
    tokenizer = load_tokenizer(name, options)
    sample = tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False)
    if on_load:
        on_load(model, settings.device)
    num_ids = model.get_input_embeddings().num_embeddings
    cached = build_model(model, [id_ % num_ids for id_ in sample], settings)
    return LoadedModel(cached, Vocabulary.of(tokenizer, options.tokenizer or name))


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
def explained(name: str, advice: str | None = None) -> Iterator[None]:
    """Turn a failure to load `name` into an error that says what to do."""
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise StarSDError(f"cannot load the model {name!r}: there is no such folder.")
    try:
        yield
    except StarSDError:
        raise
    except Exception as error:  # the hub, the file formats and the models each have their own
        if advice:
            raise StarSDError(f"cannot load {name!r} ({first_line(error)}): {advice}.") from None
        raise StarSDError(
            f"cannot load the model {name!r}: {first_line(error)}. Give a causal LM's Hugging "
            "Face name or its folder, and set HF_TOKEN if it is gated."
        ) from None


def _return_memory() -> None:
    """glibc keeps the freed float32 weights for itself unless it is asked."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def num_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of its node's CPUs, and is stopped whenever it exceeds its limit."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                return max(1, min(count or 1, quota // period))
    return count or 1


def foreign_format(name: str, file_names: list[str]) -> str | None:
    """Advice for a model without a config.json, if its files show another format."""
    # vLLM names a quantization in a hub's repository as in owner/model:Q4_K_M.
    if re.search(r":\w+$", name) or any(each.endswith(".gguf") for each in [name, *file_names]):
        return (
            "it is in the GGUF format. Serve the model that it was made from, or convert it with "
            "transformers: AutoModelForCausalLM.from_pretrained(FOLDER, gguf_file=FILE), and then "
            "save_pretrained"
        )
    if "adapter_config.json" in file_names:
        return (
            "it is a PEFT adapter. Serve its base model, or merge the two with peft: "
            "AutoPeftModelForCausalLM.from_pretrained(FOLDER).merge_and_unload(), and then "
            "save_pretrained"
        )
    if "params.json" in file_names:
        return (
            "it is in Mistral's own format. Serve its release in Hugging Face's format, or convert "
            "it with transformers' convert_mistral_weights_to_hf.py"
        )
    return None


def quantized_format(config: Mapping[str, Any]) -> str | None:
    if not (quantization := config.get("quantization_config")):
        return None
    return (
        f"it is quantized with {quantization.get('quant_method', 'a method that it does not name')}"
        ", which our fast paths don't read. Serve the unquantized model that it was made from, or "
        "dequantize it with the tool that made it"
    )
