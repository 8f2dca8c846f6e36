"""Writes one container: the header, tensors through the native pipeline, and the manifest."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import repeat
from typing import Literal

import numpy as np
import torch

from ckptfast import _native
from ckptfast.format.bases import Records
from ckptfast.format.container import Role, encode_header, encode_manifest
from ckptfast.format.schema import (
    CHUNK,
    ChunkTable,
    Summary,
)
from ckptfast.pipeline import resources
from ckptfast.pipeline.devices import ELEMENTS, current_streams, native_device
from ckptfast.pipeline.staging import gather
from ckptfast.pipeline.table import STRIDED, TensorTable, changed_error
from ckptfast.pipeline.transfer import (
    HOST,
    PRIOR,
    Callback,
    Transfer,
    log_pin_refused,
    translated,
)
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import WriteHandle

Compression = Literal["auto", "none", "fast", "max"]

_NO_PRIORS = np.zeros(0, PRIOR)
_ON_THE_GPU = (
    "If another CUDA stream, thread or process writes to it, wait for that work before you save, "
    "or save a clone. With overlap=True, only optimizer.step() may write to parameters and "
    "optimizer state after a save: call wait() before any other write, or turn overlap off."
)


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
            self._native.set_header(self._header)
        except BaseException:
            handle.abort()
            raise
        self._transfer = Transfer(self._native, "write", handle.name, sink)

    def __enter__(self) -> ContainerWriter:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._transfer.close()
        finally:
            self._handle.abort()

    def write(
        self, table: TensorTable, priors: Records | None = None, owners: object = None
    ) -> ChunkTable:
        """Hash and store the chunks of ``table``, and return a chunk record for each of its rows.

        ``priors`` has a ``PRIOR`` for each row, and ``owners`` own the memory that those point to.
        A chunk that is not stored has a stored size of 0.

        A chunk that a GPU has hashed is read only if it is to be stored, and must then have the
        same hash on the host.
        """
        table = table.described()
        if not table.has(STRIDED):
            return self._write_batch(table, _NO_PRIORS if priors is None else priors, owners)
        written = [
            self._write_batch(table[rows], _NO_PRIORS if priors is None else priors[rows], owners)
            for rows in table.batches(STRIDED)
        ]
        return np.concatenate(written)

    def _write_batch(self, table: TensorTable, priors: Records, owners: object) -> ChunkTable:
        """Write rows whose strided chunks fit into one staging buffer."""
        if table.has(STRIDED):
            table.owners = table.owners, _make_dense(table)
        table.hash_on_gpus(self._handle.name)
        if not (hashed := table.rows["hashed"]).any():
            return self._write_rows(table, priors, owners)
        hashes, to_store = table.gpu_hashes(self._meter), table.rows["store"]
        if len(priors):
            to_store = to_store & ~(priors["reusable"] & (priors["raw_hash"] == hashes).all(axis=1))
        rows, to_read = np.zeros(len(table), CHUNK), to_store | ~hashed
        rows["raw_hash"], rows["raw_size"] = hashes, table.rows["size"]
        self._meter.advance(table.nbytes(~to_read))
        priors = priors[to_read] if len(priors) else priors
        rows[to_read] = self._write_rows(table[to_read], priors, owners)
        for piece in table.rows["piece"][hashed & (rows["raw_hash"] != hashes).any(axis=1)]:
            raise changed_error(table.paths[piece], self._handle.name, _ON_THE_GPU)
        return rows

    def _write_rows(self, table: TensorTable, priors: Records, owners: object) -> ChunkTable:
        """Pass dense rows through the engine."""
        regions, firsts = table.regions()
        dtypes = map(table.dtypes.__getitem__, table.rows["piece"][firsts].tolist())
        regions["element"] = list(map(ELEMENTS.get, dtypes, repeat(0)))
        return self.write_regions(regions, priors, (table, owners))

    def write_regions(self, regions: Records, priors: Records, owners: object) -> ChunkTable:
        """Do what ``write`` does for ``REGION``s of raw memory, which ``owners`` keep alive."""
        streams = current_streams(set(regions["device"].tolist()))
        self._transfer.run(
            lambda: self._native.submit(owners, regions, streams, priors), self._meter
        )
        if streams and self._native.pin_refused():
            log_pin_refused()
        rows = np.frombuffer(self._native.rows(), CHUNK)
        self._tables.append(rows[rows["stored_size"] > 0])
        return rows

    def move_to_background(self) -> None:
        """Leave to training its share of the cores from now on."""
        self._native.set_cores(resources.cores(background=True))

    def finish(self, summary: Summary, sections: Mapping[str, bytes]) -> tuple[int, bytes]:
        """End the file with its manifest, and return its size and its digest.

        Unless ``sections`` has a chunk table, it gets one of the chunks that were stored.
        """
        table = b"".join(rows.tobytes() for rows in self._tables)
        manifest, digest = encode_manifest(
            self._header, self._native.position(), summary, {"chunks": table, **sections}
        )
        self._transfer.run(lambda: self._native.submit_last(manifest), self._meter)
        return self._native.position(), digest

    def commit(self) -> None:
        """Make the finished file durable, and put it in place."""
        self._transfer.close()
        self._handle.commit()


def _make_dense(table: TensorTable) -> list[torch.Tensor]:
    """Copy the strided rows into new dense tensors, point the rows at those, and return them."""
    rows, copies = table.rows, []
    strided = np.flatnonzero(rows["state"] == STRIDED)
    for first, end in zip(*table[strided].runs(), strict=True):
        run = strided[first:end]
        tensor, starts = table.tensors[rows["piece"][run[0]]], rows["start"][run]
        device, count = native_device(tensor), int(rows["size"][run].sum()) // tensor.itemsize
        dense = torch.empty(
            count, dtype=tensor.dtype, device="cpu" if device is None else tensor.device
        )
        gather(dense, tensor, int(starts[0]) // tensor.itemsize)
        copies.append(dense)
        table.point_at(
            run, starts - starts[0] + dense.data_ptr(), HOST if device is None else device
        )
    return copies
