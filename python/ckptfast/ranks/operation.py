"""One public call, such as a save or a resume, and what all of its steps share."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from ckptfast.arguments import flag
from ckptfast.errors import CoordinationError, logger, warn
from ckptfast.ranks.communicator import Communicator, SingleProcess
from ckptfast.ranks.group_state import CallNumber
from ckptfast.ranks.store_communicator import StoreCommunicator
from ckptfast.runtime.progress import Progress
from ckptfast.runtime.waiting import TIMEOUT, check_timeout

_REPORT_SECONDS = 30.0
"""The longest that a rank which has failed waits to tell the others."""

_running: ContextVar[tuple[Operation, Communicator | None] | None] = ContextVar(
    "operation", default=None
)


class Operation:
    """The ranks, timeout, progress, heartbeat and deferred warnings of one public call.

    Make one for each call, and hand it to all the steps of that call. Its communicators then count
    as one call, so a rank that leaves early with an error is still in step at the next call.

    Args:
        group: The process group whose ranks all make the call, or ``None`` for this process alone.
        name: What to call it when an invalid ``timeout`` or ``progress`` is raised on all ranks.
        warnings: The list that ``warn_later`` appends to, if the caller will issue them.
    """

    def __init__(
        self,
        group: Any | None = None,
        timeout: float = TIMEOUT,
        progress: Progress = None,
        *,
        name: str = "save",
        warnings: list[str] | None = None,
    ) -> None:
        self.group, self.timeout, self.warnings = group, _REPORT_SECONDS, warnings
        self._number, self.began = CallNumber(), time.perf_counter()
        with self.failing_together(name):
            self.timeout = check_timeout(timeout)
            self.progress = progress if callable(progress) else flag("progress", progress)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else int(self.group.rank())

    @property
    def world_size(self) -> int:
        return 1 if self.group is None else int(self.group.size())

    def communicator(self, purpose: str, subject: str = "") -> Communicator:
        """Open a communicator that the caller closes, perhaps on another thread."""
        if self.group is None:
            return SingleProcess()
        return StoreCommunicator(self.group, purpose, self.timeout, subject, self._number)

    @contextmanager
    def meet(self, purpose: str, subject: str = "") -> Iterator[Communicator]:
        """Open a communicator for a block. An error that leaves it is raised on every rank."""
        with self.communicator(purpose, subject) as comm, self.running(comm):
            yield comm
            with self.failing_together(purpose):  # Ctrl-C now is news for the next communicator.
                comm.close()

    @contextmanager
    def running(self, comm: Communicator | None = None) -> Iterator[None]:
        """Direct this thread's ``warn_later`` to this call, and its ``heartbeat`` to ``comm``."""
        token = _running.set((self, comm))
        try:
            yield
        finally:
            _running.reset(token)

    @contextmanager
    def failing_together(self, purpose: str) -> Iterator[None]:
        """Pass on an error to the other ranks, which are about to open their next communicator."""
        try:
            yield
        except BaseException as error:
            if self.group is not None:
                timeout = min(self.timeout, _REPORT_SECONDS)
                with suppress(TypeError, CoordinationError):  # The group itself is the fault.
                    StoreCommunicator(self.group, purpose, timeout, "", self._number).close(error)
            raise


def current_operation() -> Operation:
    """Return the call that this thread is working for, or else a new one of this process alone."""
    running = _running.get()
    return Operation() if running is None else running[0]


def heartbeat() -> None:
    """Tell any ranks that wait for this thread that it makes progress. Raises if one has failed."""
    if (running := _running.get()) is not None and running[1] is not None:
        running[1].heartbeat()


def warn_later(message: str) -> None:
    """Log a warning now, and leave it for the training thread, where the user's filters apply."""
    logger.warning("%s", message)
    if (waiting := current_operation().warnings) is None:
        warn(message)
    else:
        waiting.append(message)
