"""Finds out which ranks share a local folder, and which node keeps a replica of which shard.

A *node* is the ranks that see one local folder. Its *leader* is the rank that has locked it.
"""

from __future__ import annotations

import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptfast.errors import CoordinationError, StorageError
from ckptfast.ranks.communicator import Communicator, Scatter
from ckptfast.ranks.group_state import store_of
from ckptfast.ranks.operation import Operation
from ckptfast.ranks.peers import Peers
from ckptfast.ranks.store_client import Store
from ckptfast.runs.inventory import ROOT
from ckptfast.runs.local_folder import LocalFolder
from ckptfast.storage.failures import WRITE_FAILURES


class ShardFetch(NamedTuple):
    """A shard that one rank copies from the node of another."""

    shard: int
    source: int


class FolderReport(NamedTuple):
    """What one rank has found when it tried to lock its local folder."""

    path: str
    own_token: str | None
    """The token that it left there, if it took the lock."""
    seen_token: str | None
    fault: str | None
    has_hard_links: bool


class NodeLayout(NamedTuple):
    """What rank 0 tells one rank about the nodes."""

    writer_id: str
    """A new name for this ``Checkpointer``, which its saves record."""
    leader: int
    ranks_here: int
    nodes: int
    fetches: list[ShardFetch]
    """The replicas that this rank makes after each save."""
    fault: str | None
    """Why some node's folder cannot be used, if one cannot."""
    has_hard_links: bool


class SideGroup:
    """The same ranks on a store of their own, where calls are counted apart from training's."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size

    def get_group_store(self) -> Store:
        return self._store

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size


@dataclass(frozen=True)
class Nodes:
    """One rank's view of the nodes, and its connections to them."""

    rank: int
    layout: NodeLayout
    side_group: SideGroup | None
    """For the threads that copy to the durable folder. It is ``None`` in a lone process."""
    peers: Peers | None
    """Reads the files of other nodes. It is ``None`` if there is only one."""


def find_nodes(local: LocalFolder, copies: int, operation: Operation, comm: Communicator) -> Nodes:
    """On all ranks: elect a leader for each local folder, and group the ranks by the one they see.

    Host names could not tell which ranks share a folder, so each leader leaves a token in it.
    """
    token, seen, fault, has_links = secrets.token_hex(8), None, None, True
    try:
        local.try_to_lead(token)
        has_links = not local.is_leader or local.has_hard_links()
    except WRITE_FAILURES as error:
        fault = str(error)
        local.close()
    comm.barrier()
    try:
        seen = None if fault else local.leader_token()
    except StorageError as error:
        fault = str(error)
    own = token if local.is_leader else None
    report = FolderReport(str(local.location), own, seen, fault, has_links)
    layout = NodeLayout(*comm.exchange(report, lambda reports: lay_out_nodes(reports, copies)))
    side_group = peers = None
    if operation.group is not None:
        from torch._C._distributed_c10d import PrefixStore

        store = PrefixStore(f"ckptfast/tier/{layout.writer_id}", store_of(operation.group))
        side_group = SideGroup(store, comm.rank, comm.size)
        with Operation(side_group, operation.timeout).meet("Opening the local tier") as first:
            first.barrier()
        if layout.nodes > 1:
            # A rank must name the peer that it cannot reach before the others give up on it.
            peers = Peers(PrefixStore("peers", store), comm.rank, operation.timeout / 2)
    return Nodes(comm.rank, layout, side_group, peers)


def lay_out_nodes(values: list[Any], copies: int) -> Scatter:
    """Make each rank's ``NodeLayout`` from all their reports. A broken folder is its own node."""
    reports = [FolderReport(*value) for value in values]
    owners = {report.own_token: rank for rank, report in enumerate(reports) if report.own_token}
    faults = (
        f"On rank {rank}: {report.fault}" if len(reports) > 1 else report.fault
        for rank, report in enumerate(reports)
        if report.fault
    )
    fault = next(faults, None)
    for report in reports:
        if report.seen_token not in owners and fault is None:
            raise CoordinationError(
                f"Another Checkpointer is using {report.path}. Close it, or give local= another "
                "folder."
            )
    leaders = [owners.get(report.seen_token or "", rank) for rank, report in enumerate(reports)]
    sizes, writer_id = Counter(leaders), secrets.token_hex(8)
    has_links = all(report.has_hard_links for report in reports)
    return Scatter(
        NodeLayout(writer_id, leader, sizes[leader], len(sizes), fetches, fault, has_links)
        for leader, fetches in zip(leaders, _place_replicas(leaders, copies), strict=True)
    )


def _place_replicas(leaders: Sequence[int], copies: int) -> list[list[ShardFetch]]:
    """Return what each rank fetches after a save. ``leaders`` gives the node of each rank.

    The nodes form a ring, and each keeps what the ``copies - 1`` before it wrote.
    """
    members: dict[int, list[int]] = defaultdict(list)
    for rank, leader in enumerate(leaders):
        members[leader].append(rank)
    ring = list(members.values())
    fetches: list[list[ShardFetch]] = [[] for _ in leaders]
    for at, writers in enumerate(ring):
        for distance in range(1, min(copies, len(ring))):
            readers = ring[(at + distance) % len(ring)]
            for position, rank in enumerate(writers):
                shards = [rank, ROOT] if rank == 0 else [rank]
                fetches[readers[position % len(readers)]] += [ShardFetch(n, rank) for n in shards]
    return fetches


def place_repairs(
    holders: Mapping[int, Sequence[int]], nodes: Sequence[int], copies: int
) -> dict[int, list[ShardFetch]]:
    """Return what each node fetches, so that every shard is on ``copies`` nodes again.

    ``holders`` gives the nodes that have each shard now.
    """
    position = {node: at for at, node in enumerate(nodes)}
    fetches: dict[int, list[ShardFetch]] = defaultdict(list)
    for shard, have in holders.items():
        ahead = range(position[have[0]] + 1, position[have[0]] + min(2 * copies, len(nodes)))
        lacking = [node for at in ahead if (node := nodes[at % len(nodes)]) not in have]
        for node in lacking[: max(copies - len(have), 0)]:
            fetches[node].append(ShardFetch(shard, have[0]))
    return fetches
