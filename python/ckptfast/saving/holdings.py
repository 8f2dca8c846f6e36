"""What one rank has to save, and which bytes of it the plan asks it to write."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format.boxes import origin
from ckptfast.format.container import digest
from ckptfast.format.json_text import encode_json
from ckptfast.format.schema import TensorEntry
from ckptfast.format.sharded.layout import Portion
from ckptfast.markers import FlatShard, Sharded
from ckptfast.records import KeyPath, key_name
from ckptfast.tree import dtensors


class Piece(NamedTuple):
    """One non-empty box that this rank holds."""

    tensor: int
    origin: int
    nbytes: int


class Seat(NamedTuple):
    """This rank's part in writing one tensor."""

    slot: int
    layout: int
    portion: Portion
    probed: bool
    """Whether its first chunk is compared even when replicas are trusted."""
    position: int
    copies: int
    leader: int
    """The first of the ranks that hold the same cell."""

    def share(self, piece: Piece) -> range:
        """The chunks that this rank writes."""
        return self.portion.share(self.position, piece.nbytes, self.copies)


@dataclass(frozen=True)
class Assignment:
    leader: int
    """The first rank with the same description."""
    seats: dict[int, Seat]
    """By tensor id. A tensor without one is private: written whole, and compared with none."""


class Holdings:
    """A rank's tensors as the planner sees them. It keeps no reference to any of them.

    The description lists patterns and tensors, and is the same on ranks that play the same role. A
    pattern is ``[False, splits]``, ``[True, global shape]`` for a ``Sharded``, or ``[None, global
    shape]`` for a ``FlatShard``. The holdings give for each pattern in turn this rank's cell and
    replica, the offsets and shape of its box, or the start and length of its stretch.
    """

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.holdings: list[int] = []
        self.apart: set[int] = set()
        """Sharded tensors under a ``PerRank``, whose holders are not taken for replicas."""
        self.left_out: Sequence[KeyPath] = ()
        self.idle: Sequence[str] = ()
        """Of a partial save: the keys that this rank dropped, and the patterns that met none."""
        self._planned: list[int] = []
        self._rows: list[Any] = []
        self._patterns: dict[Any, int] = {}

    def add(
        self, tensor: int, entry: TensorEntry, pattern: Any, holding: Sequence[int], apart: bool
    ) -> None:
        key = (pattern, tuple(holding))
        if key not in self._patterns:
            self._patterns[key] = len(self._patterns)
            self.holdings += holding
        self._planned.append(tensor)
        self._rows.append((*entry, apart, self._patterns[key]))
        if apart:
            self.apart.add(tensor)

    @property
    def description(self) -> Any:
        return [[pattern for pattern, _ in self._patterns], self._rows, self.left_out, self.idle]

    def digests(self) -> tuple[str, str]:
        """One of the description, and one of all that the plan depends on."""
        described = digest(encode_json(self.description)).hex()
        return described, digest(encode_json([described, self._planned, self.holdings])).hex()

    def assignment(self, class_orders: Any, rank_orders: list[int]) -> Assignment:
        leader, layouts, rows = class_orders
        places = {layout: rank_orders[3 * n : 3 * n + 3] for n, layout in enumerate(layouts)}
        seats = {
            tensor: Seat(slot, layout, Portion(*portion), probed, *places[layout])
            for tensor, (slot, layout, *portion, probed) in zip(self._planned, rows, strict=True)
        }
        return Assignment(leader, seats)


def survey(
    entries: Sequence[TensorEntry],
    tensors: Sequence[torch.Tensor | Sharded],
    per_rank: Collection[int],
) -> tuple[Holdings, list[torch.Tensor]]:
    """Describe live tensors, and return a view of each piece. ``per_rank`` are the unshared ids."""
    holdings, views = Holdings(), []
    positions: dict[Any, dtensors.Position] = {}
    for number, (entry, tensor) in enumerate(zip(entries, tensors, strict=True)):
        pattern: Any = (False, ())
        holding: Sequence[int] = (0, 0)
        if not isinstance(tensor, Sharded) and type(tensor) in dtensors.PLAIN_TENSORS:
            # The common case, which needs no search for boxes.
            if number not in per_rank:
                holdings.add(number, entry, pattern, holding, False)
            if size := tensor.nbytes:
                holdings.pieces.append(Piece(number, 0, size))
                views.append(tensor.detach())
            continue
        try:
            if dtensors.is_dtensor(tensor):
                key = (id(tensor.device_mesh), tensor._spec)
                if (at := positions.get(key)) is None:
                    at = positions[key] = dtensors.position(tensor)
                boxes = dtensors.boxes_at(dtensors.local_tensor(tensor).detach(), entry.shape, at)
                pattern = (False, at.splits)
                holding = (-1 if at.cell is None else at.cell, at.replica if at.splits else 0)
            else:
                boxes = dtensors.local_boxes(tensor)
                if isinstance(tensor, FlatShard) and entry.nbytes:
                    pattern, holding = (None, entry.shape), (tensor.start, len(tensor.local))
                elif isinstance(tensor, Sharded) and entry.nbytes and entry.shape:
                    pattern, holding = (True, entry.shape), (*tensor.offsets, *tensor.local.shape)
        except UnsupportedTypeError as error:
            raise UnsupportedTypeError(f"Cannot save {key_name(entry.path)!r}: {error}") from None
        if number not in per_rank or pattern != (False, ()) or holding[0] < 0:
            holdings.add(number, entry, pattern, holding, number in per_rank)
        for view, offsets in boxes:
            holdings.pieces.append(Piece(number, origin(offsets, entry.shape), view.nbytes))
            views.append(view)
    return holdings, views
