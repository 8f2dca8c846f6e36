"""Hashes of what is in memory: live tensors, by a writer with no file, and stored chunks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckptfast import _native
from ckptfast.format.bases import Hashes, Records
from ckptfast.format.container import Role
from ckptfast.format.schema import ChunkTable
from ckptfast.pipeline.table import Part, TensorTable
from ckptfast.pipeline.transfer import PRIOR, REGION
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import WriteHandle


class _Nowhere(WriteHandle):
    """A file that discards what it is given, for a writer that only hashes."""

    def __init__(self, name: str) -> None:
        self.name = name

    def write(self, data: bytes | memoryview) -> None:
        """Only a header comes."""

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
    regions = np.zeros(len(pieces), REGION)
    for field in "address", "size", "device":
        regions[field] = pieces[field]
    with _writer(name, meter) as writer:
        hashes: Hashes = writer.write_regions(regions, np.zeros(len(pieces), PRIOR), owners)[
            "raw_hash"
        ]
    return hashes


def first_damaged(stored: memoryview, offset: int, rows: ChunkTable) -> int | None:
    """Return the first row that fails its checksum. ``stored`` is the file from ``offset`` on."""
    sound = _native.count_sound(stored, offset, rows)
    return sound if sound < len(rows) else None
