"""Copies one of ckptfast's files as it is stored, and checks each byte as it passes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ckptfast.format.container import HEADER_SIZE, Container, damaged
from ckptfast.format.schema import ChunkTable
from ckptfast.pipeline.hashing import first_damaged
from ckptfast.runtime import waiting
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import Location, ReadHandle
from ckptfast.storage.zero_copy import Appender, read_in_place

_WINDOW = 32 << 20
"""Twice that where it needs no buffer, since a request to a peer costs a millisecond of CPU."""
_WINDOWS_AT_ONCE = 3


def copy_container(
    source: ReadHandle, target: Location, meter: Meter, digest: bytes | None = None
) -> Container:
    """Copy a single file, a shard or a root, and commit it only if all of it is sound.

    With ``digest``, the file must have that one. The result has its manifest in memory.
    """
    ends = _Ends(source)
    file = Container(ends)
    if digest is not None and file.digest != digest:
        raise damaged(source.name, "it is not the file that was saved under this name")
    manifest = ends.read(file.data_end, source.size - file.data_end)
    for name in set(file.section_names()) - {"chunks"}:
        file.section(name)
    with target.create(source.size) as handle:
        if (memory := handle.reserve(source.size)) is None:
            write = Appender(handle, meter.timeout).write
            write(ends.read(0, HEADER_SIZE))
            _pass(source, _windows(file, 0, source.size, _WINDOW), meter, write)
            write(manifest)
        else:
            memory[:HEADER_SIZE], memory[file.data_end :] = ends.read(0, HEADER_SIZE), manifest
            _pass(source, _windows(file, 0, source.size, 2 * _WINDOW), meter, memory=memory)
        meter.advance(HEADER_SIZE + len(manifest))
        handle.commit()
    return file


def check_stored(source: ReadHandle, start: int, stop: int, meter: Meter) -> None:
    """Check the chunks that begin within these offsets of the file, and the padding beside them."""
    _pass(source, _windows(Container(source), start, stop, _WINDOW), meter)


class _Ends:
    """A file's header and manifest, each read only once, so that what was checked can be kept."""

    def __init__(self, source: ReadHandle) -> None:
        self.name, self.size, self._source = source.name, source.size, source
        self._header = self._tail = b""

    def read(self, offset: int, size: int) -> bytes:
        kept = self.size - len(self._tail)
        if (offset, size) == (0, HEADER_SIZE) and (kept or self._header):
            self._header = self._header or self._source.read(0, HEADER_SIZE)
            return self._header
        if offset < kept:
            self._tail, kept = self._source.read(offset, kept - offset) + self._tail, offset
        return self._tail[offset - kept : offset - kept + size]


class _Window(NamedTuple):
    """A stretch of a file that is all whole chunks and padding."""

    start: int
    stop: int
    rows: ChunkTable


def _windows(file: Container, start: int, stop: int, size: int) -> list[_Window]:
    rows = file.own_chunks()
    edges = np.append(rows["offset"].astype(np.int64), file.data_end)
    first, last = np.searchsorted(edges[:-1], [start, stop]).tolist()
    if len(rows) == 0:
        return [_Window(HEADER_SIZE, file.data_end, rows)]
    edges[0] = HEADER_SIZE
    cuts = first + 1 + np.flatnonzero(np.diff(edges[first:last] // size))
    return [
        _Window(int(edges[a]), int(edges[b]), rows[a:b])
        for a, b in pairwise([first, *cuts.tolist(), last])
        if a < b
    ]


def _pass(
    source: ReadHandle,
    windows: list[_Window],
    meter: Meter,
    take: Callable[[memoryview], object] = len,
    memory: memoryview | None = None,
) -> None:
    """Read and check some windows at a time, and hand them on in order.

    Each goes to its place in ``memory``, which stands for the whole file, or else to a buffer.
    """
    longest = max((window.stop - window.start for window in windows), default=0)
    buffers = [np.empty(longest, np.uint8).data for _ in windows[:_WINDOWS_AT_ONCE] if not memory]
    under_way: deque[waiting.Future[memoryview]] = deque()

    def finish() -> None:
        view = under_way.popleft().result(None)
        take(view)
        meter.advance(len(view))

    try:
        for number, window in enumerate(windows):
            if len(under_way) == _WINDOWS_AT_ONCE:
                finish()
            place = memory[window.start :] if memory else buffers[number % _WINDOWS_AT_ONCE]
            view = place[: window.stop - window.start]
            under_way.append(waiting.start(partial(_fetch, source, window, view, meter.timeout)))
        while under_way:
            finish()
    except Exception:
        for future in under_way:  # The caller is about to close what they read.
            future.ended.wait()
        raise


def _fetch(source: ReadHandle, window: _Window, view: memoryview, timeout: float) -> memoryview:
    read_in_place(source, window.start, view, timeout)
    rows = window.rows
    if (bad := first_damaged(view, window.start, rows)) is not None:
        raise damaged(source.name, "a chunk fails its checksum", int(rows["offset"][bad]))
    offsets = rows["offset"].astype(np.int64) - window.start
    begins, ends = np.append(0, offsets + rows["stored_size"]), np.append(offsets, len(view))
    for begin, end in zip(
        begins[begins < ends].tolist(), ends[begins < ends].tolist(), strict=True
    ):
        if bytes(view[begin:end]) != bytes(end - begin):
            raise damaged(source.name, f"the padding at byte {window.start + begin} is not zero")
    return view
