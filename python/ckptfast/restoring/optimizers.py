"""Plans the restore of an optimizer: its state by parameter, and its settings by group."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.tags import STATEFUL
from ckptfast.format.walk import SCALARS, children, tag_of, tags_of, unwrap
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import pairing, schedulers, sharing, subclasses, tensors
from ckptfast.restoring.module_loading import has_custom_load
from ckptfast.restoring.optimizer_state import (
    DecisionCache,
    FlatStatePlanner,
    ParameterState,
    SettingPlanner,
    StatePlanner,
    grouped_parameters,
    loading_without_copies,
)
from ckptfast.restoring.pairing import Label, Pair, SavedGroup
from ckptfast.restoring.plan import NOTHING, Deferred, NamedParameter, Plan, Stage
from ckptfast.restoring.stateful import match_stateful
from ckptfast.restoring.values import ValuePlanner, match_value, refuse_kind
from ckptfast.tree.dtensors import local_tensor
from ckptfast.tree.frameworks.partitions import OptimizerStandIn

_RUNTIME_SETTINGS = frozenset(("fused", "foreach", "capturable", "differentiable"))
"""Settings that suit this machine and script. They are not state, so the live ones stay."""
_LISTS = frozenset(("params", "param_names"))
_SCHEDULED = frozenset(
    ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
)
"""What torch's schedulers add to a group."""


class OptimizerMatch:
    """Plans the restore of one optimizer, and later calls its ``load_state_dict``."""

    def __init__(self, plan: Plan, optimizer: Optimizer, path: KeyPath, *, per_rank: bool) -> None:
        self._per_rank = per_rank
        self._plan, self._optimizer, self._path = plan, optimizer, path
        self._named: dict[int, NamedParameter] = {}
        for each in plan.parameters.values():
            first = self._named.setdefault(id(each.parameter), each)
            if first.fill is None and each.fill is not None:
                self._named[id(each.parameter)] = each
        self._stand_in = optimizer if isinstance(optimizer, OptimizerStandIn) else None
        self._in_place = self._stand_in is not None or not has_custom_load(optimizer)
        self._was_new = False
        self._cache = DecisionCache(plan)
        self._states: dict[int, Deferred] = {}
        self._settings: list[dict[Label, Deferred]] = []
        self._replaced_rates: dict[int, dict[Label, Deferred]] = {}
        """The saved rates of each group that keeps its live ones, by the number of the group."""
        self._other_state: dict[Label, Deferred] = {}
        self._extras: dict[Label, Deferred] = {}

    def match(self, node: Node) -> None:
        """Pair the saved parameters with the live ones, then plan their state and the settings."""
        plan, path, optimizer = self._plan, self._path, self._optimizer
        parts = self._parts_of(node)
        if STATEFUL in tags_of(node) or not {"state", "param_groups"} <= parts.keys():
            if type(optimizer).state_dict is Optimizer.state_dict and STATEFUL not in tags_of(node):
                refuse_kind(plan, path, node, optimizer)
            else:
                match_stateful(plan, optimizer, node, path)
            return
        saved = self._saved_groups(parts.pop("param_groups"))
        state = plan.resolve_rank(parts.pop("state"), (*path, "state"), optimizer)
        if saved is None or state is NOTHING:
            return
        pairs = pairing.pair_parameters(plan, optimizer.param_groups, saved, path)
        if pairs is None:
            return
        plan.pairs.setdefault(path, {}).update(pairs)
        self._was_new = not children(state) and not plan.saved.is_partial(path)
        self._match_state(dict(children(state)), saved, pairs)
        for number, group in enumerate(optimizer.param_groups):
            self._settings.append(self._match_settings(number, group, saved, pairs))
        self._match_other_items(parts, path, self._extras)
        outer_optimizer = optimizer if self._stand_in is None else self._stand_in.outer
        is_regrouped = _is_regrouped(plan, optimizer, saved, pairs) and any(self._settings)
        schedulers.Regrouping(plan, optimizer, path, saved, pairs).match(
            outer_optimizer, is_regrouped
        )
        plan.add_action(Stage.OPTIMIZERS, path, self._load)
        if self._replaced_rates:
            schedulers.keep_live_rates(plan, outer_optimizer, path, self._replaced_rates)
        if self._per_rank and self._stand_in is None and any(self._settings):
            schedulers.sync_zero_settings(
                plan, optimizer, path, [each.get("lr") for each in self._settings]
            )

    def _parts_of(self, node: Node) -> dict[Label, Node]:
        """Return the saved ``state``, ``param_groups`` and any other keys, as nodes by key.

        Where a partial save left one out, an empty state or groups of only parameters stand in.
        """
        parts = dict(children(node))
        match node:
            case {"t": tags.OPTIMIZER, "a": {"groups": list(lists)}}:
                groups = dict(children(parts.get("param_groups")))
                whole = [
                    _dict_node(dict(children(groups.get(number))) | {"params": _list_node(names)})
                    for number, names in enumerate(lists)
                ]
                return {"state": _dict_node({}), **parts, "param_groups": _list_node(whole)}
        return parts

    def _saved_groups(self, node: Node) -> list[SavedGroup] | None:
        """Parse the saved ``param_groups``, selected or not. Returns ``None`` if unusable."""
        plan, path = self._plan, (*self._path, "param_groups")
        if (node := plan.resolve_rank(node, path, self._optimizer)) is NOTHING:
            return None
        groups = []
        for number, group in children(node):
            if (group := plan.resolve_rank(group, (*path, number), self._optimizer)) is NOTHING:
                return None
            settings = dict(children(group))
            lists = plan.resolve_rank(
                settings.get("params"), (*path, number, "params"), self._optimizer
            )
            if lists is NOTHING:
                return None
            labels = [label for _, label in children(lists)]
            if lists is None or not {str, int}.issuperset(map(type, labels)):
                plan.refuse((*path, number), "the saved group does not list its parameters")
                return None
            names = [name for _, name in children(settings.get("param_names"))]
            groups.append(SavedGroup(labels, names, settings))
        return groups

    def _match_state(
        self, entries: dict[Label, Node], saved: list[SavedGroup], pairs: dict[int, Pair]
    ) -> None:
        """Plan the state of every parameter, and note saved parameters that have no live one."""
        plan, path = self._plan, (*self._path, "state")
        if self._stand_in is None and self._optimizer.state and self._would_untie(entries, pairs):
            self._in_place = False
        for position, (group, parameter) in enumerate(grouped_parameters(self._optimizer)):
            if id(parameter) in self._states:
                continue
            pair, named = pairs.get(id(parameter)), self._named.get(id(parameter))
            if pair is not None:
                here = (*path, pair.label)
            else:
                here = (*path, position if named is None else key_name(named.path))
            live = self._optimizer.state.get(parameter, NOTHING)
            self._states[id(parameter)] = functools.partial(_identity, live)
            plan.claimed.append(here)
            if named is not None and plan.saved.excludes(named.path):
                continue
            if pair is None:
                plan.add_missing(here, None)
            elif self._stand_in is not None and id(parameter) in self._stand_in.absent:
                continue
            elif pair.label not in entries or plan.saved.is_of_other_ranks(entries[pair.label]):
                if plan.expects(here):
                    self._states[id(parameter)] = functools.partial(_identity, NOTHING)
            elif (entry := plan.resolve(entries[pair.label], here, live)) is not NOTHING:
                state = ParameterState(parameter, named, group, pair, entry, live, here)
                if (path, pair.label) in plan.paired:  # Each copy is stepped, and so needs its own.
                    with plan.unshared():
                        self._match_entry(state)
                else:
                    plan.paired.add((path, pair.label))
                    self._match_entry(state)
                for label in pair.others:
                    if not self._is_excluded(label):
                        other = plan.resolve(entries.get(label), (*path, label))
                        if other is not NOTHING and label in entries:
                            sharing.check_equal(plan, (other, (*path, label)), (entry, here))
        paired = {label for pair in pairs.values() for label in (pair.label, *pair.others)}
        for label in dict.fromkeys(label for group in saved for label in group.labels):
            entry = entries.pop(label, None)
            if label not in paired and not self._is_excluded(label):
                plan.add_unclaimed((*path, label), entry)
        for label in filter(self._names_a_parameter, list(entries)):  # One that no group lists.
            plan.add_unclaimed((*path, label), entries.pop(label))
        self._match_other_items(entries, path, self._other_state)

    def _would_untie(self, entries: dict[Label, Node], pairs: dict[int, Pair]) -> bool:
        """Return whether one saved tensor, such as a shared step, has two separate live ones.

        Filling those in place would lose the tie.
        """
        first: dict[int, torch.Tensor] = {}
        for parameter, live in self._optimizer.state.items():
            pair = pairs.get(id(parameter))
            entry = pair and entries.get(pair.label)
            if type(entry) is not dict or entry["t"] != tags.DICT or type(live) is not dict:
                continue
            for key, node in zip(entry["k"], entry["v"], strict=True):
                if (
                    type(node) is list
                    and type(key) is str
                    and torch.is_tensor(now := live.get(key))
                ):
                    was = first.setdefault(node[0], now)
                    if was is not now and tensors.memory_key(was) != tensors.memory_key(now):
                        return True
        return False

    def _match_entry(self, state: ParameterState) -> None:
        """Check and plan one parameter's saved state, from the cache if a like one came before."""
        parameter, _, _, _, entry, live, path = state
        case = self._cache.case_of(state) if self._stand_in is None else None
        if case is None or (value := self._cache.replay(case, entry, live, path)) is None:
            if not (self._has_all_parts(entry, path) and self._check_shapes(state)):
                return
            planner = StatePlanner(self._plan, state, in_place=self._in_place)
            if self._stand_in is not None and parameter in self._stand_in.partition_of:
                planner = FlatStatePlanner(
                    self._plan, state, self._stand_in.partition_of[parameter]
                )
            if case is None or self._plan.saved.marks_at(path) is not None:
                value = planner.value(entry, live, path)
            else:
                value = planner.flat_value(entry, live, path)
            if case is not None:
                self._cache.record(case, entry, path, planner.decisions)
        self._states[id(parameter)] = value
        self._plan.result.matched.append(path)

    def _names_a_parameter(self, label: Label) -> bool:
        """Return whether a key of the saved ``state`` is a parameter's, and not a plain word.

        Some optimizers keep state of their own under such words.
        """
        return not isinstance(label, str) or label.isdecimal() or "." in label or "/" in label

    def _is_excluded(self, label: Label) -> bool:
        """Return whether ``exclude`` matches the parameter that a saved label names."""
        plan = self._plan
        if not isinstance(label, str):
            return False
        return plan.saved.excludes(tuple(plan.saved.new_names.get(label, label).split("/")))

    def _has_all_parts(self, entry: Node, path: KeyPath) -> bool:
        """Return whether this rank has a saved value for every item of a parameter's state.

        Moments are of no use without their step, which may have differed by rank.
        """
        parts = [self._plan.resolve_rank(node, (*path, key), None) for key, node in children(entry)]
        return not any(part is NOTHING for part in parts)

    def _check_shapes(self, state: ParameterState) -> bool:
        """Return whether the saved state's shapes suit the parameter, and refuse it if not."""
        plan, (parameter, named, _, pair, entry, _, path) = self._plan, state
        if named is not None and key_name(named.path) in plan.result.mismatched:
            return False
        if named is not None and named.fill is not None:
            shape = plan.saved.entry(named.fill.tensor).shape
        elif is_lazy(parameter) or local_tensor(parameter).is_meta:
            plan.refuse(
                path,
                "its parameter has no memory yet",
                "Restore a meta or lazy module in the same call as its optimizer, or before it.",
            )
            return False
        else:
            shape = tuple(parameter.shape)
        stepper = self._optimizer if self._stand_in is None else self._stand_in.inner
        own = (
            plan.saved.for_rank(child)
            for key, child in children(entry)
            if pairing.has_known_shape(stepper, key)
        )
        nodes = [unwrap(node) for node in own if not subclasses.is_unsplittable(node)]
        shapes = [plan.saved.entry(node[0]).shape for node in nodes if type(node) is list]
        if pairing.state_fits(stepper, shape, shapes, pair.by_name):
            if not (
                pair.by_name or (named and named.fill) or pairing.has_derived_shape(shapes, shape)
            ):
                plan.result.warnings[
                    f"{key_name(self._path)!r} was matched by position, and the shapes of its "
                    "state do not confirm that. Restore its module in the same call."
                ] = None
            return True
        found = ", ".join(map(str, dict.fromkeys(filter(None, shapes))))
        plan.refuse(
            path,
            f"state of shape {found} in the checkpoint, for a parameter of shape {shape}",
            tensors.OTHER_SIZE
            if pair.by_name
            else "This optimizer is matched by position, so its parameters must have the order "
            "and the sizes that they had.",
        )
        return False

    def _match_settings(
        self, number: int, group: dict[str, Any], saved: list[SavedGroup], pairs: dict[int, Pair]
    ) -> dict[Label, Deferred]:
        """Plan a live group's settings, such as ``lr``, from its parameters' saved groups."""
        plan, here = self._plan, (*self._path, "param_groups", number)
        sources = sorted({pairs[id(p)].group for p in group["params"] if id(p) in pairs})
        if not group["params"] and number < len(saved):
            sources = [number]
        if not sources:
            return {}
        there = (*self._path, "param_groups", sources[0])
        options = [self._settings_of(saved[at], at) for at in sources]
        if not plan.saved.keeps((*there, "lr")):
            self._replaced_rates[number] = self._saved_rates(saved[sources[0]], there)
            options = [
                {k: v for k, v in each.items() if k not in schedulers.GROUP_RATES}
                for each in options
            ]
        if not options[0]:
            plan.expects(there)  # It reports a group that was left out of the save.
            return {}
        for other, at in zip(options[1:], sources[1:], strict=True):
            self._check_same_settings(options[0], other, here, sources[0], at)
        self._check_algorithm(group, saved[sources[0]].settings, there)

        values: dict[Label, Deferred] = {}
        if self._was_new:  # What a later step added to the group, such as a count, must go.
            usual = {*getattr(self._optimizer, "defaults", ()), *_SCHEDULED}
            for added in group.keys() - saved[sources[0]].settings.keys() - usual:
                if type(group[added]) in (int, torch.Tensor) and plan.expects((*there, added)):
                    values[added] = functools.partial(_identity, NOTHING)
        for key, node in options[0].items():
            live, name = group.get(str(key), NOTHING), key_name((*here, key))
            if key in _RUNTIME_SETTINGS and live is not NOTHING:
                if type(node) in SCALARS and bool(node) != bool(live):
                    plan.result.skipped[name] = f"saved as {node}, but the optimizer's {live} stays"
                continue
            values[key] = SettingPlanner(plan, in_place=self._in_place).value(
                node, live, (*there, key)
            )
            if live is not NOTHING:
                note = functools.partial(self._note_change, name, _plain_setting(live), values[key])
                plan.add_action(Stage.OPTIMIZERS, here, note)
        plan.result.matched.append(here)
        return values

    def _saved_rates(self, group: SavedGroup, path: KeyPath) -> dict[Label, Deferred]:
        """Plan the saved learning rates of a group, from which its live rate is later scaled."""
        nodes = {
            key: self._plan.saved.for_rank(group.settings.get(key))
            for key in schedulers.GROUP_RATES
        }
        return {
            key: ValuePlanner(self._plan).value(node, NOTHING, (*path, key))
            for key, node in nodes.items()
            if node is not None and tag_of(node) != tags.RANKED
        }

    def _settings_of(self, group: SavedGroup, number: int) -> dict[Label, Node]:
        """Return the selected settings of a saved group, without its lists of parameters."""
        path = (*self._path, "param_groups", number)
        resolved = (
            (key, self._plan.resolve(node, (*path, key)))
            for key, node in group.settings.items()
            if key not in _LISTS
        )
        return {key: node for key, node in resolved if node is not NOTHING}

    def _check_same_settings(
        self, first: dict[Label, Node], other: dict[Label, Node], path: KeyPath, *numbers: int
    ) -> None:
        """Plan to refuse two saved groups that are now one, if their settings differed."""
        plan = self._plan
        for key in (first.keys() | other.keys()) - _RUNTIME_SETTINGS:
            if first.get(key) == other.get(key):
                continue
            values = [
                ValuePlanner(plan).value(side.get(key), NOTHING, path) for side in (first, other)
            ]

            def check(key: Label = key, values: list[Deferred] = values) -> None:
                one, two = (_plain_setting(value()) for value in values)
                if one != two:
                    plan.refuse(
                        (*path, key),
                        f"its parameters were saved in groups {numbers[0]} and {numbers[1]}, "
                        f"with {one} and {two}",
                        "Group the parameters as they were, or keep the optimizer's own settings "
                        f"with exclude={key_name((*self._path, 'param_groups'))!r}.",
                    )

            plan.preparations.append(check)

    def _check_algorithm(
        self, group: dict[str, Any], saved: dict[Label, Node], path: KeyPath
    ) -> None:
        """Refuse a saved group that seems to be from another class of optimizer.

        That is one which lacks a numeric setting and has an unknown one. Boolean switches do not
        count, since they come and go between versions of torch.
        """
        lacking = [
            key
            for key in getattr(self._optimizer, "defaults", ())
            if key not in saved
            and not isinstance(group.get(key), bool | None)
            and self._plan.expects((*path, key))
        ]
        foreign = [str(key) for key in saved if key not in group and key not in _SCHEDULED]
        if lacking and foreign:
            self._plan.refuse(
                path,
                f"the checkpoint has {', '.join(foreign)}, the target {', '.join(lacking)}",
                "The checkpoint seems to be from another kind of optimizer than "
                f"{type(self._optimizer).__name__}. Use that, or leave it out with exclude=.",
            )
            return
        for key in lacking:
            self._plan.result.skipped[key_name((*path, key))] = "not saved, so the live value stays"

    def _note_change(self, name: str, before: Any, value: Deferred) -> None:
        """Report a hyperparameter whose restored value differs from the live one."""
        after = _plain_setting(value())
        if before != after:
            self._plan.result.hyperparameters[name] = before, after

    def _match_other_items(
        self, nodes: dict[Label, Node], path: KeyPath, into: dict[Label, Deferred]
    ) -> None:
        """Plan each selected node as plain data, and put its deferred value in ``into``."""
        for key, node in nodes.items():
            if (node := self._plan.resolve(node, (*path, key))) is not NOTHING:
                into[key] = match_value(self._plan, node, NOTHING, (*path, key))

    def _load(self) -> None:
        """Assemble a state dict in torch's layout from the planned values, and load it."""
        optimizer, numbers = self._optimizer, itertools.count()
        state: dict[Any, Any] = {
            key: value
            for key, value in optimizer.state.items()
            if isinstance(key, str) and not self._plan.expects((*self._path, "state", key))
        }
        state |= {key: value() for key, value in self._other_state.items()}
        groups: list[dict[Any, Any]] = []
        for group, settings in zip(optimizer.param_groups, self._settings, strict=True):
            positions = [next(numbers) for _ in group["params"]]
            for position, parameter in zip(positions, group["params"], strict=True):
                if (entry := self._states[id(parameter)]()) is not NOTHING:
                    state[position] = entry
            restored: dict[Any, Any] = {key: value() for key, value in settings.items()}
            merged = {**group, **restored, "params": positions}
            groups.append({key: value for key, value in merged.items() if value is not NOTHING})
        extras: dict[Any, Any] = {key: value() for key, value in self._extras.items()}
        held = optimizer.param_groups
        with loading_without_copies(optimizer):
            optimizer.load_state_dict({"state": state, "param_groups": groups, **extras})
        if type(optimizer).load_state_dict is Optimizer.load_state_dict:
            # It has made new groups, and a script may still set the rate in the old ones.
            for old, new in zip(held, map(dict, optimizer.param_groups), strict=True):
                old.clear()
                old.update(new)
            optimizer.param_groups = held


def _is_regrouped(
    plan: Plan, optimizer: Optimizer, saved: list[SavedGroup], pairs: dict[int, Pair]
) -> bool:
    """Return whether the live parameter groups are not the saved ones in their saved order.

    A pipeline stage may have only some of them.
    """
    order = [
        source
        for number, group in enumerate(optimizer.param_groups)
        for source in sorted({pairs[id(p)].group for p in group["params"] if id(p) in pairs})
        or [number]
    ]
    if len(order) != len(optimizer.param_groups):
        return True
    if plan.saved.same_world and plan.saved.size > 1:
        return order != sorted(set(order))
    return order != list(range(len(saved)))


def _dict_node(items: dict[Label, Node]) -> Node:
    return {"t": tags.DICT, "k": list(items), "v": list(items.values())}


def _list_node(items: list[Node]) -> Node:
    return {"t": tags.LIST, "v": items}


def _identity(value: Any) -> Any:
    return value


def _plain_setting(value: Any) -> Any:
    """Return a copy of a setting as plain data that can be compared and printed."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain_setting, value))
    if isinstance(value, dict):
        return {key: _plain_setting(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
