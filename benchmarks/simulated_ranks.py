"""A simulation of thousands of ranks: the real planner and manifest code, in one process.

Run it with ``python -m benchmarks.simulated_ranks``. It involves no tensor, shard, store or
network. It times rank 0's work, and works out from the root which files a rank would open to load
its part. Store traffic is an estimate: the payloads that would pass, without keys or polling.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.tables import print_table
from ckptfast.format.boxes import Box
from ckptfast.format.container import Container, Role, encode_header, encode_manifest
from ckptfast.format.contents import dict_node
from ckptfast.format.schema import Summary, TensorEntry
from ckptfast.format.sharded import merge
from ckptfast.format.sharded.index import RootIndex
from ckptfast.format.sharded.layout import Split, boxes_of_cell
from ckptfast.ranks.store_client import pack, unpack
from ckptfast.saving.manifest import Report, root_sections
from ckptfast.saving.planner import make_plan
from ckptfast.saving.shards import Description, Sharding

ROWS, WIDTHS = 120_000, range(64, 64 * 21, 64)
STAGES, SHARDS, PARALLEL = 4, 16, 2


@dataclass(frozen=True)
class Place:
    """A rank's pipeline stage, and its place in the sharding of that stage's tensors."""

    stage: int
    splits: tuple[Split, ...]
    cell: int
    replica: int = 0
    by_hand: bool = False

    def boxes(self, entry: TensorEntry) -> list[Box]:
        splits, cell = (self.splits, self.cell) if entry.shape else ((), 0)
        return [box for box, _ in boxes_of_cell(entry.shape, splits, cell)]


def _pipeline(rank: int, size: int) -> Place:
    stage, cell = divmod(rank, size // STAGES)
    return Place(stage, (Split(0, size // STAGES // PARALLEL), Split(1, PARALLEL)), cell)


LAYOUTS: dict[str, Callable[[int, int], Place]] = {
    "FSDP": lambda rank, size: Place(0, (Split(0, size),), rank),
    "Sharded boxes": lambda rank, size: Place(0, (Split(0, size),), rank, by_hand=True),
    "pipeline x FSDP x TP": _pipeline,
    "HSDP": lambda rank, _: Place(0, (Split(0, SHARDS),), rank % SHARDS, rank // SHARDS),
    "DDP": lambda rank, _: Place(0, (), 0),
}


@dataclass(frozen=True)
class Outcome:
    plan_seconds: float
    commit_seconds: float
    root_bytes: int
    open_seconds: float
    first_save_traffic: int
    later_save_traffic: int
    most_read_by_a_rank: int
    """On a first save, by a rank other than 0."""
    files_same_size: int
    files_half_size: int


class _Bytes:
    name = "root"

    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


def _entries(stage: int, count: int) -> list[TensorEntry]:
    """``count`` matrices, and a replicated step counter for every third, as AdamW has."""
    keys = [(f"stage{stage}.layers.{number}",) for number in range(count + count // 3)]
    weights = [
        TensorEntry(key, "float32", (ROWS, WIDTHS[number % len(WIDTHS)]), "cuda:0", "weight")
        for number, key in enumerate(keys[:count])
    ]
    return weights + [TensorEntry(k, "float32", (), "cuda:0", "optimizer") for k in keys[count:]]


def _description(place: Place, entries: list[TensorEntry]) -> Description:
    shardings = {}
    for number, entry in enumerate(entries):
        pattern: Any = (False, place.splits if entry.shape else ())
        position: tuple[int, ...] = (place.cell, place.replica) if entry.shape else (0, 0)
        if place.by_hand and entry.shape:
            offsets, sizes = next(iter(place.boxes(entry)), ((0, 0), (0, 0)))
            pattern, position = (True, entry.shape, 1), (*offsets, *sizes)
        shardings[number] = Sharding(pattern, position)
    return Description(entries, shardings)


def simulate(layout: str, size: int, tensors: int) -> Outcome:
    places = [LAYOUTS[layout](rank, size) for rank in range(size)]
    stages = {place.stage: place for place in places}
    entries = {stage: _entries(stage, tensors) for stage in stages}
    # The ranks of a stage describe themselves alike, and their positions depend only on the shapes.
    described = {stage: _description(place, entries[stage]) for stage, place in stages.items()}
    digests = {stage: each.shared_digest for stage, each in described.items()}
    descriptions = {digests[stage]: pack(h.shared) for stage, h in described.items()}
    shapes = list({entry.shape: entry for entry in entries[0]}.values())
    sent = [pack([digests[place.stage], _description(place, shapes).positions]) for place in places]

    start = time.perf_counter()
    names, held = zip(*map(unpack, sent), strict=True)
    plan, messages = make_plan(
        names,
        held,
        {digest: unpack(data) for digest, data in descriptions.items()},
    )
    by_rank = [len(pack([os.urandom(8).hex(), row])) for row in messages.by_rank]
    by_class = {digest: len(pack(value)) for digest, value in messages.by_class.items()}
    plan_seconds = time.perf_counter() - start

    outlines = {}
    for stage, digest in digests.items():
        slots = [[row[0]] for row in messages.by_class[digest][2]]
        keys = [entry.path[0] for entry in entries[stage]]
        outline = {"t": "dict", "k": [*keys, "rng"], "v": [*slots, merge.marker("rng")]}
        outlines[digest] = pack(dict_node({"tree": outline, "extra": dict_node({})}))
    reports = [
        pack(Report(2**30 + rank, os.urandom(16).hex(), 2**31, True, digests[place.stage]))
        for rank, place in enumerate(places)
    ]
    start = time.perf_counter()
    header = encode_header(Role.ROOT, os.urandom(16))
    sections = root_sections(
        plan,
        (),
        [Report(*unpack(report)) for report in reports],
        {digest: unpack(data) for digest, data in outlines.items()},
    )
    summary = Summary(world_size=size, raw_bytes=sum(slot.entry.nbytes for slot in plan.slots))
    root = header + encode_manifest(header, len(header), summary, sections)[0]
    commit_seconds = time.perf_counter() - start

    start = time.perf_counter()
    index = RootIndex(Container(_Bytes(root)))
    index.shard(0)
    open_seconds = time.perf_counter() - start

    def files_opened(readers: int) -> int:
        most = 0
        for rank in 0, readers // 2 + 1, readers - 1:
            place = LAYOUTS[layout](rank, readers)
            own = set(entries[place.stage])
            ranks = {
                writer
                for entry, slot in zip(index.entries, index.slot_of_tensor, strict=True)
                for box in (place.boxes(entry) if entry in own else [])
                for writer, _, _ in index.writers(slot, 0, entry, box)
            }
            most = max(most, 1 + len(ranks | ({rank} if readers == size else set())))
        return most

    # Small messages of every save, as `rounds` words them: the opening, and the comparisons.
    digest = os.urandom(16).hex()
    opening = len(pack(["save", ["/runs/a/step-00001000.ckpt", 1000, "verify"], digest[:16]]))
    sums = {"0-weight": digest, "1-optimizer": digest}
    answers = sum(len(pack(a)) for a in ([digest, True], sums, "0x0", digest, [2**40, 2**40, True]))
    hashes = len(pack([[n, os.urandom(16).hex()] for n in range(len(entries[0]))]))
    leaders = {"HSDP": SHARDS, "DDP": 1}.get(layout, len(stages) / 4)  # In whole lists of hashes.
    later = (
        2 * (size * (opening + len(pack("0x0"))) + sum(map(len, [*reports, *outlines.values()])))
        + size * answers
        + int(leaders * hashes)
    )
    planning = 2 * (sum(map(len, [*sent, *descriptions.values()])) + sum(by_rank))
    planning += sum(by_class[digests[place.stage]] for place in places)
    return Outcome(
        plan_seconds,
        commit_seconds,
        len(root),
        open_seconds,
        later + planning,
        later,
        answers + max(by_rank) + max(by_class.values()),
        files_opened(size),
        files_opened(size // 2),
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[1024, 10_000], help="multiples of 16"
    )
    parser.add_argument("--tensors", type=int, default=1000, help="sharded tensors on each rank")
    parser.add_argument("--json", type=Path, help="write the figures here")
    args = parser.parse_args(argv)

    outcomes = {
        (layout, size): simulate(layout, size, args.tensors)
        for layout in LAYOUTS
        for size in args.ranks
    }
    header = [
        *("layout", "ranks", "plan, s", "merge and root, s", "root, KB", "open root, ms"),
        *("store, first save, MB", "later saves, MB", "read by a rank, KB"),
        *("files a rank opens", "on half the ranks"),
    ]
    rows = [
        [
            *(layout, f"{size:,}", f"{o.plan_seconds:.3f}", f"{o.commit_seconds:.3f}"),
            *(f"{o.root_bytes / 1e3:.0f}", f"{o.open_seconds * 1e3:.1f}"),
            *(f"{o.first_save_traffic / 1e6:.1f}", f"{o.later_save_traffic / 1e6:.2f}"),
            *(f"{o.most_read_by_a_rank / 1e3:.1f}", str(o.files_same_size), str(o.files_half_size)),
        ]
        for (layout, size), o in outcomes.items()
    ]
    print_table(f"Simulation, with {args.tensors:,} large tensors on each rank", header, rows)
    if args.json:
        listed = [{"layout": name, "ranks": n, **asdict(o)} for (name, n), o in outcomes.items()]
        args.json.write_text(json.dumps(listed, indent=1))


if __name__ == "__main__":
    main()
