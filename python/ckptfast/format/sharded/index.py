"""Reads the tables by which a root and its shards say where each tensor's chunks are stored.

A slot is a tensor's row in the root. An extent is a run of consecutive chunks of one box in one
shard. docs/reference/format/collective.md specifies the bytes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ckptfast.format import boxes, limits, walk
from ckptfast.format.boxes import Box
from ckptfast.format.container import Container
from ckptfast.format.contents import read_index, read_list
from ckptfast.format.nodes import Node
from ckptfast.format.schema import CHUNK_SIZE, ITEM_SIZES, MalformedError, TensorEntry
from ckptfast.format.sharded import merge
from ckptfast.format.sharded.layout import Layout, Portion, Progressions
from ckptfast.format.tags import RANKED

SHARD = np.dtype([("size", "<u8"), ("digest", "V16")])
SLOT = np.dtype(
    [("before", "<u8"), ("total", "<u8"), ("layout", "<u4"), ("tensor", "<i4"), ("apart", "u1")]
)
EXTENT = np.dtype([("origin", "<u8"), ("tensor", "<u4"), ("first", "<u4"), ("chunks", "<u4")])
SLOT_NUMBER = np.dtype("<i4")
_CACHE_SIZE = 256


class ShardExtent(NamedTuple):
    """A row of the section ``extents``, and the row of the chunk table at which it begins."""

    origin: int
    tensor: int
    first: int
    chunks: int
    row: int


class _SingleChunk(NamedTuple):
    """A stored box of one chunk, which holds all that is wanted of tensors of ``size`` bytes."""

    size: int
    copies: int
    holder: Callable[[int], int]
    origin: int
    box: Box


def _table(container: Container, name: str, row: np.dtype[Any], most: int) -> npt.NDArray[Any]:
    """Return a section as an array of at most ``most`` rows, or raise ``MalformedError``."""
    count, rest = divmod(container.section_size(name), row.itemsize)
    if rest or count > most:
        raise MalformedError(f"its section {name!r} has an impossible size")
    return np.frombuffer(container.section(name), row)


class RootIndex:
    """Says which rank stored each part of each tensor. Any call may raise ``MalformedError``."""

    def __init__(self, root: Container) -> None:
        self._root = root
        self.world_size = root.summary.world_size
        if root.section_size("shards") != self.world_size * SHARD.itemsize or root.chunk_count:
            raise MalformedError("it does not list one shard for each rank")
        self.entries = read_index(root)
        self.check_size(sum(entry.nbytes for entry in self.entries))
        self._slots = _table(root, "slots", SLOT, limits.TENSORS)
        self._layouts = read_list(root, "layouts")
        self._rank_sets = read_list(root, "ranks")
        self._parsed_layouts: dict[int, Layout] = {}
        self._parsed_sets: dict[int, Progressions] = {}
        self._single_chunks: dict[Hashable, _SingleChunk | None] = {}
        self._shards: npt.NDArray[Any] | None = None
        visible = np.flatnonzero(self._slots["tensor"] != -1)
        if (
            not np.array_equal(self._slots["tensor"][visible], np.arange(len(self.entries)))
            or self._slots["apart"][visible].any()
            or (self._slots["layout"] >= len(self._layouts)).any()
        ):
            raise MalformedError("its slots do not match its tensor index and layouts")
        self.slot_of_tensor: list[int] = visible.tolist()

    def check_size(self, nbytes: int) -> None:
        """Raise if tensors of ``nbytes`` cannot fit in the shards.

        Call it before allocating them.
        """
        if nbytes > self._root.summary.raw_bytes:
            raise MalformedError("its tensors are larger than all that the shards hold")

    @property
    def slot_count(self) -> int:
        return len(self._slots)

    def shard(self, rank: int) -> tuple[int, bytes]:
        """Return the size and digest that the root records for a rank's shard file."""
        if self._shards is None:
            self._shards = _table(self._root, "shards", SHARD, self.world_size)
        size, digest = self._shards[rank].item()
        return size, digest

    def tensor_of(self, slot: int) -> int | None:
        """Return a slot's id in the root's tensor index, or ``None`` if it has no entry there."""
        tensor = int(self._slots["tensor"][slot])
        return None if tensor < 0 else tensor

    def writers(
        self, slot: int, copy: int, entry: TensorEntry, wanted: Box
    ) -> Iterator[tuple[int, Box, range]]:
        """Yield (rank, stored box, chunk numbers) for all that overlaps the box ``wanted``.

        Where each rank stored its own copy of the tensor, ``copy`` picks the one to read.
        """
        before, total, number, _, apart = self._slots.item(slot)
        layout, size = self._parsed_layouts.get(number) or self.layout(slot), entry.nbytes
        if before + size > total:
            raise MalformedError("a tensor lies outside its pool")
        for cell, stored, chunks, copies, first_holder in layout.overlaps(entry, wanted):
            if copies == 1 or apart:
                yield layout.holder(cell, copy % copies) if copy else first_holder, stored, chunks
                continue
            portion = Portion(before, size, total)
            nbytes = math.prod(stored[1]) * ITEM_SIZES[entry.dtype]
            while chunks:
                holder = portion.holder_of(chunks.start, nbytes, copies)
                stop = chunks.stop
                if len(chunks) > 1:
                    stop = min(portion.share(holder, nbytes, copies).stop, stop)
                yield layout.holder(cell, holder), stored, range(chunks.start, stop)
                chunks = range(stop, chunks.stop)

    def single_chunk(
        self, slot: int, entry: TensorEntry, wanted: Box | None
    ) -> tuple[int, int, Box] | None:
        """Return (rank, flat origin, box) if one chunk is known to hold all of ``wanted``.

        It is a cached shortcut for ``writers``, which the caller uses if this returns ``None``. The
        slot is one of ``slot_of_tensor``, whose copies are never kept apart.
        """
        before, total, number, _, _ = self._slots.item(slot)
        key = number, entry.shape, entry.dtype, wanted
        try:
            single = self._single_chunks[key]
        except KeyError:
            if len(self._single_chunks) >= _CACHE_SIZE:
                return None
            try:
                single = _find_single_chunk(self.layout(slot), entry, wanted)
            except MalformedError:
                single = None
            self._single_chunks[key] = single
        if single is None or before + single.size > total:
            return None
        size, copies, holder, start, box = single
        # As Portion.holder_of, for the only chunk.
        return holder(copies * (2 * before + size) // (2 * total)), start, box

    def is_apart(self, slot: int) -> bool:
        """Return whether each holder stored its own copy of this tensor, and not a share of one."""
        return bool(self._slots["apart"][slot])

    def layout(self, slot: int) -> Layout:
        """Return how the tensor in a slot is sharded, parsing that layout on first use."""
        number = int(self._slots["layout"][slot])
        if number not in self._parsed_layouts:
            self._parsed_layouts[number] = Layout(self._layouts[number], self.world_size)
        return self._parsed_layouts[number]

    def ranked(self, node: Node) -> tuple[Progressions, merge.Address]:
        """Return the ranks that have a value for a ``RANKED`` node, and its address there."""
        match node:
            case {"t": tag, "a": {"ranks": int(number), "at": list(at)}} if (
                tag == RANKED and 0 <= number < len(self._rank_sets)
            ):
                if number not in self._parsed_sets:
                    rows = self._rank_sets[number]
                    self._parsed_sets[number] = Progressions(rows, self.world_size, increasing=True)
                return self._parsed_sets[number], at
        raise MalformedError("a 'ranked' node does not say where its values are")


def _find_single_chunk(
    layout: Layout, entry: TensorEntry, wanted: Box | None
) -> _SingleChunk | None:
    """Return the stored box that holds all of ``wanted`` in one chunk, or else ``None``."""
    wanted = wanted or ((0,) * len(entry.shape), entry.shape)
    overlaps = [*itertools.islice(layout.overlaps(entry, wanted), 2)] if all(wanted[1]) else []
    if len(overlaps) != 1:
        return None
    overlap = overlaps[0]
    if math.prod(overlap.box[1]) * ITEM_SIZES[entry.dtype] > CHUNK_SIZE or len(overlap.chunks) != 1:
        return None
    holder = cache(partial(layout.holder, overlap.cell))
    start = boxes.origin(overlap.box[0], entry.shape)
    return _SingleChunk(entry.nbytes, overlap.copies, holder, start, overlap.box)


class ShardIndex:
    """Says where each tensor's chunks are in one shard. Any call may raise ``MalformedError``."""

    def __init__(self, container: Container, slot_count: int) -> None:
        self.container = container
        self.slots = _table(container, "slots", SLOT_NUMBER, limits.TENSORS)
        """By the shard's own tensor ids; -1 for a private tensor."""
        if ((self.slots < -1) | (self.slots >= slot_count)).any():
            raise MalformedError("it names a slot that the root lacks")
        extents = _table(container, "extents", EXTENT, container.chunk_count)
        ends = np.cumsum(extents["chunks"], dtype=np.int64)
        if int(ends.max(initial=0)) != container.chunk_count or not extents["chunks"].all():
            raise MalformedError("its extents do not match its chunk table")
        order = np.lexsort((extents["first"], extents["origin"], extents["tensor"]))
        self._extents, self._rows = extents[order], (ends - extents["chunks"])[order]
        self._starts = np.searchsorted(self._extents["tensor"], np.arange(len(self.slots) + 1))
        self._entries: list[TensorEntry] | None = None
        self._finders: dict[str, merge.NodeFinder] = {}

    @property
    def entries(self) -> list[TensorEntry]:
        """The shard's own tensor index, read on first use."""
        if self._entries is None:
            entries = read_index(self.container)
            if len(entries) != len(self.slots):
                raise MalformedError("its slots do not match its tensor index")
            self._entries = entries
        return self._entries

    def node_at(self, at: merge.Address, *, in_extra: bool = False) -> Node:
        """Return the node at an address in this shard's tree, or in its section ``extra``."""
        if (section := "extra" if in_extra else "tree") not in self._finders:
            tree = self.container.json(section)
            walk.validate(tree, len(self.slots))
            if merge.has_ranked(tree):
                raise MalformedError("its tree refers to other shards")
            self._finders[section] = merge.NodeFinder(tree)
        return self._finders[section].find(at)

    def extents(self) -> list[ShardExtent]:
        """Return all extents of the shard, sorted by tensor, box and first chunk."""
        if (self._extents["tensor"] >= len(self.slots)).any():
            raise MalformedError("an extent names a tensor that it lacks")
        rows = zip(self._extents.tolist(), self._rows.tolist(), strict=True)
        return [ShardExtent._make((*extent, row)) for extent, row in rows]

    def tensors_outside(self, slots: Sequence[int]) -> list[int]:
        """Return the ids of this shard's tensors that are in none of these slots."""
        tensors: list[int] = np.flatnonzero(~np.isin(self.slots, slots)).tolist()
        return tensors

    @cached_property
    def _tensor_by_slot(self) -> dict[int, int]:
        """The shard's own id for each slot of which it stores chunks."""
        tensors = np.flatnonzero(np.diff(self._starts))
        return dict(zip(self.slots[tensors].tolist(), tensors.tolist(), strict=True))

    def tensor_of(self, slot: int) -> int:
        """Return this shard's own id for a slot. Raise if it stores no chunk of that tensor."""
        if (tensor := self._tensor_by_slot.get(slot)) is None:
            raise MalformedError("it lacks a tensor that the root says it has")
        return tensor

    def first_row(self, slot: int, origin: int) -> int | None:
        """Return the chunk table row at which the box with the flat index ``origin`` begins.

        It is a shortcut for ``rows``, and returns ``None`` unless that is the tensor's first chunk
        here.
        """
        if (tensor := self._tensor_by_slot.get(slot)) is None:
            return None
        found, _, first, _ = self._extents.item(number := self._starts.item(tensor))
        return None if first or found != origin else self._rows.item(number)

    def rows(self, tensor: int, origin: int, chunks: range) -> list[tuple[int, int, int]]:
        """Return (chunk table row, first chunk, count) for each extent that has some of ``chunks``.

        The chunks are those of the box of ``tensor`` that begins at the flat index ``origin``.
        """
        start, stop = self._starts.item(tensor), self._starts.item(tensor + 1)
        if stop - start > 8:
            start += int(np.searchsorted(self._extents["origin"][start:stop], np.uint64(origin)))
        at, rows = chunks.start, []
        for number in range(start, stop):
            found, _, first, count = self._extents.item(number)
            if found == origin and first <= at < first + count:
                taken = min(first + count, chunks.stop) - at
                rows.append((self._rows.item(number) + at - first, at, taken))
                at += taken
            if at == chunks.stop:
                return rows
        raise MalformedError("it lacks chunks that the root says it has")
