"""The plan of a restore: what it will read, check and call, and how the keys have matched."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from ckptfast.format.nodes import Node
from ckptfast.format.tags import PER_RANK, RANKED, Reason
from ckptfast.format.walk import reason_of, tag_of
from ckptfast.markers import Sharded
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.records import KeyPath, RestoreReport, key_name
from ckptfast.restoring.containers import Refilled
from ckptfast.restoring.saved import SavedState
from ckptfast.tree.modules import ModuleInfo
from ckptfast.tree.unlisted import Unlisted

T = TypeVar("T")
Deferred = Callable[[], Any]
"""A function that returns a restored value, once the plan has been staged."""

LEFT_OUT = "left out of the save"
NOTHING: Any = object()
"""No live value, or no saved one: ``None`` is a value like any other."""


@dataclass
class MatchResult:
    """How the checkpoint's keys fit the targets. Most fields go into the ``RestoreReport``."""

    matched: list[KeyPath] = field(default_factory=list)
    missing: dict[KeyPath, Any] = field(default_factory=dict)
    unexpected: list[KeyPath] = field(default_factory=list)
    unused: list[tuple[KeyPath, Node]] = field(default_factory=list)
    """Saved values that nothing takes. With ``missing``, they suggest a rename."""
    maybe_missing: dict[KeyPath, Any] = field(default_factory=dict)
    maybe_unexpected: dict[KeyPath, Node] = field(default_factory=dict)
    """These two count as missing and unexpected, unless custom loading code accepts them."""
    unmatched_modules: list[KeyPath] = field(default_factory=list)
    """Modules that would get nothing."""
    mismatched: dict[str, str] = field(default_factory=dict)
    advice: dict[str, None] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    unsaved: dict[str, str] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)
    untrusted: set[str] = field(default_factory=set)
    """The classes whose instances become stand-ins."""
    casts: dict[str, tuple[str, str]] = field(default_factory=dict)
    resized: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    hyperparameters: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def confirm(self, paths: list[KeyPath]) -> None:
        """Move keys from ``maybe_missing`` to ``missing``, and likewise for unexpected ones."""
        for path in paths:
            if path in self.maybe_missing:
                self.missing[path] = self.maybe_missing.pop(path)
            elif path in self.maybe_unexpected:
                self.unexpected.append(path)
                self.unused.append((path, self.maybe_unexpected.pop(path)))

    def is_fatal(self, *, strict: bool) -> bool:
        """Return whether the restore must raise, and change no target."""
        lacking = self.missing and (strict or not (self.matched or self.maybe_unexpected))
        return bool(
            self.mismatched or self.unmatched_modules or lacking or (strict and self.unexpected)
        )

    def report(self, checkpoint: Checkpoint) -> RestoreReport:
        """Return the result as a ``RestoreReport`` in which nothing is restored yet."""
        return RestoreReport(
            path=checkpoint.name,
            step=checkpoint.summary.step,
            metadata=checkpoint.summary.metadata,
            missing=tuple(map(key_name, self.missing)),
            unexpected=tuple(map(key_name, self.unexpected)),
            mismatched=self.mismatched,
            skipped=self.skipped,
            unsaved=self.unsaved,
            casts=self.casts,
            resized=self.resized,
            hyperparameters=self.hyperparameters,
        )


class Priority(enum.IntEnum):
    """Decides which of several targets fills the memory that they share. The others get new."""

    OPTIMIZER = 1
    REQUIRED = 2
    """The target must keep its memory. If two of these share it, their saved values must match."""


@dataclass(slots=True, eq=False)
class Fill:
    """One saved tensor that is to be read into ``live``, or else into what ``allocate`` makes."""

    path: KeyPath
    tensor: int
    live: torch.Tensor | Sharded | None = None
    priority: Priority = Priority.REQUIRED
    allocate: Callable[[], torch.Tensor | Sharded] | None = None
    """Set together with ``live`` for a meta or lazy tensor, which then adopts the new memory."""
    maybe_copy: bool = False
    """``live`` may be a copy, whose value only ``load_state_dict`` takes to its owner."""
    leader: Fill | None = None
    """Another fill that does the reading, since their targets are tied."""
    new: torch.Tensor | Sharded | None = None
    copied_into: torch.Tensor | Sharded | None = None
    """The live tensor that a module is expected to copy the new one into."""
    replace: Callable[[Any], object] | None = None
    """Puts another tensor in the place of ``live``, if that is a plain item of a container."""

    def value(self) -> Any:
        """Return the tensor that the restored state holds: the live one, or else the new one."""
        return self.new if self.live is None else self.live

    def memory(self) -> Any:
        """Return the tensor that holds the data, even before a meta tensor has adopted it."""
        source = self.leader or self
        return source.live if source.new is None else source.new


class Stage(enum.IntEnum):
    """The order of actions. Generators go last, since any hook may draw from them."""

    MODULES = 0
    OPTIMIZERS = 1
    VALUES = 2
    GENERATORS = 3


class Action(NamedTuple):
    """A call that changes a target, such as ``load_state_dict``. It runs after all reads."""

    stage: Stage
    path: KeyPath
    run: Callable[[], object]


class UnclaimedKey(NamedTuple):
    """A saved key that this rank has no target for.

    If no other rank has one either, ``take`` is called, or without that the key is unexpected.
    """

    path: KeyPath
    node: Node
    take: Callable[[], None] | None


class NamedParameter(NamedTuple):
    """A live parameter, its key path, and its fill if this restore reads it."""

    path: KeyPath
    parameter: torch.Tensor
    fill: Fill | None
    signature: tuple[Any, ...] | None = None
    """Its ``live_signature``, if that has been read."""


class StatefulTarget(NamedTuple):
    """An object with ``load_state_dict``: the state that it has, and the one that it will get."""

    path: KeyPath
    live: Any
    before: Any
    value: Deferred


class WaitingScheduler(NamedTuple):
    """A scheduler that is planned once its optimizer's groups are paired. It fills ``actions``."""

    live: Any
    node: Node
    path: KeyPath
    actions: list[Action]


class LiveModule(NamedTuple):
    """A module among the targets that the checkpoint has a state for."""

    path: KeyPath
    info: ModuleInfo
    is_partitioned: bool


class AssumedValue(NamedTuple):
    """A live value that the checkpoint describes by a checksum, and does not hold."""

    path: KeyPath
    live: Any
    node: Node
    item: Unlisted | None
    """Its attribute, if ``state_dict()`` omits it. ``None`` if ``select`` or ``exclude`` did."""
    is_late: bool
    """Whether it is compared after the restore, since its module may compute it as it loads."""


@dataclass
class Plan:
    """All that one attempt at a restore will do. Building it changes no target."""

    saved: SavedState
    resumes: bool = False
    """Whether ``Checkpointer.resume`` is the caller."""
    result: MatchResult = field(default_factory=MatchResult)
    fills: list[Fill] = field(default_factory=list)
    comparisons: list[tuple[Fill, Fill]] = field(default_factory=list)
    """Saved tensors that must be equal, in the part that the second fill reads."""
    preparations: list[Callable[[], object]] = field(default_factory=list)
    """Calls that build values once the new tensors are read, in order. They change no target."""
    checks: list[Callable[[], object]] = field(default_factory=list)
    """Calls that may refuse keys, and run after all the preparations."""
    actions: list[Action] = field(default_factory=list)

    parameters: dict[str, NamedParameter] = field(default_factory=dict)
    objects: list[StatefulTarget] = field(default_factory=list)
    modules: list[LiveModule] = field(default_factory=list)
    meta_devices: list[Callable[[], Mapping[int, torch.device]]] = field(default_factory=list)
    """For each module, a function that returns where it expects its meta tensors, by ``id``."""
    optimizers: list[tuple[KeyPath, torch.optim.Optimizer]] = field(default_factory=list)
    pairs: dict[KeyPath, dict[int, Any]] = field(default_factory=dict)
    """For each optimizer, the saved parameter that each live one is paired with, by ``id``."""
    paired: set[tuple[KeyPath, str | int]] = field(default_factory=set)
    """The path and label of each saved parameter whose optimizer state has been planned."""
    schedulers: list[WaitingScheduler] = field(default_factory=list)
    left_out: set[KeyPath] = field(default_factory=set)
    """The targets' keys that a partial save dropped."""
    assumed: list[AssumedValue] = field(default_factory=list)
    matched_buffers: bool = False
    """Whether a buffer that ``state_dict()`` omits was matched. It may be a target's only state."""
    unchanged: set[Fill] = field(default_factory=set)
    """The fills whose targets hold the saved values already, so that they need not be read."""
    classes: dict[str, type] = field(default_factory=dict)
    """The classes of live values, by the names that the checkpoint knows them by."""
    new_fills: dict[Any, int] = field(default_factory=dict)
    """The fills of new tensors by what they read, so that what was saved tied stays so."""
    refilled: Refilled = field(default_factory=dict)
    """The live containers and arrays that take the values of keys."""
    untargeted: list[Fill] = field(default_factory=list)
    """The fills of new tensors at keys where the targets have no tensor."""
    claimed: list[KeyPath] = field(default_factory=list)
    """The saved keys that this rank has a target for, selected or not."""
    unclaimed: list[UnclaimedKey] = field(default_factory=list)
    match: Callable[[Any, Node, KeyPath], object] = field(init=False)
    """Plans the restore of a further target, such as one that is found in an object's state."""

    @property
    def continues_training(self) -> bool:
        """Whether training will go on from here, as opposed to a use of the weights alone."""
        return self.resumes or bool(self.optimizers)

    def add(self, fill: Fill) -> int:
        """Append a fill, and return its position in ``fills``."""
        self.fills.append(fill)
        return len(self.fills) - 1

    def add_once(self, key: Any, number: int, path: KeyPath, allocate: Callable[[], Any]) -> int:
        """Add the fill of a new tensor unless ``key`` has one, and return its position."""
        position = self.new_fills.setdefault(key, len(self.fills))
        if position == len(self.fills):
            self.fills.append(Fill(path, number, None, Priority.REQUIRED, allocate))
        return position

    @contextmanager
    def unshared(self) -> Iterator[None]:
        """Give the new tensors that the block plans memory of their own, whatever they read."""
        outer, self.new_fills = self.new_fills, {}
        try:
            yield
        finally:
            self.new_fills = outer

    def match_stages(self, stages: Sequence[T], match: Callable[[T], object]) -> None:
        """Plan each stage against one saved value. A key is unclaimed only if none takes it."""
        start = len(self.unclaimed)
        for number, stage in enumerate(stages):
            if not number:
                match(stage)
                continue
            earlier, self.unclaimed[start:] = self.unclaimed[start:], ()
            match(stage)
            own = {each.path: each for each in self.unclaimed[start:]}
            self.unclaimed[start:] = [
                each if each.take else own[each.path] for each in earlier if each.path in own
            ]

    def name_parameter(self, named: NamedParameter) -> None:
        """Enter a parameter under its name. Another stage's copy gets a key of no other use."""
        first = self.parameters.get(name := key_name(named.path))
        if first is not None and first.parameter is not named.parameter:
            name, first = f"{name}\0{id(named.parameter)}", None
        if first is None or named.fill is not None:
            self.parameters[name] = named

    def add_action(self, stage: Stage, path: KeyPath, run: Callable[[], object]) -> None:
        """Schedule a call that changes the target at ``path``, to run in its stage."""
        self.actions.append(Action(stage, path, run))

    def release(self) -> None:
        """Drop all that refers back to the plan, so that its memory does not wait for the GC."""
        vars(self).pop("match", None)
        for steps in self.preparations, self.checks, self.actions, self.unclaimed, self.objects:
            steps.clear()

    def expects(self, path: KeyPath) -> bool:
        """Return whether the checkpoint should have had a live key that it lacks.

        It need not if the key is not selected, or if a partial save left it out. That is reported.
        """
        if not self.saved.keeps(path):
            return False
        if self.saved.was_left_out(path):
            self.result.skipped[key_name(path)] = LEFT_OUT
            self.left_out.add(path)
            return False
        return True

    def refuse(self, path: KeyPath, why: str, advice: str | None = None) -> None:
        """Record that a key does not fit, so that the restore raises. Its first reason stays."""
        self.result.mismatched.setdefault(key_name(path), why)
        if advice is not None:
            self.result.advice[advice] = None

    def refuse_unless_lenient(self, path: KeyPath, why: str, advice: str) -> None:
        """``refuse`` a key, or only report it as skipped in a ``restore`` with ``strict=False``."""
        if self.saved.options.strict or self.resumes:
            self.refuse(path, why, advice)
        else:
            self.result.skipped[key_name(path)] = why

    def add_missing(self, path: KeyPath, live: Any) -> None:
        """Record a live key as missing, unless it is not selected or the save left it out."""
        if self.expects(path):
            self.result.missing[path] = live

    def add_unclaimed(
        self, path: KeyPath, node: Node, take: Callable[[], None] | None = None
    ) -> None:
        """Record a selected saved key that this rank has no target for. See ``UnclaimedKey``."""
        if self.saved.wants(node, path):
            self.unclaimed.append(UnclaimedKey(path, node, take))

    def resolve(self, node: Node, path: KeyPath, live: Any = NOTHING) -> Node:
        """Claim a saved key, and return this rank's node for it, or ``NOTHING`` if not selected.

        It is also ``NOTHING``, with the reason recorded, if this rank has no usable saved value.
        """
        if self.saved.size > 1:
            self.claimed.append(path)
        return self.resolve_rank(node, path, live) if self.saved.wants(node, path) else NOTHING

    def resolve_rank(self, node: Node, path: KeyPath, live: Any) -> Node:
        """Return this rank's version of a node, selected or not, or else ``NOTHING``.

        It looks through wrappers, but not into children. The reason for ``NOTHING`` is recorded.
        """
        if type(node) is not dict:
            return node
        node = self.saved.for_rank(node)
        tag = tag_of(node)
        if tag == RANKED and self.saved.same_world:
            if live is not NOTHING:
                self.result.missing[path] = live
        elif tag in (RANKED, PER_RANK) and not self.saved.same_world:
            self._at_another_world_size(path, reason_of(node) == Reason.RNG)
        elif tag is not None and "w" in node:
            inner = self.resolve_rank(node["w"], path, live)
            if inner is not NOTHING:
                return node if inner is node["w"] else {**node, "w": inner}
        else:
            return node
        return NOTHING

    def _at_another_world_size(self, path: KeyPath, is_rng: bool) -> None:
        """Refuse or skip a value that was saved per rank by another number of ranks."""
        saved = self.saved
        why = (
            f"saved per rank at world size {saved.checkpoint.summary.world_size}, "
            f"but restored at {saved.size}"
        )
        if is_rng:
            self.result.warnings[
                f"{saved.checkpoint.name}: the random number generators at {key_name(path)!r} "
                f"were {why}, so they are left as they are. Random numbers will differ from those "
                "of an unbroken run."
            ] = None
        if is_rng or not saved.options.strict:
            self.result.skipped[key_name(path)] = why
            return
        self.refuse(
            path,
            why,
            "State that differs by rank needs the world size that saved it (that of group=, or 1 "
            "without). Leave it out with exclude= or strict=False; load() gives each rank's.",
        )
