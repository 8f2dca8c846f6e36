"""Deletes from a run folder: under a mark, and never a shard that another step borrows."""

from __future__ import annotations

from ckptfast.errors import logger
from ckptfast.format.names import (
    STEP_PREFIX,
    backup_link_name,
    intent_name,
    parse_shard_name,
    step_name,
    step_of,
)
from ckptfast.runs.entries import RunEntry, State, find_entry, read_entry
from ckptfast.runs.intents import intent_covers, save_ids_in, write_intent
from ckptfast.runs.listing import Run
from ckptfast.runs.references import Loans
from ckptfast.runs.step_folder import remove_checkpoint, sweep_unneeded
from ckptfast.storage.base import Location


class Clearer:
    """For the holder of the run's lock. After a failure, call ``remember`` again."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.loans = Loans()
        self.listed: set[int] = set()
        """The steps whose loans are known."""
        self._marked: dict[int, set[str]] = {}  # By step, the saves that its mark lists.
        self._released: set[int] = set()  # Steps that may hold shards that nothing needs any more.

    def remember(self, run: Run) -> None:
        self.loans, self.listed = run.loans(), {e.step for e in (*run.entries, *run.unfinished)}

    def committed(self, step: int, has_bases: bool) -> None:
        self._released |= self.loans.forget(step)
        if has_bases:
            self._note_loans(step)
        self._unmark(step)
        self._drop_aside(step)

    def trim_lenders(self) -> None:
        while self._released:
            self._trim(self._released.pop())

    def sweep(self, run: Run) -> None:
        """Holding the lock proves that the writers of what is unfinished are gone."""
        folder = self._folder
        folder.sweep()
        leftovers = list(run.unfinished)
        for entry in run.entries:
            if entry.location.name == backup_link_name(
                entry.step
            ):  # Its replacement was cut short.
                leftovers += filter(None, [read_entry(folder / step_name(entry.step), entry.step)])
            elif entry.state is State.WHOLE and backup_link_name(entry.step) in run.names:
                self._drop_aside(entry.step)
        leftovers = [entry for entry in leftovers if entry.state is State.UNFINISHED]
        if unneeded := [entry for entry in leftovers if self._has_spare_shards(entry)]:
            # A killed writer may not have made durable what left these shards without a root.
            for entry in *unneeded, *run.entries[-1:]:
                entry.location.sync()
        marked = {entry.step for entry in run.entries if entry.state is State.UNREADABLE}
        for entry in leftovers:
            if not self.loans.lends(entry.step):
                logger.info("Deleting %s, which was left unfinished", entry.location)
            if not self.remove(entry):
                marked.add(entry.step)
        for name in folder.children_like("."):
            if (step := step_of(name)) is not None and step not in marked:
                self._marked.pop(step, None)
                (folder / step_name(step)).sync()  # What the mark covered must be durable.
                folder.sync()
                (folder / name).remove()

    def _has_spare_shards(self, leftover: RunEntry) -> bool:
        lent = self.loans.lent(leftover.step, is_pruned=True)
        return any(parse_shard_name(n) and n not in lent for n in leftover.location.children())

    def _note_loans(self, step: int) -> None:
        entry = find_entry(self._folder, step, shape="folder")
        if entry is not None and entry.state not in (State.UNFINISHED, State.FOREIGN):
            self._released |= self.loans.note(step, entry.summary, entry.error)
        else:
            self._released |= self.loans.forget(step)

    def look_for_borrowers(self, has_surplus: bool) -> None:
        """Someone may have copied in a step that needs what is about to be deleted."""
        if not (has_surplus or self._released or self.loans.unanswered):
            return
        for unread in list(self.loans.unanswered):
            self._note_loans(unread)
        if self.loans or self._released:
            steps = set(map(step_of, self._folder.children_like(STEP_PREFIX)))
            for step in steps - self.listed:
                if step is not None:
                    self._note_loans(step)
                    self.listed.add(step)

    def _trim(self, step: int) -> None:
        """Delete the shards that a step kept only to lend them."""
        entry = read_entry(self._folder / step_name(step), step, shape="folder")
        if entry is not None and entry.state is State.UNFINISHED:
            self.remove(entry)
        elif entry is not None and entry.state is State.WHOLE and not entry.location.is_link():
            sweep_unneeded(entry.location, lambda: self.loans.lent(step))

    def remove(self, entry: RunEntry) -> bool:
        """Returns whether all of it is gone. Shards that other steps need stay, under the mark."""
        place, step = entry.location, entry.step
        if (entry.summary and not entry.summary.shard_bytes) or place.is_link():
            place.remove()
            lends = False
        else:
            names, is_pruned = place.children(), entry.summary is None
            if is_pruned and intent_covers(self._folder, step, names):
                self._marked.setdefault(step, save_ids_in(names))
            else:
                self.mark(step, save_ids_in(names))
            lends = remove_checkpoint(place, self.loans.lent(step, is_pruned))
            if not lends:
                self._folder.sync()  # A power cut must not bring back the folder without its mark.
        self._released |= self.loans.forget(step)
        if not lends:
            self._unmark(step)
            self.listed.discard(step)
        return not lends

    def mark(self, step: int, saves: set[str]) -> None:
        """Say that a rootless folder of this step with shards of these saves is ours."""
        self._marked[step] = saves | self._marked.get(step, set())
        write_intent(self._folder, step, self._marked[step])

    def _unmark(self, step: int) -> None:
        if self._marked.pop(step, None) is not None:
            (self._folder / intent_name(step)).remove()

    def _drop_aside(self, step: int) -> None:
        if (aside := self._folder / backup_link_name(step)).is_link():
            aside.remove()
