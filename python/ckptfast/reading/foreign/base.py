"""A file or folder of another tool, as a ``Checkpoint``."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ckptfast.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    corrupt,
)
from ckptfast.format.container import damaged, digest
from ckptfast.format.contents import dict_node
from ckptfast.format.json_text import encode_json
from ckptfast.format.links import SECTION
from ckptfast.format.nodes import Node
from ckptfast.format.schema import MalformedError, NewerFormatError, Summary, TensorEntry
from ckptfast.reading.checkpoint import Checkpoint, Request
from ckptfast.reading.foreign.views import Tiles
from ckptfast.reading.handles import OpenFiles
from ckptfast.reading.trainer_folders import ListedFile
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import Location, ReadHandle


class ForeignCheckpoint(Checkpoint):
    """A checkpoint of another tool. It starts empty, and the reader of its format fills it in."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.root: Node = None
        self.links: Node = None
        """The record of links, if the format says which values were one object."""
        self.entries: list[TensorEntry] = []
        self.tiles: list[Tiles] = []
        self.metadata: Mapping[str, Any] = {}
        self.handles: dict[ReadHandle, str] = {}
        """Each open file, with the version that it had when it was opened."""
        self.locations: list[Location] = []
        self.checksummed = False
        self.incomplete: list[CheckpointError] = []
        self._files = OpenFiles()
        self.hashed_files: dict[str, ListedFile] = {}
        """By name, the files to compare with the hashes of a Trainer's folder before a read."""
        self._changed: dict[str, CorruptCheckpointError] = {}
        self.fingerprint = b""
        """Whatever tells two saves of one shape apart, such as their checksums."""

    @property
    def tree(self) -> Node:
        return self.root

    @property
    def extra(self) -> Node:
        return dict_node({} if self.links is None else {SECTION: self.links})

    @property
    def tensors(self) -> list[TensorEntry]:
        return self.entries

    @cached_property
    def summary(self) -> Summary:  # type: ignore[override]
        return Summary(metadata=self.metadata, raw_bytes=sum(e.nbytes for e in self.entries))

    @property
    def identity(self) -> str:  # type: ignore[override]
        version_tags = [
            handle.version_tag for handle in self.handles
        ]  # Safetensors has no fingerprint.
        return digest(
            encode_json([self.entries, self.metadata, version_tags]) + self.fingerprint
        ).hex()

    @property
    def stored_bytes(self) -> int:
        return sum(handle.size for handle in self.handles)

    def add(self, entry: TensorEntry, tiles: Tiles) -> Node:
        """Append a tensor and its tiles to the index, and return the node that refers to it."""
        self.entries.append(entry)
        self.tiles.append(tiles)
        return [len(self.entries) - 1]

    def open_file(self, location: Location) -> ReadHandle:
        """Open one of the checkpoint's files, to be closed with the checkpoint."""
        self.locations.append(location)
        handle = location.open()
        if not handle.remote:  # A remote handle pins one version, which reopening would lose.
            handle = self._files.add(handle, location.open)
        self.handles[handle] = handle.version()
        return handle

    def try_read(self, requests: Sequence[Request], meter: Meter) -> dict[int, Problem]:
        from ckptfast.reading.foreign.filling import fill_requests

        for request in requests if self.hashed_files or self._changed else ():
            self._check_file_of(request.tensor, meter)
        return fill_requests(self, self.tiles, self.handles, requests, meter)

    def _check_file_of(self, tensor: int, meter: Meter) -> None:
        """Mark a tensor as damaged if its file differs from the hash. Each file is hashed once."""
        tiles = self.tiles[tensor]
        if isinstance(tiles, CorruptCheckpointError) or len(tiles) != 1:
            return
        name = tiles[0].view().blob.handle.name
        if name in self.hashed_files:
            if error := self.hashed_files[name].damage(meter.uncounted()):
                self._changed[name] = error
            del self.hashed_files[name]
        self.tiles[tensor] = self._changed.get(name, tiles)

    def check(self, meter: Meter) -> list[Problem]:
        """Read every tensor, which applies the format's own checks, and return the damage."""
        from ckptfast.reading.batches import read_batches

        problems: dict[int, Problem] = {}
        for _ in read_batches(self, range(len(self.entries)), meter, problems):
            pass
        return [problems[id_] for id_ in sorted(problems)]

    def close(self) -> None:
        self._files.close()
        for handle in self.handles:
            handle.close()


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turn the complaints of a parser into public errors that name the file."""
    try:
        yield
    except MalformedError as error:
        raise damaged(name, str(error)) from None
    except (NewerFormatError, RecursionError) as error:
        reason = error if isinstance(error, NewerFormatError) else "it is nested too deeply"
        raise UnsupportedFormatError(
            f"ckptfast cannot read {name}: {reason}. Read it with the tool that wrote it."
        ) from None


def missing_shard(checkpoint: str, shard: Location) -> CorruptCheckpointError:
    """Return the error for a file that a checkpoint's index names but that does not exist."""
    return corrupt(
        f"{checkpoint} is incomplete: its shard {shard} is missing. Copy that file, or keep the "
        "rest with `ckptfast salvage`.",
        Problem(file=str(shard), cause="the shard is missing"),
    )


def member(folder: Location, name: Any) -> Location:
    """Return the location of a file that an index names. Raise if it lies outside the folder."""
    parts = posixpath.normpath(name).split("/") if type(name) is str else [""]
    if any(part in ("", ".", "..") or "\0" in part or "::" in part for part in parts):
        raise MalformedError(f"it names the file {name!r}, which is outside its folder")
    for part in parts:
        folder = folder / part
    return folder
