"""The stored chunks that one incremental save may build on, as storage has them now."""

from __future__ import annotations

import errno
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from ckptfast.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError, logger
from ckptfast.format.bases import LINKED_CHUNK, Bases, Indices, Records
from ckptfast.format.container import Container, damaged
from ckptfast.format.names import shard_name, step_name
from ckptfast.format.schema import DELTA_CODEC, Summary
from ckptfast.pipeline.reader import ReadQueue
from ckptfast.pipeline.transfer import HOST
from ckptfast.reading.handles import OpenFiles
from ckptfast.runs.references import open_base
from ckptfast.runtime.progress import Meter
from ckptfast.saving.incremental.restore_work import Mask, RestoreWork
from ckptfast.saving.incremental.state import LastShard
from ckptfast.storage.base import Location, ReadHandle

MOST_FILES = 32
"""The bases of one shard, beyond those that its longest chain takes."""
_LEAST_DEAD_BYTES = 4 << 20


class Foundation:
    """``rows`` has, for each chunk of the new save, its row in the last shard or -1.

    The arrays here have an item for each of those chunks.
    """

    def __init__(
        self, last: LastShard | None, rows: Indices, complain: Callable[[str], None]
    ) -> None:
        self.usable: Mask = np.zeros(len(rows), bool)
        self.chunks: Records = np.zeros(len(rows), LINKED_CHUNK)
        """As the last shard has them."""
        self._last, self._rows, self._complain = last, rows, complain
        self._files = OpenFiles()
        self._lenders: dict[bytes, int | None] = {}
        # The stored chunks of all chains: whose they are, and their rows.
        self._owners, self._stored = np.zeros(0, np.intp), self.chunks["chunk"][:0]
        if last is not None and (rows >= 0).any():
            self._guarded(lambda: self._survey(last))
        self.depths = np.bincount(self._owners, minlength=len(rows))
        is_delta = self._stored["codec"] == DELTA_CODEC
        self.whole_bytes, self.delta_bytes = (
            np.bincount(self._owners, self._stored["stored_size"] * kind, len(rows))
            for kind in (~is_delta, is_delta)
        )
        self.work = RestoreWork(self._owners, self._stored, len(rows))

    def close(self) -> None:
        self._files.close()

    def _guarded(self, use: Callable[[], object]) -> bool:
        """Whether ``use`` succeeded. If not, the earlier files cannot be built on."""
        try:
            use()
            return True
        except CheckpointNotFoundError as error:
            logger.info("Saving in full, since the last checkpoint is gone: %s", error)
        except (CorruptCheckpointError, StorageError) as error:
            if isinstance(error, StorageError) and error.errno == errno.ETIMEDOUT:
                raise
            self._complain(f"Saving in full, since the last checkpoint cannot be read: {error}")
        self.usable[:] = False
        return False

    def confirm(self) -> None:
        """Look whether the last shard has moved. The files stay open, so ``read`` works anyway."""
        if (last := self._last) is not None and self.usable.any() and not self.is_remote:
            self._guarded(
                lambda: (last.folder / shard_name(last.save_id, last.rank)).open().close()
            )

    def _survey(self, last: LastShard) -> None:
        if last.folder.is_link():  # Pruning would remove the link, whatever lay behind it.
            return
        place = last.folder / shard_name(last.save_id, last.rank)
        shard = Container(self._files.add(place.open(), place.open))
        if shard.digest != last.digest:
            raise damaged(shard.name, "it is not the shard that was written there")
        self._lenders[last.save_id] = None
        self._bases = bases = Bases(shard, lambda save_id: self._open(last, save_id))
        known = np.flatnonzero(self._rows >= 0)
        chains = bases.chains(self._rows[known])
        self._owners, self._stored = known[chains.owners], chains.chunks["chunk"]
        self.chunks[known] = bases.chunks()[self._rows[known]]
        self.usable[self._owners] = True
        for error in set(chains.failed.values()):
            self._lost(str(error))

    def _open(self, last: LastShard, save_id: bytes) -> ReadHandle:
        def reopen() -> ReadHandle:
            summary = Summary(bases=last.bases)
            self._lenders[save_id], handle = open_base(last.folder, summary, save_id, last.rank)
            return handle

        handle = self._files.add(reopen(), reopen)
        lender = self._lenders[save_id]
        if lender is not None and (last.folder.parent / step_name(lender)).is_link():
            raise damaged(handle.name, "its folder has become a symbolic link")
        return handle

    def _lost(self, cause: str) -> None:
        self._complain(
            f"Earlier checkpoints of this run are damaged. The save that found this stores the "
            f"affected tensors afresh. {cause}"
        )

    def read(
        self, chosen: Indices, addresses: npt.NDArray[np.uint64], owners: object, meter: Meter
    ) -> list[int]:
        """Decode chunks into the memory of ``owners``, or only check those whose address is 0.

        Those that cannot be read become unusable, and are returned.
        """
        failed: list[int] = []

        def run() -> None:
            shard = self._bases.shard
            reads = ReadQueue({shard: self._bases}, past_cache=not addresses.any())
            reads.in_use.append(owners)
            sizes, rows = self.chunks["chunk"]["raw_size"][chosen], self._rows[chosen]
            columns = (column.tolist() for column in (chosen, addresses, sizes, rows))
            for tag, address, size, row in zip(*columns, strict=True):
                reads.add(shard, (address, size, row, 0, HOST), size, tag)
            if damage := reads.run({}, meter.uncounted()):
                failed.extend(tag for tag, _ in damage)
                self.usable[failed] = False
                self._lost(f"{damage[0][1]}.")

        return failed if not len(chosen) or self._guarded(run) else chosen.tolist()

    @property
    def is_remote(self) -> bool:
        return bool(self.usable.any() and getattr(self._bases.shard.source, "remote", False))

    def to_retire(self, longest_chain: int) -> Mask:
        """The chunks to store again, to bound the files and the dead bytes that a shard needs."""
        retired: Mask = np.zeros(len(self.usable), bool)
        if not self.usable.any():
            return retired
        files, sizes = self._stored["file"].astype(np.intp), self._bases.table["size"]
        while True:
            needed = self.usable[self._owners] & ~retired[self._owners]
            live = np.bincount(files, self._stored["stored_size"] * needed, len(sizes))
            cost = np.bincount(files, self._stored["raw_size"] * needed, len(sizes))
            dead = np.where(live > 0, sizes - live, 0)
            if np.count_nonzero(live) > MOST_FILES + longest_chain - 1:
                worst = np.argmin(np.where(live > 0, cost, np.inf))
            elif dead.sum() > max(self.whole_bytes.sum(), _LEAST_DEAD_BYTES):
                worst = np.argmax(dead / np.maximum(cost, 1))
            else:
                return retired
            retired[self._owners[files == worst]] = True

    def files_under(self, chosen: Mask) -> Indices:
        """The numbers, in the last shard, of the files that these chunks need."""
        return np.unique(self._stored["file"][chosen[self._owners]]).astype(np.intp)

    def describe(self, numbers: Indices) -> Records:
        table: Records = self._bases.table[numbers]
        return table

    def bring(self, save_id: bytes, folder: Location, step: int) -> int | None:
        """Link a base into the new checkpoint's folder. Otherwise, the step to borrow it from."""
        last, lender = self._last, self._lenders[save_id]
        assert last is not None
        name = shard_name(save_id, last.rank)
        if lender is None and (last.step == step or (folder / name).hard_link(last.folder / name)):
            return None
        return last.step if lender is None else lender
