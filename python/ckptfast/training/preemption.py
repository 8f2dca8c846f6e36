"""Turns SIGTERM into a flag."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType


class SigtermFlag:
    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError(
                "save_on_sigterm=True needs the Checkpointer to be created on the main thread, "
                "the only one on which Python can install a signal handler"
            )
        self.raised = False
        self._owner: int | None = os.getpid()
        self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._owner:
            self.raised = True
        else:  # In a forked child, or after remove(), the signal means what it used to.
            signal.signal(number, self._previous)
            signal.raise_signal(number)

    def remove(self) -> None:
        self._owner = None
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
