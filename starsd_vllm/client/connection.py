"""An engine's socket. Only `wait` blocks."""

from __future__ import annotations

import functools
import ipaddress
import os
import socket
import threading
import time
from typing import Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from starsd_vllm.client.endpoint import Endpoint
from starsd_vllm.protocol.keys import EngineKey
from starsd_vllm.protocol.messages import MAX_FRAME_BYTES

QUEUE_FRAMES = 256
# Plain ints: arithmetic on pyzmq's enums would show in a step's cost.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Transport(Protocol):
    def send(self, frame: bytes) -> bool:
        """False if there is no connection, or no room."""

    def receive(self) -> bytes | None: ...

    def wait(self, timeout_s: float) -> None:
        """Return when a frame has arrived, or earlier."""

    def reset(self) -> None:
        """Drop the connection with all that it holds, and make another."""

    def close(self) -> None: ...

    def diagnosis(self) -> str:
        """Why no answer may be coming, with the fix."""


class Connection:
    def __init__(self, endpoint: Endpoint, key: EngineKey | None) -> None:
        self._key = key
        self._monitor: zmq.Socket[bytes] | None = None
        self._failure = 0  # how ZeroMQ's own handshake last failed
        self._endpoint = endpoint
        self._socket: zmq.Socket[bytes] | None = None
        self._pid = os.getpid()
        self._addresses: list[Endpoint] = []
        self._resolver: threading.Thread | None = None
        self._resolve_error = ""
        self._num_resets = 0
        self._resolve()

    def send(self, frame: bytes) -> bool:
        if (dealer := self._open()) is None:
            return False
        try:
            dealer.send(frame, zmq.DONTWAIT)
        except zmq.Again:
            return False
        return True

    def receive(self) -> bytes | None:
        if (dealer := self._open()) is None or not int(dealer.get(_EVENTS)) & _POLLIN:
            return None
        try:
            return dealer.recv(zmq.DONTWAIT)
        except zmq.Again:
            return None

    def wait(self, timeout_s: float) -> None:
        dealer = self._open()
        # ZeroMQ counts whole milliseconds, and a deadline must not be rounded up.
        if dealer is None or timeout_s < 0.001:
            time.sleep(min(timeout_s, 0.0001))
        else:
            dealer.poll(int(timeout_s * 1000))

    def reset(self) -> None:
        self._discard(linger_ms=0)
        self._num_resets += 1
        self._resolve()

    def close(self) -> None:
        self._discard(linger_ms=100)  # in the background: time for the last releases to leave

    def diagnosis(self) -> str:
        if self._resolve_error:
            return f"its host name does not resolve ({self._resolve_error})"
        while self._monitor is not None and self._monitor.poll(0):
            self._failure = recv_monitor_message(self._monitor)["event"]
        port = "this is its --port (7400), not its --http-port (7401)"
        if self._failure == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return "it does not admit this key_file. Use a key that is in its --keys folder"
        if self._failure in (0, zmq.EVENT_HANDSHAKE_SUCCEEDED):
            return f"nothing answers there. Check that `starsd serve` is running, and that {port}"
        # ZeroMQ does not reliably tell these causes apart.
        if self._key:
            return (
                f"it hangs up. Check that this key_file is from its --keys folder, and that {port}"
            )
        return f"it hangs up. If it runs with --keys, set key_file. Also check that {port}"

    def _discard(self, linger_ms: int) -> None:
        if self._socket is not None and self._pid == os.getpid():
            assert self._monitor is not None
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(linger_ms)
        self._socket = self._monitor = None
        self._failure = 0

    def _open(self) -> zmq.Socket[bytes] | None:
        if self._pid != os.getpid():  # a socket does not survive a fork
            self._socket, self._monitor, self._pid = None, None, os.getpid()
        if self._socket is None and (addresses := self._addresses):
            address = addresses[self._num_resets % len(addresses)]
            dealer: zmq.Socket[bytes] = _context(self._pid).socket(zmq.DEALER)
            dealer.linger = 0
            dealer.immediate = 1  # queue nothing for a service that is not there
            dealer.sndhwm = dealer.rcvhwm = QUEUE_FRAMES
            dealer.maxmsgsize = MAX_FRAME_BYTES
            dealer.connect_timeout = 2000
            dealer.ipv6 = ":" in address.host
            dealer.reconnect_ivl_max = 500
            if self._key:
                keys = (key.encode() for key in self._key)
                dealer.curve_publickey, dealer.curve_secretkey, dealer.curve_serverkey = keys
            name = f"inproc://starsd-monitor-{os.urandom(8).hex()}"
            dealer.monitor(name, _HANDSHAKE_EVENTS)
            self._monitor = _context(self._pid).socket(zmq.PAIR)
            self._monitor.rcvhwm = 0  # at a limit, ZeroMQ's thread would block until we read
            self._monitor.connect(name)
            dealer.connect(str(address))
            self._socket = dealer
        return self._socket

    def _resolve(self) -> None:
        """Names resolve on a thread: in ZeroMQ's own, a slow lookup would stall every socket."""
        host, port = self._endpoint
        if not port or _is_address(host):
            self._addresses = [self._endpoint]
            return

        def look_up() -> None:
            try:
                found = sorted(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            except (OSError, UnicodeError) as error:
                self._resolve_error = str(error)
            else:
                self._resolve_error = ""
                self._addresses = [Endpoint(str(info[4][0]), port) for info in found]

        if self._resolver is None or not self._resolver.is_alive():
            self._resolver = threading.Thread(target=look_up, name="starsd-dns", daemon=True)
            self._resolver.start()


@functools.cache
def _context(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """Our own, so that our traffic never holds up the engine's other sockets."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.max_sockets = 8192
    return context


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
