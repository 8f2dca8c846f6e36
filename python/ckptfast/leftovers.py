"""Finds out whether a program discards the gradients that another optimizer's step leaves over.

A GAN's generator sends its backward pass through the discriminator, whose gradients are then zeroed
unused. If that happens just after a save, the resumed job skips it, so the save must omit them. An
optimizer that steps less often than another has such gradients too, and needs them.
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
    weak_hook,
)

if TYPE_CHECKING:
    import torch

KEPT, DISCARDED = "assumed_kept", "assumed_discarded"
"""The flags of a save that has stored leftover gradients, and of one that has omitted them."""
_WATCHED_STEPS = 2


class Leftovers:
    """Watches one gradient of an optimizer, from another optimizer's step until its own."""

    def __init__(self, flat: Mapping[torch.Tensor, list[slice]]) -> None:
        self._flat = flat
        self._hooks: list[tuple[torch.Tensor, Any]] = []
        self._fate: str | None = None

    def restart(self, flags: Collection[str], parameters: Sequence[torch.Tensor]) -> None:
        """Forget what this job has seen, and take over what the restored save has assumed."""
        self._unhook()
        self._assumed = {KEPT, DISCARDED}.intersection(flags)
        self._seen: list[str] = []
        """What became of the leftovers, for each step that had any."""
        self._parameter = next((each for each in parameters if each.grad is not None), None)
        self._left: Contents | None = None
        self._is_restored = KEPT in flags and self._parameter is not None
        if self._is_restored:
            self.after_other_step(None)
            if hasattr(first := self._holder(), "_local_tensor") and first.requires_grad:
                hook = weak_hook(self._after_first_accumulation)
                self._hooks.append((first, first.register_post_accumulate_grad_hook(hook)))

    def of_save(self) -> tuple[bool, set[str]]:
        """Return whether a save should omit the gradients, and its flags."""
        if self._left is None or self._left != contents_of(self._parameter):
            return False, self._assumed
        omits = {*self._seen, *self._assumed} == {DISCARDED}
        return omits, self._assumed | {DISCARDED if omits else KEPT}

    def after_other_step(self, used: Contents | None) -> None:
        """Note a gradient that is left over, unless it is what its own step has ``used``."""
        if self._parameter is None or (now := contents_of(self._parameter)) in (None, used):
            return
        self._left = now
        if not self._hooks and len(self._seen) < _WATCHED_STEPS:
            self._watch()

    def _holder(self) -> Any:
        """Return the parameter, or under FSDP1 a flat one of which the optimizer has a part."""
        return next((each for each, parts in self._flat.items() if parts), self._parameter)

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
        if self._fate is None and (left := self._left) is not None:
            self._note(contents_of(parameter) == (left.memory, left.version + 1))
            self._watch()

    def _note(self, is_kept: bool) -> None:
        self._fate, self._left = (KEPT, self._left) if is_kept else (DISCARDED, None)

    def after_own_step(self, marked: torch.Tensor) -> None:
        """Learn what became of the leftovers. Raise if a restore has assumed otherwise."""
        fate, was_restored = self._fate, self._is_restored
        self._unhook()
        self._parameter, self._left, self._is_restored = marked, None, False
        if was_restored and fate != KEPT:
            self._assumed.discard(KEPT)
        if was_restored or fate is None:
            return
        self._seen.append(fate)
        self._assumed.discard(fate)
        # The end of an epoch may discard what accumulates at other times, so once proves nothing.
        if self._assumed and (fate == KEPT or len(self._seen) == _WATCHED_STEPS):
            self._assumed.clear()
            raise StateMismatchError(
                f"This program {'uses' if fate == KEPT else 'discards'} the gradients that one "
                "optimizer has when another one steps. The checkpoint that it resumed from was "
                "saved before that showed, so the steps since then differ from those of an "
                "unbroken run. Resume from another step or start afresh, and call zero_grad() "
                'before each save, not just after it. Or pass exclude="*/gradients" when you '
                "resume, which leaves out all gradients."
            )

    def _unhook(self) -> None:
        while self._hooks:
            tensor, handle = self._hooks.pop()
            handle.remove()
            forget_hooks(tensor)
        self._fate = None
