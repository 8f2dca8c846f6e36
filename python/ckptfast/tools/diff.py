"""Compares two checkpoints of any formats for ``ckptfast diff``, in bounded memory.

Tensors whose stored hashes agree are not read.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from ckptfast.format import tags, walk
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.format.schema import ITEM_SIZES
from ckptfast.format.walk import (
    children,
    is_branch,
    is_container,
    is_optimizer,
    leaves,
    rewrite,
    unwrap,
)
from ckptfast.pipeline.staging import INTEGERS
from ckptfast.reading.batches import BatchReader, FlatRange, plan_batches
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.reading.per_rank import with_ranks
from ckptfast.records import KeyPath
from ckptfast.runtime.progress import Progress, metered
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.tools.display import value_text
from ckptfast.tree.select import Selection, prune, unmatched

_STEP = 1 << 18  # Elements that are widened at a time.
TensorPair = tuple[int, int]


@dataclass
class Distance:
    """Running totals of how far apart two tensors of one shape are."""

    elements: int
    same_dtype: bool
    differing: int = 0
    """Elements whose bits differ or, between two dtypes, whose values do."""
    largest: float | None = 0.0
    """The largest absolute difference. ``None`` if the dtype has no arithmetic."""
    squared_error: float = 0.0
    squared_norm: float = 0.0
    values: tuple[complex, complex] | None = None
    """The two values, if each tensor has just one."""

    @property
    def identical(self) -> bool:
        """Whether the two tensors have the same dtype, and no element differs."""
        return self.same_dtype and not self.differing

    @property
    def relative(self) -> float | None:
        """The norm of the difference over that of the first tensor's finite elements."""
        if self.largest is None or not self.squared_norm:
            return None
        return math.sqrt(self.squared_error / self.squared_norm)

    def add(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Add the differences between two flat pieces of the tensors to the totals."""
        differs = _bits_differ(old, new) if self.same_dtype else None
        wide = torch.complex128 if old.is_complex() or new.is_complex() else torch.float64
        try:
            old, new = old.to(wide), new.to(wide)
        except RuntimeError:  # Packed and opaque dtypes.
            self.largest = None
            self.differing += old.numel() if differs is None else int(differs.sum())
            return
        if self.elements == 1:
            self.values = old.item(), new.item()
        if differs is None:
            differs = (old != new) & ~(old.isnan() & new.isnan())
        self.squared_norm += float(old.abs().nan_to_num(0, 0, 0).square().sum())
        if (count := int(differs.sum())) and self.largest is not None:
            error = torch.where(differs, (new - old).abs(), 0)
            self.differing += count
            self.squared_error += float(error.square().sum())
            if not math.isnan(self.largest):
                self.largest = max(float(error.max()), self.largest)  # A NaN in front stays.


def _bits_differ(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Return a mask of the elements whose bits differ between two flat tensors of one dtype."""
    integer = INTEGERS[min(8, old.element_size())]
    differs = old.view(integer) != new.view(integer)
    return differs if differs.numel() == old.numel() else differs.view(-1, 2).any(1)


def measure(
    first: Checkpoint,
    second: Checkpoint,
    pairs: list[tuple[int, int]],
    timeout: float,
    progress: Progress,
) -> dict[tuple[int, int], Distance]:
    """Read each pair of tensors (one id in each checkpoint) and return its distance."""
    entries = [(first.tensors[a], second.tensors[b]) for a, b in pairs]
    distances = [Distance(math.prod(a.shape), a.dtype == b.dtype) for a, b in entries]
    total = sum(a.nbytes + b.nbytes for a, b in entries)
    sizes = (
        (position, a.shape, max(ITEM_SIZES[a.dtype], ITEM_SIZES[b.dtype]))
        for position, (a, b) in enumerate(entries)
    )
    with metered(progress if pairs else None, "Comparing", total, timeout) as meter:
        readers = BatchReader(first, meter), BatchReader(second, meter)
        for batch in plan_batches(sizes):
            olds, news = (
                reader.read([FlatRange(pairs[at][side], start, stop) for at, start, stop in batch])
                for side, reader in enumerate(readers)
            )
            for stretch, old, new in zip(batch, olds, news, strict=True):
                distance = distances[stretch.tensor]
                whole = old.numel() == distance.elements and distance.same_dtype
                if whole and np.array_equal(
                    old.view(torch.uint8).numpy(), new.view(torch.uint8).numpy()
                ):
                    continue
                for start in range(0, old.numel(), _STEP):
                    distance.add(old[start : start + _STEP], new[start : start + _STEP])
    return dict(zip(pairs, distances, strict=True))


@dataclass(frozen=True)
class Change:
    """One key that was added, removed or changed, with its values as text."""

    kind: Literal["added", "removed", "changed"]
    key: KeyPath
    before: str | None
    after: str | None
    distance: Distance | None = None
    """For two tensors of one shape."""


@dataclass
class Difference:
    """The result of comparing two checkpoints."""

    changes: list[Change] = field(default_factory=list)
    same: int = 0
    """The number of keys whose values are equal, bit for bit."""
    same_by_hash: int = 0
    """The number of tensors that did not have to be read."""


def diff(
    first: Checkpoint,
    second: Checkpoint,
    *,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    timeout: float = TIMEOUT,
    progress: Progress = None,
) -> Difference:
    """Return what ``second`` adds to, removes from and changes in ``first``, bit for bit."""
    _check_patterns(first, second, [*select, *exclude])
    comparer = _TreeComparer(first, second, Selection(list(select) or None, list(exclude)))
    comparer.visit(with_ranks(first, first.tree), with_ranks(second, second.tree), ())
    pairs = list(dict.fromkeys(pair for _, own in comparer.found for pair in own or ()))
    to_read = [pair for pair in pairs if not _same_hashes(first, second, pair)]
    distances = measure(first, second, to_read, timeout, progress)
    result = Difference(same_by_hash=len(pairs) - len(to_read))
    for change, own in comparer.found:
        found = [distances[pair] for pair in own or () if pair in distances]
        found = [distance for distance in found if not distance.identical]
        if own is None:
            result.changes.append(change)
        elif found:
            distance = found[0] if len(own) == 1 else None
            result.changes.append(
                Change("changed", change.key, change.before, change.after, distance)
            )
        else:
            result.same += 1
    return result


def _check_patterns(first: Checkpoint, second: Checkpoint, patterns: list[str]) -> None:
    """Raise if a ``select`` or ``exclude`` pattern matches no key of either checkpoint."""
    if absent := unmatched(first.tree, patterns):
        prune(second.tree, absent)


class _TreeComparer:
    """Compares two trees without reading tensors, and lists the tensors left to compare."""

    def __init__(self, first: Checkpoint, second: Checkpoint, selection: Selection) -> None:
        self._first, self._second, self._selection = first, second, selection
        self.found: list[tuple[Change, list[TensorPair] | None]] = []
        """Each leaf, with the tensors on which its change depends, or ``None`` if it is certain."""

    def visit(self, old: Node, new: Node, path: KeyPath) -> None:
        """Compare the two nodes at ``path``, adding each selected leaf to ``found``."""
        if is_optimizer(old) != is_optimizer(new):  # As between a checkpoint and its .pt copy.
            old, new = _numbered(old), _numbered(new)
        if is_container(old) and is_container(new) and (is_branch(old) or is_branch(new)):
            before, after = dict(children(old)), dict(children(new))
            for key in before | after:
                if key not in after:
                    self._report_leaves("removed", before[key], (*path, key))
                elif key not in before:
                    self._report_leaves("added", after[key], (*path, key))
                else:
                    self.visit(before[key], after[key], (*path, key))
        elif is_branch(old) or is_branch(new):
            self._report_leaves("removed", old, path)
            self._report_leaves("added", new, path)
        elif self._selection.keeps(path):
            texts = value_text(old, self._first.tensors), value_text(new, self._second.tensors)
            pairs: list[TensorPair] = []
            alike = self._same_structure(old, new, pairs)
            self.found.append((Change("changed", path, *texts), pairs if alike else None))

    def _report_leaves(self, kind: Literal["added", "removed"], node: Node, path: KeyPath) -> None:
        """Record as added or removed each selected leaf of a node that only one side has."""
        entries = (self._second if kind == "added" else self._first).tensors
        for key, leaf in leaves(node, path):
            if self._selection.keeps(key):
                text = value_text(leaf, entries)
                texts = (None, text) if kind == "added" else (text, None)
                self.found.append((Change(kind, key, *texts), None))

    def _same_structure(self, old: Node, new: Node, pairs: list[TensorPair]) -> bool:
        """Return whether two leaves are equal apart from tensor contents.

        Add the tensors to ``pairs``.
        """
        old, new = unwrap(old), unwrap(new)
        if type(old) is not type(new):
            return False
        if type(old) is list:
            pairs.append((old[0], new[0]))
            return bool(self._first.tensors[old[0]].shape == self._second.tensors[new[0]].shape)
        if type(old) is not dict:
            return repr(old) == repr(new)
        if "v" in old and "v" in new:  # The class of a container is not compared.
            parts = old["v"], new["v"]
        elif (old["t"], old.get("a")) != (new["t"], new.get("a")):
            return False
        elif old["t"] in (tags.SET, tags.FROZENSET):
            parts = (
                sorted(old.get("p", []), key=encode_json),
                sorted(new.get("p", []), key=encode_json),
            )
        else:
            parts = old.get("p", []), new.get("p", [])
        return len(parts[0]) == len(parts[1]) and all(
            self._same_structure(a, b, pairs) for a, b in zip(*parts, strict=True)
        )


def _numbered(optimizer: Node) -> Node:
    """Return an optimizer's node with torch's integer indices in place of parameter names."""
    if not is_optimizer(optimizer):
        return optimizer
    numbers = walk.parameter_numbers(walk.parameter_lists(optimizer))

    def change(node: Node, path: KeyPath) -> Node:
        is_list = len(path) == 3 and path[::2] == ("param_groups", "params")
        names = "k" if path == ("state",) else "v" if is_list else None
        if names not in node:
            return node
        return {
            **node,
            names: [n if type(n) in (list, dict) else numbers.get(n, n) for n in node[names]],
        }

    return rewrite(unwrap(optimizer), change)


def _same_hashes(first: Checkpoint, second: Checkpoint, pair: TensorPair) -> bool:
    """Return whether stored hashes prove two tensors equal. False does not prove a difference."""
    return (
        isinstance(first, NativeCheckpoint)
        and isinstance(second, NativeCheckpoint)
        and first.tensors[pair[0]].dtype == second.tensors[pair[1]].dtype
        and _hashes(first, pair[0]) == _hashes(second, pair[1])
    )


def _hashes(checkpoint: NativeCheckpoint, tensor: int) -> dict[Any, bytes]:
    """Return the joined raw hashes of the chunks of each stored box of a tensor."""
    boxes: dict[Any, bytes] = defaultdict(bytes)
    for extent in sorted(checkpoint.extents(tensor), key=lambda extent: extent.first):
        rows = extent.container.chunks(extent.row, extent.row + extent.chunks)
        boxes[extent.offsets, extent.shape] += rows["raw_hash"].tobytes()
    return boxes
