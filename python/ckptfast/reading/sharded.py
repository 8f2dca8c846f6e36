"""An open collective checkpoint. It opens only the shards that are asked for."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar, cast

from ckptfast.errors import CheckpointNotFoundError, CorruptCheckpointError, problem_of
from ckptfast.format import walk
from ckptfast.format.bases import Bases
from ckptfast.format.boxes import Box, origin
from ckptfast.format.container import Container, Role, damaged
from ckptfast.format.names import shard_name
from ckptfast.format.nodes import Node
from ckptfast.format.schema import TensorEntry
from ckptfast.format.sharded.index import RootIndex, ShardIndex
from ckptfast.format.sharded.layout import Layout, chunks_overlapping
from ckptfast.reading.checkpoint import Extent, Request, WholeRequests
from ckptfast.reading.handles import OPEN_AT_ONCE, OpenFiles
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.records import Problem
from ckptfast.runs.references import open_base
from ckptfast.runs.step_folder import committed_id
from ckptfast.runtime.waiting import Future, in_parallel
from ckptfast.storage.base import Location, ReadHandle, ReplacedError

T = TypeVar("T")


class _SlotTensor(NamedTuple):
    """A tensor that the root's write plan places, by its slot in that plan.

    If each rank's copy of it was stored separately, ``copy`` says which one is meant.
    """

    slot: int
    copy: int = 0


class _RankTensor(NamedTuple):
    """A tensor that lies whole in one shard, by that shard's id for it."""

    rank: int
    tensor: int


_Source = _SlotTensor | _RankTensor


class ShardedCheckpoint(NativeCheckpoint):
    """A root and its shards. One thread calls it at a time; any thread may read its extents."""

    def __init__(self, folder: Location, root: Container) -> None:
        super().__init__(root)
        self.name, self.identity = str(folder), root.save_id.hex()
        self._folder = folder
        self._files = OpenFiles()
        self.prefetched: dict[str, Future[ReadHandle]] = {}
        """By name, the shards whose opening began before the root had been read."""
        self._shards: dict[int, ShardIndex | CorruptCheckpointError] = {}
        with root.parsing():
            self._index = RootIndex(root)
        self._tensors = list(self._index.entries)
        self._sources: dict[int, _Source] = {}
        """By id, where each tensor lies that was appended to the root's index."""
        self._appended: dict[tuple[type, _Source], int] = {}

    @property
    def _root_tensor_count(self) -> int:
        return len(self._index.entries)

    @property
    def tensors(self) -> list[TensorEntry]:
        return self._tensors

    def layout_of(self, tensor: int) -> Layout | None:
        if tensor in self._sources:
            return None
        with self.container.parsing():
            layout = self._index.layout(self._index.slot_of_tensor[tensor])
        return layout if layout.is_sharded else None

    def ranks_of(self, ranked: Node) -> Sequence[int]:
        with self.container.parsing():
            return self._index.ranked(ranked)[0]

    def rank_node(self, ranked: Node, rank: int) -> Node:
        with self.container.parsing():
            at = self._index.ranked(ranked)[1]
        shard = self.shard(rank)
        with shard.container.parsing():
            node = shard.node_at(at, in_extra=ranked["a"].get("in") == "extra")
        return walk.renumber(node, lambda tensor: self._global_id(rank, shard, tensor))

    def _global_id(self, rank: int, shard: ShardIndex, tensor: int) -> int:
        """Return this checkpoint's id for a shard's tensor, appending it to the index if new."""
        slot = int(shard.slots[tensor])
        source: _Source
        if slot < 0:
            source = _RankTensor(rank, tensor)
        elif (known := self._index.tensor_of(slot)) is not None:
            return known
        elif self._index.is_apart(slot):
            with self.container.parsing():
                source = _SlotTensor(slot, self._index.layout(slot).position_of(rank))
        else:
            source = _SlotTensor(slot)
        key = (type(source), source)  # As tuples, the two kinds can be equal.
        if key not in self._appended:
            with shard.container.parsing():
                self._index.check_size(shard.entries[tensor].nbytes)
                self._tensors.append(shard.entries[tensor])
            self._appended[key] = len(self._tensors) - 1
            self._sources[self._appended[key]] = source
        return self._appended[key]

    def extents(self, tensor: int, box: Box | None = None) -> Iterable[Extent]:
        entry, source = self._tensors[tensor], self._sources.get(tensor)
        if source is None:
            source = _SlotTensor(self._index.slot_of_tensor[tensor])
        whole = ((0,) * len(entry.shape), entry.shape)
        wanted = box or whole
        if not math.prod(wanted[1]):
            return []
        if isinstance(source, _RankTensor):
            shard = self.shard(source.rank)
            with shard.container.parsing():
                rows = shard.rows(source.tensor, 0, chunks_overlapping(entry, whole, wanted))
            return [Extent(shard.container, *row, *whole) for row in rows]
        found = []
        with self.container.parsing():
            writers = self._index.writers(*source, entry, wanted)
            if cast(ReadHandle, self.container.source).remote:
                writers = self._with_shards_opened(writers, operator.itemgetter(0))
            for rank, stored, chunks in writers:
                shard = self.shard(rank)
                start = origin(stored[0], entry.shape) if any(stored[0]) else 0
                with shard.container.parsing():
                    for row in shard.rows(shard.tensor_of(source.slot), start, chunks):
                        found.append(Extent(shard.container, *row, *stored))
        return found

    def whole_requests(self, requests: Sequence[Request]) -> Iterable[WholeRequests]:
        """Find the requests for a stored box of one chunk, as those for small tensors are."""
        found: dict[int, WholeRequests] = {}
        slots = self._index.slot_of_tensor
        for at, request in enumerate(requests):
            if (tensor := request.tensor) in self._sources:
                continue
            entry, slot, box = self._tensors[tensor], slots[tensor], request.box
            if (single := self._index.single_chunk(slot, entry, box)) is None:
                continue
            rank, start, stored = single
            if stored != box and (box is not None or stored[1] != request.into.shape):
                continue
            if rank not in self._shards:
                self._cache_shard(rank)
            shard = self._shards.get(rank)  # ``extents`` reports any damage.
            if type(shard) is ShardIndex and (row := shard.first_row(slot, start)) is not None:
                if rank not in found:
                    found[rank] = WholeRequests(shard.container, [], [])
                found[rank].positions.append(at)
                found[rank].rows.append(row)
        yield from found.values()

    def _with_shards_opened(self, items: Iterable[T], rank_of: Callable[[T], int]) -> Iterator[T]:
        """Yield the items. On remote storage, first open their ranks' shards in parallel."""
        items, remote = iter(items), cast(ReadHandle, self.container.source).remote
        while remote and (batch := list(itertools.islice(items, OPEN_AT_ONCE // 2))):
            if closed := [rank for rank in set(map(rank_of, batch)) if rank not in self._shards]:
                in_parallel(self._cache_shard, closed)
            yield from batch
        yield from items

    def _cache_shard(self, rank: int) -> None:
        """Open a rank's shard, and remember it or the damage that prevents opening it."""
        try:
            self._shards[rank] = self._open_shard(rank)
        except CorruptCheckpointError as error:
            self._shards[rank] = error

    def shard(self, rank: int) -> ShardIndex:
        """Return the index of a rank's shard, opening it if necessary. Raise if it is damaged."""
        if rank not in self._shards:
            self._cache_shard(rank)
        shard = self._shards[rank]
        if isinstance(shard, CorruptCheckpointError):
            raise shard.with_traceback(None)  # Each raise would lengthen the old one.
        return shard

    def open_shards(self) -> dict[int, Container]:
        """Return the shards that have been opened so far, by rank."""
        return {r: s.container for r, s in self._shards.items() if isinstance(s, ShardIndex)}

    def _open_shard(self, rank: int) -> ShardIndex:
        """Open a rank's shard, and raise unless it is the very file that the root lists."""
        with self.container.parsing():
            size, digest = self._index.shard(rank)
        reopen = functools.partial(_open_shard_file, self._folder, self.container.save_id, rank)
        early = self.prefetched.pop(shard_name(self.container.save_id, rank), None)
        shard = Container(self._files.add(_prefetched_handle(early) or reopen(), reopen))
        if (shard.role, shard.source.size, shard.digest) != (Role.SHARD, size, digest):
            whose = "another rank" if shard.save_id == self.container.save_id else "another save"
            raise damaged(
                shard.name, f"it is not the shard that rank {rank} wrote, but from {whose}"
            )
        self.bases[shard] = Bases(shard, functools.partial(self._open_base, rank))
        with shard.parsing():
            return ShardIndex(shard, self._index.slot_count)

    def _open_base(self, rank: int, save_id: bytes) -> ReadHandle:
        """Open the shard of an earlier save that this rank's incremental shard refers to."""

        def reopen() -> ReadHandle:
            try:
                return open_base(self._folder, self.summary, save_id, rank)[1]
            except CorruptCheckpointError:
                _raise_if_replaced(self._folder, self.container.save_id)
                raise

        return self._files.add(reopen(), reopen)

    def all_tensors(self) -> list[TensorEntry]:
        shared = self._index.slot_of_tensor
        for rank in self._with_shards_opened(range(self._index.world_size), int):
            try:
                shard = self.shard(rank)
                for tensor in shard.tensors_outside(shared):
                    self._global_id(rank, shard, tensor)
            except CorruptCheckpointError:
                continue  # check_files reports it.
        return self._tensors

    def stored_sizes(self) -> list[int]:
        sizes = [0] * len(self.all_tensors())
        for tensor in range(len(sizes)):
            for file, row, _, chunks, _, _ in self.extents(tensor):
                sizes[tensor] += file.total("stored_size", row, row + chunks)
        return sizes

    def check_files(self) -> Iterator[Container | Problem]:
        yield self.container
        for rank in self._with_shards_opened(range(self._index.world_size), int):
            try:
                shard = self.shard(rank)
                with shard.container.parsing():
                    shard.node_at([])
                    for tensor in range(len(shard.entries)):
                        self._global_id(rank, shard, tensor)
            except CorruptCheckpointError as error:
                yield problem_of(error)
            else:
                yield shard.container

    def close(self) -> None:
        self.prefetched.clear()
        self._files.close()
        super().close()


def _prefetched_handle(early: Future[ReadHandle] | None) -> ReadHandle | None:
    """Wait for a shard that is being opened. Return ``None`` if there is none or it is missing."""
    with suppress(CheckpointNotFoundError):  # Opening it again finds out why.
        return early.result(None) if early else None
    return None


def _open_shard_file(folder: Location, save_id: bytes, rank: int) -> ReadHandle:
    """Open a rank's shard. If it is missing, the checkpoint is either replaced or damaged."""
    shard = folder / shard_name(save_id, rank)
    with suppress(CheckpointNotFoundError):
        return shard.open()
    _raise_if_replaced(folder, save_id)
    raise damaged(str(shard), f"this shard, of rank {rank}, is missing")


def _raise_if_replaced(folder: Location, save_id: bytes) -> None:
    """Raise ``ReplacedError`` unless the save ``save_id`` is still the one committed here."""
    if committed_id(folder) != save_id:
        raise ReplacedError(f"{folder} was replaced or deleted while being read.")
