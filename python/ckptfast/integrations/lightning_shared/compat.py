"""The private names and undocumented behaviour of Lightning that ckptfast relies on."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ckptfast.runtime.private_names import require, require_attributes

TRAINER_KEY = "pytorch-lightning_version"
"""Every checkpoint of a ``Trainer`` has this key, and one of ``Fabric`` does not."""
SHARDED_METADATA_NAME = "meta.pt"
"""The file by which a sharded checkpoint of Lightning's own strategies is known."""


def world_size() -> int:
    """Return the number of ranks, or 0 if there is no process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def is_read_by_torch_load(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> bool:
    """Return whether the strategy that is saving will load this file with ``torch.load``.

    ``FSDPStrategy`` and Lightning's ``ModelParallelStrategy`` save a whole model through the plugin
    but load with torch, and no hook tells a plugin which strategy it serves. Unlike the others,
    they turn the path into a ``Path``, and their weights lack the ``_metadata`` of a module's
    ``state_dict()`` or have FSDP's wrappers in it. A wrong True only costs speed, since the plugin
    loads torch's files too.
    """
    if not (world_size() and isinstance(path, Path) and TRAINER_KEY in checkpoint):
        return False
    modules = getattr(checkpoint.get("state_dict"), "_metadata", None)
    return modules is None or any("_fsdp_wrapped_module" in name for name in modules)


def hyperparameter_keys(cls: Any) -> tuple[str, str]:
    """Return the checkpoint keys of the hyperparameters of ``cls``, and of their class."""
    return cls.CHECKPOINT_HYPER_PARAMS_KEY, cls.CHECKPOINT_HYPER_PARAMS_TYPE


def load_state(package: Any, cls: type, checkpoint: Any, strict: bool | None, /, **new: Any) -> Any:
    """Build ``cls`` from a loaded checkpoint, as ``cls.load_from_checkpoint`` does."""
    name = f"{package.__name__}.core.saving:_load_state(cls, checkpoint, strict)"
    require([name], "load_from_checkpoint", "`ckptfast convert` and the class's own method")
    return package.core.saving._load_state(cls, checkpoint, strict, **new)


def saves_shards(strategy: Any) -> bool:
    """Return the ``save_distributed_checkpoint`` setting of a ``ModelParallelStrategy``."""
    name = "_save_distributed_checkpoint"
    require_attributes(strategy, [name], "ModelParallelStrategy", "Lightning's own strategy")
    return bool(getattr(strategy, name))
