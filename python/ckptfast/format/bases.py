"""Finds the chunks that an incremental shard references in earlier shards, its bases.

docs/reference/format/incremental.md specifies the bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ckptfast.errors import CorruptCheckpointError
from ckptfast.format import limits
from ckptfast.format.container import ByteSource, Container, Role, damaged
from ckptfast.format.schema import CHUNK, DELTA_CODEC, MalformedError
from ckptfast.runtime.waiting import in_parallel

BASE = np.dtype([("save_id", "V16"), ("size", "<u8"), ("digest", "V16")])
LINK = np.dtype(
    [("row", "<u4"), ("parent_file", "<u4"), ("parent_row", "<u4"), ("parent_hash", "<u8", (2,))]
)
LINKED_CHUNK = np.dtype([("chunk", CHUNK), ("link", LINK)])

Records = npt.NDArray[np.void]
Indices = npt.NDArray[np.intp]
Hashes = npt.NDArray[np.uint64]


class Chains(NamedTuple):
    """For some rows of a chunk table, the stored chunks that rebuild each row, oldest first.

    A chain is one whole chunk and the deltas that follow it.
    """

    owners: Indices
    """For each stored chunk, the position of its row among those asked for."""
    chunks: Records
    """Of ``LINKED_CHUNK``, with files numbered as the shard that was asked numbers them."""
    failed: dict[int, CorruptCheckpointError]
    """By position, the rows that lead to a file that is missing or damaged. They own nothing."""


def is_incremental(shard: Container) -> bool:
    """Return whether the shard needs chunks from the shards of earlier saves."""
    return shard.base_count > 0


def _linked_chunks(shard: Container) -> Records:
    """Return a shard's chunk table, with each row joined to the link to its delta's parent."""
    chunks = np.zeros(shard.chunk_count, LINKED_CHUNK)
    chunks["chunk"] = rows = shard.chunks()
    links = chunks["link"]
    if not is_incremental(shard):
        links["row"] = np.arange(len(rows))
        return chunks
    with shard.parsing():
        if shard.section_size("links") != len(rows) * LINK.itemsize:
            raise MalformedError("its links do not match its chunk table")
        links[:] = np.frombuffer(shard.section("links"), LINK)
        is_delta = rows["codec"] == DELTA_CODEC
        parents = links["parent_file"]
        if (is_delta != (parents != 0)).any() or (parents > shard.base_count).any():
            raise MalformedError("a delta in it does not name the chunk that it changes")
    links["row"] = np.where(rows["file"] == 0, np.arange(len(rows)), links["row"])
    return chunks


def _base_table(shard: Container) -> Records:
    """Return the save id, size and digest of each earlier shard that this shard needs."""
    return np.frombuffer(shard.section("bases") if is_incremental(shard) else b"", BASE)


class Bases:
    """The files of one shard, by number: 0 is the shard itself. Others are opened when needed.

    ``open_file`` takes a save id, and raises ``CorruptCheckpointError`` if that file is missing. A
    shard that is not incremental needs none.
    """

    def __init__(
        self, shard: Container, open_file: Callable[[bytes], ByteSource] | None = None
    ) -> None:
        self.shard, self._open_file = shard, open_file
        self._files: dict[int, Container | CorruptCheckpointError] = {0: shard}
        self._chunks: dict[int, Records] = {}

    @cached_property
    def table(self) -> Records:
        """The save id, size and digest of each file (rows of ``BASE``), by file number."""
        shard = self.shard
        own = np.array([(shard.save_id, shard.source.size, shard.digest)], BASE)
        return np.concatenate([own, _base_table(shard)])

    def file(self, number: int) -> Container:
        """Return the file with this number, opening it if needed.

        Raise if it is missing or damaged.
        """
        if number not in self._files:
            self._try_open(number)
        file = self._files[number]
        if isinstance(file, CorruptCheckpointError):
            raise file.with_traceback(None)
        return file

    def open(self, numbers: Iterable[int]) -> None:
        """On remote storage, open these files in parallel now.

        Local ones are opened when needed.
        """
        if getattr(self.shard.source, "remote", False):
            in_parallel(self._try_open, sorted(set(numbers) - self._files.keys()))

    def _try_open(self, number: int) -> None:
        """Open a base and check its size and digest. Cache the file, or the error if it is bad."""
        save_id, size, digest = self.table[number].item()
        assert self._open_file is not None
        try:
            file = Container(self._open_file(save_id))
            if (file.role, file.source.size, file.digest) != (Role.SHARD, size, digest):
                raise damaged(file.name, f"it is not the file that {self.shard.name} was built on")
            self._files[number] = file
        except CorruptCheckpointError as error:
            self._files[number] = error

    def chunks(self, number: int = 0) -> Records:
        """Return one file's chunk table as ``LINKED_CHUNK``, with this shard's file numbers."""
        if number not in self._chunks:
            file = self.file(number)
            chunks = _linked_chunks(file)
            if number:
                known = {save_id: at for at, save_id in enumerate(self.table["save_id"].tolist())}
                theirs = [known.get(id_, 0) for id_ in _base_table(file)["save_id"].tolist()]
                chunks["chunk"]["file"] = np.where(chunks["chunk"]["file"], 0, number)
                chunks["link"]["parent_file"] = np.take([0, *theirs], chunks["link"]["parent_file"])
            self._chunks[number] = chunks
        return self._chunks[number]

    def chains(self, rows: Indices, known_hashes: Hashes | None = None) -> Chains:
        """Return the stored chunks needed to rebuild these rows of the shard's chunk table.

        Deltas are followed back to a whole chunk. ``known_hashes`` gives, for each row, the raw
        hash of data that the caller already has: a chain stops early at a delta against that data.
        """
        owners, chunks = np.arange(len(rows)), self.chunks()[rows]
        levels, failed = [(owners, chunks)], dict[int, CorruptCheckpointError]()
        while True:
            goes_on = chunks["chunk"]["codec"] == DELTA_CODEC
            if known_hashes is not None:
                goes_on &= (chunks["link"]["parent_hash"] != known_hashes[owners]).any(axis=1)
            if not goes_on.any():
                break
            if len(levels) > min(len(self.table), limits.CHAIN):
                raise damaged(self.shard.name, "a chain of its deltas has no end")
            if known_hashes is None or len(levels) > 1:
                self.open(range(len(self.table)))
            owners, chunks = self._parents(owners[goes_on], chunks[goes_on], failed)
            levels.append((owners, chunks))
        owners, chunks = (np.concatenate(column[::-1]) for column in zip(*levels, strict=True))
        self.open(numbers := sorted(set(chunks["chunk"]["file"].tolist())))
        for number in numbers:
            inside = chunks["chunk"]["file"] == number
            try:
                self.file(number).check_places(chunks["chunk"][inside])
            except CorruptCheckpointError as error:
                failed |= dict.fromkeys(owners[inside].tolist(), error)
        order = np.argsort(owners, kind="stable")
        if failed:
            order = order[~np.isin(owners[order], list(failed))]
        return Chains(owners[order], chunks[order], failed)

    def _parents(
        self, owners: Indices, deltas: Records, failed: dict[int, CorruptCheckpointError]
    ) -> tuple[Indices, Records]:
        """Return the chunk that each delta changes, with its row's position, where it can be found.

        The rows whose base is missing or damaged are added to ``failed``.
        """
        parents, found = np.zeros_like(deltas), np.zeros(len(deltas), bool)
        for number in np.unique(deltas["link"]["parent_file"]).tolist():
            inside = deltas["link"]["parent_file"] == number
            try:
                parents[inside] = self._parents_in(number, deltas[inside])
                found |= inside
            except CorruptCheckpointError as error:
                failed |= dict.fromkeys(owners[inside].tolist(), error)
        return owners[found], parents[found]

    def _parents_in(self, number: int, deltas: Records) -> Any:
        """Return the chunks of one base that these deltas change. Raise if they do not match."""
        table, rows = self.chunks(number), deltas["link"]["parent_row"]
        if number and (rows < len(table)).all():
            parents = table[rows]
            if (
                (parents["chunk"]["file"] == number).all()
                and np.array_equal(parents["chunk"]["raw_hash"], deltas["link"]["parent_hash"])
                and np.array_equal(parents["chunk"]["raw_size"], deltas["chunk"]["raw_size"])
            ):
                return parents
        raise damaged(self.shard.name, "a delta in it changes a chunk that its bases lack")
