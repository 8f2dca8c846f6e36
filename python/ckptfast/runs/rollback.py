"""The file in a run folder that names the checkpoints which rollbacks have abandoned."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptfast.errors import CheckpointNotFoundError, corrupt
from ckptfast.format import limits
from ckptfast.format.container import digest
from ckptfast.format.names import ROLLBACK_NAME
from ckptfast.records import Problem
from ckptfast.runs.entries import RunEntry
from ckptfast.runs.order import Commit
from ckptfast.storage.base import Location, retry_if_replaced


class Row(NamedTuple):
    """One abandoned checkpoint. If it had no readable sequence number, its step names it."""

    step: int
    sequence: int | None
    run_id: str | None
    rollback: int
    """The sequence number that the rollback took. Every later save has a higher one."""
    until: int | None = None
    """That of the rollback which brought it back, if one has. It is then no longer abandoned."""

    def stood_before(self, rollback: int) -> bool:
        """Return whether the checkpoint was abandoned when this rollback began."""
        return self.rollback < rollback <= (self.until or rollback)


class Abandoned:
    """The checkpoints that rollbacks have abandoned. ``in`` takes a ``Commit`` or an entry."""

    def __init__(self, rows: Iterable[Row] = (), rollbacks: Iterable[Sequence[int]] = ()) -> None:
        self.rollbacks = [(own, target) for own, target in rollbacks]
        """The sequence number of each and of its target, oldest first. They outlast the rows."""
        rows = list(rows)
        self._by_step: dict[int, list[Row]] = {}
        for row in (standing := [row for row in rows if row.until is None]):
            self._by_step.setdefault(row.step, []).append(row)
        # The other rows matter only to a rollback that returns to the time when they stood.
        times = {row.rollback for row in standing}
        self.rows = [r for r in rows if r.until is None or any(map(r.stood_before, times))]

    def __contains__(self, item: object) -> bool:
        return isinstance(item, Commit | RunEntry) and self._row_of(item) is not None

    @property
    def contents(self) -> tuple[list[Row], list[tuple[int, int]]]:
        """All that the record holds, as the arguments that make it again."""
        return self.rows, self.rollbacks

    def _row_of(self, item: Commit | RunEntry) -> Row | None:
        step, sequence, run_id = _identity(item)
        is_unread = isinstance(item, RunEntry) and item.summary is None
        for row in self._by_step.get(step, ()):
            is_older = row.sequence is None and (sequence or 0) < row.rollback
            if is_unread or is_older or (row.sequence, row.run_id) == (sequence, run_id):
                return row
        return None

    def has_left(self, commit: Commit) -> bool:
        """Return whether the rollbacks lead past a commit of this run, even one that is pruned."""
        reached = self.next_sequence
        for own, target in reversed(self.rollbacks):
            if own <= reached:
                if target < (commit.sequence or 0) < own:
                    return True
                reached = target
        return False

    @property
    def next_sequence(self) -> int:
        """The least sequence number that a new save may have."""
        numbers = (row.until or row.rollback for row in self.rows)
        return max([0, *numbers, *(own for own, _ in self.rollbacks)]) + 1

    def after_rollback(
        self,
        target: Commit,
        entries: Sequence[RunEntry],
        sequence: int,
        rivals: Container[RunEntry] = (),
    ) -> Abandoned:
        """Return what is abandoned once the run of ``entries``, oldest first, is at ``target``.

        If that was abandoned itself, the earlier ones become what they were until then. ``rivals``
        are abandoned in any case.
        """
        places = [at for at, e in enumerate(entries) if e.summary and e.commit == target]
        last = places[-1] if places else len(entries)
        step = entries[last].saved_step if places else target.step
        undone = self._row_of(entries[last] if places else target)
        stood = (r for r in self.rows if r.stood_before(undone.rollback if undone else sequence))
        then = Abandoned(row._replace(until=None) for row in stood)
        rows = [row for row in self.rows if row.until is not None]
        for at, entry in enumerate(entries):
            row = self._row_of(entry)
            is_ahead = at > last or entry.saved_step > step
            if at != last and (is_ahead or entry in then or entry in rivals):
                rows.append(row or Row(*_identity(entry), sequence))
            elif row is not None:
                rows.append(row._replace(until=sequence))
        is_news = any(sequence in (row.rollback, row.until) for row in rows)
        added = [(sequence, target.sequence)] if is_news and target.sequence else []
        return Abandoned(dict.fromkeys(rows), [*self.rollbacks, *added])

    def after_commit(self, commit: Commit, passed: Iterable[Commit]) -> Abandoned:
        """Return what is abandoned once ``commit`` has replaced its step and left ``passed``."""
        added = (Row(*_identity(each), commit.sequence or 0) for each in passed if each not in self)
        kept = (row for row in self.rows if row.step != commit.step)
        return Abandoned([*kept, *added], self.rollbacks)

    def write(self, folder: Location) -> None:
        """Replace the folder's record atomically, or remove it if it is empty."""
        if self.rows or self.rollbacks:
            fields = {"abandoned": self.rows, "rollbacks": self.rollbacks, "digest": self._digest()}
            (folder / ROLLBACK_NAME).publish(json.dumps(fields).encode() + b"\n")
        else:
            (folder / ROLLBACK_NAME).remove()
            folder.sync()

    def _digest(self) -> str:
        return digest(json.dumps(self.contents, separators=(",", ":")).encode()).hex()

    @staticmethod
    def read(folder: Location) -> Abandoned:
        """Read a folder's record. A damaged one is raised: ignoring it would undo the rollback."""
        place = folder / ROLLBACK_NAME
        try:
            data = retry_if_replaced(lambda: place.read_bytes(limits.SECTION_BYTES))
        except CheckpointNotFoundError:
            return Abandoned()
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            fields = json.loads(data)
            found = Abandoned((Row(*row) for row in fields["abandoned"]), fields["rollbacks"])
            numbers = [*found.rollbacks, *((r.step, r.rollback, r.until or 0) for r in found.rows)]
            are_numbers = all(type(n) is int for each in numbers for n in each)
            if are_numbers and fields["digest"] == found._digest():
                return found
        raise corrupt(
            f"{place} is damaged, so it is not known which steps a rollback has abandoned. Delete "
            "that file. If `ckptfast ls` then shows the wrong step as the latest, roll back again.",
            Problem(file=str(place), cause="it is not a valid record of a rollback"),
        )


def _identity(item: Commit | RunEntry) -> tuple[int, int | None, str | None]:
    """Return what names a checkpoint in the record. Renaming it does not change that."""
    if isinstance(item, Commit):
        return item.step, item.sequence, item.run_id
    if item.summary is None:
        return item.step, None, None
    return item.saved_step, item.summary.sequence, item.summary.run_id
