"""The strides that a tensor gets back. Its stored bytes are row-major whatever they are."""

from __future__ import annotations

from collections.abc import Sequence

Strides = tuple[int, ...]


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


def kept(shape: Sequence[int], strides: Sequence[int]) -> Strides | None:
    """What ``TensorEntry.strides`` is for a tensor with this shape and these strides."""
    return tuple(strides) if is_permuted(shape, strides) else None


def resized(shape: Sequence[int], strides: Sequence[int] | None, new: Sequence[int]) -> Strides:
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
