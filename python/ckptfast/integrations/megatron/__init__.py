"""Save and load strategies for Megatron Core's ``dist_checkpointing``.

Tensors and objects go into one collective checkpoint, under Megatron's keys. The few files that
Megatron reads without its strategy are stored in it too, and are put beside it after the commit.
"""

from ckptfast.integrations.megatron.files import note_read, repair
from ckptfast.integrations.megatron.loading import LoadStrategy
from ckptfast.integrations.megatron.saving import AsyncSave, SaveStrategy

__all__ = ["AsyncSave", "LoadStrategy", "SaveStrategy", "note_read", "repair"]

note_read.__module__ = __name__  # Stored folders name it so, wherever it is defined.
