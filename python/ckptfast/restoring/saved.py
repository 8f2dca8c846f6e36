"""The checkpoint as one rank's restore sees it: renamed, selected, and with that rank's values."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptfast.arguments import flag
from ckptfast.format.nodes import Node
from ckptfast.format.schema import TensorEntry
from ckptfast.format.tables import is_table
from ckptfast.format.tags import RANKED
from ckptfast.format.walk import children, is_mapping, tag_of, tensor_ids, unwrap
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.per_rank import value_for
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring.renaming import Rename, Renamer, check_rename
from ckptfast.tree import placements
from ckptfast.tree.links import Links, PathLinks
from ckptfast.tree.select import Patterns, Selection, parse_patterns, prune, without_matches


@dataclass(frozen=True, kw_only=True)
class RestoreOptions:
    """The arguments of ``restore`` that say what to restore. Invalid ones raise at construction."""

    strict: bool = True
    select: Patterns = None
    exclude: Patterns = None
    rename: Rename = None
    allow_pickle: bool = False

    def __post_init__(self) -> None:
        check_rename(self.rename)
        vars(self).update(
            strict=flag("strict", self.strict, True),
            select=parse_patterns(self.select, "select"),  # An iterator could be read only once.
            exclude=parse_patterns(self.exclude, "exclude"),
            allow_pickle=flag("allow_pickle", self.allow_pickle),
        )


class SavedState:
    """An open checkpoint, with a restore's ``rename``, ``select`` and ``exclude`` applied.

    ``rank`` and ``size`` are those of the restoring group. Paths are the targets', after renaming.
    """

    def __init__(
        self, checkpoint: Checkpoint, options: RestoreOptions, rank: int, size: int
    ) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.rank, self.size = rank, size
        self.same_world = checkpoint.summary.world_size == size
        self.tree = checkpoint.tree
        self.entries = checkpoint.tensors
        self.new_names: dict[str, str] = {}
        self._ties: dict[KeyPath, dict[str | int, list[str]]] = {}
        renamer = None if options.rename is None else Renamer(options.rename, self.for_rank)
        if renamer is not None:
            self.tree, self.new_names = renamer.apply(self.tree), renamer.new_names
        self._old_names = {new: old for old, new in self.new_names.items()}
        self._left_out = set(map(key_name, checkpoint.left_out))
        self.record = ExtraRecord(checkpoint, renamer)
        if renamer is not None:
            self._left_out |= set(map(renamer.name_of, self._left_out))
        self._partial = {
            key_name(path[:length]) for path in checkpoint.left_out for length in range(len(path))
        }
        self.selective = options.select is not None or options.exclude is not None
        if self.selective:
            in_tree = without_matches(options.exclude, self.tree, self.record.omitted)
            prune(self.tree, options.select, in_tree)  # It refuses idle patterns.
        self._selection = Selection(options.select, options.exclude)

    @cached_property
    def links(self) -> Links:
        """The checkpoint's record of views, repeated containers and tensors' attributes."""
        return Links(self.checkpoint.extra, self.checkpoint.tree)

    @cached_property
    def whole_dtensors(self) -> dict[str | int, str]:
        """The record of the ``DTensor``s that were stored whole, by the names of their entries."""
        found = children(dict(children(self.checkpoint.extra)).get(placements.PART))
        return {name: text for name, node in found if type(text := self.for_rank(node)) is str}

    def origin(self, path: KeyPath) -> KeyPath | None:
        """Return a path that is equal for all keys that held one container, if that is known."""
        return self.links.origin(path) if self.options.rename is None else None

    def marks_at(self, path: KeyPath) -> PathLinks | None:
        """Return the saved links at or below a key, or ``None`` if it is not restored whole."""
        if not (marks := self.links.by_path).below and marks.attributes is None:
            return None
        if self.selective and not self.keeps_all(path):
            return None
        name = self.saved_name(path)
        return marks.at(path if name == key_name(path) else tuple(name.split("/")))

    def repeats(self) -> dict[KeyPath, KeyPath]:
        """Return ``Links.repeats`` for the keys that are restored whole, by their new names."""
        found = self.links.repeats
        if self.options.rename is not None:
            found = {
                tuple(self.record.new_name(key_name(path)).split("/")): same
                for path, same in found.items()
            }
        return {path: same for path, same in found.items() if self.keeps_all(path)}

    def entry(self, number: int) -> TensorEntry:
        """Return the shape, dtype and device of the saved tensor with this id."""
        return self.entries[number]

    def tied_names(self, path: KeyPath) -> list[str]:
        """Return the saved name of a module's key, and then those of the keys tied to it."""
        if (parent := path[:-1]) not in self._ties:
            node, groups = self.tree, dict[int, list[str]]()
            for label in parent:
                node = dict(children(node)).get(label)
            self._ties[parent] = {}
            for label, child in children(node):
                if (number := min(tensor_ids(child), default=None)) is not None:
                    names = groups.setdefault(number, [key_name(self.entry(number).path)])
                    names.append(self.saved_name((*parent, label)))
                    self._ties[parent][label] = names
        return [self.saved_name(path), *self._ties[parent].get(path[-1], ())]

    def for_rank(self, node: Node) -> Node:
        """Return this rank's value for a ``RANKED`` node if it has one, or else the node itself."""
        return value_for(self.checkpoint, node, self.rank if self.same_world else None)

    def is_of_other_ranks(self, node: Node) -> bool:
        """Return whether only other ranks saved a value for this node."""
        return tag_of(node) == RANKED and self.same_world and self.for_rank(node) is node

    def keeps(self, path: KeyPath) -> bool:
        """Return whether ``select`` and ``exclude`` let this key be restored."""
        return not self.selective or self._selection.keeps(path)

    def keeps_all(self, path: KeyPath) -> bool:
        """Return whether neither this restore nor the save leaves out a key at or below a path."""
        if not self.keeps(path) or self.is_partial(path) or self.was_left_out(path):
            return False
        return self.options.exclude is None or not self._excluded.may_keep(path)

    @cached_property
    def _excluded(self) -> Selection:
        """A selection of just the keys that ``exclude`` matches."""
        return Selection(self.options.exclude)

    def was_left_out(self, path: KeyPath) -> bool:
        """Return whether a partial save dropped this key, or one above it."""
        return bool(self._left_out) and any(
            not self._left_out.isdisjoint((key_name(path[:length]), self.saved_name(path[:length])))
            for length in range(1, len(path) + 1)
        )

    def is_partial(self, path: KeyPath) -> bool:
        """Return whether a partial save dropped something below this key."""
        return bool(self._partial) and self.saved_name(path) in self._partial

    def excludes(self, path: KeyPath) -> bool:
        """Return whether ``exclude`` matches this key, or one above it."""
        return self.selective and self._selection.excludes(path)

    def wants(self, node: Node, path: KeyPath) -> bool:
        """Return whether anything at or under a saved node is selected."""
        if self.keeps(path):
            return True
        return self._selection.may_keep(path) and any(
            self.wants(child, (*path, key)) for key, child in children(self.for_rank(unwrap(node)))
        )

    def saved_name(self, path: KeyPath) -> str:
        """Return the name that a key had before renaming, which all ranks agree on."""
        if self._old_names:
            for length in range(len(path), 0, -1):
                if (old := self._old_names.get(key_name(path[:length]))) is not None:
                    return key_name((old, *path[length:]))
        return key_name(path)

    def numbering(self) -> dict[str, int]:
        """Return a number for each saved key name, which is the same on every rank."""
        numbers: dict[str, int] = {}

        def visit(node: Node, prefix: str) -> None:
            for key, child in () if is_table(unwrap(node)) else children(node):
                if is_mapping(node) or type(child) in (list, dict):
                    numbers.setdefault(f"{prefix}{key}", len(numbers))
                    visit(child, f"{prefix}{key}/")
                if key == "param_groups":  # A parameter that has no state is listed only here.
                    for _, group in children(child):
                        for _, name in children(dict(children(group)).get("params")):
                            numbers.setdefault(f"{prefix}state/{name}", len(numbers))

        visit(self.checkpoint.tree, "")
        return numbers


class ExtraRecord:
    """Looks up a checkpoint's ``extra`` section by the key paths of a restore's targets.

    Its parts, such as ``values`` and ``assumed``, are specified in docs/reference/format.
    """

    def __init__(self, checkpoint: Checkpoint, renamer: Renamer | None) -> None:
        self._left_out, self._renamer = checkpoint.left_out, renamer
        self._parts = {
            part: {self.new_name(str(name)): node for name, node in children(entries)}
            for part, entries in children(checkpoint.extra)
            if part not in ("links", placements.PART)
        }

    def __bool__(self) -> bool:
        return bool(self._parts)

    def has(self, part: str) -> bool:
        """Return whether the record has a part of this name."""
        return part in self._parts

    def get(self, part: str, path: KeyPath, default: Any = None) -> Node:
        """Return the node that a part holds for a target's key path. It may be ``RANKED``."""
        return self._parts.get(part, {}).get(key_name(path), default)

    def keys_under(self, part: str, path: KeyPath) -> set[str]:
        """Return the keys that a part has directly below a target's key path."""
        prefix = key_name((*path, "?"))[:-1]
        return {
            name[len(prefix) :] for name in self._parts.get(part, ()) if name.startswith(prefix)
        }

    @functools.cached_property
    def omitted(self) -> list[KeyPath]:
        """The keys that the tree lacks, and that ``exclude`` may name all the same."""
        names = {name for part in self._parts.values() for name in part}
        names.update(self.new_name(key_name(path)) for path in self._left_out)
        return [*self._left_out, *(tuple(name.split("/")) for name in names)]

    def new_name(self, old: str) -> str:
        """Return the name that ``rename`` gives to a recorded key."""
        if self._renamer is None:
            return old
        if (new := self._renamer.name_of(old)) not in (old, ""):
            return new
        prefix = old
        while prefix := prefix.rpartition("/")[0]:  # A key moves with the container that holds it.
            if prefix in self._renamer.new_names:
                return self._renamer.new_names[prefix] + old[len(prefix) :]
        return old
