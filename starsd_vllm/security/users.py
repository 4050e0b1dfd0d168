"""Which user of this machine is at the other end of a connection, on Linux."""

from __future__ import annotations

import contextlib
import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")  # a process, its user and its group
_ESTABLISHED = "01"
# Without keys, another user's engines are a tenant of their own. No key's name has a space.
_GUEST = "user "


def guest(user: int | None) -> str:
    return f"{_GUEST}{'unknown' if user is None else user}"


def is_guest(tenant: str) -> bool:
    return tenant.startswith(_GUEST)


def peer_user(fd: int) -> int | None:
    """For a Unix socket, or TCP over loopback. None if it is not known, as after a close."""
    with contextlib.suppress(OSError), _duplicate(fd) as ours:
        if ours.family == socket.AF_UNIX:
            data = ours.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            return int(_CREDENTIALS.unpack(data)[1])
        wanted = [
            _listed(ours.family, *end[:2]) for end in (ours.getpeername(), ours.getsockname())
        ]
        with open(f"/proc/net/tcp{'6' * (ours.family == socket.AF_INET6)}") as table:
            for _, *ends, state, _, _, _, user, _, inode in (line.split()[:10] for line in table):
                # A socket that its process has closed is listed as root's.
                if ends == wanted and state == _ESTABLISHED and inode != "0":
                    return int(user)
    return None


def _duplicate(fd: int) -> socket.socket:
    """The number may be some file's by now."""
    copy = os.dup(fd)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _listed(family: int, host: str, port: int) -> str:
    """As the kernel writes an address: in words of this machine's byte order."""
    words = memoryview(socket.inet_pton(family, host)).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
