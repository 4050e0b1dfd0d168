"""Replays logged answers against drafts. A target accepts what it went on to say, and no more.

Which tokens a contender drafts right. From one such replay, its steps at any k follow.

A short draft is the start of a longer one, and the next goes on where it stopped. So a wrong token
ends a *run*, and a run of n tokens takes n / (k + 1) steps, rounded up.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from starsd_vllm.evaluate.conversation import Conversation, Progress, Spool, Turn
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


Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]

# The replay's k. One more token is drafted, so that the target's own is judged too.
RECORDED_K = 8
NUM_STRETCHES = 10
# Intervals come from resampling conversations. More than this many are resampled in groups.
MAX_GROUPS = 512
_CHUNK = 256


@dataclass
class Recording:
    """Its drafts are in the order of their answers, of which the second half is counted.

    A *place* counts the tokens of those answers, without each one's first.
    """

    advances: NDArray[np.uint8]  # the tokens that each draft's step committed
    ends_run: NDArray[np.bool_]
    tags: NDArray[np.int32]
    first_counted: int  # draft
    confidences: NDArray[np.uint8]  # [counted drafts, RECORDED_K], out of 255
    groups: Ints  # by tag, for the counted answers. Every contender has the same.
    is_ours: bool = True  # only our drafter keeps a step from starving the next

    @cached_property
    def ends(self) -> Ints:
        """The place after each counted draft."""
        return np.cumsum(self.advances[self.first_counted :], dtype=np.int64)

    @cached_property
    def run_ends(self) -> Ints:
        return self.ends[self.ends_run[self.first_counted :]]

    @cached_property
    def num_tokens(self) -> Floats:
        """The tokens of each group of conversations."""
        return self.by_group(self.ends - 1, self.advances[self.first_counted :])

    def by_group(self, places: Ints, values: Any) -> Floats:
        """Adds up values that belong to these places."""
        groups = self.groups[self.tags[self.first_counted + self.drafts_at(places)]]
        return np.bincount(groups, values, self.groups[-1] + 1).astype(np.float64)

    def drafts_at(self, places: Ints) -> Ints:
        return self.ends.searchsorted(places, "right")

    def num_steps(self, k: int) -> Floats:
        """The steps that each group of conversations takes at this k."""
        return self.by_group(self.run_ends - 1, steps_of_runs(np.diff(self.run_ends, prepend=0), k))

    def tokens_per_step(self, k: int) -> float:
        return float(self.ends[-1] / self.num_steps(k).sum()) if len(self.ends) else 1.0

    def num_right(self, places: Ints) -> Ints:
        """How many tokens a draft of any length would have right from each place."""
        return np.asarray(self.run_ends[self.run_ends.searchsorted(places, "right")] - places - 1)

    def confidences_at(self, places: Ints, k: int) -> Floats:
        """Past the end of the recorded draft, its last one stands for the others."""
        drafts = self.drafts_at(places)
        offsets = places - self.ends[drafts] + self.advances[self.first_counted + drafts]
        columns = np.minimum(offsets[:, None] + np.arange(k), RECORDED_K - 1)
        return np.asarray(self.confidences[drafts[:, None], columns] / np.float32(255))

    def answer_starts(self) -> Ints:
        is_first = np.diff(self.tags[self.first_counted :], prepend=-1) > 0
        return np.asarray((self.ends - self.advances[self.first_counted :])[is_first])

    def by_tokens_seen(self, k: int, *, only_counted: bool = False) -> list[tuple[int, float]]:
        """Cut the answers into stretches. Return each one's end, and its tokens per step."""
        first = self.first_counted if only_counted else 0
        num_before = int(self.advances[:first].sum(dtype=np.int64))
        ends = np.cumsum(self.advances[first:], dtype=np.int64)[self.ends_run[first:]]
        if not len(ends):
            return []
        steps = steps_of_runs(np.diff(ends, prepend=0), k).cumsum()
        lasts = np.unique(ends.searchsorted(np.linspace(0, ends[-1], NUM_STRETCHES + 1)[1:]))
        rates = np.diff(ends[lasts], prepend=0) / np.diff(steps[lasts], prepend=0)
        return list(zip((num_before + ends[lasts]).tolist(), rates.tolist(), strict=True))


def record(
    traffic: Spool, drafters: Sequence[Proposer], at_once: int, routing: str, progress: Progress
) -> Recording:
    k = RECORDED_K
    first_tag = traffic.first_counted
    advances = bytearray()
    wrong = bytearray()
    tags = array("i")
    num_seen = 0
    chunks = bytearray()
    chunk = list[float]()
    zeros = [0.0] * k
    for drafter, tag, draft, tokens in replay(traffic, drafters, k, at_once, routing, num_extra=1):
        advances.append(len(tokens))
        wrong.append(draft[: len(tokens)] != tokens)
        tags.append(tag)
        num_seen += len(tokens)
        if tag >= first_tag:
            chunk += (drafter.confidences(tag) + zeros)[:k]
        if not len(tags) % _CHUNK:
            chunks += _bytes(chunk)
            chunk.clear()
            progress(num_seen / traffic.num_answer_tokens)
    chunks += _bytes(chunk)
    ids = np.frombuffer(tags, np.int32)
    order = ids.argsort(kind="stable")
    counted = ids[ids >= first_tag]
    return Recording(
        advances=np.frombuffer(advances, np.uint8)[order],
        ends_run=np.frombuffer(wrong, np.bool_)[order] | (np.diff(ids[order], append=-1) != 0),
        tags=ids[order],
        first_counted=len(ids) - len(counted),
        confidences=np.frombuffer(chunks, np.uint8).reshape(-1, k)[counted.argsort(kind="stable")],
        groups=groups_of(traffic),
    )


def steps_of_runs(lengths: Ints, k: int) -> Ints:
    return np.asarray((lengths + k) // (k + 1))


def _bytes(confidences: list[float]) -> bytes:
    return bytes(np.rint(255 * np.array(confidences)).astype(np.uint8))


def groups_of(traffic: Spool) -> Ints:
    """Each counted answer's group, by tag. Samples of one prompt are alike, so they share one."""
    sizes = [sum(map(len, group)) for group in sample_groups(traffic)]
    groups = np.repeat(np.arange(len(sizes)), sizes)
    groups = np.maximum(groups - groups[traffic.first_counted], 0)
    count = groups[-1] + 1
    return np.asarray(groups * min(count, MAX_GROUPS) // count)
