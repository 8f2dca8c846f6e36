"""What a scheduler and its optimizer must agree on, though each restores its own state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers
from ckptfast.restoring.plan import Later, Plan, Restored, Stage
from ckptfast.tree.optimizers import copy_settings, find_zero_wrapper


def schedulers_of(plan: Plan, optimizer: Any) -> Iterator[Restored]:
    """The targets that steer this optimizer, directly or through a wrapper."""
    for restored in plan.objects:
        steered = getattr(unwrapped(restored.live), "optimizer", None)
        if getattr(steered, "param_groups", None) is optimizer.param_groups:
            yield restored


def unwrapped(scheduler: Any) -> Any:
    """Accelerate wraps a scheduler, and passes its state through."""
    return scheduler if hasattr(scheduler, "optimizer") else getattr(scheduler, "scheduler", None)


def check_regrouped(plan: Plan, optimizer: Any, path: KeyPath) -> None:
    """A scheduler's lists go by the position of a group, and nothing says which lists those are."""
    count = len(optimizer.param_groups)
    for scheduler in schedulers_of(plan, optimizer):
        if _differs_by_group(scheduler.before, scheduler.value(), count):
            plan.found.refuse(
                scheduler.path,
                f"it keeps values for each group of {key_name(path)!r}, whose groups have changed",
                "Give the optimizer the groups that it had, in their order, or start the schedule "
                f"afresh with exclude={key_name(scheduler.path)!r}.",
            )


def follow_zero(plan: Plan, optimizer: Any, path: KeyPath, rates: list[Later | None]) -> None:
    """If it is the inner optimizer of a ZeRO one, pass the restored settings on to that.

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
                    plan.found.refuse(
                        (*path, "param_groups", number, "lr"),
                        f"saved as {saved()}, though {key_name(scheduler.path)} had set {rate}",
                        "Pass strict=False to resume with the scheduler's rate.",
                    )

    def pass_on() -> None:
        for number, rate in newer.items():
            optimizer.param_groups[number]["lr"] = rate
        copy_settings(optimizer, outer)

    plan.checks.append(check)
    plan.act(Stage.OPTIMIZERS, path, pass_on)


def _differs_by_group(live: Any, saved: Any, count: int) -> bool:
    if isinstance(live, dict) and isinstance(saved, dict):
        return any(_differs_by_group(live[key], saved[key], count) for key in live.keys() & saved)
    if not (isinstance(live, list) and isinstance(saved, list)):
        return False
    if any(isinstance(item, dict) and "last_epoch" in item for item in live):  # Inner schedulers.
        return any(_differs_by_group(*pair, count) for pair in zip(live, saved, strict=False))
    return len(live) == count and not (
        len(saved) == count and all(containers.are_equal(item, saved[0]) for item in saved)
    )
