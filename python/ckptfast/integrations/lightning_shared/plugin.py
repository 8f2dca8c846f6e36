"""The work of the checkpoint plugin for Lightning's ``Trainer`` and ``Fabric``."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ckptfast.arguments import flag
from ckptfast.errors import UnsupportedTypeError, logger
from ckptfast.integrations.lightning_shared.loading import load_values
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.operation import Operation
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

_TRAINERS_KEY = "pytorch-lightning_version"
"""Every checkpoint of a ``Trainer`` has this key, and one of ``Fabric`` does not."""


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
        self.wait()
        target = self._locate(path, storage_options)
        committed = self._committed = threading.Event()
        operation = Operation(None, self._timeout)
        if _is_gathered(checkpoint, path):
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
        return load_values(
            path,
            "cpu" if map_location is None else map_location,
            allow_pickle=self._allows_pickle(weights_only),
            timeout=self._timeout,
            storage_options=self._storage_options,
        )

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
            timeout=self._timeout,
            storage_options=storage_options or self._storage_options,
        )

    def _allows_pickle(self, weights_only: bool | None) -> bool:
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


def _world_size() -> int:
    """The number of ranks, or 0 if there is no process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _is_gathered(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> bool:
    """Whether ``FSDPStrategy`` or Lightning's ``ModelParallelStrategy`` is saving a whole model.

    They save through the plugin but load with torch, and Lightning does not tell a plugin which
    strategy it serves. Unlike the others, they turn the path into a ``Path``, and their weights
    lack the ``_metadata`` of a module's ``state_dict()`` or have FSDP's wrappers in it.
    """
    if not (_world_size() and isinstance(path, Path) and _TRAINERS_KEY in checkpoint):
        return False
    modules = getattr(checkpoint.get("state_dict"), "_metadata", None)
    return modules is None or any("_fsdp_wrapped_module" in name for name in modules)


def _is_needed_at_once(checkpoint: dict[str, Any], path: str, target: Location) -> bool:
    """Whether Lightning may look for the file as soon as the save returns.

    Other ranks take it as written after Lightning's barrier, and an "hpc" save is followed by a
    request to SLURM to requeue the job. ``ModelCheckpoint`` takes a name for free if no file has
    it, so a new file is needed at once unless no later save and no other callback can want it.
    With ``save_last="link"``, it also makes a link to the file, in a folder that must exist.
    """
    if _world_size() > 1 or target.name.startswith("hpc_ckpt_"):
        return True
    if _TRAINERS_KEY not in checkpoint or target.kind() is not None:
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
