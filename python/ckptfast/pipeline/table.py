"""The table of the memory that a save reads, with one row for each chunk, and its guard.

A state may have 40,000 tensors, so the facts about them are read once, by ``map``, into NumPy
columns. Planning, hashing, the snapshot and the writer then all choose rows of this one table.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from ckptfast import _native
from ckptfast.errors import CheckpointError
from ckptfast.format.bases import Hashes, Indices, Records
from ckptfast.format.schema import CHUNK_SIZE, HAS_INFINITY, HAS_NAN, ChunkTable, Kind
from ckptfast.pipeline import strided
from ckptfast.pipeline.arrival import Arrival
from ckptfast.pipeline.devices import dense_devices
from ckptfast.pipeline.gpu_hashes import GpuHashes
from ckptfast.pipeline.staging import STAGING_BYTES
from ckptfast.pipeline.transfer import HOST, REGION
from ckptfast.records import KeyPath, key_name
from ckptfast.runtime.progress import Meter

T = TypeVar("T")
Mask = npt.NDArray[np.bool_]

DENSE, STRIDED, ABSENT = range(3)
"""The engine can read a row's bytes, or they must be gathered, or a snapshot has left them out."""
ROW = np.dtype(
    [
        ("piece", "i8"),  # The position in ``TensorTable.tensors``.
        ("start", "i8"),  # In bytes, within the piece's elements taken in row-major order.
        ("size", "i8"),
        ("address", "i8"),
        ("strided", "i8"),  # As in the engine's ``Region``. Only ``described`` sets it.
        ("device", "i4"),
        ("state", "u1"),
        ("store", "?"),  # False to hash the chunk without writing it.
        ("hashed", "?"),  # A GPU has hashed it, or will before any later work there can change it.
    ],
    align=True,
)
ALIGNMENT = 64

_AT_ONCE = 256
"""So few tensors stay in the CPU's cache from one question about them to the next."""
_NBYTES, _DTYPE, _VERSION = map(attrgetter, ("nbytes", "dtype", "_version"))

# Masks hold infinities, and so does a best loss so far. Some buffers start out as NaN.
_SIGNS_OF_DIVERGENCE = {
    "weight": HAS_NAN | HAS_INFINITY,
    "optimizer": HAS_NAN | HAS_INFINITY,
    "other": HAS_NAN,
    "buffer": 0,
}


class Part(NamedTuple):
    """Bytes ``start`` to ``stop`` of a local tensor of any strides, taken in row-major order.

    ``start`` is a multiple of the chunk size, and so is ``stop`` unless it is the tensor's end.
    """

    tensor: torch.Tensor
    start: int
    stop: int
    kind: Kind = "other"


class TensorTable:
    """The chunks of some plain local tensors, called pieces, as they lie in memory now.

    ``table[rows]`` is a table of the same pieces with only those rows. A table keeps its memory
    alive, even if the user assigns other ``.data`` to a tensor.

    Args:
        kinds, paths: The kind of each piece, and its key for error messages.
        wrappers: The ``DTensor``s that own the pieces at the positions ``wrapped``. An in-place
            operation on one is counted on it, and not on its local tensor.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        kinds: Sequence[Kind],
        paths: Sequence[KeyPath | None],
        wrappers: Sequence[torch.Tensor] = (),
        wrapped: Sequence[int] | Indices = (),
    ) -> None:
        self.tensors, self.kinds, self.paths = list(tensors), kinds, paths
        self.wrappers, self.wrapped = wrappers, np.asarray(wrapped, np.intp)
        self.is_live = True
        """False for the table of a snapshot."""
        self.arrival: Arrival | None = None
        """Of a snapshot that GPUs may still be filling. What reads a row waits for it."""
        self.dtypes: list[torch.dtype] = []
        storages: list[torch.UntypedStorage] = []
        versions: list[int] = []
        columns = np.empty((4, len(tensors)), np.uint64)
        devices, states = np.zeros((2, len(tensors)), np.int32)
        for first in range(0, len(tensors), _AT_ONCE):
            at = slice(first, first + _AT_ONCE)
            some = self.tensors[at]
            versions += _versions_of(some)
            storages += map(torch.Tensor.untyped_storage, some)
            facts = chain(
                map(torch.Tensor.data_ptr, some),
                map(_NBYTES, some),
                map(torch.UntypedStorage.data_ptr, storages[at]),
                map(torch.UntypedStorage.nbytes, storages[at]),
            )
            columns[:, at] = np.fromiter(facts, np.uint64, 4 * len(some)).reshape(4, -1)
            self.dtypes += map(_DTYPE, some)
            found: list[Any] = dense_devices(some, set(self.dtypes[at]))
            if None not in found:
                devices[at] = found
                continue
            for piece, (tensor, device) in enumerate(zip(some, found, strict=True), first):
                if device is None:
                    self.tensors[piece], states[piece] = tensor.detach(), STRIDED
                    device = HOST if tensor.is_cpu else 0
                devices[piece] = device
        self.owners: Any = storages
        self.versions, self.wrapper_versions = versions, _versions_of(wrappers)
        begins, sizes, storage_begins, storage_sizes = columns.view(np.int64)
        self.sizes: Indices = sizes
        room = storage_begins + storage_sizes - begins
        self.is_backed: Mask = (states == DENSE) & (sizes <= room)
        """Whether each piece is dense, and lies within its storage."""
        self.first_rows = first_chunks(self.sizes)
        pieces = np.arange(len(tensors)).repeat(self.first_rows[1:] - self.first_rows[:-1])
        self.rows: Records = np.zeros(len(pieces), ROW)
        rows, starts = self.rows, (np.arange(len(pieces)) - self.first_rows[pieces]) * CHUNK_SIZE
        rows["piece"], rows["start"], rows["store"] = pieces, starts, True
        rows["size"] = np.minimum(self.sizes[pieces] - starts, CHUNK_SIZE)
        rows["address"] = begins[pieces] + starts
        rows["device"], rows["state"] = devices[pieces], states[pieces]
        self._hashes = GpuHashes(len(rows))

    @staticmethod
    def of(parts: Sequence[Part]) -> TensorTable:
        """Return a table of just the chunks of these parts."""
        tensors, kinds = [part.tensor for part in parts], [part.kind for part in parts]
        table = TensorTable(tensors, kinds, [None] * len(parts))
        bounds = np.array([(part.start, part.stop) for part in parts], np.int64).reshape(-1, 2)
        (starts, stops), at = bounds[table.rows["piece"]].T, table.rows["start"]
        table.rows["size"] = np.minimum(table.rows["size"], stops - at)
        return table[(starts <= at) & (at < stops)]

    def __len__(self) -> int:
        return len(self.rows)

    def __copy__(self) -> TensorTable:
        table = object.__new__(TensorTable)
        vars(table).update(vars(self))
        return table

    def __getitem__(self, rows: Mask | Indices) -> TensorTable:
        table = copy.copy(self)
        table.rows = self.rows.compress(rows) if rows.dtype == bool else self.rows.take(rows)
        return table

    def nbytes(self, chosen: Mask) -> int:
        """Return the total size of the chosen rows."""
        return int(self.rows["size"][chosen].sum())

    def has(self, state: int) -> bool:
        """Return whether any row is in this state."""
        return state in self.rows["state"].tobytes()

    def hash_on_gpus(self, name: str) -> None:
        """Queue the hashes of the dense rows on GPUs, on this thread's streams, and do not wait.

        Those rows become ``hashed``, unless their GPU cannot run the kernel. ``name`` is what an
        error says was being worked on.
        """
        rows = self.rows
        if (on_gpu := rows["device"] != HOST).any():
            new = on_gpu & (rows["state"] == DENSE) & ~rows["hashed"]
            queued = self._hashes.queue(self._positions()[new], rows[new], self.owners, name)
            rows["hashed"][new] = queued

    def gpu_hashes(self, meter: Meter) -> Hashes:
        """Wait for the GPUs, and return a hash for each row. It is right for the ``hashed``."""
        return self._hashes.result(meter)[self._positions()]

    def _positions(self) -> Indices:
        """Return where each row is in the table of all the rows."""
        positions: Indices = self.first_rows[self.rows["piece"]] + self.rows["start"] // CHUNK_SIZE
        return positions

    def described(self) -> TensorTable:
        """Return a table in which only the rows that the engine cannot gather are ``STRIDED``."""
        if not self.has(STRIDED):
            return self
        table = self[np.arange(len(self))]
        rows, is_strided = table.rows, table.rows["state"] == STRIDED
        pieces = np.unique(rows["piece"][is_strided]).tolist()
        found = {n: record for n in pieces if (record := strided.describe(self.tensors[n]))}
        records = np.array(list(found.values()), strided.STRIDED)
        places = np.zeros(len(self.sizes), np.int64)
        places[list(found)] = records.ctypes.data + records.itemsize * np.arange(len(records))
        chosen = is_strided & (places[rows["piece"]] != 0)
        table.point_at(chosen, rows["start"][chosen])
        rows["strided"][chosen] = places[rows["piece"][chosen]]
        table.owners = self.owners, records
        return table

    def rows_where(self, test: Callable[[Part], bool]) -> Mask:
        """Return the mask of the rows whose whole piece passes ``test``."""
        parts = map(Part, self.tensors, [0] * len(self.sizes), self.sizes.tolist(), self.kinds)
        chosen: Mask = np.fromiter(map(test, parts), bool)[self.rows["piece"]]
        return chosen

    def runs(self, *labels: npt.NDArray[Any]) -> tuple[Indices, Indices]:
        """Return the first row and the end of each run of consecutive chunks of one piece.

        A run also ends wherever one of ``labels``, which have an item for each row, changes.
        """
        rows = self.rows
        is_edge = np.ones(len(rows) + 1, bool)
        is_edge[1:-1] = rows["start"][1:] != rows["start"][:-1] + CHUNK_SIZE
        for column in rows["piece"], *labels:
            is_edge[1:-1] |= column[1:] != column[:-1]
        edges = is_edge.nonzero()[0]
        return edges[:-1], edges[1:]

    def regions(self) -> tuple[Records, Indices]:
        """Return dense rows as the engine's ``REGION``s, and the first row of each region."""
        rows = self.rows
        assert (rows["state"] == DENSE).all(), "the snapshot lacks a part of a tensor"
        if self.arrival is not None and len(rows):
            self.arrival.wait(rows)
        firsts, ends = self.runs(rows["address"] - rows["start"], rows["store"])
        regions = np.zeros(len(firsts), REGION)
        for field in "address", "device", "store", "strided":
            regions[field] = rows[field][firsts]
        regions["size"] = rows["start"][ends - 1] + rows["size"][ends - 1] - rows["start"][firsts]
        return regions, firsts

    def batches(self, state: int) -> Iterator[Indices]:
        """Yield all the rows in order, in batches whose rows in ``state`` fit a staging buffer."""
        staged = np.cumsum(self.rows["size"] * (self.rows["state"] == state))
        limits = range(STAGING_BYTES, int(staged[-1]) if len(self) else 0, STAGING_BYTES)
        cuts = [int(staged.searchsorted(limit, "right")) for limit in limits]
        for first, end in pairwise([0, *cuts, len(self)]):
            yield np.arange(first, end)

    def as_they_arrive(self, chosen: Mask) -> list[Mask]:
        """Divide the chosen rows, in order, so that a part can be read before the next is there."""
        if self.arrival is None:
            return [chosen]
        ranges = self.arrival.ranges_of(self.rows)
        return [chosen & (ranges == n) for n in np.unique(ranges[chosen])] or [chosen]

    def pack(self, chosen: Mask) -> tuple[Indices, int]:
        """Return each row's offset in an aligned buffer of the chosen rows, and its size."""
        padded = (self.rows["size"] + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT * chosen
        return np.cumsum(padded) - padded, int(padded.sum())

    def point_at(self, rows: Mask | Indices, addresses: Indices, device: int = HOST) -> None:
        """Record that these rows have been copied to ``addresses``. The caller keeps that alive."""
        for field, value in ("address", addresses), ("device", device), ("state", DENSE):
            self.rows[field][rows] = value

    def value_of(self, piece: int) -> torch.Tensor:
        """Return a live piece, or its whole copy in a snapshot as a flat tensor."""
        if self.is_live:
            return self.tensors[piece]
        if self.arrival is not None:
            self.arrival.wait(self.rows[self.first_rows[piece] : self.first_rows[piece + 1]])
        arena = np.frombuffer(self.owners, np.uint8)
        start = self.rows["address"][self.first_rows[piece]] - arena.ctypes.data
        return torch.from_numpy(arena[start:][: self.sizes[piece]]).view(self.dtypes[piece])

    def is_finite(self, written: ChunkTable) -> bool:
        """Return whether the writer's result for these rows shows no sign of a diverged run."""
        flagged = written["flags"].nonzero()[0]
        pieces, flags = self.rows["piece"][flagged].tolist(), written["flags"][flagged].tolist()
        return not any(
            flag & _SIGNS_OF_DIVERGENCE[self.kinds[piece]]
            for piece, flag in zip(pieces, flags, strict=True)
        )

    def release(self) -> None:
        """Drop the references to the live tensors, so that those the caller drops are freed."""
        self.tensors, self.wrappers, self.owners = [], (), None


def first_chunks(sizes: Indices) -> Indices:
    """Return the number of chunks before each piece of these sizes, and then their total."""
    firsts = np.zeros(len(sizes) + 1, np.intp)
    firsts[1:] = ((sizes + (CHUNK_SIZE - 1)) // CHUNK_SIZE).cumsum()
    return firsts


def pick(items: Sequence[T], positions: Indices) -> Sequence[T]:
    """Return the items at these positions, which are ascending and distinct."""
    if len(positions) == len(items):
        return items
    return list(map(items.__getitem__, positions.tolist()))


def _versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return torch's count of the in-place writes to each tensor; 0 for an inference tensor."""
    try:
        with torch._C.DisableTorchFunctionSubclass():  # The search for overrides is slow.
            return list(map(_VERSION, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


_LARGE = 1 << 20
_BY_A_THREAD = (
    "Another thread or a callback wrote to it. Hold the lock that protects it around the call to "
    "save, or save a clone of it."
)
_BEFORE_THE_STEP = (
    "With overlap=True, only optimizer.step() may write to parameters and optimizer state after a "
    "save. Call wait() before you write to them in another way, or turn overlap off."
)


def changed_error(path: KeyPath | None, name: str, advice: str = _BY_A_THREAD) -> CheckpointError:
    """Return the error for a tensor that was written to while the save to ``name`` read it."""
    what = "a tensor" if path is None else repr(key_name(path))
    return CheckpointError(
        f"Cannot save {name}: {what} changed while it was being read, so nothing was "
        f"committed. {advice}"
    )


class Guard:
    """Notices writes to live tensors that a save is reading, so that it never commits torn values.

    It watches the version counters of the pieces of the rows ``watched``, and a sample of the
    values in the rows ``sampled``. torch does not count a write through ``.data`` or NumPy, and
    counts others only when they end, but the sample shows those. It covers all host memory that is
    ``overlapped`` with training, and otherwise the large tensors that no other process shares.
    """

    def __init__(
        self, table: TensorTable, name: str, watched: Mask, sampled: Mask, overlapped: bool = False
    ) -> None:
        self._table, self._name = copy.copy(table), name  # The copy outlives ``release``.
        self._advice = _BEFORE_THE_STEP if overlapped else _BY_A_THREAD
        rows = table.rows
        self._is_watched = np.zeros(len(table.sizes), bool)
        self._is_watched[rows["piece"][watched]] = True
        self._regions: Records = np.zeros(0, REGION)
        if not overlapped:
            is_large = (table.sizes >= _LARGE) & table.is_live
            if not len(large := is_large.nonzero()[0]):
                return
            is_large[large] = [not storage.is_shared() for storage in pick(table.owners, large)]
            sampled = sampled & is_large[rows["piece"]]
        sampled = sampled & (rows["device"] == HOST) & (rows["state"] == DENSE)
        self._regions, firsts = table[sampled].regions()
        self._first_rows = np.flatnonzero(sampled)[firsts]
        self._samples = _sample(self._regions)

    def check(self) -> None:
        """Raise if a watched tensor has been written to since the table was made."""
        self.check_versions()
        if len(self._regions):
            self._compare(self._regions)

    def release(self) -> None:
        """Stop watching, and drop the references to the live tensors."""
        self._table.release()
        self._regions = self._regions[:0]

    def check_versions(self) -> None:
        """Raise if torch has counted a write to a watched tensor since the table was made."""
        table = self._table
        for tensors, versions, pieces in (
            (table.tensors, table.versions, np.arange(len(table.sizes))),
            (table.wrappers, table.wrapper_versions, table.wrapped),
        ):
            if not tensors:
                continue
            chosen = self._is_watched[pieces].nonzero()[0]
            now, before = _versions_of(pick(tensors, chosen)), pick(versions, chosen)
            if now != before:
                raise self._error(pieces[chosen[np.not_equal(now, before).argmax()]])

    def check_copies(self, addresses: Indices) -> None:
        """Raise if the copies, at an address for each row, caught a write that was undone since."""
        copies = self._regions.copy()
        copies["address"] = addresses[self._first_rows]
        self._compare(copies)

    def _compare(self, regions: Records) -> None:
        """Raise if the sample of any region differs from the one taken at the start."""
        for row in self._first_rows[_sample(regions) != self._samples]:
            raise self._error(self._table.rows["piece"][row])

    def _error(self, piece: int) -> CheckpointError:
        return changed_error(self._table.paths[piece], self._name, self._advice)


def _sample(regions: Records) -> Hashes:
    """Return a hash of a few places in each region of host memory."""
    return np.frombuffer(_native.sample(regions), np.uint64)
