"""Gives an order to every replica."""

from __future__ import annotations

import time

from starsd_vllm.client.connection import Network, Transport
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import Forget, Forgotten, Pause, Paused, Refusal
from starsd_vllm.protocol.text import plain

Reply = Forgotten | Paused | str  # or else the problem


def tell_all(network: Network, order: Forget | Pause, timeout_s: float) -> dict[str, Reply]:
    """By replica. A name that has no address counts as one that cannot be reached."""
    deadline = time.monotonic() + timeout_s
    transports: dict[str, Transport] = {}
    replies: dict[str, Reply] = {}
    sent: set[str] = set()
    while (now := time.monotonic()) < deadline:
        unresolved = network.unresolved
        for label, addresses in network.addresses(now).items():
            if label not in transports:
                transports[label] = network.connect(addresses)
            if label not in sent and transports[label].send(codec.encode(order)):
                sent.add(label)
            if (frame := transports[label].receive()) is not None:
                replies[label] = _read(frame, order)
        if len(replies) == len(transports) and not unresolved:
            break
        network.wait(list(transports.values()), 0.01)
    for label, transport in transports.items():
        cause = "it has not confirmed in time" if label in sent else transport.diagnosis()
        replies.setdefault(label, f"{cause}.")
        transport.close()
    return replies | dict.fromkeys(network.unresolved, "it has no address.")


def _read(frame: bytes, order: Forget | Pause) -> Reply:
    try:
        reply = codec.decode_from_service(frame)
    except codec.ProtocolError as error:
        return f"{error}."
    match order, reply:
        case Forget(), Forgotten() as done:
            return plain(done.problem) or done
        case Pause(), Paused() as confirmed:
            return confirmed
        # A release that does not know an order has no memory, and is not paused.
        case Forget(), Refusal(code="protocol"):
            return Forgotten()
        case Pause(paused=paused), Refusal(code="protocol"):
            return "its release cannot pause. Stop it, or upgrade it." if paused else Paused()
        case _, Refusal(message=message):
            return plain(message)
    return "it has answered something else."
