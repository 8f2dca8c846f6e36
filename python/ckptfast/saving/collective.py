"""The folder layout: each rank writes a shard, and rank 0 a root that binds them.

An incremental save by a lone process is the same, with one shard.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

import numpy as np

from ckptfast.errors import StateMismatchError
from ckptfast.format import walk
from ckptfast.format.bases import Hashes, Indices, Records
from ckptfast.format.container import Role, digest, encode_header, encode_manifest
from ckptfast.format.names import shard_name
from ckptfast.format.nodes import Node
from ckptfast.format.schema import CHUNK_SIZE, Summary
from ckptfast.format.sharded import merge
from ckptfast.format.sharded.index import EXTENT
from ckptfast.pipeline.hashing import hash_table
from ckptfast.pipeline.snapshot import Excess
from ckptfast.pipeline.table import Mask, TensorTable
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.ranks.communicator import union_of
from ckptfast.ranks.group_state import GroupState
from ckptfast.records import key_name
from ckptfast.runtime.progress import Meter
from ckptfast.saving import lockstep, rounds
from ckptfast.saving.commit import CollectiveCommit, NodeCommit
from ckptfast.saving.incremental.increment import EVERYTHING, Increment
from ckptfast.saving.layout import SaveLayout, Writing
from ckptfast.saving.manifest import Report, merge_bases, root_sections, shard_sections
from ckptfast.saving.request import Destination, SaveRequest
from ckptfast.saving.shards import TRUSTED_KINDS, LocalShards, RankPlan
from ckptfast.storage.base import Location
from ckptfast.tree.flatten import Flat
from ckptfast.tree.stages import check_ranks


class FolderLayout(SaveLayout):
    """Every rank of the group has one, and they call its methods together."""

    def __init__(self, request: SaveRequest, background: bool) -> None:
        self._options, self._identity = request.options, request.identity
        self._background = background
        self._increment: Increment | None = None
        self._has_planned_early = self._has_shared_changes = False
        self._diverged_slots: set[int] = set()
        self._compares_first = False
        """Whether this rank must know which replicas differ before it writes any."""
        self._hashes: dict[int, str] | None = None  # Of its replicas by id, if it has had to.
        super().__init__(request)
        self._checks_lockstep = self._identity.step is None and self._comm.size > 1
        self._collectives = lockstep.count_collectives(self._operation.group)

    def move_to(self, destination: Destination) -> None:
        """Open the communicator and the commit for ``destination``."""
        super().move_to(destination)
        with self._operation.failing_together("save"):
            if not isinstance(target := destination.target, Location):
                raise ValueError(
                    "A collective save writes a folder, so it needs a path, not a file object."
                )
        self._target = target
        self._diverged: set[int] | None = None  # The ids of the tensors whose replicas differ.
        self._path = "each node's local folder" if destination.is_local else str(target)
        self._comm = self._operation.communicator("save", f"{self._path} {self._identity.step}")
        kind = NodeCommit if destination.is_local else CollectiveCommit
        self._commit = kind(target, self._comm, self._operation.timeout)
        if self._increment is not None:
            self._increment.move_to(target)

    def plan(self, flat: Flat, shards: LocalShards, table: TensorTable) -> None:
        """Work out which rows this rank may need, and start an incremental save if asked to."""
        super().plan(flat, shards, table)
        self._needed: Mask = np.ones(len(table), bool)
        """The rows that this rank may have to read."""
        if self._options.replicas == "trust" and self._background:
            store, compare = shards.chunk_plan(self._plan_early().own, "trust")
            self._needed = store | compare
            self._needed[table.first_rows[self._step_pieces]] = True
        state, step = self._request.incremental, self._identity.step
        if state is not None and step is not None:
            sequence = self._identity.sequence or 0
            self._increment = Increment(
                state, self._operation, shards, table, self._target, step, sequence
            )

    @functools.cached_property
    def _step_pieces(self) -> list[int]:
        """The pieces that are optimizers' step counts, if this save compares them."""
        return lockstep.step_pieces(self._shards) if self._checks_lockstep else []

    def rows_to_copy(self, table: TensorTable, deferred: Mask) -> Mask:
        """Return the rows that this rank may need, less those that an earlier save has stored."""
        # After a failed destination, the other ranks may be past the round that shares changes.
        if self._increment is None or self._has_shared_changes:
            return self._needed
        meter, share = self._heartbeats(), self._share_changes if self._comm.size > 1 else None
        with self.timed("hash"):
            left_out = self._increment.leave_out(table, self._needed, deferred, meter, share)
        return self._needed & ~left_out

    def leave_out_replicas(self, table: TensorTable, wanted: Mask, fits: bool) -> Mask:
        """Compare replicas now if memory is short, or if that spares GPUs much of their copying.

        This rank then waits for the others, which do their part on the thread that writes.
        """
        if self._comm.size == 1 or (fits and not self._has_replicas_on_gpus(table, wanted)):
            return wanted
        self._compares_first = True
        with self._operation.running(self._comm), self.timed("compare"):
            needed = self._rows_to_store(self._ask_to_compare(table).own, table)
        needed[table.first_rows[self._step_pieces]] = True
        return wanted & needed

    def _has_replicas_on_gpus(self, table: TensorTable, wanted: Mask) -> bool:
        """Return whether many ``wanted`` rows are hashed on GPUs, and may be other ranks'."""
        if not (rows := wanted & table.rows["hashed"]).any():
            return False
        if known := rounds.cached_plan(self._comm, self._shards.description):
            rows &= ~self._shards.chunk_plan(known.own, self._options.replicas).store
        return 8 * table.nbytes(rows) > table.nbytes(wanted)

    def _rows_to_store(self, plan: RankPlan, table: TensorTable) -> Mask:
        """Return this rank's share of each tensor, and all of each one that is known to differ."""
        store = self._shards.chunk_plan(plan, self._options.replicas).store.copy()
        if self._diverged:
            store |= np.isin(self._shards.tensor_ids, list(self._diverged))[table.rows["piece"]]
        return store

    def _exchange(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Gather ``value`` on rank 0 and return its decision. All must make the same save."""
        terms = {
            "the path": self._path,
            "the step": self._identity.step,
            "replicas=": self._options.replicas,
            "incremental=": self._request.incremental is not None,
        }
        return rounds.exchange(self._comm, terms, value, decide)

    def _plan_early(self) -> rounds.AgreedPlan:
        """With ``replicas="trust"``, a rank must know its share before it takes a snapshot."""
        self._has_planned_early = True
        known = rounds.cached_plan(self._comm, self._shards.description)
        return self._reuse_or_plan(known, self._exchange(known and known.token, rounds.plan_holds))

    def _reuse_or_plan(self, known: rounds.AgreedPlan | None, holds: bool) -> rounds.AgreedPlan:
        """Return the ``known`` plan if it ``holds`` on every rank, or else agree on a new one."""
        if known is not None and holds:
            return known
        return rounds.agree_on_plan(self._comm, self._shards.description)

    def _share_changes(self, changes: int) -> int:
        """Return the union over all ranks of the bits that say which tensors have changed."""
        self._has_shared_changes = True
        return int(self._exchange(hex(changes), union_of), 16)

    def _agree(self, table: TensorTable) -> rounds.AgreedPlan:
        """Agree between the ranks on the path, the save id and the plan, and claim the folder."""
        comm, description = self._comm, self._shards.description
        # A rank that takes no snapshot still has its part in the rounds before those of the others.
        if self._options.replicas == "trust" and not self._has_planned_early:
            self._plan_early()
        if self._increment is not None and comm.size > 1 and not self._has_shared_changes:
            self._share_changes(EVERYTHING)
        if self._compares_first and self._diverged is None:
            self._ask_to_compare(table)
        counters = None
        if self._checks_lockstep:
            steps = lockstep.optimizer_steps(self._shards.entries, table, self._step_pieces)
            counters = lockstep.Counters(
                description.digest, self._collectives, steps, self._background
            )
        self._destination.prepare_node()
        save_id, agreed = self._meet(table, counters)
        return agreed if save_id else self._meet(table, counters)[1]

    def _ask_to_compare(self, table: TensorTable) -> rounds.AgreedPlan:
        """Have all ranks agree on the plan and compare their replicas, and claim nothing yet."""
        return self._meet(table, None, to_compare=True)[1]

    def _meet(
        self, table: TensorTable, counters: lockstep.Counters | None, to_compare: bool = False
    ) -> tuple[str | None, rounds.AgreedPlan]:
        """Return the save id and the plan. If any rank has come ``to_compare`` the replicas, all
        do that instead of claiming the folder, and there is no id yet."""

        def decide(values: list[Any]) -> tuple[str | None, bool]:
            tokens, all_counters, asks = zip(*values, strict=True)
            if any(asks):
                return None, rounds.plan_holds(tokens)
            if counters is not None:
                history = GroupState.of(self._operation.group).counters
                lockstep.check([lockstep.Counters(*theirs) for theirs in all_counters], history)
            self._destination.prepare()
            return self._commit.claim(self._identity.save_id).hex(), rounds.plan_holds(tokens)

        known = rounds.cached_plan(self._comm, self._shards.description)
        save_id, holds = self._exchange([known and known.token, counters, to_compare], decide)
        if save_id is not None:
            self._commit.join(bytes.fromhex(save_id))
        agreed = self._reuse_or_plan(known, holds)
        if save_id is None:
            self._diverged = self._find_diverged(agreed.own, self._hash_replicas(agreed.own, table))
        return save_id, agreed

    def _hash_replicas(self, plan: RankPlan, table: TensorTable) -> dict[int, str]:
        """Return a hash of each tensor to compare. It is kept, as a snapshot may lack the rows."""
        if self._hashes is None:
            compare = self._shards.chunk_plan(plan, self._options.replicas).compare
            if self._increment is None:
                hashes = hash_table(table[compare], self._name, self._heartbeats())
            else:
                hashes = self._increment.hash_rows(table, compare, self._heartbeats())
            self._hashes = _by_tensor(hashes, self._shards.tensor_ids[table.rows["piece"][compare]])
        return self._hashes

    def _heartbeats(self) -> Meter:
        """Return a meter for work that only the waiting ranks need to hear of."""
        return Meter(self._operation.timeout, report=lambda *_: self._comm.heartbeat())

    def write(self, table: TensorTable, excess: Excess | None) -> Writing:
        """Agree on a plan, write this rank's shard, and commit together with the other ranks."""
        with self._operation.running(self._comm):
            with self.timed("plan"):
                agreed = self._agree(table)
            own = agreed.own.assignments
            slots = [own[n].slot if n in own else -1 for n in range(len(self._shards.entries))]
            report = yield from self._write_shard(agreed.own, slots, table, excess)
            with self.timed("commit"):
                totals = self._commit.commit(report, functools.partial(self._make_root, agreed))
        self._comm.close()
        if self._increment is not None:
            self._increment.committed(self._comm.rank, self._commit.save_id, report, slots)
        return self._name, totals

    def abandon(self, error: BaseException, goes_on: bool) -> None:
        """Tell the other ranks of the failure, and delete what this save has written."""
        if self._increment is not None:
            self._increment.abandon(goes_on)
        self._commit.abandon(error)

    def _write_shard(
        self, plan: RankPlan, slots: list[int], table: TensorTable, excess: Excess | None
    ) -> Generator[None, None, Report]:
        """Write and sync this rank's share of each tensor, and all of each one that diverged."""
        comm, options, shards, increment = self._comm, self._options, self._shards, self._increment
        guard, save_id, operation = self._guard(table), self._commit.save_id, self._operation
        store = self._rows_to_store(plan, table)
        compare = shards.chunk_plan(plan, options.replicas).compare & (self._diverged is None)
        assert excess is None or not compare.any()  # No row of it can be needed later.
        place, size = self._target / shard_name(save_id, comm.rank), table.nbytes(store)
        with ExitStack() as stack:
            meter = stack.enter_context(
                comm.metered(operation.progress, "Saving", size, operation.timeout)
            )
            if increment is not None:
                with self.timed("bases"):
                    meter.total = increment.open(table, store, meter)
            self._check_room(meter.total, table)
            handle, background = place.create(size), not table.is_live
            out = stack.enter_context(
                ContainerWriter(handle, Role.SHARD, save_id, options.compression, background, meter)
            )
            shard = ShardWriter(out, shards, len(table), increment)
            meter.total = table.nbytes(store | compare)  # Hashing is progress too.
            write = functools.partial(shard.write, store)
            yield from self._write_rows(out, table, store | compare, excess, guard, write)
            if (diverged := self._diverged) is None:
                with self.timed("compare"):
                    ids = shards.tensor_ids[table.rows["piece"][compare]]
                    hashes = _by_tensor(shard.hashes[compare], ids)
                    diverged = self._diverged = self._find_diverged(plan, hashes)
            with self.timed("write"):
                if (rest := self._rows_to_store(plan, table) & ~store).any():
                    shard.write(rest, table, rest)
                guard.check()
            with self.timed("compare"):
                outline = rounds.post_outline(comm, self._outline(slots, diverged), plan.leader)
            with self.timed("sync"):
                sections, bases, base_bytes = increment.finish() if increment else ({}, [], 0)
                raw_bytes, finite = shard.raw_bytes, shard.finite
                size, checksum = out.finish(
                    self._request.summary(raw_bytes=raw_bytes, finite=finite, world_size=comm.size),
                    shard_sections(self._trees, shards.entries, slots, shard.extents) | sections,
                )
                out.commit()
        return Report(size, checksum.hex(), raw_bytes, finite, outline, bases, base_bytes)

    def _find_diverged(self, plan: RankPlan, hashes: dict[int, str]) -> set[int]:
        """Compare hashes with the other ranks, and return the ids whose replicas differ."""
        assignments, entries = plan.assignments, self._shards.entries
        topics: dict[tuple[int, str], dict[int, str]] = defaultdict(dict)
        for tensor, value in hashes.items():
            own = assignments[tensor]
            topics[own.leader, f"{own.layout}-{entries[tensor].kind}"][own.slot] = value
        slots = self._diverged_slots = rounds.find_diverged(self._comm, topics)
        diverged = {tensor for tensor, own in assignments.items() if own.slot in slots}
        for tensor in sorted(diverged) if self._options.replicas == "trust" else ():
            if entries[tensor].kind in TRUSTED_KINDS:
                raise StateMismatchError(
                    f'Cannot save to {self._target} with replicas="trust": the ranks\' copies of '
                    f"{key_name(entries[tensor].path)!r} differ. If they are pipeline "
                    'stages, give each its own keys; replicas="verify" keeps every copy.'
                )._about(self._name)
        return diverged

    def _outline(self, slots: list[int], diverged: set[int]) -> Node:
        """Return this rank's tree as rank 0 merges it into the root, with slots for tensor ids."""
        if self._operation.group is None:  # Nothing is kept by rank, so it loads as a file would.
            return walk.with_ids(self._trees, {n: s for n, s in enumerate(slots) if s >= 0})

        def node_of(tensor: int) -> Node:
            if tensor not in diverged:
                return [slots[tensor]]
            is_buffer = self._shards.entries[tensor].kind == "buffer"
            return merge.marker("buffer" if is_buffer else "diverged")

        return merge.outline(self._trees, node_of)

    def _make_root(self, agreed: rounds.AgreedPlan, reports: list[Report]) -> tuple[Summary, bytes]:
        """On rank 0: return the summary and the bytes of the root, given every rank's report."""
        comm = self._comm
        owners = {report.outline: rank for rank, report in enumerate(reports)}
        outlines = {name: rounds.fetch_outline(comm, name, r) for name, r in owners.items()}
        check_ranks(outlines.values(), self._staged)
        assert agreed.whole is not None
        summary = self._request.summary(
            raw_bytes=sum(report.raw_bytes for report in reports),
            finite=all(report.finite for report in reports),
            world_size=comm.size,
            shard_bytes=sum(report.size for report in reports),
        )
        summary = dataclasses.replace(
            summary,
            bases=merge_bases([report.bases for report in reports]),
            base_bytes=sum(report.base_bytes for report in reports),
        )
        header = encode_header(Role.ROOT, self._commit.save_id)
        sections = root_sections(agreed.whole, self._diverged_slots, reports, outlines)
        return summary, header + encode_manifest(header, len(header), summary, sections)[0]


class ShardWriter:
    """Writes rows of a table into a shard, and notes which chunks of which boxes it has stored."""

    def __init__(
        self,
        out: ContainerWriter,
        shards: LocalShards,
        rows: int,
        increment: Increment | None,
    ) -> None:
        self._out, self._shards, self._increment = out, shards, increment
        self.extents: Records = np.zeros(0, EXTENT)
        self.hashes: Hashes = np.zeros((rows, 2), np.uint64)
        self.raw_bytes, self.finite = 0, True

    def write(self, store: Mask, whole: TensorTable, rows: Mask) -> None:
        """Hash these ``rows`` of the save's table, and store those that are also in ``store``."""
        positions = np.flatnonzero(rows)
        table = whole[positions]
        table.rows["store"] = store[positions]
        if self._increment is None:
            written = self._out.write(table)
        else:
            written = self._increment.write(self._out, table, positions)
        self.hashes[positions] = written["raw_hash"]
        self.finite &= table.is_finite(written)
        self.raw_bytes += whole.nbytes(store & rows)

        stored, ids = whole[store & rows], self._shards.tensor_ids
        firsts, ends = stored.runs()
        extents, pieces = np.zeros(len(firsts), EXTENT), stored.rows["piece"][firsts]
        extents["origin"], extents["tensor"] = self._shards.origins[pieces], ids[pieces]
        extents["first"] = stored.rows["start"][firsts] // CHUNK_SIZE
        extents["chunks"] = ends - firsts
        self.extents = np.concatenate([self.extents, extents])


def _by_tensor(hashes: Hashes, ids: Indices) -> dict[int, str]:
    """Return one digest for each tensor, given the hash and the tensor id of each of its chunks."""
    found = (each.tolist() for each in np.unique(ids, True, return_counts=True))
    return {
        tensor: digest(hashes[first : first + count].tobytes()).hex()
        for tensor, first, count in zip(*found, strict=True)
    }
