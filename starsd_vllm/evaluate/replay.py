"""Replays logged answers against a contender's drafts, and records which tokens it drafted right.

No target runs. A draft is accepted as far as it equals the logged answer, and the answer's next
token stands for the one that the target samples itself.

One replay gives a contender's steps at any k. A short draft is the start of a longer one, and after
a draft that is accepted whole, the next one goes on where it stopped. So an answer falls into
*runs*, whatever k is. A run ends at a token that the contender gets wrong, or at the answer's end.
A step commits up to k + 1 tokens, so a run of n tokens takes n / (k + 1) steps, rounded up:

    the contender is    right right right right WRONG | right WRONG
    steps at k = 2      1     1     1     2     2     | 3     3
    steps at k = 4      1     1     1     1     1     | 2     2

`replay` runs the steps, and `record` condenses them into a `Recording` of the runs.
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

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]

# By default, a replay has this many conversations in flight.
AT_ONCE = 16
# Adjacent conversations with the same first prompt are samples of that prompt. Up to this many of
# them start together.
MAX_SAMPLES = 64
# The k at which recordings are made.
RECORDED_K = 8
# `Recording.by_tokens_seen` cuts the answers into this many stretches.
NUM_STRETCHES = 10
# The verdict's intervals come from resampling groups of conversations. If a log has more groups
# than this, neighbours are merged.
MAX_GROUPS = 512
# After this many steps, `record` converts its confidences to bytes and reports its progress.
_FLUSH_STEPS = 256


@dataclass(slots=True)
class ReplayedRequest:
    """A request whose answer is already known, with the draft that waits to be verified."""

    output: list[int]
    position: int = 0  # how many tokens of `output` have been committed
    draft: list[int] = field(default_factory=list)

    def verify(self, k: int | None = None) -> list[int]:
        """Commit and return the accepted part of the draft's first k tokens, and one more token."""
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
    """The part of `DraftClient` that a replay calls. Every contender implements it."""

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None: ...

    def propose(self, new_tokens: Mapping[int, list[int]], k: int, /) -> dict[int, list[int]]: ...

    def confidences(self, tag: int, /) -> list[float]: ...

    def release(self, tag: int, /) -> None: ...


class Verified(NamedTuple):
    """One step of one request. Until its next `propose`, `drafter` has the draft's confidences."""

    drafter: Proposer
    tag: int
    draft: list[int]
    tokens: list[int]  # that the step committed


class ReplayBatch:
    """One engine's running requests. A step is a call of `verify`, and then one of `propose`."""

    def __init__(self, drafter: Proposer, k: int, num_extra: int = 0) -> None:
        """Each draft has `num_extra` tokens beyond the k that are verified."""
        self.drafter = drafter
        self.k = k
        self._num_extra = num_extra
        self.requests: dict[int, ReplayedRequest] = {}
        self._new_tokens: dict[int, list[int]] = {}

    def add(self, tag: int, prompt: Sequence[int], output: list[int], **options: Any) -> None:
        self.requests[tag] = ReplayedRequest(output)
        self.drafter.open(tag, prompt, **options)

    def verify(self) -> list[Verified]:
        """Commit each request's next tokens, and return the steps.

        An answer's first token comes from the prefill, so it does not count as a step.
        """
        steps = []
        self._new_tokens = {}
        for tag, request in self.requests.items():
            has_begun = request.position > 0
            tokens = request.verify(self.k)
            self._new_tokens[tag] = tokens
            if has_begun:
                steps.append(Verified(self.drafter, tag, request.draft, tokens))
        return steps

    def propose(self) -> list[int]:
        """Get the next drafts. Release the requests that have ended, and return their tags."""
        ended = []
        drafts = self.drafter.propose(self._new_tokens, self.k + self._num_extra)
        for tag, draft in drafts.items():
            request = self.requests[tag]
            request.draft = draft
            if request.position == len(request.output):
                ended.append(tag)
        for tag in ended:
            del self.requests[tag]
            self.drafter.release(tag)
        return ended


def sample_groups(conversations: Iterable[Conversation]) -> Iterator[list[Conversation]]:
    """Group adjacent conversations that have the same first prompt, up to MAX_SAMPLES in each."""
    for _, samples in itertools.groupby(conversations, lambda each: each.first_prompt):
        while group := list(itertools.islice(samples, MAX_SAMPLES)):
            yield group


@dataclass(slots=True)
class _RunningConversation:
    batch: ReplayBatch  # of its engine
    turns: Iterator[Turn]  # that have not begun
    next_tag: int
    num_unfinished: int = 0  # of the current turn's answers


def replay(
    conversations: Iterable[Conversation],
    drafters: Sequence[Proposer],
    k: int,
    at_once: int = AT_ONCE,
    routing: str = ROUND_ROBIN,
    num_extra: int = 0,
) -> Iterator[Verified]:
    """Run the conversations on one engine for each drafter, and yield every request's steps.

    New conversations start while fewer than `at_once` are in flight. A turn starts when all the
    answers of the previous turn have ended. An answer's tag is its index among all the answers, in
    the order of the conversations.
    """
    batches = [ReplayBatch(drafter, k, num_extra) for drafter in drafters]
    route = router(routing, len(drafters))
    groups = sample_groups(conversations)
    running_by_tag = dict[int, _RunningConversation]()
    num_tags = 0
    num_running = 0

    def begin_next_turn(running: _RunningConversation) -> bool:
        """Return whether the conversation had another turn."""
        turn = next(running.turns, None)
        if turn is None:
            return False
        prompt = turn.prompt_ids
        running.num_unfinished = len(turn.outputs)
        for output in turn.outputs:
            running.batch.add(running.next_tag, prompt, unpack(output), **turn.options)
            running_by_tag[running.next_tag] = running
            running.next_tag += 1
        return True

    while True:
        while num_running < at_once and (group := next(groups, None)):
            for conversation in group:
                batch = batches[route(conversation.first_prompt, len(conversation))]
                begin_next_turn(_RunningConversation(batch, conversation.turns(), num_tags))
                num_tags += len(conversation)
                num_running += 1
        if not num_running:
            return
        for batch in batches:
            if not batch.requests:
                continue
            yield from batch.verify()
            for tag in batch.propose():
                running = running_by_tag.pop(tag)
                running.num_unfinished -= 1
                if not running.num_unfinished and not begin_next_turn(running):
                    num_running -= 1


@dataclass
class Recording:
    """How one contender's drafts fared in a replay.

    The drafts are sorted by answer, and only the second half of the answers is counted. A
    *position* is an index into the tokens of the counted answers, laid end to end, without each
    answer's first token. So positions are the same for every contender.

    Totals are given for each *group* of conversations, which is the unit of resampling: see
    `groups_of`.
    """

    advances: NDArray[np.uint8]  # [drafts]: how many tokens the draft's step committed
    ends_run: NDArray[np.bool_]  # [drafts]: whether the last of those tokens ends a run
    tags: NDArray[np.int32]  # [drafts]: the answer that the draft belongs to
    first_counted: int  # the index of the first draft of a counted answer
    confidences: NDArray[np.uint8]  # [counted drafts, RECORDED_K], out of 255
    groups: Ints  # [answers]: each counted answer's group. Every contender has the same groups.
    # Whether adaptive verification gets the confidences through `for_budget`. Only our drafter does
    # that, so that one poor draft does not leave the next step without a budget.
    is_ours: bool = True

    @cached_property
    def ends(self) -> Ints:
        """[counted drafts]: the position after the last token that the draft's step committed."""
        return np.cumsum(self.advances[self.first_counted :], dtype=np.int64)

    @cached_property
    def run_ends(self) -> Ints:
        """[counted runs]: the position after the run's last token."""
        return self.ends[self.ends_run[self.first_counted :]]

    @cached_property
    def num_tokens(self) -> Floats:
        """[groups]: the counted tokens, which are also the steps of plain decoding."""
        return self.by_group(self.ends - 1, self.advances[self.first_counted :])

    def by_group(self, positions: Ints, values: Any) -> Floats:
        """[groups]: the sums of `values`, which has one for each position. None counts 1 each."""
        tags = self.tags[self.first_counted + self.drafts_at(positions)]
        num_groups = self.groups[-1] + 1
        return np.bincount(self.groups[tags], values, num_groups).astype(np.float64)

    def drafts_at(self, positions: Ints) -> Ints:
        """For each position, the index among the counted drafts of the step that committed it."""
        return self.ends.searchsorted(positions, "right")

    def num_steps(self, k: int) -> Floats:
        """[groups]: the steps that the counted answers take at this k."""
        run_lengths = np.diff(self.run_ends, prepend=0)
        return self.by_group(self.run_ends - 1, steps_of_runs(run_lengths, k))

    def tokens_per_step(self, k: int) -> float:
        return float(self.ends[-1] / self.num_steps(k).sum()) if len(self.ends) else 1.0

    def num_right(self, positions: Ints) -> Ints:
        """How many tokens of an endless draft would be accepted, from each position on."""
        run_ends = self.run_ends[self.run_ends.searchsorted(positions, "right")]
        return np.asarray(run_ends - positions - 1)

    def confidences_at(self, positions: Ints, k: int) -> Floats:
        """[positions, k]: the confidences of a draft that starts at each position, from 0 to 1.

        They are read from the recorded draft that covers the position. Past the end of that draft,
        its last confidence is repeated.
        """
        drafts = self.drafts_at(positions)
        offsets = positions - self.ends[drafts] + self.advances[self.first_counted + drafts]
        columns = np.minimum(offsets[:, None] + np.arange(k), RECORDED_K - 1)
        return np.asarray(self.confidences[drafts[:, None], columns] / np.float32(255))

    def answer_starts(self) -> Ints:
        """The first position of each counted answer that has one."""
        is_first = np.diff(self.tags[self.first_counted :], prepend=-1) > 0
        draft_starts = self.ends - self.advances[self.first_counted :]
        return np.asarray(draft_starts[is_first])

    def by_tokens_seen(self, k: int, *, only_counted: bool = False) -> list[tuple[int, float]]:
        """Show how the contender improves as it sees more of the log.

        The answers are cut into stretches of about equal length. For each stretch, this returns the
        number of tokens up to its end, and its tokens per step.
        """
        first = self.first_counted if only_counted else 0
        num_before = int(self.advances[:first].sum(dtype=np.int64))
        run_ends = np.cumsum(self.advances[first:], dtype=np.int64)[self.ends_run[first:]]
        if not len(run_ends):
            return []
        steps_so_far = steps_of_runs(np.diff(run_ends, prepend=0), k).cumsum()
        even_ends = np.linspace(0, run_ends[-1], NUM_STRETCHES + 1)[1:]
        last_runs = np.unique(run_ends.searchsorted(even_ends))
        stretch_ends = run_ends[last_runs]
        rates = np.diff(stretch_ends, prepend=0) / np.diff(steps_so_far[last_runs], prepend=0)
        return list(zip((num_before + stretch_ends).tolist(), rates.tolist(), strict=True))


def record(
    traffic: Spool, drafters: Sequence[Proposer], at_once: int, routing: str, progress: Progress
) -> Recording:
    """Replay the traffic at RECORDED_K, with one engine for each drafter."""
    k = RECORDED_K
    first_counted_tag = traffic.first_counted
    # These grow in the order in which the steps are taken, and are sorted by answer at the end.
    advances = bytearray()
    missed = bytearray()
    tags = array("i")
    confidences = bytearray()
    new_confidences = list[float]()
    padding = [0.0] * k
    num_tokens = 0
    # The extra token shows whether a run goes on after a draft that is accepted whole.
    for drafter, tag, draft, tokens in replay(traffic, drafters, k, at_once, routing, num_extra=1):
        advances.append(len(tokens))
        missed.append(draft[: len(tokens)] != tokens)
        tags.append(tag)
        num_tokens += len(tokens)
        if tag >= first_counted_tag:
            new_confidences += (drafter.confidences(tag) + padding)[:k]
        if len(tags) % _FLUSH_STEPS == 0:
            confidences += _out_of_255(new_confidences)
            new_confidences.clear()
            progress(num_tokens / traffic.num_answer_tokens)
    confidences += _out_of_255(new_confidences)

    all_tags = np.frombuffer(tags, np.int32)
    order = all_tags.argsort(kind="stable")
    counted_tags = all_tags[all_tags >= first_counted_tag]
    counted_order = counted_tags.argsort(kind="stable")
    ends_answer = np.diff(all_tags[order], append=-1) != 0
    return Recording(
        advances=np.frombuffer(advances, np.uint8)[order],
        ends_run=np.frombuffer(missed, np.bool_)[order] | ends_answer,
        tags=all_tags[order],
        first_counted=len(all_tags) - len(counted_tags),
        confidences=np.frombuffer(confidences, np.uint8).reshape(-1, k)[counted_order],
        groups=groups_of(traffic),
    )


def steps_of_runs(lengths: Ints, k: int) -> Ints:
    """The steps that runs of these lengths take with drafts of k tokens."""
    return np.asarray((lengths + k) // (k + 1))


def groups_of(traffic: Spool) -> Ints:
    """[answers]: each counted answer's group, from 0 on. The uncounted answers have 0 too.

    A conversation's answers are in one group. So are samples of one prompt, since they are alike.
    """
    sizes = [sum(map(len, group)) for group in sample_groups(traffic)]
    groups = np.repeat(np.arange(len(sizes)), sizes)
    groups = np.maximum(groups - groups[traffic.first_counted], 0)
    num_groups = groups[-1] + 1
    return np.asarray(groups * min(num_groups, MAX_GROUPS) // num_groups)


def _out_of_255(confidences: list[float]) -> bytes:
    return bytes(np.rint(255 * np.array(confidences)).astype(np.uint8))
