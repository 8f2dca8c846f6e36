"""Defines the error for a value that cannot be saved, and combines many of those into one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ckptfast.errors import CheckpointError, UnsupportedTypeError, option
from ckptfast.records import KeyPath, key_name

_SHOWN = 20


class Refusal(UnsupportedTypeError):
    """A value cannot be saved. The message has cause and remedy, and the walk adds the key."""

    lines: Sequence[str] = ()
    """Code that makes the value acceptable."""
    may_exclude = True
    """Whether the error suggests saving the rest without this value."""
    path: KeyPath | None = None
    """Set by the first catcher."""


class NeedsPickle(Refusal):
    """A value can be saved only as a pickle."""

    def __init__(self, cause: str, remedy: str, lines: Sequence[str] = ()) -> None:
        allow = option("allow_pickle", "True")
        super().__init__(
            f"{cause}. {remedy}, or pass {allow} to both save and load, or to the Checkpointer."
        )
        self.lines = lines


@contextmanager
def calling(method: str) -> Iterator[None]:
    """Turn the failure of a value's own method into a refusal, which will name the key."""
    try:
        yield
    except (CheckpointError, MemoryError, Warning):
        raise
    except Exception as error:
        raise Refusal(f"its {method} raised {type(error).__name__}: {error}") from error


@contextmanager
def restoring(path: KeyPath) -> Iterator[None]:
    """Turn a ``Refusal`` in the block into an error that says which key cannot be restored."""
    try:
        yield
    except Refusal as refusal:
        raise UnsupportedTypeError(f"Cannot restore {key_name(path)!r}: {refusal}") from None


def report(refusals: Sequence[Refusal], *, complete: bool = True) -> UnsupportedTypeError:
    """Return one error that lists all refusals, with one line for the keys that share a cause.

    ``complete`` is false if the walk gave up before its end.
    """
    causes: dict[str, list[KeyPath]] = {}
    for refusal in refusals:
        causes.setdefault(str(refusal), []).append(refusal.path or ())
    paths = list(dict.fromkeys(refusal.path or () for refusal in refusals))
    text = [f"Cannot save {_list_keys(keys)}: {why}" for why, keys in list(causes.items())[:_SHOWN]]
    if len(causes) > _SHOWN or not complete:
        text.append(f"In all, {len(refusals)}{'' if complete else ' or more'} values are refused.")
    if lines := list(dict.fromkeys(line for refusal in refusals for line in refusal.lines)):
        text.append("Run this in each program that saves or loads the state:")
        text += [f"    {line}" for line in sorted(lines, key=lambda line: line.startswith("ckpt"))]
    may_exclude = all(paths) and all(refusal.may_exclude for refusal in refusals)
    if complete and may_exclude and len(paths) <= _SHOWN:
        text += ["To save all the rest, pass:", f"    exclude={list(map(_exact_pattern, paths))}"]
    error = UnsupportedTypeError("\n".join(text))
    error.__cause__ = next(filter(None, (refusal.__cause__ for refusal in refusals)), None)
    return error


def _list_keys(paths: list[KeyPath]) -> str:
    """Return the names of the first five paths, and the number of the others."""
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    return ", ".join(repr(key_name(path)) for path in paths[:5]) + more


def _exact_pattern(path: KeyPath) -> str | KeyPath:
    """Return a pattern for ``exclude`` that matches just this path."""
    return path if any(re.search(r"[*?[/]", str(key)) for key in path) else key_name(path)
