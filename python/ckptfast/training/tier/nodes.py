"""Finds out which ranks share a local folder, and gives them their own ways to talk."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any

from ckptfast.errors import CoordinationError, StorageError
from ckptfast.ranks.communicator import Communicator, Scatter
from ckptfast.ranks.group_state import store_of
from ckptfast.ranks.operation import Operation
from ckptfast.ranks.peers import Peers
from ckptfast.ranks.store_client import Store
from ckptfast.storage.failures import WRITE_FAILURES
from ckptfast.training.tier.placement import Pull, place_copies
from ckptfast.training.tier.shelf import Shelf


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
    """What one rank knows of them."""

    writer_id: str
    rank: int
    leader: int
    neighbours: int
    """The number of ranks on this node."""
    count: int
    pulls: list[Pull]
    fault: str | None
    """Why some node's folder cannot be used, if one cannot."""
    has_links: bool
    side: SideGroup | None
    peers: Peers | None
    """``None`` on a single node."""


def meet_nodes(
    shelf: Shelf, copies: int, operation: Operation, comm: Communicator, timeout: float
) -> Nodes:
    """Ranks that read one token share a folder. Host names could not tell that."""
    token, fault, has_links = secrets.token_hex(8), None, True
    try:
        shelf.try_to_lead(token)
        has_links = not shelf.is_leader or shelf.has_links()
    except WRITE_FAILURES as error:
        fault = str(error)
        shelf.release(empty=False)
    comm.barrier()
    try:
        seen = None if fault else shelf.token()
    except StorageError as error:
        seen, fault = None, str(error)
    own = [token if shelf.is_leader else None, seen, fault, has_links, str(shelf.folder)]
    stint, leader, neighbours, count, pulls, fault, has_links = comm.exchange(
        own, lambda values: sort_into_nodes(values, copies)
    )
    side = peers = None
    if operation.group is not None:
        from torch._C._distributed_c10d import PrefixStore

        store = PrefixStore(f"ckptfast/tier/{stint}", store_of(operation.group))
        side = SideGroup(store, comm.rank, comm.size)
        with Operation(side, timeout).meet("Opening the local tier") as first:
            first.barrier()
        if count > 1:
            # A rank must name the peer that it cannot reach before the others give up on it.
            peers = Peers(PrefixStore("peers", store), comm.rank, timeout / 2)
    pulls = [Pull(*pull) for pull in pulls]
    return Nodes(stint, comm.rank, leader, neighbours, count, pulls, fault, has_links, side, peers)


def sort_into_nodes(values: list[Any], copies: int) -> Scatter:
    """A rank whose folder is broken counts as a node of its own, which holds nothing."""
    owners = {token: rank for rank, (token, *_) in enumerate(values) if token}
    faults = [(rank, value[2]) for rank, value in enumerate(values) if value[2]]
    for _, seen, _, _, folder in values if not faults else ():
        if seen not in owners:
            raise CoordinationError(
                f"Another Checkpointer is using {folder}. Close it, or give local= another folder."
            )
    leaders = [owners.get(seen, rank) for rank, (_, seen, *_) in enumerate(values)]
    sizes = dict.fromkeys(leaders, 0)
    for leader in leaders:
        sizes[leader] += 1
    fault = next((f"On rank {r}: {text}" if len(values) > 1 else text for r, text in faults), None)
    stint, has_links = secrets.token_hex(8), all(value[3] for value in values)
    return Scatter(
        [stint, leader, sizes[leader], len(sizes), pulls, fault, has_links]
        for leader, pulls in zip(leaders, place_copies(leaders, copies), strict=True)
    )
