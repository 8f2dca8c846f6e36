"""``ckptfast diff``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ckptfast.cli import output
from ckptfast.cli.invocation import (
    DAMAGED,
    FINE,
    Invocation,
    exclude_option,
    pickle_option,
    select_option,
    with_invocation,
)
from ckptfast.cli.output import say
from ckptfast.records import key_name

if TYPE_CHECKING:
    from ckptfast.reading.checkpoint import Checkpoint
    from ckptfast.tools.diff import Change, Difference

_STYLES = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}


@click.command(short_help="Show which tensors and values differ, and by how much.")
@click.argument("a")
@click.argument("b")
@select_option
@exclude_option
@pickle_option
@with_invocation
def diff(
    invocation: Invocation, a: str, b: str, select: tuple[str, ...], exclude: tuple[str, ...]
) -> int:
    """Show what B adds to A, removes from it and changes in it, bit for bit.

    The two may be of different formats, or sharded differently. Tensors whose stored hashes agree
    are not read. "relative" is the norm of the difference over the norm of A's tensor.
    """
    from ckptfast.tools import diff as engine

    def compare(first: Checkpoint, second: Checkpoint) -> tuple[str, str, Difference]:
        found = engine.diff(
            first,
            second,
            select=select,
            exclude=exclude,
            timeout=invocation.timeout,
            progress=invocation.progress,
        )
        return first.name, second.name, found

    old, new = invocation.locate(a), invocation.locate(b)
    a, b, found = invocation.read(old, lambda x: invocation.read(new, lambda y: compare(x, y)))
    groups = {kind: [c for c in found.changes if c.kind == kind] for kind in _STYLES}
    if invocation.json:
        lists = {kind: list(map(_to_json, changes)) for kind, changes in groups.items()}
        counts = {"same": found.same, "same_by_hash": found.same_by_hash}
        output.say_json({"a": a, "b": b, "identical": not found.changes, **lists, **counts})
    elif found.changes:
        rows = [(f"{_STYLES[c.kind][0]} {key_name(c.key)}", _text(c)) for c in found.changes]
        for change, line in zip(found.changes, output.aligned(rows), strict=True):
            say(line, _STYLES[change.kind][1])
        totals = ", ".join(f"{len(changes):,} {kind}" for kind, changes in groups.items())
        say(f"{totals}, {found.same:,} the same.", "bold")
    else:
        say(f"Identical: {output.count(found.same, 'value')}.", "green")
    return DAMAGED if found.changes else FINE


def _to_json(change: Change) -> dict[str, Any]:
    """Return one change as ``--json`` prints it, with the distance if tensors were compared."""
    fields: dict[str, Any] = {
        "name": key_name(change.key),
        "key": change.key,
        "a": change.before,
        "b": change.after,
    }
    if (distance := change.distance) is not None:
        fields |= {
            "elements": distance.elements,
            "differing": distance.differing,
            "max_abs": distance.largest,
            "relative": distance.relative,
        }
    return fields


def _text(change: Change) -> str:
    """Describe one change in a line: the old and new value, and how far apart tensors are."""
    text = " -> ".join(dict.fromkeys(filter(None, (change.before, change.after))))
    if (distance := change.distance) is None:
        return text + (": contents differ" if change.before == change.after else "")
    if not distance.differing:
        return f"{text}: equal values"
    if distance.values is not None:
        return "{}: {:.9g} -> {:.9g}".format(text, *distance.values)
    text += f": {distance.differing:,} of {distance.elements:,} differ"
    for name, value in ("max", distance.largest), ("relative", distance.relative):
        text += "" if value is None else f", {name} {value:.3g}"
    return text
