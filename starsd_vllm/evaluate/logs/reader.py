"""Reads logs once, and stores their tokens in temporary files for any number of replays.

A conversation's turns may be anywhere in the logs, so the reading has two passes. The first turns
each record into exchanges, stores those in a file, and retains only what `Threads` needs to join
them. The second loads the exchanges again, one conversation at a time, and tokenizes them into a
`Spool` for each model. A record that cannot be used is skipped, and counted with its reason.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.conversation import Conversation, ObjectFile, Progress, Spool, Turn
from starsd_vllm.evaluate.logs.cuts import check_unmarked, check_within
from starsd_vllm.evaluate.logs.exchange import (
    Chat,
    Completion,
    Exchange,
    LoggedByVllm,
    NoTrafficError,
    UnusableError,
)
from starsd_vllm.evaluate.logs.formats import exchanges_of
from starsd_vllm.evaluate.logs.records import Record, files_of, read_records
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.logs.threads import ConversationPart, Threads
from starsd_vllm.evaluate.logs.vllm_log import Servers, with_vllms_lines
from starsd_vllm.logs import plain
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# Only this many of a log's models are read: those with the most answers.
MAX_MODELS = 8
# A problem that affects a larger share of the records or of the tokens is too large to pass over.
NOTABLE = 0.1
# The most text that one request with its answers may have. It is about a million tokens.
MAX_TEXT_CHARS = 4 << 20
# The first pass fills this part of the progress bar.
_FIRST_PASS_SHARE = 0.25


@dataclass
class Logs:
    """The traffic that was read, and the records that were skipped."""

    # By model, the one with the most answer tokens first. Records that name no model are under "".
    models: dict[str, Spool] = field(default_factory=dict)
    num_records: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # the number of records, by reason
    # The part of `skipped` that the replay lacks, since an engine may have served those requests.
    missed: Counter[str] = field(default_factory=Counter)
    is_from_vllm: bool = False  # whether any record is from vLLM's own log
    _examples: dict[str, str] = field(default_factory=dict)  # the first record for each reason

    @property
    def main(self) -> Spool:
        """The traffic of the most used model."""
        return next(iter(self.models.values()))

    def notes(self) -> list[str]:
        """What was skipped. These lines may quote a record, so they go to the terminal only."""
        lines = []
        for reason, count in self.skipped.most_common():
            records = "records" if count > 1 else "record"
            lines.append(f"Skipped {count:,} {records}. {self._examples[reason]}")
        return lines

    def skip(self, where: str, error: UnusableError) -> None:
        """Count a record as skipped."""
        self.skipped[error.reason] += 1
        if not isinstance(error, NoTrafficError):
            self.missed[error.reason] += 1
        detail = f" ({plain(error.detail, 200)})" if error.detail else ""
        self._examples.setdefault(error.reason, f"{plain(where)}: {error.reason}{detail}.")


@contextlib.contextmanager
def read_logs(
    paths: Sequence[str],
    renderer: Renderer,
    *,
    model: str | None = None,
    max_turns: int | None = None,
    progress: Progress = lambda part: None,
) -> Iterator[Logs]:
    """Read these files and folders. The temporary files are deleted at the end of the block.

    `model` is the value of `--served-model-name`. If it is given, only the records with one of its
    names are read, as one model's. Reading stops after the record that brings `max_turns` answers.
    """

    def first_progress(part: float) -> None:
        progress(_FIRST_PASS_SHARE * part)

    def second_progress(part: float) -> None:
        progress(_FIRST_PASS_SHARE + (1 - _FIRST_PASS_SHARE) * part)

    logs = Logs()
    servers = Servers()
    with contextlib.ExitStack() as stack:
        try:
            with ObjectFile.temporary() as objects:
                records = _records(paths, servers, first_progress)
                threads = _collect(_exchanges(records, logs, model), objects, max_turns)
                ranked = sorted(threads, key=lambda name: -threads[name].num_answers)
                for name in ranked[:MAX_MODELS]:
                    logs.models[name] = Spool(stack.enter_context(ObjectFile.temporary()))
                writer = _SpoolWriter(logs, objects, renderer, servers.limits(), second_progress)
                for name in ranked:
                    writer.write(threads.pop(name), logs.models.get(name))
        except OSError as error:
            folder = tempfile.gettempdir()
            raise StarSDError(f"cannot write to {folder}: {error.strerror}. Set TMPDIR.") from None
        by_use = sorted(logs.models.items(), key=lambda item: -item[1].num_answer_tokens)
        logs.models = {name: spool for name, spool in by_use if spool.num_turns}
        if not logs.models:
            raise StarSDError(
                "\n".join([f"found no answers in {', '.join(paths)}.", *logs.notes()])
            )
        yield logs


def served_names(given: str) -> set[str]:
    """The names in a value of `--served-model-name`: the whole, and each part between commas."""
    return {given, *(name.strip() for name in given.split(","))}


def _records(paths: Sequence[str], servers: Servers, progress: Progress) -> Iterator[Record]:
    """Yield the records of all the files, with vLLM's own lines joined into exchanges."""
    sizes = files_of(paths)
    done = 0
    total = max(sum(sizes.values()), 1)
    for path, size in sizes.items():
        records = read_records(path, lambda at: progress((done + at) / total))  # noqa: B023
        yield from with_vllms_lines(records, servers)
        done += size


def _exchanges(
    records: Iterator[Record], logs: Logs, model: str | None
) -> Iterator[tuple[str, Exchange]]:
    """Yield the usable records' exchanges, each with its `where`. Count all records in `logs`."""
    with contextlib.closing(_BatchJoiner()) as batches:
        for where, value in records:
            if isinstance(value, dict):
                whole = batches.join(value, where)
                if whole is None:
                    continue
                value = whole
            logs.num_records += 1
            try:
                if isinstance(value, UnusableError):
                    raise value
                assert not isinstance(value, str)  # `with_vllms_lines` leaves no plain lines.
                exchanges = exchanges_of(value) if isinstance(value, dict) else [value]
                for exchange in exchanges:
                    exchange.model = plain(exchange.model, 200)
                    _check(exchange, model)
                    exchange.model = model or exchange.model
            except UnusableError as error:
                logs.skip(where, error)
            else:
                logs.is_from_vllm |= isinstance(value, LoggedByVllm)
                yield from ((where, each) for each in exchanges)
        for where, unmatched in batches.unmatched():
            logs.num_records += 1
            logs.skip(where, unmatched)


def _collect(
    exchanges: Iterator[tuple[str, Exchange]], objects: ObjectFile, max_turns: int | None
) -> dict[str, Threads]:
    """The first pass: store each exchange in `objects`, and add it to its model's threads."""
    threads_by_model = defaultdict[str, Threads](Threads)
    num_answers = 0
    for where, exchange in exchanges:
        threads = threads_by_model[exchange.model]
        num_before = threads.num_answers
        threads.add(exchange, objects.append((where, exchange)))
        num_answers += threads.num_answers - num_before
        if max_turns and num_answers >= max_turns:
            break
    return threads_by_model


def _check(exchange: Exchange, model: str | None) -> None:
    """Raise UnusableError if an exchange is another model's, unanswered, cut or too long."""
    if model is not None and exchange.model not in served_names(model):
        raise NoTrafficError("it is for another model", exchange.model)
    if isinstance(exchange, Completion):
        texts = [exchange.prompt, *exchange.choices]
    else:
        assert isinstance(exchange, Chat)
        messages = exchange.messages + exchange.choices
        if not any(each["role"] == "assistant" for each in messages[1:]):
            raise UnusableError("it has no answer")
        texts = [each["content"] for each in messages]
        texts += [each["reasoning"] for each in messages if "reasoning" in each]
        texts += [str(each["tool_calls"]) for each in messages if "tool_calls" in each]
        texts.append(str(exchange.template_options))
    check_unmarked(texts)
    if sum(map(len, texts)) > MAX_TEXT_CHARS:
        raise UnusableError(f"its text is longer than {MAX_TEXT_CHARS >> 20} Mi characters")


class _SpoolWriter:
    """The second pass: tokenizes the exchanges that wait in an `ObjectFile`."""

    def __init__(
        self,
        logs: Logs,
        objects: ObjectFile,
        renderer: Renderer,
        limits: set[int | None],
        progress: Progress,
    ) -> None:
        """`limits` has the `--max-log-len` of each vLLM server that wrote part of the logs."""
        self._logs = logs
        self._objects = objects
        self._renderer = renderer
        self._progress = progress
        self._limits = limits
        self._num_done = 0

    def write(self, threads: Threads, spool: Spool | None) -> None:
        """Append one model's conversations to its spool. With no spool, count them as skipped."""
        for parts in threads.conversations(self._load_exchange):
            turns = (turn for part in parts for turn in self._turns(part, spool))
            conversation = Conversation.of(turns)
            if spool and conversation:
                spool.append(conversation)

    def _load_exchange(self, offset: int) -> Exchange:
        _, exchange = self._objects.load(offset)
        return cast(Exchange, exchange)

    def _turns(self, part: ConversationPart, spool: Spool | None) -> Iterator[Turn]:
        """Yield one exchange's turns, and add their tokens to the spool's counts for remarks."""
        where, exchange = self._objects.load(part.offset)
        self._num_done += 1
        self._progress(self._num_done / self._objects.count)
        if spool is None:
            reason = f"its model is not among the {MAX_MODELS} most used"
            self._logs.skip(where, UnusableError(reason))
            return
        num_tokens = 0
        try:
            for turn in self._rendered(exchange, where, part.num_repeated):
                num_tokens += sum(map(len, turn.outputs)) // TOKEN_BYTES
                yield turn
            if not num_tokens:
                raise UnusableError("its answer or its prompt is empty")
        except UnusableError as error:
            self._logs.skip(where, error)
        if exchange.local_because:
            spool.local_tokens[exchange.local_because] += num_tokens
        if exchange.is_hot:
            spool.num_hot_tokens += num_tokens
        if isinstance(exchange, LoggedByVllm) and not exchange.has_prompt:
            spool.num_unprompted_tokens += num_tokens

    def _rendered(self, exchange: Exchange, where: str, num_repeated: int) -> Iterator[Turn]:
        """Yield the turns that have a prompt and an answer. Only a transcript has several."""
        if isinstance(exchange, LoggedByVllm):
            check_within(self._limits, exchange)
        timed = exchange.provenance._replace(where=where)
        # A transcript's time says nothing of when the answers before its last one began.
        untimed = timed._replace(began_at=-math.inf)
        turns = self._renderer.turns(exchange, num_repeated)
        for turn, following in itertools.pairwise(itertools.chain(turns, [None])):
            assert turn
            prompt, outputs = turn
            outputs = [output for output in outputs if output]
            if prompt and outputs:
                yield Turn(prompt, outputs, exchange.options, untimed if following else timed)


class _BatchJoiner:
    """Joins the Batch API's requests to its responses, which are in two files, by `custom_id`.

    A half waits for its other half in a temporary database on the disk.
    """

    def __init__(self) -> None:
        self._waiting = sqlite3.connect("")
        self._waiting.execute("create table halves (id, is_request, location, record)")
        self._waiting.execute("create index by_id on halves (id, is_request)")

    def close(self) -> None:
        self._waiting.close()

    def join(self, record: dict[str, Any], where: str) -> dict[str, Any] | None:
        """Return the whole record, or None if this is a half whose other half has not come."""
        has_response = "response" in record or "error" in record
        is_request = "body" in record and not has_response
        is_response = has_response and not record.keys() & {"body", "request", "messages"}
        if "custom_id" not in record or not (is_request or is_response):
            return record
        custom_id = json.dumps(record["custom_id"])
        execute = self._waiting.execute
        query = "select rowid, record from halves where id = ? and is_request = ?"
        other_half = execute(query, (custom_id, not is_request)).fetchone()
        if not other_half:
            row = custom_id, is_request, json.dumps(where), json.dumps(record, default=str)
            execute("insert into halves values (?, ?, ?, ?)", row)
            return None
        rowid, other_json = other_half
        execute("delete from halves where rowid = ?", (rowid,))
        other = json.loads(other_json)
        # Both halves may have the same key, and either value may ask for privacy. So the values
        # that are overwritten stay in the record, where the scan for private fields finds them.
        overwritten = {key: other[key] for key in other.keys() & record.keys()}
        return {**other, **record, "overwritten": overwritten}

    def unmatched(self) -> Iterator[tuple[str, UnusableError]]:
        """Yield the `where` of each half that is still waiting, and the reason to skip it."""
        for is_request, where in self._waiting.execute("select is_request, location from halves"):
            missing = "output" if is_request else "input"
            reason = f"it is half of a batch. Give the batch's {missing} file too"
            yield json.loads(where), UnusableError(reason)
