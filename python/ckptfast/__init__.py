"""Fast, verified, crash-safe checkpoints for PyTorch.

Only the names in ``__all__``, and those that the docs name, are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ckptfast import optimizer_steps as _optimizer_steps  # noqa: F401 (It listens to each step.)
from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CommitUnknownError,
    CoordinationError,
    CorruptCheckpointError,
    StateMismatchError,
    StorageError,
    UnsupportedFormatError,
    UnsupportedTypeError,
)
from ckptfast.markers import PerRank, Sharded
from ckptfast.records import Problem, RestoreReport, SaveResult
from ckptfast.runtime.garbage import gc_paused as _gc_paused
from ckptfast.step_hook import watch_steps as _watch_steps
from ckptfast.version import __version__

if TYPE_CHECKING:
    from ckptfast.integrations.follower import Follower
    from ckptfast.reading.inspect import inspect
    from ckptfast.reading.iterate import iter_tensors
    from ckptfast.reading.load import load
    from ckptfast.reading.verify import verify
    from ckptfast.reports import CheckpointInfo, ConvertResult, RunStatus, TensorInfo, VerifyReport
    from ckptfast.restoring.restore import restore
    from ckptfast.saving.background import PendingSave, save_async
    from ckptfast.saving.save import save
    from ckptfast.tools.commands import average, convert
    from ckptfast.training.checkpointer import Checkpointer
    from ckptfast.tree.registry import register
    from ckptfast.tree.rng import RNGState
    from ckptfast.tree.stages import Stages

# Imported on first use, so that `ckptfast --help` and `inspect` never import torch.
_LAZY = {
    "CheckpointInfo": "reports",
    "Checkpointer": "training.checkpointer",
    "ConvertResult": "reports",
    "Follower": "integrations.follower",
    "PendingSave": "saving.background",
    "RNGState": "tree.rng",
    "RunStatus": "reports",
    "Stages": "tree.stages",
    "TensorInfo": "reports",
    "VerifyReport": "reports",
    "average": "tools.commands",
    "convert": "tools.commands",
    "inspect": "reading.inspect",
    "iter_tensors": "reading.iterate",
    "load": "reading.load",
    "register": "tree.registry",
    "restore": "restoring.restore",
    "save": "saving.save",
    "save_async": "saving.background",
    "verify": "reading.verify",
}

__all__ = [
    "CheckpointError",
    "CheckpointInfo",
    "CheckpointNotFoundError",
    "CheckpointWarning",
    "Checkpointer",
    "CommitUnknownError",
    "ConvertResult",
    "CoordinationError",
    "CorruptCheckpointError",
    "Follower",
    "PendingSave",
    "PerRank",
    "Problem",
    "RNGState",
    "RestoreReport",
    "RunStatus",
    "SaveResult",
    "Sharded",
    "Stages",
    "StateMismatchError",
    "StorageError",
    "TensorInfo",
    "UnsupportedFormatError",
    "UnsupportedTypeError",
    "VerifyReport",
    "__version__",
    "average",
    "convert",
    "inspect",
    "iter_tensors",
    "load",
    "register",
    "restore",
    "save",
    "save_async",
    "verify",
]

_watch_steps()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'ckptfast' has no attribute {name!r}")
        with _gc_paused():  # Or the imports set off a collection of all of torch's objects.
            module = importlib.import_module(f"ckptfast.{_LAZY[name]}")
        value = globals()[name] = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return list(__all__)
