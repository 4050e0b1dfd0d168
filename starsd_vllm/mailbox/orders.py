"""What a worker and its courier say to each other over pipes, in lines of JSON.

Both run the same release, so this format may change freely.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from starsd_vllm.client.ending import Spelling
from starsd_vllm.mailbox.layout import Layout
from starsd_vllm.protocol.messages import Hello


class Orders(Struct):
    """The courier's first line of input. Any later byte wakes it, and the input's end ends it."""

    endpoint: str | list[str]
    options: dict[str, Any]
    hello: Hello
    num_in_lockstep: int
    layout: Layout
    memory_fd: int
    greeting_timeout_s: float  # how long it waits for a welcome before it says Ready
    beside_head: bool
    spelling: Spelling
    vocab_size: int
    labels: tuple[float, bytes]  # the time and the key of the device's `Labels`


class Ready(Struct, tag=True):
    problem: str  # why no replica has welcomed it yet


class WantsStates(Struct, tag=True):
    """A replica serves a head. Hidden states do not pass through the mailbox."""


class Log(Struct, tag=True):
    level: int
    text: str


Notice = Ready | WantsStates | Log
