"""Notices that the machine was suspended, which stops the monotonic clock but not the calendar."""

from __future__ import annotations

import time

# A calendar that is merely corrected moves by less.
MIN_JUMP_S = 1.0


class Suspension:
    def __init__(self) -> None:
        self._offset_s = time.time() - time.monotonic()

    def has_happened(self) -> bool:
        """Since the last call."""
        before, self._offset_s = self._offset_s, time.time() - time.monotonic()
        return self._offset_s > before + MIN_JUMP_S
