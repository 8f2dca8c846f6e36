"""The CUDA path on real hardware or on the test driver.

A checksum cannot see bytes that were copied too early, so the tests of ordering put a long sleep on
the stream ahead of the kernel that matters.
"""

import copy
import errno
import io
import os
import threading
import warnings

import pytest
import torch

import ckptfast
from ckptfast.pipeline import devices
from tests.gpu.streams import STREAMS, busy, hardware, keep_busy
from tests.support.gpu import GPU, SIMULATED, gpu
from tests.support.values import assert_same, patterned

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning"),
]

SIZE = 1_000_000 if SIMULATED else 6_000_000


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpu.ckpt"


@pytest.fixture(params=STREAMS)
def warm_stream(request, path):
    """First uses synchronise the device (pinning, loading kernels), which would hide a race."""
    with STREAMS[request.param]():
        tensor = torch.zeros(4 * SIZE, device=GPU).fill_(1).add_(1)
        ckptfast.save_async(tensor, path).result()
        ckptfast.restore(tensor, path)
        keep_busy(0.001)
        gpu.synchronize()
        yield


def save_in_background(obj, path):
    return ckptfast.save_async(obj, path).result()


both_saves = pytest.mark.parametrize("save", [ckptfast.save, save_in_background])


def test_the_native_path_is_in_use():
    assert devices.native_device(torch.zeros(1, device=GPU)) == gpu.current_device()


@both_saves
def test_tensors_of_any_dtype_and_layout_return_to_their_device(save, path):
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64, torch.uint8]
    state = {str(d): (torch.randn(700, 1111, device=GPU) * 9).to(d) for d in dtypes}
    state |= {
        "fp8": torch.randn(3000, device=GPU).to(torch.float8_e4m3fn),
        "bool": torch.rand(999, device=GPU) > 0.5,
        "transposed": torch.randn(SIZE // 1500, 3000, device=GPU).t(),
        "channels last": torch.randn(8, 16, 9, 9).to(GPU).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(50, dtype=torch.complex64, device=GPU).conj(),
        "odd address": torch.randn(SIZE, device=GPU).bfloat16()[1:],
        "scalar": torch.tensor(3.0, device=GPU),
        "empty": torch.empty(0, 3, device=GPU),
        "host": patterned(torch.float32, 500, 700),
        "small": [torch.randn(n, device=GPU) for n in range(1, 3000, 10 if SIMULATED else 1)],
    }
    if not SIMULATED:
        state["sparse"] = torch.eye(5, device=GPU).to_sparse()
    save(state, path)
    assert_same(ckptfast.load(path), state)
    assert ckptfast.verify(path).ok


@pytest.mark.parametrize("compression", ["none", "fast", "max"])
def test_a_file_object_round_trips_with_each_compression(compression):
    tensor, file = torch.randn(SIZE, device=GPU).bfloat16(), io.BytesIO()
    ckptfast.save(tensor, file, compression=compression)
    file.seek(0)
    assert torch.equal(ckptfast.load(file), tensor)


@both_saves
@pytest.mark.usefixtures("warm_stream")
def test_a_save_waits_for_kernels_queued_before_it(save, path):
    tensor = torch.zeros(SIZE, device=GPU)
    keep_busy()
    tensor.fill_(7)
    save(tensor, path)
    assert ckptfast.load(path, "cpu").eq(7).all()


@pytest.mark.usefixtures("warm_stream")
def test_kernels_queued_after_a_background_save_wait_for_its_copies(path):
    tensors = [torch.full((SIZE,), 7.0, device=GPU) for _ in range(4)]
    with busy():
        pending = ckptfast.save_async(tensors, path)
        for tensor in reversed(tensors):
            tensor.add_(1)
    pending.result()
    assert all(tensor.eq(7).all() for tensor in ckptfast.load(path))


@pytest.mark.usefixtures("warm_stream")
def test_a_restore_is_not_overwritten_by_kernels_queued_before_it(path):
    ckptfast.save(torch.full((SIZE,), 7.0), path)
    tensor = torch.zeros(SIZE, device=GPU)
    keep_busy()
    tensor.fill_(1)
    ckptfast.restore(tensor, path)
    gpu.synchronize()
    assert tensor.eq(7).all()


@pytest.mark.usefixtures("warm_stream")
def test_memory_freed_after_a_background_save_is_not_reused_under_it(path):
    with busy():
        pending = ckptfast.save_async(torch.full((SIZE,), 7.0, device=GPU), path)
        others = [torch.zeros(SIZE, device=GPU) for _ in range(4)]
    pending.result()
    assert ckptfast.load(path).eq(7).all()
    assert not any(other.any() for other in others)


def test_restore_fills_strided_and_narrower_targets(path):
    saved = torch.randn(3000, SIZE // 1500)
    ckptfast.save({"a": saved, "b": saved + 1}, path)
    targets = {"a": torch.zeros(SIZE // 1500, 3000).to(GPU).t(), "b": saved.to(GPU).bfloat16()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ckptfast.restore(targets, path)
    assert torch.equal(targets["a"].cpu(), saved)
    assert torch.equal(targets["b"].cpu(), (saved + 1).bfloat16())


@pytest.mark.parametrize(
    "options",
    [{"fused": True}, {"foreach": True}, pytest.param({"capturable": True}, marks=hardware)],
)
@pytest.mark.parametrize("overlap", [False, True])
def test_training_resumes_bit_for_bit(tmp_path, overlap, options):
    width = 256 if SIMULATED else 2048

    def start():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout()]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 4 * width)).to(GPU)
        optim = torch.optim.AdamW(model.parameters(), **options)
        return {"model": model, "optim": optim, "rng": ckptfast.RNGState()}

    def step(state):
        state["model"](torch.randn(4, width, device=GPU)).square().mean().backward()
        state["optim"].step()
        state["optim"].zero_grad()

    straight = start()
    with ckptfast.Checkpointer(tmp_path, overlap=overlap) as checkpointer:
        for number in range(6):
            step(straight)
            if number in (1, 3):
                keep_busy(0.1)  # So that the CPU has queued the next step before any copy starts.
                checkpointer.save(number, straight)
    expected = copy.deepcopy([straight["model"].state_dict(), straight["optim"].state_dict()])

    resumed = start()
    assert ckptfast.Checkpointer(tmp_path).resume(resumed) == 3
    step(resumed)
    step(resumed)
    assert_same([resumed["model"].state_dict(), resumed["optim"].state_dict()], expected)


@hardware
def test_map_location_moves_tensors_but_not_generator_states(path):
    generator = torch.Generator("cuda").manual_seed(5)
    ckptfast.save({"host": torch.ones(3), "gpu": torch.ones(3).to(GPU), "g": generator}, path)
    for where in "cuda", {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(0):
        loaded = ckptfast.load(path, where)
        assert loaded["host"].is_cuda
        assert loaded["gpu"].is_cuda
        assert torch.equal(loaded["g"].get_state(), generator.get_state())
    assert ckptfast.load(path, lambda storage, _: storage)["gpu"].is_cpu


@hardware
def test_saving_during_a_graph_capture_is_refused(path):
    tensor = torch.ones(8, device=GPU)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        with pytest.raises(ckptfast.CheckpointError, match="graph"):
            ckptfast.save(tensor, path)


@hardware
def test_a_background_save_does_not_break_a_graph_capture(path):
    tensors = [torch.full((50 * SIZE,), 7.0, device=GPU)]
    counter, graph = torch.zeros(1, device=GPU).add_(0), torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    save_in_background(tensors, path)
    keep_busy()
    pending = ckptfast.save_async(tensors, path)
    with torch.cuda.stream(side):
        graph.capture_begin()
        counter.add_(1)
        pending.result()
        graph.capture_end()
    graph.replay()
    gpu.synchronize()
    assert counter.item() == 1
    assert ckptfast.load(path)[0].eq(7).all()


def test_a_thread_that_never_used_cuda_can_save(path):
    tensor = torch.randn(SIZE, device=GPU)
    thread = threading.Thread(target=ckptfast.save, args=(tensor, path))
    thread.start()
    thread.join()
    assert torch.equal(ckptfast.load(path), tensor)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_background_save_harms_nobody(path):
    tensor = torch.randn((4 if SIMULATED else 20) * SIZE, device=GPU)
    pending = ckptfast.save_async(tensor, path)
    batches = list(torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=2))
    pending.result()
    assert len(batches) == 4
    assert torch.equal(ckptfast.load(path), tensor)


@pytest.mark.usefixtures("warm_stream")
def test_a_stalled_gpu_times_out_and_the_next_save_works(path):
    tensor = torch.ones(SIZE, device=GPU)
    keep_busy(20 if SIMULATED else 4)
    with pytest.raises(ckptfast.StorageError) as caught:
        ckptfast.save(tensor, path, timeout=0.2)
    assert caught.value.errno == errno.ETIMEDOUT
    if SIMULATED:
        gpu.synchronize()  # It ends the stall.
    ckptfast.save(tensor, path)
    assert ckptfast.load(path).eq(1).all()


@both_saves
def test_a_failed_self_test_falls_back_to_torch_copies(save, path, monkeypatch, request):
    def fail(index):
        raise ckptfast.CheckpointError("no driver")

    tensor = torch.randn(3 * SIZE, device=GPU)
    monkeypatch.setattr(devices, "_round_trip", fail)
    devices._driver_works.cache_clear()
    request.addfinalizer(devices._driver_works.cache_clear)
    with pytest.warns(ckptfast.CheckpointWarning, match="slower copies: no driver"):
        save(tensor, path)
    assert devices.native_device(tensor) is None
    assert torch.equal(ckptfast.load(path), tensor)


@hardware
def test_a_tensor_over_4_gib_round_trips_without_extra_gpu_memory(path):
    tensor = torch.arange((1 << 30) + 12345, dtype=torch.int32, device=GPU)
    devices.native_device(tensor)  # Its one-off self-test takes a few kilobytes.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ckptfast.save(tensor, path)
    assert torch.cuda.max_memory_allocated() == before
    assert torch.equal(ckptfast.load(path), tensor)


@hardware
def test_many_saves_hold_no_more_descriptors_or_gpu_memory(path):
    def held():
        gpu.synchronize()
        return len(os.listdir("/proc/self/fd")), torch.cuda.mem_get_info()[0]

    tensor = torch.randn(1000, device=GPU)
    for round_ in range(2):
        before = held()
        for _ in range(150):
            save_in_background(tensor, path)
            ckptfast.save(tensor, path)
            ckptfast.load(path)
        if round_:
            assert held() == before


@pytest.mark.skipif(gpu.device_count() < 2, reason="needs two GPUs")
@both_saves
def test_tensors_on_several_devices_share_one_checkpoint(save, path):
    state = [torch.randn(SIZE, device=f"{GPU}:{n}") for n in range(gpu.device_count())]
    save(state, path)
    assert_same(ckptfast.load(path), state)


def test_a_torch_save_file_loads_and_restores_onto_the_gpu(path):
    state = {"w": torch.randn(SIZE, device=GPU), "t": torch.randn(30, 40, device=GPU).t()}
    torch.save(state, path)
    assert_same(ckptfast.load(path), state)
    targets = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    ckptfast.restore(targets, path)
    assert_same(targets, state)
