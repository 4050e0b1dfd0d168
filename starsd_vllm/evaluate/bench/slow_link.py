"""A proxy on loopback that delays all that it carries, for the `--link-ms` of `starsd bench`."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from starsd_vllm.client.endpoint import parse_endpoint

# The pieces of one direction of a connection, each with the time at which it is to be delivered.
_InFlight = queue.SimpleQueue[tuple[float, bytes]]
_READ_BYTES = 1 << 16


class SlowLink:
    """Forwards each connection at `self.endpoint` to a service, half a round trip late each way.

    Each direction has one thread that reads and another that writes, so that the delay adds latency
    and does not limit the bandwidth.
    """

    def __init__(self, endpoint: str, round_trip_s: float) -> None:
        self.round_trip_s = round_trip_s
        self._service = parse_endpoint(endpoint)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.sockets: list[socket.socket] = []
        _start(self._accept)

    def close(self) -> None:
        for connection in (self._listener, *self.sockets):
            hang_up(connection)

    def deliver(self, target: socket.socket, data: bytes) -> None:
        """Passes on one piece of a stream, or ends the stream if `data` is empty."""
        if data:
            target.sendall(data)
        else:
            hang_up(target)

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            try:
                service = self._connect()
            except OSError:
                client.close()
                continue
            self.sockets += [client, service]
            for source, target in ((client, service), (service, client)):
                if source.family != socket.AF_UNIX:
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_flight = _InFlight()
                _start(self._read, source, in_flight)
                _start(self._write, target, in_flight)

    def _connect(self) -> socket.socket:
        if self._service.port:
            return socket.create_connection(self._service)
        service = socket.socket(socket.AF_UNIX)
        service.connect(self._service.host)
        return service

    def _read(self, source: socket.socket, in_flight: _InFlight) -> None:
        try:
            while data := source.recv(_READ_BYTES):
                in_flight.put((time.monotonic() + self.round_trip_s / 2, data))
        finally:
            in_flight.put((0, b""))

    def _write(self, target: socket.socket, in_flight: _InFlight) -> None:
        while True:
            due_at, data = in_flight.get()
            time.sleep(max(0, due_at - time.monotonic()))
            self.deliver(target, data)
            if not data:
                return


def hang_up(connection: socket.socket) -> None:
    """Closes a socket, and wakes any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _start(work: Callable[..., None], *args: Any) -> None:
    """Runs `work` on a thread, which ends quietly when its socket is closed."""

    def until_closed() -> None:
        with contextlib.suppress(OSError):
            work(*args)

    threading.Thread(target=until_closed, daemon=True).start()
