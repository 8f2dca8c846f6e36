"""Walks the targets beside the saved tree, and writes the plan. It changes nothing."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format import tags
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.format.tags import PER_RANK, RANKED
from ckptfast.format.walk import (
    SCALARS,
    children,
    host_tensor_ids,
    is_container,
    is_mapping,
    rewrite,
    tag_of,
    tags_of,
    tensor_ids,
    unwrap,
    without_wrapper,
)
from ckptfast.markers import PerRank
from ckptfast.ranks.communicator import Communicator
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers, leaves, schedulers, sharing, tensors
from ckptfast.restoring.extra import match_extra
from ckptfast.restoring.modules import ModuleMatch, register_module
from ckptfast.restoring.optimizers import OptimizerMatch
from ckptfast.restoring.plan import NOTHING, Deferred, Plan, Stage
from ckptfast.restoring.stateful import match_stateful
from ckptfast.restoring.values import STATE_DICT_TAGS, match_value, refuse_kind
from ckptfast.tree import instances, rng
from ckptfast.tree.build import build
from ckptfast.tree.dtensors import PLAIN_TENSORS
from ckptfast.tree.frameworks import deepspeed
from ckptfast.tree.frameworks.adapters import Adapters
from ckptfast.tree.frameworks.partitions import as_child
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.refusal import Refusal, restoring
from ckptfast.tree.stages import Stages, is_scheduler, stages_of


def check_targets(targets: Any) -> None:
    """Raise ``TypeError`` unless ``targets`` is a container or can be restored in place."""
    if type(targets) is dict or containers.is_restored_in_place(targets):
        return
    if containers.items_of(targets) is None:
        raise TypeError(
            "restore(targets, path) takes a module, optimizer, tensor or other object with "
            f"load_state_dict(), or a dict or list of values, not a {type(targets).__name__}"
        )


class Matcher:
    """Fills a plan by walking all the targets, which it does when it is constructed.

    Call ``claimed_keys`` on all ranks next, and then ``finish``. Each method that plans a value
    returns ``None`` if that is restored in place, and otherwise its deferred replacement.
    """

    def __init__(self, plan: Plan, targets: Any) -> None:
        self.plan, plan.match = plan, self._match
        self._adapters = Adapters()
        self._repeats = sharing.RepeatedTargets(plan)
        self._modules: list[tuple[KeyPath, ModuleMatch]] = []
        self._absent_modules: list[KeyPath] = []
        self._optimizers: list[tuple[Any, Node, KeyPath]] = []
        self._per_rank: set[int] = set()
        self._ancestors: set[int] = set()
        self._firsts: dict[int, tuple[Any, Node, KeyPath]] = {}
        self._replaced: dict[int, tuple[Node, Deferred]] = {}
        self._trains = plan.resumes and containers.contains(targets, _is_optimizer_like)
        if self._match(targets, plan.saved.tree, ()) is not None:
            plan.refuse(
                (),
                f"the target, a {type(targets).__name__}, cannot take the saved value in place",
                "Put such a target in a dict or a list, where it can be replaced.",
            )
        for live, node, path in self._optimizers:  # They need the names of all parameters.
            match = functools.partial(self._match_optimizer, node, path, id(live) in self._per_rank)
            plan.match_stages(stages_of(live), match)
        schedulers.match_rest(plan)
        match_extra(plan)

    def _match_optimizer(self, node: Node, path: KeyPath, per_rank: bool, live: Any) -> None:
        with restoring(path):
            adapted = self._adapters.optimizer(live)
        self.plan.optimizers.append((path, adapted))
        OptimizerMatch(self.plan, adapted, path, per_rank=per_rank).match(node)

    def claimed_keys(self, comm: Communicator) -> Callable[[KeyPath], bool]:
        """Return a test of whether any rank has a target for a saved key. All ranks call this.

        Each rank sends one bit for each saved key, and only if some rank has an unclaimed key.
        """
        plan, saved = self.plan, self.plan.saved
        if comm.size == 1 or not comm.any(bool(plan.unclaimed)):
            return lambda path: False
        numbers = saved.numbering()
        mine = bytearray(len(numbers) // 8 + 1)
        for path in plan.claimed:
            if (number := numbers.get(saved.saved_name(path))) is not None:
                mine[number // 8] |= 1 << number % 8
        everyone = comm.union(int.from_bytes(mine, "little")).to_bytes(len(mine), "little")

        def is_claimed(path: KeyPath) -> bool:
            number = numbers.get(saved.saved_name(path))
            return number is not None and bool(everyone[number // 8] >> number % 8 & 1)

        return is_claimed

    def finish(self, is_claimed: Callable[[KeyPath], bool]) -> None:
        """Complete the plan: handle keys that no rank claims, tied tensors and empty modules."""
        plan = self.plan
        for path, node, take in plan.unclaimed:
            if is_claimed(path) or plan.saved.is_of_other_ranks(node):
                continue
            if take is not None:
                take()
            else:
                plan.result.unexpected.append(path)
                plan.result.unused.append((path, node))
        tensors.shard_untargeted(plan)
        sharing.resolve_ties(plan)
        plan.result.unmatched_modules = [
            path for path, match in self._modules if match.gets_nothing()
        ]
        if not any(match.gets_something() for _, match in self._modules):
            plan.result.unmatched_modules += self._absent_modules

    def _match(self, live: Any, node: Node, path: KeyPath) -> Deferred | None:
        """Plan one target, if it is selected and this rank has a saved value for it."""
        node = self.plan.resolve(node, path, live)
        if node is NOTHING:
            self._register_modules(live, path, absent=False)
            return None
        if id(live) in self._ancestors:
            raise UnsupportedTypeError(
                f"Cannot restore {key_name(path)!r}: it contains itself. Break the cycle."
            )
        self._ancestors.add(id(live))
        try:
            return self._dispatch(live, node, path)
        finally:
            self._ancestors.remove(id(live))

    def _dispatch(self, live: Any, node: Node, path: KeyPath) -> Deferred | None:
        """Hand a target to the planning code for its type: module, optimizer, tensor and so on."""
        plan = self.plan
        if live is not None and not isinstance(live, PerRank):
            node = without_wrapper(node, PER_RANK)
        if containers.has_custom_coding(type(live)):
            return self._replace(live, node, path)
        if self._was_saved_separately(live, node, path):
            return match_value(plan, node, live, path)
        if type(live) in PLAIN_TENSORS and type(node) is list:  # Most targets are.
            leaves.match_tensor(plan, live, node, path)
            return None
        if isinstance(live, Stages):
            if isinstance(live[0], torch.optim.Optimizer):
                self._optimizers.append((live, node, path))
            elif isinstance(live[0], nn.Module):
                plan.match_stages(live, lambda stage: self._dispatch(stage, node, path))
            else:
                plan.match_stages(live, lambda each: schedulers.put_off(plan, each, node, path))
            return None
        if is_stateful(live):
            with restoring(path):
                adapted = self._adapters.adapt(live)
                if deepspeed.is_engine(live) and plan.saved.keeps((*path, "optimizer")):
                    deepspeed.check_between_steps(live)
            if type(adapted) is dict and adapted is not live:
                return self._match_engine(adapted, node, path)
            live = adapted
        if isinstance(live, torch.Generator) or (
            is_stateful(live) and not _is_tied_by_memory(live)
        ):
            self._repeats.note(live, node, path)
        if isinstance(live, PerRank):
            self._per_rank.add(id(live.value))
            value = self._match(live.value, without_wrapper(node, PER_RANK), path)
            if value is not None:
                self._repeats.note(live, node, path)
                plan.add_action(Stage.VALUES, path, lambda: setattr(live, "value", value()))
        elif isinstance(live, nn.Module):
            self._modules.append((path, ModuleMatch(plan, live, path, self._adapters)))
            self._modules[-1][1].match(node)
        elif isinstance(live, torch.optim.Optimizer):
            self._optimizers.append((live, node, path))
        elif isinstance(live, tensors.LiveTensor):
            is_number = type(node) in SCALARS or tag_of(node) in ("float", tags.NUMPY_SCALAR)
            if is_number and not containers.is_irreplaceable(live) and tensors.shape_of(live) == ():
                return self._replace(live, node, path)
            leaves.match_tensor(plan, live, node, path)
        elif isinstance(live, np.ndarray):
            plan.refilled[id(live)] = live, None
            return leaves.match_array(plan, live, node, path)
        elif isinstance(live, torch.Generator):
            leaves.match_generator(plan, live, node, path)
        elif tag_of(node) == tags.RANDOM and node.get("a") == rng.kind_of(live):
            self._repeats.note(live, node, path)
            leaves.match_random(plan, live, node, path)
        elif is_scheduler(live) and (plan.saved.size > 1 or plan.saved.record.has("stages")):
            schedulers.put_off(plan, live, node, path)
        elif is_stateful(live):
            match_stateful(plan, live, node, path)
        else:
            return self._match_data(live, node, path)
        return None

    def _was_saved_separately(self, live: Any, node: Node, path: KeyPath) -> bool:
        """Return whether data that the targets hold under two keys was two objects at the save."""
        is_array = type(live) is np.ndarray or (
            type(live) is torch.Tensor and not live.requires_grad
        )
        if not (is_array or containers.can_refill(live)):
            return False
        _, first, there = self._firsts.setdefault(id(live), (live, node, path))
        if there == path or containers.contains(live, containers.is_irreplaceable):
            return False
        if is_array:
            return bool(unwrap(first) != unwrap(node))
        return self.plan.saved.origin(path) != self.plan.saved.origin(there)

    def _match_engine(self, parts: dict[str, Any], node: Node, path: KeyPath) -> Deferred | None:
        """Plan an engine that an adapter has split into ``parts``, such as module and optimizer.

        The checkpoint may hold a whole engine, or only the weights of a module.
        """
        labels = [label for label, _ in children(node)]
        is_partial = self.plan.saved.is_partial(path) and tag_of(node) != tags.MODULE
        if "module" in labels or is_partial:
            return self._dispatch(parts, node, path)
        if labels and all(str(label).startswith("module.") for label in labels):
            return self._dispatch(as_child(parts["module"], "module"), node, path)
        return self._dispatch(parts["module"], node, path)

    def _match_data(self, live: Any, node: Node, path: KeyPath) -> Deferred | None:
        """Plan a container or plain value: item by item if it holds targets, or else as a whole."""
        is_metrics_log = not is_mapping(node) and containers.is_metrics_log(live)
        items = None if is_metrics_log else containers.items_of(live)
        inner = unwrap(node)
        keyed = containers.fields_of(live) is not None
        is_reduced = tag_of(node) == tags.INSTANCE and node["a"].get("kind") == instances.OBJECT
        if items is not None and is_container(node) and not is_reduced:
            if is_mapping(node) and self.plan.saved.is_partial(path):
                fits = containers.contains(live, containers.is_restored_in_place) or not path
            elif keyed and not path:
                fits = is_mapping(node)
            elif keyed != is_mapping(node):
                fits = False
            elif keyed or len(items) == len(inner["v"]):
                fits = containers.contains(live, containers.is_restored_in_place)
            else:
                fits = containers.contains(live, containers.is_irreplaceable)
            if fits:
                return self._match_items(live, items, node, path)
        takes_state = live is None or isinstance(live, dict)
        if is_reduced and path and not containers.is_restored_in_place(live):
            return self._replace(live, node, path)
        if (
            containers.contains(live, containers.is_irreplaceable)
            or (keyed and (not path or containers.contains(live, containers.is_restored_in_place)))
            or (not takes_state and not STATE_DICT_TAGS.isdisjoint(tags_of(node)))
            or (not path and not (isinstance(live, list) and tag_of(inner) == tags.LIST))
        ):
            refuse_kind(self.plan, path, node, live)
            return None
        return self._replace(live, node, path)

    def _replace(self, live: Any, node: Node, path: KeyPath) -> Deferred | None:
        """Plan to build the saved value anew, and move it into the live containers if it fits."""
        plan = self.plan
        earlier = self._replaced.get(id(live))
        if earlier is not None and encode_json(earlier[0]) == encode_json(node):
            plan.result.matched.append(path)
            return earlier[1]  # One live container has two keys with equal values, and stays one.
        # The tensors of a list that has changed its length are not those that were saved.
        changed = isinstance(live, containers.SEQUENCES) and containers.contains(
            live, containers.is_restored_in_place
        )
        guide = NOTHING if changed else live
        containers.collect_classes(live if changed else None, plan.classes)
        value = match_value(plan, node, guide, path, needs_objects=self._trains)
        refilled = plan.refilled  # With the plan in the closure, a cycle would keep its tensors.

        @functools.cache
        def result() -> Any:
            return containers.refill(live, value(), refilled)

        if containers.can_refill(live) and not plan.saved.selective:
            self._replaced.setdefault(id(live), (node, result))
        if path or not isinstance(live, list):
            return result
        plan.add_action(Stage.VALUES, path, result)
        return None

    def _match_items(
        self, live: Any, items: dict[str | int, tuple[Any, Any]], node: Node, path: KeyPath
    ) -> Deferred | None:
        """Plan each item of a container, and handle the keys that only one side has."""
        plan, saved = self.plan, dict(children(node))
        changes: dict[Any, Deferred] = {}
        if not (is_frozen := containers.is_frozen(live)):
            self._repeats.note(live, node, path)
            plan.refilled[id(live)] = live, None  # No other key's value may be moved into it.
        # A load_state_dict may hold a collective, so all ranks take the order of the checkpoint.
        order = [label for label in saved if label in items] if plan.saved.size > 1 else []
        for label in dict.fromkeys([*order, *items]):
            key, value = items[label]
            if label not in saved:
                plan.add_missing((*path, label), value)
                self._register_modules(value, (*path, label), absent=True)
            elif (later := self._match(value, saved[label], (*path, label))) is not None:
                changes[key] = later
            elif plan.fills and (fill := plan.fills[-1]).path == (*path, label):
                is_plain = type(value) is torch.Tensor and not (
                    value.requires_grad and plan.saved.entry(fill.tensor).flags
                )
                if is_plain and fill.live is value and not is_frozen:
                    fill.replace = functools.partial(_put, live, key)

        is_dict, may_gain = isinstance(live, dict), False
        if is_dict and not saved.keys() <= items.keys():
            containers.collect_classes(live, plan.classes)
        keys = dict(zip(saved, unwrap(node).get("k", saved), strict=True))

        def add(label: str | int, child: Node) -> None:
            if (child := plan.resolve(child, (*path, label))) is not NOTHING:
                key = build(keys[label], [].__getitem__, classes=plan.classes)
                changes[key] = match_value(plan, child, NOTHING, (*path, label))

        for label, child in saved.items():
            here = (*path, label)
            if label in items or plan.saved.is_of_other_ranks(child):
                continue
            is_top = not path and is_dict and not hasattr(live, "_metadata")
            is_data = not _needs_target(plan.saved.for_rank(child) if is_top else child)
            is_staged = False
            if is_top and plan.resumes and not is_data:
                own = rewrite(child, lambda each, _: plan.saved.for_rank(each))
                is_data = (STATE_DICT_TAGS | {RANKED}).isdisjoint(tags_of(own))
                is_staged = is_data and plan.saved.size > 1  # Another pipeline stage may have it.
            # A resume with an optimizer continues training, which needs all that was saved.
            if is_top and not (self._trains or (plan.resumes and is_data)):
                if plan.saved.wants(child, here):
                    plan.result.skipped[key_name(here)] = "not among the targets"
                    plan.result.unused.append((here, child))
            elif not is_dict or not is_data:
                plan.add_unclaimed(here, child)
            elif is_staged:
                plan.add_unclaimed(here, child, functools.partial(add, label, child))
                may_gain = True
            else:
                add(label, child)
        reorders = self._keeps_order(live, path) and list(items) != list(saved)
        if not (changes or reorders or may_gain):
            return None

        def result() -> Any:
            written = containers.write(live, {key: later() for key, later in changes.items()})
            if reorders:
                containers.reorder(written, list(saved))
            return written

        if is_frozen:
            return result
        plan.add_action(Stage.VALUES, path, result)
        return None

    def _keeps_order(self, live: Any, path: KeyPath) -> bool:
        """Return whether a dict takes the saved order of keys, which in a cache is state."""
        saved = self.plan.saved
        if saved.selective or saved.options.rename is not None:
            return False
        # The targets themselves may be listed in any order, and so may the dicts of several ranks.
        return isinstance(live, OrderedDict) or (
            isinstance(live, dict) and bool(path) and saved.checkpoint.summary.world_size == 1
        )

    def _register_modules(self, live: Any, path: KeyPath, *, absent: bool) -> None:
        """Register the parameter names of the modules in a target that is not being restored.

        An optimizer is matched by those names. ``absent`` says that the checkpoint lacks the key.
        """
        if isinstance(live, nn.Module):
            with contextlib.suppress(Refusal):
                live = self._adapters.adapt(live)
        if isinstance(live, nn.Module):
            path_is_missing = self.plan.saved.keeps(path) and not self.plan.saved.was_left_out(path)
            info = register_module(self.plan, live, path, self._adapters)
            if info.state and absent and path_is_missing:
                self._absent_modules.append(path)
        elif isinstance(live, PerRank | Stages):
            for each in live if isinstance(live, Stages) else [live.value]:
                self._register_modules(each, path, absent=absent)
        elif id(live) not in self._ancestors and containers.contains(
            live, containers.is_irreplaceable
        ):
            self._ancestors.add(id(live))
            for label, (_, value) in (containers.items_of(live) or {}).items():
                self._register_modules(value, (*path, label), absent=absent)
            self._ancestors.remove(id(live))


def _put(container: Any, key: Any, value: Any) -> None:
    """Set one item or field of a mutable container."""
    containers.write(container, {key: value})


def _is_optimizer_like(live: Any) -> bool:
    """Return whether an object has ``step`` and ``zero_grad``, as an optimizer's wrapper does."""
    return hasattr(type(live), "step") and hasattr(live, "zero_grad")


def _is_tied_by_memory(live: Any) -> bool:
    """Return whether a target is a module or tensor, whose repeats are found by their addresses."""
    return isinstance(live, nn.Module | torch.Tensor)


def _needs_target(node: Node) -> bool:
    """Return whether a saved value holds tensors or an object's state, unlike plain data."""
    if not host_tensor_ids(node).issuperset(tensor_ids(node)):
        return True
    return not (STATE_DICT_TAGS | {RANKED}).isdisjoint(tags_of(node))
