"""One node's local folder. Each rank writes to it, and its leader keeps it in order."""

from __future__ import annotations

import errno
import os
import shutil
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from ckptfast.errors import (
    CoordinationError,
    CorruptCheckpointError,
    StorageError,
    log_and_warn,
)
from ckptfast.format.bases import Bases
from ckptfast.format.container import Container, damaged, digest
from ckptfast.format.names import (
    LOCK_NAME,
    NODE_RECORD_NAME,
    ROOT_NAME,
    intent_name,
    parse_shard_name,
    shard_name,
    step_name,
    step_of,
)
from ckptfast.format.schema import Summary
from ckptfast.runs.intents import save_ids_in, write_intent
from ckptfast.runs.local_records import NodeRecord
from ckptfast.runs.step_folder import read_root, remove_checkpoint
from ckptfast.storage.base import Location
from ckptfast.storage.failures import WRITE_FAILURES, clean_up, guarded
from ckptfast.storage.locks import FileLock
from ckptfast.storage.pages import Pages
from ckptfast.storage.posix import make_private
from ckptfast.training.tier.ledger import Held

_TOKEN_PREFIX = ".leader-"
_ASIDE_PREFIX = "left-"
_LINK_NAME = ".link"


class Shelf:
    def __init__(self, path: str, timeout: float) -> None:
        self.pages = Pages(path, timeout)
        self.folder, self._timeout = self.pages.folder, timeout
        self.note: NodeRecord | None = None
        """Set on the leader, once the folder is known to be this run's."""
        self._lock: FileLock | None = None
        self._unlock = ExitStack()
        weakref.finalize(self, self._unlock.close)
        self._steps: set[int] = set()  # Those that may have files here.
        self._untidy: set[int] = set()  # Those that may also have files of another save.

    @property
    def is_leader(self) -> bool:
        return self._lock is not None

    def try_to_lead(self, token: str) -> None:
        """Take the lock if it is free, and then leave ``token`` for the node's other ranks.

        It is the name of an empty file, so that a folder which is full can still be opened.
        """
        with suppress(CoordinationError):
            self._take_lock()
            self._drop_tokens()
            (self.folder / f"{_TOKEN_PREFIX}{token}").publish(b"")

    def _drop_tokens(self) -> None:
        for name in self.folder.children_like(_TOKEN_PREFIX):
            (self.folder / name).remove()

    def _take_lock(self) -> None:
        path, timeout = str(self.folder / LOCK_NAME), self._timeout
        self._unlock.close()
        try:
            guarded(lambda: make_private(str(self.folder)), "set up", self.folder, timeout)
        except ValueError as error:
            raise ValueError(
                f"Cannot keep the checkpoints in local={str(self.folder)!r} private: {error}. Give "
                f"local= a new folder of your own, such as '/dev/shm/run-a-{os.geteuid()}'."
            ) from None
        self._lock = guarded(
            lambda: FileLock(path, timeout), "lock", path, timeout, FileLock.release
        )
        self._unlock.callback(clean_up, self._lock.release, timeout)

    def token(self) -> str:
        return "".join(self.folder.children_like(_TOKEN_PREFIX)).removeprefix(_TOKEN_PREFIX)

    def has_links(self) -> bool:
        link = self.folder / _LINK_NAME
        link.remove()
        works = link.hard_link(self.folder / f"{_TOKEN_PREFIX}{self.token()}")
        link.remove()
        return works

    def inventory(self) -> dict[str, Any]:
        """What is here, for ``census.take``. It reads manifests, and no tensor."""
        note = NodeRecord.read(self.folder)
        self._steps = {
            step for name in self.folder.children() if (step := step_of(name)) is not None
        }
        self._untidy = set(self._steps)
        if note is None and self._steps:
            raise StorageError(
                errno.EEXIST,
                f"{self.folder} holds checkpoints that no local tier saved, and a local tier "
                "deletes what it no longer needs. Give local= a folder of its own.",
            )
        found: dict[str, Any] = {"note": note, "roots": [], "shards": [], "problems": []}
        found["finished"] = []  # The steps with shards whose writers have seen them committed.
        for step in sorted(self._steps):
            self._list_step(step, found)
        return found

    def _list_step(self, step: int, found: dict[str, Any]) -> None:
        place = self.folder / step_name(step)
        names, shards = place.children(), defaultdict(list)
        files = [place] if place.kind() == "file" else [place / name for name in names]
        for file in files:
            shard = parse_shard_name(file.name)
            try:
                if shard is not None:
                    summary, needs = _needs(file, shard[1])
                    if summary.step == step and set(names).issuperset(needs):
                        shards[shard[0].hex()].append(shard[1])
                elif file is place or file.name == ROOT_NAME:
                    found["roots"].append(_describe(file, step, is_single=file is place))
            except (CorruptCheckpointError, StorageError) as error:
                if getattr(error, "errno", errno.EIO) != errno.EIO:
                    raise
                found["problems"].append([step, str(error)])
        found["shards"] += shards.items()
        if shards and (self.folder / intent_name(step)).kind() is None:
            found["finished"].append(step)

    def claim(self, note: NodeRecord) -> str | None:
        """Make the folder this run's. Returns a warning, if another's steps had to make way."""
        old, warning = NodeRecord.read(self.folder), None
        if old is not None and old.run != note.run and self._steps:
            warning = self._set_aside(old)
        self.note = note._replace(committed=bool(old and old.run == note.run and old.committed))
        if self.note != old:
            with suppress(*WRITE_FAILURES):  # Before each save, ``confirm`` insists on it.
                self.note.write(self.folder)
        return warning

    def _set_aside(self, old: NodeRecord) -> str:
        aside = (
            self.folder / f"{_ASIDE_PREFIX}{digest((old.directory or old.run).encode()).hex()[:8]}"
        )
        names = _steps_in(self.folder)

        def move() -> None:
            if NodeRecord.read(aside) not in (None, old):
                shutil.rmtree(str(aside))  # A still earlier run in the same directory.
            old.write(aside)
            for name in names:
                os.rename(str(self.folder / name), str(aside / name))

        guarded(move, "set aside the steps in", self.folder, self._timeout)
        aside.sync()
        self._steps, self._untidy = set(), set()
        owner = "another run" if old.directory is None else f"an earlier run in {old.directory}"
        return (
            f"{self.folder} held checkpoints of {owner}. They are now in {aside}, and still take "
            "room. That run takes them back if it restarts here. Otherwise, delete that folder."
        )

    def bring_back(self, run: str | None) -> None:
        """Undo another run's setting aside of this one. ``None`` is a run with no directory."""
        for name in self.folder.children_like(_ASIDE_PREFIX):
            note = NodeRecord.read(self.folder / name)
            if note and note.run and (note.run == run if run else note.directory is None):
                self._bring_back(self.folder / name, note)

    def _bring_back(self, aside: Location, note: NodeRecord) -> None:
        present = NodeRecord.read(self.folder)
        if _steps_in(self.folder) and (present is None or present.run != note.run):
            if present is None or present.directory == note.directory:
                return  # What is here has as good a claim.
            log_and_warn(self._set_aside(present))
        note.write(self.folder)

        def move() -> None:
            for name in set(_steps_in(aside)) - set(_steps_in(self.folder)):
                os.rename(str(aside / name), str(self.folder / name))
            self.folder.sync()
            shutil.rmtree(str(aside))

        guarded(move, "bring back the steps in", aside, self._timeout)

    def confirm(self) -> None:
        """Raise unless this run may change the folder. If that was deleted, it is made again."""
        if self._lock is None or self.note is None:
            raise StorageError(errno.EIO, f"{self.folder} could not be set up for this run.")
        try:
            self._lock.confirm()
        except CoordinationError:
            self._lock_again(self.note)
        if (found := NodeRecord.read(self.folder)) is None or found.run != self.note.run:
            self.note.write(self.folder)

    def begin(self, step: int, save_id: str, builds_on: Sequence[Held]) -> None:
        self.expect(step)
        if save_id:
            places = [self.folder / step_name(held.commit.step) for held in builds_on]
            names = [name for place in places for name in place.children()]
            write_intent(self.folder, step, {save_id, *save_ids_in(names)})

    def _lock_again(self, note: NodeRecord) -> None:
        try:
            self._take_lock()
            if (found := NodeRecord.read(self.folder)) is not None and found.run != note.run:
                self._unlock.close()
                raise CoordinationError
        except CoordinationError:
            raise StorageError(errno.EBUSY, f"Another job has taken over {self.folder}.") from None
        except ValueError as error:  # In the middle of a job, the save goes to the directory.
            raise StorageError(errno.EACCES, str(error)) from None

    def expect(self, step: int) -> None:
        self._steps.add(step)
        self._untidy.add(step)

    def committed(self, step: int) -> None:
        assert self.note is not None
        (self.folder / intent_name(step)).remove()
        self.pages.drop_spares()  # The save has taken those that it could use.
        if not self.note.committed:
            (note := self.note._replace(committed=True)).write(self.folder)
            self.note = note

    def keep_only(self, kept: Iterable[Held]) -> None:
        by_step = {held.commit.step: held for held in kept}
        for step in sorted(self._steps - by_step.keys()):
            place = self.folder / step_name(step)
            if names := place.children():
                with suppress(*WRITE_FAILURES):  # A full disk must not stop what would free it.
                    write_intent(self.folder, step, save_ids_in(names))
            remove_checkpoint(place)
            (self.folder / intent_name(step)).remove()
            self._steps.remove(step)
        for step in self._untidy & self._steps:
            self._sweep(by_step[step])
        self._untidy.clear()
        self.folder.sweep()

    def _sweep(self, held: Held) -> None:
        """Delete what other saves of this step have left in its folder."""
        if not held.save_id:
            return
        place = self.folder / step_name(held.commit.step)
        shards = {name: shard for name in place.children() if (shard := parse_shard_name(name))}
        needed = set()
        with suppress(CorruptCheckpointError):  # Then it is not known what is needed.
            for name, (save_id, rank) in shards.items():
                if save_id.hex() == held.save_id:
                    needed |= {name, *_needs(place / name, rank)[1]}
            if (root := read_root(place)) is not None and root.save_id.hex() != held.save_id:
                (place / ROOT_NAME).remove()
            for name in shards.keys() - needed:
                (place / name).remove()
        place.sweep()
        (self.folder / intent_name(held.commit.step)).remove()

    def used_bytes(self) -> int:
        def measure() -> int:
            sizes = {}
            for folder, _, names in os.walk(str(self.folder)):
                for name in names:
                    with suppress(FileNotFoundError):
                        status = os.lstat(os.path.join(folder, name))
                        sizes[status.st_ino] = status.st_size
            return sum(sizes.values())

        return guarded(measure, "measure", self.folder, self._timeout)

    def release(self, empty: bool) -> None:
        """With ``empty``, this run's steps are deleted too."""
        try:
            self.pages.close()
            if self._lock is not None:
                with suppress(CoordinationError):  # The folder has been deleted.
                    self._lock.confirm()
                    self._clear(empty)
        finally:
            self._unlock.close()
            self._lock = None

    def _clear(self, empty: bool) -> None:
        if empty and self.note is not None:
            self.keep_only([])
            self.folder.sync()  # A power cut must not bring back steps without their note.
            (self.folder / NODE_RECORD_NAME).remove()
        self.pages.drop_spares()
        self._drop_tokens()


def _steps_in(folder: Location) -> list[str]:
    return [name for name in folder.children() if step_of(name) is not None]


def _needs(file: Location, rank: int) -> tuple[Summary, list[str]]:
    """A shard's summary, and the names of its bases."""
    with closing(file.open()) as handle:
        shard = Container(handle)
        bases = Bases(shard).table["save_id"][1:].tolist()
    return shard.summary, [shard_name(save_id, rank) for save_id in bases]


def _describe(file: Location, step: int, is_single: bool) -> list[Any]:
    with closing(file.open()) as handle:
        root = Container(handle)
    summary = root.summary
    if summary.writer_id is None or summary.step != step:
        raise StorageError(
            errno.EEXIST,
            f"{file} was not saved there by a local tier, which would delete it. Move it away.",
        )
    if summary.sequence is None:
        raise damaged(root.name, "it has no sequence number")
    fields: dict[str, Any] = summary.to_json() | {"metadata": {}, "bases": []}
    return ["" if is_single else root.save_id.hex(), fields]
