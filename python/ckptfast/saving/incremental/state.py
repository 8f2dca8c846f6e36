"""What one rank remembers of its last save, so that the next can build on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Literal, NamedTuple, get_args

import numpy as np

from ckptfast.arguments import choice
from ckptfast.errors import CheckpointError, logger, warn
from ckptfast.format import limits
from ckptfast.format.bases import Records
from ckptfast.format.schema import DELTA_CODEC, Base, TensorEntry
from ckptfast.ranks.communicator import Communicator
from ckptfast.reading.opening import open_checkpoint
from ckptfast.reading.sharded import ShardedCheckpoint
from ckptfast.records import KeyPath
from ckptfast.saving.incremental.previous import PreviousValues
from ckptfast.saving.shards import LocalShards
from ckptfast.storage.base import Location

Incremental = Literal["reuse", "delta"]

PieceKey = tuple[KeyPath, int, int, str]
"""A tensor's path, how many tensors before it have that path, the origin of one of its boxes, and
its dtype, on which it depends whether the same bytes are finite.

It only says where to look for a chunk's past. What is found there counts by its hash alone.
"""

_LONGEST_BY_DEFAULT = 20

UNKNOWN, SAME, CHANGED = range(3)
KNOWN_CHUNK = np.dtype(
    [
        ("raw_hash", "u8", (2,)),
        ("raw_size", "u4"),  # 0 if nothing is known.
        ("flags", "u1"),
        ("row", "i4"),  # In this rank's last shard, or -1 if another rank stored the chunk.
        ("last_time", "u1"),  # How it compared with the save before.
        ("unread", "?"),  # An earlier job stored it, and the resume may not have read it.
    ]
)


def unknown_chunks(count: int) -> Records:
    """Return ``KNOWN_CHUNK`` records for chunks of which nothing is known."""
    chunks = np.zeros(count, KNOWN_CHUNK)
    chunks["row"] = -1
    return chunks


class LastShard(NamedTuple):
    """The shard that this rank last wrote or resumed from."""

    folder: Location
    step: int
    rank: int
    save_id: bytes
    digest: bytes
    bases: tuple[Base, ...]


def piece_keys(entries: Sequence[TensorEntry], pieces: Iterable[tuple[int, int]]) -> list[PieceKey]:
    """Return the key of each piece, given as a tensor id and the origin of its box."""
    seen: dict[KeyPath, int] = {}
    nth = []
    for entry in entries:
        seen[entry.path] = count = seen.get(entry.path, -1) + 1
        nth.append(count)
    return [(entries[n].path, nth[n], origin, entries[n].dtype) for n, origin in pieces]


class IncrementalState:
    """The chunk hashes, the shard and the previous values of one rank's last save.

    All of it is a hint: each save checks the files and the hashes before it relies on them.
    """

    def __init__(self, longest_chain: int | None) -> None:
        self.longest_chain = longest_chain or _LONGEST_BY_DEFAULT
        self.keeps_restores_quick = longest_chain is None
        self.reset()

    @staticmethod
    def of(mode: Incremental | bool | None, full_every: int | None) -> IncrementalState | None:
        """Check the options of a ``Checkpointer``. Return ``None`` if its saves are all full."""
        aliases: dict[object, Incremental | None] = {True: "reuse", False: None, "none": None}
        mode = choice("incremental", mode, (*get_args(Incremental), None), aliases)
        if full_every is not None and full_every > limits.CHAIN:
            raise ValueError(f"full_every must be at most {limits.CHAIN}, not {full_every}")
        if full_every is not None and mode != "delta":
            warn("full_every has no effect without incremental='delta'.")
        return None if mode is None else IncrementalState(full_every if mode == "delta" else 1)

    def reset(self) -> None:
        """Make the next save a full one."""
        self.last: LastShard | None = None
        self.keys: list[PieceKey] = []
        self.first_rows = np.zeros(1, np.intp)
        """Where the piece with each key begins in ``chunks``, and then where the last ends."""
        self.chunks = np.zeros(0, KNOWN_CHUNK)
        self.shards: LocalShards | None = None
        self.slots = np.zeros(0, np.intp)
        """For each of those pieces, the number by which all ranks know its tensor, or -1."""
        self.previous = PreviousValues(self.longest_chain)

    def check(self, step: int, comm: Communicator) -> None:
        """Start afresh unless rank 0 builds on the same save, and ``step`` is not before it."""
        own = None if self.last is None else self.last.save_id.hex()
        theirs = comm.broadcast(own)
        if self.last is not None and (own != theirs or step < self.last.step):
            self.reset()

    def adopt(self, folder: Location, step: int, rank: int, timeout: float) -> None:
        """Build on a checkpoint that has been restored, if it has a shard of this rank."""
        self.reset()
        try:
            self._adopt(folder, step, rank, timeout)
        except CheckpointError as error:
            logger.info("The next save will be a full one: %s", error)

    def _adopt(self, folder: Location, step: int, rank: int, timeout: float) -> None:
        with closing(open_checkpoint(folder, timeout=timeout)) as checkpoint:
            if not isinstance(checkpoint, ShardedCheckpoint):
                return
            if rank >= checkpoint.summary.world_size:
                return
            shard = checkpoint.shard(rank)
            file = shard.container
            with file.parsing():
                extents, rows = shard.extents(), file.chunks()
                keys = piece_keys(shard.entries, [(e.tensor, e.origin) for e in extents])
        counts: dict[PieceKey, int] = {}
        for key, extent in zip(keys, extents, strict=True):
            counts[key] = max(counts.get(key, 0), extent.first + extent.chunks)
        first_rows = np.cumsum([0, *counts.values()])
        starts = dict(zip(counts, first_rows.tolist(), strict=False))
        chunks = unknown_chunks(first_rows[-1])
        chunks["unread"] = True
        paid = []
        for key, extent in zip(keys, extents, strict=True):
            own = rows[extent.row :][: extent.chunks]
            into = chunks[starts[key] + extent.first :][: extent.chunks]
            for field in "raw_hash", "raw_size", "flags":
                into[field] = own[field]
            into["row"] = range(extent.row, extent.row + extent.chunks)
            if file.base_count:
                into["last_time"] = np.where(own["file"], SAME, CHANGED)
                paid += [key] * bool((own["codec"] == DELTA_CODEC).any())
        self.previous.expect_to_pay(paid)
        self.keys, self.first_rows, self.chunks = list(counts), first_rows, chunks
        bases = checkpoint.summary.bases
        self.last = LastShard(folder, step, rank, file.save_id, file.digest, bases)
