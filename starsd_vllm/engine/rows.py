"""Recognises requests by their tokens, since vLLM to 0.33 gives a proposer no request ids.

Whole histories are compared. Anything less could take a new request for one that has finished, and
draft it that one's text. The cost is a `memcmp` of what the KV cache holds: 4 bytes a token.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.client.engine_client import EngineClient
from starsd_vllm.client.placement import Prefixes
from starsd_vllm.protocol.tokens import TOKEN_BYTES

# Being absent from a batch does not mean finished. A request that comes back later is new to us.
MAX_ABSENT_STEPS = 8


@dataclass(slots=True, eq=False)
class _Request:
    tag: int
    history: bytearray
    seen_step: int
    began_at: float

    @property
    def length(self) -> int:
        return len(self.history) // TOKEN_BYTES


class RequestRows:
    def __init__(
        self, client: EngineClient, k: int, vocab_size: int, has_scope: bool = False
    ) -> None:
        self._client = client
        self._k = k
        # vLLM skips the proposer while any request is within k tokens of the length limit.
        # But unseen tokens may also be a next turn's prompt, which a scope must not keep.
        self._max_unseen = 1 if has_scope else (k + 2) * (k + 1)
        # With a scope: when the requests began that we have lost sight of. A row that goes on from
        # one may be that request, and must not escape a `forget` by passing for a new one.
        self._lost = Prefixes[float]() if has_scope else None
        self._vocab_size = vocab_size
        self._last_rows: list[_Request] = []
        self._requests: dict[int, _Request] = {}
        self._tags = itertools.count()
        self._step = 0

    def propose(
        self,
        sampled: Sequence[Sequence[int]],
        lengths: NDArray[np.int32],
        tokens: NDArray[np.int32],
    ) -> list[list[int]]:
        self._step += 1
        sizes = lengths[: len(sampled)].tolist()
        requests = self._recognise([len(ids) for ids in sampled], sizes, tokens)
        new_tokens = {}
        for row, (request, length) in enumerate(zip(requests, sizes, strict=True)):
            if sampled[row]:  # else its prompt is still being read
                new = tokens[row, request.length : length]
                new_tokens[request.tag] = new.tolist()
                request.history += new.tobytes()
        drafts = self._client.propose(new_tokens, self._k) if new_tokens else {}
        if len(self._requests) > len(requests):
            self._release(self._step - MAX_ABSENT_STEPS)
        results = []
        for request, length in zip(requests, sizes, strict=True):
            draft = drafts.get(request.tag, [])[: max(0, tokens.shape[1] - length - 1)]
            results.append(draft if draft and max(draft) < self._vocab_size else [])
        return results

    def clear(self) -> None:
        self._last_rows = []
        self._release(self._step + 1)

    def _recognise(
        self, num_sampled: list[int], sizes: list[int], tokens: NDArray[np.int32]
    ) -> list[_Request]:
        def claim(request: _Request, row: int) -> bool:
            end = request.length
            if (
                request.seen_step == self._step
                or not num_sampled[row] <= sizes[row] - end <= num_sampled[row] * self._max_unseen
                or request.history != tokens[row, :end].data
            ):
                return False
            request.seen_step = self._step
            return True

        # Most requests keep their rows. The others have moved, come back, or are new.
        kept = {
            row: request
            for row, request in enumerate(self._last_rows[: len(sizes)])
            if claim(request, row)
        }
        if len(kept) < len(sizes):
            others = [r for r in self._requests.values() if r.seen_step != self._step]
            for row in range(len(sizes)):
                if row not in kept and (moved := next((r for r in others if claim(r, row)), None)):
                    kept[row] = moved
            self._lose_sight_of(r for r in others if r.seen_step != self._step)
            for row in range(len(sizes)):
                if row not in kept:
                    kept[row] = self._open(tokens[row, : sizes[row] - num_sampled[row]])
        self._last_rows = [kept[row] for row in range(len(sizes))]
        return self._last_rows

    def _open(self, tokens: NDArray[np.int32]) -> _Request:
        history = bytearray(tokens.data)
        earlier = self._lost.take_longest(memoryview(history)) if self._lost else None
        request = _Request(next(self._tags), history, self._step, earlier or time.monotonic())
        self._requests[request.tag] = request
        if earlier:
            self._client.resume(request.tag, tokens.tolist(), earlier)
        else:
            self._client.open(request.tag, tokens.tolist())
        return request

    def _lose_sight_of(self, requests: Iterable[_Request]) -> None:
        if self._lost:
            for request in requests:
                self._lost.put(request.history, request.began_at)

    def _release(self, seen_before: int) -> None:
        gone = [r for r in self._requests.values() if r.seen_step < seen_before]
        self._lose_sight_of(gone)
        for request in gone:
            del self._requests[request.tag]
            self._client.release(request.tag)
