"""Many parts by column. A state may have 40,000 tensors, and a ``Part`` for each would be a sixth
of the stall, so the training thread does without them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import add, attrgetter
from typing import Any

import torch

from ckptfast.format.schema import TensorEntry
from ckptfast.pipeline.writer import Part

Wrappers = Sequence[torch.Tensor | None]


class WholeParts(Sequence[Part]):
    """A part for all of each live tensor, with the version that the tensor has now."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], entries: Sequence[TensorEntry], wrappers: Wrappers
    ) -> None:
        count = len(tensors)
        self.columns: dict[str, Sequence[Any]] = {
            "tensor": tensors,
            "start": [0] * count,
            "stop": list(map(attrgetter("nbytes"), tensors)),
            "kind": list(map(attrgetter("kind"), entries)),
            "store": [True] * count,
            "settled": [False] * count,
            "entry": entries,
            "wrapper": wrappers or [None] * count,
            "version": versions_of(tensors, wrappers),
        }

    def __len__(self) -> int:
        return len(self.columns["tensor"])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return Part._make(values[index] for values in self.columns.values())

    def __iter__(self) -> Iterator[Part]:
        return map(tuple.__new__, repeat(Part), zip(*self.columns.values(), strict=True))

    def clear(self) -> None:
        self.columns = dict.fromkeys(self.columns, ())


def column(parts: Sequence[Part], field: str) -> Sequence[Any]:
    if isinstance(parts, WholeParts):
        return parts.columns[field]
    return list(map(attrgetter(field), parts))


def versions_of(tensors: Sequence[torch.Tensor], wrappers: Wrappers) -> list[int]:
    try:
        versions = list(map(attrgetter("_version"), tensors))
    except RuntimeError:
        versions = list(map(_version, tensors))
    if set(map(type, wrappers)) - {type(None)}:
        return list(map(add, versions, map(_version, wrappers)))
    return versions


def _version(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version
