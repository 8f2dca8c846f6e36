"""Strides and tensor subclasses on a GPU."""

import pytest
import torch

import ckptfast
from tests.gpu.streams import everywhere, write_late
from tests.support.classes import Scaled, trusting
from tests.support.values import assert_same

pytestmark = [
    everywhere(pytest.mark.gpu),
    pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning"),
]

SHAPE = 12, 20, 50, 70
ORDERS = {"row-major": (0, 1, 2, 3), "channels last": (0, 2, 3, 1), "column-major": (3, 2, 1, 0)}

both_saves = pytest.mark.parametrize(
    "save",
    [ckptfast.save, lambda obj, path: ckptfast.save_async(obj, path).result()],
    ids=["blocking", "background"],
)


def zeros(order, device):
    return torch.empty_permuted(SHAPE, order, device=device).zero_()


@both_saves
def test_permuted_tensors_come_back_with_their_strides(tmp_path, device, save):
    state = {name: zeros(order, device) for name, order in ORDERS.items()}
    for _ in range(2):  # First uses synchronise the device, which would hide a race.
        for tensor in state.values():
            write_late(tensor, torch.randn(SHAPE))
        save(state, tmp_path / "a.ckpt")
    loaded = ckptfast.load(tmp_path / "a.ckpt")
    assert_same(loaded, state)
    assert [t.stride() for t in loaded.values()] == [t.stride() for t in state.values()]


@pytest.mark.parametrize("saved_as", ORDERS)
def test_a_restore_fills_targets_of_any_strides_after_earlier_kernels(tmp_path, device, saved_as):
    saved = zeros(ORDERS[saved_as], device).normal_()
    ckptfast.save(saved, tmp_path / "a.ckpt")
    whole = torch.zeros(*SHAPE, 2, device=device)
    for target in *(zeros(order, device) for order in ORDERS.values()), whole[..., 0]:
        layout = target.data_ptr(), target.stride()
        write_late(target, torch.ones(SHAPE))
        ckptfast.restore(target, tmp_path / "a.ckpt")
        assert torch.equal(target, saved)
        assert (target.data_ptr(), target.stride()) == layout
    assert not whole[..., 1].any()


def scaled(device):
    codes = torch.zeros(1500, 2000, dtype=torch.int8, device=device).t()
    return Scaled(codes, torch.zeros(2000, device=device), "rows")


@both_saves
def test_a_subclass_is_rebuilt_on_its_device_and_restored_in_place(tmp_path, device, save):
    saved, target, path = scaled(device), scaled(device), tmp_path / "a.ckpt"
    for _ in range(2):
        saved.scale.normal_()
        write_late(saved.codes, torch.randint(-99, 99, saved.shape, dtype=torch.int8))
        save({"w": saved}, path)
    inner = [target.codes, target.scale]
    with trusting():
        loaded, moved = ckptfast.load(path)["w"], ckptfast.load(path, "cpu")["w"]
        ckptfast.restore({"w": target}, path)
    assert (type(loaded), loaded.device, loaded.scheme) == (Scaled, saved.device, "rows")
    assert_same([loaded.codes, loaded.scale], [saved.codes, saved.scale])
    assert_same([moved.codes, moved.scale], [saved.codes.cpu(), saved.scale.cpu()])
    assert_same(inner, [saved.codes, saved.scale])
