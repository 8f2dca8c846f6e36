"""The private names of Lightning that ckptfast relies on. Each is checked before it is needed."""

from __future__ import annotations

from typing import Any

from ckptfast.runtime.private_names import require, require_attributes

SHARDED_METADATA_NAME = "meta.pt"
"""The file by which a sharded checkpoint of Lightning's own strategies is known."""


def load_state(package: Any, cls: type, checkpoint: Any, strict: bool | None, /, **new: Any) -> Any:
    """Build ``cls`` from a loaded checkpoint, as ``cls.load_from_checkpoint`` does."""
    name = f"{package.__name__}.core.saving:_load_state(cls, checkpoint, strict)"
    require([name], "load_from_checkpoint", "`ckptfast convert` and the class's own method")
    return package.core.saving._load_state(cls, checkpoint, strict, **new)


def saves_shards(strategy: Any) -> bool:
    """The ``save_distributed_checkpoint`` with which a ``ModelParallelStrategy`` was made."""
    name = "_save_distributed_checkpoint"
    require_attributes(strategy, [name], "ModelParallelStrategy", "Lightning's own strategy")
    return bool(getattr(strategy, name))
