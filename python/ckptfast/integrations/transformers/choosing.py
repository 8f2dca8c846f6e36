"""Which ``checkpoint-N`` a ``Trainer`` resumes from."""

from __future__ import annotations

import errno
import fnmatch
from collections.abc import Sequence
from pathlib import Path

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
from ckptfast.reading.trainer_folders import LIST_NAME, PLACEHOLDER, STATE_NAME, check_files
from ckptfast.reading.verify import verify
from ckptfast.storage import locate

# What a checkpoint needs, and the patterns of the names under which Trainer may have saved that.
_NEEDED = {
    STATE_NAME: (STATE_NAME, "optimizer.pt", "optimizer.bin", "optimizer_0", "global_step*"),
    "scheduler.pt": (STATE_NAME, "scheduler.pt", "global_step*"),
    "rng_state.pth": ("rng_state*.pth",),
}


def first_whole(folders: Sequence[Path], comm: Communicator, checks: bool, timeout: float) -> Path:
    """The first that every rank with ``checks`` finds whole. If none is, the first one's error."""
    faults: list[tuple[Path, Exception | None]] = []
    for folder in folders:
        fault = None
        try:
            if checks:
                _check(folder, comm, timeout)
            if (folder / STATE_NAME).is_dir():
                with_checkpoint(folder / STATE_NAME, lambda c: _check_shards(c, comm, timeout))
        except (CheckpointNotFoundError, CorruptCheckpointError) as error:
            fault = error
        if not comm.any(fault is not None):
            for passed, why in faults:
                if why is not None:
                    warn(f"Resuming from {folder}, and not from {passed.name}. {why}")
            return folder
        faults.append((folder, fault))
    if (first := faults[0][1]) is not None:
        raise first
    comm.barrier()  # It raises the error of the rank that found the fault.
    raise AssertionError("no rank reported the fault that it found")


def _check(folder: Path, comm: Communicator, timeout: float) -> None:
    if not folder.is_dir():
        raise CheckpointNotFoundError(errno.ENOENT, f"There is no folder {folder}. Check the path.")
    held = [path.name for path in folder.iterdir() if not _is_placeholder(path)]
    for name, patterns in _NEEDED.items():
        if not any(fnmatch.filter(held, pattern) for pattern in patterns):
            raise _lacks(folder, name)
    if {STATE_NAME, "optimizer.pt"} <= set(held) and LIST_NAME not in held:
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


def _lacks(folder: Path, name: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"{folder} has no {name}, so training would not continue as it was. It was saved with "
        "save_only_model=True, or is incomplete. Resume from an earlier checkpoint, or start a "
        "new run from these weights with from_pretrained."
    )
