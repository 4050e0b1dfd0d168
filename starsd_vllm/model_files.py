"""Finds a model's files, in its folder or on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import json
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
    except FileNotFoundError:  # the hub is out of reach, and its message says so
        raise
    except EntryNotFoundError:
        path = None
    if path is None or not path.is_file():
        raise FileNotFoundError(f"found no {name} in {model}")
    return path


def file_names(model: str, revision: str | None, token: str | None) -> list[str]:
    """None at all, if they cannot be listed."""
    from huggingface_hub import list_repo_files

    with contextlib.suppress(Exception):  # the hub's clients each have their own
        if (folder := Path(model)).is_dir() or folder.is_absolute():
            return [path.name for path in folder.iterdir()]
        return list_repo_files(model, revision=revision, token=token)
    return []


def model_config(model: str, **hub_options: Any) -> Any:
    return json.loads(model_file(model, "config.json", **hub_options).read_bytes())


def weights_files(model: str, **hub_options: Any) -> list[Path]:
    names = dict.fromkeys(_weight_map(model, hub_options).values())
    return [model_file(model, name, **hub_options) for name in names]


def weights_file(model: str, suffix: str, **hub_options: Any) -> Path:
    """The one file that would hold the tensor whose name ends so."""
    files = _weight_map(model, hub_options)
    key = min((key for key in files if key.endswith(suffix)), key=len, default=next(iter(files)))
    return model_file(model, files[key], **hub_options)


def _weight_map(model: str, hub_options: dict[str, Any]) -> dict[str, str]:
    """Files by tensor. A checkpoint of one file has no index, and stands under the name ""."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        with contextlib.suppress(FileNotFoundError):
            index = model_file(model, f"{name}.index.json", **hub_options)
            return dict(json.loads(index.read_bytes())["weight_map"])
        with contextlib.suppress(FileNotFoundError):
            return {"": model_file(model, name, **hub_options).name}
    raise FileNotFoundError(f"found no weights in {model}")
