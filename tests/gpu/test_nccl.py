import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptfast
from tests.gpu.streams import hardware
from tests.support.parallel import Net, whole
from tests.support.values import assert_same

pytestmark = [pytest.mark.gpu, hardware]


@pytest.fixture
def nccl_only(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def make_state(seed):
    torch.manual_seed(seed)
    model = fully_shard(Net().cuda(), mesh=init_device_mesh("cuda", (1,)))
    optim = torch.optim.AdamW(model.parameters(), 0.01)
    return {"model": model, "optim": optim, "rng": ckptfast.RNGState()}


def train(state):
    for _ in range(3):
        state["model"](torch.randn(4, 5, device="cuda")).square().mean().backward()
        state["optim"].step()
        state["optim"].zero_grad()
    return whole({"model": state["model"], "optim": state["optim"]})


@pytest.mark.usefixtures("nccl_only")
def test_fsdp_resumes_exactly_with_no_cpu_backend(tmp_path):
    first = make_state(0)
    train(first)
    with ckptfast.Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, first)
        expected = train(first)
    assert (tmp_path / "step-00000000.ckpt").is_dir()
    assert ckptfast.verify(tmp_path).ok

    second = make_state(1)
    with ckptfast.Checkpointer(tmp_path) as ckpt:
        assert ckpt.resume(second) == 0
    assert_same(train(second), expected)
