"""Looks up what a save recorded beside its tree, by the key paths of a restore's targets."""

from __future__ import annotations

import functools
from typing import Any

from ckptfast.format.nodes import Node
from ckptfast.format.walk import children
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring.renaming import Renamer


class Record:
    """The ``extra`` section of a checkpoint. Its parts are specified in docs/format.md."""

    def __init__(self, checkpoint: Checkpoint, renamer: Renamer | None) -> None:
        self._left_out, self._renamer = checkpoint.left_out, renamer
        self._parts = {
            part: {self._new_name(str(name)): node for name, node in children(entries)}
            for part, entries in children(checkpoint.extra)
            if part != "links"
        }

    def __bool__(self) -> bool:
        return bool(self._parts)

    def has(self, part: str) -> bool:
        return part in self._parts

    def get(self, part: str, path: KeyPath, default: Any = None) -> Node:
        """Return the node that a part holds for a target's key path. It may be ``RANKED``."""
        return self._parts.get(part, {}).get(key_name(path), default)

    def keys_under(self, part: str, path: KeyPath) -> set[str]:
        """Return the keys that a part has directly below a target's key path."""
        lead = key_name((*path, "?"))[:-1]
        return {name[len(lead) :] for name in self._parts.get(part, ()) if name.startswith(lead)}

    @functools.cached_property
    def omitted(self) -> list[KeyPath]:
        """The keys that the tree lacks, and that ``exclude`` may name all the same."""
        names = {name for part in self._parts.values() for name in part}
        names.update(self._new_name(key_name(path)) for path in self._left_out)
        return [*self._left_out, *(tuple(name.split("/")) for name in names)]

    def _new_name(self, old: str) -> str:
        if self._renamer is None:
            return old
        if (new := self._renamer.name_of(old)) not in (old, ""):
            return new
        lead = old
        while lead := lead.rpartition("/")[0]:  # A key moves with the container that holds it.
            if lead in self._renamer.new_names:
                return self._renamer.new_names[lead] + old[len(lead) :]
        return old
