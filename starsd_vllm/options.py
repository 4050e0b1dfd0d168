"""Options as typed fields, from which flags, variables, files and the reference page all come."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from starsd_vllm.errors import StarSDError

# Takes a value as typed, or as JSON or YAML gave it. Its ValueError says what is expected.
Parser = Callable[[Any], Any]
AnyParser = TypeVar("AnyParser", bound=Parser)

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
# A number's unit is a word of its option's name, as in `verify_ms_per_token`.
_UNITS = {"ms": "MS", "s": "SECONDS", "bytes": "BYTES", "gbps": "GBPS", "port": "PORT"}
# A text is called by the last word of its option's name, unless that does not say what to give.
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
    """Spaces around a value are dropped, unless it `is_exact`, as a name that requests send is."""
    shown = shown_default or ("none" if default is None else str(default).lower())
    metadata = {"parse": parse, "help": help, "shown_default": shown, "is_exact": is_exact}
    return dataclasses.field(default=default, metadata=metadata)


def name_of(key: object) -> str:
    """The field that a flag or a file's key stands for."""
    return str(key).strip().lstrip("-").replace("-", "_").lower()


def variable_of(name: str) -> str:
    return f"STARSD_{name.upper()}"


def placeholder_of(name: str, parse: Parser) -> str:
    """What `--help` shows for an option's value. A parser without a placeholder reads text."""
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
    values = {}
    for field in dataclasses.fields(cls):
        variable = variable_of(field.name)
        text = environ.get(variable, "").rstrip("\r\n")  # which a file of variables may leave
        # Kubernetes sets STARSD_PORT=tcp://... in every pod beside a Service named starsd.
        if text.strip() and not (field.name.endswith("port") and text.startswith("tcp://")):
            values[field.name] = _parse(field, text, variable)
    return values


def from_mapping(cls: Any, given: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Names may have dashes or underscores. None leaves an option unset."""
    fields = {field.name: field for field in dataclasses.fields(cls)}
    values = {}
    for key, value in given.items():
        if (name := name_of(key)) not in fields:
            raise StarSDError(f"{prefix}unknown option {key!r}. {suggest(name, fields)}")
        if name in values:
            raise StarSDError(f"{prefix}{key} is given twice.")
        if value is not None:
            values[name] = _parse(fields[name], value, f"{prefix}{key}")
    return values


def suggest(name: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."


def _parse(field: dataclasses.Field[Any], value: Any, label: str) -> Any:
    is_padded = isinstance(value, str) and not field.metadata["is_exact"]
    try:
        return field.metadata["parse"](value.strip() if is_padded else value)
    except ValueError as error:
        raise StarSDError(f"{label} must be {error}, not {value!r}.") from None


def text(value: Any) -> str:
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
    expected = f"a {'whole ' * whole}number from {low:.10g} to {high:.10g}{', or auto' * auto}"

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
    @_shown_as(lambda words: placeholder_of("_".join(words), parse) + ",...")
    def parse_each(value: Any) -> tuple[Any, ...]:
        parts = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
        try:
            return tuple(parse(str(part).strip()) for part in parts)
        except ValueError as error:
            raise ValueError(f"{error}, or several with commas between") from None

    return parse_each


def choice(*words: str) -> Parser:
    @_shown_as(lambda _: "{" + ",".join(words) + "}")
    def parse(value: Any) -> str:
        if str(value).lower() not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return str(value).lower()

    return parse


@_shown_as(lambda words: "SIZE")
def size(value: Any) -> int:
    """As in vLLM, 2G is 2 * 1024**3 and 2g is 2 * 1000**3. 2GiB and 2GB mean what they say."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?) ?(?:([kmgt])(i)?)?(b)?", str(value), re.I)
    if not match or float(match[1]) == 0:
        raise ValueError("a size such as 2G, 512MiB or 2000000000")
    amount, unit, binary, suffix = match.groups()
    if not unit:
        return int(float(amount))
    base: int = 1024 if binary or (unit.isupper() and not suffix) else 1000
    return int(float(amount) * base ** ("kmgt".index(unit.lower()) + 1))


def amount(low: int, high: int) -> Parser:
    """A count, with the suffixes of `size`."""

    @_shown_as(lambda words: "COUNT")
    def parse(value: Any) -> int:
        with contextlib.suppress(ValueError):
            if not str(value).lower().endswith("b") and low <= (count := size(value)) <= high:
                return count
        raise ValueError(f"a count from {low} to {high}, such as 500k or 16M")

    return parse


@_shown_as(lambda words: "DURATION")
def duration(value: Any) -> float:
    """A time with a unit, in seconds."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhdw]?)", str(value), re.I)
    if not match or float(match[1]) == 0 or match[2] == "M":  # which may mean months
        raise ValueError("a time such as 90s, 30m, 12h or 7d")
    return float(match[1]) * _SECONDS[match[2].lower()]
