"""Carries out `starsd control` from the operator's side.

Replicas know nothing of each other, so every order must reach each of them. `Orders` sends one
order to all replicas and collects their replies, which is all that `pause`, `resume` and `scopes`
need. `ForgetOrder` repeats a `forget` until no engine can still have the text. `Loader` sends a
log's answers for `load`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from starsd_vllm.client.connection import Network, Transport
from starsd_vllm.client.link import Link
from starsd_vllm.client.log_sync import Renewals
from starsd_vllm.client.retention import Lease, Retention, WallClock
from starsd_vllm.drafting.index import SWEEP_S
from starsd_vllm.errors import StarSDError
from starsd_vllm.logs import plain
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.chunks import FULL_BATCH_BYTES, Chunk, take, write_batch
from starsd_vllm.protocol.cutoffs import LEASE_S, MAX_ORDER_NUMBER, Cutoffs
from starsd_vllm.protocol.messages import (
    VERSION,
    Folder,
    Forget,
    Forgotten,
    Hello,
    Order,
    Paused,
    Refusal,
    Renewal,
    Save,
    Saved,
    ScopeList,
    Sync,
    Synced,
    Welcome,
)

# An order that has had no reply is sent again after this long, in case its replica has restarted.
REPEAT_S = 0.5
_POLL_S = 0.01

# How long `forget` waits once every replica has the order. That is a lease, and then the time in
# which an engine sweeps expired text from its index. The margin is there because an idle engine
# takes a moment to begin, and clocks run at slightly different rates.
WAIT_S = LEASE_S + SWEEP_S + 2.0
# During that wait, the order is repeated this often.
REMINDER_S = 1.0
# A replica that loses the order starts the wait again. `forget` gives up after this many waits.
MAX_WAITS = 5

_CANNOT_PROMISE = (
    "it has no --state-dir. If it restarted now, an engine that is cut off would give it the text "
    "again. Run this without --no-wait."
)
NO_ROOM = (
    "has no room for all of the answers. Its other scopes have their shares of --memory-tokens, "
    "and it holds a limited number of requests' scopes and salts. Raise that flag, or load fewer "
    "with --max-turns."
)
_INTERRUPTED = (
    "has stopped taking text, after a restart, a pause or a `forget`. Run this again: what has "
    "arrived is not entered twice."
)

Reply = TypeVar("Reply", Forgotten, Saved, Paused, ScopeList)


class Orders(Generic[Reply]):
    """Sends orders to all replicas. An order needs no hello, and does no harm if repeated."""

    def __init__(self, network: Network, kind: type[Reply], clock: Callable[[], float]) -> None:
        """`kind` is the type of reply that the orders expect."""
        self._network = network
        self._clock = clock
        self._kind: type[Reply] = kind

    def tell_all(self, order: Order, timeout_s: float) -> dict[str, Reply | str]:
        """Send the order. Return each replica's reply, or a text that says why there is none.

        The keys are the replicas' labels, and any host names that have no address. Each call makes
        new connections, so that a late reply to an earlier order cannot pass for a reply to this.
        """
        network = self._network
        started = self._clock()
        transports: dict[str, Transport] = {}
        replies: dict[str, Reply | str] = {}
        sent_at: dict[str, float] = {}
        switch_at: dict[str, float] = {}  # when to try a replica's other address, if it has one
        while (now := self._clock()) < started + timeout_s:
            # This is read before the addresses, so a name that resolves in between is not missed.
            unresolved = network.unresolved
            for label, addresses in network.addresses(now).items():
                if label not in transports:
                    transports[label] = network.connect(addresses)
                    switch_at[label] = now + REPEAT_S if len(addresses) > 1 else math.inf
            waiting = {label: each for label, each in transports.items() if label not in replies}
            for label, transport in waiting.items():
                is_due = label not in sent_at or now >= sent_at[label] + REPEAT_S
                if (frame := transport.receive()) is not None:
                    replies[label] = self._read(frame)
                elif is_due and transport.send(codec.encode(order)):
                    sent_at[label] = now
                elif label not in sent_at and now >= switch_at[label]:
                    transport.reset()  # The other address gets twice the time spent so far.
                    switch_at[label] = now + 2 * (now - started)
            if len(replies) == len(transports) and not unresolved:
                break
            network.wait(list(waiting.values()), _POLL_S)
        for label, transport in transports.items():
            cause = "it has not confirmed in time" if label in sent_at else transport.diagnosis()
            replies.setdefault(label, f"{cause}.")
            transport.close()
        return replies | dict.fromkeys(network.unresolved, "it has no address.")

    def _read(self, frame: bytes) -> Reply | str:
        """Decode the expected reply, or else say what came in its place."""
        try:
            reply = codec.decode_from_service(frame)
        except codec.ProtocolError as error:
            return f"{error}."
        if isinstance(reply, self._kind):
            return reply
        return plain(reply.message) if isinstance(reply, Refusal) else "it answered something else."


@dataclass
class ForgetResult:
    """What the replicas have replied to a `forget`. The keys are their labels."""

    erased: dict[str, Forgotten] = field(default_factory=dict)  # each one's first confirmation
    problems: dict[str, str] = field(default_factory=dict)  # from the last time that it was sent
    # The state folders that some replica has heard of, and that the order has not reached.
    unreached: list[Folder] = field(default_factory=list)

    def failures(self, *, waits: bool) -> list[tuple[str, str]]:
        """The reasons why the command must not exit with 0, each with a replica's label.

        `waits` says whether the command waits out the lease.
        """
        failures = list(self.problems.items())
        for folder in self.unreached:
            if folder.label in self.problems:
                continue
            problem = (
                f"it kept answers in a --state-dir, was last heard {folder.silent_s:,.0f} s ago, "
                "and has not had this order. Start it, and name it in ENDPOINT. If that folder has "
                f"been deleted, add --gone {folder.identity.hex()} (several take commas)."
            )
            failures.append((plain(folder.label), problem))
        if not waits:
            stateless = [label for label, reply in self.erased.items() if not reply.folder]
            failures += [(label, _CANNOT_PROMISE) for label in stateless]
        return failures


class ForgetOrder:
    """Gives an order to forget, and waits until every engine has heard it or has lost its lease.

    Once all replicas have the order, no engine can renew its lease without hearing of it. So when
    each replica has had the order for a whole lease, no engine has the old answers any more.
    `retention.py` explains the engines' side. Call `begin`, and then `wait`.
    """

    def __init__(
        self,
        network: Network,
        name: bytes,
        number: int,
        clock: Callable[[], float],
        gone: Collection[bytes] = (),
    ) -> None:
        """`name` is a digest, and the order's `number` is the Unix time in nanoseconds.

        `gone` has the identities of state folders that the operator has deleted.
        """
        self.outcome = ForgetResult()
        self._network = network
        self._clock = clock
        self._orders = Orders(network, Forgotten, clock)
        self._name = name
        self._number = number
        self._gone = list(gone)
        self._began_at = clock()
        self._listed: set[str] = set()  # the labels to which the order was last sent
        self._reached_folders = set(gone)
        self._done_at = -math.inf  # when every replica will have had the order for `WAIT_S`
        self._waiting_for = ""  # the label of the replica that has set that time

    def begin(self, timeout_s: float) -> ForgetResult:
        """Have each replica erase the text, under a higher number if the first is taken."""
        for _ in range(MAX_WAITS):
            if self._give_order(timeout_s):
                return self.outcome
        self.outcome.problems = dict.fromkeys(self._listed, "newer orders keep replacing this one.")
        return self.outcome

    def wait(self, timeout_s: float, on_progress: Callable[[float], None]) -> ForgetResult:
        """Wait out the lease. A replica may be away meanwhile, but must confirm at the end."""
        give_up_at = self._clock() + MAX_WAITS * WAIT_S
        while True:
            asked_at = self._clock()
            left_s = self._done_at - asked_at
            on_progress(max(0.0, 1 - left_s / WAIT_S))
            self._give_order(timeout_s if left_s <= 0 else min(timeout_s, REMINDER_S))
            if asked_at >= self._done_at:
                return self.outcome
            if asked_at >= give_up_at:
                self.outcome.problems[self._waiting_for] = (
                    "it keeps restarting, and losing the order."
                )
                return self.outcome
            while (pause_s := min(asked_at + REMINDER_S, self._done_at) - self._clock()) > 0:
                self._network.wait([], pause_s)

    def _give_order(self, timeout_s: float) -> bool:
        """Send the order to every replica, and update the outcome and the end of the wait.

        Return False if a replica has another order for this name with a higher number. Ours then
        takes a number above that one, and must be sent again.
        """
        age_s = self._clock() - self._began_at
        order = Forget(VERSION, self._name, self._number, age_s, self._gone)
        replies = self._orders.tell_all(order, timeout_s)
        now = self._clock()
        # A replica that is no longer listed may have restarted without the order, and have renewed
        # leases just before it left.
        for label in self._listed - replies.keys():
            self._postpone(label, now + WAIT_S)
        self._listed = set(replies)
        needed_number = self._number
        problems = {}
        for label, reply in replies.items():
            if isinstance(reply, str):
                problems[label] = reply
            elif reply.problem:
                problems[label] = plain(reply.problem)
            elif not self._counts_as_ours(reply.number):
                needed_number = max(needed_number, reply.number + 1)
            else:
                self.outcome.erased.setdefault(label, reply)
                self._reached_folders.add(reply.folder)
                if reply.known_s < WAIT_S:
                    self._postpone(label, now + WAIT_S - reply.known_s)
        self.outcome.problems = problems
        self._note_folders([reply for reply in replies.values() if not isinstance(reply, str)])
        if needed_number == self._number:
            return True
        self._number = min(needed_number, MAX_ORDER_NUMBER)
        self._postpone(next(iter(replies)), now + WAIT_S)
        return False

    def _note_folders(self, replies: list[Forgotten]) -> None:
        """Update the list of state folders that the order has not reached.

        The folder of a replica that has replied with a problem is left out, since that problem is
        reported already.
        """
        known = {folder.identity: folder for folder in self.outcome.unreached}
        known |= {folder.identity: folder for reply in replies for folder in reply.folders}
        answered = self._reached_folders | {reply.folder for reply in replies}
        self.outcome.unreached = [each for each in known.values() if each.identity not in answered]

    def _counts_as_ours(self, number: int) -> bool:
        """Whether a replica's newest order for the name erases all that ours does.

        Only a command that has seen our order takes the very next number, so its order is later
        than ours. Any other higher number may be an older order, from a clock that was ahead.
        """
        return number in (self._number, self._number + 1)

    def _postpone(self, label: str, done_at: float) -> None:
        if done_at > self._done_at:
            self._done_at = done_at
            self._waiting_for = label


@dataclass
class _Replica:
    """A `Loader`'s connection to one replica."""

    link: Link
    renewals: Renewals
    boot_id: bytes = b""  # from its first welcome. Another one means that it has restarted.
    reply: Synced | None = None  # to the batch that was sent last


class Loader:
    """Gives a log's answers to every replica, for `starsd control load`.

    The loader speaks as an engine of that scope would. So it first hears of every `forget` that any
    replica knows, and passes those on to the others.

    Call `connect`, `send` and `save`, in that order. Each raises StarSDError if it fails.
    """

    def __init__(
        self,
        network: Network,
        hello: Hello,
        timeout_s: float,
        clock: Callable[[], float],
        wall_clock: WallClock | None = None,
    ) -> None:
        self._network = network
        self._timeout_s = timeout_s
        self._clock = clock
        self._retention = Retention(str(hello.scope), Lease(), wall_clock)
        self._checksum = b""  # of the cutoffs by which the answers were chosen
        self._replicas = []
        for label, addresses in network.addresses(clock()).items():
            link = Link(label, network.connect(addresses), hello, clock())
            self._replicas.append(_Replica(link, Renewals(link, self._retention)))

    def connect(self) -> Cutoffs:
        """Wait until all replicas have the same cutoffs. Return those, for choosing the answers."""
        failed = self._wait_for(lambda replica: replica.renewals.cutoffs_agree)
        if failed:
            raise StarSDError(failed.link.problem())
        self._checksum = self._retention.cutoffs.checksum
        return self._retention.cutoffs

    def send(self, chunks: list[Chunk], on_progress: Callable[[float], None]) -> None:
        """Send the chunks a batch at a time. Every replica must take each batch whole."""
        num_sent = 0
        for serial, batch in enumerate(_batches(chunks), 1):
            for replica in self._replicas:
                backlog = write_batch(batch, replica.renewals.min_offset_s)
                replica.reply = None
                replica.link.send(Sync(serial, self._checksum, backlog=backlog), (), self._clock())
            self._wait_for(lambda replica: replica.reply is not None)
            for replica in self._replicas:
                if replica.reply is None or replica.reply.checksum is None:
                    raise StarSDError(f"{replica.link.label} {_INTERRUPTED}")
                if not replica.reply.is_whole:
                    raise StarSDError(f"{replica.link.label} {NO_ROOM}")
            num_sent += len(batch)
            on_progress(num_sent / len(chunks))

    def save(self) -> list[str]:
        """Have each replica save the answers. Return the labels of those with no state folder."""
        replies = Orders(self._network, Saved, self._clock).tell_all(Save(VERSION), self._timeout_s)
        unsaved = []
        for replica in self._replicas:
            label = replica.link.label
            reply = replies.get(label, "it is no longer listed.")
            if isinstance(reply, str) or reply.problem:
                problem = reply if isinstance(reply, str) else plain(reply.problem)
                raise StarSDError(f"{label} has not saved the answers, since {problem}")
            if reply.boot_id != replica.boot_id:
                raise StarSDError(f"{label} {_INTERRUPTED}")
            if not reply.folder:
                unsaved.append(label)
        return unsaved

    def close(self) -> None:
        for replica in self._replicas:
            replica.link.close()

    def _wait_for(self, is_ready: Callable[[_Replica], bool]) -> _Replica | None:
        """Poll until all replicas are ready. Return one that refuses us or is too late, if any."""
        deadline = self._clock() + self._timeout_s
        while True:
            for replica in self._replicas:
                self._poll(replica)
            waiting = [replica for replica in self._replicas if not is_ready(replica)]
            refusing = [replica for replica in waiting if replica.link.refusal]
            if not waiting or refusing or self._clock() >= deadline:
                return next(iter(refusing or waiting), None)
            self._network.wait([replica.link.transport for replica in waiting], _POLL_S)

    def _poll(self, replica: _Replica) -> None:
        now = self._clock()
        for message in list(replica.link.poll(now)):
            if isinstance(message, Welcome):
                self._on_welcome(replica, message)
            elif isinstance(message, Renewal):
                replica.renewals.on_renewal(message, now)
            elif isinstance(message, Synced):
                replica.reply = message
        replica.renewals.ask_if_due(now)

    @staticmethod
    def _on_welcome(replica: _Replica, welcome: Welcome) -> None:
        label = replica.link.label
        if welcome.pauses.is_paused:
            raise StarSDError(f"{label} is paused, and takes no text. Resume it first.")
        if replica.boot_id not in (b"", welcome.boot_id):
            raise StarSDError(f"{label} {_INTERRUPTED}")
        replica.boot_id = welcome.boot_id


def _batches(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Split the chunks into lists that each fit in one message."""
    first = 0
    while first < len(chunks):
        rest = (chunks[at] for at in range(first, len(chunks)))
        batch, _ = take(rest, FULL_BATCH_BYTES)
        first += len(batch)
        yield batch
