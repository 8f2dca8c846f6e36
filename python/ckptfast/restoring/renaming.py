"""Applies ``rename=`` to the saved tree, before anything is matched."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ckptfast.errors import StateMismatchError
from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.tables import is_table
from ckptfast.format.tags import OPTIMIZER
from ckptfast.format.walk import children, is_container, is_optimizer, labels, length, unwrap

Rename = Mapping[str, str] | Callable[[str], str] | None
"""New prefixes by old, or a function of a key's name, as in ``"model/fc.weight"``."""


def check_rename(rename: Rename) -> None:
    """Raise ``TypeError`` unless ``rename`` is ``None``, a function or a mapping of strings."""
    if isinstance(rename, Mapping):
        if all(isinstance(text, str) for pair in rename.items() for text in pair):
            return
    elif rename is None or callable(rename):
        return
    raise TypeError(f"rename takes a mapping of str to str, or a function, not {rename!r}")


def starts_with(name: str, prefix: str) -> bool:
    """Return whether a key name begins with a prefix that ends at a slash or dot.

    So ``"model"`` begins ``"model.fc"``, but not ``"model_ema"``.
    """
    return name.startswith(prefix) and (prefix[-1:] in "/." or name[len(prefix) :][:1] in "/.")


class Renamer:
    """Renames the keys of a saved tree, outer ones first.

    An optimizer's node stays as it is, and looks its parameters up in ``new_names``.
    """

    def __init__(
        self, rename: Mapping[str, str] | Callable[[str], str], for_rank: Callable[[Node], Node]
    ) -> None:
        self.new_names: dict[str, str] = {}
        self._rename = rename
        self._lengths = sorted(set(map(len, rename))) if isinstance(rename, Mapping) else []
        self._for_rank = for_rank
        self._used: set[str] = set()
        self._moved: list[tuple[str, Node]] = []

    def apply(self, tree: Node) -> Node:
        """Return a renamed copy of the tree. Raises if a prefix matches no key, or keys collide."""
        tree = self._visit(tree, "", "")
        positions: dict[int, dict[str, int]] = {}
        for name, node in self._moved:
            _insert(tree, name, node, positions)
        for prefix in self._rename if isinstance(self._rename, Mapping) else ():
            if prefix not in self._used:
                raise StateMismatchError(_unused_prefix_message(prefix, tree))
        return tree

    def name_of(self, old: str) -> str:
        """Return a key's new name, from the user's function or the longest matching prefix."""
        if not isinstance(self._rename, Mapping):
            new = self._rename(old)
            if not isinstance(new, str):
                raise TypeError(f"rename must return a str, but gave {new!r} for {old!r}")
            return new
        starts = (old[:length] for length in self._lengths)
        prefixes = [each for each in starts if each in self._rename and starts_with(old, each)]
        if not prefixes:
            return old
        self._used.update(prefixes)
        prefix = max(prefixes, key=len)
        new, rest = self._rename[prefix], old[len(prefix) :]
        return new + (rest.lstrip("/.") if new[-1:] in "/." else rest)

    def _may_change(self, old_prefix: str, new_prefix: str) -> bool:
        """Return whether any key within a sequence may be renamed, other than by moving with it."""
        if not isinstance(self._rename, Mapping):
            return True
        goes_inside = any(prefix.startswith(old_prefix) for prefix in self._rename)
        return goes_inside or self.name_of(f"{old_prefix}0") != f"{new_prefix}0"

    def _visit(self, node: Node, old_prefix: str, new_prefix: str) -> Node:
        """Return a copy of a node with its keys renamed. Those that leave it go into ``_moved``."""
        node = self._for_rank(node)
        if type(node) is not dict or node["t"] == OPTIMIZER:
            return node
        if "w" in node:
            return {**node, "w": self._visit(node["w"], old_prefix, new_prefix)}
        if "v" not in node:
            return node
        if is_table(node) and not self._may_change(old_prefix, new_prefix):
            return {**node}
        keys, values = [], []
        for key, (label, child) in zip(
            node.get("k", range(len(node["v"]))), children(node), strict=True
        ):
            old, new, moves = f"{old_prefix}{label}", f"{new_prefix}{label}", False
            if type(key) is str and (asked := self.name_of(old)) not in (old, new, ""):
                new, key = asked, asked[len(new_prefix) :]
                moves = not new.startswith(new_prefix) or key.count("/") > str(label).count("/")
            if new != old:
                self.new_names[old] = new
            result = self._visit(child, f"{old}/", f"{new}/")
            if type(key) is str and length(child) and not length(result):
                continue  # All that it held has moved out.
            if moves:
                self._moved.append((new, result))
            else:
                keys.append(key)
                values.append(result)
        if "k" not in node or keys == node["k"]:
            return {**node, "v": values} | ({"k": keys} if "k" in node else {})
        seen: set[str | int] = set()
        for label in labels(keys):
            if label in seen:
                raise _collision_error(f"{new_prefix}{label}")
            seen.add(label)
        result = {**node, "k": keys, "v": values}
        if node["t"] == tags.ORDERED_DICT:
            result.pop("a", None)  # Its _metadata goes by the old names.
        return result


def _insert(tree: Node, name: str, node: Node, positions: dict[int, dict[str, int]]) -> None:
    """Put a moved node into the renamed tree under its full name, adding any dicts on the way."""
    *steps, last = name.split("/")
    for depth, step in enumerate([*steps, last]):
        parent: Any = unwrap(tree)
        if not is_container(parent) or is_optimizer(tree):
            raise _collision_error(name)
        if is_table(parent):
            parent["v"] = [{**row, "k": [*row["k"]], "v": [*row["v"]]} for row in parent["v"]]
        if id(parent) not in positions:
            positions[id(parent)] = {str(key): at for at, (key, _) in enumerate(children(parent))}
        known = positions[id(parent)]
        if step in known and depth < len(steps):
            tree = parent["v"][known[step]]
            continue
        if step in known or "k" not in parent:
            raise _collision_error(name)
        tree = node if depth == len(steps) else {"t": tags.DICT, "k": [], "v": []}
        known[step] = len(parent["v"])
        parent["k"].append(step)
        parent["v"].append(tree)


def _collision_error(name: str) -> StateMismatchError:
    return StateMismatchError(
        f"rename= sends a key to {name!r}, where the checkpoint already has another value. "
        "Give each key a name of its own."
    )


def _unused_prefix_message(prefix: str, tree: Node) -> str:
    """Return the error text for a ``rename=`` prefix that begins no saved key."""
    top = children(tree)
    for key, node in top:
        if any(starts_with(str(inner), prefix) for inner, _ in children(node)):
            advice = f"Prefixes begin at the top, so write {f'{key}/{prefix}'!r}."
            break
    else:
        advice = f"Its top-level keys begin {[key for key, _ in top[:10]]}."
    return f"rename= has the prefix {prefix!r}, which begins no key of the checkpoint. {advice}"
