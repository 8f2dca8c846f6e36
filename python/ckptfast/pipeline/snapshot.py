"""Copies a save's tensors into a reused arena, so that training can go on while it is written."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ckptfast import _native
from ckptfast.format.bases import Indices
from ckptfast.pipeline import resources
from ckptfast.pipeline.arena import Arena
from ckptfast.pipeline.arrival import Arrival
from ckptfast.pipeline.devices import current_streams, native_device
from ckptfast.pipeline.staging import gather
from ckptfast.pipeline.table import ABSENT, DENSE, STRIDED, Guard, Mask, TensorTable
from ckptfast.pipeline.transfer import HOST, Transfer, translated
from ckptfast.runtime import waiting
from ckptfast.runtime.progress import Meter
from ckptfast.storage.failures import clean_up

_Copies = Transfer["_native.Snapshot"]


class Excess(NamedTuple):
    """The first ``rows`` of a table, for which a snapshot has no room, and how to get the rest."""

    rows: Mask
    rest: Callable[[], TensorTable]


class Snapshot:
    """A copy of the last of the ``wanted`` rows of a table, as many as ``arena`` has room for.

    ``begin``, ``settle`` and ``fence`` are for the training thread, and ``finish`` for the one that
    saves. Either ends it with ``release``.
    """

    def __init__(
        self, arena: Arena, table: TensorTable, wanted: Mask, name: str, timeout: float
    ) -> None:
        self._arena, self._table, self._name = arena, table, name
        offsets, size = table.pack(wanted)
        self.excess: Mask = wanted & (size - offsets > arena.room)
        """The wanted rows that it does not hold."""
        self._rows = wanted & ~self.excess
        self._offsets, self._size = table.pack(self._rows) if size > arena.room else (offsets, size)
        self._addresses = self._offsets + arena.address
        arena.used = max(arena.used, self._size)
        self._meter = Meter(timeout)
        self._transfers: list[_Copies] = []
        self._urgent: tuple[_Copies, set[int]] | None = None  # With the devices that they read.
        self._deferred: _Copies | None = None
        self._deferred_devices: set[int] = set()
        self._guard: Guard | None = None  # Of the rows that are being copied.
        self._queued = waiting.Latch()
        self._fences: set[object] = set()  # One for each call of ``fence`` under way.
        self._has_gpus = self._reusable = False
        self._arrival: Arrival | None = None

    def begin(self, deferred: Mask) -> None:
        """Start the copies, except those of the ``deferred`` rows."""
        table, described = self._table, self._table.described()
        now = self._rows & (described.rows["state"] == DENSE)
        if described.has(STRIDED):
            self._gather(self._rows & ~now)
        self._pin(self._devices_of(now))
        # A later write must be noticed: by the guard's sample on the host, or by a GPU's hash.
        is_guarded = (table.rows["device"] == HOST) | table.rows["hashed"]
        self._later = now & deferred & (table.rows["state"] == DENSE) & is_guarded
        now &= ~self._later
        self._guard = Guard(table, self._name, ~self._later, now)
        if now.any():
            self._urgent = self._start(described, now, resources.cores()), self._devices_of(now)

    def settle(self) -> None:
        """Wait, or make the GPU streams wait, until all but the deferred rows may be changed."""
        if self._urgent is not None:
            self._hold_back(*self._urgent)
        assert self._guard is not None
        self._guard.check()
        self._urgent = self._guard = None
        if (later := self._later).any():
            self._guard = Guard(self._table, self._name, later, later, overlapped=True)
            self._deferred_devices = self._devices_of(later)
            self._deferred = self._start(self._table, later, resources.cores(background=True))

    def _devices_of(self, rows: Mask) -> set[int]:
        return set(self._table.rows["device"][rows].tolist())

    def _pin(self, devices: set[int]) -> None:
        """Pin the arena if any of these devices is a GPU."""
        if gpus := devices - {HOST}:
            self._has_gpus = True
            with translated("save", self._name):
                self._arena.pin(min(gpus), self._size)

    def _gather(self, rows: Mask) -> None:
        """Copy strided rows through torch: on a GPU into a buffer there, which the engine reads."""
        table, offsets = self._table[rows], self._offsets[rows]
        arena = torch.frombuffer(self._arena.native, dtype=torch.uint8)
        batches = [(table[at], offsets[at]) for at in table.batches(STRIDED)]
        packed = [some.pack(np.ones(len(some), bool)) for some, _ in batches]
        buffers: dict[int, torch.Tensor] = {}
        transfer = None
        for (some, offsets), (places, _) in zip(batches, packed, strict=True):
            for first, end in zip(*some.runs(), strict=True):
                run = np.arange(first, end)
                tensor = some.tensors[some.rows["piece"][first]]
                if (device := native_device(tensor)) is None or device == HOST:
                    into = arena[offsets[first] :]
                else:
                    if device not in buffers:
                        size = max(size for _, size in packed)
                        buffers[device] = torch.empty(size, dtype=torch.uint8, device=tensor.device)
                    into = buffers[device][places[first] :]
                    some.point_at(run, places[run] + buffers[device].data_ptr(), device)
                into = into[: some.rows["size"][run].sum()].view(tensor.dtype)
                gather(into, tensor, int(some.rows["start"][first]) // tensor.itemsize)
            if (staged := some.rows["state"] == DENSE).any():
                self._pin(devices := set(some.rows["device"][staged].tolist()))
                some.owners, transfer = buffers, transfer or self._open(1)
                self._submit(transfer, some[staged], offsets[staged])
                self._hold_back(transfer, devices)  # The next batch overwrites the buffers.

    def _open(self, threads: int) -> _Copies:
        transfer = Transfer(_native.Snapshot(self._arena.native, threads), "save", self._name)
        self._transfers.append(transfer)
        return transfer

    def _start(self, table: TensorTable, rows: Mask, threads: int) -> _Copies:
        """Start to copy dense rows in a new transfer."""
        self._submit(transfer := self._open(threads), table[rows], self._offsets[rows])
        return transfer

    def _submit(self, transfer: _Copies, table: TensorTable, offsets: Indices) -> None:
        """Start to copy each row of a table to its item of ``offsets``."""
        regions, firsts = table.regions()
        streams = current_streams(set(regions["device"].tolist()))
        transfer.start(
            lambda: transfer.native.submit(table.owners, regions, offsets[firsts], streams)
        )

    def _hold_back(self, transfer: _Copies, devices: set[int]) -> None:
        """Wait for the copies on the host, and make this thread's streams wait for the others."""
        transfer.wait(self._meter)
        streams = current_streams(devices)
        transfer.start(lambda: transfer.native.fence(streams))

    def fence(self) -> None:
        """Wait, or make the GPU streams wait, until the deferred rows may be changed too."""
        self._queued.wait()
        call = object()
        try:
            self._fences.add(call)
            if (transfer := self._deferred) is not None:
                streams = current_streams(self._deferred_devices)
                transfer.start(lambda: transfer.native.fence(streams))
        finally:
            self._fences.discard(call)

    def finish(self) -> TensorTable:
        """Wait for the copies on the host, and return a table of the rows as they lie in the arena.

        GPUs may still be filling it, as its ``arrival`` tells.
        """
        if (deferred := self._deferred) is not None:
            deferred.wait(self._meter)
            assert self._guard is not None
            self._guard.check()
            self._guard.check_copies(self._addresses)
        self._guard = None
        self._queued.set()
        self._table.release()  # The transfers hold what they still read.
        table = self._table[np.arange(len(self._table))]
        table.is_live, table.owners, table.rows["state"] = False, self._arena.native, ABSENT
        table.point_at(self._rows, self._addresses[self._rows])
        if self._has_gpus:
            table.arrival = arrival = Arrival(self._arena.address, self._size)
            # On a thread of its own, so that slow storage does not keep dropped tensors alive.
            waiting.start(lambda: self._await_gpus(table, arrival))
            self._arrival = arrival
        else:
            self._close_transfers()
            self._reusable = True
        return table

    def _await_gpus(self, table: TensorTable, arrival: Arrival) -> None:
        """Wait for one range after another, and announce each. The last ends the transfers."""
        try:
            table.gpu_hashes(self._meter)  # Until then the kernels hold all the live tensors.
            for end, arrived in zip(arrival.ends, arrival.arrived, strict=True):
                self._await_range(end)
                if end == arrival.ends[-1]:
                    self._close_transfers()
                    self._reusable = True
                arrived.set()
        except BaseException as error:
            arrival.error = error
            for arrived in arrival.arrived:
                arrived.set()

    def _await_range(self, end: int) -> None:
        """Wait for the copies into the arena's first ``end`` bytes."""
        for transfer in self._transfers:
            transfer.run(functools.partial(transfer.native.wait_for_copies, end), self._meter)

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
        if self._arrival is not None:
            self._arrival.arrived[-1].wait()
        if self._transfers:  # Closing one waits for its GPUs, which may have stalled.
            clean_up(self._close_transfers, None)
        if self._reusable:
            self._arena.give_back()
        del self._arena, self._table
        self._urgent = self._guard = None
