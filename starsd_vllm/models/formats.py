"""Names the formats that hold a model and that we don't read, with the way to convert each."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any


def foreign_format(name: str, file_names: list[str]) -> str | None:
    """For a model without a config.json."""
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
