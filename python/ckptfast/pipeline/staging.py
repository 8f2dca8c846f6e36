"""Copies through torch, for tensors that the engine cannot read or fill where they lie."""

from __future__ import annotations

import math

import torch

from ckptfast import _native
from ckptfast.format.boxes import Box, stretch_boxes

STAGING_BYTES = 32 << 20
"""How much is rearranged at a time where a tensor cannot be read or filled in place."""

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE_PAGE = 2 << 20


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Allow huge pages under a new tensor. Whatever fills it decides whether they are quicker."""
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        _native.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)


def prefault(tensor: torch.Tensor) -> None:
    """Fault in the pages of a tensor that Python is about to fill, as the engine's workers do."""
    if tensor.nbytes >= _HUGE_PAGE and tensor.is_cpu and tensor.is_contiguous():
        _native.prefault(tensor.data_ptr(), tensor.nbytes)


def cut(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    """Return the view of ``tensor`` that a box of offsets and sizes covers."""
    return tensor[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))]


def copy_bits(into: torch.Tensor, source: torch.Tensor) -> None:
    """Copy ``source`` into ``into``, as integers if possible: some dtypes have no copy kernel."""
    into, source = into.detach(), source.detach()
    integer = INTEGERS.get(into.element_size())
    lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in (into, source))
    if into.dtype == source.dtype and integer is not None and not lazy:
        into, source = into.view(integer), source.view(integer)
    prefault(into)
    with torch.inference_mode(into.is_inference()):
        into.copy_(source)


def gather(into: torch.Tensor, source: torch.Tensor, start: int) -> None:
    """Fill the flat tensor ``into`` with the elements of ``source`` from ``start`` on."""
    source, done = source.detach(), 0
    for box in stretch_boxes(tuple(source.shape), start, start + into.numel()):
        count = math.prod(box[1])
        copy_bits(into[done : done + count].view(box[1]), cut(source, box))
        done += count
