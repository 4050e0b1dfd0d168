"""Reads logs once, and keeps their tokens in temporary files for any number of replays."""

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
from typing import Any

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
from starsd_vllm.evaluate.logs.threads import Part, Threads
from starsd_vllm.evaluate.logs.vllm_log import Servers, with_vllms_lines
from starsd_vllm.logs import plain
from starsd_vllm.protocol.tokens import TOKEN_BYTES

MAX_MODELS = 8
# A larger share of the records or of the tokens than this is too much to pass over in silence.
NOTABLE = 0.1
# The most for one request with its answers, which is about a million tokens.
MAX_TEXT_CHARS = 4 << 20


@dataclass
class Logs:
    # By model, the one with the most answer tokens first. Records that name none are under "".
    models: dict[str, Spool] = field(default_factory=dict)
    num_records: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # records, by reason
    # Those of them that an engine may have seen.
    missed: Counter[str] = field(default_factory=Counter)
    is_from_vllm: bool = False  # in any part
    _examples: dict[str, str] = field(default_factory=dict)

    @property
    def main(self) -> Spool:
        return next(iter(self.models.values()))

    def notes(self) -> list[str]:
        """What was skipped. These lines may quote a record, so they go to the terminal only."""
        return [
            f"Skipped {count:,} record{'s' * (count > 1)}. {self._examples[reason]}"
            for reason, count in self.skipped.most_common()
        ]

    def skip(self, where: str, error: UnusableError) -> None:
        self.skipped[error.reason] += 1
        if not isinstance(error, NoTrafficError):
            self.missed[error.reason] += 1
        detail = f" ({plain(error.detail, 200)})" * bool(error.detail)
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
    """With a `model`, only its records are read. The files end with the block."""
    logs = Logs()
    servers = Servers()
    with contextlib.ExitStack() as stack:
        try:
            with ObjectFile.temporary() as objects:
                threads = defaultdict[str, Threads](Threads)
                num_answers = 0
                records = _records(paths, servers, lambda x: progress(x / 4))
                for where, exchange in _exchanges(records, logs, model):
                    own = threads[exchange.model]
                    num_answers -= own.num_answers
                    own.add(exchange, objects.append((where, exchange)))
                    num_answers += own.num_answers
                    if max_turns and num_answers >= max_turns:
                        break
                ranked = sorted(threads, key=lambda name: -threads[name].num_answers)
                for name in ranked[:MAX_MODELS]:
                    logs.models[name] = Spool(stack.enter_context(ObjectFile.temporary()))
                writer = _Writer(
                    logs, objects, renderer, servers.limits(), lambda x: progress((1 + 3 * x) / 4)
                )
                for name in ranked:
                    writer.write(threads.pop(name), logs.models.get(name))
        except OSError as error:
            folder = tempfile.gettempdir()
            raise StarSDError(f"cannot write to {folder}: {error.strerror}. Set TMPDIR.") from None
        used = sorted(logs.models.items(), key=lambda item: -item[1].num_answer_tokens)
        logs.models = {name: spool for name, spool in used if spool.num_turns}
        if not logs.models:
            raise StarSDError(
                "\n".join([f"found no answers in {', '.join(paths)}.", *logs.notes()])
            )
        yield logs


def _exchanges(
    records: Iterator[Record], logs: Logs, model: str | None
) -> Iterator[tuple[str, Exchange]]:
    with contextlib.closing(Batches()) as batches:
        for where, value in records:
            if isinstance(value, dict) and (value := batches.join(value, where)) is None:  # type: ignore[assignment]
                continue
            logs.num_records += 1
            try:
                if isinstance(value, UnusableError):
                    raise value
                assert not isinstance(value, str)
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


def _records(paths: Sequence[str], servers: Servers, progress: Progress) -> Iterator[Record]:
    sizes = files_of(paths)
    done = 0
    total = max(sum(sizes.values()), 1)
    for path, size in sizes.items():
        records = read_records(path, lambda at: progress((done + at) / total))  # noqa: B023
        yield from with_vllms_lines(records, servers)
        done += size


def served_names(given: str) -> set[str]:
    """`--served-model-name` may have several, with commas between."""
    return {given, *(name.strip() for name in given.split(","))}


def _check(exchange: Exchange, model: str | None) -> None:
    if model is not None and exchange.model not in served_names(model):
        raise NoTrafficError("it is for another model", exchange.model)
    if isinstance(exchange, Completion):
        texts = [exchange.prompt, *exchange.choices]
    else:
        assert isinstance(exchange, Chat)
        said = exchange.messages + exchange.choices
        if not any(each["role"] == "assistant" for each in said[1:]):
            raise UnusableError("it has no answer")
        texts = [each["content"] for each in said]
        texts += [each["reasoning"] for each in said if "reasoning" in each]
        texts += [str(each["tool_calls"]) for each in said if "tool_calls" in each]
        texts.append(str(exchange.template_options))
    check_unmarked(texts)
    if sum(map(len, texts)) > MAX_TEXT_CHARS:
        raise UnusableError(f"its text is longer than {MAX_TEXT_CHARS >> 20} Mi characters")


class _Writer:
    """Renders the exchanges that wait in an `ObjectFile`."""

    def __init__(
        self,
        logs: Logs,
        objects: ObjectFile,
        renderer: Renderer,
        limits: set[int | None],
        progress: Progress,
    ) -> None:
        self._logs = logs
        self._objects = objects
        self._renderer = renderer
        self._progress = progress
        self._limits = limits
        self._num_done = 0

    def write(self, threads: Threads, spool: Spool | None) -> None:
        for parts in threads.conversations(lambda place: self._objects.load(place)[1]):
            conversation = Conversation.of(t for part in parts for t in self._turns(part, spool))
            if spool and conversation:
                spool.append(conversation)

    def _turns(self, part: Part, spool: Spool | None) -> Iterator[Turn]:
        (where, exchange) = self._objects.load(part.place)
        num_tokens = 0
        self._num_done += 1
        self._progress(self._num_done / self._objects.count)
        try:
            if spool is None:
                raise UnusableError(f"its model is not among the {MAX_MODELS} most used")
            if isinstance(exchange, LoggedByVllm):
                check_within(self._limits, exchange)
            provenance = exchange.provenance._replace(where=where)
            # A transcript's time says nothing of the answers before its last.
            untimed = provenance._replace(began_at=-math.inf)
            turns = self._renderer.turns(exchange, part.num_repeated)
            for turn, following in itertools.pairwise(itertools.chain(turns, [None])):
                assert turn
                prompt, outputs = turn
                outputs = list(filter(None, outputs))
                if prompt and outputs:
                    num_tokens += sum(map(len, outputs)) // TOKEN_BYTES
                    yield Turn(
                        prompt, outputs, exchange.options, untimed if following else provenance
                    )
            if not num_tokens:
                raise UnusableError("its answer or its prompt is empty")
        except UnusableError as error:
            self._logs.skip(where, error)
        if spool and exchange.kept_because:
            spool.kept_tokens[exchange.kept_because] += num_tokens
        if spool and exchange.is_hot:
            spool.num_hot_tokens += num_tokens
        if spool and isinstance(exchange, LoggedByVllm) and not exchange.has_prompt:
            spool.num_unprompted_tokens += num_tokens


class Batches:
    """Joins the Batch API's requests to its responses. Unmatched ones wait on the disk."""

    def __init__(self) -> None:
        self._waiting = sqlite3.connect("")
        self._waiting.execute("create table halves (id, is_request, place, record)")
        self._waiting.execute("create index by_id on halves (id, is_request)")

    def close(self) -> None:
        self._waiting.close()

    def join(self, record: dict[str, Any], where: str) -> dict[str, Any] | None:
        """The record, with its other half if it has one. None until that has come."""
        is_request = "body" in record
        has_request = is_request or "request" in record or "messages" in record
        if "custom_id" not in record or has_request == ("response" in record or "error" in record):
            return record
        if has_request and not is_request:
            return record
        name = json.dumps(record["custom_id"])
        execute = self._waiting.execute
        query = "select rowid, record from halves where id = ? and is_request = ?"
        if other := execute(query, (name, not is_request)).fetchone():
            execute("delete from halves where rowid = ?", other[:1])
            first = json.loads(other[1])
            # Both halves may have a key, and either value may ask for privacy.
            overwritten = {key: first[key] for key in first.keys() & record.keys()}
            return {**first, **record, "overwritten": overwritten}
        row = name, is_request, json.dumps(where), json.dumps(record, default=str)
        execute("insert into halves values (?, ?, ?, ?)", row)
        return None

    def unmatched(self) -> Iterator[tuple[str, UnusableError]]:
        for is_request, where in self._waiting.execute("select is_request, place from halves"):
            missing = "output" if is_request else "input"
            reason = f"it is half of a batch. Give the batch's {missing} file too"
            yield json.loads(where), UnusableError(reason)
