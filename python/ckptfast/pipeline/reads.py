"""Collects reads from many files, so that they can be run together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ckptfast.errors import CorruptCheckpointError, problem_of
from ckptfast.format.bases import Bases, Records, is_incremental
from ckptfast.format.container import Container
from ckptfast.format.schema import CHUNK_SIZE
from ckptfast.pipeline import chains
from ckptfast.pipeline.reader import Damage, Delivery, FileReads
from ckptfast.pipeline.transfer import TARGET
from ckptfast.runtime.progress import Meter

Target = tuple[int, int, int, int, int]
"""Address (0 to check only), size, first row, bytes to skip in that row, and device."""


class Reads:
    """Reads that are waiting to be run. Each carries a tag, by which its damage is reported.

    ``bases`` gives the files that an incremental shard needs.
    """

    is_rehearsal = False
    """Whether ``run`` leaves the targets as they are."""

    def __init__(self, bases: Mapping[Container, Bases], past_cache: bool = False) -> None:
        self._bases, self._past_cache = bases, past_cache
        self._files: dict[Container, tuple[list[Target], list[int], list[int]]] = {}
        self.in_use: list[object] = []
        """The owners of the targets' memory."""
        self.scratch = range(0)
        """Addresses of targets that are only a buffer on the way to somewhere else."""

    def add(self, container: Container, target: Target, held: int, tag: int) -> None:
        """``held`` is how many bytes the chunks that the target touches must decode to."""
        lists = self._files.get(container)
        if lists is None:
            lists = self._files[container] = [], [], []
        lists[0].append(target)
        lists[1].append(held)
        lists[2].append(tag)

    def run(self, streams: Mapping[int, int], meter: Meter) -> Damage:
        """Fill the targets and forget them."""
        damage: Damage = []
        files = []
        for container in list(self._files):
            targets, held, tags = self._files.pop(container)
            records = np.array(targets, TARGET)
            for index, error in _read_tables(container, records["row"], held):
                damage.append((tags[index], problem_of(error)))
                records["size"][index] = 0
            files.append(FileReads(container, container.table, records, tags))
        # An assignment to a target's ``.data``, by a progress function say, would free its storage.
        owners = [o.untyped_storage() if hasattr(o, "untyped_storage") else o for o in self.in_use]
        delivery = Delivery(streams, meter, owners, self._past_cache)
        damage += delivery.run([reads for reads in files if self._is_plain(reads.file)])
        for reads in files:
            if not self._is_plain(reads.file):
                pieces, origins = chains.by_chunk(reads.targets)
                piece_tags = np.take(reads.tags, origins)
                try:
                    found = self._follow(reads.file, pieces, piece_tags, delivery)
                    damage += [(int(piece_tags[at]), problem) for at, problem in found]
                except CorruptCheckpointError as error:
                    damage += [(tag, problem_of(error)) for tag in reads.tags]
        self.in_use = []
        return damage

    def _is_plain(self, file: Container) -> bool:
        """Whether its chunks can be read as they stand."""
        return not is_incremental(file)

    def _follow(self, file: Container, pieces: Records, tags: Any, delivery: Delivery) -> Damage:
        """Fill targets of one chunk each. Damage is tagged by position."""
        bases = self._bases[file]
        return chains.deliver(bases, pieces, bases.chains(pieces["row"].astype(np.intp)), delivery)


def _read_tables(
    container: Container, rows: np.ndarray[Any, Any], held: list[int]
) -> Iterator[tuple[int, CorruptCheckpointError]]:
    """Read the rows that the targets need, and yield the targets whose rows are damaged."""
    starts, sizes = rows.astype(np.int64), np.array(held, np.int64)
    stops = starts + -(-sizes // CHUNK_SIZE)
    breaks = [0, *(np.flatnonzero(starts[1:] != stops[:-1]) + 1).tolist(), len(rows)]
    groups = list(pairwise(breaks))
    while groups:
        first, last = groups.pop()
        try:
            container.check_sizes(int(starts[first]), sizes[first:last])
        except CorruptCheckpointError as error:
            if last - first == 1:
                yield first, error
            else:
                groups += [(first, (first + last) // 2), ((first + last) // 2, last)]
