"""Notices writes to tensors that a save is reading, so that it never commits torn values."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import ne

import numpy as np

from ckptfast import _native
from ckptfast.errors import CheckpointError
from ckptfast.format.bases import Hashes, Records
from ckptfast.pipeline.devices import dense_device
from ckptfast.pipeline.parts import column, versions_of
from ckptfast.pipeline.transfer import HOST, REGION
from ckptfast.pipeline.writer import Part
from ckptfast.records import key_name

_LARGE = 1 << 20
_BY_A_THREAD = (
    "Another thread or a callback wrote to it. Hold the lock that protects it around the call to "
    "save, or save a clone of it."
)
_BEFORE_THE_STEP = (
    "With overlap=True, only optimizer.step() may write to parameters and optimizer state after a "
    "save. Call wait() before you write to them in another way, or turn overlap off."
)


class Guard:
    """Watches the version counters of some parts, and a sample of their values in host memory.

    torch does not count a write through ``.data`` or NumPy, and counts others only when they end.
    The sample shows those. It is taken of every part that is ``overlapped`` with training, and
    otherwise of the large ones that no other process shares.

    ``regions`` tells where each part lies, and ``owners`` own that memory.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        name: str,
        regions: Records | None = None,
        owners: object = None,
        overlapped: bool = False,
    ) -> None:
        self._parts, self._name, self._owners = parts, name, owners
        self._advice = _BEFORE_THE_STEP if overlapped else _BY_A_THREAD
        regions = _large_regions(parts) if regions is None else regions
        chosen = (regions["device"] == HOST) & (regions["size"] >= (1 if overlapped else _LARGE))
        if not overlapped:
            large, tensors = np.flatnonzero(chosen).tolist(), column(parts, "tensor")
            chosen[large] = [not tensors[index].is_shared() for index in large]
        self._sampled, self._regions = np.flatnonzero(chosen), regions[chosen]
        self._samples = _sample(self._regions)

    def check(self) -> None:
        """Raise if a part has been written to since it was made."""
        self.check_versions()
        self._compare(self._regions)

    def check_versions(self) -> None:
        parts, before = self._parts, column(self._parts, "version")
        if (now := versions_of(column(parts, "tensor"), column(parts, "wrapper"))) != before:
            for part in compress(parts, map(ne, now, before)):
                if part.version is not None:
                    raise self._error(part)

    def check_copies(self, addresses: Hashes) -> None:
        """Raise if the copies at these addresses caught a write that has been undone since."""
        copies = self._regions.copy()
        copies["address"] = addresses[self._sampled]
        self._compare(copies)

    def _compare(self, regions: Records) -> None:
        for index in self._sampled[_sample(regions) != self._samples]:
            raise self._error(self._parts[index])

    def _error(self, part: Part) -> CheckpointError:
        what = "a tensor" if part.entry is None else repr(key_name(part.entry.path))
        return CheckpointError(
            f"Cannot save {self._name}: {what} changed while it was being read, so nothing was "
            f"committed. {self._advice}"
        )


def _sample(regions: Records) -> Hashes:
    return np.frombuffer(_native.sample(regions), np.uint64)


def _large_regions(parts: Sequence[Part]) -> Records:
    regions = np.zeros(len(parts), REGION)
    stops = np.array(column(parts, "stop"), np.int64)
    for index in np.flatnonzero(stops >= _LARGE).tolist():
        tensor, start, stop = parts[index][:3]
        if dense_device(tensor) == HOST:
            regions[index] = tensor.data_ptr() + start, stop - start, HOST, 0, False
    return regions
