"""One node's local folder. Each rank writes to it, and the node's leader keeps it in order."""

from __future__ import annotations

import dataclasses
import errno
import functools
import os
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from ckptfast.errors import CoordinationError, CorruptCheckpointError, StorageError, log_and_warn
from ckptfast.format.bases import Bases
from ckptfast.format.container import Container, damaged
from ckptfast.format.names import (
    LOCK_NAME,
    NODE_RECORD_NAME,
    ROLLBACK_NAME,
    ROOT_NAME,
    intent_name,
    parse_shard_name,
    shard_name,
    step_of,
)
from ckptfast.format.schema import Summary
from ckptfast.runs.inventory import NodeContents
from ckptfast.runs.local_records import NodeRecord
from ckptfast.runs.rollback import Abandoned
from ckptfast.runs.run_folder import RunFolder
from ckptfast.runs.step_folder import read_root, save_ids_in
from ckptfast.storage.base import Location
from ckptfast.storage.failures import WRITE_FAILURES, clean_up, guarded
from ckptfast.storage.local import LocalLocation
from ckptfast.storage.locks import FileLock
from ckptfast.storage.pages import Pages
from ckptfast.storage.posix import make_private

_TOKEN_PREFIX = ".leader-"
_OTHER_RUN_PREFIX = "left-"
_TEST_LINK_NAME = ".link"
_UNFINISHED_NAME = ".unfinished"


class LocalFolder:
    """A ``RunFolder`` that holds only this node's files of each step, and knows whose they are.

    The rank that locks it is the node's leader. Rank 0 decides which steps it keeps.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self.pages = Pages(path, timeout)
        self.location, self._timeout = self.pages.folder, timeout
        self.folder = RunFolder(self.location, functools.partial(_private_lock, path, timeout))
        self.is_leader = False
        self.record: NodeRecord | None = None
        """Set on the leader, once the folder is known to be this run's."""
        self._steps: set[int] = set()  # Those that may have files here.
        self._abandoned = Abandoned()

    def try_to_lead(self, token: str) -> None:
        """Take the lock if it is free, and then leave ``token`` for the node's other ranks.

        It is the name of an empty file, so that a folder which is full can still be opened.
        """
        with suppress(CoordinationError):
            self.folder.unlock()
            self.folder.lock()
            self.is_leader = True
            self._remove_tokens()
            (self.location / f"{_TOKEN_PREFIX}{token}").publish(b"")

    def leader_token(self) -> str:
        """Return the token that the leader has left in the folder."""
        return "".join(self.location.children_like(_TOKEN_PREFIX)).removeprefix(_TOKEN_PREFIX)

    def _remove_tokens(self) -> None:
        for name in self.location.children_like(_TOKEN_PREFIX):
            (self.location / name).remove()

    def has_hard_links(self) -> bool:
        """Try whether the folder's file system can make hard links."""
        link = self.location / _TEST_LINK_NAME
        link.remove()
        works = link.hard_link(self.location / f"{_TOKEN_PREFIX}{self.leader_token()}")
        link.remove()
        return works

    def read_contents(self) -> NodeContents:
        """List the roots and shards on this node. It reads their manifests, and no tensor."""
        record = NodeRecord.read(self.location)
        self._steps = {step for step in map(step_of, self.location.children()) if step is not None}
        if record is None and self._steps:
            raise StorageError(
                errno.EEXIST,
                f"{self.location} holds checkpoints that no local tier saved, and a local tier "
                "deletes what it no longer needs. Give local= a folder of its own.",
            )
        self._abandoned = Abandoned.read(self.location)
        found = NodeContents(record, sorted(self._steps), [], [], [], [], *self._abandoned.contents)
        for step in found.steps:
            self.location.in_one_trip(functools.partial(self._read_step, step, found))
        return found

    def _read_step(self, step: int, found: NodeContents) -> None:
        """Add the files of one step to ``found``. A shard counts only with all its bases."""
        place = self.folder.place_of(step)
        names, shards = place.children(), defaultdict(list)
        for file in [place] if place.kind() == "file" else [place / name for name in names]:
            try:
                if (shard := parse_shard_name(file.name)) is not None:
                    summary, bases = _read_shard(file, shard[1])
                    if summary.step == step and set(names).issuperset(bases):
                        shards[shard[0].hex()].append(shard[1])
                elif file is place or file.name == ROOT_NAME:
                    root = _read_local_root(file, step)
                    fields = dataclasses.replace(root.summary, metadata={}, bases=()).to_json()
                    found.roots.append(("" if file is place else root.save_id.hex(), fields))
            except (CorruptCheckpointError, StorageError) as error:
                if getattr(error, "errno", errno.EIO) != errno.EIO:
                    raise
                found.problems.append((step, str(error)))
        found.shards.extend(shards.items())
        if shards and (self.location / intent_name(step)).kind() is None:
            found.committed.append(step)

    def claim(self, record: NodeRecord) -> str | None:
        """Make the folder this run's. Returns a warning, if another's steps had to make way."""
        old, warning = NodeRecord.read(self.location), None
        if old and self._steps and not old.is_of(record.run, record.directory, self._timeout):
            # A copy of a run may go on from the original's steps, and the original needs them too.
            warning = self._set_aside(old, also_here=old.run == record.run)
        if old and old.run == record.run:
            record = record._replace(committed=old.committed, rollback=old.rollback)
        else:
            self._write_abandoned(Abandoned())
        self.record = record
        if self.record != old:
            with suppress(*WRITE_FAILURES):  # Each save tries again, and insists on it.
                self.record.write(self.location)
        return warning

    def record_rollback(self, abandoned: Abandoned, sequence: int) -> None:
        """Record what the rollback with this sequence number has abandoned, unless that is here."""
        if self.record is not None and (sequence, abandoned.contents) != (
            self.record.rollback,
            self._abandoned.contents,
        ):
            self._confirm_ownership()
            self._write_abandoned(abandoned)
            (record := self.record._replace(rollback=sequence)).write(self.location)
            self.record = record

    def _write_abandoned(self, abandoned: Abandoned) -> None:
        if abandoned.contents != self._abandoned.contents:
            abandoned.write(self.location)
            self._abandoned = abandoned

    def _set_aside(self, old: NodeRecord, also_here: bool = False) -> str:
        """Put another run's steps into a new subfolder, and return a warning that says so."""
        subfolder = self.location / f"{_OTHER_RUN_PREFIX}{secrets.token_hex(4)}"
        steps = [*_step_names(self.location), *self.location.children_like(ROLLBACK_NAME)]

        def move() -> None:
            old.write(subfolder)
            for step in steps:
                source, target = str(self.location / step), str(subfolder / step)
                if also_here:
                    source = _linked_copy(source, str(subfolder / _UNFINISHED_NAME))
                os.rename(source, target)

        guarded(move, "set aside the steps in", self.location, self._timeout)
        subfolder.sync()
        if not also_here:
            self._steps = set()
        owner = "another run" if old.directory is None else f"an earlier run in {old.directory}"
        return (
            f"{self.location} held checkpoints of {owner}. They are now in {subfolder}, and still "
            "take room. That run takes them back if it restarts here. Otherwise, delete that "
            "folder."
        )

    def recover_steps(self, run: str | None, directory: str | None) -> None:
        """Move back this run's steps, if another has put them into a subfolder.

        ``None`` stands for any run that has no durable folder.
        """

        def is_own(record: NodeRecord) -> bool:
            return bool(record.run) and record.is_of(run or record.run, directory, self._timeout)

        for name in self.location.children_like(_OTHER_RUN_PREFIX):
            if (record := NodeRecord.read(self.location / name)) is None or not is_own(record):
                continue
            if _step_names(self.location):
                present = NodeRecord.read(self.location)
                if present is None or (is_own(present) and present.run != record.run):
                    continue  # What is here has as good a claim.
                if not is_own(present):
                    log_and_warn(self._set_aside(present))
            self._move_back(self.location / name, record)

    def _move_back(self, subfolder: Location, record: NodeRecord) -> None:
        record.write(self.location)

        def move() -> None:
            names = set(_step_names(subfolder)) - set(_step_names(self.location))
            for name in *subfolder.children_like(ROLLBACK_NAME), *names:
                os.rename(str(subfolder / name), str(self.location / name))
            self.location.sync()
            shutil.rmtree(str(subfolder))

        guarded(move, "bring back the steps in", subfolder, self._timeout)

    def _confirm_ownership(self) -> None:
        """Raise unless this run may change the folder. If that was deleted, it is made again."""
        if (record := self.record) is None:
            raise StorageError(errno.EIO, f"{self.location} could not be set up for this run.")

        def check_is_ours() -> None:
            if (found := NodeRecord.read(self.location)) is not None and found.run != record.run:
                raise CoordinationError

        try:
            self.folder.relock_if_lost(check_is_ours)
        except CoordinationError:
            raise StorageError(
                errno.EBUSY, f"Another job has taken over {self.location}."
            ) from None
        except ValueError as error:  # In the middle of a job, the save goes to the directory.
            raise StorageError(errno.EACCES, str(error)) from None
        if (found := NodeRecord.read(self.location)) is None or found.run != record.run:
            record.write(self.location)

    def begin(self, step: int, save_id: str, earlier_steps: Iterable[int]) -> None:
        """Prepare for a save, which may link shards of ``earlier_steps`` into its folder."""
        self.expect(step)
        if save_id:
            names = [name for n in earlier_steps for name in self.folder.place_of(n).children()]
            self.folder.write_intent(step, {save_id, *save_ids_in(names)})

    def expect(self, step: int) -> None:
        """Note that files of a step are about to be written here."""
        self._steps.add(step)

    def finish(self, step: int) -> None:
        """Record that a step is committed, with its replicas."""
        assert self.record is not None
        self.folder.clear_intent(step)
        rows, rollbacks = self._abandoned.contents
        self._write_abandoned(Abandoned((row for row in rows if row.step != step), rollbacks))
        self.pages.drop_spares()  # The save has taken those that it could use.
        if not self.record.committed:
            (record := self.record._replace(committed=True)).write(self.location)
            self.record = record

    def prune(self, saves: Iterable[tuple[int, str | None]]) -> None:
        """Leave in each step only the save whose id is given, and delete it if that is ``None``."""
        self._confirm_ownership()
        for step, save_id in saves:
            if save_id is None:
                self.folder.delete(step)
                self._steps.discard(step)
            elif save_id:
                self._remove_other_saves(step, save_id)
        self.location.sweep()

    def _remove_other_saves(self, step: int, save_id: str) -> None:
        """Delete the files in a step that neither belong to ``save_id`` nor are its bases."""
        place = self.folder.place_of(step)
        shards = {name: shard for name in place.children() if (shard := parse_shard_name(name))}
        needed = set()
        with suppress(CorruptCheckpointError):  # Then it is not known what is needed.
            for name, (own_id, rank) in shards.items():
                if own_id.hex() == save_id:
                    needed |= {name, *_read_shard(place / name, rank)[1]}
            if (root := read_root(place)) is not None and root.save_id.hex() != save_id:
                (place / ROOT_NAME).remove()
            for name in shards.keys() - needed:
                (place / name).remove()
        place.sweep()
        self.folder.clear_intent(step)

    def used_bytes(self) -> int:
        """Return the size of all the files here. One with several hard links counts once."""

        def measure() -> int:
            sizes = {}
            for folder, _, names in os.walk(str(self.location)):
                for name in names:
                    with suppress(FileNotFoundError):
                        status = os.lstat(os.path.join(folder, name))
                        sizes[status.st_ino] = status.st_size
            return sum(sizes.values())

        return guarded(measure, "measure", self.location, self._timeout)

    def close(self, delete_steps: bool = False) -> None:
        """Free the spare pages and release the lock, after deleting this run's steps if asked."""
        try:
            self.pages.close()
            if self.folder.is_lock_intact():
                if delete_steps and self.record is not None:
                    self.prune([(step, None) for step in sorted(self._steps)])
                    self.location.sync()  # A power cut must not bring back steps with no record.
                    (self.location / NODE_RECORD_NAME).remove()
                self.pages.drop_spares()
                self._remove_tokens()
        finally:
            self.folder.unlock()
            self.is_leader = False


@contextmanager
def _private_lock(folder: str, timeout: float) -> Iterator[Callable[[], None]]:
    """Give a folder mode 0700, and hold the kernel's lock on it, which needs no free space."""
    try:
        guarded(lambda: make_private(folder), "set up", folder, timeout)
    except ValueError as error:
        raise ValueError(
            f"Cannot keep the checkpoints in local={folder!r} private: {error}. Give local= a new "
            f"folder of your own, such as '/dev/shm/run-a-{os.geteuid()}'."
        ) from None
    path = os.path.join(folder, LOCK_NAME)
    lock = guarded(lambda: FileLock(path, timeout), "lock", path, timeout, FileLock.release)
    try:
        yield lock.confirm
    finally:
        clean_up(lock.release, timeout)


def _linked_copy(source: str, target: str) -> str:
    """Copy a file or a folder, by hard links if there are any, and return ``target``."""
    if os.path.isdir(source):
        shutil.copytree(source, target, copy_function=_linked_copy)
    elif not LocalLocation(target, None).hard_link(LocalLocation(source, None)):
        shutil.copyfile(source, target)
    return target


def _step_names(folder: Location) -> list[str]:
    return [name for name in folder.children() if step_of(name) is not None]


def _read_shard(file: Location, rank: int) -> tuple[Summary, list[str]]:
    """Return a shard's summary, and the file names of its bases."""
    with closing(file.open()) as handle:
        shard = Container(handle)
        bases = Bases(shard).table["save_id"][1:].tolist()
    return shard.summary, [shard_name(save_id, rank) for save_id in bases]


def _read_local_root(file: Location, step: int) -> Container:
    """Read a root or a single file, and raise unless a local tier saved it as this step."""
    with closing(file.open()) as handle:
        root = Container(handle)
    if root.summary.writer_id is None or root.summary.step != step:
        raise StorageError(
            errno.EEXIST,
            f"{file} was not saved there by a local tier, which would delete it. Move it away.",
        )
    if root.summary.sequence is None:
        raise damaged(root.name, "it has no sequence number")
    return root
