"""Fills memory from stored chunks and raw file ranges, through the C++ reader.

It works with addresses and knows no tensors. A chunk of an incremental checkpoint is rebuilt from
its chain: a whole chunk in this or an earlier file, and then the deltas that were saved since.
"""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ckptfast import _native
from ckptfast.errors import CorruptCheckpointError, StorageError, problem_of
from ckptfast.format.bases import Bases, Chains, Indices, Records, is_incremental
from ckptfast.format.container import ByteSource, Container
from ckptfast.format.schema import CHUNK, CHUNK_SIZE, DELTA_CODEC, ChunkTable
from ckptfast.pipeline import resources
from ckptfast.pipeline.strided import CONVERSION, Strided
from ckptfast.pipeline.transfer import HOST, RECIPE, TARGET, Callback, Transfer, log_pin_refused
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import ReadHandle, ReplacedError

OVERFLOW = _native.OVERFLOW
"""The cause of a problem in which the chunk is sound, but too large in value for a cast."""
_FILES_AT_ONCE = 8
_LOCAL_GAP = 16 << 10
_REMOTE_GAP = 256 << 10
_WINDOW = 48 << 20
"""About how many bytes of deltas are in memory at a time."""

Damage = list[tuple[int, Problem]]
"""Each problem, with the tag of the target that it left unfilled. The problems have no key yet."""

Crcs = dict[tuple[object, int], tuple[int, int]]
"""The size and the CRC-32 of each raw range that was read, by its file's handle and its offset."""

Target = tuple[int, int, int, int, int]
"""Address (0 to check only), size, first row, bytes to skip in that row, and device.

For a raw range, the first row is the offset in the file instead.
"""


class FileReads(NamedTuple):
    """The targets to fill from one file, as csrc/pipeline/reader.h describes them."""

    source: ByteSource
    rows: ChunkTable | None
    """The file's chunk table, or ``None`` for raw ranges, which have no checksums."""
    targets: Records
    tags: Sequence[int] | Indices
    recipes: Records = np.zeros(0, RECIPE)
    from_patches: bool = False
    """Whether the patches hold all that is needed. ``source`` then only names the damage."""


@dataclass(frozen=True)
class ReadContext:
    """Runs the C++ reader after the work on the CUDA ``streams``, and reports to ``meter``."""

    streams: Mapping[int, int]
    meter: Meter
    in_use: list[object] = field(default_factory=list)
    """The owners of the memory of the targets and the patches. The C++ reader keeps them alive."""
    past_cache: bool = False
    """Whether to read what the disk holds, even where the page cache has a copy."""
    conversions: Records = field(default_factory=lambda: np.zeros(0, CONVERSION))
    crcs: Crcs | None = None
    """Where to note the CRCs of raw ranges, if they are wanted."""

    def run(self, files: Sequence[FileReads], patches: ChunkTable | None = None) -> Damage:
        """Fill the targets of the files, a few files at a time, and return the damage found."""
        patches = np.zeros(0, CHUNK) if patches is None else patches
        starts = range(0, len(files), _FILES_AT_ONCE)
        return [
            d for at in starts for d in self._run_batch(files[at : at + _FILES_AT_ONCE], patches)
        ]

    def _run_batch(
        self, batch: Sequence[FileReads], patches: ChunkTable
    ) -> Iterator[tuple[int, Problem]]:
        """Fill the targets of these files with one C++ reader, and yield the damage found."""
        handles: list[Any] = [reads.source for reads in batch]
        remote, is_raw = handles[0].remote, batch[0].rows is None
        reader = _native.Reader(
            resources.remote_budget() if remote else resources.budget(),
            _REMOTE_GAP if remote else _LOCAL_GAP,
            self.crcs is not None,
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
        if is_raw:  # Every rank of a node reads the same weights, and other programs map them.
            mode = _native.IoMode.buffered
        name = handles[0].name + (" and other shards" if len(batch) > 1 else "")
        with Transfer(reader, "read", name, *callbacks) as transfer:
            try:
                transfer.run(
                    lambda: reader.submit(
                        self.in_use, files, mode, self.streams, recipes, patches, self.conversions
                    ),
                    self.meter,
                )
            except StorageError as error:
                if error.errno != errno.ESTALE or isinstance(error, ReplacedError):
                    raise
                raise ReplacedError(f"{name} was replaced while being read.") from error
            if self.streams and reader.pin_refused():
                log_pin_refused()
            damage = sorted(reader.damage())
            if self.crcs is not None:
                for file, reads in enumerate(batch):
                    ranges = zip(reads.targets.tolist(), reader.crcs(file), strict=True)
                    self.crcs.update({(reads.source, t[2]): (t[1], crc) for t, crc in ranges})
        for file, target, offset, cause in damage:
            if is_raw and cause != OVERFLOW:  # The file held it all when it was opened.
                raise ReplacedError(f"{handles[file].name} was cut short while being read.")
            problem = Problem(file=handles[file].name, cause=cause, offset=offset)
            yield int(batch[file].tags[target]), problem


class ReadQueue:
    """Collects reads from many files, so that they can be run together.

    Each read carries a tag, by which its damage is reported. ``bases`` gives the earlier files
    that each incremental shard needs.
    """

    is_dry_run = False
    """Whether ``run`` leaves the targets as they are."""

    def __init__(self, bases: Mapping[Container, Bases], past_cache: bool = False) -> None:
        self._bases, self._past_cache = bases, past_cache
        self._files: dict[Container | ReadHandle, tuple[list[Target], list[int], list[int]]] = {}
        self._tables: dict[Container | ReadHandle, list[tuple[Records, Any, Any]]] = {}
        self.in_use: list[object] = []
        """The owners of the targets' memory."""
        self.scratch = range(0)
        """Addresses of targets that are only a buffer on the way to somewhere else."""
        self.crcs: Crcs | None = None
        self._conversions: list[tuple[Strided, int, int, bytes]] = []

    def convert(self, tensor: Strided, stored: int = 0, wanted: int = 0) -> int:
        """Return the device for targets that are scattered into ``tensor``, or cast on the way.

        Their addresses are as if it held the stored bytes. The others are values of ``Element``.
        """
        self._conversions.append((tensor, stored, wanted, b""))
        return HOST - len(self._conversions)

    def add(self, file: Container | ReadHandle, target: Target, raw_size: int, tag: int) -> None:
        """Queue a target to be filled from a container's chunks, or from a raw range of a handle.

        ``raw_size`` is how many bytes the chunks that the target touches must decode to.
        """
        lists = self._files.get(file)
        if lists is None:
            lists = self._files[file] = [], [], []
        lists[0].append(target)
        lists[1].append(raw_size)
        lists[2].append(tag)

    def add_all(self, file: Container, targets: Records, tags: Indices) -> None:
        """Queue ``TARGET`` records that each take all the bytes of the chunks that they touch."""
        if len(targets):
            self._tables.setdefault(file, []).append((targets, targets["size"].astype(int), tags))

    def run(self, streams: Mapping[int, int], meter: Meter) -> Damage:
        """Fill the queued targets, empty the queue, and return the damage found."""
        damage: Damage = []
        raw, plain, chained = [], [], []
        tables, self._tables = self._tables, {}
        for file in list(self._files):
            targets, sizes, labels = self._files.pop(file)
            tables.setdefault(file, []).append((np.array(targets, TARGET), sizes, labels))
        for file, parts in tables.items():
            records, raw_sizes, tags = map(np.concatenate, zip(*parts, strict=True))
            if not isinstance(file, Container):
                raw.append(FileReads(file, None, records, tags))
                continue
            for index, error in _read_tables(file, records["row"], raw_sizes):
                damage.append((int(tags[index]), problem_of(error)))
                records["size"][index] = 0
            if self._has_chains(file):
                chained.append((file, records, tags))
            else:
                plain.append(FileReads(file.source, file.table, records, tags))
        # An assignment to a target's ``.data``, by a progress function say, would free its storage.
        owners = [o.untyped_storage() if hasattr(o, "untyped_storage") else o for o in self.in_use]
        conversions, self._conversions = np.array(self._conversions, CONVERSION), []
        context = ReadContext(streams, meter, owners, self._past_cache, conversions, self.crcs)
        damage += context.run(raw) + context.run(plain)
        for file, records, tags in chained:
            pieces, origins = _split_by_chunk(records)
            piece_tags = np.take(tags, origins)
            try:
                found = self._read_chains(file, pieces, piece_tags, context)
                damage += [(int(piece_tags[at]), problem) for at, problem in found]
            except CorruptCheckpointError as error:
                damage += [(tag, problem_of(error)) for tag in tags.tolist()]
        self.in_use = []
        return damage

    def _has_chains(self, file: Container) -> bool:
        """Tell whether the file's chunks may lie in earlier files, or be deltas from them."""
        return is_incremental(file)

    def _read_chains(
        self, file: Container, pieces: Records, tags: Any, context: ReadContext
    ) -> Damage:
        """Fill one-chunk targets from an incremental shard. Damage is tagged by position."""
        bases = self._bases[file]
        return read_chains(bases, pieces, bases.chains(pieces["row"].astype(np.intp)), context)


def _read_tables(
    container: Container, rows: np.ndarray[Any, Any], raw_sizes: Indices
) -> Iterator[tuple[int, CorruptCheckpointError]]:
    """Read the rows of the chunk table that the targets need, and yield the damaged targets.

    Each is yielded by position, with its error. All are checked together, and a group that fails
    is halved until the targets at fault are found.
    """
    starts, groups = rows.astype(np.int64), [(0, len(rows))]
    while groups:
        first, last = groups.pop()
        try:
            container.check_sizes(starts[first:last], raw_sizes[first:last])
        except CorruptCheckpointError as error:
            if last - first == 1:
                yield first, error
            else:
                groups += [(first, (first + last) // 2), ((first + last) // 2, last)]


def ranges(starts: Indices, counts: Indices) -> Indices:
    """Return ``arange(start, start + count)`` for each start and count, concatenated."""
    ends = np.cumsum(counts)
    shifts: Indices = np.repeat(starts - ends + counts, counts)
    return np.arange(len(shifts)) + shifts


def _split_by_chunk(targets: Records) -> tuple[Records, Indices]:
    """Cut targets into pieces within one chunk each. Also return each piece's target index."""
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


@dataclass
class Fetched:
    """Stored chunks that were read into ``memory``, checked but not yet decoded."""

    patches: ChunkTable
    """The chunks' rows, in which each offset is replaced by the chunk's address."""
    memory: object
    damage: Damage
    """The chunks that failed their checksums, tagged by position in ``patches``."""


def fetch_stored(bases: Bases, rows: ChunkTable, context: ReadContext) -> Fetched:
    """Read the stored bytes of chunks into new memory, and verify their checksums.

    That counts as progress against the timeout, but not towards the meter's total.
    """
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
        files.append(
            FileReads(bases.file(number).source, stored, targets, inside.tolist(), recipes)
        )
    uncounted = ReadContext({}, context.meter.uncounted(), [memory], context.past_cache)
    return Fetched(patches, memory, uncounted.run(files))


def read_chains(
    bases: Bases,
    pieces: Records,
    chains: Chains,
    context: ReadContext,
    fetched: Fetched | None = None,
) -> Damage:
    """Fill targets of one chunk each from their chains of deltas. Damage is tagged by position.

    ``fetched`` has all the chunks of the chains. Without it, the deltas are read a window at a
    time.
    """
    damage = [(at, problem_of(error)) for at, error in chains.failed.items()]
    rows, owners = chains.chunks["chunk"], chains.owners
    if fetched is not None:
        return damage + _apply_chains(
            bases, pieces, owners, rows, np.ones(len(rows), bool), fetched, context
        )
    is_delta = rows["codec"] == DELTA_CODEC
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    before = np.cumsum(np.append(0, rows["stored_size"] * is_delta), dtype=np.int64)[firsts]
    cuts = firsts[np.flatnonzero(np.diff(before // _WINDOW, prepend=-1))].tolist()
    for start, stop in pairwise([*cuts, len(rows)]):
        some, patched = rows[start:stop], is_delta[start:stop]
        deltas = fetch_stored(bases, some[patched], context)
        damage += _apply_chains(bases, pieces, owners[start:stop], some, patched, deltas, context)
    return damage


def _apply_chains(
    bases: Bases,
    pieces: Records,
    owners: Indices,
    rows: ChunkTable,
    patched: np.typing.NDArray[np.bool_],
    fetched: Fetched,
    context: ReadContext,
) -> Damage:
    """Have the C++ reader decode each chain's first chunk into its piece and apply the deltas.

    ``owners`` gives the piece that each of ``rows`` belongs to. ``patched`` marks the rows that are
    in ``fetched``. Each other row begins a chain, and is read from its file.
    """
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
        files.append(FileReads(file.source, heads, targets, tags, recipes[inside], number < 0))
    holding = replace(context, in_use=[context.in_use, fetched.memory])
    return damage + holding.run(files, fetched.patches)
