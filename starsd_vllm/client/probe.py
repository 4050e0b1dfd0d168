"""Talks to each replica as an engine would, for `starsd check`."""

from __future__ import annotations

import statistics
import time
from typing import NamedTuple, TypeVar

from starsd_vllm.client.connection import Network
from starsd_vllm.client.link import Link
from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol import columns
from starsd_vllm.protocol.messages import Hello, Step, StepReply, Welcome

ROUND_TRIPS = 9

Reply = TypeVar("Reply", Welcome, StepReply)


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
