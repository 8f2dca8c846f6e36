"""Writes a checkpoint, or the mean of several, in any format. ``commands.py`` is the public API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptfast.errors import UnsupportedTypeError, leave_out, option
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.format.sharded.merge import has_ranked
from ckptfast.format.tags import PICKLE, RANKED
from ckptfast.format.walk import children, leaves, tag_of
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.per_rank import consolidate, value_for
from ckptfast.records import describe_keys, key_name
from ckptfast.reports import ConvertResult
from ckptfast.storage.base import Location
from ckptfast.tools.convert import to_native, to_safetensors, to_torch
from ckptfast.tools.convert.conversion import Conversion, Settings, check_target
from ckptfast.tools.derived import MeanCheckpoint, Term
from ckptfast.tree.checksums import Checksum, combined
from ckptfast.tree.select import Patterns, Selection, prune

__all__ = ["Conversion", "Input", "Settings", "check_target", "write", "write_mean"]

_WRITERS = {
    "ckptfast": to_native.write,
    "torch": to_torch.write,
    "safetensors": to_safetensors.write,
}


class Input(NamedTuple):
    """An open checkpoint to convert or average, the path that it came from, and its weight."""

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
    """Write the weighted mean of the selected keys of ``inputs`` to ``target``.

    The mean of one input is that input, bit for bit unless it is cast.
    """
    terms = []
    for checkpoint, source, weight in inputs:
        check_target(checkpoint, source, target, settings)
        notes: list[str] = []
        tree = consolidate(checkpoint, prune(checkpoint.tree, select, exclude), notes)
        terms.append(Term(checkpoint, tree, weight))
    keeps, extra = Selection(select, exclude).keeps, dict_node({})
    if settings.format == "ckptfast":
        extra = merge_extra(checkpoint, lambda name: keeps(tuple(name.split("/"))), notes)
    mean = MeanCheckpoint(terms, settings.dtype)
    conversion = Conversion(mean, target, settings, extra=extra, notes=notes)
    if settings.shard_bytes is not None:
        conversion.configs = to_safetensors.read_configs(inputs[-1].source, settings.dtype)
    if len(terms) > 1:  # The step and metrics of the last one are not those of the mean.
        mean.summary = replace(mean.summary, step=None, metrics={})
        names, weights = [t.checkpoint.name for t in terms], [t.weight for t in terms]
        # The result may be published, so it does not say where the sources lie.
        sources = [name.rpartition("/")[2] for name in names]
        conversion.metadata = {"averaged": {"sources": sources, "weights": weights}}
        notes.append(f"It is the mean of {', '.join(names)}.")
    if mean.copied:
        notes.append(f"Taken from the last source, and not averaged: {describe_keys(mean.copied)}.")
    _check_pickles(conversion, mean.tree)
    return write(conversion, mean.tree)


def _check_pickles(conversion: Conversion, tree: Node) -> None:
    """Raise if the tree holds a pickle and ``allow_pickle`` is off, or else add a note of it.

    A pickle is copied without being run, but it must not pass into a new file unnoticed.
    """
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
        keys = describe_keys([path for path, _ in found])
        conversion.notes.append(f"Pickles were copied, so loading needs allow_pickle=True: {keys}.")


def write(conversion: Conversion, tree: Node) -> ConvertResult:
    """Write and commit a tree in the conversion's format. It must hold no per-rank values."""
    with conversion.checkpoint.parsing():
        return _WRITERS[conversion.settings.format](conversion, tree)


def merge_extra(checkpoint: Checkpoint, keeps: Callable[[str], bool], notes: list[str]) -> Node:
    """Return ``checkpoint.extra``, which a resume needs, with one value in place of each rank's.

    Only the entries whose names ``keeps`` accepts are returned. One that cannot be merged is left
    out, with a sentence in ``notes``.
    """
    parts: dict[str, dict[str, Node]] = {}
    initial = dict(children(dict(children(checkpoint.extra)).get("initial")))
    cuts = children(dict(children(checkpoint.extra)).get("stages"))
    is_staged = any(tag_of(node) == RANKED for _, node in cuts)
    for part, entries in children(checkpoint.extra):
        for name, node in children(entries):
            node = value_for(checkpoint, node, None)
            if name in initial and part == "values" and tag_of(node) == RANKED:
                rank = checkpoint.ranks_of(node)[0] if is_staged else 0
                node = value_for(checkpoint, node, rank)  # As for the buffers beside it.
            if part == "stages" and tag_of(node) == RANKED:  # Which layers each rank held.
                continue
            if part != "values" and tag_of(node) == RANKED:
                node = _whole_checksum(checkpoint, node)
            if has_ranked(node):
                notes.append(f"{name} differs between ranks, and is left out.")
            elif keeps(str(name)):
                parts.setdefault(str(part), {})[str(name)] = node
    return dict_node({part: dict_node(entries) for part, entries in parts.items()})


def _whole_checksum(checkpoint: Checkpoint, ranked: Node) -> Node:
    """Combine the checksums that the ranks recorded for their shards into the whole tensor's."""
    texts = [checkpoint.rank_node(ranked, rank) for rank in checkpoint.ranks_of(ranked)]
    if not all(":" in str(text) for text in texts):  # A number, or a buffer that was None.
        return texts[0]
    with checkpoint.parsing():
        shards = list(map(Checksum.parse, texts))
    return str(Checksum(shards[0].form, 0, *combined(shards)))
