"""Copies through torch, for tensors that the engine cannot read or fill where they lie."""

from __future__ import annotations

import math
from itertools import pairwise

import torch

from ckptfast import _native
from ckptfast.format.boxes import Box, stretch_boxes
from ckptfast.pipeline.devices import native_device
from ckptfast.pipeline.transfer import log_pin_refused

STAGING_BYTES = 32 << 20
"""How much is rearranged at a time where a tensor cannot be read or filled in place."""

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HUGE_PAGE = 2 << 20
_PINNED_BYTES = (
    8 << 20
)  # A power of two, to which torch would round it up. Torch keeps it for reuse.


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
    """Copy ``source`` into ``into``, as integers if possible: some dtypes have no copy kernel.

    A copy between the host and a GPU passes through a pinned buffer.
    """
    into, source = into.detach(), source.detach()
    integer = INTEGERS.get(into.element_size())
    lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in (into, source))
    if into.dtype == source.dtype and integer is not None and not lazy:
        into, source = into.view(integer), source.view(integer)
    prefault(into)
    with torch.inference_mode(into.is_inference()):
        on_gpu = source if into.is_cpu else into
        if into.is_cpu == source.is_cpu or native_device(on_gpu) is None:
            into.copy_(source)
            return
        try:
            buffer = torch.empty(_PINNED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:
            log_pin_refused()
            buffer = torch.empty(_PINNED_BYTES, dtype=torch.uint8, device="cpu")
        _copy_through(buffer.view(on_gpu.dtype), into, source)


def _copy_through(buffer: torch.Tensor, into: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between the host and a GPU, in parts that fit ``buffer`` and the GPU's free memory.

    The buffer has the dtype of the GPU's side, so the host casts.
    """
    on_gpu, steps = source if into.is_cpu else into, list[torch.Tensor]()
    if into.numel() <= len(buffer):
        steps = [buffer[: into.numel()].view(into.shape)]
        try:
            if not on_gpu.is_contiguous():
                steps.append(torch.empty(into.shape, dtype=buffer.dtype, device=on_gpu.device))
        except torch.OutOfMemoryError:
            steps = []
    if steps:
        for old, new in pairwise([source, *(steps[::-1] if into.is_cpu else steps), into]):
            new.copy_(old)
        return
    dim = max(range(into.dim()), key=lambda d: (on_gpu.shape[d] > 1, on_gpu.stride(d)))
    for halves in zip(into.chunk(2, dim), source.chunk(2, dim), strict=True):
        _copy_through(buffer, *halves)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return ``tensor.cpu()``, copied as ``copy_bits`` does."""
    if tensor.is_cpu:
        return tensor
    copy_bits(result := torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), tensor)
    return result


def gather(into: torch.Tensor, source: torch.Tensor, start: int) -> None:
    """Fill the flat tensor ``into`` with the elements of ``source`` from ``start`` on."""
    source, done = source.detach(), 0
    for box in stretch_boxes(tuple(source.shape), start, start + into.numel()):
        count = math.prod(box[1])
        copy_bits(into[done : done + count].view(box[1]), cut(source, box))
        done += count
