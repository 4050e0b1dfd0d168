"""Reads what vLLM prints under `--enable-log-requests --enable-log-outputs`.

One request takes several lines, among those of other requests, so they are joined by its id:

    Request ID details: prompt: '...', prompt_token_ids: [...]     (only at DEBUG)
    Received request ID: params: SamplingParams(...), lora_request: ...
    Generated response ID details: output_token_ids: [...]         (only at DEBUG)
    Generated response ID: output: '...', ...

Token ids are used where the log has them, and otherwise the text. The lines may also be wrapped in
JSON, as by Docker or a JSON formatter.
"""

from __future__ import annotations

import ast
import itertools
import json
import re
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, cast

from starsd_vllm.evaluate.logs.cuts import MaxLogLen
from starsd_vllm.evaluate.logs.exchange import Json, LoggedByVllm, Text, UnusableError
from starsd_vllm.evaluate.logs.privacy import marks_of, sharing
from starsd_vllm.evaluate.logs.records import Record

# A request is given up once this many later ones have come.
MAX_PENDING = 4096
# The start of each kind of line above, up to its first field.
_MESSAGE = re.compile(
    r"(?:Request (?P<detailed>\S+) details|Received request (?P<received>\S+)|Generated response "
    r"(?P<answered>\S+)(?P<stream> \(streaming \w+\))?(?: details)?): "
    r"(?=prompt: |params: |output(?:_token_ids)?: )"
)
# A field whose value is the repr of a string.
_STRING = re.compile(r"""\w+: ('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")""")
_IDS = re.compile(r"_token_ids: [\[(]([\d, ]*)[\])]")
# An output that begins with one of these is a summary by vLLM, and not the target's text.
_STAND_INS = ("[tool_calls: ", "<streaming_complete: ")
# A server prints its flags after these words as it starts.
_FLAGS = "non-default args: {"
_MAX_LOG_LEN = re.compile(r"'max_log_len': (\d{1,12})")
# A month, a day and a time. vLLM's own prefix has no year, so that is ignored also where Docker,
# Kubernetes or a JSON formatter has written one.
_TIME = re.compile(r"(?<!\d)(\d\d-\d\d)[ T](\d\d:\d\d:\d\d(?:\.\d{1,6})?)")
_LEAP_YEAR = 2000
_YEAR_S = 366 * 86400
# A record with one of these keys is a request itself, and not a wrapped line.
_REQUEST_KEYS = frozenset({"messages", "request", "prompt", "input"})
# The fields that are read from a "Received request" line. Each has a pattern, and the value that
# stands for it if it is not a Python literal. Arguments that cannot be read count as opting out.
_FIELDS: dict[str, tuple[str, object]] = {
    "temperature": (r"\btemperature=([\d.e+-]+)", ""),
    "vllm_xargs": (r"\bextra_args=(\{.*\})\)", {"starsd": "off"}),
    "model": (r"\blora_name=('[^']*')", ""),
}


@dataclass
class Servers:
    """What is known of the vLLM servers that wrote the logs, across all the files."""

    runs: list[MaxLogLen] = field(default_factory=list)
    _first_time: float | None = None

    def limits(self) -> set[int | None]:
        """Their values of `--max-log-len`, which are known only once the logs have been read."""
        return {run.limit() for run in self.runs}

    def time_of(self, prefix: str) -> float | None:
        """The time in a line's prefix, which serves only to order the requests.

        The year is chosen to bring the time nearest to the first that was read, so that a log can
        run over New Year.
        """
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
class _PendingRequest:
    """What the lines so far have said of one request."""

    where: str  # of its first line
    number: int  # among the requests of its file
    time: float | None
    prompt: str | array[int] = ""
    fields: Json = field(default_factory=dict)  # see `_FIELDS`
    next_ids: list[int] = field(default_factory=list)  # of the answer whose text comes next
    is_answered: bool = False


def with_vllms_lines(records: Iterator[Record], servers: Servers) -> Iterator[Record]:
    """Yield a file's records, with vLLM's lines about requests joined into exchanges.

    If the file has such lines, its other lines of text are dropped silently, since a server prints
    much else. If it has none, they are yielded as unusable records.
    """
    reader = _LineReader(servers)
    num_other_lines = Counter[str]()  # by the reason to skip them
    first_other_line = dict[str, str]()
    for record in records:
        line = cast(Any, record.value)
        if isinstance(line, dict) and _REQUEST_KEYS.isdisjoint(line):
            line = line.get("log", line.get("message"))  # from Docker, or a JSON formatter
        if not isinstance(line, str):
            yield record
        elif match := _MESSAGE.search(line):
            yield from reader.take(record.where, match)
        else:
            if _FLAGS in line:
                reader.start_run(line)
            reason = "it is not JSON" if line is record.value else "it is a line of another log"
            num_other_lines[reason] += 1
            first_other_line.setdefault(reason, record.where)
    yield from reader.drop_oldest(num_left=0)
    if not reader.has_requests:
        for reason in num_other_lines.elements():
            yield Record(first_other_line[reason], UnusableError(reason))


class _LineReader:
    """Joins one file's lines about requests into exchanges."""

    def __init__(self, servers: Servers) -> None:
        self.has_requests = False
        self._servers = servers
        self._max_log_len = MaxLogLen()
        servers.runs.append(self._max_log_len)
        # By id, oldest first. A request stays after its first answer, since it may have more.
        self._pending: OrderedDict[str, _PendingRequest] = OrderedDict()
        self._numbers = itertools.count()

    def start_run(self, flags: str) -> None:
        """Note that a server has started, with the line that has its flags."""
        match = _MAX_LOG_LEN.search(flags)
        limit = int(match[1]) if match else None
        self._max_log_len = MaxLogLen(is_stated=True, stated_limit=limit)
        self._servers.runs.append(self._max_log_len)

    def take(self, where: str, match: re.Match[str]) -> Iterator[Record]:
        """Read a line that `_MESSAGE` has matched, and yield the records that it completes."""
        self.has_requests = True
        if match["stream"] == " (streaming delta)":  # The whole text follows the deltas.
            return
        request_id = match["detailed"] or match["received"] or match["answered"]
        prefix = match.string[: match.start()]
        try:
            text, rest = _split_text(match.string[match.end() :])
            if match["answered"]:
                yield from self._take_answer(where, prefix, request_id, text, rest)
            else:
                request = self._request(request_id, where, prefix)
                ids = _ids_in(rest)
                self._max_log_len.note(text or "", len(ids))
                request.prompt = array("I", ids) or text or request.prompt
                if match["received"]:
                    request.fields = _fields_in(rest)
        except (ValueError, SyntaxError, OverflowError):
            yield Record(where, UnusableError("it is a line of vLLM's log that is cut or changed"))
        except UnusableError as error:
            yield Record(where, error)
        yield from self.drop_oldest(num_left=MAX_PENDING)

    def drop_oldest(self, num_left: int) -> Iterator[Record]:
        """Drop all but the newest requests. Yield an unusable record for each unanswered one."""
        while len(self._pending) > num_left:
            _, request = self._pending.popitem(last=False)
            if not request.is_answered:
                reason = "its answer is not in vLLM's log, which takes --enable-log-outputs"
                yield Record(request.where, UnusableError(reason))

    def _request(self, request_id: str, where: str, prefix: str) -> _PendingRequest:
        """The request with this id, which is created at its first line."""
        if request_id not in self._pending:
            time = self._servers.time_of(prefix)
            self._pending[request_id] = _PendingRequest(where, next(self._numbers), time)
        return self._pending[request_id]

    def _take_answer(
        self, where: str, prefix: str, request_id: str, text: str | None, rest: str
    ) -> Iterator[Record]:
        """Read a "Generated response" line. A line with no text has only the next one's ids."""
        # Some routes add each prompt's number to the id, but leave it out in the answers' lines.
        spellings = request_id, f"{request_id}-0", f"{request_id}_0"
        known_id = next((each for each in spellings if each in self._pending), request_id)
        request = self._request(known_id, where, prefix)
        ids = _ids_in(rest) or request.next_ids
        if text is None:
            request.next_ids = ids
            return
        request.next_ids = []
        request.is_answered = True
        self._max_log_len.note(text, len(ids))
        if self._pending.keys() & {f"{request_id}-1", f"{request_id}_1"}:
            raise UnusableError("vLLM's log does not say which of several prompts it answers")
        if not ids and text.startswith(_STAND_INS):
            raise UnusableError("vLLM logs a tool call's tokens only at VLLM_LOGGING_LEVEL=DEBUG")
        yield Record(where, _exchange_of(request, answer=ids or text))


def _exchange_of(request: _PendingRequest, answer: Text) -> LoggedByVllm:
    prompt = request.prompt if isinstance(request.prompt, str) else request.prompt.tolist()
    # Neighbours get different placeholders, or they would look like samples of one prompt.
    placeholder = [request.number % 256]
    options, local_because = sharing(marks_of(record=request.fields, request=request.fields))
    return LoggedByVllm(
        prompt=prompt or placeholder,
        choices=[answer],
        has_prompt=bool(prompt),
        model=request.fields.get("model", ""),
        time=request.time,
        options=options,
        local_because=local_because,
        temperature=request.fields.get("temperature"),
    )


def _split_text(fields: str) -> tuple[str | None, str]:
    """If a line's first field is a string, return its value and the rest of the line.

    Other fields are sought only in the rest, so that a user's text cannot pass for one. Raises
    ValueError if the string has no end.
    """
    if match := _STRING.match(fields):
        return ast.literal_eval(match[1]), fields[match.end() :]
    if re.match(r"""\w+: ['"]""", fields):
        raise ValueError
    return None, fields


def _ids_in(rest: str) -> list[int]:
    """The line's token ids, if it has any. Raises OverflowError if one is too large."""
    match = _IDS.search(rest)
    if not match:
        return []
    ids = json.loads(f"[{match[1].rstrip(', ')}]")
    return array("I", ids).tolist()


def _fields_in(rest: str) -> Json:
    """Those of `_FIELDS` that a "Received request" line has."""
    fields: Json = {}
    for name, (pattern, if_unreadable) in _FIELDS.items():
        if match := re.search(pattern, rest):
            try:
                fields[name] = ast.literal_eval(match[1])
            except (ValueError, SyntaxError):
                fields[name] = if_unreadable
    return fields
