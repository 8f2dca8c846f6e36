"""One rank's part in one incremental save: what it reuses, codes as a delta, or stores whole.

The arrays here have an item for each row of the save's ``TensorTable``, that is, for each chunk.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from ckptfast.errors import CheckpointError, StorageError
from ckptfast.format.bases import LINKED_CHUNK, Hashes, Indices, Records
from ckptfast.format.schema import CHUNK, DELTA_CODEC, Base, ChunkTable
from ckptfast.pipeline.hashing import hash_table
from ckptfast.pipeline.reader import ranges
from ckptfast.pipeline.staging import gather
from ckptfast.pipeline.table import ABSENT, Mask, TensorTable, pick
from ckptfast.pipeline.transfer import PRIOR
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.ranks.operation import Operation, warn_later
from ckptfast.reading.copying import REREAD_LEAST, REREAD_MOST_REMOTE, REREAD_SHARE
from ckptfast.records import key_name
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import DeadlineExceeded, start
from ckptfast.saving.incremental.base_index import BaseIndex
from ckptfast.saving.incremental.state import (
    CHANGED,
    SAME,
    UNKNOWN,
    Buffers,
    Candidate,
    IncrementalState,
    LastShard,
    piece_keys,
    unknown_chunks,
)
from ckptfast.saving.manifest import BaseReference, Report
from ckptfast.saving.shards import LocalShards
from ckptfast.storage.base import Location
from ckptfast.storage.local import LocalLocation

_DELTA_DTYPES = ("bfloat16", "float16", "float32")
_SMALLEST_DELTA = 4096
_WHOLE_AT_MOST = 0.8
"""About what floats compress to. A delta must beat that even if they were stored uncompressed."""
_WORTHWHILE = 0.9
_NEGLIGIBLE = 1024
"""If this many times more bytes change than stay, reuse would keep a whole file for a few bytes."""
_REREAD_MOST = 256 << 20
_WORTH_A_REQUEST = 256 << 20
"""Copying this much takes about as long as asking a store whether the bases are there."""
EVERYTHING = 1
"""Changes are shared as bits, one for each slot. This bit comes first, and stands for them all."""


class Increment:
    """Decides for each chunk of one save whether to reuse it, code it as a delta, or store it.

    ``leave_out`` is for the training thread. The thread that writes then calls ``open``, ``write``,
    ``finish`` and ``committed``, or at any point ``abandon``.
    """

    def __init__(
        self,
        state: IncrementalState,
        operation: Operation,
        shards: LocalShards,
        table: TensorTable,
        target: Location,
        step: int,
        sequence: int,
    ) -> None:
        self._state, self._operation, self._shards = state, operation, shards
        self._target, self._step, self._sequence = target, step, sequence
        self._last, self._previous = state.last, state.previous  # Ctrl-C may reset those.
        self._paths, self._first_rows = table.paths, table.first_rows
        self._piece_of, self._offsets, self._sizes = (
            table.rows[field].copy() for field in ("piece", "start", "size")
        )
        self._has_same_structure = shards.has_structure_of(state.shards)
        if self._has_same_structure:
            self._keys, self._old = state.keys, state.chunks.copy()
        else:
            pieces = zip(shards.tensor_ids.tolist(), shards.origins.tolist(), strict=True)
            self._keys = piece_keys(shards.entries, pieces)
            self._old = self._match_by_key()
        self._new = unknown_chunks(len(table))
        self._is_same: Mask = np.zeros(len(table), bool)
        """The chunks that were hashed before the write, and have the hash that they had."""
        self._left_out: Mask = np.zeros(len(table), bool)
        """Those of them that the snapshot does not hold."""
        self._live: dict[int, torch.Tensor] = {}  # The pieces that have such chunks.
        self._buffers: Buffers = []  # The previous values, whose addresses are in the priors.
        self._written: list[tuple[Indices, ChunkTable]] = []
        self._bases: BaseIndex | None = None
        self._source: BaseIndex | None = None  # It has the bytes of the chunks that were left out.

    def _match_by_key(self) -> Records:
        """Return what the last save knew of each chunk, although the state's structure changed."""
        state, old = self._state, unknown_chunks(len(self._sizes))
        numbers = {key: number for number, key in enumerate(state.keys)}
        found = np.array([numbers.get(key, -1) for key in self._keys], np.intp)
        counts = np.minimum(
            np.append(np.diff(state.first_rows), 0)[found], np.diff(self._first_rows)
        )
        known = ranges(state.first_rows[found], counts)
        old[ranges(self._first_rows[:-1], counts)] = state.chunks[known]
        old[old["raw_size"] != self._sizes] = unknown_chunks(1)
        return old

    def leave_out(
        self,
        table: TensorTable,
        needed: Mask,
        deferred: Mask,
        meter: Meter,
        share: Callable[[int], int] | None,
    ) -> Mask:
        """Return the ``needed`` rows that a snapshot may omit, since the save will not store them.

        Such a chunk has the hash that it had last time. Either this rank can reuse its stored
        bytes and is not about to reread them, or it is still another rank's to store. ``share``
        joins the changes of all ranks. Copying the ``deferred`` rows later beats hashing them now.

        A GPU's hash is there already, so it always counts. A chunk there that stayed the same while
        others changed is frozen: if it fails its rereading, it is taken from the live tensor.
        """
        old, hashed = self._old, table.rows["hashed"]
        known = needed & (old["raw_size"] > 0)
        likely = known & (old["last_time"] != CHANGED) & (hashed | ~(deferred | old["unread"]))
        is_local = self._last is not None and isinstance(self._last.folder, LocalLocation)
        if self._sizes[likely].sum() > (REREAD_LEAST if is_local else _WORTH_A_REQUEST):
            likely |= known & hashed
            opening = start(self._open_bases, BaseIndex.close)
            try:
                self._check_hashes(table, likely, meter)
                while not opening.ended.wait(1):
                    meter.uncounted().advance(1)
            finally:
                with suppress(StorageError, DeadlineExceeded):  # ``open`` will try again.
                    self._source = self._bases = opening.result(0)
        if self._bases is not None:
            is_frozen = hashed & (hashed & needed & ~self._is_same).any()
            self._left_out = self._is_same & self._bases.usable & (is_frozen | ~self._to_reread)
        if share is not None:
            keeps_writer = self._keeps_its_writer(needed & ~self._is_same, share)
            self._left_out |= self._is_same & (old["row"] < 0) & keeps_writer
        pieces = np.flatnonzero(self._by_piece(self._left_out))
        aliases = map(torch.Tensor.detach, pick(table.tensors, pieces))
        self._live = dict(zip(pieces.tolist(), aliases, strict=True))
        return self._left_out

    def _check_hashes(self, table: TensorTable, chosen: Mask, meter: Meter) -> None:
        """Hash the chosen rows, and note in ``_is_same`` which have the last save's hash."""
        hashes = hash_table(table[chosen], str(self._target), meter)
        self._is_same[chosen] = (hashes == self._old["raw_hash"][chosen]).all(axis=1)

    def hash_rows(self, table: TensorTable, chosen: Mask, meter: Meter) -> Hashes:
        """Return and remember the hash of each chosen row, even if the snapshot has left it out."""
        hashes, unknown = self._old["raw_hash"].copy(), chosen & ~self._is_same
        hashes[unknown] = hash_table(table[unknown], str(self._target), meter)
        self._remember(np.flatnonzero(chosen), hashes[chosen])
        return hashes[chosen]

    def _remember(self, positions: Indices, hashes: Hashes) -> Mask:
        """Note the hashes of these rows for the next save, and return which have not changed."""
        old, new = self._old[positions], self._new
        same: Mask = (hashes == old["raw_hash"]).all(axis=1) & (old["raw_size"] > 0)
        new["raw_hash"][positions], new["raw_size"][positions] = hashes, self._sizes[positions]
        last_time = np.where(old["raw_size"] > 0, np.where(same, SAME, CHANGED), UNKNOWN)
        new["last_time"][positions] = last_time
        return same

    def _keeps_its_writer(self, changed: Mask, share: Callable[[int], int]) -> Mask:
        """Return the chunks whose writer stays: the plan holds, and no replica has changed."""
        slots, own = self._state.slots, EVERYTHING
        if self._has_same_structure:
            bits = np.zeros(slots.max(initial=0) + 2, bool)
            bits[slots[self._by_piece(changed) & (slots >= 0)] + 1] = True
            own = int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")
        if (union := share(own)) & EVERYTHING:
            return np.zeros_like(changed)
        anywhere = [slot for slot, bit in enumerate(bin(union)[-2:1:-1]) if bit == "1"]
        return np.isin(slots[self._piece_of], anywhere, invert=True)

    def _open_bases(self) -> BaseIndex:
        """Open the earlier files, and choose the chunks to store again and those to reread."""
        state, old, sizes = self._state, self._old, self._sizes
        bases = BaseIndex(self._last, old["row"].astype(np.intp), self._warn)
        self._longest, raw_bytes = state.longest_chain, int(sizes[old["row"] >= 0].sum())
        retired = bases.to_retire(self._longest)
        same, changed = (old["last_time"] == outcome for outcome in (SAME, CHANGED))
        if self._longest == 1 and sizes[same].sum() * _NEGLIGIBLE < sizes[changed].sum():
            retired |= same
        if state.keeps_restores_quick and bases.work.is_full(raw_bytes):
            self._longest = 2  # A whole chunk may always get its first delta.
            retired |= bases.work.idle_chains_to_end(raw_bytes)
        bases.usable &= ~retired
        # The slice moves on with the run's count of saves, so that short jobs reach all of it too.
        in_turn = bases.usable & (same | (self._longest > 1))
        total = int(sizes[in_turn].sum())
        most = REREAD_MOST_REMOTE if bases.is_remote else _REREAD_MOST
        size = min(max(-(-total // REREAD_SHARE), REREAD_LEAST), most)
        slices = (np.cumsum(sizes[in_turn]) - sizes[in_turn]) // size
        in_turn[in_turn] = slices == self._sequence % (slices.max(initial=0) + 1)
        self._to_reread: Mask = in_turn | old["unread"]
        return bases

    def open(self, table: TensorTable, store: Mask, meter: Meter) -> int:
        """Decide which chunks may be reused or become deltas, and reread a slice of the bases.

        Return an estimate of the bytes that storing the rows ``store`` will take.
        """
        old, self._meter = self._old, meter
        if self._bases is None:
            self._bases = self._open_bases()
        else:
            self._bases.confirm_in_place()
        bases = self._bases
        proven = bases.usable & self._left_out & ~self._to_reread
        unread = old["unread"] & (table.rows["state"] != ABSENT)  # Only what stays needs rereading.
        if (to_check := bases.usable & (unread | table.rows["hashed"])).any():
            self._check_hashes(table, to_check, meter)
        self._priors = priors = np.zeros(len(old), PRIOR)
        priors["raw_hash"], priors["likely_same"] = old["raw_hash"], old["last_time"] != CHANGED
        if self._longest > 1:
            self._arrange_deltas(bases, store, meter)
        in_use = (old["last_time"] == SAME) | (priors["most"] > 0)
        in_use = np.where(old["unread"], self._is_same, in_use)
        chosen = np.flatnonzero(self._to_reread & bases.usable & in_use)
        bases.read(chosen, np.zeros(len(chosen), np.uint64), None, meter)
        bases.usable |= proven  # A read that failed was of other chunks.
        priors["reusable"] = bases.usable
        priors["most"] *= bases.usable
        is_small = bases.usable & ((old["last_time"] != CHANGED) | (priors["most"] > 0))
        return table.nbytes(store & ~is_small)

    def _warn(self, message: str) -> None:
        with self._operation.running():  # The bases may be opened on another thread.
            warn_later(message)

    def _by_piece(self, mask: Mask) -> Mask:
        """Return for each piece whether any of its chunks is in the mask."""
        return np.bincount(self._piece_of, mask, len(self._keys)) > 0

    def _arrange_deltas(self, bases: BaseIndex, store: Mask, meter: Meter) -> None:
        """Give the chunks that may become deltas their previous values and a size limit."""
        priors, shards = self._priors, self._shards
        is_idle = (~self._by_piece(store & (self._old["last_time"] != SAME))).tolist()
        large = np.flatnonzero(self._by_piece(store) & (shards.sizes >= _SMALLEST_DELTA)).tolist()
        candidates = {
            n: Candidate(self._keys[n], int(shards.sizes[n]), entry.kind != "optimizer", is_idle[n])
            for n in large
            if (entry := shards.entries[shards.tensor_ids[n]]).dtype in _DELTA_DTYPES
        }
        columns, pieces = np.zeros((3, len(self._keys)), np.uint64), list(candidates)
        self._buffers, *flags = self._previous.arrange(list(candidates.values()))
        columns[0, pieces] = [0 if each is None else each.ctypes.data for each in self._buffers]
        columns[1:, pieces] = flags
        addresses, filled, expected = columns[:, self._piece_of]
        kept = store & (addresses > 0)
        priors["previous"][kept] = (addresses + self._offsets.astype(np.uint64))[kept]
        may = kept & bases.usable & (bases.depths < self._longest) & (filled | expected > 0)
        missing = np.flatnonzero(may & (filled == 0) & ~self._is_same)
        bases.read(missing, priors["previous"][missing], self._buffers, meter)
        alone = np.minimum(bases.whole_bytes, _WHOLE_AT_MOST * self._sizes)
        priors["most"][may] = _WORTHWHILE * alone[may]

    def write(self, writer: ContainerWriter, table: TensorTable, positions: Indices) -> ChunkTable:
        """Do what ``writer.write(table)`` does, but give a reused chunk a stored size of 0.

        ``table`` has the rows at ``positions`` in the table of the whole save.
        """
        old, priors, store = self._old[positions], self._priors[positions], table.rows["store"]
        rows = np.zeros(len(positions), CHUNK)
        rows["raw_hash"], rows["raw_size"] = old["raw_hash"], self._sizes[positions]
        to_read = np.flatnonzero(~self._is_same[positions] | (store & ~priors["reusable"]))
        for batch in table[to_read].batches(ABSENT):
            some = table[at := to_read[batch]]
            recovered = self._recover(some, positions[at])
            rows[at] = writer.write(some, priors[at], (self._buffers, recovered))
        same = self._remember(positions, rows["raw_hash"])
        if (lost := self._left_out[positions] & ~same).any():
            raise self._lost(positions[lost][0])
        rows["flags"] = np.where(same & (rows["stored_size"] == 0), old["flags"], rows["flags"])
        self._new["flags"][positions] = rows["flags"]
        self._written.append((positions[store], rows[store]))
        return rows

    def _recover(self, table: TensorTable, positions: Indices) -> torch.Tensor:
        """Bring back the rows that the snapshot left out, and return the buffer that holds them.

        They are needed only if the save has lost its bases, as when a local tier fails, or finds
        them damaged. They come from the files that were opened at the call, or else from the live
        tensors. ``write`` then compares their hashes with those of the call.
        """
        left_out = self._left_out[positions]
        offsets, size = table.pack(left_out)
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        chunks, offsets = positions[left_out], offsets[left_out]
        table.point_at(left_out, addresses := offsets + buffer.data_ptr())
        table.rows["hashed"][left_out] = False  # ``write`` has the better error for them.
        failed = np.ones(len(chunks), bool)
        if self._source is not None:
            stored = self._old["row"][chunks] >= 0
            unreadable = self._source.read(chunks[stored], addresses[stored], buffer, self._meter)
            failed = ~stored | np.isin(chunks, unreadable)
        for chunk, offset in zip(chunks[failed], offsets[failed], strict=True):
            live = self._live[self._piece_of[chunk]]
            into = buffer[offset : offset + self._sizes[chunk]].view(live.dtype)
            gather(into, live, int(self._offsets[chunk]) // live.itemsize)
        return buffer

    def _lost(self, chunk: int) -> CheckpointError:
        """Return the error for a chunk whose value at the call is nowhere any more."""
        self._state.chunks["last_time"] = CHANGED  # So the next save copies everything.
        name = key_name(self._paths[self._piece_of[chunk]] or ())
        return CheckpointError(
            f"Cannot save {self._target}: the earlier checkpoint that held {name!r} was lost "
            "during this save, and the tensor has changed since. Nothing was committed. Save "
            "again, and that save will be a full one."
        )

    def finish(self) -> tuple[dict[str, bytes], list[BaseReference], int]:
        """Link the bases into the new folder. Return the shard's sections, bases and their size."""
        bases = self._bases
        assert bases is not None
        order, rows = (np.concatenate(column) for column in zip(*self._written, strict=True))
        self._new["row"][order] = np.arange(len(order))
        reused, is_delta = rows["stored_size"] == 0, rows["codec"] == DELTA_CODEC
        self._learn_which_deltas_pay(bases, order, reused, is_delta)
        built_on = np.zeros(len(self._old), bool)
        built_on[order] = reused | is_delta
        if not built_on.any():
            return {}, [], 0

        needed, old = bases.files_under(built_on), bases.chunks[order]
        renumbered = np.zeros(needed.max() + 1, np.uint32)
        renumbered[needed] = range(1, len(needed) + 1)
        table = np.zeros(len(order), LINKED_CHUNK)
        table["chunk"], table[reused] = rows, old[reused]
        chunks, links = table["chunk"], table["link"]
        chunks["file"][reused] = renumbered[old["chunk"]["file"][reused]]
        links["parent_file"][is_delta] = old["chunk"]["file"][is_delta]
        links["parent_row"][is_delta] = old["link"]["row"][is_delta]
        links["parent_hash"][is_delta] = old["chunk"]["raw_hash"][is_delta]
        with_parent = chunks["codec"] == DELTA_CODEC
        links["parent_file"][with_parent] = renumbered[links["parent_file"][with_parent]]
        files = bases.file_records(needed)
        sections = {"chunks": chunks.tobytes(), "links": links.tobytes(), "bases": files.tobytes()}
        references = [
            (save_id.hex(), bases.link_or_refer(save_id, self._target, self._step))
            for save_id in files["save_id"].tolist()
        ]
        return sections, references, int(files["size"].sum())

    def _learn_which_deltas_pay(
        self, bases: BaseIndex, order: Indices, reused: Mask, is_delta: Mask
    ) -> None:
        """Record which pieces were stored as deltas. A failure counts only at a chain's start."""
        tried, paid = np.zeros((2, len(self._old)), bool)
        paid[order] = is_delta
        tried[order] = ~reused & (self._priors["most"][order] > 0)
        tried &= (bases.depths == 1) & (bases.whole_bytes > self._sizes / 4)
        pays = self._by_piece(paid)
        for piece in np.flatnonzero(self._by_piece(tried | paid)).tolist():
            self._previous.record_trial(self._keys[piece], bool(pays[piece]))

    def _close(self) -> None:
        for files in self._bases, self._source:
            if files is not None:
                files.close()

    def abandon(self, goes_on: bool) -> None:
        """Close the bases, unless the save ``goes_on`` elsewhere and will need their bytes."""
        if not (goes_on and self._left_out.any()):
            self._close()
        if self._bases is not None:
            self._previous.clear()

    def move_to(self, target: Location) -> None:
        """After ``abandon``: start again at a place that has none of the bases."""
        self._state.reset()
        self._target, self._bases, self._has_same_structure = target, None, False
        self._last, self._previous = None, self._state.previous
        self._new, self._written = unknown_chunks(len(self._old)), []
        self._old["last_time"] = CHANGED

    def committed(self, rank: int, save_id: bytes, report: Report, slots: list[int]) -> None:
        """Make this save the one that the next builds on. ``slots`` is by tensor id."""
        self._close()
        state, digest = self._state, bytes.fromhex(report.digest)
        bases = tuple(Base(id_, step, [[rank, rank + 1]]) for id_, step in report.bases)
        state.last = state.shards = None  # In case Ctrl-C falls in between.
        state.keys, state.first_rows, state.chunks = self._keys, self._first_rows, self._new
        state.slots = np.array(slots, np.intp)[self._shards.tensor_ids]
        state.shards = self._shards
        state.last = LastShard(self._target, self._step, rank, save_id, digest, bases)
