"""Says whose each of the service's connections is: by its key, or else by its user.

ZeroMQ asks a gate about each new connection (ZAP, its RFC 27). The gate's reply has a User-Id,
which then comes with each of that connection's messages.
"""

from __future__ import annotations

import abc
import functools
import itertools
import os

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from starsd_vllm.memory.scopes import KEYLESS
from starsd_vllm.security.keys import Tenants
from starsd_vllm.security.users import guest, peer_user
from starsd_vllm.sources.ledger import MAX_ENGINES


class Gate(abc.ABC):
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


class KeyGate(Gate):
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


class UserGate(Gate):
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
