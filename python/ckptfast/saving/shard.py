"""The bytes of one rank's shard: its share of each tensor, and then whatever diverged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from ckptfast.format.container import digest
from ckptfast.format.schema import CHUNK_SIZE
from ckptfast.pipeline.writer import ContainerWriter, Part, is_finite
from ckptfast.saving.holdings import Holdings
from ckptfast.saving.incremental.increment import Increment
from ckptfast.saving.manifest import Stored
from ckptfast.saving.spans import Span


class ShardWriter:
    """Writes spans from the parts that the job holds, which are live tensors or a snapshot."""

    def __init__(
        self,
        holdings: Holdings,
        held: Sequence[Span],
        parts: Sequence[Part],
        increment: Increment | None = None,
    ) -> None:
        self._increment = increment
        self.stored: list[Stored] = []
        self.raw_bytes = 0
        self.finite = True
        self._pieces = holdings.pieces
        self._held, self._parts = held, parts

    def size_of(self, spans: Sequence[Span]) -> int:
        if spans == self._held:
            return sum(part.stop - part.start for part in self._parts)
        bounds = (span.bounds(self._pieces[span.piece]) for span in spans)
        return sum(stop - start for start, stop in bounds)

    def _fitted(self, spans: Sequence[Span]) -> tuple[Sequence[Span], Sequence[Part]]:
        """The spans, cut wherever their chunks lie in different parts, and those parts."""
        if spans == self._held and all(span.store for span in spans):
            return spans, self._parts
        held: dict[int, list[tuple[range, Part]]] = defaultdict(list)
        for span, part in zip(self._held, self._parts, strict=True):
            held[span.piece].append((span.chunks, part))
        pairs = [pair for span in spans for pair in self._fit(span, held[span.piece])]
        return [span for span, _ in pairs], [part for _, part in pairs]

    def _fit(self, span: Span, held: list[tuple[range, Part]]) -> Iterator[tuple[Span, Part]]:
        piece, rest = self._pieces[span.piece], span.chunks
        for chunks, part in held:
            if rest.start in chunks:
                some = span._replace(chunks=range(rest.start, min(rest.stop, chunks.stop)))
                start, stop = some.bounds(piece)
                shift = part.start - chunks.start * CHUNK_SIZE
                yield some, part._replace(start=start + shift, stop=stop + shift, store=span.store)
                if not (rest := range(some.chunks.stop, rest.stop)):
                    return
        raise AssertionError(f"the snapshot lacks a part of tensor {piece.tensor}")

    def write(self, writer: ContainerWriter, spans: Sequence[Span]) -> dict[int, str]:
        """Returns a hash of the compared spans of each tensor."""
        spans, parts = self._fitted(spans)
        increment = self._increment
        rows = writer.write(parts) if increment is None else increment.write(writer, spans, parts)
        self.finite = self.finite and is_finite(parts, rows)
        raw_hashes = rows["raw_hash"].tobytes()
        compared: dict[int, list[bytes]] = defaultdict(list)
        at = 0
        for span, part in zip(spans, parts, strict=True):
            piece, count = self._pieces[span.piece], len(span.chunks)
            if span.store:
                self.stored.append(Stored(piece.origin, piece.tensor, span.chunks.start, count))
                self.raw_bytes += part.stop - part.start
            if span.compare:
                compared[piece.tensor].append(raw_hashes[16 * at : 16 * (at + count)])
            at += count
        return {tensor: digest(b"".join(hashes)).hex() for tensor, hashes in compared.items()}

    def remainder(self, spans: Sequence[Span], tensors: Collection[int]) -> list[Span]:
        """What the first pass only hashed of these tensors."""
        return [
            Span(span.piece, span.chunks)
            for span in spans
            if not span.store and self._pieces[span.piece].tensor in tensors
        ]
