"""The folder of one collective checkpoint: claiming it for a save, and deleting from it."""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from ckptfast.format.names import ROOT_NAME, intent_name, parse_shard_name, shard_name
from ckptfast.format.schema import Summary
from ckptfast.ranks.operation import heartbeat
from ckptfast.runtime.waiting import in_parallel
from ckptfast.storage.base import Location
from ckptfast.storage.visibility import wait_until_visible

_LOCK_NAME = ".save-lock"
_NONCE = re.compile(r"\.[0-9a-f]{32}\.nonce")
_INCIDENTAL = re.compile(
    rf"{re.escape(_LOCK_NAME)}.*|\..*\.ckptfast-\w+|\.nfs\w+|\.fuse_hidden\w+|\.DS_Store|\.metadata",
    re.DOTALL,
)
_LARGEST_INTENT = 1 << 20

FindNeeded = Callable[[], Names[str]]
"""Returns the names of the shards in a folder that other checkpoints need."""


def _belongs_to_a_save(name: str) -> bool:
    return bool(parse_shard_name(name) or _NONCE.fullmatch(name))


def first_foreign_name(names: Sequence[str]) -> str | None:
    """Return the first of these names that has no place in a collective checkpoint."""
    return next(
        (
            n
            for n in names
            if not (n == ROOT_NAME or _belongs_to_a_save(n) or _INCIDENTAL.fullmatch(n))
        ),
        None,
    )


def is_claimed(names: Sequence[str]) -> bool:
    """Return whether a folder with these names is a save under way, or one that was killed.

    That is so if a writer has claimed it, and has marked every shard in it as its own.
    """
    claims = {name for name in names if _NONCE.fullmatch(name) or name.startswith(_LOCK_NAME)}
    shards = filter(None, map(parse_shard_name, names))
    return bool(claims) and all(f".{save_id.hex()}.nonce" in claims for save_id, _ in shards)


def save_ids_in(names: Iterable[str]) -> set[str]:
    """Return the ids, in hex, of the saves that have a shard among these names."""
    return {save_id.hex() for save_id, _ in filter(None, map(parse_shard_name, names))}


def write_intent(run: Location, step: int, save_ids: Iterable[str]) -> None:
    """Write the file beside a step's folder that lists the saves being created or deleted in it."""
    (run / intent_name(step)).publish("\n".join(sorted(save_ids)).encode())


def intent_covers(run: Location, step: int, names: Iterable[str]) -> bool:
    """Return whether a step has an intent file that lists the saves of all the shards in ``names``.

    So one that a killed writer left does not cover what someone copies to that step afterwards.
    """
    try:
        listed = (run / intent_name(step)).read_bytes(_LARGEST_INTENT).decode(errors="replace")
    except CheckpointNotFoundError:
        return False
    return save_ids_in(names) <= set(listed.split())


def _nonce(folder: Location, save_id: bytes) -> Location:
    return folder / f".{save_id.hex()}.nonce"


def read_root(folder: Location) -> Container | None:
    """Read the header and summary of the folder's root, if it has one, and close the file."""
    try:
        with closing((folder / ROOT_NAME).open()) as handle:
            return Container(handle)
    except CheckpointNotFoundError:
        return None


def committed_id(folder: Location) -> bytes | None:
    """Return the id of the save whose root is in the folder, if there is one."""
    root = read_root(folder)
    return None if root is None else root.save_id


def _refusal(folder: Location, code: int, cause: str) -> StorageError:
    return StorageError(
        code,
        f"Cannot save to {folder}: {cause}. A collective checkpoint is a folder of its own. "
        "Nothing was changed; use another path, or move what is there.",
    )


def _check_replaceable(folder: Location) -> None:
    """Raise unless the folder holds nothing but files of ckptfast's collective saves."""
    names = folder.children()
    foreign = first_foreign_name(names)
    if ROOT_NAME in names and not foreign:
        with suppress(CheckpointNotFoundError), closing((folder / ROOT_NAME).open()) as handle:
            try:
                ours = Container(handle).role == Role.ROOT
            except (CorruptCheckpointError, UnsupportedFormatError):
                start = handle.read(0, min(handle.size, len(MAGIC)))
                ours = MAGIC.startswith(start) or any(map(_belongs_to_a_save, names))
            foreign = None if ours else ROOT_NAME
    if foreign:
        raise _refusal(folder, errno.ENOTEMPTY, f"it holds other files, such as {foreign!r}")


@contextmanager
def claimed(folder: Location, timeout: float, find_needed: FindNeeded) -> Iterator[None]:
    """On rank 0: lock a folder for one save, and delete what earlier writers have left in it."""
    kind = folder.kind()
    if kind == "file":
        raise _refusal(folder, errno.ENOTDIR, "it is a file")
    with ExitStack() as stack:
        if kind is None:
            stack.callback(_log_failure_of, lambda: None if folder.children() else folder.remove())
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
            sweep_unneeded(folder, find_needed)
        yield


@contextmanager
def marked_with_nonce(folder: Location, save_id: bytes) -> Iterator[None]:
    """Keep an empty file named after the save in a claimed folder while the context lasts.

    It marks the shards as unfinished work, and proves to other ranks that they see the folder.
    """
    try:
        _nonce(folder, save_id).publish(b"")
        yield
    finally:
        _log_failure_of(_nonce(folder, save_id).remove)


def sweep_unneeded(folder: Location, find_needed: FindNeeded) -> None:
    """Delete the shards that no checkpoint needs. No save may be writing to the folder."""

    def sweep() -> None:
        try:
            root = read_root(folder)
        except (CorruptCheckpointError, UnsupportedFormatError):
            return  # Its shards may be worth salvaging, until something replaces them.
        save_id, summary = (None, None) if root is None else (root.save_id, root.summary)
        if stale := _unneeded_names(folder, save_id, summary, find_needed):
            folder.sync()  # The commit that made them stale may not have been durable.
            _remove_all(folder, stale)

    _log_failure_of(sweep)


def _unneeded_names(
    folder: Location, save_id: bytes | None, summary: Summary | None, find_needed: FindNeeded
) -> list[str]:
    """Return the files of other saves than ``save_id`` that no checkpoint has as bases."""
    own = f"{save_id.hex()}-" if save_id else "/"
    # A base that lies in another step may also have been copied here.
    bases = {name for base in summary.bases for name in base.names()} if summary else set()
    names = [n for n in folder.children() if _belongs_to_a_save(n) and not n.startswith(own)]
    names = [name for name in names if name not in bases]
    needed = find_needed() if any(map(parse_shard_name, names)) else ()
    return [name for name in names if not (parse_shard_name(name) and name in needed)]


def sweep_replaced(
    folder: Location, save_id: bytes, summary: Summary, find_needed: FindNeeded
) -> None:
    """After a durable commit, and still under the claim, delete the shards of earlier saves."""

    def sweep() -> None:
        stale = _unneeded_names(folder, save_id, summary, find_needed)
        _remove_all(folder, stale)

    _log_failure_of(sweep)


def discard_shards(folder: Location, save_id: bytes, rank: int) -> None:
    """Delete shards whose root will never be published: all on rank 0, and else the rank's own."""

    def sweep() -> None:
        names = [shard_name(save_id, rank)] if rank else folder.children()
        ours = [name for name in names if name.startswith(f"{save_id.hex()}-")]
        _remove_all(folder, ours)

    _log_failure_of(sweep)


def _remove_all(folder: Location, names: Sequence[str]) -> None:
    def report() -> None:
        with suppress(CheckpointError):  # Another rank's failure is no reason to leave files.
            heartbeat()

    in_parallel(lambda name: (folder / name).remove(), names, report)


def _log_failure_of(clean: Callable[[], None]) -> None:
    """Call ``clean``, and only log a ``CheckpointError``, since the next save tries again."""
    try:
        clean()
    except CheckpointError as error:
        logger.warning("Could not tidy a checkpoint's folder; the next save will: %s", error)


def check_shared(folder: Location, save_id: bytes, rank: int, timeout: float) -> None:
    """Raise unless this rank sees the folder that rank 0 has claimed."""
    wait_until_visible(_nonce(folder, save_id), rank, timeout, heartbeat)


def check_shards(folder: Location, save_id: bytes, sizes: Sequence[int]) -> None:
    """Raise unless every shard is there, with the size that its rank reported."""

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


def remove_checkpoint(location: Location, needed: Names[str] = ()) -> bool:
    """Delete a file or a collective checkpoint: its root first, durably, and no foreign file.

    Of a symbolic link, only the link is deleted. It returns whether any ``needed`` shards stay.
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
    ours = [name for name in names if _belongs_to_a_save(name) or name.startswith(_LOCK_NAME)]
    kept = {name for name in ours if parse_shard_name(name) and name in needed}
    _remove_all(location, [n for n in ours if n not in kept])
    location.sweep()
    if not kept:
        location.remove()
    return bool(kept)
