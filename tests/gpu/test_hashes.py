"""Hashes that the GPU computes, and the copies to the host that they spare or check."""

import os
import random
import weakref

import pytest
import torch
import xxhash
from torch.testing._internal.two_tensor import TwoTensor

import ckptfast
from ckptfast import CheckpointError, CheckpointWarning, StorageError
from ckptfast.pipeline import gpu_hashes
from ckptfast.pipeline.hashing import hash_parts
from ckptfast.pipeline.table import Part, TensorTable
from ckptfast.runtime.progress import Meter
from ckptfast.tree import checksums
from tests.gpu.streams import STREAMS, busy, keep_busy, write_late
from tests.support.gpu import GPU, gpu
from tests.support.increments import CHUNK, shards_in, weights

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")]
on_each_stream = pytest.mark.parametrize("device", STREAMS, indirect=True)


def hashes_of(*tensors):
    return hash_parts([Part(t, 0, t.nbytes) for t in tensors], "a test", Meter(60)).tobytes()


def by_xxhash(*tensors):
    arrays = [t.cpu().contiguous().view(-1).view(torch.uint8).numpy() for t in tensors]
    chunks = [array[at : at + CHUNK] for array in arrays for at in range(0, len(array), CHUNK)]
    return b"".join(xxhash.xxh3_128_digest(chunk.data)[::-1] for chunk in chunks)


def to_host(driver):
    counters = driver.count()
    return counters.to_host_bytes + counters.torch_to_host_bytes


def assert_loads(run, step, expected):
    loaded = ckptfast.load(run, step=step, map_location="cpu")
    assert all(torch.equal(loaded[key], tensor.cpu()) for key, tensor in expected.items())


@pytest.fixture(autouse=True)
def _first_use():
    hashes_of(torch.zeros(1, device=GPU))  # The tests of first use make copies, and wait.


@pytest.fixture
def untested_kernel():
    gpu_hashes._kernel.cache_clear()
    yield
    gpu_hashes._kernel.cache_clear()


@on_each_stream
def test_the_kernel_agrees_with_xxhash_and_sees_its_place_in_the_stream(device):
    data, choose = torch.zeros(3 * CHUNK, dtype=torch.uint8, device=device), random.Random(0)
    values = weights(3 * CHUNK, 0).view(torch.uint8)
    sizes = [*range(1, 300), *(int(2 ** choose.uniform(8, 21.5)) for _ in range(60)), CHUNK + 1]
    cuts = [slice(at := choose.randrange(32), at + size) for size in sizes]
    write_late(data, values)
    table = TensorTable.of([Part(view := data[cut], 0, view.nbytes) for cut in cuts])
    table.hash_on_gpus("a test")
    data.zero_()
    assert table.rows["hashed"].all()
    assert table.gpu_hashes(Meter(60)).tobytes() == by_xxhash(*(values[cut] for cut in cuts))


def test_dense_and_strided_tensors_are_hashed_without_a_copy_to_the_host(driver):
    dense = weights(3 * CHUNK, 0).to(GPU)
    tensors = dense, weights(100, 1), dense.view(768, 2048).t(), dense[:0], dense[5:6]
    expected = by_xxhash(*tensors)
    driver.reset_counters()
    assert hashes_of(*tensors) == expected
    assert to_host(driver) == 0


def test_a_pending_kernel_keeps_its_tensors_alive_through_a_timeout_and_a_fork():
    tensor = weights(CHUNK, 0).to(GPU)
    expected, storage = by_xxhash(tensor), weakref.ref(tensor.untyped_storage())
    table = TensorTable.of([Part(tensor, 0, CHUNK)])
    with busy():
        table.hash_on_gpus("a test")
        table.release()
        del tensor
        with pytest.raises(StorageError, match="a GPU has stalled"):
            table.gpu_hashes(Meter(0.01))
        if (child := os.fork()) == 0:
            del table
            os._exit(0 if storage() is not None else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert storage() is not None
    assert table.gpu_hashes(Meter(60)).tobytes() == expected
    assert storage() is None


class Lora:
    """16 MiB that are frozen, and 256 KiB that an optimizer trains."""

    def __init__(self):
        self.frozen = {f"frozen{n}": weights(4 * CHUNK, n).to(GPU) for n in range(4)}
        self.adapter = torch.nn.Parameter(weights(CHUNK // 4, 9, torch.float32).to(GPU))
        self.optimizer = torch.optim.SGD([self.adapter], lr=1)
        model = torch.nn.ParameterDict({"adapter": self.adapter})
        self.state = {**self.frozen, "model": model, "optimizer": self.optimizer}

    def assert_saved(self, run, step):
        assert_loads(run, step, self.frozen)
        assert torch.equal(ckptfast.load(run, step=step)["model"]["adapter"], self.adapter)

    def step(self):
        self.adapter.grad = torch.ones_like(self.adapter)
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.parametrize(
    ("options", "blocking"),
    [
        ({"incremental": "reuse"}, False),
        ({"incremental": "reuse"}, True),
        ({"incremental": "reuse", "overlap": True}, False),
        ({"incremental": "delta"}, False),
    ],
)
def test_a_later_lora_save_moves_only_what_changed(tmp_path, driver, options, blocking):
    lora = Lora()
    for steps in range(4), range(4, 6):  # The second job resumes.
        with ckptfast.Checkpointer(tmp_path, **options) as ckpt:
            ckpt.resume(lora.state)
            for step in steps:
                lora.step()
                driver.reset_counters()
                ckpt.save(step, lora.state, blocking=blocking)
                ckpt.wait()
                if step:
                    assert to_host(driver) == lora.adapter.nbytes
        lora.assert_saved(tmp_path, step)


def test_a_chunk_that_fails_its_rereading_is_stored_again_from_the_gpu(tmp_path):
    lora = Lora()
    with ckptfast.Checkpointer(tmp_path, incremental="reuse", compression="none") as ckpt:
        ckpt.save(0, lora.state, blocking=True)
        ckpt.save(1, lora.state, blocking=True)
        with shards_in(tmp_path)[0].open("r+b") as shard:
            shard.seek(5 * CHUNK)
            shard.write(b"damage")
        with pytest.warns(CheckpointWarning, match="damaged"):  # noqa: PT031
            for step in range(2, 12):
                lora.step()
                ckpt.save(step, lora.state)
                ckpt.wait()
    lora.assert_saved(tmp_path, 11)


def test_a_save_before_any_training_survives_damage_to_its_base(tmp_path):
    state = {"w": weights(8 * CHUNK, 0).to(GPU)}
    with ckptfast.Checkpointer(tmp_path, incremental="reuse", compression="none") as ckpt:
        ckpt.save(0, state)
    with ckptfast.Checkpointer(tmp_path, incremental="reuse") as ckpt:
        ckpt.resume(state)
        with shards_in(tmp_path)[0].open("r+b") as shard:
            shard.seek(5 * CHUNK)
            shard.write(b"damage")
        with pytest.warns(CheckpointWarning, match="damaged"):  # noqa: PT031
            ckpt.save(1, state)
            state["w"].zero_()
            ckpt.wait()
    assert_loads(tmp_path, 1, {"w": weights(8 * CHUNK, 0)})


def test_the_kernel_is_never_given_the_freed_memory_of_a_subclass():
    inner = torch.ones(9)
    tensors = TwoTensor(torch.ones(9), inner), inner.as_subclass(type("Own", (torch.Tensor,), {}))
    assert all(map(checksums.has_values, tensors))
    inner.untyped_storage().resize_(0)
    assert not any(map(checksums.has_values, tensors))


def test_a_follower_copies_nothing_to_the_host(tmp_path, driver):
    state = {"w": weights(CHUNK + 6, 0), "frozen": weights(4 * CHUNK, 1)}
    targets = {key: tensor.to(GPU) for key, tensor in state.items()}
    follower = ckptfast.Follower(tmp_path, targets)
    with ckptfast.Checkpointer(tmp_path, incremental="reuse") as ckpt:
        for step in range(2):
            state["w"][-1] += 1
            ckpt.save(step, state, blocking=True)
            driver.reset_counters()
            assert follower.update().restored == ("w",)
            assert (to_host(driver), driver.count().to_device_bytes) == (0, 6)
    assert_loads(tmp_path, 1, targets)


def test_a_cached_checksum_holds_until_any_byte_changes(monkeypatch):
    whole = weights(2 * CHUNK, 0).to(GPU)
    tensors = [whole, whole.view(1024, 1024).t(), weights(64, 1), whole[:9].clone(), whole[::2]]
    first, summed, checksum = checksums.cached_checksums(tensors), [], checksums.checksum
    assert first == [checksum(tensor.cpu()) for tensor in tensors]
    monkeypatch.setattr(checksums, "checksum", lambda t: summed.append(t) or checksum(t))
    assert checksums.cached_checksums(tensors[:4]) == first[:4]
    assert not summed
    whole.data[-2] += 1
    changed = [a != b for a, b in zip(checksums.cached_checksums(tensors), first, strict=True)]
    assert changed == [True, True, False, False, True]


def save_and_write_through_data(run, size):
    """Returns the value at the call. On the test device, the write comes before the copy."""
    weight = torch.nn.Parameter(weights(size, 0, torch.float32).to(GPU))
    model, before = torch.nn.ParameterDict({"w": weight}), weight.detach().cpu()
    state = {"model": model, "optimizer": torch.optim.SGD([weight], lr=1)}
    with ckptfast.Checkpointer(run, overlap=True) as ckpt:
        ckpt.save(0, state, blocking=True)
        keep_busy(20)
        ckpt.save(1, state)
        weight.data[size // 7].add_(1)
        gpu.synchronize()
    return before


@pytest.mark.parametrize("size", [4, 3 * CHUNK])
def test_a_write_that_torch_does_not_count_fails_an_overlapped_save(tmp_path, driver, size):
    with pytest.raises(CheckpointError, match=r"'model/w' changed.*overlap=True"):
        save_and_write_through_data(tmp_path, size)
    assert ckptfast.Checkpointer(tmp_path).steps() == [0]


@pytest.mark.parametrize(
    ("call", "cause"), [("load", "loading"), ("launch", "launching"), ("hash", "wrong hash")]
)
def test_without_a_working_kernel_results_are_right(tmp_path, driver, untested_kernel, call, cause):
    tensor = weights(CHUNK + 2, 0).to(GPU)
    driver.fail(call)
    with pytest.warns(CheckpointWarning, match=f"cannot hash on.*{cause}"):
        assert hashes_of(tensor) == by_xxhash(tensor)
    assert checksums.cached_checksums([tensor]) == [checksums.checksum(tensor.cpu())]
    before = save_and_write_through_data(tmp_path, CHUNK)
    assert torch.equal(ckptfast.load(tmp_path, step=1, map_location="cpu")["model"]["w"], before)


def test_a_later_launch_that_is_refused_leaves_the_hashing_to_the_host(driver):
    tensor = weights(CHUNK + 2, 0).to(GPU)
    driver.fail("launch")
    with pytest.warns(CheckpointWarning, match="cannot hash on"):
        assert hashes_of(tensor) == by_xxhash(tensor)


def test_a_fault_of_the_gpu_fails_the_save(tmp_path, driver):
    tensor = weights(CHUNK, 0).to(GPU)
    driver.fail("query", sticky=True)
    with pytest.raises(CheckpointError, match="hashing on the GPU failed"):
        ckptfast.save({"w": tensor}, tmp_path / "a.ckpt")
    assert not list(tmp_path.iterdir())
