"""Cuts the power after each system call of a save, in a model of the least that POSIX promises.

A file keeps only the bytes that it had when it was last synced. Each name of a folder keeps any one
of the meanings that it has had since the folder was last synced, whatever other names keep.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ckptfast.format.names import NODE_RECORD_NAME, RUN_RECORD_NAME, step_name
from tests.reliability.harness.interposer import Event, Fault, Trace
from tests.reliability.harness.processes import Child, Died
from tests.reliability.harness.scenarios import Scenario, scratch
from tests.reliability.harness.tally import Tally, require

Image = tuple[tuple[str, str | None], ...]
"""Paths, parents first, each with the file that holds its bytes, or ``None`` for a folder."""

_READ_AT_RESTART = ".unfinished", NODE_RECORD_NAME, RUN_RECORD_NAME


@dataclass(eq=False)
class _File:
    synced: str = ""


@dataclass(eq=False)
class _Folder:
    names: dict[str, list[_File | _Folder | None]] = field(default_factory=dict)
    """What each name has meant since the last sync, ending with what it means now."""

    def images(self, prefix: str) -> Iterator[Image]:
        def choices(name: str) -> Iterator[Image]:
            for node in self.names[name]:
                if isinstance(node, _Folder):
                    for inside in node.images(f"{prefix}{name}/"):
                        yield (prefix + name, None), *inside
                else:
                    yield () if node is None else ((prefix + name, node.synced),)

        # Nothing reads the other hidden files after a restart, and each would double the images.
        read = [n for n in sorted(self.names) if n[0] != "." or n.endswith(_READ_AT_RESTART)]
        for parts in itertools.product(*map(choices, read)):
            yield tuple(itertools.chain(*parts))


class Disk:
    def __init__(self, folder: Path) -> None:
        self._path = folder
        self.root = _Folder()

    def _find(self, path: str) -> _File | _Folder | None:
        node: _File | _Folder | None = self.root
        for name in Path(path).relative_to(self._path).parts:
            node = node.names.get(name, [None])[-1] if isinstance(node, _Folder) else None
        return node

    def _bind(self, path: str, node: _File | _Folder | None) -> None:
        parent = self._find(os.path.dirname(path))
        assert isinstance(parent, _Folder), path
        parent.names.setdefault(os.path.basename(path), [None]).append(node)

    def apply(self, event: Event) -> None:
        call, _, path, detail = event
        if call == "open" and detail == "create" and self._find(path) is None:
            self._bind(path, _File())
        elif call == "mkdir":
            self._bind(path, _Folder())
        elif call in ("unlink", "rmdir"):
            self._bind(path, None)
        elif call == "rename":
            self._bind(detail, self._find(path))
            self._bind(path, None)
        elif call == "link":
            self._bind(path, self._find(detail))
        elif call == "fsync":
            match self._find(path):
                case _File() as file:
                    file.synced = detail
                case _Folder() as folder:
                    folder.names = {name: nodes[-1:] for name, nodes in folder.names.items()}


def run(
    scenario: Scenario, parent: Path, *, before: Fault | None = None, fault: Fault | None = None
) -> Tally:
    """Check every state of the disk that a cut could leave, during a save and after it.

    ``fault`` strikes that save, and ``before`` one more that precedes it.
    """
    return _run(scenario, parent, before, fault)[0]


def _run(
    scenario: Scenario, parent: Path, before: Fault | None, fault: Fault | None
) -> tuple[Tally, list[Event]]:
    with scratch(parent) as folder, scratch(parent) as notes:
        trace = Trace(folder, notes, copy_synced=True)

        def save(version: int, fault: Fault | None) -> None:
            with trace.watching(fault):
                if not all(scenario.attempt(folder, version)):
                    trace.mark("returned", version)

        if not scenario.first:
            save(1, None)
        if before is not None:
            with suppress(Died):
                Child(partial(save, 2, before)).result()
        start = len(trace.events())
        save(3, fault)
        events = trace.events()

        tally, disk, promised, seen = Tally(), Disk(folder), 0, set()
        # For a sync that is left out, it is enough to find one harm, which cannot precede it.
        skipped = [n for n, e in enumerate(events) if e.outcome == "fault" and _is_skip(fault)]
        first = min(skipped, default=0 if before else start)
        for number, event in enumerate(events):
            if skipped and tally.violations:
                break
            if event.call == "returned":
                promised = int(event.detail)
            elif event.outcome == "done":
                disk.apply(event)
            for image in disk.root.images("") if number >= first else ():
                if (image, promised) not in seen:
                    seen.add((image, promised))
                    name = f"after {event.call} {event.path}, with {[path for path, _ in image]}"
                    tally.add(name, partial(_reboot, scenario, parent, image, promised))
        return tally, events[start:]


def _is_skip(fault: Fault | None) -> bool:
    return fault is not None and fault.action == "skip"


def write_out(image: Image, folder: Path) -> None:
    for path, source in image:
        if source is None:
            (folder / path).mkdir()
        elif source:
            (folder / path).hardlink_to(source)
        else:
            (folder / path).touch()


def _reboot(scenario: Scenario, parent: Path, image: Image, promised: int) -> str:
    with scratch(parent) as folder:
        write_out(image, folder)
        found = scenario.found(folder)
    require(found >= promised, f"version {promised} had been saved, but it holds {found}")
    return "new" if found == 3 else "old"


def skip_each_sync(scenario: Scenario, parent: Path, before: Fault | None = None) -> Tally:
    """Leave out each fsync in turn. It is a violation if that does no harm, and is not noticed.

    Use at most one rank: with more, one rank's sync of a folder stands in for another's.
    """
    events = _run(scenario, parent, before, None)[1]
    tally, subject, nth = Tally(), "", 0

    def skip(nth: int, subject: str) -> str:
        attempt = partial(run, parent=parent, before=before, fault=Fault("fsync", nth, "skip"))
        if attempt(scenario).violations:
            return "caught"
        # Pruning syncs the run's folder again, which stands in for the sync of the new step's name.
        is_new_step = scenario.call == "Checkpointer" and subject.endswith(step_name(3))
        if is_new_step and attempt(replace(scenario, keep_last=None)).violations:
            return "caught where nothing is pruned"
        # It is written like any other file, though nothing reads it after a restart.
        require(".nonce" in subject, "nothing depends on it")
        return "of the nonce"

    for event in events:
        if event.call == "fsync":
            tally.add(f"fsync #{nth}, of {event.path}", partial(skip, nth, subject))
            nth += 1
        elif event.call in ("rename", "unlink", "mkdir"):
            subject = event.path
    return tally


def crash_at_commit(scenario: Scenario, parent: Path) -> Fault:
    """A crash between the rename that commits a save and the sync that makes that durable."""
    events = _run(scenario, parent, None, None)[1]
    renames = [n for n, event in enumerate(events) if event.call == "rename"]
    commit = max(n for n in renames if events[n].detail.endswith(".ckpt"))  # And not an intent.
    return Fault("fsync", sum(event.call == "fsync" for event in events[:commit]), "crash")
