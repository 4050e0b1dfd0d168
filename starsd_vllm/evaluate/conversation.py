"""A log's conversations as tokens, and the temporary file that holds them.

A log is read and tokenized once, and then replayed many times, by several processes. So its
conversations wait in a file, a `Spool`, and any number of replays take no more memory than one.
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

# A callback that is told what fraction of a pass over the logs is done.
Progress = Callable[[float], None]

# In an `ObjectFile`, each pickle follows its length, which takes this many bytes.
_SIZE_BYTES = 8


class Trace(NamedTuple):
    """One answer and its whole prompt, as token ids."""

    prompt: list[int]
    output: list[int]


class Provenance(NamedTuple):
    """Where a logged answer came from.

    Together with the request's options, this decides whether the answer may enter a scope.
    """

    where: str = ""  # the record's file and line
    began_at: float = -math.inf  # the earliest Unix time at which the request may have begun
    models: frozenset[str] = frozenset()  # all the models that the record names
    doubt: str = ""  # a key of the record that may ask for privacy, in a way that we cannot read
    may_hide_fields: bool = False  # whether the record's logger leaves private fields out


class Turn(NamedTuple):
    """One request with its answers. The tokens are packed."""

    prompt: bytes
    outputs: list[bytes]  # one answer for each of the request's choices, which run at once
    options: Mapping[str, Any]  # the keyword arguments of `DraftClient.open`
    provenance: Provenance = Provenance()

    @property
    def prompt_ids(self) -> Sequence[int]:
        """The prompt's ids as an array, since making lists of a long chat's prompts is slow."""
        return array("I", _ids(self.prompt).astype(np.uint32).tobytes())


@dataclass
class Conversation:
    """The turns of one chat, in order.

    A prompt usually repeats the previous turn's prompt and first answer. That common prefix is not
    stored again, and `turns` puts it back.
    """

    # For each turn: the bytes of the common prefix, and the turn without that prefix.
    stored: list[tuple[int, Turn]]

    @classmethod
    def of(cls, turns: Iterable[Turn]) -> Conversation:
        stored = []
        previous = b""
        for turn in turns:
            common_bytes = _common_prefix_bytes(previous, turn.prompt)
            stored.append((common_bytes, turn._replace(prompt=turn.prompt[common_bytes:])))
            previous = turn.prompt + turn.outputs[0]
        return cls(stored)

    def __len__(self) -> int:
        """The number of answers."""
        return sum(len(turn.outputs) for _, turn in self.stored)

    def __iter__(self) -> Iterator[Trace]:
        for turn in self.turns():
            for output in turn.outputs:
                yield Trace(unpack(turn.prompt), unpack(output))

    @property
    def first_prompt(self) -> bytes:
        _, first_turn = self.stored[0]
        return first_turn.prompt

    def turns(self) -> Iterator[Turn]:
        """Yield each turn with its whole prompt."""
        previous = b""
        for common_bytes, turn in self.stored:
            turn = turn._replace(prompt=previous[:common_bytes] + turn.prompt)
            yield turn
            previous = turn.prompt + turn.outputs[0]


def conversation_of(traces: Iterable[Trace]) -> Conversation:
    """Make a conversation with one turn for each trace, and no request options."""
    return Conversation.of(Turn(pack(prompt), [pack(output)], {}) for prompt, output in traces)


def _common_prefix_bytes(one: bytes, other: bytes) -> int:
    """The size of the whole tokens that two packed texts both begin with."""
    size = min(len(one), len(other))
    differs = _ids(one[:size]) != _ids(other[:size])
    return int(differs.argmax()) * TOKEN_BYTES if differs.any() else size


def _ids(packed: bytes) -> Any:
    return np.frombuffer(packed, "<u4")


@dataclass
class ObjectFile:
    """Pickled objects in a file without a name. Any process with its descriptor can read them."""

    fd: int
    num_bytes: int = 0
    count: int = 0

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator[ObjectFile]:
        with tempfile.TemporaryFile(buffering=0) as file:
            yield cls(file.fileno())

    def append(self, value: object) -> int:
        """Store the value, and return the offset that `load` takes."""
        offset = self.num_bytes
        data = pickle.dumps(value)
        with open(self.fd, "ab", closefd=False) as file:
            self.num_bytes += file.write(len(data).to_bytes(_SIZE_BYTES) + data)
        self.count += 1
        return offset

    def load(self, offset: int) -> Any:
        return pickle.loads(os.pread(self.fd, self._size(offset), offset + _SIZE_BYTES))

    def __iter__(self) -> Iterator[Any]:
        offset = 0
        while offset < self.num_bytes:
            yield self.load(offset)
            offset += _SIZE_BYTES + self._size(offset)

    def _size(self, offset: int) -> int:
        return int.from_bytes(os.pread(self.fd, _SIZE_BYTES, offset))


@dataclass
class Spool:
    """One model's conversations in a file, with their totals."""

    objects: ObjectFile
    num_turns: int = 0  # the number of answers, so a request with n choices counts n times
    num_answer_tokens: int = 0
    num_new_prompt_tokens: int = 0  # without what a prompt repeats of the previous turn

    # The log's reader fills in these parts of `num_answer_tokens`, for the verdict's remarks.
    # The tokens of local requests, by the reason why those stay in their engines.
    local_tokens: Counter[str] = field(default_factory=Counter)
    num_unprompted_tokens: int = 0  # of answers whose prompts the log lacks
    num_hot_tokens: int = 0  # of answers that may have been sampled at a high temperature

    @property
    def first_counted(self) -> int:
        """The index of the first answer that is counted.

        Contenders start empty, so the first half of the answers only warms them up.
        """
        return self.num_turns // 2

    @property
    def prompt_ratio(self) -> float:
        """The new prompt tokens for each token of an answer."""
        return self.num_new_prompt_tokens / self.num_answer_tokens

    def append(self, conversation: Conversation) -> None:
        self.objects.append(conversation)
        self.num_turns += len(conversation)
        for _, turn in conversation.stored:
            self.num_new_prompt_tokens += len(turn.prompt) // TOKEN_BYTES
            self.num_answer_tokens += sum(map(len, turn.outputs)) // TOKEN_BYTES

    def __iter__(self) -> Iterator[Conversation]:
        return iter(self.objects)
