"""A one-way flag that threads can wait for."""

from __future__ import annotations

import threading
import time

from ckptfast.deadline import SIGNAL_SECONDS, bounded


class Latch:
    """Like ``threading.Event``, but a waiter holds nothing that ``set`` needs.

    A signal handler may interrupt a wait, and itself wait for the thread that is to call ``set``.
    Only one thread may call ``set``.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._closed = threading.Lock()
        self._closed.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._closed.release()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it was set within ``timeout``."""
        expiry = time.monotonic() + bounded(timeout)
        while not self.is_set and (left := expiry - time.monotonic()) > 0:
            if self._closed.acquire(timeout=min(left, SIGNAL_SECONDS)):
                self._closed.release()
        return self.is_set
