"""`--help` says what to give each option."""

import re

import pytest

from starsd_vllm.cli import COMMANDS, main


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    return capsys.readouterr().out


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
