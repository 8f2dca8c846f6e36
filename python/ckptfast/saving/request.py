"""What a save is asked to do: the user's options, the commit's identity, and where to write."""

from __future__ import annotations

import json
import platform
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, get_args

import torch

from ckptfast.arguments import choice, flag
from ckptfast.errors import UnsupportedTypeError
from ckptfast.format import limits
from ckptfast.format.container import check_section, digest
from ckptfast.format.contents import index_sections
from ckptfast.format.json_text import encode_json
from ckptfast.format.schema import Ranking, Summary
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.operation import Operation
from ckptfast.saving.shards import Replicas as Replicas
from ckptfast.storage.base import Location
from ckptfast.tree.flatten import Flat, flatten
from ckptfast.tree.select import Patterns, parse_patterns
from ckptfast.version import __version__

if TYPE_CHECKING:
    from ckptfast.saving.incremental.state import IncrementalState

Target = Location | IO[bytes]

_FEW_KEYS = 100_000
"""An index of this many has kilobytes of room for each, so a save need not stall to encode it."""


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """The options of ``ckptfast.save`` that decide what is stored, checked and normalised."""

    select: Patterns = None
    exclude: Patterns = None
    compression: Compression = "auto"
    metadata: Mapping[str, Any] | None = None
    allow_pickle: bool = False
    replicas: Replicas = "verify"

    def __post_init__(self) -> None:
        aliases = {None: "none", False: "none", True: "fast"}
        for name, value in (
            (
                "compression",
                choice("compression", self.compression, get_args(Compression), aliases),
            ),
            ("replicas", choice("replicas", self.replicas, get_args(Replicas))),
            ("allow_pickle", flag("allow_pickle", self.allow_pickle)),
            ("metadata", _copy_metadata(self.metadata)),
        ):
            object.__setattr__(self, name, value)
        for name in "select", "exclude":
            object.__setattr__(self, name, parse_patterns(getattr(self, name), name))

    @property
    def partial(self) -> str:
        """A name for what ``select`` and ``exclude`` choose. It is empty if they are not given."""
        if self.select is None and not self.exclude:
            return ""
        chosen = [each and sorted(map(repr, each)) for each in (self.select, self.exclude)]
        return digest(encode_json(chosen)).hex()[:16]


@dataclass(frozen=True, kw_only=True)
class CommitIdentity:
    """What a checkpoint records about its place in a run. A plain ``save`` leaves it empty."""

    step: int | None = None
    sequence: int | None = None
    run_id: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    ranking: Ranking | None = None
    save_id: bytes | None = None
    """The id in the names of a folder's shards, if the caller must know it beforehand."""
    writer_id: str | None = None
    forced: bool = False


class Destination:
    """A place to which a save can be written. Subclasses add what their folder needs.

    The hooks run inside ``operation.running``, so they may call ``heartbeat`` and ``warn_later``.

    Args:
        as_folder: Write a root and a shard even without a process group.
        replace_link: Let a single file replace a symbolic link at its path, not the link's target.
    """

    is_local = False
    """Whether each node has a folder of its own at this path."""

    def __init__(
        self, target: Target, *, as_folder: bool = False, replace_link: bool = False
    ) -> None:
        self.target, self.as_folder, self.replace_link = target, as_folder, replace_link

    def prepare_node(self) -> None:
        """Run on every rank, on the thread that writes, before any rank creates anything."""

    def prepare(self) -> None:
        """Run on rank 0, on the thread that writes, before any rank creates anything."""

    def check_room(self, size: int, snapshot: int) -> None:
        """Raise ``StorageError`` unless this rank may write ``size`` bytes while it also holds a
        snapshot of ``snapshot`` bytes."""

    def is_quick(self, on_host: bool) -> bool:
        """Return whether writing here takes about as long as a snapshot, which is then skipped.

        ``on_host`` says that all the tensors are in host memory.
        """
        return False

    def is_in_memory(self) -> bool:
        """Return whether what is written here takes memory that a snapshot could have had."""
        return False


@dataclass(frozen=True)
class SaveRequest:
    """Everything about one save except the object to save."""

    operation: Operation
    destinations: Sequence[Destination]
    """They are tried in order until one can be written. All must agree on ``as_folder``."""
    options: SaveOptions = field(default_factory=SaveOptions)
    identity: CommitIdentity = field(default_factory=CommitIdentity)
    incremental: IncrementalState | None = None
    """What this rank remembers of the save to build on."""
    for_run: bool = False
    """Whether a ``Checkpointer`` saves, so that the checkpoint alone must be enough to resume."""

    def flatten(self, obj: object, background: bool, ranks: int = 1) -> Flat:
        """Flatten ``obj``, and check it against the limits of a manifest if it may be near them."""
        options = self.options
        flat = flatten(
            obj,
            allow_pickle=options.allow_pickle,
            select=options.select,
            exclude=options.exclude,
            ranks=ranks,
            recall=background,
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
        """Return the summary section of a file that this save writes."""
        identity = self.identity
        return Summary(
            writer={
                "ckptfast": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            created=time.time(),
            world_size=world_size,
            metadata=self.options.metadata or {},
            finite=finite,
            raw_bytes=raw_bytes,
            shard_bytes=shard_bytes,
            step=identity.step,
            sequence=identity.sequence,
            run_id=identity.run_id,
            metrics=dict(identity.metrics),
            ranking=identity.ranking,
            writer_id=identity.writer_id,
            forced=identity.forced,
            partial="" if identity.step is None else self.options.partial,
        )


def _copy_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of the user's metadata as plain JSON values, or raise if it is not that."""

    def number(value: Any) -> Any:
        if getattr(value, "ndim", None) == 0 and isinstance(value.item(), int | float):
            return value.item()
        raise TypeError(f"it holds a {type(value).__qualname__}")

    if metadata is None:
        return {}
    try:
        if not isinstance(metadata, Mapping):
            raise TypeError(f"it is a {type(metadata).__qualname__}")
        copy: dict[str, Any] = json.loads(json.dumps(dict(metadata), default=number))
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
    """Return how deeply the dicts and lists of a JSON value are nested."""
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
