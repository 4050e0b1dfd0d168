"""Finds the earlier text that a new one goes on from. It keeps only lengths and checksums."""

from __future__ import annotations

import zlib
from collections import OrderedDict
from typing import Generic, TypeVar

MAX_TEXTS = 1024

Value = TypeVar("Value")


class Prefixes(Generic[Value]):
    def __init__(self) -> None:
        self._values: OrderedDict[tuple[int, int], Value] = OrderedDict()

    def put(self, text: bytes | bytearray | memoryview, value: Value) -> None:
        self._values[len(text), zlib.crc32(text)] = value
        if len(self._values) > MAX_TEXTS:
            self._values.popitem(last=False)

    def take_longest(self, text: memoryview) -> Value | None:
        """Remove the longest text that this one begins with, and return its value."""
        found, checksum, start = None, 0, 0
        for size in sorted({size for size, _ in self._values if size <= len(text)}):
            checksum, start = zlib.crc32(text[start:size], checksum), size
            if (size, checksum) in self._values:
                found = size, checksum
        return self._values.pop(found) if found else None
