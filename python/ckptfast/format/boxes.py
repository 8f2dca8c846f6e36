"""Row-major arithmetic on boxes: the rectangular parts of a tensor."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]
"""Offsets and shape."""
Strides = tuple[int, ...]


def stretch_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Boxes that hold, one after another, elements ``start`` to ``stop`` of an array."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        whole = (stop - start) // row if within == 0 else 0
        if whole:
            yield (index, *[0] * (len(shape) - 1)), (whole, *shape[1:])
            start += whole * row
        else:
            end = min(row, within + stop - start)
            for offsets, sizes in stretch_boxes(shape[1:], within, end):
                yield (index, *offsets), (1, *sizes)
            start += end - within


def intersect(first: Box, second: Box) -> Box | None:
    offsets = tuple(map(max, first[0], second[0]))
    shape = tuple(
        min(a + m, b + n) - start
        for a, m, b, n, start in zip(*first, *second, offsets, strict=True)
    )
    return (offsets, shape) if all(size > 0 for size in shape) else None


def relative(box: Box, origin: Shape) -> Box:
    return tuple(a - b for a, b in zip(box[0], origin, strict=True)), box[1]


def bounding_stretch(shape: Shape, box: Box) -> tuple[int, int]:
    """The shortest stretch of an array's elements that holds a box, which is not empty."""
    last = tuple(start + size - 1 for start, size in zip(*box, strict=True))
    return origin(box[0], shape), origin(last, shape) + 1


def tiles(boxes: Sequence[Sequence[int]], shape: Shape) -> bool:
    """Whether boxes, each its offsets and then its shape, cover ``shape`` exactly once.

    Moving every coordinate to a random place keeps the sum of the volumes equal to the whole if
    they tile it, and otherwise does so with a chance below 2**-58. That takes linear time.
    No size may be negative.
    """
    generator = random.Random()  # Not the global one, whose state belongs to the training run.
    moved: dict[tuple[int, int], int] = {}

    def place(dim: int, coordinate: int) -> int:
        if (dim, coordinate) not in moved:
            moved[dim, coordinate] = generator.getrandbits(64)
        return moved[dim, coordinate]

    def volume(box: Sequence[int]) -> int:
        return math.prod(
            place(dim, box[dim] + box[len(shape) + dim]) - place(dim, box[dim])
            for dim in range(len(shape))
        )

    return sum(map(volume, boxes)) == volume([*[0] * len(shape), *shape])


def origin(offsets: Shape, shape: Shape) -> int:
    """The row-major index of the element at ``offsets``."""
    index = 0
    for offset, size in zip(offsets, shape, strict=True):
        index = index * size + offset
    return index


def row_major(shape: Sequence[int]) -> Strides:
    return _packed(shape, range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last. It must have at least one."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_permuted(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the strides are not the row-major ones, yet leave neither gap nor overlap.

    A dimension of size 1 may have any stride. torch tells the memory format of a 1 x 1 convolution
    by such strides, so they count.
    """
    if not all(shape) or tuple(strides) == row_major(shape):
        return False
    packed = _packed(shape, _order(shape, strides))
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, packed, strict=True))


def stored_strides(shape: Sequence[int], strides: Sequence[int]) -> Strides | None:
    """What ``TensorEntry.strides`` is for a tensor with this shape and these strides."""
    return tuple(strides) if is_permuted(shape, strides) else None


def resize_strides(
    shape: Sequence[int], strides: Sequence[int] | None, new: Sequence[int]
) -> Strides:
    """Strides in the same order for the shape ``new``: a shard's from the whole, or the reverse."""
    if strides is None:
        return row_major(new)
    return tuple(strides) if tuple(new) == tuple(shape) else _packed(new, _order(shape, strides))


def _order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions, outermost first."""
    return sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))


def _packed(shape: Sequence[int], order: Sequence[int]) -> Strides:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)
