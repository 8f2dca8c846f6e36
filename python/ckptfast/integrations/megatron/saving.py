"""The save strategy for Megatron Core, and its background saves."""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.core import CONFIG_FNAME, CheckpointingConfig
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies.torch import (
    TorchDistSaveShardedStrategy,
)

from ckptfast.arguments import flag
from ckptfast.errors import (
    CheckpointError,
    UnsupportedFormatError,
)
from ckptfast.integrations.megatron.files import COMMON, common_files, switch_to
from ckptfast.markers import Sharded
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.operation import Operation
from ckptfast.reading.megatron_folders import (
    COMMON_SUFFIX,
    STATE_NAMES,
    state_in,
)
from ckptfast.records import SaveResult
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.saving.background import PendingSave, start_save
from ckptfast.saving.request import Destination, SaveOptions, SaveRequest
from ckptfast.saving.save import save_now
from ckptfast.storage import locate
from ckptfast.storage.base import Location

PathLike = str | os.PathLike[str]

_OLD_COMMON_NAME = "common.pt"

_unfinished: dict[AsyncSave, Callable[[SaveResult], None] | None] = {}
"""The background save that nothing has waited for, and what must still follow its commit."""


@atexit.register
def _finish() -> None:
    """Wait for the last background save, and switch its folder to it."""
    for request, publish in list(_unfinished.items()):
        try:
            result = request._pending.result()
            if publish:
                publish(result)
        except Exception as error:  # After Ctrl-C, it stays unfinished.
            request._failure = error
        del _unfinished[request]
        request._raise_failure()


class AsyncSave:
    """What ``dist_checkpointing.save(..., async_sharded_save=True)`` returns. It is under way."""

    def __init__(self, pending: PendingSave, timeout: float) -> None:
        self._pending, self._timeout = pending, timeout
        self._failure: Exception | None = None
        self.finalize_fns: list[Callable[[], object]] = []

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def add_finalize_fn(self, fn: Callable[[], object]) -> None:
        """Have ``finalize`` call this function, if the save succeeds."""
        self.finalize_fns.append(fn)

    def finalize(self, blocking: bool = True) -> bool:
        """On all ranks: wait for the save, raise its failure, and run the finalize functions.

        Unless ``blocking``, it returns false instead while any rank is still writing.
        """
        if not flag("blocking", blocking):
            with Operation(dist.group.WORLD, self._timeout).meet("finalize") as comm:
                if comm.any(not self._pending.done()):
                    return False
        with Operation(dist.group.WORLD, self._timeout).meet("finalize") as comm:
            comm.barrier()  # A rank may still be loading what this save replaces.
            if self in _unfinished:
                _finish()
            self._raise_failure()
            comm.barrier()  # Rank 0 alone knows whether it could put Megatron's files in place.
        while self.finalize_fns:
            self.finalize_fns.pop(0)()
        return True


class SaveStrategy(TorchDistSaveShardedStrategy):  # type: ignore[misc]
    """For ``dist_checkpointing.save(state, folder, SaveStrategy())``.

    The options are those of ``ckptfast.save``.
    """

    def __init__(
        self,
        *,
        compression: Compression = "auto",
        allow_pickle: bool = False,
        timeout: float = TIMEOUT,
    ) -> None:
        super().__init__()
        self._options = SaveOptions(compression=compression, allow_pickle=allow_pickle)
        self._timeout = check_timeout(timeout)

    def save(self, sharded_state_dict: Any, checkpoint_dir: PathLike) -> None:
        target, _ = self._choose(checkpoint_dir)
        state, request, publish = self._prepare(sharded_state_dict, target)
        result = save_now(state, request)
        with Operation(dist.group.WORLD, self._timeout).meet("finalize") as comm:
            publish(result)
            comm.barrier()

    def async_save(self, sharded_state_dict: Any, checkpoint_dir: PathLike) -> AsyncSave:
        target, replaces = self._choose(checkpoint_dir)
        # A refusal is raised here on all ranks, so that none waits in ``finalize`` for another.
        with Operation(dist.group.WORLD, self._timeout).meet("async_save") as comm:
            state, request, publish = self._prepare(sharded_state_dict, target)
            # Megatron reads the common state before the tensors, so a switch on the saving thread
            # could give a load one from each checkpoint.
            pending = start_save(state, request, after=None if replaces else publish)
            try:
                comm.barrier()
            except CheckpointError:
                pending.result()  # Or the next save would raise its failure again.
                raise
        _unfinished[started := AsyncSave(pending, self._timeout)] = publish if replaces else None
        return started

    def _choose(self, path: PathLike) -> tuple[Location, bool]:
        """Finish the last save. Return where this one goes, and whether it replaces another."""
        with Operation(dist.group.WORLD, self._timeout).meet("save") as comm:
            folder = locate(path, timeout=self._timeout)
            comm.barrier()  # A rank may still be loading what the last save replaces.
            _finish()
            first, second = STATE_NAMES
            name = second if comm.rank == 0 and state_in(folder) == folder / first else first
            name, replaces = comm.broadcast([name, bool((folder / CONFIG_FNAME).kind())])
        return folder / name, replaces

    def _prepare(
        self, sharded: Any, target: Location
    ) -> tuple[dict[str, Any], SaveRequest, Callable[[SaveResult], None]]:
        """Return what this rank saves, the request, and what it must do after the commit."""
        operation = Operation(dist.group.WORLD, self._timeout)
        with operation.failing_together("save"):
            entries = [each for each in nested_values(sharded) if is_main_replica(each.replica_id)]
            objects = {e.unique_key: e.data for e in entries if isinstance(e, ShardedObject)}
            files = {}
            if COMMON in objects:
                _refuse_old_folder(target.parent)
                config = CheckpointingConfig(self.backend, self.version)
                files = common_files(objects.pop(COMMON), target.name + COMMON_SUFFIX)
                files[CONFIG_FNAME] = json.dumps(dataclasses.asdict(config)).encode()
            state = {"tensors": _shards(entries), "objects": objects, "files": files}
        request = SaveRequest(operation, [Destination(target)], self._options)
        return state, request, lambda _: switch_to(target, files) if files else None


def _refuse_old_folder(folder: Location) -> None:
    """Raise if the folder has a file that Megatron would prefer to the common state of a save."""
    if (folder / _OLD_COMMON_NAME).kind():
        raise UnsupportedFormatError(
            f"{folder} holds the {_OLD_COMMON_NAME} of an older checkpoint, which Megatron would "
            "load with this one's tensors. Save to another folder, or delete that checkpoint."
        )


def _shards(entries: list[Any]) -> dict[str, Sharded]:
    """Return one ``Sharded`` for each key of the ``ShardedTensor``s among the entries."""
    boxes: dict[str, list[Any]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for entry in entries:
        if not isinstance(entry, ShardedTensor):
            continue
        key, data, shape = entry.key, entry.data, tuple(entry.global_shape)
        if data is None:
            raise ValueError(f"Cannot save {key!r}: its ShardedTensor has no data.")
        if shapes.setdefault(key, shape) != shape:
            raise ValueError(f"Cannot save {key!r}: it has the shapes {shapes[key]} and {shape}.")
        if type(data).dequantize is not torch.Tensor.dequantize:  # As Megatron stores FP8.
            data = data.dequantize()
        boxes.setdefault(key, []).append((as_box(data, entry), entry.global_offset))
    shards = {}
    for key, own in boxes.items():
        try:
            shards[key] = Sharded.from_boxes(own, shapes[key])
        except ValueError as error:
            raise ValueError(f"Cannot save {key!r}: {error}") from None
    return shards


def as_box(data: torch.Tensor, entry: Any) -> torch.Tensor:
    """Return a view with the leading dimensions, such as the layer's, that the whole tensor has."""
    return data.detach()[(None,) * entry.prepend_axis_num]
