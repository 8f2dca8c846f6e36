"""A driver that refuses or fails."""

import pytest
import torch

import ckptfast
from ckptfast.pipeline import devices, gpu_hashes
from tests.gpu.streams import write_late
from tests.support.gpu import GPU, gpu
from tests.support.increments import CHUNK, weights
from tests.support.ranks import Ranks

pytestmark = pytest.mark.gpu

SAVES = {
    "blocking": ckptfast.save,
    "background": lambda obj, path: ckptfast.save_async(obj, path).result(),
}
both_saves = pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


@pytest.fixture
def tensor(driver):
    tensor = weights(5 * CHUNK, 0).to(GPU)
    driver.reset_counters()
    return tensor


def assert_round_trips(save, tensor, path):
    values = weights(tensor.nbytes, 1)
    write_late(tensor, values)
    save(tensor, path)
    tensor.zero_()
    ckptfast.restore(tensor, path)
    assert torch.equal(tensor.cpu(), values)


@both_saves
def test_dense_tensors_cross_once_each_way_through_pinned_memory(driver, save, tensor, path):
    save(tensor, path)
    ckptfast.restore(tensor, path)
    moved = driver.count()
    assert (moved.to_host_bytes, moved.to_device_bytes) == (tensor.nbytes, tensor.nbytes)
    assert moved.pageable_bytes == moved.pending_copies == moved.live_handles == 0
    assert moved.torch_to_host_bytes + moved.torch_to_device_bytes < 4096


def round_trip_unpinned(path):
    from tests.support.gpu import driver

    driver.limit_pinning(in_all=0)
    for save in SAVES.values():
        assert_round_trips(save, weights(5 * CHUNK, 0).to(GPU), path)
    return driver.count()


@pytest.mark.usefixtures("driver")
def test_copies_go_on_if_pinning_is_refused(path):
    with Ranks(1) as new_process:  # This one has its pinned buffers already.
        [moved] = new_process.run(round_trip_unpinned, path)
    assert moved.pageable_bytes == moved.to_host_bytes + moved.to_device_bytes >= 20 * CHUNK


def test_a_first_restore_onto_a_full_gpu_works(driver, tensor, path, request):
    ckptfast.save(values := weights(tensor.nbytes, 1), path)
    devices._driver_works.cache_clear()
    request.addfinalizer(devices._driver_works.cache_clear)
    driver.memory.capacity = 0
    with pytest.warns(ckptfast.CheckpointWarning, match="slower copies"):
        ckptfast.restore(tensor, path)
    assert torch.equal(tensor.cpu(), values)


@both_saves
def test_a_stream_whose_context_the_driver_will_not_name_is_waited_for(driver, save, tensor, path):
    driver.hide_stream_contexts(True)
    with gpu.stream(gpu.Stream()):
        assert_round_trips(save, tensor, path)


def test_a_background_save_of_more_tensors_than_a_stream_holds(driver, path):
    values = torch.randn(1500, 64)
    rows = torch.zeros(1500, 128, device=GPU)[:, :64]
    write_late(rows, values)
    pending = ckptfast.save_async(list(rows), path)
    rows.zero_()
    gpu.synchronize()
    pending.result()
    assert driver.count().full_queues
    assert torch.equal(torch.stack(ckptfast.load(path, "cpu")), values)


@pytest.mark.filterwarnings("ignore:ckptfast cannot hash")
@pytest.mark.parametrize("call", ["create", "launch", "query", "record", "order", "copy", "await"])
@both_saves
def test_a_sticky_error_fails_the_save_and_keeps_the_last_one(driver, save, tensor, path, call):
    save(tensor, path)
    before = path.read_bytes()
    driver.fail(call, sticky=True)
    with pytest.raises(ckptfast.CheckpointError, match="CUDA_ERROR_LAUNCH_FAILED"):
        save(tensor, path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before
    ckptfast.save(torch.ones(3), path)  # A last save of what is on the host still works.


@both_saves
def test_a_lost_copy_fails_a_save_that_has_no_hashes(driver, save, tensor, path, monkeypatch):
    monkeypatch.setattr(gpu_hashes, "_kernel", lambda device: None)
    driver.fail("await", sticky=True)
    with pytest.raises(ckptfast.CheckpointError, match="CUDA_ERROR_LAUNCH_FAILED"):
        save(tensor, path)
    assert not path.exists()


def test_no_copy_outlives_a_save_that_failed(driver, tensor, path):
    driver.fail("copy", after=1)
    with pytest.raises(ckptfast.CheckpointError, match="CUDA_ERROR_LAUNCH_FAILED"):
        ckptfast.save(tensor[:CHUNK], path)
    assert (driver.count().to_host_bytes, driver.count().pending_copies) == (CHUNK, 0)


@pytest.mark.parametrize(("call", "after"), [("order", 0), ("copy", 0), ("copy", 4), ("await", 0)])
def test_a_sticky_error_fails_the_restore(driver, tensor, path, call, after):
    ckptfast.save(tensor, path)
    driver.fail(call, after, sticky=True)
    with pytest.raises(ckptfast.CheckpointError, match="CUDA_ERROR_LAUNCH_FAILED"):
        ckptfast.restore(tensor, path)
