"""Breaks each system call of a save, or of a load, in turn."""

from __future__ import annotations

import errno
import os
import random
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import ckptfast
from ckptfast.format.names import ROOT_NAME
from tests.reliability.harness.interposer import Action, Event, Fault, Trace
from tests.reliability.harness.processes import Child, Died, open_files
from tests.reliability.harness.scenarios import Errors, Scenario, scratch
from tests.reliability.harness.tally import Tally, require

ERRORS: tuple[Action, ...] = ("fail", "down", "lie", "short", "no-direct")

_NEEDS_SPACE = ("write", "sync_file_range", "fallocate", "ftruncate", "fsync", "close", "rename")
_RESTARTABLE = ("read", "write", "sync_file_range", "fallocate", "ftruncate", "fsync")
_LOSES_DATA = ("write", "sync_file_range", "ftruncate", "fsync")
_HANG_TIMEOUT = 0.5
_HANGS_AT_ONCE = 6


def suiting(events: Iterable[Event]) -> Iterator[Fault]:
    for call, count in sorted(Counter(event.call for event in events).items()):
        if call in ("open", "fcntl", "read", "write"):
            yield Fault(call, 0, "no-direct", errno.EINVAL)
        for nth in range(count):
            yield Fault(call, nth, "fail", errno.EIO)
            yield Fault(call, nth, "down", errno.EIO)
            if call != "fcntl":  # Copying a descriptor or its flags does not wait for storage.
                yield Fault(call, nth, "hang")
            if call not in ("stat", "list", "read", "fcntl"):  # These change nothing.
                yield Fault(call, nth, "crash")
            if call in (*_NEEDS_SPACE, "link", "unlink", "mkdir"):
                yield Fault(call, nth, "fail", errno.ENOSPC)
            if call in (*_RESTARTABLE, "close", "rename", "unlink"):
                yield Fault(call, nth, "fail", errno.EINTR)
            if call in ("read", "write"):
                yield Fault(call, nth, "short")
            if call == "link":
                yield Fault(call, nth, "fail", errno.EMLINK)
            if call in ("rename", "link", "unlink", "mkdir"):
                yield Fault(call, nth, "lie", errno.EIO)


@contextmanager
def _stage(scenario: Scenario, parent: Path) -> Iterator[tuple[Path, Trace]]:
    """A folder that holds version 1, or nothing before a first save."""
    with scratch(parent) as folder, scratch(parent) as notes:
        if not scenario.first:
            with scratch(parent) as unused, Trace(folder, unused).watching():
                scenario.save(folder, 1)
        yield folder, Trace(folder, notes)


def _attempt(
    scenario: Scenario, folder: Path, trace: Trace, fault: Fault | None, reading: bool
) -> Errors:
    timeout = _HANG_TIMEOUT if fault and fault.action == "hang" else 10
    with trace.watching(fault):
        if not reading:
            return scenario.attempt(folder, 2, timeout)
        try:
            require(scenario.load(folder, timeout) == 1, "it loaded another version")
        except ckptfast.CheckpointError as error:
            return [error]
        return [None]


def plan(scenario: Scenario, parent: Path, reading: bool = False) -> list[Fault]:
    """Every fault that suits each call of an undisturbed save or load."""
    with _stage(scenario, parent) as (folder, trace):
        require(not any(_attempt(scenario, folder, trace, None, reading)), "it fails undisturbed")
        return list(suiting(trace.events()))


def choose(
    planned: Iterable[Fault], actions: Collection[Action], sample: int | None, seed: int
) -> list[Fault]:
    """A ``sample`` has every kind of call in it."""
    faults = [fault for fault in planned if fault.action in actions]
    if sample is None:
        return faults
    random.Random(seed).shuffle(faults)
    one_of_each = {fault.call: fault for fault in faults}.values()
    return list(dict.fromkeys([*one_of_each, *faults]))[:sample]


def run(
    scenario: Scenario,
    parent: Path,
    actions: Collection[Action],
    *,
    reading: bool = False,
    sample: int | None = None,
    seed: int = 0,
) -> Tally:
    """Try the planned faults of these kinds: all, or a ``sample``."""
    faults = choose(plan(scenario, parent, reading), actions, sample, seed)
    tally = Tally()
    case = partial(_case, scenario, parent, reading)
    hangs = [fault for fault in faults if fault.action == "hang"]
    for fault in faults:
        if fault not in hangs:
            tally.add(fault, partial(case, fault))
    for at in range(0, len(hangs), _HANGS_AT_ONCE):  # They mostly wait.
        children = {f: Child(partial(case, f)) for f in hangs[at : at + _HANGS_AT_ONCE]}
        for fault, child in children.items():
            tally.add(fault, child.result)
    return tally


def _case(scenario: Scenario, parent: Path, reading: bool, fault: Fault) -> str:
    with _stage(scenario, parent) as (folder, trace):
        attempt = partial(_attempt, scenario, folder, trace, fault, reading)
        errors: Errors | None = None
        if fault.action == "crash":
            with suppress(Died):
                errors = Child(attempt).result()
        else:
            errors = attempt()
        events = trace.events()
        _wait_for_stragglers(folder)
        found = scenario.found(folder)
        if errors is None:
            require(found in (int(not scenario.first), 2), f"version {found} after a crash")
            outcome = "new" if found == 2 else "old"
        else:
            _check_errors(fault, events, errors, reading)
            outcome = _check_version(scenario, errors, found, reading)
        with trace.watching():
            scenario.save(folder, 3)
        scenario.check_recovered(folder, 3)
        # The order of threads can change the number of calls.
        return outcome if any(event.outcome == "fault" for event in events) else "not reached"


def _wait_for_stragglers(folder: Path) -> None:
    """Let a call that hung finish, and with it whatever its thread goes on to do."""
    give_up = time.monotonic() + 10
    while held := open_files(folder):
        require(time.monotonic() < give_up, f"it never closed {held}")
        ckptfast.save(None, _Discard())  # type: ignore[arg-type]
        time.sleep(0.01)


class _Discard:
    """Any transfer lets go of earlier ones that were stuck and have since ended."""

    def write(self, data: bytes) -> int:
        return len(data)


def _check_errors(fault: Fault, events: list[Event], errors: Errors, reading: bool) -> None:
    """Errors are ours, name the true cause, and appear when they must and only when they may."""
    causes = (ckptfast.StorageError, ckptfast.CommitUnknownError, ckptfast.CoordinationError)
    for error in filter(None, errors):
        require(isinstance(error, causes), f"it raised {error!r}")
        if isinstance(error, ckptfast.StorageError):
            expected = errno.ETIMEDOUT if fault.action == "hang" else fault.error
            require(error.errno == expected, f"it reported another cause: {error!r}")
    if is_harmless(fault):
        require(not any(errors), f"it gave up: {errors}")
    elif fault.action in ("fail", "down") and fault.error != errno.EINTR and not reading:
        require(all(errors) or not _lost_data(events), "the failure went unreported")


def is_harmless(fault: Fault) -> bool:
    return (
        fault.action in ("short", "no-direct")
        or fault.error == errno.EMLINK  # The base is referenced instead.
        or (fault.error == errno.EINTR and fault.call in _RESTARTABLE)
    )


def _lost_data(events: list[Event]) -> bool:
    """Whether the fault hit a call that the new checkpoint's durability depends on."""
    unsynced = set()
    for call, outcome, path, detail in events:
        if call == "rename" and outcome == "done" and detail.endswith(ROOT_NAME):
            return False  # Any file after the root is an intent file, which can only warn.
        if outcome == "fault":
            is_file = os.path.basename(path).startswith(".")
            return is_file and (call in _LOSES_DATA or (call == "close" and path in unsynced))
        if call == "write":
            unsynced.add(path)
        elif call == "fsync":
            unsynced.discard(path)
    return False


def _check_version(scenario: Scenario, errors: Errors, found: int, reading: bool) -> str:
    old = int(not scenario.first)
    if reading:
        require(found == old, "reading changed the checkpoint")
        return "raised" if any(errors) else "loaded"
    if not all(errors):
        require(found == 2, f"it returned, but the path holds version {found}")
        return "new"
    if any(isinstance(error, ckptfast.CommitUnknownError) for error in errors):
        require(found in (old, 2), f"the path holds version {found}")
        return "reported as unknown"
    require(found == old, f"it raised {errors}, but the path holds version {found}")
    return "old"
