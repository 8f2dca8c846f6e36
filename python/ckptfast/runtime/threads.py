"""Starts the package's threads, and resets its state in a forked child.

A forked child, such as a ``DataLoader`` worker, inherits its parent's locks and lists, but none of
the threads that would release or empty them. Each module with such state resets it by
``after_fork``.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable


def start_thread(
    name: str, target: Callable[[], object], *, daemon: bool = True
) -> threading.Thread | None:
    """Run ``target`` on a new thread, or return ``None`` if the interpreter can give no thread.

    That happens while it exits, and at the system's limit on threads. The exit waits for a thread
    that is no ``daemon``, so such a thread is also refused once that wait is over.
    """
    if sys.is_finalizing() or (not daemon and in_exit_handler()):
        return None
    thread = threading.Thread(target=target, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def in_exit_handler() -> bool:
    """Return whether the caller runs in an ``atexit`` handler, after the wait for threads."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def after_fork(reset: Callable[[], object]) -> Callable[[], object]:
    """Have ``reset`` called in every child that this process forks. It works as a decorator."""
    os.register_at_fork(after_in_child=reset)
    return reset
