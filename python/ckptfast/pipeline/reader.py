"""Delivers stored chunks to raw memory, through the native pipeline. It knows no tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ckptfast import _native
from ckptfast.errors import CorruptCheckpointError, problem_of
from ckptfast.format.bases import Bases, Chains, Indices, Records, is_incremental
from ckptfast.format.container import Container
from ckptfast.format.schema import CHUNK, CHUNK_SIZE, DELTA_CODEC, ChunkTable
from ckptfast.pipeline import resources
from ckptfast.pipeline.transfer import HOST, RECIPE, TARGET, Callback, Transfer, log_pin_refused
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter

_FILES_AT_ONCE = 8
_LOCAL_GAP = 16 << 10
_REMOTE_GAP = 256 << 10

Damage = list[tuple[int, Problem]]
"""Each problem with the tag of the target that it spoilt. The problems have no key yet."""


class FileReads(NamedTuple):
    """What to take from one file, as csrc/pipeline/reader.h describes it."""

    file: Container
    rows: ChunkTable
    targets: Records
    tags: Sequence[int]
    recipes: Records = np.zeros(0, RECIPE)
    from_patches: bool = False
    """Whether the patches hold all that is needed. ``file`` then only names the damage."""


@dataclass(frozen=True)
class ReadContext:
    """The setting in which some reads are run."""

    streams: Mapping[int, int]
    meter: Meter
    in_use: list[object] = field(default_factory=list)
    """The owners of the memory of the targets and the patches."""
    past_cache: bool = False
    """Whether to read what the disk holds, even where the page cache has a copy."""

    def run(self, files: Sequence[FileReads], patches: ChunkTable | None = None) -> Damage:
        patches = np.zeros(0, CHUNK) if patches is None else patches
        starts = range(0, len(files), _FILES_AT_ONCE)
        return [d for at in starts for d in self._run(files[at : at + _FILES_AT_ONCE], patches)]

    def _run(
        self, batch: Sequence[FileReads], patches: ChunkTable
    ) -> Iterator[tuple[int, Problem]]:
        handles: list[Any] = [reads.file.source for reads in batch]
        remote = handles[0].remote
        reader = _native.Reader(
            resources.remote_budget() if remote else resources.budget(),
            _REMOTE_GAP if remote else _LOCAL_GAP,
        )
        callbacks = [Callback(handle.read_into) for handle in handles]
        files = [
            (
                None if reads.from_patches else callback if (fd := handle.fd) is None else fd,
                reads.rows,
                reads.targets,
            )
            for handle, callback, reads in zip(handles, callbacks, batch, strict=True)
        ]
        recipes = [reads.recipes for reads in batch]
        mode = _native.IoMode.direct if self.past_cache else resources.io_mode()
        name = handles[0].name + (" and other shards" if len(batch) > 1 else "")
        with Transfer(reader, "read", name, *callbacks) as transfer:
            transfer.run(
                lambda: reader.submit(self.in_use, files, mode, self.streams, recipes, patches),
                self.meter,
            )
            if self.streams and reader.pin_refused():
                log_pin_refused()
            damage = sorted(reader.damage())
        for file, target, offset, cause in damage:
            problem = Problem(file=handles[file].name, cause=cause, offset=offset)
            yield int(batch[file].tags[target]), problem


Target = tuple[int, int, int, int, int]
"""Address (0 to check only), size, first row, bytes to skip in that row, and device."""


class ReadQueue:
    """Reads that are waiting to be run. Each carries a tag, by which its damage is reported.

    ``bases`` gives the files that an incremental shard needs.
    """

    is_dry_run = False
    """Whether ``run`` leaves the targets as they are."""

    def __init__(self, bases: Mapping[Container, Bases], past_cache: bool = False) -> None:
        self._bases, self._past_cache = bases, past_cache
        self._files: dict[Container, tuple[list[Target], list[int], list[int]]] = {}
        self.in_use: list[object] = []
        """The owners of the targets' memory."""
        self.scratch = range(0)
        """Addresses of targets that are only a buffer on the way to somewhere else."""

    def add(self, container: Container, target: Target, held: int, tag: int) -> None:
        """``held`` is how many bytes the chunks that the target touches must decode to."""
        lists = self._files.get(container)
        if lists is None:
            lists = self._files[container] = [], [], []
        lists[0].append(target)
        lists[1].append(held)
        lists[2].append(tag)

    def run(self, streams: Mapping[int, int], meter: Meter) -> Damage:
        """Fill the targets and forget them."""
        damage: Damage = []
        files = []
        for container in list(self._files):
            targets, held, tags = self._files.pop(container)
            records = np.array(targets, TARGET)
            for index, error in _read_tables(container, records["row"], held):
                damage.append((tags[index], problem_of(error)))
                records["size"][index] = 0
            files.append(FileReads(container, container.table, records, tags))
        # An assignment to a target's ``.data``, by a progress function say, would free its storage.
        owners = [o.untyped_storage() if hasattr(o, "untyped_storage") else o for o in self.in_use]
        delivery = ReadContext(streams, meter, owners, self._past_cache)
        damage += delivery.run([reads for reads in files if self._is_plain(reads.file)])
        for reads in files:
            if not self._is_plain(reads.file):
                pieces, origins = by_chunk(reads.targets)
                piece_tags = np.take(reads.tags, origins)
                try:
                    found = self._follow(reads.file, pieces, piece_tags, delivery)
                    damage += [(int(piece_tags[at]), problem) for at, problem in found]
                except CorruptCheckpointError as error:
                    damage += [(tag, problem_of(error)) for tag in reads.tags]
        self.in_use = []
        return damage

    def _is_plain(self, file: Container) -> bool:
        """Whether its chunks can be read as they stand."""
        return not is_incremental(file)

    def _follow(self, file: Container, pieces: Records, tags: Any, delivery: ReadContext) -> Damage:
        """Fill targets of one chunk each. Damage is tagged by position."""
        bases = self._bases[file]
        return deliver(bases, pieces, bases.chains(pieces["row"].astype(np.intp)), delivery)


def _read_tables(
    container: Container, rows: np.ndarray[Any, Any], held: list[int]
) -> Iterator[tuple[int, CorruptCheckpointError]]:
    """Read the rows that the targets need, and yield the targets whose rows are damaged."""
    starts, sizes = rows.astype(np.int64), np.array(held, np.int64)
    stops = starts + -(-sizes // CHUNK_SIZE)
    breaks = [0, *(np.flatnonzero(starts[1:] != stops[:-1]) + 1).tolist(), len(rows)]
    groups = list(pairwise(breaks))
    while groups:
        first, last = groups.pop()
        try:
            container.check_sizes(int(starts[first]), sizes[first:last])
        except CorruptCheckpointError as error:
            if last - first == 1:
                yield first, error
            else:
                groups += [(first, (first + last) // 2), ((first + last) // 2, last)]


_WINDOW = 48 << 20
"""About how many bytes of deltas are in memory at a time."""


def ranges(starts: Indices, counts: Indices) -> Indices:
    """``arange(start, start + count)`` for each pair, joined."""
    ends = np.cumsum(counts)
    shifts: Indices = np.repeat(starts - ends + counts, counts)
    return np.arange(len(shifts)) + shifts


def by_chunk(targets: Records) -> tuple[Records, Indices]:
    """Targets cut so that each lies within one chunk, with the position that each came from."""
    skips, sizes = targets["skip"].astype(np.intp), targets["size"].astype(np.intp)
    counts = np.where(sizes, -(-(skips + sizes) // CHUNK_SIZE), 0)
    origins = np.repeat(np.arange(len(targets)), counts)
    nth, pieces = ranges(np.zeros_like(counts), counts), targets[origins]
    start = np.maximum(nth * CHUNK_SIZE - skips[origins], 0)
    stop = np.minimum((nth + 1) * CHUNK_SIZE - skips[origins], sizes[origins])
    pieces["address"] += np.where(pieces["address"], start, 0).astype(np.uint64)
    pieces["size"] = stop - start
    pieces["row"] += nth.astype(np.uint64)
    pieces["skip"][nth > 0] = 0
    return pieces, origins


@dataclasses.dataclass
class Fetched:
    """Stored chunks in memory, with their checksums checked."""

    patches: ChunkTable
    """Their rows, with addresses for offsets."""
    memory: object
    damage: Damage
    """Tagged by position in ``patches``."""


def fetch(bases: Bases, rows: ChunkTable, delivery: ReadContext) -> Fetched:
    """Bring stored chunks to memory. That counts as progress, but not towards the total."""
    sizes = rows["stored_size"].astype(np.uint64)
    memory = np.empty(int(sizes.sum()), np.uint8)
    patches = rows.copy()
    patches["offset"] = np.uint64(memory.ctypes.data) + np.cumsum(sizes) - sizes
    files = []
    for number in np.unique(rows["file"]).tolist():
        inside = np.flatnonzero(rows["file"] == number)
        targets, recipes = np.zeros(len(inside), TARGET), np.zeros(len(inside), RECIPE)
        targets["address"], targets["size"] = patches["offset"][inside], sizes[inside]
        targets["row"], targets["device"], recipes["as_stored"] = range(len(inside)), HOST, True
        stored = rows[inside]
        stored["raw_size"] = stored["stored_size"]  # Nothing is decoded, so many share one read.
        files.append(FileReads(bases.file(number), stored, targets, inside.tolist(), recipes))
    quietly = ReadContext({}, delivery.meter.uncounted(), [memory], delivery.past_cache)
    return Fetched(patches, memory, quietly.run(files))


def deliver(
    bases: Bases,
    pieces: Records,
    chains: Chains,
    delivery: ReadContext,
    fetched: Fetched | None = None,
) -> Damage:
    """Fill targets of one chunk each from their chains. Damage is tagged by position.

    ``fetched`` has all the chunks of the chains. Without it they are read as they are needed.
    """
    damage = [(at, problem_of(error)) for at, error in chains.failed.items()]
    rows, owners = chains.chunks["chunk"], chains.owners
    if fetched is not None:
        return damage + _patch(
            bases, pieces, owners, rows, np.ones(len(rows), bool), fetched, delivery
        )
    is_delta = rows["codec"] == DELTA_CODEC
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    before = np.cumsum(np.append(0, rows["stored_size"] * is_delta), dtype=np.int64)[firsts]
    cuts = firsts[np.flatnonzero(np.diff(before // _WINDOW, prepend=-1))].tolist()
    for start, stop in pairwise([*cuts, len(rows)]):
        some, patched = rows[start:stop], is_delta[start:stop]
        deltas = fetch(bases, some[patched], delivery)
        damage += _patch(bases, pieces, owners[start:stop], some, patched, deltas, delivery)
    return damage


def _patch(
    bases: Bases,
    pieces: Records,
    owners: Indices,
    rows: ChunkTable,
    patched: np.typing.NDArray[np.bool_],
    fetched: Fetched,
    delivery: ReadContext,
) -> Damage:
    """``patched`` tells the rows that were fetched. Of the others, each begins a chain."""
    damage = [(int(owners[patched][at]), problem) for at, problem in fetched.damage]
    whose, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
    recipes = np.zeros(len(whose), RECIPE)
    recipes["first_patch"] = (np.cumsum(patched) - patched)[firsts]
    recipes["patches"] = counts - ~patched[firsts]
    sources = np.where(patched[firsts], -1, rows["file"][firsts].astype(np.intp))
    intact = ~np.isin(whose, [at for at, _ in damage])
    files = []
    for number in np.unique(sources[intact]).tolist():
        inside = (sources == number) & intact
        targets, heads = pieces[whose[inside]], rows[firsts[inside]]
        targets["row"] = range(len(targets))
        if number < 0:
            heads["offset"] = 0
        tags, file = whose[inside].tolist(), bases.file(max(number, 0))
        files.append(FileReads(file, heads, targets, tags, recipes[inside], number < 0))
    holding = dataclasses.replace(delivery, in_use=[delivery.in_use, fetched.memory])
    return damage + holding.run(files, fetched.patches)
