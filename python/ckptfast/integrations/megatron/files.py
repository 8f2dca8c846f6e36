"""Writes the files that Megatron reads without its strategy, and notes whose it has read."""

from __future__ import annotations

import contextvars
import os
import tempfile
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from ckptfast.errors import (
    CorruptCheckpointError,
    UnsupportedFormatError,
)
from ckptfast.format.names import ROOT_NAME
from ckptfast.reading.megatron_folders import (
    COMMON_SUFFIX,
    MARK,
    METADATA_NAME,
    STATE_NAMES,
    state_in,
    stored_files,
)
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runs.step_folder import remove_checkpoint
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage import locate
from ckptfast.storage.base import Location

COMMON = "common_state/shard_0_1"
_DECOY = "Read these tensors with ckptfast's LoadStrategy, or with ckptfast.load"
_STOCK_DATA = b"__0_0.distcp"

last_read: contextvars.ContextVar[tuple[object, str]] = contextvars.ContextVar(
    "last_read", default=(None, "")
)
"""The strategy of this thread's last load, and the id of the common state that was read since."""


def note_read(save_id: str) -> None:
    """Note whose common state Megatron is unpickling. Stored folders call this, and users do not.

    Megatron reads the common state before it calls the strategy, and does not show it to that.
    """
    last_read.set((last_read.get()[0], save_id))


class _CommonWriter(FileSystemWriter):
    """Lists ``_DECOY`` without its data, or ``load_plain_tensors`` would succeed with none."""

    def __init__(self, folder: str, name: str) -> None:
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self._name = name

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        kept = [result for result in results[0] if result.index.fqn != _DECOY]
        for result in kept:
            result.storage_data.relative_path = self._name
        super().finish(metadata, [kept])


class _SaveId:
    """Stored after the common state. Megatron unpickles and drops it, which notes the id."""

    def __reduce__(self) -> tuple[Any, ...]:
        return note_read, (uuid.uuid4().hex,)


def common_files(common: Any, name: str) -> dict[str, bytes]:
    """Return the file of this name that holds the common state, and then its ``.metadata``."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Said of ``no_dist``.
        state_dict_saver.save(
            {COMMON: [common, _SaveId()], MARK: [None], _DECOY: torch.zeros(1, device="cpu")},
            storage_writer=_CommonWriter(scratch, name),
            planner=DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            no_dist=True,
        )
        [data] = Path(scratch).glob("*" + COMMON_SUFFIX)
        return {name: data.read_bytes(), METADATA_NAME: Path(scratch, METADATA_NAME).read_bytes()}


def _write(folder: Location, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        if Path(name).name != name:
            raise CorruptCheckpointError(f"{folder} names a file outside itself, {name!r}.")
        (folder / name).publish(data)


def switch_to(state: Location, files: dict[str, bytes]) -> None:
    """Put Megatron's files beside a checkpoint durably, and delete the one that it replaces."""
    _write(folder := state.parent, files)
    for name in {*STATE_NAMES} - {state.name}:
        if (folder / name).kind():
            remove_checkpoint(folder / name)
        (folder / (name + COMMON_SUFFIX)).remove()


def repair(folder: str | os.PathLike[str]) -> None:
    """Write Megatron's own files in a folder again, from their copies in its checkpoint."""
    place = locate(folder)
    if (metadata := place / METADATA_NAME).kind() and _STOCK_DATA in metadata.read_bytes():
        raise UnsupportedFormatError(
            f"Megatron's own strategy saved {place} last, so ckptfast has no copies of its files."
        )
    states = [place / name for name in STATE_NAMES]
    whole = [s for s in states if s.kind() == "file" or (s / ROOT_NAME).kind()] or states[:1]
    if (state := state_in(place)) is None or state not in whole:
        state = max(whole, key=lambda each: with_checkpoint(each, lambda c: c.summary.created))
    _write(place, with_checkpoint(state, lambda opened: stored_files(opened, Meter(TIMEOUT))))
