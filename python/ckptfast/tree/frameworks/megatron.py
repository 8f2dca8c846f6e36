"""Refuses the objects of Megatron Core that only its ``dist_checkpointing`` can describe."""

from __future__ import annotations

from typing import Any

from ckptfast.tree.modules import loaded_class
from ckptfast.tree.refusal import Refusal

_OPTIMIZERS = "megatron.core.optimizer"


class _NeedsAdapter(Refusal):
    """Leaving such a value out would lose weights or moments, so that is not suggested."""

    may_exclude = False

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. Pass the sharded_state_dict() of the model and the optimizer to Megatron's "
            "dist_checkpointing.save and load, with the SaveStrategy and LoadStrategy of "
            "ckptfast.integrations.megatron."
        )


def check(value: Any) -> None:
    """Refuse a ``DistributedOptimizer``, also in a chain, and an entry of a sharded state dict."""
    if isinstance(value, loaded_class("megatron.core.dist_checkpointing.mapping", "ShardedBase")):
        raise _NeedsAdapter("it is an entry of a Megatron sharded state dict")
    if isinstance(value, loaded_class(_OPTIMIZERS, "DistributedOptimizer")):
        raise _NeedsAdapter(
            "the state_dict() of Megatron's DistributedOptimizer omits its moments and main weights"
        )
    if isinstance(value, loaded_class(_OPTIMIZERS, "ChainedOptimizer")):
        for optimizer in value.chained_optimizers:
            check(optimizer)
