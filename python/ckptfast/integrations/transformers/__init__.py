"""Checkpoints for the Transformers ``Trainer``, and model folders for sharded models."""

from ckptfast.integrations.transformers.export import save_pretrained
from ckptfast.integrations.transformers.loading import load_pretrained
from ckptfast.integrations.transformers.trainer import TrainerMixin, TrainerOptions

__all__ = ["TrainerMixin", "TrainerOptions", "load_pretrained", "save_pretrained"]
