"""Save and load strategies for Megatron Core's ``dist_checkpointing``.

Tensors and objects go into one collective checkpoint, under Megatron's keys. The few files that
Megatron reads without its strategy are stored in it too, and are put beside it after the commit.
"""

from __future__ import annotations

import atexit
import contextvars
import dataclasses
import functools
import json
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.core import CONFIG_FNAME, CheckpointingConfig
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies.torch import (
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
)
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from ckptfast.arguments import flag
from ckptfast.errors import (
    CheckpointError,
    CorruptCheckpointError,
    StateMismatchError,
    UnsupportedFormatError,
)
from ckptfast.format import walk
from ckptfast.format.boxes import intersect, relative
from ckptfast.format.nodes import Node
from ckptfast.integrations.dcp import Item, read_value
from ckptfast.markers import Sharded
from ckptfast.pipeline.staging import cut
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.operation import Operation
from ckptfast.reading.checkpoint import Checkpoint, Request
from ckptfast.reading.fill import dtype_of
from ckptfast.reading.load import load
from ckptfast.reading.megatron_folders import (
    COMMON_SUFFIX,
    MARK,
    METADATA_NAME,
    STATE_NAMES,
    last_read,
    note_read,
    state_in,
)
from ckptfast.reading.opening import with_checkpoint
from ckptfast.records import SaveResult
from ckptfast.runs.step_folder import remove_checkpoint
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.saving.background import PendingSave, start_save
from ckptfast.saving.request import Destination, SaveOptions, SaveRequest
from ckptfast.saving.save import save_now
from ckptfast.storage import locate
from ckptfast.storage.base import Location

__all__ = ["AsyncSave", "LoadStrategy", "SaveStrategy", "repair"]

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_COMMON = "common_state/shard_0_1"
_DECOY = "Read these tensors with ckptfast's LoadStrategy, or with ckptfast.load"
_OLD_COMMON_NAME = "common.pt"
_RESHARDING = (
    'To change the tensor or pipeline size, save the optimizer as "fully_reshardable", or load '
    "without it."
)

_unfinished: dict[PendingSave, Callable[[SaveResult], None] | None] = {}
"""The background save that nothing has waited for, and what must still follow its commit."""


@atexit.register
def _finish() -> None:
    """Wait for the last background save, and switch its folder to it."""
    while _unfinished:
        pending, publish = _unfinished.popitem()
        result = pending.result()
        if publish:
            publish(result)


class AsyncSave:
    """What ``dist_checkpointing.save(..., async_sharded_save=True)`` returns. It is under way."""

    def __init__(self, pending: PendingSave, timeout: float) -> None:
        self._pending, self._timeout = pending, timeout
        self.finalize_fns: list[Callable[[], object]] = []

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
            if self._pending in _unfinished:
                _finish()
            self._pending.result()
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
        _unfinished[pending] = publish if replaces else None
        return AsyncSave(pending, self._timeout)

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
            if _COMMON in objects:
                _refuse_old_folder(target.parent)
                config = CheckpointingConfig(self.backend, self.version)
                files = _common_files(objects.pop(_COMMON), target.name + COMMON_SUFFIX)
                files[CONFIG_FNAME] = json.dumps(dataclasses.asdict(config)).encode()
            state = {"tensors": _shards(entries), "objects": objects, "files": files}
        request = SaveRequest(operation, [Destination(target)], self._options)
        return state, request, lambda _: _publish(target, files) if files else None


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
        boxes.setdefault(key, []).append((_as_box(data, entry), entry.global_offset))
    shards = {}
    for key, own in boxes.items():
        try:
            shards[key] = Sharded.from_boxes(own, shapes[key])
        except ValueError as error:
            raise ValueError(f"Cannot save {key!r}: {error}") from None
    return shards


def _as_box(data: torch.Tensor, entry: Any) -> torch.Tensor:
    """Return a view with the leading dimensions, such as the layer's, that the whole tensor has."""
    return data.detach()[(None,) * entry.prepend_axis_num]


class _CommonWriter(FileSystemWriter):
    """Lists ``_DECOY`` without its data, or ``load_plain_tensors`` would succeed with none."""

    def __init__(self, folder: str, name: str) -> None:
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self._name = name

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        kept = [result for result in results[0] if result.index.fqn != _DECOY]
        for result in kept:
            result.storage_data.relative_path = self._name
        super().finish(metadata, [kept])


class _SaveId:
    """Stored after the common state. Megatron unpickles and drops it, which notes the id."""

    def __reduce__(self) -> tuple[Any, ...]:
        return note_read, (uuid.uuid4().hex,)


def _common_files(common: Any, name: str) -> dict[str, bytes]:
    """Return the file of this name that holds the common state, and then its ``.metadata``."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Said of ``no_dist``.
        state_dict_saver.save(
            {_COMMON: [common, _SaveId()], MARK: [None], _DECOY: torch.zeros(1, device="cpu")},
            storage_writer=_CommonWriter(scratch, name),
            planner=DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            no_dist=True,
        )
        [data] = Path(scratch).glob("*" + COMMON_SUFFIX)
        return {name: data.read_bytes(), METADATA_NAME: Path(scratch, METADATA_NAME).read_bytes()}


def _publish(state: Location, files: dict[str, bytes]) -> None:
    """Put Megatron's files beside a checkpoint durably, and delete the one that it replaces."""
    folder = state.parent
    for name, data in files.items():
        if Path(name).name != name:
            raise CorruptCheckpointError(f"{folder} names a file outside itself, {name!r}.")
        (folder / name).publish(data)
    for name in {*STATE_NAMES} - {state.name}:
        if (folder / name).kind():
            remove_checkpoint(folder / name)
        (folder / (name + COMMON_SUFFIX)).remove()


def repair(folder: PathLike) -> None:
    """Write Megatron's own files in a folder again, from their copies in its checkpoint."""
    place = locate(folder)
    states = [state_in(place), *(place / name for name in STATE_NAMES)]
    state = next((each for each in states if each and each.kind()), place / STATE_NAMES[0])
    _publish(state, load(str(state), select="files")["files"])


class LoadStrategy(TorchDistLoadShardedStrategy):  # type: ignore[misc]
    """For ``dist_checkpointing.load(state, folder, LoadStrategy())``.

    Megatron's own code loads the folders that it wrote. The options are those of ``ckptfast.load``.
    """

    def __init__(self, *, allow_pickle: bool = False, timeout: float = TIMEOUT) -> None:
        super().__init__()
        self._allow_pickle = flag("allow_pickle", allow_pickle)
        self._timeout = check_timeout(timeout)

    @property
    def cache_metadata(self) -> bool:
        """Always false. Megatron asks just before it reads the common state, so a load begins."""
        last_read.set("")  # A folder in Megatron's own format has no id.
        return False

    @cache_metadata.setter
    def cache_metadata(self, _: bool) -> None:
        pass

    def load(self, sharded_state_dict: Any, checkpoint_dir: PathLike) -> Any:
        read, stock_load = last_read.get(), super().load

        def fill(saved: _Saved) -> Any:
            if read is not None and not saved.has_id(read):
                raise _replaced(checkpoint_dir)
            return saved.fill(sharded_state_dict)

        def stock() -> Any:
            if read:
                raise _replaced(checkpoint_dir)
            return stock_load(sharded_state_dict, checkpoint_dir)

        return self._use(checkpoint_dir, fill, stock)

    def load_tensors_metadata(self, checkpoint_dir: PathLike, metadata: Any = None) -> Any:
        stock = functools.partial(super().load_tensors_metadata, checkpoint_dir, metadata)
        return self._use(checkpoint_dir, _Saved.describe_tensors, stock)

    def load_sharded_metadata(self, checkpoint_dir: PathLike) -> Any:
        stock = functools.partial(super().load_sharded_metadata, checkpoint_dir)
        return self._use(checkpoint_dir, _Saved.describe, stock)

    def _use(self, path: PathLike, use: Callable[[_Saved], T], stock: Callable[[], T]) -> T:
        """Call ``use`` on the checkpoint in a folder, or ``stock`` if Megatron wrote the folder."""
        folder = locate(path, timeout=self._timeout)
        if (state := state_in(folder)) is None:
            return contextvars.copy_context().run(stock)  # It asks for ``cache_metadata`` too.

        def parse(checkpoint: Checkpoint) -> T:
            with checkpoint.parsing():
                saved = _Saved(checkpoint, Meter(self._timeout), self._allow_pickle)
                try:
                    saved.check_files(folder)
                except CheckpointError:
                    if state_in(folder) != state:
                        raise _replaced(path) from None
                    raise
                return use(saved)

        return with_checkpoint(state, parse, timeout=self._timeout)


def _replaced(folder: PathLike) -> CheckpointError:
    return CheckpointError(f"Another job saved over {folder} during this load. Load it again.")


class _Saved:
    """The tensors, objects and files of an open checkpoint, by Megatron's keys."""

    def __init__(self, checkpoint: Checkpoint, meter: Meter, allow_pickle: bool) -> None:
        self._checkpoint, self._meter, self._allow_pickle = checkpoint, meter, allow_pickle
        self._nodes: dict[str, dict[Any, Node]] = {
            part: dict(walk.children(walk.find(checkpoint.tree, (part,))))
            for part in ("tensors", "objects", "files")
        }

    def _node(self, part: str, key: str) -> Node:
        if key not in self._nodes[part]:
            remedy = 'Leave out what it lacks with strict="log_unexpected".'
            if "optimizer.distributed.dp_group_idx_" in key:
                remedy = _RESHARDING
            raise self._mismatch(
                f"has no {key!r}. Build the model and the optimizer as they were saved. {remedy}"
            )
        return self._nodes[part][key]

    def _value(self, part: str, key: str) -> Any:
        item = Item((part, key), self._node(part, key))
        return read_value(self._checkpoint, item, self._meter, self._allow_pickle)

    def _mismatch(self, problem: str) -> StateMismatchError:
        name = self._checkpoint.name
        return StateMismatchError(f"{name} {problem}")._about(name)

    def check_files(self, folder: Location) -> None:
        """Raise unless the common state in the folder is that of this very save."""
        for name in self._nodes["files"].keys() - {CONFIG_FNAME}:
            if (folder / name).read_bytes() != self._value("files", name):
                raise CorruptCheckpointError(
                    f"{folder / name} is damaged. ckptfast.integrations.megatron.repair"
                    f"({str(folder)!r}) writes it again."
                )

    def has_id(self, save_id: str) -> bool:
        """Return whether this save's common state has that id."""
        files = (self._value("files", name) for name in self._nodes["files"])
        return bool(save_id) and any(save_id.encode() in data for data in files)

    def describe_tensors(self) -> dict[str, Any]:
        """Return a ``ShardedTensor`` without data for the whole of each tensor."""
        described = {}
        for key, node in self._nodes["tensors"].items():
            entry = self._checkpoint.tensors[node[0]]
            like = torch.empty(entry.shape, dtype=dtype_of(self._checkpoint, entry), device="meta")
            described[key] = ShardedTensor.from_rank_offsets(key, like).without_data()
        return described

    def describe(self) -> dict[str, Any]:
        """Return the same, and a ``ShardedObject`` without data for each object."""
        objects = {key: ShardedObject.empty_from_unique_key(key) for key in self._nodes["objects"]}
        return objects | self.describe_tensors()

    def fill(self, sharded: Any) -> Any:
        """Return the state dict with its values. A mismatch is raised before any tensor changes."""
        requests: list[Request] = []
        padded: list[torch.Tensor] = []

        def plan(entry: Any) -> Any:
            if isinstance(entry, ShardedObject):
                return self._value("objects", entry.unique_key)
            number = self._node("tensors", entry.key)[0]
            shape, wanted = self._checkpoint.tensors[number].shape, tuple(entry.global_shape)
            if shape != wanted and not (entry.allow_shape_mismatch and len(shape) == len(wanted)):
                raise self._mismatch(
                    f"has {entry.key!r} in the shape {shape}, not {wanted}. Build the model as it "
                    f"was. {_RESHARDING}"
                )
            if entry.data is None:
                entry.init_data("cpu")
            into, at = _as_box(entry.data, entry), tuple(entry.global_offset)
            box = intersect((at, tuple(into.shape)), ((0,) * len(shape), shape))
            if box is None or box[1] != into.shape:  # A vocabulary that is padded further now.
                padded.append(into)
            if box is not None:
                requests.append(Request(number, cut(into, relative(box, at)), box[0]))
            return entry.data.detach()

        loaded = dict_list_map_outplace(plan, sharded)
        for tensor in padded:
            tensor.zero_()
        try:
            self._checkpoint.read(requests, self._meter)
        finally:
            torch.autograd.graph.increment_version([request.into for request in requests])
        return loaded
