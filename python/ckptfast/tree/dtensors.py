"""Which part of a tensor this rank holds."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format.boxes import Shape, stretch_boxes
from ckptfast.format.sharded.layout import Split, boxes_of_cell, local_shape
from ckptfast.markers import FlatShard, Sharded

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
_REMEMBERED = 4096
_positions: dict[Hashable, tuple[weakref.ref[Any], Position]] = {}
_cached_boxes = functools.lru_cache(maxsize=_REMEMBERED)(boxes_of_cell)
_cached_local_shape = functools.lru_cache(maxsize=_REMEMBERED)(local_shape)


class Position(NamedTuple):
    """How a ``DTensor`` is cut, and which cell is here: ``None`` on a rank outside its mesh."""

    splits: tuple[Split, ...]
    cell: int | None
    replica: int
    """Equal on the ranks whose cells make up one whole copy of the tensor."""


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and often not needed.
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def local_tensor(tensor: torch.Tensor | Sharded) -> torch.Tensor:
    """Return the plain tensor in which this rank keeps its part, without a copy.

    Of a ``Sharded`` with several boxes it is the first. ``local_parts`` gives them all.
    """
    if type(tensor) in PLAIN_TENSORS:  # A restore asks this many times for each tensor.
        return tensor  # type: ignore[return-value]
    if isinstance(tensor, Sharded):
        return tensor.local
    if not is_dtensor(tensor):
        return tensor
    local = tensor._local_tensor
    wait = getattr(local, "trigger_wait", None)  # The result of a collective still in flight.
    return local if wait is None else wait()


def local_parts(tensor: torch.Tensor | Sharded) -> list[torch.Tensor]:
    """Return all the plain tensors in which this rank keeps its part."""
    if isinstance(tensor, Sharded):
        return [part for part, _ in tensor.boxes]
    return [local_tensor(tensor)]


def local_tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    """Return ``local_tensor`` of each value, several times as fast."""
    plain = frozenset(PLAIN_TENSORS)
    found = [v if type(v) in plain else getattr(v, "_local_tensor", v) for v in values]
    return found if plain.issuperset(map(type, found)) else list(map(local_tensor, values))


def is_sharded(tensor: torch.Tensor | Sharded) -> bool:
    """Return whether this rank lacks part of the tensor, or may."""
    if isinstance(tensor, FlatShard):
        return len(tensor.local) != math.prod(tensor.shape)
    if isinstance(tensor, Sharded):
        return True
    if not is_dtensor(tensor):
        return False
    return tensor.device_mesh.get_coordinate() is None or is_split(tensor)


def is_split(tensor: DTensor) -> bool:
    """Return whether the ranks of a ``DTensor``'s mesh hold different parts of it."""
    return any(
        size > 1 and not placement.is_replicate()
        for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    )


def local_boxes(tensor: torch.Tensor | Sharded) -> list[tuple[torch.Tensor, Shape]]:
    """Return detached views of what this rank holds, each with its offsets in the whole tensor."""
    local = local_tensor(tensor).detach()
    if isinstance(tensor, FlatShard):
        boxes = list(stretch_boxes(tensor.shape, tensor.start, tensor.start + len(local)))
        parts = local.split([math.prod(sizes) for _, sizes in boxes]) if boxes else ()
        return [(part.view(sizes), at) for part, (at, sizes) in zip(parts, boxes, strict=True)]
    if isinstance(tensor, Sharded):
        return [(part.detach(), at) for part, at in tensor.boxes if part.numel()]
    if not is_dtensor(tensor):
        return [(local, (0,) * local.dim())] if local.numel() else []
    return boxes_at(local, tuple(tensor.shape), position(tensor))


def boxes_at(local: torch.Tensor, shape: Shape, at: Position) -> list[tuple[torch.Tensor, Shape]]:
    """Return ``local_boxes`` of a ``DTensor`` whose position is known already."""
    if at.cell is None:
        return []
    boxes = _cached_boxes(shape, at.splits, at.cell)
    expected = _cached_local_shape(shape, at.splits, at.cell)
    if local.shape != expected and (boxes or local.numel()):
        raise UnsupportedTypeError(
            f"a DTensor of shape {shape} holds a local tensor of shape {tuple(local.shape)}, where "
            f"its placements imply {expected}. Describe such a shard with ckptfast.Sharded."
        )
    if len(boxes) == 1:
        return [(local, boxes[0][0][0])]
    return [
        (local[tuple(slice(s, s + n) for s, n in zip(starts, sizes, strict=True))], offsets)
        for (offsets, sizes), starts in boxes
    ]


def sharding_of(tensor: DTensor) -> Hashable:
    """Return a key that is equal for ``DTensor``s of one shape, cut alike over one live mesh."""
    spec = tensor._spec
    placements = tuple(spec.placements)
    kinds = tuple(map(type, placements))  # In some releases a strided shard equals a plain one.
    return id(spec.mesh), placements, kinds, getattr(spec, "shard_order", None), tensor.shape


def sharding_facts(tensors: Sequence[DTensor]) -> list[Any]:
    """Return, by column, all that decides how these are cut. It keeps no mesh alive."""
    specs = [tensor._spec for tensor in tensors]
    placements = [tuple(spec.placements) for spec in specs]
    meshes = [spec.mesh for spec in specs]
    if all(map(is_, meshes, repeat(meshes[0]))):
        del meshes[1:]
    return [
        list(map(weakref.ref, meshes)),
        list(map(id, meshes)),  # In an equal mesh of a new group, this rank may stand elsewhere.
        placements,
        [type(placement) for each in placements for placement in each],  # As in ``sharding_of``.
        list(map(getattr, specs, repeat("shard_order"), repeat(None))),
        [tensor.shape for tensor in tensors],
    ]


def position(tensor: DTensor) -> Position:
    """Return how a ``DTensor`` is cut, and which cell this rank holds."""
    key, mesh = sharding_of(tensor), tensor._spec.mesh
    known = _positions.get(key)
    if known is None or known[0]() is not mesh:
        if len(_positions) >= _REMEMBERED:
            _positions.clear()
        known = _positions[key] = weakref.ref(mesh), _find_position(tensor)
    return known[1]


def _find_position(tensor: DTensor) -> Position:
    """Work out what ``position`` returns, or refuse placements that cannot be stored."""
    mesh = tensor.device_mesh
    for entry in getattr(tensor._spec, "shard_order", None) or ():
        if list(entry.mesh_dims) != sorted(entry.mesh_dims) and not any(
            hasattr(placement, "split_factor") for placement in tensor.placements
        ):
            raise _refusal(tensor, "shards in a custom order")
    cuts = _cuts(tensor)
    splits = tuple(split for split, _ in cuts)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Position(splits, None, 0)
    cell, anchor = 0, list(coordinate)
    for split, mesh_dim in cuts:
        if mesh_dim is not None:
            cell = cell * split.parts + coordinate[mesh_dim]
            anchor[mesh_dim] = 0
    return Position(splits, cell, _rank_at(mesh, tuple(anchor)))


def describe_shard(tensor: DTensor) -> dict[str, Any]:
    """Return the attributes of a ``LOCAL`` node, which say what elements this rank holds."""
    splits, cell, _ = position(tensor)
    return {"shape": list(tensor.shape), "splits": list(map(list, splits)), "cell": cell}


def is_uneven(tensor: DTensor) -> bool:
    """Return whether the ranks' local tensors differ in shape."""
    splits = position(tensor).splits
    return any(
        size % math.prod(split.parts for split in splits if split.dim == dim)
        for dim, size in enumerate(tensor.shape)
    )


def _rank_at(mesh: Any, coordinate: tuple[int, ...]) -> int:
    """Return the global rank at a coordinate of a device mesh."""
    # Reading a mesh's ranks builds a tensor of all of them, so the answer is kept with the mesh.
    known: dict[tuple[int, ...], int] = vars(mesh).setdefault("_ckptfast_ranks", {})
    if coordinate not in known:
        known[coordinate] = int(mesh.mesh[coordinate])
    return known[coordinate]


def _cuts(tensor: DTensor) -> list[tuple[Split, int | None]]:
    """Return the splits in the order in which they apply, each with its mesh dimension.

    A strided shard cuts the pieces of a ``split_factor``-way split. When later mesh dimensions make
    that split, as under FSDP with tensor parallelism, it is only a change of order. The offsets
    that torch reports are not used: they are wrong for the other strided shards.
    """
    axes: dict[int, list[tuple[Split, int | None]]] = {}
    mesh_shape = tensor.device_mesh.shape
    for mesh_dim in reversed(range(len(mesh_shape))):
        placement: Any = tensor.placements[mesh_dim]
        if mesh_shape[mesh_dim] == 1 or placement.is_replicate():
            continue
        if placement.is_partial():
            raise _refusal(tensor, "holds terms that have not been reduced yet")
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise _refusal(tensor, "has a placement that ckptfast does not know")
        dim = placement.dim % tensor.dim()
        axis = axes.setdefault(dim, [])
        factor, index = int(getattr(placement, "split_factor", 1)), 0
        if factor > 1 and not all(split.dealt for split, _ in axis):  # Strided twice.
            pieces = math.prod(split.parts for split, _ in axis) * mesh_shape[mesh_dim]
            if tensor.shape[dim] % pieces:
                raise _refusal(tensor, "is strided in a way that cannot be stored exactly")
        while index < len(axis) and factor > 1 and factor % axis[index][0].parts == 0:
            factor //= axis[index][0].parts
            index += 1
        if factor > 1:
            pieces = math.prod(split.parts for split, _ in axis) * factor * mesh_shape[mesh_dim]
            if index < len(axis) or (axis and tensor.shape[dim] % pieces):
                raise _refusal(tensor, "is strided in a way that cannot be stored exactly")
            if tensor.shape[dim] % (factor * tensor.device_mesh.size()) and not _cuts_in_two_steps(
                placement
            ):
                raise _refusal(tensor, "is strided unevenly, which needs a newer torch")
            axis.append((Split(dim, factor, dealt=False), None))
            index += 1
        axis.insert(index, (Split(dim, mesh_shape[mesh_dim]), mesh_dim))
    return [cut for dim in sorted(axes) for cut in axes[dim]]


def _cuts_in_two_steps(placement: Any) -> bool:
    """Return whether torch cuts a strided shard in two steps, as releases after 2.8 do."""
    halves = type(placement)(0, split_factor=2)
    pieces, _ = halves._split_tensor(torch.arange(6, device="cpu"), 2, with_padding=False)
    return bool(pieces[0].tolist() == [0, 1, 3, 4])


def _refusal(tensor: DTensor, cause: str) -> UnsupportedTypeError:
    """Return the error for a ``DTensor`` whose placements cannot be saved."""
    return UnsupportedTypeError(
        f"a DTensor with the placements {tuple(tensor.placements)} {cause}. "
        "Redistribute it to Shard or Replicate first."
    )
