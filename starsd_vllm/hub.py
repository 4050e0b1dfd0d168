"""Finds a model's files, from the same flags that `vllm serve` takes.

A model's name may be a local folder, a repository on Hugging Face's hub or on ModelScope, or a path
in an object store. `HubOptions.locate` reduces all of those to a folder or a name on the hub. The
functions at the end of this module take such a result, and download only the files that they need.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.options import boolean, option, text

_BUCKETS = ("s3://", "gs://", "az://")
_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf"]
_PASSED_ON = "This is only copied into the `vllm serve` commands that are printed."


def _json_object(value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError("a JSON object")
    return parsed


def _token(value: Any) -> str | None:
    """Parse `--hf-token`. As in vLLM, true means the token of `hf auth login`, our default."""
    return None if str(value).lower() == "true" else text(value)


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    """The flags of `vllm serve` that say where a model and its tokenizer come from."""

    revision: str | None = option(None, text, "The branch, tag or commit of the model.")
    tokenizer: str | None = option(
        None, text, "The tokenizer's name or folder.", shown_default="the model's"
    )
    tokenizer_revision: str | None = option(
        None, text, "The branch, tag or commit of the tokenizer."
    )
    tokenizer_mode: str = option(
        "auto",
        text,
        "The tokenizer's format. `mistral` reads Mistral's own, and any other mode reads Hugging "
        "Face's.",
    )
    trust_remote_code: bool = option(
        False, boolean, "Run the Python code that comes with the model."
    )
    code_revision: str | None = option(
        None, text, "The branch, tag or commit of the code that comes with the model."
    )
    download_dir: str | None = option(
        None, text, "The folder in which downloads are saved.", shown_default="Hugging Face's cache"
    )
    hf_token: str | None = option(
        None,
        _token,
        "The Hugging Face token with which to download a gated model.",
        shown_default="HF_TOKEN, or that of `hf auth login`",
    )
    hf_config_path: str | None = option(
        None, text, "Another model or folder to take config.json from."
    )
    hf_overrides: Mapping[str, Any] | None = option(
        None, _json_object, "A JSON object of changes to config.json."
    )
    config_format: str = option("auto", text, _PASSED_ON)
    load_format: str = option("auto", text, _PASSED_ON)

    def hub(self) -> dict[str, Any]:
        """Return the keyword arguments that both the hub's and `transformers`' downloads take."""
        cache_dir = self.download_dir and os.path.expanduser(self.download_dir)
        return {"revision": self.revision, "cache_dir": cache_dir, "token": self.hf_token}

    def pretrained(self) -> dict[str, Any]:
        """Return the keyword arguments for `from_pretrained`."""
        code = {"code_revision": self.code_revision} if self.code_revision else {}
        return {**self.hub(), "trust_remote_code": self.trust_remote_code, **code}

    def for_another_model(self) -> HubOptions:
        """Return these options without those that apply to one model only, such as `revision`."""
        return HubOptions(
            trust_remote_code=self.trust_remote_code,
            download_dir=self.download_dir,
            hf_token=self.hf_token,
        )

    def locate(self, name: str, *, weights: bool = False) -> str:
        """Return a local folder or a name on Hugging Face's hub.

        A model from anywhere else is first fetched into a folder, with its weights only if
        `weights` is true.
        """
        name = os.path.expanduser(name)
        if name.lower().startswith(_BUCKETS):
            return _fetch("runai_model_streamer", name, None, self.download_dir, weights)
        on_modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
        if on_modelscope and not os.path.exists(name):
            return _fetch("modelscope", name, self.revision, self.download_dir, weights)
        return name

    def config(self, name: str) -> dict[str, Any]:
        """Return a model's config.json with `hf_overrides` applied. Raises as `model_config`."""
        config = model_config(self.locate(self.hf_config_path or name), **self.hub())
        return _overridden(config, self.hf_overrides or {})

    def vllm_flags(self) -> list[str]:
        """Return the non-default options as flags of `vllm serve`, except the secret token."""
        words = []
        for field in dataclasses.fields(HubOptions):
            value = getattr(self, field.name)
            if value == field.default or field.name == "hf_token":
                continue
            words.append("--" + field.name.replace("_", "-"))
            if value is not True:
                words.append(value if isinstance(value, str) else json.dumps(value))
        return words


def _overridden(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply changes to a config. A nested config, such as `text_config`, keeps its other keys."""
    nested = {
        key: _overridden(config[key], value)
        for key, value in changes.items()
        if key.endswith("_config") and isinstance(config.get(key), dict) and isinstance(value, dict)
    }
    return {**config, **changes, **nested}


@functools.cache
def _fetch(package: str, name: str, revision: str | None, folder: str | None, weights: bool) -> str:
    """Download a model from ModelScope or an object store, and return its local folder.

    `package` is the one that vLLM uses for that source, so the same credentials work.
    """
    try:
        client = importlib.import_module(package)
    except ImportError:
        needed = "modelscope" if package == "modelscope" else '"runai-model-streamer[s3,gcs,azure]"'
        raise StarSDError(f"to fetch {name}: pip install {needed}") from None
    skipped = None if weights else _WEIGHTS
    folder = folder and os.path.expanduser(folder)
    try:
        if package == "modelscope":
            return str(client.snapshot_download(name, revision, folder, ignore_patterns=skipped))
        user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name_digest = hashlib.sha256(name.encode()).hexdigest()[:16]
        copy = Path(folder or user_cache, "starsd", name_digest)
        copy.mkdir(parents=True, exist_ok=True)
        client.pull_files(name.rstrip("/") + "/", str(copy), None, skipped)
    except Exception as error:  # Each store has its own exceptions.
        raise StarSDError(f"cannot fetch {name}: {first_line(error)}.") from None
    if not any(copy.iterdir()):
        raise StarSDError(f"found no files under {name}.")
    return str(copy)


def model_file(model: str, name: str, **hub_options: Any) -> Path:
    """Return the path of one of a model's files, which is downloaded if necessary.

    Raises FileNotFoundError if the model has no such file. The hub's other errors pass through.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(model).expanduser()
    try:
        is_local = folder.is_dir() or folder.is_absolute()
        path = folder / name if is_local else Path(hf_hub_download(model, name, **hub_options))
    except FileNotFoundError:  # The hub is out of reach, and this error's message says so.
        raise
    except EntryNotFoundError:
        path = None
    if path is None or not path.is_file():
        raise FileNotFoundError(f"found no {name} in {model}")
    return path


def file_names(model: str, revision: str | None, token: str | None) -> list[str]:
    """Return the names of a model's files, or an empty list if they cannot be listed."""
    from huggingface_hub import list_repo_files

    with contextlib.suppress(Exception):  # Each of the hub's clients has its own exceptions.
        folder = Path(model)
        if folder.is_dir() or folder.is_absolute():
            return [path.name for path in folder.iterdir()]
        return list_repo_files(model, revision=revision, token=token)
    return []


def model_config(model: str, **hub_options: Any) -> Any:
    """Return a model's config.json. Raises as `model_file`, or ValueError if it is not JSON."""
    return json.loads(model_file(model, "config.json", **hub_options).read_bytes())


def weights_files(model: str, **hub_options: Any) -> list[Path]:
    """Return the paths of all the files that hold a model's weights."""
    names = dict.fromkeys(_weight_map(model, hub_options).values())
    return [model_file(model, name, **hub_options) for name in names]


def weights_file(model: str, suffix: str, **hub_options: Any) -> Path:
    """Return the one file that would hold the tensor whose name ends in `suffix`.

    Of several such tensors, that with the shortest name counts. If the model's index lists none,
    this returns the first file.
    """
    files = _weight_map(model, hub_options)
    matching = [key for key in files if key.endswith(suffix)]
    key = min(matching, key=len, default=next(iter(files)))
    return model_file(model, files[key], **hub_options)


def _weight_map(model: str, hub_options: dict[str, Any]) -> dict[str, str]:
    """Map each tensor's name to the name of its file.

    A checkpoint of a single file has no index. Its map has one entry, under the empty name.
    """
    for name in ("model.safetensors", "pytorch_model.bin"):
        with contextlib.suppress(FileNotFoundError):
            index = model_file(model, f"{name}.index.json", **hub_options)
            return dict(json.loads(index.read_bytes())["weight_map"])
        with contextlib.suppress(FileNotFoundError):
            return {"": model_file(model, name, **hub_options).name}
    raise FileNotFoundError(f"found no weights in {model}")
