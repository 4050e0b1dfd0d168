"""Makes a command's flags from its class of options, and checks for what the command needs."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import tempfile
from collections.abc import Collection, Mapping
from typing import Any

from starsd_vllm.client.options import ClientOptions
from starsd_vllm.errors import StarSDError
from starsd_vllm.hub import HubOptions
from starsd_vllm.options import boolean, from_environment, from_mapping, placeholder_of


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser,
    cls: Any,
    only: tuple[str, ...] = (),
    sections: Mapping[str, Collection[str]] | None = None,
) -> None:
    """Adds a flag for each field of a class of options, or `only` for those of these names.

    `sections` has titles for `--help`, each with the names of the fields that go under it. argparse
    neither parses the values nor knows the defaults, so a flag that was not given is None.
    """
    hub_names = [field.name for field in dataclasses.fields(HubOptions)]
    sections = {**(sections or {}), "where the model is, as for vllm serve": hub_names}
    groups: dict[str, argparse._ActionsContainer] = {}
    for title, names in sections.items():
        groups |= dict.fromkeys(names, parser.add_argument_group(title))
    for field in dataclasses.fields(cls):
        if only and field.name not in only:
            continue
        group = groups.get(field.name, parser)
        flag = flag_of(field.name)
        if field.metadata["parse"] is boolean:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=_help_of(field))
        else:
            nargs = "?" if field.name == "hf_token" else None  # vLLM takes it with no value too.
            metavar = placeholder_of(field.name, field.metadata["parse"])
            group.add_argument(flag, metavar=metavar, nargs=nargs, help=_help_of(field))


def _help_of(field: dataclasses.Field[Any]) -> str:
    """An option's text for `--help`: with its default if it has one, and without Markdown."""
    text: str = field.metadata["help"]
    default = field.metadata["shown_default"]
    if field.metadata["parse"] is boolean:
        default = {"true": "on", "false": "off"}.get(default, default)
    if field.default is not None or default != "none":
        text += f" Default: {default}."
    return text.replace("`", "").replace("%", "%%")


def from_flags(cls: Any, args: argparse.Namespace) -> dict[str, Any]:
    """The parsed values of those flags of a class of options that were given."""
    names = [field.name for field in dataclasses.fields(cls)]
    return from_mapping(cls, {flag_of(name): getattr(args, name, None) for name in names})


def client_options_of(args: argparse.Namespace) -> dict[str, Any]:
    """An engine's options, from the variables that an engine reads and from flags, which win."""
    return from_environment(ClientOptions, os.environ) | from_flags(ClientOptions, args)


def require(extra: str, *modules: str) -> None:
    """Fails with the line that installs this extra of our package, if a module is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise StarSDError(f'this needs {module}: pip install "starsd-vllm[{extra}]"')


def require_temporary_folder() -> None:
    """Fails clearly if there is none, since even importing a model's code would fail."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        raise StarSDError(
            "there is no writable temporary folder. Set TMPDIR, or mount a volume at /tmp."
        ) from None
