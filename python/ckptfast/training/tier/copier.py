"""The second queue: a thread on each rank that copies local checkpoints to the run's folder.

The threads meet on a group of their own. Each wakes when its ledger has something to copy, which
all ledgers come to have. A rank that wants a copy that is not due *urges* the others in the store.
"""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ckptfast.errors import CheckpointError, CoordinationError, StorageError, corrupt, logger
from ckptfast.format.names import step_name
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation
from ckptfast.ranks.store_client import StoreClient, StoreError
from ckptfast.records import Problem, SaveResult
from ckptfast.runtime.background import enter_background, refuse_in_background
from ckptfast.saving.job import log_save
from ckptfast.storage.base import Location
from ckptfast.storage.failures import CLEANUP_SECONDS
from ckptfast.training.route import DirectRoute
from ckptfast.training.tier.carrying import Earlier
from ckptfast.training.tier.ledger import Held, Ledger
from ckptfast.training.tier.nodes import SideGroup
from ckptfast.training.tier.upload import Shipment

MOST_WAITING = 3
"""Checkpoints that must not be skipped. With so many, the next save waits for a copy."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_LAST_PATIENCE = 30.0
"""How long a job that is failing waits for ranks or storage that do not answer."""


class Copier:
    """Hold ``lock`` to use the ledger. ``landed`` is called on rank 0 after each copy's commit."""

    def __init__(
        self,
        ledger: Ledger,
        local: Location,
        direct: DirectRoute,
        side: SideGroup | None,
        timeout: float,
        landed: Callable[[], None],
    ) -> None:
        self._ledger, self._local, self._direct = ledger, local, direct
        self._side, self._timeout, self._landed = side, timeout, landed
        self.lock = ledger.lock
        self.result: SaveResult | None = None
        self.found_damage = False
        self._thread: threading.Thread | None = None
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._at_end: Callable[[], None] | None = None
        self._link: StoreClient | None = None
        self._urge = self._urge_sent = 0
        self.pinned: Held | None = None
        """During an attempt, the checkpoint that it is about to read."""
        self._meeting_since: float | None = None
        self._failing_since: float | None = None
        self._overdue: CheckpointError | None = None  # Until a copy succeeds after all.
        self._failure: BaseException | None = None  # What no later copy makes good.
        self._earlier: Earlier | None = None
        self._announced: Held | None = None
        self._process = os.getpid()

    def kick(self) -> None:
        with self.lock:
            if self._thread is None and self._ledger.pending() and not self._stopped.is_set():
                self._thread = threading.Thread(
                    target=self._work, name="ckptfast-copy", daemon=True
                )
                try:
                    self._thread.start()
                except RuntimeError:  # The interpreter is exiting, so a wait does the work.
                    self._thread = None
        self._wake.set()

    def stop(self, then: Callable[[], None]) -> None:
        """``then`` is called once no copy is under way. One that is stuck is not waited for."""
        with self.lock:
            self._stopped.set()
            self._wake.set()
            thread, self._at_end = self._thread, then
        if thread is None:
            then()
        else:
            thread.join(CLEANUP_SECONDS)

    def _check_stopped(self, *_: int) -> None:
        if self._stopped.is_set():
            raise CoordinationError("The Checkpointer was closed before its copy was done.")

    def wait_until_idle(self) -> None:
        """As ``drain``, but it ends at a failure, and leaves that to be raised by another call."""
        while os.getpid() == self._process and self._thread is not None:
            if self._failing_since is not None or self._is_idle():
                return
            time.sleep(0.005)

    def _is_idle(self) -> bool:
        with self.lock:
            return not self.pinned and self._ledger.next_to_copy() is None

    def forget_earlier(self) -> None:
        """The next copy takes no base from the last."""
        self._earlier = None

    def check(self) -> None:
        error = self._failure or self._overdue
        self._failure = self._overdue = None
        if error is not None:
            raise error

    def wait_for_room(self, beat: Callable[[], object]) -> None:
        self._wait(lambda: len(self._ledger.wanted()) < MOST_WAITING, beat)

    def drain(self, beat: Callable[[], object] = lambda: None) -> None:
        """Wait for all that is due."""
        self._wait(self._is_idle, beat)

    def flush(self, is_failing: bool = False) -> None:
        """Wait until the last commit is durable. Other failures are left to ``check``."""
        ledger = self._ledger
        with self.lock:
            for newest in ledger.pending()[-1:]:
                self._urge = newest.sequence
        self._wait(
            lambda: not self.pinned and not ledger.pending(), self._hurry if is_failing else None
        )
        for newest in ledger.held[-1:]:
            if newest.damage and newest.result and newest.sequence > ledger.durable:
                self._failure = None
                raise self._cannot_copy(newest)

    def _hurry(self) -> None:
        since = self._failing_since or self._meeting_since
        if since is not None and time.monotonic() - since > _LAST_PATIENCE:
            raise CoordinationError(
                f"The last checkpoint has not reached {self._direct.folder}: a rank or the storage "
                f"does not answer. It stays in {self._local}, and a restart will copy it."
            )

    def _wait(self, is_over: Callable[[], bool], beat: Callable[[], object] | None) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("This copy belongs to the parent process; only it can wait for it.")
        if threading.current_thread() is self._thread:
            refuse_in_background("wait for a copy")
        began = time.monotonic()
        with self.lock:
            if is_over() or self._stopped.is_set():
                return
            self._overdue = None
        self.kick()
        while True:
            with self.lock:
                if is_over():
                    return
                if (error := self._overdue) is not None:
                    self._overdue = None
                    raise error
                is_alone = self._thread is None
            if beat is not None:
                beat()
            if is_alone and self._take_work():
                self._attempt()
            time.sleep(min(0.001 + (time.monotonic() - began) / 20, 0.05))

    def _work(self) -> None:
        enter_background()
        pause = _FIRST_PAUSE
        while True:
            self._wake.clear()
            with self.lock:
                if self._stopped.is_set() or not self._ledger.pending():
                    self._thread, at_end = None, self._at_end
                    break
            if not self._take_work():
                self._wake.wait(None if self._side is None else 0.05 + self._side.size() * 2e-4)
            elif self._attempt():
                pause = _FIRST_PAUSE
            else:
                self._stopped.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE, self._timeout / 4)
        if at_end is not None:
            at_end()

    def _take_work(self) -> bool:
        urge = self._urge  # It counts only once the other ranks can see it too.
        urged = max(urge, self._exchange_urges(urge))
        with self.lock:
            self._ledger.due = max(self._ledger.due, urged)
            self.pinned = self._ledger.next_to_copy()
            return self.pinned is not None

    def _exchange_urges(self, urge: int) -> int:
        if self._side is None:
            return 0
        if self._link is None or self._link.failure:
            self._link = StoreClient(self._side.get_group_store())
            self._link.patience = self._timeout
        with suppress(StoreError):  # The meeting will say so, if one is needed.
            if urge > self._urge_sent:
                self._link.put({"urge": urge})
                self._urge_sent = urge
            return int(max(self._link.peek("urge")[0], default=0))
        return 0

    def _attempt(self) -> bool:
        began = self._meeting_since = time.monotonic()
        try:
            with Operation(self._side, self._timeout).meet("Copying a local checkpoint") as comm:
                self._copy(self._agree(comm), comm)
            self._failing_since = self._overdue = None
        except Exception as error:
            self._direct.failed()
            self._note_failure(error, began)
        finally:
            self.pinned = self._meeting_since = None
        return self._failing_since is None

    def _agree(self, comm: Communicator) -> Held:
        """The choice of the rank that has seen the latest commit."""
        ledger = self._ledger
        with self.lock:
            self.pinned = choice = ledger.next_to_copy() or self.pinned
            assert choice is not None
            own = [ledger.held[-1].sequence, choice.sequence]
        sequence = comm.exchange(own, max)[1]
        self._meeting_since, give_up = None, time.monotonic() + self._timeout
        while time.monotonic() < give_up:
            with self.lock:
                for held in ledger.held:
                    if held.sequence == sequence:
                        self.pinned = held
                        return held
                if ledger.held[-1].sequence > sequence:
                    break  # Later saves have taken its room. The next attempt copies one of them.
            self._check_stopped()
            time.sleep(0.005)
        raise CoordinationError("This rank does not hold the checkpoint that another would copy.")

    def _copy(self, held: Held, comm: Communicator) -> None:
        direct = self._direct
        upload = Shipment(
            held, self._local, direct.folder, comm, self._timeout, self._check_stopped
        )
        result = upload.run(direct.keeper, self._earlier)
        if result is None:
            self._give_up(held)
            return

        def announce(_: list[Any]) -> None:
            assert upload.summary is not None
            self._earlier = Earlier(held.commit.step, upload.summary.bases)
            if self._announced is not held:
                self._announced = held
                log_save(result)
                self._landed()
                try:
                    direct.committed(held.commit, result, has_bases=bool(upload.summary.bases))
                except BaseException as error:  # Such as SystemExit, which would end this thread.
                    logger.error("on_commit failed, and the next call will raise that: %r", error)
                    self._failure = error

        comm.exchange(None, announce)  # So no rank goes on to wait in the next meeting meanwhile.
        with self.lock:
            self._ledger.durable, self.result = held.sequence, result

    def _cannot_copy(self, held: Held) -> CheckpointError:
        place = self._local / step_name(held.commit.step)
        message = f"{place} cannot be copied to {self._direct.folder}: {held.damage}"
        return corrupt(message, Problem(file=str(place), cause=held.damage or ""))

    def _give_up(self, held: Held) -> None:
        """The next save becomes due in its place, and is a full one."""
        self._direct.failed()
        self.found_damage, error = True, self._cannot_copy(held)
        logger.warning("%s", error)
        if held.result is not None and self._ledger.is_wanted(held):
            self._failure = error
        else:
            self._direct.complaints.append(str(error))

    def _note_failure(self, error: Exception, began: float) -> None:
        now, code = time.monotonic(), getattr(error, "errno", None)
        logger.warning("Could not copy to %s, and will try again: %s", self._direct.folder, error)
        has_waited = code == errno.ETIMEDOUT or isinstance(error, CoordinationError)
        self._failing_since = self._failing_since or (began if has_waited else now)
        is_refusal = code == errno.EEXIST or not isinstance(error, CheckpointError)
        if is_refusal or now - self._failing_since >= self._timeout:
            self._failing_since = now
            message = (
                f"The checkpoints in {self._local} cannot be copied to {self._direct.folder}. "
                f"They stay there, and the copy will be tried again. The cause: {error}"
            )
            is_storage = not isinstance(error, CoordinationError)
            overdue = (
                StorageError(code or errno.EIO, message)
                if is_storage
                else CoordinationError(message)
            )
            overdue.__cause__ = error
            self._overdue = overdue
