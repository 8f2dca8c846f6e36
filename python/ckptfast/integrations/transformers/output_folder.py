"""Commits, rotates and checks the ``checkpoint-N`` folders in a ``Trainer``'s output folder."""

from __future__ import annotations

import errno
import fnmatch
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from transformers import trainer_utils

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    corrupt,
    warn,
)
from ckptfast.pipeline.reader import ReadQueue
from ckptfast.ranks.communicator import Communicator
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.native import check_chunks
from ckptfast.reading.opening import with_checkpoint
from ckptfast.reading.sharded import ShardedCheckpoint
from ckptfast.reading.trainer_folders import (
    LIST_NAME,
    PLACEHOLDER,
    PROGRESS_NAME,
    STATE_NAME,
    Listed,
    check_files,
    describe,
    encode_list,
    read_list,
    step_of,
)
from ckptfast.reading.verify import verify
from ckptfast.runtime.progress import Meter
from ckptfast.storage import locate
from ckptfast.storage.posix import ensure_folder, sync_folder

FileVersions = dict[str, tuple[int, int]]
"""The size of each file and the time of its last change, by its path within a folder."""
# What a checkpoint needs, and the patterns of the names under which Trainer may have saved that.
_NEEDED = {
    STATE_NAME: (STATE_NAME, "optimizer.pt", "optimizer.bin", "optimizer_0", "global_step*"),
    "scheduler.pt": (STATE_NAME, "scheduler.pt", "global_step*"),
    "rng_state.pth": ("rng_state*.pth",),
}


class TrainerFolder:
    """A Trainer's output folder.

    All ranks write into ``staging``; one per node calls the methods.
    """

    def __init__(self, path: str, node: int, timeout: float) -> None:
        self.path = Path(path)
        # Trainer uploads nothing that starts with an underscore, and takes it for no checkpoint.
        self.staging = self.path / f"_ckptfast-saving-{node}"
        self._timeout = timeout
        self._last: tuple[Path, dict[str, Listed], FileVersions] | None = None

    def checkpoints(self) -> list[Path]:
        """Return the ``checkpoint-N`` folders, the highest step first."""
        steps = {p: step_of(p.name) for p in self.path.glob("checkpoint-*") if p.is_dir()}
        return sorted((p for p in steps if steps[p] is not None), key=lambda p: -(steps[p] or 0))

    def clean_staging(self) -> None:
        """Finish a move that was cut short, and delete what else is in the staging folder."""
        for staged in self.staging.glob("checkpoint-*"):
            files = read_list(locate(staged, timeout=self._timeout))
            final = locate(self.path / staged.name, timeout=self._timeout)
            if isinstance(files, dict) and files == read_list(final):
                self._move_files(staged, files)
        for folder in self.staging.glob("*"):
            if folder.name.startswith(("checkpoint-", "deleted-")):
                shutil.rmtree(folder, ignore_errors=True)  # NFS keeps files that are open.
        with suppress(OSError):
            self.staging.rmdir()

    def commit(self, folder: Path, earlier: FileVersions, has_state: bool, meter: Meter) -> int:
        """Sync and checksum this save's files, move them into place, and return their size.

        ``earlier`` describes the files that ``folder`` held before the save.
        """
        names = [
            name
            for name, version in file_versions(folder).items()
            # Another rank may have written its generators' state before ``earlier`` was taken.
            if name != LIST_NAME and (version != earlier.get(name) or name.startswith("rng_state"))
        ]
        final = self.path / folder.name
        if folder == final and PROGRESS_NAME not in names:
            return 0  # An override has skipped the save, or has put the checkpoint elsewhere.
        files = {name: _sync(folder, name, meter) for name in names}
        if not has_state:
            _remove_old_state(folder, ())
        self._publish(folder, files)
        ensure_folder(os.path.realpath(self.path))
        if folder != final:
            try:
                folder.rename(final)
            except OSError:  # The folder exists, or the mount cannot rename one, as with gcsfuse.
                final.mkdir(exist_ok=True)
                sync_folder(str(self.staging))
                sync_folder(str(self.path))
                # Once this list is there, ``clean_staging`` would finish the move.
                locate(final / LIST_NAME, timeout=self._timeout).publish(encode_list(files))
                self._move_files(folder, files)
        sync_folder(str(self.path))
        self._last = final, files, file_versions(final)
        return sum(listed.size for listed in files.values())

    def accept_edits(self) -> None:
        """Update the last checkpoint's checksum list, if a callback has changed its files."""
        if self._last is None:
            return
        (folder, files, before), self._last = self._last, None
        after, meter = file_versions(folder), Meter(self._timeout)
        now = {
            name: listed if after[name] == before[name] else _sync(folder, name, meter)
            for name, listed in files.items()
            if name in after
        }
        if now != files and folder.is_dir():
            self._publish(folder, now)

    def rotate(self, limit: int | None, newest: str, best: str | None) -> None:
        """Delete the oldest checkpoints beyond ``limit``, but never ``newest`` or ``best``.

        It is Trainer's rule, except that the newest is known, where Trainer infers it from times.
        """
        if limit is None or limit <= 0:
            return
        paths = trainer_utils.sort_checkpoints(str(self.path), use_mtime=True)
        names = [name for path in paths if step_of(name := Path(path).name) is not None]
        kept = {newest, best and Path(best).name}
        for name in [name for name in names if name not in kept][: max(0, len(names) - limit)]:
            self.staging.mkdir(exist_ok=True)
            with suppress(OSError):  # Where it can be renamed, it never appears half deleted.
                (self.path / name).rename(self.staging / f"deleted-{name}")
            shutil.rmtree(self.path / name, ignore_errors=True)
        sync_folder(str(self.path))

    def _publish(self, folder: Path, files: dict[str, Listed]) -> None:
        """Sync the subfolders, and then atomically write the folder's checksum list."""
        for below in {(folder / name).parent for name in files} - {folder}:
            sync_folder(str(below))
        locate(folder / LIST_NAME, timeout=self._timeout).publish(encode_list(files))

    def _move_files(self, staged: Path, files: dict[str, Listed]) -> None:
        """Move staged files into an existing checkpoint, keeping its others as Trainer does."""
        final = self.path / staged.name
        _remove_old_state(final, files)
        for name in files:
            if (staged / name).exists():
                (final / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staged / name, final / name)
        for folder in {(final / name).parent for name in files}:
            sync_folder(str(folder))


def file_versions(folder: Path) -> FileVersions:
    """Return the size and change time of each file below a folder, to notice later changes."""
    found = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    return {str(p.relative_to(folder)): (s.st_size, s.st_ctime_ns) for p, s in found.items()}


def _remove_old_state(folder: Path, kept: Collection[str]) -> None:
    """Delete an earlier save's ``optimizer.ckpt``, which a resume would take for this save's."""
    state = folder / STATE_NAME
    for path in state, *state.glob("*"):
        if path.is_file() and str(path.relative_to(folder)) not in kept:
            path.unlink()
    with suppress(OSError):
        state.rmdir()


def _sync(folder: Path, name: str, meter: Meter) -> Listed:
    """Flush a file to disk, and return its size and checksum for the folder's list."""
    listed = describe(locate(folder, timeout=meter.timeout), name, meter)
    with open(folder / name, "rb") as file:
        os.fsync(file.fileno())
    return listed


def first_intact(folders: Sequence[Path], comm: Communicator, checks: bool, timeout: float) -> Path:
    """Return the first folder that all ranks find intact, or raise the first folder's error.

    Every rank checks its share of the shards. Only those with ``checks`` check the other files.
    """
    failures: list[tuple[Path, Exception | None]] = []
    for folder in folders:
        fault = None
        try:
            if checks:
                _check_folder(folder, comm, timeout)
            if (folder / STATE_NAME).is_dir():
                with_checkpoint(folder / STATE_NAME, lambda c: _check_shards(c, comm, timeout))
        except (CheckpointNotFoundError, CorruptCheckpointError) as error:
            fault = error
        if not comm.any(fault is not None):
            for passed, why in failures:
                if why is not None:
                    warn(f"Resuming from {folder}, and not from {passed.name}. {why}")
            return folder
        failures.append((folder, fault))
    if (first := failures[0][1]) is not None:
        raise first
    comm.barrier()  # It raises the error of the rank that found the fault.
    raise AssertionError("no rank reported the fault that it found")


def _check_folder(folder: Path, comm: Communicator, timeout: float) -> None:
    """Raise if a ``checkpoint-N`` lacks a file that a resume needs, or if a file is damaged."""
    if not folder.is_dir():
        raise CheckpointNotFoundError(errno.ENOENT, f"There is no folder {folder}. Check the path.")
    present = [path.name for path in folder.iterdir() if not _is_placeholder(path)]
    for name, patterns in _NEEDED.items():
        if not any(fnmatch.filter(present, pattern) for pattern in patterns):
            raise _missing_file_error(folder, name)
    if {STATE_NAME, "optimizer.pt"} <= set(present) and LIST_NAME not in present:
        raise CheckpointError(
            f"{folder} was saved both by TrainerMixin and by a plain Trainer. Delete the older of "
            f"its {STATE_NAME} and its optimizer.pt."
        )
    with comm.metered(None, "Checking", 0, timeout) as meter:
        problems = list(check_files(locate(folder, timeout=timeout), meter))
    if not problems and (folder / STATE_NAME).is_file():
        report = verify(folder / STATE_NAME, timeout=timeout, progress=lambda *_: comm.heartbeat())
        if not report.ok:
            raise corrupt(f"{report.problems[0]}.", report.problems[0])
    if problems:
        edited = f" If you changed it on purpose, delete {folder / LIST_NAME}."
        raise corrupt(f"{problems[0]}.{edited * (folder / LIST_NAME).exists()}", problems[0])


def _is_placeholder(path: Path) -> bool:
    """Return whether a file is one of the stubs that stand in for Trainer's optimizer files."""
    return path.is_file() and path.stat().st_size == len(PLACEHOLDER)


def _check_shards(checkpoint: Checkpoint, comm: Communicator, timeout: float) -> None:
    """Check this rank's share of the shards. One rank would take too long to read them all."""
    if not isinstance(checkpoint, ShardedCheckpoint):
        return
    with comm.metered(None, "Checking", 0, timeout) as meter:
        for rank in range(comm.rank, checkpoint.summary.world_size, comm.size):
            shard = checkpoint.shard(rank).container
            for problem in check_chunks(shard, ReadQueue(checkpoint.bases), meter).values():
                raise corrupt(f"{problem}.", problem)
            for section in set(shard.section_names()) - {"chunks"}:
                shard.section(section)


def _missing_file_error(folder: Path, name: str) -> CheckpointNotFoundError:
    """Return the error for a checkpoint that cannot be resumed because it lacks ``name``."""
    return CheckpointNotFoundError(
        f"{folder} has no {name}, so training would not continue as it was. It was saved with "
        "save_only_model=True, or is incomplete. Resume from an earlier checkpoint, or start a "
        "new run from these weights with from_pretrained."
    )
