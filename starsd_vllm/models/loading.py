"""Loads the draft model that `starsd serve` was given.

This module resolves the options, reads the checkpoint with `transformers`, and turns each failure
into an error that says what to do. `paths.py` then builds the forward pass. A head is loaded by
`eagle/cached_head.py`, with the same steps before and after.
"""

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

# The files that hold a container's CPU quota and then its period, both in microseconds.
_CPU_LIMIT_FILES = (
    ("cpu.max",),  # cgroup v2
    ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"),  # cgroup v1
)


class LoadedModel(NamedTuple):
    model: CachedModel
    vocabulary: Vocabulary


# A callback that gets the `transformers` causal LM and its device. It is called before the KV cache
# is sized, so it can still allocate memory there.
OnLoad = Callable[[Any, torch.device], None]


def load_model(options: ModelOptions, on_load: OnLoad | None = None) -> LoadedModel:
    settings = start_loading(options)
    # This is a call of its own, so that nothing refers to the checkpoint's weights after it.
    loaded = _load_causal_lm(str(options.model), options, settings, on_load)
    finish_loading(loaded.model.profile)
    return loaded


def start_loading(options: ModelOptions) -> Settings:
    """Resolve the options, and set this process up for the model's device and threads."""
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
    """Release the checkpoint's weights, which nothing may refer to any more, and log the sizes."""
    _return_memory()
    logger.info(
        "The KV cache holds %d sessions, and the window is %d tokens.",
        profile.num_slots,
        profile.max_len,
    )


def read_config(name: str, options: HubOptions) -> dict[str, Any]:
    """Return a model's config.json. If that fails, the error names any other format that it has."""
    try:
        with explain_load_errors(name):
            return options.config(name)
    except StarSDError:
        names = file_names(options.locate(name), options.revision, options.hf_token)
        advice = _advice_for_foreign_format(name, names)
        if advice:
            raise StarSDError(f"cannot load the model {name!r}: {advice}.") from None
        raise


def quieten_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_pretrained(
    name: str, config_json: dict[str, Any], options: HubOptions, dtype: torch.dtype
) -> Any:
    """Load a causal LM with `transformers`. `config_json` comes from `read_config`."""
    hub_arguments = options.pretrained()
    advice = _advice_for_quantization(config_json)
    overrides = options.hf_overrides or {}
    with explain_load_errors(name, advice):
        config = transformers.AutoConfig.from_pretrained(
            options.locate(options.hf_config_path or name), **hub_arguments, **overrides
        )
        # `from_pretrained` ignores overrides of fields that the config does not have.
        config.update({k: v for k, v in overrides.items() if not hasattr(config, k)})
        quantization = getattr(config, "quantization_config", None) or {}
        if quantization.get("quant_method") == "fp8":
            config.quantization_config["dequantize"] = True
        model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            options.locate(name, weights=True),
            config=config,
            # Without a generation config, `transformers` would read config.json to make one.
            generation_config=transformers.GenerationConfig(),
            dtype=dtype,
            output_loading_info=True,
            **hub_arguments,
        )
    missing = sorted(loading_info["missing_keys"])
    if missing:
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
    # The tokenizer may have more ids than the model has embeddings.
    cached = build_model(model, [id_ % num_ids for id_ in sample], settings)
    return LoadedModel(cached, Vocabulary.of(tokenizer, options.tokenizer or name))


def settings_for(options: ModelOptions) -> Settings:
    """Resolve each `auto` in the options, and select the GPU if the model is to run on one."""
    device_name = options.device
    if device_name == "auto":
        device_name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device_name)
    on_gpu = device.type == "cuda"
    if on_gpu:
        if (device.index or 0) >= torch.cuda.device_count():
            raise StarSDError(
                f"--device {options.device}: torch sees {torch.cuda.device_count()} GPUs. Check "
                "the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
        torch.cuda.set_device(device.index or 0)
    dtype = options.dtype
    if dtype == "auto":
        if not on_gpu:
            dtype = "float32"
        elif torch.cuda.is_bf16_supported(including_emulation=False):
            dtype = "bfloat16"
        else:
            dtype = "float16"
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
def explain_load_errors(name: str, advice: str | None = None) -> Iterator[None]:
    """Turn a failure to load `name` into an error that says what to do."""
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise StarSDError(f"cannot load the model {name!r}: there is no such folder.")
    try:
        yield
    except StarSDError:
        raise
    except Exception as error:  # The hub, the file formats and the models each raise their own.
        if advice:
            raise StarSDError(f"cannot load {name!r} ({first_line(error)}): {advice}.") from None
        raise StarSDError(
            f"cannot load the model {name!r}: {first_line(error)}. Give a causal LM's Hugging "
            "Face name or its folder, and set HF_TOKEN if it is gated."
        ) from None


def _return_memory() -> None:
    """Return freed memory to the system. Unless asked, glibc holds on to the freed weights."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def num_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how many CPUs this process may use.

    A container sees all of its node's CPUs, but is throttled whenever it exceeds its quota.
    """
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _CPU_LIMIT_FILES:
        # Without a limit, the quota is "max" in cgroup v2, which raises ValueError, and -1 in v1.
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return max(1, min(count or 1, quota // period))
    return count or 1


def _advice_for_foreign_format(name: str, file_names: list[str]) -> str | None:
    """Say what to do about a model without a config.json, if its files show another format."""
    # vLLM selects a GGUF file in a hub's repository with a name such as owner/model:Q4_K_M.
    names_quantization = re.search(r":\w+$", name)
    if names_quantization or any(path.endswith(".gguf") for path in [name, *file_names]):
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


def _advice_for_quantization(config: Mapping[str, Any]) -> str | None:
    """Say what to do about a quantized checkpoint. Return None for one that is not quantized."""
    quantization = config.get("quantization_config")
    if not quantization:
        return None
    method = quantization.get("quant_method", "a method that it does not name")
    return (
        f"it is quantized with {method}, which our fast paths don't read. Serve the unquantized "
        "model that it was made from, or dequantize it with the tool that made it"
    )
