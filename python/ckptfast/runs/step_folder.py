"""The folder of a collective checkpoint: claiming it, committing to it, and clearing it."""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable, Iterator, Sequence
from collections.abc import Container as Names
from contextlib import ExitStack, closing, contextmanager, suppress

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedFormatError,
    logger,
)
from ckptfast.format.container import MAGIC, Container, Role
from ckptfast.format.names import ROOT_NAME, parse_shard_name, shard_name
from ckptfast.format.schema import Summary
from ckptfast.ranks.operation import heartbeat
from ckptfast.runs.references import own_bases
from ckptfast.runtime.waiting import in_parallel
from ckptfast.storage.base import Location

_LOCK_NAME = ".save-lock"
_NONCE = re.compile(r"\.[0-9a-f]{32}\.nonce")
_INCIDENTAL = re.compile(
    rf"{re.escape(_LOCK_NAME)}.*|\..*\.ckptfast-\w+|\.nfs\w+|\.fuse_hidden\w+|\.DS_Store|\.metadata",
    re.DOTALL,
)
_VISIBLE_WITHIN = 75.0  # NFS may cache for 60 s that a name does not exist.

Lent = Callable[[], Names[str]]
"""Finds the shards in a folder that other checkpoints need."""


def _is_part(name: str) -> bool:
    return bool(parse_shard_name(name) or _NONCE.fullmatch(name))


def first_foreign_name(names: Sequence[str]) -> str | None:
    """The first of these names that does not belong in the folder of a collective checkpoint."""
    return next(
        (n for n in names if not (n == ROOT_NAME or _is_part(n) or _INCIDENTAL.fullmatch(n))), None
    )


def is_claimed(names: Sequence[str]) -> bool:
    """Whether a writer has claimed the folder of these names, and every shard in it is its own."""
    marks = {name for name in names if _NONCE.fullmatch(name) or name.startswith(_LOCK_NAME)}
    shards = filter(None, map(parse_shard_name, names))
    return bool(marks) and all(f".{save_id.hex()}.nonce" in marks for save_id, _ in shards)


def _nonce(folder: Location, save_id: bytes) -> Location:
    return folder / f".{save_id.hex()}.nonce"


def read_root(folder: Location) -> Container | None:
    """The header and summary of the folder's root, if it has one. Its file is closed again."""
    try:
        with closing((folder / ROOT_NAME).open()) as handle:
            return Container(handle)
    except CheckpointNotFoundError:
        return None


def committed_id(folder: Location) -> bytes | None:
    root = read_root(folder)
    return None if root is None else root.save_id


def _refusal(folder: Location, code: int, cause: str) -> StorageError:
    return StorageError(
        code,
        f"Cannot save to {folder}: {cause}. A collective checkpoint is a folder of its own. "
        "Nothing was changed; use another path, or move what is there.",
    )


def _check_replaceable(folder: Location) -> None:
    names = folder.children()
    foreign = first_foreign_name(names)
    if ROOT_NAME in names and not foreign:
        with suppress(CheckpointNotFoundError), closing((folder / ROOT_NAME).open()) as handle:
            try:
                ours = Container(handle).role == Role.ROOT
            except (CorruptCheckpointError, UnsupportedFormatError):
                start = handle.read(0, min(handle.size, len(MAGIC)))
                ours = MAGIC.startswith(start) or any(map(_is_part, names))
            foreign = None if ours else ROOT_NAME
    if foreign:
        raise _refusal(folder, errno.ENOTEMPTY, f"it holds other files, such as {foreign!r}")


@contextmanager
def claimed(folder: Location, timeout: float, lent: Lent) -> Iterator[None]:
    """Rank 0's hold on a folder for one save. Holding it proves that earlier writers are gone."""
    kind = folder.kind()
    if kind == "file":
        raise _refusal(folder, errno.ENOTDIR, "it is a file")
    with ExitStack() as stack:
        if kind is None:
            stack.callback(_quietly, lambda: None if folder.children() else folder.remove())
        else:
            _check_replaceable(folder)
        give_up = time.monotonic() + timeout
        while True:
            try:
                stack.enter_context((folder / _LOCK_NAME).lock())
                break
            except CoordinationError as error:
                if time.monotonic() > give_up:
                    raise CoordinationError(
                        f"Another job has been saving to {folder} for {timeout:g} s: {error}"
                    ) from None
            heartbeat()
            time.sleep(0.05)
        if kind is not None:
            sweep_unneeded(folder, lent)
        yield


@contextmanager
def announced(folder: Location, save_id: bytes) -> Iterator[None]:
    """Put a file in a claimed folder that marks the save's shards. Other ranks look for it."""
    try:
        _nonce(folder, save_id).publish(b"")
        yield
    finally:
        _quietly(_nonce(folder, save_id).remove)


def sweep_unneeded(folder: Location, lent: Lent) -> None:
    """Delete what neither the folder's root nor another needs. No save may be writing to it."""

    def sweep() -> None:
        try:
            root = read_root(folder)
        except (CorruptCheckpointError, UnsupportedFormatError):
            return  # Its shards may be worth salvaging, until something replaces them.
        save_id, summary = (None, None) if root is None else (root.save_id, root.summary)
        if stale := _unneeded(folder, save_id, summary, lent):
            folder.sync()  # The commit that made them stale may not have been durable.
            _remove_all(folder, stale)

    _quietly(sweep)


def _unneeded(
    folder: Location, save_id: bytes | None, summary: Summary | None, lent: Lent
) -> list[str]:
    own = f"{save_id.hex()}-" if save_id else "/"
    bases = own_bases(summary) if summary else set()
    names = [n for n in folder.children() if _is_part(n) and not n.startswith(own)]
    names = [name for name in names if name not in bases]
    needed = lent() if any(map(parse_shard_name, names)) else ()
    return [name for name in names if not (parse_shard_name(name) and name in needed)]


def sweep_replaced(folder: Location, save_id: bytes, summary: Summary, lent: Lent) -> None:
    """After a durable commit, and still under the claim, delete every other generation."""

    def sweep() -> None:
        stale = _unneeded(folder, save_id, summary, lent)
        _remove_all(folder, stale)

    _quietly(sweep)


def discard(folder: Location, save_id: bytes, rank: int) -> None:
    """Delete shards whose root will never be published: all on rank 0, and else the rank's own."""

    def sweep() -> None:
        names = [shard_name(save_id, rank)] if rank else folder.children()
        ours = [name for name in names if name.startswith(f"{save_id.hex()}-")]
        _remove_all(folder, ours)

    _quietly(sweep)


def _remove_all(folder: Location, names: Sequence[str]) -> None:
    def report() -> None:
        with suppress(CheckpointError):  # Another rank's failure is no reason to leave files.
            heartbeat()

    in_parallel(lambda name: (folder / name).remove(), names, report)


def _quietly(clean: Callable[[], None]) -> None:
    try:
        clean()
    except CheckpointError as error:
        logger.warning("Could not tidy a checkpoint's folder; the next save will: %s", error)


def check_shared(folder: Location, save_id: bytes, rank: int, timeout: float) -> None:
    """Prove that this rank sees the folder that rank 0 has claimed."""
    give_up = time.monotonic() + min(timeout, _VISIBLE_WITHIN)
    while _nonce(folder, save_id).kind() is None:
        _revalidate(folder)
        heartbeat()
        if time.monotonic() > give_up:
            raise CoordinationError(
                f"rank {rank} cannot see a file that rank 0 has just put in {folder}, so they do "
                "not share that storage. Save to a shared file system or an object store."
            )
        time.sleep(0.1)


def _revalidate(place: Location) -> None:
    """Listing a folder makes an NFS client notice that it has changed, and forget its misses."""
    with suppress(StorageError):
        while not place.children() and place.parent != place:
            place = place.parent


def check_shards(folder: Location, save_id: bytes, sizes: Sequence[int]) -> None:
    """Prove that every shard is there, with the size that its rank reported."""

    def check(rank: int) -> None:
        place = folder / shard_name(save_id, rank)
        try:
            with closing(place.open()) as handle:
                found = None if handle.size == sizes[rank] else f"has {handle.size} bytes"
        except CheckpointNotFoundError:
            found = "is missing"
        if found:
            raise StorageError(
                errno.EIO,
                f"Rank {rank} wrote {sizes[rank]} bytes to {place}, but on rank 0 it {found}. "
                "Nothing was committed. Check that nothing else writes to or cleans this folder.",
            )

    in_parallel(check, range(len(sizes)), heartbeat)


def remove_checkpoint(location: Location, lent: Names[str] = ()) -> bool:
    """Delete a file or a collective checkpoint: its root first, durably, and no foreign file.

    Of a symbolic link, only the link is deleted. Shards in ``lent`` stay. Returns whether any did.
    """
    if location.is_link() or location.kind() != "folder":
        location.remove()
        return False
    names = location.children()
    if ROOT_NAME in names:
        if ".metadata" in names:  # The DCP writer leaves it, since torchtitan looks for it.
            (location / ".metadata").remove()
        (location / ROOT_NAME).remove()
        location.sync()
    ours = [name for name in names if _is_part(name) or name.startswith(_LOCK_NAME)]
    kept = {name for name in ours if parse_shard_name(name) and name in lent}
    _remove_all(location, [n for n in ours if n not in kept])
    location.sweep()
    if not kept:
        location.remove()
    return bool(kept)
