"""A storage writer and reader for ``torch.distributed.checkpoint`` (DCP).

DCP plans who writes and reads what; the files are an ordinary ckptfast checkpoint, with no pickle.
DCP names each value by one flat, dotted string, which this module maps to and from nested keys.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint import storage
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
from ckptfast.format import tags, walk
from ckptfast.format.nodes import Node
from ckptfast.format.tags import RANKED
from ckptfast.markers import Sharded
from ckptfast.pipeline.staging import cut
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.group_state import default_group
from ckptfast.ranks.operation import Operation
from ckptfast.reading.checkpoint import Checkpoint, Request
from ckptfast.reading.fill import CPU, dtype_of, new_tensor, requests_for
from ckptfast.reading.opening import with_checkpoint
from ckptfast.reading.per_rank import value_for
from ckptfast.records import KeyPath, key_name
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
from ckptfast.tree.build import build
from ckptfast.tree.instances import imported_class

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["StorageReader", "StorageWriter"]

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_STUB_NAME = ".metadata"
# DCP's own reader unpickles this file. The leading "c" makes its error quote the rest of the line.
_STUB = b"cThis is a ckptfast checkpoint, so load it with ckptfast's StorageReader\n-\n"
_UNFLATTENED = "dcp_unflattened"
"""In the metadata of a checkpoint whose planner kept each top-level value whole."""


def _finished(value: T) -> Future[T]:
    """Return a torch ``Future`` that already has this result."""
    future: Future[T] = Future()
    future.set_result(value)
    return future


class _AtPath:
    """The methods by which DCP sets or checks the path of a storage reader or writer."""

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
        """Refuse ``use_collectives=False``, since all ranks commit together."""
        if not kwargs.get("use_collectives", True):
            raise UnsupportedTypeError(
                "ckptfast's StorageWriter commits all ranks' files at once, so it does not support "
                "use_collectives=False."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Check that DCP's ranks are the writer's group, and tell each plan how many there are."""
        group = self._group or default_group()
        size = 1 if group is None else group.size()
        if len(plans) not in (1, size):
            raise CoordinationError(
                f"DCP is saving {self._location()} from {len(plans)} ranks, but the "
                f"StorageWriter's group has {size}. Give it DCP's process_group as group=."
            )
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Save this rank's items, and commit the checkpoint together with the other ranks."""
        group = (self._group or default_group()) if plan.storage_data > 1 else None
        paths = getattr(planner, "mappings", {})
        state: dict[Any, Any] = {}
        results = []
        operation = Operation(group, self._timeout)
        with operation.meet("dcp.save", str(self._location())) as comm:
            by_name: dict[str, list[tuple[WriteItem, torch.Tensor | io.BytesIO]]] = {}
            for item in plan.items:
                data = planner.resolve_data(item)
                if not _is_empty_shard(item):
                    by_name.setdefault(item.index.fqn, []).append((item, data))
                size = data.nbytes if isinstance(data, torch.Tensor) else len(data.getbuffer())
                results.append(WriteResult(item.index, size, None))
            for name, items in by_name.items():
                _set_nested(state, name, paths.get(name), _value_to_save(items, group is None))
            comm.barrier()  # So that a refusal on one rank reaches the others at once.
        # DCP's callers expect a folder. Only a file that is already at the path is kept as one.
        is_folder = group is None and self._location().kind() != "file"
        options = self._options
        if not getattr(planner, "flatten_state_dict", False):
            options = dataclasses.replace(options, metadata={_UNFLATTENED: True})
        destination = Destination(self._location(), as_folder=is_folder)
        save_now(state, SaveRequest(operation, [destination], options))
        return _finished(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Add a ``.metadata`` stub to the folder, which ``write_data`` has already committed.

        Programs such as torchtitan take a folder without ``.metadata`` for an abandoned save.
        """
        if (folder := self._location()).kind() == "folder":
            (folder / _STUB_NAME).publish(_STUB)

    def _location(self) -> Location:
        return locate(self._path, timeout=self._timeout, storage_options=self._storage_options)


def _is_empty_shard(item: WriteItem) -> bool:
    """Return whether an item is an empty shard of a tensor that other ranks hold."""
    box = item.tensor_data
    return box is not None and 0 in box.chunk.sizes and 0 not in box.size


def _value_to_save(items: list[tuple[Any, Any]], is_alone: bool) -> Any:
    """Turn one name's items and data into a tensor, a ``Sharded``, or what DCP pickled."""
    item, data = items[0]
    if isinstance(data, torch.Tensor):
        box = item.tensor_data
        if item.type != WriteItemType.SHARD or box is None or data.shape == box.size:
            return data.detach()
        boxes = [(part.detach(), each.tensor_data.chunk.offsets) for each, part in items]
        shard = Sharded.from_boxes(boxes, box.size)
        if not is_alone or sum(part.numel() for part, _ in boxes) < box.size.numel():
            return shard
        whole = data.new_empty(box.size, device="cpu")  # A lone process stores whole tensors.
        for part, offsets in shard.boxes:
            cut(whole, (offsets, tuple(part.shape))).copy_(part)
        return whole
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

    def read_metadata(self) -> dcp.Metadata:
        """Describe the checkpoint for DCP, and remember its identity to notice a replacement."""

        # With **kwargs, DCP would answer an error by asking for per-rank metadata instead.
        def use(checkpoint: Checkpoint) -> dcp.Metadata:
            self._identity = checkpoint.identity
            return _dcp_metadata(checkpoint)

        return self._with_checkpoint(use)

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Do nothing: the checkpoint is open only while it is read, so a failure leaks no file."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._identity)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Raise unless all ranks have opened the same checkpoint."""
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
        """Read each item of a load plan into the planner. Raise if the checkpoint was replaced."""
        if checkpoint.identity != self._identity:
            raise StateMismatchError(
                f"{checkpoint.name} was replaced during the load. Load again."
            )._about(checkpoint.name)
        stored = _find_items(checkpoint)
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
        """Open the checkpoint, call ``use`` on it, close it, and return the result."""

        def parse(checkpoint: Checkpoint) -> T:
            with checkpoint.parsing():
                return use(checkpoint)

        return with_checkpoint(
            self._path,
            parse,
            timeout=self._timeout,
            storage_options=self._storage_options,
        )


class Item(NamedTuple):
    """What DCP reads in one piece: a tensor, or any other value."""

    path: KeyPath
    node: Node


def _set_nested(state: dict[Any, Any], name: str, path: KeyPath | None, value: Any) -> None:
    """Put a value into nested dicts at ``path``, or under ``name`` if the path does not spell it.

    A list's items may be on different ranks, so a list becomes a dict by index.
    """
    if path is None or _dotted(path) != name:
        path = (name,)
    for key in path[:-1]:
        state = state.setdefault(key, {})
    state[path[-1]] = value


def _find_items(checkpoint: Checkpoint) -> dict[str, Item]:
    """Return a checkpoint's values by the dotted names that DCP's default planner gives them."""
    whole = bool(checkpoint.summary.metadata.get(_UNFLATTENED))
    found: dict[str, Item] = {}
    for key, child in walk.children(checkpoint.tree):
        top = Item((str(key),), child)
        for item in [top] if whole else _leaves(checkpoint, top):
            name = _dotted(item.path)
            if name in found:
                raise StateMismatchError(
                    f"{checkpoint.name} has both {key_name(found[name].path)!r} and "
                    f"{key_name(item.path)!r}, which DCP cannot tell apart. Use ckptfast.restore."
                )._about(checkpoint.name)
            bare = walk.unwrap(item.node)
            found[name] = Item(item.path, bare) if type(bare) is list else item
    return found


def _leaves(checkpoint: Checkpoint, item: Item) -> Iterator[Item]:
    """Yield the items into which DCP's default planner would flatten this one."""
    path, node = item
    bare = _unwrapped(node)
    if walk.tag_of(bare) == RANKED:
        # DCP has no values by rank, so it gets only those for which one rank can stand.
        if (value := value_for(checkpoint, bare, None)) is not bare:
            yield Item(path, value)
    elif _is_split(node):
        for key, child in walk.children(node):
            if walk.tag_of(bare) != tags.LIST and not _is_list_by_index(bare):
                key = str(key)
            yield from _leaves(checkpoint, Item((*path, key), child))
    else:
        yield item


def _is_split(node: Node) -> bool:
    """Return whether DCP flattens a node: any mapping, or a list with a mapping or tensor in it."""
    bare = _unwrapped(node)
    if walk.tag_of(bare) == tags.LIST:
        return any(type(_unwrapped(child)) is list or _is_split(child) for child in bare["v"])
    return walk.tag_of(bare) in (tags.DICT, tags.ORDERED_DICT, tags.COUNTER, tags.DEFAULTDICT)


def _is_list_by_index(mapping: Node) -> bool:
    """Return whether all keys of a mapping node are integers, as when it stands for a list."""
    return all(type(key) is int for key in mapping["k"])


def _unwrapped(node: Node) -> Node:
    """Return the node within its wrappers, stopping at an instance of a class."""
    while type(node) is dict and "w" in node and node["t"] not in (tags.OBJECT, tags.INSTANCE):
        node = node["w"]
    return node


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _dcp_metadata(checkpoint: Checkpoint) -> dcp.Metadata:
    """Return DCP's metadata for a checkpoint, showing each tensor as one chunk.

    That is enough, since ``Checkpoint.read`` finds the shards under any box.
    """
    items = _find_items(checkpoint)
    described: dict[str, dcp.TensorStorageMetadata | dcp.BytesStorageMetadata] = {}
    for name, item in items.items():
        if type(item.node) is list:
            entry = checkpoint.tensors[item.node[0]]
            size = torch.Size(entry.shape)
            described[name] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(dtype=dtype_of(checkpoint, entry)),
                size,
                [dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)],
            )
        else:
            described[name] = dcp.BytesStorageMetadata()
    return dcp.Metadata(described, planner_data={name: item.path for name, item in items.items()})


def read_value(checkpoint: Checkpoint, item: Item, meter: Meter, allow_pickle: bool) -> Any:
    """Build a value other than a tensor, with the dataclasses that this process has imported.

    DCP drops such values from the state before a reader sees it, so their classes are not at hand.
    """
    tensors = {id_: new_tensor(checkpoint, id_, CPU) for id_ in walk.tensor_ids(item.node)}
    checkpoint.read(requests_for(tensors), meter)
    make = functools.partial(build, item.node, tensors.__getitem__, allow_pickle=allow_pickle)
    untrusted: set[str] = set()
    try:
        value = make(untrusted=untrusted)
        classes = {name: cls for name in untrusted if (cls := imported_class(name)) is not None}
        if absent := sorted(untrusted - classes.keys()):
            raise UnsupportedTypeError(
                f"this process has not imported {', '.join(absent)[:400]}. Import that class "
                "before the load. If it has moved, give ckptfast.register its old name=."
            )
        return make(classes=classes) if classes else value
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(f"{checkpoint.name}, {key_name(item.path)!r}: {error}")._about(
            checkpoint.name
        ) from error
