"""A checkpoint that is one file."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate

from ckptfast.format.boxes import Box
from ckptfast.format.container import Container, damaged
from ckptfast.format.contents import read_extra, read_index
from ckptfast.format.nodes import Node
from ckptfast.format.schema import TensorEntry, chunk_count
from ckptfast.format.walk import validate
from ckptfast.reading.checkpoint import Extent
from ckptfast.reading.native import NativeCheckpoint


class SingleCheckpoint(NativeCheckpoint):
    def __init__(self, container: Container) -> None:
        super().__init__(container)
        self.name, self.identity = container.name, container.digest.hex()

    @cached_property
    def _index(self) -> tuple[list[TensorEntry], list[int]]:
        """The entries, and the row of the chunk table at which each begins."""
        with self.container.parsing():
            entries = read_index(self.container)
        rows = [0, *accumulate(chunk_count(entry.nbytes) for entry in entries)]
        if rows[-1] != self.container.chunk_count:
            raise damaged(self.name, "its tensor index does not match its chunk table")
        return entries, rows

    @property
    def tensors(self) -> list[TensorEntry]:
        return self._index[0]

    @cached_property
    def tree(self) -> Node:
        tree = self.container.json("tree")
        with self.container.parsing():
            validate(tree, len(self.tensors))
        return tree

    @cached_property
    def extra(self) -> Node:
        with self.container.parsing():
            return read_extra(self.container, len(self.tensors))

    def extents(self, tensor: int, box: Box | None = None) -> Iterable[Extent]:
        entries, rows = self._index
        shape, row = entries[tensor].shape, rows[tensor]
        fields = self.container, row, 0, rows[tensor + 1] - row, (0,) * len(shape), shape
        return (tuple.__new__(Extent, fields),)  # Faster than its constructor.
