"""Lists a log's files, oldest first, and streams each file's records.

A file is Parquet, or text with JSON objects: one on each line, in an array, or one after another.
Text may be compressed with gzip or Zstandard. The kind of file is told from its first bytes, and
not from its name. A broken record becomes an `UnusableError`, and the reading goes on after it.
"""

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

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_PARQUET_MAGIC = b"PAR1"
# A file that begins like this is an array of objects, or has objects that span several lines.
_NOT_LINES = re.compile(r"\[\s*[{\]]|\{\s*\n")
# An object's *opening* is its text up to the end of its first key.
_OPENING = re.compile(r'\{\s*"(?:[^"\\]|\\.){0,200}"')
_MAX_OPENINGS = 16
# A search for an opening keeps this much of the buffer's end, where one may have been cut in two.
_OVERLAP_CHARS = 1024
# What may stand between two outermost objects.
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_DECODER = json.JSONDecoder()
# "surrogateescape" puts one of these in place of each byte that it cannot decode.
_UNDECODED = re.compile("[\udc80-\udcff]")

_COMPRESSION = re.compile(r"\.(?:gz|zstd?)$")
# Rotation puts a count or a date after a log's name, as in vllm.log.2 and vllm.log-20260131.
_ROTATED = re.compile(r"(.*\.[A-Za-z]+)[.-]([0-9][0-9_.:T-]*)")
_NUMBER = re.compile("[0-9]+")


class Record(NamedTuple):
    """One record of a log, or the reason why it cannot be used."""

    where: str  # its file, and its line, row or number there
    # A string is a line that does not begin like JSON. `vllm_log.py` makes exchanges of such lines.
    value: Json | str | Exchange | UnusableError


# For each record: what its number counts, such as "line", then that number, and then its value.
_Numbered = Iterator[tuple[str, int, Json | str | UnusableError]]


class _SeriesFile(NamedTuple):
    """One of several files whose names differ only in their numbers."""

    numbers: list[int]  # in its name, before the suffix
    suffix: str  # that rotation gave it, or ""
    path: Path


def files_of(paths: Sequence[str]) -> dict[str, int]:
    """The files to read, in order, each with its size.

    A folder stands for all the files below it that are not hidden, oldest first.
    """
    sizes = {}
    try:
        for given in paths:
            path = Path(given).expanduser()
            if given == STDIN:
                sizes[given] = 0
            elif path.is_dir():
                for each in _oldest_first(path):
                    sizes[str(each)] = each.stat().st_size
            else:
                sizes[str(path)] = path.stat().st_size
    except OSError as error:
        raise StarSDError(f"cannot read {error.filename}: {error.strerror}.") from None
    return sizes


def _oldest_first(folder: Path) -> list[Path]:
    """List a folder's files in the order in which they were probably written.

    Files whose names differ only in their numbers are a *series*, and those numbers order them.
    Copying changes modification times, so those only decide between one series and another.
    """
    series = defaultdict[str, list[_SeriesFile]](list)
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        is_hidden = "/." in f"/{name}"
        if not path.is_file() or is_hidden:
            continue
        name = _COMPRESSION.sub("", name)
        rotated = _ROTATED.fullmatch(name)
        live_name, suffix = rotated.groups() if rotated else (name, "")
        pattern = _NUMBER.sub("0", live_name)
        series[pattern].append(_SeriesFile(_numbers_in(live_name), suffix, path))
    ordered = map(_in_series_order, series.values())
    by_age = sorted(ordered, key=lambda paths: min(path.stat().st_mtime for path in paths))
    return list(itertools.chain.from_iterable(by_age))


def _in_series_order(files: list[_SeriesFile]) -> list[Path]:
    """Order files by their numbers. A live log, which has no suffix, follows its rotated ones."""
    # Rotation counts back from the newest file. `split -d` counts forward, and pads its numbers.
    is_padded = any(re.fullmatch("0[0-9]+", file.suffix) for file in files)

    def sort_key(file: _SeriesFile) -> tuple[list[int], bool, list[int]]:
        numbers, suffix, _ = file
        is_live = not suffix
        is_count = suffix.isdigit() and len(suffix) < len("YYYYMM")
        if is_count and not is_padded:
            return numbers, is_live, [-int(suffix)]
        return numbers, is_live, _numbers_in(suffix)

    return [file.path for file in sorted(files, key=sort_key)]


def _numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in _NUMBER.findall(name)]


def read_records(path: str, on_read: Callable[[int], None]) -> Iterator[Record]:
    """Yield one file's records. Raises StarSDError if the file is damaged or cannot be opened.

    `on_read` is told how many of the file's bytes have been read, where that can be known.
    """
    # The exceptions of a damaged file. Each library adds its own once it has been imported.
    damage: tuple[type[Exception], ...] = (OSError, zlib.error)
    try:
        with contextlib.ExitStack() as stack:
            source = sys.stdin.fileno() if path == STDIN else path
            raw = stack.enter_context(open(source, "rb", closefd=path != STDIN))
            magic: Any = raw.peek(4)[:4]
            if magic.startswith(_GZIP_MAGIC):
                values = _text_records(cast(io.BufferedReader, gzip.GzipFile(fileobj=raw)))
            elif magic == _ZSTD_MAGIC:
                is_built_in = sys.version_info[1] > 13
                zstd = _library("compression.zstd" if is_built_in else "backports.zstd")
                damage = (*damage, zstd.ZstdError)
                values = _text_records(zstd.ZstdFile(raw))
            elif magic == _PARQUET_MAGIC:
                damage = (*damage, _library("pyarrow").ArrowException)
                values = _parquet_rows(raw)
            else:
                values = _text_records(raw)
            for unit, number, value in values:
                if raw.seekable():
                    on_read(raw.tell())
                yield Record(f"{path}, {unit} {number}", value)
    except (EOFError, UnicodeError):  # as in a log that is still being written
        yield Record(f"{path}, its end", UnusableError("it is cut short"))
    except damage as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise StarSDError(f"cannot read {path}: {cause}.") from None


def _library(name: str) -> Any:
    """Import an optional library, or raise StarSDError with the command that installs it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise StarSDError(f'this log needs {name}: pip install "starsd-vllm[bench]"') from None


def _parquet_rows(file: io.BufferedReader) -> _Numbered:
    """A table has every column in every row, so a null is dropped as a field that is not there."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(each) for key, each in value.items() if each is not None}
        return list(map(without_nulls, value)) if isinstance(value, list) else value

    batches = _library("pyarrow.parquet").ParquetFile(file).iter_batches(batch_size=16)
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield "row", number, without_nulls(row)


def _text_records(data: io.BufferedReader) -> _Numbered:
    """Tell the encoding and the layout from the first bytes, and read the records accordingly."""
    head = data.peek(256)[:256]
    encoding = json.detect_encoding(head)
    file = io.TextIOWrapper(data, encoding, "surrogateescape")
    if _NOT_LINES.match(head.decode(encoding, "ignore").lstrip()):
        return _outermost_objects(file)
    return _lines(file)


def _too_long() -> UnusableError:
    return UnusableError(f"it is longer than {MAX_RECORD_CHARS >> 20} Mi characters")


def _lines(file: TextIO) -> _Numbered:
    """Yield each line that is not empty. An overlong line is never held in memory whole."""
    lines = iter(lambda: file.readline(MAX_RECORD_CHARS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(_CHUNK_CHARS)
            yield "line", number, _too_long()
            continue
        # `cat` leaves a byte order mark where two files meet.
        text = line.strip().lstrip("\ufeff")
        if text.startswith("{"):
            yield "line", number, _parsed(text)
        elif text:
            yield "line", number, text


def _parsed(text: str) -> Json | UnusableError:
    try:
        return cast(Json, json.loads(text.encode()))
    except UnicodeError:
        return UnusableError("it is not UTF-8")
    except (ValueError, RecursionError) as error:
        return UnusableError("it is not JSON", str(error))


def _outermost_objects(file: TextIO) -> _Numbered:
    """Yield the objects of an array, or objects that follow each other.

    A streaming parser would stop for good at the first mistake. So this remembers the openings of
    the records so far, and after a broken record it goes on at the next such opening.
    """
    text = ""  # the buffer
    at = 0  # how far it has been read
    has_more = True
    openings = set[str]()

    def fill() -> None:
        """Make the buffer hold a whole record of the greatest length from `at` on, if it can."""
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
        if len(openings) < _MAX_OPENINGS and (opening := _OPENING.match(text, at)):
            openings.add(re.escape(opening[0]))
        value, end = _value_at(text, at, has_more)
        yield "record", number, value
        if end is None:
            any_opening = re.compile("|".join(openings) or r"\{")
            at += 1
            while not (found := any_opening.search(text, at)) and has_more:
                at = max(at, len(text) - _OVERLAP_CHARS)
                fill()
            end = found.start() if found else len(text)
        at = end


def _value_at(text: str, at: int, has_more: bool) -> tuple[Json | UnusableError, int | None]:
    """The JSON object that starts at this index, and where it ends. Broken JSON has no end.

    `has_more` says that the file goes on beyond `text`.
    """
    try:
        value, end = _DECODER.raw_decode(text, at)
    except (ValueError, RecursionError) as error:
        ran_out = "Unterminated" in str(error) or getattr(error, "pos", 0) - at > MAX_RECORD_CHARS
        if has_more and ran_out:
            return _too_long(), None
        return UnusableError("it is not JSON"), None
    if end - at > MAX_RECORD_CHARS:
        return _too_long(), end
    if _UNDECODED.search(text, at, end):
        return UnusableError("it is not UTF-8"), end
    if not isinstance(value, dict):
        return UnusableError("it is not a JSON object"), end
    return value, end
