"""Where the bases of incremental checkpoints are, and which shards of a run are needed as bases.

With hard links, each checkpoint has its bases in its own folder. Without, it *borrows* them from
the folders of earlier steps, which then keep those shards even after they have lost their roots.
"""

from __future__ import annotations

import errno
from collections import Counter, defaultdict
from collections.abc import Collection, Container
from contextlib import suppress

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    corrupt,
)
from ckptfast.format.names import shard_name, step_name
from ckptfast.format.schema import Summary
from ckptfast.records import Problem
from ckptfast.runtime.waiting import in_parallel
from ckptfast.storage.base import Location, ReadHandle

_LASTING = (errno.EACCES, errno.EPERM, errno.ENOMEDIUM, errno.ENOENT)
"""The errors of a step that is another user's, archived, or a link to nothing."""


def own_bases(summary: Summary) -> set[str]:
    """The names that a checkpoint may need in its own folder. A borrowed base may be put there."""
    return {name for base in summary.bases for name in base.names()}


def _folder_of(folder: Location, lender: int | None) -> Location:
    return folder if lender is None else folder.followed().parent / step_name(lender)


def open_base(
    folder: Location, summary: Summary, save_id: bytes, rank: int
) -> tuple[int | None, ReadHandle]:
    """A base of the checkpoint in ``folder``, and its lender. A missing one is damage."""
    name = shard_name(save_id, rank)
    lenders = (b.step for b in summary.bases if b.save_id == save_id.hex() and b.has(rank))
    stated = next(lenders, None)
    for lender in dict.fromkeys([stated, None]):
        with suppress(CheckpointNotFoundError):
            return lender, (_folder_of(folder, lender) / name).open()
    raise _missing(folder, _folder_of(folder, stated) / name)


def first_missing_base(
    folder: Location, summary: Summary, names: Collection[str]
) -> CorruptCheckpointError | None:
    """``names`` are those in ``folder``."""
    places = {base.step: _folder_of(folder, base.step) for base in summary.bases}
    lenders = [step for step in places if step is not None]
    listings = in_parallel(lambda step: set(places[step].children()), lenders)
    there: dict[int | None, set[str]] = dict(zip(lenders, listings, strict=True))
    for base in summary.bases:
        for name in base.names():
            if name not in names and name not in there.get(base.step, ()):
                return _missing(folder, places[base.step] / name)
    return None


def _missing(folder: Location, base: Location) -> CorruptCheckpointError:
    cause = "this shard of an earlier save is missing"
    return corrupt(
        f"{folder} is incremental and needs {base}, but {cause}. Put it back, or use another "
        "checkpoint. `ckptfast convert` makes a copy that needs no other file.",
        Problem(file=str(base), cause=cause),
    )


class _Everything(Container[str]):
    def __contains__(self, name: object) -> bool:
        return True


class Loans:
    """What the checkpoints of one run borrow. Each change costs only as much as its own loans."""

    def __init__(self) -> None:
        self._borrowed: dict[int, list[tuple[int, str]]] = {}
        self._lent: dict[int, Counter[str]] = defaultdict(Counter)
        self._unknown: set[int] = set()
        self._held: set[int] = set()  # Steps that keep their shards for the unknown ones.
        self.unanswered: set[int] = set()
        """The unknown steps that the storage failed to read, and may well read the next time."""

    def __bool__(self) -> bool:
        """Whether there has been any borrowing."""
        return bool(self._lent)

    def note(self, step: int, summary: Summary | None, error: CheckpointError | None) -> set[int]:
        """Record what a step now needs: anything, if it has no summary. Returns as ``forget``."""
        released = self.forget(step)
        if summary is None:
            self._unknown.add(step)
            if isinstance(error, StorageError) and error.errno not in _LASTING:
                self.unanswered.add(step)
        elif loans := [(b.step, n) for b in summary.bases if b.step is not None for n in b.names()]:
            self._borrowed[step] = loans
            for lender, name in loans:
                self._lent[lender][name] += 1
        return released

    def forget(self, step: int) -> set[int]:
        """Record that a step is gone. Returns the lenders of shards that only it needed."""
        released: set[int] = set()
        if step in self._unknown:
            self._unknown.remove(step)
            self.unanswered.discard(step)
            released, self._held = self._held, released
        for lender, name in self._borrowed.pop(step, ()):
            self._lent[lender][name] -= 1
            if not self._lent[lender][name]:
                del self._lent[lender][name]
                released.add(lender)
        return released

    def lent(self, step: int, is_pruned: bool = False) -> Container[str]:
        """The shards in a step's folder that must stay.

        A later step that cannot be read may need any of them. If it will stay so, that is believed
        only where there are signs of borrowing, or else one archived step would stop all pruning.
        """
        if any(other > step for other in (self._unknown if self or is_pruned else self.unanswered)):
            self._held.add(step)
            return _Everything()
        return set(self._lent.get(step, ()))

    def lends(self, step: int) -> bool:
        """Whether a step is known to be needed."""
        return bool(self._lent.get(step))
