"""Chooses a session's replica: that of its chat's last turn, or else the least loaded.

An engine's replicas, and which of them has each session.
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
from starsd_vllm.client.session import Session
from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.columns import NO_TABLE
from starsd_vllm.protocol.messages import ACKNOWLEDGE_S, Hello
from starsd_vllm.protocol.tokens import TOKEN_BYTES

logger = logging.getLogger(__name__)

# The load that a session is taken to add, until its replica's reports show it.
SESSION_LOAD = 0.02
# Engines see the same reports. Without some noise, they would all pick the same replica.
JITTER = 0.15
# A next turn goes back unless that replica is full, and this much busier than another.
MAX_EXTRA_LOAD = 0.5
# Some chat templates end a prompt with tokens that the next turn leaves out.
UNSTABLE_TOKENS = 4
MAX_TEXTS = 1024

Value = TypeVar("Value")


class Placement:
    """A turn is known by its whole prompt, and draws at most one later turn to its replica.

    So a system prompt that all share draws nobody.
    """

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._turns = Prefixes[Replica]()

    def choose(self, session: Session, replicas: list[Replica], now: float) -> Replica:
        loads = {r: r.load + SESSION_LOAD * (1 + r.placed.value(now)) for r in replicas}
        best = min(replicas, key=lambda r: loads[r] * self._rng.uniform(1 - JITTER, 1 + JITTER))
        with memoryview(session.history) as history:
            prompt = history[: session.admission.prompt_len * TOKEN_BYTES]
            last = self._turns.take_longest(prompt[: -(UNSTABLE_TOKENS + 1) * TOKEN_BYTES])
            if last in loads and loads[last] < max(1, loads[best] + MAX_EXTRA_LOAD):
                best = last
            if stable := prompt[: -UNSTABLE_TOKENS * TOKEN_BYTES]:
                self._turns.put(stable, best)
        best.placed.add(1, now)
        return best


class Prefixes(Generic[Value]):
    """Finds the earlier text that a new one goes on from. It keeps only lengths and checksums."""

    def __init__(self) -> None:
        self._values: OrderedDict[tuple[int, int], Value] = OrderedDict()

    def put(self, text: bytes | bytearray | memoryview, value: Value) -> None:
        self._values[len(text), zlib.crc32(text)] = value
        if len(self._values) > MAX_TEXTS:
            self._values.popitem(last=False)

    def take_longest(self, text: memoryview) -> Value | None:
        """Remove the longest text that this one begins with, and return its value."""
        found = None
        checksum = 0
        start = 0
        for size in sorted({size for size, _ in self._values if size <= len(text)}):
            checksum = zlib.crc32(text[start:size], checksum)
            start = size
            if (size, checksum) in self._values:
                found = size, checksum
        return self._values.pop(found) if found else None


# After one replica's welcome, the others get this long, so that the first sessions are spread.
STRAGGLER_TIMEOUT_S = 0.25
# How long closing waits for replicas to confirm its last releases.
FLUSH_TIMEOUT_S = 0.5
# All replicas get an engine's text. It reads the other engines' from this many.
MAX_READ_REPLICAS = 2

# Sessions by replica. None has those that stay in the engine, or that have no replica yet.
Groups = dict[Replica | None, list[Session]]


class Pool:
    """It follows the endpoints' addresses, places each session, and passes on the scope's text."""

    def __init__(
        self,
        network: Network,
        hello: Hello,
        rng: random.Random,
        local_log: LocalLog | None = None,
        attachments_for: AttachmentsFor | None = None,
    ) -> None:
        self.replicas: list[Replica] = []
        self.network = network
        self.local_log = local_log
        self.retention = local_log.retention if local_log else None
        self.doubted: set[bytes] = set()  # names that may have been forgotten, for the stepper
        self._hold_until = math.inf
        self._was_paused = False
        self._log_syncs: list[LogSync] = []  # with the replicas that take text
        self._rng = rng
        self._attachments_for = attachments_for
        self._hello = hello
        self._known = KnownPauses()
        self._placement = Placement(rng)
        self._addresses: Addresses = {}

    @property
    def is_behind(self) -> bool:
        """Whether `sync` has work that should not wait for the next step."""
        is_indexing = bool(self.local_log and self.local_log.indexer.has_work)
        return is_indexing or any(log_sync.is_behind for log_sync in self._log_syncs)

    def wait_ready(self, timeout_s: float, clock: Callable[[], float]) -> None:
        """Return once a replica has welcomed this engine, or raise StarSDError with the cause."""
        deadline = clock() + timeout_s
        for replica in self.replicas:
            replica.link.refusal = ""
        while True:
            now = clock()
            self.poll(now)
            links = [replica.link for replica in self.replicas]
            welcome = any(link.limits for link in links)
            is_settled = all(r.takes_text or r.link.refusal for r in self.replicas)
            if now >= deadline or (links and is_settled):
                break
            if any(replica.takes_text for replica in self.replicas):
                deadline = min(deadline, now + STRAGGLER_TIMEOUT_S)
            self.network.wait([link.transport for link in links], min(deadline - now, 0.01))
        if not welcome:
            raise StarSDError(self._problem())

    def catch_up(self, deadline: float, clock: Callable[[], float]) -> None:
        """Read the scope's log, as far as there is time."""
        for log_sync in self._log_syncs:
            log_sync.ask_again()
        while self.is_behind and (now := clock()) < deadline:
            self.take_in(now)
            self.sync([], now, is_step=False)
            if any(log_sync.is_asking for log_sync in self._log_syncs):
                transports = [replica.link.transport for replica in self.replicas]
                self.network.wait(transports, min(deadline - now, 0.01))
            self.poll(clock())

    def take_in(self, now: float) -> None:
        """After `poll`: index a step's share of the text that has come."""
        if self.local_log:
            for log_sync in self._log_syncs:
                log_sync.take_in(now)
            self.local_log.indexer.work(STEP_TOKENS)

    def sync(self, chunks: list[Chunk], now: float, *, is_step: bool) -> None:
        """Publish the engine's new text, and ask for the others'."""
        relays = len(self.replicas) > 1
        for at, log_sync in enumerate(self._log_syncs):
            log_sync.offer(chunks)
            log_sync.send(now, reads_live=at < MAX_READ_REPLICAS, relays=relays, is_step=is_step)

    def replica_of(self, session: Session) -> Replica | None:
        return next((r for r in self.replicas if r.link.label == session.placed_at), None)

    def take_guessed(self) -> dict[Replica | None, set[Session]]:
        """The sessions that have had a new table since the last call."""
        guessed: dict[Replica | None, set[Session]] = {}
        for replica in self.replicas:
            if replica.guessed:
                guessed[replica] = replica.guessed
                replica.guessed = set()
        return guessed

    def start_over(self, session: Session) -> None:
        """Drop its guesses, and those on their way. Its next step opens it again."""
        session.table = NO_TABLE
        if replica := self.replica_of(session):
            replica.release(session)

    def poll(self, now: float) -> None:
        if (addresses := self.network.addresses(now)) is not self._addresses:
            self._addresses = addresses
            known = {replica.link.label for replica in self.replicas}
            for label in [label for label in addresses if label not in known]:
                link = Link(label, self.network.connect(addresses[label]), self._hello, now)
                replica = Replica(link, self.local_log, self._known, self._attachments_for)
                self.replicas = [*self.replicas, replica]
        for replica in self.replicas:
            replica.poll(now)
            if replica.link.label not in addresses and not replica.is_in_use:
                logger.info("The draft service at %s is no longer listed.", replica.link.label)
                replica.close()
                self.replicas = [other for other in self.replicas if other is not replica]
                if self.retention:
                    self.retention.unlist(replica.link.label)
        if self.local_log:
            self._keep_up(self.local_log, now)

    def assign(self, sessions: Collection[Session], now: float) -> Groups:
        """A session moves only when its replica is down or has no room, and another can take it."""
        up = [replica for replica in self.replicas if replica.link.is_up]
        up = [replica for replica in up if replica.has_model] or up
        labels = {replica.link.label for replica in up}
        if len(up) == 1 and {session.placed_at for session in sessions} == labels:
            return {up[0]: list(sessions)}
        with_room = [replica for replica in up if not replica.is_full(now)]
        full_labels = labels - {replica.link.label for replica in with_room} if with_room else set()
        for session in sessions:
            is_turned_away = session.has_no_room and session.placed_at in full_labels
            if up and session.remote and (session.placed_at not in labels or is_turned_away):
                self._place(session, with_room or up, now)
        groups: Groups = {replica: [] for replica in (*self.replicas, None)}
        by_label = {replica.link.label: groups[replica] for replica in self.replicas}
        unplaced = groups[None]
        for session in sessions:
            by_label.get(session.placed_at, unplaced).append(session)
        return {replica: group for replica, group in groups.items() if group}

    def open(self, session: Session, now: float) -> None:
        if session.admission.began_at > now:
            session.admission = session.admission._replace(began_at=now)
        self.poll(now)
        [replica] = self.assign([session], now)
        if replica is not None:
            replica.open(session, now)

    def release(self, sessions: Iterable[Session], now: float) -> None:
        replicas = set()
        for session in sessions:
            if replica := self.replica_of(session):
                replica.release(session)
                replicas.add(replica)
        for replica in replicas:
            replica.send_releases(now)

    def keep_in_touch(self, now: float) -> None:
        """Report to the replicas that have no part in the engine's steps, and hear their state."""
        for replica in self.replicas:
            if now > replica.sent_at + ACKNOWLEDGE_S:
                replica.report(now)

    def close(self, clock: Callable[[], float]) -> None:
        """A socket that closes with unread replies resets its connection, and loses messages."""
        deadline = clock() + FLUSH_TIMEOUT_S
        for log_sync in self._log_syncs:
            log_sync.flush(clock())
        while (now := clock()) < deadline and (
            unflushed := [replica for replica in self.replicas if not replica.flush(now)]
        ):
            self.network.wait([replica.link.transport for replica in unflushed], 0.01)
            for replica in unflushed:
                replica.poll(clock())
        for replica in self.replicas:
            replica.close()

    def _keep_up(self, local_log: LocalLog, now: float) -> None:
        """A replica that was away may have missed an erasure that only another one knows of.

        So an engine that is new, or was cut off, gives them all a moment before it uses any.
        """
        retention = local_log.retention
        changes = local_log.keep_up(now)
        self.doubted |= changes.forgotten
        if changes.has_lapsed or changes.has_woken:
            self.doubted.add(retention.name)
        if retention.is_unsure:
            self._hold_until = math.inf
        else:
            self._hold_until = min(self._hold_until, now + SILENCE_S)
        is_held = now < self._hold_until and any(
            r.renewals and r.renewals.renewed_at < now - retention.lease.length_s
            for r in self.replicas
            if not r.link.refusal
        )
        for replica in self.replicas:
            replica.is_held = is_held
            if replica.renewals:
                replica.renewals.ask_if_due(now)
        welcoming = [replica.link for replica in self.replicas if replica.link.limits]
        is_paused = all(link.paused for link in welcoming) if welcoming else self._was_paused
        if is_paused and not self._was_paused:  # so that the engine drafts as it would alone
            local_log.clear()
        self._was_paused = is_paused
        self._choose_log_syncs()

    def _choose_log_syncs(self) -> None:
        """Sync with the replicas that take text. The first few are read, so they keep order."""
        usable = [r.log_sync for r in self.replicas if r.log_sync and r.takes_text and r.link.is_up]
        if set(usable) != set(self._log_syncs):
            new = [each for each in usable if each not in self._log_syncs]
            for each in {*self._log_syncs} ^ {*usable}:
                each.restart()
            self._rng.shuffle(new)
            self._log_syncs = [each for each in self._log_syncs if each in usable] + new

    def _problem(self) -> str:
        """Why none has welcomed us. A refusal says the most."""
        links = sorted((r.link for r in self.replicas), key=lambda link: not link.refusal)
        return links[0].problem() if links else self.network.problem

    def _place(self, session: Session, up: list[Replica], now: float) -> None:
        if replica := self.replica_of(session):
            replica.release(session)
        session.reopen_step = session.num_losses = session.num_sent_bytes = 0
        session.has_no_room = False
        replica = up[0]
        if len(self.replicas) > 1:
            staying = [r for r in up if not r.draining and r.link.label in self._addresses]
            replica = self._placement.choose(session, staying or up, now)
        session.placed_at = replica.link.label
