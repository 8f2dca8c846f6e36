"""The host memory that holds a snapshot, which is kept from one save to the next."""

from __future__ import annotations

import os

import torch

from ckptfast import _native
from ckptfast.pipeline import resources
from ckptfast.pipeline.transfer import log_pin_refused
from ckptfast.runtime.threads import after_fork

_SLACK = 32 << 20
_LEAST_PIECE, _LARGEST_PIECE = 2 << 20, 256 << 20
"""Drivers refuse to pin very much in one call, and Ctrl-C has to wait for each."""

# The arena of the last snapshot, while no snapshot uses it. A forked child does not have its pages.
_spare: list[Arena] = []
after_fork(_spare.clear)


class Arena:
    """A range of addresses, which gets its pages as snapshots fill it from the start."""

    def __init__(self, size: int) -> None:
        self.native = _native.Arena(max(size, 1))
        self.address = torch.frombuffer(self.native, dtype=torch.uint8).data_ptr()
        self.size, self.used = size, 0
        self.room = size
        """How much of it the next snapshot may fill."""

    @staticmethod
    def take(size: int, for_gpus: bool, snug: bool) -> Arena:
        """Return the spare arena or a new one, with room for as much of ``size`` as is allowed.

        With ``snug``, a spare that is much too large is given up, unless it is pinned.
        """
        spare = _spare.pop() if _spare else None
        used, limit = spare.used if spare else 0, 0
        if snug and spare and not spare.native.pin_end() and used > _with_margin(size) + _SLACK:
            spare, limit = None, used
        elif spare and size <= used:
            spare.room = used
            return spare
        limit = max(limit, resources.snapshot_limit(used), 0)
        # The limit moves with the free memory, and a little more of it is not worth new pages.
        if spare and spare.size >= (size if size <= limit else limit - limit // 8):
            spare.room = min(spare.size, max(used, limit))
            return spare
        del spare  # Free it first.
        # Addresses cost nothing, and let it grow without being pinned again.
        half_of_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        for reserved in max(half_of_memory * for_gpus, _with_margin(size)), size:
            try:
                return Arena(min(reserved, limit))
            except MemoryError:
                continue
        return Arena(0)

    def give_back(self) -> None:
        """Keep it for the next snapshot. No copy into it may still be running."""
        _spare[:] = [self]

    def pin(self, device: int, size: int) -> None:
        """Page-lock the first ``size`` bytes, so that GPUs can copy into them at full speed."""
        native = self.native
        end = min(-(-_with_margin(size) // _LEAST_PIECE) * _LEAST_PIECE, self.size)
        while (pinned := native.pin_end()) < size:
            native.pin(device, resources.cores(), min(pinned + _LARGEST_PIECE, end))
        if native.pin_refused():
            log_pin_refused()


def _with_margin(size: int) -> int:
    """Return a little more than ``size``, for a state that gains a few bytes at each save."""
    return size + size // 128 + 4096
