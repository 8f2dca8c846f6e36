"""Recognises and checks the folders that the adapter for Megatron Core writes.

Megatron reads a checkpoint's common state by itself, as a ``torch.distributed.checkpoint``. So the
folder is a tiny one of those, with the real checkpoint inside. docs/reference/format/collective.md
specifies it.
"""

from __future__ import annotations

from ckptfast.format import walk
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import Location, ReplacedError

# A save takes the name that is not in use. Replacing the metadata then switches to it in one step.
STATE_NAMES = ("state.ckpt", "state-2.ckpt")
COMMON_SUFFIX = ".distcp"
METADATA_NAME = ".metadata"
# Megatron's own loader takes the text between the underscores for a number, so its error quotes it.
# Without that, its lenient modes would find no tensors, and report success.
MARK = "ckptfast/shard_Load this checkpoint with ckptfast's LoadStrategy_1"


def state_in(folder: Location) -> Location | None:
    """Return the checkpoint inside a folder of the adapter's, or ``None`` for any other folder."""
    metadata = folder / METADATA_NAME
    data = metadata.read_bytes() if metadata.kind() == "file" else b""
    first, second = STATE_NAMES
    name = second if (second + COMMON_SUFFIX).encode() in data else first
    return folder / name if MARK.encode() in data else None


def stored_files(checkpoint: Checkpoint, meter: Meter) -> dict[str, bytes]:
    """Return by name the checkpoint's copies of the files that Megatron reads itself."""
    # These import torch, which the verification of other checkpoints does not need.
    from ckptfast.reading.fill import CPU, new_tensor, requests_for
    from ckptfast.tree.build import build

    with checkpoint.parsing():
        node = walk.find(checkpoint.tree, ("files",))
        tensors = {id_: new_tensor(checkpoint, id_, CPU) for id_ in walk.tensor_ids(node)}
        checkpoint.read(requests_for(tensors), meter)
        return dict(build(node, tensors.__getitem__, allow_pickle=False))


def compare_files(state: Location, files: dict[str, bytes]) -> list[Problem]:
    """Return a problem for each of these files that is not the same beside the checkpoint."""
    folder = state.parent
    remedy = f"ckptfast.integrations.megatron.repair({str(folder)!r}) writes it again"
    problems = [
        Problem(file=str(file), cause=f"it is missing or damaged; {remedy}")
        for name, data in files.items()
        if (file := folder / name).kind() != "file" or file.read_bytes() != data
    ]
    if problems and state_in(folder) != state:
        raise ReplacedError(f"Another job saved over {folder} while it was being read.")
    return problems


def check_files(folder: Location, opened: Checkpoint, meter: Meter) -> list[Problem]:
    """Compare Megatron's files with their copies, if ``opened`` is the checkpoint in its folder."""
    for state in (folder / name for name in STATE_NAMES):
        if opened.name == str(state):
            return compare_files(state, stored_files(opened, meter))
    return []
