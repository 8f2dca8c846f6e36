"""Tells the thread that writes a snapshot how far the copies from GPUs have come."""

from __future__ import annotations

import numpy as np

from ckptfast.format.bases import Indices, Records
from ckptfast.runtime.waiting import Latch

_FIRST_RANGE = 32 << 20  # A multiple of kRangeSize in csrc/pipeline/snapshot.h.
_GROWTH = 4
"""Copies are about this much faster than storage, so each range is there when it is needed."""


class Arrival:
    """The ``size`` bytes at ``address``, as a few ranges that are filled in order."""

    def __init__(self, address: int, size: int) -> None:
        self._address, self._size, self.ends = address, size, [_FIRST_RANGE]
        while self.ends[-1] < size:
            self.ends.append(self.ends[-1] * _GROWTH)
        self.arrived = [Latch() for _ in self.ends]
        self.error: BaseException | None = None
        """What went wrong, if a latch was set although its range has not arrived."""

    def ranges_of(self, rows: Records) -> Indices:
        """Return for each row the last range that it or any row before it needs."""
        offsets = rows["address"] - self._address
        ends = (offsets + rows["size"]) * ((offsets >= 0) & (offsets < self._size))
        return np.searchsorted(self.ends, np.maximum.accumulate(ends))

    def wait(self, rows: Records) -> None:
        """Wait until these rows have arrived. Raise if a copy has failed."""
        self.arrived[self.ranges_of(rows).max(initial=0)].wait()
        if self.error is not None:
            raise self.error
