"""Reads what vLLM prints under `--enable-log-requests --enable-log-outputs`."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import re
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, cast

from starsd_vllm.evaluate.logs.cuts import Lengths
from starsd_vllm.evaluate.logs.exchange import Json, LoggedByVllm, UnusableError
from starsd_vllm.evaluate.logs.privacy import marks_of, sharing
from starsd_vllm.evaluate.logs.records import Record

# A request is given up once this many others have come.
MAX_PENDING = 4096
_MESSAGE = re.compile(
    r"(?:Request (?P<detailed>\S+) details|Received request (?P<received>\S+)|Generated response "
    r"(?P<answered>\S+)(?P<stream> \(streaming \w+\))?(?: details)?): "
    r"(?=prompt: |params: |output(?:_token_ids)?: )"
)
_STRING = re.compile(r"""\w+: ('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")""")
_IDS = re.compile(r"_token_ids: [\[(]([\d, ]*)[\])]")
# What vLLM logs in place of the target's text.
_STAND_INS = ("[tool_calls: ", "<streaming_complete: ")
# A server prints this as it starts.
_FLAGS = "non-default args: {"
_MAX_LOG_LEN = re.compile(r"'max_log_len': (\d{1,12})")
# vLLM's own time has no year. Docker, Kubernetes and JSON formatters write one with a year.
_TIME = re.compile(r"(?<!\d)(\d\d-\d\d)[ T](\d\d:\d\d:\d\d(?:\.\d{1,6})?)")
_LEAP_YEAR = 2000
_YEAR_S = 366 * 86400


@dataclass
class Servers:
    """What is known of the servers from all of their files."""

    runs: list[Lengths] = field(default_factory=list)
    _first_time: float | None = None

    def limits(self) -> set[int | None]:
        """Their values of `--max-log-len`, which are known only once the logs have been read."""
        return {run.limit() for run in self.runs}

    def time_of(self, prefix: str) -> float | None:
        """A time that serves only to order lines. It is in the year nearest to the first line's."""
        match = _TIME.search(prefix)
        if not match:
            return None
        try:
            when = datetime.fromisoformat(f"{_LEAP_YEAR}-{match[1]}T{match[2]}")
        except ValueError:
            return None
        time = when.replace(tzinfo=UTC).timestamp()
        if self._first_time is None:
            self._first_time = time
        return time + _YEAR_S * round((self._first_time - time) / _YEAR_S)


@dataclass
class _Request:
    where: str
    number: int
    time: float | None
    prompt: str | array[int] = ""
    fields: Json = field(default_factory=dict)
    next_ids: list[int] = field(default_factory=list)  # of the answer whose text comes next
    is_answered: bool = False


def with_vllms_lines(records: Iterator[Record], servers: Servers) -> Iterator[Record]:
    """A file's records, with vLLM's lines made into exchanges, and its other lines dropped."""
    log = _Log(servers)
    others = Counter[str]()
    example = dict[str, str]()
    for record in records:
        where = record.where
        line = cast(Any, record.value)
        if isinstance(line, dict) and not line.keys() & {"messages", "request", "prompt", "input"}:
            line = line.get("log", line.get("message"))  # from Docker, or a JSON formatter
        if not isinstance(line, str):
            yield record
        elif match := _MESSAGE.search(line):
            yield from log.take(where, match, line[match.end() :])
        else:
            if _FLAGS in line:
                log.start_run(line)
            reason = "it is not JSON" if line is record.value else "it is a line of another log"
            others[reason] += 1
            example.setdefault(reason, where)
    yield from log.unanswered(0)
    if not log.has_requests:
        yield from (Record(example[each], UnusableError(each)) for each in others.elements())


class _Log:
    def __init__(self, servers: Servers) -> None:
        self.has_requests = False
        self._servers = servers
        self._lengths = Lengths()
        servers.runs.append(self._lengths)
        self._pending: OrderedDict[str, _Request] = OrderedDict()
        self._numbers = itertools.count()

    def start_run(self, flags: str) -> None:
        match = _MAX_LOG_LEN.search(flags)
        self._lengths = Lengths(is_stated=True, stated_limit=int(match[1]) if match else None)
        self._servers.runs.append(self._lengths)

    def take(self, where: str, match: re.Match[str], rest: str) -> Iterator[Record]:
        self.has_requests = True
        if match["stream"] == " (streaming delta)":  # the whole text follows them
            return
        name = match["detailed"] or match["received"] or match["answered"]
        prefix = match.string[: match.start()]
        try:
            text, rest = _string_of(rest)
            if match["answered"]:
                yield from self._answer(where, prefix, name, text, rest)
            else:
                request = self._request(name, where, prefix)
                ids = _ids_of(rest)
                self._lengths.note(text or "", len(ids))
                request.prompt = array("I", ids) or text or request.prompt
                request.fields = _fields_of(rest) if match["received"] else request.fields
        except (ValueError, SyntaxError, OverflowError):
            yield Record(where, UnusableError("it is a line of vLLM's log that is cut or changed"))
        except UnusableError as error:
            yield Record(where, error)
        yield from self.unanswered(MAX_PENDING)

    def unanswered(self, num_kept: int) -> Iterator[Record]:
        while len(self._pending) > num_kept:
            if not (request := self._pending.popitem(last=False)[1]).is_answered:
                reason = "its answer is not in vLLM's log, which takes --enable-log-outputs"
                yield Record(request.where, UnusableError(reason))

    def _request(self, name: str, where: str, prefix: str) -> _Request:
        if name not in self._pending:
            time = self._servers.time_of(prefix)
            self._pending[name] = _Request(where, next(self._numbers), time)
        return self._pending[name]

    def _answer(
        self, where: str, prefix: str, name: str, text: str | None, rest: str
    ) -> Iterator[Record]:
        # Some routes number a request's prompts, and leave the number out of its answers.
        known = (each for each in (name, f"{name}-0", f"{name}_0") if each in self._pending)
        request = self._request(next(known, name), where, prefix)
        ids = _ids_of(rest) or request.next_ids
        request.next_ids = []
        if text is None:
            request.next_ids = ids
            return
        request.is_answered = True
        self._lengths.note(text, len(ids))
        if self._pending.keys() & {f"{name}-1", f"{name}_1"}:
            raise UnusableError("vLLM's log does not say which of several prompts it answers")
        if not ids and text.startswith(_STAND_INS):
            raise UnusableError("vLLM logs a tool call's tokens only at VLLM_LOGGING_LEVEL=DEBUG")
        prompt = request.prompt if isinstance(request.prompt, str) else request.prompt.tolist()
        # Requests without prompts must not look like samples of one.
        exchange = LoggedByVllm(prompt or [request.number % 256], [ids or text], bool(prompt))
        marks = marks_of(record=request.fields, request=request.fields)
        exchange.options, exchange.kept_because = sharing(marks)
        exchange.model = request.fields.get("model", "")
        exchange.time = request.time
        exchange.temperature = request.fields.get("temperature")
        yield Record(where, exchange)


def _string_of(rest: str) -> tuple[str | None, str]:
    """A first field that is text, and what follows it. Nothing in that text counts as a field."""
    if match := _STRING.match(rest):
        return ast.literal_eval(match[1]), rest[match.end() :]
    if re.match(r"""\w+: ['"]""", rest):
        raise ValueError
    return None, rest


def _ids_of(rest: str) -> list[int]:
    match = _IDS.search(rest)
    return array("I", json.loads(f"[{match[1].rstrip(', ')}]")).tolist() if match else []


def _fields_of(rest: str) -> Json:
    patterns = {
        "temperature": r"\btemperature=([\d.e+-]+)",
        "vllm_xargs": r"\bextra_args=(\{.*\})\)",
        "model": r"\blora_name=('[^']*')",
    }
    fields: dict[str, Any] = {}
    for name, pattern in patterns.items():
        if match := re.search(pattern, rest):
            fields[name] = {"starsd": "off"} if name == "vllm_xargs" else ""
            with contextlib.suppress(ValueError, SyntaxError):  # if it holds objects
                fields[name] = ast.literal_eval(match[1])
    return fields
