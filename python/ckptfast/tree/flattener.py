"""Makes the nodes of tensors, modules, optimizers and other values with state of their own."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ckptfast.format import tags, walk
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.format.schema import Kind
from ckptfast.markers import FlatShard, PerRank, Sharded
from ckptfast.records import KeyPath
from ckptfast.tree import (
    configs,
    dtensors,
    leaves,
    links,
    optimizers,
    rng,
    stages,
    subclasses,
)
from ckptfast.tree.build import InnerState
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor, local_tensor
from ckptfast.tree.extra import Recorder
from ckptfast.tree.extra_modules import Visited
from ckptfast.tree.frameworks import deepspeed, loaders
from ckptfast.tree.frameworks.adapters import Adapters
from ckptfast.tree.index import flags_of
from ckptfast.tree.placements import note_placements
from ckptfast.tree.recall import RecallingWalker
from ckptfast.tree.refusal import Refusal, calling
from ckptfast.tree.registry import registration_of
from ckptfast.tree.rng import RNGState
from ckptfast.tree.select import Selection
from ckptfast.tree.stages import Stages, stages_of
from ckptfast.tree.walker import PLAIN_DATA, Handlers


class _Deferred(NamedTuple):
    """A value whose node is filled in later, and where it was found."""

    value: Any
    fill: Callable[[Any, KeyPath], Node]
    node: dict[str, Any]
    path: KeyPath
    per_rank: bool
    ancestors: dict[int, Any]


class Flattener(RecallingWalker):
    """Adds tensors, and the values that keep state of their own, to the walk over plain data."""

    def __init__(
        self,
        allow_pickle: bool,
        selection: Selection | None,
        recall: bool,
        ranks: int = 1,
        for_run: bool = False,
    ) -> None:
        super().__init__(_HANDLERS, allow_pickle, selection, recall)
        self.local_shards: list[KeyPath] = []
        self._adapters = Adapters()
        self._ranks, self._for_run = ranks, for_run
        self.recorder = Recorder(self.index, self.links.visited, selection, for_run, ranks)
        self._names = optimizers.ParameterNames()
        self._optimizers: list[_Deferred] = []
        """They wait for the names of all parameters."""
        self._generators: list[_Deferred] = []
        """They wait for all the other values, whose ``state_dict()`` may draw numbers."""
        self._alive: list[Any] = []

    def finish(self, tree: Node) -> None:
        """Fill in the deferred nodes, record the extra state, and raise all that was refused."""
        self._fill(itertools.chain(self._optimizers, self._generators))
        with_rng = any(isinstance(each.value, RNGState) for each in self._generators)
        for path, value, _, _ in self.recorder.objects:
            try:
                if loaders.is_loader(value):
                    loaders.check_exact(value, with_rng=with_rng)
            except Refusal as refusal:
                self._refuse(refusal, None, path)
        self.links.close(self.index, None if self._selection is None else self._selection.keeps)
        self._generators = []
        self.recorder.record(self._names.by_id, self._extra, self._refuse)
        self.recorder.record_aliases(self.links.arrays)
        self._fill(self._generators)
        self._ancestors = {}
        self.index.set_per_rank(False)
        # A tensor on one rank's parameter may have another size on the next rank, or be absent.
        encode = functools.partial(self.attributes_node, tensors=self._ranks == 1)
        self._links = self.links.node(encode)
        self._check(tree)

    def _fill(self, queue: Iterable[_Deferred]) -> None:
        """Make the nodes of deferred values, as if the walk were at their places again."""
        for value, fill, node, path, per_rank, self._ancestors in queue:
            self.index.set_per_rank(per_rank)
            try:
                node.update(fill(value, path))
            except Refusal as refusal:
                node["w"] = self._refuse(refusal, value, path)

    def extra_node(self) -> Node:
        """Return all that is recorded beside the tree. Call ``finish`` first."""
        parts = {str(name): node for name, node in walk.children(self.recorder.node())}
        return dict_node({**parts, links.SECTION: self._links})

    def _extra(self, value: Any, path: KeyPath, kind: Kind, per_rank: bool) -> Node:
        """Return the node of a value that is stored beside the tree, whatever is selected."""
        selection, self._selection, self._ancestors = self._selection, None, {}
        self.index.set_per_rank(False)
        try:
            is_bare = per_rank and not isinstance(value, PerRank)
            return self.node(PerRank(value) if is_bare else value, path, kind)
        finally:
            self._selection = selection

    def _visited(self, value: Any, path: KeyPath, node: Node) -> Node:
        """Note an object for the recorder of extra state, and return its ``node``."""
        per_rank = self.index.is_per_rank
        self.recorder.objects += (Visited(path, each, node, per_rank) for each in stages_of(value))
        return node

    def _defer(
        self,
        queue: list[_Deferred],
        value: Any,
        path: KeyPath,
        fill: Callable[[Any, KeyPath], Node],
    ) -> Node:
        """Return an empty node for ``value``, which ``fill`` completes when ``queue`` is run."""
        node: dict[str, Any] = {"t": tags.STATEFUL}
        place = self.index.is_per_rank, dict(self._ancestors)
        queue.append(_Deferred(value, fill, node, path, *place))
        return node

    def _once(self, key: Hashable, value: Any, make: Callable[[], Node]) -> Node:
        """Return ``make()``, or a copy of its earlier result if ``key`` has been met before."""
        self._need_index(value)
        known = self.index.ties.by_key
        if key not in known:
            self._alive.append(value)  # Its id or address is the key, and must not be reused.
            known[key] = make()
        return walk.renumber(known[key], int)

    def _array(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a NumPy array, which is stored once however often it is met."""
        if not self._inline:
            self.links.visit(value, path)
            self.links.arrays.append((path, value))
        return self._once(id(value), value, lambda: leaves.array(value, path, kind, self.index))

    def _generator(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a ``torch.Generator``, whose state is read after all other values."""
        self._need_index(value)
        return self._defer(self._generators, value, path, self._generator_now)

    def _generator_now(self, value: Any, path: KeyPath) -> Node:
        """Read a ``torch.Generator``'s state, and return its node."""
        # Each rank has a GPU of its own, whose index must not make equal generators differ.
        device = value.device.type if self._ranks > 1 else str(value.device)
        return self._once(
            id(value), value, lambda: leaves.generator(value, device, path, self.index)
        )

    def _random(self, value: Any, path: KeyPath) -> Node:
        """Return the node of a Python or NumPy generator, whose state is read last if possible."""
        rng.check_supported(value)
        if self._inline:
            return self._random_now(value, path)
        return self._defer(self._generators, value, path, self._random_now)

    def _random_now(self, value: Any, path: KeyPath) -> Node:
        """Read a Python or NumPy generator's state, and return its node."""
        parts = self.inline_nodes(rng.split(value), path)
        return {"t": tags.RANDOM, "p": parts, "a": rng.kind_of(value)}

    def _rng_now(self, value: RNGState, path: KeyPath) -> Node:
        """Read the global random state, and return its node."""
        inner = self.node(value.state_dict(), path, "other")
        return {"t": tags.RNG, "w": inner}

    def _sharded(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a ``Sharded`` or a ``FlatShard``."""
        self._need_index(value)
        return self.index.add_sharded(value, path, kind)

    def _tensor(self, value: Any, path: KeyPath, kind: Kind, flags: int | None = None) -> Node:
        """Return the node of any tensor: dense, sparse, quantized, a subclass or a ``DTensor``."""
        self._need_index(value)
        flags = flags_of(value) if flags is None else flags
        if is_dtensor(value):
            return self._dtensor(value, path, kind, flags)
        if type(value) not in PLAIN_TENSORS and subclasses.is_flattenable(value):
            node = self._once(id(value), value, lambda: self._subclass(value, path, kind))
        elif (node := self.index.add_dense(value, path, kind, flags)) is not None:
            return node
        else:
            key = leaves.composite_key(value)
            node = self._once(key, value, lambda: leaves.composite(value, path, kind, self.index))
        return {"t": tags.VARIABLE, "w": node, "a": flags} if flags else node

    def _subclass(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a tensor subclass, made of its context and its inner tensors."""
        with calling("__tensor_flatten__()"):
            parts = subclasses.live_parts(value)
        context, nodes = self.inline_nodes([parts.context], path)[0], []
        for name, inner in parts.inner.items():
            if not (type(inner) in PLAIN_TENSORS or _is_taken_apart(inner)):
                raise Refusal(f"its inner tensor {name!r} is a {type(inner).__name__}.")
            nodes.append(self._tensor(inner, (*path, name), kind, 0))
        return subclasses.node_of(value, parts, context, nodes)

    def _dtensor(self, value: Any, path: KeyPath, kind: Kind, flags: int) -> Node:
        """Return the node of a ``DTensor``. Shards that cannot be joined are kept by rank."""
        local = local_tensor(value)
        if type(local) in PLAIN_TENSORS or not subclasses.is_flattenable(local):
            if not (self._shards_may_differ and dtensors.is_uneven(value)):
                return self.index.add_dtensor(value, path, kind, flags)
        elif not dtensors.is_sharded(value):
            return self._tensor(local, path, kind, flags)
        # Only its class knows how the inner tensors of one shard relate to those of another.
        attributes = dtensors.describe_shard(value)
        self.local_shards.append(path)
        with self.index.privately():
            inner = self._tensor(local, path, kind, flags)
        return {"t": tags.PER_RANK, "w": {"t": tags.LOCAL, "w": inner, "a": attributes}}

    def _per_rank(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a ``PerRank`` or an ``RNGState``, which each rank stores itself."""
        self._need_index(value)
        with self.index.privately():
            if isinstance(value, RNGState):
                inner = self._defer(self._generators, value, path, self._rng_now)
            else:
                inner = self.node(value.value, path, kind)
        return {"t": tags.PER_RANK, "w": inner}

    def _stages(self, value: Stages, path: KeyPath, kind: Kind) -> Node:
        """Return the node that one module, optimizer or scheduler in place of all would have."""
        self._need_index(value)
        self.recorder.staged[path] = value
        if isinstance(value[0], torch.optim.Optimizer):
            return self._defer(self._optimizers, value, path, self._optimizer)
        if isinstance(value[0], nn.Module):
            self._alive.append(parts := Stages(map(self._adapters.adapt, value)))
            return self._module(parts, path)
        with calling("state_dict()"):
            state = stages.unite([each.state_dict() for each in value])
        return self._visited(value, path, {"t": tags.STATEFUL, "w": self.node(state, path, kind)})

    def _module(self, module: nn.Module | Stages, path: KeyPath) -> Node:
        """Return the node of a module's ``state_dict()``, and note its parameters' names."""
        self._need_index(module)
        infos = []
        for stage in stages_of(module):
            with calling("state_dict()"):
                info = self.recorder.module_infos[id(stage)] = self._adapters.inspect(stage)
            deepspeed.check_module(stage, info.submodules, restoring=False)
            infos.append(info)
        self._names.add(path, (info.parameters for info in infos))
        state, _, _, parameters, _ = stages.united_info(infos)
        self._visited(module, path, None)
        if type(state) not in (dict, OrderedDict):
            return {"t": tags.MODULE, "w": self.node(state, path, "buffer")}
        keys, labels = self._keys(state, path)
        kinds: list[Kind] = ["weight" if label in parameters else "buffer" for label in labels]
        items = list(state.values())

        def walk_over(at: slice) -> list[Node]:
            nodes = []
            add_dense = self.index.add_dense
            for label, value, kind in zip(labels[at], items[at], kinds[at], strict=True):
                here = (*path, label)
                try:
                    node = add_dense(value, here, kind, 0) if type(value) in PLAIN_TENSORS else None
                    nodes.append(node or self._module_value(value, here, kind))
                except Refusal as refusal:
                    nodes.append(self._refuse(refusal, value, here))
            return nodes

        values = self._in_runs(path, labels, kinds, items, walk_over, tags.MODULE)
        node: Node = {"t": tags.DICT, "k": keys, "v": values}
        if type(state) is OrderedDict:
            node = self._as_ordered(node, state, path)
        return {"t": tags.MODULE, "w": node}

    def _module_value(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a value in a module's state that is not a plain dense tensor."""
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            if is_dtensor(value) or self._takes_apart(value):
                return self._tensor(value, path, kind, 0)
            value = value.detach()  # As state_dict() does: it sheds a subclass of Parameter.
            if type(value) is torch.Tensor:
                return self._tensor(value, path, kind, 0)
        return self.node(value, path, kind)

    def _takes_apart(self, value: Any) -> bool:
        """Return whether a tensor subclass is saved as its inner tensors."""
        return subclasses.is_flattenable(value) and not self._prefers_pickle(value)

    def _optimizer(self, value: torch.optim.Optimizer | Stages, path: KeyPath) -> Node:
        """Return the node of an optimizer, with its state by parameter name where possible."""
        parts, states = [], []
        for optimizer in stages_of(value):
            if self.index.is_per_rank and (outer := optimizers.find_zero_wrapper(optimizer)):
                optimizers.copy_settings(outer, optimizer)  # As its next step will.
            parts.append(optimizer := self._adapters.optimizer(optimizer))
            with calling("state_dict()"):
                state = optimizer.state_dict()
            states.append(named := optimizers.by_name(optimizer, state, self._names.by_id))
            if len(stages_of(value)) > 1:
                optimizers.check_named(named)
            elif named is None:
                inner = self.node(state, path, "other")
                return self._visited(optimizer, path, {"t": tags.STATEFUL, "w": inner})
        named = stages.unite(states)
        self._shards_may_differ = any(map(optimizers.chooses_class_by_shard, parts))
        keys, labels = self._keys(named, path)
        # A scheduler changes a tensor in param_groups outside step(), so that is not "optimizer".
        values = [
            self.node(value, (*path, label), "optimizer" if label == "state" else "other")
            for label, value in zip(labels, named.values(), strict=True)
        ]
        self._shards_may_differ = False
        groups = [group for each in parts for group in each.param_groups]
        note_placements(groups, named, values[labels.index("state")])
        node: Node = {"t": tags.OPTIMIZER, "w": {"t": tags.DICT, "k": keys, "v": values}}
        lists = [group["params"] for group in named["param_groups"]]
        if self._selection is not None and walk.parameter_lists(node) != lists:
            node["a"] = {"groups": lists}  # The walk has skipped them, but they number the state.
        return self._visited(Stages(parts), path, node)

    def _other(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a value whose exact type has no handler."""
        if type(value) is InnerState:
            return self._inner_state(value, path, kind)
        registration = registration_of(type(value))
        if registration is not None and registration.encode is not None:
            with calling("encode function"):
                encoded = registration.encode(value)
            return {"t": tags.OBJECT, "w": self.node(encoded, path, kind), "a": registration.name}
        if rng.is_generator(value):
            return self._random(value, path)
        if (adapted := self._adapters.adapt(value)) is not value:
            keeps = (self._selection or Selection()).may_keep
            if deepspeed.is_engine(value) and keeps((*path, "optimizer")):
                deepspeed.check_between_steps(value)
            self._alive.append(adapted)
            return self.node(adapted, path, kind)
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if isinstance(value, torch.optim.Optimizer):
            self._need_index(value)
            return self._defer(self._optimizers, value, path, self._optimizer)
        if isinstance(value, RNGState):
            return self._per_rank(value, path, kind)
        if isinstance(value, torch.Tensor) and hasattr(value, "trigger_wait"):
            return self.node(value.trigger_wait(), path, kind)  # A collective's result, in flight.
        if is_dtensor(value) or self._takes_apart(value):
            return self._tensor(value, path, kind)
        if configs.is_config(value):
            plain, flags = configs.split_config(value)
            return {"t": tags.OMEGACONF, "w": self.node(plain, path, kind), "a": flags}
        if leaves.is_stateful(value):
            return self._stateful(value, path, kind)
        return self._instance(value, path, kind) or leaves.last_resort(value)

    def _stateful(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of any other object that has a ``state_dict()``."""
        self._need_index(value)
        if self._for_run and not callable(getattr(value, "load_state_dict", None)):
            raise Refusal(
                "it has a state_dict() but no load_state_dict(), so no resume could put it back. "
                "Give its class that method, or save its state_dict() in its place."
            )
        # A loader counts one rank's batches, which mean nothing to another number of ranks.
        if loaders.is_loader(value) and self._ranks > 1 and not self.index.is_per_rank:
            with self.index.privately():
                return {"t": tags.PER_RANK, "w": self._stateful(value, path, kind)}
        with calling("state_dict()"):
            state = value.state_dict()
        return self._visited(value, path, {"t": tags.STATEFUL, "w": self.node(state, path, kind)})


def _is_taken_apart(value: Any) -> bool:
    """Return whether a value is a tensor subclass that is saved as its inner tensors."""
    return is_dtensor(value) or subclasses.is_flattenable(value)


_HANDLERS: Handlers = {
    **PLAIN_DATA,
    **dict.fromkeys(PLAIN_TENSORS, Flattener._tensor),
    np.ndarray: Flattener._array,
    torch.Generator: Flattener._generator,
    PerRank: Flattener._per_rank,
    **dict.fromkeys((Sharded, FlatShard), Flattener._sharded),
    Stages: Flattener._stages,
    object: Flattener._other,
}
