"""Brings live tensors to the values of a checkpoint, reading only what they do not hold yet."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckptfast.errors import CorruptCheckpointError, problem_of
from ckptfast.format.bases import Bases, Hashes, Records, is_incremental
from ckptfast.format.boxes import Box
from ckptfast.format.container import Container, digest
from ckptfast.format.names import shard_name
from ckptfast.format.nodes import Node
from ckptfast.format.schema import ChunkTable, chunk_count
from ckptfast.pipeline.hashing import hash_parts, hash_targets
from ckptfast.pipeline.reader import Damage, ReadContext, read_chains
from ckptfast.pipeline.table import Part
from ckptfast.pipeline.transfer import HOST, TARGET
from ckptfast.reading.checkpoint import Checkpoint, Request, WholeRequests, damage_error
from ckptfast.reading.downloads import Download, DownloadReads
from ckptfast.reading.fill import read_requests
from ckptfast.reading.formats import open_file
from ckptfast.reading.handles import OPEN_AT_ONCE
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.reading.sharded import ShardedCheckpoint
from ckptfast.records import KeyPath, Problem
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import start
from ckptfast.storage.base import Location

_MAX_PREFETCH = 256 << 20
"""The bytes of shards that may be fetched before it is known that they are needed."""

Read = Callable[[Sequence[Request], Meter], dict[int, Problem]]
"""A function that fills requests as ``Checkpoint.try_read`` does."""


class _NeededChunks(NamedTuple):
    """The stored chunks that one shard's targets need, and the tag of the target for each."""

    bases: Bases
    rows: ChunkTable
    tags: Any


class _ChangedReads(DownloadReads):
    """A read queue that skips the chunks which its targets already hold, judged by hash.

    It is run twice. The dry run only records which stored chunks are needed, and the second run
    applies them.
    """

    def __init__(self, download: Download, patch_in_place: bool) -> None:
        super().__init__(download)
        self.is_dry_run = True
        self.needed: list[_NeededChunks] = []
        self.sources: dict[int, list[bytes]] = defaultdict(list)
        """By tag, the raw hashes of the chunks that it is filled from."""
        self.indirect: set[int] = set()
        """The tags of the targets that hold those chunks cut, cast or rearranged."""
        self.compared = [np.zeros(0, TARGET)]
        """The pieces of targets that were compared by hash."""
        self._patch_in_place = patch_in_place
        self._target_hashes: dict[tuple[int, int, int], list[int]] = {}
        """By device, address and size."""

    def _read_chains(
        self, file: Container, pieces: Records, tags: Any, context: ReadContext
    ) -> Damage:
        """Find the pieces that differ from the checkpoint, and record or fill only those."""
        bases = self._download.bases(file)
        rows = pieces["row"].astype(np.intp)
        saved, address = bases.chunks()["chunk"][rows], pieces["address"]
        is_scratch = (address >= self.scratch.start) & (address < self.scratch.stop)
        is_scratch |= pieces["device"] < HOST  # C++ casts or scatters these.
        direct = (pieces["size"] == saved["raw_size"]) & ~is_scratch
        current = np.zeros((len(pieces), 2), np.uint64)
        current[direct] = self.target_hashes(pieces[direct], file.name, context)
        stale = np.flatnonzero(~direct | (current != saved["raw_hash"]).any(axis=1))
        found = bases.chains(rows[stale], current[stale] * self._patch_in_place)
        stored = found.chunks["chunk"]
        if self.is_dry_run:
            self.needed.append(_NeededChunks(bases, stored, tags[stale][found.owners]))
            self.compared.append(pieces[direct])
            self.indirect.update(tags[~direct].tolist())
            for tag, raw_hash in zip(tags.tolist(), saved["raw_hash"], strict=True):
                self.sources[tag].append(raw_hash.tobytes())
            damage = [(at, problem_of(error)) for at, error in found.failed.items()]
        else:
            fetched = self._download.chunks(bases, stored)
            damage = read_chains(bases, pieces[stale], found, context, fetched)
        return [(int(stale[at]), problem) for at, problem in damage]

    def target_hashes(self, pieces: Records, name: str, context: ReadContext) -> Hashes:
        """Return the hash of what each piece held before any was filled. Each is hashed once."""
        places = pieces[["device", "address", "size"]].tolist()
        if new := [at for at, place in enumerate(places) if place not in self._target_hashes]:
            hashes = hash_targets(pieces[new], name, context.meter, context.in_use)
            self._target_hashes.update(
                zip((places[at] for at in new), hashes.tolist(), strict=True)
            )
        return np.array([self._target_hashes[place] for place in places], np.uint64).reshape(-1, 2)


class Updater:
    """Updates one set of live tensors from one checkpoint after another, reading only changes.

    A target that holds chunks just as they are stored is compared with them by hash. One that is
    cast, strided or cut differently cannot be. For such a target it remembers the hashes of the
    chunks it was filled from and of the result, and reads all of it again when either differs.

    It expects each update to be like the last, so as to wait less for a store. That decides only
    when work is done: what is fetched early is checked like the rest, and no hash is kept.
    """

    def __init__(self) -> None:
        self._filled: dict[Hashable, tuple[bytes, bytes]] = {}
        self._prefetch_sizes: dict[int, int] = {}
        """By rank, the size up to which to fetch a shard whole."""
        self._compared: tuple[list[Hashable], Records] = [], np.zeros(0, TARGET)
        self.base_checksums: dict[KeyPath, Node] = {}
        """Those of the left-out weights that an earlier update has compared with the targets."""

    def open(self, file: Location, save_ids: Sequence[bytes]) -> Checkpoint:
        """Open a checkpoint's root, and start to open the shards that the last update needed.

        ``save_ids`` are the saves that have shards in the folder. Shards are opened early only if
        there is exactly one.
        """
        ranks = self._prefetch_sizes if len(save_ids) == 1 else {}
        names = {shard_name(save_ids[0], rank): most for rank, most in ranks.items()}
        prefetched = {
            name: start(functools.partial((file.parent / name).open_ahead, most))
            for name, most in names.items()
        }
        checkpoint = open_file(file.open(), file)
        if isinstance(checkpoint, ShardedCheckpoint):
            checkpoint.prefetched = prefetched
        return checkpoint

    def dry_run(
        self, download: Download, requests: Sequence[Request], meter: Meter, overlap: bool
    ) -> tuple[list[int], Read]:
        """Find the requests that would change their targets, changing none.

        It returns their positions, and the function that fills them. What they need is fetched
        and checked, if the memory has room. Damage raises. If targets ``overlap``, filling one may
        change what another holds, so no delta starts from that.
        """
        if not isinstance(checkpoint := download.checkpoint, NativeCheckpoint):
            download.fetch_tensors(requests, meter)  # No hashes show which have changed.
            return list(range(len(requests))), download.try_read
        reads = _ChangedReads(download, patch_in_place=not overlap)
        extents = functools.cache(lambda *part: list(checkpoint.extents(*part)))
        targets = [_target_key(request) for request in requests]
        if targets == self._compared[0]:  # Then the requests own the memory that was compared.
            # The hashing stays on this thread, whose GPU streams it must follow.
            lookup = start(functools.partial(_look_up, checkpoint, extents, requests))
            try:
                reads.target_hashes(
                    self._compared[1], checkpoint.name, ReadContext({}, meter, [requests])
                )
            finally:
                lookup.ended.wait()
            whole = lookup.result(None)
        else:
            whole = list(checkpoint.whole_requests(requests))
        if problems := read_requests(checkpoint, extents, requests, reads, meter, whole):
            raise damage_error(problems.values())
        self._compared = targets, np.concatenate(reads.compared)
        sources = {tag: digest(b"".join(reads.sources[tag])) for tag in reads.indirect}
        changed = {tag for each in reads.needed for tag in each.tags.tolist()}
        forms = {tag: _form_key(checkpoint, requests[tag]) for tag in sources}
        known = {tag: self._filled.get(form, (b"", b"")) for tag, form in forms.items()}
        alike = [tag for tag, source in sources.items() if known[tag][0] == source]
        contents = _target_digests([requests[tag] for tag in alike], checkpoint.name, meter)
        changed -= {
            tag for tag, current in zip(alike, contents, strict=True) if current == known[tag][1]
        }
        self._filled = {forms[tag]: known[tag] for tag in sources.keys() - changed}
        refilled = sorted(sources.keys() & changed)

        masks = [np.isin(each.tags, list(changed)) for each in reads.needed]
        needed = [
            _NeededChunks(bases, rows[mask], tags[mask])
            for (bases, rows, tags), mask in zip(reads.needed, masks, strict=True)
        ]
        room = min(download.limit // 4, _MAX_PREFETCH)
        self._prefetch_sizes = _plan_prefetch(checkpoint, needed, room)
        if damage := download.fetch_chunks(needed, meter):
            keys = {tag: checkpoint.tensors[requests[tag].tensor].path for tag, _ in damage}
            raise damage_error({tag: replace(p, key=keys[tag]) for tag, p in damage}.values())

        def read(picked: Sequence[Request], meter: Meter) -> dict[int, Problem]:
            reads.is_dry_run, reads.scratch = False, range(0)
            whole = checkpoint.whole_requests(picked)
            if not (problems := read_requests(checkpoint, extents, picked, reads, meter, whole)):
                now = _target_digests([requests[tag] for tag in refilled], checkpoint.name, meter)
                for tag, content in zip(refilled, now, strict=True):
                    self._filled[forms[tag]] = sources[tag], content
            return problems

        return sorted(changed), read


def _look_up(
    checkpoint: NativeCheckpoint,
    extents: Callable[[int, Box | None], object],
    requests: Sequence[Request],
) -> list[WholeRequests]:
    """Open the shards early: find the whole requests, and cache the ``extents`` of the rest."""
    whole = list(checkpoint.whole_requests(requests))
    found = {at for each in whole for at in each.positions}
    with suppress(CorruptCheckpointError):  # It comes again when the tensor is read.
        for at, request in enumerate(requests):
            if at not in found:
                extents(request.tensor, request.box)
    return whole


def _plan_prefetch(
    checkpoint: Checkpoint, needed: Sequence[_NeededChunks], room: int
) -> dict[int, int]:
    """Return by rank the size up to which the next update should fetch a shard whole, or 0.

    An incremental shard that was nearly all needed will be again, unless it grows much. The sizes
    add up to at most ``room``.
    """
    shards = checkpoint.open_shards() if isinstance(checkpoint, ShardedCheckpoint) else {}
    own_bytes = Counter[Container]()
    for bases, rows, _ in needed:
        own_bytes[bases.shard] += int(rows["stored_size"][rows["file"] == 0].sum(dtype=np.int64))
    sizes = {}
    for rank, shard in list(shards.items())[:OPEN_AT_ONCE]:
        most = 2 * shard.source.size
        whole = is_incremental(shard) and own_bytes[shard] >= 0.9 * shard.data_end and most <= room
        sizes[rank] = most if whole else 0
        room -= sizes[rank]
    return sizes


def _target_key(request: Request) -> Hashable:
    """Return a key that is equal for requests that fill the same memory in the same way."""
    into = request.into
    return into.device, into.data_ptr(), into.dtype, into.shape, into.stride(), request.offsets


def _form_key(checkpoint: Checkpoint, request: Request) -> Hashable:
    """Return a key that is equal for requests that cut, cast and lay out one tensor alike.

    It holds no address, since a ``state_dict()`` may give a new copy of the target each time.
    """
    into, entry = request.into, checkpoint.tensors[request.tensor]
    saved = entry.path, entry.dtype, entry.shape
    return saved, into.dtype, into.shape, into.stride(), request.offsets


def _target_digests(requests: Sequence[Request], name: str, meter: Meter) -> list[bytes]:
    """Return a digest of what each request's target holds now."""
    if not requests:
        return []
    parts = [Part(request.into.detach(), 0, request.into.nbytes) for request in requests]
    ends = np.cumsum([chunk_count(part.stop) for part in parts])
    return [digest(own.tobytes()) for own in np.split(hash_parts(parts, name, meter), ends[:-1])]
