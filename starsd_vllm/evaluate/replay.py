"""Replays logged answers against drafts. A target accepts what it went on to say, and no more."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from starsd_vllm.evaluate.conversation import Conversation, Turn
from starsd_vllm.evaluate.routing import ROUND_ROBIN, router
from starsd_vllm.protocol.tokens import unpack

AT_ONCE = 16  # conversations
# Adjacent conversations with the same first prompt are samples of it, which start together.
MAX_SAMPLES = 64


@dataclass(slots=True)
class Request:
    output: list[int]
    position: int = 0
    draft: list[int] = field(default_factory=list)

    def verify(self, k: int | None = None) -> list[int]:
        """Commit what the target would, of the draft's first k tokens."""
        start = self.position
        output = self.output
        end = start
        for token in self.draft[:k]:
            if end + 1 >= len(output) or output[end] != token:
                break
            end += 1
        self.position = end + 1
        return output[start : self.position]


class Proposer(Protocol):
    """The part of `DraftClient` that a replay calls."""

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None: ...

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]: ...

    def confidences(self, tag: int, /) -> list[float]: ...

    def release(self, tag: int, /) -> None: ...


class Verified(NamedTuple):
    """One request's step. Until the next `propose`, the drafter has its draft's confidences."""

    drafter: Proposer
    tag: int
    draft: list[int]
    tokens: list[int]


class ReplayBatch:
    """One engine's requests. A step is `verify`, and then `propose`."""

    def __init__(self, drafter: Proposer, k: int, num_extra: int = 0) -> None:
        """Extra tokens are drafted past the k that are verified."""
        self.drafter = drafter
        self.k = k
        self._num_extra = num_extra
        self.requests: dict[int, Request] = {}
        self._new_tokens: dict[int, list[int]] = {}

    def add(self, tag: int, prompt: Sequence[int], output: list[int], **options: Any) -> None:
        self.requests[tag] = Request(output)
        self.drafter.open(tag, prompt, **options)

    def verify(self) -> list[Verified]:
        """An answer's first token comes from its prompt, and is no step."""
        steps = []
        self._new_tokens = {}
        for tag, request in self.requests.items():
            has_begun = request.position > 0
            self._new_tokens[tag] = tokens = request.verify(self.k)
            if has_begun:
                steps.append(Verified(self.drafter, tag, request.draft, tokens))
        return steps

    def propose(self) -> list[int]:
        """Return the tags of the requests that have ended."""
        ended = []
        for tag, draft in self.drafter.propose(self._new_tokens, self.k + self._num_extra).items():
            request = self.requests[tag]
            request.draft = draft
            if request.position == len(request.output):
                ended.append(tag)
        for tag in ended:
            del self.requests[tag]
            self.drafter.release(tag)
        return ended


def sample_groups(conversations: Iterable[Conversation]) -> Iterator[list[Conversation]]:
    for _, samples in itertools.groupby(conversations, lambda each: each.first_prompt):
        while group := list(itertools.islice(samples, MAX_SAMPLES)):
            yield group


@dataclass(slots=True)
class _Running:
    batch: ReplayBatch
    turns: Iterator[Turn]
    next_tag: int
    num_choices: int = 0  # of its turn that have not ended


def replay(
    conversations: Iterable[Conversation],
    drafters: Sequence[Proposer],
    k: int,
    at_once: int = AT_ONCE,
    routing: str = ROUND_ROBIN,
    num_extra: int = 0,
) -> Iterator[Verified]:
    """Each drafter is one engine's. An answer's tag is its place in the conversations' order."""
    batches = [ReplayBatch(each, k, num_extra) for each in drafters]
    route = router(routing, len(drafters))
    groups = sample_groups(conversations)
    owners = dict[int, _Running]()
    num_tags = num_running = 0

    def begin_turn(running: _Running) -> bool:
        if turn := next(running.turns, None):
            prompt = turn.prompt_ids
            running.num_choices = len(turn.outputs)
            for output in turn.outputs:
                running.batch.add(running.next_tag, prompt, unpack(output), **turn.options)
                owners[running.next_tag] = running
                running.next_tag += 1
        return turn is not None

    while True:
        while num_running < at_once and (group := next(groups, None)):
            for each in group:
                batch = batches[route(each.first_prompt, len(each))]
                begin_turn(_Running(batch, each.turns(), num_tags))
                num_tags = num_tags + len(each)
                num_running = num_running + 1
        if not num_running:
            return
        for batch in batches:
            if batch.requests:
                yield from batch.verify()
                for running in map(owners.pop, batch.propose()):
                    running.num_choices -= 1
                    num_running -= not (running.num_choices or begin_turn(running))
