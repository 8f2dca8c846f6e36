"""How a snapshot leaves the GPU: into memory pinned once, range by range, and once for replicas."""

import io
import os
import random
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ckptfast
from ckptfast.pipeline import arena
from ckptfast.pipeline.snapshot import Snapshot
from ckptfast.pipeline.table import TensorTable
from ckptfast.saving.job import SaveJob
from tests.gpu.streams import busy, everywhere, keep_busy, write_late
from tests.support.gpu import GPU, SIMULATED, gpu
from tests.support.ranks import shared_ranks
from tests.support.training import PATIENCE

if SIMULATED:
    from tests.support.gpu import driver as controls

pytestmark = pytest.mark.gpu

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _new_arena(tmp_path, monkeypatch):
    """The self-test and the pinning of the workers' buffers are over, and there is no arena."""
    ckptfast.save(torch.ones(1, device=GPU), tmp_path / "first")
    monkeypatch.setattr(arena, "_spare", [])


def numbers(mebibytes):
    return torch.arange(int(mebibytes * MIB) // 4, dtype=torch.int32)


def save_and_check(values, path, **options):
    ckptfast.save_async(values.to(GPU), path, compression="none", **options).result()
    assert torch.equal(ckptfast.load(path, map_location="cpu"), values)


def test_the_writer_starts_while_later_copies_are_pending(tmp_path, driver):
    has_written, pending, await_range = threading.Event(), [], Snapshot._await_range

    def await_after_a_write(snapshot, end):
        assert end == 32 * MIB or has_written.wait(PATIENCE)
        await_range(snapshot, end)

    def progress(done, total):
        pending.append(driver.count().pending_copies)
        has_written.set()

    values = numbers(40)
    source = values.to(GPU)
    with mock.patch.object(Snapshot, "_await_range", await_after_a_write):
        ckptfast.save_async(source, tmp_path / "a", progress=progress).result()
    assert (pending[0], pending[-1]) == (1, 0)
    assert torch.equal(ckptfast.load(tmp_path / "a", map_location="cpu"), values)


def test_a_copy_that_fails_after_the_first_range_fails_the_save(tmp_path, driver):
    source = numbers(40).to(GPU)
    await_range = Snapshot._await_range

    def fail_the_second(snapshot, end):
        if end > 32 * MIB:
            driver.fail("await", sticky=True)
        await_range(snapshot, end)

    with (
        mock.patch.object(Snapshot, "_await_range", fail_the_second),
        pytest.raises(ckptfast.CheckpointError, match="CUDA_ERROR"),
    ):
        ckptfast.save_async(source, tmp_path / "a").result()
    assert os.listdir(tmp_path) == ["first"]
    driver.behave()
    gpu.synchronize()


@pytest.mark.parametrize("limit", ["2MB", "9MB"], ids=["excess", "two transfers"])
def test_a_stalled_gpu_fails_the_save_after_the_timeout(tmp_path, driver, monkeypatch, limit):
    monkeypatch.setenv("CKPTFAST_SNAPSHOT_BYTES", limit)
    monkeypatch.setattr("ckptfast.pipeline.transfer._GRACE_SECONDS", 0)
    monkeypatch.setattr("ckptfast.storage.failures.CLEANUP_SECONDS", 0)
    state = {"dense": numbers(3).to(GPU), "strided": numbers(0.01).to(GPU)[::2]}
    with busy(), pytest.raises(ckptfast.StorageError, match="GPU has stalled"):
        ckptfast.save_async(state, tmp_path / "a", timeout=0.1).result()
    save_and_check(numbers(3), tmp_path / "a")


def test_a_value_in_a_snapshot_is_read_only_once_it_has_arrived():
    values, rows = numbers(1), np.ones(1, bool)
    table = TensorTable([values.to(GPU)], ["other"], [None])
    snapshot = Snapshot(arena.Arena(MIB), table, rows, "a", PATIENCE)
    keep_busy(0.1)
    snapshot.begin(~rows)
    snapshot.settle()
    try:
        assert torch.equal(snapshot.finish().value_of(0), values)
    finally:
        snapshot.release()


def test_a_dropped_tensor_is_freed_before_the_write_begins(tmp_path, monkeypatch):
    state, run, freed, dropped = [numbers(4).to(GPU)], SaveJob.run, [], threading.Event()
    storage = weakref.ref(state[0].untyped_storage())

    def run_late(job, table):
        assert table.arrival.arrived[-1].wait(PATIENCE)
        assert dropped.wait(PATIENCE)
        freed.append(storage() is None)
        return run(job, table)

    monkeypatch.setattr(SaveJob, "run", run_late)
    pending = ckptfast.save_async(state, tmp_path / "a")
    state.clear()
    dropped.set()
    pending.result()
    assert freed == [True]


def test_a_save_that_fails_at_once_keeps_its_buffer_for_the_next(tmp_path):
    source = numbers(1).to(GPU)
    keep_busy(0.1)
    with pytest.raises(ckptfast.StorageError):
        ckptfast.save_async(source, tmp_path / "first" / "a").result()
    assert len(arena._spare) == 1


@pytest.mark.parametrize("incremental", [None, "reuse"])
def test_a_run_pins_its_buffer_once(tmp_path, driver, incremental):
    table, draw = numbers(48).view(48, -1).to(GPU), random.Random(0)
    with ckptfast.Checkpointer(tmp_path / "run", incremental=incremental, keep_last=1) as ckpt:
        for step, changes in enumerate([0, 2, 2, 40, 1, 1, 30]):
            for row in draw.sample(range(48), changes):
                table[row, :1] += 1
            ckpt.save(step, {"table": table})
            ckpt.wait()
    counts = driver.count()
    assert (counts.registrations, counts.pageable_bytes) == (1, 0)
    assert torch.equal(ckptfast.load(tmp_path / "run", map_location="cpu")["table"], table.cpu())


def test_a_growing_state_pins_only_what_is_new_and_no_copy_crosses_two_pieces(tmp_path, driver):
    with mock.patch.object(arena, "_LARGEST_PIECE", 4 * MIB):
        for size in 3, 9, 5:
            save_and_check(numbers(size), tmp_path / "a")
    counts = driver.count()
    assert (counts.registrations, counts.registered_bytes) == (3, 10 * MIB)
    assert counts.pageable_bytes == 0


def test_a_refused_piece_leaves_the_others_pinned(tmp_path, driver):
    driver.limit_pinning(at_once=3 * MIB)
    with mock.patch.object(arena, "_LARGEST_PIECE", 4 * MIB):
        save_and_check(numbers(5), tmp_path / "a")
    assert driver.count().pageable_bytes == 4 * MIB


def test_strided_tensors_go_through_a_bounded_buffer_and_nothing_waits(tmp_path, driver):
    expected = {"large": numbers(7).view(1024, -1).T, "small": numbers(0.01)[::2]}
    expected["dense"] = numbers(1)
    state = {"large": expected["large"].T.to(GPU).T, "small": numbers(0.01).to(GPU)[::2]}
    state["dense"] = expected["dense"].to(GPU)
    driver.reset_counters()
    before = driver.memory.allocated
    with mock.patch("ckptfast.pipeline.table.STAGING_BYTES", 2 * MIB), busy():
        pending = ckptfast.save_async(state, tmp_path / "a")
        for tensor in state.values():
            tensor.zero_()
    pending.result()
    counts = driver.count()
    assert counts.pageable_bytes == counts.torch_pageable_bytes == 0
    assert driver.memory.peak - before < 3 * MIB
    loaded = ckptfast.load(tmp_path / "a", map_location="cpu")
    assert all(torch.equal(loaded[key], expected[key]) for key in expected)


@everywhere(pytest.mark.gpu)
@pytest.mark.parametrize("limit", [0, 3])
def test_the_excess_and_the_rest_are_of_one_moment(tmp_path, monkeypatch, device, limit):
    monkeypatch.setenv("CKPTFAST_SNAPSHOT_BYTES", str(limit * MIB))
    values = numbers(6)
    tensor = torch.zeros_like(values, device=device)
    write_late(tensor, values)
    pending = ckptfast.save_async(tensor, tmp_path / "a")
    tensor.zero_()
    gpu.synchronize()
    pending.result()
    assert torch.equal(ckptfast.load(tmp_path / "a", map_location="cpu"), values)


def save_replicas(root, blocking, incremental, diverged, on_host):
    """Return the share of the state that each of three saves moved to the host."""
    rank, group, moved, pageable = dist.get_rank(), dist.group.WORLD, [], 0
    values = {"large": numbers(12), "small": numbers(0.5) + (rank == diverged)}
    state = {key: t.clone().to("cpu" if rank == on_host else GPU) for key, t in values.items()}
    ckptfast.save(torch.ones(1, device=GPU), io.BytesIO())  # The self-tests.
    with ckptfast.Checkpointer(root, group=group, incremental=incremental) as ckpt:
        for step in range(3):
            for tensor in state.values():
                tensor += 1
            controls.reset_counters()
            ckpt.save(step, state, blocking=blocking)
            for tensor in state.values():
                tensor += 10
            ckpt.wait()
            counts = controls.count()
            pageable += counts.pageable_bytes + counts.torch_pageable_bytes
            moved.append(counts.to_host_bytes / (12.5 * MIB))
    restored = {key: torch.zeros_like(tensor) for key, tensor in values.items()}
    ckptfast.restore(restored, root, group=group)
    assert all(torch.equal(restored[key], values[key] + 23) for key in values)
    assert pageable < 1000
    return moved


@pytest.mark.parametrize(
    ("blocking", "incremental", "diverged", "on_host"),
    [
        (True, None, None, None),
        (True, None, 2, None),
        (False, None, None, None),
        (False, "reuse", 1, None),
        (False, None, 1, 0),
    ],
)
def test_each_replica_moves_its_share_and_what_has_diverged(
    tmp_path, driver, blocking, incremental, diverged, on_host
):
    arguments = tmp_path / "run", blocking, incremental, diverged, on_host
    moved = shared_ranks(3).run(save_replicas, *arguments)
    assert max(map(max, moved)) < 1 / 3 + 0.08
