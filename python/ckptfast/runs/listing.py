"""What a run folder holds now. Reading it takes no lock and creates nothing.

``resume``, pruning, ``load``, ``ls`` and ``verify`` all go by this one account.
"""

from __future__ import annotations

import errno
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ckptfast.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    corrupt,
    problem_of,
)
from ckptfast.format.names import (
    ROOT_NAME,
    STEP_PREFIX,
    parse_shard_name,
    parse_step_name,
    step_name,
    step_of,
)
from ckptfast.format.schema import Ranking
from ckptfast.ranks.operation import heartbeat
from ckptfast.runs.entries import RunEntry, Shape, State, find_entry, stranger
from ckptfast.runs.index import SHORT_RUN, read_index
from ckptfast.runs.order import (
    Commit,
    StepChoice,
    best_first,
    commit_order,
    describe_steps,
    may_be_later,
    newest_first,
)
from ckptfast.runs.references import Loans
from ckptfast.runtime.waiting import in_parallel
from ckptfast.storage.base import Location

_LISTINGS = 20
_NOTES = 8


@dataclass(frozen=True)
class Run:
    folder: Location
    entries: list[RunEntry]
    """Oldest first. One with no sequence number is as late as its step allows, so that damage to
    the newest checkpoint is not mistaken for damage to an old one."""
    unfinished: list[RunEntry]
    names: list[str]
    """All that is in the folder. In a store that has steps, only what is named like one."""
    from_index: frozenset[int]
    """The steps that did not have to be read."""

    @cached_property
    def whole(self) -> dict[Commit, RunEntry]:
        return {entry.commit: entry for entry in self.entries if entry.state is State.WHOLE}

    @property
    def ranking(self) -> Ranking | None:
        """How the run ranks its checkpoints, by the latest one that says."""
        stated = (entry.summary.ranking for entry in reversed(self.entries) if entry.summary)
        return next(filter(None, stated), None)

    def loans(self) -> Loans:
        loans = Loans()
        for entry in self.entries:
            if entry.state is not State.FOREIGN:
                loans.note(entry.step, entry.summary, entry.error)
        return loans

    @property
    def next_sequence(self) -> int:
        """It skips the numbers that unreadable checkpoints may hold, in case they are repaired."""
        known = [entry.summary.sequence or 0 for entry in self.entries if entry.summary]
        return max(known, default=0) + len(self.entries) - len(known) + 1

    def with_damage(self, found: Mapping[Commit, CorruptCheckpointError]) -> Run:
        """The run, given that reading the tensors of some commits has shown damage."""
        entries = [
            replace(e, state=State.DAMAGED, error=found[e.commit])
            if e.summary and e.commit in found
            else e
            for e in self.entries
        ]
        return replace(self, entries=entries)

    def including(self, others: list[RunEntry]) -> Run:
        """With checkpoints that are kept elsewhere. Of two copies of one, that one is taken."""
        entries = sorted([*self.entries, *others], key=lambda entry: entry.step)
        return replace(self, entries=_in_order(entries))

    def check_end(self) -> None:
        """Raise if what may be the latest is not ours to read: going on would throw work away."""
        for entry in reversed(self.entries):
            if entry.state is State.WHOLE:
                return
            if entry.state is not State.DAMAGED and entry.error is not None:
                raise entry.error

    def check_usable(self) -> None:
        """Raise unless the run is empty, or has a whole checkpoint to go on from."""
        self.check_end()
        errors = [e.error for e in self.entries if isinstance(e.error, CorruptCheckpointError)]
        if errors and not self.whole:
            raise corrupt(
                f"Every checkpoint in {self.folder} is damaged. Copy one back from elsewhere, keep "
                "the intact tensors with `ckptfast salvage`, or use another folder to start "
                "afresh.\n" + "\n".join(map(str, errors)),
                problem_of(errors[-1]),
            )

    def latest_first(self) -> list[RunEntry]:
        """The whole ones, in the order in which to try resuming."""
        # A damaged checkpoint still shows which others a rollback undid.
        order = newest_first([entry.commit for entry in self.entries if entry.summary])
        return [self.whole[commit] for commit in order if commit in self.whole]

    def best(self, ranking: Ranking | None) -> RunEntry | None:
        return next(map(self.whole.get, best_first(self.whole, ranking)), None)

    def not_found(self, what: str) -> CheckpointNotFoundError:
        steps = describe_steps(sorted(commit.step for commit in self.whole))
        return CheckpointNotFoundError(
            errno.ENOENT, f"{self.folder} has no checkpoint with {what}. It has {steps}."
        )

    def describe_problems(self) -> list[str]:
        """A phrase, such as "the damaged step 7: ...", for each of the last few that have one."""
        flawed = [entry for entry in self.entries if entry.state is not State.WHOLE]
        adjectives = {State.DAMAGED: "damaged", State.UNREADABLE: "unreadable"}
        phrases = [
            f"the {adjectives.get(e.state, 'foreign')} step {e.step}: {e.error}"
            for e in flawed[-_NOTES:]
        ]
        if earlier := [entry.step for entry in flawed[:-_NOTES]]:
            phrases.append(f"{describe_steps(earlier)} as well. `ckptfast ls` says why.")
        return phrases

    def order_warnings(self, latest: RunEntry) -> list[str]:
        """A warning, if another checkpoint has a claim to be later than the one taken for it."""
        summary = latest.summary
        for entry in reversed(self.whole.values()) if summary and summary.sequence else ():
            other = entry.summary
            if summary and other and other.sequence and may_be_later(other, summary):
                return [
                    f"{self.folder} holds checkpoints from more than one line of saves, as when "
                    f"some were copied in. Step {latest.step} is taken for the latest, and not "
                    f"step {entry.step}. If that is wrong, choose with step=."
                ]
        return []


def read_run(folder: Location, thorough: bool = False) -> Run:
    """``thorough`` looks at each entry afresh, shards included.

    Where there is no index, each entry is opened anyway, and the look is always thorough.
    """
    thorough = thorough or not folder.has_version_tags
    known: dict[int, RunEntry] = {}
    indexed: frozenset[int] | None = None
    absent: set[int] = set()
    # A checkpoint that vanishes was pruned for a later one, which the listing may have missed.
    for _ in range(_LISTINGS):
        version_tags = folder.version_tags(STEP_PREFIX)
        names = sorted({path.partition("/")[0] for path in version_tags})
        if not any(step_of(name) is not None for name in names):
            names = folder.children()
        heartbeat()
        shapes = {
            step: _shape(step, version_tags) for step in map(step_of, names) if step is not None
        }
        if indexed is None:
            if len(shapes) >= SHORT_RUN and not thorough:
                known = read_index(folder, version_tags)
            indexed = frozenset(known)
        read = in_parallel(
            lambda item: find_entry(folder, item[0], thorough, item[1]),
            [item for item in shapes.items() if item[0] not in known],
            heartbeat,
            folder.parallel_reads,
        )
        known.update((entry.step, entry) for entry in read if entry)
        # One that had lost its root before it was listed was pruned for one that is listed later.
        expected = (step for step, shape in shapes.items() if shape != "rootless")
        earlier, absent = absent, {step for step in expected if _is_gone(known.get(step))}
        if absent <= earlier:
            break
        known = {step: entry for step, entry in known.items() if not _is_gone(entry)}
    found = [known[step] for step in sorted(shapes) if step in known]
    for name in names:
        if (number := parse_step_name(name)) is not None and step_of(name) is None:
            found.append(stranger(folder / name, number, f"{folder / name} has too many zeros."))
    leftovers = [entry for entry in found if entry.state is State.UNFINISHED]
    entries = _in_order([entry for entry in found if entry.state is not State.UNFINISHED])
    return Run(folder, entries, leftovers, names, indexed or frozenset())


def _shape(step: int, version_tags: Mapping[str, str]) -> Shape:
    name = step_name(step)
    if not version_tags or name in version_tags:
        return "file"
    return (
        "folder"
        if f"{name}/{ROOT_NAME}" in version_tags or f"{name}/" in version_tags
        else "rootless"
    )


def _is_gone(entry: RunEntry | None) -> bool:
    return entry is None or entry.state is State.UNFINISHED


def _in_order(found: list[RunEntry]) -> list[RunEntry]:
    """``found`` is in the order of the steps."""
    # A copy under another name comes before the checkpoint that it was made from.
    found = sorted(found, key=lambda entry: entry.saved_step == entry.step)
    counted = [(e, e.summary) for e in found if e.summary and e.summary.sequence is not None]
    entries = [counted[at][0] for at in commit_order([summary for _, summary in counted])]
    others = (entry for entry in found if not entry.summary or entry.summary.sequence is None)
    for entry in sorted(others, key=lambda entry: entry.step):
        earlier = (i for i in reversed(range(len(entries))) if entries[i].step < entry.step)
        entries.insert(next(earlier, -1) + 1, entry)
    return entries


def needed_by_others(place: Location) -> Container[str]:
    """The shards in a checkpoint's folder that other steps of its run need."""
    step = parse_step_name(place.name)
    if step is None:
        return ()
    loans = read_run(place.parent).loans()
    loans.forget(step)
    return loans.lent(step, is_pruned=(place / ROOT_NAME).kind() is None)


def check_is_run(folder: Location, names: list[str]) -> None:
    """Refuse one checkpoint in the place of a run, which would start afresh inside it."""
    if ROOT_NAME in names or any(map(parse_shard_name, names)):
        what = "one collective checkpoint"
    elif not names and folder.kind() == "file":
        what = "a file"
    else:
        return
    run = f", here {folder.parent}" if step_of(folder.name) is not None else ""
    raise UnsupportedFormatError(
        f"{folder} is {what}, not the folder of a run{run}. Pass that folder, or read this "
        "checkpoint, without naming a step, with ckptfast.restore, ckptfast.load or "
        "`ckptfast inspect`."
    )


def choose_entry(
    folder: Location,
    wanted: StepChoice,
    ranking: Ranking | None = None,
) -> tuple[RunEntry, list[str]]:
    """The whole entry of a step, or the best, with warnings about the choice."""
    entry = find_entry(folder, wanted) if isinstance(wanted, int) else None
    if entry is not None and entry.error is not None:
        raise entry.error
    if entry is not None and entry.state is State.WHOLE:
        return entry, []
    run = read_run(folder)
    check_is_run(folder, run.names)
    if wanted != "best":
        raise run.not_found(f"step {wanted}")
    run.check_usable()
    ranking = ranking or run.ranking
    if (entry := run.best(ranking)) is None:
        raise run.not_found(f"the metric {ranking.metric!r}" if ranking else "a metric= to rank by")
    return entry, [
        f"Took step {entry.step} for the best, passing over {f}" for f in run.describe_problems()
    ]
