"""Presents the output folder of a Transformers or Lightning trainer as a run.

Every reader that takes a run comes here for a folder in which no ``Checkpointer`` has saved.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    corrupt,
)
from ckptfast.format import walk
from ckptfast.format.container import digest
from ckptfast.format.names import ROOT_NAME, parse_shard_name, parse_step_name
from ckptfast.format.nodes import Node
from ckptfast.format.schema import Ranking, Summary
from ckptfast.reading import trainer_folders
from ckptfast.reading.formats import open_file_or_root
from ckptfast.runs.entries import RunEntry, State
from ckptfast.runs.listing import Run, choose_entry, read_run
from ckptfast.runs.order import StepChoice
from ckptfast.runs.step_folder import is_claimed
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import Location

_TAIL = 4096

Layout = tuple[str, str]
"""The subfolder of a Lightning checkpoint, without the numbers in it, and its extension."""

_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")
_LIKELY = re.compile(r"\.(ckpt|pt|pth)$|=|^(last|best)")
_DEPTH = 2
"""How many levels of subfolders are searched, unless a name shows a metric in the path."""


@dataclass(frozen=True)
class OutputFolder(Run):
    """A run whose checkpoints a Transformers or Lightning trainer has named and keeps."""

    best_name: str | None = None
    """The path, within the folder, of the checkpoint that the framework has marked as the best."""

    def is_marked_best(self, entry: RunEntry) -> bool:
        """Tell whether the trainer has recorded this checkpoint as its best."""
        return self.best_name is not None and entry.location == self.folder / self.best_name

    def best(self, ranking: Ranking | None) -> RunEntry | None:
        """Return the trainer's own best checkpoint, unless ``ranking`` asks for another metric."""
        if ranking is not None and (self.best_name is None or ranking != self.ranking):
            return super().best(ranking)
        return next(filter(self.is_marked_best, self.whole.values()), None)


def read_any_run(folder: Location, timeout: float, thorough: bool = False) -> Run:
    """List a ``Checkpointer``'s run, or if the folder has none, a trainer's checkpoints."""
    return read_output_folder(read_run(folder, thorough), timeout)


def read_output_folder(run: Run, timeout: float) -> Run:
    """List a trainer's checkpoints in the folder of an empty run. Otherwise return ``run``."""
    if run.entries or run.unfinished:
        return run
    found, best = _transformers_entries(run.folder, run.names, timeout)
    if not found:
        found, best = _lightning_entries(run.folder, run.names)
    if not found:
        return run
    entries = [entry for entry in found if entry.state is not State.UNFINISHED]
    unfinished = [entry for entry in found if entry.state is State.UNFINISHED]
    return OutputFolder(run.folder, entries, unfinished, run.names, frozenset(), best)


def choose_step(folder: Location, wanted: StepChoice, timeout: float) -> tuple[RunEntry, list[str]]:
    """Return the entry of a step or of the best checkpoint in any kind of run, with warnings."""
    try:
        return choose_entry(folder, wanted)
    except CheckpointNotFoundError:
        if not isinstance(run := read_any_run(folder, timeout), OutputFolder):
            raise
    if wanted == "best":
        found = list(filter(run.is_marked_best, run.entries))
    else:
        found = [entry for entry in run.entries if entry.step == wanted]
    if not found:
        raise run.not_found(
            "the trainer's mark as the best" if wanted == "best" else f"step {wanted}"
        )
    # Lightning's last.ckpt repeats a step, so a damaged one may have a whole twin.
    return max(reversed(found), key=lambda entry: entry.state is State.WHOLE), []


def output_version(folder: Location) -> bytes:
    """Return a cheap token that changes whenever a trainer saves its latest checkpoint."""
    names = sorted(folder.children())
    steps = {n: step for n in names if (step := trainer_folders.step_of(n)) is not None}
    watched = sorted(steps, key=steps.__getitem__)[-2:]
    watched += _lightning_candidates(folder, names)
    return "".join(name + _commit_version(folder / name) for name in watched).encode()


def _commit_version(place: Location) -> str:
    """Return a checkpoint's name, with a digest of the end of each file that is saved last."""
    last_written = ROOT_NAME, trainer_folders.LIST_NAME, trainer_folders.PROGRESS_NAME
    version = place.name
    for file in [place / name for name in last_written] if place.kind() == "folder" else [place]:
        with suppress(CheckpointError), closing(file.open()) as handle:
            size = min(handle.size, _TAIL)
            version += f" {handle.size} {digest(handle.read(handle.size - size, size)).hex()}"
    return version


def _whole_entry(place: Location, step: int, summary: Summary, size: int) -> RunEntry:
    """Return the run entry for a trainer's complete checkpoint of ``size`` bytes."""
    # Two may have one step, and one may be saved again, so the version tells commits apart.
    summary = replace(
        summary, step=step, sequence=None, run_id=f"{place.parent} {_commit_version(place)}"
    )
    return RunEntry(place, step, State.WHOLE, summary, size)


def _failed_entry(place: Location, step: int, error: CheckpointError) -> RunEntry:
    """Return the run entry for a checkpoint that is damaged or unreadable, as ``error`` shows."""
    state = State.DAMAGED if isinstance(error, CorruptCheckpointError) else State.UNREADABLE
    return RunEntry(place, step, state, error=error)


def _transformers_entries(
    folder: Location, names: list[str], timeout: float
) -> tuple[list[RunEntry], str | None]:
    """List the ``checkpoint-N`` folders by step, and return the name of the best one too."""
    steps = {folder / n: step for n in names if (step := trainer_folders.step_of(n)) is not None}
    if not any(map(trainer_folders.is_trainer_folder, steps)):
        return [], None
    entries = []
    for place in sorted(steps, key=steps.__getitem__):
        try:
            entries.append(_trainer_entry(place, steps[place], timeout))
        except CheckpointError as error:
            entries.append(_failed_entry(place, steps[place], error))
    whole = [entry.location for entry in entries if entry.summary]
    trainer_state = trainer_folders.read_trainer_state(whole[-1]) if whole else None
    return entries, _base_name((trainer_state or {}).get("best_model_checkpoint"))


def _base_name(path: object) -> str | None:
    """Return the last part of a path that a trainer recorded, or ``None`` if it is no string."""
    return path.rstrip("/").rpartition("/")[2] or None if type(path) is str else None


def _trainer_entry(place: Location, step: int, timeout: float) -> RunEntry:
    """Return the run entry of a ``checkpoint-N`` folder. Raise if a file is missing or short."""
    names = place.children()
    if not {trainer_folders.LIST_NAME, trainer_folders.PROGRESS_NAME} & set(names):
        return RunEntry(place, step, State.UNFINISHED)
    for problem in trainer_folders.check_files(place, Meter(timeout), hashed=False):
        raise corrupt(f"{problem}.", problem)
    state, summary = place / trainer_folders.STATE_NAME, Summary()
    if state.kind() is not None:
        with closing(open_file_or_root(state)) as stored:
            summary = stored.summary
    size = sum(
        trainer_folders.describe(place, name, Meter(timeout), hashed=False).size
        for name in names
        if (place / name).kind() == "file"
    )
    trainer_state: dict[str, Any] = trainer_folders.read_trainer_state(place) or {}
    summary = replace(
        summary,
        world_size=sum(name.startswith("rng_state") for name in names) or 1,
        **_trainer_metrics(trainer_state, step),
    )
    return _whole_entry(place, step, summary, size + summary.shard_bytes)


def _trainer_metrics(trainer_state: dict[str, Any], step: int) -> dict[str, Any]:
    """Return the summary's metrics and ranking: the losses and evaluations logged at ``step``."""
    history = trainer_state.get("log_history")
    logs = [log for log in history if type(log) is dict] if type(history) is list else []
    metrics = {
        name: float(value)
        for log in logs
        if log.get("step") == step
        for name, value in log.items()
        if type(value) in (int, float)
        and re.fullmatch(r"loss|eval_.*", name)
        and not name.endswith(("_runtime", "_per_second", "_time"))
    }
    return {"metrics": metrics, "ranking": _trainer_ranking(trainer_state, logs)}


def _trainer_ranking(trainer_state: dict[str, Any], logs: list[dict[str, Any]]) -> Ranking | None:
    """Infer the metric and direction by which Trainer chose its best checkpoint, if possible.

    Trainer records the best value but not its metric, so this looks for where that value was
    logged.
    """
    best, at = trainer_state.get("best_metric"), trainer_state.get("best_global_step")
    names = [n for log in logs if log.get("step") == at for n, v in log.items() if v == best]
    if type(best) is not float or len(names := [n for n in names if n.startswith("eval_")]) != 1:
        return None
    values = [log[names[0]] for log in logs if type(log.get(names[0])) is float]
    if all(value == best for value in values):
        return None
    return Ranking(names[0], "max" if any(value < best for value in values) else "min")


def _lightning_entries(folder: Location, names: list[str]) -> tuple[list[RunEntry], str | None]:
    """List Lightning's checkpoints, oldest first, and return the best one's relative path too."""
    found: dict[str, RunEntry] = {}
    bests: dict[Location, str | None] = {}
    layouts: set[Layout] = set()
    for name in _lightning_candidates(folder, names):
        place, named = folder / name, re.search(r"\bstep=(\d+)", name)
        try:
            with closing(open_file_or_root(place)) as stored:
                top = dict(walk.children(stored.tree))
                if "pytorch-lightning_version" in top and type(top.get("global_step")) is int:
                    step = top["global_step"]
                    found[name] = _whole_entry(place, step, stored.summary, stored.stored_bytes)
                    bests[place], recorded = _recorded_paths(top.get("callbacks"))
                    layouts |= _layouts_shown(name, recorded)
        except CheckpointError as error:
            entry = _failed_entry(place, int(named[1]) if named else 0, error)
            if isinstance(error, CheckpointNotFoundError):
                inside = place.children()
                if is_claimed(inside):
                    entry = replace(entry, state=State.UNFINISHED, error=None)
                elif not any(map(parse_shard_name, inside)):
                    continue  # It was deleted just now, or a strategy wrote it in its own format.
            found[name] = entry
            if name.endswith(".ckpt") and _is_named_by_lightning(name):
                layouts.add(_layout_of(name))
    # Other files are exports, or belong to other runs that are kept below this folder.
    found = {n: entry for n, entry in found.items() if _layout_of(n) in layouts}
    entries = list(found.values())
    # As for Lightning's ckpt_path="last", the clock decides, where every checkpoint records it.
    dated = all(entry.summary and entry.summary.created for entry in entries)
    entries.sort(key=lambda e: (0 if dated else e.step, e.summary.created if e.summary else 0))
    # The step of a damaged last.ckpt is unknown, but it may well have been the latest.
    entries.sort(key=lambda e: e.state is State.DAMAGED and e.location.name.startswith("last"))
    best = next(filter(None, (bests.get(entry.location) for entry in reversed(entries))), None)
    matches = [name for name in found if f"/{best}".endswith(f"/{name}")]
    return entries, max(matches, key=len, default=_base_name(best))


def _lightning_candidates(folder: Location, names: list[str], prefix: str = "") -> Iterator[str]:
    """Yield the possible Lightning checkpoints among ``names`` in ``folder / prefix``.

    The paths are relative to ``folder``. The ``filename=`` of a ``ModelCheckpoint`` may hold
    slashes, as a metric named "val/loss" does, and its extension may be any.
    """
    for name in names:
        is_other_step = parse_step_name(name), trainer_folders.step_of(name)
        if name.startswith(".") or is_other_step != (None, None):
            continue
        path = prefix + name
        if _EXTENSION.search(name):
            if _LIKELY.search(name) and name != ROOT_NAME:
                yield path
        elif ("=" in path or prefix.count("/") < _DEPTH) and not (folder / path).is_link():
            yield from _lightning_candidates(folder, (folder / path).children(), f"{path}/")


def _layout_of(name: str) -> Layout:
    """Return a checkpoint's subfolder without its numbers, and its extension."""
    return re.sub(r"[-.\d]", "", posixpath.dirname(name)), posixpath.splitext(name)[1]


def _is_named_by_lightning(name: str) -> bool:
    """Tell whether a name has one of Lightning's default forms, such as ``last.ckpt``."""
    return bool(re.fullmatch(r"last(-v\d+)?\.\w+|[^/]*\b(epoch|step)=\d.*", name))


def _recorded_paths(callbacks: Node) -> tuple[str | None, list[str]]:
    """Return the best path and all relative paths that the ``ModelCheckpoint`` states record.

    The best path is that of the first callback that monitors a metric.
    """
    states = [dict(walk.children(state)) for _, state in walk.children(callbacks)]
    best = next((state.get("best_model_path") for state in states if state.get("monitor")), None)
    names = []
    for state in states:
        paths = [state.get("best_model_path"), state.get("last_model_path")]
        paths += dict(walk.children(state.get("best_k_models")))
        home = f"{state.get('dirpath')}/"
        names += [p.removeprefix(home) for p in paths if type(p) is str and p.startswith(home)]
    return best if type(best) is str else None, names


def _layouts_shown(name: str, recorded: list[str]) -> set[Layout]:
    """Return the layouts that this folder's run uses, as far as one whole checkpoint shows.

    A checkpoint in a subfolder belongs to this run only if its callbacks record a path like its
    own. One that holds only weights records none, and is judged by its name.
    """
    own, layouts = _layout_of(name), set(map(_layout_of, recorded))
    usual = "", ".ckpt"
    if own in layouts or own == usual or (not recorded and _is_named_by_lightning(name)):
        return {own, usual, *layouts}
    return set()
