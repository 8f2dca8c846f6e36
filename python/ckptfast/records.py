"""Keys, what ``save`` and ``restore`` return, and what errors carry."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

KeyPath = tuple[str | int, ...]
"""The keys that lead to a value. A key that is neither a str nor an int stands as its repr."""


def key_name(path: KeyPath) -> str:
    """Return a key path as messages and globs spell it, such as ``"model/fc.weight"``."""
    return "/".join(map(str, path)) if path else "<root>"


@dataclass(frozen=True, kw_only=True)
class SaveResult:
    """A committed save. In a collective save, the sizes are those of the whole checkpoint."""

    path: str
    raw_bytes: int
    stored_bytes: int
    seconds: float
    timings: Mapping[str, float]
    """Seconds by stage, for diagnosis. The names of the stages may change."""
    finite: bool
    """False if a weight or optimizer tensor holds NaN or infinity, or a loose tensor holds NaN."""
    step: int | None = None
    """The step, for a save by a ``Checkpointer``."""
    written_bytes: int = 0
    """What this save added. Under ``incremental=``, ``stored_bytes`` includes earlier files."""
    durable: bool = True
    """False for a commit to the ``local`` folder of a ``Checkpointer``."""

    @property
    def stall_seconds(self) -> float:
        """How long the save kept training waiting, including the wait for the save before it.

        With ``overlap``, it includes the time for which the host held the next optimizer step.
        """
        return self.timings.get("stall", 0.0)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One piece of damage. ``key`` is ``None`` where no single tensor is affected."""

    file: str
    cause: str
    key: KeyPath | None = None
    offset: int | None = None

    def __str__(self) -> str:
        tensor = "" if self.key is None else f", tensor {key_name(self.key)!r}"
        offset = "" if self.offset is None else f", at byte {self.offset}"
        return f"{self.file}{tensor}{offset}: {self.cause}"


def describe_keys(paths: list[KeyPath]) -> str:
    """Return the names of the first three keys, and how many more there are, for a message."""
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(key_name, paths[:3])) + more


_LISTED = 8


@dataclass(frozen=True, kw_only=True, repr=False)
class RestoreReport:
    """What a restore put back, and what it did not. Keys are spelt ``"model/fc.weight"``."""

    path: str
    step: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    complete: bool = False
    """False on the ``report`` of an error."""
    restored: tuple[str, ...] = ()
    """The keys that now hold their saved values."""
    missing: tuple[str, ...] = ()
    """In the targets, but not in the checkpoint."""
    unexpected: tuple[str, ...] = ()
    """In the checkpoint under one of the targets, which has no place for them."""
    mismatched: Mapping[str, str] = field(default_factory=dict)
    """Keys whose shape, dtype or kind does not fit, and how. They always raise."""
    damaged: tuple[str, ...] = ()
    """Targets that a failure may have left partly overwritten."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Keys that were left alone on purpose, and why."""
    unsaved: Mapping[str, str] = field(default_factory=dict)
    """State that the targets keep outside their ``state_dict()``, so that no checkpoint has it."""
    casts: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The saved dtype and the target's."""
    resized: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    """The shape before and after, for state that has no fixed size."""
    hyperparameters: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    """The optimizer settings that the checkpoint changed: the value before and after."""

    @property
    def changed(self) -> bool:
        """Whether any target was written to."""
        return bool(self.restored or self.damaged)

    def __str__(self) -> str:
        source = self.path if self.step is None else f"{self.path} (step {self.step})"
        count = f"{len(self.restored)} key{'s' * (len(self.restored) != 1)}"
        if self.complete:
            title = f"Restored {count} from {source}"
        elif self.changed:
            title = f"Restored only {count} from {source}"
        else:
            title = f"Restored nothing from {source}"
        return "\n".join([title, *self._faults(), *self._remarks()])

    __repr__ = __str__

    def _faults(self) -> Iterator[str]:
        """Yield the lines of text for missing, unexpected, mismatched and damaged keys."""
        yield from _section("missing from the checkpoint", self.missing)
        yield from _section("unexpected in the checkpoint", self.unexpected)
        yield from _section("mismatched", [f"{k}: {why}" for k, why in self.mismatched.items()])
        yield from _section("may be partly overwritten", self.damaged)

    def _remarks(self) -> Iterator[str]:
        """Yield the lines of text for keys that were skipped, never saved, cast or changed."""
        yield from _section("skipped", [f"{key}: {why}" for key, why in self.skipped.items()])
        yield from _section("never saved", [f"{key}: {why}" for key, why in self.unsaved.items()])
        for title, changes in (
            ("cast", self.casts),
            ("resized", self.resized),
            ("hyperparameters changed", self.hyperparameters),
        ):
            yield from _section(
                title, [f"{k}: {old} -> {new}" for k, (old, new) in changes.items()]
            )


def _section(title: str, lines: Sequence[str]) -> Iterator[str]:
    """Yield a heading with a count and the first few lines, or nothing if there are no lines."""
    if lines:
        yield f"  {title} ({len(lines)}):"
    for line in lines[:_LISTED]:
        # Keys come from a file, so none may reach a terminal as an escape sequence.
        yield "    " + (line if line.isprintable() else repr(line)[1:-1])
    if len(lines) > _LISTED:
        yield f"    and {len(lines) - _LISTED} more"
