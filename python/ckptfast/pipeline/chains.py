"""Reads chunks that lie in earlier files, or that are deltas from earlier chunks."""

from __future__ import annotations

import dataclasses
from itertools import pairwise

import numpy as np

from ckptfast.errors import problem_of
from ckptfast.format.bases import Bases, Chains, Indices, Records
from ckptfast.format.schema import CHUNK_SIZE, DELTA_CODEC, ChunkTable
from ckptfast.pipeline.reader import Damage, Delivery, FileReads
from ckptfast.pipeline.transfer import HOST, RECIPE, TARGET

_WINDOW = 48 << 20
"""About how many bytes of deltas are in memory at a time."""


def ranges(starts: Indices, counts: Indices) -> Indices:
    """``arange(start, start + count)`` for each pair, joined."""
    ends = np.cumsum(counts)
    shifts: Indices = np.repeat(starts - ends + counts, counts)
    return np.arange(len(shifts)) + shifts


def by_chunk(targets: Records) -> tuple[Records, Indices]:
    """Targets cut so that each lies within one chunk, with the position that each came from."""
    skips, sizes = targets["skip"].astype(np.intp), targets["size"].astype(np.intp)
    counts = np.where(sizes, -(-(skips + sizes) // CHUNK_SIZE), 0)
    origins = np.repeat(np.arange(len(targets)), counts)
    nth, pieces = ranges(np.zeros_like(counts), counts), targets[origins]
    start = np.maximum(nth * CHUNK_SIZE - skips[origins], 0)
    stop = np.minimum((nth + 1) * CHUNK_SIZE - skips[origins], sizes[origins])
    pieces["address"] += np.where(pieces["address"], start, 0).astype(np.uint64)
    pieces["size"] = stop - start
    pieces["row"] += nth.astype(np.uint64)
    pieces["skip"][nth > 0] = 0
    return pieces, origins


@dataclasses.dataclass
class Fetched:
    """Stored chunks in memory, with their checksums checked."""

    patches: ChunkTable
    """Their rows, with addresses for offsets."""
    memory: object
    damage: Damage
    """Tagged by position in ``patches``."""


def fetch(bases: Bases, rows: ChunkTable, delivery: Delivery) -> Fetched:
    """Bring stored chunks to memory. That counts as progress, but not towards the total."""
    sizes = rows["stored_size"].astype(np.uint64)
    memory = np.empty(int(sizes.sum()), np.uint8)
    patches = rows.copy()
    patches["offset"] = np.uint64(memory.ctypes.data) + np.cumsum(sizes) - sizes
    files = []
    for number in np.unique(rows["file"]).tolist():
        inside = np.flatnonzero(rows["file"] == number)
        targets, recipes = np.zeros(len(inside), TARGET), np.zeros(len(inside), RECIPE)
        targets["address"], targets["size"] = patches["offset"][inside], sizes[inside]
        targets["row"], targets["device"], recipes["as_stored"] = range(len(inside)), HOST, True
        stored = rows[inside]
        stored["raw_size"] = stored["stored_size"]  # Nothing is decoded, so many share one read.
        files.append(FileReads(bases.file(number), stored, targets, inside.tolist(), recipes))
    quietly = Delivery({}, delivery.meter.uncounted(), [memory], delivery.past_cache)
    return Fetched(patches, memory, quietly.run(files))


def deliver(
    bases: Bases,
    pieces: Records,
    chains: Chains,
    delivery: Delivery,
    fetched: Fetched | None = None,
) -> Damage:
    """Fill targets of one chunk each from their chains. Damage is tagged by position.

    ``fetched`` has all the chunks of the chains. Without it they are read as they are needed.
    """
    damage = [(at, problem_of(error)) for at, error in chains.failed.items()]
    rows, owners = chains.chunks["chunk"], chains.owners
    if fetched is not None:
        return damage + _patch(
            bases, pieces, owners, rows, np.ones(len(rows), bool), fetched, delivery
        )
    is_delta = rows["codec"] == DELTA_CODEC
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    before = np.cumsum(np.append(0, rows["stored_size"] * is_delta), dtype=np.int64)[firsts]
    cuts = firsts[np.flatnonzero(np.diff(before // _WINDOW, prepend=-1))].tolist()
    for start, stop in pairwise([*cuts, len(rows)]):
        some, patched = rows[start:stop], is_delta[start:stop]
        deltas = fetch(bases, some[patched], delivery)
        damage += _patch(bases, pieces, owners[start:stop], some, patched, deltas, delivery)
    return damage


def _patch(
    bases: Bases,
    pieces: Records,
    owners: Indices,
    rows: ChunkTable,
    patched: np.typing.NDArray[np.bool_],
    fetched: Fetched,
    delivery: Delivery,
) -> Damage:
    """``patched`` tells the rows that were fetched. Of the others, each begins a chain."""
    damage = [(int(owners[patched][at]), problem) for at, problem in fetched.damage]
    whose, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
    recipes = np.zeros(len(whose), RECIPE)
    recipes["first_patch"] = (np.cumsum(patched) - patched)[firsts]
    recipes["patches"] = counts - ~patched[firsts]
    sources = np.where(patched[firsts], -1, rows["file"][firsts].astype(np.intp))
    intact = ~np.isin(whose, [at for at, _ in damage])
    files = []
    for number in np.unique(sources[intact]).tolist():
        inside = (sources == number) & intact
        targets, heads = pieces[whose[inside]], rows[firsts[inside]]
        targets["row"] = range(len(targets))
        if number < 0:
            heads["offset"] = 0
        tags, file = whose[inside].tolist(), bases.file(max(number, 0))
        files.append(FileReads(file, heads, targets, tags, recipes[inside], number < 0))
    holding = dataclasses.replace(delivery, in_use=[delivery.in_use, fetched.memory])
    return damage + holding.run(files, fetched.patches)
