"""An engine's replicas: which ones there are, which has each session, and which get its text.

`Pool` makes a `Replica` for each address that the endpoints lead to, and drops one once it is
neither listed nor in use. It gives each session to one replica, by way of `Placement`, and moves it
only if that replica goes down or turns it away. If the engine has a scope, the pool also runs the
renewals of the lease and the exchange of text with every replica (see `log_sync.py`).
"""

from __future__ import annotations

import logging
import math
import random
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Generic, TypeVar

from starsd_vllm.client.connection import Network
from starsd_vllm.client.endpoint import Addresses
from starsd_vllm.client.link import SILENCE_S, Link
from starsd_vllm.client.local_log import STEP_TOKENS, LocalLog
from starsd_vllm.client.log_sync import LogSync
from starsd_vllm.client.replica import AttachmentsFor, KnownPauses, Replica
from starsd_vllm.client.retention import Retention
from starsd_vllm.client.session import Session
from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.columns import NO_TABLE
from starsd_vllm.protocol.messages import ACKNOWLEDGE_S, Hello
from starsd_vllm.protocol.tokens import TOKEN_BYTES

logger = logging.getLogger(__name__)

# After one replica's welcome, the others get this long, so that the first sessions are spread out.
STRAGGLER_TIMEOUT_S = 0.25
# How long closing waits for the replicas to confirm the last releases and text.
FLUSH_TIMEOUT_S = 0.5
# All replicas get an engine's text, but it reads the other engines' live text from only this many.
MAX_READ_REPLICAS = 2
_POLL_S = 0.01

# The load that a new session is assumed to add, until its replica's reports show it.
SESSION_LOAD = 0.02
# All engines see the same loads. Without this much noise, they would all pick the same replica.
JITTER = 0.15
# A chat's next turn goes back to its last replica, unless that is at full load and is also this
# much busier than the best other choice.
MAX_EXTRA_LOAD = 0.5
# Some chat templates end a prompt with a few tokens that the next turn's prompt leaves out.
UNSTABLE_TOKENS = 4
# The most texts that a `Prefixes` remembers.
MAX_TEXTS = 1024

# Sessions by their replica. Under None are the local ones, and those that have no replica yet.
Groups = dict[Replica | None, list[Session]]
Value = TypeVar("Value")


class Pool:
    """Follows the endpoints' addresses, places each session, and passes on the scope's text."""

    def __init__(
        self,
        network: Network,
        hello: Hello,
        rng: random.Random,
        local_log: LocalLog | None = None,
        attachments_for: AttachmentsFor | None = None,
    ) -> None:
        """Only an engine with a scope has a `local_log`."""
        self.replicas: list[Replica] = []  # The list is replaced and never changed.
        self.network = network
        self.local_log = local_log
        self.retention = local_log.retention if local_log else None
        # Names that were forgotten, or may have been while the engine was cut off. The stepper
        # drops the guesses of their sessions, and empties this set.
        self.maybe_forgotten: set[bytes] = set()
        self._hello = hello
        self._rng = rng
        self._attachments_for = attachments_for
        self._addresses: Addresses = {}
        self._known_pauses = KnownPauses()
        self._placement = Placement(rng)
        self._log_syncs: list[LogSync] = []  # of the replicas that are up and take text
        self._hold_until = math.inf  # see `_must_hold`
        self._was_paused = False

    # Connections.

    def poll(self, now: float) -> None:
        """Follow the addresses, read all messages, and erase what may no longer be retained."""
        addresses = self.network.addresses(now)
        if addresses is not self._addresses:
            self._addresses = addresses
            self._connect_new_replicas(now)
        for replica in self.replicas:
            replica.poll(now)
            if replica.link.label not in addresses and not replica.is_in_use:
                self._remove(replica)
        if self.local_log:
            self._keep_up(self.local_log, now)

    def wait_ready(self, timeout_s: float, clock: Callable[[], float]) -> None:
        """Return once a replica has welcomed this engine, or raise StarSDError with the cause."""
        deadline = clock() + timeout_s
        for replica in self.replicas:
            replica.link.refusal = ""
        while True:
            now = clock()
            self.poll(now)
            all_have_answered = all(r.takes_text or r.link.refusal for r in self.replicas)
            if now >= deadline or (self.replicas and all_have_answered):
                break
            if any(replica.takes_text for replica in self.replicas):
                deadline = min(deadline, now + STRAGGLER_TIMEOUT_S)
            self._wait_for_message(self.replicas, min(deadline - now, _POLL_S))
        if not any(replica.link.limits for replica in self.replicas):
            raise StarSDError(self._problem())

    def keep_in_touch(self, now: float) -> None:
        """Report to the replicas that have had no step lately. Their replies show their state."""
        for replica in self.replicas:
            if now > replica.sent_at + ACKNOWLEDGE_S:
                replica.report(now)

    def close(self, clock: Callable[[], float]) -> None:
        """Send the last text, wait briefly for the replicas to confirm it all, and disconnect.

        A socket that closes with unread replies resets its connection, which loses messages.
        """
        deadline = clock() + FLUSH_TIMEOUT_S
        for log_sync in self._log_syncs:
            log_sync.flush(clock())
        while (now := clock()) < deadline:
            unflushed = [replica for replica in self.replicas if not replica.flush(now)]
            if not unflushed:
                break
            self._wait_for_message(unflushed, _POLL_S)
            for replica in unflushed:
                replica.poll(clock())
        for replica in self.replicas:
            replica.close()

    def _connect_new_replicas(self, now: float) -> None:
        known = {replica.link.label for replica in self.replicas}
        for label, addresses in self._addresses.items():
            if label not in known:
                link = Link(label, self.network.connect(addresses), self._hello, now)
                replica = Replica(link, self.local_log, self._known_pauses, self._attachments_for)
                self.replicas = [*self.replicas, replica]

    def _remove(self, replica: Replica) -> None:
        logger.info("The draft service at %s is no longer listed.", replica.link.label)
        replica.close()
        self.replicas = [other for other in self.replicas if other is not replica]
        if self.retention:
            self.retention.remove_replica(replica.link.label)

    def _wait_for_message(self, replicas: list[Replica], timeout_s: float) -> None:
        self.network.wait([replica.link.transport for replica in replicas], timeout_s)

    def _problem(self) -> str:
        """Why no replica has welcomed us. A refusal is preferred, since it says the most."""
        links = sorted((r.link for r in self.replicas), key=lambda link: not link.refusal)
        return links[0].problem() if links else self.network.problem

    # Sessions.

    def open(self, session: Session, now: float) -> None:
        """Place a new session, and send its prompt to its replica."""
        if session.admission.began_at > now:
            session.admission = session.admission._replace(began_at=now)
        self.poll(now)
        [replica] = self.assign([session], now)
        if replica is not None:
            replica.open(session, now)

    def assign(self, sessions: Collection[Session], now: float) -> Groups:
        """Group the sessions by replica, after placing those that need one.

        A session moves only if its replica is down or has turned it away, and another can take it.
        Replicas without a model for this engine get sessions only if no other is up.
        """
        up = [replica for replica in self.replicas if replica.link.is_up]
        up = [replica for replica in up if replica.has_model] or up
        up_labels = {replica.link.label for replica in up}
        if len(up) == 1 and {session.replica_label for session in sessions} == up_labels:
            return {up[0]: list(sessions)}  # the usual case

        not_full = [replica for replica in up if not replica.is_full(now)]
        full_labels: set[str] = set()  # If all replicas are full, no session gains by moving.
        if not_full:
            full_labels = up_labels - {replica.link.label for replica in not_full}
        for session in sessions:
            must_leave = session.was_turned_away and session.replica_label in full_labels
            if up and session.remote and (session.replica_label not in up_labels or must_leave):
                self._place(session, not_full or up, now)

        groups: Groups = {replica: [] for replica in (*self.replicas, None)}
        by_label = {replica.link.label: groups[replica] for replica in self.replicas}
        unplaced = groups[None]
        for session in sessions:
            by_label.get(session.replica_label, unplaced).append(session)
        return {replica: group for replica, group in groups.items() if group}

    def replica_of(self, session: Session) -> Replica | None:
        return next((r for r in self.replicas if r.link.label == session.replica_label), None)

    def take_guessed(self) -> dict[Replica | None, set[Session]]:
        """The sessions that have had a new table since the last call, by replica."""
        guessed: dict[Replica | None, set[Session]] = {}
        for replica in self.replicas:
            if replica.guessed:
                guessed[replica] = replica.guessed
                replica.guessed = set()
        return guessed

    def drop_guesses(self, session: Session) -> None:
        """Drop the session's table and any that is in transit. Its next step opens it again."""
        session.table = NO_TABLE
        if replica := self.replica_of(session):
            replica.release(session)

    def release(self, sessions: Iterable[Session], now: float) -> None:
        """End these sessions at their replicas."""
        replicas = set()
        for session in sessions:
            if replica := self.replica_of(session):
                replica.release(session)
                replicas.add(replica)
        for replica in replicas:
            replica.send_releases(now)

    def _place(self, session: Session, candidates: list[Replica], now: float) -> None:
        """Give the session to one of the candidates, preferably one that is not about to stop."""
        if previous := self.replica_of(session):
            previous.release(session)
        session.reopen_step = 0
        session.num_losses = 0
        session.num_sent_bytes = 0
        session.was_turned_away = False
        replica = candidates[0]
        if len(self.replicas) > 1:
            staying = [r for r in candidates if not r.draining and r.link.label in self._addresses]
            replica = self._placement.choose(session, staying or candidates, now)
        session.replica_label = replica.link.label

    # The scope's text.

    @property
    def is_behind(self) -> bool:
        """Whether there is text to exchange or to index, which should not wait for a step."""
        is_indexing = bool(self.local_log and self.local_log.indexer.has_work)
        return is_indexing or any(log_sync.is_behind for log_sync in self._log_syncs)

    def take_in(self, now: float) -> None:
        """Add one step's share of the arrived text to the log and its index. Call `poll` first."""
        if self.local_log:
            for log_sync in self._log_syncs:
                log_sync.take_in(now)
            self.local_log.indexer.work(STEP_TOKENS)

    def sync(self, chunks: list[Chunk], now: float, *, is_step: bool) -> None:
        """Send the engine's new text to the replicas, and ask for the other engines'."""
        relays = len(self.replicas) > 1
        for rank, log_sync in enumerate(self._log_syncs):
            log_sync.offer(chunks)
            log_sync.send(now, reads_live=rank < MAX_READ_REPLICAS, relays=relays, is_step=is_step)

    def catch_up(self, deadline: float, clock: Callable[[], float]) -> None:
        """Fetch and index the scope's log, until that is done or the deadline has come."""
        for log_sync in self._log_syncs:
            log_sync.restart_pull()
        while self.is_behind and (now := clock()) < deadline:
            self.take_in(now)
            self.sync([], now, is_step=False)
            if any(log_sync.has_open_query for log_sync in self._log_syncs):
                self._wait_for_message(self.replicas, min(deadline - now, _POLL_S))
            self.poll(clock())

    def _keep_up(self, local_log: LocalLog, now: float) -> None:
        """Carry out erasures, renew the lease, and decide which replicas may exchange text."""
        retention = local_log.retention
        changes = local_log.keep_up(now)
        self.maybe_forgotten |= changes.forgotten
        if changes.has_lapsed or changes.has_woken:
            self.maybe_forgotten.add(retention.name)
        is_held = self._must_hold(retention, now)
        for replica in self.replicas:
            replica.is_held = is_held
            if replica.renewals:
                replica.renewals.ask_if_due(now)
        self._clear_if_paused(local_log)
        self._choose_log_syncs()

    def _must_hold(self, retention: Retention, now: float) -> bool:
        """Whether the engine must hear more replicas' cutoffs before it uses any replica.

        A replica that was away may have missed a `forget` that only another one knows of. So an
        engine that is new, or was cut off, waits until every replica has sent a renewal or a
        refusal. It waits for at most `SILENCE_S` after the first renewal.
        """
        if retention.may_lack_cutoffs:
            self._hold_until = math.inf
        else:
            self._hold_until = min(self._hold_until, now + SILENCE_S)
        return now < self._hold_until and any(
            replica.renewals and replica.renewals.renewed_at < now - retention.lease.length_s
            for replica in self.replicas
            if not replica.link.refusal
        )

    def _clear_if_paused(self, local_log: LocalLog) -> None:
        """Empty the log when the service is paused, so that the engine drafts as it would alone."""
        welcoming = [replica.link for replica in self.replicas if replica.link.limits]
        if not welcoming:
            return
        is_paused = all(link.paused for link in welcoming)
        if is_paused and not self._was_paused:
            local_log.clear()
        self._was_paused = is_paused

    def _choose_log_syncs(self) -> None:
        """Exchange text with the replicas that are up and take text.

        Live text is read from the first few in the list. So those that stay in it keep their order,
        and new ones join at the end in a random order.
        """
        usable = [r.log_sync for r in self.replicas if r.log_sync and r.takes_text and r.link.is_up]
        if set(usable) == set(self._log_syncs):
            return
        for log_sync in set(usable) ^ set(self._log_syncs):
            log_sync.restart()
        staying = [log_sync for log_sync in self._log_syncs if log_sync in usable]
        joining = [log_sync for log_sync in usable if log_sync not in self._log_syncs]
        self._rng.shuffle(joining)
        self._log_syncs = staying + joining


class Placement:
    """Chooses a session's replica: that of its chat's last turn, or else the least loaded.

    The last turn's replica may still have the start of the prompt in its KV cache. A turn is
    recognised by its whole prompt, and draws at most one later turn to its replica. So a system
    prompt that all requests share draws none of them.
    """

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._turns = Prefixes[Replica]()

    def choose(self, session: Session, replicas: list[Replica], now: float) -> Replica:
        loads = {r: r.load + SESSION_LOAD * (1 + r.placed.value(now)) for r in replicas}
        best = min(replicas, key=lambda r: loads[r] * self._rng.uniform(1 - JITTER, 1 + JITTER))
        with memoryview(session.history) as history:
            prompt = history[: session.admission.prompt_len * TOKEN_BYTES]
            stable = prompt[: -UNSTABLE_TOKENS * TOKEN_BYTES]
            # An earlier turn is shorter by at least a token. A repeat of this prompt is no turn.
            last = self._turns.take_longest(stable[:-TOKEN_BYTES])
            if last in loads and loads[last] < max(1, loads[best] + MAX_EXTRA_LOAD):
                best = last
            if stable:
                self._turns.put(stable, best)
        best.placed.add(1, now)
        return best


class Prefixes(Generic[Value]):
    """Maps texts to values, and finds the text that a new one begins with.

    It stores only each text's length and checksum, for the latest `MAX_TEXTS` texts.
    """

    def __init__(self) -> None:
        self._values: OrderedDict[tuple[int, int], Value] = OrderedDict()

    def put(self, text: bytes | bytearray | memoryview, value: Value) -> None:
        self._values[len(text), zlib.crc32(text)] = value
        if len(self._values) > MAX_TEXTS:
            self._values.popitem(last=False)

    def take_longest(self, text: memoryview) -> Value | None:
        """Remove the longest stored text that `text` begins with, and return its value."""
        found = None
        checksum = 0
        start = 0
        for size in sorted({size for size, _ in self._values if size <= len(text)}):
            checksum = zlib.crc32(text[start:size], checksum)  # of `text[:size]`
            start = size
            if (size, checksum) in self._values:
                found = size, checksum
        return self._values.pop(found) if found else None
