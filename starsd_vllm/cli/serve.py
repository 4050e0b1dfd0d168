"""Run the draft service."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping

from starsd_vllm.cli.config_file import read_config
from starsd_vllm.cli.flags import add_flags, from_flags, require, require_temporary_folder
from starsd_vllm.options import from_environment
from starsd_vllm.service.options import ServiceOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options.")
    add_flags(parser, ServiceOptions)
    parser.epilog = "Each option is also a variable: --max-model-len is STARSD_MAX_MODEL_LEN."


def read_options(args: argparse.Namespace, environ: Mapping[str, str]) -> ServiceOptions:
    """Flags win over variables, and variables over the file."""
    args.model = args.named_model or args.model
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
