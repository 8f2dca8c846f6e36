"""Opens the checkpoints of other tools. No code from a file runs here. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ckptfast.errors import CheckpointError, UnsupportedFormatError
from ckptfast.format.sniff import CutOffArchiveError, identify
from ckptfast.reading.foreign import dcp, hub, safetensors, torchfile
from ckptfast.reading.foreign.base import ForeignCheckpoint, parsing
from ckptfast.reading.foreign.torchfile import scan_members
from ckptfast.reading.foreign.translation import translate
from ckptfast.reading.trainer_folders import find_listed
from ckptfast.runtime.garbage import gc_paused
from ckptfast.storage.base import Location, ReadHandle


def open_foreign(kind: str, handle: ReadHandle, location: Location | None) -> ForeignCheckpoint:
    """Open a file that ``identify`` has named. The checkpoint owns the handle.

    Pickled objects become inert nodes, which only ``build`` unpickles, and only if it is allowed.
    """
    with _opening(handle.name) as checkpoint:
        checkpoint.handles[handle] = handle.version()
        _read_file(checkpoint, kind, handle, location)
        if location is not None:
            _find_listed_hashes(checkpoint, [location, *checkpoint.locations])
    return checkpoint


def open_foreign_folder(location: Location, names: list[str]) -> ForeignCheckpoint | None:
    """Open a Hugging Face or ``torch.distributed.checkpoint`` folder, if this is one."""
    with _opening(str(location)) as checkpoint:
        found = _read_folder(checkpoint, location, names)
        _find_listed_hashes(checkpoint, checkpoint.locations)
    return checkpoint if found else None


def _find_listed_hashes(checkpoint: ForeignCheckpoint, files: list[Location]) -> None:
    """Note the hashes that a Trainer's folder lists for these files, to check before a read.

    ``files`` are the locations of the checkpoint's handles, in order.
    """
    if files and checkpoint.format != "dcp":
        found = find_listed(files)
        pairs = zip(checkpoint.handles, found, strict=False)
        checkpoint.hashed_files = {handle.name: file for handle, file in pairs if file}
        checkpoint.checksummed |= all(found)


def open_incomplete(location: Location) -> ForeignCheckpoint | None:
    """Open what is left of a foreign checkpoint that is cut off or lacks a shard, if it is one."""
    try:
        with _opening(str(location), complete=False) as checkpoint:
            if location.kind() == "folder":
                _read_folder(checkpoint, location, location.children())
            else:
                handle = checkpoint.open_file(location)
                try:
                    _read_file(checkpoint, identify(handle), handle, location)
                except CutOffArchiveError as error:
                    checkpoint.incomplete.append(error)
                    _read_torch(checkpoint, handle, cut_off=True)
    except CheckpointError:
        return None
    if not checkpoint.incomplete:
        checkpoint.close()
        return None
    return checkpoint


@contextmanager
def _opening(name: str, complete: bool = True) -> Iterator[ForeignCheckpoint]:
    """Yield an empty checkpoint to fill in, and close it on failure.

    With ``complete``, a checkpoint that turns out to be cut off or to lack a file raises.
    """
    checkpoint = ForeignCheckpoint(name)
    try:
        with gc_paused():
            yield checkpoint
        if complete and checkpoint.incomplete:
            raise checkpoint.incomplete[0]
    except BaseException:
        checkpoint.close()
        raise


def _read_file(
    checkpoint: ForeignCheckpoint, kind: str, handle: ReadHandle, location: Location | None
) -> None:
    """Fill in the checkpoint from one file, of the ``kind`` that ``identify`` gave."""
    if kind == "torch":
        _read_torch(checkpoint, handle)
    elif kind == "safetensors":
        safetensors.read_safetensors(checkpoint, handle)
    elif kind == "safetensors-index":
        hub.read_index(checkpoint, handle, location and location.parent)
    else:
        raise UnsupportedFormatError(
            f"{handle.name} is a ckptfast checkpoint under another tool's file name. Give the "
            "path of the file itself, not of its folder."
        )


def _read_torch(checkpoint: ForeignCheckpoint, handle: ReadHandle, cut_off: bool = False) -> None:
    """Fill in the checkpoint from a ``torch.save`` file. If ``cut_off``, scan for its members."""
    checkpoint.format = "torch"
    checkpoint.checksummed = True
    with parsing(handle.name):
        parsed = torchfile.parse(handle, list(scan_members(handle)) if cut_off else None)
        torchfile.record_checksums(checkpoint, handle, parsed)
        translate(checkpoint, parsed.value, parsed.pickle_size)


def _read_folder(checkpoint: ForeignCheckpoint, folder: Location, names: list[str]) -> bool:
    """Fill in the checkpoint from a DCP or Hugging Face folder. Return false if it is neither."""
    if metadata := dcp.find_metadata(folder, names):
        dcp.read_dcp(checkpoint, metadata)
    elif weights := hub.find_weights(folder, names):
        handle = checkpoint.open_file(weights)
        _read_file(checkpoint, identify(handle), handle, weights)
    else:
        dcp.refuse_pieces(folder, names)
        hub.refuse_unlisted(folder, names)
        return False
    return True
