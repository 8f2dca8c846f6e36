"""The last saved values of the pieces whose deltas pay, and the choice of those pieces."""

from __future__ import annotations

import mmap
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptfast.pipeline import resources
from ckptfast.pipeline.staging import advise_huge_pages

_TRIAL_EVERY = 16
"""A changing piece whose deltas are not known to pay gets a trial once in this many saves."""
_WIPE_ON_FORK = 18  # madvise(2). A DataLoader worker would otherwise pin each page that we rewrite.

Buffers = list[np.ndarray[Any, Any] | None]


class Candidate(NamedTuple):
    """A piece whose dtype and size allow deltas."""

    key: Hashable
    nbytes: int
    is_promising: bool
    """Whether it is of a kind whose deltas usually pay."""
    is_idle: bool
    """Whether the last save found it unchanged."""


class _Copy(NamedTuple):
    mapping: mmap.mmap
    offset: int
    array: np.ndarray[Any, Any]


class PreviousValues:
    """Host copies of the values last saved, from which the next save makes its deltas.

    Pages that are never written cost nothing, so a rank pays only for the chunks it stores.
    """

    def __init__(self, longest_chain: int) -> None:
        self._patience = longest_chain
        self._copies: dict[Hashable, _Copy] = {}
        self._pays: dict[Hashable, bool] = {}
        self._idle: dict[Hashable, int] = {}
        self._saves = 0

    def expect_to_pay(self, keys: Iterable[Hashable]) -> None:
        """Record that an earlier job stored these pieces as deltas."""
        self._pays |= dict.fromkeys(keys, True)

    def record_trial(self, key: Hashable, paid: bool) -> None:
        """Record whether a delta of this piece was smaller than storing it whole."""
        self._pays[key] = paid

    def arrange(self, candidates: Sequence[Candidate]) -> tuple[Buffers, list[bool], list[bool]]:
        """Choose the pieces that keep a copy for this save, and allocate or free those copies.

        Return three lists by candidate: its copy, if it has one; whether the copy is filled; and
        whether one that is not is worth filling from storage.
        """
        self._saves += 1
        self._idle = {c.key: self._idle.get(c.key, 0) + 1 for c in candidates if c.is_idle}
        self._pays = {c.key: self._pays[c.key] for c in candidates if c.key in self._pays}
        expected = [self._is_expected_to_pay(candidate) for candidate in candidates]
        wanted = {}
        for number, candidate in enumerate(candidates):
            # A trial takes two saves: one to keep the value, and one to try a delta from it.
            phase = (number + self._saves) % _TRIAL_EVERY
            on_trial = phase == 0 or (phase == 1 and candidate.key in self._copies)
            if expected[number] or (on_trial and not candidate.is_idle):
                wanted[candidate.key] = candidate.nbytes
        for key, copy in list(self._copies.items()):
            if wanted.get(key) != len(copy.array):
                self._drop(key)
        filled = [candidate.key in self._copies for candidate in candidates]
        self._allocate({key: size for key, size in wanted.items() if key not in self._copies})
        copies = (self._copies.get(candidate.key) for candidate in candidates)
        return [copy.array if copy else None for copy in copies], filled, expected

    def clear(self) -> None:
        """Drop the copies, since a failed save may have overwritten some of them."""
        self._copies = {}

    def _is_expected_to_pay(self, candidate: Candidate) -> bool:
        if (pays := self._pays.get(candidate.key)) is None:
            return candidate.is_promising and not candidate.is_idle
        return pays and self._idle.get(candidate.key, 0) < self._patience

    def _drop(self, key: Hashable) -> None:
        mapping, offset, array = self._copies.pop(key)
        mapping.madvise(mmap.MADV_DONTNEED, offset, len(array))

    def _allocate(self, sizes: dict[Hashable, int]) -> None:
        """Allocate as many copies as the memory has room for. The other pieces are stored whole."""
        if not sizes:
            return
        room, offsets, total = resources.snapshot_limit(0), {}, 0
        for key, size in sizes.items():
            if total + size <= room:
                offsets[key], total = total, total + size + -size % mmap.PAGESIZE
        with suppress(OSError):
            mapping = mmap.mmap(-1, total, mmap.MAP_PRIVATE)
            for key, offset in offsets.items():
                array = np.frombuffer(mapping, np.uint8, sizes[key], offset)
                self._copies[key] = _Copy(mapping, offset, array)
            mapping.madvise(_WIPE_ON_FORK)
            advise_huge_pages(torch.frombuffer(mapping, dtype=torch.uint8))
