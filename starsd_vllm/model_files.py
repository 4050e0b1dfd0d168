"""Finds a model's files, in its folder or on the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path
from typing import Any


def model_file(model: str, name: str, **hub_options: Any) -> Path:
    """Raises FileNotFoundError if the model has no such file, and what the hub raises."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(model).expanduser()
    try:
        local = folder.is_dir() or folder.is_absolute()
        path = folder / name if local else Path(hf_hub_download(model, name, **hub_options))
    except EntryNotFoundError:
        path = None
    if path is None or not path.is_file():
        raise FileNotFoundError(f"found no {name} in {model}")
    return path
