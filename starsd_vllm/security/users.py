"""Finds which user of this machine is at the other end of a connection, on Linux.

A service without keys uses this to tell its own user from the others, who are its *guests*. Each
guest counts as a separate tenant.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")  # Linux's `struct ucred`: a process, its user and its group
_ESTABLISHED = "01"  # a connection's state in /proc/net/tcp
# A guest's name as a tenant begins with this. No name of a tenant with a key has a space.
_GUEST = "user "


def guest(user: int | None) -> str:
    """The tenant's name for a guest with this user id."""
    return f"{_GUEST}{'unknown' if user is None else user}"


def is_guest(tenant: str) -> bool:
    return tenant.startswith(_GUEST)


def peer_user(fd: int) -> int | None:
    """The user id at the other end of a Unix socket, or of a TCP connection over loopback.

    Return None if it cannot be found, as when the connection has closed.
    """
    with contextlib.suppress(OSError), _duplicate(fd) as ours:
        if ours.family == socket.AF_UNIX:
            data = ours.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            _, user, _ = _CREDENTIALS.unpack(data)
            return int(user)
        return _tcp_peer_user(ours)
    return None


def _tcp_peer_user(ours: socket.socket) -> int | None:
    """Find the peer's socket in the kernel's table. Its two ends are the reverse of ours."""
    peers_end = _as_listed(ours.family, *ours.getpeername()[:2])
    our_end = _as_listed(ours.family, *ours.getsockname()[:2])
    with open("/proc/net/tcp6" if ours.family == socket.AF_INET6 else "/proc/net/tcp") as table:
        for line in table:
            _, local, remote, state, _, _, _, user, _, inode = line.split()[:10]
            # A socket that its process has closed has no inode, and is listed as root's.
            is_open = state == _ESTABLISHED and inode != "0"
            if is_open and local == peers_end and remote == our_end:
                return int(user)
    return None


def _duplicate(fd: int) -> socket.socket:
    """A socket on a copy of the descriptor. Raises OSError if a file has that number by now."""
    copy = os.dup(fd)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _as_listed(family: int, host: str, port: int) -> str:
    """An address as /proc/net/tcp has it: in hex, as 32-bit words in this machine's byte order."""
    words = memoryview(socket.inet_pton(family, host)).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
