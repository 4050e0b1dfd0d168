"""The service's ROUTER socket."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator

import zmq

from starsd_vllm.errors import StarSDError
from starsd_vllm.memory.scopes import KEYLESS
from starsd_vllm.protocol.messages import MAX_FRAME_BYTES, MAX_SESSIONS_PER_ENGINE, MAX_STATES_BYTES
from starsd_vllm.security.keys import Tenants
from starsd_vllm.service.gates import Gate, KeyGate, UserGate
from starsd_vllm.service.options import ServiceOptions

# Each connection queues this many. When an engine does not read, further replies are dropped.
QUEUE_FRAMES = 64


def resolve_host(options: ServiceOptions) -> str:
    """The address to bind. Beyond loopback, that takes keys or the operator's word."""
    try:
        found = sorted(socket.getaddrinfo(options.host.strip("[]"), None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        raise StarSDError(f"--host {options.host!r} is no address or known host name.") from None
    address = str(found[0][4][0])
    if not (ipaddress.ip_address(address).is_loopback or options.keys or options.insecure):
        raise StarSDError(
            f"--host {options.host} would expose every engine's prompts to that network. "
            "Add --keys DIR (see `starsd keygen`), or --insecure if you trust it."
        )
    # Every address, which on a host without IPv6 means every one of IPv4.
    return "0.0.0.0" if address == "::" and not socket.has_dualstack_ipv6() else address


def bind_error(flag: str, address: str, code: int | None, reason: str | None) -> StarSDError:
    if code == errno.EADDRINUSE:
        return StarSDError(f"{address} is already in use. Stop what uses it, or change {flag}.")
    return StarSDError(f"cannot listen on {address}: {reason}. Check --host and {flag}.")


class Router:
    def __init__(self, host: str, options: ServiceOptions) -> None:
        self.tenants = Tenants(options.keys) if options.keys else None
        self._context = zmq.Context()
        self._router = router = self._context.socket(zmq.ROUTER)
        router.linger = 0
        router.sndhwm = router.rcvhwm = QUEUE_FRAMES
        router.maxmsgsize = MAX_FRAME_BYTES
        router.tcp_keepalive = 1  # This frees half-open connections.
        router.tcp_keepalive_idle = 60
        router.backlog = 1024
        router.ipv6 = ":" in host
        self._poller = zmq.Poller()
        self._poller.register(router, zmq.POLLIN)
        self._gate: Gate | None = None
        if self.tenants or not options.insecure:
            self._gate = KeyGate(router, self.tenants) if self.tenants else UserGate(router)
            self._poller.register(self._gate.socket, zmq.POLLIN)
        self.endpoint = f"tcp://{f'[{host}]' if ':' in host else host}:{options.port}"
        self._bind("--port", self.endpoint)
        if options.ipc_path:
            self._bind("--ipc-path", f"ipc://{options.ipc_path}")

    @property
    def num_refused_keys(self) -> int:
        """The connections that were turned away, and so never brought a message."""
        return self._gate.num_refused if self._gate else 0

    def receive(self, timeout_s: float) -> Iterator[tuple[bytes, str | None, list[bytes]]]:
        """Yield (peer, tenant, frames) while there are any, waiting only for the first.

        The tenant is None if the connection's key has been revoked since it was made. A message
        that is too large has no frames.
        """
        ready = dict(self._poller.poll(int(timeout_s * 1000)))
        if (gate := self._gate) and gate.socket in ready:
            for _ in range(QUEUE_FRAMES):
                gate.answer()
                if not gate.socket.poll(0):
                    break
        while int(self._router.get(zmq.EVENTS)) & zmq.POLLIN:
            peer = self._router.recv()
            first = self._router.recv(copy=False)
            tenant = gate.tenant_of(first) if gate else KEYLESS
            states = self._receive_states() if first.more else []
            yield peer, tenant, [] if states is None else [first.bytes, *states]

    def _receive_states(self) -> list[bytes] | None:
        """The rest of a message, or None if that is too much.

        ZeroMQ holds all of it already, so nothing is copied until it is known to fit.
        """
        frames = []
        num_bytes = 0
        while self._router.get(zmq.RCVMORE):
            frames.append(self._router.recv(copy=False))
            num_bytes += len(frames[-1])
            if num_bytes > MAX_STATES_BYTES or len(frames) > MAX_SESSIONS_PER_ENGINE:
                while self._router.get(zmq.RCVMORE):
                    self._router.recv(copy=False)
                return None
        return [frame.bytes for frame in frames]

    def send(self, peer: bytes, frame: bytes) -> None:
        self._router.send(peer, zmq.SNDMORE | zmq.DONTWAIT)
        self._router.send(frame, zmq.DONTWAIT)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _bind(self, flag: str, endpoint: str) -> None:
        try:
            if endpoint.startswith("ipc://"):
                _check_unused(endpoint.removeprefix("ipc://"))
            self._router.bind(endpoint)
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise bind_error(flag, endpoint, error.errno, error.strerror) from None


def _check_unused(path: str) -> None:
    """ZeroMQ would replace whatever is at the path: a file, or another service's socket."""
    if os.path.lexists(path):
        with socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(os.lstat(path).st_mode) or probe.connect_ex(path) == 0:
                raise OSError(errno.EADDRINUSE, "in use")
