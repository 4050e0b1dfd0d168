"""Parses endpoints as people type them, and finds the replicas' addresses that they lead to.

An IP address or a socket's path is one replica. A host name is one replica for each of its
addresses, and is looked up again and again, so that engines follow a service as it scales.
"""

from __future__ import annotations

import ipaddress
import itertools
import logging
import re
import socket
import threading
from typing import NamedTuple

from starsd_vllm.errors import StarSDError

logger = logging.getLogger(__name__)

MAX_IPC_PATH = 107  # Linux's limit on the path of a Unix socket, in bytes
REFRESH_S = 2.0  # between two look-ups of a host name


class Endpoint(NamedTuple):
    """A host and a port. If the port is 0, `host` is the path of a Unix socket."""

    host: str
    port: int

    def __str__(self) -> str:
        if not self.port:
            return f"ipc://{self.host}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


def parse_endpoints(given: object) -> list[Endpoint]:
    """Parse one endpoint, or several in a list or with commas between. Repeats are dropped."""
    parts = given.split(",") if isinstance(given, str) else given
    if not isinstance(parts, list | tuple):
        parts = [given]
    # Blank parts are ignored. If no other is left, the empty string raises the usual error.
    filled = [part for part in parts if str(part).strip()] or [""]
    return list(dict.fromkeys(map(parse_endpoint, filled)))


def parse_endpoint(text: object) -> Endpoint:
    """Parse `[tcp://]HOST:PORT` or `ipc://PATH`, or raise StarSDError with the fix."""

    def bad(fix: str) -> StarSDError:
        return StarSDError(f"bad endpoint {text!r}: {fix}.")

    example = "write it as tcp://HOST:PORT, for example tcp://127.0.0.1:7400"
    if not isinstance(text, str):
        raise bad(example)
    scheme, _, address = text.strip().rpartition("://")
    scheme = scheme.strip().lower() or "tcp"
    address = address.strip().rstrip("/")
    if scheme == "ipc":
        if not 0 < len(address.encode()) <= MAX_IPC_PATH:
            raise bad(f"a socket's path has 1 to {MAX_IPC_PATH} bytes")
        return Endpoint(address, 0)
    if scheme in ("http", "https"):
        raise bad("drafts do not travel over HTTP. Use tcp:// and the service's --port (7400)")
    match = re.fullmatch(r"(?:\[(.+)\]|([A-Za-z0-9][\w.-]*))\s*:\s*(\d{1,9})", address, re.ASCII)
    if scheme != "tcp" or not match:
        raise bad("write an IPv6 address as [::1]:7400" if address.count(":") > 1 else example)
    bracketed, plain_host, port = match.groups()
    if not 0 < int(port) < 65536:
        raise bad("a port is a number from 1 to 65535")
    try:
        host = plain_host or str(ipaddress.IPv6Address(bracketed))
    except ValueError:
        raise bad("only an IPv6 address goes in brackets") from None
    return Endpoint(host.lower(), int(port))


# For each replica's label: the addresses at which to try that replica, in turn.
Addresses = dict[str, tuple[Endpoint, ...]]


class Directory:
    """The current addresses of some endpoints. Names resolve on a thread, so no step waits."""

    def __init__(self, endpoints: list[Endpoint]) -> None:
        self.problem = "the draft service's host name has not resolved yet."
        self._names = [endpoint for endpoint in endpoints if _is_name(endpoint)]
        self._found: dict[Endpoint, Addresses] = {
            endpoint: {} if endpoint in self._names else {str(endpoint): (endpoint,)}
            for endpoint in endpoints
        }
        self._addresses = self._merged()
        self.unresolved = list(map(str, self._names))  # the names that have no address yet
        self._resolver: threading.Thread | None = None
        self._refresh_at = 0.0

    def addresses(self, now: float) -> Addresses:
        """Return the known addresses, which are the same object until they change.

        This also starts a look-up if one is due, so names are followed only while it is called.
        """
        if self._names and now >= self._refresh_at:
            self._refresh_at = now + REFRESH_S
            if self._resolver is None or not self._resolver.is_alive():
                self._resolver = threading.Thread(
                    target=self._resolve, name="starsd-dns", daemon=True
                )
                self._resolver.start()
        return self._addresses

    def _resolve(self) -> None:
        problems = []
        for name in self._names:
            try:
                self._found[name] = _look_up(name)
            except (OSError, UnicodeError) as error:  # Its last addresses stay, and may still work.
                problems.append(
                    f"the draft service at {name} is unreachable: its host name does not resolve "
                    f"({error})."
                )
        if problems and problems[0] != self.problem:
            self.problem = problems[0]
            logger.warning("Looking again, since %s", self.problem)
        merged = self._merged()
        if merged != self._addresses:
            self._addresses = merged
        self.unresolved = [str(name) for name in self._names if not self._found[name]]

    def _merged(self) -> Addresses:
        return {label: each for found in self._found.values() for label, each in found.items()}


def _look_up(name: Endpoint) -> Addresses:
    """Resolve a host name to its replicas.

    A host that has both an IPv4 and an IPv6 address is one replica. So the two kinds are paired off
    in sorted order, and each IPv6 address is the second choice after an IPv4 one.
    """
    infos = socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    found = sorted({Endpoint(str(address[0]), name.port) for *_, address in infos})
    ipv4 = [each for each in found if ":" not in each.host]
    ipv6 = [each for each in found if ":" in each.host]
    replicas = [tuple(filter(None, pair)) for pair in itertools.zip_longest(ipv4, ipv6)]
    return {f"{name} ({addresses[0].host})": addresses for addresses in replicas}


def _is_name(endpoint: Endpoint) -> bool:
    """Whether the endpoint has a host name, and not an IP address or a socket's path."""
    try:
        ipaddress.ip_address(endpoint.host)
    except ValueError:
        return bool(endpoint.port)
    return False
