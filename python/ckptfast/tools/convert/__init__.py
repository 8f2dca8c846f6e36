"""Writes what checkpoints hold in another format. ``commands.py`` is the public way in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptfast.errors import UnsupportedTypeError, leave_out, option
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.format.tags import PICKLE
from ckptfast.format.walk import leaves
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.per_rank import consolidate
from ckptfast.records import ConvertResult, key_name, some
from ckptfast.storage.base import Location
from ckptfast.tools.blend import Blend, Term
from ckptfast.tools.convert import to_native, to_safetensors, to_torch
from ckptfast.tools.convert.conversion import Conversion, Settings
from ckptfast.tools.convert.record import single_record
from ckptfast.tools.convert.target import check_target
from ckptfast.tree.select import Patterns, Selection, prune

__all__ = ["Conversion", "Input", "Settings", "check_target", "write", "write_mean"]

_WRITERS = {
    "ckptfast": to_native.write,
    "torch": to_torch.write,
    "safetensors": to_safetensors.write,
}


class Input(NamedTuple):
    checkpoint: Checkpoint
    source: Location
    weight: float = 1.0


def write_mean(
    inputs: Sequence[Input],
    target: Location,
    settings: Settings,
    select: Patterns = None,
    exclude: Patterns = None,
) -> ConvertResult:
    """The mean of one input is that input, bit for bit unless it is cast."""
    terms = []
    for checkpoint, source, weight in inputs:
        check_target(checkpoint, source, target, settings)
        notes: list[str] = []
        tree = consolidate(checkpoint, prune(checkpoint.tree, select, exclude), notes)
        terms.append(Term(checkpoint, tree, weight))
    keeps, extra = Selection(select, exclude).keeps, dict_node({})
    if settings.format == "ckptfast":
        extra = single_record(checkpoint, lambda name: keeps(tuple(name.split("/"))), notes)
    blend = Blend(terms, settings.dtype)
    conversion = Conversion(blend, target, settings, extra=extra, notes=notes)
    if settings.shard_bytes is not None:
        conversion.papers = to_safetensors.papers_of(inputs[-1].source, settings.dtype)
    if len(terms) > 1:  # The step and metrics of the last one are not those of the mean.
        blend.summary = replace(blend.summary, step=None, metrics={})
        names, weights = [t.checkpoint.name for t in terms], [t.weight for t in terms]
        # The result may be published, so it does not say where the sources lie.
        sources = [name.rpartition("/")[2] for name in names]
        conversion.metadata = {"averaged": {"sources": sources, "weights": weights}}
        notes.append(f"It is the mean of {', '.join(names)}.")
    if blend.copied:
        notes.append(f"Taken from the last source, and not averaged: {some(blend.copied)}.")
    _check_pickles(conversion, blend.tree)
    return write(conversion, blend.tree)


def _check_pickles(conversion: Conversion, tree: Node) -> None:
    """A pickle is copied without being run, but it must not pass into a new file unnoticed."""
    settings = conversion.settings
    found = [
        (path, node) for path, node in leaves(tree) if type(node) is dict and node["t"] == PICKLE
    ]
    if not found or settings.format == "safetensors":
        return
    if not settings.allow_pickle:
        path, node = found[0]
        raise UnsupportedTypeError(
            f"In {conversion.checkpoint.name}, {key_name(path)!r} is a pickle of "
            f"{str(node.get('a'))[:200]!r}, and a pickle can run any code. If you trust the file, "
            f"pass {option('allow_pickle', 'True')}"
            + (f"; otherwise {leave_out()}." if path else ".")
        )._about(conversion.checkpoint.name)
    if settings.format == "ckptfast":
        keys = some([path for path, _ in found])
        conversion.notes.append(f"Pickles were copied, so loading needs allow_pickle=True: {keys}.")


def write(conversion: Conversion, tree: Node) -> ConvertResult:
    """Write and commit a tree that has no ``RANKED`` node."""
    with conversion.checkpoint.parsing():
        return _WRITERS[conversion.settings.format](conversion, tree)
