"""What one rank holds of each tensor, and which chunks of that the plan asks it to write."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format.boxes import origin
from ckptfast.format.container import digest
from ckptfast.format.json_text import encode_json
from ckptfast.format.schema import TensorEntry
from ckptfast.format.sharded.layout import Portion
from ckptfast.markers import FlatShard, Sharded
from ckptfast.pipeline.table import Mask, TensorTable, changed_error, first_chunks, pick
from ckptfast.records import KeyPath, key_name
from ckptfast.tree import dtensors
from ckptfast.tree.flatten import Flat
from ckptfast.tree.index import lacks_memory

Replicas = Literal["verify", "trust"]

TRUSTED_KINDS = ("weight", "optimizer")
"""The kinds of tensor whose replicas ``replicas="trust"`` takes to be equal."""


class Sharding(NamedTuple):
    """How a tensor is divided between the ranks, and which part of it one rank holds."""

    pattern: Any
    """``(False, splits)``; ``(True, shape, count)`` for a ``Sharded`` of so many boxes;
    ``(None, shape)`` for a ``FlatShard``."""
    position: tuple[int, ...]
    """For those three in turn: the rank's cell and replica; the offsets and shape of each box; the
    start and length of its stretch."""


REPLICATED = Sharding((False, ()), (0, 0))


class WriteAssignment(NamedTuple):
    """This rank's part in writing one tensor."""

    slot: int
    """The number by which all ranks know the tensor."""
    layout: int
    portion: Portion
    probed: bool
    """Whether its first chunk is compared even when replicas are trusted."""
    position: int
    """This rank's place among the ranks that hold the same cell."""
    copies: int
    leader: int
    """The first of the ranks that hold the same cell."""


class RankPlan(NamedTuple):
    """One rank's part of the plan that rank 0 has made."""

    leader: int
    """The first rank with the same description."""
    assignments: dict[int, WriteAssignment]
    """By tensor id. A tensor without one is private: written whole, and compared with none."""


class ChunkPlan(NamedTuple):
    """Which rows of a rank's table it stores, and which it compares with their replicas."""

    store: Mask
    compare: Mask


class Description:
    """A rank's tensors as the planner sees them. ``shardings`` is by id, and omits whole tensors.

    ``left_out`` has the keys that a partial save dropped, and ``idle`` the patterns that met none.
    """

    def __init__(
        self,
        entries: Sequence[TensorEntry],
        shardings: Mapping[int, Sharding],
        per_rank: Collection[int] = (),
        left_out: Sequence[KeyPath] = (),
        idle: Sequence[str] = (),
    ) -> None:
        numbers: dict[Sharding, int] = {}
        self._planned, rows = [], []
        for tensor, entry in enumerate(entries):
            sharding, is_own = shardings.get(tensor, REPLICATED), tensor in per_rank
            if not is_own or sharding.pattern != REPLICATED.pattern or sharding.position[0] < 0:
                self._planned.append(tensor)
                rows.append((*entry, is_own, numbers.setdefault(sharding, len(numbers))))
        self.shared: Any = [[pattern for pattern, _ in numbers], rows, left_out, idle]
        """The patterns and the tensors, which are the same on ranks that play the same role."""
        self.positions = [number for _, position in numbers for number in position]
        """This rank's position in each of those patterns, joined."""
        self.shared_digest = digest(encode_json(self.shared)).hex()
        self.digest = digest(encode_json([self.shared_digest, self._planned, self.positions])).hex()
        """A digest of all that this rank's plan depends on."""

    def rank_plan(self, class_plan: Any, places: list[int]) -> RankPlan:
        """Join what the planner told this rank's class and what it told this rank alone."""
        leader, layouts, rows = class_plan
        by_layout = {layout: places[3 * n : 3 * n + 3] for n, layout in enumerate(layouts)}
        assignments = {
            tensor: WriteAssignment(slot, layout, Portion(*portion), probed, *by_layout[layout])
            for tensor, (slot, layout, *portion, probed) in zip(self._planned, rows, strict=True)
        }
        return RankPlan(leader, assignments)


class LocalShards:
    """The pieces that a rank holds: one for each non-empty box of each of its tensors.

    It refers to no tensor, so it serves every save of a state with the same structure. A process
    that ``is_alone`` must hold every tensor whole. ``name`` is the target, for error messages.
    """

    def __init__(self, flat: Flat, is_alone: bool, name: str) -> None:
        self.entries, self.per_rank = flat.entries, set() if is_alone else flat.per_rank
        self._structure = _structure_of(flat, is_alone)
        self._shardings: dict[int, Sharding] = {}
        self._in_boxes: dict[int, int] = {}
        """The first piece of each tensor whose pieces are views, by the tensor's id."""
        self._chunk_plan: tuple[RankPlan, Replicas, ChunkPlan] | None = None
        pieces: list[tuple[int, int, int]] = []
        wrapped: list[int] = []
        for number, (entry, tensor) in enumerate(zip(flat.entries, flat.tensors, strict=True)):
            if type(tensor) in dtensors.PLAIN_TENSORS:
                if size := entry.nbytes:
                    pieces.append((number, 0, size))
                continue
            if is_alone and dtensors.is_sharded(tensor):
                raise _only_a_shard(entry.path, name)
            try:
                boxes = [(0, entry.nbytes)] if is_alone else self._find_boxes(number, tensor)
            except UnsupportedTypeError as error:
                raise UnsupportedTypeError(
                    f"Cannot save {key_name(entry.path)!r}: {error}"
                ) from None
            first = len(pieces)
            pieces += ((number, *box) for box in boxes if box[1])
            if len(boxes) > 1:
                self._in_boxes[number] = first
            if dtensors.is_dtensor(tensor):
                wrapped += range(first, len(pieces))
        self.tensor_ids, self.origins, self.sizes = np.array(pieces, np.int64).reshape(-1, 3).T
        self._wrapped = np.array(wrapped, np.intp)
        self._ids: list[int] = self.tensor_ids.tolist()
        entries = list(map(flat.entries.__getitem__, self._ids))
        self._kinds, self._paths = (list(map(attrgetter(f), entries)) for f in ("kind", "path"))

    @staticmethod
    def of(flat: Flat, is_alone: bool, name: str) -> LocalShards:
        """Return those of the last save if the state has the same structure, or else new ones."""
        if is_alone and flat.local_shards:
            raise _only_a_shard(flat.local_shards[0], name)
        for known in _last.copy():
            if known._structure == _structure_of(flat, is_alone):
                return known
        _last[:] = [shards := LocalShards(flat, is_alone, name)]
        return shards

    def has_structure_of(self, other: LocalShards | None) -> bool:
        """Return whether ``other`` has the same pieces of the same tensors."""
        return other is self or (other is not None and other._structure == self._structure)

    def _find_boxes(self, number: int, tensor: Any) -> list[tuple[int, int]]:
        """Note how a tensor is sharded, and return the origin and size of each local box."""
        shape, nbytes = self.entries[number].shape, self.entries[number].nbytes
        boxes = dtensors.local_boxes(tensor)
        if dtensors.is_dtensor(tensor):
            splits, cell, replica = dtensors.position(tensor)
            position = -1 if cell is None else cell, replica if splits else 0
            self._shardings[number] = Sharding((False, splits), position)
        elif isinstance(tensor, FlatShard) and nbytes:
            self._shardings[number] = Sharding((None, shape), (tensor.start, len(tensor.local)))
        elif isinstance(tensor, Sharded) and nbytes and shape:
            places = tuple(n for part, at in tensor.boxes for n in (*at, *part.shape))
            self._shardings[number] = Sharding((True, shape, len(tensor.boxes)), places)
        return [(origin(offsets, shape), view.nbytes) for view, offsets in boxes]

    def table(self, flat: Flat, name: str) -> TensorTable:
        """Return the table of these pieces as they lie in the live tensors of ``flat``."""
        values = list(map(flat.tensors.__getitem__, self._ids))
        views = dtensors.local_tensors(values) if flat.shardings else values
        for number, first in self._in_boxes.items():
            boxes = dtensors.local_boxes(flat.tensors[number])
            views[first : first + len(boxes)] = [view for view, _ in boxes]
        wrappers: Any = pick(values, self._wrapped)
        table = TensorTable(views, self._kinds, self._paths, wrappers, self._wrapped)  # type: ignore[arg-type]
        # A state_dict() later in the walk may have resized a tensor, or freed its storage.
        is_resized = table.sizes != self.sizes
        for piece in np.flatnonzero(is_resized | ~table.is_backed).tolist():
            if is_resized[piece] or lacks_memory(table.tensors[piece]):
                raise changed_error(self._paths[piece], name)
        table.hash_on_gpus(name)
        return table

    @functools.cached_property
    def description(self) -> Description:
        """What this rank tells the planner. It is slow to make, so it waits until needed."""
        left_out, idle = self._structure[-2:]
        return Description(self.entries, self._shardings, self.per_rank, left_out, idle)

    def chunk_plan(self, plan: RankPlan, replicas: Replicas) -> ChunkPlan:
        """Return which chunks this rank stores and compares while no replicas differ."""
        known = self._chunk_plan
        if known is not None and known[0] is plan and known[1] == replicas:
            return known[2]
        firsts = first_chunks(self.sizes).tolist()
        store, compare = np.ones(firsts[-1], bool), np.zeros(firsts[-1], bool)
        for piece, (tensor, size) in enumerate(zip(self._ids, self.sizes.tolist(), strict=True)):
            own = plan.assignments.get(tensor)
            if own is None or own.copies == 1 or tensor in self.per_rank:
                continue
            first, end = firsts[piece : piece + 2]
            share = own.portion.share(own.position, size, own.copies)
            store[first : first + share.start] = store[first + share.stop : end] = False
            is_trusted = replicas == "trust" and self._kinds[piece] in TRUSTED_KINDS
            compare[first : first + own.probed if is_trusted else end] = True
        self._chunk_plan = plan, replicas, (chunks := ChunkPlan(store, compare))
        return chunks


_last: list[LocalShards] = []


def _structure_of(flat: Flat, is_alone: bool) -> tuple[Any, ...]:
    """Return all that the pieces depend on. Recalled entries are shared, so it compares quickly."""
    return is_alone, flat.entries, flat.shardings, flat.per_rank, flat.left_out, flat.idle


def _only_a_shard(path: KeyPath, name: str) -> UnsupportedTypeError:
    """Return the error for a sharded tensor in a save without a process group."""
    return UnsupportedTypeError(
        f"Cannot save {key_name(path)!r} to {name}: this process holds only a "
        "shard of it. Call save on all ranks, with group=torch.distributed.group.WORLD. For a "
        "Checkpointer, leave out distributed=False."
    )._about(name)
