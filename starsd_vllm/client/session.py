"""What an engine knows of one request."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from starsd_vllm.client.access import MAX_TEMPERATURE, Access, Admission, new_answer_id
from starsd_vllm.client.ending import AnswerEnd
from starsd_vllm.client.retention import Retention
from starsd_vllm.drafting.prediction import Prediction
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.columns import NO_TABLE, ReadTable
from starsd_vllm.protocol.messages import Limits, Open
from starsd_vllm.protocol.scopes import CONTEXT_LEN, LEAD_IN
from starsd_vllm.protocol.tokens import TOKEN_BYTES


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
