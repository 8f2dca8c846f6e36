"""Keeps a restored learning rate scheduler consistent with its optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import lr_scheduler

from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.sharded.merge import has_ranked
from ckptfast.format.walk import children, length, tag_of
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers
from ckptfast.restoring.pairing import Pair, SavedGroup
from ckptfast.restoring.plan import (
    NOTHING,
    Action,
    Deferred,
    Plan,
    Stage,
    StatefulTarget,
    WaitingScheduler,
)
from ckptfast.restoring.stateful import match_stateful
from ckptfast.tree.cuts import digest_of, ends_of
from ckptfast.tree.optimizers import copy_settings, find_zero_wrapper
from ckptfast.tree.stages import GROUP_LISTS, scheduled_groups, unwrapped

GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
"""The learning rates that a group can have under torch's schedulers."""
_RATE_LISTS = frozenset(name for name in GROUP_LISTS if name.endswith(("_lr", "_lrs")))
_RATE_BOUNDS = ("eta_min", "default_min_lr")
_FROM_POSITION = (
    lr_scheduler.LambdaLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)
"""These compute each rate from their position. The others multiply the present rate."""

SavedRates = Mapping[int, Mapping[Any, Deferred]]
"""For each group that keeps its live rates, by number: the ``GROUP_RATES`` that it had saved."""


def schedulers_of(plan: Plan, optimizer: Any) -> Iterator[StatefulTarget]:
    """Yield the targets that schedule this optimizer, directly or through a wrapper."""
    for restored in plan.objects:
        if scheduled_groups(restored.live) is optimizer.param_groups:
            yield restored


class Regrouping:
    """Plans the schedulers of one optimizer, whose groups may have been cut or joined anew.

    The items of ``GROUP_LISTS`` follow the parameters. Nothing says which other lists go by group.
    """

    def __init__(
        self,
        plan: Plan,
        optimizer: Any,
        path: KeyPath,
        saved: list[SavedGroup],
        pairs: Mapping[int, Pair],
    ) -> None:
        self._plan, self._path, self._saved, self._pairs = plan, path, saved, pairs
        self._groups = optimizer.param_groups

    def match(self, optimizer: Any, is_regrouped: bool) -> None:
        """Plan the waiting schedulers of ``optimizer``, and check all of its schedulers later."""
        plan, fitted = self._plan, dict[int, bool]()
        for waiting in plan.schedulers[:]:
            live, node, path, _ = waiting
            if scheduled_groups(live) is optimizer.param_groups:
                plan.schedulers[:] = (each for each in plan.schedulers if each is not waiting)
                if (found := self._node_for(node, path)) is not None:
                    node, fitted[id(live)] = found
                _match(plan, waiting._replace(node=node))

        def check() -> None:
            for path, live, before, value in schedulers_of(plan, optimizer):
                if fitted.get(id(live), is_regrouped) and _differs_by_group(
                    before, value(), len(self._groups), id(live) in fitted
                ):
                    self._refuse(path)

        plan.checks.append(check)

    def _refuse(self, path: KeyPath) -> None:
        name = key_name(self._path)
        self._plan.refuse(
            path,
            f"it keeps values for each group of {name!r}, whose groups have changed",
            "Give the optimizer the groups that it had, in their order, or start the schedule "
            f"afresh with exclude={key_name(path)!r}.",
        )

    def _node_for(self, node: Node, path: KeyPath) -> tuple[Node, bool] | None:
        """Return a scheduler's state for the live groups, and whether those are new to it.

        Return ``None`` if it is not known which groups the saved lists were for.
        """
        saved, pairs = self._plan.saved, self._pairs
        ends = ends_of(self._groups, {key: pair.label for key, pair in pairs.items()})
        record = dict(children(saved.record.get("stages", path)))
        if (same := record.get(digest_of(ends))) is not None:
            return dict(children(same)).get("state"), False
        places: dict[Any, tuple[Node, int, int]] = {}
        for entry in record.values():
            groups, state = (dict(children(entry)).get(key) for key in ("groups", "state"))
            for number, names in children(groups):
                places |= {str(n): (state, int(number), length(groups)) for _, n in children(names)}
        for number, group in enumerate(() if record else self._saved):
            places |= dict.fromkeys(group.labels[:1], (node, number, len(self._saved)))
        sources = []
        for live in self._groups:
            numbers = sorted({pairs[id(p)].group for p in live["params"] if id(p) in pairs})
            found = (filter(places.__contains__, self._saved[n].labels) for n in numbers)
            sources.append([places.get(next(labels, None)) for labels in found])
        known = [source for group in sources for source in group]
        if not known or None in known:
            return None
        if not record and sources == [[(node, n, len(sources))] for n in range(len(sources))]:
            return None
        if any(live["params"] and not own for live, own in zip(self._groups, sources, strict=True)):
            return None
        joined = _joined(self._plan, [group or known[:1] for group in sources], "")
        if joined is NOTHING and record:
            self._refuse(path)
        return None if joined is NOTHING else (joined, True)


def _joined(plan: Plan, sources: Any, key: str | int) -> Node:
    """Return one node for what all sources have at a key, or ``NOTHING`` if they disagree.

    Each live group has a list of sources: a node, a group's number, and the number of groups.
    """
    for_rank = plan.saved.for_rank
    sources = [[(for_rank(node), *place) for node, *place in group] for group in sources]
    nodes = [source[0] for group in sources for source in group]
    first = nodes[0]
    if key in GROUP_LISTS and tag_of(first) == tags.LIST:
        if any(length(node) != count for group in sources for node, _, count in group):
            return NOTHING
        items = [[node["v"][number] for node, number, _ in group] for group in sources]
        # Rates that are tensors are compared as the optimizer's settings.
        agree = all(x == own[0] or type(x) is list for own in items for x in own)
        return {**first, "v": [own[0] for own in items]} if agree else NOTHING
    shapes = [(tag_of(node), [label for label, _ in children(node)]) for node in nodes]
    if not shapes[0][1] or shapes.count(shapes[0]) < len(shapes):
        return first if nodes.count(first) == len(nodes) else NOTHING
    if "w" in first:
        inner = _joined(plan, [[(n["w"], *place) for n, *place in g] for g in sources], key)
        return inner if inner is NOTHING else {**first, "w": inner}
    values = [
        _joined(plan, [[(n["v"][at], *place) for n, *place in g] for g in sources], label)
        for at, label in enumerate(shapes[0][1])
    ]
    return NOTHING if any(value is NOTHING for value in values) else {**first, "v": values}


def match_rest(plan: Plan) -> None:
    """Plan the waiting schedulers whose optimizers are not restored. They need their old groups."""
    if not plan.schedulers:
        return
    named = {
        id(each.parameter): plan.saved.saved_name(each.path)
        for each in reversed(plan.parameters.values())
    }
    for waiting in plan.schedulers:
        live, node, path, _ = waiting
        groups = scheduled_groups(live)
        record = dict(children(plan.saved.record.get("stages", path)))
        # The stages of one rank were saved as one scheduler, with all their groups in turn.
        stages = (each.live for each in plan.schedulers if each.path == path)
        united = [group for stage in stages for group in scheduled_groups(stage)]
        ends = ends_of(groups, named)
        if (same := record.get(digest_of(ends))) is not None:
            node = dict(children(same)).get("state")
        elif (same := record.get(digest_of(ends_of(united, named)))) is not None:
            node = dict(children(same)).get("state")
            own = [
                [(node, n, len(united))] for n, g in enumerate(united) if id(g) in map(id, groups)
            ]
            if (part := _joined(plan, own, "")) is not NOTHING:
                node = part
        rates = plan.saved.for_rank(dict(children(node)).get("_last_lr"))
        is_recut = same is None and len(record) > 1 and all(map(all, ends)) and has_ranked(node)
        if is_recut or (tag_of(rates) == tags.LIST and length(rates) != len(groups)):
            plan.refuse(
                path,
                "it was saved for other parameter groups",
                "Restore a scheduler in the same call as its optimizer and module.",
            )
        _match(plan, waiting._replace(node=node))
    plan.schedulers.clear()


def put_off(plan: Plan, live: Any, node: Node, path: KeyPath) -> None:
    """Let a scheduler wait for its optimizer to be planned. It keeps its turn to be loaded."""
    actions: list[Action] = []
    plan.schedulers.append(WaitingScheduler(live, node, path, actions))
    plan.add_action(Stage.VALUES, path, lambda: [action.run() for action in actions])


def _match(plan: Plan, waiting: WaitingScheduler) -> None:
    """Plan a deferred scheduler's restore, and move its load call to ``waiting.actions``."""
    live, node, path, actions = waiting
    match_stateful(plan, live, node, path)
    if plan.objects and plan.objects[-1].live is live:
        actions.append(plan.actions.pop())


def sync_zero_settings(
    plan: Plan, optimizer: Any, path: KeyPath, rates: list[Deferred | None]
) -> None:
    """Plan to copy an inner optimizer's restored settings to the ZeRO optimizer around it, if any.

    Each step of the outer one overwrites the inner settings with its own.
    """
    outer = find_zero_wrapper(
        optimizer, (getattr(each.live, "optimizer", None) for each in plan.objects)
    )
    if outer is None:
        return
    newer: dict[int, Any] = {}

    def check() -> None:
        """Older checkpoints hold inner settings that are one step of the scheduler behind."""
        for scheduler in schedulers_of(plan, outer):
            scheduled = scheduler.value().get("_last_lr", ())
            for number, (saved, rate) in enumerate(zip(rates, scheduled, strict=False)):
                if saved is None or saved() == rate:
                    continue
                newer[number] = rate
                if plan.saved.options.strict:
                    plan.refuse(
                        (*path, "param_groups", number, "lr"),
                        f"saved as {saved()}, though {key_name(scheduler.path)} had set {rate}",
                        "Pass strict=False to resume with the scheduler's rate.",
                    )

    def pass_on() -> None:
        for number, rate in newer.items():
            optimizer.param_groups[number]["lr"] = rate
        copy_settings(optimizer, outer)

    plan.checks.append(check)
    plan.add_action(Stage.OPTIMIZERS, path, pass_on)


def _differs_by_group(live: Any, saved: Any, count: int, is_fitted: bool) -> bool:
    """Return whether a scheduler's state has a list by group that depends on the groups' order.

    If it ``is_fitted`` to the live groups, only an unknown list that would change counts.
    """
    if isinstance(live, dict) and isinstance(saved, dict):
        keys = (live.keys() & saved) - (GROUP_LISTS if is_fitted else set())
        return any(_differs_by_group(live[key], saved[key], count, is_fitted) for key in keys)
    if not (isinstance(live, list) and isinstance(saved, list)):
        return False
    if any(isinstance(item, dict) and "last_epoch" in item for item in live):  # Inner schedulers.
        pairs = zip(live, saved, strict=False)
        return any(_differs_by_group(*pair, count, is_fitted) for pair in pairs)
    if is_fitted and containers.are_equal(live, saved):
        return False
    return len(live) == count and not (
        len(saved) == count and all(containers.are_equal(item, saved[0]) for item in saved)
    )


def keep_live_rates(plan: Plan, optimizer: Any, path: KeyPath, saved: SavedRates) -> None:
    """Plan to keep the learning rates that ``exclude=`` protects, though a scheduler is restored.

    A scheduler has its own copies of the rates, and its next step would bring the saved ones back.
    So it keeps its live rates, and takes only the rest of its state, such as its position. If it
    has not stepped yet, the optimizer's rate moves to what the live schedule gives at that
    position.
    """
    restored = list(schedulers_of(plan, optimizer))
    if not restored:
        return
    groups, schedulers = optimizer.param_groups, [unwrapped(each.live) for each in restored]
    # A rate that was set by hand, or that a running schedule has reached, stays just as it is.
    is_new = all(getattr(each, "last_epoch", 0) <= 0 for each in schedulers)
    moving = [
        number
        for number in saved
        if is_new
        and "initial_lr" in groups[number]
        and {"lr", "initial_lr"} <= saved[number].keys()
        and any(groups[number]["lr"] in getattr(each, "_last_lr", ()) for each in schedulers)
    ]

    lists = _RATE_LISTS
    if not plan.saved.keeps((*path, "param_groups", min(saved), "max_momentum")):
        lists |= {"base_momentums", "max_momentums"}

    def keep() -> None:
        for each in restored:
            _keep_rates(each.before, each.value(), lists, set(saved))

    def move_to_position() -> None:
        groups = optimizer.param_groups  # load_state_dict has replaced them.
        before = [float(group["lr"]) for group in groups]
        rates = {number: _scaled_rate(groups[number], saved[number]) for number in moving}
        if len(schedulers) == 1 and (computed := _computed_rates(schedulers[0])):
            rates = {number: computed[number] for number in moving}
        for number, rate in rates.items():
            group = groups[number]
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
            if before[number] != float(rate):
                name = key_name((*path, "param_groups", number, "lr"))
                plan.result.hyperparameters[name] = before[number], float(rate)
        for scheduler in schedulers:
            scheduler._last_lr = [g["lr"] * 1 for g in groups]  # A tensor is copied.

    plan.checks.append(keep)
    if moving:
        plan.add_action(Stage.VALUES, path, move_to_position)


def _keep_rates(live: Any, state: Any, lists: frozenset[str], own: set[int]) -> None:
    """Put a scheduler's live rates into the state that it will load, and do so for inner ones.

    ``lists`` are the keys that hold a rate for each group, and ``own`` the groups that keep theirs.
    """
    if isinstance(live, list) and isinstance(state, list):
        for pair in zip(live, state, strict=False):
            _keep_rates(*pair, lists, own)
    if not (isinstance(live, dict) and isinstance(state, dict)):
        return
    for key in live.keys() & state.keys():
        mine, theirs = live[key], state[key]
        if key in lists and isinstance(mine, list) and isinstance(theirs, list):
            state[key] = [
                rate if number in own or number >= len(theirs) else theirs[number]
                for number, rate in enumerate(mine)
            ]
        elif key in _RATE_BOUNDS and len(own) == len(live.get("_last_lr", ())):
            state[key] = mine
        else:
            _keep_rates(mine, theirs, lists, own)


def _scaled_rate(group: dict[str, Any], saved: Mapping[Any, Deferred]) -> float:
    """Return a group's live initial rate, decayed in the same proportion as the saved rate was."""
    rate, initial = float(saved["lr"]()), float(saved["initial_lr"]())
    end = float(saved["swa_lr"]()) if "swa_lr" in saved else 0.0
    own_initial, own_end = float(group["initial_lr"]), float(group.get("swa_lr", 0.0))
    if initial == end:
        return own_initial
    return own_end + (rate - end) * ((own_initial - own_end) / (initial - end))


def _computed_rates(scheduler: Any) -> list[Any] | None:
    """Return the rates at a scheduler's position, or ``None`` if it just scales the last ones."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        phase = sum(milestone <= scheduler.last_epoch for milestone in scheduler._milestones)
        return _computed_rates(scheduler._schedulers[phase])
    if isinstance(scheduler, _FROM_POSITION):
        with lr_scheduler._enable_get_lr_call(scheduler):
            return scheduler.get_lr()
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR) and scheduler.eta_min:
        return scheduler._get_closed_form_lr()
    return None
