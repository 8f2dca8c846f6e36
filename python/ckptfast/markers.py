"""Wrappers that say how a value is spread over ranks."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Shape = tuple[int, ...]


@dataclass
class PerRank(Generic[T]):
    """State that differs by rank. ``restore`` gives each rank its own ``value`` back."""

    value: T


class Sharded:
    """The box of a larger tensor that this rank holds, where it is not a ``DTensor``.

    Rows 4 to 8 of a 16 x 3 matrix are ``Sharded(rows, global_shape=(16, 3), offsets=(4, 0))``.
    """

    _further: Sequence[tuple[torch.Tensor, Shape]] = ()

    def __init__(
        self, local: torch.Tensor, global_shape: Sequence[int], offsets: Sequence[int]
    ) -> None:
        self.local = local
        self.global_shape = tuple(map(operator.index, global_shape))
        self.offsets = tuple(map(operator.index, offsets))
        if not local.dim() == len(self.global_shape) == len(self.offsets) or any(
            start < 0 or start + size > whole
            for start, size, whole in zip(self.offsets, local.shape, self.global_shape, strict=True)
        ):
            raise ValueError(
                f"a shard of shape {tuple(local.shape)} at offsets {self.offsets} "
                f"does not lie within the global shape {self.global_shape}"
            )

    @classmethod
    def from_boxes(
        cls, boxes: Iterable[tuple[torch.Tensor, Sequence[int]]], global_shape: Sequence[int]
    ) -> Sharded:
        """Return a shard of several boxes of one tensor, given each as ``(tensor, offsets)``."""
        given = []
        for box in boxes:
            if not (isinstance(box, Sequence) and len(box) == 2 and hasattr(box[0], "dim")):
                raise TypeError("from_boxes takes a list of pairs, each (tensor, offsets).")
            given.append(cls(box[0], global_shape, box[1]))
        if not given:
            raise ValueError("from_boxes needs a box. On a rank that holds none, omit the key.")
        if len(dtypes := {str(each.local.dtype) for each in given}) > 1:
            raise ValueError(f"the boxes of a tensor need one dtype, not {sorted(dtypes)}")
        held = sorted((s for s in given if s.local.numel()), key=operator.attrgetter("offsets"))
        first, *further = held or given[:1]
        if further and any(each.local.is_meta for each in held):
            raise ValueError("a box is on the meta device. Give each of several boxes its memory.")
        _check_disjoint([(each.offsets, tuple(each.local.shape)) for each in held])
        first._further = [(each.local, each.offsets) for each in further]
        return first

    @property
    def boxes(self) -> list[tuple[torch.Tensor, Shape]]:
        """Each box with its offsets, in their order. ``local`` and ``offsets`` are the first."""
        return [(self.local, self.offsets), *self._further]

    def __repr__(self) -> str:
        if self._further:
            return f"Sharded(<{len(self.boxes)} boxes>, global_shape={self.global_shape})"
        return (
            f"Sharded(<shape {tuple(self.local.shape)}>, global_shape={self.global_shape}, "
            f"offsets={self.offsets})"
        )


def _check_disjoint(boxes: list[tuple[Shape, Shape]]) -> None:
    """Raise if two of these boxes, which are sorted by their offsets, overlap."""
    for number, (at, shape) in enumerate(boxes):
        for later, sizes in map(boxes.__getitem__, range(number + 1, len(boxes))):
            if at and later[0] >= at[0] + shape[0]:
                break
            spans = zip(at, shape, later, sizes, strict=True)
            if all(a < b + n and b < a + m for a, m, b, n in spans):
                raise ValueError(
                    f"the boxes of shape {shape} at offsets {at} and of shape {sizes} at offsets "
                    f"{later} overlap. Give each element one box."
                )


class FlatShard(Sharded):
    """A shard of consecutive elements of a row-major tensor, from element ``start``.

    It is internal. ``local`` is flat, and is empty on a rank that holds none of the tensor.
    """

    def __init__(self, local: torch.Tensor, global_shape: Sequence[int], start: int) -> None:
        self.local = local
        self.global_shape = self.shape = tuple(global_shape)
        self.start, self.offsets = start, (start,)

    def __repr__(self) -> str:
        return f"FlatShard(<{len(self.local)} elements>, {self.global_shape}, start={self.start})"
