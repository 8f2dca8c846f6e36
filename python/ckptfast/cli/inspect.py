"""``ckptfast inspect``."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ckptfast.cli import output
from ckptfast.cli.invocation import (
    FINE,
    Invocation,
    exclude_option,
    pickle_option,
    select_option,
    step_option,
    with_invocation,
)
from ckptfast.cli.output import count, say, size
from ckptfast.format.names import ROOT_NAME, step_of
from ckptfast.records import KeyPath, key_name
from ckptfast.reports import CheckpointInfo
from ckptfast.runs.order import Commit, describe_steps

if TYPE_CHECKING:
    from ckptfast.format.nodes import Node
    from ckptfast.reading.checkpoint import Checkpoint
    from ckptfast.storage.base import Location


@click.command(short_help="Show the keys, shapes, sizes and metadata of a checkpoint.")
@click.argument("path")
@click.option("--depth", "-d", type=click.IntRange(0), metavar="N", help="Show N levels of keys.")
@select_option
@exclude_option
@step_option
@pickle_option
@with_invocation
def inspect(
    invocation: Invocation,
    path: str,
    depth: int | None,
    select: tuple[str, ...],
    exclude: tuple[str, ...],
) -> int:
    """Show what a checkpoint holds, without reading its tensors.

    A run folder, or the output folder of a trainer, stands for its latest checkpoint.
    """
    from ckptfast.reading.inspect import describe
    from ckptfast.tree.select import prune

    def gather(checkpoint: Checkpoint) -> _Contents:
        tree = prune(checkpoint.tree, list(select) or None, list(exclude))
        return _Contents(checkpoint, describe(checkpoint), tree)

    contents = invocation.read(location := invocation.locate(path), gather)
    needs = output.steps_needed(contents.summary)
    is_abandoned = _is_abandoned(location, contents)
    if invocation.json:
        output.say_json({"abandoned": is_abandoned, "needs": needs, **contents.to_json()})
        return FINE
    say(contents.info.path, "bold")
    rows = [*_summary_rows(contents.info)]
    rows += [("needs", f"files of {describe_steps(needs)}")] * bool(needs)
    rows += [("abandoned", "by a rollback, so it is never the latest or the best")] * is_abandoned
    for line in output.aligned(rows):
        say(f"  {line}")
    if depth != 0:
        say()
        output.say_table(("key", "value", "raw", "stored", ""), contents.rows(depth), right=(2, 3))
    return FINE


def _is_abandoned(location: Location, contents: _Contents) -> bool:
    """Return whether the checkpoint found at ``location`` is an abandoned step of a run."""
    from ckptfast.runs.rollback import Abandoned

    if contents.summary.sequence is None:
        return False
    run = location.parent if location.name == ROOT_NAME else location
    run = run if step_of(run.name) is None else run.parent
    return run.kind() == "folder" and Commit.of(contents.summary) in Abandoned.read(run)


def _summary_rows(info: CheckpointInfo) -> Iterator[tuple[str, str]]:
    """Yield the (label, text) rows that head the output: format, step, metrics, sizes and so on."""
    version = "" if info.format_version is None else f", version {info.format_version}"
    yield "format", info.format + version
    if info.created is not None:
        yield "saved", output.when(info.created)
        yield "by", ", ".join(f"{tool} {release}" for tool, release in info.writer.items())
        yield "ranks", str(info.world_size)
    if info.step is not None:
        yield "step", str(info.step)
    if info.metrics:
        yield "metrics", ", ".join(f"{k}={output.number(v)}" for k, v in info.metrics.items())
    share = f" ({info.stored_bytes / info.raw_bytes:.1%})" if info.raw_bytes >= 10_000 else ""
    yield "tensors", f"{len(info.tensors):,}"
    yield "size", f"{size(info.raw_bytes)} raw, {size(info.stored_bytes)} stored{share}"
    if info.finite is False:
        yield "warning", "it holds NaN or infinity"
    for position, (key, value) in enumerate(info.metadata.items()):
        yield "" if position else "metadata", f"{key}: {json.dumps(value, ensure_ascii=False)}"


class _Contents:
    """The keys and sizes of a checkpoint, read while it is open so that they can be shown later."""

    def __init__(self, checkpoint: Checkpoint, info: CheckpointInfo, tree: Node) -> None:
        from ckptfast.reading.per_rank import with_ranks

        self.info, self.summary = info, checkpoint.summary
        self._tree = with_ranks(checkpoint, tree)
        self._entries = checkpoint.tensors
        self._first_keys: dict[int, KeyPath] = {}

    def _tied_to(self, id_: int, path: KeyPath) -> str | None:
        """Return the name under which this tensor first appeared, or ``None`` if that is here."""
        first = self._first_keys.setdefault(id_, path)
        return None if first == path else key_name(first)

    def to_json(self) -> dict[str, Any]:
        """Return what ``--json`` prints: the summary, the tensors and the other values."""
        from ckptfast.format.walk import leaves, tensor_ids
        from ckptfast.tools.display import value_text

        tensors, values = [], []
        for path, node in leaves(self._tree):
            place = {"name": key_name(path), "key": path}
            if type(node) is list:
                tied = {"tied_to": self._tied_to(node[0], path)}
                tensors.append({**place, **vars(self.info.tensors[node[0]]), **place, **tied})
                continue
            raw, stored = self._sizes(tensor_ids(node))
            value = {"text": value_text(node, self._entries)}
            if type(node) is not dict:
                value["value"] = node
            values.append({**place, **value, "raw_bytes": raw, "stored_bytes": stored})
        return {**vars(self.info), "tensors": tensors, "values": values}

    def _sizes(self, ids: list[int]) -> tuple[int, int]:
        """Return the total raw bytes and the total stored bytes of these tensors."""
        tensors = [self.info.tensors[id_] for id_ in ids]
        return sum(t.raw_bytes for t in tensors), sum(t.stored_bytes for t in tensors)

    def rows(self, depth: int | None) -> Iterator[tuple[str, ...]]:
        """Yield the table rows that draw the keys as a tree, down to ``depth`` levels."""
        from ckptfast.format.walk import children, is_branch, length, tensor_ids, unwrap
        from ckptfast.tools.display import value_text

        utf = (getattr(sys.stdout, "encoding", None) or "").lower().startswith("utf")
        fork, end, line = ("├─ ", "└─ ", "│  ") if utf else ("|- ", "`- ", "|  ")

        def visit(node: Node, path: KeyPath, lead: str, indent: str) -> Iterator[tuple[str, ...]]:
            ids, branch = tensor_ids(node), is_branch(node)
            sizes = tuple(map(size, self._sizes(ids))) if ids else ("", "")
            notes = []
            if branch:
                text = count(len(ids), "tensor") if ids else count(length(node), "value")
            else:
                text = value_text(node, self._entries)
            if type(unwrap(node)) is list:
                if (first := self._tied_to(ids[0], path)) is not None:
                    sizes, notes = ("", ""), [f"tied to {first}"]
                elif self._entries[ids[0]].device != "cpu":
                    notes = [self._entries[ids[0]].device]
            if path or not branch:
                yield (lead + str(path[-1] if path else key_name(())), text, *sizes, "".join(notes))
            if branch and (depth is None or len(path) < depth):
                below = children(node)
                for position, (key, child) in enumerate(below, 1):
                    twig, stem = (end, "   ") if position == len(below) else (fork, line)
                    leads = (indent + twig, indent + stem) if path else ("", "")
                    yield from visit(child, (*path, key), *leads)

        return visit(self._tree, (), "", "")
