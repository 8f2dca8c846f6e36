"""How far apart the tensors of two checkpoints are, measured in bounded memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from ckptfast.format.schema import ITEM_SIZES
from ckptfast.pipeline.staging import INTEGERS
from ckptfast.reading.batches import BatchReader, FlatRange, plan_batches
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.runtime.progress import Progress, metered

_STEP = 1 << 18  # Elements that are widened at a time.


@dataclass
class Distance:
    elements: int
    same_dtype: bool
    differing: int = 0
    """Elements whose bits differ or, between two dtypes, whose values do."""
    largest: float | None = 0.0
    """The largest absolute difference. ``None`` if the dtype has no arithmetic."""
    squared_error: float = 0.0
    squared_norm: float = 0.0
    values: tuple[complex, complex] | None = None
    """The two values, if each tensor has just one."""

    @property
    def identical(self) -> bool:
        return self.same_dtype and not self.differing

    @property
    def relative(self) -> float | None:
        """The norm of the difference over that of the first tensor's finite elements."""
        if self.largest is None or not self.squared_norm:
            return None
        return math.sqrt(self.squared_error / self.squared_norm)

    def add(self, old: torch.Tensor, new: torch.Tensor) -> None:
        differs = _bits_differ(old, new) if self.same_dtype else None
        wide = torch.complex128 if old.is_complex() or new.is_complex() else torch.float64
        try:
            old, new = old.to(wide), new.to(wide)
        except RuntimeError:  # Packed and opaque dtypes.
            self.largest = None
            self.differing += old.numel() if differs is None else int(differs.sum())
            return
        if self.elements == 1:
            self.values = old.item(), new.item()
        if differs is None:
            differs = (old != new) & ~(old.isnan() & new.isnan())
        self.squared_norm += float(old.abs().nan_to_num(0, 0, 0).square().sum())
        if (count := int(differs.sum())) and self.largest is not None:
            error = torch.where(differs, (new - old).abs(), 0)
            self.differing += count
            self.squared_error += float(error.square().sum())
            if not math.isnan(self.largest):
                self.largest = max(float(error.max()), self.largest)  # A NaN in front stays.


def _bits_differ(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    integer = INTEGERS[min(8, old.element_size())]
    differs = old.view(integer) != new.view(integer)
    return differs if differs.numel() == old.numel() else differs.view(-1, 2).any(1)


def measure(
    first: Checkpoint,
    second: Checkpoint,
    pairs: list[tuple[int, int]],
    timeout: float,
    progress: Progress,
) -> dict[tuple[int, int], Distance]:
    """The distance within each pair of tensor ids. The two of a pair have one shape."""
    entries = [(first.tensors[a], second.tensors[b]) for a, b in pairs]
    distances = [Distance(math.prod(a.shape), a.dtype == b.dtype) for a, b in entries]
    total = sum(a.nbytes + b.nbytes for a, b in entries)
    sizes = (
        (position, a.shape, max(ITEM_SIZES[a.dtype], ITEM_SIZES[b.dtype]))
        for position, (a, b) in enumerate(entries)
    )
    with metered(progress if pairs else None, "Comparing", total, timeout) as meter:
        readers = BatchReader(first, meter), BatchReader(second, meter)
        for batch in plan_batches(sizes):
            olds, news = (
                reader.read([FlatRange(pairs[at][side], start, stop) for at, start, stop in batch])
                for side, reader in enumerate(readers)
            )
            for stretch, old, new in zip(batch, olds, news, strict=True):
                distance = distances[stretch.tensor]
                whole = old.numel() == distance.elements and distance.same_dtype
                if whole and np.array_equal(
                    old.view(torch.uint8).numpy(), new.view(torch.uint8).numpy()
                ):
                    continue
                for start in range(0, old.numel(), _STEP):
                    distance.add(old[start : start + _STEP], new[start : start + _STEP])
    return dict(zip(pairs, distances, strict=True))
