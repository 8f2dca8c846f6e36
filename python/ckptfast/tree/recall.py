"""Spares a save the work on runs of tensors that look just as they did at the last one.

What a run's nodes and entries depend on is read again and compared. Addresses and values are never
remembered, and neither are the tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ckptfast.format.nodes import Node
from ckptfast.format.schema import Kind, TensorEntry
from ckptfast.records import KeyPath
from ckptfast.tree.dtensors import PLAIN_TENSORS
from ckptfast.tree.index import DTYPE_NAMES, MODULE_KINDS, View
from ckptfast.tree.links import Unvisited
from ckptfast.tree.select import Selection
from ckptfast.tree.walker import DEEP, Handlers, Walker

RUN = 64
"""Values that are recalled together. One that is tied or unusual costs only its own run."""

_PLAIN, _ONLY_DICT, _ONLY_STR = frozenset(PLAIN_TENSORS), frozenset((dict,)), frozenset((str,))
_ATTRIBUTES, _PATH = attrgetter("__dict__"), attrgetter("path")
_FACTS: tuple[Callable[[Any], Any], ...] = (
    type,
    *map(attrgetter, ("dtype", "shape", "device", "requires_grad")),
    torch.Tensor.stride,
    torch.Tensor.storage_offset,
)


class _Run(NamedTuple):
    looks: list[Any]
    nodes: list[Node]
    """Shared between trees, so nothing may change them in place."""
    entries: list[TensorEntry]
    bulk: int
    views: list[View]


_Runs = dict[tuple[KeyPath, int], _Run]
"""By the path of the container, and the id of the first tensor."""

_last: list[_Runs] = [{}]


class RecallingWalker(Walker):
    """With ``recall``, it uses the runs of the last such walk. ``remember`` replaces those."""

    def __init__(
        self, handlers: Handlers, allow_pickle: bool, selection: Selection | None, recall: bool
    ) -> None:
        super().__init__(handlers, allow_pickle, selection)
        self._known = _last[0] if recall else None
        self._runs: _Runs = {}
        self._shared: dict[Any, Any] = {}

    def remember(self) -> None:
        if self._runs:
            _last[0] = self._runs

    def _values(
        self, keys: Sequence[str | int], values: Any, path: KeyPath, kind: Kind
    ) -> list[Node]:
        plainly = super()._values
        if self._known is None or len(keys) < RUN:
            return plainly(keys, values, path, kind)
        items = list(values)

        def walk(at: slice) -> list[Node]:
            return plainly(keys[at], items[at], path, kind)

        return self._in_runs(path, keys, [kind] * len(keys), items, walk, "values")

    def _in_runs(
        self,
        path: KeyPath,
        labels: Sequence[str | int],
        kinds: list[Kind],
        values: list[Any],
        walk: Callable[[slice], list[Node]],
        manner: str,
    ) -> list[Node]:
        """The nodes of ``values``. ``walk`` makes those of a slice that cannot be recalled.

        ``manner`` tells apart the walks that would give different nodes for the same values.
        """
        if self._known is None or self._inline or len(self._ancestors) + 1 >= DEEP:
            return walk(slice(None))
        nodes: list[Node] = []
        for start in range(0, len(values), RUN):
            at = slice(start, start + RUN)
            found = self._look_at(values[at])
            if found is None:
                nodes += walk(at)
                continue
            tensors, addresses, looks = found
            looks += labels[at], kinds[at], manner
            first, bulk, views = len(self.index.entries), self.bulk, len(self.index.views)
            run = self._known.get((path, first))
            if run and run.looks == looks and self.index.add_known(tensors, addresses, run.entries):
                self.bulk += run.bulk
                self.index.views += run.views
                if kinds[start] not in MODULE_KINDS and any(map(_ATTRIBUTES, tensors)):
                    paths, dicts = map(_PATH, run.entries), list(map(_ATTRIBUTES, tensors))
                    self.index.with_attributes += compress(zip(paths, dicts, strict=True), dicts)
                if type(values[start]) is dict:
                    self.links.unvisited.append(Unvisited(path, labels[at], values[at]))
            else:
                made, entries = walk(at), self.index.entries[first:]
                run = _Run(looks, made, entries, self.bulk - bulk, self.index.views[views:])
                is_dense = all(tensor.dtype in DTYPE_NAMES for tensor in tensors)
                if not is_dense or len(run.entries) != len(tensors):
                    nodes += run.nodes
                    continue
                self._share(looks)
            self._runs[path, first] = run
            nodes += run.nodes
        return nodes

    def _look_at(self, values: list[Any]) -> tuple[list[Any], list[int], list[Any]] | None:
        """The tensors, their addresses, and all else that ``add_dense`` reads of them.

        ``None`` unless the values are plain tensors, or dicts of them as in an optimizer's state.
        """
        tensors, outline = values, None
        if self._selection is None and _ONLY_DICT.issuperset(map(type, values)):
            tensors = list(chain.from_iterable(map(dict.values, values)))
            outline = list(map(tuple, values))
        if not tensors or not _PLAIN.issuperset(map(type, tensors)):
            return None
        if outline and not _ONLY_STR.issuperset(map(type, chain.from_iterable(outline))):
            return None  # 1, 1.0 and True are equal, but are not saved alike.
        try:
            addresses = list(map(torch.Tensor.data_ptr, tensors))
            looks: list[Any] = [list(map(fact, tensors)) for fact in _FACTS]
            storages = map(torch.Tensor.untyped_storage, tensors)
            looks += list(map(torch.UntypedStorage.nbytes, storages)), outline
        except RuntimeError:  # Sparse or nested, or inside a transform.
            return None
        return tensors, addresses, looks

    def _share(self, looks: list[Any]) -> None:
        """Keep one copy of equal shapes, strides, devices and keys."""
        for column in filter(None, looks):
            if isinstance(column[0], tuple | torch.device):
                column[:] = map(self._shared.setdefault, column, column)
