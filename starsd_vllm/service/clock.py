"""The service's clock.

Shared answers and orders are timed on this clock, so it must not follow the system clock when that
is set. Unlike `time.monotonic`, it keeps running while the machine is suspended, because answers
keep ageing then.

A parameter named `now` in this package is a reading of this clock. `Memory.time` adds the
`unix_offset_s` of start-up to it, which gives the Unix time that messages and files carry. That is
what `protocol/messages.py` calls the replica's clock.
"""

from __future__ import annotations

import time


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def unix_offset_s() -> float:
    """How far the system's Unix time is ahead of this clock, at this moment."""
    return time.time() - now()
