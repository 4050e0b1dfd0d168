"""Conversations in a file, so that any number of replays take no more memory than one."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from starsd_vllm.evaluate.conversation import Conversation
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# It is told the part of a pass over the logs that is done.
Progress = Callable[[float], None]

_SIZE_BYTES = 8


@dataclass
class ObjectFile:
    """Objects in a file without a name. Any process that has its descriptor can read them."""

    fd: int
    num_bytes: int = 0
    count: int = 0

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator[ObjectFile]:
        with tempfile.TemporaryFile(buffering=0) as file:
            yield cls(file.fileno())

    def append(self, value: object) -> int:
        """Return its place."""
        place = self.num_bytes
        data = pickle.dumps(value)
        with open(self.fd, "ab", closefd=False) as file:
            self.num_bytes += file.write(len(data).to_bytes(_SIZE_BYTES) + data)
        self.count += 1
        return place

    def load(self, place: int) -> Any:
        return pickle.loads(os.pread(self.fd, self._size(place), place + _SIZE_BYTES))

    def __iter__(self) -> Iterator[Any]:
        place = 0
        while place < self.num_bytes:
            yield self.load(place)
            place += _SIZE_BYTES + self._size(place)

    def _size(self, place: int) -> int:
        return int.from_bytes(os.pread(self.fd, _SIZE_BYTES, place))


@dataclass
class Spool:
    """One model's traffic."""

    objects: ObjectFile
    num_turns: int = 0  # its answers
    num_answer_tokens: int = 0
    num_new_prompt_tokens: int = 0
    # Of the answers' tokens: those that stay in their engines, by cause, and those with no prompt.
    kept_tokens: Counter[str] = field(default_factory=Counter)
    num_unprompted_tokens: int = 0
    num_hot_tokens: int = 0  # those that may have been sampled at a high temperature

    @property
    def first_counted(self) -> int:
        """The first half of the answers only teaches the contenders. The rest are counted."""
        return self.num_turns // 2

    @property
    def prompt_ratio(self) -> float:
        return self.num_new_prompt_tokens / self.num_answer_tokens

    def append(self, conversation: Conversation) -> None:
        self.objects.append(conversation)
        self.num_turns += len(conversation)
        for _, turn in conversation.stored:
            self.num_new_prompt_tokens += len(turn.prompt) // TOKEN_BYTES
            self.num_answer_tokens += sum(map(len, turn.outputs)) // TOKEN_BYTES

    def __iter__(self) -> Iterator[Conversation]:
        return iter(self.objects)
