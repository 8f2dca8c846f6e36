"""Encodes and parses one ckptfast file: a whole checkpoint, a shard or a root.

A file is a header, the chunks, the compressed sections of the manifest, a JSON summary and a
footer. docs/reference/format specifies it.
"""

from __future__ import annotations

import enum
import hashlib
import struct
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import zstandard

from ckptfast.errors import (
    CorruptCheckpointError,
    UnsupportedFormatError,
    UnsupportedTypeError,
    corrupt,
)
from ckptfast.format import limits, tables
from ckptfast.format.json_text import decode_json, encode_json, too_large_a_tree, too_many_brackets
from ckptfast.format.schema import (
    CHUNK,
    CHUNK_SIZE,
    ChunkTable,
    MalformedError,
    NewerFormatError,
    Summary,
    excess_of_bases,
)
from ckptfast.records import Problem
from ckptfast.version import __version__

MAGIC = b"\x89CKPTF\r\n"
END_MAGIC = b"CKPTFEND"
VERSION = 1
LARGE_TREE = "large_tree"
INCREMENTAL = "incremental"
LAYOUTS = "stretches", "box_sets"
TABLES = "tables"
TABLE_LISTS = "table_lists"
FEATURES = (LARGE_TREE, INCREMENTAL, *LAYOUTS, TABLES, TABLE_LISTS)
"""Those that this release implements."""
_SMALL_JSON = ("summary", "tensors", "strides", "left_out", "extra", "layouts", "ranks")
_ROWS_PER_PAGE = 4096
FRAME_SIZE = _ROWS_PER_PAGE * CHUNK.itemsize
_HEADER = struct.Struct("<8sHB5x16s")
_LOCATOR = struct.Struct("<QQ")
HEADER_SIZE = _HEADER.size + 16
FOOTER_SIZE = _LOCATOR.size + 16 + len(END_MAGIC)
_TAIL_SIZE = 64 << 10  # Read with the footer: it often holds the whole manifest.
_PAGES_PER_READ = 64
_LONGEST_PADDING = 4095
_BASE_SIZE = 40  # Of a row of the section "bases".


class Role(enum.IntEnum):
    """Whether a file is a whole checkpoint, one rank's shard, or the root that lists the shards."""

    SINGLE = 0
    SHARD = 1
    ROOT = 2


_ROLES = frozenset(Role)


class _Coders(threading.local):
    """A thread's zstd contexts, which take longer to make than a small section takes to code."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_coders = _Coders()


class ByteSource(Protocol):
    """An open file on any storage, from which byte ranges can be read."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    def read(self, offset: int, size: int) -> bytes: ...


def damaged(file: str, cause: str, offset: int | None = None) -> CorruptCheckpointError:
    """Return the error to raise for a damaged file, with the cause and a remedy in its message."""
    return corrupt(
        f"{file} is damaged: {cause}. Use an earlier checkpoint, or copy it again.",
        Problem(file=file, cause=cause, offset=offset),
    )


class _FileErrors:
    """A context that turns ``MalformedError`` and ``NewerFormatError`` into public errors.

    It is a class since it is entered for each tensor, and a generator takes five times as long.
    """

    def __init__(self, file: str, writer: str = "") -> None:
        self.file, self.writer = file, writer

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            return
        if isinstance(error, MalformedError):
            raise damaged(self.file, str(error)) from None
        if isinstance(error, NewerFormatError):
            wanted = f"ckptfast>={self.writer}" if self.writer else "a newer ckptfast"
            raise UnsupportedFormatError(
                f"{self.file} is too new for ckptfast {__version__}: {error}. Install {wanted}."
            ) from None


def parsing(file: str, writer: str) -> AbstractContextManager[None]:
    """Return a context that turns parse errors into public errors that name ``file``.

    ``writer`` is the ckptfast version that wrote it, which is suggested if the file is too new.
    """
    return _FileErrors(file, writer)


def digest(data: bytes | memoryview) -> bytes:
    """Return the 16-byte BLAKE2b hash that protects headers and manifests."""
    return hashlib.blake2b(data, digest_size=16).digest()


def encode_header(role: Role, save_id: bytes) -> bytes:
    """Return the first bytes of a file: its magic, version, role and save id, and their hash."""
    fields = _HEADER.pack(MAGIC, VERSION, role, save_id)
    return fields + digest(fields)


def encode_manifest(
    header: bytes, offset: int, summary: Summary, sections: Mapping[str, bytes]
) -> tuple[bytes, bytes]:
    """Return the bytes that end a file whose chunks end at ``offset``, and the file's digest."""
    if excess := excess_of_bases(summary.bases):
        raise UnsupportedTypeError(
            f"the checkpoint would need {excess}. Save without incremental=."
        )
    frames: list[bytes] = []
    table = {}
    for name, data in sections.items():
        check_section(name, data)
        own = _encode_frames(name, data)
        table[name] = {"size": len(data), "frames": [[len(f), digest(f).hex()] for f in own]}
        frames += own
    features = [LARGE_TREE] if too_many_brackets(sections.get("tree", b"")) else []
    features += [INCREMENTAL] * bool(summary.bases or "bases" in sections)
    features += [kind for kind in LAYOUTS if encode_json(kind) in sections.get("layouts", b"")]
    features += [TABLES] if tables.MARK in sections.get("tree", b"") else []
    features += (
        [TABLE_LISTS] if TABLES in features and tables.LISTS_MARK in sections["tree"] else []
    )
    text = encode_json({**summary.to_json(), "features": features, "sections": table})
    check_section("summary", text)
    locator = _LOCATOR.pack(offset + sum(map(len, frames)), len(text))
    file_digest = digest(header + text + locator)
    return b"".join([*frames, text, locator, file_digest, END_MAGIC]), file_digest


def _encode_frames(name: str, data: bytes) -> list[bytes]:
    """Compress a section into zstd frames, leaving some raw if a reader would refuse the ratio."""
    starts = range(0, len(data), FRAME_SIZE)
    frames = [_coders.compressor.compress(data[start : start + FRAME_SIZE]) for start in starts]
    stored = sum(map(len, frames))
    for number, start in enumerate(starts):
        if not _expands_too_far(name, len(data), stored):
            break
        plain = _plain_frame(data[start : start + FRAME_SIZE])
        stored += len(plain) - len(frames[number])
        frames[number] = plain
    return frames


def _plain_frame(data: bytes) -> bytes:
    """Return ``data`` as an uncompressed zstd frame, which the library has no setting for."""
    parts = [zstandard.FRAME_HEADER, b"\xa0", struct.pack("<I", len(data))]  # One sized segment.
    for start in range(0, len(data), zstandard.BLOCKSIZE_MAX):
        block = data[start : start + zstandard.BLOCKSIZE_MAX]
        is_last = start + len(block) == len(data)
        parts += [(len(block) << 3 | is_last).to_bytes(3, "little"), block]
    return b"".join(parts)


def _expands_too_far(name: str, size: int, stored: int) -> bool:
    """Return whether a section's compression ratio is over the limit that readers enforce.

    The chunk table is exempt: it is bounded by the chunks that the file has bytes for.
    """
    return name != "chunks" and size > limits.EXPANSION_GRACE + limits.EXPANSION * stored


def _section_limit(name: str) -> int:
    """Return the most bytes that a section may have when it is decoded."""
    return limits.CHUNKS * CHUNK.itemsize if name == "chunks" else limits.SECTION_BYTES


def check_section(name: str, data: bytes) -> None:
    """Raise ``UnsupportedTypeError`` if a section or the summary is too large for a reader."""
    limit = limits.SUMMARY_BYTES if name == "summary" else _section_limit(name)
    if len(data) > limit:
        cause = f"take {len(data)} bytes, over the limit of {limit}"
    elif name == "tree" and too_large_a_tree(data):
        cause = f"hold over {limits.LARGE_TREE_BRACKETS} lists and mappings, which is the limit"
    elif name in _SMALL_JSON and too_many_brackets(data):
        cause = f"hold over {limits.BRACKETS} lists and mappings, which is the limit"
    else:
        return
    raise UnsupportedTypeError(
        f"the {name} section of the manifest would {cause}. Keep bulk data in tensors or NumPy "
        "arrays, or split the checkpoint."
    )


@dataclass(frozen=True)
class _Section:
    """The decoded size of one section of the manifest, and where its frames are in the file."""

    size: int
    frames: list[tuple[int, int, str]]  # Offset, stored size, digest.


class Container:
    """An open file, with its header, footer and summary checked. Sections are read on demand."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.name = source.name
        self._errors = _FileErrors(self.name)
        self._tail_offset = max(0, source.size - _TAIL_SIZE)
        self._tail = source.read(self._tail_offset, source.size - self._tail_offset)
        self._pages: set[int] = set()
        self._fields: dict[str, memoryview] = {}
        with self.parsing():
            self._open()

    def parsing(self) -> AbstractContextManager[None]:
        """Return a context that turns parse errors into public errors that name this file."""
        return self._errors

    def _read(self, offset: int, size: int) -> bytes:
        """Return a byte range of the file, from the cached tail if it lies there."""
        start = offset - self._tail_offset
        return self._tail[start : start + size] if start >= 0 else self.source.read(offset, size)

    def _open(self) -> None:
        """Check the footer, header and summary, and set the attributes that come from them."""
        size = self.source.size
        if size < HEADER_SIZE + FOOTER_SIZE:
            raise MalformedError(f"it ends after {size} bytes with no footer, so it was cut off")
        locator = self._tail[-FOOTER_SIZE:][: _LOCATOR.size]
        offset, length = _LOCATOR.unpack(locator)
        fits = offset >= HEADER_SIZE and offset + length == size - FOOTER_SIZE
        if not self._tail.endswith(END_MAGIC):
            raise MalformedError(
                "it has its full size, but the last bytes of its footer have changed"
                if fits
                else f"it ends after {size} bytes with no footer: it was cut off, or its end was "
                "overwritten or added to"
            )
        header = self._read(0, HEADER_SIZE)
        magic, self.version, role, self.save_id = _HEADER.unpack_from(header)
        if magic != MAGIC or digest(header[: _HEADER.size]) != header[_HEADER.size :]:
            raise MalformedError("its header fails its checksum")
        self.digest = self._tail[-FOOTER_SIZE + _LOCATOR.size : -len(END_MAGIC)]
        if not fits:
            raise MalformedError("its footer does not match its size")
        if length > limits.SUMMARY_BYTES:
            raise MalformedError(f"its summary is over the limit of {limits.SUMMARY_BYTES} bytes")
        text = self._read(offset, length)
        if digest(header + text + locator) != self.digest:
            raise MalformedError("its summary fails its checksum")
        fields = decode_json(text, "summary")
        match fields:
            case {"writer": {"ckptfast": str(writer)}}:
                self._errors.writer = writer
        if self.version > VERSION:
            raise NewerFormatError(f"it has format version {self.version}")
        match fields:
            case {"features": list(needed)} if unknown := [f for f in needed if f not in FEATURES]:
                raise NewerFormatError(f"it needs the features {unknown}")
            case {"features": list(), "sections": dict(sections)} if (
                self.version and role in _ROLES
            ):
                self.features: list[str] = fields["features"]
                self.role = Role(role)
                self.summary = Summary.from_json(fields)
                self._locate_sections(sections, offset)
            case _:
                raise MalformedError("its summary or header is malformed")

    def _locate_sections(self, sections: dict[str, Any], end: int) -> None:
        """Check the summary's table of sections, and work out the file offset of each frame."""
        self._sections: dict[str, _Section] = {}
        for name, section in reversed(sections.items()):  # They end where the summary begins.
            match section:
                case {"size": int(size), "frames": list(frames)} if size >= 0:
                    pass
                case _:
                    raise MalformedError(f"its section {name!r} is malformed")
            if size > _section_limit(name):
                raise MalformedError(
                    f"its section {name!r} is over the limit of {_section_limit(name)} bytes"
                )
            located = []
            for frame in reversed(frames):
                match frame:
                    case [int(stored), str(checksum)] if 0 < stored <= 2 * FRAME_SIZE:
                        end -= stored
                        located.append((end, stored, checksum))
                    case _:
                        raise MalformedError(f"a frame of its section {name!r} is malformed")
            if len(frames) != -(-size // FRAME_SIZE) or end < HEADER_SIZE:
                raise MalformedError(f"the frames of its section {name!r} do not match its size")
            if _expands_too_far(name, size, sum(stored for _, stored, _ in located)):
                raise MalformedError(f"its section {name!r} is over the limit for its stored size")
            self._sections[name] = _Section(size, located[::-1])
        self.data_end = end

    def section_names(self) -> list[str]:
        return list(self._sections)

    def section_size(self, name: str) -> int:
        """Return the decoded size of a section in bytes. Raise if the file has no such section."""
        if name not in self._sections:
            raise damaged(self.name, f"it has no section {name!r}")
        return self._sections[name].size

    def section(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """Return decoded bytes ``start`` to ``stop`` of a section, reading only their frames."""
        size = self.section_size(name)
        stop = size if stop is None else min(stop, size)
        if start >= stop:
            return b""
        first = start // FRAME_SIZE
        frames = self._sections[name].frames[first : -(-stop // FRAME_SIZE)]
        base = frames[0][0]
        stored = memoryview(self._read(base, frames[-1][0] + frames[-1][1] - base))
        with self.parsing():
            raw = b"".join(
                _decode_frame(
                    stored[offset - base :][:length],
                    checksum,
                    min(FRAME_SIZE, size - number * FRAME_SIZE),
                    f"its section {name!r}, at byte {offset},",
                )
                for number, (offset, length, checksum) in enumerate(frames, first)
            )
        return raw[start - first * FRAME_SIZE : stop - first * FRAME_SIZE]

    def json(self, name: str) -> Any:
        """Return a section parsed as JSON. Column tables in the tree are parsed only when used."""
        return self._json(name, lambda stored: tables.Table(stored, self._errors))

    def _json(self, name: str, table: Callable[[Any], tables.Table]) -> Any:
        """Parse a section as JSON, calling ``table`` to wrap each column table of the tree."""
        large = name == "tree" and LARGE_TREE in self.features
        hook = tables.reviver(table) if name == "tree" and TABLES in self.features else None
        with self.parsing():
            return decode_json(self.section(name), f"section {name!r}", large, hook)

    def check_tables(self) -> None:
        """Parse every column table of the tree, and raise if one is malformed."""
        found: list[tables.Table] = []

        def note(stored: Any) -> tables.Table:
            found.append(tables.Table(stored))
            return found[-1]

        if TABLES in self.features:
            self._json("tree", note)
        with self.parsing():
            for table in found:
                table.check()

    @cached_property
    def chunk_count(self) -> int:
        """The number of rows in the chunk table, checked against the size of the file."""
        count, rest = divmod(self.section_size("chunks"), CHUNK.itemsize)
        with self.parsing():
            # Each chunk takes a byte of the file: if not of its data, then of its manifest.
            if rest or count > (
                self.source.size if self.base_count else self.data_end - HEADER_SIZE
            ):
                raise MalformedError("its chunk table does not match its size")
        return count

    @cached_property
    def base_count(self) -> int:
        """The number of earlier shards that this one needs: 0 unless it is incremental."""
        if INCREMENTAL not in self.features or self.role != Role.SHARD:
            return 0
        count, rest = divmod(self.section_size("bases"), _BASE_SIZE)
        with self.parsing():
            if rest or count > limits.BASES:
                raise MalformedError("its list of bases has an impossible size")
        return count

    @cached_property
    def table(self) -> ChunkTable:
        """The whole chunk table. Rows are zero, and cost no memory, until ``chunks`` reads them."""
        return np.zeros(self.chunk_count, CHUNK)

    def chunks(self, start: int = 0, stop: int | None = None) -> ChunkTable:
        """Return rows ``start`` to ``stop`` of the chunk table, reading and checking them once."""
        stop = len(self.table) if stop is None else stop
        if not 0 <= start <= stop <= len(self.table):
            with self.parsing():
                raise MalformedError("its index names chunks that its chunk table lacks")
        per_page = _ROWS_PER_PAGE
        pages = [p for p in range(start // per_page, -(-stop // per_page)) if p not in self._pages]
        for at in range(0, len(pages), _PAGES_PER_READ):
            first, last = pages[at], pages[at : at + _PAGES_PER_READ][-1]
            data = self.section("chunks", first * FRAME_SIZE, (last + 1) * FRAME_SIZE)
            rows = np.frombuffer(data, CHUNK)
            with self.parsing():
                self._check_chunks(rows)
            self.table[first * per_page :][: len(rows)] = rows
            self._pages.update(range(first, last + 1))
        return self.table[start:stop]

    def total(self, field: str, start: int, stop: int) -> int:
        """Return the sum of a field over some rows of the chunk table. It is quick for a few."""
        if field not in self._fields:
            self._fields[field] = self.table[field].data
        column, page = self._fields[field], start // _ROWS_PER_PAGE
        is_read = page in self._pages and stop <= (page + 1) * _ROWS_PER_PAGE
        if not (is_read and start <= stop <= len(column)):
            self.chunks(start, stop)
        return sum(column[start:stop])

    def own_chunks(self) -> ChunkTable:
        """Return the rows of the chunks stored in this file, and not in a base, sorted by offset.

        Raise if they overlap, or leave a gap larger than padding.
        """
        rows = self.chunks() if "chunks" in self._sections else np.zeros(0, CHUNK)
        own = np.flatnonzero(rows["file"] == 0)
        rows = rows.take(own[np.argsort(rows["offset"][own])])
        offsets = rows["offset"].astype(np.int64)
        gaps = np.append(offsets, self.data_end) - np.append(
            HEADER_SIZE, offsets + rows["stored_size"]
        )
        if gaps.min() < 0 or gaps.max() > _LONGEST_PADDING:
            raise damaged(self.name, "its chunks overlap, or leave part of it unaccounted for")
        return rows

    def check_sizes(self, starts: npt.NDArray[np.int64], sizes: npt.NDArray[np.int64]) -> None:
        """Raise unless the chunks from each of ``starts`` on hold a tensor of that many bytes.

        It reads only the pages of the chunk table that those chunks are in.
        """
        counts = -(-sizes // CHUNK_SIZE)
        if starts.min() < 0 or (counts > self.chunk_count - starts).any():
            with self.parsing():
                raise MalformedError("its index names chunks that its chunk table lacks")
        ends = np.cumsum(counts)
        rows = np.repeat(starts - ends + counts, counts) + np.arange(ends[-1])
        pages = sorted(set((rows // _ROWS_PER_PAGE).tolist()) - self._pages)
        for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0]):
            firsts = [page * _ROWS_PER_PAGE for _, page in run]
            self.chunks(firsts[0], firsts[-1] + 1)
        stored = self.table["raw_size"][rows]
        needed = np.full(len(stored), CHUNK_SIZE)
        needed[ends[counts > 0] - 1] = (sizes[counts > 0] - 1) % CHUNK_SIZE + 1
        if (stored != needed).any():
            raise damaged(self.name, "the sizes of its chunks do not match its tensors")

    def _check_chunks(self, rows: ChunkTable) -> None:
        """Raise if a row of the chunk table has an impossible size, file number or offset."""
        stored, raw = rows["stored_size"], rows["raw_size"]
        if (
            (stored == 0) | (stored > raw) | (raw > CHUNK_SIZE) | (rows["file"] > self.base_count)
        ).any():
            raise MalformedError("its chunk table places a chunk outside the file")
        self.check_places(rows[rows["file"] == 0] if self.base_count else rows)

    def check_places(self, rows: ChunkTable) -> None:
        """Raise unless each of these chunks lies between this file's header and its manifest."""
        offset, end = rows["offset"], self.data_end
        if ((offset < HEADER_SIZE) | (offset > end) | (offset + rows["stored_size"] > end)).any():
            raise damaged(self.name, "its chunk table places a chunk outside the file")


def _decode_frame(frame: memoryview, checksum: str, size: int, what: str) -> bytes:
    """Decompress one zstd frame of a section, checking its checksum and its decoded size."""
    if digest(frame).hex() != checksum:
        raise MalformedError(f"{what} fails its checksum")
    try:
        if zstandard.frame_content_size(frame) == size:
            return _coders.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError:
        pass
    raise MalformedError(f"{what} does not decode to its stated size")
