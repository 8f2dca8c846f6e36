"""Copies one local checkpoint to the run's folder, on all ranks together. The root goes last.

A copy keeps its save id, so an attempt cannot tell its own shards from those of an earlier attempt
that has committed after all. It therefore deletes nothing when it fails: the ``Keeper`` does.
"""

from __future__ import annotations

import dataclasses
import errno
import io
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from ckptfast.errors import CheckpointError, CorruptCheckpointError, StorageError
from ckptfast.format.container import Container, Role, encode_header, encode_manifest
from ckptfast.format.names import ROOT_NAME, step_name
from ckptfast.format.schema import Base, Summary
from ckptfast.format.sharded.index import RootIndex
from ckptfast.ranks.communicator import Communicator
from ckptfast.records import SaveResult
from ckptfast.runs import step_folder as folders
from ckptfast.runs.listing import needed_by_others
from ckptfast.saving.manifest import merge_bases
from ckptfast.storage import fileobj
from ckptfast.storage.base import Location
from ckptfast.training.keeper import Keeper
from ckptfast.training.tier.carrying import Carried, Carrier, Earlier
from ckptfast.training.tier.ledger import Held, path_of
from ckptfast.training.tier.placement import ROOT


class Shipment:
    """One attempt. If no node has a sound copy of some file, it sets ``held.damage``."""

    def __init__(
        self,
        held: Held,
        local: Location,
        folder: Location,
        comm: Communicator,
        timeout: float,
        check: Callable[[int, int], None],
    ) -> None:
        """``check`` is called as the copy goes on, and may raise to end it."""
        self._check = check
        self._held, self._local, self._folder = held, local, folder
        self._comm, self._timeout = comm, timeout
        self._place = folder / step_name(held.commit.step)
        self._save_id = bytes.fromhex(held.save_id)
        self._began = time.perf_counter()
        self._claim = ExitStack()
        # The rest is rank 0's.
        self._root: Container | None = None
        self._carried: dict[int, Carried] = {}
        self._damage = "no node has one of its files"
        self.summary: Summary | None = None
        """Of the copy, once it is committed."""

    def run(self, keeper: Keeper, earlier: Earlier | None) -> SaveResult | None:
        """``earlier`` counts on rank 0 only."""
        comm, held = self._comm, self._held
        with self._claim:
            verdict = comm.exchange(self._read_root(), lambda all: self._open(all, keeper, earlier))
            if "earlier" in verdict:
                verdict = self._carry(*verdict["earlier"])
        if "damage" in verdict:
            held.damage = verdict["damage"]
            return None
        raw_bytes, stored_bytes, written_bytes = verdict["sizes"]
        seconds = time.perf_counter() - self._began
        return SaveResult(
            path=str(self._place),
            raw_bytes=raw_bytes,
            stored_bytes=stored_bytes,
            written_bytes=written_bytes,
            seconds=seconds + (held.result.seconds if held.result else 0),
            timings={**(held.result.timings if held.result else {}), "copy": seconds},
            finite=held.commit.finite,
            step=held.commit.step,
        )

    def _read_root(self) -> list[str] | None:
        """Its bytes in hex, or else nothing and why."""
        held = self._held
        if not held.save_id or ROOT not in held.duties:
            return None
        try:
            place = self._local / path_of(held.commit.step, held.save_id, ROOT)
            with closing(place.open()) as file:
                data = file.read(0, file.size)
            root = self._parse(data, str(place))
            for name in root.section_names():
                root.section(name)
        except (CorruptCheckpointError, StorageError) as error:
            if not self._is_damage(error):
                raise
            return ["", str(error)]
        return [data.hex() if root.save_id == self._save_id else "", "its root was replaced"]

    def _parse(self, data: bytes, name: str) -> Container:
        handle = fileobj.reader(io.BytesIO(data), self._timeout)
        handle.name = name
        return Container(handle)

    def _is_damage(self, error: CheckpointError) -> bool:
        """Whether the fault is the local copy's, and not the destination's."""
        is_lost = getattr(error, "errno", None) in (errno.EIO, errno.ENOENT)
        # The destination's path may end with the local one, as /mnt/ckpt does with /ckpt.
        is_local = re.search(rf"(?<!\S){re.escape(str(self._local))}/", str(error)) is not None
        return isinstance(error, CorruptCheckpointError) or (is_lost and is_local)

    def _open(self, roots: list[Any], keeper: Keeper, earlier: Earlier | None) -> dict[str, Any]:
        held, place = self._held, self._place
        keeper.take()
        saves: set[str] = set()
        if held.save_id:
            sound = next((data for data, _ in filter(None, roots) if data), None)
            if sound is None:
                return {"damage": next((why for _, why in filter(None, roots)), self._damage)}
            self._root = self._parse(bytes.fromhex(sound), str(place / ROOT_NAME))
            saves = {held.save_id, *(base.save_id for base in self._root.summary.bases)}
        keeper.begin(held.commit.step, saves)
        if held.save_id:
            claim = folders.claimed(place, self._timeout, lambda: needed_by_others(place))
            self._claim.enter_context(claim)
            if self._comm.size > 1:
                self._claim.enter_context(folders.announced(place, self._save_id))
        return {"earlier": earlier or [None, []]}

    def _carry(self, step: int | None, bases: list[Any]) -> dict[str, Any]:
        """Each turn asks the next holder for the units that are still missing."""
        comm, held = self._comm, self._held
        if comm.rank and held.save_id:
            folders.check_shared(self._place, self._save_id, comm.rank, self._timeout)
        earlier = None if step is None else Earlier(step, tuple(Base(*base) for base in bases))
        duties = {
            unit: turn for unit, turn in held.duties.items() if (unit == ROOT) != bool(held.save_id)
        }
        verdict: dict[str, Any] = {"turn": 0, "missing": None}
        with comm.metered(self._check, "Copying", 0, self._timeout) as meter:
            carrier = Carrier(
                lambda p: (self._local / p).open(), self._folder, held, earlier, meter
            )
            while "turn" in verdict:
                now, missing = verdict["turn"], verdict["missing"]
                units = [unit for unit in duties if missing is None or unit in missing]
                done = [[u, self._bring(carrier, u)] for u in units if duties[u] == now]
                later = min((duties[u] for u in units if duties[u] > now), default=None)
                verdict = comm.exchange([done, later], self._decide)
        return verdict

    def _bring(self, carrier: Carrier, unit: int) -> Carried | str:
        try:
            return carrier.bring(unit)
        except (CorruptCheckpointError, StorageError) as error:
            if not self._is_damage(error):
                raise
            return str(error)

    def _decide(self, values: list[Any]) -> dict[str, Any]:
        for unit, outcome in (each for done, _ in values for each in done):
            if isinstance(outcome, str):
                self._damage = outcome
            else:
                self._carried[unit] = Carried(*outcome)
        root = self._root
        units = [ROOT] if root is None else range(root.summary.world_size)
        if missing := [unit for unit in units if unit not in self._carried]:
            turn = min((later for _, later in values if later is not None), default=None)
            return {"damage": self._damage} if turn is None else {"turn": turn, "missing": missing}
        if root is not None:
            return self._publish(root, [self._carried[rank] for rank in units])
        with closing(self._place.open()) as file:
            return self._done(Container(file).summary, file.size, file.size)

    def _publish(self, root: Container, shards: list[Carried]) -> dict[str, Any]:
        place = self._place
        with root.parsing():
            index = RootIndex(root)
            for rank, shard in enumerate(shards):
                if index.shard(rank) != (shard.size, bytes.fromhex(shard.digest)):
                    return {"damage": f"the shard of rank {rank} is not the one that was saved"}
        folders.check_shards(place, self._save_id, [shard.size for shard in shards])
        bases = merge_bases([shard.lenders for shard in shards])
        summary = dataclasses.replace(root.summary, bases=bases)
        header = encode_header(Role.ROOT, self._save_id)
        sections = {name: root.section(name) for name in reversed(root.section_names())}
        data = header + encode_manifest(header, len(header), summary, sections)[0]
        (place / ROOT_NAME).publish(data)
        folders.sweep_replaced(place, self._save_id, summary, lambda: needed_by_others(place))
        self._claim.close()
        written = len(data) + sum(shard.written for shard in shards)
        return self._done(summary, len(data) + summary.shard_bytes, written)

    def _done(self, summary: Summary, own_bytes: int, written: int) -> dict[str, Any]:
        self.summary = summary
        return {"sizes": [summary.raw_bytes, own_bytes + summary.base_bytes, written]}
