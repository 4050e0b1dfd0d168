"""What the commands share: flags from a class of options, and checks before the work."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import tempfile
from typing import Any

from starsd_vllm.errors import StarSDError
from starsd_vllm.hub import HubOptions
from starsd_vllm.options import boolean, from_mapping, placeholder_of


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, cls: Any, only: tuple[str, ...] = ()) -> None:
    as_in_vllm = parser.add_argument_group("where the model is, as for `vllm serve`")
    for field in dataclasses.fields(cls):
        if only and field.name not in only:
            continue
        help = f"{field.metadata['help']} (default: {field.metadata['shown_default']})"
        help = help.replace("`", "").replace("%", "%%")
        group = as_in_vllm if field in dataclasses.fields(HubOptions) else parser
        if field.metadata["parse"] is boolean:
            group.add_argument(
                flag_of(field.name), action=argparse.BooleanOptionalAction, help=help
            )
        else:
            nargs = "?" if field.name == "hf_token" else None  # vLLM takes it bare too
            metavar = placeholder_of(field.name, field.metadata["parse"])
            group.add_argument(flag_of(field.name), metavar=metavar, nargs=nargs, help=help)


def from_flags(cls: Any, args: argparse.Namespace) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(cls)]
    return from_mapping(cls, {flag_of(name): getattr(args, name, None) for name in names})


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise StarSDError(f'this needs {module}: pip install "starsd-vllm[{extra}]"')


def require_temporary_folder() -> None:
    """Without one, even importing a model's code fails."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        raise StarSDError(
            "there is no writable temporary folder. Set TMPDIR, or mount a volume at /tmp."
        ) from None
