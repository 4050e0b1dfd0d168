"""An idle engine makes no calls, but it must still hear of erasures, and carry them out."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable

from starsd_vllm.errors import without_text

logger = logging.getLogger(__name__)

IDLE_S = 0.5
BUSY_S = 0.002

# A child must not inherit an owner that a keeper's thread has left half changed.
_tending = threading.RLock()
os.register_at_fork(
    before=_tending.acquire, after_in_parent=_tending.release, after_in_child=_tending.release
)


class Keeper:
    """Its owner enters it for each call. While the owner is idle, a thread calls `tend`.

    `tend` is a method of the owner, or None for no thread. It returns whether it has more to do.
    The thread ends with the owner.
    """

    def __init__(self, tend: Callable[[], object] | None) -> None:
        self._tend = tend and weakref.WeakMethod(tend)
        self._lock = threading.RLock()
        self._was_used = False
        self._thread: threading.Thread | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        self._was_used = True
        if self._tend and not (self._thread and self._thread.is_alive()):  # none survives a fork
            self._thread = threading.Thread(target=self._run, name="starsd-keeper", daemon=True)
            self._thread.start()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._tend = None

    def _run(self) -> None:
        is_busy = False
        while self._tend and self._tend():
            time.sleep(BUSY_S if is_busy else IDLE_S)
            was_used = self._was_used
            self._was_used = False
            is_busy = not was_used and self._tend_if_free()

    def _tend_if_free(self) -> bool:
        with _tending:
            if not self._lock.acquire(blocking=False):
                return False
            try:
                tend = self._tend and self._tend()
                return bool(tend and tend())
            except Exception as error:
                logger.error("Output is unaffected, but upkeep failed with %s", without_text(error))
                return False
            finally:
                self._lock.release()
