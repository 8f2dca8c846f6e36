"""Checkpoints for the ``Trainer`` and ``Fabric`` of the package ``lightning``."""

from __future__ import annotations

from lightning.fabric import plugins
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import strategies

from ckptfast.integrations.lightning_shared.loading import load_from_checkpoint
from ckptfast.integrations.lightning_shared.plugin import Plugin, ShardedSaves
from ckptfast.tree.registry import register

__all__ = ["CheckpointIO", "ModelParallelStrategy", "load_from_checkpoint"]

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
