"""A proxy on loopback that delays all it carries."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from starsd_vllm.client.endpoint import parse_endpoint


class SlowLink:
    def __init__(self, endpoint: str, round_trip_s: float) -> None:
        self.round_trip_s = round_trip_s
        self._target = parse_endpoint(endpoint)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.sockets: list[socket.socket] = []
        _start(self._accept)

    def close(self) -> None:
        for each in (self._listener, *self.sockets):
            hang_up(each)

    def deliver(self, target: socket.socket, data: bytes) -> None:
        """Empty data is the end of the stream."""
        if data:
            target.sendall(data)
        else:
            hang_up(target)

    def _accept(self) -> None:
        while True:
            near, _ = self._listener.accept()
            try:
                far = self._connect()
            except OSError:
                near.close()
                continue
            self.sockets += [near, far]
            for source, target in ((near, far), (far, near)):
                if source.family != socket.AF_UNIX:
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                _start(self._read, source, in_flight)
                _start(self._write, target, in_flight)

    def _connect(self) -> socket.socket:
        if self._target.port:
            return socket.create_connection(self._target)
        far = socket.socket(socket.AF_UNIX)
        far.connect(self._target.host)
        return far

    def _read(
        self, source: socket.socket, in_flight: queue.SimpleQueue[tuple[float, bytes]]
    ) -> None:
        try:
            while data := source.recv(1 << 16):
                in_flight.put((time.monotonic() + self.round_trip_s / 2, data))
        finally:
            in_flight.put((0, b""))

    def _write(
        self, target: socket.socket, in_flight: queue.SimpleQueue[tuple[float, bytes]]
    ) -> None:
        data = b"first"
        while data:
            arrival, data = in_flight.get()
            time.sleep(max(0, arrival - time.monotonic()))
            self.deliver(target, data)


def hang_up(each: socket.socket) -> None:
    with contextlib.suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
    each.close()


def _start(work: Callable[..., None], *args: Any) -> None:
    def until_closed() -> None:
        with contextlib.suppress(OSError):
            work(*args)

    threading.Thread(target=until_closed, daemon=True).start()
