"""Finds out whether a program discards the gradients that another optimizer's step leaves over.

A GAN's generator sends its backward pass through the discriminator, whose gradients are then zeroed
unused. If that happens just after a save, the resumed job skips it, so the save must omit them. An
optimizer that steps less often than another has such gradients too, and needs them. The same
question arises for a parameter in no optimizer, whose gradient is left over at every step.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptfast.errors import StateMismatchError
from ckptfast.gradient_marks import (
    Contents,
    contents_of,
    forget_hooks,
    gathered,
    holds_earlier_values,
    holds_values,
    weak_hook,
)

if TYPE_CHECKING:
    import torch

KEPT, DISCARDED = "assumed_kept", "assumed_discarded"
"""The flags of a save that has stored leftover gradients, and of one that has omitted them."""
USED = "kept_and_used"
"""Stands beside ``KEPT`` once a resumed job has used such gradients, until that is checked."""
ONCE = "for that one resume only. Then remove it, since later resumes may need their gradients."
"""Ends each remedy that excludes gradients."""
_WATCHED_CYCLES = 2


class Leftovers:
    """Watches one gradient of an optimizer, from another optimizer's step until its own.

    A *cycle* runs from one of its own steps to the next. The other steps in it are numbered, since
    a program may discard the gradient after some of them and keep it after others.
    """

    _SUBJECT = "that one optimizer has when another one steps"
    _PATTERN = "*/gradients"

    def __init__(self, flat: Mapping[torch.Tensor, list[slice]]) -> None:
        self._flat = flat
        self._hooks: list[tuple[torch.Tensor, Any]] = []

    def restart(self, flags: Collection[str], parameters: Sequence[torch.Tensor]) -> None:
        """Forget what this job has seen, and take over what the restored save has assumed."""
        found = [each for each in parameters if each.grad is not None]
        self._begin(next(iter(found or [each for each in parameters if each.requires_grad]), None))
        self._assumed = {KEPT, DISCARDED, USED}.intersection(flags)
        self._seen: list[dict[int, str]] = []
        """What became of the leftovers, for each cycle that had any."""
        self._distance: int | None = None
        """How many other steps followed the restore in its cycle."""
        self._is_restored = KEPT in flags and USED not in flags and bool(found)
        self._is_partial = DISCARDED in flags
        if KEPT in flags and found:
            self._is_partial = True
            self.after_other_step(None)
            if hasattr(first := self._holder(), "_local_tensor") and first.requires_grad:
                hook = weak_hook(self._after_first_accumulation)
                self._hooks.append((first, first.register_post_accumulate_grad_hook(hook)))

    def _begin(self, parameter: torch.Tensor | None) -> None:
        """Start a cycle."""
        while self._hooks:
            tensor, handle = self._hooks.pop()
            handle.remove()
            forget_hooks(tensor)
        self.parameter, self._is_restored, self._is_partial = parameter, False, False
        self._left: Contents | None = None
        self._fates: dict[int, str] = {}
        self._steps = self._since = 0
        """The numbers of the last other step, and of the first that found these leftovers."""

    def of_save(self) -> tuple[bool, set[str]]:
        """Return whether a save should omit the gradients, and its flags."""
        flags = self._assumed | (
            {USED} if self._is_restored and self._fates.get(1) == KEPT else set()
        )
        if self._left is None or self._left != contents_of(self.parameter):
            return False, flags
        fates = [fate for cycle in self._seen for fate in cycle.values()]
        here = [cycle.get(self._steps) for cycle in self._seen]
        omits = {*fates, *self._assumed} == {DISCARDED} or here == [DISCARDED] * _WATCHED_CYCLES
        return omits, flags | {DISCARDED if omits else KEPT}

    def after_other_step(self, used: Contents | None) -> None:
        """Note a gradient that is left over, unless it is what its own step has ``used``."""
        self._steps += 1
        if (now := contents_of(self.parameter)) in (None, used, self._left):
            return
        self._left, self._since = now, self._steps
        if not self._hooks and len(self._seen) < _WATCHED_CYCLES:
            self._watch()

    def _holder(self) -> Any:
        """Return the parameter, or under FSDP1 a flat one of which the optimizer has a part."""
        return next((each for each, parts in self._flat.items() if parts), self.parameter)

    def _watch(self) -> None:
        if (reached := gathered(self._holder())).requires_grad:
            hook = weak_hook(self._before_accumulation)
            self._hooks.append((reached, reached.register_hook(hook)))

    def _before_accumulation(self, _: Any) -> None:
        """Note whether a backward pass finds the leftovers. The last pass decides."""
        if self._left is not None:
            holder = self._holder()
            is_unchanged = not self._flat and self._left == contents_of(holder)
            self._note(is_unchanged or holds_earlier_values(holder, self._flat.get(holder)))

    def _after_first_accumulation(self, parameter: torch.Tensor) -> None:
        """Stand in for the other hook, for which FSDP2 had no tensor before its first forward."""
        if not self._fates and (left := self._left) is not None:
            self._note(contents_of(parameter) == (left.memory, left.version + 1))
            self._watch()

    def _note(self, is_kept: bool) -> None:
        fate, self._left = (KEPT, self._left) if is_kept else (DISCARDED, None)
        self._fates.update(dict.fromkeys(range(self._since, self._steps + 1), fate))

    def after_own_step(self, marked: torch.Tensor | None) -> None:
        """Learn what became of the leftovers. Raise if a restore has assumed otherwise."""
        fates, steps, is_partial = self._fates, self._steps, self._is_partial
        if self._is_restored:
            self._distance = steps - 1
            if fates.get(1) == KEPT:
                self._assumed.add(USED)
            else:
                self._assumed.discard(KEPT)
        self._begin(marked)
        if is_partial or not fates:
            return
        self._seen.append(fates)
        at_save = None if self._distance is None else fates.get(steps - self._distance)
        if at_save == KEPT or DISCARDED not in fates.values():
            self._assumed -= {KEPT, USED}
        if DISCARDED in fates.values():
            self._assumed.discard(DISCARDED)
        # The end of an epoch may discard what accumulates at other times, so once proves nothing.
        if DISCARDED in self._assumed or (self._assumed and len(self._seen) == _WATCHED_CYCLES):
            verb = "uses" if DISCARDED in self._assumed else "discards"
            self._assumed.clear()
            raise StateMismatchError(
                f"This program {verb} the gradients {self._SUBJECT}. The checkpoint that it "
                "resumed from was saved before that showed, so the steps since then differ from "
                "those of an unbroken run. Resume from another step or start afresh, and call "
                "zero_grad() before each save, not just after it. Or, to leave them out, pass "
                f'exclude="{self._PATTERN}" {ONCE}'
            )


class Unoptimized(Leftovers):
    """Watches the gradient of a parameter in no optimizer, which gradient clipping may count.

    ``model.zero_grad()`` discards it, and ``optimizer.zero_grad()`` lets it pile up. The steps of
    one of the program's optimizers mark its cycles.
    """

    _SUBJECT = "of parameters that are in no optimizer"
    _PATTERN = "*.grad"

    def after_step(self, ends_cycle: bool) -> None:
        """Note a step of any optimizer."""
        if ends_cycle:
            self.after_own_step(self.parameter)
        self.after_other_step(None)

    def _watch(self) -> None:
        # Under FSDP1 only the values show a fate, and this rank's part may have nothing but zeros.
        if not self._flat or holds_values(getattr(self.parameter, "grad", None)):
            super()._watch()
