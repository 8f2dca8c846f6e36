"""Keeps a restored learning rate scheduler consistent with its optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import lr_scheduler

from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers
from ckptfast.restoring.plan import Deferred, Plan, Stage, StatefulTarget
from ckptfast.tree.optimizers import copy_settings, find_zero_wrapper

GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
"""The learning rates that a group can have under torch's schedulers."""
_RATE_LISTS = frozenset(("base_lrs", "max_lrs", "min_lrs", "_init_lrs", "_last_lr"))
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
        outer_optimizer = getattr(unwrapped(restored.live), "optimizer", None)
        if getattr(outer_optimizer, "param_groups", None) is optimizer.param_groups:
            yield restored


def unwrapped(scheduler: Any) -> Any:
    """Return the scheduler inside Accelerate's wrapper, or an unwrapped scheduler itself."""
    return scheduler if hasattr(scheduler, "optimizer") else getattr(scheduler, "scheduler", None)


def check_regrouped(plan: Plan, optimizer: Any, path: KeyPath) -> None:
    """Refuse each scheduler that has values by group, for an optimizer whose groups have changed.

    Its lists go by the position of a group, and nothing says which lists those are.
    """
    count = len(optimizer.param_groups)
    for scheduler in schedulers_of(plan, optimizer):
        if _differs_by_group(scheduler.before, scheduler.value(), count):
            plan.refuse(
                scheduler.path,
                f"it keeps values for each group of {key_name(path)!r}, whose groups have changed",
                "Give the optimizer the groups that it had, in their order, or start the schedule "
                f"afresh with exclude={key_name(scheduler.path)!r}.",
            )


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


def _differs_by_group(live: Any, saved: Any, count: int) -> bool:
    """Return whether a scheduler's state has a list by group that depends on the groups' order."""
    if isinstance(live, dict) and isinstance(saved, dict):
        return any(_differs_by_group(live[key], saved[key], count) for key in live.keys() & saved)
    if not (isinstance(live, list) and isinstance(saved, list)):
        return False
    if any(isinstance(item, dict) and "last_epoch" in item for item in live):  # Inner schedulers.
        return any(_differs_by_group(*pair, count) for pair in zip(live, saved, strict=False))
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
