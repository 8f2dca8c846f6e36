"""Hashes of chunks in GPU memory, which a kernel computes there."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ckptfast.format.bases import Hashes, Indices, Records
from ckptfast.runtime.progress import Meter


class GpuHashes:
    """The hashes of ``count`` chunks, or of those among them that have been queued."""

    def __init__(self, count: int) -> None:
        self._count = count

    def queue(
        self, positions: Indices, chunks: Records, owners: object, name: str
    ) -> npt.NDArray[np.bool_]:
        """Queue the kernel for the chunks at ``positions``, and return which of them it hashes."""
        return np.zeros(len(chunks), bool)

    def result(self, meter: Meter) -> Hashes:
        """Wait for the kernels, and return the hashes."""
        return np.zeros((self._count, 2), np.uint64)
