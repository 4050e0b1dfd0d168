"""Finds where an answer ends for its user.

A step commits every token that the target accepts, and vLLM cuts the answer afterwards: its
scheduler at a stop token or the length limit, and its frontend, some steps later, at a stop string.
What comes after the cut was never received, and so is never kept.

What an engine says of a request as it admits it, and what that request may share.

What an engine knows of one request.
"""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from starsd_vllm.client.retention import Retention
from starsd_vllm.drafting.prediction import Prediction
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.columns import NO_TABLE, ReadTable
from starsd_vllm.protocol.messages import MAX_HISTORY_LEN, Limits, Open
from starsd_vllm.protocol.scopes import (
    CONTEXT_LEN,
    LEAD_IN,
    MAX_NAME_LEN,
    Owner,
    digest,
    salt_digest,
)
from starsd_vllm.protocol.tokens import TOKEN_BYTES, unpack

# What a token reads as if it holds only part of a character.
_PART = "\N{REPLACEMENT CHARACTER}"


class Ending(NamedTuple):
    """How a request asks to end."""

    max_len: int = MAX_HISTORY_LEN  # of its history
    stop_ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()
    skips_special: bool = True  # special tokens add nothing to its text


class Spelling(NamedTuple):
    """What each token adds to a text. Without it, any token may complete a stop string."""

    texts: tuple[str, ...] = ()
    special_ids: frozenset[int] = frozenset()


class AnswerEnd:
    """Reads an answer as it grows. As in vLLM's `token_ids`, the token that stops it counts."""

    __slots__ = ("_ending", "_num_read", "_tail", "length")

    def __init__(self, ending: Ending, prompt_len: int) -> None:
        self.length: int | None = None  # of the history at the end, once that has come
        self._ending = ending
        self._num_read = prompt_len
        self._tail = ""  # the answer's last characters, with which a stop string may begin

    def read(self, history: bytearray, spelling: Spelling) -> None:
        """Take in the tokens that are new."""
        if self.length is not None:
            return
        max_len, stop_ids, stops, _ = self._ending
        first = self._num_read
        tokens = unpack(history[self._num_read * TOKEN_BYTES :])
        self._num_read += len(tokens)
        if stops or self._num_read >= max_len or not stop_ids.isdisjoint(tokens):
            for length, token in enumerate(tokens, first + 1):
                if length >= max_len or token in stop_ids or self._may_stop(token, spelling):
                    self.length = length
                    return

    def _may_stop(self, token: int, spelling: Spelling) -> bool:
        """Whether this token may complete a stop string. Where it cannot tell, it says yes."""
        stops = self._ending.stops
        if not stops or (self._ending.skips_special and token in spelling.special_ids):
            return False
        if token >= len(spelling.texts):
            return True
        text = self._tail + spelling.texts[token]
        self._tail = text[-max(map(len, stops)) :]
        return any(stop in text or (_PART in text and not stop.isascii()) for stop in stops)


# A higher one is passed on as this.
MAX_TEMPERATURE = 100.0


class Access(enum.IntFlag):
    """Without any of these, a request is drafted from its own history alone."""

    NONE = 0
    SERVICE = 1  # its tokens go to the service, which drafts for it
    READS_ANSWERS = 2  # its scope's answers draft for it
    WRITES = 4  # its answer may be kept, for its owner
    ALL = SERVICE | READS_ANSWERS | WRITES


def opts_out(vllm_xargs: Mapping[str, Any]) -> bool:
    """A value that we do not know means off."""
    return str(vllm_xargs.get("starsd", "on")).lower() not in ("on", "true", "yes", "1")


def owner_and_access(
    scope: str | None, salt: bytes = b"", adapter: bytes = b"", *, stores: bool = True
) -> tuple[Owner, Access]:
    """The owner of a request with this scope of its own, and the most access that it may have."""
    is_named = scope is not None and 0 < len(scope) <= MAX_NAME_LEN
    owner = Owner(adapter, digest(str(scope)) if is_named else b"", salt)
    access = Access.SERVICE | Access.READS_ANSWERS
    if stores and (is_named or scope is None):
        access |= Access.WRITES
    return owner, access


def new_answer_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


class Admission(NamedTuple):
    """What is known of a request when it starts. It is made once, and passed on whole."""

    num_cached: int  # the service may reuse a cached prefix this far
    temperature: float
    access: Access
    prompt_len: int  # the rest of the history is the answer
    owner: Owner = Owner()
    ending: Ending = Ending()
    began_at: float = math.inf  # or when its session opens, if that is earlier
    answer: int = 0  # its id in the log, which stays through a preemption. 0 is for a new one.
    # The packed tokens that its client expects, or empty if those were refused. They never leave
    # the engine's process.
    prediction: bytes | None = None
    # Of the noise that it samples with. It is set only where drafts are verified by equality.
    seed: int | None = None

    @property
    def is_kept(self) -> bool:
        """It wants drafts, but stays in the engine. One that wants none has no `prompt_len`."""
        return Access.SERVICE not in self.access and self.prompt_len > 0

    def unwritten(self) -> Admission:
        """The same, but nothing of its answer is kept."""
        return self._replace(access=self.access & ~Access.WRITES, ending=Ending())


def admitted(
    prompt_len: int,
    num_cached_tokens: int = 0,
    temperature: float = 0.0,
    *,
    remote: bool = True,
    scope: str | None = None,
    cache_salt: str | None = None,
    store: bool = True,
    seed: int | None = None,
) -> Admission:
    """A request with the arguments of `DraftClient.open`."""
    owner, access = owner_and_access(scope, salt_digest(cache_salt), stores=store)
    access = access if remote else Access.NONE
    seed = seed if temperature > 0 else None
    return Admission(num_cached_tokens, temperature, access, prompt_len, owner, seed=seed)


class Origin(enum.StrEnum):
    """Where a draft's first token came from."""

    ENGINE = enum.auto()  # the request's own history, or its prediction
    MEMORY = enum.auto()  # its scope's answers
    MODEL = enum.auto()  # the service's, which may be mixed with both
    HEAD = enum.auto()  # the engine's own


# The kernels' numbers, such as `FROM_GUESS`, are places in this tuple.
ORIGINS = tuple(Origin)


@dataclass(slots=True, weakref_slot=True, eq=False)
class Session:
    history: bytearray  # its prompt and its answer so far, packed
    admission: Admission
    remote: bool = field(init=False)  # whether the service may see it
    has_prediction: bool = field(init=False)
    end: AnswerEnd = field(init=False)

    slot: int = -1  # in the drafter
    prediction: Prediction | None = None  # a courier knows only whether there is one
    num_published: int = 0  # of its answer's tokens

    placed_at: str = ""  # its replica's label
    # The number that it has at the replica, or 0 while it is not open there.
    number: int = 0
    num_sent_bytes: int = 0
    table: ReadTable = NO_TABLE
    num_losses: int = 0
    reopen_step: int = 0
    has_no_room: bool = False  # The service turned it away, and has not drafted for it since.

    # The draft that the engine is verifying, and whether no wait could improve on it.
    draft: bytes = b""
    confidences: bytes = b""
    complete: bool = False
    origin: Origin = Origin.ENGINE
    declined: bool = False  # by the service, in this step
    is_drawn: bool = False  # by a head that samples, and so not known here

    def __post_init__(self) -> None:
        request = self.admission
        self.admission = request._replace(answer=request.answer or new_answer_id())
        self.remote = Access.SERVICE in request.access
        self.end = AnswerEnd(request.ending, request.prompt_len)
        self.has_prediction = bool(request.prediction)
        if request.prediction:
            self.prediction = Prediction(request.prediction, request.prompt_len)
            self.prediction.follow(self.history)

    @property
    def num_tokens(self) -> int:
        return len(self.history) // TOKEN_BYTES

    def take_chunks(self) -> list[Chunk]:
        """What its user receives, and has not been taken yet.

        A first token waits for the second, since scoring and beam search ask for just one.
        """
        data = self.history
        request = self.admission
        first = request.prompt_len
        start = self.num_published
        end = (self.end.length or self.num_tokens) - first
        if end <= max(start, 1):
            return []
        self.num_published = end
        count = min(CONTEXT_LEN, start + min(first, LEAD_IN))
        tokens = bytes(data[(first + start - count) * TOKEN_BYTES : (first + end) * TOKEN_BYTES])
        return Chunk(request.answer, start, count, tokens, request.began_at, request.owner).split()

    def may_write(self, retention: Retention) -> bool:
        request = self.admission
        return Access.WRITES in request.access and retention.allows(request.began_at, request.owner)

    def opening(self, number: int, limits: Limits, retention: Retention | None, now: float) -> Open:
        """The history's sink, and as much of its tail as the service can use."""
        data = self.history
        request = self.admission
        sink = limits.sink_len
        longest = min(limits.max_opening_len, limits.max_frame_bytes // 2 // TOKEN_BYTES)
        num_skipped = max(0, self.num_tokens - longest)
        tail = (sink + num_skipped) * TOKEN_BYTES
        may_write = retention is not None and self.may_write(retention)
        return Open(
            session=number,
            tokens=bytes(data[: sink * TOKEN_BYTES] + data[tail:]),
            num_skipped=num_skipped,
            num_cached=int(min(request.num_cached, self.num_tokens)),
            temperature=min(float(request.temperature), MAX_TEMPERATURE),
            num_answered=max(0, self.num_tokens - request.prompt_len),
            owner=request.owner,
            may_train=may_write and not self.end.length,
            age_s=max(now - request.began_at, 0.0),
            seed=request.seed,
        )
