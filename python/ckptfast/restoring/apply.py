"""Carries a plan out, and keeps account of which targets have changed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from ckptfast.errors import CheckpointError, StateMismatchError
from ckptfast.format.boxes import Shape, block_boxes
from ckptfast.format.schema import ITEM_SIZES
from ckptfast.pipeline.staging import advise_huge_pages, cut, on_host
from ckptfast.reading.checkpoint import NewRequest, Request, damage_error
from ckptfast.reading.downloads import Download
from ckptfast.reading.updates import Read, Updater
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import sharing, tensors
from ckptfast.restoring.diagnosis import mismatch_error
from ckptfast.restoring.plan import Fill, Plan, Stage
from ckptfast.runtime.progress import Meter
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_boxes, local_parts
from ckptfast.tree.index import same_bits

_COMPARED_BYTES = 16 << 20


@dataclass
class TargetChanges:
    """Tracks which targets hold their saved values, and which may be partly overwritten.

    It outlives an attempt whose checkpoint is replaced, since that may have written to some.
    """

    restored: dict[KeyPath, None] = field(default_factory=dict)
    damaged: dict[KeyPath, None] = field(default_factory=dict)
    unchanged: set[KeyPath] = field(default_factory=set)
    """The targets that an ``Updater`` found to hold their saved values already."""

    def begin(self, path: KeyPath) -> None:
        """Count a target as damaged, since it is about to be written."""
        self.damaged[path] = None

    def finish(self, path: KeyPath) -> None:
        """Count a target as restored, and no longer as damaged."""
        self.damaged.pop(path, None)
        self.restored[path] = None

    def start_again(self) -> None:
        """Count all restored targets as damaged, since they came from a save that is gone."""
        self.damaged |= self.restored
        self.restored = {}

    def refuse_mixed_saves(self, plan: Plan) -> None:
        """Refuse each target that an earlier attempt wrote and this plan would not overwrite."""
        if not self.damaged:
            return
        covered = {fill.path for fill in plan.fills if fill.live is not None}
        for path in self.damaged:
            if path not in covered:
                plan.refuse(
                    path,
                    "it was being read from a save that has been replaced by one that does not fit",
                    "Restore a checkpoint that nobody is replacing.",
                )


class Applier:
    """Carries out a plan. Call ``allocate``, ``stage``, ``fill`` and ``apply`` in that order.

    A follower also calls ``pick_changed`` before ``fill``, and reads through its ``download``.
    """

    def __init__(self, plan: Plan, changes: TargetChanges, download: Download | None) -> None:
        self._plan, self._changes = plan, changes
        self._checkpoint = plan.saved.checkpoint
        self._source = download or self._checkpoint
        self._picked: tuple[list[Request], list[Fill], Read] | None = None
        leaders = [
            fill for fill in plan.fills if fill.leader is None and fill not in plan.unchanged
        ]
        self._new = [fill for fill in leaders if fill.allocate is not None]
        self._in_place = [fill for fill in leaders if fill.allocate is None]
        self._overlapping = sharing.overlapping(self._in_place)

    def allocate(self) -> int:
        """Make the new tensors, and return the number of bytes that will be read."""
        entries, total = self._plan.saved.entries, 0
        with torch.inference_mode(False):  # Or training could not go on with them.
            for fill in self._new:
                assert fill.allocate is not None
                fill.new = fill.allocate()
                for part in local_parts(fill.new):
                    advise_huge_pages(part)
                    total += part.numel() * ITEM_SIZES[entries[fill.tensor].dtype]
        compared = [second for _, second in self._plan.comparisons]
        return total + sum(
            part.numel() * ITEM_SIZES[entries[fill.tensor].dtype]
            for fill in (*self._in_place, *compared * 2, *self._overlapping)
            for part in local_parts(fill.memory())
        )

    def stage(self, meter: Meter) -> None:
        """Read the new tensors, build the values and run the checks, changing no target."""
        self._source.read(self._requests(self._new)[0], meter)
        sharing.restore_views(self._plan)
        for fill, other in self._plan.comparisons:
            if not self._are_equal(fill, other, meter):
                sharing.refuse_tie(self._plan, fill.path, other.path)
        for prepare in (*self._plan.preparations, *self._plan.checks):
            prepare()

    def pick_changed(self, updater: Updater, download: Download, meter: Meter) -> None:
        """Limit ``fill`` to the live tensors that differ, and fetch what it needs for them."""
        if download.must_be_finite:
            download.weights = {
                fill.tensor
                for fill in self._plan.fills
                if any(isinstance(t, torch.nn.Parameter) for t in (fill.live, fill.copied_into))
            }
            for request in self._requests(self._new)[0]:
                download.check_finite(request.tensor, request.into)
        requests, owners = self._requests(self._in_place)
        picked, read = updater.dry_run(download, requests, meter, bool(self._overlapping))
        self._picked = [requests[at] for at in picked], [owners[at] for at in picked], read
        for fill in self._overlapping if download.keeps_all else ():  # They are read twice.
            for part, starts in _comparison_slices(fill):
                self._read(fill, part, starts, meter)

    def fill(self, meter: Meter) -> None:
        """Read saved data into the live tensors."""
        touched = [fill for fill in self._plan.fills if (fill.leader or fill).allocate is None]
        read: Read = self._checkpoint.try_read
        if self._picked is None:
            requests, owners = self._requests(self._in_place)
        else:
            requests, owners, read = self._picked
            stale = set(owners)
            same = {fill for fill in touched if (fill.leader or fill) not in stale}
            touched = [fill for fill in touched if fill not in same]
            others = {fill.path for fill in self._plan.fills if fill not in same}
            self._changes.unchanged = {fill.path for fill in same} - others
        for fill in touched:
            self._changes.begin(fill.path)
        try:
            problems = read(requests, meter) if requests else {}
        finally:
            # The engine writes behind autograd's back, and a graph must not use the new values.
            written = [request.into for request in requests]
            written += [f.live for f in touched if isinstance(f.live, torch.Tensor)]
            torch.autograd.graph.increment_version(written)
        failed = {owners[position] for position in problems}
        for fill in touched:
            if (fill.leader or fill) not in failed and not fill.maybe_copy:
                self._changes.finish(fill.path)
        if problems:
            raise damage_error(problems.values())
        self._check_overlapping(meter)

    def _check_overlapping(self, meter: Meter) -> None:
        """Raise if targets that share part of their memory did not all get their saved values."""
        overwritten = [fill for fill in self._overlapping if not self._has_saved_value(fill, meter)]
        for fill in self._overlapping if overwritten else ():
            self._changes.restored.pop(fill.path, None)
            self._changes.begin(fill.path)
        for fill in overwritten:
            self._plan.refuse(
                fill.path,
                "its memory overlaps that of a target whose saved values are different",
                "Give each target memory of its own, or choose between them with exclude=.",
            )
        if overwritten:
            raise mismatch_error(self._plan)

    def apply(self, heartbeat: Callable[[], None], before_values: Callable[[], None]) -> None:
        """Give meta and lazy tensors their memory, then run the plan's actions stage by stage.

        ``before_values`` is called before each action that comes after modules and optimizers.
        """
        with torch.inference_mode(False):
            for fill in self._plan.fills:
                if fill.live is not None and (fill.leader or fill).new is not None:
                    tensors.adopt(fill.live, fill.memory())
                    self._changes.finish(fill.path)
        for stage, path, run in sorted(self._plan.actions, key=lambda action: action.stage):
            if stage >= Stage.VALUES:
                before_values()
            heartbeat()
            self._changes.begin(path)
            try:
                run()
            except (CheckpointError, MemoryError, torch.OutOfMemoryError, Warning):
                raise
            except Exception as error:
                raise StateMismatchError(
                    f"{key_name(path)!r} did not accept its state from {self._checkpoint.name}: "
                    f"{type(error).__name__}: {error}\n"
                    "Check that it is built as it was when saved, or leave it out with exclude=."
                )._about(self._checkpoint.name) from error
            self._changes.finish(path)
        self._changes.damaged.clear()  # Each load_state_dict has taken its maybe_copy fills.

    def _requests(self, fills: list[Fill]) -> tuple[list[Request], list[Fill]]:
        """Return the read requests for some fills, and the fill that each request is for."""
        requests, owners, entries = [], [], self._plan.saved.entries
        for fill in fills:
            memory = fill.memory()
            if type(memory) not in PLAIN_TENSORS:
                shape = entries[fill.tensor].shape
                for view, offsets in local_boxes(memory):
                    at = None if view.shape == shape else offsets
                    requests.append(Request(fill.tensor, view, at))
                    owners.append(fill)
            elif memory.numel():
                view = memory.detach() if memory.requires_grad else memory
                cls = Request if fill.allocate is None else NewRequest
                requests.append(tuple.__new__(cls, (fill.tensor, view, None)))
                owners.append(fill)
        return requests, owners

    def _are_equal(self, fill: Fill, other: Fill, meter: Meter) -> bool:
        """Return whether two saved tensors have the same bits in this rank's part of a target."""
        return all(
            same_bits(*(self._read(each, part, starts, meter) for each in (fill, other)))
            for part, starts in _comparison_slices(other)
        )

    def _has_saved_value(self, fill: Fill, meter: Meter) -> bool:
        """Read a fill's saved tensor again, and return whether its target equals it bit for bit."""
        return all(
            same_bits(on_host(part), self._read(fill, part, starts, meter))
            for part, starts in _comparison_slices(fill)
        )

    def _read(self, fill: Fill, like: torch.Tensor, starts: Shape, meter: Meter) -> torch.Tensor:
        """Read the part of a saved tensor at ``starts`` into a new CPU tensor like ``like``."""
        result = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        self._source.read([Request(fill.tensor, result, starts)], meter)
        return result


def _comparison_slices(fill: Fill) -> Iterator[tuple[torch.Tensor, Shape]]:
    """Yield views of bounded size that cover a fill's memory, with their saved offsets."""
    for view, offsets in local_boxes(fill.memory()):
        limit = _COMPARED_BYTES // view.element_size()
        for box in block_boxes(tuple(view.shape), limit):
            yield cut(view, box), tuple(map(operator.add, offsets, box[0]))
