"""Collective saves and restores for Lightning's ``ModelParallelStrategy``."""

from __future__ import annotations

import os
from typing import Any, ClassVar

import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from ckptfast.errors import CheckpointError, UnsupportedTypeError
from ckptfast.format import walk
from ckptfast.integrations.lightning_shared import compat
from ckptfast.integrations.lightning_shared.loading import load_values
from ckptfast.integrations.lightning_shared.plugin import Plugin
from ckptfast.ranks.operation import Operation
from ckptfast.reading.opening import with_checkpoint
from ckptfast.restoring.restore import restore
from ckptfast.saving.save import save_now
from ckptfast.storage.base import Location

_SHARDED = ("state_dict", "optimizer_states")


class ShardedSaves:
    """The methods of ``ModelParallelStrategy``, for either package.

    Its options are those of the trainer's ``CheckpointIO`` plugin, which is ckptfast's by default.
    """

    _ckptfast_plugin: ClassVar[type[Plugin]]
    _handed_out: dict[str, Any] | None = None

    def _plugin(self: Any) -> Plugin:
        if type(self.checkpoint_io) is self._ckptfast_plugin._plugins.TorchCheckpointIO:
            self.checkpoint_io = self._ckptfast_plugin()  # In place of Lightning's default.
        plugin = self.checkpoint_io
        if not isinstance(plugin, Plugin):
            raise UnsupportedTypeError(
                f"ckptfast's ModelParallelStrategy cannot save through {type(plugin).__name__}. "
                "Remove that plugin, or use ckptfast's CheckpointIO."
            )
        return plugin

    def setup_environment(self: Any) -> None:
        self._plugin()
        if not compat.saves_shards(self):
            raise UnsupportedTypeError(
                "ckptfast's ModelParallelStrategy does not support save_distributed_checkpoint="
                "False. Its checkpoints open on one process too, and `ckptfast convert` makes one "
                "file of them."
            )
        super().setup_environment()  # type: ignore[misc]

    def lightning_module_state_dict(self: Any) -> dict[str, Any]:
        """Unlike Lightning's, it makes no copy on the CPU. Neither does ``optimizer_state``."""
        state: dict[str, Any] = get_model_state_dict(self.model)
        self._handed_out = dict(state)
        return state

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        state: dict[str, Any] = optimizer.state_dict()
        return state

    def save_checkpoint(
        self: Any,
        checkpoint: dict[str, Any],
        filepath: str | os.PathLike[str],
        storage_options: Any = None,
    ) -> None:
        plugin = self._plugin()
        target = plugin._locate(self.broadcast(filepath), storage_options)
        # As in Lightning, all that is not sharded is rank 0's.
        state = {k: v for k, v in checkpoint.items() if self.is_global_zero or k in _SHARDED}
        handed_out, self._handed_out = self._handed_out, None
        if _same_tensors(state.get("state_dict"), handed_out):  # No hook has changed it.
            state["state_dict"] = self.model  # The module tells weights from buffers.
        operation, aside = Operation(dist.group.WORLD, plugin._timeout), None
        with operation.failing_together("save"):
            if self.is_global_zero:
                aside = _move_aside(target)
        try:
            plugin._save(lambda request: save_now(state, request), target, operation)
        except CheckpointError:
            if aside is not None and target.kind() is None:
                os.rename(aside, str(target))
            raise
        if aside is not None:
            plugin.remove_checkpoint(aside)

    def load_checkpoint(
        self: Any, checkpoint_path: str | os.PathLike[str], weights_only: bool | None = None
    ) -> dict[str, Any]:
        plugin = self._plugin()
        place, timeout = plugin._locate(self.broadcast(checkpoint_path)), plugin._timeout
        keys = None
        if not _is_lightnings_folder(place):
            keys = with_checkpoint(
                place,
                lambda stored: stored.format == "ckptfast" and dict(walk.children(stored.tree)),
                timeout=timeout,
            )
        if not keys:
            stock: dict[str, Any] = super().load_checkpoint(checkpoint_path, weights_only)  # type: ignore[misc]
            return stock
        allow_pickle = plugin._allows_pickle(weights_only)
        options: dict[str, Any] = {"allow_pickle": allow_pickle, "timeout": timeout}
        targets = {"state_dict": self.model}
        if self.optimizers and "optimizer_states" in keys:
            targets["optimizer_states"] = list(self.optimizers)
        strict = self.lightning_module.strict_loading
        restore(targets, place, strict=strict, group=dist.group.WORLD, **options)
        sharded = [(key,) for key in _SHARDED if key in keys]
        return load_values(place, "cpu", exclude=sharded, **options)


def _is_lightnings_folder(place: Location) -> bool:
    """Whether it is a sharded checkpoint as Lightning's own strategies write one."""
    return place.kind() == "folder" and (place / compat.SHARDED_METADATA_NAME).kind() == "file"


def _same_tensors(now: Any, before: dict[str, Any] | None) -> bool:
    return (
        before is not None
        and isinstance(now, dict)
        and now.keys() == before.keys()
        and all(now[key] is value for key, value in before.items())
    )


def _move_aside(target: Location) -> str | None:
    """Clear the path of a checkpoint that a collective save would refuse, or write through.

    That is one of Lightning's own, or a single file, as after a run has changed its strategy, or
    the link that ``save_last="link"`` has left.
    """
    if not os.path.lexists(path := str(target)):
        return None
    if not (target.is_link() or target.kind() == "file" or _is_lightnings_folder(target)):
        return None
    os.rename(path, aside := f"{path}.replaced")
    return aside
