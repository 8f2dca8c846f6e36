"""How a tensor is sharded, which ranks hold each part, and which of them writes each chunk.

A cell is the part of a tensor that one rank holds: one box, or several. Its holders are the ranks
that have a copy of it. Lists of ranks and cuts are stored as arithmetic progressions, so that
regular ones take a few bytes.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import numpy.typing as npt

from ckptfast.format import limits
from ckptfast.format.boxes import (
    Box,
    Shape,
    bounding_stretch,
    intersect,
    relative,
    stretch_boxes,
    tiles,
)
from ckptfast.format.schema import CHUNK_SIZE, ITEM_SIZES, MalformedError, TensorEntry, chunk_count


def to_progressions(values: npt.ArrayLike) -> list[list[int]]:
    """Encode integers as ``[start, count, step]`` runs. No step is 0 if no value repeats."""
    array = np.asarray(values, np.int64)
    steps = np.diff(array)
    turns = [*(np.flatnonzero(np.diff(steps)) + 1).tolist(), len(steps)]
    terms, at = [], 0
    while at < len(steps):
        last = turns[bisect.bisect_right(turns, at)]
        terms.append([int(array[at]), last - at + 1, int(steps[at])])
        at = last + 1
    return terms + [[value, 1, 1] for value in array[at:].tolist()]


class Progressions(Sequence[int]):
    """The sequence that ``to_progressions`` encoded, checked to lie below ``limit``, unexpanded."""

    def __init__(self, terms: Any, limit: int, *, increasing: bool = False) -> None:
        self._ranges: list[range] = []
        for term in terms if type(terms) is list else [None]:
            if (
                type(term) is not list
                or [*map(type, term)] != [int] * 3
                or term[1] < 1
                or not term[2]
            ):
                raise MalformedError("a list of ranks or cuts is malformed")
            start, count, step = term
            if not (0 <= start < limit and 0 <= start + (count - 1) * step < limit):
                raise MalformedError("a list of ranks or cuts is out of range")
            if increasing and (step < 0 or (self._ranges and start <= self._ranges[-1][-1])):
                raise MalformedError("a list of ranks or cuts is out of order")
            self._ranges.append(range(start, start + count * step, step))
        self._starts = list(itertools.accumulate(map(len, self._ranges), initial=0))
        if not 0 < self._starts[-1] <= limit:
            raise MalformedError("a list of ranks or cuts has an impossible length")

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._ranges)

    def __contains__(self, value: object) -> bool:
        return any(value in values for values in self._ranges)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        index = range(len(self))[index]
        term = bisect.bisect_right(self._starts, index) - 1
        return self._ranges[term][index - self._starts[term]]

    def find(self, value: int) -> int | None:
        """Return the position of a value, or ``None`` if the sequence lacks it."""
        for start, values in zip(self._starts, self._ranges, strict=False):
            if value in values:
                return start + values.index(value)
        return None


class Split(NamedTuple):
    """Cuts each piece of dimension ``dim`` into ``parts``, as ``torch.chunk`` does.

    The parts go to different ranks if it is ``dealt``; otherwise a rank keeps some of each.
    """

    dim: int
    parts: int
    dealt: bool = True


def cell_count(splits: Sequence[Split]) -> int:
    """Return how many distinct shards (cells) these splits cut a tensor into.

    A cell's number has one digit for each dealt split, in order.
    """
    return math.prod(split.parts for split in splits if split.dealt)


def boxes_of_cell(shape: Shape, splits: Sequence[Split], cell: int) -> list[tuple[Box, Shape]]:
    """Return the non-empty boxes of a cell, each with its offsets in the rank's local tensor."""
    axes = []
    for spans in _spans_of_cell(shape, splits, cell):
        local = itertools.accumulate((size for _, size in spans), initial=0)
        axes.append([(start, size, at) for (start, size), at in zip(spans, local, strict=False)])
    return [
        ((tuple(s[0] for s in spans), tuple(s[1] for s in spans)), tuple(s[2] for s in spans))
        for spans in itertools.product(*axes)
    ]


def local_shape(shape: Shape, splits: Sequence[Split], cell: int) -> Shape:
    """Return the shape of the local tensor of a rank that holds this cell."""
    return tuple(sum(size for _, size in spans) for spans in _spans_of_cell(shape, splits, cell))


def _spans_of_cell(shape: Shape, splits: Sequence[Split], cell: int) -> list[list[tuple[int, int]]]:
    """Return, for each dimension, the (start, size) of each range that the cell covers."""
    axes = [[(0, size)] if size else [] for size in shape]
    below = cell_count(splits)
    for dim, parts, dealt in splits:
        chosen = range(parts)
        if dealt:
            below //= parts
            digit = cell // below % parts
            chosen = range(digit, digit + 1)
        axes[dim] = [
            (start + part * step, min(step, size - part * step))
            for start, size in axes[dim]
            for step in [-(-size // parts)]
            for part in chosen
            if part * step < size
        ]
    return axes


def cells_overlapping(
    shape: Shape, splits: Sequence[Split], wanted: Box
) -> Iterator[tuple[int, Box]]:
    """Yield (cell number, box) for each stored box that overlaps the non-empty ``wanted``."""

    def descend(level: int, cell: int, offsets: Shape, sizes: Shape) -> Iterator[tuple[int, Box]]:
        if level == len(splits):
            yield cell, (offsets, sizes)
            return
        dim, parts, dealt = splits[level]
        start, size = offsets[dim], sizes[dim]
        step = -(-size // parts)
        low = max(0, wanted[0][dim] - start)
        high = min(size, wanted[0][dim] + wanted[1][dim] - start)
        for part in range(low // step, -(-high // step)):
            yield from descend(
                level + 1,
                cell * parts + part if dealt else cell,
                (*offsets[:dim], start + part * step, *offsets[dim + 1 :]),
                (*sizes[:dim], min(step, size - part * step), *sizes[dim + 1 :]),
            )

    return descend(0, 0, (0,) * len(shape), shape)


class Portion(NamedTuple):
    """A tensor's byte range in a pool of replicated tensors, whose holders share the writing."""

    before: int
    size: int
    total: int

    def holder_of(self, chunk: int, nbytes: int, copies: int) -> int:
        """Return which of ``copies`` holders writes this chunk of a box of ``nbytes``."""
        twice_middle = chunk * CHUNK_SIZE + min((chunk + 1) * CHUNK_SIZE, nbytes)
        place = 2 * nbytes * self.before + twice_middle * self.size
        return copies * place // (2 * nbytes * self.total)

    def share(self, holder: int, nbytes: int, copies: int) -> range:
        """Return the chunks that one of ``copies`` holders writes of a box of ``nbytes``."""
        chunks = range(chunk_count(nbytes))
        key = functools.partial(self.holder_of, nbytes=nbytes, copies=copies)
        start = bisect.bisect_left(chunks, holder, key=key)
        return range(start, bisect.bisect_right(chunks, holder, start, key=key))


class Overlap(NamedTuple):
    """A stored box that holds some of the wanted elements, with its chunks that hold them."""

    cell: int
    box: Box
    chunks: range
    copies: int
    first_holder: int


_FEW_BOXES, _CACHE_SIZE = 8, 4096


class Layout:
    """One way to shard tensors, from a root's list: its cells, and the ranks that hold each."""

    def __init__(self, fields: Any, world_size: int) -> None:
        self._cells: _Regular | _Grid | _FlatRanges | _Boxes
        match fields:
            case {"splits": list(splits)}:
                self._cells = _Regular(splits)
            case {"cuts": list(cuts)}:
                self._cells = _Grid(cuts)
            case {"stretches": list(cuts)}:
                self._cells = _FlatRanges(cuts)
            case {"boxes": list(boxes)} if len(boxes) <= world_size:
                self._cells = _Boxes([[box] for box in boxes])
            case {"box_sets": list(sets)} if len(sets) <= world_size:
                self._cells = _Boxes(sets)
            case _:
                raise MalformedError("a layout is malformed")
        self.is_sharded = self._cells.count > 1
        self._overlaps: dict[tuple[Shape, str, Box], list[Overlap]] = {}
        self._holders = Progressions(fields.get("holders"), world_size)
        self._bounds = Progressions(fields.get("bounds"), len(self._holders) + 1, increasing=True)
        if len(self._bounds) != self._cells.count + 1 or (
            (self._bounds[0], self._bounds[-1]) != (0, len(self._holders))
        ):
            raise MalformedError("a layout does not name the holders of each of its cells")

    def boxes(self, shape: Shape, wanted: Box) -> Iterator[tuple[int, Box]]:
        """Yield (cell number, box) for each stored box that overlaps the non-empty ``wanted``."""
        if not self._cells.fits(shape):
            raise MalformedError(f"a layout does not tile the shape {shape} of its tensor")
        return self._cells.overlapping(shape, wanted)

    def overlaps(self, entry: TensorEntry, wanted: Box) -> Iterable[Overlap]:
        """Return the stored boxes that overlap ``wanted``, with their chunks and holders.

        A model has many tensors of few shapes, so short answers are cached.
        """
        key = entry.shape, entry.dtype, wanted
        if (known := self._overlaps.get(key)) is not None:
            return known
        found = (
            Overlap(
                cell,
                box,
                chunks_overlapping(entry, box, wanted),
                self.copies(cell),
                self.holder(cell, 0),
            )
            for cell, box in self.boxes(entry.shape, wanted)
        )
        first = list(itertools.islice(found, _FEW_BOXES))
        if len(first) < _FEW_BOXES and len(self._overlaps) < _CACHE_SIZE:
            self._overlaps[key] = first
        return itertools.chain(first, found)

    def copies(self, cell: int) -> int:
        """Return how many ranks hold a cell."""
        return self._bounds[cell + 1] - self._bounds[cell]

    def holder(self, cell: int, position: int) -> int:
        """Return the rank at ``position`` among the holders of a cell."""
        return self._holders[self._bounds[cell] + position]

    def position_of(self, rank: int) -> int:
        """Return a rank's position among the holders of its cell, or 0 if it holds none."""
        index = self._holders.find(rank) or 0
        return index - self._bounds[bisect.bisect_right(self._bounds, index) - 1]


class _Regular:
    """Cells made by ``torch.chunk``-like splits, as a ``DTensor``'s are.

    Each kind of cells has a ``count``, ``fits(shape)``, which says whether they tile that shape,
    and ``overlapping``, which works as ``Layout.boxes``.
    """

    def __init__(self, splits: list[Any]) -> None:
        for split in splits:
            match split:
                case [int(dim), int(parts), bool()] if (
                    dim >= 0 and 1 < parts <= limits.RANKS and len(splits) <= limits.DIMENSIONS
                ):
                    continue
            raise MalformedError("a split of a layout is malformed")
        self._splits = [Split(*split) for split in splits]
        self.count = cell_count(self._splits)

    def fits(self, shape: Shape) -> bool:
        return all(split.dim < len(shape) for split in self._splits)

    def overlapping(self, shape: Shape, wanted: Box) -> Iterator[tuple[int, Box]]:
        return cells_overlapping(shape, self._splits, wanted)


class _Grid:
    """Cells made by cutting each dimension at listed offsets."""

    def __init__(self, cuts: list[Any]) -> None:
        if len(cuts) > limits.DIMENSIONS:
            raise MalformedError("a layout has too many dimensions")
        self._cuts = [Progressions(axis, limits.TENSOR_BYTES + 1, increasing=True) for axis in cuts]
        self.count = math.prod(len(cuts) - 1 for cuts in self._cuts)

    def fits(self, shape: Shape) -> bool:
        return [(cuts[0], cuts[-1]) for cuts in self._cuts] == [(0, size) for size in shape]

    def overlapping(self, shape: Shape, wanted: Box) -> Iterator[tuple[int, Box]]:
        spans = [
            range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, start + size))
            for cuts, start, size in zip(self._cuts, *wanted, strict=True)
        ]
        for indices in itertools.product(*spans):
            cell, offsets, sizes = 0, [], []
            for cuts, index in zip(self._cuts, indices, strict=True):
                cell = cell * (len(cuts) - 1) + index
                offsets.append(cuts[index])
                sizes.append(cuts[index + 1] - offsets[-1])
            yield cell, (tuple(offsets), tuple(sizes))


class _FlatRanges:
    """Cells that are consecutive ranges of the flattened tensor, as in ZeRO and FSDP1."""

    def __init__(self, cuts: list[Any]) -> None:
        self._cuts = Progressions(cuts, limits.TENSOR_BYTES + 1, increasing=True)
        self.count = len(self._cuts) - 1

    def fits(self, shape: Shape) -> bool:
        return (self._cuts[0], self._cuts[-1]) == (0, math.prod(shape))

    def overlapping(self, shape: Shape, wanted: Box) -> Iterator[tuple[int, Box]]:
        cuts, (start, stop) = self._cuts, bounding_stretch(shape, wanted)
        for cell in range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop)):
            for box in stretch_boxes(shape, cuts[cell], cuts[cell + 1]):
                if intersect(box, wanted) is not None:
                    yield cell, box


class _Boxes:
    """Cells that are listed one by one, each as its boxes."""

    def __init__(self, cells: list[Any]) -> None:
        if not all(type(cell) is list and cell for cell in cells):
            raise MalformedError("a cell of a layout is malformed")
        boxes = [box for cell in cells for box in cell]
        if not boxes or not all(
            type(box) is list
            and len(box) == len(boxes[0]) <= 2 * limits.DIMENSIONS
            and len(box) % 2 == 0
            and all(type(value) is int and 0 <= value <= limits.TENSOR_BYTES for value in box)
            for box in boxes
        ):
            raise MalformedError("a box of a layout is malformed")
        self.count = len(cells)
        self._cell_of = [number for number, cell in enumerate(cells) for _ in cell]
        self._offsets, self._sizes = np.hsplit(np.array(boxes, np.int64), 2)
        self._shape: Shape | None = tuple((self._offsets + self._sizes).max(axis=0).tolist())
        if not self._sizes.all() or not tiles(boxes, self._shape):
            self._shape = None

    def fits(self, shape: Shape) -> bool:
        return shape == self._shape

    def overlapping(self, shape: Shape, wanted: Box) -> Iterator[tuple[int, Box]]:
        start, size = np.array(wanted, np.int64)
        meets = (self._offsets < start + size) & (start < self._offsets + self._sizes)
        for box in np.flatnonzero(meets.all(axis=1)).tolist():
            offsets, sizes = self._offsets[box].tolist(), self._sizes[box].tolist()
            yield self._cell_of[box], (tuple(offsets), tuple(sizes))


def chunks_overlapping(entry: TensorEntry, stored: Box, wanted: Box) -> range:
    """Return the chunks of a stored box from the first with a ``wanted`` element to the last."""
    item = ITEM_SIZES[entry.dtype]
    if stored == wanted:
        return range(chunk_count(math.prod(stored[1]) * item))
    if (common := intersect(stored, wanted)) is None:
        return range(0)
    start, stop = bounding_stretch(stored[1], relative(common, stored[0]))
    return range(start * item // CHUNK_SIZE, chunk_count(stop * item))
