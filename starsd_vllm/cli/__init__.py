"""The `starsd` command, which hands each subcommand to a module of this package.

Such a module has `add_arguments(parser)` and `run(args)`. Its docstring is the text of its
`--help`, and the first paragraph is its entry in `starsd --help`. All of these modules are imported
for every command, so each imports anything heavy, such as NumPy or torch, only when it runs.
"""

from __future__ import annotations

import argparse
import os
import sys
import textwrap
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

_DESCRIPTION = """\
starsd is a speculative-decoding service for a fleet of vLLM engines. The engines share one draft
model, and can draft from each other's answers.
"""
_EPILOG = """\
`starsd COMMAND --help` explains each command. The usual order is:

  starsd eval requests.jsonl --target TARGET          # Would it pay?
  starsd serve DRAFT_MODEL                            # Run the service.
  starsd check tcp://127.0.0.1:7400 --target TARGET   # Get vLLM's flags.
  starsd top                                          # Is it helping?
"""

# A shell reports these for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    """Reports a mistake as every other error is reported, in one line and with exit status 1."""

    def error(self, message: str) -> NoReturn:
        raise StarSDError(f"{message}. See `{self.prog} --help`.")


class _Formatter(argparse.HelpFormatter):
    """Keeps paragraphs and indented examples, and never breaks a flag at its hyphens."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        paragraphs = []
        for paragraph in text.strip("\n").split("\n\n"):
            if not paragraph.startswith(" "):
                paragraph = "\n".join(self._split_lines(paragraph, width - len(indent)))
            paragraphs.append(textwrap.indent(paragraph, indent))
        return "\n\n".join(paragraphs)


def main(argv: list[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    log_to_stderr()
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as under `| head`. Python would fail again in its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except StarSDError as error:
        print(f"starsd: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="starsd", description=_DESCRIPTION, epilog=_EPILOG, formatter_class=_Formatter
    )
    parser.add_argument(
        "--version", action="version", version=f"starsd {metadata.version('starsd-vllm')}"
    )
    subparsers = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, module in COMMANDS.items():
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n\n")[0],
            description=description,
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        module.add_arguments(subparser)

    args, unknown = parser.parse_known_args([_with_dashes(word) for word in words])
    # argparse misses any logs that are named after a flag.
    while unknown and not unknown[0].startswith("-") and hasattr(args, "logs"):
        args.logs = [*args.logs, unknown.pop(0)]
    if unknown:
        flags = subparsers.choices[args.command]._option_string_actions
        name = unknown[0].partition("=")[0]
        raise StarSDError(f"unknown option {name!r}. {suggest(name, flags)}")
    return args


def _with_dashes(word: str) -> str:
    """Spells a flag with dashes, since as in vLLM, --max_model_len means --max-model-len."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value
