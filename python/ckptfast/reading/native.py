"""Reads and checks ckptfast's own format: the single file, and what it shares with sharded ones."""

from __future__ import annotations

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import cast

import numpy as np

from ckptfast.errors import CorruptCheckpointError, problem_of
from ckptfast.format.bases import Bases
from ckptfast.format.boxes import Box
from ckptfast.format.container import HEADER_SIZE, Container, damaged
from ckptfast.format.contents import read_extra, read_index, read_left_out
from ckptfast.format.nodes import Node
from ckptfast.format.schema import CHUNK_SIZE, ITEM_SIZES, ChunkTable, TensorEntry
from ckptfast.format.walk import validate
from ckptfast.pipeline.reader import ReadQueue
from ckptfast.pipeline.transfer import HOST, TARGET
from ckptfast.reading.checkpoint import Checkpoint, Extent, Request, WholeRequests
from ckptfast.records import KeyPath, Problem
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import ReadHandle

_ROWS_AT_ONCE = 1 << 16


class NativeCheckpoint(Checkpoint):
    """A checkpoint in ckptfast's own format: one file, or a root and its shards."""

    format = "ckptfast"

    def __init__(self, container: Container) -> None:
        self.container = container
        """The single file, or the root. The checkpoint owns its source."""
        self.summary, self.format_version = container.summary, container.version
        self.bases: dict[Container, Bases] = {}
        """For each shard that has been opened, the earlier files that it refers to."""

    def close(self) -> None:
        cast(ReadHandle, self.container.source).close()

    @property
    def stored_bytes(self) -> int:
        return self.container.source.size + self.summary.shard_bytes + self.summary.base_bytes

    @property
    def _root_tensor_count(self) -> int:
        """The number of tensors that ``tree`` and ``extra`` may refer to."""
        return len(self.tensors)

    @cached_property
    def tree(self) -> Node:
        tree = self.container.json("tree")
        with self.container.parsing():
            validate(tree, self._root_tensor_count)
        return tree

    @cached_property
    def extra(self) -> Node:
        with self.container.parsing():
            return read_extra(self.container, self._root_tensor_count)

    @cached_property
    def left_out(self) -> Sequence[KeyPath]:
        with self.container.parsing():
            return read_left_out(self.container)

    @abstractmethod
    def extents(self, tensor: int, box: Box | None = None) -> Iterable[Extent]:
        """Return extents that cover a box (offsets, shape) or the whole tensor, without overlap.

        It opens only the files that it needs, and raises ``CorruptCheckpointError``, naming the
        shard, for one that is missing, damaged or from another save.
        """

    @abstractmethod
    def whole_requests(self, requests: Sequence[Request]) -> Iterable[WholeRequests]:
        """Find, quickly, requests for exactly one stored box. ``extents`` serves all the others."""

    def check_files(self) -> Iterable[Container | Problem]:
        """Return each file of the checkpoint, opened, or the problem that prevents opening it."""
        return [self.container]

    def try_read(self, requests: Sequence[Request], meter: Meter) -> dict[int, Problem]:
        from ckptfast.reading.fill import read_requests

        whole = self.whole_requests(requests)
        return read_requests(self, self.extents, requests, ReadQueue(self.bases), meter, whole)

    def check(self, meter: Meter) -> Iterator[Problem]:
        """Check each file's chunks, padding and manifest, then name the tensors that are hit."""
        bad_rows: dict[str, dict[int, Problem]] = {}
        for file in self.check_files():
            if isinstance(file, Problem):
                yield file
                continue
            try:
                bad_rows[file.name] = check_chunks(file, ReadQueue(self.bases), meter)
                check_padding(
                    file.name, file.own_chunks(), HEADER_SIZE, file.data_end, file.source.read
                )
                for section in set(file.section_names()) - {"chunks"}:
                    file.section(section)
                file.check_tables()
            except CorruptCheckpointError as error:
                yield problem_of(error)

        try:
            entries = self.all_tensors()
        except CorruptCheckpointError as error:
            yield problem_of(error)
            entries = self.tensors
        for id_, entry in enumerate(entries):
            try:
                for file, row, first, chunks, _, shape in self.extents(id_):
                    size = math.prod(shape) * ITEM_SIZES[entry.dtype] - first * CHUNK_SIZE
                    if file.total("raw_size", row, row + chunks) != min(size, chunks * CHUNK_SIZE):
                        raise damaged(file.name, "its chunks do not match the size of the tensor")
                    if bad := bad_rows.get(file.name):
                        found = [bad.pop(at) for at in range(row, row + chunks) if at in bad]
                        yield from (dataclasses.replace(p, key=entry.path) for p in found[:1])
            except CorruptCheckpointError as error:
                yield dataclasses.replace(problem_of(error), key=entry.path)
        for bad in bad_rows.values():
            yield from bad.values()


def check_chunks(file: Container, reads: ReadQueue, meter: Meter) -> dict[int, Problem]:
    """Read and decode every chunk of a file, and return the problems by row of its chunk table."""
    problems: dict[int, Problem] = {}
    sizes = file.chunks()["raw_size"]
    for start in range(0, len(sizes), _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(sizes)))
        targets = np.zeros(len(rows), TARGET)
        targets["size"], targets["row"], targets["device"] = sizes[rows], rows, HOST
        reads.add_all(file, targets, rows)
        problems.update(reads.run({}, meter))
    return problems


def check_padding(
    name: str, rows: ChunkTable, start: int, stop: int, read: Callable[[int, int], bytes]
) -> None:
    """Raise unless the bytes from ``start`` to ``stop`` that lie in none of the chunks are zero.

    ``rows`` are the chunks in that range, in the file's order. ``read`` takes an offset and a size.
    """
    offsets = rows["offset"].astype(np.int64)
    begins, ends = np.append(start, offsets + rows["stored_size"]), np.append(offsets, stop)
    gaps = begins < ends
    for begin, end in zip(begins[gaps].tolist(), ends[gaps].tolist(), strict=True):
        if read(begin, end - begin) != bytes(end - begin):
            raise damaged(name, f"the padding at byte {begin} is not zero")


class SingleCheckpoint(NativeCheckpoint):
    """A checkpoint that is one file, with its tensors in the order of its index."""

    def __init__(self, container: Container) -> None:
        super().__init__(container)
        self.name, self.identity = container.name, container.digest.hex()

    @cached_property
    def _index(self) -> tuple[list[TensorEntry], list[int]]:
        """The tensor index, and the row of the chunk table at which each tensor begins."""
        with self.container.parsing():
            entries = read_index(self.container)
        sizes = [math.prod(entry.shape) * ITEM_SIZES[entry.dtype] for entry in entries]
        rows = [0, *accumulate([-(-size // CHUNK_SIZE) for size in sizes])]
        if rows[-1] != self.container.chunk_count:
            raise damaged(self.name, "its tensor index does not match its chunk table")
        return entries, rows

    @property
    def tensors(self) -> list[TensorEntry]:
        return self._index[0]

    def stored_sizes(self) -> list[int]:
        rows = self._index[1]
        ends = np.cumsum(self.container.chunks()["stored_size"], dtype=np.int64)
        return cast(list[int], np.diff(np.append(0, ends)[rows]).tolist())

    def extents(self, tensor: int, box: Box | None = None) -> Iterable[Extent]:
        entries, rows = self._index
        shape, row = entries[tensor].shape, rows[tensor]
        fields = self.container, row, 0, rows[tensor + 1] - row, (0,) * len(shape), shape
        return [tuple.__new__(Extent, fields)]

    def whole_requests(self, requests: Sequence[Request]) -> Iterable[WholeRequests]:
        entries, rows = self._index
        found = [
            at
            for at, (tensor, into, offsets) in enumerate(requests)
            if offsets is None and into.shape == entries[tensor].shape
        ]
        if found:
            yield WholeRequests(self.container, found, [rows[requests[at].tensor] for at in found])
