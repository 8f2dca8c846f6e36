"""How much of the machine a transfer may use."""

from __future__ import annotations

import math
import os
import resource
from contextlib import suppress
from pathlib import Path

from ckptfast import _native
from ckptfast.arguments import byte_size, choice
from ckptfast.pipeline import cgroups
from ckptfast.ranks.group_state import ranks_on_this_node

_MIB = 1 << 20
_MOST_CORES = 32
_WAITING_WORKERS = 8
_LARGE_SAVE = 64 * _MIB
_THREAD_ADDRESSES = 80 * _MIB  # Its stack, its two buffers, and the 64 MiB that malloc reserves.


def _chosen_bytes() -> int | None:
    text = os.environ.get("CKPTFAST_SNAPSHOT_BYTES")
    return byte_size("CKPTFAST_SNAPSHOT_BYTES", text, least=0) if text else None


def _ranks_on_this_node() -> tuple[int, int]:
    """The least and the most that there can be, by the launcher's word and the process groups."""
    least, most = ranks_on_this_node()
    for name in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE":
        text = os.environ.get(name, "")
        # A node's only task may have spawned the ranks itself, so only torchrun's 1 is final.
        if text.isdecimal() and (int(text) > 1 or name == "LOCAL_WORLD_SIZE"):
            least = most = max(least, int(text))
            break
    return least, most


def cores(background: bool = False) -> int:
    """This process's share of the cores; half of it while training goes on."""
    if text := os.environ.get("CKPTFAST_THREADS"):
        if not (text.isdecimal() and int(text)):
            raise ValueError(f"CKPTFAST_THREADS must be a whole number of at least 1, not {text!r}")
        return int(text)
    usable = math.ceil(min(os.cpu_count() or 1, cgroups.cpu_limit()))
    ranks, _ = _ranks_on_this_node()
    # A launcher that binds each rank to its own cores has divided them already.
    share = min(len(os.sched_getaffinity(0)), usable // ranks, _MOST_CORES)
    return max(1, share // 2 if background else share)


def budget(background: bool = False) -> _native.Budget:
    """At most 170 MiB of buffers, unless CKPTFAST_THREADS asks for more than 32 threads."""
    count = cores(background)
    return _native.Budget(count, count + _WAITING_WORKERS, 2 * _MIB)


def remote_budget() -> _native.Budget:
    """Requests are slow to start, so they are larger and more of them wait at once."""
    return _native.Budget(cores(), 16, 8 * _MIB)


def io_mode() -> _native.IoMode:
    modes = _native.IoMode.__members__
    return modes[choice("CKPTFAST_IO", os.environ.get("CKPTFAST_IO") or "auto", modes)]


def write_mode(size: int) -> _native.IoMode:
    """O_DIRECT pads each write to a block, which is worth it only for a large file."""
    mode = io_mode()
    return _native.IoMode.buffered if mode == _native.IoMode.auto and size < _LARGE_SAVE else mode


def snapshot_limit(held: int) -> int:
    """The largest snapshot allowed, given the ``held`` bytes of an arena that it would replace."""
    addresses = _address_space_left() + held
    if (chosen := _chosen_bytes()) is not None:
        return int(min(chosen, addresses))
    return int(min(_memory_share() + held, addresses) / 2)


def room_in_memory(held: int) -> int:
    """How much more this process may put on tmpfs. ``held`` is its part there and its snapshot."""
    chosen = _chosen_bytes()
    return int(_memory_share() / 2) if chosen is None else chosen - held


def _memory_share() -> float:
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, KeyError):
        available = cgroups.counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    _, ranks = _ranks_on_this_node()  # Too many can only slow a save; too few can kill the job.
    return min(available, cgroups.memory_left()) / ranks


def _address_space_left() -> float:
    """What ``ulimit -v`` and ``ulimit -d`` leave, after the needs of the save itself."""
    left = math.inf
    for kind, counter in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with suppress(OSError, KeyError):
                used = cgroups.counters(Path("/proc/self/status"))[counter] * 1024
                threads = cores(background=True) + _WAITING_WORKERS + 2  # And two of Python's.
                left = min(left, limit - used - threads * _THREAD_ADDRESSES)
    return left
