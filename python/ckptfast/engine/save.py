"""``save``: an object into one file, or collectively into a folder."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from ckptfast.distributed.channel import failing_together
from ckptfast.distributed.geometry import is_sharded, local_tensor
from ckptfast.engine.devices import refuse_capture
from ckptfast.engine.inflight import wait_for_saves
from ckptfast.engine.job import Compression, Job, Part, Replicas, SaveOptions
from ckptfast.engine.messages import naming
from ckptfast.engine.progress import Progress, metered
from ckptfast.engine.writing import ContainerWriter, is_finite
from ckptfast.errors import UnsupportedTypeError
from ckptfast.format.container import Role, encode_json
from ckptfast.records import SaveResult, key_name
from ckptfast.storage import fileobj, locate
from ckptfast.storage.base import Location, WriteHandle
from ckptfast.tree.flatten import flatten

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Target = Location | IO[bytes]


def save(
    obj: object,
    path: str | os.PathLike[str] | IO[bytes],
    *,
    compression: Compression = "auto",
    metadata: Mapping[str, Any] | None = None,
    group: ProcessGroup | None = None,
    timeout: float = 600.0,
    allow_pickle: bool = False,
    progress: Progress = None,
    replicas: Replicas = "verify",
    storage_options: Mapping[str, Any] | None = None,
) -> SaveResult:
    """Save ``obj`` to a path, a URL or a binary file object.

    >>> ckptfast.save({"model": model, "optim": optimizer, "epoch": 3}, "runs/a/last.ckpt")

    When it returns, the checkpoint is whole and on stable storage. If it fails or is killed, the
    path holds the old checkpoint or the new one.

    Args:
        compression: ``"auto"`` compresses unless that would take longer. ``"none"`` never does,
            ``"fast"`` always does, and ``"max"`` gives the smallest file. All are lossless.
        metadata: JSON values that ``inspect`` shows without reading the rest.
        group: Makes the call collective: every rank of the group calls it, and writes its share
            of a folder. Without it the call involves no other process.
        timeout: Seconds without progress after which the call fails.
        allow_pickle: Pickle what is not otherwise supported. Loading then needs it too.
        progress: ``True`` for a bar, or a function of the bytes done and in all.
        replicas: With ``group``, whether replicated state is compared between ranks or trusted.
        storage_options: Passed to fsspec for a URL.
    """
    with failing_together(group, "save"):
        options = SaveOptions(
            compression=compression,
            metadata=metadata,
            timeout=timeout,
            allow_pickle=allow_pickle,
            progress=progress,
            replicas=replicas,
        )
        target = find_target(path, options, storage_options)
    return save_to(obj, target, options, group)


def find_target(
    path: Any, options: SaveOptions, storage_options: Mapping[str, Any] | None
) -> Target:
    if fileobj.is_file_object(path):
        file: IO[bytes] = path
        return file
    return locate(path, timeout=options.timeout, storage_options=storage_options)


def save_to(
    obj: object, target: Target, options: SaveOptions, group: ProcessGroup | None = None
) -> SaveResult:
    wait_for_turn(group)
    job = prepare(obj, target, options, group)
    return job.run(job.parts)


def wait_for_turn(group: ProcessGroup | None) -> None:
    with failing_together(group, "save"):
        refuse_capture()
        wait_for_saves()


def prepare(
    obj: object, target: Target, options: SaveOptions, group: ProcessGroup | None = None
) -> Job:
    if group is None:
        with naming(str(target)):
            return _SingleFileJob(obj, target, options)
    if not isinstance(target, Location):
        raise ValueError(
            "A collective save writes a folder, so it needs a path, not a file object."
        )
    from ckptfast.engine.collective_save import prepare_collective

    with naming(str(target)):
        return prepare_collective(obj, target, options, group)


class _SingleFileJob(Job):
    def __init__(self, obj: object, target: Target, options: SaveOptions) -> None:
        self._began = time.perf_counter()
        self._target = target
        self._options = options
        flat = flatten(obj, allow_pickle=options.allow_pickle)
        self._tree, self._entries = flat.tree, flat.entries
        self.parts = []
        for entry, value in zip(flat.entries, flat.tensors, strict=True):
            if is_sharded(value):
                raise UnsupportedTypeError(
                    f"Cannot save {key_name(entry.path)!r} to {target}: this process holds only a "
                    "shard of it. Call save on all ranks, with group=torch.distributed.group.WORLD."
                )
            # An alias of our own: assigning to the caller's .data must not free what we read.
            tensor = local_tensor(value).detach()
            self.parts.append(Part(tensor, 0, tensor.nbytes, entry.kind))
        self._planning = time.perf_counter() - self._began

    def run(self, parts: Sequence[Part]) -> SaveResult:
        options = self._options
        raw_bytes = sum(part.stop for part in parts)
        began = time.perf_counter()
        sections = {"tensors": encode_json(self._entries), "tree": encode_json(self._tree)}
        with metered(options.progress, "Saving", raw_bytes, options.timeout) as meter:
            handle = self._create(raw_bytes)
            with ContainerWriter(handle, Role.SINGLE, os.urandom(16), options, meter) as writer:
                finite = is_finite(parts, writer.write(parts))
                size, _ = writer.finish(
                    options.summary(raw_bytes=raw_bytes, finite=finite), sections
                )
                written = time.perf_counter()
                writer.commit()
        ended = time.perf_counter()
        return SaveResult(
            path=handle.name,
            raw_bytes=raw_bytes,
            stored_bytes=size,
            seconds=ended - self._began,
            timings={"plan": self._planning, "write": written - began, "commit": ended - written},
            finite=finite,
        )

    def _create(self, size: int) -> WriteHandle:
        if isinstance(self._target, Location):
            return self._target.create(size)
        return fileobj.writer(self._target, self._options.timeout)

    def abandon(self, error: BaseException) -> None:
        """Nothing has been created, and nobody else is waiting."""
