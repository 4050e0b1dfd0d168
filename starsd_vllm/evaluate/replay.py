"""Replays logged answers against drafts. A target accepts what it went on to say, and no more."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from starsd_vllm.evaluate.conversation import Conversation, Trace

AT_ONCE = 16  # conversations


@dataclass(slots=True)
class Request:
    trace: Trace
    position: int = 0
    draft: list[int] = field(default_factory=list)

    def verify(self) -> list[int]:
        start, output = self.position, self.trace.output
        end = start
        for token in self.draft:
            if end + 1 >= len(output) or output[end] != token:
                break
            end += 1
        self.position = end + 1
        return output[start : self.position]


class Drafter(Protocol):
    """As `DraftClient`."""

    def open(self, tag: int, prompt: list[int], /, **options: Any) -> None: ...

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]: ...

    def confidences(self, tag: int, /) -> list[float]: ...

    def release(self, tag: int, /) -> None: ...


class Step(NamedTuple):
    """Of one request. Until the next is taken, the drafter has this draft's confidences."""

    drafter: Drafter
    tag: int  # how many answers began before its own
    draft: list[int]
    tokens: list[int]


def replay(
    conversations: Iterable[Iterable[Trace]],
    drafters: Sequence[Drafter],
    k: int,
    at_once: int = AT_ONCE,
) -> Iterator[Step]:
    """Conversation c goes to drafter c mod N. An answer's first token is given, and is no step."""
    waiting, tags = enumerate(conversations), itertools.count()
    batches: list[dict[int, tuple[Request, Iterator[Trace], dict[str, Any]]]] = [
        {} for _ in drafters
    ]

    def begin(engine: int, turns: Iterator[Trace], options: dict[str, Any]) -> bool:
        if trace := next(turns, None):
            batches[engine][tag := next(tags)] = Request(trace), turns, options
            drafters[engine].open(tag, trace.prompt, **options)
        return trace is not None

    def begin_another() -> None:
        for number, turns in waiting:
            options = turns.options if isinstance(turns, Conversation) else {}
            if begin(number % len(drafters), iter(turns), options):
                return

    for _ in range(at_once):
        begin_another()
    while any(batches):
        for engine, (drafter, batch) in enumerate(zip(drafters, batches, strict=True)):
            new_tokens = {}
            for tag, (request, _, _) in batch.items():
                has_begun = request.position > 0
                new_tokens[tag] = request.verify()
                if has_begun:
                    yield Step(drafter, tag, request.draft, new_tokens[tag])
            drafts = drafter.propose(new_tokens, k) if batch else {}
            for tag, (request, turns, options) in list(batch.items()):
                request.draft = drafts[tag]
                if request.position == len(request.trace.output):
                    del batch[tag]
                    drafter.release(tag)
                    if not begin(engine, turns, options):
                        begin_another()
