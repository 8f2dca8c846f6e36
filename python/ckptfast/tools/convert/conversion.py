"""What the writers of all formats are given, and what they give back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.pipeline.writer import Compression
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.records import ConvertResult, KeyPath, key_name
from ckptfast.runtime.progress import Meter, Progress, metered
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage.base import Location, WriteHandle
from ckptfast.tools.weights.folder import Papers

_GATHERED = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    format: str = "ckptfast"
    compression: Compression = "auto"
    strip_prefix: str = ""
    dtype: str | None = None
    shard_bytes: int | None = None
    """Set if the target is a folder."""
    allow_pickle: bool = False
    timeout: float = TIMEOUT
    progress: Progress = None


@dataclass
class Conversion:
    checkpoint: Checkpoint
    target: Location
    settings: Settings
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Added to that of the source."""
    extra: Node = field(default_factory=lambda: dict_node({}))
    """What a resume needs beside the tree. Only ckptfast's own format can hold it."""
    left_out: list[KeyPath] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    papers: Papers = field(default_factory=Papers)

    def raw_bytes(self, ids: Iterable[int]) -> int:
        entries = self.checkpoint.tensors
        return sum(entries[id_].nbytes for id_ in ids)

    def metered(self, ids: Iterable[int]) -> AbstractContextManager[Meter]:
        settings = self.settings
        return metered(settings.progress, "Writing", self.raw_bytes(ids), settings.timeout)

    @contextmanager
    def output(self, expected_size: int) -> Iterator[Output]:
        """A file that is committed if the context ends well, and discarded if not."""
        with self.target.create(expected_size) as handle:
            output = Output(handle)
            yield output
            output.drain()
            handle.commit()

    def result(self, ids: list[int], stored_bytes: int) -> ConvertResult:
        return ConvertResult(
            source=self.checkpoint.name,
            path=str(self.target),
            format=self.settings.format,
            tensors=len(ids),
            raw_bytes=self.raw_bytes(ids),
            stored_bytes=stored_bytes,
            left_out=tuple(map(key_name, self.left_out)),
            notes=tuple(self.notes),
        )


class Output:
    """A stream that cannot seek, and gathers small writes."""

    def __init__(self, handle: WriteHandle) -> None:
        self._handle = handle
        self._pending = bytearray()
        self.size = 0

    def write(self, data: bytes | memoryview) -> int:
        if len(self._pending) + len(data) > _GATHERED:
            self.drain()
        if len(data) > _GATHERED:
            self._handle.write(data)
        else:
            self._pending += data
        self.size += len(data)
        return len(data)

    def flush(self) -> None:
        """Nothing is visible before the commit, so there is nobody to flush for."""

    def drain(self) -> None:
        pending, self._pending = self._pending, bytearray()
        if pending:
            self._handle.write(memoryview(pending))
