"""Where the bytes of a foreign tensor lie. Imports no torch."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptfast.format.boxes import row_major
from ckptfast.format.container import damaged
from ckptfast.format.schema import ITEM_SIZES, MalformedError, shape_fits
from ckptfast.storage.base import ReadHandle

BLOCK = 8 << 20


class Window(ReadHandle):
    """A range of a file, as a file. It does not own the file."""

    def __init__(self, handle: ReadHandle, start: int, size: int) -> None:
        self._handle, self._start = handle, start
        self.name, self.size, self.remote = handle.name, size, handle.remote

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._handle.read_into(self._start + offset, buffer)

    def close(self) -> None:
        pass


class _Memory(ReadHandle):
    def __init__(self, data: bytes | bytearray) -> None:
        self._data = memoryview(data)
        self.name, self.size = "<memory>", len(data)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]

    def close(self) -> None:
        pass


class Blob:
    """A stretch of bytes in a file, which several tensors may view."""

    crc: int | None = None
    big_endian = False

    def __init__(self, handle: ReadHandle, start: int, size: int) -> None:
        self.handle, self.start, self.size = handle, start, size
        self._checked = False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self.start + offset + len(buffer) > self.handle.size:
            raise damaged(self.handle.name, "the file is cut off", self.handle.size)
        self.handle.read_into(self.start + offset, buffer)

    def read_all(self, buffer: memoryview, advance: Callable[[int], None]) -> None:
        """Fill a buffer with all of the bytes, and check them on the way."""
        self._scan(lambda start, size: buffer[start : start + size], advance)

    def check(self) -> None:
        """Check the bytes, for a reader that wants only some of them."""
        if self.crc is not None and not self._checked:
            scratch = memoryview(bytearray(min(BLOCK, self.size)))
            self._scan(lambda _, size: scratch[:size], lambda _: None)

    def _scan(
        self, place: Callable[[int, int], memoryview], advance: Callable[[int], None]
    ) -> None:
        crc = 0
        for start in range(0, self.size, BLOCK):
            block = place(start, min(BLOCK, self.size - start))
            self.read_into(start, block)
            if self.crc is not None:
                crc = zlib.crc32(block, crc)
            advance(len(block))
        if self.crc not in (None, crc):
            raise damaged(self.handle.name, "its data fails the zip CRC-32", self.start)
        self._checked = True


class MissingBlob(Blob):
    """Bytes that a file should hold, and does not."""

    def __init__(self, handle: ReadHandle, size: int, cause: str) -> None:
        super().__init__(handle, 0, size)
        self.cause = cause

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise damaged(self.handle.name, self.cause)


@dataclass(frozen=True, slots=True)
class View:
    """A strided tensor over a blob. ``offset`` and ``strides`` count elements."""

    blob: Blob
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    conj: bool = False
    neg: bool = False

    def __post_init__(self) -> None:
        steps = (self.offset, *self.strides)
        if (
            not shape_fits(self.shape, self.dtype)
            or len(self.shape) != len(self.strides)
            or not all(type(step) is int and 0 <= step < 1 << 62 for step in steps)
        ):
            raise MalformedError("a tensor has an impossible shape or strides")
        end = (self.offset + span(self.shape, self.strides)) * ITEM_SIZES[self.dtype]
        if all(self.shape) and end > self.blob.size:
            raise MalformedError("a tensor reaches outside its storage")


class Tile(NamedTuple):
    """A view that holds the box of a tensor at ``offsets``. It is looked up when first needed."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    view: Callable[[], View]


def whole(view: View) -> list[Tile]:
    return [Tile((0,) * len(view.shape), view.shape, lambda: view)]


def in_memory(data: bytes | bytearray, dtype: str, shape: tuple[int, ...]) -> View:
    """A view of bytes that lay inside a pickle."""
    return View(Blob(_Memory(data), 0, len(data)), dtype, shape, row_major(shape))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first of a view to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(
        size == 1 or stride == wanted
        for size, stride, wanted in zip(shape, strides, row_major(shape), strict=True)
    )
