"""Run the draft service."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from starsd_vllm.cli.flags import add_flags, from_flags, require, require_temporary_folder
from starsd_vllm.errors import StarSDError
from starsd_vllm.options import from_environment, from_mapping, name_of
from starsd_vllm.service.options import ServiceOptions

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options.")
    add_flags(parser, ServiceOptions)
    parser.epilog = "Each option is also a variable: --max-model-len is STARSD_MAX_MODEL_LEN."


def read_options(args: argparse.Namespace, environ: Mapping[str, str]) -> ServiceOptions:
    """Flags win over variables, and variables over the file."""
    args.model = args.models or args.model
    path = args.config or environ.get("STARSD_CONFIG")
    values = read_config(path) if path else {}
    values |= from_environment(ServiceOptions, environ) | from_flags(ServiceOptions, args)
    options = ServiceOptions(**values)
    options.check()
    return options


def run(args: argparse.Namespace) -> None:
    require("memory" if args.memory_only else "service", "prometheus_client", "waitress", "yaml")
    options = read_options(args, os.environ)
    if not options.memory_only:
        require("service", "torch", "transformers")
        require_temporary_folder()
    from starsd_vllm.service import server
    from starsd_vllm.sources import loading

    server.serve(options, loading.load_source)


def read_config(path: str) -> dict[str, Any]:
    import yaml

    try:
        # Nodes, not values: YAML would make a number of the revision 1234e56, and drop repeats.
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StarSDError(f"cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise StarSDError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StarSDError(f"{path} must have lines of the form `option: value`.")
    values: dict[str, Any] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}: "
        if isinstance(key, yaml.ScalarNode) and isinstance(node, yaml.ScalarNode):
            value = None if node.tag.endswith(":null") else node.value
        elif _is_list_of_names(node) and name_of(key.value) == "model":
            value = [each.value for each in node.value]
        elif isinstance(node, yaml.MappingNode) and name_of(key.value) == "hf_overrides":
            try:
                value = yaml.safe_load(yaml.serialize(node))
            except yaml.YAMLError:
                raise StarSDError(f"{where}{key.value} must hold plain values.") from None
        else:
            raise StarSDError(f"{where}an option takes one value, not a list or a section.")
        if name_of(key.value) == "version":
            if node.value.strip() not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
                raise StarSDError(f"{where}this release reads version {FORMAT_VERSION} only.")
            continue
        parsed = from_mapping(ServiceOptions, {key.value: value}, where)
        if parsed.keys() & values.keys():
            raise StarSDError(f"{where}{key.value} is given twice.")
        values |= parsed
    return values


def _is_list_of_names(node: Any) -> bool:
    return bool(node.id == "sequence" and all(each.id == "scalar" for each in node.value))
