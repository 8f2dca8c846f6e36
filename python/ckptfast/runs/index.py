"""A copy of a run's summaries in one file, so that listing a long run takes a few requests.

It is only a hint. A row is believed only while the storage lists the very version of the file that
the row was read from. An index that is absent, stale or damaged merely makes listing slower.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace

import zstandard

from ckptfast.errors import CheckpointError
from ckptfast.format import limits
from ckptfast.format.container import digest
from ckptfast.format.names import INDEX_NAME, ROOT_NAME, parse_step_name
from ckptfast.format.schema import Summary
from ckptfast.runs.entries import RunEntry, State
from ckptfast.storage.base import Location

SHORT_RUN = 8
"""With fewer steps than this, reading them all is as quick."""
_DIGEST_BYTES = 16


def read_index(run: Location, version_tags: Mapping[str, str]) -> dict[int, RunEntry]:
    """By step, the entries that the index has and that ``version_tags`` shows to be unchanged."""
    try:
        with closing((run / INDEX_NAME).open()) as handle:
            data = handle.read(0, min(handle.size, limits.SECTION_BYTES))
        if digest(data[_DIGEST_BYTES:]) != data[:_DIGEST_BYTES]:
            return {}
        reader = zstandard.ZstdDecompressor().stream_reader(data[_DIGEST_BYTES:])
        return {
            step: RunEntry(
                run / name, step, State.WHOLE, Summary.from_json(fields), int(size), version_tag=tag
            )
            for name, tag, size, fields in json.loads(reader.read(limits.SECTION_BYTES))
            if tag
            and tag == version_tags.get(name, version_tags.get(f"{name}/{ROOT_NAME}"))
            and (step := parse_step_name(name)) is not None
        }
    except (CheckpointError, zstandard.ZstdError, ValueError, TypeError, RecursionError):
        return {}


def write_index(run: Location, entries: Iterable[RunEntry]) -> None:
    """The summaries lose their ``metadata``, which may be large and which no listing shows."""
    rows = [
        [e.location.name, e.version_tag, e.stored_bytes, replace(e.summary, metadata={}).to_json()]
        for e in entries
        if e.summary is not None and e.version_tag is not None
    ]
    data = zstandard.compress(json.dumps(rows).encode(), 1)
    (run / INDEX_NAME).publish(digest(data) + data)
