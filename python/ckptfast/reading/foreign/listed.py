"""Compares the files of a Trainer's ``checkpoint-N`` with the hashes that the mixin listed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptfast.errors import CorruptCheckpointError, corrupt
from ckptfast.reading.trainer_folders import LIST_NAME, Listed, describe, read_list, step_of
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import Location


@dataclass(frozen=True)
class ListedFile:
    folder: Location
    name: str
    expected: Listed | Problem
    """Its entry in the folder's list, or the reason why that list cannot be read."""

    def damage(self, meter: Meter) -> CorruptCheckpointError | None:
        """Hash the whole file, and return an error if it differs from its entry."""
        if isinstance(problem := self.expected, Listed):
            if describe(self.folder, self.name, meter) == self.expected:
                return None
            problem = Problem(
                file=str(self.folder / self.name), cause="it has changed since it was saved"
            )
        remedy = f"to read the weights unchecked, delete {self.folder / LIST_NAME}"
        problem = replace(problem, cause=f"{problem.cause} ({remedy})")
        return corrupt(f"{problem}.", problem)


def find_listed(files: Sequence[Location]) -> list[ListedFile | None]:
    """The entry of each of these files, which lie in one folder, if a list there names it."""
    folder, prefix = files[0].parent, ""
    if step_of(folder.parent.name) is not None:  # An adapter with a name has a subfolder.
        folder, prefix = folder.parent, f"{folder.name}/"
    entries = (read_list(folder) if (folder / LIST_NAME).kind() == "file" else None) or {}
    names = [prefix + file.name for file in files]
    if isinstance(entries, Problem):
        return [ListedFile(folder, name, entries) for name in names]
    return [ListedFile(folder, name, entries[name]) if name in entries else None for name in names]
