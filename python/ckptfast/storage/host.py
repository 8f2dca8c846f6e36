"""What /proc tells of this host: which processes still run, and what each mount guarantees."""

from __future__ import annotations

import functools
import hashlib
import os
import secrets
from typing import NamedTuple

OWNER_PATTERN = r"[0-9a-f]{12}-[0-9a-f]{8}-\d{1,9}-\d{1,20}"


class Owner(NamedTuple):
    """Identifies a process so that another can tell, for certain or not at all, whether it runs."""

    boot: str
    """One run of one kernel."""
    namespace: str
    """The container within it: what ``pid`` and ``started`` are relative to."""
    pid: int
    started: int
    """The start time in clock ticks, which tells a process from a later one with its pid."""

    def __str__(self) -> str:
        return f"{self.boot}-{self.namespace}-{self.pid}-{self.started}"

    @classmethod
    def parse(cls, text: str) -> Owner:
        """Return the owner that ``str()`` wrote as ``text``, as in the name of a temporary file."""
        boot, namespace, pid, started = text.split("-")
        return cls(boot, namespace, int(pid), int(started))

    def alive(self) -> bool | None:
        """Return whether the process still runs, or ``None`` if unknown, as on another host."""
        me = this_process()
        if (self.boot, self.namespace) != (me.boot, me.namespace):
            return None
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        try:
            started, ended = _process_status(self.pid)
        except OSError:  # hidden from this user, or it has only just gone
            return None
        return started == self.started and not ended


def this_process() -> Owner:
    """Return the identity of the calling process."""
    return _identify(os.getpid())


@functools.lru_cache(maxsize=1)
def _identify(pid: int) -> Owner:
    """Read this process's identity from /proc.

    What cannot be read is random, so it matches none.
    """
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = _digest(file.read(), 6)
        if os.readlink("/proc/self") == str(pid):  # else /proc shows another namespace's pids
            links = [f"/proc/self/ns/{kind}" for kind in ("pid", "time")]
            spaces = "".join(os.readlink(link) for link in links if os.path.lexists(link))
            return Owner(boot, _digest(spaces, 4), pid, _process_status(pid)[0])
    except OSError:
        boot = secrets.token_hex(6)
    return Owner(boot, secrets.token_hex(4), pid, 0)


def _process_status(pid: int) -> tuple[int, bool]:
    """Return when a process started, and whether it is a zombie with no thread left."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[19]), fields[0] in (b"Z", b"X") and int(fields[17]) <= 1


def _digest(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()


_LOCAL = frozenset(
    {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
)
_IN_MEMORY = frozenset({"ramfs", "tmpfs"})
_SHARED_WITH_LOCKS = frozenset({"ceph", "gpfs", "lustre", "nfs", "nfs4"})
_HOST_ONLY_LOCKS = frozenset(
    {"nolock", "local_lock=all", "local_lock=posix", "localflock", "noflock"}
)


class Mount(NamedTuple):
    """What a mounted file system can be trusted with."""

    local: bool = False
    """Only this kernel writes to it, and it has ordinary POSIX behaviour."""
    global_locks: bool = False
    """A lock taken here is seen by every host that can see the file."""
    in_memory: bool = False


@functools.lru_cache(maxsize=16)
def mount_of(folder: str, device: int) -> Mount:
    """Return the mount of a resolved folder. ``device``, its ``st_dev``, keys the cache."""
    try:
        with open("/proc/self/mountinfo", "rb") as file:
            return find_mount(os.fsdecode(file.read()), folder)
    except OSError:
        return Mount()


def find_mount(table: str, folder: str) -> Mount:
    """Return the innermost mount of ``folder`` in ``table``, the text of /proc/self/mountinfo."""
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
