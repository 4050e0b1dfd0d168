"""The service's ROUTER socket, which also says which tenant each message comes from.

Under `--keys`, a connection's tenant follows from its CURVE key. Without keys, it follows from the
user of this machine at the other end. Under `--insecure` without keys, all are the same tenant.

ZeroMQ asks an authenticator about each new connection (ZAP, its RFC 27). The authenticator's reply
has a User-Id, which ZeroMQ then attaches to each of that connection's messages.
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

# Each connection queues this many messages. If an engine does not read, further ones are dropped.
QUEUE_FRAMES = 64


class Authenticator(abc.ABC):
    """Answers ZeroMQ's questions about new connections, and later names their tenants."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]]) -> None:
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")
        self.num_refused = 0

    def answer(self) -> None:
        """Accept or refuse one new connection. Call this when `socket` is readable."""
        version, request, _, _, _, mechanism, *credentials = self.socket.recv_multipart()
        user_id = self._user_id(mechanism, credentials)
        if not user_id:
            self.num_refused += 1
        status = b"200" if user_id else b"400"
        self.socket.send_multipart([version, request, status, b"", user_id.encode(), b""])

    @abc.abstractmethod
    def tenant_of(self, frame: zmq.Frame) -> str | None:
        """The tenant that sent this frame, or None if its key was revoked after it connected."""

    @abc.abstractmethod
    def _user_id(self, mechanism: bytes, credentials: list[bytes]) -> str:
        """The User-Id for a new connection, or empty to refuse it."""


class KeyAuthenticator(Authenticator):
    """Admits the keys of the `--keys` folder. A connection's User-Id is its public key."""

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
    """Admits everyone, and tells this machine's users apart.

    Only the service's own user is the tenant that may have scopes. Each other user is a guest.

    We find the user from the file descriptor that a message names. But by the time that the message
    is read, its connection may have closed, and another may have that descriptor. So admissions and
    closings are numbered in one sequence, and a connection's User-Id is its number. A descriptor is
    trusted only if it has not been closed since its connection was admitted.
    """

    def __init__(self, router: zmq.Socket[bytes]) -> None:
        super().__init__(router.context)
        router.zap_domain = b"starsd"  # Without a domain, ZeroMQ would not ask.
        router.monitor("inproc://starsd-closings", zmq.EVENT_DISCONNECTED)
        self._closings = router.context.socket(zmq.PAIR)
        self._closings.rcvhwm = 0  # At a limit, ZeroMQ's thread would block until we read.
        self._closings.connect("inproc://starsd-closings")
        self._numbers = itertools.count(1)
        self._last_closings: dict[int, int] = {}  # the number of each descriptor's last closing
        self._cached_tenant = functools.lru_cache(2 * MAX_ENGINES)(self._find_tenant)

    def tenant_of(self, frame: zmq.Frame) -> str:
        return self._cached_tenant(str(frame.get("User-Id")), int(frame.get(zmq.SRCFD)))

    def _user_id(self, mechanism: bytes, credentials: list[bytes]) -> str:
        self._read_closings()
        return str(next(self._numbers))

    def _find_tenant(self, user_id: str, fd: int) -> str:
        user = peer_user(fd)
        self._read_closings()  # ZeroMQ reports a closing before it frees the descriptor.
        if self._last_closings.get(fd, 0) > int(user_id):
            user = None
        return KEYLESS if user == os.geteuid() else guest(user)

    def _read_closings(self) -> None:
        while self._closings.poll(0):
            fd = recv_monitor_message(self._closings)["value"]
            self._last_closings[fd] = next(self._numbers)


def resolve_host(options: ServiceOptions) -> str:
    """The address to bind. Any but a loopback address takes `--keys` or `--insecure`."""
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
    # `::` means every address, which on a host without IPv6 is every IPv4 address.
    return "0.0.0.0" if address == "::" and not socket.has_dualstack_ipv6() else address


def bind_error(flag: str, address: str, code: int | None, reason: str | None) -> StarSDError:
    """The error for a failed bind. `code` is its errno, and `flag` sets the address."""
    if code == errno.EADDRINUSE:
        return StarSDError(f"{address} is already in use. Stop what uses it, or change {flag}.")
    return StarSDError(f"cannot listen on {address}: {reason}. Check --host and {flag}.")


class Router:
    """The socket that engines connect to, with its authenticator."""

    def __init__(self, host: str, options: ServiceOptions) -> None:
        self.tenants = Tenants(options.keys) if options.keys else None
        self._context = zmq.Context()
        router = self._context.socket(zmq.ROUTER)
        self._router = router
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
        if self.tenants:
            self._authenticator = KeyAuthenticator(router, self.tenants)
        elif not options.insecure:
            self._authenticator = UserAuthenticator(router)
        if self._authenticator:
            self._poller.register(self._authenticator.socket, zmq.POLLIN)
        url_host = f"[{host}]" if ":" in host else host
        self.endpoint = f"tcp://{url_host}:{options.port}"
        self._bind("--port", self.endpoint)
        if options.ipc_path:
            self._bind("--ipc-path", f"ipc://{options.ipc_path}")

    @property
    def num_refused_keys(self) -> int:
        """How many connections were refused for their keys. The core never hears from those."""
        return self._authenticator.num_refused if self._authenticator else 0

    def receive(self, timeout_s: float) -> Iterator[tuple[bytes, str | None, list[bytes]]]:
        """Yield the peer, tenant and frames of each message that has come. Wait only for the first.

        The tenant is None if the connection's key has been revoked since it was made. A message
        that is too large has no frames.
        """
        ready = dict(self._poller.poll(int(timeout_s * 1000)))
        authenticator = self._authenticator
        if authenticator and authenticator.socket in ready:
            for _ in range(QUEUE_FRAMES):
                authenticator.answer()
                if not authenticator.socket.poll(0):
                    break
        while int(self._router.get(zmq.EVENTS)) & zmq.POLLIN:
            peer = self._router.recv()
            first = self._router.recv(copy=False)
            tenant = authenticator.tenant_of(first) if authenticator else KEYLESS
            states = self._receive_states() if first.more else []
            frames = [] if states is None else [first.bytes, *states]
            yield peer, tenant, frames

    def _receive_states(self) -> list[bytes] | None:
        """Receive a message's further frames. Return None if they are too many or too large.

        ZeroMQ already holds all of them, so none is copied until they are known to fit.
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
        """Send a frame without blocking. It is dropped if the peer has gone or does not read."""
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
    """Raise OSError if the path has a file or a live socket, which ZeroMQ would just replace."""
    if os.path.lexists(path):
        with socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(os.lstat(path).st_mode) or probe.connect_ex(path) == 0:
                raise OSError(errno.EADDRINUSE, "in use")
