"""Passes a scope's answers between an engine's log and one replica's log.

Both ends hold a copy of the log, and either may restart or miss messages. Single chunks are not
acknowledged. A log ignores the tokens that it already has, so an end that is in doubt simply offers
its text again. For each replica, an engine has a `Renewals` and a `LogSync`.

How text travels
----------------

The engine sends a `Sync`. A `Sync` with a serial number is a *query*, which the replica answers
with a `Synced`. At most one query is open at a time. There are two kinds of text:

*Live* text is what requests are committing now. The engine adds its own to any `Sync`. Its queries
ask for the other engines', with a cursor into the replica's journal of the last few seconds. Live
text that exceeds a query's budget, or has left the journal, is skipped and is not asked for again.

A *backlog* is older text that one end may lack. It travels in a `Round`: one batch for each query,
from the newest text back. The engine runs one round to pull and one to push. An end that was away
lacks only the newest text, and one that was interrupted may lack the oldest too. So after a batch
with nothing new, a round skips back to where the receiver's text begins. It ends after two such
batches in a row, or at the end of the sender's log.

`LogSync.restart` begins both rounds again. That happens after a welcome, a failed send, a query
with no reply for `SILENCE_S`, and whenever the replica starts or stops being both up and able to
take text. There are two special cases. Replicas do not talk to each other, so an engine that has
several repeats its push round every few seconds, to relay text between them. And `starsd control
load` can put text anywhere in a replica's log, so after a load the engine pulls a *whole* round,
which skips nothing.

Why forgotten text does not come back
-------------------------------------

`retention.py` explains cutoffs, the lease and the horizon. This module applies them in four ways:

1. `Renewals` asks for the lease every second. The replica's reply has its cutoffs, if their
   checksum differs from the engine's. If the engine knows orders that the replica lacks, its next
   request has the engine's cutoffs. So both ends come to the same checksum.
2. Every `Sync` has the engine's checksum. The replica takes and gives no text unless its own is the
   same, and the engine uses no reply that has another. Chunks are not checked against cutoffs one
   by one, since equal checksums mean that both ends have carried out the same orders.
3. When the checksum or `LocalLog.num_resets` changes, `LogSync` drops all text that is in transit,
   in both directions, and restarts.
4. Chunks from before the horizon are dropped as they arrive, and as live text leaves. A running
   request that began before a cutoff of its name stores no more of its answer (`Retention.allows`).

If an engine gets no shared answers
-----------------------------------

- `Replica.takes_text` must be true and the link up, or `Pool` does not run that `LogSync` at all.
  `Renewals.cutoffs_agree` is false until a renewal has come with the engine's own checksum.
- A `Synced` without a checksum means that the replica is paused, or has other cutoffs.
- If only the last minute's answers are there, the lease has probably lapsed.
- Live text is read from only `MAX_READ_REPLICAS` replicas. The others just receive it.

The replica's side is in `service/log_sync.py` and `service/orders.py`.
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
from starsd_vllm.protocol.messages import MAX_LIVE_BYTES, LogPosition, Renew, Renewal, Sync, Synced

# How often an engine asks a replica to renew its lease.
RENEW_S = 1.0
# However large the fleet, an engine takes in about this much live text from a replica at most: in a
# second, and in a step. That is all that 8 engines of 64 requests write, at 15 ms a step.
LIVE_BYTES_PER_S = 2 << 20
STEP_BYTES = 48 << 10
# How often an engine that takes no steps asks for live text.
IDLE_QUERY_S = 0.4
# An engine with several replicas repeats its push round after this many seconds, or after this many
# of the replica's intervals between messages if that is longer.
RELAY_S = 5.0
RELAY_INTERVALS = 200


class Renewals:
    """Renews an engine's lease with one replica.

    The same messages exchange the two ends' cutoffs, and measure the offset between their clocks.
    """

    def __init__(self, link: Link, retention: Retention) -> None:
        self.retention = retention
        self.renewed_at = -math.inf  # when the engine asked for this replica's last renewal
        self._link = link
        self.restart()

    def restart(self) -> None:
        """Discard what is known of the replica. After a welcome, it may have restarted."""
        self._replica_checksum: bytes | None = None  # of its cutoffs. None until it has replied.
        # Of the last `Renew`: its checksum, whether it had cutoffs, and its number of folders.
        self._last_sent: tuple[bytes, bool, int] | None = None
        self._due_at = -math.inf
        # Bounds on the replica's wall clock minus our monotonic clock. A text's time is converted
        # with whichever bound makes it older, and a cutoff with the one that makes it later.
        self.min_offset_s = -math.inf
        self.max_offset_s = math.inf

    @property
    def cutoffs_agree(self) -> bool:
        """Whether the replica and the engine know the same orders to forget."""
        return self._replica_checksum == self.retention.cutoffs.checksum

    def replica_time(self, now: float) -> float | None:
        """`now` on the replica's clock, or a little earlier. None before the first renewal."""
        if self._replica_checksum is None:
            return None
        return max(now + self.min_offset_s, 0.0)

    def ask_if_due(self, now: float) -> None:
        """Send a `Renew` every `RENEW_S`, and at once if there is news for the replica."""
        if self._link.limits is None:
            return
        cutoffs = self.retention.cutoffs
        # Our cutoffs can be converted to the replica's clock only once it has replied.
        sends_cutoffs = self._replica_checksum is not None and not self.cutoffs_agree
        summary = cutoffs.checksum, sends_cutoffs, self.retention.num_folders
        if summary == self._last_sent and now < self._due_at:
            return
        renew = Renew(asked_at=now, checksum=cutoffs.checksum, folders=self.retention.folders(now))
        if sends_cutoffs:
            renew.cutoffs = cutoffs.pack(self.max_offset_s)
        if self._link.send(renew, (), now):
            self._last_sent = summary
            self._due_at = now + RENEW_S

    def on_renewal(self, renewal: Renewal, now: float) -> None:
        self._replica_checksum = renewal.checksum
        self.renewed_at = renewal.asked_at
        self._narrow_offset(renewal, now)
        self.retention.renew(self._link.label, renewal, self.min_offset_s, now)

    def _narrow_offset(self, renewal: Renewal, now: float) -> None:
        # The replica read its clock at some moment between our request and now.
        low = renewal.time - now
        high = renewal.time - min(renewal.asked_at, now)
        # If the new bounds do not overlap the old ones, a clock has moved, so the old ones go.
        if low <= self.max_offset_s and self.min_offset_s <= high:
            low = max(low, self.min_offset_s)
            high = min(high, self.max_offset_s)
        self.min_offset_s = low
        self.max_offset_s = high


class Round:
    """One walk through the sender's log, a batch at a time, from the newest text to the oldest."""

    def __init__(self) -> None:
        self.is_over = False
        self.position: LogPosition | None = None  # where the next batch starts. None is the newest.
        # For a whole round: the time of the `control load` that made it necessary.
        self.loaded_at: float | None = None
        self._may_skip = True  # False after a batch with nothing new

    def advance(
        self, following: LogPosition | None, had_news: bool, receiver_oldest: float
    ) -> None:
        """Move on after a batch, which was new to the receiver at least in part if `had_news`.

        `following` is where the sender's log goes on, or None at its end. `receiver_oldest` is the
        time of the receiver's oldest text, on the sender's clock.
        """
        self.is_over = following is None or not (had_news or self._may_skip)
        if following and not had_news:
            following = min(following, (receiver_oldest, 0, 0))
        self.position = following
        self._may_skip = had_news

    def advance_whole(self, following: LogPosition | None, oldest_wanted: float) -> None:
        """Move on in a whole round, which ends only at text from before `oldest_wanted`."""
        self.position = following
        self.is_over = following is None or following[0] < oldest_wanted


class LogSync:
    """Exchanges text with one replica.

    In each step, the engine passes any reply to `on_reply`, and then calls `take_in`, `offer` and
    `send`, in that order.
    """

    def __init__(self, link: Link, renewals: Renewals, local_log: LocalLog) -> None:
        self._link = link
        self._renewals = renewals
        self._local_log = local_log
        self._serials = itertools.count(1)
        self._interval_s = 0.0  # the least time between messages with live text, set by the replica
        self._sent_at = -math.inf  # the last message of any kind
        self._asked_at = -math.inf  # the last query
        self._last_pulled_load: float | None = None  # `loaded_at` of the last finished whole round
        self.restart()

    def restart(self) -> None:
        """Drop all text that is in transit, and compare the two logs anew."""
        self._seen_erasure_state = self._erasure_state
        self._pull = Round()
        self._push = Round()
        self._pushed_at = -math.inf
        self._cursor: int | None = None  # into the replica's journal
        self._unsent: dict[int, list[Chunk]] = {}  # the engine's own live text, by answer
        self._query: Sync | None = None  # the open one
        self._push_continues_at: LogPosition | None = None  # after the open query's backlog
        self._reply: Synced | None = None  # to the open query, until `take_in` uses it
        self._arrived: deque[bytes] = deque()  # live batches that are not in the log yet

    def restart_pull(self) -> None:
        """Abandon the open query, and start a round for any text that the engine lacks by now."""
        self._pull = Round()
        self._query = None
        self._reply = None

    @property
    def is_behind(self) -> bool:
        """Whether a round is unfinished, or text has arrived that is not in the log yet."""
        has_unread = bool(self._reply or self._arrived)
        return has_unread or not (self._pull.is_over and self._push.is_over)

    @property
    def has_open_query(self) -> bool:
        return self._query is not None

    def on_reply(self, reply: Synced) -> None:
        """Set a reply aside for `take_in`, so that cutoffs that came with it are applied first."""
        if self._query and reply.serial == self._query.serial:
            self._reply = reply
            self._interval_s = min(reply.interval_s, SILENCE_S / 2)

    def take_in(self, now: float) -> None:
        """Add the last reply's backlog to the engine's log, and one step's share of live text."""
        self._restart_if_erased()
        try:
            if self._query and self._reply:
                self._take_reply(self._query, self._reply, now)
            bytes_left = STEP_BYTES
            while self._arrived and bytes_left > 0:
                batch = self._arrived.popleft()
                bytes_left -= len(batch)
                self._local_log.add_live(self._read(batch, now))
        except ProtocolError as error:
            self._link.warn(f"the draft service at {self._link.label} is faulty: {error}.", now)

    def offer(self, chunks: list[Chunk]) -> None:
        """Queue the engine's own live text for the next message."""
        self._restart_if_erased()
        for chunk in chunks:
            extend(self._unsent.setdefault(chunk.answer, []), chunk)

    def send(self, now: float, *, reads_live: bool, relays: bool, is_step: bool) -> None:
        """Send a query if one is due, or else the queued live text if that is due.

        `reads_live` says whether the engine gets the other engines' live text from this replica,
        and `relays` whether it has other replicas, whose text this one may lack. Without `is_step`,
        the call comes between steps, and asks for live text only every `IDLE_QUERY_S`.
        """
        self._restart_if_erased()
        if self._query and not self._reply and now > self._asked_at + SILENCE_S:
            self.restart()
        if relays and self._push.is_over:
            relay_s = max(RELAY_S, RELAY_INTERVALS * self._interval_s)
            if now > self._pushed_at + relay_s:
                self._push = Round()
        if not reads_live:
            self._cursor = None
        elif self._cursor is None and self._pull.is_over:
            # The engine has only just begun to read here, so a round fetches what it has missed.
            self._pull = Round()

        interval_s = max(self._interval_s, 0 if is_step else IDLE_QUERY_S)
        wants_live = reads_live and now >= self._asked_at + interval_s
        may_ask = not (self._query or self._arrived)
        if may_ask and (self.is_behind or wants_live):
            self._send_query(now)
        elif self._unsent and now >= self._sent_at + self._interval_s:
            self.flush(now)

    def flush(self, now: float) -> None:
        """Send all queued live text, however soon after the last message, and ask for no reply."""
        self._restart_if_erased()
        while self._unsent:
            self._send_with_live_text(Sync(serial=0, checksum=self._checksum), now)

    @property
    def _checksum(self) -> bytes:
        return self._local_log.retention.cutoffs.checksum

    @property
    def _erasure_state(self) -> tuple[bytes, int]:
        """When this pair changes, text in transit in either direction may have been forgotten."""
        return self._checksum, self._local_log.num_resets

    def _restart_if_erased(self) -> None:
        if self._seen_erasure_state != self._erasure_state:
            self.restart()

    def _send_query(self, now: float) -> None:
        """Ask for live text, and take each unfinished round one batch further."""
        budget = LIVE_BYTES_PER_S * (now - self._asked_at)
        query = Sync(serial=next(self._serials), checksum=self._checksum, cursor=self._cursor)
        query.max_live_bytes = int(min(max(budget, 1), MAX_LIVE_BYTES))
        if not self._pull.is_over:
            query.wants_backlog = True
            query.position = self._pull.position
        if not self._push.is_over:
            text = self._local_log.log.newest_first(self._push.position)
            chunks, self._push_continues_at = take(text, FULL_BATCH_BYTES)
            query.backlog = write_batch(chunks, self._renewals.min_offset_s)
            self._push.is_over = not chunks
            self._pushed_at = now
        self._query = query
        self._asked_at = now
        self._send_with_live_text(query, now)

    def _send_with_live_text(self, message: Sync, now: float) -> None:
        """Send the message with one batch of the queued live text. The rest stays queued."""
        horizon = self._local_log.retention.lease.horizon(now)
        queued = [
            chunk for pieces in self._unsent.values() for chunk in pieces if chunk.time >= horizon
        ]
        self._unsent = {}
        taken, _ = take(iter(queued), FULL_BATCH_BYTES)
        message.live = write_batch(taken, self._renewals.min_offset_s)
        self._sent_at = now
        if self._link.send(message, (), now):
            self.offer(queued[len(taken) :])
        else:
            self.restart()  # The text is in the engine's log, so the push round offers it again.

    def _take_reply(self, query: Sync, reply: Synced, now: float) -> None:
        self._query = None
        self._reply = None
        if reply.checksum != self._checksum:
            self.restart()
            return
        self._cursor = reply.cursor
        self._arrived += reply.live
        if query.backlog:
            replica_oldest = reply.oldest - self._renewals.min_offset_s
            self._push.advance(self._push_continues_at, reply.had_news, replica_oldest)
        if query.wants_backlog:
            self._take_backlog(reply, now)
        has_new_load = reply.loaded_at not in (None, self._last_pulled_load)
        if self._pull.is_over and has_new_load:
            self._pull = Round()

    def _take_backlog(self, reply: Synced, now: float) -> None:
        """Add a batch of the pull round to the engine's log, and advance that round."""
        pull = self._pull
        local_log = self._local_log
        # A round counts as whole only if the load came before its first batch.
        if pull.position is None and reply.loaded_at != self._last_pulled_load:
            pull.loaded_at = reply.loaded_at
        pull.is_over = True  # This stands if the batch is malformed, and reading it raises.
        had_news = local_log.add_backlog(self._read(reply.backlog, now))
        our_oldest = min(local_log.log.oldest(), now) + self._renewals.max_offset_s
        if pull.loaded_at is None:
            pull.advance(reply.position, had_news, our_oldest)
            return
        # A full log would at once drop any text that is older than its own.
        oldest_wanted = our_oldest if local_log.has_overflowed else -math.inf
        pull.advance_whole(reply.position, oldest_wanted)
        if pull.is_over:
            self._last_pulled_load = pull.loaded_at

    def _read(self, batch: bytes, now: float) -> list[Chunk]:
        """A batch's chunks with their times on our clock, less those from before the horizon."""
        horizon = self._local_log.retention.lease.horizon(now)
        return read_batch(batch, self._renewals.max_offset_s, horizon, now)
