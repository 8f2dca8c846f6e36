"""Row-major arithmetic: between boxes of a tensor and runs of its elements."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]
"""Offsets and shape."""

STAGING_BYTES = 32 << 20
"""How much is rearranged at a time where a tensor cannot be read or filled in place."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def run_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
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
            for offsets, sizes in run_boxes(shape[1:], within, end):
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


def bounding_run(shape: Shape, box: Box) -> tuple[int, int]:
    """The shortest run of an array's elements that holds a box, which is not empty."""
    first = last = 0
    for whole, start, size in zip(shape, *box, strict=True):
        first = first * whole + start
        last = last * whole + start + size - 1
    return first, last + 1


def cut(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))]


def copy_bits(into: torch.Tensor, source: torch.Tensor) -> None:
    """``copy_``, by way of integers where it can be: some dtypes have no copy of their own."""
    into, source = into.detach(), source.detach()
    integer = _INTEGERS.get(into.element_size())
    lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in (into, source))
    if into.dtype == source.dtype and integer is not None and not lazy:
        into, source = into.view(integer), source.view(integer)
    with torch.inference_mode(into.is_inference()):
        into.copy_(source)


def gather(into: torch.Tensor, source: torch.Tensor, start: int) -> None:
    """Fill the flat tensor ``into`` with the elements of ``source`` from ``start`` on."""
    source, done = source.detach(), 0
    for box in run_boxes(tuple(source.shape), start, start + into.numel()):
        count = math.prod(box[1])
        copy_bits(into[done : done + count].view(box[1]), cut(source, box))
        done += count
