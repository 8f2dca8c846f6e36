"""Checks the destination and options of a conversion, and holds what all format writers share."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ckptfast.arguments import byte_size, choice, flag
from ckptfast.errors import option
from ckptfast.format.contents import dict_node
from ckptfast.format.names import ROOT_NAME, parse_step_name
from ckptfast.format.nodes import Node
from ckptfast.pipeline.writer import Compression
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.records import KeyPath, key_name
from ckptfast.reports import ConvertResult
from ckptfast.runtime.progress import Meter, Progress, metered
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.storage.base import Location, WriteHandle
from ckptfast.storage.urls import ends_with_slash
from ckptfast.storage.zero_copy import Appender
from ckptfast.tools.weights.folder import ConfigFiles
from ckptfast.tools.weights.layout import SHARD_SIZE, check_dtype

_BUFFER_BYTES = 1 << 20
_WORTH_COPYING = 256 << 10
_SUFFIXES = {
    ".ckpt": "ckptfast",
    ".ckptfast": "ckptfast",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
    ".safetensors": "safetensors",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The checked options of a conversion."""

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
    """The source, destination and options of one conversion, and the notes for its result."""

    checkpoint: Checkpoint
    target: Location
    settings: Settings
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Added to that of the source."""
    extra: Node = field(default_factory=lambda: dict_node({}))
    """What a resume needs beside the tree. Only ckptfast's own format can hold it."""
    lost: set[int] = field(default_factory=set)
    """The ids of the tensors that a salvage has found damaged."""
    left_out: list[KeyPath] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    configs: ConfigFiles = field(default_factory=ConfigFiles)

    def raw_bytes(self, ids: Iterable[int]) -> int:
        """Return the uncompressed size of the source's tensors with these ids."""
        entries = self.checkpoint.tensors
        return sum(entries[id_].nbytes for id_ in ids)

    def metered(self, ids: Iterable[int]) -> AbstractContextManager[Meter]:
        """Return a context that tracks progress and the timeout while tensors are written."""
        settings = self.settings
        return metered(settings.progress, "Writing", self.raw_bytes(ids), settings.timeout)

    @contextmanager
    def output(self, expected_size: int) -> Iterator[Output]:
        """Open the target as a stream, which is committed if the context ends without an error."""
        with self.target.create(expected_size) as handle:
            output = Output(handle, self.settings.timeout)
            yield output
            output.finish()
            handle.commit()

    def result(self, ids: list[int], stored_bytes: int) -> ConvertResult:
        """Return the public record of this conversion, which wrote these tensors."""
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
    """A write-only stream over a ``WriteHandle``, which buffers small writes and cannot seek."""

    def __init__(self, handle: WriteHandle, timeout: float) -> None:
        self._file = Appender(handle, timeout)
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._used = self.size = 0

    def write(self, data: bytes | memoryview) -> int:
        is_large = len(data) > _WORTH_COPYING
        if is_large or self._used + len(data) > _BUFFER_BYTES:
            self._drain(*[data] * is_large)
        if not is_large:
            self._buffer[self._used : self._used + len(data)] = data
            self._used += len(data)
        self.size += len(data)
        return len(data)

    def flush(self) -> None:
        """Do nothing, though ``zipfile`` calls it: no data is visible before the commit."""

    def finish(self) -> None:
        """Write what is left, so that the file can be committed."""
        self._drain()
        self._file.finish()

    def _drain(self, *more: bytes | memoryview) -> None:
        """Pass the buffered bytes on to the file, and then ``more``."""
        self._file.write(self._buffer[: self._used], *more)
        self._used = 0


def format_of(target: Location) -> str | None:
    """Return the format that a file's suffix stands for, or ``None`` if it is unknown."""
    return _SUFFIXES.get(PurePosixPath(target.name).suffix.lower())


def names_folder(destination: str | os.PathLike[str], target: Location) -> bool:
    """Return whether a destination was written with a trailing slash, or is a folder already."""
    return ends_with_slash(destination) or target.kind() == "folder"


def settings_for(
    destination: str | os.PathLike[str],
    target: Location,
    *,
    to: str | None,
    dtype: Any,
    max_shard_size: int | str | None,
    compression: Any,
    strip_prefix: str,
    allow_pickle: bool,
    timeout: float,
    progress: Progress,
) -> Settings:
    """Check the options of ``convert`` or ``average``, and decide the format to write.

    ``destination`` is the path as the user wrote it, and ``target`` is its location.
    """
    if to is not None:
        to = choice("to", to, dict.fromkeys(_SUFFIXES.values()))
    unnamed = not (to or PurePosixPath(target.name).suffix)
    sharded = max_shard_size is not None and format_of(target) is None
    folder = names_folder(destination, target) or unnamed or sharded
    if folder and to not in (None, "safetensors"):
        raise ValueError(f"{target} names a folder. Name a file: only safetensors can be a folder.")
    to = "safetensors" if folder else to or format_of(target)
    if to is None:
        raise ValueError(
            f"The name {target.name!r} does not say which format to write. End it with one of "
            f"{', '.join(_SUFFIXES)}, or with / for a folder, or pass {option('to')}."
        )
    for name, value, only in (
        ("compression", compression, "ckptfast"),
        ("strip_prefix", strip_prefix, "safetensors"),
    ):
        if value and to != only:
            raise ValueError(f"{option(name)} is for {only} output, and {target} is to be {to}.")
    if max_shard_size is not None and not folder:
        raise ValueError(
            f"{option('max_shard_size')} is for a folder, and {target} is to be one file."
        )
    limit = SHARD_SIZE if max_shard_size is None else max_shard_size
    return Settings(
        format=to,
        compression="auto" if compression is None else compression,
        dtype=check_dtype(dtype),
        shard_bytes=byte_size("max_shard_size", limit) if folder else None,
        strip_prefix=strip_prefix,
        allow_pickle=flag("allow_pickle", allow_pickle),
        timeout=check_timeout(timeout),
        progress=progress,
    )


def check_target(
    checkpoint: Checkpoint, source: Location, target: Location, settings: Settings
) -> None:
    """Refuse to write over any part of the source, or where a checkpoint would hide the result."""
    used = [source, *checkpoint.locations]
    if settings.shard_bytes is not None:
        used += [place.parent for place in used if place.name.endswith(".safetensors")]
        if any(parse_step_name(name) is not None for name in target.children()):
            raise ValueError(f"{target} is the folder of a run. Choose another path.")
    elif target.kind() == "folder":
        raise ValueError(f"{target} is a folder. Give the path of the file to write.")
    if (target.parent / ROOT_NAME).kind() == "file":
        raise ValueError(f"{target} is inside the checkpoint {target.parent}. Choose another path.")
    if source.kind() == "folder":  # A run folder stands for one of its checkpoints.
        used.append(source / checkpoint.name.rpartition("/")[2])
    if target.identity in {location.identity for location in used}:
        raise ValueError(f"{target} is the source, or a part of it. Choose another path.")
