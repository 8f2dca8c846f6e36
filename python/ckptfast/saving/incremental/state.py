"""What one rank remembers of its last save, so that the next can build on it."""

from __future__ import annotations

import mmap
from collections.abc import Hashable, Iterable, Sequence
from contextlib import closing, suppress
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch

from ckptfast.arguments import choice
from ckptfast.errors import CheckpointError, logger, warn
from ckptfast.format import limits
from ckptfast.format.bases import Records
from ckptfast.format.schema import DELTA_CODEC, Base, TensorEntry
from ckptfast.pipeline import resources
from ckptfast.pipeline.staging import advise_huge_pages
from ckptfast.ranks.communicator import Communicator
from ckptfast.reading.opening import open_checkpoint
from ckptfast.reading.sharded import ShardedCheckpoint
from ckptfast.records import KeyPath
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
        """Read the chunk hashes of this rank's shard in ``folder``."""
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


_TRIAL_EVERY = 16
"""A changing piece whose deltas are not known to pay gets a trial once in this many saves."""
_WIPE_ON_FORK = 18  # madvise(2). A DataLoader worker would otherwise pin each page that we rewrite.

Buffers = list[np.ndarray[Any, Any] | None]


class Candidate(NamedTuple):
    """A piece whose dtype and size allow deltas."""

    key: Hashable
    nbytes: int
    is_promising: bool
    """Whether it is of a kind whose deltas usually pay."""
    is_idle: bool
    """Whether the last save found it unchanged."""


class _Copy(NamedTuple):
    """One piece's previous value, as an array at ``offset`` in an anonymous mapping."""

    mapping: mmap.mmap
    offset: int
    array: np.ndarray[Any, Any]


class PreviousValues:
    """Host copies of the values last saved, from which the next save makes its deltas.

    Pages that are never written cost nothing, so a rank pays only for the chunks it stores.
    """

    def __init__(self, longest_chain: int) -> None:
        self._patience = longest_chain
        self._copies: dict[Hashable, _Copy] = {}
        self._pays: dict[Hashable, bool] = {}
        self._idle: dict[Hashable, int] = {}
        self._saves = 0

    def expect_to_pay(self, keys: Iterable[Hashable]) -> None:
        """Record that an earlier job stored these pieces as deltas."""
        self._pays |= dict.fromkeys(keys, True)

    def record_trial(self, key: Hashable, paid: bool) -> None:
        """Record whether a delta of this piece was smaller than storing it whole."""
        self._pays[key] = paid

    def arrange(self, candidates: Sequence[Candidate]) -> tuple[Buffers, list[bool], list[bool]]:
        """Choose the pieces that keep a copy for this save, and allocate or free those copies.

        Return three lists by candidate: its copy, if it has one; whether the copy is filled; and
        whether one that is not is worth filling from storage.
        """
        self._saves += 1
        self._idle = {c.key: self._idle.get(c.key, 0) + 1 for c in candidates if c.is_idle}
        self._pays = {c.key: self._pays[c.key] for c in candidates if c.key in self._pays}
        expected = [self._is_expected_to_pay(candidate) for candidate in candidates]
        wanted = {}
        for number, candidate in enumerate(candidates):
            # A trial takes two saves: one to keep the value, and one to try a delta from it.
            phase = (number + self._saves) % _TRIAL_EVERY
            on_trial = phase == 0 or (phase == 1 and candidate.key in self._copies)
            if expected[number] or (on_trial and not candidate.is_idle):
                wanted[candidate.key] = candidate.nbytes
        for key, copy in list(self._copies.items()):
            if wanted.get(key) != len(copy.array):
                self._drop(key)
        filled = [candidate.key in self._copies for candidate in candidates]
        self._allocate({key: size for key, size in wanted.items() if key not in self._copies})
        copies = (self._copies.get(candidate.key) for candidate in candidates)
        return [copy.array if copy else None for copy in copies], filled, expected

    def clear(self) -> None:
        """Drop the copies, since a failed save may have overwritten some of them."""
        self._copies = {}

    def _is_expected_to_pay(self, candidate: Candidate) -> bool:
        """Return whether a piece's deltas are likely to be smaller than storing it whole."""
        if (pays := self._pays.get(candidate.key)) is None:
            return candidate.is_promising and not candidate.is_idle
        return pays and self._idle.get(candidate.key, 0) < self._patience

    def _drop(self, key: Hashable) -> None:
        """Give the memory of one piece's copy back to the system."""
        mapping, offset, array = self._copies.pop(key)
        mapping.madvise(mmap.MADV_DONTNEED, offset, len(array))

    def _allocate(self, sizes: dict[Hashable, int]) -> None:
        """Allocate as many copies as the memory has room for. The other pieces are stored whole."""
        if not sizes:
            return
        room, offsets, total = resources.snapshot_limit(0), {}, 0
        for key, size in sizes.items():
            if total + size <= room:
                offsets[key], total = total, total + size + -size % mmap.PAGESIZE
        with suppress(OSError):
            mapping = mmap.mmap(-1, total, mmap.MAP_PRIVATE)
            for key, offset in offsets.items():
                array = np.frombuffer(mapping, np.uint8, sizes[key], offset)
                self._copies[key] = _Copy(mapping, offset, array)
            mapping.madvise(_WIPE_ON_FORK)
            advise_huge_pages(torch.frombuffer(mapping, dtype=torch.uint8))
