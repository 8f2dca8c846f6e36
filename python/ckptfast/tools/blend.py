"""A weighted mean of checkpoints, in any dtype. A cast is the mean of one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ckptfast.errors import StateMismatchError, UnsupportedTypeError, leave_out, option
from ckptfast.format import tags
from ckptfast.format.boxes import Shape, stretch_boxes
from ckptfast.format.nodes import Node
from ckptfast.format.walk import leaves, tensor_ids
from ckptfast.overflow import check_cast
from ckptfast.pipeline.staging import copy_bits, cut
from ckptfast.reading.checkpoint import Checkpoint, Request
from ckptfast.records import KeyPath, Problem, key_name, some
from ckptfast.runtime.progress import Meter
from ckptfast.tools.derived import DerivedCheckpoint
from ckptfast.tools.weights.casting import FLOATS

_BATCH = 2 << 20  # In elements.
_AVERAGED = (*FLOATS, "complex32", "complex64", "complex128")
_ENCODED = (tags.SPARSE, tags.QUANTIZED, tags.SUBCLASS, tags.PICKLE)


class Term(NamedTuple):
    checkpoint: Checkpoint
    tree: Node
    weight: float = 1.0


class _Slab(NamedTuple):
    position: int
    tensor: int
    into: torch.Tensor
    offsets: Shape


class Blend(DerivedCheckpoint):
    """What is no dense floating-point tensor is that of the last term."""

    def __init__(self, terms: Sequence[Term], dtype: str | None) -> None:
        last = terms[-1]
        entries = list(last.checkpoint.tensors)
        super().__init__(last.checkpoint, last.tree, entries)
        dense = _dense(last)
        # Dividing the weights by a power of two is exact, and keeps the sums from overflowing.
        shift = math.frexp(max(term.weight for term in terms))[1] + len(terms).bit_length()
        self._terms = [t._replace(weight=math.ldexp(t.weight, -shift)) for t in terms if t.weight]
        self._numbers: dict[int, list[int]] = {}
        """For each tensor that is computed, its number in each term."""
        self.copied: list[KeyPath] = []
        """The arrays and tensors of which there is no mean."""
        self._remedy = f"Choose a dtype of a wider range with {option('dtype')}, or {leave_out()}."
        if len(terms) > 1:
            self._match(terms)
        for path, number in dense.items() if dtype else ():
            entry = entries[number]
            # An optimizer counts its steps in a float, which 16 bits would round.
            if entry.dtype in FLOATS and entry.dtype != dtype and path[-1:] != ("step",):
                entries[number] = entry._replace(dtype=str(dtype))
                self._numbers.setdefault(number, [number])

    def _match(self, terms: Sequence[Term]) -> None:
        found = list(map(_dense, terms))
        for term, dense in zip(terms, found, strict=True):
            _check_alike(term, dense, terms[-1], found[-1])
        for path, node in leaves(self.tree):
            dtype = self.tensors[node[0]].dtype if type(node) is list else ""
            if dtype in _AVERAGED:
                numbers = [d[path] for d, term in zip(found, terms, strict=True) if term.weight]
                if self._numbers.setdefault(node[0], numbers) != numbers:
                    raise StateMismatchError(
                        f"{key_name(path)!r} is tied to another tensor in {self.name}, but not in "
                        "every checkpoint. Exclude one of the two."
                    )
            elif dtype.startswith("float") or (type(node) is dict and node["t"] in _ENCODED):
                raise UnsupportedTypeError(
                    f"Cannot average {key_name(path)!r}: it is {dtype or node['t']}, and the mean "
                    "of what is stored would not be the mean of its values. Exclude it."
                )
            elif tensor_ids(node):
                self.copied.append(path)
        if not self._numbers:
            raise UnsupportedTypeError(
                f"What is selected of {self.name} holds no floating-point tensor to average."
            )

    def try_read(self, requests: Sequence[Request], meter: Meter) -> dict[int, Problem]:
        plain = [at for at, request in enumerate(requests) if request.tensor not in self._numbers]
        found = self.source.try_read([requests[at] for at in plain], meter)
        problems = {plain[at]: problem for at, problem in found.items()}
        for batch in self._batches(requests):
            for slab, values in zip(batch, self._mean(batch, problems, meter), strict=True):
                if slab.position not in problems:  # Damage is reported as such.
                    key = self.tensors[slab.tensor].path
                    check_cast(values, slab.into.dtype, key, self._remedy)
                copy_bits(slab.into, values)
            meter.advance(sum(slab.into.nbytes for slab in batch))
        return problems

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[_Slab]]:
        batch, used = list[_Slab](), 0
        for position, (number, into, offsets) in enumerate(requests):
            for start in range(0, into.numel() if number in self._numbers else 0, _BATCH):
                stop = min(into.numel(), start + _BATCH)
                if used + stop - start > _BATCH:
                    yield batch
                    batch, used = [], 0
                used += stop - start
                for box in stretch_boxes(tuple(into.shape), start, stop):
                    at = tuple(map(sum, zip(box[0], offsets or [0] * into.dim(), strict=True)))
                    batch.append(_Slab(position, number, cut(into.detach(), box), at))
        if batch:
            yield batch

    def _mean(
        self, batch: list[_Slab], problems: dict[int, Problem], meter: Meter
    ) -> list[torch.Tensor]:
        sums: list[torch.Tensor] = []
        for index, (checkpoint, _, weight) in enumerate(self._terms):
            requests = []
            for slab in batch:
                number = self._numbers[slab.tensor][index]
                dtype = getattr(torch, checkpoint.tensors[number].dtype)
                values = torch.empty(slab.into.shape, dtype=dtype, device="cpu")
                requests.append(Request(number, values, slab.offsets))
            for at, problem in checkpoint.try_read(requests, Meter(meter.timeout)).items():
                problems.setdefault(batch[at].position, problem)
            if len(self._terms) == 1:
                return [request.into for request in requests]
            for at, (_, values, _) in enumerate(requests):
                wide = values.to(torch.complex128 if values.is_complex() else torch.float64)
                if index:
                    sums[at].add_(wide, alpha=weight)
                else:
                    sums.append(wide.mul_(weight))
        total = math.fsum(term.weight for term in self._terms)
        return [values.div_(total) for values in sums]


def _dense(term: Term) -> dict[KeyPath, int]:
    return {path: node[0] for path, node in leaves(term.tree) if type(node) is list}


def _check_alike(
    term: Term, dense: dict[KeyPath, int], last: Term, wanted: dict[KeyPath, int]
) -> None:
    names = f"{term.checkpoint.name} and {last.checkpoint.name}"
    if odd := sorted(dense.keys() ^ wanted.keys(), key=key_name):
        raise StateMismatchError(
            f"Cannot average {names}: only one of them holds {some(odd)}. Select what both hold."
        )
    for path, number in dense.items():
        a, b = term.checkpoint.tensors[number], last.checkpoint.tensors[wanted[path]]
        if (a.shape != b.shape and b.dtype in _AVERAGED) or (
            a.dtype != b.dtype and not {a.dtype, b.dtype} <= set(FLOATS)
        ):
            raise StateMismatchError(
                f"Cannot average {names}: {key_name(path)!r} is {a.dtype} {a.shape} in the first, "
                f"and {b.dtype} {b.shape} in the second. Exclude it."
            )
