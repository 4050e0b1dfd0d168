"""Gives a log's answers to every replica, for `starsd control load`.

It speaks as an engine of that scope would. So it first hears of every `forget` that any replica
knows, and passes those on to the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from starsd_vllm.client.connection import Network
from starsd_vllm.client.control import Orders
from starsd_vllm.client.link import Link
from starsd_vllm.client.log_sync import Renewals
from starsd_vllm.client.retention import Lease, Retention, WallClock
from starsd_vllm.errors import StarSDError
from starsd_vllm.logs import plain
from starsd_vllm.protocol.chunks import FULL_BATCH_BYTES, Chunk, take, write_batch
from starsd_vllm.protocol.cutoffs import Cutoffs
from starsd_vllm.protocol.messages import (
    VERSION,
    Hello,
    Renewal,
    Save,
    Saved,
    Sync,
    Synced,
    Welcome,
)

_POLL_S = 0.01
NO_ROOM = (
    "has no room for all of the answers. Its other scopes have their shares of --memory-tokens, "
    "and it holds a limited number of requests' scopes and salts. Raise that flag, or load fewer "
    "with --max-turns."
)
_INTERRUPTED = (
    "has stopped taking text, after a restart, a pause or a `forget`. Run this again: what has "
    "arrived is not entered twice."
)


@dataclass
class _Replica:
    link: Link
    renewals: Renewals
    boot_id: bytes = b""  # from its first welcome
    reply: Synced | None = None  # its last


class Loader:
    """Call `connect`, `send` and `save`, in that order. Each raises StarSDError if it fails."""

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
        """Return the orders that the answers must respect. All replicas must be willing."""
        late = self._wait_for(lambda replica: replica.renewals.agree)
        if late:
            raise StarSDError(late.link.problem())
        self._checksum = self._retention.cutoffs.checksum
        return self._retention.cutoffs

    def send(self, chunks: list[Chunk], on_progress: Callable[[float], None]) -> None:
        num_sent = 0
        for serial, batch in enumerate(_batches(chunks), 1):
            for replica in self._replicas:
                backlog = write_batch(batch, replica.renewals.least_offset_s)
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
        """Return once the answers are on each replica's disk. Name those that have no disk."""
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
        """Return a replica that has refused us or was not ready in time, if there is one."""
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
                replica.renewals.hear(message, now)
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
    first = 0
    while first < len(chunks):
        rest = (chunks[at] for at in range(first, len(chunks)))
        batch, _ = take(rest, FULL_BATCH_BYTES)
        first += len(batch)
        yield batch
