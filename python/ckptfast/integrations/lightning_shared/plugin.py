"""The work of the checkpoint plugin for Lightning's ``Trainer`` and ``Fabric``."""

from __future__ import annotations

import gc
import logging
import os
import re
import sys
import threading
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ckptfast.arguments import flag
from ckptfast.catalog.folder import remove_checkpoint
from ckptfast.errors import UnsupportedTypeError
from ckptfast.pipeline.inflight import run_in_background, wait_for_saves
from ckptfast.pipeline.writer import Compression
from ckptfast.reading.load import load
from ckptfast.saving.background import start_save
from ckptfast.saving.job import SaveOptions
from ckptfast.saving.save import save_to
from ckptfast.storage import locate
from ckptfast.storage.base import Location
from ckptfast.waiting import TIMEOUT

logger = logging.getLogger("ckptfast")


class Plugin:
    """The methods of ``CheckpointIO``, for either package."""

    _plugins: Any
    _strategies: Any
    """Those modules of the package."""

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
        self._strategy_is_checked = False
        self._options = SaveOptions(
            compression=compression, allow_pickle=allow_pickle, timeout=timeout
        )
        self._storage_options = storage_options
        self._committed: threading.Event | None = None  # Of the last save, if there was one.

    def __getstate__(self) -> dict[str, Any]:
        """Spawned processes get a copy of the trainer, with no save in flight."""
        return vars(self) | {"_committed": None}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        self._check_strategy()
        self.wait()
        target = self._locate(path, storage_options)
        committed = self._committed = threading.Event()
        if self._asynchronous and not _is_needed_at_once(checkpoint, target):
            start_save(checkpoint, target, self._options, after=lambda _: committed.set())
        else:
            save_to(checkpoint, target, self._options)
            committed.set()

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        map_location: Any = None,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = load(
            path,
            "cpu" if map_location is None else map_location,
            allow_pickle=self._allows_pickle(weights_only),
            timeout=self._options.timeout,
            storage_options=self._storage_options,
        )
        return checkpoint

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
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
            timeout=self._options.timeout,
            storage_options=storage_options or self._storage_options,
        )

    def _allows_pickle(self, weights_only: bool | None) -> bool:
        return not flag("weights_only", weights_only, default=not self._options.allow_pickle)

    def _check_strategy(self) -> None:
        """Refuse a strategy that saves through this plugin but loads around it.

        Lightning does not tell a plugin which strategy it serves. So at the first save, this looks
        for a live one whose ``checkpoint_io`` is this plugin.
        """
        if self._strategy_is_checked or not _world_size():
            return
        kinds = self._strategies.FSDPStrategy, self._strategies.ModelParallelStrategy
        for strategy in (each for each in gc.get_objects() if issubclass(type(each), kinds)):
            plugin = strategy.checkpoint_io
            plugin = getattr(plugin, "checkpoint_io", plugin)  # AsyncCheckpointIO wraps one.
            if plugin is self and not hasattr(strategy, "_ckptfast_plugin"):
                remedy = f"Use the ModelParallelStrategy of {type(self).__module__}"
                raise UnsupportedTypeError(
                    f"{type(strategy).__name__} loads checkpoints without asking the CheckpointIO "
                    "plugin, so it could not resume from ckptfast's. "
                    f"{'Remove the plugin' if isinstance(strategy, kinds[0]) else remedy}."
                )
        self._strategy_is_checked = True


def _world_size() -> int:
    """The number of ranks, or 0 if there is no process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _is_needed_at_once(checkpoint: dict[str, Any], target: Location) -> bool:
    """Whether Lightning may look for the file as soon as the save returns.

    Other ranks take it as written after Lightning's barrier, and an "hpc" save is followed by a
    request to SLURM to requeue the job. ``ModelCheckpoint`` takes a name for free if no file has
    it, so a new file is needed at once unless its name shows that no later save can want it.
    """
    if _world_size() > 1 or target.name.startswith("hpc_ckpt_"):
        return True
    if "global_step" not in checkpoint or target.kind() is not None:
        return False
    named = re.findall(r"(?<![a-z])(step|epoch)=\d", target.name)
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
    return not ("step" in named or ("epoch" in named and progress.get("is_last_batch")))
