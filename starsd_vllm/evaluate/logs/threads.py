"""Puts requests in the order that they came, and back into their conversations.

A server's log has a record for each turn, and each repeats the turns before it. A dataset has one
for each chat. Both must give the same replay, in which every answer comes once.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from starsd_vllm.evaluate.logs.exchange import Chat, Completion, Exchange, Json
from starsd_vllm.protocol.tokens import pack

# A prompt without messages is compared with those of this many recent requests.
NUM_RECENT_PROMPTS = 1024
_TAIL_BYTES = 64


class Part(NamedTuple):
    """One record's part in a conversation."""

    place: int  # of its exchange, in the `ObjectFile`
    num_repeated: int  # the first answers of a transcript that are not its own


@dataclass(slots=True, eq=False)
class _Entry:
    place: int
    time: float | None
    is_transcript: bool = False
    # Answers are known in two ways: by all that came before, and by the last message alone, for
    # clients that rewrite their histories.
    earlier: array[int] | None = None  # the first kind, for each answer before its last
    ends: tuple[int, ...] = ()  # the same, for each of its last answers
    earlier_nearby: tuple[int, ...] = ()  # the second kind, for the two answers before its last
    ends_nearby: tuple[int, ...] = ()
    num_repeated: int = 0
    follows: bool = False
    successor: _Entry | None = None

    def follow(self, candidates: deque[_Entry]) -> None:
        """The first that has no successor. If there is none, this is a branch."""
        while candidates and not self.follows:
            if (other := candidates.popleft()).successor is None:
                other.successor = self
                self.follows = True


class Threads:
    """Collects one model's records, and then joins them into conversations."""

    def __init__(self) -> None:
        self.num_answers = 0  # as far as that is known before the log's end
        self._entries: list[_Entry] = []
        self._by_end: dict[int, deque[_Entry]] = {}

    def add(self, exchange: Exchange, place: int) -> None:
        entry = _Entry(place, exchange.time)
        self._entries.append(entry)
        if isinstance(exchange, Chat):
            _describe(entry, exchange)
        for key in entry.ends:
            self._by_end.setdefault(key, deque()).append(entry)
        if entry.is_transcript:
            self.num_answers += len(entry.earlier or ()) + 1 - self._num_ended(entry)
        elif isinstance(exchange, Chat | Completion):
            self.num_answers += len(exchange.choices)

    def conversations(self, load: Callable[[int], Exchange]) -> Iterator[list[Part]]:
        """Each conversation's parts, in the order that the conversations began."""
        entries = self._in_order()
        self._join_chats(entries)
        _leave_examples_out([each for each in entries if each.is_transcript])
        _join_prompts([each for each in entries if each.earlier is None], load)
        seen = set[_Entry]()
        # The second round finds any that follow each other in a circle.
        for first in itertools.chain((each for each in entries if not each.follows), entries):
            parts = []
            entry = first
            while entry and entry not in seen:
                seen.add(entry)
                parts.append(Part(entry.place, entry.num_repeated))
                entry = entry.successor  # type: ignore[assignment]
            if parts:
                yield parts

    def _in_order(self) -> list[_Entry]:
        """Oldest first. A log without times is reversed if most turns precede their last."""
        entries = self._entries
        times = [each.time for each in entries if each.time is not None]
        if 2 * len(times) > len(entries) and min(times) < max(times):
            return _by_time(entries, times)
        votes = [
            before[0].place > each.place
            for each in entries
            if each.earlier and (before := self._by_end.get(each.earlier[-1]))
        ]
        return entries[::-1] if 2 * sum(votes) > len(votes) else entries

    def _num_ended(self, entry: _Entry) -> int:
        """How many of its earlier answers there are, up to the last that ends another record."""
        earlier = entry.earlier or ()
        return next((n for n in range(len(earlier), 0, -1) if earlier[n - 1] in self._by_end), 0)

    def _join_chats(self, entries: list[_Entry]) -> None:
        by_end = defaultdict[int, deque[_Entry]](deque)
        nearby = defaultdict[int, deque[_Entry]](deque)
        for entry in entries:
            for key in entry.ends:
                by_end[key].append(entry)
        for entry in entries:
            if entry.earlier and (count := self._num_ended(entry)):
                entry.num_repeated = count
                entry.follow(by_end[entry.earlier[count - 1]])
        for entry in entries:
            if entry.earlier and not entry.follows:
                *before, last = entry.earlier_nearby
                others = nearby.get(last)
                # Two chats may have one turn in common by chance, but hardly two.
                if others and (not before or others[0].earlier_nearby[-1:] == tuple(before)):
                    entry.num_repeated = len(entry.earlier)
                    entry.follow(others)
            for key in entry.ends_nearby:
                nearby[key].append(entry)


def _by_time(entries: list[_Entry], times: list[float]) -> list[_Entry]:
    """A record without a time stays beside the one that was logged before it."""
    last = times[0]
    for entry in entries:
        if entry.time is None:
            entry.time = last
        last = entry.time
    # Records of the same second keep their order, unless the log has its newest first.
    num_rises = sum(earlier < later for earlier, later in itertools.pairwise(times))
    num_falls = sum(earlier > later for earlier, later in itertools.pairwise(times))
    if num_falls > num_rises:
        entries = entries[::-1]
    return sorted(entries, key=lambda each: each.time or 0)


def _describe(entry: _Entry, chat: Chat) -> None:
    entry.is_transcript = not chat.choices
    history = b""
    last = b""
    exact = []
    nearby = []

    def note(said: bytes) -> None:
        exact.append(int.from_bytes(_digest(history + said)))
        nearby.append(int.from_bytes(_digest(last + said)))

    prefill = chat.messages[-1]["content"] if chat.is_prefilled else ""
    for at, message in enumerate(chat.messages[: -1 if chat.is_prefilled else None]):
        said = _said(message)
        if at and message["role"] == "assistant":
            note(said)
        history = _digest(history + said)
        last = said
    count = len(exact) - entry.is_transcript
    for choice in chat.choices:
        note(_said({**choice, "content": prefill + choice["content"]}))
    entry.earlier = array("Q", exact[:count])
    entry.ends = tuple(exact[count:])
    entry.earlier_nearby = tuple(nearby[:count][-2:])
    entry.ends_nearby = tuple(nearby[count:])


def _said(message: Json) -> bytes:
    """Without what clients often drop as they send an answer back, such as its reasoning."""
    text = message["role"] + message["content"].rpartition("</think>")[2].strip()
    if calls := message.get("tool_calls"):
        said = [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
        text += json.dumps(said, sort_keys=True, default=str)
    return _digest(text.encode(errors="replace"))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def _leave_examples_out(transcripts: list[_Entry]) -> None:
    """Answers that different transcripts begin with are examples, which no target wrote."""
    following = dict[int, int]()
    forks = set[int]()
    for entry in transcripts:
        for key, after in itertools.pairwise(
            [*(entry.earlier or ())[entry.num_repeated :], *entry.ends]
        ):
            if following.setdefault(key, after) != after:
                forks.add(key)
    for entry in transcripts:
        shared = [count for count, key in enumerate(entry.earlier or (), 1) if key in forks]
        entry.num_repeated = max([entry.num_repeated, *shared])


def _join_prompts(entries: list[_Entry], load: Callable[[int], Exchange]) -> None:
    """A request follows the latest one whose whole prompt it begins with."""
    recent: deque[tuple[int, bytes, int, _Entry]] = deque(maxlen=NUM_RECENT_PROMPTS)
    for entry in entries:
        exchange = load(entry.place)
        assert isinstance(exchange, Completion)
        prompt = exchange.prompt
        data = prompt.encode(errors="replace") if isinstance(prompt, str) else pack(prompt)
        for each in recent:
            size, tail, checksum, other = each
            may_follow = size < len(data) and data.endswith(tail, 0, size)
            if may_follow and zlib.crc32(data[:size]) == checksum:
                entry.follow(deque([other]))
                recent.remove(each)
                break
        recent.appendleft((len(data), data[-_TAIL_BYTES:], zlib.crc32(data), entry))
