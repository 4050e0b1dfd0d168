"""Command-line flags from a class of options."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from starsd_vllm.options import boolean, from_mapping


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, cls: Any) -> None:
    for field in dataclasses.fields(cls):
        help = f"{field.metadata['help']} (default: {field.metadata['shown_default']})"
        help = help.replace("`", "").replace("%", "%%")
        if field.metadata["parse"] is boolean:
            parser.add_argument(
                flag_of(field.name), action=argparse.BooleanOptionalAction, help=help
            )
        else:
            parser.add_argument(flag_of(field.name), metavar="VALUE", help=help)


def from_flags(cls: Any, args: argparse.Namespace) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(cls)]
    return from_mapping(cls, {flag_of(name): getattr(args, name) for name in names})
