"""Delivers stored chunks to raw memory, through the native pipeline. It knows no tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ckptfast import _native
from ckptfast.format.bases import Records
from ckptfast.format.container import Container
from ckptfast.format.schema import CHUNK, ChunkTable
from ckptfast.pipeline import resources
from ckptfast.pipeline.transfer import RECIPE, Callback, Transfer, log_pin_refused
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter

_FILES_AT_ONCE = 8
_LOCAL_GAP = 16 << 10
_REMOTE_GAP = 256 << 10

Damage = list[tuple[int, Problem]]
"""Each problem with the tag of the target that it spoilt. The problems have no key yet."""


class FileReads(NamedTuple):
    """What to take from one file, as csrc/pipeline/reader.h describes it."""

    file: Container
    rows: ChunkTable
    targets: Records
    tags: Sequence[int]
    recipes: Records = np.zeros(0, RECIPE)
    from_patches: bool = False
    """Whether the patches hold all that is needed. ``file`` then only names the damage."""


@dataclass(frozen=True)
class Delivery:
    """The setting in which some reads are run."""

    streams: Mapping[int, int]
    meter: Meter
    in_use: list[object] = field(default_factory=list)
    """The owners of the memory of the targets and the patches."""
    past_cache: bool = False
    """Whether to read what the disk holds, even where the page cache has a copy."""

    def run(self, files: Sequence[FileReads], patches: ChunkTable | None = None) -> Damage:
        patches = np.zeros(0, CHUNK) if patches is None else patches
        starts = range(0, len(files), _FILES_AT_ONCE)
        return [d for at in starts for d in self._run(files[at : at + _FILES_AT_ONCE], patches)]

    def _run(
        self, batch: Sequence[FileReads], patches: ChunkTable
    ) -> Iterator[tuple[int, Problem]]:
        handles: list[Any] = [reads.file.source for reads in batch]
        remote = handles[0].remote
        reader = _native.Reader(
            resources.remote_budget() if remote else resources.budget(),
            _REMOTE_GAP if remote else _LOCAL_GAP,
        )
        callbacks = [Callback(handle.read_into) for handle in handles]
        files = [
            (
                None if reads.from_patches else callback if (fd := handle.fd) is None else fd,
                reads.rows,
                reads.targets,
            )
            for handle, callback, reads in zip(handles, callbacks, batch, strict=True)
        ]
        recipes = [reads.recipes for reads in batch]
        mode = _native.IoMode.direct if self.past_cache else resources.io_mode()
        name = handles[0].name + (" and other shards" if len(batch) > 1 else "")
        with Transfer(reader, "read", name, *callbacks) as transfer:
            transfer.run(
                lambda: reader.submit(self.in_use, files, mode, self.streams, recipes, patches),
                self.meter,
            )
            if self.streams and reader.pin_refused():
                log_pin_refused()
            damage = sorted(reader.damage())
        for file, target, offset, cause in damage:
            problem = Problem(file=handles[file].name, cause=cause, offset=offset)
            yield int(batch[file].tags[target]), problem
