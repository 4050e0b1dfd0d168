"""The answers that an engine has yet to tell a replica's memory of."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from starsd_vllm.client.retention import Ages, Retention
from starsd_vllm.client.session import Session
from starsd_vllm.protocol.messages import MAX_PASSAGE_TOKENS, MAX_STEP_PASSAGES, Passage
from starsd_vllm.protocol.scopes import CONTEXT_LEN, LEAD_IN
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# Past this many tokens the oldest passages are dropped.
MAX_QUEUED_TOKENS = 1 << 18


class Passages:
    def __init__(self, retention: Retention) -> None:
        self._retention, self._ages = retention, Ages()
        self._queue: deque[tuple[Passage, float]] = deque()  # with the time its request began
        self._num_bytes = 0
        self._checksum = retention.generations.checksum  # as of the last sweep

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, session: Session, num_told: int) -> None:
        """Queue what may be kept of the tokens that follow the first `num_told` of its history."""
        prompt_len, end = session.prompt_len, session.kept_len
        if not session.may_write(self._retention) or end - prompt_len <= 1:
            return
        # The service holds back a first token until there is a second.
        num_told = prompt_len if num_told <= prompt_len + 1 else num_told
        size, owner = MAX_PASSAGE_TOKENS - CONTEXT_LEN, session.owner
        for start in range(num_told, end, size):
            first, last = max(start - CONTEXT_LEN, prompt_len - LEAD_IN, 0), min(start + size, end)
            tokens = bytes(session.history.data[first * TOKEN_BYTES : last * TOKEN_BYTES])
            generations = self._retention.generations_of(owner)
            self._queue.append(
                (Passage(tokens, start - first, 0.0, owner, generations), session.began_at)
            )
            self._ages.add(session.began_at)
            self._num_bytes += len(tokens)
            while self._num_bytes > MAX_QUEUED_TOKENS * TOKEN_BYTES:
                self.drop(1)

    def sweep(self) -> None:
        """Drop those that are no longer allowed."""
        retention = self._retention
        if self._checksum != retention.generations.checksum:
            self._checksum = retention.generations.checksum
            self._keep(lambda passage, began_at: retention.allows(began_at, passage.owner))
        if (oldest := self._ages.expire(retention.lease.horizon)) is not None:
            self._keep(lambda _, began_at: began_at >= oldest)

    def next(self, now: float) -> list[Passage]:
        """As many as one step may carry. They stay queued until they are dropped."""
        self.sweep()
        passages, room = list[Passage](), MAX_PASSAGE_TOKENS * TOKEN_BYTES
        for passage, began_at in self._queue:
            if (room := room - len(passage.tokens)) < 0 or len(passages) == MAX_STEP_PASSAGES:
                break
            passage.age_s = max(now - began_at, 0.0)
            passages.append(passage)
        return passages

    def drop(self, count: int) -> None:
        for _ in range(count):
            self._num_bytes -= len(self._queue.popleft()[0].tokens)

    def _keep(self, is_kept: Callable[[Passage, float], bool]) -> None:
        self._queue = deque(each for each in self._queue if is_kept(*each))
        self._num_bytes = sum(len(passage.tokens) for passage, _ in self._queue)
