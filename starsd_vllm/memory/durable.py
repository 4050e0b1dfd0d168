"""Files that only their owner can read, and that a crash or a full disk leaves whole."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def unfinished(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The old file stays until the whole of the new one is on the disk."""
    try:
        with open(unfinished(path), "wb", opener=private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished(path).replace(path)
    finally:
        unfinished(path).unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def set_aside(damaged: Path) -> Path:
    return damaged.rename(f"{damaged}.damaged-{time.time_ns()}")
