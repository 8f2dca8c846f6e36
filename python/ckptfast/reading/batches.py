"""Reads tensors of any size in batches of flat ranges, each while the caller uses the last."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, cycle
from typing import NamedTuple, TypeVar

import torch

from ckptfast.format.boxes import stretch_boxes
from ckptfast.format.schema import CHUNK_SIZE, ITEM_SIZES
from ckptfast.pipeline.staging import advise_huge_pages
from ckptfast.reading.checkpoint import Checkpoint, Request, damage_error
from ckptfast.reading.fill import torch_dtype
from ckptfast.records import Problem
from ckptfast.runtime import waiting
from ckptfast.runtime.progress import Meter

BATCH_BYTES = 48 << 20
"""The most in one batch. It is a multiple of the chunk size, so ranges begin where chunks do."""
_STAGES = 8
"""A small checkpoint is cut into about so many batches, so that its writing starts early."""
_BATCH_RANGES = 4096
_ALIGNMENT = 64
_GRACE_SECONDS = 2

T = TypeVar("T")


class FlatRange(NamedTuple):
    """Elements ``start`` to ``stop`` of a tensor, in row-major order."""

    tensor: int
    start: int
    stop: int


Batch = list[tuple[FlatRange, torch.Tensor]]
"""Ranges with their flat values, which are valid only until the next batch is asked for."""


def plan_batches(
    tensors: Iterable[tuple[int, Sequence[int], int]], limit: int
) -> Iterator[list[FlatRange]]:
    """Yield batches of ranges that each fit ``limit`` bytes, and together cover the tensors.

    Each tensor is given as its id, shape and item size. An empty tensor gets one empty range.
    """
    batch: list[FlatRange] = []
    used = 0
    for tensor, shape, item in tensors:
        count = math.prod(shape)
        for start in range(0, count or 1, limit // item):
            stop = min(count, start + limit // item)
            size = _padded((stop - start) * item)
            if used + size > limit or len(batch) == _BATCH_RANGES:
                yield batch
                batch, used = [], 0
            batch.append(FlatRange(tensor, start, stop))
            used += size
    if batch:
        yield batch


def _padded(size: int, alignment: int = _ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class BatchReader:
    """Reads ranges of a checkpoint's tensors into one reused buffer of ``size`` bytes."""

    def __init__(self, checkpoint: Checkpoint, meter: Meter, size: int) -> None:
        self._checkpoint = checkpoint
        self._meter = meter
        self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        advise_huge_pages(self._buffer)

    def read(
        self, ranges: Sequence[FlatRange], lost: dict[int, Problem] | None = None
    ) -> list[torch.Tensor]:
        """Return the flat values of each range, which are valid until the next read.

        A damaged tensor is added to ``lost`` by its id. Without that, it raises.
        """
        entries = self._checkpoint.tensors
        values, requests, used = [], [], 0
        typed: dict[str, torch.Tensor] = {}
        for id_, start, stop in ranges:
            entry = entries[id_]
            if entry.dtype not in typed:
                typed[entry.dtype] = self._buffer.view(torch_dtype(entry, self._checkpoint.name))
            item = ITEM_SIZES[entry.dtype]
            flat = typed[entry.dtype].as_strided((stop - start,), (1,), used // item)
            values.append(flat)
            used += _padded(size := (stop - start) * item)
            if size == entry.nbytes:
                requests.append(Request(id_, flat.view(entry.shape)))
                continue
            done = 0
            for offsets, shape in stretch_boxes(entry.shape, start, stop):
                count = math.prod(shape)
                requests.append(Request(id_, flat[done : done + count].view(shape), offsets))
                done += count
        problems = {} if lost is None else lost
        for position, problem in self._checkpoint.try_read(requests, self._meter).items():
            problems.setdefault(requests[position].tensor, problem)
        if lost is None and problems:
            raise damage_error(problems.values())
        return values


class ReadAhead:
    """Makes reads on a worker, each while the caller uses the result of the one before."""

    def __init__(self, timeout: float) -> None:
        self._is_closed = False
        self.meter = Meter(timeout, report=self._stop_if_closed)
        """For the reads. It stops one whose result is no longer wanted."""

    def _stop_if_closed(self, _done: int, _total: int) -> None:
        if self._is_closed:
            raise InterruptedError

    def results(self, reads: Iterable[Callable[[], T]]) -> Generator[T]:
        """Yield the result of each read. Close the generator before what it reads."""
        context = contextvars.copy_context()
        started = (waiting.start(partial(context.run, read)) for read in reads)
        ahead = next(started, None)
        try:
            while ahead is not None:
                result = ahead.result(None)  # The read keeps its own deadline.
                ahead = next(started, None)
                yield result
        finally:
            self._is_closed = True
            if ahead is not None:
                ahead.ended.wait(_GRACE_SECONDS)


def read_batches(
    checkpoint: Checkpoint, ids: Iterable[int], meter: Meter, lost: dict[int, Problem] | None = None
) -> Generator[Batch]:
    """Yield the tensors with these ids in order. A worker reads one batch ahead.

    ``lost`` is as for ``BatchReader.read``. Close the generator before the checkpoint.
    """
    entries = [(id_, checkpoint.tensors[id_]) for id_ in ids]
    sizes = [entry.nbytes for _, entry in entries]
    size = _padded(max(2 * CHUNK_SIZE, sum(sizes) // _STAGES, *sizes), CHUNK_SIZE)
    # Each batch of a URL costs a round trip.
    size = BATCH_BYTES if "://" in checkpoint.name else min(size, BATCH_BYTES)
    plan = list(plan_batches(((id_, e.shape, ITEM_SIZES[e.dtype]) for id_, e in entries), size))
    ahead = ReadAhead(meter.timeout)
    readers = cycle([BatchReader(checkpoint, ahead.meter, size) for _ in plan[:2]])
    reads = (partial(next(readers).read, ranges, lost) for ranges in plan)
    with closing(ahead.results(reads)) as results:
        for ranges, values in zip(plan, results, strict=True):
            meter.advance(sum(flat.nbytes for flat in values))
            yield list(zip(ranges, values, strict=True))


def stream(
    checkpoint: Checkpoint, ids: Iterable[int], meter: Meter
) -> Generator[tuple[int, memoryview]]:
    """Yield the bytes of the tensors with these ids in order, in pieces, each with its id."""
    with closing(read_batches(checkpoint, ids, meter)) as batches:
        for part, flat in chain.from_iterable(batches):
            yield part.tensor, flat.view(torch.uint8).numpy().data
