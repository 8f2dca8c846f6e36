"""The checkpoint plugin and the ``ModelParallelStrategy`` methods, for either Lightning package."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from ckptfast.arguments import flag
from ckptfast.errors import CheckpointError, UnsupportedTypeError, logger
from ckptfast.format import walk
from ckptfast.integrations.lightning_shared import compat
from ckptfast.integrations.lightning_shared.loading import load_values
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.operation import Operation
from ckptfast.reading.opening import with_checkpoint
from ckptfast.restoring.restore import restore
from ckptfast.runs.step_folder import remove_checkpoint
from ckptfast.runtime.background import run_in_background, wait_for_saves
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.saving.background import start_save
from ckptfast.saving.request import (
    Destination,
    SaveOptions,
    SaveRequest,
)
from ckptfast.saving.save import save_now
from ckptfast.storage import locate
from ckptfast.storage.base import Location

_SHARDED = ("state_dict", "optimizer_states")


class Plugin:
    """The methods of ``CheckpointIO``, for either package."""

    _plugins: Any
    """That module of the package."""

    def __init__(
        self,
        *,
        asynchronous: bool = False,
        compression: Compression = "auto",
        allow_pickle: bool = False,
        timeout: float = TIMEOUT,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._asynchronous = flag("asynchronous", asynchronous)
        self._options = SaveOptions(compression=compression, allow_pickle=allow_pickle)
        self._timeout = check_timeout(timeout)
        self._storage_options = storage_options
        self._committed: threading.Event | None = None  # Of the last save, if there was one.

    def __getstate__(self) -> dict[str, Any]:
        """Spawned processes get a copy of the trainer, with no save in flight."""
        return vars(self) | {"_committed": None}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """Wait for the last save, and write this one, in the background if asked and safe."""
        self.wait()
        target = self._locate(path, storage_options)
        committed = self._committed = threading.Event()
        operation = Operation(None, self._timeout)
        if compat.is_read_by_torch_load(checkpoint, path):
            self._plugins.TorchCheckpointIO().save_checkpoint(checkpoint, path, storage_options)
            committed.set()
        elif self._asynchronous and not _is_needed_at_once(checkpoint, os.fspath(path), target):
            start = partial(start_save, checkpoint, after=lambda _: committed.set())
            self._save(start, target, operation)
        else:
            self._save(partial(save_now, checkpoint), target, operation)
            committed.set()

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        map_location: Any = None,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Load a checkpoint of any format, on the CPU unless ``map_location`` is given."""
        return load_values(
            path,
            "cpu" if map_location is None else map_location,
            allow_pickle=self._allows_pickle(weights_only),
            timeout=self._timeout,
            storage_options=self._storage_options,
        )

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Delete a checkpoint once the last save has committed. Keep it if that save failed."""
        target, committed = self._locate(path), self._committed

        def remove() -> None:
            if committed is not None and not committed.is_set():
                logger.warning("Keeping %s, because the save that was to replace it failed", target)
                return
            remove_checkpoint(target)
            if target.kind() == "folder":  # Such as DeepSpeed's. It goes as without the plugin.
                self._plugins.TorchCheckpointIO().remove_checkpoint(os.fspath(path))

        if committed is None or committed.is_set():
            remove()
        else:
            run_in_background(remove)

    def wait(self) -> None:
        """Wait for the save and the deletions in flight, and raise if one failed."""
        wait_for_saves()

    def teardown(self) -> None:
        """Wait for the save in flight.

        Its failure is only logged if another error is being raised.
        """
        ending_with_error = sys.exc_info()[1] is not None
        try:
            self.wait()
        except Exception as error:
            if not ending_with_error:
                raise
            logger.error("The last checkpoint also failed: %s", error)

    def _locate(self, path: str | os.PathLike[str], storage_options: Any = None) -> Location:
        return locate(
            path,
            timeout=self._timeout,
            storage_options=storage_options or self._storage_options,
        )

    def _allows_pickle(self, weights_only: bool | None) -> bool:
        """Return whether a load may unpickle, by ``weights_only`` or else ``allow_pickle``."""
        return not flag("weights_only", weights_only, default=not self._options.allow_pickle)

    def _save(
        self, save: Callable[[SaveRequest], object], target: Location, operation: Operation
    ) -> None:
        """Call ``save``, which pickles as Lightning does only if some value needs that."""
        request = partial(SaveRequest, operation, [Destination(target, replace_link=True)])
        try:
            save(request(self._options))
        except UnsupportedTypeError:  # It is raised on all ranks, before anything is written.
            save(request(dataclasses.replace(self._options, allow_pickle=True)))


def _is_needed_at_once(checkpoint: dict[str, Any], path: str, target: Location) -> bool:
    """Return whether Lightning may look for the file as soon as the save returns.

    Other ranks take it as written after Lightning's barrier, and an "hpc" save is followed by a
    request to SLURM to requeue the job. ``ModelCheckpoint`` takes a name for free if no file has
    it, so a new file is needed at once unless no later save and no other callback can want it.
    With ``save_last="link"``, it also makes a link to the file, in a folder that must exist.
    """
    if compat.world_size() > 1 or target.name.startswith("hpc_ckpt_"):
        return True
    if compat.TRAINER_KEY not in checkpoint or target.kind() is not None:
        return False
    # A save of the weights alone does not show which callbacks there are.
    if "callbacks" not in checkpoint or target.parent.kind() is None:
        return True
    savers = [
        state
        for state in checkpoint["callbacks"].values()
        if isinstance(state, dict)
        and "best_model_path" in state
        and path.startswith(os.path.join(state.get("dirpath") or "", ""))
    ]
    if len(savers) > 1 or any(os.path.islink(s.get("last_model_path", "")) for s in savers):
        return True
    named = re.findall(r"(?<![a-z])(step|epoch)=\d", target.name)
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
    return not ("step" in named or ("epoch" in named and progress.get("is_last_batch")))


class ShardedSaves:
    """The methods of ``ModelParallelStrategy``, for either package.

    Its options are those of the trainer's ``CheckpointIO`` plugin, which is ckptfast's by default.
    """

    _ckptfast_plugin: ClassVar[type[Plugin]]
    _returned_state: dict[str, Any] | None = None

    def _plugin(self: Any) -> Plugin:
        """Return the strategy's ckptfast plugin, installing one in place of Lightning's default."""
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
        """Install the plugin and refuse unsupported settings, before Lightning's own setup."""
        self._plugin()
        if not compat.saves_shards(self):
            raise UnsupportedTypeError(
                "ckptfast's ModelParallelStrategy does not support save_distributed_checkpoint="
                "False. Its checkpoints open on one process too, and `ckptfast convert` makes one "
                "file of them."
            )
        super().setup_environment()  # type: ignore[misc]

    def lightning_module_state_dict(self: Any) -> dict[str, Any]:
        """Return the sharded weights themselves, where Lightning copies them to the CPU."""
        state: dict[str, Any] = get_model_state_dict(self.model)
        self._returned_state = dict(state)
        return state

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Return the sharded optimizer state itself, where Lightning copies it to the CPU."""
        state: dict[str, Any] = optimizer.state_dict()
        return state

    def save_checkpoint(
        self: Any,
        checkpoint: dict[str, Any],
        filepath: str | os.PathLike[str],
        storage_options: Any = None,
    ) -> None:
        """Write one collective checkpoint. Every rank calls it, and writes its own shards."""
        plugin = self._plugin()
        target = plugin._locate(self.broadcast(filepath), storage_options)
        # As in Lightning, all that is not sharded is rank 0's.
        state = {k: v for k, v in checkpoint.items() if self.is_global_zero or k in _SHARDED}
        returned, self._returned_state = self._returned_state, None
        if _same_tensors(state.get("state_dict"), returned):  # No hook has changed it.
            state["state_dict"] = self.model  # The module tells weights from buffers.
        operation, backup = Operation(dist.group.WORLD, plugin._timeout), None
        with operation.failing_together("save"):
            if self.is_global_zero:
                backup = _rename_to_backup(target)
        try:
            plugin._save(lambda request: save_now(state, request), target, operation)
        except CheckpointError:
            if backup is not None and target.kind() is None:
                os.rename(backup, str(target))
            raise
        if backup is not None:
            plugin.remove_checkpoint(backup)

    def load_checkpoint(
        self: Any, checkpoint_path: str | os.PathLike[str], weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Restore the model and optimizers in place, and return the checkpoint's other values.

        A checkpoint that ckptfast did not write is left to Lightning.
        """
        plugin = self._plugin()
        place, timeout = plugin._locate(self.broadcast(checkpoint_path)), plugin._timeout
        keys = None
        if not _is_lightning_folder(place):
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


def _is_lightning_folder(place: Location) -> bool:
    """Return whether a path holds a sharded checkpoint of one of Lightning's own strategies."""
    return place.kind() == "folder" and (place / compat.SHARDED_METADATA_NAME).kind() == "file"


def _same_tensors(now: Any, before: dict[str, Any] | None) -> bool:
    """Return whether two state dicts have the same keys, with the very same objects."""
    return (
        before is not None
        and isinstance(now, dict)
        and now.keys() == before.keys()
        and all(now[key] is value for key, value in before.items())
    )


def _rename_to_backup(target: Location) -> str | None:
    """Rename what a collective save would refuse or write through, and return its new path.

    That is one of Lightning's own, or a single file, as after a run has changed its strategy, or
    the link that ``save_last="link"`` has left.
    """
    if not os.path.lexists(path := str(target)):
        return None
    if not (target.is_link() or target.kind() == "file" or _is_lightning_folder(target)):
        return None
    os.rename(path, backup := f"{path}.replaced")
    return backup
