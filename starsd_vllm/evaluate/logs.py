"""Reads logs once, and keeps their tokens in a temporary file for any number of replays."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence

from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate import formats
from starsd_vllm.evaluate.batches import Batches
from starsd_vllm.evaluate.conversation import Conversation
from starsd_vllm.evaluate.records import Record, UnusableError, read_records
from starsd_vllm.evaluate.rendering import Renderer
from starsd_vllm.evaluate.repeats import Repeats
from starsd_vllm.evaluate.spool import Progress, Spool
from starsd_vllm.protocol.text import plain


class Logs(Spool):
    """Iterating gives the conversations. The file has no name, and ends with the process."""

    def __init__(self, renderer: Renderer) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        super().__init__(self._file.fileno())
        self.skipped: Counter[str] = Counter()  # records, by reason
        self._examples: dict[str, str] = {}
        self._renderer, self._repeats = renderer, Repeats()

    def close(self) -> None:
        self._file.close()

    def read(
        self, paths: Sequence[str], max_turns: int | None = None, progress: Progress | None = None
    ) -> Logs:
        with contextlib.closing(Batches()) as batches:
            for record in _records(paths, progress or (lambda part: None)):
                try:
                    if (whole := batches.join(record.parsed(), record.where)) is not None:
                        self._keep(self._conversation(whole))
                except UnusableError as error:
                    self._skip(record.where, error)
                if max_turns and self.num_turns >= max_turns:
                    break
            else:
                for where, unmatched in batches.unmatched():
                    self._skip(where, unmatched)
        if not self.num_turns:
            raise StarSDError(
                "\n".join([f"found no answers in {', '.join(paths)}.", *self.notes()])
            )
        return self

    def notes(self) -> list[str]:
        """For the terminal only, since a template's complaint may quote a record."""
        return [
            f"Skipped {count:,} record{'s' * (count > 1)}. {self._examples[reason]}"
            for reason, count in self.skipped.most_common()
        ]

    def _conversation(self, record: formats.Json) -> Conversation:
        exchange = formats.exchange_of(record)
        if isinstance(exchange, formats.Completion):
            turns = iter([self._renderer.completion(exchange)])
        elif places := self._repeats.new_answers(exchange):
            turns = self._renderer.turns(exchange, places)
        else:
            raise UnusableError("it has no answer")
        conversation = Conversation.of(turns, formats.options_of(formats.request_of(record)))
        if not conversation:
            raise UnusableError("its answer or its prompt is empty")
        return conversation

    def _keep(self, conversation: Conversation) -> None:
        try:
            self.append(conversation)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise StarSDError(f"cannot write to {folder}: {error.strerror}. Set TMPDIR.") from None

    def _skip(self, where: str, error: UnusableError) -> None:
        self.skipped[error.reason] += 1
        detail = f" ({plain(error.detail, 200)})" * bool(error.detail)
        self._examples.setdefault(error.reason, f"{plain(where)}: {error.reason}{detail}.")


def _records(paths: Sequence[str], progress: Progress) -> Iterator[Record]:
    try:
        sizes = [os.path.getsize(os.path.expanduser(path)) for path in paths]
    except OSError as error:
        raise StarSDError(f"cannot read {error.filename}: {error.strerror}.") from None
    total = max(sum(sizes), 1)
    for number, path in enumerate(paths):
        before = sum(sizes[:number])
        yield from read_records(path, lambda size, done=before: progress((done + size) / total))  # type: ignore[misc]
