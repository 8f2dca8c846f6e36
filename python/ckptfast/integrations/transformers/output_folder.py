"""A ``Trainer``'s output folder: how a checkpoint enters it and leaves it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from transformers import trainer_utils

from ckptfast.reading.trainer_folders import (
    LIST_NAME,
    PROGRESS_NAME,
    STATE_NAME,
    Listed,
    describe,
    encode_list,
    read_list,
    step_of,
)
from ckptfast.runtime.progress import Meter
from ckptfast.storage import locate
from ckptfast.storage.posix import ensure_folder, sync_folder

Stamps = dict[str, tuple[int, int]]
"""The size of each file and the time of its last change, by its path within a folder."""


class TrainerFolder:
    """Every rank may write into ``staging``. One process of a node calls the methods."""

    def __init__(self, path: str, node: int, timeout: float) -> None:
        self.path = Path(path)
        # Trainer uploads nothing that starts with an underscore, and takes it for no checkpoint.
        self.staging = self.path / f"_ckptfast-saving-{node}"
        self._timeout = timeout
        self._last: tuple[Path, dict[str, Listed], Stamps] | None = None

    def checkpoints(self) -> list[Path]:
        """The highest step first."""
        steps = {p: step_of(p.name) for p in self.path.glob("checkpoint-*") if p.is_dir()}
        return sorted((p for p in steps if steps[p] is not None), key=lambda p: -(steps[p] or 0))

    def tidy(self) -> None:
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

    def commit(self, folder: Path, earlier: Stamps, has_state: bool, meter: Meter) -> int:
        """Sync and list the files of this save, move them into place, and return their size."""
        names = [
            name
            for name, stamp in stamps(folder).items()
            # Another rank may have written its generators' state before ``earlier`` was taken.
            if name != LIST_NAME and (stamp != earlier.get(name) or name.startswith("rng_state"))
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
                # Once this list is there, ``tidy`` would finish the move.
                locate(final / LIST_NAME, timeout=self._timeout).publish(encode_list(files))
                self._move_files(folder, files)
        sync_folder(str(self.path))
        self._last = final, files, stamps(final)
        return sum(listed.size for listed in files.values())

    def accept_edits(self) -> None:
        """List the last checkpoint's files again, if a callback has rewritten or removed any."""
        if self._last is None:
            return
        (folder, files, before), self._last = self._last, None
        after, meter = stamps(folder), Meter(self._timeout)
        now = {
            name: listed if after[name] == before[name] else _sync(folder, name, meter)
            for name, listed in files.items()
            if name in after
        }
        if now != files and folder.is_dir():
            self._publish(folder, now)

    def rotate(self, limit: int | None, newest: str, best: str | None) -> None:
        """Trainer's rule, except that the newest is known, where Trainer infers it from times."""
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
        for below in {(folder / name).parent for name in files} - {folder}:
            sync_folder(str(below))
        locate(folder / LIST_NAME, timeout=self._timeout).publish(encode_list(files))

    def _move_files(self, staged: Path, files: dict[str, Listed]) -> None:
        """Replace files one at a time and keep all others, as a plain Trainer's save does."""
        final = self.path / staged.name
        _remove_old_state(final, files)
        for name in files:
            if (staged / name).exists():
                (final / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staged / name, final / name)
        for folder in {(final / name).parent for name in files}:
            sync_folder(str(folder))


def stamps(folder: Path) -> Stamps:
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
    """Make a file durable, and return its entry in the list."""
    listed = describe(locate(folder, timeout=meter.timeout), name, meter)
    with open(folder / name, "rb") as file:
        os.fsync(file.fileno())
    return listed
