"""Which parts of a ``Trainer`` go in ``optimizer.ckpt`` under each backend."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import optimizer as accelerated
from accelerate.utils import deepspeed
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from ckptfast.errors import CheckpointError, StateMismatchError, UnsupportedTypeError
from ckptfast.format import walk
from ckptfast.integrations.transformers import compat
from ckptfast.integrations.transformers.models import is_peft, plain_name
from ckptfast.reading.opening import with_checkpoint
from ckptfast.reading.trainer_folders import STATE_NAME
from ckptfast.runtime.private_names import require

# A sentence or a line that names such an argument.
_ADVICE = re.compile(r"(?:(?!\. ).)*?\b(?:exclude|rename|strict)=.*?(?:\.(?= )|$)", re.M)

_REMEDY = (
    "Build the model, with the same pretrained weights, and the optimizer as the saving run did. "
    "To change them, start a new run from the checkpoint's weights."
)


def refuse_unsupported(trainer: Any) -> None:
    """Raise if the mixin does not support this Trainer's backend or Transformers version."""
    require(compat.TRAINER, "TrainerMixin", "a plain Trainer")
    fsdp = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin
    for name, used in {
        "XLA": trainer.args.device.type == "xla" or trainer.is_fsdp_xla_enabled,
        "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        "version 1 of FSDP": fsdp and fsdp.fsdp_version == 1,
        "a model that from_pretrained has sharded": trainer.is_distributed_loading_by_transformers,
        "save_on_each_node with shards": trainer.args.save_on_each_node and is_sharded(trainer),
    }.items():
        if used:
            raise UnsupportedTypeError(
                f"ckptfast's TrainerMixin does not support {name}. Use a plain Trainer."
            )


def is_sharded(trainer: Any) -> bool:
    """Return whether the Trainer uses FSDP or DeepSpeed, so that each rank holds a shard."""
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def cannot_gather(trainer: Any) -> bool:
    """Return whether this is ZeRO-3 with a config that keeps the weights from being gathered."""
    engine = trainer.model_wrapped
    return bool(
        trainer.is_deepspeed_enabled
        and engine.zero_optimization_stage() == 3
        and not (engine.zero_gather_16bit_weights_on_model_save() or is_peft(trainer.model))
    )


def model_of(trainer: Any) -> dict[str, Any]:
    """Return the Trainer's model, or its DeepSpeed engine, under its key in ``optimizer.ckpt``."""
    if trainer.is_deepspeed_enabled:
        return {"engine": trainer.model_wrapped}
    return {"model": trainer.model}


def state_of(trainer: Any, with_model: bool) -> dict[str, Any]:
    """Return the live objects in ``optimizer.ckpt``: optimizer, scheduler and maybe model."""
    scheduler, optimizer = trainer.lr_scheduler, trainer.optimizer
    if trainer.is_deepspeed_enabled:  # The engine holds the optimizer, and may hold the scheduler.
        is_engines = isinstance(scheduler, deepspeed.DeepSpeedSchedulerWrapper)
        return model_of(trainer) | ({} if is_engines else {"scheduler": scheduler})
    while isinstance(optimizer, accelerated.AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    model = model_of(trainer) if with_model else {}
    return model | {"optimizer": optimizer, "scheduler": scheduler}


def saved_by_peft(trainer: Any) -> list[str]:
    """Return the keys of a sharded PEFT model that PEFT itself saves, with resized embeddings."""
    model = trainer.model
    if not (is_sharded(trainer) and is_peft(model)):
        return []
    from peft import get_peft_model_state_dict

    # PEFT would gather real tensors from the ranks, so it is given stand-ins without memory.
    state = {
        plain_name(key): torch.empty(()).expand(getattr(value, "ds_shape", value.shape))
        for key, value in model.state_dict(keep_vars=True).items()
        if torch.is_tensor(value)
    }
    saved = [get_peft_model_state_dict(model, dict(state), name) for name in model.peft_config]
    found = {id(value) for tensors in saved for value in tensors.values()}
    return [key for key, value in state.items() if id(value) in found]


def base_weights(trainer: Any, kept: Collection[str]) -> list[tuple[str, ...]]:
    """Return the key paths of a sharded PEFT model's frozen base weights, other than ``kept``."""
    if not (is_sharded(trainer) and is_peft(trainer.model)):
        return []
    lead = ("engine", "module") if trainer.is_deepspeed_enabled else ("model",)
    adapters = set(trainer.model.peft_config)
    return [
        (*lead, plain_name(name))
        for name, value in trainer.model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.nn.Parameter)
        and not value.requires_grad
        and adapters.isdisjoint(name.split("."))
        and plain_name(name) not in kept
    ]


class _Outline(NamedTuple):
    """What a resume must know of ``optimizer.ckpt`` before it restores that."""

    keys: set[Any]
    param_groups: list[dict[Any, Any]]


def _outline(checkpoint: str) -> _Outline:
    """Return the outline of a folder's ``optimizer.ckpt``. It is empty if there is none."""
    if not (path := Path(checkpoint, STATE_NAME)).exists():
        return _Outline(set(), [])
    status = path.stat()
    return _read_outline(path, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=1)
def _read_outline(path: Path, version: Hashable) -> _Outline:
    """Read an outline once for all the hooks of a resume. ``version`` expires the cache."""
    top = with_checkpoint(path, lambda stored: dict(walk.children(stored.tree)))
    groups = walk.children(dict(walk.children(top.get("optimizer"))).get("param_groups"))
    return _Outline(set(top), [dict(walk.children(node)) for _, node in groups])


def restore_kernel_flags(optimizer: Any, checkpoint: str) -> None:
    """Set ``fused``, ``foreach`` and ``capturable`` as saved, as a plain Trainer's resume does."""
    for live, saved in zip(optimizer.param_groups, _outline(checkpoint).param_groups, strict=False):
        for key in live.keys() & saved.keys() & {"fused", "foreach", "capturable"}:
            if isinstance(saved[key], bool | None):
                live[key] = saved[key]


@contextmanager
def trainer_remedies() -> Iterator[None]:
    """Replace advice on arguments of ``restore``, which the user of a Trainer cannot pass."""
    try:
        yield
    except CheckpointError as error:
        text, count = _ADVICE.subn("", str(error))
        if count or (isinstance(error, StateMismatchError) and error.report):
            error.args = ("\n".join([*filter(str.strip, text.splitlines()), _REMEDY]),)
        raise


def holds_the_model(checkpoint: str) -> bool:
    """Return whether the weights are in ``optimizer.ckpt``, as they are after a sharded run."""
    return not _outline(checkpoint).keys.isdisjoint({"model", "engine"})


def check_backend(trainer: Any, checkpoint: str) -> None:
    """Raise if a checkpoint was saved with DeepSpeed and the Trainer lacks it, or the reverse."""
    keys = _outline(checkpoint).keys
    if keys and ("engine" in keys) != trainer.is_deepspeed_enabled:
        how = "with" if "engine" in keys else "without"
        raise StateMismatchError(
            f"{checkpoint} was saved {how} DeepSpeed, and its optimizer resumes only {how} it. "
            "To change that, start a new run from its weights."
        )
