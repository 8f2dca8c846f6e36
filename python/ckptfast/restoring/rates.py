"""Makes a learning rate that ``exclude=`` keeps out of a restore last under a restored scheduler.

A scheduler has its own copies of the optimizer's rates, and its next step would bring the saved
ones back. So it keeps its live rates, and takes only the rest of its state, such as its position.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import lr_scheduler

from ckptfast.records import KeyPath, key_name
from ckptfast.restoring.plan import Later, Plan, Stage
from ckptfast.restoring.schedulers import schedulers_of, unwrapped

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

SavedRates = Mapping[int, Mapping[Any, Later]]
"""For each group that keeps its live rates, by number: the ``GROUP_RATES`` that it had saved."""


def keep_own_rates(plan: Plan, optimizer: Any, path: KeyPath, saved: SavedRates) -> None:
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
                plan.found.hyperparameters[name] = before[number], float(rate)
        for scheduler in schedulers:
            scheduler._last_lr = [g["lr"] * 1 for g in groups]  # A tensor is copied.

    plan.checks.append(keep)
    if moving:
        plan.act(Stage.VALUES, path, move_to_position)


def _keep_rates(live: Any, state: Any, lists: frozenset[str], own: set[int]) -> None:
    """Put a scheduler's live rates into the state that it will load, and do so for inner ones."""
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


def _scaled_rate(group: dict[str, Any], saved: Mapping[Any, Later]) -> float:
    """The rate that has come as far from the live initial rate as the saved one had from its."""
    rate, initial = float(saved["lr"]()), float(saved["initial_lr"]())
    end = float(saved["swa_lr"]()) if "swa_lr" in saved else 0.0
    own_initial, own_end = float(group["initial_lr"]), float(group.get("swa_lr", 0.0))
    if initial == end:
        return own_initial
    return own_end + (rate - end) * ((own_initial - own_end) / (initial - end))


def _computed_rates(scheduler: Any) -> list[Any] | None:
    """The rates at a scheduler's position, if they need not be in proportion to the saved ones."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        phase = sum(milestone <= scheduler.last_epoch for milestone in scheduler._milestones)
        return _computed_rates(scheduler._schedulers[phase])
    if isinstance(scheduler, _FROM_POSITION):
        with lr_scheduler._enable_get_lr_call(scheduler):
            return scheduler.get_lr()
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR) and scheduler.eta_min:
        return scheduler._get_closed_form_lr()
    return None
