"""Talks to each replica as an engine would, for `starsd check` and `starsd control load`."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from starsd_vllm.client.connection import Network
from starsd_vllm.client.link import Link
from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol import columns
from starsd_vllm.protocol.chunks import FULL_BATCH_BYTES, Chunk, take, write_batch
from starsd_vllm.protocol.messages import (
    Hello,
    Renew,
    Renewal,
    Step,
    StepReply,
    Sync,
    Synced,
    Welcome,
)

ROUND_TRIPS = 9

Reply = TypeVar("Reply", Welcome, StepReply, Renewal, Synced)


class Greeting(NamedTuple):
    label: str
    welcome: Welcome | None
    problem: str
    round_trip_s: float
    wanted_layers: list[int] | None


def greet_all(network: Network, hello: Hello, timeout_s: float) -> list[Greeting]:
    deadline = time.monotonic() + timeout_s
    while not network.addresses(time.monotonic()):
        if time.monotonic() > deadline:
            raise StarSDError(network.problem)
        time.sleep(0.01)
    time.sleep(0.1)  # for the other names
    addresses = network.addresses(time.monotonic())
    return [
        _greet(network, Link(label, network.connect(each), hello, time.monotonic()), timeout_s)
        for label, each in addresses.items()
    ]


def load(
    network: Network,
    hello: Hello,
    chunks: list[Chunk],
    timeout_s: float,
    progress: Callable[[float], None],
) -> None:
    """Give each replica these answers, whose times are ages below 0. All must be willing first."""
    parts, at = [], 0
    while at < len(chunks):
        parts.append(take(map(chunks.__getitem__, range(at, len(chunks))), FULL_BATCH_BYTES)[0])
        at += len(parts[-1])
    with contextlib.ExitStack() as stack:
        renewals = {}
        for label, addresses in network.addresses(time.monotonic()).items():
            link = Link(label, network.connect(addresses), hello, time.monotonic())
            stack.callback(link.close)
            if (welcome := _receive(network, link, Welcome, timeout_s)) is not None:
                if welcome.pauses.is_paused:
                    raise StarSDError(f"{label} is paused, and takes no text. Resume it first.")
                link.send(Renew(0, b"", b""), (), time.monotonic())
            if not (renewal := welcome and _receive(network, link, Renewal, timeout_s)):
                raise StarSDError(link.problem())
            renewals[link] = renewal
        for serial, part in enumerate(parts, 1):
            for link, renewal in renewals.items():
                batch, num_left = write_batch(part, renewal.time), len(parts) - serial
                message = Sync(serial, renewal.checksum, backlog=batch, num_to_load=num_left)
                link.send(message, (), time.monotonic())
                reply = _receive(network, link, Synced, timeout_s)
                if reply is None or reply.checksum is None:
                    raise StarSDError(
                        f"{link.label} has stopped taking text, after a restart, a pause or a "
                        "`forget`. Run this again: what has arrived is not entered twice."
                    )
            progress(serial / len(parts))


def _greet(network: Network, link: Link, timeout_s: float) -> Greeting:
    welcome = _receive(network, link, Welcome, timeout_s)
    times: list[float] = []
    while welcome and len(times) < ROUND_TRIPS:
        started = time.monotonic()
        link.send(Step(updates=columns.echo()), (), started)
        if not _receive(network, link, StepReply, timeout_s):
            break
        times.append(time.monotonic() - started)
    problem = "" if len(times) == ROUND_TRIPS else link.problem()
    link.close()
    round_trip_s = statistics.median(times or [0])
    return Greeting(link.label, welcome, problem, round_trip_s, link.wanted_layers)


def _receive(network: Network, link: Link, kind: type[Reply], timeout_s: float) -> Reply | None:
    deadline = time.monotonic() + timeout_s
    while (now := time.monotonic()) < deadline and not link.refusal:
        for message in list(link.poll(now)):
            if isinstance(message, kind):
                return message
        network.wait([link.transport], 0.01)
    return None
