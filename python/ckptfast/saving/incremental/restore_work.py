"""How much work the deltas of a shard add to a restore, and whether their chains should end.

The unit of work is what it takes to decode one raw byte of a whole chunk. It is estimated from
sizes alone, so the same run ends its chains at the same saves on any machine.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ckptfast.format.bases import Indices
from ckptfast.format.schema import DELTA_CODEC, ChunkTable

Mask = npt.NDArray[np.bool_]

_SHARES, _WORK = (0, 0.013, 0.016, 0.073, 0.35), (0.05, 0.36, 1.1, 3.8, 12)
"""A delta's size as a share of its raw bytes, and its work for each of them, as measured on real
weights. Between the second share and the third, the encoder stops making sparse deltas."""
_ALLOWED = 1.4
"""For each raw byte. With two cores and a fast disk, a restore then takes under twice as long."""


class RestoreWork:
    """``stored`` has the rows of the chains, each chain's oldest first. ``owners`` gives the
    position of each one's chunk, below ``count``.
    """

    def __init__(self, owners: Indices, stored: ChunkTable, count: int) -> None:
        raw = stored["raw_size"] * (stored["codec"] == DELTA_CODEC)
        work = raw * np.interp(stored["stored_size"] / stored["raw_size"], _SHARES, _WORK)
        is_newest = np.diff(owners, append=-1) != 0
        self._by_chunk = np.bincount(owners, work, count)
        self._next = float(work[is_newest].sum())
        self._is_growing: Mask = np.bincount(owners, work * (stored["file"] == 0), count) > 0

    def is_full(self, raw_bytes: int) -> bool:
        """Whether one more delta in each chain, like its last, would be too much for the shard."""
        return float(self._by_chunk.sum()) + self._next > _ALLOWED * raw_bytes

    def in_the_way(self, raw_bytes: int) -> Mask:
        """The chains that have stopped growing, if they leave too little for those that grow."""
        stopped: Mask = (self._by_chunk > 0) & ~self._is_growing
        too_much = self._by_chunk[stopped].sum() > _ALLOWED * raw_bytes / 2
        return stopped & bool(too_much and self._is_growing.any())
