"""Builds a ``LightningModule`` or a ``LightningDataModule`` from a checkpoint."""

from __future__ import annotations

import os
from typing import Any

import torch

from ckptfast.arguments import flag
from ckptfast.errors import UnsupportedTypeError
from ckptfast.format import walk
from ckptfast.format.tags import MODULE, OPTIMIZER, STATEFUL
from ckptfast.integrations.lightning_shared import compat
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.load import load
from ckptfast.reading.opening import with_checkpoint
from ckptfast.tree.registry import UnresolvedName
from ckptfast.waiting import TIMEOUT


def build_module(
    package: Any,
    cls: Any,
    path: str | os.PathLike[str],
    map_location: Any,
    strict: bool | None,
    hyperparameters: dict[str, Any],
    **options: Any,
) -> Any:
    """``package`` is the one that ``cls`` is from. ``options`` are those of ``load``."""
    if "hparams_file" in hyperparameters:
        raise TypeError("hparams_file is not supported: pass its values as keyword arguments")
    strict = None if strict is None else flag("strict", strict)
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY

    def check(stored: Checkpoint) -> None:
        for name, node in walk.children(dict(walk.children(stored.tree)).get(key)):
            is_state = type(node) is dict and node["t"] in (MODULE, OPTIMIZER, STATEFUL)
            if is_state and name not in hyperparameters:
                raise UnsupportedTypeError(
                    f"{stored.name} holds only the state_dict() of the hyperparameter {name!r}. "
                    f"Build that object, and pass it as {name}=."
                )._about(stored.name)

    with_checkpoint(path, check, timeout=TIMEOUT, **options)
    saved = load(path, map_location, **options)
    checkpoint = package.utilities.migration.migrate_checkpoint(saved)[0]
    checkpoint.setdefault(key, {}).update(hyperparameters)
    if isinstance(checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_TYPE), UnresolvedName):
        checkpoint[cls.CHECKPOINT_HYPER_PARAMS_TYPE] = type(checkpoint[key])  # OmegaConf's.
    built = compat.load_state(package, cls, checkpoint, strict, **hyperparameters)
    if isinstance(built, package.LightningModule):
        for value in checkpoint["state_dict"].values():
            if isinstance(value, torch.Tensor):
                built.to(value.device)
                break
    return built
