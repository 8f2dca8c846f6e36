"""What a mounted file system can be trusted with, from the kernel's table of mounts."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

_LOCAL = frozenset(
    {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
)
_IN_MEMORY = frozenset({"ramfs", "tmpfs"})
_SHARED_WITH_LOCKS = frozenset({"ceph", "gpfs", "lustre", "nfs", "nfs4"})
_HOST_ONLY_LOCKS = frozenset(
    {"nolock", "local_lock=all", "local_lock=posix", "localflock", "noflock"}
)


@dataclass(frozen=True)
class Mount:
    local: bool = False
    """Only this kernel writes to it, and it has ordinary POSIX behaviour."""
    global_locks: bool = False
    """A lock taken here is seen by every host that can see the file."""
    in_memory: bool = False


@functools.lru_cache(maxsize=16)
def mount_of(folder: str, device: int) -> Mount:
    """The mount of a resolved ``folder``. ``device`` is its ``st_dev``: a remount changes it."""
    try:
        with open("/proc/self/mountinfo", "rb") as file:
            return find_mount(os.fsdecode(file.read()), folder)
    except OSError:
        return Mount()


def find_mount(table: str, folder: str) -> Mount:
    found, depth = Mount(), -1
    for line in table.split("\n"):
        head, separator, tail = line.partition(" - ")
        if not separator:
            continue
        point = head.split(" ")[4].replace("\\040", " ").rstrip("/")
        if len(point) >= depth and f"{folder}/".startswith(f"{point}/"):
            kind, *_, options = tail.split(" ")
            shared = kind in _SHARED_WITH_LOCKS and _HOST_ONLY_LOCKS.isdisjoint(options.split(","))
            found = Mount(kind in _LOCAL, kind in _LOCAL or shared, kind in _IN_MEMORY)
            depth = len(point)
    return found
