"""Greets each replica as an engine would, and times the round trip."""

from __future__ import annotations

import statistics
import time
from typing import NamedTuple

from starsd_vllm.client.connection import Network
from starsd_vllm.client.link import Link
from starsd_vllm.errors import StarSDError
from starsd_vllm.protocol.messages import Hello, Welcome

ROUND_TRIPS = 9


class Greeting(NamedTuple):
    label: str
    welcome: Welcome | None
    problem: str
    round_trip_s: float


def greet_all(network: Network, hello: Hello, timeout_s: float) -> list[Greeting]:
    deadline = time.monotonic() + timeout_s
    while not (addresses := network.addresses(time.monotonic())):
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
    times, welcome = [], None
    while len(times) <= ROUND_TRIPS:
        started = time.perf_counter()
        link.greet_again()
        if (answer := _welcome(network, link, time.monotonic() + timeout_s)) is None:
            break
        welcome = answer
        times.append(time.perf_counter() - started)
    problem = "" if len(times) > ROUND_TRIPS else link.problem()
    link.close()
    return Greeting(link.label, welcome, problem, statistics.median(times[1:] or [0]))


def _welcome(network: Network, link: Link, deadline: float) -> Welcome | None:
    while (now := time.monotonic()) < deadline and not link.refusal:
        for message in list(link.poll(now)):
            if isinstance(message, Welcome):
                return message
        network.wait([link.transport], 0.01)
    return None
