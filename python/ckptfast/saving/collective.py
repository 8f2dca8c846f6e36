"""A save by every rank of a group: each writes a shard, and rank 0 a root that binds them.

An incremental save by a lone process is the same, with one shard.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from ckptfast.errors import StateMismatchError
from ckptfast.format import walk
from ckptfast.format.container import Role, encode_header, encode_manifest
from ckptfast.format.names import shard_name
from ckptfast.format.nodes import Node
from ckptfast.format.schema import Summary
from ckptfast.format.sharded import merge
from ckptfast.pipeline.guard import Guard
from ckptfast.pipeline.parts import WholeParts
from ckptfast.pipeline.writer import ContainerWriter, Part
from ckptfast.ranks.communicator import union_of
from ckptfast.ranks.group_state import GroupState
from ckptfast.records import SaveResult, key_name
from ckptfast.runtime.progress import Meter
from ckptfast.saving import lockstep, rounds
from ckptfast.saving.commit import CollectiveCommit, NodeCommit
from ckptfast.saving.holdings import survey
from ckptfast.saving.incremental.increment import EVERYTHING, Increment
from ckptfast.saving.job import Job
from ckptfast.saving.manifest import Report, merge_bases, root_sections, shard_sections
from ckptfast.saving.request import (
    Destination,
    SaveRequest,
)
from ckptfast.saving.shard import ShardWriter
from ckptfast.saving.single import whole_tensors, wrapper_of
from ckptfast.saving.spans import TRUSTED_KINDS, Span, assigned_spans, whole_spans
from ckptfast.storage.base import Location
from ckptfast.storage.failures import WRITE_FAILURES


class CollectiveJob(Job):
    def __init__(self, obj: object, request: SaveRequest, background: bool) -> None:
        self._operation = operation = request.operation
        self._request, self._options, self._identity = request, request.options, request.identity
        self._background = background
        self._aim(request.destinations[0])
        self._started = time.perf_counter()
        self._timings: dict[str, float] = defaultdict(float)
        self._diverged_slots: set[int] = set()
        self._is_alone = operation.group is None
        self._increment: Increment | None = None
        self._has_planned_early = self._has_shared_changes = False
        self._checks_lockstep = self._identity.step is None and self._comm.size > 1
        self._collectives = lockstep.count_collectives(operation.group)
        try:
            self._prepare(obj)
        except BaseException as error:
            self.abandon(error)
            raise

    def _aim(self, destination: Destination) -> None:
        self._destination, timeout = destination, self._operation.timeout
        self._target = target = cast(Location, destination.target)
        self._path = "each node's local folder" if destination.is_local else str(target)
        self._comm = self._operation.communicator("save", f"{self._path} {self._identity.step}")
        kind = NodeCommit if destination.is_local else CollectiveCommit
        self._commit = kind(target, self._comm, timeout)

    def redirect(self, destination: Destination) -> None:
        """After ``run`` has failed on all ranks, allow another to a different place."""
        self._aim(destination)
        if self._increment is not None:
            self._increment.redirect(self._target)

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._timings[name] += time.perf_counter() - start

    def _prepare(self, obj: Any) -> None:
        options = self._options
        with self._stage("flatten"):
            flat = self._request.flatten(obj, self._background, self._comm.size)
            self._tree, self._entries = flat.trees, flat.entries
            if self._is_alone:
                self._holdings, views = survey(flat.entries, whole_tensors(flat, self._target), ())
            else:
                self._holdings, views = survey(flat.entries, flat.tensors, flat.per_rank)
            self._holdings.left_out, self._holdings.idle = flat.left_out, flat.idle
        pieces, self._per_rank = self._holdings.pieces, flat.per_rank
        whole = WholeParts(
            views,
            [flat.entries[piece.tensor] for piece in pieces],
            [wrapper_of(flat.tensors[piece.tensor]) for piece in pieces],
        )
        self.parts = list(whole)
        if options.replicas == "trust" and self._background:
            self._hold_own_share()
        else:
            self._held = whole_spans(self._holdings)
        if self._request.incremental is not None and self._identity.step is not None:
            self._increment = Increment(
                self._request.incremental,
                self._operation,
                self._entries,
                self._holdings,
                self._target,
                self._identity.step,
                self._identity.sequence or 0,
            )

    def _hold_own_share(self) -> None:
        holdings, whole = self._holdings, self.parts
        self._held = assigned_spans(holdings, self._entries, self._plan_early().assignment, "trust")
        self._held += (Span(piece, range(1), store=False) for piece in sorted(self._step_pieces))
        bounds = (span.bounds(holdings.pieces[span.piece]) for span in self._held)
        self.parts = [
            Part(whole[span.piece].tensor, start, stop, *whole[span.piece][3:])
            for span, (start, stop) in zip(self._held, bounds, strict=True)
        ]

    @functools.cached_property
    def _step_pieces(self) -> set[int]:
        pieces = self._holdings.pieces if self._checks_lockstep else []
        return set(lockstep.step_pieces(self._entries, pieces, self._per_rank))

    @functools.cached_property
    def _digests(self) -> tuple[str, str]:
        return self._holdings.digests()

    def settle(self, defer: Callable[[Part], bool] | None) -> None:
        """After a ``redirect`` it does nothing, since the other ranks may be past this round."""
        if self._increment is not None and not self._has_shared_changes:
            with self._stage("hash"):
                self._held, self.parts = self._increment.settle(
                    self._held,
                    self.parts,
                    defer,
                    Meter(self._operation.timeout, report=lambda *_: self._comm.heartbeat()),
                    self._share_changes if self._comm.size > 1 else None,
                )

    def _exchange(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        terms = {
            "the path": self._path,
            "the step": self._identity.step,
            "replicas=": self._options.replicas,
            "incremental=": self._request.incremental is not None,
        }
        return rounds.exchange(self._comm, terms, value, decide)

    def _plan_early(self) -> rounds.Agreed:
        """With ``replicas="trust"``, a rank must know its share before it takes a snapshot."""
        self._has_planned_early = True
        known = rounds.remembered(self._comm, self._digests[1])
        return self._plan(known, self._exchange(known and known.token, rounds.plan_holds))

    def _plan(self, known: rounds.Agreed | None, holds: bool) -> rounds.Agreed:
        if known is not None and holds:
            return known
        return rounds.agree_on_plan(self._comm, self._holdings, *self._digests)

    def _share_changes(self, changes: int) -> int:
        self._has_shared_changes = True
        return int(self._exchange(hex(changes), union_of), 16)

    def _agree(self, parts: Sequence[Part]) -> rounds.Agreed:
        """Settle the path, the save id and the plan."""
        comm, options = self._comm, self._options
        # A rank that takes no snapshot still has its part in the rounds before those of the others.
        if options.replicas == "trust" and not self._has_planned_early:
            self._plan_early()
        if self._increment is not None and comm.size > 1 and not self._has_shared_changes:
            self._share_changes(EVERYTHING)
        counters = None
        if self._checks_lockstep:
            steps = lockstep.optimizer_steps(
                self._entries, self._holdings.pieces, self._step_pieces, self._held, parts
            )
            counters = lockstep.Counters(
                self._digests[1], self._collectives, steps, self._background
            )

        def decide(values: list[Any]) -> tuple[str, bool]:
            if counters is not None:
                history = GroupState.of(self._operation.group).counters
                lockstep.check([lockstep.Counters(*theirs) for _, theirs in values], history)
            return self._claim().hex(), rounds.plan_holds([token for token, _ in values])

        self._destination.prepare_node()
        known = rounds.remembered(comm, self._digests[1])
        save_id, holds = self._exchange([known and known.token, counters], decide)
        self._commit.join(bytes.fromhex(save_id))
        return self._plan(known, holds)

    def _claim(self) -> bytes:
        self._destination.prepare()
        return self._commit.claim(self._identity.save_id)

    def run(self, parts: Sequence[Part]) -> SaveResult:
        try:
            with self._operation.running(self._comm):
                with self._stage("plan"):
                    agreed = self._agree(parts)
                report = self._write_shard(agreed, parts)
                with self._stage("commit"):
                    totals = self._commit.commit(report, functools.partial(self._make_root, agreed))
        except BaseException as error:
            may_redirect = self._destination is not self._request.destinations[-1] and isinstance(
                error, WRITE_FAILURES
            )
            self.abandon(error, may_redirect)
            raise
        self._comm.close()
        if self._increment is not None:
            digest = bytes.fromhex(report.digest)
            self._increment.committed(
                self._comm.rank, self._commit.save_id, digest, report.lenders, agreed.assignment
            )
        return SaveResult(
            path=str(self._target),
            seconds=time.perf_counter() - self._started,
            timings=dict(self._timings),
            step=self._identity.step,
            durable=not self._destination.is_local,
            **totals._asdict(),
        )

    def abandon(self, error: BaseException, may_redirect: bool = False) -> None:
        if self._increment is not None:
            self._increment.abandon(may_redirect)
        self._commit.abandon(error)

    def _write_shard(self, agreed: rounds.Agreed, parts: Sequence[Part]) -> Report:
        comm, options, seats = self._comm, self._options, agreed.assignment.seats
        increment = self._increment
        guard = Guard(parts if parts is self.parts else (), str(self._target))
        shard = ShardWriter(self._holdings, self._held, parts, increment)
        spans = assigned_spans(self._holdings, self._entries, agreed.assignment, options.replicas)
        place = self._target / shard_name(self._commit.save_id, comm.rank)
        stored = [span for span in spans if span.store]
        size = shard.size_of(stored)
        with ExitStack() as stack:
            meter = stack.enter_context(
                comm.metered(self._operation.progress, "Saving", size, self._operation.timeout)
            )
            if increment is not None:
                with self._stage("bases"):
                    meter.total = increment.open(stored, self._held, parts, meter)
            copied = () if parts is self.parts else parts
            snapshot = sum(part.stop - part.start for part in copied if not part.settled)
            self._destination.check_room(meter.total, snapshot)
            out = stack.enter_context(
                ContainerWriter(
                    place.create(size),
                    Role.SHARD,
                    self._commit.save_id,
                    options.compression,
                    parts is not self.parts,
                    meter,
                )
            )
            meter.total = shard.size_of(spans)  # The file has been sized; hashing is progress too.
            with self._stage("write"):
                hashes = shard.write(out, spans)
            with self._stage("compare"):
                diverged = self._compare(agreed, hashes)
            with self._stage("write"):
                rest = shard.remainder(spans, diverged)
                if rest:
                    shard.write(out, rest)
                guard.check()
            with self._stage("compare"):
                outline = self._outline(agreed, diverged)
                name = rounds.post_outline(comm, outline, agreed.assignment.leader)
            with self._stage("sync"):
                slots = [seats[n].slot if n in seats else -1 for n in range(len(self._entries))]
                sections, lenders, base_bytes = increment.finish() if increment else ({}, [], 0)
                size, digest = out.finish(
                    self._request.summary(
                        raw_bytes=shard.raw_bytes, finite=shard.finite, world_size=comm.size
                    ),
                    shard_sections(self._tree, self._entries, slots, shard.stored) | sections,
                )
                out.commit()
        return Report(size, digest.hex(), shard.raw_bytes, shard.finite, name, lenders, base_bytes)

    def _compare(self, agreed: rounds.Agreed, hashes: dict[int, str]) -> set[int]:
        """The ids of this rank's tensors whose replicas differ."""
        seats = agreed.assignment.seats
        topics: dict[tuple[int, str], dict[int, str]] = defaultdict(dict)
        for tensor, value in hashes.items():
            seat = seats[tensor]
            topics[seat.leader, f"{seat.layout}-{self._entries[tensor].kind}"][seat.slot] = value
        self._diverged_slots = rounds.find_diverged(self._comm, topics)
        diverged = {tensor for tensor, seat in seats.items() if seat.slot in self._diverged_slots}
        for tensor in sorted(diverged) if self._options.replicas == "trust" else ():
            if self._entries[tensor].kind in TRUSTED_KINDS:
                raise StateMismatchError(
                    f'Cannot save to {self._target} with replicas="trust": the ranks\' copies of '
                    f"{key_name(self._entries[tensor].path)!r} differ. If they are pipeline "
                    'stages, give each its own keys; replicas="verify" keeps every copy.'
                )._about(str(self._target))
        return diverged

    def _outline(self, agreed: rounds.Agreed, diverged: set[int]) -> Node:
        if self._is_alone:  # Nothing is kept by rank, so that it loads as a single file would.
            seats = agreed.assignment.seats
            return walk.with_ids(self._tree, {tensor: seat.slot for tensor, seat in seats.items()})
        return merge.outline(self._tree, lambda n: self._outlined(agreed, diverged, n))

    def _outlined(self, agreed: rounds.Agreed, diverged: set[int], tensor: int) -> Node:
        if tensor in diverged:
            return merge.marker("buffer" if self._entries[tensor].kind == "buffer" else "diverged")
        return [agreed.assignment.seats[tensor].slot]

    def _make_root(self, agreed: rounds.Agreed, reports: list[Report]) -> tuple[Summary, bytes]:
        comm = self._comm
        owners = {report.outline: rank for rank, report in enumerate(reports)}
        outlines = {name: rounds.fetch_outline(comm, name, r) for name, r in owners.items()}
        plan = agreed.plan
        assert plan is not None
        summary = self._request.summary(
            raw_bytes=sum(report.raw_bytes for report in reports),
            finite=all(report.finite for report in reports),
            world_size=comm.size,
            shard_bytes=sum(report.size for report in reports),
        )
        summary = dataclasses.replace(
            summary,
            bases=merge_bases([report.lenders for report in reports]),
            base_bytes=sum(report.base_bytes for report in reports),
        )
        header = encode_header(Role.ROOT, self._commit.save_id)
        sections = root_sections(plan, self._diverged_slots, reports, outlines)
        return summary, header + encode_manifest(header, len(header), summary, sections)[0]
