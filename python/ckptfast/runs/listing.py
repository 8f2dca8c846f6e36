"""Lists what a run folder holds now. That takes no lock and creates nothing.

``resume``, pruning, ``load``, ``ls`` and ``verify`` all go by this one account.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Collection, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from ckptfast.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    StorageError,
    UnsupportedFormatError,
    corrupt,
    option,
    problem_of,
)
from ckptfast.format.names import (
    ROLLBACK_NAME,
    ROOT_NAME,
    STEP_PREFIX,
    parse_shard_name,
    parse_step_name,
    step_name,
    step_of,
)
from ckptfast.format.schema import Ranking
from ckptfast.ranks.operation import heartbeat
from ckptfast.runs.entries import RunEntry, Shape, State, find_entry, foreign_entry
from ckptfast.runs.index import SHORT_RUN, read_index
from ckptfast.runs.order import (
    Commit,
    StepChoice,
    best_first,
    commit_order,
    describe_steps,
    is_order_doubtful,
    may_be_later,
    newest_first,
)
from ckptfast.runs.rollback import Abandoned
from ckptfast.runtime.waiting import in_parallel
from ckptfast.storage.base import READ_ATTEMPTS, Location

_PROBLEMS_NAMED = 8
_SUBFOLDERS = 16
"""How many names in a folder with no steps are searched for a run that was copied into it."""
_NUMBERED = re.compile(r"(global_step|step|iter|checkpoint|ckpt)[-_]?[0-9]+")
_SAVED_FILE = re.compile(r"\.metadata|.*\.distcp|root\.ckpt|trainer_state\.json")
"""What shows a folder to be a checkpoint of DCP, of a collective save or of a Trainer."""


@dataclass(frozen=True)
class Run:
    """One listing of a run folder."""

    folder: Location
    entries: list[RunEntry]
    """Oldest first. One with no sequence number is as late as its step allows, so that damage to
    the newest checkpoint is not mistaken for damage to an old one."""
    unfinished: list[RunEntry] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """All that is in the folder. In a store that has steps, only what is named like one."""
    from_index: frozenset[int] = frozenset()
    """The steps that did not have to be read."""
    abandoned: Abandoned = field(default_factory=Abandoned, kw_only=True)
    """What rollbacks have abandoned. Those stay in ``entries``, and only ``step=`` takes them."""

    @cached_property
    def current(self) -> list[RunEntry]:
        """The entries that are not abandoned, oldest first."""
        return [entry for entry in self.entries if entry not in self.abandoned]

    @cached_property
    def whole(self) -> dict[Commit, RunEntry]:
        """The entries that are whole, oldest first."""
        return {entry.commit: entry for entry in self.entries if entry.state is State.WHOLE}

    @property
    def ranking(self) -> Ranking | None:
        """How the run ranks its checkpoints, by the latest one that says."""
        stated = (entry.summary.ranking for entry in reversed(self.entries) if entry.summary)
        return next(filter(None, stated), None)

    @property
    def next_sequence(self) -> int:
        """The next sequence number. It skips those that unreadable checkpoints may hold."""
        known = [entry.summary.sequence or 0 for entry in self.entries if entry.summary]
        last = max([self.abandoned.next_sequence - 1, *known])
        return last + len(self.entries) - len(known) + 1

    def with_damage(self, found: Mapping[Commit, CorruptCheckpointError]) -> Run:
        """Return this listing with the commits in ``found`` as damaged, for the causes given."""
        entries = [
            replace(e, state=State.DAMAGED, error=found[e.commit])
            if e.summary and e.commit in found
            else e
            for e in self.entries
        ]
        return replace(self, entries=entries)

    def including(self, others: list[RunEntry]) -> Run:
        """Return this listing with checkpoints from elsewhere, which win over copies of them."""
        entries = sorted([*self.entries, *others], key=lambda entry: entry.step)
        return replace(self, entries=_in_order(entries))

    def check_latest_is_readable(self) -> None:
        """Raise if what may be the latest is not ours to read: going on would throw work away."""
        for entry in reversed(self.current):
            if entry.state is State.WHOLE:
                return
            if entry.state is not State.DAMAGED and entry.error is not None:
                raise entry.error

    def check_usable(self) -> None:
        """Raise unless the run is empty, or has a whole checkpoint to go on from."""
        self.check_latest_is_readable()
        errors = [e.error for e in self.entries if isinstance(e.error, CorruptCheckpointError)]
        if errors and not self.whole:
            causes = list(dict.fromkeys(map(str, errors)))[-_PROBLEMS_NAMED:]
            raise corrupt(
                f"Every checkpoint in {self.folder} is damaged. Copy one back from elsewhere, or "
                "use another folder to start afresh.\n" + "\n".join(causes),
                problem_of(errors[-1]),
            )

    def check_latest_is_known(self) -> None:
        """Raise if the run has checkpoints, and the user must say which of them to take."""
        if not self.whole:
            return
        how = f"Choose one with {option('step')}, or for good with `ckptfast rollback`."
        if not (order := self.latest_first()):
            steps = describe_steps(sorted(commit.step for commit in self.whole))
            raise CheckpointNotFoundError(
                errno.ENOENT,
                f"A rollback has abandoned all that is whole in {self.folder}: {steps}. {how}",
            )
        for rival in reversed(self.doubtful_rivals(order[0])):
            if rival not in self.abandoned:
                raise StateMismatchError(
                    f"{self.folder} holds checkpoints from more than one line of saves, as when "
                    f"some were copied in. Either step {order[0].saved_step} or step "
                    f"{rival.saved_step} may be the latest. {how}"
                )

    def doubtful_rivals(self, latest: RunEntry) -> list[RunEntry]:
        """Return the whole checkpoints that only the user can rank below ``latest``."""
        if (summary := latest.summary) is None or not summary.sequence:
            return []
        folder = self.folder.identity
        whole = (entry for entry in self.entries if entry.state is State.WHOLE)
        return [e for e in whole if e.summary and is_order_doubtful(e.summary, summary, folder)]

    def candidates(
        self, wanted: StepChoice = None, ranking: Ranking | None = None
    ) -> list[RunEntry]:
        """Return the whole checkpoints that may serve as ``wanted``, in the order in which to try.

        It raises if there is none, unless the latest is wanted and the run is empty.
        """
        if isinstance(wanted, int):
            return self._saved_at(wanted)
        self.check_usable()
        if wanted != "best":
            self.check_latest_is_known()
            return self.latest_first()
        ranking = ranking or self.ranking
        if (best := self.best(ranking)) is None:
            if ranking:
                raise self.not_found(f"the metric {ranking.metric!r}")
            raise self.not_found(
                "a metric to rank by, since its Checkpointer was given no metric=. Name the step "
                "by its number: `ckptfast ls` shows the metrics of each"
            )
        return [best]

    def _saved_at(self, step: int) -> list[RunEntry]:
        """Return the whole checkpoints of a step, whatever someone has renamed."""
        named = [entry for entry in reversed(self.entries) if entry.step == step]
        whole = [e for e in named if e.state is State.WHOLE and e.saved_step == step]
        if not whole and (error := next((e.error for e in named if e.error), None)):
            raise error
        if found := whole or [e for e in reversed(self.whole.values()) if e.saved_step == step]:
            return found
        if named:
            raise CheckpointNotFoundError(
                errno.ENOENT,
                f"{named[0].name_warnings()[0]} Ask for step {named[0].saved_step}, or read it by "
                "its path.",
            )
        raise self.not_found(f"step {step}")

    def latest_first(self) -> list[RunEntry]:
        """Return the whole checkpoints that are not abandoned, in the order in which to try."""
        # A damaged checkpoint still shows which others a rollback undid.
        order = newest_first([entry.commit for entry in self.current if entry.summary])
        return [self.whole[commit] for commit in order if commit in self.whole]

    def best(self, ranking: Ranking | None) -> RunEntry | None:
        """Return the best whole checkpoint, or ``None`` if none has the metric."""
        commits = (entry.commit for entry in self.current if entry.state is State.WHOLE)
        return next(map(self.whole.get, best_first(commits, ranking)), None)

    def deletable(self, step: int) -> RunEntry:
        """Return the entry of a step that the user asks to delete, or refuse that."""
        if (entry := next((e for e in self.entries if e.step == step), None)) is None:
            raise self.not_found(f"step {step}")
        if entry.error and (entry.state is not State.DAMAGED or entry.is_partial_copy):
            raise entry.error  # It is not known to be ours.
        if self.latest_first() == [entry]:
            raise StorageError(
                errno.EBUSY,
                f"Step {step} is the only one from which {self.folder} can resume. Roll back to "
                "another first, or delete the whole folder.",
            )
        return entry

    def not_found(self, what: str) -> CheckpointNotFoundError:
        """Return the error for a run that has no checkpoint with ``what``, such as "step 7"."""
        steps = describe_steps(sorted(commit.step for commit in self.whole))
        return CheckpointNotFoundError(
            errno.ENOENT, f"{self.folder} has no checkpoint with {what}. It has {steps}."
        )

    def describe_problems(self) -> list[str]:
        """Return phrases such as "the damaged step 7: ..." for the steps that are not whole."""
        flawed = [entry for entry in self.current if entry.state is not State.WHOLE]
        adjectives = {State.DAMAGED: "damaged", State.UNREADABLE: "unreadable"}
        phrases = [
            f"the {adjectives.get(e.state, 'foreign')} step {e.step}: {e.error}"
            for e in flawed[-_PROBLEMS_NAMED:]
        ]
        if earlier := [entry.step for entry in flawed[:-_PROBLEMS_NAMED]]:
            phrases.append(f"{describe_steps(earlier)} as well. `ckptfast ls` says why.")
        return phrases

    def best_warnings(self, best: RunEntry) -> list[str]:
        """Return a warning for each step that could not be ranked against ``best``."""
        problems = self.describe_problems()
        return [f"Took step {best.step} for the best, passing over {each}" for each in problems]

    def order_warnings(self, latest: RunEntry) -> list[str]:
        """Return a warning if another checkpoint has a claim to be later than ``latest``."""
        return [
            f"{self.folder} holds checkpoints from more than one line of saves, as when some were "
            f"copied in, or a clock was wrong. Step {latest.step} is taken for the latest, and not "
            f"step {rival.step}. If that is wrong, choose with step=."
            for rival in self._rivals(latest)[:1]
        ]

    def _rivals(self, latest: RunEntry) -> list[RunEntry]:
        """Return the whole checkpoints that may be later than ``latest``, newest first."""
        if (summary := latest.summary) is None or not summary.sequence:
            return []
        whole = (entry for entry in reversed(self.current) if entry.state is State.WHOLE)
        return [
            e
            for e in whole
            if e.summary and e.summary.sequence and may_be_later(e.summary, summary)
        ]


def read_run(folder: Location, thorough: bool = False) -> Run:
    """List a run folder. With ``thorough``, each step is read afresh, and its shards looked for.

    Where there is no index, each entry is opened anyway, and the look is always thorough.
    """
    thorough = thorough or not folder.has_version_tags
    return folder.in_one_trip(lambda: _list_steps(folder, thorough), heartbeat)


def _list_steps(folder: Location, thorough: bool) -> Run:
    known: dict[int, RunEntry] = {}
    indexed: frozenset[int] | None = None
    absent: set[int] = set()
    # A checkpoint that vanishes was pruned for a later one, which the listing may have missed.
    for _ in range(READ_ATTEMPTS):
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
            found.append(
                foreign_entry(folder / name, number, f"{folder / name} has too many zeros.")
            )
    unfinished = [entry for entry in found if entry.state is State.UNFINISHED]
    entries = _in_order([entry for entry in found if entry.state is not State.UNFINISHED])
    # The listing of a store shows only what is named like a step.
    may_have_record = ROLLBACK_NAME in names or (entries and folder.has_version_tags)
    abandoned = Abandoned.read(folder) if may_have_record else Abandoned()
    return Run(folder, entries, unfinished, names, indexed or frozenset(), abandoned=abandoned)


def _shape(step: int, version_tags: Mapping[str, str]) -> Shape:
    """Return what a store's listing shows at the place of a step."""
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
    """Sort entries from the order of their steps into the order of their commits."""
    # A copy under another name comes before the checkpoint that it was made from.
    found = sorted(found, key=lambda entry: entry.saved_step == entry.step)
    counted = [(e, e.summary) for e in found if e.summary and e.summary.sequence is not None]
    entries = [counted[at][0] for at in commit_order([summary for _, summary in counted])]
    others = (entry for entry in found if not entry.summary or entry.summary.sequence is None)
    for entry in sorted(others, key=lambda entry: entry.step):
        earlier = (i for i in reversed(range(len(entries))) if entries[i].step < entry.step)
        entries.insert(next(earlier, -1) + 1, entry)
    return entries


class _Everything(Container[str]):
    def __contains__(self, name: object) -> bool:
        return True


def referenced_shards(step: int, entries: Collection[RunEntry]) -> set[str]:
    """Return the names of the shards in a step's folder that ``entries`` have as their bases."""
    bases = (base for entry in entries if entry.summary for base in entry.summary.bases)
    distinct = {(base.save_id, str(base.ranks)): base for base in bases if base.step == step}
    return {name for base in distinct.values() for name in base.names()}


def needed_shards(step: int, entries: Collection[RunEntry], may_be_shared: bool) -> Container[str]:
    """Return the shards in a step's folder that must stay for the sake of ``entries``.

    A later step that cannot be read may need any of them. If it will stay unreadable, that is
    believed only where shards ``may_be_shared``, or else one archived step would stop all pruning.
    """
    unread = (e for e in entries if e.summary is None and e.may_refer and e.step > step)
    if any(may_be_shared or entry.may_become_readable for entry in unread):
        return _Everything()
    return referenced_shards(step, entries)


def needed_by_others(place: Location) -> Container[str]:
    """List the run around a checkpoint's folder, and return the shards in it that others need."""
    if (step := parse_step_name(place.name)) is None:
        return ()
    entries = read_run(place.parent).entries
    is_pruned = (place / ROOT_NAME).kind() is None
    return needed_shards(
        step, entries, is_pruned or any(e.may_refer and e.summary for e in entries)
    )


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
    folder: Location, wanted: StepChoice, ranking: Ranking | None = None
) -> tuple[RunEntry, list[str]]:
    """Return the whole entry of a given step or of the best one, with warnings about the choice.

    A step that is given by its number is found without listing the run.
    """
    entry = find_entry(folder, wanted) if isinstance(wanted, int) else None
    if entry is not None and entry.error is not None:
        raise entry.error
    if entry is not None and entry.state is State.WHOLE and entry.saved_step == wanted:
        return entry, []
    run = read_run(folder)
    check_is_run(folder, run.names)
    entry = run.candidates(wanted, ranking)[0]
    return entry, run.best_warnings(entry) if wanted == "best" else []


def why_steps_may_be_lost(run: Run) -> str | None:
    """Return a sentence if a folder with no steps may not be the new run that it seems to be."""
    place = run.folder
    while not run.names and place.parent != place:
        if place.is_link() and place.kind() is None:
            return (
                f"{place} is a symbolic link to something that is not there. If the run is not "
                "new, stop it, and mount or put back what the link leads to."
            )
        place = place.parent
    others = [name for name in run.names if step_of(name) is None and not name.startswith(".")]
    for name in others:
        if re.match(rf"{STEP_PREFIX}[0-9]+\.ckpt", name):
            return f"it holds {name!r}. Only a name such as {step_name(100)} counts as a step."
    for name in list(filter(_NUMBERED.fullmatch, others))[-_SUBFOLDERS:]:
        heartbeat()
        inner = run.folder / name
        with suppress(StorageError):
            if inner.kind() == "folder" and any(map(_SAVED_FILE.fullmatch, inner.children())):
                return (
                    f"{inner} is a checkpoint that no Checkpointer saved. To go on from it, "
                    f"`ckptfast convert` it into the run, under a name such as {step_name(100)}."
                )
    for name in others[:_SUBFOLDERS]:
        heartbeat()
        inner = run.folder / name
        with suppress(StorageError):
            steps = inner.children_like(STEP_PREFIX) if inner.kind() == "folder" else []
            if any(step_of(child) is not None for child in steps):
                return f"{inner} holds steps. If that is the run, pass that folder."
    return None
