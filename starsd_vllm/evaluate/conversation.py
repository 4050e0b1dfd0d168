"""Answers as tokens."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
