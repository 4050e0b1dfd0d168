"""What an engine knows of one request.

An `Admission` is decided once, as the request starts. It says whose the answer is, what the request
may share (`Access`), and how it asks to end (`Ending`). A `Session` holds what changes as the
request runs: its history, its state at its replica, and its current draft.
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

# A higher temperature is sent to the service as this one.
MAX_TEMPERATURE = 100.0
# What a token decodes to if it holds only part of a character.
_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Ending(NamedTuple):
    """The conditions on which a request asks to end."""

    max_len: int = MAX_HISTORY_LEN  # of its whole history, with the prompt
    stop_ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()  # stop strings
    skips_special: bool = True  # whether special tokens add nothing to its text


class Spelling(NamedTuple):
    """The text of each token, by id. Any token that is not listed may complete a stop string."""

    texts: tuple[str, ...] = ()
    special_ids: frozenset[int] = frozenset()


class AnswerEnd:
    """Finds where an answer ends for its user, by reading the answer as it grows.

    A step commits every token that the target accepts, and vLLM cuts the answer afterwards: its
    scheduler at a stop token or the length limit, and its frontend, some steps later, at a stop
    string. The user never receives what comes after the cut, so that is never stored. As in vLLM's
    `token_ids`, the token that stops an answer is part of it.
    """

    __slots__ = ("_ending", "_num_read", "_tail", "length")

    def __init__(self, ending: Ending, prompt_len: int) -> None:
        self.length: int | None = None  # the history's length at the answer's end, once it is found
        self._ending = ending
        self._num_read = prompt_len
        self._tail = ""  # the answer's last characters, in which a stop string may begin

    def read(self, history: bytearray, spelling: Spelling) -> None:
        """Look for the end among the tokens that are new since the last call."""
        if self.length is not None:
            return
        max_len, stop_ids, stops, _ = self._ending
        first = self._num_read
        tokens = unpack(history[first * TOKEN_BYTES :])
        self._num_read += len(tokens)
        may_end = stops or self._num_read >= max_len or not stop_ids.isdisjoint(tokens)
        if not may_end:
            return
        for length, token in enumerate(tokens, first + 1):
            if length >= max_len or token in stop_ids or self._may_stop(token, spelling):
                self.length = length
                return

    def _may_stop(self, token: int, spelling: Spelling) -> bool:
        """Whether this next token may complete a stop string. In doubt, the answer is yes."""
        stops = self._ending.stops
        if not stops or (self._ending.skips_special and token in spelling.special_ids):
            return False
        if token >= len(spelling.texts):
            return True
        text = self._tail + spelling.texts[token]
        self._tail = text[-max(map(len, stops)) :]
        # Partial characters may add up to any character that is not ASCII.
        has_partial = _PARTIAL_CHARACTER in text
        return any(stop in text or (has_partial and not stop.isascii()) for stop in stops)


class Access(enum.IntFlag):
    """What a request may share. With `NONE`, it is drafted from its own history alone."""

    NONE = 0
    SERVICE = 1  # Its tokens go to the service, which drafts for it.
    READS_ANSWERS = 2  # Its drafts may come from its scope's shared answers.
    WRITES = 4  # Its answer may be stored, in its owner's part of the scope.
    ALL = SERVICE | READS_ANSWERS | WRITES


def opts_out(vllm_xargs: Mapping[str, Any]) -> bool:
    """Whether a request has turned starsd off. Any value that is not known means off."""
    return str(vllm_xargs.get("starsd", "on")).lower() not in ("on", "true", "yes", "1")


def owner_and_access(
    scope: str | None, salt: bytes = b"", adapter: bytes = b"", *, stores: bool = True
) -> tuple[Owner, Access]:
    """A request's owner, and the most access that the request may have.

    `scope` is the request's own scope, if it names one. If that name is empty or too long, the
    request may not write at all. `salt` and `adapter` are digests, or empty for none.
    """
    has_valid_name = scope is not None and 0 < len(scope) <= MAX_NAME_LEN
    owner = Owner(adapter, digest(str(scope)) if has_valid_name else b"", salt)
    access = Access.SERVICE | Access.READS_ANSWERS
    if stores and (has_valid_name or scope is None):
        access |= Access.WRITES
    return owner, access


def new_answer_id() -> int:
    """A random 63-bit id, by which every copy of a log knows an answer."""
    return int.from_bytes(os.urandom(8)) >> 1


class Admission(NamedTuple):
    """What is known of a request when it starts. It is made once, and passed on whole."""

    num_cached: int  # The service may reuse a cached prefix of up to this many tokens.
    temperature: float
    access: Access
    prompt_len: int  # The rest of the history is the answer.
    owner: Owner = Owner()
    ending: Ending = Ending()
    # When the request began. If that is later than the opening of its session, the opening counts.
    began_at: float = math.inf
    # The answer's id in the log, which stays the same through a preemption. 0 asks for a new one.
    answer: int = 0
    # The packed tokens that the client expects as the answer, or empty if those were refused. They
    # never leave the engine's process.
    prediction: bytes | None = None
    # The seed of the noise that the target samples with. It is set only where drafts are verified
    # by equality.
    seed: int | None = None

    @property
    def is_local(self) -> bool:
        """Whether this is a local request: one that wants drafts, but stays in the engine.

        A request that wants no drafts at all has a `prompt_len` of 0.
        """
        return Access.SERVICE not in self.access and self.prompt_len > 0

    def unwritten(self) -> Admission:
        """A copy whose answer may not be stored, and whose ending therefore does not matter."""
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
    """The admission of a request with these arguments of `DraftClient.open`."""
    owner, access = owner_and_access(scope, salt_digest(cache_salt), stores=store)
    return Admission(
        num_cached=num_cached_tokens,
        temperature=temperature,
        access=access if remote else Access.NONE,
        prompt_len=prompt_len,
        owner=owner,
        seed=seed if temperature > 0 else None,
    )


class Origin(enum.StrEnum):
    """Where a draft's first token came from."""

    ENGINE = enum.auto()  # the request's own history, or its prediction
    MEMORY = enum.auto()  # the scope's shared answers
    MODEL = enum.auto()  # the service's draft model, which may be mixed with both of those
    HEAD = enum.auto()  # the engine's own head


# The drafter and the kernels give an origin as an index into this tuple, such as `FROM_GUESS`.
ORIGINS = tuple(Origin)


@dataclass(slots=True, weakref_slot=True, eq=False)
class Session:
    """One running request. Sessions compare and hash by identity."""

    history: bytearray  # its prompt and its answer so far, as packed tokens
    admission: Admission
    remote: bool = field(init=False)  # whether the service may see its tokens
    has_prediction: bool = field(init=False)
    end: AnswerEnd = field(init=False)

    slot: int = -1  # in the host's drafter
    prediction: Prediction | None = None  # A courier has only `has_prediction`.
    num_published: int = 0  # how many of its answer's tokens `take_chunks` has returned

    # Its state at its replica, which `replica.py` explains.
    replica_label: str = ""  # the replica's label, or empty while it has none
    number: int = 0  # by which the replica knows it, or 0 while it is not open there
    num_sent_bytes: int = 0  # how much of `history` has been sent
    table: ReadTable = NO_TABLE  # the service's latest guesses
    num_losses: int = 0  # how often the replica has lost it since its last table
    reopen_step: int = 0  # It may not be opened again before this step.
    was_turned_away: bool = False  # The replica was full, and has not drafted for it since.

    # The draft that the target is verifying.
    draft: bytes = b""
    confidences: bytes = b""  # a byte for each token: its chance of acceptance, out of 255
    complete: bool = False  # No wait could improve this draft.
    origin: Origin = Origin.ENGINE
    declined: bool = False  # The service has said not to wait for this step's draft.
    is_drawn: bool = False  # The engine's head has sampled the draft, so `draft` does not have it.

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

    def may_write(self, retention: Retention) -> bool:
        """Whether the answer may be stored. A `forget` or a lapsed lease can end that midway."""
        request = self.admission
        return Access.WRITES in request.access and retention.allows(request.began_at, request.owner)

    def take_chunks(self) -> list[Chunk]:
        """The answer's tokens that are new since the last call, as far as its user receives them.

        The first token waits for a second one, since scoring and beam search ask for just one.
        """
        request = self.admission
        prompt_len = request.prompt_len
        # `start` and `end` count from the answer's first token.
        start = self.num_published
        end = (self.end.length or self.num_tokens) - prompt_len
        if end <= max(start, 1):
            return []
        self.num_published = end
        # A chunk begins with the tokens that lead into it, with at most `LEAD_IN` of the prompt's.
        num_leading = min(CONTEXT_LEN, start + min(prompt_len, LEAD_IN))
        first_byte = (prompt_len + start - num_leading) * TOKEN_BYTES
        tokens = bytes(self.history[first_byte : (prompt_len + end) * TOKEN_BYTES])
        chunk = Chunk(request.answer, start, num_leading, tokens, request.began_at, request.owner)
        return chunk.split()

    def opening(self, number: int, limits: Limits, retention: Retention | None, now: float) -> Open:
        """The record that opens this session at a replica.

        It has the history's first `sink_len` tokens, and as much of its tail as is of use there.
        """
        history = self.history
        request = self.admission
        max_len = min(limits.max_opening_len, limits.max_frame_bytes // 2 // TOKEN_BYTES)
        num_skipped = max(0, self.num_tokens - max_len)
        sink = history[: limits.sink_len * TOKEN_BYTES]
        tail = history[(limits.sink_len + num_skipped) * TOKEN_BYTES :]
        may_write = retention is not None and self.may_write(retention)
        return Open(
            session=number,
            tokens=bytes(sink + tail),
            num_skipped=num_skipped,
            num_cached=int(min(request.num_cached, self.num_tokens)),
            temperature=min(float(request.temperature), MAX_TEMPERATURE),
            num_answered=max(0, self.num_tokens - request.prompt_len),
            owner=request.owner,
            may_train=may_write and not self.end.length,
            age_s=max(now - request.began_at, 0.0),
            seed=request.seed,
        )
