"""Works out from the nodes' listings which local checkpoints are whole. It does no I/O.

A node is named by the rank of its leader. A shard is named by the rank that wrote it, and stands
for its bases too. The root of a checkpoint, or the whole of a single file, is the shard ``ROOT``.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptfast.errors import CheckpointError, CoordinationError, corrupt
from ckptfast.format.names import ROOT_NAME, shard_name, step_name
from ckptfast.format.schema import Summary
from ckptfast.ranks.communicator import name_ranks
from ckptfast.records import Problem, SaveResult
from ckptfast.runs.local_records import NodeRecord
from ckptfast.runs.order import Commit
from ckptfast.runs.rollback import Abandoned, Row
from ckptfast.storage.base import Location

ROOT = -1


class SaveFiles(NamedTuple):
    """Names the files of one save, in any folder of steps."""

    step: int
    sequence: int
    save_id: str
    """In hex. It is empty for a single file."""

    def path_of(self, shard: int) -> str:
        """Return the path of one file within the folder of steps."""
        if not self.save_id:
            return step_name(self.step)
        name = ROOT_NAME if shard == ROOT else shard_name(bytes.fromhex(self.save_id), shard)
        return f"{step_name(self.step)}/{name}"


@dataclass(eq=False)
class LocalCommit:
    """What rank 0 knows of one checkpoint in the local folders."""

    summary: Summary
    save_id: str
    holders: dict[int, list[int]]
    """By shard, one rank of each node that has it."""
    result: SaveResult | None = None
    """``None`` if an earlier job saved it."""
    lacks_replicas: bool = False
    is_due: bool = False
    """Whether this job has saved it for the durable folder, and not only for a restart."""
    damage: str | None = None
    """Why it cannot be copied to the durable folder, once that has been found."""

    def __post_init__(self) -> None:
        self.commit, self.forced = Commit.of(self.summary), self.summary.forced
        self.files = SaveFiles(self.commit.step, self.commit.sequence or 0, self.save_id)

    def missing_shards(self) -> list[int]:
        """Return the shards that no node has."""
        shards = range(ROOT, self.summary.world_size if self.save_id else 0)
        return [shard for shard in shards if not self.holders.get(shard)]


class NodeContents(NamedTuple):
    """What the leader of one node has found in its local folder."""

    record: NodeRecord | None
    steps: list[int]
    roots: list[tuple[str, dict[str, Any]]]
    """The save id and the summary, as JSON, of each root or single file."""
    shards: list[tuple[str, list[int]]]
    """The shards that are here, by save id."""
    problems: list[tuple[int, str]]
    """A step and an error for each file that could not be read."""
    committed: list[int]
    """The steps with shards here whose commit this node has seen."""
    abandoned: Sequence[Row] = ()
    rollbacks: Sequence[Sequence[int]] = ()

    @staticmethod
    def from_json(fields: Any) -> NodeContents:
        found = NodeContents(*fields)
        rows = [Row(*row) for row in found.abandoned]
        return found._replace(record=found.record and NodeRecord(*found.record), abandoned=rows)


@dataclass
class Inventory:
    """The local checkpoints of one run, across all the nodes."""

    nodes: list[int]
    run: str | None = None
    steps: set[int] = field(default_factory=set)
    """All the steps of which some node has a file, whichever run they belong to."""
    other_steps: list[int] = field(default_factory=list)
    """The steps of other runs, and those that this run has gone on without."""
    whole: list[LocalCommit] = field(default_factory=list)
    """Oldest first."""
    problems: dict[int, str] = field(default_factory=dict)
    """By step, why it is not whole."""
    is_damaged: bool = False
    """Whether any problem is more than a missing file."""
    has_committed: bool = False
    """Whether some node says that a save has once been whole."""
    next_sequence: int = 1
    abandoned: Abandoned = field(default_factory=Abandoned)
    rollback: int = 0
    """The sequence number of the last rollback that any node has recorded."""

    def discard(self, local: LocalCommit, replicas: set[tuple[int, int]], cause: str) -> None:
        """Forget damaged replicas, each a shard and a node. If none is named, forget the save."""
        self.is_damaged = True
        known = [(shard, node) for shard, node in replicas if node in local.holders.get(shard, ())]
        for shard, node in known:
            local.holders[shard].remove(node)
        if not known or local.missing_shards():
            self.whole.remove(local)
            self.problems[local.commit.step] = cause

    def nothing_whole_error(self, folder: Location) -> CheckpointError:
        """Return the error for a run that has saved before, and has no whole checkpoint left."""
        causes = [f"Step {step}: {cause}" for step, cause in self.problems.items()]
        causes = causes or ["No node has the root of any step."]
        return corrupt(
            f"No checkpoint of this run is whole in {folder}. If nodes are missing, start again "
            "with them. To begin anew, delete that folder on every node.\n" + "\n".join(causes),
            Problem(file=str(folder), cause=causes[-1]),
        )


def take_inventory(
    nodes: Mapping[int, NodeContents], run: str | None, belongs: Callable[[Summary], bool]
) -> Inventory:
    """Combine the folders that are those of ``run``, and the saves that ``belongs`` accepts."""
    inventory = Inventory(list(nodes), run)
    saves: dict[tuple[str, int | None], LocalCommit] = {}
    holders: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    others, unread, committed = set(), dict[int, str](), set()
    for node, found in nodes.items():
        inventory.steps.update(found.steps)
        record = found.record if found.record and found.record.run == run else None
        for save_id, fields in found.roots:
            summary = Summary.from_json(fields)
            if record and belongs(summary):
                new = LocalCommit(summary, save_id, {ROOT: []})
                saves.setdefault((save_id, summary.sequence), new).holders[ROOT].append(node)
            else:
                others.add(summary.step or 0)
        if record:
            inventory.has_committed |= record.committed
            known = inventory.abandoned
            theirs = record.rollback, len(found.rollbacks), len(found.abandoned)
            if theirs > (inventory.rollback, len(known.rollbacks), len(known.rows)):
                inventory.rollback = record.rollback
                inventory.abandoned = Abandoned(found.abandoned, found.rollbacks)
            unread.update(found.problems)
            committed.update(found.committed)
            for save_id, shards in found.shards:
                for shard in shards:
                    holders[save_id][shard].append(node)
    inventory.other_steps, inventory.is_damaged = sorted(others), bool(unread)
    whole: dict[int, LocalCommit] = {}
    for save in sorted(saves.values(), key=lambda s: (s.summary.sequence, s.summary.created)):
        step = save.commit.step
        # One more than that may have been committed on nodes that are not here.
        inventory.next_sequence = save.files.sequence + 2
        save.holders |= holders.get(save.save_id, {})
        if missing := save.missing_shards():
            lack = f"no node has the shard of {name_ranks(missing)}"
            inventory.problems[step] = unread.get(step, lack)
        else:
            whole.pop(step, None)
            whole[step] = save
            inventory.problems.pop(step, None)
    inventory.whole = list(whole.values())
    inventory.next_sequence = max(
        inventory.next_sequence, inventory.rollback + 1, inventory.abandoned.next_sequence
    )
    unread = dict.fromkeys(committed - others, "no node has its root") | unread
    inventory.problems = {
        s: why for s, why in unread.items() if s not in whole
    } | inventory.problems
    return inventory


def take_inventory_without_directory(nodes: Mapping[int, NodeContents]) -> Inventory:
    """Find the one run that the nodes can continue, since no durable folder says which is meant."""
    by_run: dict[str, dict[int, NodeContents]] = defaultdict(dict)
    for node, found in nodes.items():
        if found.record and found.record.directory is None:
            by_run[found.record.run][node] = found
    runs = [take_inventory(own, run, lambda _: True) for run, own in by_run.items()]
    whole = [each for each in runs if each.whole]
    if len(whole) > 1:
        first, second = (name_ranks(each.nodes) for each in whole[:2])
        raise CoordinationError(
            f"The local folders hold two runs: one on the nodes of {first}, and one on those of "
            f"{second}. Delete the folders of the run that you do not want to continue."
        )
    chosen = whole or [each for each in runs if each.has_committed] or runs
    return take_inventory(nodes, chosen[0].run if chosen else None, lambda _: True)
