"""Finds the frozen targets that already hold their saved values, so that a resume can skip them.

Such a tensor is neither read nor written. So damage to its stored bytes is no error, and cannot
reach a model that has loaded the same pretrained weights.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from ckptfast.errors import CorruptCheckpointError
from ckptfast.format.bases import Hashes
from ckptfast.format.schema import CHUNK_SIZE, chunk_count
from ckptfast.pipeline.hashing import hash_parts
from ckptfast.pipeline.writer import Part
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.restoring.plan import Fill, Plan
from ckptfast.restoring.tensors import dtype_name
from ckptfast.runtime.background import wait_for_copies
from ckptfast.runtime.progress import Meter
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_boxes


def already_held(plan: Plan, meter: Meter) -> set[Fill]:
    """Compare the hash of each frozen target's first chunk, and of the rest only if that agrees."""
    checkpoint = plan.saved.checkpoint
    if not isinstance(checkpoint, NativeCheckpoint):
        return set()
    found: dict[Fill, tuple[Part, Hashes]] = {}
    for fill in plan.fills:
        is_frozen = fill.live is not None and not getattr(fill.live, "requires_grad", False)
        if is_frozen and not (fill.allocate or fill.leader):
            with suppress(CorruptCheckpointError):  # The read will report it.
                if (stored := _stored_hashes(checkpoint, fill)) is not None:
                    found[fill] = stored
    wait_for_copies()
    for limit in (CHUNK_SIZE, 1 << 62) if found else ():
        parts = [part._replace(stop=min(part.stop, limit)) for part, _ in found.values()]
        ends = np.cumsum([chunk_count(part.stop) for part in parts], dtype=np.intp)
        hashes = np.split(hash_parts(parts, checkpoint.name, meter), ends[:-1]) if parts else []
        found = {
            fill: stored
            for (fill, stored), live in zip(found.items(), hashes, strict=True)
            if live.tobytes() == stored[1][: len(live)].tobytes()
        }
    return set(found)


def _stored_hashes(checkpoint: NativeCheckpoint, fill: Fill) -> tuple[Part, Hashes] | None:
    """Return the target's memory and its saved hashes, if it was saved in this dtype and cut."""
    entry = checkpoint.tensors[fill.tensor]
    # A small tensor outside a module is a counter or a statistic, and not a pretrained weight.
    is_weight = entry.kind in ("weight", "buffer") or (
        entry.kind == "other" and entry.nbytes >= CHUNK_SIZE
    )
    if not is_weight or len(boxes := local_boxes(fill.memory())) != 1:
        return None
    view, offsets = boxes[0]
    box = tuple(offsets), tuple(view.shape)
    if type(view) not in PLAIN_TENSORS or dtype_name(view.dtype) != entry.dtype:
        return None
    extents = sorted(checkpoint.extents(fill.tensor, box), key=lambda extent: extent.first)
    if any((extent.offsets, extent.shape) != box for extent in extents):
        return None
    rows = [each.container.chunks(each.row, each.row + each.chunks) for each in extents]
    return Part(view, 0, view.nbytes), np.concatenate([each["raw_hash"] for each in rows])
