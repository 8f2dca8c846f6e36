"""Recognises the folders that the adapter for Megatron Core writes.

Megatron reads a checkpoint's common state by itself, as a ``torch.distributed.checkpoint``. So the
folder is a tiny one of those, with the real checkpoint inside. docs/format-sharded.md specifies it.
"""

from __future__ import annotations

from ckptfast.storage.base import Location

STATE_NAME = "state.ckpt"
METADATA_NAME = ".metadata"
# Megatron's own loader takes the text between the underscores for a number, so its error quotes it.
# Without that, its lenient modes would find no tensors, and report success.
MARK = "ckptfast/shard_Load this checkpoint with ckptfast's LoadStrategy_1"


def state_in(folder: Location) -> Location | None:
    """Return the checkpoint inside a folder of the adapter's, or ``None`` for any other folder."""
    metadata = folder / METADATA_NAME
    is_marked = metadata.kind() == "file" and MARK.encode() in metadata.read_bytes()
    return folder / STATE_NAME if is_marked else None
