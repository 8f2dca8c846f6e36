"""Reads tensors of any size in batches of flat ranges, through one reused buffer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ckptfast.format.boxes import stretch_boxes
from ckptfast.format.schema import ITEM_SIZES
from ckptfast.reading.checkpoint import Checkpoint, Request, damage_error
from ckptfast.reading.fill import torch_dtype
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter

BATCH_BYTES = 64 << 20
"""A multiple of the chunk size, so that ranges begin where chunks do."""
_BATCH_RANGES = 4096
_ALIGNMENT = 64


class FlatRange(NamedTuple):
    """Elements ``start`` to ``stop`` of a tensor, in row-major order."""

    tensor: int
    start: int
    stop: int


def plan_batches(tensors: Iterable[tuple[int, Sequence[int], int]]) -> Iterator[list[FlatRange]]:
    """Yield batches of ranges that fit the buffer and together cover the tensors.

    Each tensor is given as its id, shape and item size. An empty tensor gets one empty range.
    """
    batch: list[FlatRange] = []
    used = 0
    for tensor, shape, item in tensors:
        count = math.prod(shape)
        for start in range(0, count or 1, BATCH_BYTES // item):
            stop = min(count, start + BATCH_BYTES // item)
            size = _padded((stop - start) * item)
            if used + size > BATCH_BYTES or len(batch) == _BATCH_RANGES:
                yield batch
                batch, used = [], 0
            batch.append(FlatRange(tensor, start, stop))
            used += size
    if batch:
        yield batch


def _padded(size: int) -> int:
    """Round a size up to the alignment of the ranges in the buffer."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class BatchReader:
    """Reads batches of a checkpoint's tensors. Each result is valid only until the next read."""

    def __init__(self, checkpoint: Checkpoint, meter: Meter) -> None:
        self._checkpoint = checkpoint
        self._meter = meter
        self._buffer = torch.empty(BATCH_BYTES, dtype=torch.uint8, device="cpu")

    def batches(self, ids: Iterable[int]) -> Iterator[list[FlatRange]]:
        """Yield the batches that cover the tensors with these ids."""
        entries = self._checkpoint.tensors
        return plan_batches(
            (id_, entries[id_].shape, ITEM_SIZES[entries[id_].dtype]) for id_ in ids
        )

    def try_read(self, batch: Sequence[FlatRange]) -> tuple[list[torch.Tensor], dict[int, Problem]]:
        """Return the flat values of each range, and the problem of each damaged tensor by id."""
        entries = self._checkpoint.tensors
        values, requests, used = [], [], 0
        for id_, start, stop in batch:
            entry = entries[id_]
            dtype = torch_dtype(entry, self._checkpoint.name)
            size = (stop - start) * dtype.itemsize
            flat = self._buffer[used : used + size].view(dtype)
            values.append(flat)
            used += _padded(size)
            if size == entry.nbytes:
                requests.append(Request(id_, flat.view(entry.shape)))
                continue
            done = 0
            for offsets, shape in stretch_boxes(entry.shape, start, stop):
                count = math.prod(shape)
                requests.append(Request(id_, flat[done : done + count].view(shape), offsets))
                done += count
        problems: dict[int, Problem] = {}
        for position, problem in self._checkpoint.try_read(requests, self._meter).items():
            problems.setdefault(requests[position].tensor, problem)
        return values, problems

    def read(self, batch: Sequence[FlatRange]) -> list[torch.Tensor]:
        """Return the flat values of each range, or raise if a tensor is damaged."""
        values, problems = self.try_read(batch)
        if problems:
            raise damage_error(problems.values())
        return values

    def stream(self, ids: Iterable[int]) -> Iterator[tuple[FlatRange, memoryview]]:
        """Yield the bytes of the tensors with these ids in order, a range at a time."""
        for batch in self.batches(ids):
            for part, flat in zip(batch, self.read(batch), strict=True):
                yield part, flat.view(torch.uint8).numpy().data
