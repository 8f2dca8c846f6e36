"""``save_pretrained``: a model that may be sharded, into a Hugging Face folder."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ckptfast.arguments import byte_size
from ckptfast.errors import CoordinationError, UnsupportedTypeError
from ckptfast.format.boxes import Shape, relative, tiles
from ckptfast.format.container import digest
from ckptfast.format.schema import TensorEntry
from ckptfast.integrations.transformers import compat
from ckptfast.integrations.transformers.contents import Contents, contents_of, dtypes_of
from ckptfast.integrations.transformers.models import (
    plain_name,
    refuse_flattened,
    twin_of,
    unwrap,
)
from ckptfast.integrations.transformers.tracing import Inlay, Step, Traced
from ckptfast.pipeline.staging import cut
from ckptfast.ranks.communicator import Communicator, Scatter
from ckptfast.ranks.operation import Operation
from ckptfast.runtime.private_names import require
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage import locate
from ckptfast.storage.base import Location
from ckptfast.tools.weights.casting import check_dtype, dtype_name
from ckptfast.tools.weights.folder import Papers
from ckptfast.tools.weights.layout import SHARD_SIZE, WeightsFile, fits, lay_out
from ckptfast.tools.weights.together import Patch, write_together
from ckptfast.tree.dtensors import is_dtensor, local_boxes, local_tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def save_pretrained(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = SHARD_SIZE,
    group: ProcessGroup | None = None,
) -> None:
    """Write a folder that ``from_pretrained`` opens. For a PEFT model, that is its adapter.

    >>> save_pretrained(model, "export", dtype=torch.bfloat16, group=dist.group.WORLD)

    Args:
        dtype: Cast floating-point weights to this as they are written.
        max_shard_size: The most bytes of tensors in one file: a number, or a text such as "5GB".
        group: All ranks of this process group call together, and each writes what it holds.
    """
    with Operation(group).meet("save_pretrained") as comm:
        place = locate(folder)
        Export.of(model, comm, dtype, max_shard_size).write(place, comm)


class _Owned(NamedTuple):
    """A tensor of the model, and the boxes of it that this rank has, each with its offsets."""

    shape: Shape
    dtype: torch.dtype
    boxes: list[tuple[torch.Tensor, Shape]]
    dtensor: Any = None


@dataclass(frozen=True)
class _Folder:
    name: str
    entries: dict[str, TensorEntry]
    files: list[WeightsFile]
    papers: Papers
    patches: Callable[[], Iterable[Patch]]


@dataclass(frozen=True)
class Export:
    """A planned save."""

    folders: list[_Folder]

    @classmethod
    def of(
        cls,
        model: torch.nn.Module,
        comm: Communicator,
        dtype: torch.dtype | str | None = None,
        max_shard_size: int | str = SHARD_SIZE,
    ) -> Export:
        require(compat.PRETRAINED, "save_pretrained", "the model's own save_pretrained")
        cast, limit = check_dtype(dtype), byte_size("max_shard_size", max_shard_size)
        inner = unwrap(model)
        refuse_flattened(model, "save_pretrained")
        held = {plain_name(key): value for key, value in inner.state_dict().items()}
        twin = twin_of(inner)
        with torch.no_grad():
            shapes = {
                key: Traced.of(key, value.shape, value.dtype)
                for key, value in held.items()
                if isinstance(value, torch.Tensor)
            }
            dtypes = dtypes_of(twin, shapes, cast)
            traced = {key: Traced.of(key, shapes[key].shape, dtypes[key]) for key in shapes}
            found = list(contents_of(twin, {**held, **traced}, cast))
        return cls([_plan(contents, held, limit, comm) for contents in found])

    def write(self, place: Location, comm: Communicator, timeout: float = TIMEOUT) -> None:
        for f in self.folders:
            folder = place / f.name if f.name else place
            write_together(folder, f.entries, f.files, f.papers, f.patches, comm, timeout)


def _plan(contents: Contents, held: Mapping[str, Any], limit: int, comm: Communicator) -> _Folder:
    held, entries = dict(held), {}
    uses: dict[str | Step, list[tuple[str, Inlay]]] = {}
    for name, tensor in contents.tensors.items():
        if not isinstance(tensor, Traced):  # PEFT computes the weights of a prompt.
            held[name], owned = tensor, _owned(name, tensor)
            tensor = Traced.of(name, owned.shape, owned.dtype)
        entries[name] = TensorEntry((name,), dtype_name(tensor.dtype), tuple(tensor.shape), "cpu")
        if not fits(entries[name]):
            raise UnsupportedTypeError(
                f"safetensors cannot hold {name!r}, a {tensor.dtype} tensor."
            )
        for inlay in tensor.inlays:
            uses.setdefault(inlay.source, []).append((name, inlay))
    files = lay_out(entries, {}, None if contents.papers.is_adapter else limit)
    comm.agree(
        digest(b"".join(file.header for file in files)).hex(),
        "the model's tensors, dtype and max_shard_size, whose digests are",
    )
    sources = {key: _owned(key, held[key]) for key in uses if isinstance(key, str)}
    mine = _deal(sources, comm)

    def patches() -> Iterator[Patch]:
        for key, values, offsets in mine:
            for name, inlay in uses[key]:
                if part := inlay.drawn_from((offsets, tuple(values.shape))):
                    taken = cut(values, relative(part.taken, offsets))
                    yield Patch(name, part.as_result(taken), part.at[0])
        for number, step in enumerate(key for key in uses if isinstance(key, Step)):
            whole = step.compute(functools.partial(_gather, held, comm))
            for name, inlay in uses[step] if number % comm.size == comm.rank else ():
                yield Patch(name, inlay.as_result(cut(whole, inlay.taken)), inlay.at[0])
            del whole

    return _Folder(contents.subfolder, entries, files, contents.papers, patches)


def _owned(key: str, value: Any) -> _Owned:
    local = local_tensor(value) if isinstance(value, torch.Tensor) else value
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout != torch.strided:
        raise UnsupportedTypeError(
            f"safetensors holds only dense tensors, and {key!r} is a {type(local).__name__}. "
            "Use ckptfast.save."
        )
    if local.is_meta:
        raise UnsupportedTypeError(
            f"{key!r} is on the meta device, so it has no values to save. Load the model first, "
            "with none of it offloaded."
        )
    return _Owned(
        tuple(value.shape), value.dtype, local_boxes(value), value if is_dtensor(value) else None
    )


def _deal(sources: dict[str, _Owned], comm: Communicator) -> list[tuple[str, torch.Tensor, Shape]]:
    """The boxes that this rank writes. Of its holders, the one with least to do takes a box."""
    boxes = [(key, *box) for key, owned in sources.items() for box in owned.boxes]
    numbers = {key: number for number, key in enumerate(sources)}

    def decide(offers: list[list[list[int]]]) -> Any:
        holders: dict[tuple[int, ...], dict[int, int]] = {}
        for rank, offer in enumerate(offers):
            for position, box in enumerate(offer):
                holders.setdefault(tuple(box), {})[rank] = position
        covers: list[list[list[int]]] = [[] for _ in sources]
        loads, orders = [0] * len(offers), Scatter([] for _ in offers)
        for (number, *box), ranks in holders.items():
            rank = min(ranks, key=loads.__getitem__)
            loads[rank] += math.prod(box[len(box) // 2 :])
            orders[rank].append(ranks[rank])
            covers[number].append(box)
        for (key, owned), cover in zip(sources.items(), covers, strict=True):
            if not tiles(cover, owned.shape):
                raise CoordinationError(
                    f"{key!r} is sharded, and the ranks in this call do not hold all of it. Call "
                    "save_pretrained on every rank, with group=torch.distributed.group.WORLD."
                )
        return orders

    offer = [[numbers[key], *offsets, *values.shape] for key, values, offsets in boxes]
    return [boxes[position] for position in sorted(comm.exchange(offer, decide))]


def _gather(held: Mapping[str, Any], comm: Communicator, key: str) -> torch.Tensor:
    """A whole tensor, for the few conversions that do more than move boxes."""
    owned = _owned(key, held[key])
    if owned.dtensor is not None:
        if comm.size < owned.dtensor.device_mesh.size():
            raise CoordinationError(f"{key!r} is sharded over more ranks than group= has.")
        comm.barrier()  # A rank that has failed would never join the collective.
        whole: torch.Tensor = owned.dtensor.detach().full_tensor()
        return whole.cpu()
    return owned.boxes[0][0].cpu()
