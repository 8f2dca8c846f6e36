"""A storage writer and reader for ``torch.distributed.checkpoint`` (DCP).

DCP plans who writes and reads what; the files are an ordinary ckptfast checkpoint, with no pickle.
"""

from __future__ import annotations

import dataclasses
import io
import os
import zipfile
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    SavePlan,
    SavePlanner,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ckptfast.arguments import flag
from ckptfast.errors import CoordinationError, StateMismatchError, UnsupportedTypeError
from ckptfast.integrations.dcp_layout import UNFLATTENED, describe, find_items, place, read_value
from ckptfast.markers import Sharded
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.group_state import default_group
from ckptfast.ranks.operation import Operation
from ckptfast.reading.checkpoint import Checkpoint, Request
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.saving.request import (
    Destination,
    SaveOptions,
    SaveRequest,
)
from ckptfast.saving.save import save_now
from ckptfast.storage import locate
from ckptfast.storage.base import Location

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["StorageReader", "StorageWriter"]

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_MARK_NAME = ".metadata"
# DCP's own reader unpickles this file. The leading "c" makes its error quote the rest of the line.
_MARK = b"cThis is a ckptfast checkpoint, so load it with ckptfast's StorageReader\n-\n"


def _finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


class _AtPath:
    _path: PathLike

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)


class StorageWriter(_AtPath, storage.StorageWriter):
    """For ``dcp.save(state, storage_writer=StorageWriter(path))`` and ``dcp.async_save``.

    ``group`` must be the ``process_group`` given to DCP. The rest is as for ``ckptfast.save``.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        compression: Compression = "auto",
        group: ProcessGroup | None = None,
        allow_pickle: bool = False,
        timeout: float = TIMEOUT,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._path = path
        self._options = SaveOptions(compression=compression, allow_pickle=allow_pickle)
        self._timeout = check_timeout(timeout)
        self._group = group
        self._storage_options = storage_options

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnsupportedTypeError(
                "ckptfast's StorageWriter commits all ranks' files at once, so it does not support "
                "use_collectives=False."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        group = self._group or default_group()
        size = 1 if group is None else group.size()
        if len(plans) not in (1, size):
            raise CoordinationError(
                f"DCP is saving {self._where()} from {len(plans)} ranks, but the StorageWriter's "
                f"group has {size}. Give it DCP's process_group as group=."
            )
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        group = (self._group or default_group()) if plan.storage_data > 1 else None
        paths = getattr(planner, "mappings", {})
        state: dict[Any, Any] = {}
        results = []
        operation = Operation(group, self._timeout)
        with operation.meet("dcp.save", str(self._where())) as comm:
            for item in plan.items:
                data = planner.resolve_data(item)
                if not _is_spare(item):
                    place(state, item.index.fqn, paths.get(item.index.fqn), _value(item, data))
                size = data.nbytes if isinstance(data, torch.Tensor) else len(data.getbuffer())
                results.append(WriteResult(item.index, size, None))
            comm.barrier()  # So that a refusal on one rank reaches the others at once.
        # DCP's callers expect a folder. Only a file that is already at the path is kept as one.
        is_folder = group is None and self._where().kind() != "file"
        options = self._options
        if not getattr(planner, "flatten_state_dict", False):
            options = dataclasses.replace(options, metadata={UNFLATTENED: True})
        destination = Destination(self._where(), as_folder=is_folder)
        save_now(state, SaveRequest(operation, [destination], options))
        return _finished(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """``write_data`` has committed, on all ranks or on none, so the folder can be marked.

        Programs such as torchtitan take a folder without ``.metadata`` for an abandoned save.
        """
        if (folder := self._where()).kind() == "folder":
            (folder / _MARK_NAME).publish(_MARK)

    def _where(self) -> Location:
        return locate(self._path, timeout=self._timeout, storage_options=self._storage_options)


def _is_spare(item: WriteItem) -> bool:
    """Whether it is an empty shard of a tensor that other ranks hold."""
    box = item.tensor_data
    return box is not None and 0 in box.chunk.sizes and 0 not in box.size


def _value(item: WriteItem, data: torch.Tensor | io.BytesIO) -> Any:
    if isinstance(data, torch.Tensor):
        box = item.tensor_data
        if item.type != WriteItemType.SHARD or box is None or data.shape == box.size:
            return data.detach()
        return Sharded(data.detach(), box.size, box.chunk.offsets)
    if not zipfile.is_zipfile(data):
        raise UnsupportedTypeError(
            f"The planner gave {item.index.fqn!r} as bytes that torch.save did not write. "
            "ckptfast's StorageWriter needs planners that serialise values as the default one does."
        )
    data.seek(0)
    return torch.load(data, weights_only=False)  # This process has only just pickled it.


class StorageReader(_AtPath, storage.StorageReader):
    """For ``dcp.load(state, storage_reader=StorageReader(path))``, on any number of ranks.

    It reads whatever ``ckptfast.load`` does, and takes the same options.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        allow_pickle: bool = False,
        timeout: float = TIMEOUT,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._path = path
        self._allow_pickle = flag("allow_pickle", allow_pickle)
        self._timeout = check_timeout(timeout)
        self._storage_options = storage_options
        self._identity: str | None = None

    def read_metadata(self) -> Metadata:
        # With **kwargs, DCP would answer an error by asking for per-rank metadata instead.
        def use(checkpoint: Checkpoint) -> Metadata:
            self._identity = checkpoint.identity
            return describe(checkpoint)

        return self._with_checkpoint(use)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """The checkpoint is opened only while it is read, so a failed load leaves nothing open."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._identity)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        for rank, plan in enumerate(plans):
            if plan.storage_data != plans[0].storage_data:
                raise CoordinationError(
                    f"Ranks 0 and {rank} see different checkpoints. Give every rank the same path, "
                    "on storage that they share."
                )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        self._with_checkpoint(lambda checkpoint: self._read(checkpoint, plan, planner))
        return _finished(None)

    def _read(self, checkpoint: Checkpoint, plan: LoadPlan, planner: LoadPlanner) -> None:
        if checkpoint.identity != self._identity:
            raise StateMismatchError(
                f"{checkpoint.name} was replaced during the load. Load again."
            )._about(checkpoint.name)
        stored = find_items(checkpoint)
        meter = Meter(self._timeout)
        values, items, requests = [], [], []
        for item in plan.items:
            source = stored[item.storage_index.fqn]
            if item.type == LoadItemType.BYTE_IO:
                values.append((item, read_value(checkpoint, source, meter, self._allow_pickle)))
            else:
                into = planner.resolve_tensor(item).detach()
                items.append(item)
                requests.append(Request(source.node[0], into, tuple(item.storage_offsets)))
        checkpoint.read(requests, meter)
        for item, request in zip(items, requests, strict=True):
            planner.commit_tensor(item, request.into)
        for item, value in values:
            # The planner unpickles this, but it is a pickle of a value that was built safely.
            buffer = io.BytesIO()
            torch.save(value, buffer)
            buffer.seek(0)
            planner.load_bytes(item, buffer)

    def _with_checkpoint(self, use: Callable[[Checkpoint], T]) -> T:
        def parse(checkpoint: Checkpoint) -> T:
            with checkpoint.parsing():
                return use(checkpoint)

        return with_checkpoint(
            self._path,
            parse,
            timeout=self._timeout,
            storage_options=self._storage_options,
        )
