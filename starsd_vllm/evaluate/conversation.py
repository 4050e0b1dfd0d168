"""Answers as tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from starsd_vllm.protocol.tokens import TOKEN_BYTES


class Trace(NamedTuple):
    prompt: list[int]
    output: list[int]


class Conversation(msgspec.Struct, array_like=True):
    """Its turns, in order. Each holds only the part of its prompt that the last turn lacks."""

    turns: list[tuple[int, bytes, bytes]]  # the bytes in common, the prompt's others, the output
    options: dict[str, Any]  # for `DraftClient.open`

    @classmethod
    def of(cls, packed: Iterable[tuple[bytes, bytes]], options: dict[str, Any]) -> Conversation:
        turns, last = [], b""
        for prompt, output in packed:
            if prompt and output:
                size = min(len(last), len(prompt))
                differs = _ids(last[:size]) != _ids(prompt[:size])
                size = int(differs.argmax()) * TOKEN_BYTES if differs.any() else size
                turns.append((size, prompt[size:], output))
                last = prompt + output
        return cls(turns, options)

    def __len__(self) -> int:
        return len(self.turns)

    def __iter__(self) -> Iterator[Trace]:
        last = b""
        for size, rest, output in self.turns:
            prompt = last[:size] + rest
            yield Trace(_ids(prompt).tolist(), _ids(output).tolist())
            last = prompt + output


def _ids(packed: bytes) -> Any:
    return np.frombuffer(packed, "<u4")
