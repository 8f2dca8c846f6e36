"""Copies a tree and its tensors into a single ckptfast file. No value is built on the way."""

from __future__ import annotations

import os
from contextlib import closing

from ckptfast.format.container import Role
from ckptfast.format.contents import dict_node, entries_in, index_sections, tree_sections
from ckptfast.format.nodes import Node
from ckptfast.format.tables import is_table
from ckptfast.format.walk import renumber, rewrite, tensor_ids, with_tables
from ckptfast.pipeline.table import Part, TensorTable
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.ranks.operation import Operation
from ckptfast.reading.batches import read_batches
from ckptfast.records import KeyPath
from ckptfast.reports import ConvertResult
from ckptfast.runtime.progress import Meter
from ckptfast.saving.request import (
    CommitIdentity,
    Destination,
    SaveOptions,
    SaveRequest,
)
from ckptfast.storage.syncing import Syncer
from ckptfast.tools.convert.conversion import Conversion


def _checked(node: Node, path: KeyPath) -> Node:
    """Return the node, after checking it if it is a column table, so that no damage is copied."""
    if is_table(node):
        node["v"].check()
    return node


def write(conversion: Conversion, tree: Node) -> ConvertResult:
    """Write the tree, its tensors and the conversion's ``extra`` as one ckptfast file."""
    checkpoint, settings = conversion.checkpoint, conversion.settings
    source = checkpoint.summary
    entries = entries_in(tree, checkpoint.tensors)
    entries |= {n: entries.get(n, checkpoint.tensors[n]) for n in tensor_ids(conversion.extra)}
    numbers = {id_: number for number, id_ in enumerate(entries)}
    trees = {
        "tree": with_tables(renumber(rewrite(tree, _checked), numbers.__getitem__)),
        "extra": renumber(conversion.extra, numbers.__getitem__),
    }
    sections = {
        **index_sections(list(entries.values()), checkpoint.left_out),
        **tree_sections(dict_node(trees)),
    }
    options = SaveOptions(
        compression=settings.compression,
        metadata={**source.metadata, **conversion.metadata},
    )
    identity = CommitIdentity(step=source.step, metrics=source.metrics)
    request = SaveRequest(Operation(), [Destination(conversion.target)], options, identity)
    raw_bytes = conversion.raw_bytes(entries)
    with conversion.metered(entries) as meter:
        handle = conversion.target.create(raw_bytes)
        silent = Meter(settings.timeout, raw_bytes)
        with (
            ContainerWriter(
                handle, Role.SINGLE, os.urandom(16), options.compression, False, silent
            ) as writer,
            closing(read_batches(checkpoint, entries, meter)) as batches,
        ):
            finite, syncer = True, Syncer(handle, handle.name, settings.timeout)
            for batch in batches:
                parts = [Part(flat, 0, flat.nbytes, entries[at.tensor].kind) for at, flat in batch]
                table = TensorTable.of(parts)
                finite &= table.is_finite(written := writer.write(table))
                syncer.wrote(int(written["stored_size"].sum()))
            size, _ = writer.finish(request.summary(raw_bytes=raw_bytes, finite=finite), sections)
            syncer.finish()
            writer.commit()
    return conversion.result(list(entries), size)
