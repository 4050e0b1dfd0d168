"""What a target's files say about the k that suits it. This does not import vLLM."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from starsd_vllm.engine.versions import HEAD_METHODS
from starsd_vllm.hub import HubOptions, model_file

# Each family has its own name for the number of its MTP modules, and its own place for that.
_MTP_COUNTS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
    "num_mtp_layers",
)
_SECTIONS = ("text_config", "mtp_config")
# A configuration describes recurrent layers with keys, or with types of layers, like these.
_RECURRENT = re.compile(
    r"mamba|^ssm_|^linear_(attention|attn|conv)|^conv$|conv_L_cache|hybrid_override_pattern"
    r"|attn_type_list|layer_group_size"
)


class OwnHead(NamedTuple):
    method: str
    num_modules: int = 1
    verifier: str | None = None  # the real target, if the checkpoint holds only the head

    def usable_k(self, k: int) -> int:
        """vLLM runs the modules of an MTP head in whole rounds."""
        return k if k < self.num_modules else k - k % self.num_modules


def find_head(target: str, options: HubOptions) -> OwnHead | None:
    try:
        return _in_config(options.config(target)) or _in_subfolder(target, options)
    except (OSError, ValueError):  # such as a tokenizer's folder, which has no config.json
        return None


def text_config(model: str, options: HubOptions) -> dict[str, Any]:
    """It is empty for a tokenizer's folder, which has no config.json."""
    try:
        config = options.config(model)
    except (OSError, ValueError):
        return {}
    return config.get("text_config") or config


def is_hybrid(target: str, options: HubOptions) -> bool:
    """Whether it has recurrent layers, for which vLLM keeps a state at each position of a draft."""
    config = text_config(target, options)
    names = [key for key, value in config.items() if value]
    names += config.get("layer_types") or config.get("layers_block_type") or []
    return any(_RECURRENT.search(str(name)) for name in names)


def _in_config(config: dict[str, Any]) -> OwnHead | None:
    speculators = config.get("speculators_config") or {}
    if (method := speculators.get("algorithm")) in HEAD_METHODS:
        return OwnHead(method, verifier=(speculators.get("verifier") or {}).get("name_or_path"))
    sections = [config, *(config.get(name) or {} for name in _SECTIONS)]
    count = max(section.get(name) or 0 for section in sections for name in _MTP_COUNTS)
    return OwnHead("mtp", count) if count > 0 else None


def _in_subfolder(target: str, options: HubOptions) -> OwnHead | None:
    """vLLM looks in the subfolder that has the method's name. For two, it reads the target."""
    for method in (method for method in HEAD_METHODS if method not in ("mtp", "dfly")):
        try:
            model_file(options.locate(target), f"{method}/config.json", **options.hub())
        except FileNotFoundError:
            continue
        return OwnHead(method)
    return None
