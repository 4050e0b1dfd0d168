"""Loads an engine's vocabulary without `transformers`."""

from __future__ import annotations

import os
from typing import Any

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.model_files import model_file
from starsd_vllm.protocol.vocabulary import Vocabulary


def load_vocabulary(tokenizer: Any) -> Vocabulary:
    """`tokenizer` is a model's name, a folder, a tokenizer.json, or a loaded tokenizer."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    from tokenizers import Tokenizer

    if isinstance(tokenizer, Tokenizer) or hasattr(tokenizer, "get_vocab"):
        return Vocabulary.of(tokenizer)
    if not isinstance(tokenizer, str | os.PathLike):
        raise StarSDError("tokenizer must be a model's name, a path or a loaded tokenizer.")
    name = os.fspath(tokenizer)
    try:
        path = name if os.path.isfile(name) else model_file(name, "tokenizer.json")
        loaded = Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise StarSDError(
            f"cannot load the tokenizer.json of {name!r} ({first_line(error)}). Give the target "
            "model's name or folder, or a loaded tokenizer."
        ) from None
    return Vocabulary.of(loaded, name)
