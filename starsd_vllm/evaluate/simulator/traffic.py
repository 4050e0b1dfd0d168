"""The requests of a simulated fleet, which run as in a fleet that has been busy for a while.

A simulation is far shorter than a long answer. So the answers are laid end to end, and each slot of
each engine's batch starts at a place of its own, usually in the middle of an answer. From there it
goes on through the following turns and conversations. A short run then sees the log's own mix of
contexts, prompts and kinds of text.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from starsd_vllm.protocol.tokens import TOKEN_BYTES, unpack

# Of more text than this, prompts included, only the first answers are simulated.
MAX_BYTES = 128 << 20


class Answer(NamedTuple):
    prompt: bytes  # packed, like the output
    output: bytes
    num_cached: int = 0  # the prompt's tokens that its engine's prefix cache has
    options: Mapping[str, Any] = {}  # for `DraftClient.open`


class Request(NamedTuple):
    prompt: list[int]
    output: list[int]
    options: Mapping[str, Any]
    # Of the output's second token. As in a `Recording`, an answer's first token has no place.
    first_place: int
    num_done: int  # the prompt's last tokens, which are really the answer's first


class Traffic:
    def __init__(self, answers: Iterable[Answer]) -> None:
        self._answers: list[Answer] = []
        self._starts = [0]  # each answer's first place
        num_bytes = 0
        for answer in answers:
            self._answers.append(answer)
            self._starts.append(self._starts[-1] + len(answer.output) // TOKEN_BYTES - 1)
            num_bytes += len(answer.prompt) + len(answer.output)
            if num_bytes > MAX_BYTES:
                break
        self.num_places = self._starts[-1]

    def lane(self, number: int, count: int) -> Iterator[Request]:
        """The requests of one of `count` slots, without end."""
        place = number * self.num_places // count
        first = bisect.bisect(self._starts, place) - 1
        yield self._request(first, num_done=place - self._starts[first])
        for index in itertools.count(first + 1):
            yield self._request(index % len(self._answers))

    def _request(self, index: int, num_done: int = 0) -> Request:
        answer = self._answers[index]
        output = unpack(answer.output)
        return Request(
            prompt=unpack(answer.prompt) + output[:num_done],
            output=output[num_done:],
            options={**answer.options, "num_cached_tokens": answer.num_cached},
            first_place=self._starts[index] + num_done,
            num_done=num_done,
        )
