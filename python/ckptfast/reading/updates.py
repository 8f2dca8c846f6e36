"""Brings live tensors to the values of a checkpoint, reading only what they do not hold yet."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckptfast.errors import CorruptCheckpointError, problem_of
from ckptfast.format.bases import Bases, Hashes, Records, is_incremental
from ckptfast.format.boxes import Box
from ckptfast.format.container import Container, digest
from ckptfast.format.names import shard_name
from ckptfast.format.schema import ChunkTable, chunk_count
from ckptfast.pipeline import resources
from ckptfast.pipeline.hashing import hash_parts, hash_targets
from ckptfast.pipeline.reader import (
    Damage,
    Fetched,
    ReadContext,
    ReadQueue,
    fetch_stored,
    read_chains,
)
from ckptfast.pipeline.transfer import TARGET
from ckptfast.pipeline.writer import Part
from ckptfast.reading.checkpoint import Checkpoint, Request, damage_error
from ckptfast.reading.fill import read_requests
from ckptfast.reading.formats import open_file
from ckptfast.reading.handles import OPEN_AT_ONCE
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.reading.sharded import ShardedCheckpoint
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import start
from ckptfast.storage.base import Location

_MOST_AHEAD = 256 << 20
"""The bytes of shards that may be fetched before it is known that they are needed."""


class _Wanted(NamedTuple):
    bases: Bases
    rows: ChunkTable
    tags: Any


class _ChangedReads(ReadQueue):
    """It is run twice: first as a rehearsal, which finds out what is wanted."""

    def __init__(self, bases: Mapping[Container, Bases], patch_in_place: bool) -> None:
        super().__init__(bases)
        self.is_dry_run = True
        self.wanted: list[_Wanted] = []
        self.sources: dict[int, list[bytes]] = defaultdict(list)
        """By tag, the raw hashes of the chunks that it is filled from."""
        self.indirect: set[int] = set()
        """The tags of targets that do not hold each of those whole, and as it is stored."""
        self.compared = [np.zeros(0, TARGET)]
        """The pieces of targets that were compared by hash."""
        self._patch_in_place = patch_in_place
        self._plain: dict[Container, Bases] = {}
        self._held: dict[tuple[int, int, int], list[int]] = {}  # By device, address and size.
        self._addresses: dict[tuple[Bases, int, int], int] = {}  # By shard, file and offset.
        self._memory: list[object] = []

    def _has_chains(self, file: Container) -> bool:
        return True

    def _read_chains(
        self, file: Container, pieces: Records, tags: Any, context: ReadContext
    ) -> Damage:
        bases = self._bases.get(file) or self._plain.setdefault(file, Bases(file))
        rows = pieces["row"].astype(np.intp)
        saved, address = bases.chunks()["chunk"][rows], pieces["address"]
        is_scratch = (address >= self.scratch.start) & (address < self.scratch.stop)
        direct = (pieces["size"] == saved["raw_size"]) & ~is_scratch
        held = np.zeros((len(pieces), 2), np.uint64)
        held[direct] = self.hashes(pieces[direct], file.name, context)
        stale = np.flatnonzero(~direct | (held != saved["raw_hash"]).any(axis=1))
        found = bases.chains(rows[stale], held[stale] * self._patch_in_place)
        stored = found.chunks["chunk"]
        if self.is_dry_run:
            self.wanted.append(_Wanted(bases, stored, tags[stale][found.owners]))
            self.compared.append(pieces[direct])
            self.indirect.update(tags[~direct].tolist())
            for tag, raw_hash in zip(tags.tolist(), saved["raw_hash"], strict=True):
                self.sources[tag].append(raw_hash.tobytes())
            damage = [(at, problem_of(error)) for at, error in found.failed.items()]
        else:
            fetched = self._fetched(bases, stored)
            damage = read_chains(bases, pieces[stale], found, context, fetched)
        return [(int(stale[at]), problem) for at, problem in damage]

    def hashes(self, pieces: Records, name: str, context: ReadContext) -> Hashes:
        """Of what the pieces held before any was filled. Each is read once."""
        places = pieces[["device", "address", "size"]].tolist()
        if new := [at for at, place in enumerate(places) if place not in self._held]:
            hashes = hash_targets(pieces[new], name, context.meter, context.in_use)
            self._held.update(zip((places[at] for at in new), hashes.tolist(), strict=True))
        return np.array([self._held[place] for place in places], np.uint64).reshape(-1, 2)

    def fetch(self, wanted: Sequence[_Wanted], meter: Meter) -> Damage:
        """Bring the stored bytes to memory, and check them."""
        damage: Damage = []
        for bases, rows, tags in wanted:
            fetched = fetch_stored(bases, rows, ReadContext({}, meter))
            self._memory.append(fetched.memory)
            addresses = fetched.patches["offset"].tolist()
            self._addresses.update(zip(_places(bases, rows), addresses, strict=True))
            damage += [(int(tags[at]), problem) for at, problem in fetched.damage]
        return damage

    def _fetched(self, bases: Bases, rows: ChunkTable) -> Fetched | None:
        if not self._memory:
            return None
        patches = rows.copy()
        patches["offset"] = [self._addresses[place] for place in _places(bases, rows)]
        return Fetched(patches, self._memory, [])


def _places(bases: Bases, rows: ChunkTable) -> list[tuple[Bases, int, int]]:
    return [(bases, file, offset) for file, offset in rows[["file", "offset"]].tolist()]


class Updater:
    """It serves one set of targets, through many checkpoints.

    A target that holds chunks just as they are stored is compared with them by hash. One that is
    cast, strided or cut differently cannot be. For such a one it remembers the hashes of what it
    was filled from and of what that made it, and reads all of it again when either differs.

    It expects each update to be like the last, so as to wait less for a store. That decides only
    when work is done: what is fetched early is checked like the rest, and no hash is kept.
    """

    def __init__(self) -> None:
        self._filled: dict[Hashable, tuple[bytes, bytes]] = {}
        self._ahead: dict[int, int] = {}  # By rank, the size up to which to fetch a shard whole.
        self._compared: tuple[list[Hashable], Records] = [], np.zeros(0, TARGET)

    def open(self, file: Location, save_ids: Sequence[bytes]) -> Checkpoint:
        """Open a root, and beside it the shards of the ranks that the last update needed."""
        ranks = self._ahead if len(save_ids) == 1 else {}
        names = {shard_name(save_ids[0], rank): most for rank, most in ranks.items()}
        ahead = {
            name: start(functools.partial((file.parent / name).open_ahead, most))
            for name, most in names.items()
        }
        checkpoint = open_file(file.open(), file)
        if isinstance(checkpoint, ShardedCheckpoint):
            checkpoint.ahead = ahead
        return checkpoint

    def dry_run(
        self, checkpoint: Checkpoint, requests: Sequence[Request], meter: Meter, overlap: bool
    ) -> list[int]:
        """The positions of the requests that would change their targets. It changes none.

        What they need is fetched and checked, if the memory has room. Damage raises. If targets
        ``overlap``, filling one may change what another holds, so no delta starts from that.
        """
        assert isinstance(checkpoint, NativeCheckpoint)
        self._checkpoint = checkpoint
        self._reads = reads = _ChangedReads(checkpoint.bases, patch_in_place=not overlap)
        self._extents = functools.cache(lambda *part: list(checkpoint.extents(*part)))
        targets = [_identity(request) for request in requests]
        if targets == self._compared[0]:  # Then the requests own the memory that was compared.
            # The hashing stays on this thread, whose GPU streams it must follow.
            lookup = start(functools.partial(_look_up, self._extents, requests))
            try:
                reads.hashes(self._compared[1], checkpoint.name, ReadContext({}, meter, [requests]))
            finally:
                lookup.ended.wait()
            lookup.result(None)
        if problems := read_requests(checkpoint, self._extents, requests, reads, meter):
            raise damage_error(problems.values())
        self._compared = targets, np.concatenate(reads.compared)
        sources = {tag: digest(b"".join(reads.sources[tag])) for tag in reads.indirect}
        changed = {tag for wanted in reads.wanted for tag in wanted.tags.tolist()}
        known = {tag: self._filled.get(targets[tag], (b"", b"")) for tag in sources}
        alike = [tag for tag, source in sources.items() if known[tag][0] == source]
        contents = _contents([requests[tag] for tag in alike], checkpoint.name, meter)
        changed -= {tag for tag, held in zip(alike, contents, strict=True) if held == known[tag][1]}
        self._filled = {targets[tag]: known[tag] for tag in sources.keys() - changed}
        self._sources = [(requests[tag], sources[tag]) for tag in sources.keys() & changed]

        masks = [np.isin(wanted.tags, list(changed)) for wanted in reads.wanted]
        wanted = [
            _Wanted(bases, rows[mask], tags[mask])
            for (bases, rows, tags), mask in zip(reads.wanted, masks, strict=True)
        ]
        size = sum(int(each.rows["stored_size"].sum(dtype=np.int64)) for each in wanted)
        room = resources.snapshot_limit(0)
        self._ahead = _worth_fetching_early(checkpoint, wanted, min(room // 4, _MOST_AHEAD))
        if size <= room and (damage := reads.fetch(wanted, meter)):
            keys = {tag: checkpoint.tensors[requests[tag].tensor].path for tag, _ in damage}
            raise damage_error({tag: replace(p, key=keys[tag]) for tag, p in damage}.values())
        return sorted(changed)

    def read(self, requests: Sequence[Request], meter: Meter) -> dict[int, Problem]:
        """As ``Checkpoint.try_read``, for the requests that ``dry_run`` has just picked."""
        checkpoint, reads, extents = self._checkpoint, self._reads, self._extents
        del self._checkpoint, self._reads, self._extents
        reads.is_dry_run, reads.scratch = False, range(0)
        problems = read_requests(checkpoint, extents, requests, reads, meter)
        if not problems:
            contents = _contents([request for request, _ in self._sources], checkpoint.name, meter)
            for (request, source), held in zip(self._sources, contents, strict=True):
                self._filled[_identity(request)] = source, held
        return problems


def _look_up(extents: Callable[[int, Box | None], object], requests: Sequence[Request]) -> None:
    with suppress(CorruptCheckpointError):  # It comes again when the tensor is read.
        for request in requests:
            extents(request.tensor, request.box)


def _worth_fetching_early(
    checkpoint: Checkpoint, wanted: Sequence[_Wanted], room: int
) -> dict[int, int]:
    """A shard of changes that was nearly all needed will be again, unless it grows much."""
    shards = checkpoint.open_shards() if isinstance(checkpoint, ShardedCheckpoint) else {}
    needed = Counter[Container]()
    for bases, rows, _ in wanted:
        needed[bases.shard] += int(rows["stored_size"][rows["file"] == 0].sum(dtype=np.int64))
    sizes = {}
    for rank, shard in list(shards.items())[:OPEN_AT_ONCE]:
        most = 2 * shard.source.size
        whole = is_incremental(shard) and needed[shard] >= 0.9 * shard.data_end and most <= room
        sizes[rank] = most if whole else 0
        room -= sizes[rank]
    return sizes


def _identity(request: Request) -> Hashable:
    into = request.into
    return into.device, into.data_ptr(), into.dtype, into.shape, into.stride(), request.offsets


def _contents(requests: Sequence[Request], name: str, meter: Meter) -> list[bytes]:
    """A digest of what each target holds now."""
    if not requests:
        return []
    parts = [Part(request.into.detach(), 0, request.into.nbytes) for request in requests]
    ends = np.cumsum([chunk_count(part.stop) for part in parts])
    return [digest(own.tobytes()) for own in np.split(hash_parts(parts, name, meter), ends[:-1])]
