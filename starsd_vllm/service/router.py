"""Says whose each of the service's connections is: by its key, or else by its user.

ZeroMQ asks a gate about each new connection (ZAP, its RFC 27). The gate's reply has a User-Id,
which then comes with each of that connection's messages.

The service's ROUTER socket.
"""

from __future__ import annotations

import abc
import errno
import functools
import ipaddress
import itertools
import os
import socket
import stat
from collections.abc import Iterator

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from starsd_vllm.errors import StarSDError
from starsd_vllm.memory.scopes import KEYLESS
from starsd_vllm.protocol.messages import MAX_FRAME_BYTES, MAX_SESSIONS_PER_ENGINE, MAX_STATES_BYTES
from starsd_vllm.security.keys import Tenants
from starsd_vllm.security.users import guest, peer_user
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.interface import MAX_ENGINES


class Authenticator(abc.ABC):
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]]) -> None:
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")
        self.num_refused = 0

    def answer(self) -> None:
        """When `socket` has a question."""
        version, request, _, _, _, mechanism, *credentials = self.socket.recv_multipart()
        user_id = self._user_id(mechanism, credentials)
        self.num_refused += not user_id
        status = b"200" if user_id else b"400"
        self.socket.send_multipart([version, request, status, b"", user_id.encode(), b""])

    @abc.abstractmethod
    def tenant_of(self, frame: zmq.Frame) -> str | None:
        """None if the connection's key has been revoked since it was made."""

    @abc.abstractmethod
    def _user_id(self, mechanism: bytes, credentials: list[bytes]) -> str:
        """The User-Id for a new connection, or empty to refuse it."""


class KeyAuthenticator(Authenticator):
    def __init__(self, router: zmq.Socket[bytes], tenants: Tenants) -> None:
        super().__init__(router.context)
        self._tenants = tenants
        router.curve_server = 1
        router.curve_secretkey = tenants.secret_key.encode()

    def tenant_of(self, frame: zmq.Frame) -> str | None:
        return self._tenants.holder_of(str(frame.get("User-Id")))

    def _user_id(self, mechanism: bytes, credentials: list[bytes]) -> str:
        key = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        return key if self._tenants.holder_of(key) else ""


class UserAuthenticator(Authenticator):
    """It admits everyone. Only the service's own user is the tenant that has scopes.

    A message names its connection's file descriptor, but by the time that it is read, another
    connection may have that. So connections and closings are numbered in one sequence, and a
    descriptor counts only if it has not been closed since its connection was admitted.
    """

    def __init__(self, router: zmq.Socket[bytes]) -> None:
        super().__init__(router.context)
        router.zap_domain = b"starsd"  # without one, ZeroMQ would not ask
        router.monitor("inproc://starsd-closings", zmq.EVENT_DISCONNECTED)
        self._closings = router.context.socket(zmq.PAIR)
        self._closings.rcvhwm = 0  # at a limit, ZeroMQ's thread would block until we read
        self._closings.connect("inproc://starsd-closings")
        self._numbers = itertools.count(1)
        self._closed_as: dict[int, int] = {}  # by descriptor
        self._tenant = functools.lru_cache(2 * MAX_ENGINES)(self._find_tenant)

    def tenant_of(self, frame: zmq.Frame) -> str:
        return self._tenant(str(frame.get("User-Id")), int(frame.get(zmq.SRCFD)))

    def _user_id(self, mechanism: bytes, credentials: list[bytes]) -> str:
        self._read_closings()
        return str(next(self._numbers))

    def _find_tenant(self, number: str, fd: int) -> str:
        user = peer_user(fd)
        self._read_closings()  # ZeroMQ reports a closing before it frees the descriptor
        if self._closed_as.get(fd, 0) > int(number):
            user = None
        return KEYLESS if user == os.geteuid() else guest(user)

    def _read_closings(self) -> None:
        while self._closings.poll(0):
            fd = recv_monitor_message(self._closings)["value"]
            self._closed_as[fd] = next(self._numbers)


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
        self._authenticator: Authenticator | None = None
        if self.tenants or not options.insecure:
            self._authenticator = (
                KeyAuthenticator(router, self.tenants)
                if self.tenants
                else UserAuthenticator(router)
            )
            self._poller.register(self._authenticator.socket, zmq.POLLIN)
        self.endpoint = f"tcp://{f'[{host}]' if ':' in host else host}:{options.port}"
        self._bind("--port", self.endpoint)
        if options.ipc_path:
            self._bind("--ipc-path", f"ipc://{options.ipc_path}")

    @property
    def num_refused_keys(self) -> int:
        """The connections that were turned away, and so never brought a message."""
        return self._authenticator.num_refused if self._authenticator else 0

    def receive(self, timeout_s: float) -> Iterator[tuple[bytes, str | None, list[bytes]]]:
        """Yield (peer, tenant, frames) while there are any, waiting only for the first.

        The tenant is None if the connection's key has been revoked since it was made. A message
        that is too large has no frames.
        """
        ready = dict(self._poller.poll(int(timeout_s * 1000)))
        if (authenticator := self._authenticator) and authenticator.socket in ready:
            for _ in range(QUEUE_FRAMES):
                authenticator.answer()
                if not authenticator.socket.poll(0):
                    break
        while int(self._router.get(zmq.EVENTS)) & zmq.POLLIN:
            peer = self._router.recv()
            first = self._router.recv(copy=False)
            tenant = authenticator.tenant_of(first) if authenticator else KEYLESS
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
