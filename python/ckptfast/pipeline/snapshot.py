"""Copies a save's tensors into a reused arena, so that training can go on while it is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ckptfast import _native
from ckptfast.errors import CheckpointError
from ckptfast.pipeline import resources
from ckptfast.pipeline.devices import current_streams, dense_devices
from ckptfast.pipeline.guard import Guard
from ckptfast.pipeline.parts import column
from ckptfast.pipeline.staging import STAGING_BYTES, gather
from ckptfast.pipeline.transfer import HOST, REGION, Transfer, log_pin_refused, translated
from ckptfast.pipeline.writer import Part
from ckptfast.runtime.garbage import gc_paused
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.threads import after_fork
from ckptfast.runtime.waiting import Latch

_ALIGNMENT = 64
_SLACK = 32 << 20
_AT_ONCE = 512
"""So few tensors stay in the CPU's cache from one question about them to the next."""

# The arena of the last snapshot, while no snapshot uses it. A forked child does not have its pages.
_spare: list[_native.Arena] = []
after_fork(_spare.clear)


def _borrow_arena(size: int, snug: bool) -> _native.Arena | None:
    """With ``snug``, an arena that is much too large is given up."""
    arena = _spare.pop() if _spare else None
    held = 0 if arena is None else len(memoryview(arena))
    if size > held and size > resources.snapshot_limit(held):
        return None
    if arena is None or size > held or (snug and held > size + size // 128 + _SLACK):
        del arena  # Free it first.
        try:
            # A little room to grow spares a state that gains a few bytes a new arena each time.
            arena = _native.Arena(size + size // 128 + 4096)
        except MemoryError:
            return None
    return arena


def take_snapshot(
    parts: Sequence[Part], defer: Callable[[Part], bool] | None, name: str, timeout: float
) -> Snapshot | None:
    """Copy the parts, or start to. ``None`` if they would take too much memory.

    Those that are settled are left where they are.
    """
    regions = np.zeros(len(parts), REGION)
    regions["address"] = _column(parts, "start", np.uint64)  # ``begin`` adds that of the tensor.
    regions["size"] = _column(parts, "stop", np.uint64) - regions["address"]
    regions["store"] = is_copied = ~_column(parts, "settled", np.bool_)
    padded = (regions["size"] + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT * is_copied
    arena = _borrow_arena(int(padded.sum()), snug=not is_copied.all())
    if arena is None:
        return None
    snapshot = Snapshot(arena, parts, regions, np.cumsum(padded) - padded, name, timeout)
    try:
        with gc_paused():
            snapshot.begin(defer)
    except BaseException:
        snapshot.release()
        raise
    return snapshot


def _column(parts: Sequence[Part], field: str, dtype: type[np.generic]) -> NDArray[Any]:
    return np.fromiter(column(parts, field), dtype, len(parts))


def _devices_of(regions: NDArray[np.void]) -> set[int]:
    return set(regions["device"].tolist())


class Snapshot:
    """``begin`` and ``fence`` are for the training thread; the rest is for the one that saves."""

    def __init__(
        self,
        arena: _native.Arena,
        parts: Sequence[Part],
        regions: NDArray[np.void],
        offsets: NDArray[np.uint64],
        name: str,
        timeout: float,
    ) -> None:
        self._arena = arena
        self._bytes = torch.frombuffer(arena, dtype=torch.uint8)
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        self._parts = parts
        self._tensors: Sequence[torch.Tensor] = column(parts, "tensor")
        self._dtypes: list[torch.dtype] = []
        """As they were at ``begin``. The caller may assign other ``.data`` after that."""
        self._regions, self._is_copied = regions, regions["store"]
        self._offsets = offsets
        self._name = name
        self._meter = Meter(timeout)
        self._transfers: list[Transfer[_native.Snapshot]] = []
        self._deferred: Transfer[_native.Snapshot] | None = None
        self._deferred_devices: set[int] = set()
        self._guard: Guard | None = None  # Of the deferred parts.
        self._fenced: list[CheckpointError | None] = []  # What the guard said at the first fence.
        self._queued = Latch()
        self._fences: set[object] = set()  # One for each call of ``fence`` under way.
        self._reusable = False

    def begin(self, defer: Callable[[Part], bool] | None) -> None:
        """After it, changes to any part that is not deferred no longer reach the snapshot."""
        regions = self._regions
        storages: list[torch.UntypedStorage] = []
        is_dense = np.ones(len(regions), bool)
        for start in range(0, len(regions), _AT_ONCE):
            at = slice(start, start + _AT_ONCE)
            tensors = self._tensors[at]
            # The storages, since assigning to a tensor's .data would free the memory under it.
            storages += map(torch.Tensor.untyped_storage, tensors)
            regions["address"][at] += np.fromiter(map(torch.Tensor.data_ptr, tensors), np.uint64)
            self._dtypes += map(attrgetter("dtype"), tensors)
            devices = dense_devices(tensors, set(self._dtypes[at]))
            if None in devices:
                is_dense[at] = [device is not None for device in devices]
                devices = [device or 0 for device in devices]
            regions["device"][at] = devices
        for index in np.flatnonzero(self._is_copied & ~is_dense).tolist():
            self._rearrange(index)
        now = self._is_copied & is_dense
        later = np.zeros_like(now)
        if defer is not None:
            later[now] = list(map(defer, compress(self._parts, now.tolist())))
        if gpus := _devices_of(regions[now]) - {HOST}:
            self._pin(min(gpus))
        now &= ~later
        guard = self._guard_of(~later, is_dense, storages, overlapped=False)
        if now.any():
            transfer = self._start(now, storages, resources.cores())
            transfer.wait(self._meter)
            streams = current_streams(_devices_of(regions[now]))
            transfer.start(lambda: transfer.native.fence(streams))
        guard.check()
        if later.any():
            self._guard = self._guard_of(later, is_dense, storages, overlapped=True)
            self._copies = self._offsets[later] + np.uint64(self._bytes.data_ptr())
            self._deferred_devices = _devices_of(regions[later])
            self._deferred = self._start(later, storages, resources.cores(background=True))

    def _guard_of(
        self, chosen: NDArray[np.bool_], dense: NDArray[np.bool_], owners: object, overlapped: bool
    ) -> Guard:
        regions = self._regions[chosen]
        regions["size"] *= (dense & self._is_copied)[chosen]
        parts = self._parts if chosen.all() else list(compress(self._parts, chosen.tolist()))
        return Guard(parts, self._name, regions, owners, overlapped)

    def _pin(self, device: int) -> None:
        with translated("save", self._name):
            self._arena.pin(device, resources.cores())
        if self._arena.pin_refused():
            log_pin_refused()

    def _view(self, index: int, part: Part) -> torch.Tensor:
        dtype = self._dtypes[index]
        if dtype not in self._typed:
            whole = len(self._bytes) // _ALIGNMENT * _ALIGNMENT
            self._typed[dtype] = self._bytes[:whole].view(dtype)
        count, first = (part.stop - part.start) // dtype.itemsize, self._offsets.item(index)
        return self._typed[dtype].as_strided((count,), (1,), first // dtype.itemsize)

    def _rearrange(self, index: int) -> None:
        part = self._parts[index]
        into = self._view(index, part)
        step = STAGING_BYTES // into.element_size()  # torch makes a dense copy on the device first.
        for at in range(0, len(into), step):
            gather(into[at : at + step], part.tensor, part.start // into.element_size() + at)

    def _start(
        self, chosen: NDArray[np.bool_], storages: list[torch.UntypedStorage], threads: int
    ) -> Transfer[_native.Snapshot]:
        regions, offsets = self._regions[chosen], self._offsets[chosen]
        streams = current_streams(_devices_of(regions))
        transfer = Transfer(_native.Snapshot(self._arena, threads), "save", self._name)
        self._transfers.append(transfer)
        transfer.start(lambda: transfer.native.submit(storages, regions, offsets, streams))
        return transfer

    def fence(self) -> None:
        """After it, changes to the deferred parts no longer reach the snapshot either."""
        self._queued.wait()
        call = object()
        try:
            self._fences.add(call)
            if self._deferred_devices - {HOST} and not self._fenced:
                self._fenced.append(self._complaint())
            if (transfer := self._deferred) is not None:
                streams = current_streams(self._deferred_devices)
                transfer.start(lambda: transfer.native.fence(streams))
        finally:
            self._fences.discard(call)

    def _complaint(self) -> CheckpointError | None:
        try:
            if (guard := self._guard) is not None:
                guard.check_versions()
        except CheckpointError as error:
            return error
        return None

    def finish(self) -> list[Part]:
        """Wait for the copies, and return the parts as they lie in the arena."""
        if (deferred := self._deferred) is not None:
            deferred.wait(self._meter)
            assert self._guard is not None
            self._guard.check()
            self._guard.check_copies(self._copies)
        self._queued.set()
        for transfer in self._transfers:
            transfer.run(transfer.native.wait_for_copies, self._meter)
        self._close_transfers()
        self._reusable = True
        if self._deferred_devices - {HOST}:
            # Those copies were only queued. A write counts until they have run or been fenced.
            complaint = self._complaint()
            if error := self._fenced[0] if self._fenced else complaint:
                raise error
        self._guard = None
        self._tensors = []  # Those that the caller has dropped need not outlast the write.
        with gc_paused():
            return [
                part
                if part.settled
                else Part(self._view(index, part), 0, part.stop - part.start, part.kind, part.store)
                for index, part in enumerate(self._parts)
            ]

    def _close_transfers(self) -> None:
        """Close all but a transfer that a ``fence`` is using.

        Waiting for that fence could deadlock: a signal handler may have interrupted it, and may now
        be waiting for this save.
        """
        deferred, self._deferred = self._deferred, None
        while self._transfers:
            transfer = self._transfers.pop()
            if transfer is not deferred or not self._fences:
                transfer.close()  # Otherwise it closes itself, once the fences let go of it.

    def release(self) -> None:
        """Give the arena back, unless a copy into it may still be running."""
        self._queued.set()
        self._close_transfers()
        if self._reusable:
            _spare[:] = [self._arena]
        del self._arena, self._bytes, self._typed, self._parts, self._tensors
        self._guard = None
