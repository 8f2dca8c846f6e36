"""The load strategy for Megatron Core."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from megatron.core.dist_checkpointing.core import CONFIG_FNAME
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    TorchDistLoadShardedStrategy,
)

from ckptfast.arguments import flag
from ckptfast.errors import (
    CheckpointError,
    StateMismatchError,
    corrupt,
)
from ckptfast.format import walk
from ckptfast.format.boxes import intersect, relative
from ckptfast.format.nodes import Node
from ckptfast.integrations.dcp import Item, read_value
from ckptfast.integrations.megatron.files import last_read
from ckptfast.integrations.megatron.saving import PathLike, as_box
from ckptfast.pipeline.staging import cut
from ckptfast.reading.checkpoint import Checkpoint, Request
from ckptfast.reading.fill import dtype_of
from ckptfast.reading.megatron_folders import (
    compare_files,
    state_in,
    stored_files,
)
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.storage import locate

T = TypeVar("T")

_RESHARDING = (
    'To change the tensor or pipeline size, save the optimizer as "fully_reshardable", or load '
    "without it."
)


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
        last_read.set((self, ""))  # A folder in Megatron's own format has no id.
        return False

    @cache_metadata.setter
    def cache_metadata(self, _: bool) -> None:
        pass

    def load(self, sharded_state_dict: Any, checkpoint_dir: PathLike) -> Any:
        (reader, save_id), stock_load = last_read.get(), super().load
        read = save_id if reader is self else None  # A direct call has no common state.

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
                for problem in compare_files(state, saved.files):
                    raise corrupt(f"{problem.file}: {problem.cause}.", problem)
                return use(saved)

        try:
            return with_checkpoint(state, parse, timeout=self._timeout)
        except CheckpointError as error:
            if state_in(folder) != state:
                raise _replaced(path) from error
            raise


def _replaced(folder: PathLike) -> CheckpointError:
    return CheckpointError(f"Another job saved over {folder} during this load. Load it again.")


class _Saved:
    """The tensors, objects and files of an open checkpoint, by Megatron's keys."""

    def __init__(self, checkpoint: Checkpoint, meter: Meter, allow_pickle: bool) -> None:
        self._checkpoint, self._meter, self._allow_pickle = checkpoint, meter, allow_pickle
        self._nodes: dict[str, dict[Any, Node]] = {
            part: dict(walk.children(walk.find(checkpoint.tree, (part,))))
            for part in ("tensors", "objects")
        }
        self.files = stored_files(checkpoint, meter)
        self.files.pop(CONFIG_FNAME, None)  # Megatron writes that one again after each save.

    def _node(self, part: str, key: str) -> Node:
        if key not in self._nodes[part]:
            remedy = 'Leave out what it lacks with strict="log_unexpected".'
            if "optimizer.distributed.dp_group_idx_" in key:
                remedy = _RESHARDING
            raise self._mismatch(
                f"has no {key!r}. Build the model and the optimizer as they were saved. {remedy}"
            )
        return self._nodes[part][key]

    def _mismatch(self, problem: str) -> StateMismatchError:
        name = self._checkpoint.name
        return StateMismatchError(f"{name} {problem}")._about(name)

    def has_id(self, save_id: str) -> bool:
        """Return whether this save's common state has that id."""
        return bool(save_id) and any(save_id.encode() in data for data in self.files.values())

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
                item = Item(("objects", entry.unique_key), self._node("objects", entry.unique_key))
                return read_value(self._checkpoint, item, self._meter, self._allow_pickle)
            number = self._node("tensors", entry.key)[0]
            shape, wanted = self._checkpoint.tensors[number].shape, tuple(entry.global_shape)
            if shape != wanted and not (entry.allow_shape_mismatch and len(shape) == len(wanted)):
                raise self._mismatch(
                    f"has {entry.key!r} in the shape {shape}, not {wanted}. Build the model as it "
                    f"was. {_RESHARDING}"
                )
            if entry.data is None:
                entry.init_data("cpu")
            into, at = as_box(entry.data, entry), tuple(entry.global_offset)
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
