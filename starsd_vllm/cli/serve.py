"""Run the draft service.

The service drafts for all engines that connect to it, with one or more draft models. It also passes
answers between engines that name the same scope. With --memory-only it does just that, and needs no
model and no GPU.
"""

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

FORMAT_VERSION = 1  # of the --config file

_EXAMPLES = """\
Each option is also an environment variable: --max-model-len is STARSD_MAX_MODEL_LEN. Flags override
variables, and variables override --config. For example:

  starsd serve HuggingFaceTB/SmolLM2-135M-Instruct
  starsd serve --memory-only --state-dir /var/lib/starsd
  starsd serve DRAFT_MODEL --host 0.0.0.0 --keys keys
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL ...] [options]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help="A draft model to serve, as with --model."
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="Read options from this YAML file, which has lines such as max-model-len: 2048.",
    )
    add_flags(parser, ServiceOptions)


def run(args: argparse.Namespace) -> None:
    require("memory" if args.memory_only else "service", "prometheus_client", "waitress", "yaml")
    options = read_options(args, os.environ)
    if not options.memory_only:
        require("service", "torch", "transformers")
        require_temporary_folder()
    from starsd_vllm.service import server
    from starsd_vllm.sources import loading

    server.serve(options, loading.load_source)


def read_options(args: argparse.Namespace, environ: Mapping[str, str]) -> ServiceOptions:
    """The service's options. Flags win over variables, and variables over the config file."""
    args.model = args.models or args.model
    path = args.config or environ.get("STARSD_CONFIG")
    values = read_config(path) if path else {}
    values |= from_environment(ServiceOptions, environ) | from_flags(ServiceOptions, args)
    options = ServiceOptions(**values)
    options.check()
    return options


def read_config(path: str) -> dict[str, Any]:
    """The parsed options in a YAML file. An error names the line that is wrong."""
    import yaml

    try:
        # This reads nodes and not values, since YAML would make a number of the revision 1234e56,
        # and would hide a key that comes twice.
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
        value = _value_of(key, node, where)
        if name_of(key.value) == "version":
            if node.value.strip() not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
                raise StarSDError(f"{where}this release reads version {FORMAT_VERSION} only.")
            continue
        parsed = from_mapping(ServiceOptions, {key.value: value}, where)
        if parsed.keys() & values.keys():
            raise StarSDError(f"{where}{key.value} is given twice.")
        values |= parsed
    return values


def _value_of(key: Any, node: Any, where: str) -> Any:
    """An option's value as typed. Only `model` may be a list, and `hf-overrides` a section."""
    import yaml

    if isinstance(key, yaml.ScalarNode) and isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    name = name_of(key.value)
    is_list = isinstance(node, yaml.SequenceNode)
    if name == "model" and is_list and all(each.id == "scalar" for each in node.value):
        return [each.value for each in node.value]
    if name == "hf_overrides" and isinstance(node, yaml.MappingNode):
        try:
            return yaml.safe_load(yaml.serialize(node))
        except yaml.YAMLError:
            raise StarSDError(f"{where}{key.value} must hold plain values.") from None
    raise StarSDError(f"{where}an option takes one value, not a list or a section.")
