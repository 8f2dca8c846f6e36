"""Each way in which values cross to or from a GPU, between kernels that must not disturb it.

The last test shows that these cases need every wait that the engine makes in them.
"""

from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import ckptfast
from ckptfast.pipeline import gpu_hashes
from tests.gpu.streams import STREAMS, busy, write_late
from tests.support.gpu import GPU, gpu
from tests.support.increments import CHUNK, nudge, weights

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")]

SIZE = 3 * CHUNK


def fresh():
    """Values that no buffer can hold from an earlier case."""
    return weights(SIZE, int(torch.randint(2**31, ())))


def late(values, strided=False):
    tensor = torch.zeros(2 * len(values), dtype=values.dtype, device=GPU)
    tensor = tensor[::2] if strided else tensor[: len(values)]
    write_late(tensor, values)
    return tensor


def assert_holds(path, values, **options):
    assert torch.equal(ckptfast.load(path, "cpu", **options)["w"], values)


def assert_fills(target, values, fill):
    """An earlier kernel reads the target and another writes it, and neither may be overtaken."""
    before = fresh().to(target.dtype)
    write_late(target, before)
    seen = target.clone()
    target.zero_()
    fill()
    gpu.synchronize()
    assert torch.equal(target.cpu(), values.to(target.dtype))
    assert torch.equal(seen.cpu(), before)


def blocking_save(folder, _):
    for strided in False, True:
        values = fresh()
        ckptfast.save({"w": late(values, strided)}, folder / "a.ckpt")
        assert_holds(folder / "a.ckpt", values)


def background_save(folder, _):
    for strided in False, True:
        values = fresh()
        ckptfast.save_async({"w": late(values, strided)}, folder / "a.ckpt").result()
        assert_holds(folder / "a.ckpt", values)


def background_save_and_next_kernel(folder, _):
    values = fresh()
    tensor = late(values)
    ckptfast.save_async({"w": tensor}, folder / "a.ckpt").result()  # Pinning waits for the GPU.
    with busy():
        pending = ckptfast.save_async({"w": tensor}, folder / "a.ckpt")
        tensor.zero_()
    pending.result()
    assert_holds(folder / "a.ckpt", values)


def overlapped_save_and_next_step(folder, _):
    model = torch.nn.ParameterDict({"w": late(fresh())})
    optim = torch.optim.SGD(model.parameters(), lr=1)
    model["w"].grad = torch.ones_like(model["w"])
    optim.step()
    values = fresh()
    with ckptfast.Checkpointer(folder, overlap=True) as ckpt:
        ckpt.save(0, {"model": model, "optim": optim})
        ckpt.wait()
        write_late(model["w"].data, values)
        with busy():
            ckpt.save(1, {"model": model, "optim": optim})
            optim.step()
    assert torch.equal(ckptfast.load(folder, "cpu")["model"]["w"], values)


def local_tier(folder, memory):
    with ckptfast.Checkpointer(folder, local=memory, durable_every=100) as ckpt:
        for step, blocking in enumerate([False, True, False, True]):
            values = fresh()
            ckpt.save(step, {"w": late(values)}, blocking=blocking)
            ckpt.wait()
            target = torch.empty_like(values)
            assert ckpt.resume({"w": target}) == step
            assert torch.equal(target, values)


def increments(folder, _):
    values = fresh()
    tensor = late(values)
    with ckptfast.Checkpointer(folder, incremental="delta") as ckpt:
        for step, blocking in enumerate([False, False, True]):
            nudge(values[: CHUNK // 2], step)
            write_late(tensor, values)
            ckpt.save(step, {"w": tensor}, blocking=blocking)
            ckpt.wait()
            assert_holds(folder, values, step=step)


def follower(folder, _):
    values = fresh()
    target = late(fresh())
    following = ckptfast.Follower(folder, {"w": target})
    with ckptfast.Checkpointer(folder, incremental="delta") as ckpt:
        for step in range(3):
            nudge(values[: CHUNK // 2], step)
            ckpt.save(step, {"w": values}, blocking=True)
            if step == 1:  # It patches what it finds.
                following.update()
                assert torch.equal(target.cpu(), values)
            else:
                assert_fills(target, values, following.update)


def _restores(path, values):
    for target in late(fresh()), late(fresh(), True), late(fresh().float()):
        assert_fills(target, values, lambda w=target: ckptfast.restore({"w": w}, path))
    assert torch.equal(ckptfast.load(path, GPU)["w"].cpu(), values)


def restore(folder, _):
    values = fresh()
    ckptfast.save({"w": values}, folder / "a.ckpt")
    _restores(folder / "a.ckpt", values)


def restore_from_safetensors(folder, _):
    values = fresh()
    save_file({"w": values}, folder / "a.safetensors")
    _restores(folder / "a.safetensors", values)


def saves_without_the_hash_kernel(folder, _):
    """Waiting for the hashes also waits for the caller's stream, which hides a missing wait."""
    with mock.patch.object(gpu_hashes, "_kernel", return_value=None):
        for case in blocking_save, background_save, increments:
            (folder / case.__name__).mkdir()
            case(folder / case.__name__, _)


CASES = [
    saves_without_the_hash_kernel,
    *(background_save_and_next_kernel, blocking_save, background_save, restore),
    *(restore_from_safetensors, overlapped_save_and_next_step, increments, follower, local_tier),
]


@pytest.mark.parametrize("device", STREAMS, indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_values_cross_in_stream_order(case, device, tmp_path, memory_folder):
    case(tmp_path, memory_folder)


def test_a_case_fails_without_any_one_of_the_engines_waits(driver, tmp_path_factory, memory_folder):
    def run(case):
        folder = tmp_path_factory.mktemp("case")
        driver.take_wait_sites()
        try:
            case(folder, memory_folder / folder.name)
        finally:
            gpu.synchronize()
            driver.behave()
        assert driver.take_violations() == []
        return driver.take_wait_sites()

    def fails_without(site, case):
        driver.drop_waits(site)
        try:
            run(case)
        except (AssertionError, ckptfast.CheckpointError):
            driver.take_violations()
            return True
        return False

    sites = {case: run(case) for case in CASES}
    assert all(sites.values())
    needless = [
        (site, [case.__name__ for case in CASES if site in sites[case]])
        for site in set().union(*sites.values())
        if not any(fails_without(site, case) for case in CASES if site in sites[case])
    ]
    assert needless == [], "stderr has the stack of each"
