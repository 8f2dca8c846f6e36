"""Adds the one global post-step hook to torch's optimizers, and calls the listeners from it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

listeners: list[Callable[[Any], None]] = []
"""Each is called with the optimizer after every step, outside any compiled graph."""


class _Relay(ModuleType):
    """Calls the listeners when an optimizer is assigned to any of its attributes.

    Dynamo does not trace an assignment to a module. It repeats it after the graph has run.
    """

    def __setattr__(self, _: str, optimizer: Any) -> None:
        for listener in listeners:
            listener(optimizer)


def _hide_from_dynamo() -> bool:
    """Keep Dynamo from compiling the listeners, in which it would freeze the version counters."""
    import torch

    if not hasattr(_Relay.__setattr__, "__wrapped__"):
        _Relay.__setattr__ = torch.compiler.disable(_Relay.__setattr__)  # type: ignore[method-assign]
    return True


# Dynamo runs it while it traces. torch.compiler.assume_constant_result() would import torch.
vars(_hide_from_dynamo)["_dynamo_marked_constant"] = True
_relay = _Relay("relay")


def _after_step(optimizer: Any, *_: Any) -> None:
    """Note a step of an optimizer. torch calls this after every step."""
    _hide_from_dynamo()
    # torch's own optimizers break the graph of a compiled step anyway. Others may forbid that.
    if type(optimizer).__module__.startswith("torch.optim."):
        _Relay.__setattr__(_relay, "", optimizer)
    else:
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
