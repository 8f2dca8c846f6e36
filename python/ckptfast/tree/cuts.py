"""Records how a model was cut into stages: a rank's layers, and its schedulers' groups.

With that, a restore into another cut finds the attributes and rates that have moved with a layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ckptfast.format.container import digest
from ckptfast.format.contents import dict_node
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.tree.modules import ModuleInfo
from ckptfast.tree.stages import scheduled_groups


def digest_of(names: Any) -> str:
    """Return a short text that stands for some lists of names."""
    return digest(encode_json(names)).hex()[:16]


def cut_of(infos: Iterable[ModuleInfo]) -> str:
    """Return a text that is equal for ranks that hold the same layers."""
    return digest_of(sorted({each.canonical for info in infos for each in info.submodules}))


def ends_of(groups: Iterable[Mapping[str, Any]], names: Mapping[int, Any]) -> list[list[Any]]:
    """Return the names of each group's first and last parameters. ``names`` is by ``id``."""
    return [[names.get(id(p)) for p in (*g["params"][:1], *g["params"][-1:])] for g in groups]


def schedule_node(
    schedulers: Iterable[Any], state: Node, names: Mapping[int, str], store: Callable[[Any], Node]
) -> Node:
    """Return the record of the schedulers' saved ``state``, or ``None`` if a name is unknown.

    Its key stands for their groups, so that the records of different stages stay apart.
    """
    ends = ends_of((group for each in schedulers for group in scheduled_groups(each)), names)
    if not all(map(all, ends)):
        return None
    return dict_node({digest_of(ends): dict_node({"groups": store(ends), "state": state})})
