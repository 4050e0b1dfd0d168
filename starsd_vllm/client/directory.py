"""The replicas' addresses. Host names resolve on a thread, so that no step waits for one."""

from __future__ import annotations

import ipaddress
import itertools
import logging
import socket
import threading

from starsd_vllm.client.endpoint import Endpoint

logger = logging.getLogger(__name__)

REFRESH_S = 2.0

# By the replica's label: the addresses at which to try it, in turn.
Addresses = dict[str, tuple[Endpoint, ...]]


class Directory:
    def __init__(self, endpoints: list[Endpoint]) -> None:
        self.problem = "the draft service's host name has not resolved yet."
        self._names = [endpoint for endpoint in endpoints if _is_name(endpoint)]
        self._found: dict[Endpoint, Addresses] = {
            endpoint: {} if endpoint in self._names else {str(endpoint): (endpoint,)}
            for endpoint in endpoints
        }
        self._addresses = self._merged()
        self.unresolved = list(map(str, self._names))
        self._resolver: threading.Thread | None = None
        self._refresh_at = 0.0

    def addresses(self, now: float) -> Addresses:
        """The same object until they change. Names are looked up only while it is called."""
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
            except (OSError, UnicodeError) as error:  # its last addresses may still work
                problems.append(
                    f"the draft service at {name} is unreachable: its host name does not resolve "
                    f"({error})."
                )
        if problems and problems[0] != self.problem:
            self.problem = problems[0]
            logger.warning("Looking again, since %s", self.problem)
        if (merged := self._merged()) != self._addresses:
            self._addresses = merged
        self.unresolved = [str(name) for name in self._names if not self._found[name]]

    def _merged(self) -> Addresses:
        return {label: each for found in self._found.values() for label, each in found.items()}


def _look_up(name: Endpoint) -> Addresses:
    """A host with both kinds of address is one replica, so each IPv6 one backs an IPv4 one."""
    infos = socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    found = sorted({Endpoint(str(info[4][0]), name.port) for info in infos})
    by_kind = ([each for each in found if (":" in each.host) == ipv6] for ipv6 in (False, True))
    replicas = (tuple(filter(None, pair)) for pair in itertools.zip_longest(*by_kind))
    return {f"{name} ({each[0].host})": each for each in replicas}


def _is_name(endpoint: Endpoint) -> bool:
    try:
        ipaddress.ip_address(endpoint.host)
    except ValueError:
        return bool(endpoint.port)
    return False
