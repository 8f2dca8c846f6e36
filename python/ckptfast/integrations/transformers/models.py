"""Finds the Transformers model and its tensors under the wrappers that training adds."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import PreTrainedModel

from ckptfast.errors import UnsupportedTypeError
from ckptfast.integrations.transformers import compat


def is_peft(model: Any) -> bool:
    """Return whether a model is a ``PeftModel``, without importing PEFT."""
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def has_adapters(model: Any) -> bool:
    """Return whether a model is a ``PeftModel``, or has adapters from ``add_adapter``."""
    return is_peft(model) or compat.has_loaded_adapters(model)


def unwrap(model: Any) -> Any:
    """Return the Transformers or PEFT model inside DDP, ``torch.compile`` or a DeepSpeed engine."""
    inner = model
    while not (isinstance(inner, PreTrainedModel) or is_peft(inner)):
        children = getattr(inner, "_modules", {})
        names = [n for n in ("module", "_orig_mod", "_fsdp_wrapped_module") if n in children]
        if not names:
            raise TypeError(
                f"Expected a Transformers or PEFT model, not {type(model).__name__}. For any other "
                "module, use ckptfast.save and ckptfast.restore."
            )
        inner = children[names[0]]
    return inner


def plain_name(key: str) -> str:
    """Return a state dict key without the parts that compile and activation checkpointing add."""
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def refuse_flattened(model: torch.nn.Module, call: str) -> None:
    """Raise if FSDP1 or ZeRO-3 keeps the model's weights in flat partitions."""
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        holder = "FSDP1"
    elif any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        holder = "DeepSpeed ZeRO-3"
    else:
        return
    raise UnsupportedTypeError(
        f"{call} cannot reach weights that {holder} keeps in flat partitions. Use ckptfast.save "
        "and ckptfast.restore, and `ckptfast convert` to make a folder of the checkpoint."
    )


def shallow_copy(module: Any) -> Any:
    """Return a copy of a model's tree of modules that shares its tensors and other attributes.

    Each copy has the class that its module had before ``fully_shard``, because Transformers looks
    up its conversion tables by class. The wrappers of ``torch.compile`` are left out.
    """
    children = {k: None if v is None else shallow_copy(v) for k, v in module._modules.items()}
    if "_orig_mod" in children:
        return children["_orig_mod"]
    cls = type(module)
    clone: Any = object.__new__(cls.__bases__[1] if cls.__bases__[0] is FSDPModule else cls)
    tensors = {kind: dict(getattr(module, kind)) for kind in ("_parameters", "_buffers")}
    vars(clone).update(vars(module), _modules=children, **tensors)
    return clone
