"""Adds the one global post-step hook to torch's optimizers, and calls the listeners from it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

listeners: list[Callable[[Any], None]] = []
"""Each is called with the optimizer after every step, outside any compiled graph."""


def _notify(optimizer: Any) -> None:
    for listener in listeners:
        listener(optimizer)


class _Relay(ModuleType):
    """Notifies the listeners when an optimizer is assigned to any of its attributes.

    Dynamo does not trace an assignment to a module. It repeats it after the graph has run.
    """


def _prepare_relay() -> bool:
    import torch

    _Relay.__setattr__ = torch.compiler.disable(lambda _, __, optimizer: _notify(optimizer))  # type: ignore[method-assign]
    return True


# Dynamo runs it while it traces. torch.compiler.assume_constant_result() would import torch.
vars(_prepare_relay)["_dynamo_marked_constant"] = True
_relay = _Relay("relay")


def _after_step(optimizer: Any, *_: Any) -> None:
    """Note a step of an optimizer. torch calls this after every step."""
    import torch

    if not torch.compiler.is_compiling():
        _notify(optimizer)
    # torch's own optimizers break the graph of a compiled step anyway. Others may forbid that.
    elif type(optimizer).__module__.startswith("torch.optim."):
        torch.compiler.disable(_notify)(optimizer)
    elif _prepare_relay():
        setattr(_relay, str(id(optimizer)), optimizer)


class _HookInstaller:
    """An import finder that finds nothing. It adds the hook as soon as torch has been imported.

    ckptfast cannot import torch for that, because the command line must start quickly.
    """

    installed = False

    def find_spec(self, *_: Any) -> None:
        if not self.installed:
            module = sys.modules.get("torch.optim.optimizer")
            if register := getattr(module, "register_optimizer_step_post_hook", None):
                self.installed = True
                register(_after_step)


def watch_steps() -> None:
    """Add the global post-step hook to torch's optimizers now, or when torch is imported."""
    installer = _HookInstaller()
    installer.find_spec()
    if not installer.installed:
        sys.meta_path.insert(0, installer)
