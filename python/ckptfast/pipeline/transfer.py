"""Drives a native transfer from Python: progress, timeouts, Ctrl-C and errors."""

from __future__ import annotations

import errno
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

import numpy as np

from ckptfast import _native
from ckptfast.errors import CheckpointError, StorageError, logger, option
from ckptfast.format.schema import ChunkTable
from ckptfast.runtime.progress import Meter
from ckptfast.storage.failures import storage_error

HOST = -1
REGION = np.dtype(
    [
        ("address", "u8"),
        ("size", "u8"),
        ("device", "i4"),
        ("element", "u1"),
        ("store", "?"),
        ("strided", "u8"),
    ],
    align=True,
)
TARGET = np.dtype(
    [("address", "u8"), ("size", "u8"), ("row", "u8"), ("skip", "u4"), ("device", "i4")]
)
RECIPE = np.dtype([("first_patch", "u4"), ("patches", "u2"), ("as_stored", "?")], align=True)
PRIOR = np.dtype(
    [
        ("raw_hash", "u8", (2,)),
        ("previous", "u8"),
        ("most", "u4"),
        ("reusable", "?"),
        ("likely_same", "?"),
    ],
    align=True,
)

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0

Native = TypeVar("Native", "_native.Writer", "_native.Reader", "_native.Snapshot", "_native.Hasher")

# The ``close`` of each transfer that has a worker stuck in the kernel or the driver.
_stuck: list[Callable[[float], bool]] = []


class Callback:
    """Lets native workers call ``function(offset, view)``, and keeps what it raises."""

    def __init__(self, function: Callable[[int, memoryview], object]) -> None:
        self._function = function
        self.error: BaseException | None = None
        self.cancelled = False

    def __call__(self, offset: int, view: memoryview) -> bool:
        if self.cancelled:  # The caller may have its file back by now.
            return False
        try:
            self._function(offset, view)
        except BaseException as error:
            self.error = self.error or error
            with suppress(BufferError):  # The traceback must not show memory that is given back.
                view.release()
        return self.error is None


@contextmanager
def translated(action: str, name: str) -> Iterator[None]:
    """Turn what the extension raises into public errors."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise storage_error(error, action, name) from None
    except _native.DeviceError as error:
        raise CheckpointError(
            f"Cannot {action} {name}: {error}. The fault may come from an earlier kernel."
        ) from None


class Transfer(Generic[Native]):
    """Starts the rounds of a native transfer, waits for them, and closes it."""

    def __init__(self, native: Native, action: str, name: str, *callbacks: Callback) -> None:
        self.native: Native = native
        self.name = name
        self.callbacks = list(callbacks)
        self._action = action
        self._seen = 0
        self._is_open = True

    def __enter__(self) -> Transfer[Native]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if getattr(self, "_is_open", False):
            self.close()  # Ctrl-C has skipped the call or cut it short.

    def run(self, start: Callable[[], None], meter: Meter) -> None:
        """Call ``start``, which submits a round of work to the engine, and wait for that round."""
        self.start(start)
        self.wait(meter)

    def start(self, start: Callable[[], None]) -> None:
        """Call a method of the engine, and turn what it raises into public errors."""
        with translated(self._action, self.name):
            start()

    def wait(self, meter: Meter) -> None:
        """Wait for the round, in short steps so that signal handlers run."""
        deadline = time.monotonic() + meter.timeout
        while True:
            done = self._poll()
            moved = self.native.progress() - self._seen
            self._seen += moved
            meter.advance(moved)
            if done:
                return
            if moved:
                deadline = time.monotonic() + meter.timeout
            elif time.monotonic() > deadline:
                raise StorageError(
                    errno.ETIMEDOUT,
                    f"Cannot {self._action} {self.name}: no progress for {meter.timeout:g} s. "
                    "The storage or a GPU has stalled. If it is only slow, raise "
                    f"{option('timeout')}.",
                )

    def _poll(self) -> bool:
        """Wait briefly, and return whether the round has ended. Raise what a callback raised."""
        try:
            with translated(self._action, self.name):
                return self.native.wait(_POLL_SECONDS)
        except _native.CallbackError:
            errors = [callback.error for callback in self.callbacks if callback.error is not None]
            if not errors:
                raise
        raise errors[0]

    def close(self) -> None:
        """Cancel what is left. It does not wait for a worker that is stuck."""
        for callback in self.callbacks:
            callback.cancelled = True
        for close in _stuck.copy():
            try:
                _stuck.remove(close)
            except ValueError:
                continue  # Another thread has taken it.
            if not close(0):
                _stuck.append(close)
        if not self.native.close(_GRACE_SECONDS):
            _stuck.append(self.native.close)
        self.callbacks, self._is_open = [], False


@functools.cache
def log_pin_refused() -> None:
    logger.warning(
        "The system refused to pin host memory, so copies to and from the GPU will be slower."
    )


def first_damaged(stored: memoryview, offset: int, rows: ChunkTable) -> int | None:
    """Return the first row that fails its checksum. ``stored`` is the file from ``offset`` on."""
    sound = _native.count_sound(stored, offset, rows)
    return sound if sound < len(rows) else None
