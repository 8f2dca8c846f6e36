"""Waiting with a limit: for a flag, for a call that may block, and for many such calls at once.

A thread stuck on a dead mount cannot be interrupted, only left behind. The workers are therefore
daemon threads, and not those of ``concurrent.futures``, which joins them at exit and refuses work
while a background save is still finishing.
"""

from __future__ import annotations

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar, cast

from ckptfast.arguments import seconds
from ckptfast.runtime.threads import after_fork, start_thread

T = TypeVar("T")
U = TypeVar("U")

TIMEOUT = 600.0
"""The default of every ``timeout=``: the seconds without progress after which a call fails."""

# Waits are cut this short because a signal that lands on another thread does not wake them.
SIGNAL_SECONDS = 0.1


class DeadlineExceeded(Exception):
    """The call is still running, and its result will be thrown away."""


def check_timeout(timeout: float) -> float:
    """Validate a user's ``timeout=``, and return it in seconds, capped at what locks can wait."""
    return min(seconds("timeout", timeout), 1e9)  # Longer waits overflow the clocks of locks.


def bounded(timeout: float | None) -> float:
    """Return ``timeout`` as the waits of ``threading`` accept it.

    ``None`` and infinity never end.
    """
    return threading.TIMEOUT_MAX if timeout is None else min(timeout, threading.TIMEOUT_MAX)


class Latch:
    """Like ``threading.Event``, but a waiter holds nothing that ``set`` needs.

    A signal handler may interrupt a wait, and itself wait for the thread that is to call ``set``.
    Only one thread may call ``set``.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for ``set``, and return whether it came within ``timeout``."""
        expiry = time.monotonic() + bounded(timeout)
        while not self.is_set and (left := expiry - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, SIGNAL_SECONDS)):
                self._gate.release()
        return self.is_set


class Future(Generic[T]):
    """The outcome of a call on a worker. ``discard`` gets a result that comes after a timeout."""

    def __init__(self, call: Callable[[], T], discard: Callable[[T], object] | None = None) -> None:
        self._call: Callable[[], T] | None = call
        self._discard = discard
        self._value: T | None = None
        self._error: BaseException | None = None
        self._finished = self._abandoned = False
        self._state = threading.Lock()
        self.ended = Latch()

    def result(self, timeout: float | None, poll: Callable[[], object] | None = None) -> T:
        """Wait for the call, and return its value or raise its error. It may be asked only once.

        After ``timeout`` it raises ``DeadlineExceeded``, and the call is left running. ``poll`` is
        called now and then, and takes the place of the timeout: the wait ends if it raises.
        """
        try:
            while poll is not None and not self.ended.wait(SIGNAL_SECONDS):
                poll()
            if not self.ended.wait(timeout):
                raise DeadlineExceeded
        except BaseException:
            with self._state:
                self._abandoned = True
                finished = self._finished
            if finished:
                start(self._discard_result)
            raise
        value, error = self._value, self._error
        self._value = self._error = None
        if error is None:
            return cast(T, value)
        try:
            raise error
        finally:
            del error  # or this frame and the exception would keep each other alive

    def _run(self) -> None:
        """Make the call on this thread, and keep its value or error."""
        call, self._call = self._call, None
        assert call is not None
        try:
            self._value = call()
        except BaseException as error:
            self._error = error
        with self._state:
            self._finished = True
            abandoned = self._abandoned
        if abandoned:
            self._discard_result()

    def _discard_result(self) -> None:
        """Pass a value that nobody waits for any more to ``discard``, and forget it."""
        if self._error is None and self._discard is not None:
            with suppress(Exception):
                self._discard(cast(T, self._value))
        self._value = self._error = None


_MOST_IDLE = 4  # Calls nest, and each level takes a worker.
# The inboxes of the workers that are kept between calls. Others end with their call.
_idle: list[queue.SimpleQueue[Future[Any]]] = []
after_fork(_idle.clear)


def _worker_loop(inbox: queue.SimpleQueue[Future[Any]]) -> None:
    """Run the calls that come to ``inbox``. After each, end if enough workers are idle."""
    stay = True
    while stay:
        call = inbox.get()
        call._run()
        stay = len(_idle) < _MOST_IDLE
        if stay:
            _idle.append(inbox)
        call.ended.set()  # Only now, so that the caller's next call finds this worker idle.
        del call


def start(function: Callable[[], T], discard: Callable[[T], object] | None = None) -> Future[T]:
    """Begin a call on a worker thread, or make it here if the interpreter has none to give."""
    call = Future(function, discard)
    inbox = None if sys.is_finalizing() else _acquire_worker()
    if inbox is None:
        call._run()
        call.ended.set()
    else:
        inbox.put(call)
    return call


def _acquire_worker() -> queue.SimpleQueue[Future[Any]] | None:
    """Return the inbox of the idle worker or of a new one, or ``None`` if no thread can start."""
    with suppress(IndexError):
        return _idle.pop()
    inbox: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    return inbox if start_thread("ckptfast-io", lambda: _worker_loop(inbox)) else None


def in_parallel(
    function: Callable[[T], U],
    items: Sequence[T],
    on_progress: Callable[[], object] = lambda: None,
    width: int = 16,
    poll: Callable[[], object] = lambda: None,
    stop: Latch | None = None,
) -> list[U]:
    """Map ``function`` over ``items`` on ``width`` threads.

    Each call must keep its own deadline.

    ``on_progress`` is called on this thread, and only while calls keep ending. After a failure no
    further call begins, and those under way end before it is raised.

    For long calls, ``poll`` is called on this thread whether or not any has ended, and ``stop`` is
    set once no result is wanted any more, so that those under way can give up.
    """
    left, results = deque(enumerate(items)), dict[int, U]()
    if width == 1 and stop is None:
        for position, item in left:
            results[position] = function(item)
            on_progress()
        return list(results.values())

    def work() -> None:
        while True:
            try:
                position, item = left.popleft()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except BaseException:
                left.clear()
                raise

    workers: list[Future[None]] = []
    reported = 0
    try:
        workers += (start(work) for _ in range(min(width, len(items))))
        for call in workers:
            while not call.ended.is_set or len(results) > reported:
                call.ended.wait(SIGNAL_SECONDS)
                poll()
                if len(results) > reported:
                    reported = len(results)
                    on_progress()
            call.result(None)
    finally:
        left.clear()
        if stop is not None:
            stop.set()
        for call in workers:
            call.ended.wait()
    return [results[position] for position in range(len(items))]
