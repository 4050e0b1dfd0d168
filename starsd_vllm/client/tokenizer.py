"""Loads an engine's vocabulary without `transformers`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.vocabulary import Vocabulary


def load_vocabulary(tokenizer: Any) -> Vocabulary:
    """`tokenizer` is a model's name, a folder, a tokenizer.json, or a loaded tokenizer."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    if hasattr(tokenizer, "get_vocab"):
        return Vocabulary.of(tokenizer)
    if not isinstance(tokenizer, str | os.PathLike):
        raise StarSDError("tokenizer must be a model's name, a path or a loaded tokenizer.")
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name, path = os.fspath(tokenizer), Path(tokenizer)
    try:
        if not path.is_file():
            local = path.is_dir() or path.is_absolute()
            path = (
                path / "tokenizer.json" if local else Path(hf_hub_download(name, "tokenizer.json"))
            )
        loaded = Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower
        cause = str(error).strip().partition("\n")[0]
        raise StarSDError(
            f"cannot load the tokenizer.json of {name!r} ({cause}). Give the target model's "
            "name or folder, or a loaded tokenizer."
        ) from None
    return Vocabulary.of(loaded, name)
