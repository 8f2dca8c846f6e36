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
    """Return the patterns as a list, or raise a ``TypeError`` that names ``argument``."""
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


def _parent_patterns(pattern: Pattern) -> list[Pattern]:
    """Return the patterns for the keys above those that this one matches, other than the root."""
    if isinstance(pattern, tuple):
        return [pattern[:count] for count in range(1, len(pattern))]
    steps = pattern.split("/")
    return ["/".join(steps[:count]) for count in range(1, len(steps))]


def _literal_prefix(pattern: Pattern) -> str | None:
    """Return the text before a glob's first wildcard, or ``None`` if the pattern has none."""
    found = _WILDCARD.search(pattern) if isinstance(pattern, str) else None
    return found and found.string[: found.start()]


class _PatternIndex:
    """Maps patterns to lists of patterns, and finds the lists whose key matches a path.

    Globs are indexed by the plain text at their two ends, so a path is tried against only a few.
    """

    def __init__(self) -> None:
        self._lists: dict[Pattern, list[Pattern]] = {}
        self._globs: dict[tuple[str, str], dict[str, re.Pattern[str] | None]] = {}
        self._lengths: set[tuple[int, int]] = set()

    def add(self, under: Pattern, item: Pattern) -> None:
        """Append ``item`` to the list of the pattern ``under``."""
        if under not in self._lists and (head := _literal_prefix(under)) is not None:
            tail = _WILDCARD_END.split(str(under))[-1]
            self._globs.setdefault((head, tail), {})[str(under)] = None
            self._lengths.add((len(head), len(tail)))
        self._lists.setdefault(under, []).append(item)

    def find(self, path: KeyPath, name: str) -> Iterator[list[Pattern]]:
        """Yield the list of each pattern that matches a path, whose ``key_name`` is ``name``.

        A name always matches itself, even if it has brackets. No glob matches the root.
        """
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
    """The patterns of one argument. It remembers which ones have matched something.

    Most of its methods take a key path together with its ``key_name``.
    """

    def __init__(self, patterns: Patterns, argument: str) -> None:
        self.given = parse(patterns, argument)
        self._matched: set[Pattern] = set()
        self._whole, self._parent_patterns, self._above = (
            _PatternIndex(),
            _PatternIndex(),
            _PatternIndex(),
        )
        for pattern in self.given:
            self._whole.add(pattern, pattern)
            if pattern == ():
                continue
            for prefix in (), *_parent_patterns(pattern):
                self._parent_patterns.add(prefix, pattern)
            head = _literal_prefix(pattern)
            for prefix in (), *_parent_patterns(pattern if head is None else head):
                self._above.add(prefix, pattern)
            if head is not None:  # A wildcard can match a "/" too.
                self._above.add(f"{head}*", pattern)

    def covers(self, path: KeyPath) -> bool:
        """Return whether a pattern matches this path, or one above it."""
        if not self.given:
            return False
        name = ""
        for count, key in enumerate(path, 1):
            name = f"{name}/{key}" if count > 1 else str(key)
            if any(self._whole.find(path[:count], name)):
                return True
        return any(self._whole.find((), ""))

    def may_match_below(self, path: KeyPath, name: str) -> bool:
        """Return whether a pattern could match some key below this path."""
        return next(self._above.find(path, name), None) is not None

    def goes_inside(self, path: KeyPath, name: str) -> bool:
        """Return whether a pattern spells out this path, and then more keys."""
        return any(self._parent_patterns.find(path, name))

    def note_matches(self, path: KeyPath, name: str) -> bool:
        """Return whether any pattern matches the path, and remember that those have matched."""
        return bool(self.given) and self._note(self._whole.find(path, name))

    def note_inside(self, path: KeyPath, name: str) -> bool:
        """Return whether any pattern goes on below the path, and count those as having matched."""
        return self._note(self._parent_patterns.find(path, name))

    def _note(self, lists: Iterable[list[Pattern]]) -> bool:
        """Remember that the patterns in ``lists`` have matched. Return whether there are any."""
        found = [pattern for patterns in lists for pattern in patterns]
        self._matched.update(found)
        return bool(found)

    def has_unmatched_below(self, path: KeyPath, name: str) -> bool:
        """Return whether a pattern that has matched nothing yet could match below this path."""
        for patterns in self._above.find(path, name):
            while patterns and patterns[-1] in self._matched:
                patterns.pop()
            if patterns:
                return True
        return False

    def unmatched(self) -> list[Pattern]:
        """Return the patterns that have matched nothing so far."""
        return [pattern for pattern in self.given if pattern not in self._matched]


_SEARCHED_NAMES = 200_000


class Selection:
    """Keeps the paths that are at or under a match of ``select``, and not of ``exclude``."""

    def __init__(self, select: Patterns = None, exclude: Patterns = None) -> None:
        self._everything = select is None
        self._select = PatternSet(select, "select")
        self._exclude = PatternSet(exclude, "exclude")

    def keeps(self, path: KeyPath) -> bool:
        """Return whether the value at this path is selected and not excluded."""
        return (self._everything or self._select.covers(path)) and not self._exclude.covers(path)

    def keeps_all(self, path: KeyPath) -> bool:
        """Return whether it keeps this path and every path below it."""
        return self.keeps(path) and not self._exclude.may_match_below(path, key_name(path))

    def excludes(self, path: KeyPath) -> bool:
        """Return whether ``exclude`` matches this path, or one above it."""
        return self._exclude.covers(path)

    def may_keep(self, path: KeyPath) -> bool:
        """Return whether it keeps this path, or might keep one below it."""
        return not self._exclude.covers(path) and (
            self._everything
            or self._select.covers(path)
            or self._select.may_match_below(path, key_name(path))
        )

    def ignores(self, path: KeyPath) -> bool:
        """Return whether a walk can skip all below a path, since ``prune`` will not look at it."""
        return not self.may_keep(path) and not any(
            patterns.goes_inside(path, key_name(path)) for patterns in (self._select, self._exclude)
        )


def prune(
    tree: Node, select: Patterns = None, exclude: Patterns = None, idle: list[str] | None = None
) -> Node:
    """Return the part of a tree that is selected and not excluded. A ``RANKED`` node stays whole.

    A pattern that matches nothing is an error. If the tree is only one rank's, pass a list as
    ``idle``, and such patterns are added to it instead.
    """
    wanted, unwanted = PatternSet(select, "select"), PatternSet(exclude, "exclude")
    if select is not None and not wanted.given:
        raise StateMismatchError(
            "select is empty, so it matches nothing. Pass None for everything."
        )
    pruned = _Pruner(wanted, unwanted).visit(tree, (), "", select is None, False)
    for argument, patterns in (("select", wanted), ("exclude", unwanted)):
        for pattern in patterns.unmatched():
            if idle is None:
                raise _no_match_error(tree, argument, pattern)
            idle.append(f"{argument}={pattern!r}")
    if pruned is DROPPED:
        if idle is None or not is_container(tree):
            raise StateMismatchError("exclude removes everything that is selected. Narrow it.")
        return with_values(tree, [DROPPED] * len(children(tree)))
    return pruned


def unmatched(tree: Node, patterns: Patterns) -> list[Pattern]:
    """Return the patterns that match nothing in a tree."""
    wanted = PatternSet(patterns, "select")
    _Pruner(wanted, PatternSet(None, "exclude")).visit(tree, (), "", True, False)
    return wanted.unmatched()


def without_matches(
    patterns: Patterns, tree: Node, others: Collection[KeyPath]
) -> list[Pattern] | None:
    """Return the patterns, less those that match only extra state and nothing in the tree.

    ``others`` are the paths of the extra state.
    """
    if patterns is None:
        return None
    given = parse(patterns, "exclude")
    for pattern in unmatched(tree, given) if others else ():
        alone = PatternSet([pattern], "exclude")
        if any(alone.covers(path) or alone.goes_inside(path, key_name(path)) for path in others):
            given = [each for each in given if each != pattern]
    return given


def dropped(tree: Node, pruned: Node, path: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield the outermost key paths that are in ``tree`` and that ``prune`` has removed."""
    if pruned is not tree:
        kept = dict(children(pruned))
        for key, child in children(tree):
            if key in kept:
                yield from dropped(child, kept[key], (*path, key))
            else:
                yield (*path, key)


def parse_patterns(patterns: Patterns, argument: str) -> Patterns:
    """Check the patterns of ``select`` or ``exclude``, and return them as a list, or ``None``.

    An iterator could be read only once. ``argument`` names them in an error.
    """
    return None if patterns is None else parse(patterns, argument)


class _Pruner:
    """Copies the selected part of a tree, and notes which patterns match on the way."""

    def __init__(self, wanted: PatternSet, unwanted: PatternSet) -> None:
        self._wanted, self._unwanted = wanted, unwanted

    def visit(self, node: Node, path: KeyPath, name: str, selected: bool, excluded: bool) -> Node:
        """Return the node itself if all of it is kept, a copy if some is, or else ``DROPPED``.

        ``selected`` and ``excluded`` say whether a pattern has matched above it.
        """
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
        # Where the outcome is known, a pattern is followed only to learn whether it matches.
        more_wanted = wanted.has_unmatched_below if selected or excluded else wanted.may_match_below
        more_unwanted = unwanted.has_unmatched_below if excluded else unwanted.may_match_below
        if not more_wanted(path, name) and not more_unwanted(path, name):
            return whole
        prefix = f"{name}/" if path else ""
        values = [
            self.visit(child, (*path, key), f"{prefix}{key}", selected, excluded)
            for key, child in children(inner)
        ]
        if excluded or (not selected and all(value is DROPPED for value in values)):
            return DROPPED
        return with_values(node, values)


def _key_names(tree: Node) -> Iterator[str]:
    """Yield the key names in a tree, shallowest first, without the scalars in sequences."""
    pending = deque([("", unwrap(tree))])
    while pending:
        prefix, node = pending.popleft()
        for key, child in children(node):
            if "k" in node or type(child) in (list, dict):
                yield f"{prefix}{key}"
                pending.append((f"{prefix}{key}/", unwrap(child)))


def _no_match_error(tree: Node, argument: str, pattern: Pattern) -> StateMismatchError:
    """Return the error for a pattern that matches nothing, with the most similar keys."""
    names = list(itertools.islice(_key_names(tree), _SEARCHED_NAMES))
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
