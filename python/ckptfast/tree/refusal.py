"""How the parts of ``flatten`` decline a value, and how all that were declined are reported."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ckptfast.errors import CheckpointError, UnsupportedTypeError, option
from ckptfast.records import KeyPath, key_name

_SHOWN = 20


class Refusal(UnsupportedTypeError):
    """A value cannot be saved. The message gives cause and way out; the catcher knows the key."""

    lines: Sequence[str] = ()
    """Code that makes the value acceptable."""
    path: KeyPath | None = None
    """Set by the first catcher."""


class NeedsPickle(Refusal):
    """A value can be saved only as a pickle."""

    def __init__(self, cause: str, way_out: str, lines: Sequence[str] = ()) -> None:
        allow = option("allow_pickle", "True")
        super().__init__(f"{cause}. {way_out}, or pass {allow} to both save and load.")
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
    """Turn the refusal of a target into the error of a restore."""
    try:
        yield
    except Refusal as refusal:
        raise UnsupportedTypeError(f"Cannot restore {key_name(path)!r}: {refusal}") from None


def report(refusals: Sequence[Refusal], *, complete: bool = True) -> UnsupportedTypeError:
    """One error for all of them. Those with one cause share a line."""
    causes: dict[str, list[KeyPath]] = {}
    for refusal in refusals:
        causes.setdefault(str(refusal), []).append(refusal.path or ())
    paths = list(dict.fromkeys(refusal.path or () for refusal in refusals))
    text = [f"Cannot save {_named(keys)}: {why}" for why, keys in list(causes.items())[:_SHOWN]]
    if len(causes) > _SHOWN or not complete:
        text.append(f"In all, {len(refusals)}{'' if complete else ' or more'} values are refused.")
    if lines := list(dict.fromkeys(line for refusal in refusals for line in refusal.lines)):
        text.append("Run this in each program that saves or loads the state:")
        text += [f"    {line}" for line in sorted(lines, key=lambda line: line.startswith("ckpt"))]
    if complete and all(paths) and len(paths) <= _SHOWN:
        text += ["To save all the rest, pass:", f"    exclude={list(map(_pattern, paths))}"]
    error = UnsupportedTypeError("\n".join(text))
    error.__cause__ = next(filter(None, (refusal.__cause__ for refusal in refusals)), None)
    return error


def _named(paths: list[KeyPath]) -> str:
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    return ", ".join(repr(key_name(path)) for path in paths[:5]) + more


def _pattern(path: KeyPath) -> str | KeyPath:
    return path if any(re.search(r"[*?[/]", str(key)) for key in path) else key_name(path)
