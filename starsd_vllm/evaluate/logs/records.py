"""Streams the records of files: JSON on each line, in an array or one after another, or Parquet."""

from __future__ import annotations

import contextlib
import gzip
import importlib
import io
import itertools
import json
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO, cast

from starsd_vllm.errors import StarSDError, first_line
from starsd_vllm.evaluate.logs.exchange import Exchange, Json, UnusableError

MAX_RECORD_CHARS = 16 << 20
STDIN = "-"
_CHUNK_CHARS = 1 << 16
# An object up to the end of its first key.
_OPENING = re.compile(r'\{\s*"(?:[^"\\]|\\.){0,200}"')
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_DECODER = json.JSONDecoder()
_UNDECODED = re.compile("[\udc80-\udcff]")
_COMPRESSION = re.compile(r"\.(?:gz|zstd?)$")
# Rotation puts a count or a date after a log's name, as in vllm.log.2 and vllm.log-20260131.
_ROTATED = re.compile(r"(.*\.[A-Za-z]+)[.-]([0-9][0-9_.:T-]*)")
_NUMBER = re.compile("[0-9]+")


class Record(NamedTuple):
    where: str
    value: Json | str | Exchange | UnusableError  # text is a line that does not begin like JSON


_Numbered = Iterator[tuple[str, int, Json | str | UnusableError]]


def files_of(paths: Sequence[str]) -> dict[str, int]:
    """Each file's size. A folder stands for all that is in it and not hidden, oldest first."""
    sizes = {}
    try:
        for given in paths:
            if given == STDIN:
                sizes[given] = 0
            elif (path := Path(given).expanduser()).is_dir():
                for each in _oldest_first(path):
                    sizes[str(each)] = each.stat().st_size
            else:
                sizes[str(path)] = path.stat().st_size
    except OSError as error:
        raise StarSDError(f"cannot read {error.filename}: {error.strerror}.") from None
    return sizes


def _oldest_first(folder: Path) -> list[Path]:
    """Files whose names differ only in their numbers are a series, which those numbers order.

    Copying changes the times of files, so those only decide between one series and another.
    """
    series = defaultdict[str, list[tuple[list[int], str, Path]]](list)
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and "/." not in f"/{name}":
            name = _COMPRESSION.sub("", name)
            rotated = _ROTATED.fullmatch(name)
            live_name, suffix = rotated.groups() if rotated else (name, "")
            series[_NUMBER.sub("0", live_name)].append((_numbers_in(live_name), suffix, path))
    ordered = map(_in_series_order, series.values())
    by_age = sorted(ordered, key=lambda paths: min(path.stat().st_mtime for path in paths))
    return list(itertools.chain.from_iterable(by_age))


def _in_series_order(files: list[tuple[list[int], str, Path]]) -> list[Path]:
    """Each file comes with the numbers in its name, and the suffix that rotation gave it."""
    # Rotation counts back from the newest. `split -d` counts forward, and pads its numbers.
    is_padded = any(re.fullmatch("0[0-9]+", suffix) for _, suffix, _ in files)

    def position(file: tuple[list[int], str, Path]) -> tuple[list[int], bool, list[int]]:
        numbers, suffix, _ = file
        is_live = not suffix
        if suffix.isdigit() and len(suffix) < len("YYYYMM") and not is_padded:
            return numbers, is_live, [-int(suffix)]
        return numbers, is_live, _numbers_in(suffix)

    return [path for _, _, path in sorted(files, key=position)]


def _numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in _NUMBER.findall(name)]


def read_records(path: str, on_read: Callable[[int], None]) -> Iterator[Record]:
    """`on_read` is told how many of the file's bytes have been read, where that can be known."""
    damage: tuple[type[Exception], ...] = (OSError, zlib.error)
    try:
        with contextlib.ExitStack() as stack:
            source = sys.stdin.fileno() if path == STDIN else path
            data = raw = stack.enter_context(open(source, "rb", closefd=path != STDIN))
            magic: Any = raw.peek(4)[:4]
            if magic.startswith(b"\x1f\x8b"):
                data = cast(io.BufferedReader, gzip.GzipFile(fileobj=raw))
            elif magic == b"\x28\xb5\x2f\xfd":
                zstd = _library(
                    "compression.zstd" if sys.version_info[1] > 13 else "backports.zstd"
                )
                data = zstd.ZstdFile(raw)
                damage = (*damage, zstd.ZstdError)
            elif magic == b"PAR1":
                damage = (*damage, _library("pyarrow").ArrowException)
            for unit, number, value in _rows(raw) if magic == b"PAR1" else _texts(data):
                if raw.seekable():
                    on_read(raw.tell())
                yield Record(f"{path}, {unit} {number}", value)
    except (EOFError, UnicodeError):  # as in a log that is still being written
        yield Record(f"{path}, its end", UnusableError("it is cut short"))
    except damage as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise StarSDError(f"cannot read {path}: {cause}.") from None


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise StarSDError(f'this log needs {name}: pip install "starsd-vllm[bench]"') from None


def _rows(file: io.BufferedReader) -> _Numbered:
    """A table has every column in every row, so null means that a field is not there."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(each) for key, each in value.items() if each is not None}
        return list(map(without_nulls, value)) if isinstance(value, list) else value

    batches = _library("pyarrow.parquet").ParquetFile(file).iter_batches(batch_size=16)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield "row", number, without_nulls(row)


def _texts(data: io.BufferedReader) -> _Numbered:
    head = data.peek(256)[:256]
    encoding = json.detect_encoding(head)
    is_lines = not re.match(r"\[\s*[{\]]|\{\s*\n", head.decode(encoding, "ignore").lstrip())
    file = io.TextIOWrapper(data, encoding, "surrogateescape")
    return _lines(file) if is_lines else _values(file)


def _too_long() -> UnusableError:
    return UnusableError(f"it is longer than {MAX_RECORD_CHARS >> 20} Mi characters")


def _lines(file: TextIO) -> _Numbered:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(_CHUNK_CHARS)
            yield "line", number, _too_long()
        elif text := line.strip().lstrip("\ufeff"):  # which `cat` leaves where files meet
            yield "line", number, _parsed(text) if text.startswith("{") else text


def _parsed(text: str) -> Json | UnusableError:
    try:
        return cast(Json, json.loads(text.encode()))
    except UnicodeError:
        return UnusableError("it is not UTF-8")
    except (ValueError, RecursionError) as error:
        return UnusableError("it is not JSON", str(error))


def _values(file: TextIO) -> _Numbered:
    """The outermost objects. After a broken one, the next is found by how such records open.

    Streaming parsers stop for good at the first mistake.
    """
    text = ""
    at = 0
    has_more = True
    openings = set[str]()

    def fill() -> None:
        nonlocal text, at, has_more
        if has_more and len(text) - at <= MAX_RECORD_CHARS:
            text = text[at:]
            at = 0
            more = file.read(MAX_RECORD_CHARS + 1)
            text += more
            has_more = len(more) > MAX_RECORD_CHARS

    for number in itertools.count(1):
        fill()
        at = cast(re.Match[str], _BETWEEN.match(text, at)).end()
        fill()
        if at == len(text):
            return
        if len(openings) < 16 and (opening := _OPENING.match(text, at)):
            openings.add(re.escape(opening[0]))
        value, end = _value_at(text, at, has_more)
        yield "record", number, value
        if end is None:
            following = re.compile("|".join(openings) or r"\{")
            at = at + 1
            while not (found := following.search(text, at)) and has_more:
                at = max(at, len(text) - 1024)
                fill()
            end = found.start() if found else len(text)
        at = end


def _value_at(text: str, at: int, has_more: bool) -> tuple[Json | UnusableError, int | None]:
    """The JSON value that starts there, and where it ends. A broken one has no end."""
    try:
        value, end = _DECODER.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        ran_out = "Unterminated" in str(error) or getattr(error, "pos", 0) - at > MAX_RECORD_CHARS
        return _too_long() if has_more and ran_out else UnusableError("it is not JSON"), None
    if end - at > MAX_RECORD_CHARS:
        return _too_long(), end
    if _UNDECODED.search(text, at, end):
        return UnusableError("it is not UTF-8"), end
    return value if isinstance(value, dict) else UnusableError("it is not a JSON object"), end
