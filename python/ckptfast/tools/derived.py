"""A checkpoint whose tensors are worked out from those of another, as they are read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ckptfast.format.nodes import Node
from ckptfast.format.schema import TensorEntry
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.records import KeyPath, Problem
from ckptfast.runtime.progress import Meter


class DerivedCheckpoint(Checkpoint):
    """A subclass gives ``try_read``. Whoever opened ``source`` closes it."""

    def __init__(self, source: Checkpoint, tree: Node, entries: list[TensorEntry]) -> None:
        self.source, self._tree, self._entries = source, tree, entries
        self.name, self.format, self.identity = source.name, source.format, source.identity
        self.summary, self.checksummed = source.summary, source.checksummed

    @property
    def tree(self) -> Node:
        return self._tree

    @property
    def tensors(self) -> list[TensorEntry]:
        return self._entries

    @property
    def stored_bytes(self) -> int:
        return self.source.stored_bytes

    @property
    def left_out(self) -> Sequence[KeyPath]:
        return self.source.left_out

    def check(self, meter: Meter) -> Iterable[Problem]:
        return self.source.check(meter)

    def close(self) -> None:
        """It holds nothing open of its own."""
