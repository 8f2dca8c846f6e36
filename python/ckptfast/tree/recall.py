"""Caches the nodes and entries of each run of consecutive tensors from one save to the next.

What a run's nodes and entries depend on is read again and compared. Addresses and values are never
remembered, and neither are the tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_, not_
from typing import Any, NamedTuple

import torch

from ckptfast.format.nodes import Node
from ckptfast.format.schema import Kind, TensorEntry
from ckptfast.records import KeyPath
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor, local_tensors, sharding_facts
from ckptfast.tree.index import DTYPE_NAMES, MODULE_KINDS, View, dtensor_addresses
from ckptfast.tree.links import Unvisited
from ckptfast.tree.select import Selection
from ckptfast.tree.walker import DEEP, Handlers, Walker

RUN = 64
"""Values that are recalled together. One that is tied or unusual costs only its own run."""

_PLAIN, _ONLY_DICT, _ONLY_STR = frozenset(PLAIN_TENSORS), frozenset((dict,)), frozenset((str,))
_ATTRIBUTES, _PATH, _REQUIRES_GRAD = map(attrgetter, ("__dict__", "path", "requires_grad"))
_FACTS: tuple[Callable[[Any], Any], ...] = (
    *map(attrgetter, ("dtype", "shape", "device")),
    torch.Tensor.stride,
)


class _Tensors(NamedTuple):
    """The live tensors among some consecutive values of a container."""

    values: list[Any]
    addresses: list[int]
    is_wrapper: list[bool]
    """Whether each is a ``DTensor``. It is empty if none is."""
    facts: list[Any]
    """By column, all that their nodes and entries depend on."""


class _Run(NamedTuple):
    """What the walk made of some consecutive values, and the facts that it made that from."""

    facts: list[Any]
    nodes: list[Node]
    """Shared between trees, so nothing may change them in place."""
    entries: list[TensorEntry]
    bulk: int
    views: list[View]
    shardings: list[Any]


_Runs = dict[tuple[KeyPath, int], _Run]
"""By the path of the container, and the id of the first tensor."""

_last: list[_Runs] = [{}]


class RecallingWalker(Walker):
    """A walker that, with ``recall``, reuses the last such walk's nodes for unchanged runs."""

    def __init__(
        self, handlers: Handlers, allow_pickle: bool, selection: Selection | None, recall: bool
    ) -> None:
        super().__init__(handlers, allow_pickle, selection)
        self._known = _last[0] if recall else None
        self._runs: _Runs = {}
        self._shared: dict[Any, Any] = {}
        self._shards_may_differ = False
        """Set within an optimizer whose ranks may hold their shards in different classes."""

    def remember(self) -> None:
        """Keep the runs of this walk for the next one."""
        if self._runs:
            _last[0] = self._runs

    def _values(
        self, keys: Sequence[str | int], values: Any, path: KeyPath, kind: Kind
    ) -> list[Node]:
        """Return the nodes of a container's values, from the cache where it has many."""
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
        """Return the nodes of ``values``. ``walk`` makes those of a slice that is not cached.

        ``manner`` tells apart the walks that would give different nodes for the same values.
        """
        if self._known is None or self._inline or len(self._ancestors) + 1 >= DEEP:
            return walk(slice(None))
        nodes: list[Node] = []
        for start in range(0, len(values), RUN):
            at = slice(start, start + RUN)
            found = self._read_tensors(values[at])
            if found is None:
                nodes += walk(at)
                continue
            tensors, addresses, is_wrapper, facts = found
            facts += labels[at], kinds[at], manner
            index, first = self.index, len(self.index.entries)
            run = self._known.get((path, first))
            if run and run.facts == facts and index.add_known(tensors, addresses, run.entries):
                self.bulk += run.bulk
                index.views += run.views
                index.shardings += run.shardings
                if kinds[start] not in MODULE_KINDS and any(map(_ATTRIBUTES, tensors)):
                    dicts = list(map(_ATTRIBUTES, tensors))
                    pairs = zip(map(_PATH, run.entries), dicts, strict=True)
                    plain = compress(pairs, map(not_, is_wrapper)) if is_wrapper else pairs
                    index.with_attributes += (pair for pair in plain if pair[1])
                if type(values[start]) is dict:
                    self.links.unvisited.append(Unvisited(path, labels[at], values[at]))
            else:
                bulk, views, shardings = self.bulk, len(index.views), len(index.shardings)
                made, added = walk(at), index.tensors[first:]
                is_dense = all(tensor.dtype in DTYPE_NAMES for tensor in tensors)
                if not (is_dense and len(added) == len(tensors) and all(map(is_, added, tensors))):
                    nodes += made
                    continue
                self._intern(facts)
                rest = self.bulk - bulk, index.views[views:], index.shardings[shardings:]
                run = _Run(facts, made, index.entries[first:], *rest)
            self._runs[path, first] = run
            nodes += run.nodes
        return nodes

    def _read_tensors(self, values: list[Any]) -> _Tensors | None:
        """Read all that the index would read of the tensors in ``values``.

        Return ``None`` unless the values are plain tensors and ``DTensor``s, or dicts of them as in
        an optimizer's state.
        """
        tensors, keys = values, None
        if self._selection is None and _ONLY_DICT.issuperset(map(type, values)):
            tensors = list(chain.from_iterable(map(dict.values, values)))
            keys = list(map(tuple, values))
            if not _ONLY_STR.issuperset(map(type, chain.from_iterable(keys))):
                return None  # 1, 1.0 and True are equal, but are not saved alike.
        types = list(map(type, tensors))
        facts: list[Any] = [types, keys]
        plain, is_wrapper, wrappers = tensors, [], []
        if not _PLAIN.issuperset(types):
            is_wrapper = [cls not in _PLAIN for cls in types]
            wrappers = list(compress(tensors, is_wrapper))
            is_alike = len(set(types) - _PLAIN) == 1 and is_dtensor(wrappers[0])
            if self._shards_may_differ or not is_alike:
                return None
            plain = local_tensors(tensors)
            if not _PLAIN.issuperset(map(type, plain)):
                return None
        try:
            facts += (list(map(fact, plain)) for fact in _FACTS)
            offsets: list[Any] = list(map(torch.Tensor.storage_offset, plain))
            storages = list(map(torch.Tensor.untyped_storage, plain))
            facts += offsets, list(map(torch.UntypedStorage.nbytes, storages))
            if wrappers:
                choices = zip(is_wrapper, dtensor_addresses(storages, offsets), plain, strict=True)
                addresses = [other if wraps else each.data_ptr() for wraps, other, each in choices]
            else:
                addresses = list(map(torch.Tensor.data_ptr, plain))
        except RuntimeError:  # Sparse or nested, or inside a transform.
            return None
        with torch._C.DisableTorchFunctionSubclass():  # The search for overrides is slow.
            facts.append(list(map(_REQUIRES_GRAD, tensors)))
            if wrappers:
                is_parameter = list(map(getattr, wrappers, repeat("_is_param"), repeat(False)))
                facts.append([*sharding_facts(wrappers), is_parameter])
        return _Tensors(tensors, addresses, is_wrapper, facts) if tensors else None

    def _intern(self, facts: list[Any]) -> None:
        """Keep one copy of equal shapes, strides, devices and keys."""
        for column in filter(None, facts):
            if isinstance(column[0], tuple | torch.device):
                column[:] = map(self._shared.setdefault, column, column)
