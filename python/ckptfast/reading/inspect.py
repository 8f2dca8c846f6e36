"""``inspect``: what a checkpoint holds, from its manifest alone."""

from __future__ import annotations

import os
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import IO, Any

from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.opening import with_checkpoint
from ckptfast.reports import CheckpointInfo, TensorInfo
from ckptfast.runs.order import StepChoice
from ckptfast.runtime.garbage import gc_paused
from ckptfast.runtime.waiting import TIMEOUT


def inspect(
    path: str | os.PathLike[str] | IO[bytes],
    *,
    step: StepChoice = None,
    timeout: float = TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
) -> CheckpointInfo:
    """Describe a checkpoint without reading its tensors.

    >>> info = ckptfast.inspect("runs/a")
    >>> info.step, info.stored_bytes, info.tensors[0].shape
    """
    return with_checkpoint(
        path, describe, step=step, timeout=timeout, storage_options=storage_options
    )


@gc_paused()
def describe(checkpoint: Checkpoint) -> CheckpointInfo:
    """Return what ``inspect`` reports about an open checkpoint."""
    native = checkpoint.format_version is not None
    tensors = tuple(
        TensorInfo(
            key=entry.path,
            dtype=entry.dtype,
            shape=entry.shape,
            device=entry.device,
            raw_bytes=entry.nbytes,
            stored_bytes=stored,
        )
        for entry, stored in zip(checkpoint.all_tensors(), checkpoint.stored_sizes(), strict=True)
    )
    summary = checkpoint.summary
    return CheckpointInfo(
        path=checkpoint.name,
        format=checkpoint.format,
        format_version=checkpoint.format_version,
        created=datetime.fromtimestamp(summary.created, timezone.utc) if native else None,
        writer=summary.writer,
        world_size=summary.world_size,
        metadata=summary.metadata,
        step=summary.step,
        metrics=summary.metrics,
        finite=summary.finite if native else None,
        raw_bytes=sum(tensor.raw_bytes for tensor in tensors),
        stored_bytes=checkpoint.stored_bytes,
        tensors=tensors,
    )
