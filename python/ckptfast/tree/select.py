"""Applies the patterns of ``select`` and ``exclude`` to key paths and to trees."""

from __future__ import annotations

import difflib
import fnmatch
import heapq
import itertools
import operator
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ckptfast.errors import StateMismatchError, on_command_line
from ckptfast.format.nodes import Node
from ckptfast.format.tags import Reason
from ckptfast.format.walk import DROPPED, children, is_container, reason_of, unwrap, with_values
from ckptfast.records import KeyPath, key_name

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


_SEARCHED_NAMES = 200_000


class Selection:
    """The paths that are at or under a match of ``select``, and not of ``exclude``."""

    def __init__(self, select: Patterns = None, exclude: Patterns = None) -> None:
        self._everything = select is None
        self._select = PatternSet(select, "select")
        self._exclude = PatternSet(exclude, "exclude")

    def keeps(self, path: KeyPath) -> bool:
        return (self._everything or self._select.covers(path)) and not self._exclude.covers(path)

    def keeps_all(self, path: KeyPath) -> bool:
        """Return whether it keeps this path and every path below it."""
        return self.keeps(path) and not self._exclude.may_match_below(path, key_name(path))

    def excludes(self, path: KeyPath) -> bool:
        return self._exclude.covers(path)

    def may_keep(self, path: KeyPath) -> bool:
        """Whether it keeps this path, or might keep one below it."""
        return not self._exclude.covers(path) and (
            self._everything
            or self._select.covers(path)
            or self._select.may_match_below(path, key_name(path))
        )

    def ignores(self, path: KeyPath) -> bool:
        """Whether what lies below a path makes no difference to ``prune``."""
        return not self.may_keep(path) and not any(
            patterns.goes_inside(path, key_name(path)) for patterns in (self._select, self._exclude)
        )


def prune(
    tree: Node, select: Patterns = None, exclude: Patterns = None, idle: list[str] | None = None
) -> Node:
    """The part of a tree that is selected and not excluded. A ``RANKED`` node stays whole.

    The tree may be one rank's only. Then ``idle`` gathers the patterns that match nothing in it.
    """
    wanted, unwanted = PatternSet(select, "select"), PatternSet(exclude, "exclude")
    if select is not None and not wanted.given:
        raise StateMismatchError(
            "select is empty, so it matches nothing. Pass None for everything."
        )
    pruned = _Pruner(wanted, unwanted).visit(tree, (), "", select is None, False)
    for argument, patterns in (("select", wanted), ("exclude", unwanted)):
        for pattern in patterns.idle():
            if idle is None:
                raise _no_match(tree, argument, pattern)
            idle.append(f"{argument}={pattern!r}")
    if pruned is DROPPED:
        if idle is None or not is_container(tree):
            raise StateMismatchError("exclude removes everything that is selected. Narrow it.")
        return with_values(tree, [DROPPED] * len(children(tree)))
    return pruned


def unmatched(tree: Node, patterns: Patterns) -> list[Pattern]:
    """The patterns that match nothing in a tree."""
    wanted = PatternSet(patterns, "select")
    _Pruner(wanted, PatternSet(None, "exclude")).visit(tree, (), "", True, False)
    return wanted.idle()


def without_matches(
    patterns: Patterns, tree: Node, others: Collection[KeyPath]
) -> list[Pattern] | None:
    """Drop the patterns that match nothing in a tree, but do match at or inside ``others``."""
    if patterns is None:
        return None
    given = parse(patterns, "exclude")
    for pattern in unmatched(tree, given) if others else ():
        alone = PatternSet([pattern], "exclude")
        if any(alone.covers(path) or alone.goes_inside(path, key_name(path)) for path in others):
            given = [each for each in given if each != pattern]
    return given


def dropped(tree: Node, pruned: Node, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The outermost keys that ``prune`` removed."""
    if pruned is not tree:
        kept = dict(children(pruned))
        for key, child in children(tree):
            if key in kept:
                yield from dropped(child, kept[key], (*path, key))
            else:
                yield (*path, key)


def parse_patterns(patterns: Patterns, argument: str) -> Patterns:
    """The patterns, checked, and in a form that can be read more than once."""
    return None if patterns is None else parse(patterns, argument)


class _Pruner:
    def __init__(self, wanted: PatternSet, unwanted: PatternSet) -> None:
        self._wanted, self._unwanted = wanted, unwanted

    def visit(self, node: Node, path: KeyPath, name: str, selected: bool, excluded: bool) -> Node:
        """The node itself if all of it is kept, a copy if some is, or else ``DROPPED``."""
        wanted, unwanted = self._wanted, self._unwanted
        selected |= wanted.note_matches(path, name)
        excluded |= unwanted.note_matches(path, name)
        inner = unwrap(node)
        if reason_of(inner) not in (None, Reason.BUFFER):
            selected |= wanted.note_inside(path, name)
            unwanted.note_inside(path, name)
        whole = node if selected and not excluded else DROPPED
        if type(inner) is not dict or not inner.get("v"):
            return whole
        # Where the outcome is settled, a pattern is followed only to learn whether it matches.
        more_wanted = wanted.has_idle_below if selected or excluded else wanted.may_match_below
        more_unwanted = unwanted.has_idle_below if excluded else unwanted.may_match_below
        if not more_wanted(path, name) and not more_unwanted(path, name):
            return whole
        lead = f"{name}/" if path else ""
        values = [
            self.visit(child, (*path, key), f"{lead}{key}", selected, excluded)
            for key, child in children(inner)
        ]
        if excluded or (not selected and all(value is DROPPED for value in values)):
            return DROPPED
        return with_values(node, values)


def _names(tree: Node) -> Iterator[str]:
    """Shallow ones first. The scalars of a sequence are too many and too dull to suggest."""
    pending = deque([("", unwrap(tree))])
    while pending:
        lead, node = pending.popleft()
        for key, child in children(node):
            if "k" in node or type(child) in (list, dict):
                yield f"{lead}{key}"
                pending.append((f"{lead}{key}/", unwrap(child)))


def _no_match(tree: Node, argument: str, pattern: Pattern) -> StateMismatchError:
    names = list(itertools.islice(_names(tree), _SEARCHED_NAMES))
    text = pattern if isinstance(pattern, str) else key_name(pattern)
    core = text.strip("*")

    def likeness(name: str) -> tuple[bool, int]:
        return core in name, sum(map(operator.eq, name, text))

    candidates = heapq.nlargest(300, names, key=likeness)
    near = difflib.get_close_matches(text, [name[:300] for name in candidates], n=5, cutoff=0.5)
    near = near or [name for name in candidates[:5] if core in name]
    spelled = f"--{argument} " if on_command_line.get() else f"{argument}="
    message = f"{spelled}{pattern!r} matches nothing in the checkpoint."
    if near:
        message += f" The nearest keys are {', '.join(map(repr, near))}."
    top = [key for key, _ in children(tree)]
    if top:
        more = ", ..." if len(top) > 10 else ""
        message += f" Its top-level keys are {', '.join(map(repr, top[:10]))}{more}."
    if isinstance(pattern, tuple) and len(pattern) > 1:
        message += " A tuple is one key path: pass several patterns as a list."
    return StateMismatchError(message)
