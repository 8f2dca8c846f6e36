"""Plans an optimizer's tensors: their memory, dtype and sharding, free of torch's casts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckptfast.format import tags
from ckptfast.format.boxes import resize_strides
from ckptfast.format.nodes import Given, Node
from ckptfast.format.schema import TensorEntry
from ckptfast.format.walk import SCALARS, unwrap
from ckptfast.markers import FlatShard, Sharded
from ckptfast.reading.fill import CPU, dtype_of
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import subclasses, tensors
from ckptfast.restoring.pairing import Pair
from ckptfast.restoring.plan import NOTHING, Deferred, Fill, NamedParameter, Plan, Priority
from ckptfast.restoring.tensors import TensorFactory, live_signature, saved_signature
from ckptfast.restoring.values import ValuePlanner
from ckptfast.tree.dtensors import is_dtensor, local_tensor
from ckptfast.tree.frameworks.partitions import Partition
from ckptfast.tree.placements import placements_from, replicated, saved_placements

_COUNTERS = frozenset(("step", "mu_product"))
"""The state that torch keeps on the CPU, unless the optimizer is fused or capturable."""


class ParameterState(NamedTuple):
    """One live parameter of an optimizer, with its saved state and its live one."""

    parameter: Any
    named: NamedParameter | None
    """``None`` if the parameter is in no module among the targets."""
    group: dict[str, Any]
    pair: Pair
    entry: Node
    live: Any
    path: KeyPath


class Decision(NamedTuple):
    """How one tensor of a parameter's state is restored, in a form that like tensors can reuse."""

    cast: tuple[str, str] | None
    allocate: Callable[[], Any] | None = None
    """``None`` if the live tensor is filled."""
    made: tuple[torch.dtype, torch.device] | None = None

    def apply(self, plan: Plan, number: int, live: Any, path: KeyPath) -> int:
        """Add the fill for a saved tensor to the plan, and return its position there."""
        if self.cast is not None:
            plan.result.casts[key_name(path)] = self.cast
        if self.allocate is None:
            return plan.add(Fill(path, number, live, Priority.OPTIMIZER))
        return plan.add_once((number, self.made), number, path, self.allocate)


class SettingPlanner(ValuePlanner):
    """Plans a setting of a parameter group. With ``in_place``, it fills a live tensor that fits."""

    wants_objects = True

    def __init__(self, plan: Plan, *, in_place: bool) -> None:
        super().__init__(plan)
        self._in_place = in_place

    def _plan_tensor(self, number: int, live: Any, path: KeyPath) -> Node:
        """Plan to fill the live tensor of a setting if it fits, or else to read a new one."""
        entry = self.plan.saved.entry(number)
        if self._reuses(live, entry.shape, dtype_of(self.plan.saved.checkpoint, entry)):
            return [self.plan.add(Fill(path, number, live, Priority.OPTIMIZER))]
        return super()._plan_tensor(number, live, path)

    def _reuses(self, live: Any, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        """Return whether the saved data can be read straight into the live tensor."""
        return (
            self._in_place and tensors.can_fill(live, shape) and local_tensor(live).dtype == dtype
        )


class StatePlanner(SettingPlanner):
    """Plans one parameter's state: on its device, and sharded and laid out as it was when saved."""

    def __init__(self, plan: Plan, state: ParameterState, *, in_place: bool) -> None:
        super().__init__(plan, in_place=in_place)
        self._parameter: torch.Tensor = state.parameter
        named, group = state.named, state.group
        self._fused = bool(group.get("fused"))
        self._on_device = self._fused or bool(group.get("capturable"))
        self._saved_parameter = None
        if named is not None and named.fill is not None:
            self._saved_parameter = plan.saved.entry(named.fill.tensor)
        self._placements: dict[str, Any] = {}
        self.decisions: dict[KeyPath, Decision] = {}
        """The decisions that would also hold for a parameter with the same cache key."""

    def value(self, node: Node, live: Any, path: KeyPath) -> Deferred:
        """Plan a parameter's state, with the ``DTensor`` placements that the save recorded."""
        self._read_placements(node, path)
        return super().value(node, live, path)

    def flat_value(self, node: Node, live: Any, path: KeyPath) -> Deferred:
        """Do as ``value`` does, more quickly, for a state that ``DecisionCache`` covers."""
        self._read_placements(node, path)
        items, held = {}, {} if live is NOTHING else live
        for key, child in zip(node["k"], node["v"], strict=True):
            here, item = (*path, key), held.get(key, NOTHING)
            if type(child := self.plan.resolve(child, here, item)) is list:
                child = self.plan.fills[self._plan_tensor(child[0], item, here)[0]]
            items[key] = child
        return functools.partial(_values, items)

    def _read_placements(self, node: Node, path: KeyPath) -> None:
        saved = saved_placements(unwrap(node))
        self._placements = {f"{key_name(path)}/{name}": how for name, how in saved.items()}

    def device(self, number: int, live: Any, path: KeyPath) -> torch.device:
        """Return the parameter's device, or the CPU for a step counter that torch keeps there."""
        if path[-1] in _COUNTERS and not self._on_device:
            return CPU
        entry = self._saved_parameter or self.plan.saved.entry(number)
        return tensors.device_for(self.plan, entry, self._parameter)

    def _dtype(self, entry: TensorEntry, live: Any, path: KeyPath) -> torch.dtype:
        """Return the dtype for a state tensor, which follows a cast of its parameter."""
        saved = dtype = dtype_of(self.plan.saved.checkpoint, entry)
        if path[-1] == "step":
            dtype = torch.float32 if self._on_device else saved
        elif (
            self._saved_parameter is not None
            and getattr(live, "dtype", None) != saved
            and (entry.shape or not self._parameter.shape)
            and entry.dtype == self._saved_parameter.dtype
        ):
            dtype = local_tensor(self._parameter).dtype  # It follows its parameter's cast.
        if dtype != saved:
            self.plan.result.casts[key_name(path)] = entry.dtype, tensors.dtype_name(dtype)
        return dtype

    def _follows_layout(self, entry: TensorEntry) -> bool:
        """Return whether a state tensor takes its parameter's strides, as fused kernels assume."""
        saved = self._saved_parameter
        if saved is not None:
            return (entry.shape, entry.strides) == (saved.shape, saved.strides)
        if is_lazy(self._parameter) or entry.shape != self._parameter.shape:
            return False
        return self._fused or entry.strides is None

    def _was_plain(self, path: KeyPath) -> bool:
        """Return whether the save recorded a ``DTensor``'s state item as an ordinary tensor."""
        return self._placements.get(key_name(path), ()) is None

    def _placements_of(self, entry: TensorEntry, live: Any, path: KeyPath) -> Any:
        """Return a state tensor's placements on its parameter's mesh, or ``None`` if plain."""
        parameter = self._parameter
        if not is_dtensor(parameter) or self._was_plain(path):
            return None
        if saved := placements_from(self._placements.get(key_name(path)), parameter, entry.shape):
            return saved
        for model in live, parameter:
            if entry.shape and is_dtensor(model) and model.shape == entry.shape:
                return model.placements
        return replicated(parameter) if entry.shape or key_name(path) in self._placements else None

    def _plan_unsplittable(self, node: dict[str, Any], live: Any, path: KeyPath) -> Node:
        """Plan a state item that is a tensor subclass or a shard, in place if the live one fits."""
        like = self._parameter
        if self._was_plain(path):
            like = local_tensor(like)
        elif not subclasses.check_shard(self.plan, path, like, node):
            return None
        reusable = self._in_place and torch.is_tensor(live) and is_dtensor(live) == is_dtensor(like)
        if reusable and subclasses.fill_inner(self.plan, path, live, node):
            return Given(live)
        return super()._plan_unsplittable(node, like, path)

    def _plan_tensor(self, number: int, live: Any, path: KeyPath) -> Node:
        """Plan one state tensor: in place if dtype and layout fit, or else in new memory."""
        plan, parameter, entry = self.plan, self._parameter, self.plan.saved.entry(number)
        dtype, follows = self._dtype(entry, live, path), self._follows_layout(entry)
        if isinstance(live, Sharded):
            return super()._plan_tensor(number, live, path)
        cast = plan.result.casts.get(key_name(path))
        if is_resized := tensors.is_dense(live) and tuple(live.shape) != entry.shape:
            plan.result.resized[key_name(path)] = tuple(live.shape), entry.shape
        if self._reuses(live, entry.shape, dtype) and (
            not self._was_plain(path)
            if is_dtensor(live)
            else live.stride() == (parameter.stride() if follows else _strides(entry, entry.shape))
        ):
            tensors.check_geometry(live, path)
            decision = Decision(cast)
        else:
            if entry.shape:
                tensors.check_geometry(parameter, path)
            device = self.device(number, live, path)
            placements = self._placements_of(entry, live, path)

            def allocate() -> Any:
                is_like = follows and placements == getattr(parameter, "placements", None)
                if is_like and not tensors.is_wrapper_subclass(parameter):
                    return tensors.allocate_like(parameter, entry.shape, dtype, device)
                if placements is not None:
                    return tensors.new_dtensor(parameter, entry, placements, dtype, device)
                strides = _strides(entry, entry.shape)
                return torch.empty_strided(entry.shape, strides, dtype=dtype, device=device)

            decision = Decision(cast, TensorFactory(allocate), (dtype, device))
        if not is_resized:
            self.decisions[path] = decision
        return [decision.apply(plan, number, live, path)]


class FlatStatePlanner(StatePlanner):
    """Plans to read a flattened parameter's state into its FSDP1 or DeepSpeed partition."""

    def __init__(self, plan: Plan, state: ParameterState, partition: Partition) -> None:
        super().__init__(plan, state, in_place=True)
        self._member: FlatShard = state.parameter
        self._partition = partition

    def _plan_tensor(self, number: int, live: Any, path: KeyPath) -> Node:
        """Plan a per-element tensor as a slice of the partition's, and any other as a new one."""
        plan, partition, entry = self.plan, self._partition, self.plan.saved.entry(number)
        dtype = self._dtype(entry, live.local if isinstance(live, FlatShard) else live, path)
        if not partition.is_by_element(self._member, path[-1], entry.shape):
            device = self.device(number, live, path)
            allocate = functools.partial(torch.empty, entry.shape, dtype=dtype, device=device)
            return [plan.add(Fill(path, number, allocate=allocate))]
        if isinstance(live, FlatShard) and live.local.dtype == dtype:
            return [plan.add(Fill(path, number, live, Priority.OPTIMIZER))]

        def in_partition() -> FlatShard:
            return partition.like(self._member, partition.new(path[-1], dtype))

        return [plan.add(Fill(path, number, allocate=in_partition))]


def _strides(entry: TensorEntry, shape: Sequence[int]) -> tuple[int, ...]:
    """Return strides for ``shape`` that order the dimensions as the saved tensor's did."""
    return resize_strides(entry.shape, entry.strides, shape)


@contextlib.contextmanager
def loading_without_copies(optimizer: Any) -> Iterator[None]:
    """Keep ``Optimizer.load_state_dict`` from casting the state and copying tensor settings.

    It takes state as it is unless the key is a parameter's number. So after the user's pre-hooks
    have seen torch's layout, a last one keys the state by the parameters themselves.
    """
    while not hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
        optimizer = getattr(optimizer, "optimizer", None)  # A wrapper, such as Accelerate's.
        if optimizer is None:
            yield
            return
    settings: list[dict[str, Any]] = []

    def before(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        groups = saved["param_groups"]
        numbers = [number for group in groups for number in group["params"]]
        owners = dict(zip(numbers, (p for _, p in grouped_parameters(optimizer)), strict=False))
        settings[:] = [{k: v for k, v in g.items() if torch.is_tensor(v)} for g in groups]
        return {**saved, "state": {owners.get(k, k): v for k, v in saved["state"].items()}}

    def after(optimizer: Optimizer) -> None:
        # A captured graph or a compiled step refers to the very tensor that holds a learning rate.
        for group, originals in zip(optimizer.param_groups, settings, strict=True):
            group.update(originals)

    with (
        optimizer.register_load_state_dict_pre_hook(before),
        optimizer.register_load_state_dict_post_hook(after, prepend=True),
    ):
        yield


def grouped_parameters(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    """Yield each parameter of an optimizer in order, as ``(group, parameter)``."""
    return ((group, p) for group in optimizer.param_groups for p in group["params"])


class DecisionCache:
    """Plans a parameter's optimizer state as an earlier parameter's was, if the two are alike.

    It covers state that is a flat dict of tensors and scalars, and is selected whole.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._decisions: dict[Hashable, list[Decision | None]] = {}
        """One for each item of the state; ``None`` for a scalar."""

    def case_of(self, state: ParameterState) -> Hashable | None:
        """Return the cache key for a parameter's state, or ``None`` if it cannot be cached.

        The key must hold all that the checks and a ``StatePlanner`` look at.
        """
        parameter, named, group, pair, entry, live, path = state
        saved, mismatched = self._plan.saved, self._plan.result.mismatched
        form = (named and named.signature) or live_signature(parameter)
        if type(entry) is not dict or entry["t"] != tags.DICT or not form:
            return None
        if mismatched and named is not None and key_name(named.path) in mismatched:
            return None
        keys, entries = entry["k"], saved.entries
        if live is not NOTHING and (type(live) is not dict or len(live) not in (0, len(keys))):
            return None
        is_new = live is NOTHING or not live
        case = [form, id(group), pair.by_name, is_new, "a" in entry and repr(entry["a"])]
        case.append(named and named.fill and saved_signature(entries[named.fill.tensor]))
        for key, node in zip(keys, entry["v"], strict=True):
            if type(key) is not str or (saved.selective and not saved.keeps((*path, key))):
                return None
            if type(node) is list:
                signature: Any = is_new or live_signature(live.get(key))
                case += key, saved_signature(entries[node[0]]), signature
            else:
                signature = type(node) in SCALARS and (
                    is_new or type(live.get(key, NOTHING)) in SCALARS
                )
                case += key, None, signature
            if not signature:
                return None
        return tuple(case)

    def record(
        self, case: Hashable, entry: Node, path: KeyPath, decisions: dict[KeyPath, Decision]
    ) -> None:
        """Store a planner's decisions under a cache key, if every tensor of the state has one."""
        if len(decisions) == sum(type(node) is list for node in entry["v"]):
            self._decisions[case] = [decisions.get((*path, key)) for key in entry["k"]]

    def replay(self, case: Hashable, entry: Node, live: Any, path: KeyPath) -> Deferred | None:
        """Plan a parameter's state from cached decisions. Returns ``None`` if there are none."""
        if (decisions := self._decisions.get(case)) is None:
            return None
        plan, items, is_shared = self._plan, {}, self._plan.saved.size > 1
        for key, node, decision in zip(entry["k"], entry["v"], decisions, strict=True):
            here = (*path, key)
            if is_shared:
                plan.claimed.append(here)
            if decision is not None:
                target = None if decision.allocate else live[key]
                node = plan.fills[decision.apply(plan, node[0], target, here)]
            items[key] = node
        return functools.partial(_values, items)


def _values(items: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict with each ``Fill`` replaced by its tensor."""
    return {key: item.value() if type(item) is Fill else item for key, item in items.items()}
