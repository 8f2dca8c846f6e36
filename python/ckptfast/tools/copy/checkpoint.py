"""Copies one checkpoint with the copier of training, and keeps what an earlier attempt left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from ckptfast.errors import CheckpointNotFoundError, CorruptCheckpointError
from ckptfast.format.container import Container, damaged
from ckptfast.format.names import ROOT_NAME, parse_shard_name, shard_name
from ckptfast.format.schema import Summary
from ckptfast.reading.copying import check_stored, copy_container
from ckptfast.runs import step_folder
from ckptfast.runs.entries import RunEntry
from ckptfast.runs.inventory import SaveFiles
from ckptfast.runs.listing import needed_by_others
from ckptfast.runs.references import open_base
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import Latch, in_parallel
from ckptfast.saving.manifest import merge_bases
from ckptfast.storage.base import Location, ReadHandle, ReplacedError
from ckptfast.training.shard_copy import EarlierCopy, ShardCopier, parse_root, root_of_copy

T = TypeVar("T")
U = TypeVar("U")

_FILES_AT_ONCE = 4
"""Each takes up to 96 MiB of buffers."""
_DCP_MARKER = ".metadata"


class _Stopped(Exception):
    """Ends the copy of a file whose result nobody waits for."""


def side_by_side(copy: Callable[[T, Meter], U], items: Sequence[T], meter: Meter) -> list[U]:
    """Copy several files at a time. A failure or Ctrl-C ends the copies that are under way."""
    stop, errors = Latch(), list[BaseException]()

    def report(_done: int, _total: int) -> None:
        if stop.is_set or errors:
            raise _Stopped

    def attempt(item: T) -> U:
        try:
            return copy(item, shared)
        except BaseException as error:
            errors.append(error)
            raise

    shared, shown = Meter(meter.timeout, report=report), 0

    def show() -> None:
        nonlocal shown
        before, shown = shown, shared.done
        meter.advance(shown - before)

    try:
        return in_parallel(attempt, items, show, _FILES_AT_ONCE, show, stop)
    except _Stopped:
        raise errors[0] from None


def is_same_save(first: Summary | None, second: Summary | None) -> bool:
    """Return whether two summaries are of one checkpoint or its copies, wherever the bases are."""
    if first is None or second is None:
        return False
    return repr(replace(first, bases=())) == repr(replace(second, bases=()))  # NaN equals NaN.


def shard_names(save_id: bytes, summary: Summary) -> set[str]:
    """Return the names of a checkpoint's shards and bases."""
    own = {shard_name(save_id, rank) for rank in range(summary.world_size)}
    return own.union(*(base.names() for base in summary.bases))


class KnownShards:
    """The shards in the steps of the destination, which later steps can have as their bases."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, int], list[int]] = defaultdict(list)
        self.committed: set[str] = set()
        """The paths of the steps that were whole when the copy began."""
        self.sound: set[str] = set()
        """The paths of the files that have been written or checked since then."""
        self.damaged: dict[tuple[bytes, str], CorruptCheckpointError] = {}
        """The source's bad files, by digest and version. Many steps may share one."""

    def add(self, step: int, names: Iterable[str]) -> None:
        for save_id, rank in filter(None, map(parse_shard_name, names)):
            self._steps[save_id.hex(), rank].append(step)

    def before(self, step: int, summary: Summary) -> EarlierCopy | None:
        """Return where steps below ``step`` have a checkpoint's bases, the last written first."""

        def owners(rank: int) -> Iterable[tuple[str, int]]:
            for base in summary.bases:
                steps = self._steps.get((base.save_id, rank), ())
                yield from [(base.save_id, owner) for owner in steps if owner < step][-1:]

        bases = merge_bases([list(owners(rank)) for rank in range(summary.world_size)])
        return EarlierCopy(max(base.step or 0 for base in bases), bases) if bases else None


@dataclass(frozen=True)
class _ResumingCopier(ShardCopier):
    """Copies shards into the folder ``place``, but for those that are there already."""

    place: Location
    known: KnownShards
    present: set[str]
    """The names in ``place`` before the copy."""

    def _reuse_base(self, save_id: bytes, rank: int, digest: bytes, total: int) -> int | None:
        is_present = shard_name(save_id, rank) in self.present
        return None if is_present else super()._reuse_base(save_id, rank, digest, total)

    def _target(self, path: str) -> Location:
        return self.place / path.rpartition("/")[2]

    def _copy_file(self, source: ReadHandle, path: str, digest: bytes) -> int:
        target, written = self._target(path), 0
        key = digest, source.name if source.fd is None else source.version()
        if key in self.known.damaged:
            raise self.known.damaged[key]
        if not self._is_in_place(target, digest):
            try:
                written = super()._copy_file(source, path, digest)
            except CorruptCheckpointError as error:
                self.known.damaged[key] = error
                raise
        self.known.sound.add(str(target))
        self.known.add(self.files.step, [target.name])
        return written

    def _is_in_place(self, target: Location, digest: bytes) -> bool:
        if target.name not in self.present:
            return False
        with closing(target.open()) as found:
            return _is_sound(found, digest, self.meter)

    def _spot_check(self, base: ReadHandle, digest: bytes, total: int) -> bool:
        """Check each base once, and in full unless it is in a step that was committed."""
        if base.name in self.known.sound:
            return True
        if base.name.rpartition("/")[0] in self.known.committed:
            is_sound = super()._spot_check(base, digest, total)
        else:
            is_sound = _is_sound(base, digest, self.meter)
        if is_sound:
            self.known.sound.add(base.name)
        return is_sound


def _is_sound(handle: ReadHandle, digest: bytes, meter: Meter) -> bool:
    """Return whether a file is the one with this digest, and sound in every byte."""
    with suppress(CorruptCheckpointError):
        if (file := Container(handle)).digest == digest:
            for name in file.section_names():
                file.section(name)
            check_stored(handle, 0, handle.size, meter)
            return True
    return False


def copy_file(entry: RunEntry, place: Location, meter: Meter) -> int:
    """Copy a checkpoint that is a single file, and return how many bytes were written."""
    with closing(entry.location.open()) as source:
        file = Container(source)
        _check_unchanged(entry, file)
        copy_container(source, place, meter, file.digest)
        return source.size


def copy_folder(
    entry: RunEntry,
    place: Location,
    known: KnownShards,
    meter: Meter,
    begin: Callable[[set[str]], object] = len,
) -> int:
    """Copy a folder of shards, its root last, and return how many bytes were written.

    The caller has locked the destination. ``begin`` gets the names that are or may come there.
    """
    source = entry.location
    with closing((source / ROOT_NAME).open()) as handle:
        root = parse_root(handle.read(0, handle.size), handle.name, meter.timeout)
    _check_unchanged(entry, root)
    present = set(place.children())
    begin(present | shard_names(root.save_id, root.summary))

    def open_path(path: str) -> ReadHandle:
        shard = parse_shard_name(name := path.rpartition("/")[2])
        assert shard is not None
        if shard[0] != root.save_id:
            return open_base(source, root.summary, *shard)[1]
        try:
            return (source / name).open()
        except CheckpointNotFoundError:
            raise damaged(str(source / name), "this shard is missing") from None

    files = SaveFiles(entry.step, root.summary.sequence or 0, root.save_id.hex())
    earlier = known.before(entry.step, root.summary)
    copier = _ResumingCopier(open_path, place.parent, files, earlier, meter, place, known, present)
    shards = side_by_side(
        lambda rank, own: replace(copier, meter=own).copy(rank),
        range(root.summary.world_size),
        meter,
    )
    summary, data = root_of_copy(root, shards)
    step_folder.check_shards(place, root.save_id, [shard.size for shard in shards])
    (place / ROOT_NAME).publish(data)
    step_folder.sweep_replaced(place, root.save_id, summary, lambda: needed_by_others(place))
    copy_dcp_marker(source, place)
    return len(data) + sum(shard.written for shard in shards)


def copy_dcp_marker(source: Location, place: Location) -> None:
    """Copy the file by which torchtitan knows a finished checkpoint, if the source has one."""
    with suppress(CheckpointNotFoundError):
        (place / _DCP_MARKER).publish((source / _DCP_MARKER).read_bytes())


def _check_unchanged(entry: RunEntry, file: Container) -> None:
    if not is_same_save(file.summary, entry.summary):
        raise ReplacedError(f"{entry.location} was replaced while it was being copied.")
