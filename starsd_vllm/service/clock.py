"""The service's clock.

Text and orders are timed on it, so it must not follow the wall clock's steps. Unlike
`time.monotonic`, it goes on while the machine is suspended, as text goes on ageing.
"""

from __future__ import annotations

import time


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def unix_offset_s() -> float:
    """How far the wall clock is ahead of this one, at this moment."""
    return time.time() - now()
