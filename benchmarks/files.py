"""Durability, the page cache and clean-up, for a checkpoint that is a file or a folder."""

from __future__ import annotations

import os
import resource
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def make_durable(path: Path) -> None:
    """Syncs every file and folder of `path`, then the folder that holds it."""
    for entry in (*_files(path), *(p for p in _entries(path) if p.is_dir()), path.parent):
        with opened(entry, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


def drop_cache(path: Path) -> None:
    """Evicts `path` from the page cache. Pages that are mapped, or on tmpfs, stay."""
    for file in _files(path):
        with opened(file, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def cache_drops(parent: Path) -> bool:
    """Whether `drop_cache` is seen to work under `parent`. Some sandboxes and mounts ignore it."""
    with scratch(parent) as folder:
        path = folder / "probe"
        path.write_bytes(os.urandom(1 << 20))
        drop_cache(path)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        fill_cache(path)
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock > before


def fill_cache(path: Path) -> None:
    """Reads `path` into the page cache, which a reader with O_DIRECT would not have done."""
    buffer = bytearray(1 << 20)
    for file in _files(path):
        with open(file, "rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in _files(path))


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A new folder. Leaving deletes it and syncs, so the next contestant pays for neither."""
    folder = Path(tempfile.mkdtemp(prefix="ckptfast-bench-", dir=parent))
    try:
        make_durable(folder)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with opened(parent, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _entries(path: Path) -> list[Path]:
    return [*path.rglob("*"), path] if path.is_dir() else [path]


def _files(path: Path) -> list[Path]:
    return [entry for entry in _entries(path) if entry.is_file()]
