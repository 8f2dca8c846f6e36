"""How many cores and how much memory a transfer may use, within the limits of its cgroups."""

from __future__ import annotations

import functools
import math
import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ckptfast import _native
from ckptfast.arguments import byte_size, choice
from ckptfast.ranks.group_state import ranks_on_this_node

_MIB = 1 << 20
_MOST_CORES = 32
_WAITING_WORKERS = 8
_LARGE_SAVE = 64 * _MIB
_THREAD_ADDRESSES = 80 * _MIB  # Its stack, its two buffers, and the 64 MiB that malloc reserves.


def _chosen_bytes() -> int | None:
    """Return the user's limit on the size of a snapshot, if there is one."""
    text = os.environ.get("CKPTFAST_SNAPSHOT_BYTES")
    return byte_size("CKPTFAST_SNAPSHOT_BYTES", text, least=0) if text else None


def _ranks_on_this_node() -> tuple[int, int]:
    """Return the least and the most ranks that may share this node, by launcher and groups."""
    least, most = ranks_on_this_node()
    for name in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE":
        text = os.environ.get(name, "")
        # A node's only task may have spawned the ranks itself, so only torchrun's 1 is final.
        if text.isdecimal() and (int(text) > 1 or name == "LOCAL_WORLD_SIZE"):
            least = most = max(least, int(text))
            break
    return least, most


def cores(background: bool = False) -> int:
    """Return this process's share of the cores; half of it while training goes on."""
    if text := os.environ.get("CKPTFAST_THREADS"):
        if not (text.isdecimal() and int(text)):
            raise ValueError(f"CKPTFAST_THREADS must be a whole number of at least 1, not {text!r}")
        return int(text)
    usable = _usable_cores(int(time.monotonic()))
    ranks, _ = _ranks_on_this_node()
    # A launcher that binds each rank to its own cores has divided them already.
    share = min(len(os.sched_getaffinity(0)), usable // ranks, _MOST_CORES)
    return max(1, share // 2 if background else share)


@functools.lru_cache(maxsize=1)
def _usable_cores(second: int) -> int:
    """Return how many cores the cgroups allow. ``second`` is the time, and expires the cache."""
    return math.ceil(min(os.cpu_count() or 1, cpu_limit()))


def budget(background: bool = False) -> _native.Budget:
    """Return the threads and the job size for a transfer to or from a local file.

    Its buffers take at most 170 MiB, unless CKPTFAST_THREADS asks for more than 32 threads.
    """
    count = cores(background)
    return _native.Budget(count, _workers(count + _WAITING_WORKERS), 2 * _MIB)


def remote_budget() -> _native.Budget:
    """Return the budget for remote storage: larger requests, and more of them at once."""
    return _native.Budget(cores(), _workers(16), 8 * _MIB)


def _workers(wanted: int) -> int:
    """Return how many threads to start. Under a ulimit, their stacks must leave room to work."""
    return int(max(1, min(wanted, _address_space_left() / _THREAD_ADDRESSES)))


def io_mode() -> _native.IoMode:
    """Return whether CKPTFAST_IO asks for buffered I/O, for O_DIRECT, or for neither."""
    modes = _native.IoMode.__members__
    return modes[choice("CKPTFAST_IO", os.environ.get("CKPTFAST_IO") or "auto", modes)]


def write_mode(size: int) -> _native.IoMode:
    """Return the I/O mode for a new file. O_DIRECT pads each write, so small files avoid it."""
    mode = io_mode()
    return _native.IoMode.buffered if mode == _native.IoMode.auto and size < _LARGE_SAVE else mode


def snapshot_limit(in_use: int) -> int:
    """Return the largest snapshot allowed, if it replaces an arena of ``in_use`` bytes."""
    threads = cores(background=True) + _WAITING_WORKERS + 2  # And two of Python's.
    addresses = _address_space_left() + in_use - threads * _THREAD_ADDRESSES
    if (chosen := _chosen_bytes()) is not None:
        return int(min(chosen, addresses))
    return int(min(_memory_share() + in_use, addresses) / 2)


def room_in_memory(in_use: int) -> int:
    """Return how much more this process may put on tmpfs. ``in_use`` counts its snapshot too."""
    chosen = _chosen_bytes()
    return int(_memory_share() / 2) if chosen is None else chosen - in_use


def _memory_share() -> float:
    """Return this rank's share of the node's available memory, in bytes."""
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, KeyError):
        available = _read_counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    _, ranks = _ranks_on_this_node()  # Too many can only slow a save; too few can kill the job.
    return min(available, memory_left()) / ranks


def _address_space_left() -> float:
    """Return what ``ulimit -v`` and ``ulimit -d`` leave, in bytes."""
    left = math.inf
    for kind, counter in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with suppress(OSError, KeyError):
                used = _read_counters(Path("/proc/self/status"))[counter] * 1024
                left = min(left, limit - used)
    return left


_PROCESS = Path("/proc/self")


def cpu_limit() -> float:
    """Return how many cores' time the process's cgroups allow. Infinite if there is no quota."""
    return _least_limit("cpu", _cpu_quota)


def memory_left() -> float:
    """Return the bytes that the process's cgroups may still take, if the page cache gives way."""
    return _least_limit("memory", _bytes_left)


def _read_counters(file: Path) -> dict[str, int]:
    """Return the numbers in a kernel file whose lines start with a name and a number."""
    rows = map(str.split, os.fsdecode(file.read_bytes()).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _cpu_quota(folder: Path, version: int) -> float:
    """Return the CPU quota of one cgroup, in cores."""
    names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    quota, period = " ".join((folder / name).read_text() for name in names).split()
    return math.inf if quota in ("max", "-1") else int(quota) / int(period)


def _bytes_left(folder: Path, version: int) -> float:
    """Return the memory limit of one cgroup, less what it uses and cannot give back."""
    usage = _read_counters(folder / "memory.stat")
    if version == 1:  # This limit includes those of the groups that a container cannot see.
        return usage["hierarchical_memory_limit"] - usage["total_rss"] - usage.get("total_shmem", 0)
    # Past memory.high nothing is killed, but the process is slowed to a crawl.
    limits = [(folder / name).read_text().strip() for name in ("memory.max", "memory.high")]
    limit = min((int(text) for text in limits if text != "max"), default=math.inf)
    return limit - usage["anon"] - usage["shmem"]


def _least_limit(controller: str, read: Callable[[Path, int], float]) -> float:
    """Return the least that ``read`` gives for the process's cgroup and those above it.

    A limit binds its group and all groups under it, in cgroup v1 as in v2.
    """
    least = math.inf
    with suppress(OSError):  # The kernel has no cgroups, or a sandbox hides them.
        memberships = os.fsdecode((_PROCESS / "cgroup").read_bytes())
        for folder, version in _cgroup_folders(_PROCESS / "mountinfo", memberships, controller):
            with suppress(OSError, ValueError, KeyError):  # The controller is off in this group.
                least = min(least, read(folder, version))
    return least


@functools.lru_cache(maxsize=4)
def _cgroup_folders(mounts: Path, memberships: str, controller: str) -> list[tuple[Path, int]]:
    """Return the folder and version of the process's cgroup, and of each mounted one above it."""
    groups = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups[1 if controllers else 2] = PurePosixPath(path)
    folders = []
    for line in os.fsdecode(mounts.read_bytes()).split("\n"):
        head, _, tail = line.partition(" - ")
        kind, options = tail.split(" ")[0], tail.split(" ")[-1].split(",")
        version = 2 if kind == "cgroup2" else 1 if kind == "cgroup" and controller in options else 0
        if (group := groups.get(version)) is None:
            continue
        # A container may have only part of the tree mounted: that under ``root``.
        root, point = (_unescape(field) for field in head.split(" ")[3:5])
        if group.is_relative_to(root) and ".." not in (own := group.relative_to(root)).parts:
            folders += [(Path(point, level), version) for level in (own, *own.parents)]
    return folders


def _unescape(field: str) -> str:
    return field.replace("\\040", " ").replace("\\134", "\\")
