"""One folder of steps, durable or local, as the process that holds its lock changes it."""

from __future__ import annotations

import errno
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from ckptfast.errors import CoordinationError, StorageError
from ckptfast.format.names import LOCK_NAME, intent_name, step_name
from ckptfast.runs.listing import Run, check_is_run, read_run
from ckptfast.runs.step_folder import intent_covers, remove_checkpoint, save_ids_in, write_intent
from ckptfast.storage import locks
from ckptfast.storage.base import Location

Lock = Callable[[], AbstractContextManager[Callable[[], None]]]
"""Holds a folder's lock during a context. It gives a function that raises if the lock is lost."""


class RunFolder:
    """Locks and lists a folder of steps, and brackets each commit and deletion with an intent file.

    An intent file names the saves whose shards the writer is creating or deleting in one step. If
    the writer is killed, it tells that unfinished work from a copy that someone is still making.

    Args:
        lock: Takes the place of the storage's own lock.
    """

    def __init__(self, location: Location, lock: Lock | None = None) -> None:
        self.location = location
        self.intents: dict[int, set[str]] = {}
        """By step, the ids of the saves that its intent file names."""
        self._take_lock = lock or (lambda: _storage_lock(location))
        self._held = ExitStack()
        self._confirm: Callable[[], None] | None = None
        self._lost: str | None = None
        weakref.finalize(self, self._held.close)

    def place_of(self, step: int) -> Location:
        return self.location / step_name(step)

    def read(self) -> Run:
        """List the folder, which needs no lock. One checkpoint in its place is refused."""
        run = read_run(self.location)
        check_is_run(self.location, run.names)
        return run

    @property
    def is_locked(self) -> bool:
        """Whether this process has taken the lock, and has not released it or found it lost."""
        return self._confirm is not None and self._lost is None

    def lock(self, check: Callable[[], None] = lambda: None) -> None:
        """Take the lock and call ``check``. The lock is kept only if that does not raise."""
        with ExitStack() as stack:
            confirm = stack.enter_context(self._take_lock())
            check()
            self._held.push(stack.pop_all())
        self._confirm, self._lost = confirm, None

    def is_lock_intact(self) -> bool:
        """Ask the storage whether the lock is still held. It is lost if the folder is moved."""
        try:
            if self._confirm is not None and self._lost is None:
                self._confirm()
        except CoordinationError as error:
            self._lost = str(error)
            self._held.close()
        return self.is_locked

    def relock_if_lost(self, check: Callable[[], None]) -> str | None:
        """If the lock has been lost, ``lock`` again, and return how it was lost."""
        if self.is_lock_intact():
            return None
        cause = self._lost
        self.lock(check)
        return cause

    def unlock(self) -> None:
        self._confirm = self._lost = None
        self._held.close()

    def write_intent(self, step: int, save_ids: Iterable[str]) -> None:
        """Record that shards of these saves in a step without a root are this writer's."""
        self.intents[step] = {*save_ids, *self.intents.get(step, ())}
        write_intent(self.location, step, self.intents[step])

    def clear_intent(self, step: int) -> None:
        """Delete the intent file of a step, once that is committed or wholly deleted."""
        self.intents.pop(step, None)
        (self.location / intent_name(step)).remove()

    def delete(self, step: int, needed: Container[str] = (), has_root: bool = True) -> bool:
        """Delete a step but for its ``needed`` shards, and return whether all of it is gone.

        Shards that stay keep the intent file, which shows that they are no damaged checkpoint.
        """
        place = self.place_of(step)
        if not (names := place.children()):
            place.remove()
        else:
            self._intend_to_delete(step, names, has_root, needed)
            if remove_checkpoint(place, needed):
                return False
            self.location.sync()  # A power cut must not bring the folder back without its intent.
        self.clear_intent(step)
        return True

    def _intend_to_delete(
        self, step: int, names: list[str], has_root: bool, needed: Container[str]
    ) -> None:
        """Make sure that an intent file covers the shards in ``names``, before the root goes."""
        if not has_root and intent_covers(self.location, step, names):
            self.intents.setdefault(step, save_ids_in(names))
            return
        try:
            self.write_intent(step, save_ids_in(names))
        except StorageError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not is_full or any(name in needed for name in names):
                raise  # But a full disk must not stop the deletion that would free it.


@contextmanager
def _storage_lock(folder: Location) -> Iterator[Callable[[], None]]:
    """Hold the lock that the folder's storage offers, which is a file lock or a lease."""
    with ExitStack() as stack:
        try:
            stack.enter_context((folder / LOCK_NAME).lock())
        except CoordinationError as error:
            raise CoordinationError(
                f"Another Checkpointer is saving to {folder}. Close it, or use another folder. "
                f"Ranks share a folder by saving collectively. ({error})"
            ) from None
        except StorageError:
            if folder.kind() == "file":
                check_is_run(folder, [])
            raise
        yield lambda: locks.confirm(str(folder / LOCK_NAME))
