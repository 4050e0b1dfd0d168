"""Gives an order to every replica."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Generic, TypeVar

from starsd_vllm.client.connection import Network, Transport
from starsd_vllm.protocol import codec
from starsd_vllm.protocol.messages import Forgotten, Order, Paused, Refusal, ScopeList
from starsd_vllm.protocol.text import plain

# An order that has had no reply is sent again, in case its replica has restarted.
REPEAT_S = 0.5

Reply = TypeVar("Reply", Forgotten, Paused, ScopeList)


class Orders(Generic[Reply]):
    def __init__(self, network: Network, kind: type[Reply], clock: Callable[[], float]) -> None:
        """`kind` is that of the replies."""
        self._network, self._clock = network, clock
        self._kind: type[Reply] = kind

    def tell_all(self, order: Order, timeout_s: float) -> dict[str, Reply | str]:
        """Each replica's reply, or else its problem. A name with no address has a problem too.

        The connections are new, so that no reply to an earlier order can pass for one to this.
        """
        network, started = self._network, self._clock()
        transports: dict[str, Transport] = {}
        replies: dict[str, Reply | str] = {}
        sent_at: dict[str, float] = {}
        switch_at: dict[str, float] = {}
        while (now := self._clock()) < started + timeout_s:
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
                    transport.reset()  # to its other address, which gets twice as long
                    switch_at[label] = now + 2 * (now - started)
            if len(replies) == len(transports) and not unresolved:
                break
            network.wait(list(waiting.values()), 0.01)
        for label, transport in transports.items():
            cause = "it has not confirmed in time" if label in sent_at else transport.diagnosis()
            replies.setdefault(label, f"{cause}.")
            transport.close()
        return replies | dict.fromkeys(network.unresolved, "it has no address.")

    def _read(self, frame: bytes) -> Reply | str:
        try:
            reply = codec.decode_from_service(frame)
        except codec.ProtocolError as error:
            return f"{error}."
        if isinstance(reply, self._kind):
            return reply
        return plain(reply.message) if isinstance(reply, Refusal) else "it answered something else."
