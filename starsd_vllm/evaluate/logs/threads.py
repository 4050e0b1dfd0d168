"""Puts requests in the order in which they came, and joins them back into their conversations.

A server's log has a record for each turn, and each record repeats the turns before it. A dataset
has one *transcript* for each chat, with all of its answers. Both must give the same replay, in
which every answer comes once.

Records do not say which conversation they belong to, so they are joined by their text. A record
*follows* another if its messages have the answer that the other ended with. Answers are compared
by two kinds of hash:

- An *exact key* covers the answer and every message before it.
- A *nearby key* covers only the answer and the message just before it. It serves for clients that
  rewrite their histories, such as by putting the time in the system prompt.

A prompt without messages follows an earlier prompt that it begins with.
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
# That comparison looks at this many of the earlier prompt's last bytes before it takes a checksum.
_TAIL_BYTES = 64


class ConversationPart(NamedTuple):
    """One exchange's part in a conversation."""

    offset: int  # of the exchange, in the `ObjectFile`
    # How many of a transcript's first answers to leave out, as another record's or as examples.
    num_repeated: int


@dataclass(slots=True, eq=False)
class _Entry:
    """What is retained of one exchange while its text waits in a file.

    A chat's *final* answers are its response's choices, or a transcript's last answer. The other
    answers among its messages are its *earlier* ones.
    """

    offset: int  # in the `ObjectFile`
    time: float | None
    is_transcript: bool = False
    earlier_keys: array[int] | None = None  # exact. This is None unless the exchange is a chat.
    final_keys: tuple[int, ...] = ()  # exact
    earlier_nearby_keys: tuple[int, ...] = ()  # of the last two earlier answers only
    final_nearby_keys: tuple[int, ...] = ()
    num_repeated: int = 0  # as in `ConversationPart`
    follows: bool = False  # whether it is another entry's successor
    successor: _Entry | None = None

    def follow(self, candidates: deque[_Entry]) -> None:
        """Follow the first candidate that has no successor. Those that are tried leave the queue.

        If all have one, this entry is a branch, and begins a conversation of its own.
        """
        while candidates and not self.follows:
            other = candidates.popleft()
            if other.successor is None:
                other.successor = self
                self.follows = True


class Threads:
    """Collects one model's exchanges, and then joins them into conversations."""

    def __init__(self) -> None:
        self.num_answers = 0  # an estimate, since later records may show that some are repeats
        self._entries: list[_Entry] = []
        self._by_final_key: dict[int, deque[_Entry]] = {}  # in the order of the log

    def add(self, exchange: Exchange, offset: int) -> None:
        """Add the exchange that has been stored at this offset."""
        entry = _Entry(offset, exchange.time)
        self._entries.append(entry)
        if isinstance(exchange, Chat):
            _set_keys(entry, exchange)
        for key in entry.final_keys:
            self._by_final_key.setdefault(key, deque()).append(entry)
        if entry.is_transcript:
            self.num_answers += len(entry.earlier_keys or ()) + 1 - self._num_known(entry)
        elif isinstance(exchange, Chat | Completion):
            self.num_answers += len(exchange.choices)

    def conversations(self, load: Callable[[int], Exchange]) -> Iterator[list[ConversationPart]]:
        """Yield each conversation's parts, in the order in which the conversations began.

        `load` gives the exchange at an offset.
        """
        entries = self._oldest_first()
        self._join_by_exact_keys(entries)
        _join_by_nearby_keys(entries)
        _leave_examples_out([each for each in entries if each.is_transcript])
        _join_prompts([each for each in entries if each.earlier_keys is None], load)

        seen = set[_Entry]()
        beginnings = (each for each in entries if not each.follows)
        # The second round, over all entries, finds any that follow each other in a circle.
        for first in itertools.chain(beginnings, entries):
            parts = []
            entry: _Entry | None = first
            while entry and entry not in seen:
                seen.add(entry)
                parts.append(ConversationPart(entry.offset, entry.num_repeated))
                entry = entry.successor
            if parts:
                yield parts

    def _oldest_first(self) -> list[_Entry]:
        """Sort the entries by their times, if most of them have one and those are not all equal.

        Otherwise the log's order stands, or is reversed if most turns come before their previous.
        """
        entries = self._entries
        times = [each.time for each in entries if each.time is not None]
        if 2 * len(times) > len(entries) and min(times) < max(times):
            return _by_time(entries, times)
        is_backwards = []
        for entry in entries:
            if entry.earlier_keys and (previous := self._by_final_key.get(entry.earlier_keys[-1])):
                is_backwards.append(previous[0].offset > entry.offset)
        return entries[::-1] if 2 * sum(is_backwards) > len(is_backwards) else entries

    def _num_known(self, entry: _Entry) -> int:
        """Count an entry's earlier answers, up to the last that is another entry's final one."""
        keys = entry.earlier_keys or ()
        for count in range(len(keys), 0, -1):
            if keys[count - 1] in self._by_final_key:
                return count
        return 0

    def _join_by_exact_keys(self, entries: list[_Entry]) -> None:
        by_final_key = defaultdict[int, deque[_Entry]](deque)  # oldest first
        for entry in entries:
            for key in entry.final_keys:
                by_final_key[key].append(entry)
        for entry in entries:
            num_known = self._num_known(entry)
            if entry.earlier_keys and num_known:
                entry.num_repeated = num_known
                entry.follow(by_final_key[entry.earlier_keys[num_known - 1]])


def _by_time(entries: list[_Entry], times: list[float]) -> list[_Entry]:
    """Sort the entries. One without a time gets that of the entry that was logged before it."""
    last_time = times[0]
    for entry in entries:
        if entry.time is None:
            entry.time = last_time
        last_time = entry.time
    # Records with the same time keep their order, unless the log has its newest first.
    num_rises = sum(earlier < later for earlier, later in itertools.pairwise(times))
    num_falls = sum(earlier > later for earlier, later in itertools.pairwise(times))
    if num_falls > num_rises:
        entries = entries[::-1]
    return sorted(entries, key=lambda each: each.time or 0)


def _set_keys(entry: _Entry, chat: Chat) -> None:
    """Hash each of the chat's answers in both ways."""
    entry.is_transcript = not chat.choices
    history = b""  # a digest of all the messages so far
    previous = b""  # a digest of the last of them
    exact_keys = []
    nearby_keys = []

    def add_keys(answer: bytes) -> None:
        exact_keys.append(int.from_bytes(_digest(history + answer)))
        nearby_keys.append(int.from_bytes(_digest(previous + answer)))

    messages = chat.messages
    answer_start = ""
    if chat.is_prefilled:  # A later turn has the last message and the choice as one answer.
        answer_start = messages[-1]["content"]
        messages = messages[:-1]
    for index, message in enumerate(messages):
        current = _message_digest(message)
        if index > 0 and message["role"] == "assistant":
            add_keys(current)
        history = _digest(history + current)
        previous = current
    num_earlier = len(exact_keys) - 1 if entry.is_transcript else len(exact_keys)
    for choice in chat.choices:
        add_keys(_message_digest({**choice, "content": answer_start + choice["content"]}))
    entry.earlier_keys = array("Q", exact_keys[:num_earlier])
    entry.final_keys = tuple(exact_keys[num_earlier:])
    entry.earlier_nearby_keys = tuple(nearby_keys[:num_earlier][-2:])
    entry.final_nearby_keys = tuple(nearby_keys[num_earlier:])


def _message_digest(message: Json) -> bytes:
    """Hash a message without what clients often drop as they send it back, such as reasoning."""
    text = message["role"] + message["content"].rpartition("</think>")[2].strip()
    if calls := message.get("tool_calls"):
        functions = [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
        text += json.dumps(functions, sort_keys=True, default=str)
    return _digest(text.encode(errors="replace"))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def _join_by_nearby_keys(entries: list[_Entry]) -> None:
    """Join each chat that follows nothing yet to an older one, by its last earlier answers."""
    by_final_key = defaultdict[int, deque[_Entry]](deque)
    for entry in entries:
        if entry.earlier_keys and not entry.follows:
            *before_last, last = entry.earlier_nearby_keys
            candidates = by_final_key.get(last)
            # Two chats may have one turn in common by chance, but hardly two. So the answer before
            # the last must match too, if there is one.
            if candidates and (
                not before_last or candidates[0].earlier_nearby_keys[-1:] == tuple(before_last)
            ):
                entry.num_repeated = len(entry.earlier_keys)
                entry.follow(candidates)
        for key in entry.final_nearby_keys:
            by_final_key[key].append(entry)


def _leave_examples_out(transcripts: list[_Entry]) -> None:
    """Leave out the answers that different transcripts begin with.

    Those are a prompt's examples, which no target wrote. They end at a *fork*, which is an answer
    that two transcripts follow with different ones.
    """
    next_keys = dict[int, int]()
    forks = set[int]()
    for entry in transcripts:
        own_keys = [*(entry.earlier_keys or ())[entry.num_repeated :], *entry.final_keys]
        for key, next_key in itertools.pairwise(own_keys):
            if next_keys.setdefault(key, next_key) != next_key:
                forks.add(key)
    for entry in transcripts:
        for count, key in enumerate(entry.earlier_keys or (), 1):
            if key in forks:
                entry.num_repeated = max(entry.num_repeated, count)


def _join_prompts(entries: list[_Entry], load: Callable[[int], Exchange]) -> None:
    """Let each request without messages follow the latest one whose whole prompt it begins with."""
    # Each recent prompt's size, last bytes, checksum and entry. The newest is first.
    recent: deque[tuple[int, bytes, int, _Entry]] = deque(maxlen=NUM_RECENT_PROMPTS)
    for entry in entries:
        exchange = load(entry.offset)
        assert isinstance(exchange, Completion)
        prompt = exchange.prompt
        data = prompt.encode(errors="replace") if isinstance(prompt, str) else pack(prompt)
        for candidate in recent:
            size, tail, checksum, other = candidate
            may_follow = size < len(data) and data.endswith(tail, 0, size)
            if may_follow and zlib.crc32(data[:size]) == checksum:
                entry.follow(deque([other]))
                recent.remove(candidate)
                break
        recent.appendleft((len(data), data[-_TAIL_BYTES:], zlib.crc32(data), entry))
