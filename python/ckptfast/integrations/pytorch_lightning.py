"""The same names as in ``ckptfast.integrations.lightning``, for ``pytorch_lightning``."""

from __future__ import annotations

from lightning_fabric import plugins
from lightning_fabric.utilities.data import AttributeDict
from pytorch_lightning import strategies

from ckptfast.integrations.lightning_shared.loading import load_from_checkpoint
from ckptfast.integrations.lightning_shared.plugin import Plugin, ShardedSaves
from ckptfast.tree.registry import register

__all__ = ["CheckpointIO", "ModelParallelStrategy", "load_from_checkpoint"]

register(AttributeDict, name="lightning_fabric.AttributeDict", encode=dict, decode=AttributeDict)


class CheckpointIO(Plugin, plugins.CheckpointIO):
    """For ``Trainer(plugins=[CheckpointIO()])``. The options are those of ``ckptfast.save``."""

    _plugins = plugins


class ModelParallelStrategy(ShardedSaves, strategies.ModelParallelStrategy):
    """Lightning's strategy of that name, in which every rank writes its share of a checkpoint."""

    _ckptfast_plugin = CheckpointIO
