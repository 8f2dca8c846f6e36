"""Where Lightning's ``ModelCheckpoint`` puts checkpoints within its folder.

Its ``filename=`` may hold slashes, as a metric named "val/loss" does, and its ``FILE_EXTENSION``
may be any. A name here is a path within that folder.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from ckptfast.format import walk
from ckptfast.format.names import ROOT_NAME, parse_step_name
from ckptfast.format.nodes import Node
from ckptfast.reading import trainer_folders
from ckptfast.storage.base import Location

Layout = tuple[str, str]
"""The subfolder of a checkpoint, without the numbers in it, and its extension."""

_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")
_LIKELY = re.compile(r"\.(ckpt|pt|pth)$|=|^(last|best)")
_DEPTH = 2
"""How many levels of subfolders are searched, unless a name shows a metric in the path."""


def candidates(folder: Location, names: list[str], prefix: str = "") -> Iterator[str]:
    """The names that may be checkpoints, in ``folder / prefix``, which holds ``names``."""
    for name in names:
        is_other_step = parse_step_name(name), trainer_folders.step_of(name)
        if name.startswith(".") or is_other_step != (None, None):
            continue
        path = prefix + name
        if _EXTENSION.search(name):
            if _LIKELY.search(name) and name != ROOT_NAME:
                yield path
        elif ("=" in path or prefix.count("/") < _DEPTH) and not (folder / path).is_link():
            yield from candidates(folder, (folder / path).children(), f"{path}/")


def layout_of(name: str) -> Layout:
    return re.sub(r"[-.\d]", "", posixpath.dirname(name)), posixpath.splitext(name)[1]


def is_named_by_lightning(name: str) -> bool:
    return bool(re.fullmatch(r"last(-v\d+)?\.\w+|[^/]*\b(epoch|step)=\d.*", name))


def recorded_paths(callbacks: Node) -> tuple[str | None, list[str]]:
    """The best path of the first ``ModelCheckpoint`` with a monitor, and the names of them all."""
    states = [dict(walk.children(state)) for _, state in walk.children(callbacks)]
    best = next((state.get("best_model_path") for state in states if state.get("monitor")), None)
    names = []
    for state in states:
        paths = [state.get("best_model_path"), state.get("last_model_path")]
        paths += dict(walk.children(state.get("best_k_models")))
        home = f"{state.get('dirpath')}/"
        names += [p.removeprefix(home) for p in paths if type(p) is str and p.startswith(home)]
    return best if type(best) is str else None, names


def layouts_shown(name: str, recorded: list[str]) -> set[Layout]:
    """The layouts that one whole checkpoint shows the run in this folder to have.

    In a subfolder, it is of this run only if its callbacks record a path like its own. One that
    holds only weights records none, and is judged by its name.
    """
    own, layouts = layout_of(name), set(map(layout_of, recorded))
    usual = "", ".ckpt"
    if own in layouts or own == usual or (not recorded and is_named_by_lightning(name)):
        return {own, usual, *layouts}
    return set()
