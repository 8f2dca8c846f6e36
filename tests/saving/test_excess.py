"""Background saves of a state that is larger than the memory for its snapshot."""

import errno
import itertools
import os
import random
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import ckptfast
from ckptfast.pipeline import arena
from ckptfast.pipeline.snapshot import Snapshot
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.saving.background import PendingSave
from ckptfast.saving.job import SaveJob
from ckptfast.training.step_save import _LocalStep
from tests.support.files import GatedFile
from tests.support.ranks import shared_ranks
from tests.support.training import PATIENCE
from tests.support.values import assert_same

MIB = 1 << 20


@contextmanager
def limited(limit):
    with (
        mock.patch.dict(os.environ, CKPTFAST_SNAPSHOT_BYTES=str(limit)),
        mock.patch.object(arena, "_spare", []),
    ):
        yield
        assert all(spare.size <= limit for spare in arena._spare)


@contextmanager
def held_back():
    """Holds the background's part of a save until the block ends."""
    gate, finish = threading.Event(), Snapshot.finish
    with mock.patch.object(Snapshot, "finish", lambda s: gate.wait(PATIENCE) and finish(s)):
        try:
            yield
        finally:
            gate.set()


def make_state(seed=0):
    """About 8 MiB."""
    numbers = torch.Generator().manual_seed(seed)
    return {
        "strided": torch.randn(700, 700, generator=numbers).T,
        "small": torch.randn(7, generator=numbers),
        "large": torch.randn(MIB + 5, generator=numbers),
        "conjugate": torch.randn(300_000, dtype=torch.complex64, generator=numbers).conj(),
    }


def save_and_overwrite(save, state):
    """Return what ``save`` returns, and the values that it must have saved."""
    before = {key: tensor.clone() for key, tensor in state.items()}
    with held_back():
        returned = save()
        for tensor in state.values():
            tensor.add_(1)
    return returned, before


def assert_equal(loaded, expected):
    assert loaded.keys() == expected.keys()
    assert all(torch.equal(loaded[key], expected[key]) for key in expected)


@pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")
@pytest.mark.parametrize("limit", [0, 100, MIB, 3 * MIB + 1, 7 * MIB, 20 * MIB])
def test_only_the_excess_is_written_before_the_call_returns(tmp_path, limit):
    state, path, early = make_state(), tmp_path / "a.ckpt", [0]
    size, caller = sum(tensor.nbytes for tensor in state.values()), threading.current_thread()

    def progress(done, _):
        if threading.current_thread() is caller:
            early.append(done)

    with limited(limit):
        pending, before = save_and_overwrite(
            lambda: ckptfast.save_async(state, path, progress=progress), state
        )
        assert pending.result().raw_bytes == size
    assert size - limit <= early[-1] <= max(size - limit + MIB, 0)
    assert_equal(ckptfast.load(path), before)


def test_a_failure_in_the_excess_ends_the_copies_at_once_and_is_raised_later(tmp_path):
    """The caller may free a storage at once, as FSDP does."""
    (tmp_path / "file").touch()
    gate, write, begin, copies = threading.Event(), PendingSave._write, Snapshot.begin, []
    with (
        limited(4 * MIB),
        mock.patch.object(PendingSave, "_write", lambda p: gate.wait(PATIENCE) and write(p)),
        mock.patch.object(
            Snapshot, "begin", lambda s, *a: begin(s, *a) or copies.extend(s._transfers)
        ),
    ):
        pending = ckptfast.save_async(make_state(), tmp_path / "file" / "a.ckpt")
        are_open = [transfer._is_open for transfer in copies]
        gate.set()
        with pytest.raises(ckptfast.StorageError):
            pending.result()
    assert are_open == [False]


def test_a_write_to_a_tensor_during_the_excess_fails_the_save(tmp_path):
    state = make_state()
    with limited(4 * MIB):
        pending = ckptfast.save_async(
            state, tmp_path / "a", progress=lambda *_: state["small"].neg_()
        )
    with pytest.raises(ckptfast.CheckpointError, match="'small' changed"):
        pending.result()
    assert not os.listdir(tmp_path)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("place", [(ContainerWriter, "write"), (Snapshot, "settle")])
def test_ctrl_c_discards_the_save_and_the_next_one_works(tmp_path, place):
    state = make_state()
    with limited(4 * MIB):
        with mock.patch.object(*place, interrupt), pytest.raises(KeyboardInterrupt):
            ckptfast.save_async(state, tmp_path / "a")
        assert not os.listdir(tmp_path)
        ckptfast.save_async(state, tmp_path / "a").result()
    assert_equal(ckptfast.load(tmp_path / "a"), state)


def test_storage_that_stalls_lets_the_caller_go_after_the_timeout():
    file = GatedFile()
    with limited(MIB), mock.patch("ckptfast.pipeline.transfer._GRACE_SECONDS", 0):
        pending = ckptfast.save_async(make_state(), file, timeout=0.1)
    file.gate.set()
    with pytest.raises(ckptfast.StorageError) as caught:
        pending.result()
    assert caught.value.errno == errno.ETIMEDOUT


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_between_the_excess_and_the_rest_harms_neither_side(tmp_path):
    state = make_state()
    with limited(4 * MIB), held_back():
        pending = ckptfast.save_async(state, tmp_path / "a")
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
    pending.result()
    assert_equal(ckptfast.load(tmp_path / "a"), state)


@pytest.mark.parametrize("incremental", [None, "reuse"])
def test_a_dropped_tensor_is_freed_before_the_rest_is_written(tmp_path, incremental):
    state, freed, write = make_state(), [], ContainerWriter.write
    storage = StorageWeakRef(state["large"].untyped_storage())

    def note(*arguments):
        freed.append(storage.expired())
        return write(*arguments)

    with (
        limited(4 * MIB),
        mock.patch.object(ContainerWriter, "write", note),
        ckptfast.Checkpointer(tmp_path, incremental=incremental) as ckpt,
        held_back(),
    ):
        ckpt.save(0, state)
        state.clear()
    assert freed == [False, True]


@pytest.mark.parametrize("incremental", ["reuse", "delta"])
def test_incremental_saves_under_any_limits(tmp_path, incremental):
    draw, state = random.Random(0), make_state() | {"frozen": torch.randn(5 * MIB)}
    changing = {key: state[key] for key in ("strided", "small", "large")}
    with ckptfast.Checkpointer(tmp_path, incremental=incremental, keep_last=1) as ckpt:
        for step in range(7):
            with limited(draw.choice([0, 2, 5, 12]) * MIB):
                _, before = save_and_overwrite(lambda: ckpt.save(step, state), changing)  # noqa: B023
                written = ckpt.wait().written_bytes
            assert step == 0 or written < 7 * MIB
            assert_equal(ckptfast.load(tmp_path), state | before)


def test_with_overlap_the_step_waits_for_the_copy_of_the_rest(tmp_path):
    model = torch.nn.Linear(1024, 1024)
    optim = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(1024)).sum().backward()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with limited(2 * MIB), ckptfast.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, {"model": model, "optim": optim})
        optim.step()
    assert_equal(ckptfast.load(tmp_path)["model"], before)


@pytest.mark.filterwarnings("ignore:Saving step 0 straight to")
@pytest.mark.parametrize("fails", [False, True])
def test_a_local_tier_that_fails_at_its_commit_costs_no_save(tmp_path, fails):
    state, calls, commit = make_state(), itertools.count(), ContainerWriter.commit

    def commit_or_fail(writer):
        if fails and next(calls) == 0:
            raise ckptfast.StorageError(errno.EIO, "the disk is broken")
        commit(writer)

    with (
        limited(4 * MIB),
        mock.patch.object(ContainerWriter, "commit", commit_or_fail),
        ckptfast.Checkpointer(tmp_path / "run", local=tmp_path / "local") as ckpt,
    ):
        _, before = save_and_overwrite(lambda: ckpt.save(0, state), state)
    assert_equal(ckptfast.load(tmp_path / "run"), before)


def state_of(rank):
    state = make_state()
    state["strided"][0, 0] += rank == 1  # In the excess, and outside most ranks' share.
    return state | {"last": torch.full([3], rank)}


def save_on_ranks(root, limits, options, broken=None, hook="prepare_node"):
    """Save three steps. On the rank ``broken``, the local tier fails in ``hook``."""
    rank, group = dist.get_rank(), dist.group.WORLD
    prepare = getattr(_LocalStep, hook)

    def prepare_or_fail(*arguments):
        if rank == broken:
            raise ckptfast.StorageError(errno.EIO, "the disk is broken")
        prepare(*arguments)

    state, frozen = state_of(rank), {"frozen": torch.arange(3 * MIB)}
    with (
        limited(limits[rank] * MIB),
        mock.patch.object(_LocalStep, hook, prepare_or_fail),
        ckptfast.Checkpointer(root, group=group, **options) as ckpt,
    ):
        for step in range(3):
            before = {key: tensor.clone() for key, tensor in state.items()}
            ckpt.save(step, state | frozen)
            for tensor in state.values():
                tensor.add_(1)
            ckpt.wait()
    restored = {key: torch.zeros_like(t) for key, t in (state | frozen).items()}
    ckptfast.restore(restored, root, group=group)
    assert_equal(restored, before | frozen)


@pytest.mark.parametrize("incremental", [None, "delta"])
@pytest.mark.parametrize("limits", [(0, 99, 3, 20), (99, 2, 99, 99)])
def test_ranks_with_different_limits_keep_every_replica_that_differs(tmp_path, limits, incremental):
    shared_ranks(4).run(save_on_ranks, tmp_path, limits, {"incremental": incremental})


@pytest.mark.parametrize(
    ("broken", "hook", "incremental"),
    [
        (None, "prepare_node", "reuse"),
        (0, "prepare_node", None),  # While other ranks ask to compare their replicas.
        (1, "prepare_node", None),
        (3, "check_room", None),  # Once rank 2 has a snapshot of only its share.
        (3, "check_room", "reuse"),
    ],
)
def test_ranks_with_different_limits_fall_back_together(tmp_path, broken, hook, incremental):
    options = {"local": tmp_path / "local", "incremental": incremental, "compression": "fast"}
    shared_ranks(4).run(save_on_ranks, tmp_path / "run", (99, 2, 20, 99), options, broken, hook)


def save_interrupted(path, method):
    group, rank = dist.group.WORLD, dist.get_rank()
    with (
        limited(2 * MIB),
        mock.patch.object(SaveJob, method, interrupt if rank == 1 else getattr(SaveJob, method)),
        pytest.raises(BaseException, match="^$" if rank == 1 else "rank 1: KeyboardInterrupt"),
    ):
        ckptfast.save_async(state_of(rank), path, group=group, timeout=PATIENCE).result()
    ckptfast.save_async(rank, path, group=group).result()


@pytest.mark.parametrize("method", ["run_live", "leave_out_replicas", "steps"])
def test_ctrl_c_between_the_stages_reaches_the_other_ranks(tmp_path, method):
    shared_ranks(4).run(save_interrupted, tmp_path / "a", method)


def save_replicas(path, replicas):
    written, model = [], torch.nn.Linear(1024, 2048, bias=False)
    torch.nn.init.constant_(model.weight, 2)
    with limited(3 * MIB), held_back():
        pending = ckptfast.save_async(
            model,
            path,
            group=dist.group.WORLD,
            replicas=replicas,
            progress=lambda done, _: written.append(done),
        )
        assert not written
    pending.result()


@pytest.mark.parametrize("replicas", ["verify", "trust"])
def test_a_rank_whose_share_of_the_replicas_fits_has_no_excess(tmp_path, replicas):
    shared_ranks(4).run(save_replicas, tmp_path / "a", replicas)
    assert_same(ckptfast.load(tmp_path / "a")["weight"], torch.full((2048, 1024), 2.0))
