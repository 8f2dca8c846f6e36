"""A save by one process, into one file."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import cast

import torch

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format.container import Role
from ckptfast.format.contents import index_sections, tree_sections
from ckptfast.markers import FlatShard
from ckptfast.pipeline.guard import Guard
from ckptfast.pipeline.parts import WholeParts
from ckptfast.pipeline.writer import ContainerWriter, Part, is_finite
from ckptfast.records import KeyPath, SaveResult, key_name
from ckptfast.runtime.garbage import gc_paused
from ckptfast.runtime.progress import metered
from ckptfast.saving.job import Job
from ckptfast.saving.request import (
    Destination,
    SaveRequest,
    Target,
)
from ckptfast.storage import fileobj
from ckptfast.storage.base import Location, WriteHandle
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor, is_sharded, local_tensor
from ckptfast.tree.flatten import Flat


def _only_a_shard(path: KeyPath, target: Target) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"Cannot save {key_name(path)!r} to {target}: this process holds only a "
        "shard of it. Call save on all ranks, with group=torch.distributed.group.WORLD."
    )._about(str(target))


def whole_tensors(flat: Flat, target: Target) -> list[torch.Tensor]:
    if flat.local_shards:
        raise _only_a_shard(flat.local_shards[0], target)
    if set(map(type, flat.tensors)).issubset(PLAIN_TENSORS):
        return cast("list[torch.Tensor]", flat.tensors)
    for entry, value in zip(flat.entries, flat.tensors, strict=True):
        if is_sharded(value):
            raise _only_a_shard(entry.path, target)
    return [
        value.local.view(value.shape) if type(value) is FlatShard else local_tensor(value)
        for value in flat.tensors
    ]


def wrapper_of(value: object) -> torch.Tensor | None:
    """An in-place operation on a ``DTensor`` is counted on it, and not on its local tensor."""
    return value if type(value) not in PLAIN_TENSORS and is_dtensor(value) else None


class SingleFileJob(Job):
    def __init__(self, obj: object, request: SaveRequest, background: bool) -> None:
        self._began = time.perf_counter()
        self._request = request
        self.redirect(request.destinations[0])
        flat = request.flatten(obj, background)
        self._tree, self._entries, self._left_out = flat.trees, flat.entries, flat.left_out
        tensors = whole_tensors(flat, self._target)
        wrappers = () if tensors is flat.tensors else list(map(wrapper_of, flat.tensors))
        self.parts = WholeParts(tensors, flat.entries, wrappers)
        self._planning = time.perf_counter() - self._began

    def run(self, parts: Sequence[Part]) -> SaveResult:
        request, destination, background = self._request, self._destination, parts is not self.parts
        operation, options = request.operation, request.options
        if not background:  # Assigning to the caller's ``.data`` must not free what is being read.
            with gc_paused():
                parts = [Part._make((part.tensor.detach(), *part[1:])) for part in parts]
        guard = Guard(() if background else parts, str(self._target))
        raw_bytes = sum(part.stop for part in parts)
        with operation.running():
            destination.prepare_node()
            destination.prepare()
            destination.check_room(raw_bytes, raw_bytes if background else 0)
        began = time.perf_counter()
        sections = {
            **index_sections(self._entries, self._left_out),
            **tree_sections(self._tree),
        }
        with metered(operation.progress, "Saving", raw_bytes, operation.timeout) as meter:
            handle = self._create(raw_bytes)
            with ContainerWriter(
                handle, Role.SINGLE, os.urandom(16), options.compression, background, meter
            ) as writer:
                finite = is_finite(parts, writer.write(parts))
                guard.check()
                size, _ = writer.finish(
                    request.summary(raw_bytes=raw_bytes, finite=finite), sections
                )
                written = time.perf_counter()
                writer.commit()
        ended = time.perf_counter()
        return SaveResult(
            path=handle.name,
            raw_bytes=raw_bytes,
            stored_bytes=size,
            written_bytes=size,
            seconds=ended - self._began,
            timings={"plan": self._planning, "write": written - began, "commit": ended - written},
            finite=finite,
            step=request.identity.step,
            durable=not destination.is_local,
        )

    def redirect(self, destination: Destination) -> None:
        """After ``run`` has failed, allow another to a different place."""
        self._destination, self._target = destination, destination.target

    def _create(self, size: int) -> WriteHandle:
        if isinstance(self._target, Location):
            return self._target.create(size, replace_link=self._destination.replace_link)
        return fileobj.writer(self._target, self._request.operation.timeout)

    def abandon(self, error: BaseException) -> None:
        """Nothing has been created, and nobody else is waiting."""
