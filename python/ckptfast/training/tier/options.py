"""The arguments of a ``Checkpointer`` that set up its local tier."""

from __future__ import annotations

import os
from typing import NamedTuple

from ckptfast.arguments import whole_number
from ckptfast.storage import locate
from ckptfast.storage.local import LocalLocation


class TierOptions(NamedTuple):
    path: str
    durable_every: int
    copies: int

    @staticmethod
    def of(
        local: str | os.PathLike[str] | None, durable_every: int, copies: int, has_directory: bool
    ) -> TierOptions | None:
        durable_every = whole_number("durable_every", durable_every, 1)
        copies = whole_number("local_copies", copies, 1)
        if local is None:
            if durable_every != 1 or copies != 1:
                raise ValueError(
                    "durable_every and local_copies need local=, a folder on this node"
                )
            return None
        if not isinstance(folder := locate(local), LocalLocation):
            raise ValueError(f"local must be a folder on this node, not the URL {folder}")
        if durable_every != 1 and not has_directory:
            raise ValueError("durable_every needs a directory to copy the checkpoints to")
        return TierOptions(str(folder), durable_every, copies)
