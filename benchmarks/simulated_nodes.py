"""A simulation of a local tier on many nodes: the real placement and recovery code, in one process.

Run it with ``python -m benchmarks.simulated_nodes``. It involves no file, store or network. A job
saves two steps with two copies. One node in 64 is then lost, and the rest come back in a random
order with new ones. Store traffic counts the payloads of that restart, without keys or polling.
"""

from __future__ import annotations

import argparse
import random
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from benchmarks.tables import print_table
from ckptfast.format.schema import Summary
from ckptfast.ranks.store_client import pack, unpack
from ckptfast.runs.inventory import ROOT, NodeContents, take_inventory_without_directory
from ckptfast.runs.local_records import NodeRecord
from ckptfast.training.node_files import holder_pages
from ckptfast.training.nodes import FolderReport, NodeLayout, lay_out_nodes, place_repairs

RANKS_PER_NODE, COPIES, STEPS, LOST_EVERY = 8, 2, (100, 110), 64


@dataclass(frozen=True)
class Recovery:
    step: int
    seconds: float
    """Rank 0's work at the restart."""
    traffic: int
    most_read_by_a_rank: int
    connections: int
    """The pairs of ranks that connect at a save."""
    most_held_by_a_node: int
    """Files of one step, once the missing copies have been made again."""
    fewest_copies: int
    most_fetched_by_a_node: int


def _meet(nodes: int, rng: random.Random) -> tuple[list[bytes], list[bytes]]:
    """What each rank says and hears. Any rank of a node may have won its lock."""
    said = []
    for _ in range(nodes):
        token, winner = rng.randbytes(8).hex(), rng.randrange(RANKS_PER_NODE)
        for rank in range(RANKS_PER_NODE):
            own = token if rank == winner else None
            said.append(pack(FolderReport("/dev/shm/run", own, token, None, True)))
    return said, [pack(answer) for answer in lay_out_nodes([*map(unpack, said)], COPIES)]


def _contents(shards: list[int], saves: dict[int, str], nodes: int) -> NodeContents:
    def root(step: int) -> dict[str, Any]:
        ranks = nodes * RANKS_PER_NODE
        return Summary(step=step, sequence=step, world_size=ranks, writer_id="a").to_json()

    return NodeContents(
        record=NodeRecord("run", None, nodes, True) if shards else None,
        steps=list(saves) if shards else [],
        roots=[(save_id, root(step)) for step, save_id in saves.items() if ROOT in shards],
        shards=[(save_id, [n for n in shards if n != ROOT]) for save_id in saves.values()],
        problems=[],
        committed=list(saves) if shards else [],
    )


def simulate(nodes: int, seed: int = 0) -> Recovery:
    rng, ranks = random.Random(seed), nodes * RANKS_PER_NODE
    held: list[list[int]] = [[ROOT], *([] for _ in range(nodes - 1))]
    connections = set()
    for rank, answer in enumerate(_meet(nodes, rng)[1]):
        fetches = NodeLayout(*unpack(answer)).fetches
        held[rank // RANKS_PER_NODE] += [rank, *(shard for shard, _ in fetches)]
        connections |= {(rank, source) for _, source in fetches}
    held = [shards if node % LOST_EVERY else [] for node, shards in enumerate(held)]
    rng.shuffle(held)
    saves = {step: rng.randbytes(16).hex() for step in STEPS}
    inventories = [pack(_contents(shards, saves, nodes)) for shards in held]

    began = time.process_time()
    said, heard = _meet(nodes, rng)
    leaders = [NodeLayout(*unpack(answer)).leader for answer in heard[::RANKS_PER_NODE]]
    contents = (NodeContents.from_json(unpack(data)) for data in inventories)
    found = take_inventory_without_directory(dict(zip(leaders, contents, strict=True)))
    latest = found.whole[-1]
    pages = [pack(page) for page in holder_pages(latest)]
    repairs = [place_repairs(local.holders, found.nodes, COPIES) for local in found.whole]
    tasks = [pack([each.get(rank, []) for each in repairs]) for rank in range(ranks)]
    seconds = time.process_time() - began

    holders = {shard: set(nodes) for shard, nodes in latest.holders.items()}
    for node, fetches in repairs[-1].items():
        for shard, _ in fetches:
            holders[shard].add(node)
    looked_up = 2 * max(map(len, pages))  # For the root and for its own shard.
    return Recovery(
        latest.commit.step,
        seconds,
        2 * sum(map(len, [*said, *heard, *inventories, *tasks]))
        + sum(map(len, pages))
        + ranks * looked_up,
        max(map(len, heard)) + max(map(len, tasks)) + looked_up,
        len(connections),
        max(Counter(node for own in holders.values() for node in own).values()),
        min(len(holders[shard]) for shard in range(ROOT, ranks)),
        max(map(len, repairs[-1].values())),
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[64, 256, 1024])
    header = [
        *("nodes", "rank 0, CPU s", "store, MB", "read by a rank, KB", "connections at a save"),
        *("most files on a node", "most fetched by a node", "fewest copies"),
    ]
    rows = []
    for nodes in parser.parse_args(argv).nodes:
        r = simulate(nodes)
        sizes = f"{r.traffic / 1e6:.2f}", f"{r.most_read_by_a_rank / 1e3:.1f}", f"{r.connections:,}"
        counts = r.most_held_by_a_node, r.most_fetched_by_a_node, r.fewest_copies
        rows.append([f"{nodes:,}", f"{r.seconds:.3f}", *sizes, *map(str, counts)])
    print_table(f"Simulation of a restart, with {RANKS_PER_NODE} ranks on each node", header, rows)


if __name__ == "__main__":
    main()
