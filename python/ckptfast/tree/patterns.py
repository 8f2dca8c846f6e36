"""Globs and key tuples, indexed so that a key is tried only against those that could match it."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ckptfast.records import KeyPath

Pattern = str | KeyPath
"""A glob matches the ``/``-joined name of a path, and a tuple matches exactly one path."""
Patterns = Pattern | Iterable[Pattern] | None
"""A glob, a tuple of keys (one key path), or a list of those."""

_WILDCARD = re.compile(r"[*?[]")
_WILDCARD_END = re.compile(r"[*?\]]")


def parse(patterns: Patterns, argument: str) -> list[Pattern]:
    items: Any = patterns
    if items is None:
        return []
    if isinstance(items, str | tuple) or not isinstance(items, Iterable):
        items = [items]
    parsed = list(items)
    for item in parsed:
        if not isinstance(item, str) and not (
            isinstance(item, tuple) and all(isinstance(key, str | int) for key in item)
        ):
            raise TypeError(
                f"{argument} takes a glob, a tuple of str and int keys, or a list of those, "
                f"not {item!r}"
            )
    return parsed


def _leads(pattern: Pattern) -> list[Pattern]:
    """The patterns for the keys above those that this one matches, less the root."""
    if isinstance(pattern, tuple):
        return [pattern[:count] for count in range(1, len(pattern))]
    steps = pattern.split("/")
    return ["/".join(steps[:count]) for count in range(1, len(steps))]


def _head(pattern: Pattern) -> str | None:
    """What comes before its first wildcard, if it has one."""
    found = _WILDCARD.search(pattern) if isinstance(pattern, str) else None
    return found and found.string[: found.start()]


class _Table:
    """Lists that are filed under patterns. A glob is found by the plain text at its two ends."""

    def __init__(self) -> None:
        self._lists: dict[Pattern, list[Pattern]] = {}
        self._globs: dict[tuple[str, str], dict[str, re.Pattern[str] | None]] = {}
        self._lengths: set[tuple[int, int]] = set()

    def add(self, under: Pattern, item: Pattern) -> None:
        if under not in self._lists and (head := _head(under)) is not None:
            tail = _WILDCARD_END.split(str(under))[-1]
            self._globs.setdefault((head, tail), {})[str(under)] = None
            self._lengths.add((len(head), len(tail)))
        self._lists.setdefault(under, []).append(item)

    def find(self, path: KeyPath, name: str) -> Iterator[list[Pattern]]:
        """A name always matches itself, brackets and all. No glob matches the root."""
        if path in self._lists:
            yield self._lists[path]
        if not path:
            return
        if name in self._lists:
            yield self._lists[name]
        for head, tail in self._lengths:
            globs = self._globs.get((name[:head], name[len(name) - tail :]), {})
            for glob, compiled in globs.items():
                if compiled is None:
                    compiled = globs[glob] = re.compile(fnmatch.translate(glob))
                if compiled.match(name):
                    yield self._lists[glob]


class PatternSet:
    """Its methods take a key path together with its ``key_name``."""

    def __init__(self, patterns: Patterns, argument: str) -> None:
        self.given = parse(patterns, argument)
        self._matched: set[Pattern] = set()
        self._whole, self._leads, self._above = _Table(), _Table(), _Table()
        for pattern in self.given:
            self._whole.add(pattern, pattern)
            if pattern == ():
                continue
            for lead in (), *_leads(pattern):
                self._leads.add(lead, pattern)
            head = _head(pattern)
            for lead in (), *_leads(pattern if head is None else head):
                self._above.add(lead, pattern)
            if head is not None:  # A wildcard can match a "/" too.
                self._above.add(f"{head}*", pattern)

    def covers(self, path: KeyPath) -> bool:
        """Whether a pattern matches this path, or one above it."""
        if not self.given:
            return False
        name = ""
        for count, key in enumerate(path, 1):
            name = f"{name}/{key}" if count > 1 else str(key)
            if any(self._whole.find(path[:count], name)):
                return True
        return any(self._whole.find((), ""))

    def may_match_below(self, path: KeyPath, name: str) -> bool:
        return next(self._above.find(path, name), None) is not None

    def goes_inside(self, path: KeyPath, name: str) -> bool:
        """Whether a pattern spells out this path, and then more keys."""
        return any(self._leads.find(path, name))

    def note_matches(self, path: KeyPath, name: str) -> bool:
        """Whether any pattern matches the path. Those that do are no longer ``idle``."""
        return bool(self.given) and self._note(self._whole.find(path, name))

    def note_inside(self, path: KeyPath, name: str) -> bool:
        """The same for ``goes_inside``."""
        return self._note(self._leads.find(path, name))

    def _note(self, lists: Iterable[list[Pattern]]) -> bool:
        found = [pattern for patterns in lists for pattern in patterns]
        self._matched.update(found)
        return bool(found)

    def has_idle_below(self, path: KeyPath, name: str) -> bool:
        """``may_match_below``, for only the patterns that have matched nothing yet."""
        for patterns in self._above.find(path, name):
            while patterns and patterns[-1] in self._matched:
                patterns.pop()
            if patterns:
                return True
        return False

    def idle(self) -> list[Pattern]:
        return [pattern for pattern in self.given if pattern not in self._matched]
