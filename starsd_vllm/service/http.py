"""/health, /status and /metrics, on a thread beside the loop."""

from __future__ import annotations

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from starsd_vllm.service.loop import Loop
from starsd_vllm.service.metrics import Collector, snapshot
from starsd_vllm.service.port import bind_error


class StatusServer(ThreadingHTTPServer):
    """It answers from the start, so that probes can tell a loading service from a dead one."""

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise bind_error("--http-port", f"{host}:{port}", error.errno, error.strerror) from None
        self.metrics = CollectorRegistry()
        ProcessCollector(registry=self.metrics)
        self._loop: Loop | None = None
        self._details: dict[str, Any] = {}
        threading.Thread(target=self.serve_forever, name="starsd-http", daemon=True).start()

    def attach(self, loop: Loop, details: dict[str, Any]) -> None:
        self.metrics.register(Collector(loop.core))
        self._details, self._loop = details, loop

    def state(self) -> str:
        return "loading" if self._loop is None else self._loop.state()

    def status(self) -> dict[str, Any]:
        state = snapshot(self._loop.core) if self._loop else {}
        return {"state": self.state(), **self._details, **state}

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a prober may hang up early
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: StatusServer
    timeout = 10

    def do_GET(self) -> None:
        route = self.path.partition("?")[0].rstrip("/")
        if route == "/health":
            state = self.server.state()
            self._reply(200 if state == "ready" else 503, "text/plain", f"{state}\n".encode())
        elif route == "/status":
            self._reply(200, "application/json", json.dumps(self.server.status()).encode())
        elif route == "/metrics":
            body = generate_latest(self.server.metrics)
            self._reply(200, "text/plain; version=0.0.4; charset=utf-8", body)
        else:
            self._reply(404, "text/plain", b"The routes are /health, /status and /metrics.\n")

    def _reply(self, code: int, content_type: str, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes would drown the log."""
