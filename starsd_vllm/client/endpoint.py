"""Endpoints as people type them."""

from __future__ import annotations

import ipaddress
import re
from typing import NamedTuple

from starsd_vllm.errors import StarSDError

MAX_IPC_PATH = 107


class Endpoint(NamedTuple):
    """A host and a port, or with port 0, the path of a Unix socket."""

    host: str
    port: int

    def __str__(self) -> str:
        if not self.port:
            return f"ipc://{self.host}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


def parse_endpoints(given: object) -> list[Endpoint]:
    """One endpoint, or several in a list or with commas between."""
    parts = given.split(",") if isinstance(given, str) else given
    if not isinstance(parts, list | tuple):
        parts = [given]
    filled = [part for part in parts if str(part).strip()] or [""]
    return list(dict.fromkeys(map(parse_endpoint, filled)))


def parse_endpoint(text: object) -> Endpoint:
    def bad(fix: str) -> StarSDError:
        return StarSDError(f"bad endpoint {text!r}: {fix}.")

    example = "write it as tcp://HOST:PORT, for example tcp://127.0.0.1:7400"
    if not isinstance(text, str):
        raise bad(example)
    scheme, _, address = text.strip().rpartition("://")
    scheme, address = scheme.strip().lower() or "tcp", address.strip().rstrip("/")
    if scheme == "ipc":
        if not 0 < len(address.encode()) <= MAX_IPC_PATH:
            raise bad(f"a socket's path has 1 to {MAX_IPC_PATH} bytes")
        return Endpoint(address, 0)
    if scheme in ("http", "https"):
        raise bad("drafts do not travel over HTTP. Use tcp:// and the service's --port (7400)")
    match = re.fullmatch(r"(?:\[(.+)\]|([A-Za-z0-9][\w.-]*))\s*:\s*(\d{1,9})", address, re.ASCII)
    if scheme != "tcp" or not match:
        raise bad("write an IPv6 address as [::1]:7400" if address.count(":") > 1 else example)
    if not 0 < int(match[3]) < 65536:
        raise bad("a port is a number from 1 to 65535")
    try:
        host = match[2] or str(ipaddress.IPv6Address(match[1]))
    except ValueError:
        raise bad("only an IPv6 address goes in brackets") from None
    return Endpoint(host.lower(), int(match[3]))
