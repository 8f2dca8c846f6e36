"""Hashes of live tensors, which their GPUs compute, or else a writer with no file."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from ckptfast.format.bases import Hashes, Records
from ckptfast.format.container import Role
from ckptfast.pipeline.gpu_hashes import GpuHashes
from ckptfast.pipeline.table import Part, TensorTable
from ckptfast.pipeline.transfer import PRIOR, REGION
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage.base import WriteHandle


class _Nowhere(WriteHandle):
    """A file that discards what it is given, for a writer that only hashes."""

    def __init__(self, name: str) -> None:
        self.name = name

    def write(self, data: bytes | memoryview) -> None:
        """Nothing comes."""

    def commit(self) -> None:
        """There is no file."""

    def abort(self) -> None:
        """There is no file."""


def _writer(name: str, meter: Meter) -> ContainerWriter:
    """Return a writer that has no file, and whose progress the user does not see."""
    return ContainerWriter(_Nowhere(name), Role.SINGLE, bytes(16), "none", False, meter.uncounted())


def hash_table(table: TensorTable, name: str, meter: Meter) -> Hashes:
    """Return the hash of each row's chunk. ``name`` is what an error says was being worked on."""
    table = table[np.arange(len(table))]
    table.rows["store"] = False
    with _writer(name, meter) as writer:
        hashes: Hashes = writer.write(table, np.zeros(len(table), PRIOR))["raw_hash"]
    return hashes


def hash_parts(parts: Sequence[Part], name: str, meter: Meter) -> Hashes:
    """Return the hash of each chunk of these parts, in order."""
    return hash_table(TensorTable.of(parts), name, meter)


def hash_targets(pieces: Records, name: str, meter: Meter, owners: object) -> Hashes:
    """Return the hash of what each ``TARGET``, of at most a chunk, holds now."""
    on_gpus = GpuHashes(len(pieces))
    rest = ~on_gpus.queue(np.arange(len(pieces)), pieces, owners, name)
    regions = np.zeros(np.count_nonzero(rest), REGION)
    for field in "address", "size", "device":
        regions[field] = pieces[field][rest]
    with _writer(name, meter) as writer:
        written = writer.write_regions(regions, np.zeros(len(regions), PRIOR), owners)
    hashes = on_gpus.result(meter)
    hashes[rest] = written["raw_hash"]
    return hashes


def hash_gpu_tensors(tensors: Sequence[torch.Tensor], name: str) -> list[bytes | None]:
    """Return the chunk hashes of each tensor that its GPU can hash, and ``None`` for the others."""
    table = TensorTable.of([Part(tensor, 0, tensor.nbytes) for tensor in tensors])
    table.hash_on_gpus(name)
    hashes, hashed = table.gpu_hashes(Meter(TIMEOUT)), table.rows["hashed"]
    ranges = pairwise(table.first_rows.tolist())
    return [hashes[a:b].tobytes() if hashed[a:b].all() else None for a, b in ranges]
