"""Finds the Transformers model and its tensors under the wrappers that training adds."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import PreTrainedModel

from ckptfast.errors import UnsupportedTypeError


def is_peft(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def has_adapters(model: Any) -> bool:
    """Whether it is a PEFT model, or has adapters from Transformers' ``add_adapter``."""
    return is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)


def unwrap(model: Any) -> Any:
    """The model inside DDP, ``torch.compile`` or a DeepSpeed engine."""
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
    """A key as it would be if no layer were compiled or wrapped."""
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def refuse_flattened(model: torch.nn.Module, call: str) -> None:
    """Raise if the model's parameters are not its weights."""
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


def twin_of(module: Any) -> Any:
    """A copy of a model's tree of modules that shares its tensors and its other attributes.

    Each copy has the class that its module had before ``fully_shard``, because Transformers looks
    up its conversion tables by class. The wrappers of ``torch.compile`` are left out.
    """
    children = {k: None if v is None else twin_of(v) for k, v in module._modules.items()}
    if "_orig_mod" in children:
        return children["_orig_mod"]
    cls = type(module)
    twin: Any = object.__new__(cls.__bases__[1] if cls.__bases__[0] is FSDPModule else cls)
    tensors = {kind: dict(getattr(module, kind)) for kind in ("_parameters", "_buffers")}
    vars(twin).update(vars(module), _modules=children, **tensors)
    return twin
