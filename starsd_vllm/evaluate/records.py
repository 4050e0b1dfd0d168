"""Streams the JSON records of a file: one on each line, in an array, or one after another."""

from __future__ import annotations

import functools
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO, cast

from starsd_vllm.errors import StarSDError

MAX_RECORD_CHARS = 16 << 20
_CHUNK_CHARS = 1 << 16
_SYNTAX = re.compile(r'\\.|["{}\[\]]', re.DOTALL)


class UnusableError(Exception):
    """Of one record. The reason never quotes it, but `detail` may."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail


class Record(NamedTuple):
    where: str
    text: str | None  # None if it is too long

    def parsed(self) -> dict[str, Any]:
        if self.text is None:
            raise UnusableError(f"it is longer than {MAX_RECORD_CHARS >> 20} Mi characters")
        try:
            value = json.loads(self.text.encode())
        except UnicodeError:
            raise UnusableError("it is not UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise UnusableError("it is not JSON", str(error)) from None
        if not isinstance(value, dict):
            raise UnusableError("it is not a JSON object")
        return value


def read_records(path: str, on_read: Callable[[int], None]) -> Iterator[Record]:
    """`on_read` is told how many of the file's bytes have been read, where that can be known."""
    try:
        with Path(path).expanduser().open("rb") as raw:
            is_gzip = raw.peek(2)[:2] == b"\x1f\x8b"
            data = cast(io.BufferedReader, gzip.GzipFile(fileobj=raw) if is_gzip else raw)
            encoding = json.detect_encoding(head := data.peek(256)[:256])
            start = head.decode(encoding, "ignore").lstrip()
            is_lines = not re.match(r"\[|\{\s*\n", start)
            file = io.TextIOWrapper(data, encoding, "surrogateescape")
            for unit, number, text in _lines(file) if is_lines else _values(file):
                if raw.seekable():
                    on_read(raw.tell())
                yield Record(f"{path}, {unit} {number}", text)
    except (EOFError, UnicodeError):  # as in a log that is still being written
        yield Record(f"{path}, its end", "")
    except (OSError, zlib.error) as error:
        raise StarSDError(
            f"cannot read {path}: {getattr(error, 'strerror', 0) or error}."
        ) from None


def _lines(file: TextIO) -> Iterator[tuple[str, int, str | None]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(_CHUNK_CHARS)
            yield "line", number, None
        elif text := line.strip().lstrip("\ufeff"):  # which `cat` leaves where files meet
            yield "line", number, text


def _values(file: TextIO) -> Iterator[tuple[str, int, str | None]]:
    """The outermost objects. Streaming parsers cannot step over one that is too long or broken."""
    numbers, parts, size, depth, in_string = itertools.count(1), list[str](), 0, 0, False
    for chunk in iter(functools.partial(file.read, _CHUNK_CHARS), ""):
        if (len(chunk) - len(chunk.rstrip("\\"))) % 2:
            chunk += file.read(1)
        start = 0
        for match in _SYNTAX.finditer(chunk):
            mark = match[0]
            in_string ^= mark == '"'
            if in_string or mark not in "{}" or (mark == "}" and not depth):
                continue
            if not depth:
                start = match.start()
            depth += 1 if mark == "{" else -1
            if not depth:
                last = chunk[start : match.end()]
                fits = size + len(last) <= MAX_RECORD_CHARS
                yield "record", next(numbers), "".join([*parts, last]) if fits else None
                parts, size = [], 0
        if depth and (size := size + len(chunk) - start) <= MAX_RECORD_CHARS:
            parts.append(chunk[start:])
    if depth:
        yield "record", next(numbers), "".join(parts)
