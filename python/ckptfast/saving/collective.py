"""A save by every rank of a group: each writes a shard, and rank 0 a root that binds them.

An incremental save by a lone process is the same, with one shard.
"""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ckptfast.errors import StateMismatchError
from ckptfast.format import walk
from ckptfast.format.container import Role, encode_header, encode_manifest
from ckptfast.format.names import shard_name
from ckptfast.format.nodes import Node
from ckptfast.format.schema import Summary
from ckptfast.format.sharded import merge
from ckptfast.pipeline.writer import ContainerWriter, Part
from ckptfast.progress import Meter
from ckptfast.ranks.meeting import Ranks
from ckptfast.records import SaveResult, key_name
from ckptfast.saving import rounds
from ckptfast.saving.commit import CollectiveCommit, NodeCommit
from ckptfast.saving.holdings import survey
from ckptfast.saving.increment import Increment
from ckptfast.saving.job import Job, SaveOptions
from ckptfast.saving.manifest import Report, merge_bases, root_sections, shard_sections
from ckptfast.saving.shard import ShardWriter
from ckptfast.saving.single import whole_tensors
from ckptfast.saving.spans import TRUSTED_KINDS, assigned_spans, whole_spans
from ckptfast.storage.base import Location


class CollectiveJob(Job):
    def __init__(self, obj: object, target: Location, options: SaveOptions, ranks: Ranks) -> None:
        self._ranks = ranks
        self._aim(target, options)
        self._started = time.perf_counter()
        self._timings: dict[str, float] = defaultdict(float)
        self._diverged_slots: set[int] = set()
        self._is_alone = ranks.group is None
        self._increment: Increment | None = None
        try:
            self._prepare(obj)
        except BaseException as error:
            self.abandon(error)
            raise

    def _aim(self, target: Location, options: SaveOptions) -> None:
        self._target, self._options, timeout = target, options, options.timeout
        self._path = str(target) if options.local is None else "each node's local folder"
        self._channel = self._ranks.channel("save", timeout, f"{self._path} {options.step}")
        kind = CollectiveCommit if options.local is None else NodeCommit
        self._commit = kind(target, self._channel, timeout)
        self._agreed: rounds.Agreed | None = None

    def redirect(self, target: Location, options: SaveOptions) -> None:
        """After ``run`` has failed on all ranks, allow another to a different place."""
        self._aim(target, options)
        if self._increment is not None:
            self._increment.redirect(target)

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._timings[name] += time.perf_counter() - start

    def _prepare(self, obj: Any) -> None:
        options = self._options
        with self._stage("flatten"):
            flat = options.flatten(obj, self._channel.size)
            self._tree, self._entries = flat.tree, flat.entries
            if self._is_alone:
                self._holdings, views = survey(flat.entries, whole_tensors(flat, self._target), ())
            else:
                self._holdings, views = survey(flat.entries, flat.tensors, flat.per_rank)
            self._holdings.left_out, self._holdings.idle = flat.left_out, flat.idle
        if options.replicas == "trust" and options.background:
            known = rounds.remembered(self._channel, self._holdings.digests()[1]) or self._agree()
            self._held = assigned_spans(self._holdings, self._entries, known.assignment, "trust")
        else:
            self._held = whole_spans(self._holdings)
        self.parts = []
        for span in self._held:
            piece = self._holdings.pieces[span.piece]
            kind = self._entries[piece.tensor].kind
            self.parts.append(Part(views[span.piece], *span.bounds(piece), kind))
        if options.lineage is not None and options.step is not None:
            self._increment = Increment(
                options.lineage, self._entries, self._holdings.pieces, self._target, options.step
            )

    def settle(self, defer: Callable[[Part], bool] | None) -> None:
        if self._increment is not None:
            with self._stage("hash"):
                meter = Meter(self._options.timeout)
                self._held, self.parts = self._increment.settle(
                    self._held, self.parts, defer, meter
                )

    def _agree(self) -> rounds.Agreed:
        """Settle the path, the save id and the plan."""
        if self._agreed is None:
            channel, options = self._channel, self._options
            with self._stage("plan"):
                described, key = self._holdings.digests()
                known = rounds.remembered(channel, key)
                terms = {
                    "the path": self._path,
                    "the step": options.step,
                    "replicas=": options.replicas,
                }
                if options.local is not None:
                    options.local.prepare()
                save_id, cached = rounds.open_save(channel, terms, known, self._claim)
                self._commit.join(save_id)
                if known is None or not cached:
                    known = rounds.agree_on_plan(channel, self._holdings, described, key)
                self._agreed = known
        return self._agreed

    def _claim(self) -> bytes:
        self._options.before_writing(self._channel.heartbeat)
        return self._commit.claim(self._options.save_id)

    def run(self, parts: Sequence[Part]) -> SaveResult:
        try:
            report = self._write_shard(self._agree(), parts)
            with self._stage("commit"):
                totals = self._commit.commit(report, self._make_root)
        except BaseException as error:
            self.abandon(error)
            raise
        self._channel.close()
        if self._increment is not None:
            digest = bytes.fromhex(report.digest)
            self._increment.committed(
                self._channel.rank, self._commit.save_id, digest, report.lenders
            )
        return SaveResult(
            path=str(self._target),
            seconds=time.perf_counter() - self._started,
            timings=dict(self._timings),
            step=self._options.step,
            durable=self._options.local is None,
            **totals._asdict(),
        )

    def abandon(self, error: BaseException) -> None:
        if self._increment is not None:
            self._increment.abandon()
        self._commit.abandon(error)

    def _write_shard(self, agreed: rounds.Agreed, parts: Sequence[Part]) -> Report:
        channel, options, seats = self._channel, self._options, agreed.assignment.seats
        increment = self._increment
        shard = ShardWriter(self._holdings, self._entries, self._held, parts, increment)
        spans = assigned_spans(self._holdings, self._entries, agreed.assignment, options.replicas)
        place = self._target / shard_name(self._commit.save_id, channel.rank)
        stored = [span for span in spans if span.store]
        size = shard.size_of(stored)
        with ExitStack() as stack:
            meter = stack.enter_context(
                channel.metered(options.progress, "Saving", size, options.timeout)
            )
            if increment is not None:
                settled = [s for s, part in zip(self._held, parts, strict=True) if part.settled]
                with self._stage("bases"):
                    meter.total = increment.open(stored, settled, meter)
            if options.local is not None:
                copied = () if parts is self.parts else parts
                snapshot = sum(part.stop - part.start for part in copied if not part.settled)
                options.local.check_room(meter.total, snapshot)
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
            with self._stage("compare"):
                outline = self._outline(agreed, diverged)
                name = rounds.post_outline(channel, outline, agreed.assignment.leader)
            with self._stage("sync"):
                slots = [seats[n].slot if n in seats else -1 for n in range(len(self._entries))]
                sections, lenders, base_bytes = increment.finish() if increment else ({}, [], 0)
                size, digest = out.finish(
                    options.summary(
                        raw_bytes=shard.raw_bytes, finite=shard.finite, world_size=channel.size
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
        self._diverged_slots = rounds.find_diverged(self._channel, topics)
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

    def _make_root(self, reports: list[Report]) -> tuple[Summary, bytes]:
        channel = self._channel
        owners = {report.outline: rank for rank, report in enumerate(reports)}
        outlines = {name: rounds.fetch_outline(channel, name, r) for name, r in owners.items()}
        plan = self._agree().plan
        assert plan is not None
        summary = self._options.summary(
            raw_bytes=sum(report.raw_bytes for report in reports),
            finite=all(report.finite for report in reports),
            world_size=channel.size,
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
