"""Calls that may block in the kernel, made on another thread so that the caller can give up.

A thread stuck on a dead mount cannot be interrupted, only left behind. The workers are therefore
daemon threads, and not those of ``concurrent.futures``, which joins them at exit and refuses work
while a background save is still finishing.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")

# Waits are cut this short because a signal that lands on another thread does not wake them.
SIGNAL_SECONDS = 0.1


class DeadlineExceeded(Exception):
    """The call is still running, and its result will be thrown away."""


def bounded(timeout: float | None) -> float:
    """``timeout`` as the waits of ``threading`` accept it. ``None`` and infinity never end."""
    return threading.TIMEOUT_MAX if timeout is None else min(timeout, threading.TIMEOUT_MAX)


class Task(Generic[T]):
    """One call on a worker. ``discard`` receives a result that comes after its caller has left."""

    def __init__(self, call: Callable[[], T], discard: Callable[[T], object] | None = None) -> None:
        self._call: Callable[[], T] | None = call
        self._discard = discard
        self._value: T | None = None
        self._error: BaseException | None = None
        self._finished = self._abandoned = False
        self._state = threading.Lock()
        self._running = threading.Lock()
        self._running.acquire()

    def wait(self, timeout: float | None) -> bool:
        """Whether the call ended within ``timeout``."""
        expiry = time.monotonic() + bounded(timeout)
        while not self._finished and (left := expiry - time.monotonic()) > 0:
            if self._running.acquire(timeout=min(left, SIGNAL_SECONDS)):
                self._running.release()
        return self._finished

    def result(self, timeout: float | None) -> T:
        """The call's value or exception, once; ``DeadlineExceeded`` if it takes too long."""
        try:
            if not self.wait(timeout):
                raise DeadlineExceeded
        except BaseException:
            with self._state:
                self._abandoned = True
                finished = self._finished
            if finished:
                start(self._drop)
            raise
        value, error = self._value, self._error
        self._value = self._error = None
        if error is None:
            return cast(T, value)
        try:
            raise error
        finally:
            del error  # or this frame and the exception would keep each other alive

    def _run(self) -> bool:
        """Make the call. Returns whether its caller may still want the result."""
        call, self._call = self._call, None
        assert call is not None
        try:
            self._value = call()
        except BaseException as error:
            self._error = error
        with self._state:
            self._finished = True
            return not self._abandoned

    def _drop(self) -> None:
        if self._error is None and self._discard is not None:
            with suppress(Exception):
                self._discard(cast(T, self._value))
        self._value = self._error = None


# The inbox of the one worker that is kept between calls. Others end with their task.
_idle: list[queue.SimpleQueue[Task[Any]]] = []


def _work(inbox: queue.SimpleQueue[Task[Any]]) -> None:
    stay = True
    while stay:
        task = inbox.get()
        if not task._run():
            task._drop()
        stay = not _idle
        if stay:
            _idle.append(inbox)
        task._running.release()  # after the offer, so that the caller's next call finds this worker
        del task


def start(call: Callable[[], T], discard: Callable[[T], object] | None = None) -> Task[T]:
    """Begin ``call`` on a worker, or make it here if the interpreter has no thread to give."""
    task = Task(call, discard)
    inbox = None if sys.is_finalizing() else _worker()
    if inbox is None:
        task._run()
    else:
        inbox.put(task)
    return task


def _worker() -> queue.SimpleQueue[Task[Any]] | None:
    with suppress(IndexError):
        return _idle.pop()
    inbox: queue.SimpleQueue[Task[Any]] = queue.SimpleQueue()
    try:
        threading.Thread(target=_work, args=(inbox,), name="ckptfast-io", daemon=True).start()
    except RuntimeError:  # Python 3.12 after the main thread has ended, or the thread limit
        return None
    return inbox


os.register_at_fork(after_in_child=_idle.clear)
