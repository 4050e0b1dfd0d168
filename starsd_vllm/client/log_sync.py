"""Passes text between an engine's log and one replica's.

Both ends hold a copy of the scope's answers, and either may restart or miss messages. There are no
acknowledgements of single chunks. A log drops the chunks that it already has, so an end that is in
doubt simply offers its text again. Text travels in two ways:

*Live* text is what requests are committing now. The engine sends its own as it comes. It asks for
the other engines' with a cursor into the replica's journal of recent batches.

A *backlog* is whatever else one end lacks. It travels in a *round* of batches, from the newest text
back. An end that was away lacks only the newest text, so a round stops at the first batch that held
no news. It then tries once more, at the time where the receiver's own text begins. The engine runs
one round to pull and one to push, and starts both again after any lost message. `control load` can
put text anywhere in a replica's log, so after a load the engine pulls a *whole* round, which does
not stop early.

Forgotten text must not come back from a copy. Two rules see to that:

Each `Sync` has the checksum of its sender's cutoffs (`protocol/cutoffs.py`), and text passes only
where both ends' checksums are equal. When the engine learns of an erasure, it drops all text that
is on its way, in either direction, and starts over.

An engine that is cut off could miss an order to forget. So it holds a *lease*, which `Renewals`
renews every second, and which is also how the two ends exchange their cutoffs. Once no replica has
renewed it for a lease's length, the engine keeps only answers that began within that length. That
is why `forget` waits a minute before it promises that the text is gone everywhere.
"""

from __future__ import annotations

import itertools
import math
from collections import deque

from starsd_vllm.client.link import SILENCE_S, Link
from starsd_vllm.client.local_log import LocalLog
from starsd_vllm.client.retention import Retention
from starsd_vllm.protocol.chunks import (
    FULL_BATCH_BYTES,
    Chunk,
    extend,
    read_batch,
    take,
    write_batch,
)
from starsd_vllm.protocol.codec import ProtocolError
from starsd_vllm.protocol.messages import MAX_LIVE_BYTES, Position, Renew, Renewal, Sync, Synced

# Whatever the fleet's size, an engine takes in no more live text than this: in a second, and in a
# step. That is all that 8 engines of 64 requests write, at 15 ms a step.
LIVE_BYTES_PER_S = 2 << 20
STEP_BYTES = 48 << 10
# An engine that does not step asks this often.
IDLE_S = 0.4
# One that lists several replicas offers each a round this often, or after this many intervals.
RELAY_S = 5.0
RELAY_INTERVALS = 200
RENEW_S = 1.0


class Round:
    def __init__(self) -> None:
        self.is_over = False
        self.load: float | None = None  # the time of the load that makes it a whole round
        self.position: Position | None = None  # from which the next batch goes back
        self._may_skip = True

    def advance(self, following: Position | None, had_news: bool, oldest: float) -> None:
        """`oldest` is the time of the receiver's oldest text, on the sender's clock.

        After a batch without news, it tries once more, where the receiver's text begins.
        """
        self.is_over = following is None or not (had_news or self._may_skip)
        if following and not had_news:
            following = min(following, (oldest, 0, 0))
        self.position = following
        self._may_skip = had_news

    def advance_whole(self, following: Position | None, oldest_wanted: float) -> None:
        """Go on, news or not, until the text is too old for the receiver to have room for it."""
        self.position = following
        self.is_over = following is None or following[0] < oldest_wanted


class LogSync:
    def __init__(self, link: Link, renewals: Renewals, local_log: LocalLog) -> None:
        self._link = link
        self._renewals = renewals
        self._local_log = local_log
        self._serials = itertools.count(1)
        self._interval_s = 0.0
        self._sent_at = -math.inf
        self._asked_at = -math.inf
        self._last_load: float | None = None  # after which a whole round has been read
        self.restart()

    @property
    def is_behind(self) -> bool:
        """Either end may lack text that the other has."""
        return bool(self._reply or self._arrived) or not (self._pull.is_over and self._push.is_over)

    @property
    def is_asking(self) -> bool:
        return self._question is not None

    def restart(self) -> None:
        """Compare the two logs anew, after a lost message, a new connection or an erasure."""
        self._erasures_seen = self._erasures
        self._pull = Round()
        self._push = Round()
        self._pushed_at = -math.inf
        self._cursor: int | None = None
        self._unsent: dict[int, list[Chunk]] = {}  # by answer
        self._question: Sync | None = None
        self._offered_until: Position | None = None  # by that question's backlog
        self._reply: Synced | None = None
        self._arrived: deque[bytes] = deque()

    def ask_again(self) -> None:
        """Start a round for any text that the engine lacks by now."""
        self._pull = Round()
        self._question = None
        self._reply = None

    def offer(self, chunks: list[Chunk]) -> None:
        """Queue the engine's own live text for the next message."""
        self._follow_erasures()
        for chunk in chunks:
            extend(self._unsent.setdefault(chunk.answer, []), chunk)

    def hear(self, reply: Synced) -> None:
        """Keep a reply for `take_in`, which runs after any erasures that came with it."""
        if self._question and reply.serial == self._question.serial:
            self._reply = reply
            self._interval_s = min(reply.interval_s, SILENCE_S / 2)

    def take_in(self, now: float) -> None:
        self._follow_erasures()
        try:
            if self._question and self._reply:
                self._take_reply(self._question, self._reply, now)
            room = STEP_BYTES
            while self._arrived and room > 0:
                batch = self._arrived.popleft()
                room -= len(batch)
                self._local_log.add_live(self._read(batch, now))
        except ProtocolError as error:
            self._link.warn(f"the draft service at {self._link.label} is faulty: {error}.", now)

    def send(self, now: float, *, reads_live: bool, relays: bool, is_step: bool) -> None:
        """Send what is due. It has one question at a time, and live text needs none."""
        self._follow_erasures()
        if self._question and not self._reply and now > self._asked_at + SILENCE_S:
            self.restart()
        if relays and self._push.is_over:
            pause_s = max(RELAY_S, RELAY_INTERVALS * self._interval_s)
            self._push = Round() if now > self._pushed_at + pause_s else self._push
        if not reads_live:
            self._cursor = None
        elif self._cursor is None and self._pull.is_over:
            self._pull = Round()
        is_due = now >= self._asked_at + max(self._interval_s, 0 if is_step else IDLE_S)
        if not (self._question or self._arrived) and (self.is_behind or (reads_live and is_due)):
            self._ask(now)
        elif self._unsent and now >= self._sent_at + self._interval_s:
            self.flush(now)

    def flush(self, now: float) -> None:
        """Send the live text, however soon after the last."""
        self._follow_erasures()
        while self._unsent:
            self._deliver(Sync(0, self._checksum), now)

    @property
    def _checksum(self) -> bytes:
        return self._local_log.retention.cutoffs.checksum

    @property
    def _erasures(self) -> tuple[bytes, int]:
        """When this changes, text on its way in either direction may have been forgotten."""
        return self._checksum, self._local_log.num_erasures

    def _follow_erasures(self) -> None:
        if self._erasures_seen != self._erasures:
            self.restart()

    def _ask(self, now: float) -> None:
        budget = min(max(LIVE_BYTES_PER_S * (now - self._asked_at), 1), MAX_LIVE_BYTES)
        question = Sync(next(self._serials), self._checksum, cursor=self._cursor)
        question.max_live_bytes = int(budget)
        if not self._pull.is_over:
            question.wants_backlog = True
            question.position = self._pull.position
        if not self._push.is_over:
            text = self._local_log.log.newest_first(self._push.position)
            chunks, self._offered_until = take(text, FULL_BATCH_BYTES)
            question.backlog = write_batch(chunks, self._renewals.least_offset_s)
            self._push.is_over = not chunks
            self._pushed_at = now
        self._question = question
        self._asked_at = now
        self._deliver(question, now)

    def _deliver(self, message: Sync, now: float) -> None:
        horizon = self._local_log.retention.lease.horizon(now)
        unsent = (c for each in self._unsent.values() for c in each if c.time >= horizon)
        listed = list(unsent)
        self._unsent = {}
        chunks, _ = take(iter(listed), FULL_BATCH_BYTES)
        message.live = write_batch(chunks, self._renewals.least_offset_s)
        self._sent_at = now
        if self._link.send(message, (), now):
            self.offer(listed[len(chunks) :])
        else:
            self.restart()

    def _take_reply(self, question: Sync, reply: Synced, now: float) -> None:
        self._question = self._reply = None
        if reply.checksum != self._checksum:
            self.restart()
            return
        self._cursor = reply.cursor
        renewals = self._renewals
        self._arrived += reply.live
        if question.backlog:
            oldest = reply.oldest - renewals.least_offset_s
            self._push.advance(self._offered_until, reply.had_news, oldest)
        if question.wants_backlog:
            self._take_backlog(reply, now)
        if self._pull.is_over and reply.loaded_at not in (None, self._last_load):
            self._pull = Round()

    def _take_backlog(self, reply: Synced, now: float) -> None:
        pull = self._pull
        local_log = self._local_log
        if pull.position is None and reply.loaded_at != self._last_load:
            pull.load = reply.loaded_at
        pull.is_over = True  # in case its batch is malformed
        had_news = local_log.add_backlog(self._read(reply.backlog, now))
        oldest = min(local_log.log.oldest(), now) + self._renewals.most_offset_s
        if pull.load is None:
            pull.advance(reply.position, had_news, oldest)
            return
        pull.advance_whole(reply.position, oldest if local_log.has_overflowed else -math.inf)
        if pull.is_over:
            self._last_load = pull.load

    def _read(self, batch: bytes, now: float) -> list[Chunk]:
        horizon = self._local_log.retention.lease.horizon(now)
        return read_batch(batch, self._renewals.most_offset_s, horizon, now)


class Renewals:
    """An engine's lease with one replica, over which the two also compare their cutoffs."""

    def __init__(self, link: Link, retention: Retention) -> None:
        self.retention = retention
        self.renewed_at = -math.inf
        self._link = link
        self.restart()

    @property
    def agree(self) -> bool:
        """Whether the replica has carried out all the erasures that the engine knows of."""
        return self._theirs == self.retention.cutoffs.checksum

    def restart(self) -> None:
        """Forget the replica's state after a welcome, since it may have restarted."""
        self._theirs: bytes | None = None  # the checksum of its cutoffs
        self._told: tuple[bytes, bool, int] | None = None  # what our last `Renew` said
        self._due_at = -math.inf
        # Bounds on the replica's wall clock minus our monotonic clock. A text's time is converted
        # with whichever bound makes it older, and a cutoff with the one that makes it later.
        self.least_offset_s = -math.inf
        self.most_offset_s = math.inf

    def replica_time(self, now: float) -> float | None:
        """`now` on the replica's calendar, or a little earlier. None before the first renewal."""
        return max(now + self.least_offset_s, 0.0) if self._theirs is not None else None

    def hear(self, renewal: Renewal, now: float) -> None:
        self._theirs = renewal.checksum
        self.renewed_at = renewal.asked_at
        least = renewal.time - now
        most = renewal.time - min(renewal.asked_at, now)
        if least <= self.most_offset_s and self.least_offset_s <= most:  # or a clock has moved
            least = max(least, self.least_offset_s)
            most = min(most, self.most_offset_s)
        self.least_offset_s = least
        self.most_offset_s = most
        self.retention.renew(self._link.label, renewal, least, now)

    def ask_if_due(self, now: float) -> None:
        """Renew the lease. News for the replica goes at once."""
        ours = self.retention.cutoffs
        # Our cutoffs can be put on its calendar only once it has answered.
        sends_cutoffs = self._theirs is not None and not self.agree
        told = ours.checksum, sends_cutoffs, self.retention.num_folders
        if self._link.limits is None or (told == self._told and now < self._due_at):
            return
        renew = Renew(now, ours.checksum, folders=self.retention.folders(now))
        if sends_cutoffs:
            renew.cutoffs = ours.pack(self.most_offset_s)
        if self._link.send(renew, (), now):
            self._told = told
            self._due_at = now + RENEW_S
