"""Recognises the folders that the adapter for Megatron Core writes.

Megatron reads a checkpoint's common state by itself, as a ``torch.distributed.checkpoint``. So the
folder is a tiny one of those, with the real checkpoint inside. docs/reference/format/collective.md
specifies it.
"""

from __future__ import annotations

from contextvars import ContextVar

from ckptfast.storage.base import Location

# A save takes the name that is not in use. Replacing the metadata then switches to it in one step.
STATE_NAMES = ("state.ckpt", "state-2.ckpt")
COMMON_SUFFIX = ".distcp"
METADATA_NAME = ".metadata"
# Megatron's own loader takes the text between the underscores for a number, so its error quotes it.
# Without that, its lenient modes would find no tensors, and report success.
MARK = "ckptfast/shard_Load this checkpoint with ckptfast's LoadStrategy_1"

last_read: ContextVar[str | None] = ContextVar("last_read", default=None)
"""The id of the save whose common state this thread has read last."""


def note_read(save_id: str) -> None:
    """Note whose common state is being unpickled. Stored folders call this by its name."""
    last_read.set(save_id)


def state_in(folder: Location) -> Location | None:
    """Return the checkpoint inside a folder of the adapter's, or ``None`` for any other folder."""
    metadata = folder / METADATA_NAME
    data = metadata.read_bytes() if metadata.kind() == "file" else b""
    first, second = STATE_NAMES
    name = second if (second + COMMON_SUFFIX).encode() in data else first
    return folder / name if MARK.encode() in data else None
