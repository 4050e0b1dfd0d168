"""How many CPUs this process may keep busy."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

# A quota and its period, in microseconds, under cgroup v2 and v1.
_LIMIT_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def num_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of its node's CPUs, and is stopped whenever it exceeds its limit."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                return max(1, min(count or 1, quota // period))
    return count or 1
