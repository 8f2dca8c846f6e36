"""Which node keeps a copy of which file. No I/O.

A *node* is the ranks that see one local folder, and is named by its *leader*, the rank that has
locked that folder. A *unit* is the shard of one rank with its bases, named by that rank, or else
``ROOT``.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

ROOT = -1
"""The root of a collective checkpoint, or all of a single file."""


class Pull(NamedTuple):
    """A unit that a rank fetches from another."""

    unit: int
    source: int
    turn: int
    """How many copies come before this one."""


def place_copies(leaders: Sequence[int], copies: int) -> list[list[Pull]]:
    """What each rank fetches at a save. ``leaders`` has the node of each rank.

    The nodes form a ring, and each keeps what the ``copies - 1`` before it wrote.
    """
    members: dict[int, list[int]] = defaultdict(list)
    for rank, leader in enumerate(leaders):
        members[leader].append(rank)
    ring = list(members.values())
    pulls: list[list[Pull]] = [[] for _ in leaders]
    for at, writers in enumerate(ring):
        for turn in range(1, min(copies, len(ring))):
            keepers = ring[(at + turn) % len(ring)]
            for position, rank in enumerate(writers):
                own = pulls[keepers[position % len(keepers)]]
                own += [Pull(unit, rank, turn) for unit in [rank] + [ROOT] * (rank == 0)]
    return pulls


def place_repairs(
    holders: Mapping[int, Sequence[int]], nodes: Sequence[int], copies: int
) -> dict[int, list[Pull]]:
    """What each node fetches to give every unit its copies again. ``holders`` is by unit."""
    position = {node: at for at, node in enumerate(nodes)}
    pulls: dict[int, list[Pull]] = defaultdict(list)
    for unit, have in holders.items():
        ahead = range(position[have[0]] + 1, position[have[0]] + min(2 * copies, len(nodes)))
        lacking = (node for at in ahead if (node := nodes[at % len(nodes)]) not in have)
        for turn, node in zip(range(len(have), copies), lacking, strict=False):
            pulls[node].append(Pull(unit, have[0], turn))
    return pulls
