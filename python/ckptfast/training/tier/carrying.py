"""Brings one unit to another folder: from a node to the run's folder, or to another node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from ckptfast.errors import CheckpointNotFoundError, CorruptCheckpointError, logger
from ckptfast.format.bases import Bases
from ckptfast.format.container import Container, damaged
from ckptfast.format.names import shard_name, step_name
from ckptfast.format.schema import Base, Summary
from ckptfast.ranks.communicator import Communicator
from ckptfast.reading.copying import check_stored, copy_container
from ckptfast.runs.references import open_base
from ckptfast.runtime.progress import Meter
from ckptfast.saving.incremental.increment import REREAD_LEAST, REREAD_MOST_REMOTE, REREAD_SHARE
from ckptfast.storage.base import Location, ReadHandle
from ckptfast.storage.failures import WRITE_FAILURES
from ckptfast.training.tier.ledger import Held, path_of
from ckptfast.training.tier.nodes import Nodes
from ckptfast.training.tier.placement import ROOT, Pull


class Earlier(NamedTuple):
    """A checkpoint at the destination, which may have some of the bases."""

    step: int
    bases: tuple[Base, ...] = ()


class Carried(NamedTuple):
    size: int
    digest: str
    lenders: list[tuple[str, int | None]]
    written: int
    """The bytes that were copied, which include those of the bases that were not there."""


@dataclass(frozen=True)
class Carrier:
    """``open_file`` takes a path within the source's folder. Damage there is raised as such."""

    open_file: Callable[[str], ReadHandle]
    folder: Location
    held: Held
    earlier: Earlier | None
    meter: Meter

    def bring(self, unit: int) -> Carried:
        step, save_id = self.held.commit.step, self.held.save_id
        with closing(self._open(path_of(step, save_id, unit))) as source:
            file = Container(source)
            if file.summary.sequence != self.held.sequence:
                raise damaged(source.name, "it is not the file that was saved under this name")
            bases = Bases(file).table[1:].tolist() if unit != ROOT else []
            total, written, lenders = sum(size for _, size, _ in bases), source.size, []
            for base_id, size, digest in bases:  # First, so that a shard is never without them.
                found = self._find(base_id, unit, digest, total)
                if not found:
                    path = path_of(step, base_id.hex(), unit)
                    with closing(self._open(path)) as base:
                        copy_container(base, self._place(path), self.meter, digest)
                    written += size
                lenders.append((base_id.hex(), found[0] if found else None))
            target = self._place(path_of(step, save_id, unit))
            copy_container(source, target, self.meter, file.digest)
            return Carried(source.size, file.digest.hex(), lenders, written)

    def _place(self, path: str) -> Location:
        return functools.reduce(lambda place, name: place / name, path.split("/"), self.folder)

    def _open(self, path: str) -> ReadHandle:
        try:
            return self.open_file(path)
        except CheckpointNotFoundError:
            raise damaged(path, "it is missing from the local folder") from None

    def _find(self, save_id: bytes, rank: int, digest: bytes, total: int) -> list[int | None]:
        """Link a base that the destination has, or give its lender. Empty if it must be copied."""
        earlier, step = self.earlier, self.held.commit.step
        if earlier is None or earlier.step > step:
            return []
        there, name = self.folder / step_name(earlier.step), shard_name(save_id, rank)
        try:
            lender, handle = open_base(there, Summary(bases=earlier.bases), save_id, rank)
        except CorruptCheckpointError:
            return []  # It is of a save that was skipped.
        with closing(handle):
            if not self._is_sound(handle, digest, total):
                return []
        owner = earlier.step if lender is None else lender
        if (self.folder / step_name(owner)).is_link():
            return []  # Pruning would remove the link, whatever lay behind it.
        if owner == step:
            return [None]
        if lender is None and (self.folder / step_name(step) / name).hard_link(there / name):
            return [None]
        return [owner]

    def _is_sound(self, base: ReadHandle, digest: bytes, total: int) -> bool:
        """Each copy rereads another slice, so that rot is found while it can still be replaced."""
        slices = max(min(total // REREAD_LEAST, REREAD_SHARE), total // REREAD_MOST_REMOTE, 1)
        width = base.size // slices + 1
        # Sequence numbers may come in strides, so they are scattered by the golden ratio.
        start = int(self.held.sequence * 0.6180339887 % 1 * slices) * width
        try:
            if Container(base).digest != digest:
                raise damaged(base.name, "it is not the file that was copied there")
            check_stored(base, start, start + width, self.meter)
        except CorruptCheckpointError as error:
            logger.warning("Copying a file again, which earlier checkpoints also need: %s", error)
            return False
        return True


def fetch_copies(
    wanted: Sequence[tuple[Held, Sequence[Pull]]],
    earlier: Earlier | None,
    folder: Location,
    nodes: Nodes,
    comm: Communicator,
    timeout: float,
) -> str | None:
    """On all ranks: fetch units from other nodes. Returns why that failed, if it did on any."""
    peers, failure = nodes.peers, None
    assert peers is not None
    with peers.serving(folder), comm.metered(None, "Copying", 0, timeout) as meter:
        for held, pulls in wanted:
            for unit, source, turn in pulls:
                try:
                    open_file = functools.partial(peers.open, source)
                    Carrier(open_file, folder, held, earlier, meter).bring(unit)
                    held.duties[unit] = turn
                except (*WRITE_FAILURES, CorruptCheckpointError) as error:
                    failure = failure or f"On rank {comm.rank}: {error}"
        cause: str | None = comm.exchange(failure, lambda all: next(filter(None, all), None))
    return cause
