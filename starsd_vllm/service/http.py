"""Serves /health, /status and /metrics over HTTP, on threads beside the service's loop."""

from __future__ import annotations

import json
import logging
import socket
import threading
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from waitress import wasyncore
from waitress.server import TcpWSGIServer

from starsd_vllm.service.loop import Loop
from starsd_vllm.service.metrics import Collector, snapshot
from starsd_vllm.service.router import bind_error

# HTTP connections are limited, so that they leave enough file descriptors for the engines.
MAX_CONNECTIONS = 64
IDLE_TIMEOUT_S = 120


class _Server(TcpWSGIServer):
    def handle_accept(self) -> None:
        """At the limit of connections, close the one that has been idle for longest.

        waitress itself would stop accepting, so idle connections could make a health probe fail.
        """
        channels = list(self.active_channels.values())
        idle = [channel for channel in channels if not (channel.requests or channel.will_close)]
        if len(channels) >= MAX_CONNECTIONS and idle:
            min(idle, key=lambda channel: channel.last_activity).will_close = True
        super().handle_accept()


class StatusServer:
    """The HTTP server.

    It answers before the models have loaded, so that probes can tell a loading service from a dead
    one.
    """

    def __init__(self, host: str, port: int) -> None:
        self._metrics = CollectorRegistry()
        ProcessCollector(registry=self._metrics)
        self._loop: Loop | None = None
        self._sockets: dict[int, Any] = {}
        # waitress would log a warning whenever a request has to wait for a thread.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            # On `::`, ZeroMQ accepts IPv4 too. A socket that waitress made itself would not.
            listener = socket.create_server(
                (host, port), family=family, dualstack_ipv6=host == "::"
            )
            self._server = _Server(
                self._respond,
                self._sockets,
                _sock=listener,
                bind_socket=False,
                sockinfo=(family, listener.type, listener.proto, listener.getsockname()),
                threads=2,
                # waitress also counts its own sockets, and the connections that are closing.
                connection_limit=MAX_CONNECTIONS + 8,
                channel_timeout=IDLE_TIMEOUT_S,
                max_request_body_size=1024,
                asyncore_use_poll=True,
                log_socket_errors=False,  # A health probe may hang up early.
            )
        except OSError as error:
            wasyncore.close_all(self._sockets)
            raise bind_error("--http-port", f"{host}:{port}", error.errno, error.strerror) from None
        self._thread = threading.Thread(target=self._server.run, name="starsd-http", daemon=True)
        self._thread.start()

    def attach(self, loop: Loop) -> None:
        """Report on this loop from now on. Until this call, the state is "loading"."""
        self._metrics.register(Collector(loop.core))
        self._loop = loop

    def close(self) -> None:
        self._server.task_dispatcher.shutdown()
        self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._sockets))
        self._thread.join()

    def _respond(self, request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        status, content_type, body = self._page(request["PATH_INFO"].rstrip("/"))
        headers = [("Content-Type", content_type), ("Content-Length", str(len(body)))]
        start(f"{status.value} {status.phrase}", headers)
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    def _page(self, route: str) -> tuple[HTTPStatus, str, bytes]:
        """The status, content type and body of the response for this route."""
        state = "loading" if self._loop is None else self._loop.state()
        if route == "/health":
            status = HTTPStatus.OK if state == "ready" else HTTPStatus.SERVICE_UNAVAILABLE
            return status, "text/plain", f"{state}\n".encode()
        if route == "/status":
            values = {"state": state, **(snapshot(self._loop.core) if self._loop else {})}
            return HTTPStatus.OK, "application/json", json.dumps(values).encode()
        if route == "/metrics":
            body = generate_latest(self._metrics)
            return HTTPStatus.OK, "text/plain; version=0.0.4; charset=utf-8", body
        return (
            HTTPStatus.NOT_FOUND,
            "text/plain",
            b"The routes are /health, /status and /metrics.\n",
        )
