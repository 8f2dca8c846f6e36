"""One rank's part in one incremental save: what it reuses, codes as a delta, or stores whole.

The arrays here have an item for each chunk of each piece that the rank holds, in order.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, pairwise

import numpy as np

from ckptfast.errors import CheckpointError
from ckptfast.format.bases import LINKED_CHUNK, Indices, Records
from ckptfast.format.schema import CHUNK, CHUNK_SIZE, DELTA_CODEC, Base, ChunkTable, TensorEntry
from ckptfast.pipeline.chains import ranges
from ckptfast.pipeline.hashing import hash_parts, stamps_of
from ckptfast.pipeline.transfer import PRIOR
from ckptfast.pipeline.writer import ContainerWriter, Part
from ckptfast.progress import Meter
from ckptfast.records import key_name
from ckptfast.saving.foundation import Foundation
from ckptfast.saving.holdings import Piece
from ckptfast.saving.lineage import (
    CHANGED,
    KNOWN_CHUNK,
    SAME,
    UNKNOWN,
    LastShard,
    Lineage,
    PieceKey,
    Stamps,
    piece_keys,
)
from ckptfast.saving.previous import Buffers, Candidate
from ckptfast.saving.restore_work import Mask
from ckptfast.saving.spans import Span
from ckptfast.storage.base import Location

_DELTA_DTYPES = ("bfloat16", "float16", "float32")
_SMALLEST_DELTA = 4096
_WHOLE_AT_MOST = 0.8
"""About what floats compress to. A delta must beat that even if they were stored uncompressed."""
_WORTHWHILE = 0.9
_NEGLIGIBLE = 1024
"""If this many times more bytes change than stay, reuse would keep a whole file for a few bytes."""
REREAD_SHARE, REREAD_LEAST, _REREAD_MOST, REREAD_MOST_REMOTE = 64, 2 << 20, 256 << 20, 16 << 20


class Increment:
    """``settle`` is for the training thread. The thread that writes then calls ``open``, ``write``,
    ``finish`` and ``committed``, or at any point ``abandon``.
    """

    def __init__(
        self,
        lineage: Lineage,
        entries: Sequence[TensorEntry],
        pieces: Sequence[Piece],
        target: Location,
        step: int,
    ) -> None:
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
        self._stamps: Stamps = {}
        self._buffers: Buffers = []  # The previous values, whose addresses are in the priors.
        self._written: list[tuple[Indices, ChunkTable]] = []
        self._foundation: Foundation | None = None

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
        same, changed = (old["last_time"] == outcome for outcome in (SAME, CHANGED))
        if self._lineage.longest_chain == 1 and (
            self._sizes[same].sum() * _NEGLIGIBLE < self._sizes[changed].sum()
        ):
            old["retiring"] |= same
        return old

    def _positions(self, spans: Sequence[Span]) -> tuple[Indices, Indices]:
        """Those of the spans' chunks, and how many each span has."""
        table = np.array([(s.piece, s.chunks.start, len(s.chunks)) for s in spans], np.intp)
        pieces, firsts, counts = table.reshape(-1, 3).T
        return ranges(self._starts[pieces] + firsts, counts), counts

    def _cut(
        self, spans: Sequence[Span], parts: Sequence[Part], mask: Mask
    ) -> Iterator[tuple[Span, Part, bool]]:
        """The spans and their parts, cut wherever the mask changes, with its value."""
        positions, counts = self._positions(spans)
        values, ends = mask[positions], np.cumsum(counts).tolist()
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
    ) -> tuple[list[Span], list[Part]]:
        """Mark the parts that need no snapshot, because the last save has their bytes.

        With ``defer``, frozen weights that show no sign of a change are hashed only by ``write``.
        """
        old = self._old
        likely = (old["raw_size"] > 0) & (old["last_time"] != CHANGED) & ~old["retiring"]
        later: Mask = np.zeros_like(likely)
        frozen: dict[tuple[PieceKey, int], tuple[slice, Part]] = {}
        for span, part in zip(spans, parts, strict=True) if defer else ():
            first = self._starts[span.piece] + span.chunks.start
            own = slice(first, first + len(span.chunks))
            if defer and defer(part):
                likely[own] = False  # Copying it later is better than hashing it now.
            elif (
                part.kind == "weight" and part.start < part.stop and not part.tensor.is_inference()
            ):
                frozen[self._keys[span.piece], span.chunks.start] = own, part
        stamps = stamps_of([part for _, part in frozen.values()], str(self._target), meter)
        self._stamps = dict(zip(frozen, stamps, strict=True))
        for key, (own, _) in frozen.items():
            if self._lineage.stamps.get(key) == self._stamps[key]:
                later[own] = likely[own] & (old["last_time"][own] == SAME)
        if now := [cut[:2] for cut in self._cut(spans, parts, likely & ~later) if cut[2]]:
            positions = self._positions([span for span, _ in now])[0]
            hashes = hash_parts([part for _, part in now], str(self._target), meter)
            self._vouched[positions] = (hashes == old["raw_hash"][positions]).all(axis=1)
        cuts = list(self._cut(spans, parts, self._vouched | later))
        return [span for span, _, _ in cuts], [p._replace(settled=flag) for _, p, flag in cuts]

    def open(self, stored: Sequence[Span], settled: Sequence[Span], meter: Meter) -> int:
        """Look at the earlier files, and decide what each chunk may do. Estimates the bytes."""
        lineage, old = self._lineage, self._old
        mine, is_settled = np.zeros((2, len(old)), bool)
        mine[self._positions(stored)[0]] = is_settled[self._positions(settled)[0]] = True
        rows = np.where(mine, old["row"], -1).astype(np.intp)
        self._foundation = base = Foundation(lineage.last, rows, self._complain)
        longest, raw_bytes = lineage.longest_chain, int(self._sizes[mine].sum())
        retired = base.to_retire(longest) | old["retiring"]
        if lineage.keeps_restores_quick and base.work.is_full(raw_bytes):
            longest = 2  # A whole chunk may always get its first delta.
            retired |= base.work.in_the_way(raw_bytes)
        self._new["retiring"] = retired & is_settled  # There is no snapshot to store them from.
        base.usable &= ~retired | is_settled

        self._priors = priors = np.zeros(len(old), PRIOR)
        priors["raw_hash"], priors["likely_same"] = old["raw_hash"], old["last_time"] != CHANGED
        if longest > 1:
            self._arrange_deltas(base, mine, longest, meter)
        self._reread(base, base.usable & ((old["last_time"] == SAME) | (priors["most"] > 0)), meter)
        priors["reusable"] = base.usable
        priors["most"] *= base.usable
        is_small = base.usable & ((old["last_time"] != CHANGED) | (priors["most"] > 0))
        return int(self._sizes[mine & ~is_small].sum())

    def _complain(self, message: str) -> None:
        logging.getLogger("ckptfast").warning("%s", message)
        self._lineage.complaints.append(message)

    def _by_piece(self, mask: Mask) -> Mask:
        """Whether any chunk of each piece is in the mask."""
        return np.bincount(self._piece_of, mask, len(self._keys)) > 0

    def _arrange_deltas(self, base: Foundation, mine: Mask, longest: int, meter: Meter) -> None:
        priors, lineage = self._priors, self._lineage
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
        self._buffers, *flags = lineage.previous.arrange(candidates)
        columns[:, pieces] = [0 if b is None else b.ctypes.data for b in self._buffers], *flags
        addresses, filled, expected = columns[:, self._piece_of]
        kept = mine & (addresses > 0)
        priors["previous"][kept] = (addresses + self._offsets.astype(np.uint64))[kept]
        may = kept & base.usable & (base.depths < longest) & (filled | expected > 0)
        missing = np.flatnonzero(may & (filled == 0) & ~self._vouched)
        base.read(missing, priors["previous"][missing], self._buffers, meter)
        alone = np.minimum(base.whole_bytes, _WHOLE_AT_MOST * self._sizes)
        priors["most"][may] = _WORTHWHILE * alone[may]

    def _reread(self, base: Foundation, chosen: Mask, meter: Meter) -> None:
        """Check a slice of the bases, while the live tensors can still replace what has rotted."""
        positions = np.flatnonzero(chosen)
        positions = np.roll(positions, -np.searchsorted(positions, self._lineage.reread_to))
        ends = np.cumsum((base.whole_bytes + base.delta_bytes)[positions])
        if len(positions):
            most = REREAD_MOST_REMOTE if base.is_remote else _REREAD_MOST
            size = min(max(ends[-1] / REREAD_SHARE, REREAD_LEAST), most)
            positions = positions[: np.searchsorted(ends, size) + 1]
            base.read(positions, np.zeros(len(positions), np.uint64), None, meter)
            self._lineage.reread_to = int(positions[-1]) + 1

    def write(
        self, writer: ContainerWriter, spans: Sequence[Span], parts: Sequence[Part]
    ) -> ChunkTable:
        """As ``writer.write(parts)``. A chunk that is reused has a stored size of 0."""
        positions, counts = self._positions(spans)
        old, priors = self._old[positions], self._priors[positions]
        stored = np.repeat(np.array([span.store for span in spans], bool), counts)
        settled = np.repeat(np.array([part.settled for part in parts], bool), counts)
        needs_work = ~self._vouched[positions] | (stored & ~priors["reusable"])
        busy = np.bincount(np.repeat(np.arange(len(spans)), counts), needs_work, len(spans)) > 0
        worked = np.repeat(busy, counts)

        rows = np.zeros(len(positions), CHUNK)
        rows["raw_hash"], rows["raw_size"] = old["raw_hash"], self._sizes[positions]
        rows[worked] = writer.write(list(compress(parts, busy)), priors[worked], self._buffers)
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

    def _refuse(self, positions: Indices) -> None:
        self._lineage.chunks["last_time"] = CHANGED  # So the next save copies everything.
        name = key_name(self._entries[self._piece_of[positions[0]]].path)
        raise CheckpointError(
            f"Cannot save {self._target}: {name!r} was left out of the snapshot as unchanged, but "
            "it had changed when it was read. Nothing was committed. Save again. With "
            "overlap=True, call wait() before you change a frozen weight, and if you change a "
            "small part of one through .data or NumPy, give the next save blocking=True."
        )

    def finish(self) -> tuple[dict[str, bytes], list[tuple[str, int | None]], int]:
        """The shard's sections; the id and the lender of each of its bases; and their size."""
        base = self._foundation
        assert base is not None
        base.close()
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
            self._lineage.previous.learn(self._keys[piece], bool(pays[piece]))

    def abandon(self) -> None:
        if self._foundation is not None:
            self._foundation.close()
            self._lineage.previous.clear()

    def redirect(self, target: Location) -> None:
        """After ``abandon``: start again at a place that has none of the bases."""
        self._lineage.reset()
        self._target, self._foundation = target, None
        self._new, self._written = self._unknown(), []
        self._old["last_time"] = CHANGED

    def committed(
        self, rank: int, save_id: bytes, digest: bytes, lenders: Sequence[tuple[str, int | None]]
    ) -> None:
        lineage = self._lineage
        bases = tuple(Base(id_, step, [[rank, rank + 1]]) for id_, step in lenders)
        places = zip(self._starts.tolist(), self._counts.tolist(), strict=True)
        lineage.last = None  # In case Ctrl-C falls in between.
        lineage.pieces = dict(zip(self._keys, places, strict=True))
        lineage.chunks, lineage.stamps = self._new, self._stamps
        lineage.last = LastShard(self._target, self._step, rank, save_id, digest, bases)
