"""Checkpoints whose tensors are computed from others as they are read: casts and weighted means."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ckptfast.errors import StateMismatchError, UnsupportedTypeError, leave_out, option
from ckptfast.format import tags
from ckptfast.format.boxes import Shape, stretch_boxes
from ckptfast.format.nodes import Node
from ckptfast.format.schema import CHUNK_SIZE, TensorEntry
from ckptfast.format.walk import leaves, tensor_ids
from ckptfast.overflow import can_overflow, check_cast
from ckptfast.pipeline.mean import fill_mean
from ckptfast.pipeline.staging import advise_huge_pages, cut
from ckptfast.reading.checkpoint import Checkpoint, Request
from ckptfast.records import KeyPath, Problem, describe_keys, key_name
from ckptfast.runtime.progress import Meter
from ckptfast.tools.weights.layout import FLOATS

_BATCH_BYTES = 32 << 20
"""The most that is read from all sources at once, unless that is less than a chunk of each."""
_AVERAGED = (*FLOATS, "complex32", "complex64", "complex128")
_ENCODED = (tags.SPARSE, tags.QUANTIZED, tags.SUBCLASS, tags.PICKLE)


class DerivedCheckpoint(Checkpoint):
    """A view of ``source`` with another tree and tensor index, whose subclass reads the tensors.

    A subclass implements ``try_read``. Whoever opened ``source`` closes it.
    """

    def __init__(self, source: Checkpoint, tree: Node, entries: list[TensorEntry]) -> None:
        self.source, self._tree, self._entries = source, tree, entries
        self.name, self.format, self.identity = source.name, source.format, source.identity
        self.summary, self.checksummed = source.summary, source.checksummed

    @property
    def tree(self) -> Node:
        return self._tree

    @property
    def tensors(self) -> list[TensorEntry]:
        return self._entries

    @property
    def stored_bytes(self) -> int:
        return self.source.stored_bytes

    @property
    def left_out(self) -> Sequence[KeyPath]:
        return self.source.left_out

    def check(self, meter: Meter) -> Iterable[Problem]:
        return self.source.check(meter)

    def close(self) -> None:
        """Do nothing, since only the source holds open files."""


class Term(NamedTuple):
    """One checkpoint of a weighted mean, with the selected part of its tree."""

    checkpoint: Checkpoint
    tree: Node
    weight: float = 1.0


class _Block(NamedTuple):
    """A part of one requested tensor that is small enough to compute at once."""

    position: int
    tensor: int
    into: torch.Tensor
    offsets: Shape | None


class MeanCheckpoint(DerivedCheckpoint):
    """The weighted mean of checkpoints, cast to ``dtype`` if given. A cast is the mean of one.

    All that is not a dense floating-point tensor comes from the last term.
    """

    def __init__(self, terms: Sequence[Term], dtype: str | None) -> None:
        last = terms[-1]
        entries = list(last.checkpoint.tensors)
        super().__init__(last.checkpoint, last.tree, entries)
        dense = _tensor_ids_by_path(last)
        # Dividing the weights by a power of two is exact, and keeps the sums from overflowing.
        shift = math.frexp(max(term.weight for term in terms))[1] + len(terms).bit_length()
        self._weights = [math.ldexp(term.weight, -shift) for term in terms if term.weight]
        self._total = math.fsum(self._weights)
        if math.frexp(self._total)[0] == 0.5:  # So is this, which spares the divisions.
            self._weights, self._total = [weight / self._total for weight in self._weights], 1.0
        self._sources = [term.checkpoint for term in terms if term.weight]
        self._buffers: dict[object, torch.Tensor] = {}
        self._numbers: dict[int, list[int]] = {}
        """For each tensor that is computed, its number in each term."""
        self.copied: list[KeyPath] = []
        """The arrays and tensors of which there is no mean."""
        self._remedy = f"Choose a dtype of a wider range with {option('dtype')}, or {leave_out()}."
        if len(terms) > 1:
            self._pair_tensors(terms)
        for path, number in dense.items() if dtype else ():
            entry = entries[number]
            # An optimizer counts its steps in a float, which 16 bits would round.
            if entry.dtype in FLOATS and entry.dtype != dtype and path[-1:] != ("step",):
                entries[number] = entry._replace(dtype=str(dtype))
                self._numbers.setdefault(number, [number])

    def _pair_tensors(self, terms: Sequence[Term]) -> None:
        """Find each tensor's id in every term. Raise if the terms cannot be averaged."""
        found = list(map(_tensor_ids_by_path, terms))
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
                    "of what is stored would not be the mean of its values. Leave it out with "
                    f"{option('exclude')}."
                )
            elif tensor_ids(node):
                self.copied.append(path)
        if not self._numbers:
            raise UnsupportedTypeError(
                f"What is selected of {self.name} holds no floating-point tensor to average."
            )

    @torch.inference_mode()
    def try_read(self, requests: Sequence[Request], meter: Meter) -> dict[int, Problem]:
        """Fill the requested tensors, computing those that are averaged or cast.

        Return any damage.
        """
        plain: list[int] = []
        groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
        indices = [source.tensors for source in self._sources]
        for at, request in enumerate(requests):
            if numbers := self._numbers.get(request.tensor):
                stored = (index[n].dtype for index, n in zip(indices, numbers, strict=True))
                groups[(self._entries[request.tensor].dtype, *stored)].append(at)
            else:
                plain.append(at)
        found = self.source.try_read([requests[at] for at in plain], meter) if plain else {}
        problems = {plain[at]: problem for at, problem in found.items()}
        for names, positions in groups.items():
            dtype, *dtypes = (getattr(torch, name) for name in names)
            is_mean = len(dtypes) > 1
            # A mean that might not fit its dtype stays unrounded until it has been checked.
            is_risky = is_mean and any(can_overflow(each, dtype) for each in dtypes)
            result = torch.float64 if is_risky else dtype
            chunks = max(1, _BATCH_BYTES // CHUNK_SIZE // len(dtypes))
            limit = min(
                chunks * CHUNK_SIZE // max(each.itemsize for each in dtypes),
                _BATCH_BYTES // result.itemsize,
            )
            for batch in _batches(requests, positions, limit):
                terms = [self._read(n, batch, d, problems, meter) for n, d in enumerate(dtypes)]
                means = _split(self._mean(terms, result) if is_mean else terms[0], batch)
                for block, values in zip(batch, means, strict=True):
                    if block.position not in problems:  # Damage is reported as such.
                        key = self._entries[block.tensor].path
                        check_cast(values, block.into.dtype, key, self._remedy)
                    block.into.copy_(values)
                meter.advance(len(terms[0]) * dtype.itemsize)
        return problems

    def _buffer(self, name: object, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor in the memory that is kept under this name."""
        size = count * dtype.itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = torch.empty(size, dtype=torch.uint8, device="cpu")
            advise_huge_pages(self._buffers[name])
        return self._buffers[name][:size].view(dtype)

    def _read(
        self,
        term: int,
        batch: list[_Block],
        dtype: torch.dtype,
        problems: dict[int, Problem],
        meter: Meter,
    ) -> torch.Tensor:
        """Return one term's values of the blocks, end to end. Damage is added to ``problems``."""
        flat = self._buffer(term, sum(block.into.numel() for block in batch), dtype)
        requests = [
            Request(self._numbers[block.tensor][term], values, block.offsets)
            for block, values in zip(batch, _split(flat, batch), strict=True)
        ]
        for at, problem in self._sources[term].try_read(requests, Meter(meter.timeout)).items():
            problems.setdefault(batch[at].position, problem)
        return flat

    def _mean(self, terms: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """Return the mean of flat tensors, in the memory of the first if it has that dtype."""
        means = terms[0] if terms[0].dtype == dtype else self._buffer("means", len(terms[0]), dtype)
        fill_mean(means, terms, self._weights, self._total)
        return means


def _batches(
    requests: Sequence[Request], positions: list[int], limit: int
) -> Iterator[list[_Block]]:
    """Cut the requests at these positions into batches of at most ``limit`` elements."""
    batch, used = list[_Block](), 0
    for position in positions:
        number, into, offsets = requests[position]
        count = into.numel()
        for start in range(0, count, limit):
            stop = min(count, start + limit)
            if used + stop - start > limit:
                yield batch
                batch, used = [], 0
            used += stop - start
            if count <= limit:
                batch.append(_Block(position, number, into, offsets))
                continue
            for box in stretch_boxes(tuple(into.shape), start, stop):
                at = tuple(map(sum, zip(box[0], offsets or [0] * into.dim(), strict=True)))
                batch.append(_Block(position, number, cut(into, box), at))
    if batch:
        yield batch


def _split(flat: torch.Tensor, batch: list[_Block]) -> list[torch.Tensor]:
    """Return consecutive views of a flat tensor, in the shapes of the blocks."""
    parts = flat.split_with_sizes([block.into.numel() for block in batch])
    return [part.view(block.into.shape) for part, block in zip(parts, batch, strict=True)]


def _tensor_ids_by_path(term: Term) -> dict[KeyPath, int]:
    """Return the id of each dense tensor of a term, by its key path."""
    return {path: node[0] for path, node in leaves(term.tree) if type(node) is list}


def _check_alike(
    term: Term, dense: dict[KeyPath, int], last: Term, wanted: dict[KeyPath, int]
) -> None:
    """Raise unless a term's tensors have the keys, shapes and kinds of dtype of the last term's."""
    names = f"{term.checkpoint.name} and {last.checkpoint.name}"
    if odd := sorted(dense.keys() ^ wanted.keys(), key=key_name):
        raise StateMismatchError(
            f"Cannot average {names}: only one of them holds {describe_keys(odd)}. "
            "Select what both hold."
        )
    for path, number in dense.items():
        a, b = term.checkpoint.tensors[number], last.checkpoint.tensors[wanted[path]]
        if (a.shape != b.shape and b.dtype in _AVERAGED) or (
            a.dtype != b.dtype and not {a.dtype, b.dtype} <= set(FLOATS)
        ):
            raise StateMismatchError(
                f"Cannot average {names}: {key_name(path)!r} is {a.dtype} {a.shape} in the first, "
                f"and {b.dtype} {b.shape} in the second. Leave it out with {option('exclude')}."
            )
