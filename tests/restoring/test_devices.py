"""Which device a value is restored to. `cpu:0` and `cpu:1` stand for two GPUs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import ckptfast
from ckptfast.restoring import tensors
from tests.support.classes import trusting
from tests.support.parallel import mesh
from tests.support.ranks import shared_ranks


class Placed(torch.Tensor):
    """It has its device in its context, as torchao's NF4 tensors have."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, device):
        return cls._make_wrapper_subclass(cls, codes.shape, device=device)

    def __init__(self, codes, device):
        self.codes = codes

    def __tensor_flatten__(self):
        return ["codes"], {"where": (self.device,)}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, shape, strides):
        return cls(inner["codes"], *context["where"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        assert func is torch.ops.aten.detach.default, func
        return cls(args[0].codes.detach(), args[0].device)


def save_on_own_device(path):
    device = torch.device("cpu", dist.get_rank())
    generator = torch.Generator(device).manual_seed(3)
    ckptfast.save(
        {"w": Placed(torch.arange(4), device), "g": generator}, path, group=dist.group.WORLD
    )


def test_equal_subclasses_on_two_devices_are_replicas_and_fit_a_third(tmp_path):
    shared_ranks(2).run(save_on_own_device, path := tmp_path / "a.ckpt")
    target = {"w": Placed(torch.zeros(4, dtype=torch.int64), "cpu:2"), "g": torch.Generator()}
    ckptfast.restore(target, path)
    assert (target["w"].codes.tolist(), target["g"].initial_seed()) == ([0, 1, 2, 3], 3)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_subclass_goes_where_its_inner_tensors_go(tmp_path, device):
    ckptfast.save({"w": Placed(torch.arange(4), "cpu:1")}, tmp_path / "a.ckpt")
    with trusting(Placed):
        loaded = ckptfast.load(tmp_path / "a.ckpt", device)["w"]
    assert loaded.device == loaded.codes.device == torch.device(device)


def layers():
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))


def devices_asked_for(path):
    """The mesh says that it is a GPU's, and the restore ends when it has asked for all memory."""
    with torch.device("meta"):
        model = layers()
    fully_shard(model[0], mesh=mesh(2), offload_policy=CPUOffloadPolicy(pin_memory=False))
    fully_shard(model, mesh=mesh(2))
    names = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}
    asked = {}

    def allocate(like, shape, dtype, device):
        asked[names[id(like)]] = device.type
        if len(asked) == len(names):
            raise MemoryError
        return torch.empty(0)

    with (
        mock.patch.object(tensors, "allocate_like", allocate),
        mock.patch.object(DeviceMesh, "device_type", "cuda"),
        pytest.raises(MemoryError),
    ):
        ckptfast.restore(model, path)
    return asked


@pytest.mark.skipif(torch.__version__ < "2.9", reason="patches a property of DeviceMesh")
def test_meta_tensors_of_a_sharded_model_go_where_fsdp2_expects_them(tmp_path):
    ckptfast.save(model := layers(), path := tmp_path / "a.ckpt")
    expected = dict.fromkeys(model.state_dict(), "cuda") | {"0.weight": "cpu"}
    assert shared_ranks(2).run(devices_asked_for, path) == [expected] * 2
