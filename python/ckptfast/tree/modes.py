"""Finds the submodules that a program has switched between ``train()`` and ``eval()`` for good.

A save alone cannot tell such a switch from a validation pass. So the post-step hook notes the
modes in which training runs, and a mode counts only if the latest optimizer steps have run in it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from ckptfast.errors import StateMismatchError
from ckptfast.step_hook import listeners
from ckptfast.tree.modules import ModuleInfo

TRAIN_EXPECTED = "expected"
"""Recorded as the mode of a module whose ``train()`` the resumed script must call."""
_MAX_OPTIMIZERS = 4
"""Bounds the cost of a training step for programs that have an optimizer for each parameter."""
_watched: weakref.WeakSet[Modes] = weakref.WeakSet()


class Modes:
    """The ``training`` flags of one module's submodules: at first, and at the latest steps."""

    def __init__(self, info: ModuleInfo) -> None:
        own = [each for each in info.submodules if not each.is_wrapper]
        self._prefixes = [each.canonical for each in own]
        self._modules = [weakref.ref(each.module) for each in own]
        self._first = self._now()
        self._steps: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()
        self._has_stepped = False
        self._restored: set[str] = set()
        """The prefixes of the submodules whose mode a resume has set, or ``keep_eval`` found."""
        self.starts_with_train = False
        """Whether the module began in eval mode, and the script called ``train()`` before its
        first step. A resume leaves that call to the script, which may only want to evaluate."""
        _watched.add(self)

    def _now(self) -> list[bool]:
        return [getattr(module(), "training", True) for module in self._modules]

    def note_step(self, optimizer: object) -> None:
        """Remember the modes in which an optimizer has just taken a step."""
        if optimizer in self._steps or len(self._steps) < _MAX_OPTIMIZERS:
            self._steps[optimizer] = now = self._now()
            is_first, self._has_stepped = not self._has_stepped, True
            if is_first and now[0] and not self._first[0]:
                self._first, self.starts_with_train = [True] * len(now), True
            elif is_first and self.starts_with_train and not now[0]:
                raise StateMismatchError(
                    f"{type(self._modules[0]()).__name__} has taken a step in eval mode, but the "
                    "job that saved the checkpoint had called train(). Call train() after resume()."
                )

    def to_record(self) -> dict[str, bool | str]:
        """Return the modes that a save must record, by the prefix of each submodule."""
        modes: dict[str, bool | str] = {key: each.training for key, each, _ in self.switched()}
        if self.starts_with_train and all(step[0] for step in self._steps.values()):
            modes.setdefault(self._prefixes[0], TRAIN_EXPECTED)
        return modes

    def restore(self, prefix: str, module: nn.Module, mode: object) -> None:
        """Take over one of the modes that a save has recorded."""
        if mode == TRAIN_EXPECTED:
            self.starts_with_train = self.starts_with_train or not self._first[0]
        elif isinstance(mode, bool):
            module.training = mode
            self._restored.add(prefix)

    def keep_eval(self) -> None:
        """Count each present eval mode as lasting, as in a copy that training has made."""
        self._restored.update(
            prefix for prefix, mode in zip(self._prefixes, self._now(), strict=True) if not mode
        )

    def switched(self) -> Iterator[tuple[str, nn.Module, bool]]:
        """Yield the prefix, the module and the first mode of each lasting switch."""
        steps = list(self._steps.values())
        if not self._restored and (not steps or steps[0] == self._first):
            return
        for at, (prefix, first) in enumerate(zip(self._prefixes, self._first, strict=True)):
            module = self._modules[at]()
            if module is None or any(step[at] != module.training for step in steps):
                continue
            if prefix in self._restored or (steps and module.training != first):
                yield prefix, module, first


def _after_step(optimizer: object) -> None:
    for modes in list(_watched):
        modes.note_step(optimizer)


listeners.append(_after_step)
