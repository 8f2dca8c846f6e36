"""The cgroup trees here are folders laid out as the kernel's documentation describes them."""

import ctypes
import math
import os
import re
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptfast
from ckptfast.pipeline import arena, resources
from tests.support.ranks import Ranks
from tests.support.training import PATIENCE, child_process

MIB = 1 << 20
LAUNCHERS = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"
M_ARENA_MAX = -8
UNLIMITED_V1 = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out a machine of 64 cores. ``mounts`` holds root, folder, type and options."""
    for name in (*LAUNCHERS, "CKPTFAST_THREADS", "CKPTFAST_SNAPSHOT_BYTES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(resources, "_PROCESS", tmp_path)
    monkeypatch.setattr(resources, "_usable_cores", resources._usable_cores.__wrapped__)
    monkeypatch.setattr(resources, "ranks_on_this_node", lambda: (1, 1))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def lay_out(memberships, mounts, groups):
        (tmp_path / "cgroup").write_text(memberships)
        lines = ["20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"]
        for root, folder, kind, options in mounts:
            point = str(tmp_path / folder).replace(" ", "\\040")
            lines.append(f"30 20 0:26 {root} {point} rw shared:4 - {kind} cgroup {options}\n")
        (tmp_path / "mountinfo").write_text("".join(lines))
        for folder, files in groups.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / folder / name).write_text(f"{content}\n")

    return lay_out


def v2(limit="max", high="max", quota="max", used=0):
    stat = f"anon {used // 2}\nfile {900 * MIB}\nshmem {used // 2}"
    cpu = f"{quota} 100000"
    return {"memory.max": limit, "memory.high": high, "memory.stat": stat, "cpu.max": cpu}


def v1(limit=UNLIMITED_V1, quota=-1, used=0):
    stat = f"rss 0\nhierarchical_memory_limit {limit}\ntotal_rss {used}\ntotal_shmem 0"
    return {"memory.stat": stat, "cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}


V2_MOUNT = [("/", "v2", "cgroup2", "rw")]
# Each leaves 80 MiB and two and a half cores.
LAYOUTS = {
    "a container's own namespace": (
        "0::/\n",
        V2_MOUNT,
        {"v2": v2(100 * MIB, quota=250000, used=20 * MIB)},
    ),
    "a task under a limited job": (
        "0::/slurm/job:7/step/task\n",
        V2_MOUNT,
        {
            "v2/slurm": v2(quota=250000),
            "v2/slurm/job:7": v2(200 * MIB, quota=800000, used=120 * MIB),
            "v2/slurm/job:7/step": v2(100 * MIB, used=2 * MIB),
            "v2/slurm/job:7/step/task": {},
            "v2/slurm/job:8": v2(MIB, quota=1000),
        },
    ),
    "a soft limit": ("0::/a\n", V2_MOUNT, {"v2/a": v2(500 * MIB, 80 * MIB, 250000)}),
    "v1 beside an empty v2": (
        "5:cpuset:/other\n4:memory:/job/task\n3:cpu,cpuacct:/job/task\n0::/\n",
        [
            *V2_MOUNT,
            ("/", "set", "cgroup", "rw,cpuset"),
            ("/", "the memory", "cgroup", "rw,memory"),
            ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ],
        {
            "the memory": v1(),
            "the memory/job": v1(100 * MIB, used=20 * MIB),
            "the memory/job/task": v1(100 * MIB),
            "cpu/job": v1(quota=250000),
            "cpu/job/task": v1(),
            "set": v1(MIB, 1000),
        },
    ),
    "part of v1 mounted in a container": (
        "4:cpu,memory:/docker/a\\x2db\n",
        [
            ("/docker/a\\134x2db", "own", "cgroup", "rw,cpu,memory"),
            ("/docker/other", "other", "cgroup", "rw,cpu,memory"),
        ],
        {"own": v1(80 * MIB, 250000), "other": v1(MIB, 1000)},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_least_limit_on_the_own_cgroup_path_counts(machine, layout):
    machine(*LAYOUTS[layout])
    assert resources.cores() == 3
    assert resources.snapshot_limit(0) == 40 * MIB
    assert resources.snapshot_limit(10 * MIB) == 45 * MIB


def test_without_cgroups_or_outside_the_mounted_ones_nothing_is_limited(machine):
    assert resources.cpu_limit() == resources.memory_left() == math.inf
    machine("0::/../elsewhere\n", V2_MOUNT, {"v2": v2(MIB, quota=1000)})
    assert resources.cpu_limit() == resources.memory_left() == math.inf
    assert resources.cores() == 32


@pytest.mark.parametrize(
    ("said", "counted", "cores", "mebibytes"),
    [
        ({}, (4, 4), 4, 8),
        ({}, (1, 16), 16, 2),
        ({"LOCAL_WORLD_SIZE": "2"}, (1, 16), 8, 16),
        ({"LOCAL_WORLD_SIZE": "1"}, (1, 16), 16, 32),
        ({"SLURM_NTASKS_PER_NODE": "8"}, (2, 2), 2, 4),
        ({"SLURM_NTASKS_PER_NODE": "1"}, (4, 4), 4, 8),
        ({"SLURM_NTASKS_PER_NODE": "1"}, (1, 4), 16, 8),
    ],
)
def test_the_ranks_of_a_node_share_it(machine, monkeypatch, said, counted, cores, mebibytes):
    machine("0::/\n", V2_MOUNT, {"v2": v2(64 * MIB, quota=1600000)})
    monkeypatch.setattr(resources, "ranks_on_this_node", lambda: counted)
    for name, value in said.items():
        monkeypatch.setenv(name, value)
    assert (resources.cores(), resources.snapshot_limit(0)) == (cores, mebibytes * MIB)


def count_with_no_launcher(path):
    for name in LAUNCHERS:
        os.environ.pop(name, None)
    before = resources._ranks_on_this_node()
    ckptfast.save(torch.ones(3), path, group=dist.group.WORLD)
    return before, resources._ranks_on_this_node()


def test_spawned_ranks_count_each_other_through_their_group(tmp_path):
    with Ranks(2) as ranks:
        assert ranks.run(count_with_no_launcher, tmp_path / "a.ckpt") == [((1, 2), (2, 2))] * 2


def save_with_room(pipe, kind, counter, room, path, snapshots):
    os.environ.update(CKPTFAST_THREADS="1", CKPTFAST_SNAPSHOT_BYTES=str(1 << 40))
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # Or chance decides what malloc reserves for threads.
    state = torch.zeros(96 * MIB, dtype=torch.uint8)
    used = int(re.search(rf"{counter}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(kind, (used + room * MIB, resource.getrlimit(kind)[1]))
    assert ckptfast.save_async(state, path, compression="fast").result().raw_bytes == 96 * MIB
    assert arena._spare[0].used == (96 * MIB if snapshots else 0)


@pytest.mark.parametrize(("room", "snapshots"), [(60, False), (112, False), (2048, True)])
@pytest.mark.parametrize(
    "limit", [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]
)
def test_under_ulimit_a_snapshot_leaves_room_for_the_save(tmp_path, limit, room, snapshots):
    arguments = (*limit, room, tmp_path / "a.ckpt", snapshots)
    with child_process(save_with_room, *arguments) as (child, _):
        child.join(PATIENCE)
        assert child.exitcode == 0
