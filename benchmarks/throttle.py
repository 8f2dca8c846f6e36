"""A folder on this machine, seen through an fsspec file system that takes bytes at a set rate.

An S3 server would do too, but on a small machine its own work would slow what is being timed.
"""

from __future__ import annotations

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ckptfast.storage.fsspec_fs import PUBLISHERS

_PROTOCOL = "throttled"
_STEP = 1 << 20


@dataclass
class Store:
    url: str
    rate: float | None
    """Bytes a second into each file. It may be changed at any time."""


@contextmanager
def throttled(folder: Path, rate: float | None) -> Iterator[Store]:
    store = Store(f"{_PROTOCOL}://{folder.resolve()}", rate)

    class Writer(io.BufferedWriter):
        def write(self, data: Any) -> int:
            view = memoryview(data)
            for at in range(0, len(view), _STEP):
                began, size = time.monotonic(), super().write(view[at : at + _STEP])
                if limit := store.rate:
                    time.sleep(max(0, began + size / limit - time.monotonic()))
            return len(view)

    class FileSystem(LocalFileSystem):  # type: ignore[misc]
        protocol, cachable = _PROTOCOL, False

        @classmethod
        def _strip_protocol(cls, path: str) -> Any:
            return super()._strip_protocol(path.removeprefix(f"{_PROTOCOL}://"))

        def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
            if mode == "wb":
                return Writer(io.FileIO(self._strip_protocol(path), "w"))
            return super()._open(path, mode, **options)

    fsspec.register_implementation(_PROTOCOL, FileSystem, clobber=True)
    with mock.patch.dict(PUBLISHERS, {_PROTOCOL: "mv"}):
        yield store
