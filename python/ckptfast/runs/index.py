"""A copy of a run's summaries in one file, so that listing a long run takes a few requests.

It is only a hint. A row is believed only while the storage lists the very version of the file that
the row was read from. An index that is absent, stale or damaged merely makes listing slower.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import zstandard

from ckptfast.errors import CheckpointError
from ckptfast.format import limits
from ckptfast.format.container import digest
from ckptfast.format.names import INDEX_NAME, ROOT_NAME, parse_step_name
from ckptfast.format.schema import Summary
from ckptfast.runs.entries import RunEntry, State, find_entry
from ckptfast.storage.base import Location

SHORT_RUN = 8
"""With fewer steps than this, reading them all is as quick."""
_DIGEST_BYTES = 16
_WRITE_EVERY = 4
"""Commits. Each that the index lacks costs a listing a few requests."""


def read_index(run: Location, version_tags: Mapping[str, str]) -> dict[int, RunEntry]:
    """Return, by step, the entries of the index that ``version_tags`` shows to be unchanged."""
    try:
        data = (run / INDEX_NAME).read_bytes(limits.SECTION_BYTES)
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
    """Replace the index. It omits each ``metadata``, which may be large and no listing shows."""
    rows = [
        [e.location.name, e.version_tag, e.stored_bytes, replace(e.summary, metadata={}).to_json()]
        for e in entries
        if e.summary is not None and e.version_tag is not None
    ]
    data = zstandard.compress(json.dumps(rows).encode(), 1)
    (run / INDEX_NAME).publish(digest(data) + data)


class IndexWriter:
    """Keeps the index of a run nearly up to date, for the process that commits to the run."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._entries: dict[int, RunEntry] = {}
        self._unwritten: set[int] = set()

    def reset(self, entries: Iterable[RunEntry], indexed: Container[int]) -> None:
        """Start from a listing, in which the steps in ``indexed`` came from the index."""
        self._entries = {entry.step: entry for entry in entries if entry.version_tag}
        self._unwritten = {step for step in self._entries if step not in indexed}

    def forget(self, step: int, is_replaced: bool = False) -> None:
        """Note that a step has been deleted, or else saved anew."""
        self._entries.pop(step, None)
        self._unwritten.discard(step)
        if is_replaced and self._run.has_version_tags:
            self._unwritten.add(step)

    def write(self, steps: int, at_once: bool = False) -> None:
        """Write the index of a run with so many ``steps``, if it lacks enough to be worth that."""
        if len(self._unwritten) >= (1 if at_once else _WRITE_EVERY) and steps >= SHORT_RUN:
            with suppress(CheckpointError):  # It is only a hint.
                for step in self._unwritten - self._entries.keys():
                    if entry := find_entry(self._run, step):
                        self._entries[step] = entry
                write_index(self._run, self._entries.values())
            self._unwritten.clear()
