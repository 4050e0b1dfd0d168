"""Declares options once, as dataclass fields, and parses their values.

Each field is made by `option`, which records its default, its parser and its help text. The flags,
the `STARSD_*` variables, the keys of config files and the manual's reference page all come from
those fields. For example:

    weight: float = option(1, number(0.01, 100), "The engine's share of a busy service.")

The parsers are in the second half of this module.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from starsd_vllm.errors import StarSDError

# A parser takes a value as the user typed it, or as JSON or YAML gave it. For a bad value it raises
# a ValueError whose message completes the sentence "The option must be ...".
Parser = Callable[[Any], Any]
AnyParser = TypeVar("AnyParser", bound=Parser)

# The seconds in each unit of a duration.
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
# The placeholder that `--help` shows for a number comes from the unit in its option's name, such as
# the `ms` in `verify_ms_per_token`.
_UNITS = {"ms": "MS", "s": "SECONDS", "bytes": "BYTES", "gbps": "GBPS", "port": "PORT"}
# The placeholder for a text is the last word of its option's name. These words would not tell the
# user what to give, so they have other placeholders.
_NOUNS = {
    **dict.fromkeys(("target", "draft", "tokenizer"), "MODEL"),
    **dict.fromkeys(("json", "report", "plot", "template", "traces"), "FILE"),
    **dict.fromkeys(("scope", "tenant"), "NAME"),
    "requests": "LOG",
    "metrics": "URL|FILE",
    "keys": "DIR",
    "overrides": "JSON",
    "gone": "ID",
}


def option(
    default: Any,
    parse: Parser,
    help: str,
    *,
    shown_default: str | None = None,
    is_exact: bool = False,
) -> Any:
    """Return a dataclass field that is an option.

    `shown_default` describes the default in the help, where the value itself would say too little.
    Spaces around a value are dropped, unless the option `is_exact`. That suits a name that must
    equal one that requests send.
    """
    shown = shown_default or str(default).lower()
    metadata = {"parse": parse, "help": help, "shown_default": shown, "is_exact": is_exact}
    return dataclasses.field(default=default, metadata=metadata)


def name_of(key: object) -> str:
    """Return the name of the field that a flag or a config file's key stands for."""
    return str(key).strip().lstrip("-").replace("-", "_").lower()


def variable_of(name: str) -> str:
    """Return the environment variable that sets this field."""
    return f"STARSD_{name.upper()}"


def placeholder_of(name: str, parse: Parser) -> str:
    """Return what `--help` shows for an option's value. A parser that names none reads a text."""
    words = name.split("_")
    if hasattr(parse, "placeholder"):
        return str(parse.placeholder(words))
    return _NOUNS.get(words[-1], words[-1].upper())


def _shown_as(placeholder: Callable[[list[str]], str]) -> Callable[[AnyParser], AnyParser]:
    """Give a parser its placeholder, which may depend on the words of an option's name."""

    def decorate(parse: AnyParser) -> AnyParser:
        vars(parse)["placeholder"] = placeholder
        return parse

    return decorate


def from_environment(cls: Any, environ: Mapping[str, str]) -> dict[str, Any]:
    """Parse the options of the dataclass `cls` that the environment sets. A blank one is unset."""
    values = {}
    for field in dataclasses.fields(cls):
        variable = variable_of(field.name)
        # A file of variables may leave a line ending on a value.
        value = environ.get(variable, "").rstrip("\r\n")
        # Kubernetes sets STARSD_PORT=tcp://... in every pod that can see a Service named starsd.
        is_from_kubernetes = field.name.endswith("port") and value.startswith("tcp://")
        if value.strip() and not is_from_kubernetes:
            values[field.name] = _parse(field, value, variable)
    return values


def from_mapping(cls: Any, given: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Parse the given options of the dataclass `cls`. Error messages begin with `prefix`.

    Names may have dashes or underscores. A value of None leaves its option unset.
    """
    fields = {field.name: field for field in dataclasses.fields(cls)}
    values = {}
    for key, value in given.items():
        name = name_of(key)
        if name not in fields:
            raise StarSDError(f"{prefix}unknown option {key!r}. {suggest(name, fields)}")
        if name in values:
            raise StarSDError(f"{prefix}{key} is given twice.")
        if value is not None:
            values[name] = _parse(fields[name], value, f"{prefix}{key}")
    return values


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or else lists them all."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."


def _parse(field: dataclasses.Field[Any], value: Any, label: str) -> Any:
    """Parse one option's value. An error calls the option `label`, as the user wrote it."""
    strips = isinstance(value, str) and not field.metadata["is_exact"]
    try:
        return field.metadata["parse"](value.strip() if strips else value)
    except ValueError as error:
        raise StarSDError(f"{label} must be {error}, not {value!r}.") from None


def text(value: Any) -> str:
    """Parse a non-empty text. A number will do, since YAML reads a name such as 17 as one."""
    if isinstance(value, bool | bytes | dict | list) or value == "":
        raise ValueError("text")
    return str(value)


def boolean(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


@_shown_as(lambda words: "{true,false,auto}")
def boolean_or_auto(value: Any) -> bool | str:
    try:
        return "auto" if str(value).lower() == "auto" else boolean(value)
    except ValueError:
        raise ValueError("true, false or auto") from None


def number(low: float, high: float, *, whole: bool = False, auto: bool = False) -> Parser:
    """Return a parser of numbers from `low` to `high`, which with `auto` also takes "auto"."""
    kind = "whole number" if whole else "number"
    expected = f"a {kind} from {low:.10g} to {high:.10g}"
    if auto:
        expected += ", or auto"

    def placeholder(words: list[str]) -> str:
        units = [_UNITS[word] for word in words if word in _UNITS]
        if units:
            shown = units[0]
        elif whole:
            shown = "N"
        else:
            shown = "FRACTION" if 0 <= low <= high <= 1 else "NUMBER"
        return f"{shown}|auto" if auto else shown

    @_shown_as(placeholder)
    def parse(value: Any) -> float | str:
        if auto and str(value).lower() == "auto":
            return "auto"
        try:
            parsed = float(str(value))
        except ValueError:
            parsed = math.nan
        if not low <= parsed <= high or (whole and not parsed.is_integer()):
            raise ValueError(expected)
        return int(parsed) if whole else parsed

    return parse


def several(parse: Parser) -> Parser:
    """Return a parser of a list of values, which may also be a text with commas between them."""

    @_shown_as(lambda words: placeholder_of("_".join(words), parse) + ",...")
    def parse_each(value: Any) -> tuple[Any, ...]:
        parts = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
        try:
            return tuple(parse(str(part).strip()) for part in parts)
        except ValueError as error:
            raise ValueError(f"{error}, or several with commas between") from None

    return parse_each


def choice(*words: str) -> Parser:
    """Return a parser that takes one of these words, in upper or lower case."""

    @_shown_as(lambda _: "{" + ",".join(words) + "}")
    def parse(value: Any) -> str:
        if str(value).lower() not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return str(value).lower()

    return parse


@_shown_as(lambda words: "SIZE")
def size(value: Any) -> int:
    """Parse a size in bytes.

    As in vLLM, 2G is 2 * 1024**3 and 2g is 2 * 1000**3. 2GiB and 2GB mean what they say.
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?) ?(?:([kmgt])(i)?)?(b)?", str(value), re.I)
    if not match or float(match[1]) == 0:
        raise ValueError("a size such as 2G, 512MiB or 2000000000")
    digits, unit, letter_i, letter_b = match.groups()
    if not unit:
        return int(float(digits))
    is_binary = letter_i or (unit.isupper() and not letter_b)
    base: int = 1024 if is_binary else 1000
    return int(float(digits) * base ** ("kmgt".index(unit.lower()) + 1))


def amount(low: int, high: int) -> Parser:
    """Return a parser of counts from `low` to `high`, with the suffixes of `size` but no B."""

    @_shown_as(lambda words: "COUNT")
    def parse(value: Any) -> int:
        with contextlib.suppress(ValueError):
            if not str(value).lower().endswith("b"):
                count = size(value)
                if low <= count <= high:
                    return count
        raise ValueError(f"a count from {low} to {high}, such as 500k or 16M")

    return parse


@_shown_as(lambda words: "DURATION")
def duration(value: Any) -> float:
    """Parse a time such as 90s or 7d into seconds. A capital M is refused: it may mean months."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhdw]?)", str(value), re.I)
    if not match or float(match[1]) == 0 or match[2] == "M":
        raise ValueError("a time such as 90s, 30m, 12h or 7d")
    return float(match[1]) * _SECONDS[match[2].lower()]
