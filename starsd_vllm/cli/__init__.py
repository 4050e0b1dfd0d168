"""The `starsd` command. Each subcommand is a module that imports little until it runs."""

from __future__ import annotations

import argparse
import os
import sys
from importlib import metadata
from typing import NoReturn

from starsd_vllm.cli import bench, check, control, eval, keygen, plan, serve, top
from starsd_vllm.errors import StarSDError
from starsd_vllm.logs import log_to_stderr
from starsd_vllm.options import suggest

COMMANDS = {
    "eval": eval,
    "serve": serve,
    "check": check,
    "top": top,
    "control": control,
    "bench": bench,
    "plan": plan,
    "keygen": keygen,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StarSDError(f"{message}. See `{self.prog} --help`.")


def main(argv: list[str] | None = None) -> int:
    parser = _Parser(prog="starsd", description="One draft service for a fleet of vLLM engines.")
    parser.add_argument(
        "--version", action="version", version=f"starsd {metadata.version('starsd-vllm')}"
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(
            subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    log_to_stderr()
    try:
        words = sys.argv[1:] if argv is None else argv
        args, unknown = parser.parse_known_args([_with_dashes(word) for word in words])
        while unknown and not unknown[0].startswith("-") and hasattr(args, "logs"):
            args.logs = [*args.logs, unknown.pop(0)]  # argparse misses those that follow a flag
        if unknown:
            flags = subparsers.choices[args.command]._option_string_actions
            name = unknown[0].partition("=")[0]
            raise StarSDError(f"unknown option {name!r}. {suggest(name, flags)}")
        COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except StarSDError as error:
        print(f"starsd: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _with_dashes(word: str) -> str:
    """As in vLLM, --max_model_len means --max-model-len."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word
