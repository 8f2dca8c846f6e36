"""What ``restore`` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
        yield from _section("missing from the checkpoint", self.missing)
        yield from _section("unexpected in the checkpoint", self.unexpected)
        yield from _section("mismatched", [f"{k}: {why}" for k, why in self.mismatched.items()])
        yield from _section("may be partly overwritten", self.damaged)

    def _remarks(self) -> Iterator[str]:
        yield from _section("skipped", [f"{key}: {why}" for key, why in self.skipped.items()])
        for title, changes in (
            ("cast", self.casts),
            ("resized", self.resized),
            ("hyperparameters changed", self.hyperparameters),
        ):
            yield from _section(
                title, [f"{k}: {old} -> {new}" for k, (old, new) in changes.items()]
            )


def _section(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield f"  {title} ({len(lines)}):"
    for line in lines[:_LISTED]:
        # Keys come from a file, so none may reach a terminal as an escape sequence.
        yield "    " + (line if line.isprintable() else repr(line)[1:-1])
    if len(lines) > _LISTED:
        yield f"    and {len(lines) - _LISTED} more"
