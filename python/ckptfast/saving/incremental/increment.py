"""One rank's part in one incremental save: what it reuses, codes as a delta, or stores whole.

The arrays here have an item for each chunk of each piece that the rank holds, in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, groupby, pairwise

import numpy as np
import torch

from ckptfast.errors import CheckpointError, StorageError
from ckptfast.format.bases import LINKED_CHUNK, Indices, Records
from ckptfast.format.schema import CHUNK, CHUNK_SIZE, DELTA_CODEC, Base, ChunkTable, TensorEntry
from ckptfast.pipeline.hashing import hash_parts
from ckptfast.pipeline.reader import ranges
from ckptfast.pipeline.staging import STAGING_BYTES, gather
from ckptfast.pipeline.transfer import PRIOR
from ckptfast.pipeline.writer import ContainerWriter, Part
from ckptfast.ranks.operation import Operation, warn_later
from ckptfast.records import key_name
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import DeadlineExceeded, start
from ckptfast.saving.holdings import Assignment, Holdings
from ckptfast.saving.incremental.base_index import Foundation
from ckptfast.saving.incremental.previous import Buffers, Candidate
from ckptfast.saving.incremental.restore_work import Mask
from ckptfast.saving.incremental.state import (
    CHANGED,
    KNOWN_CHUNK,
    SAME,
    UNKNOWN,
    IncrementalState,
    LastShard,
    piece_keys,
)
from ckptfast.saving.spans import Span
from ckptfast.storage.base import Location
from ckptfast.storage.local import LocalLocation

_DELTA_DTYPES = ("bfloat16", "float16", "float32")
_SMALLEST_DELTA = 4096
_WHOLE_AT_MOST = 0.8
"""About what floats compress to. A delta must beat that even if they were stored uncompressed."""
_WORTHWHILE = 0.9
_NEGLIGIBLE = 1024
"""If this many times more bytes change than stay, reuse would keep a whole file for a few bytes."""
REREAD_SHARE, REREAD_LEAST, _REREAD_MOST, REREAD_MOST_REMOTE = 64, 2 << 20, 256 << 20, 16 << 20
_WORTH_A_REQUEST = 256 << 20
"""Copying this much takes about as long as asking a store whether the bases are there."""
EVERYTHING = 1
"""Changes are shared as bits, one for each slot. This bit comes first, and stands for them all."""


class Increment:
    """``settle`` is for the training thread. The thread that writes then calls ``open``, ``write``,
    ``finish`` and ``committed``, or at any point ``abandon``.
    """

    def __init__(
        self,
        lineage: IncrementalState,
        operation: Operation,
        entries: Sequence[TensorEntry],
        holdings: Holdings,
        target: Location,
        step: int,
        sequence: int,
    ) -> None:
        self._operation = operation
        self._holdings, self._sequence, pieces = holdings, sequence, holdings.pieces
        self._last, self._previous = lineage.last, lineage.previous  # Ctrl-C may reset those.
        self._lineage, self._target, self._step = lineage, target, step
        self._entries = [entries[piece.tensor] for piece in pieces]
        self._keys = piece_keys(entries, [(piece.tensor, piece.origin) for piece in pieces])
        self._nbytes = np.array([piece.nbytes for piece in pieces], np.intp)
        self._counts = -(-self._nbytes // CHUNK_SIZE)
        self._starts = np.cumsum(self._counts) - self._counts
        self._piece_of = np.repeat(np.arange(len(pieces)), self._counts)
        self._offsets = ranges(np.zeros_like(self._counts), self._counts) * CHUNK_SIZE
        self._sizes = np.minimum(self._nbytes[self._piece_of] - self._offsets, CHUNK_SIZE)
        self._old = self._recall()
        self._new = self._unknown()
        self._vouched: Mask = np.zeros(len(self._sizes), bool)  # Hashed at the call, and the same.
        self._settled: Mask = np.zeros_like(self._vouched)  # And so left out of the snapshot.
        self._buffers: Buffers = []  # The previous values, whose addresses are in the priors.
        self._written: list[tuple[Indices, ChunkTable]] = []
        self._foundation: Foundation | None = None
        self._source: Foundation | None = None  # It has the bytes of the settled chunks.

    def _unknown(self) -> Records:
        chunks = np.zeros(len(self._sizes), KNOWN_CHUNK)
        chunks["row"] = -1
        return chunks

    def _recall(self) -> Records:
        found = np.array([self._lineage.pieces.get(key, (0, 0)) for key in self._keys], np.intp)
        starts, counts = found.reshape(-1, 2).T
        counts, old = np.minimum(counts, self._counts), self._unknown()
        old[ranges(self._starts, counts)] = self._lineage.chunks[ranges(starts, counts)]
        stale = old["raw_size"] != self._sizes
        old[stale] = self._unknown()[stale]
        return old

    def _positions(self, spans: Sequence[Span]) -> tuple[Indices, Indices]:
        """Those of the spans' chunks, and how many each span has."""
        table = np.array([(s.piece, s.chunks.start, len(s.chunks)) for s in spans], np.intp)
        pieces, firsts, counts = table.reshape(-1, 3).T
        return ranges(self._starts[pieces] + firsts, counts), counts

    def _cut(
        self, spans: Sequence[Span], parts: Sequence[Part], labels: Mask | Indices
    ) -> Iterator[tuple[Span, Part, int]]:
        """The spans and their parts, cut wherever the chunks' labels change, with those labels."""
        positions, counts = self._positions(spans)
        values, ends = labels[positions], np.cumsum(counts).tolist()
        edges = np.flatnonzero(values[1:] != values[:-1]) + 1
        inside = np.searchsorted(edges, ends).tolist()
        at, flags, begin = 0, values.tolist(), 0
        for span, part, end, upto in zip(spans, parts, ends, inside, strict=True):
            cuts = [edge for edge in edges[at:upto].tolist() if edge > begin] if at < upto else []
            if not cuts:
                yield span, part, flags[begin]
            for low, high in pairwise([begin, *cuts, end]) if cuts else ():
                start = part.start + (low - begin) * CHUNK_SIZE
                stop = min(part.start + (high - begin) * CHUNK_SIZE, part.stop)
                some = span._replace(chunks=span.chunks[low - begin : high - begin])
                yield some, part._replace(start=start, stop=stop), flags[low]
            at, begin = upto, end

    def settle(
        self,
        spans: Sequence[Span],
        parts: Sequence[Part],
        defer: Callable[[Part], bool] | None,
        meter: Meter,
        share: Callable[[int], int] | None,
    ) -> tuple[list[Span], list[Part]]:
        """Mark the parts that need no snapshot, because the save will not have to store them.

        Such a chunk has the hash that it had last time. Either this rank can reuse its stored
        bytes and is not about to reread them, or it is still another rank's to store. ``share``
        joins the changes of all ranks.
        """
        old, (positions, counts) = self._old, self._positions(spans)
        held, likely = np.zeros((2, len(old)), bool)
        held[positions] = likely[positions] = True
        likely &= (old["raw_size"] > 0) & (old["last_time"] != CHANGED) & ~old["unread"]
        if defer is not None and likely.any():  # Copying them later beats hashing them now.
            likely[positions[np.repeat(list(map(defer, parts)), counts)]] = False
        is_local = self._last is not None and isinstance(self._last.folder, LocalLocation)
        if self._sizes[likely].sum() > (REREAD_LEAST if is_local else _WORTH_A_REQUEST):
            survey = start(self._survey, Foundation.close)
            try:
                self._vouch(spans, parts, likely, meter)
                while not survey.ended.wait(1):
                    meter.uncounted().advance(1)
            finally:
                with suppress(StorageError, DeadlineExceeded):  # ``open`` will try again.
                    self._source = self._foundation = survey.result(0)
        if self._foundation is not None:
            self._settled = self._vouched & self._foundation.usable & ~self._to_reread
        if share is not None:
            is_steady = self._is_steady(held & ~self._vouched, share)
            self._settled |= self._vouched & (old["row"] < 0) & is_steady
        if not self._settled.any():
            return list(spans), list(parts)
        cuts = list(self._cut(spans, parts, self._settled))
        marked = [Part(*part[:5], True, *part[6:]) if flag else part for _, part, flag in cuts]
        return [span for span, _, _ in cuts], marked

    def _vouch(
        self, spans: Sequence[Span], parts: Sequence[Part], likely: Mask, meter: Meter
    ) -> None:
        chosen = [cut for cut in self._cut(spans, parts, likely) if cut[2]]
        positions = self._positions([span for span, _, _ in chosen])[0]
        hashes = hash_parts([part for _, part, _ in chosen], str(self._target), meter)
        self._vouched[positions] = (hashes == self._old["raw_hash"][positions]).all(axis=1)

    def _is_steady(self, changed: Mask, share: Callable[[int], int]) -> Mask:
        """The chunks whose writer stays the same: the plan holds, and no replica has changed."""
        lineage, own = self._lineage, EVERYTHING
        slots, before = lineage.slots, lineage.holdings
        if before is not None and vars(before) == vars(self._holdings):
            bits = np.zeros(slots.max(initial=0) + 2, bool)
            bits[slots[self._by_piece(changed) & (slots >= 0)] + 1] = True
            own = int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")
        if (union := share(own)) & EVERYTHING:
            return np.zeros_like(changed)
        anywhere = [slot for slot, bit in enumerate(bin(union)[-2:1:-1]) if bit == "1"]
        return ~np.isin(slots, anywhere)[self._piece_of]

    def _survey(self) -> Foundation:
        """Open the earlier files, and choose the chunks to store again and those to reread."""
        lineage, old, sizes = self._lineage, self._old, self._sizes
        base = Foundation(self._last, old["row"].astype(np.intp), self._complain)
        self._longest, raw_bytes = lineage.longest_chain, int(sizes[old["row"] >= 0].sum())
        retired = base.to_retire(self._longest)
        same, changed = (old["last_time"] == outcome for outcome in (SAME, CHANGED))
        if self._longest == 1 and sizes[same].sum() * _NEGLIGIBLE < sizes[changed].sum():
            retired |= same
        if lineage.keeps_restores_quick and base.work.is_full(raw_bytes):
            self._longest = 2  # A whole chunk may always get its first delta.
            retired |= base.work.in_the_way(raw_bytes)
        base.usable &= ~retired
        # The slice moves on with the run's count of saves, so that short jobs reach all of it too.
        in_turn = base.usable & (same | (self._longest > 1))
        total = int(sizes[in_turn].sum())
        most = REREAD_MOST_REMOTE if base.is_remote else _REREAD_MOST
        size = min(max(-(-total // REREAD_SHARE), REREAD_LEAST), most)
        slices = (np.cumsum(sizes[in_turn]) - sizes[in_turn]) // size
        in_turn[in_turn] = slices == self._sequence % (slices.max(initial=0) + 1)
        self._to_reread: Mask = in_turn | old["unread"]
        return base

    def open(
        self, stored: Sequence[Span], held: Sequence[Span], parts: Sequence[Part], meter: Meter
    ) -> int:
        """Decide what each chunk may do, and check a slice of the bases. Estimates the bytes."""
        old, mine, self._meter = self._old, np.zeros(len(self._old), bool), meter
        mine[self._positions(stored)[0]] = True
        if self._foundation is None:
            self._foundation = self._survey()
        else:
            self._foundation.confirm()
        base = self._foundation
        proven = base.usable & self._settled
        if (unread := base.usable & old["unread"]).any():  # Only those that stay need rereading.
            self._vouch(held, parts, unread, meter)
        self._priors = priors = np.zeros(len(old), PRIOR)
        priors["raw_hash"], priors["likely_same"] = old["raw_hash"], old["last_time"] != CHANGED
        if self._longest > 1:
            self._arrange_deltas(base, mine, self._longest, meter)
        in_use = (old["last_time"] == SAME) | (priors["most"] > 0)
        in_use = np.where(old["unread"], self._vouched, in_use)
        chosen = np.flatnonzero(self._to_reread & base.usable & in_use)
        base.read(chosen, np.zeros(len(chosen), np.uint64), None, meter)
        base.usable |= proven  # A read that failed was of other chunks.
        priors["reusable"] = base.usable
        priors["most"] *= base.usable
        is_small = base.usable & ((old["last_time"] != CHANGED) | (priors["most"] > 0))
        return int(self._sizes[mine & ~is_small].sum())

    def _complain(self, message: str) -> None:
        with self._operation.running():
            warn_later(message)

    def _by_piece(self, mask: Mask) -> Mask:
        """Whether any chunk of each piece is in the mask."""
        return np.bincount(self._piece_of, mask, len(self._keys)) > 0

    def _arrange_deltas(self, base: Foundation, mine: Mask, longest: int, meter: Meter) -> None:
        priors = self._priors
        is_idle = (~self._by_piece(mine & (self._old["last_time"] != SAME))).tolist()
        large = np.flatnonzero(self._by_piece(mine) & (self._nbytes >= _SMALLEST_DELTA)).tolist()
        pieces = [n for n in large if self._entries[n].dtype in _DELTA_DTYPES]
        candidates = [
            Candidate(
                self._keys[n],
                int(self._nbytes[n]),
                self._entries[n].kind != "optimizer",
                is_idle[n],
            )
            for n in pieces
        ]
        columns = np.zeros((3, len(self._keys)), np.uint64)
        self._buffers, *flags = self._previous.arrange(candidates)
        columns[0, pieces] = [0 if each is None else each.ctypes.data for each in self._buffers]
        columns[1:, pieces] = flags
        addresses, filled, expected = columns[:, self._piece_of]
        kept = mine & (addresses > 0)
        priors["previous"][kept] = (addresses + self._offsets.astype(np.uint64))[kept]
        may = kept & base.usable & (base.depths < longest) & (filled | expected > 0)
        missing = np.flatnonzero(may & (filled == 0) & ~self._vouched)
        base.read(missing, priors["previous"][missing], self._buffers, meter)
        alone = np.minimum(base.whole_bytes, _WHOLE_AT_MOST * self._sizes)
        priors["most"][may] = _WORTHWHILE * alone[may]

    def write(
        self, writer: ContainerWriter, spans: Sequence[Span], parts: Sequence[Part]
    ) -> ChunkTable:
        """As ``writer.write(parts)``. A chunk that is reused has a stored size of 0."""
        positions, counts = self._positions(spans)
        old, priors = self._old[positions], self._priors[positions]
        stored = np.repeat(np.array([span.store for span in spans], bool), counts)
        settled = self._settled[positions]
        needs_work = ~self._vouched[positions] | (stored & ~priors["reusable"])
        busy = np.bincount(np.repeat(np.arange(len(spans)), counts), needs_work, len(spans)) > 0
        worked = np.repeat(busy, counts)

        rows = np.zeros(len(positions), CHUNK)
        rows["raw_hash"], rows["raw_size"] = old["raw_hash"], self._sizes[positions]
        tables, left = [rows[:0]], priors[worked]
        for batch in self._batches(list(compress(spans, busy)), list(compress(parts, busy))):
            tables.append(writer.write(batch, left, self._buffers))
            left = left[len(tables[-1]) :]
        rows[worked] = np.concatenate(tables)
        same = (rows["raw_hash"] == old["raw_hash"]).all(axis=1) & (old["raw_size"] > 0)
        if (settled & ~same).any():
            self._refuse(positions[settled & ~same])
        rows["flags"] = np.where(same & (rows["stored_size"] == 0), old["flags"], rows["flags"])
        for field in "raw_hash", "raw_size", "flags":
            self._new[field][positions] = rows[field]
        last_time = np.where(old["raw_size"] > 0, np.where(same, SAME, CHANGED), UNKNOWN)
        self._new["last_time"][positions] = last_time
        self._written.append((positions[stored], rows[stored]))
        return rows

    def _batches(self, spans: list[Span], parts: list[Part]) -> Iterator[list[Part]]:
        """The parts to write. Settled ones are among them only if the save has lost its bases,
        as when a local tier fails, and their bytes are then brought back a batch at a time."""
        if not any(part.settled for part in parts):
            yield parts
            return
        labels = np.cumsum(self._sizes * self._settled) // STAGING_BYTES
        for _, cuts in groupby(self._cut(spans, parts, labels), key=lambda cut: cut[2]):
            yield self._recovered([cut[:2] for cut in cuts])

    def _recovered(self, batch: list[tuple[Span, Part]]) -> list[Part]:
        """Read settled parts from the files that were opened at the call, or else from the live
        tensors. ``write`` compares their hashes with those of the call."""
        parts, places = [], {}
        for span, part in batch:
            parts.append(part)
            if part.settled:
                size, dtype = part.stop - part.start, part.tensor.dtype
                copy = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu")
                parts[-1] = Part(copy, 0, size, part.kind, part.store)
                first = int(self._starts[span.piece]) + span.chunks.start
                for nth, chunk in enumerate(copy.split(CHUNK_SIZE // dtype.itemsize)):
                    start = (part.start + nth * CHUNK_SIZE) // dtype.itemsize
                    places[first + nth] = chunk, part.tensor, start
        stored = [at for at in places if self._source is not None and self._old["row"][at] >= 0]
        failed = places.keys() - stored
        if self._source is not None:
            addresses = np.array([places[at][0].data_ptr() for at in stored], np.uint64)
            failed.update(
                self._source.read(np.array(stored, np.intp), addresses, parts, self._meter)
            )
        for at in failed:
            gather(*places[at])
        return parts

    def _refuse(self, positions: Indices) -> None:
        self._lineage.chunks["last_time"] = CHANGED  # So the next save copies everything.
        name = key_name(self._entries[self._piece_of[positions[0]]].path)
        raise CheckpointError(
            f"Cannot save {self._target}: the earlier checkpoint that held {name!r} was lost "
            "during this save, and the tensor has changed since. Nothing was committed. Save "
            "again, and that save will be a full one."
        )

    def finish(self) -> tuple[dict[str, bytes], list[tuple[str, int | None]], int]:
        """The shard's sections; the id and the lender of each of its bases; and their size."""
        base = self._foundation
        assert base is not None
        order, rows = (np.concatenate(column) for column in zip(*self._written, strict=True))
        self._new["row"][order] = range(len(order))
        reused, is_delta = rows["stored_size"] == 0, rows["codec"] == DELTA_CODEC
        self._judge_deltas(base, order, reused, is_delta)
        built_on = np.zeros(len(self._old), bool)
        built_on[order] = reused | is_delta
        if not built_on.any():
            return {}, [], 0

        needed, old = base.files_under(built_on), base.chunks[order]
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
        files = base.describe(needed)
        sections = {"chunks": chunks.tobytes(), "links": links.tobytes(), "bases": files.tobytes()}
        ids = files["save_id"].tolist()
        lenders = [(id_.hex(), base.bring(id_, self._target, self._step)) for id_ in ids]
        return sections, lenders, int(files["size"].sum())

    def _judge_deltas(self, base: Foundation, order: Indices, reused: Mask, is_delta: Mask) -> None:
        """A delta that failed counts only if it was the first of its chain."""
        tried, paid = np.zeros((2, len(self._old)), bool)
        paid[order] = is_delta
        tried[order] = ~reused & (self._priors["most"][order] > 0)
        tried &= (base.depths == 1) & (base.whole_bytes > self._sizes / 4)
        pays = self._by_piece(paid)
        for piece in np.flatnonzero(self._by_piece(tried | paid)).tolist():
            self._previous.learn(self._keys[piece], bool(pays[piece]))

    def _close(self) -> None:
        for files in self._foundation, self._source:
            if files is not None:
                files.close()

    def abandon(self, may_redirect: bool) -> None:
        if not (may_redirect and self._settled.any()):
            self._close()
        if self._foundation is not None:
            self._previous.clear()

    def redirect(self, target: Location) -> None:
        """After ``abandon``: start again at a place that has none of the bases."""
        self._lineage.reset()
        self._target, self._foundation = target, None
        self._last, self._previous = None, self._lineage.previous
        self._new, self._written = self._unknown(), []
        self._old["last_time"] = CHANGED

    def committed(
        self,
        rank: int,
        save_id: bytes,
        digest: bytes,
        lenders: Sequence[tuple[str, int | None]],
        assignment: Assignment,
    ) -> None:
        self._close()
        lineage = self._lineage
        bases = tuple(Base(id_, step, [[rank, rank + 1]]) for id_, step in lenders)
        places = zip(self._starts.tolist(), self._counts.tolist(), strict=True)
        lineage.last = None  # In case Ctrl-C falls in between.
        lineage.pieces = dict(zip(self._keys, places, strict=True))
        lineage.chunks, lineage.holdings = self._new, self._holdings
        seats = (assignment.seats.get(piece.tensor) for piece in self._holdings.pieces)
        lineage.slots = np.array([-1 if seat is None else seat.slot for seat in seats], np.intp)
        lineage.last = LastShard(self._target, self._step, rank, save_id, digest, bases)
