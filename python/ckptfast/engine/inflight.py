"""The work that this process has in the background: its order, and its failures."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Callable

from ckptfast import _native
from ckptfast.storage.base import Location

_log = logging.getLogger("ckptfast")


class Task:
    """Runs on a thread of its own once the task before it has ended. Exit waits for that thread."""

    def __init__(self, call: Callable[[], object], target: Location | None) -> None:
        self.target = target
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self._call: Callable[[], object] | None = call
        self._process = os.getpid()
        with _lock:
            earlier = _running[-1].ended if _running else None
            thread = threading.Thread(
                target=self._run, args=(earlier,), name="ckptfast-save", daemon=False
            )
            _running.append(self)
            try:
                thread.start()
            except RuntimeError:  # The interpreter is exiting, or there are too many threads.
                started = False
            else:
                started = True
        if not started:
            self._run(earlier)

    def _run(self, earlier: threading.Event | None) -> None:
        if earlier is not None:
            earlier.wait()
        _this_thread.in_task = True
        try:
            if self._call is not None:
                self._call()
        except BaseException as error:
            self.error = error
            _uncollected.append(self)
            _log.error("A background save failed: %s", error)
        finally:
            _this_thread.in_task = False
            self._call = None
            with _lock:
                _running.remove(self)
            self.ended.set()

    def collect(self, timeout: float | None = None) -> None:
        """Wait for the task and raise its failure, which then counts as reported."""
        if self._process != os.getpid() and not self.ended.is_set():
            raise RuntimeError("This save belongs to the parent process; only it can wait for it.")
        if not self.ended.wait(timeout):
            raise TimeoutError(f"The save is still running after {timeout:g} s.")
        if self.error is not None:
            with _lock:
                if self in _uncollected:
                    _uncollected.remove(self)
            raise self.error


_lock = threading.RLock()
_running: list[Task] = []
_uncollected: list[Task] = []
_this_thread = threading.local()


def run_in_background(call: Callable[[], None]) -> None:
    """Queue a call behind the save in flight. Its failure is reported as a save's would be."""
    Task(call, None)


def wait_for_saves(reading: Location | None = None) -> None:
    """Wait for all background work, or for saves to what is being read; raise a new failure."""
    if getattr(_this_thread, "in_task", False):
        return  # Everything before this task has ended.
    for task in _running.copy():
        if _concerns(task, reading):
            task.ended.wait()
    for task in _uncollected.copy():
        if _concerns(task, reading):
            task.collect()


def _concerns(task: Task, reading: Location | None) -> bool:
    if reading is None or task.target is None:
        return reading is None
    written, read = task.target.identity + "/", reading.identity + "/"
    return written.startswith(read) or read.startswith(written)


@atexit.register
def _report_at_exit() -> None:
    for task in _running.copy():  # One that another exit handler started.
        task.ended.wait()
    for task in _uncollected:
        _log.error("Exiting with status 1, because a background save failed.", exc_info=task.error)
    if _uncollected:
        _native.fail_at_exit()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _running.clear()
    _uncollected.clear()


os.register_at_fork(after_in_child=_forget_in_child)
