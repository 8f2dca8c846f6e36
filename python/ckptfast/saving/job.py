"""A save that has been checked and planned, but has not read its tensors yet."""

from __future__ import annotations

import json
import platform
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from ckptfast.arguments import choice, flag
from ckptfast.errors import CheckpointError, UnsupportedTypeError, logger
from ckptfast.format import limits
from ckptfast.format.container import check_section, digest
from ckptfast.format.contents import index_sections
from ckptfast.format.json_text import encode_json
from ckptfast.format.schema import Ranking, Summary
from ckptfast.pipeline.parts import WholeParts
from ckptfast.pipeline.writer import Compression, Part
from ckptfast.records import SaveResult
from ckptfast.runtime.progress import Progress
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.saving.incremental.state import IncrementalState
from ckptfast.saving.spans import Replicas as Replicas
from ckptfast.storage.base import Location
from ckptfast.tree.flatten import Flat, flatten
from ckptfast.tree.select import Patterns, parse_patterns
from ckptfast.version import __version__

_FEW_KEYS = 100_000
"""An index of this many has kilobytes of room for each, so a save need not stall to encode it."""


def _nothing() -> None:
    """Unlike a lambda, it lets a plugin that holds options be pickled."""


class LocalSave(ABC):
    """The part that a local tier plays in one save to it. Every rank has one."""

    @abstractmethod
    def prepare(self) -> None:
        """Called on the thread that writes, before any rank creates anything."""

    @abstractmethod
    def check_room(self, size: int, snapshot: int) -> None:
        """Raise ``StorageError`` unless this rank may write ``size`` bytes beside its snapshot."""

    @abstractmethod
    def is_quick(self, parts: Sequence[Part]) -> bool:
        """Whether writing these takes about as long as a snapshot would."""

    @abstractmethod
    def detour(self, error: CheckpointError) -> tuple[Location, SaveOptions]:
        """Where and how to save instead. It raises if there is no such place."""


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    select: Patterns = None
    exclude: Patterns = None
    compression: Compression = "auto"
    metadata: Mapping[str, Any] | None = None
    timeout: float = TIMEOUT
    allow_pickle: bool = False
    progress: Progress = None
    replicas: Replicas = "verify"
    background: bool = False
    """Whether training goes on meanwhile."""
    for_run: bool = False
    """Whether a ``Checkpointer`` saves, so that the checkpoint alone must be enough to resume."""
    step: int | None = None
    sequence: int | None = None
    run_id: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    ranking: Ranking | None = None
    save_id: bytes | None = None
    """For a collective save, if the caller must know it beforehand."""
    lineage: IncrementalState | None = None
    """What an incremental save builds on."""
    as_folder: bool = False
    """Whether even a lone process writes a root and a shard."""
    replace_link: bool = False
    """Whether a single file replaces a symbolic link at its path, and not the link's target."""
    before_writing: Callable[[], None] = _nothing
    """Called on rank 0, on the thread that writes, before anything is created."""
    writer_id: str | None = None
    forced: bool = False
    local: LocalSave | None = None
    """Set if the target is a folder of each node's own."""

    def __post_init__(self) -> None:
        aliases = {None: "none", False: "none", True: "fast"}
        for name, value in (
            (
                "compression",
                choice("compression", self.compression, get_args(Compression), aliases),
            ),
            ("replicas", choice("replicas", self.replicas, get_args(Replicas))),
            ("allow_pickle", flag("allow_pickle", self.allow_pickle)),
            ("timeout", check_timeout(self.timeout)),
            ("metadata", _copy_metadata(self.metadata)),
        ):
            object.__setattr__(self, name, value)
        if not callable(self.progress):
            object.__setattr__(self, "progress", flag("progress", self.progress))
        for name in "select", "exclude":
            object.__setattr__(self, name, parse_patterns(getattr(self, name), name))

    @property
    def partial(self) -> str:
        """A name for what ``select`` and ``exclude`` choose. It is empty if they are not given."""
        if self.select is None and not self.exclude:
            return ""
        chosen = [each and sorted(map(repr, each)) for each in (self.select, self.exclude)]
        return digest(encode_json(chosen)).hex()[:16]

    def flatten(self, obj: object, ranks: int = 1) -> Flat:
        """An object, checked against the limits of a manifest if it may come near them."""
        flat = flatten(
            obj,
            allow_pickle=self.allow_pickle,
            select=self.select,
            exclude=self.exclude,
            ranks=ranks,
            recall=self.background,
            for_run=self.for_run,
        )
        if flat.bulk > min(limits.SECTION_BYTES // 2, 4 * limits.LARGE_TREE_BRACKETS):
            check_section("tree", encode_json(flat.tree))
        if len(flat.entries) + len(flat.left_out) > _FEW_KEYS:
            for name, data in index_sections(flat.entries, flat.left_out).items():
                check_section(name, data)
        return flat

    def summary(
        self, *, raw_bytes: int, finite: bool, world_size: int = 1, shard_bytes: int = 0
    ) -> Summary:
        return Summary(
            writer={
                "ckptfast": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            created=time.time(),
            world_size=world_size,
            metadata=self.metadata or {},
            finite=finite,
            raw_bytes=raw_bytes,
            shard_bytes=shard_bytes,
            step=self.step,
            sequence=self.sequence,
            run_id=self.run_id,
            metrics=dict(self.metrics),
            ranking=self.ranking,
            writer_id=self.writer_id,
            forced=self.forced,
            partial="" if self.step is None else self.partial,
        )


def _copy_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    def number(value: Any) -> Any:
        if getattr(value, "ndim", None) == 0 and isinstance(value.item(), int | float):
            return value.item()
        raise TypeError(f"it holds a {type(value).__qualname__}")

    try:
        if not isinstance(metadata, Mapping | None):
            raise TypeError(f"it is a {type(metadata).__qualname__}")
        copy: dict[str, Any] = json.loads(json.dumps(dict(metadata or {}), default=number))
        check_section("summary", encode_json(copy))
        if _depth(copy) > limits.NESTING:  # A reader may have less room on its stack.
            raise ValueError(f"it is nested more than {limits.NESTING} deep")
    except (TypeError, ValueError, RecursionError) as error:
        raise UnsupportedTypeError(
            f"metadata must be a mapping of JSON values, but {error}. Put other values in the "
            "saved object itself."
        ) from None
    return copy


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def log_save(result: SaveResult) -> None:
    logger.info(
        "Saved %s: %.1f MB stored of %.1f MB, stall %.3f s, duration %.3f s",
        *(result.path, result.stored_bytes / 1e6, result.raw_bytes / 1e6),
        *(result.timings.get("stall", result.seconds), result.seconds),
    )


class Job(ABC):
    """Exactly one of ``run`` and ``abandon`` is called, possibly on another thread."""

    parts: list[Part] | WholeParts
    """All that the save will read from live tensors. Everything else has been copied already."""

    def is_quick(self) -> bool:
        """Whether writing the live tensors takes about as long as a snapshot would."""
        return False

    def try_run(self, parts: Sequence[Part]) -> SaveResult | None:
        """``run``, but it may give up and return ``None``. A slower ``run`` must then follow."""
        return self.run(parts)

    def settle(self, defer: Callable[[Part], bool] | None) -> None:  # noqa: B027
        """Before a snapshot: mark those of ``parts`` that it need not copy."""

    @abstractmethod
    def run(self, parts: Sequence[Part]) -> SaveResult:
        """Write and commit. ``parts`` is ``self.parts``, or a snapshot of them in the same order.

        A snapshot of a part is a flat tensor of just its bytes, with ``start`` equal to 0.
        """

    @abstractmethod
    def abandon(self, error: BaseException) -> None:
        """Give up before ``run``, and tell the other ranks why."""
