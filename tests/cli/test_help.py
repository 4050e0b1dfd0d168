"""`--help` fits a terminal, says what to give each option, and has examples that are right."""

import argparse
import re
import shlex

import pytest

from starsd_vllm.cli import COMMANDS, main
from tests.cli.reading import on_one_line, width_of


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_it_fits_80_columns_and_ends_with_examples_that_parse(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = help_of(command, capsys)
    assert width_of(shown) <= 80
    assert not re.search(r"--[\w-]*-\n", shown)  # No flag is broken at a hyphen.
    examples = shown.rpartition("\n\n")[2].replace("\\\n", "").splitlines()
    for example in examples:
        program, name, *words = shlex.split(example, comments=True)
        assert program == "starsd"
        parser = argparse.ArgumentParser(allow_abbrev=False)
        COMMANDS[name].add_arguments(parser)
        parser.parse_args(words)


def test_it_gives_a_default_only_where_there_is_one(capsys):
    shown = on_one_line(help_of("eval", capsys))
    assert "How many GPUs each engine has. Default: 1." in shown
    assert "pipeline parallelism. Default: on." in shown
    assert "Default: none" not in shown


@pytest.mark.parametrize("command", COMMANDS)
def test_no_option_asks_for_a_mere_value(command, capsys):
    assert not re.search(r"--[\w-]+ \[?VALUE", help_of(command, capsys))


@pytest.mark.parametrize(
    ("command", "usage"),
    [
        ("serve", "--model MODEL"),
        ("serve", "--http-port PORT"),
        ("serve", "--state-dir DIR"),
        ("serve", "--max-model-len N"),
        ("serve", "--session-timeout-s SECONDS"),
        ("serve", "--gpu-memory-utilization FRACTION"),
        ("serve", "--kv-cache-memory-bytes SIZE"),
        ("serve", "--memory-tokens COUNT"),
        ("serve", "--memory-max-age DURATION"),
        ("serve", "--quantization {auto,none,int8}"),
        ("bench", "--timeout-ms MS|auto"),
        ("control", "--gone ID,..."),
        ("eval", "--engine-metrics URL|FILE"),
        ("eval", "--head-acceptance FRACTION,..."),
    ],
)
def test_a_placeholder_follows_from_the_options_parser_and_name(command, usage, capsys):
    assert f"  {usage}" in help_of(command, capsys)
