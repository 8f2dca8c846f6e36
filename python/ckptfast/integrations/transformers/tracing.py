"""Finds out where Transformers' weight conversions move each value, without running them.

A conversion is given ``Traced`` tensors, which have no data. Stacking, splitting and transposing
them only changes their ``SliceMapping`` records. So a rank can read or write its own part of a
fused tensor directly. Any other operation gives a ``DeferredOp``, which is computed whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ckptfast.format.boxes import Box, Shape, intersect, relative
from ckptfast.pipeline.staging import copy_bits, cut
from ckptfast.reading.fill import CPU

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class DeferredOp:
    """One result of an operation on ``Traced`` tensors that must be run on the real data."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int

    def compute(self, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """Run the operation on the CPU and return its result. ``read`` gives a source by name."""
        args, kwargs = tree_map_only(Traced, lambda t: t.compute(read), (self.args, self.kwargs))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        value: torch.Tensor = tree_leaves(self.operation(*args, **kwargs))[self.result]
        return value


class SliceMapping(NamedTuple):
    """Says that the box ``at`` of a traced tensor is the box at ``start`` in ``source``."""

    at: Box
    source: str | DeferredOp
    start: Shape
    dims: tuple[int | None, ...]
    """For each dimension, the source's. ``None`` is a new one, in which the box has size 1."""

    @property
    def source_box(self) -> Box:
        """The box in the source."""
        sizes = dict(zip(self.dims, self.at[1], strict=True))
        return self.start, tuple(sizes.get(dim, 1) for dim in range(len(self.start)))

    def clip_to_result(self, box: Box) -> SliceMapping | None:
        """Return the part of this mapping that lies in a box of the traced tensor, if any."""
        if (common := intersect(self.at, box)) is None:
            return None
        moved = dict(zip(self.dims, relative(common, self.at[0])[0], strict=True))
        start = tuple(first + moved.get(dim, 0) for dim, first in enumerate(self.start))
        return self._replace(at=common, start=start)

    def clip_to_source(self, box: Box) -> SliceMapping | None:
        """Return the part of this mapping that comes from a box of the source, if any."""
        if (common := intersect(self.source_box, box)) is None:
            return None
        moved, sizes = relative(common, self.start)
        pairs = zip(self.at[0], self.dims, strict=True)
        offsets = tuple(first + (0 if dim is None else moved[dim]) for first, dim in pairs)
        shape = tuple(1 if dim is None else sizes[dim] for dim in self.dims)
        return self._replace(at=(offsets, shape), start=common[0])

    def as_result(self, taken: torch.Tensor) -> torch.Tensor:
        """View the values of ``source_box`` with the shape and dimension order of ``at``."""
        order = [dim for dim in self.dims if dim is not None]
        order += [dim for dim in range(taken.dim()) if dim not in order]
        return taken.permute(order).view(self.at[1])

    def as_source(self, at: torch.Tensor) -> torch.Tensor:
        """View the values of ``at`` with the shape and dimension order of ``source_box``."""
        order = sorted(range(at.dim()), key=lambda dim: self.dims[dim] or 0)
        return at.permute(order).view(self.source_box[1])


class Traced(torch.Tensor):
    """A tensor without data, which records the slices of named tensors that it is made of."""

    mappings: list[SliceMapping]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, mappings: Iterable[SliceMapping]
    ) -> Traced:
        tensor: Traced = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        tensor.mappings = list(mappings)
        return tensor

    @classmethod
    def of(cls, source: str | DeferredOp, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        """Return a traced tensor that stands for all of ``source``, unchanged."""
        zeros = (0,) * len(shape)
        whole = SliceMapping((zeros, tuple(shape)), source, zeros, tuple(range(len(shape))))
        return cls(shape, dtype, [whole] if all(shape) else [])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Return traced results for an operation, with shapes from a run on meta tensors."""
        if operation._schema.is_mutable:
            raise NotImplementedError(f"ckptfast cannot follow {operation}, which works in place.")
        kwargs = kwargs or {}
        blanks, options = tree_map_only(torch.Tensor, _meta_like, (args, kwargs))
        shaped = operation(*blanks, **options | ({"device": "meta"} if "device" in kwargs else {}))
        results = tree_leaves(shaped)
        tensors = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, torch.Tensor)]
        moved = None
        if all(isinstance(t, Traced) and t.dtype == results[0].dtype for t in tensors):
            names = (argument.name for argument in operation._schema.arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            moved = _moved_slices(operation.overloadpacket, args[0], given, results)
        traced = iter(
            cls.of(DeferredOp(operation, args, kwargs, number), result.shape, result.dtype)
            if moved is None
            else cls(result.shape, result.dtype, moved[number])
            for number, result in enumerate(results)
        )
        return tree_map_only(torch.Tensor, lambda _: next(traced), shaped)

    def compute(self, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """Build the real tensor on the CPU from its sources. ``read`` gives a source by name."""
        result = None
        for source, mappings in by_source(self.mappings).items():
            whole = read(source) if isinstance(source, str) else source.compute(read)
            for mapping in mappings:
                values = mapping.as_result(cut(whole, mapping.source_box))
                if values.shape == self.shape:
                    return values.to(self.dtype).contiguous()
                result = self._empty() if result is None else result
                copy_bits(cut(result, mapping.at), values)
        return self._empty() if result is None else result

    def _empty(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


def by_source(mappings: Iterable[SliceMapping]) -> dict[str | DeferredOp, list[SliceMapping]]:
    """Group slice mappings by the tensor or operation that they come from."""
    groups: dict[str | DeferredOp, list[SliceMapping]] = {}
    for mapping in mappings:
        groups.setdefault(mapping.source, []).append(mapping)
    return groups


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _moved_slices(
    operation: Any, first: Any, given: dict[str, Any], results: list[torch.Tensor]
) -> list[list[SliceMapping]] | None:
    """Return each result's slice mappings, or ``None`` unless the operation only moves data."""
    shape, dim = tuple(results[0].shape), given.get("dim", 0)
    if operation in (aten.clone, aten.detach, aten.alias):
        return [first.mappings]
    if operation in (aten.transpose, aten.t, aten.permute):
        order = [d % len(shape) for d in given.get("dims", range(len(shape)))]
        if operation != aten.permute and shape:
            a, b = given.get("dim0", 0), given.get("dim1", -1)
            order[a], order[b] = order[b], order[a]
        return [_reorder(first.mappings, order)]
    if operation in (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze):
        long = [d for d, size in enumerate(first.shape) if size != 1]
        if [first.shape[d] for d in long] != [size for size in shape if size != 1]:
            return None
        return [_reorder(first.mappings, [None if size == 1 else long.pop(0) for size in shape])]
    if operation in (aten.cat, aten.stack):
        return [list(_join(first, dim % len(shape), new=operation == aten.stack))]
    if operation in (aten.split, aten.split_with_sizes):
        parts, start = [], 0
        for result in results:
            parts.append(_narrow(first, dim, start, result.shape[dim]))
            start += result.shape[dim]
        return parts
    if operation in (aten.unbind, aten.select):
        others = [d for d in range(first.dim()) if d != dim % first.dim()]
        indices = [given["index"] % first.shape[dim]] if "index" in given else range(len(results))
        return [_reorder(_narrow(first, dim, index, 1), others) for index in indices]
    if operation == aten.slice and given.get("step", 1) == 1:
        start = slice(given.get("start"), None).indices(first.shape[dim])[0]
        return [_narrow(first, dim, start, shape[dim])]
    return None


def _reorder(mappings: list[SliceMapping], order: Sequence[int | None]) -> list[SliceMapping]:
    """Return mappings with dimensions permuted as ``order`` says. ``None`` adds one of size 1."""

    def pick(values: Sequence[Any], new: Any) -> tuple[Any, ...]:
        return tuple(new if dim is None else values[dim] for dim in order)

    return [
        i._replace(at=(pick(i.at[0], 0), pick(i.at[1], 1)), dims=pick(i.dims, None))
        for i in mappings
    ]


def _shift(mapping: SliceMapping, dim: int, by: int) -> SliceMapping:
    """Return a mapping moved ``by`` elements along a dimension of the traced tensor."""
    offsets = list(mapping.at[0])
    offsets[dim] += by
    return mapping._replace(at=(tuple(offsets), mapping.at[1]))


def _join(tensors: list[Traced], dim: int, *, new: bool) -> Iterator[SliceMapping]:
    """Yield the mappings of tensors concatenated along ``dim``, or stacked there if ``new``."""
    start = 0
    for tensor in filter(torch.numel, tensors):
        order = [*range(dim), *[None] * new, *range(dim, tensor.dim())]
        yield from (_shift(mapping, dim, start) for mapping in _reorder(tensor.mappings, order))
        start += 1 if new else tensor.shape[dim]


def _narrow(tensor: Traced, dim: int, start: int, size: int) -> list[SliceMapping]:
    """Return the mappings of ``tensor.narrow(dim, start, size)``."""
    offsets, shape = [0] * tensor.dim(), list(tensor.shape)
    offsets[dim], shape[dim] = start, size
    parts = (mapping.clip_to_result((tuple(offsets), tuple(shape))) for mapping in tensor.mappings)
    return [_shift(part, dim, -start) for part in parts if part is not None]
