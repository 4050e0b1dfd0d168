"""Answers as tokens.

Conversations in a file, so that any number of replays take no more memory than one.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from starsd_vllm.protocol.tokens import TOKEN_BYTES, pack, unpack


class Trace(NamedTuple):
    prompt: list[int]
    output: list[int]


class Provenance(NamedTuple):
    """What decides whether a logged answer may enter a scope, beside its request's options."""

    where: str = ""  # its record's file and line
    began_at: float = -math.inf  # the earliest Unix time at which its request may have begun
    models: frozenset[str] = frozenset()  # all that its record names
    doubt: str = ""  # a key of its record that may ask for privacy, in a way that we cannot read
    may_hide_fields: bool = False  # Its logger leaves private fields out.


class Turn(NamedTuple):
    """One request, with its tokens packed."""

    prompt: bytes
    outputs: list[bytes]  # its choices, which run at once
    options: Mapping[str, Any]  # for `DraftClient.open`
    provenance: Provenance = Provenance()

    @property
    def prompt_ids(self) -> Sequence[int]:
        """A long chat's prompts would take long as lists."""
        return array("I", _ids(self.prompt).astype(np.uint32).tobytes())


@dataclass
class Conversation:
    """Its turns, in order. Each holds only the part of its prompt that the last turn lacks."""

    stored: list[tuple[int, Turn]]  # the bytes in common, and the turn without them

    @classmethod
    def of(cls, turns: Iterable[Turn]) -> Conversation:
        stored = []
        last = b""
        for turn in turns:
            size = min(len(last), len(turn.prompt))
            differs = _ids(last[:size]) != _ids(turn.prompt[:size])
            size = int(differs.argmax()) * TOKEN_BYTES if differs.any() else size
            stored.append((size, turn._replace(prompt=turn.prompt[size:])))
            last = turn.prompt + turn.outputs[0]
        return cls(stored)

    def __len__(self) -> int:
        """The number of its answers."""
        return sum(len(turn.outputs) for _, turn in self.stored)

    def __iter__(self) -> Iterator[Trace]:
        for turn in self.turns():
            for output in turn.outputs:
                yield Trace(unpack(turn.prompt), unpack(output))

    @property
    def first_prompt(self) -> bytes:
        return self.stored[0][1].prompt

    def turns(self) -> Iterator[Turn]:
        last = b""
        for size, turn in self.stored:
            turn = turn._replace(prompt=last[:size] + turn.prompt)
            yield turn
            last = turn.prompt + turn.outputs[0]


def conversation_of(traces: Iterable[Trace]) -> Conversation:
    return Conversation.of(Turn(pack(prompt), [pack(output)], {}) for prompt, output in traces)


def _ids(packed: bytes) -> Any:
    return np.frombuffer(packed, "<u4")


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
