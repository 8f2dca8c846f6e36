"""Wrappers that say how a value is spread over ranks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass
class PerRank(Generic[T]):
    """State that differs by rank. ``restore`` gives each rank its own ``value`` back."""

    value: T


class Sharded:
    """The box of a larger tensor that this rank holds, where it is not a ``DTensor``.

    Rows 4 to 8 of a 16 x 3 matrix are ``Sharded(rows, global_shape=(16, 3), offsets=(4, 0))``.
    """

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

    def __repr__(self) -> str:
        return (
            f"Sharded(<shape {tuple(self.local.shape)}>, global_shape={self.global_shape}, "
            f"offsets={self.offsets})"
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
