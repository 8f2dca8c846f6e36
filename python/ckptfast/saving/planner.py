"""Rank 0's plan for a collective save: which tensors there are, and who writes which bytes.

Each rank gives a description of its tensors and its position in each pattern of sharding
(``shards.Description``). Ranks with equal descriptions form a class, so the work is linear in ranks
times patterns plus classes times tensors.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ckptfast.errors import StateMismatchError
from ckptfast.format.boxes import tiles
from ckptfast.format.json_text import encode_json
from ckptfast.format.schema import TensorEntry
from ckptfast.format.sharded.layout import Portion, Split, cell_count, to_progressions
from ckptfast.ranks.communicator import name_ranks
from ckptfast.records import KeyPath, key_name

Ints = npt.NDArray[np.int64]

# Every holder reads all shares on a load, so these bound the files that a rank has to open.
_MOST_WRITERS = 256
_LEAST_SHARE = 64 << 10


class Slot(NamedTuple):
    """A tensor of one path, dtype, shape and pattern, whichever ranks hold it."""

    entry: TensorEntry
    layout: int
    portion: Portion
    is_per_rank: bool
    """Whether it is under a ``PerRank``, so that each holder stores all that it holds."""


@dataclass(frozen=True)
class WritePlan:
    """All the tensors of a collective save, and the layouts that say which ranks hold them."""

    slots: list[Slot]
    layouts: list[dict[str, Any]]
    left_out: Sequence[KeyPath] = ()


class PlanMessages(NamedTuple):
    """What the ranks are told of a plan, as JSON. ``Description.rank_plan`` reads it."""

    by_class: dict[str, Any]
    by_rank: list[Any]


class _Class:
    """The ranks that gave the same description, and their positions in each of its patterns."""

    def __init__(self, description: Any, ranks: list[int], positions: Sequence[Any]) -> None:
        self.patterns, self.tensors, self.left_out, self.idle = description
        self.ranks = np.array(ranks, np.int64)
        table = np.array([positions[rank] for rank in ranks], np.int64)
        widths = [2 * len(each[1]) * each[2] if each[0] else 2 for each in self.patterns]
        self.positions = np.hsplit(table, np.cumsum(widths, dtype=np.int64))


class _Arrangement(NamedTuple):
    """A layout, with its holders in the order of their cells."""

    fields: dict[str, Any]
    holders: Ints
    bounds: Ints

    def padded(self, total: int) -> int:
        """Return the size to divide a pool by. The padding leaves the last holders no share."""
        copies, cells = int(np.diff(self.bounds).max()), len(self.bounds) - 1
        return max(total, total * copies // _MOST_WRITERS, _LEAST_SHARE * cells * copies)

    def places(self, world_size: int) -> Ints:
        """Return by rank: its place among the holders of its cell, their number, the first."""
        copies = np.diff(self.bounds)
        first = np.repeat(self.bounds[:-1], copies)
        places = np.zeros((world_size, 3), np.int64)
        places[self.holders] = np.stack(
            [np.arange(len(first)) - first, np.repeat(copies, copies), self.holders[first]], axis=1
        )
        return places


def make_plan(
    digests: Sequence[str], positions: Sequence[Any], descriptions: Mapping[str, Any]
) -> tuple[WritePlan, PlanMessages]:
    """Match the ranks' tensors, and divide the bytes of each evenly between its holders.

    ``digests`` and ``positions`` are by rank; ``descriptions`` is by digest.
    """
    members: dict[str, list[int]] = defaultdict(list)
    for rank, digest in enumerate(digests):
        members[digest].append(rank)
    classes = [_Class(descriptions[digest], ranks, positions) for digest, ranks in members.items()]
    if idle := set.intersection(*(set(group.idle) for group in classes)):
        raise StateMismatchError(f"{min(idle)} matches nothing in the state of any rank.")
    entries, is_per_rank, sources, slots_by_class = _find_slots(classes)

    arrangements: list[_Arrangement] = []
    by_source: dict[tuple[tuple[int, int], ...], int] = {}
    by_text: dict[bytes, int] = {}
    for entry, source in zip(entries, sources, strict=True):
        if source not in by_source:
            arrangement = _arrange_holders(entry, [(classes[c], pattern) for c, pattern in source])
            by_source[source] = by_text.setdefault(encode_json(arrangement.fields), len(by_text))
            if by_source[source] == len(arrangements):
                arrangements.append(arrangement)
    slots = _pool_slots(
        entries, is_per_rank, [by_source[source] for source in sources], arrangements
    )

    probes: dict[tuple[int, str, bool], int] = {}
    for number in sorted(range(len(slots)), key=lambda number: -slots[number].portion.size):
        slot = slots[number]
        probes.setdefault((slot.layout, slot.entry.kind, slot.is_per_rank), number)
    probed = set(probes.values())

    messages = PlanMessages({}, [None] * len(digests))
    places = [arrangement.places(len(digests)) for arrangement in arrangements]
    for digest, group, numbers in zip(members, classes, slots_by_class, strict=True):
        layouts = sorted({slots[number].layout for number in numbers})
        messages.by_class[digest] = [
            int(group.ranks[0]),
            layouts,
            [[n, slots[n].layout, *slots[n].portion, n in probed] for n in numbers],
        ]
        own = np.zeros((len(group.ranks), len(layouts), 3), np.int64)
        for column, layout in enumerate(layouts):
            own[:, column] = places[layout][group.ranks]
        for rank, row in zip(members[digest], own.reshape(len(own), -1).tolist(), strict=True):
            messages.by_rank[rank] = row
    left_out = dict.fromkeys(tuple(path) for group in classes for path in group.left_out)
    return WritePlan(slots, [each.fields for each in arrangements], list(left_out)), messages


def _find_slots(
    classes: list[_Class],
) -> tuple[list[TensorEntry], list[bool], list[tuple[tuple[int, int], ...]], list[list[int]]]:
    """Return by slot the entry, ``is_per_rank`` and (class, pattern) pairs; by class, the slots."""
    numbers: dict[Any, int] = {}
    entries: list[TensorEntry] = []
    sources: list[list[tuple[int, int]]] = []
    by_class = []
    for index, group in enumerate(classes):
        # Ranks may hold different numbers of a tensor's boxes.
        patterns = [encode_json(pattern[:2]) for pattern in group.patterns]
        own = []
        for path, dtype, shape, device, kind, flags, strides, is_per_rank, pattern in group.tensors:
            key = (tuple(path), dtype, tuple(shape), kind, flags, is_per_rank, patterns[pattern])
            own.append(numbers.setdefault(key, len(numbers)))
            if own[-1] == len(entries):
                fields = tuple(path), dtype, tuple(shape), device, kind, flags
                entries.append(TensorEntry(*fields, tuple(strides) if strides else None))
                sources.append([])
            sources[own[-1]].append((index, pattern))
        by_class.append(own)
    return entries, [key[-2] for key in numbers], [tuple(source) for source in sources], by_class


def _pool_slots(
    entries: list[TensorEntry],
    is_per_rank: list[bool],
    layouts: list[int],
    arrangements: list[_Arrangement],
) -> list[Slot]:
    """Return the slots, each with its place in a pool of bytes that its holders divide."""
    # Tensors of one dtype and kind compress alike, so even raw shares make even files.
    pools = [
        (n, own, e.dtype, e.kind) for e, own, n in zip(entries, is_per_rank, layouts, strict=True)
    ]
    totals: Counter[Any] = Counter()
    befores = []
    for entry, pool in zip(entries, pools, strict=True):
        befores.append(totals[pool])
        totals[pool] += entry.nbytes
    padded = {pool: arrangements[pool[0]].padded(total) for pool, total in totals.items()}
    return [
        Slot(entry, pool[0], Portion(before, entry.nbytes, padded[pool]), pool[1])
        for entry, pool, before in zip(entries, pools, befores, strict=True)
    ]


def _arrange_holders(entry: TensorEntry, source: list[tuple[_Class, int]]) -> _Arrangement:
    """Work out which ranks hold each cell of a tensor. Raise if a part of it is missing."""
    ranks = np.concatenate([group.ranks for group, _ in source])
    tables = [group.positions[pattern] for group, pattern in source]
    boxed, pattern, *_ = source[0][0].patterns[source[0][1]]
    has_sets = boxed and any(table.shape[1] > 2 * len(pattern) for table in tables)
    rows = tables[0] if has_sets else np.concatenate(tables)
    fields: dict[str, Any]
    has_part: Any
    if has_sets:
        fields, cells = _arrange_box_sets(entry, tables, ranks)
        replicas = ranks = ranks[cells >= 0]
        cells = cells[cells >= 0]
    elif boxed is None:
        has_part = rows[:, 1] > 0
        replicas = ranks = ranks[has_part]
        flat = entry._replace(shape=(math.prod(entry.shape),))
        fields, cells = _arrange_boxes(flat, rows[has_part], ranks)
        fields = {"stretches": fields["cuts"][0]}  # In one dimension, any tiling is a grid.
    elif boxed:
        has_part = rows[:, len(pattern) :].all(axis=1)
        ranks, rows = ranks[has_part], rows[has_part]
        fields, cells = _arrange_boxes(entry, rows, ranks)
        replicas = ranks
    else:
        has_part = rows[:, 0] >= 0
        ranks, (cells, replicas) = ranks[has_part], rows[has_part].T
        fields, count = {"splits": pattern}, cell_count([Split(*split) for split in pattern])
        if len(np.unique(cells)) != count:
            found = f"only {name_ranks(ranks.tolist())}" if len(ranks) else "no rank"
            raise StateMismatchError(
                f"part of the DTensor {key_name(entry.path)!r} is missing: it is cut into {count} "
                f"shards, and {found} of the group passed one. Every rank of its device mesh must "
                "be in the group, and must save it under the same key."
            )
    holders = ranks[np.lexsort((ranks, replicas, cells))]
    bounds = np.concatenate([[0], np.cumsum(np.bincount(cells))])
    return _Arrangement(
        {**fields, "holders": to_progressions(holders), "bounds": to_progressions(bounds)},
        holders,
        bounds,
    )


def _arrange_boxes(entry: TensorEntry, rows: Ints, ranks: Ints) -> tuple[dict[str, Any], Ints]:
    """Return the cells that the ranks' boxes make, as a grid if possible, and each rank's cell."""
    offsets, sizes = np.hsplit(rows, 2)
    cuts = [np.union1d(offsets[:, dim], [0, size]) for dim, size in enumerate(entry.shape)]
    count = math.prod(len(points) - 1 for points in cuts)
    if count <= len(rows):
        cells, exact = np.zeros(len(rows), np.int64), True
        for dim, points in enumerate(cuts):
            index = np.searchsorted(points, offsets[:, dim])
            exact = exact and bool((points[index + 1] - points[index] == sizes[:, dim]).all())
            cells = cells * (len(points) - 1) + index
        if exact and len(np.unique(cells)) == count:
            return {"cuts": [to_progressions(points) for points in cuts]}, cells
    boxes, cells = np.unique(rows, axis=0, return_inverse=True)
    if not tiles(boxes.tolist(), entry.shape):
        raise _untiled(entry, list(zip(ranks.tolist(), rows.tolist(), strict=True)))
    return {"boxes": boxes.tolist()}, cells.reshape(-1)


def _arrange_box_sets(
    entry: TensorEntry, tables: list[Ints], ranks: Ints
) -> tuple[dict[str, Any], Ints]:
    """Return the cells where some rank has several boxes, and each rank's cell: -1 for none."""
    dims = len(entry.shape)
    held = [row.reshape(-1, 2 * dims) for table in tables for row in table]
    numbers: dict[bytes, int] = {}
    cells = np.array(
        [
            numbers.setdefault(own.tobytes(), len(numbers)) if own[:, dims:].all() else -1
            for own in held
        ]
    )
    sets = [np.frombuffer(own, np.int64).reshape(-1, 2 * dims).tolist() for own in numbers]
    if not tiles([box for own in sets for box in own], entry.shape):
        pairs = zip(ranks.tolist(), held, strict=True)
        raise _untiled(entry, [(rank, box) for rank, own in pairs for box in own.tolist()])
    return {"box_sets": sets}, cells


def _untiled(entry: TensorEntry, boxes: list[tuple[int, list[int]]]) -> StateMismatchError:
    """Return the error for boxes, each given with its rank, that do not tile their tensor."""
    dims = len(entry.shape)
    shown = "; ".join(
        f"rank {rank} has {tuple(box[dims:])} at {tuple(box[:dims])}" for rank, box in boxes[:8]
    )
    return StateMismatchError(
        f"the shards of {key_name(entry.path)!r} overlap or leave a gap in its shape "
        f"{entry.shape}: {shown or 'all are empty'}{'; ...' * (len(boxes) > 8)}. Each element "
        "must lie in exactly one box. Ranks may share a box only if they share all their boxes."
    )
