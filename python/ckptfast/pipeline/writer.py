"""Writes one container: the header, tensors through the native pipeline, and the manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from ckptfast import _native
from ckptfast.format.bases import Records
from ckptfast.format.container import Role, encode_header, encode_manifest
from ckptfast.format.schema import (
    CHUNK,
    CHUNK_SIZE,
    HAS_INFINITY,
    HAS_NAN,
    ChunkTable,
    Kind,
    Summary,
    TensorEntry,
    chunk_count,
)
from ckptfast.pipeline import resources
from ckptfast.pipeline.devices import ELEMENTS, current_streams, dense_device, native_device
from ckptfast.pipeline.staging import STAGING_BYTES, gather
from ckptfast.pipeline.transfer import (
    HOST,
    PRIOR,
    REGION,
    Callback,
    Transfer,
    log_pin_refused,
    translated,
)
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import WriteHandle

_Region = tuple[int, int, int, int, bool]

# Masks hold infinities, and so does a best loss so far. Some buffers start out as NaN.
_FAULTS = {
    "weight": HAS_NAN | HAS_INFINITY,
    "optimizer": HAS_NAN | HAS_INFINITY,
    "other": HAS_NAN,
    "buffer": 0,
}


class ContainerWriter:
    """A context manager that owns ``handle``. Leaving it before ``commit`` discards the file.

    ``meter.total`` serves as the estimate of the file's size.
    """

    def __init__(
        self,
        handle: WriteHandle,
        role: Role,
        save_id: bytes,
        compression: Compression,
        background: bool,
        meter: Meter,
    ) -> None:
        self._handle = handle
        self._meter = meter
        self._header = encode_header(role, save_id)
        self._tables: list[ChunkTable] = []
        try:
            sink = Callback(lambda _, view: handle.write(view))
            mapped = handle.map_memory(meter.total)
            if handle.in_memory and compression == "auto":
                compression = "none"
            with translated("write", handle.name):
                self._native = _native.Writer(
                    sink if handle.fd is None else (handle.fd, *mapped) if mapped else handle.fd,
                    resources.write_mode(meter.total),
                    meter.total,
                    _native.Compression.__members__[compression],
                    resources.budget(background),
                )
        except BaseException:
            handle.abort()
            raise
        self._transfer = Transfer(self._native, "write", handle.name, sink)

    def __enter__(self) -> ContainerWriter:
        try:
            self._append(self._header, last=False)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._transfer.close()
        finally:
            self._handle.abort()

    def write(
        self, parts: Sequence[Part], priors: Records | None = None, owners: object = None
    ) -> ChunkTable:
        """Hash and store the parts. The result has a row for each of their chunks, in order.

        ``priors`` has a ``PRIOR`` for each chunk, and ``owners`` own the memory that those point
        to. A chunk that is not stored has a stored size of 0. The tensors must be detached from the
        user's, so that an assignment to ``.data`` cannot free their memory.
        """
        tables: list[ChunkTable] = []
        regions: list[_Region] = []
        in_use: list[object] = [parts, owners]
        left, staged = np.zeros(0, PRIOR) if priors is None else priors, 0
        for tensor, start, stop, _, store, _, _, _, _ in parts:
            element = ELEMENTS.get(tensor.dtype, 0)
            device = dense_device(tensor)
            if device is not None:
                regions.append((tensor.data_ptr() + start, stop - start, device, element, store))
                continue
            device = native_device(tensor)
            for at in range(start, stop, STAGING_BYTES):
                size = min(STAGING_BYTES, stop - at)
                if staged + size > STAGING_BYTES:
                    tables.append(self.write_regions(np.array(regions, REGION), left, in_use))
                    regions, staged, in_use = [], 0, [parts, owners]
                    left = left[len(tables[-1]) :]
                dense = _densify(tensor, at, size, torch.device("cpu") if device is None else None)
                in_use.append(dense)
                where = HOST if device is None else device
                regions.append((dense.data_ptr(), size, where, element, store))
                staged += size
        tables.append(self.write_regions(np.array(regions, REGION), left, in_use))
        return np.concatenate(tables)

    def write_regions(self, regions: Records, priors: Records, owners: object) -> ChunkTable:
        """``write``, for raw memory. It takes as many of ``priors`` as it has chunks."""
        priors = priors[: int(((regions["size"] + (CHUNK_SIZE - 1)) // CHUNK_SIZE).sum())]
        streams = current_streams(set(regions["device"].tolist()))
        self._transfer.run(
            lambda: self._native.submit(owners, regions, streams, priors), self._meter
        )
        if streams and self._native.pin_refused():
            log_pin_refused()
        rows = np.frombuffer(self._native.rows(), CHUNK)
        self._tables.append(rows[rows["stored_size"] > 0])
        return rows

    def finish(self, summary: Summary, sections: Mapping[str, bytes]) -> tuple[int, bytes]:
        """End the file with its manifest, and return its size and its digest.

        Unless ``sections`` has a chunk table, it gets one of the chunks that were stored.
        """
        table = b"".join(rows.tobytes() for rows in self._tables)
        manifest, digest = encode_manifest(
            self._header, self._native.position(), summary, {"chunks": table, **sections}
        )
        self._append(manifest, last=True)
        return self._native.position(), digest

    def _append(self, data: bytes, last: bool) -> None:
        self._transfer.run(lambda: self._native.submit_bytes(data, last), self._meter)

    def commit(self) -> None:
        self._transfer.close()
        self._handle.commit()


def _densify(
    tensor: torch.Tensor, start: int, size: int, device: torch.device | None
) -> torch.Tensor:
    item = tensor.element_size()
    dense = torch.empty(size // item, dtype=tensor.dtype, device=device or tensor.device)
    gather(dense, tensor, start // item)
    return dense


def is_finite(parts: Sequence[Part], rows: ChunkTable) -> bool:
    """Whether the rows that ``write`` gave for these parts show no sign of a diverged run."""
    if not rows["flags"].any():
        return True
    faults = np.repeat(
        [_FAULTS[part.kind] for part in parts],
        [chunk_count(part.stop - part.start) for part in parts],
    )
    return not (rows["flags"] & faults).any()


Compression = Literal["auto", "none", "fast", "max"]


class Part(NamedTuple):
    """Bytes ``start`` to ``stop`` of a local tensor of any strides, taken in row-major order.

    ``start`` is a multiple of the chunk size, and so is ``stop`` unless it is the tensor's end.
    """

    tensor: torch.Tensor
    start: int
    stop: int
    kind: Kind = "other"
    store: bool = True
    """False to hash the bytes without writing them."""
    settled: bool = False
    """Whether an earlier save has these bytes, so that a snapshot leaves them where they are."""
    entry: TensorEntry | None = None
    wrapper: torch.Tensor | None = None
    """The ``DTensor`` that the tensor belongs to. It has a version counter of its own."""
    version: int | None = None
    """The sum of the two version counters at the call, or ``None`` if the tensor is not live."""
