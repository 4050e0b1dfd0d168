"""The requests of a simulated fleet, which start as in a fleet that has been busy for a while.

A simulation is far shorter than a long answer. So the answers are laid end to end, and each slot of
each engine's batch starts at a position of its own, usually in the middle of an answer. From there
it goes on through the following turns and conversations. The requests of one slot are its *lane*.
In this way a short simulation sees the log's own mix of contexts, prompts and kinds of text.

Positions are as in a `Recording`, so an answer's first token has none.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from starsd_vllm.protocol.tokens import TOKEN_BYTES, unpack

# If the answers and their prompts are larger than this, only the first ones are simulated.
MAX_BYTES = 128 << 20


class Answer(NamedTuple):
    """One answer to simulate, with its prompt. Both are packed."""

    prompt: bytes
    output: bytes
    num_cached: int = 0  # the prompt's tokens that its engine's prefix cache has
    options: Mapping[str, Any] = {}  # the keyword arguments of `DraftClient.open`


class LaneRequest(NamedTuple):
    """A request as a lane runs it. If it starts within an answer, the earlier part is prompt."""

    prompt: list[int]
    output: list[int]
    options: Mapping[str, Any]
    first_position: int  # the position of the output's second token, which the first step commits
    num_done: int  # how many of the prompt's last tokens are really the answer's first


class Traffic:
    """The answers of a simulation, laid end to end."""

    def __init__(self, answers: Iterable[Answer]) -> None:
        self._answers: list[Answer] = []
        self._starts = [0]  # each answer's first position, and then the end of the last
        num_bytes = 0
        for answer in answers:
            self._answers.append(answer)
            self._starts.append(self._starts[-1] + len(answer.output) // TOKEN_BYTES - 1)
            num_bytes += len(answer.prompt) + len(answer.output)
            if num_bytes > MAX_BYTES:
                break
        self.num_positions = self._starts[-1]

    def lane(self, number: int, count: int) -> Iterator[LaneRequest]:
        """Yield the requests of one of `count` evenly spaced lanes. They wrap around forever."""
        position = number * self.num_positions // count
        first = bisect.bisect(self._starts, position) - 1
        yield self._request(first, num_done=position - self._starts[first])
        for index in itertools.count(first + 1):
            yield self._request(index % len(self._answers))

    def _request(self, index: int, num_done: int = 0) -> LaneRequest:
        answer = self._answers[index]
        output = unpack(answer.output)
        return LaneRequest(
            prompt=unpack(answer.prompt) + output[:num_done],
            output=output[num_done:],
            options={**answer.options, "num_cached_tokens": answer.num_cached},
            first_position=self._starts[index] + num_done,
            num_done=num_done,
        )
