"""Hashes of what is in memory: live tensors, by a writer with no file, and stored chunks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckptfast import _native
from ckptfast.format.bases import Hashes, Records
from ckptfast.format.container import Role
from ckptfast.format.schema import ChunkTable, chunk_count
from ckptfast.pipeline.transfer import PRIOR, REGION
from ckptfast.pipeline.writer import ContainerWriter, Part
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import WriteHandle


class _Nowhere(WriteHandle):
    def __init__(self, name: str) -> None:
        self.name = name

    def write(self, data: bytes | memoryview) -> None:
        """Only a header comes."""

    def commit(self) -> None:
        """There is no file."""

    def abort(self) -> None:
        """There is no file."""


def _writer(name: str, meter: Meter) -> ContainerWriter:
    return ContainerWriter(_Nowhere(name), Role.SINGLE, bytes(16), "none", False, meter.uncounted())


def hash_parts(parts: Sequence[Part], name: str, meter: Meter) -> Hashes:
    """One for each chunk. ``name`` is what an error says was being worked on."""
    priors = np.zeros(sum(chunk_count(part.stop - part.start) for part in parts), PRIOR)
    with _writer(name, meter) as writer:
        rows = writer.write([Part(*part[:4], store=False) for part in parts], priors)
    hashes: Hashes = rows["raw_hash"]
    return hashes


def hash_targets(pieces: Records, name: str, meter: Meter, owners: object) -> Hashes:
    """One for what each ``TARGET``, of at most a chunk, holds now."""
    regions = np.zeros(len(pieces), REGION)
    for field in "address", "size", "device":
        regions[field] = pieces[field]
    with _writer(name, meter) as writer:
        hashes: Hashes = writer.write_regions(regions, np.zeros(len(pieces), PRIOR), owners)[
            "raw_hash"
        ]
    return hashes


def first_damaged(stored: memoryview, offset: int, rows: ChunkTable) -> int | None:
    """The first row whose chunk fails its checksum. ``stored`` is their file from ``offset`` on."""
    sound = _native.count_sound(stored, offset, rows)
    return sound if sound < len(rows) else None
