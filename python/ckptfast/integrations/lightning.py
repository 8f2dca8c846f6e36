"""Checkpoints for the ``Trainer`` and ``Fabric`` of the package ``lightning``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import lightning.pytorch
from lightning.fabric import plugins
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule, LightningModule, strategies

from ckptfast.integrations.lightning_shared.loading import build_module
from ckptfast.integrations.lightning_shared.plugin import Plugin
from ckptfast.integrations.lightning_shared.sharded import ShardedSaves
from ckptfast.tree.registry import register

__all__ = ["CheckpointIO", "ModelParallelStrategy", "load_from_checkpoint"]

M = TypeVar("M", bound=LightningModule | LightningDataModule)

register(AttributeDict, name="lightning.AttributeDict", encode=dict, decode=AttributeDict)


class CheckpointIO(Plugin, plugins.CheckpointIO):
    """For ``Trainer(plugins=[CheckpointIO()])``. The options are those of ``ckptfast.save``.

    A save ends before it returns, as Lightning's own does. With ``asynchronous=True`` and one rank
    it may go on in the background, and a failure is raised by the next one or at the end of
    ``fit``. An old checkpoint is deleted only once the save that replaces it has been committed.
    """

    _plugins = plugins


class ModelParallelStrategy(ShardedSaves, strategies.ModelParallelStrategy):
    """Lightning's strategy of that name, in which every rank writes its share of a checkpoint."""

    _ckptfast_plugin = CheckpointIO


def load_from_checkpoint(
    cls: type[M],
    path: str | os.PathLike[str],
    /,
    map_location: Any = None,
    *,
    strict: bool | None = None,
    weights_only: bool | None = None,
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **hyperparameters: Any,
) -> M:
    """``cls.load_from_checkpoint(path)``, which itself bypasses the plugin.

    Keyword arguments override the saved hyperparameters.
    """
    options = {"allow_pickle": allow_pickle, "storage_options": storage_options}
    built: M = build_module(
        lightning.pytorch, cls, path, map_location, strict, weights_only, hyperparameters, **options
    )
    return built
