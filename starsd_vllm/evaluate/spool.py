"""Conversations in a file, so that any number of replays take no more memory than one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from starsd_vllm.evaluate.conversation import Conversation
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# It is told the part of a pass over the logs that is done.
Progress = Callable[[float], None]

_SIZE_BYTES = 8


@dataclass
class Spool:
    """Any process that has the file's descriptor can read it, given these fields."""

    fd: int
    num_bytes: int = 0
    num_turns: int = 0
    num_answer_tokens: int = 0
    num_new_prompt_tokens: int = 0

    def append(self, conversation: Conversation) -> None:
        data = msgspec.msgpack.encode(conversation)
        with open(self.fd, "ab", closefd=False) as file:
            self.num_bytes += file.write(len(data).to_bytes(_SIZE_BYTES) + data)
        self.num_turns += len(conversation)
        for _, new_prompt, output in conversation.turns:
            self.num_new_prompt_tokens += len(new_prompt) // TOKEN_BYTES
            self.num_answer_tokens += len(output) // TOKEN_BYTES

    def __iter__(self) -> Iterator[Conversation]:
        at = 0
        while at < self.num_bytes:
            size = int.from_bytes(os.pread(self.fd, _SIZE_BYTES, at))
            data = os.pread(self.fd, size, at + _SIZE_BYTES)
            yield msgspec.msgpack.decode(data, type=Conversation)
            at += _SIZE_BYTES + size
