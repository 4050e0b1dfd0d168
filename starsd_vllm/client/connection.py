"""An engine's ZeroMQ sockets, behind two interfaces that tests and the simulator also implement.

A `Network` finds replicas and connects to them, and a `Transport` is one such connection. Only
`Network.wait` blocks. A message that cannot be sent at once is not sent at all.
"""

from __future__ import annotations

import functools
import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from starsd_vllm.client.endpoint import Addresses, Directory, Endpoint, parse_endpoints
from starsd_vllm.protocol.messages import MAX_FRAME_BYTES
from starsd_vllm.security.keys import EngineKey, read_engine_key

# A socket queues this many messages in each direction.
QUEUE_FRAMES = 256
# If the process cannot open a socket, it tries again after this long.
RETRY_SOCKET_S = 0.5
# These are plain ints, because arithmetic on pyzmq's enums would show in a step's cost.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_WATCHED_EVENTS = (
    zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Transport(Protocol):
    """A connection to one replica."""

    def send(self, frame: bytes, parts: Sequence[bytes] = ()) -> bool:
        """Send a message and its further frames. Return False if not connected, or full."""

    def receive(self) -> bytes | None:
        """The next message, or None if none has arrived."""

    def reset(self) -> None:
        """Drop the connection and its queued messages, and connect to the next address."""

    def close(self) -> None: ...

    def is_connected(self) -> bool: ...

    def diagnosis(self) -> str:
        """The likely reason why the replica does not reply, and how to fix that."""


class Network(Protocol):
    """The replicas that an engine's endpoints lead to, and the means to reach them."""

    @property
    def problem(self) -> str:
        """Why there are no addresses."""

    @property
    def unresolved(self) -> list[str]:
        """The host names whose addresses are not known."""

    def addresses(self, now: float) -> Addresses:
        """The replicas' addresses, which are the same object until they change."""

    def connect(self, addresses: tuple[Endpoint, ...]) -> Transport: ...

    def wait(self, transports: list[Any], timeout_s: float) -> None:
        """Block until one of the transports has a message, or the timeout. It may end early."""


class Connection:
    """The real `Transport`: a DEALER socket, and a monitor that reports ZeroMQ's handshakes.

    While the process can open no socket, this behaves like a connection to a service that is down.
    """

    def __init__(self, addresses: tuple[Endpoint, ...], key: EngineKey | None) -> None:
        self._addresses = itertools.cycle(addresses)  # Each new socket tries the next address.
        self._key = key
        self._monitor: zmq.Socket[bytes] | None = None
        self._last_handshake = 0  # the monitor's event for how it ended, or 0 before the first
        self._connected = False
        self._socket: zmq.Socket[bytes] | None = None
        self._pid = os.getpid()
        self._retry_at = 0.0
        self._socket_problem = ""  # why the last socket could not be opened

    @property
    def socket(self) -> zmq.Socket[bytes] | None:
        """The open socket, which is made at the first use. None if it cannot be made."""
        if self._pid != os.getpid():  # A socket does not survive a fork.
            self._discard(linger_ms=0)
        if self._socket is None and time.monotonic() >= self._retry_at:
            self._connect()
        return self._socket

    def send(self, frame: bytes, parts: Sequence[bytes] = ()) -> bool:
        dealer = self.socket
        if dealer is None:
            return False
        try:
            if parts:
                dealer.send_multipart([frame, *parts], zmq.DONTWAIT, copy=False)
            else:
                dealer.send(frame, zmq.DONTWAIT)
        except zmq.Again:
            return False
        return True

    def receive(self) -> bytes | None:
        dealer = self.socket
        if dealer is None or not int(dealer.get(_EVENTS)) & _POLLIN:
            return None
        try:
            return dealer.recv(zmq.DONTWAIT)
        except zmq.Again:
            return None

    def reset(self) -> None:
        self._discard(linger_ms=0)
        self._connect()

    def close(self) -> None:
        # The socket lingers in the background, which gives the last releases time to leave.
        self._discard(linger_ms=100)

    def is_connected(self) -> bool:
        self._read_events()
        return self._connected

    def diagnosis(self) -> str:
        socket_problem = self._socket_problem or _tcp_problem()
        if socket_problem:
            return f"this process cannot open a socket ({socket_problem}). Raise `ulimit -n`"
        self._read_events()
        port = "this is its --port (7400), not its --http-port (7401)"
        if self._last_handshake == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return "it does not admit this key_file. Use a key that is in its --keys folder"
        if self._last_handshake in (0, zmq.EVENT_HANDSHAKE_SUCCEEDED):
            return f"nothing answers there. Check that `starsd serve` is running, and that {port}"
        # ZeroMQ does not reliably tell these causes apart.
        if self._key:
            return (
                f"it hangs up. Check that this key_file is from its --keys folder, and that {port}"
            )
        fix = "If it runs with --keys, set key_file, or a command's --key-file"
        return f"it hangs up. {fix}. Also check that {port}"

    def _read_events(self) -> None:
        while self._monitor is not None and self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)["event"]
            self._connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            if event != zmq.EVENT_DISCONNECTED:
                self._last_handshake = event

    def _discard(self, linger_ms: int) -> None:
        """Close the sockets. A forked child only lets go of them, since they are its parent's."""
        if self._socket is not None and self._pid == os.getpid():
            self._socket.disable_monitor()
            if self._monitor is not None:
                self._monitor.close(0)
            self._socket.close(linger_ms)
        self._socket = None
        self._monitor = None
        self._pid = os.getpid()
        self._last_handshake = 0
        self._connected = False

    def _connect(self) -> None:
        try:
            self._open(next(self._addresses))
            self._socket_problem = ""
        except (zmq.ZMQError, OSError) as error:
            self._discard(linger_ms=0)
            self._socket_problem = str(error.strerror)
            self._retry_at = time.monotonic() + RETRY_SOCKET_S

    def _open(self, address: Endpoint) -> None:
        dealer = _context(self._pid).socket(zmq.DEALER)
        self._socket = dealer
        dealer.linger = 0
        dealer.immediate = 1  # Queue nothing for a service that is not there.
        dealer.sndhwm = QUEUE_FRAMES
        dealer.rcvhwm = QUEUE_FRAMES
        dealer.maxmsgsize = MAX_FRAME_BYTES
        dealer.connect_timeout = 2000  # ms
        dealer.ipv6 = ":" in address.host
        dealer.reconnect_ivl_max = 500  # ms
        if self._key:
            dealer.curve_publickey = self._key.public_key.encode()
            dealer.curve_secretkey = self._key.secret_key.encode()
            dealer.curve_serverkey = self._key.service_public_key.encode()
        name = f"inproc://starsd-monitor-{os.urandom(8).hex()}"
        dealer.monitor(name, _WATCHED_EVENTS)
        self._monitor = _context(self._pid).socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # With a limit, ZeroMQ's thread would block until we read.
        self._monitor.connect(name)
        dealer.connect(str(address))


class Sockets:
    """The real `Network`."""

    def __init__(self, endpoints: list[Endpoint], key: EngineKey | None) -> None:
        self._directory = Directory(endpoints)
        self._key = key

    @property
    def problem(self) -> str:
        return self._directory.problem

    @property
    def unresolved(self) -> list[str]:
        return self._directory.unresolved

    def addresses(self, now: float) -> Addresses:
        return self._directory.addresses(now)

    def connect(self, addresses: tuple[Endpoint, ...]) -> Connection:
        return Connection(addresses, self._key)

    def wait(self, transports: list[Any], timeout_s: float) -> None:
        sockets = [each.socket for each in transports]
        polled = [(each, _POLLIN) for each in sockets if each is not None]
        # ZeroMQ counts whole milliseconds, and a deadline must not be rounded up. So in the last
        # millisecond this only sleeps briefly, and the caller polls.
        if polled and timeout_s >= 0.001:
            zmq.zmq_poll(polled, int(timeout_s * 1000))
        else:
            time.sleep(min(timeout_s, 0.0001))


def open_network(
    endpoint: str | Sequence[str] | None,
    key_file: str | None,
    read_key: Callable[[Path], EngineKey] = read_engine_key,
) -> Sockets:
    """Parse the endpoints and read the key. With None for `endpoint`, there are no replicas."""
    endpoints = [] if endpoint is None else parse_endpoints(endpoint)
    return Sockets(endpoints, read_key(Path(key_file)) if key_file else None)


def _tcp_problem() -> str:
    """Why this process cannot open a TCP socket now, or an empty string if it can.

    ZeroMQ opens one in its own thread, and a failure there looks like a service that is down.
    """
    try:
        socket.socket().close()
    except OSError as error:
        return str(error.strerror)
    return ""


@functools.cache
def _context(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """This process's context. It is our own, so our traffic never holds up the engine's sockets."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.max_sockets = 8192
    return context
