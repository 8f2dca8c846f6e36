"""The records of the zip archive that ``torch.save`` writes."""

from __future__ import annotations

import functools
import struct
import zipfile
import zlib
from collections.abc import Iterator

from ckptfast.errors import CorruptCheckpointError
from ckptfast.format import limits
from ckptfast.format.container import damaged
from ckptfast.format.schema import MalformedError
from ckptfast.format.sniff import ZIP_MAGIC
from ckptfast.reading.foreign.views import BLOCK, Blob
from ckptfast.storage.base import ReadHandle

_LOCAL = struct.Struct("<4s2xHH4xIIIHH")
_DESCRIPTOR = b"PK\x07\x08"
_HAS_DESCRIPTOR = 8


class ZipRecord(Blob):
    """One member. Its own header is read only when its data is."""

    def __init__(self, archive: Archive, info: zipfile.ZipInfo) -> None:
        super().__init__(archive.handle, info.header_offset, info.file_size)
        self.crc = info.CRC or None  # After set_crc32_options(False), torch writes zeros.
        self.info = info
        self._archive = archive
        self._located = False

    def locate(self) -> int:
        if not self._located:
            header = _local_header(self.handle, self.info.header_offset)
            if header is None:
                raise damaged(self.handle.name, "its zip header is malformed", self.start)
            self.start = self.info.header_offset + _LOCAL.size + header[-2] + header[-1]
            self._located = True
        return self.start

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.locate()
        if self.info.compress_type == zipfile.ZIP_STORED:
            super().read_into(offset, buffer)
        else:
            buffer[:] = self._archive.inflated(self)[offset : offset + len(buffer)]


class Archive:
    """Members by their name below the archive's one top folder."""

    def __init__(self, handle: ReadHandle, members: list[zipfile.ZipInfo]) -> None:
        self.handle = handle
        self.inflated = functools.lru_cache(maxsize=2)(_inflate)
        pickles = [m.filename for m in members if m.filename.partition("/")[2] == "data.pkl"]
        if not pickles:
            raise MalformedError("its zip directory lists no data.pkl")
        top = pickles[0].removesuffix("data.pkl")
        self.records = {
            m.filename[len(top) :]: ZipRecord(self, m)
            for m in members
            if m.filename.startswith(top)
        }

    def read(self, name: str) -> bytes:
        record = self.records[name]
        stored = record.info.compress_type == zipfile.ZIP_STORED
        if record.size > (self.handle.size if stored else limits.SECTION_BYTES):
            raise MalformedError(f"its {name} claims to be {record.size} bytes long")
        data = bytearray(record.size)
        try:
            record.read_all(memoryview(data), lambda _: None)
        except CorruptCheckpointError as error:
            raise MalformedError(f"in {name}, {error.cause}") from None
        return bytes(data)


def _inflate(record: ZipRecord) -> memoryview:
    """torch compresses nothing, but it reads an archive that was unpacked and zipped again."""
    handle, info = record.handle, record.info
    if info.compress_type == zipfile.ZIP_DEFLATED:
        stored = handle.read(
            record.start, max(0, min(info.compress_size, handle.size - record.start))
        )
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, record.size + 1)
        except (zlib.error, OverflowError):
            data = b""
        if len(data) == record.size:
            return memoryview(data)
    raise damaged(handle.name, "its data does not decompress", record.start)


def _local_header(handle: ReadHandle, offset: int) -> tuple[int, ...] | None:
    if not 0 <= offset <= handle.size - _LOCAL.size:
        return None
    magic, *fields = _LOCAL.unpack(handle.read(offset, _LOCAL.size))
    return tuple(fields) if magic == ZIP_MAGIC else None


def scan_members(handle: ReadHandle) -> Iterator[zipfile.ZipInfo]:
    """The whole members of an archive that has lost its directory, from its first byte on."""
    offset = 0
    while header := _local_header(handle, offset):
        flags, method, crc, stored, size, name_size, extra_size = header
        start = offset + _LOCAL.size + name_size + extra_size
        if start > handle.size or method != zipfile.ZIP_STORED:
            return
        end = start + stored
        if flags & _HAS_DESCRIPTOR:
            found = _find_descriptor(handle, start)
            if found is None:
                return
            crc, size, end = found
        name = handle.read(offset + _LOCAL.size, name_size).decode(errors="replace")
        info = zipfile.ZipInfo(name)
        info.header_offset, info.CRC, info.file_size, info.compress_size = offset, crc, size, size
        yield info
        offset = end


def _find_descriptor(handle: ReadHandle, start: int) -> tuple[int, int, int] | None:
    """The checksum, size and end of a member: they follow its data, and state its length."""
    position, step = start, 4096
    while position < handle.size:
        block = handle.read(position, min(step + 24, handle.size - position))
        at = -1
        while 0 <= (at := block.find(_DESCRIPTOR, at + 1)) < step:
            size = position + at - start
            for width in 8, 4:
                if block[at + 8 : at + 8 + 2 * width] == 2 * (size % 256**width).to_bytes(
                    width, "little"
                ):
                    crc = int.from_bytes(block[at + 4 : at + 8], "little")
                    return crc, size, position + at + 8 + 2 * width
        position, step = position + step, min(4 * step, BLOCK)
    return None
