"""A small model and optimizer under each kind of parallelism, for use inside a pool of ranks."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    """Its sizes leave some shards uneven and some empty."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(5, 7)
        self.up = nn.Linear(7, 12)
        self.down = nn.Linear(12, 7)
        self.head = nn.Linear(7, 1)
        self.register_buffer("scale", torch.rand(7))

    def forward(self, x):
        x = self.embed(x) * self.scale
        return self.head(self.down(self.up(x).tanh()))


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def parallelise(model, strategy):
    if strategy == "plain":
        return model
    size = dist.get_world_size()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    match strategy:
        case "ddp":
            return DistributedDataParallel(model)
        case "fsdp":
            return fully_shard(model, mesh=mesh(size))
        case "hsdp":
            return fully_shard(model, mesh=mesh(2, size // 2))
        case "tp":
            return parallelize_module(model, mesh(size), plan)
        case "tp+replicas":
            return parallelize_module(model, mesh(2, size // 2)["inner"], plan)
        case "fsdp+tp":
            parallelize_module(model, mesh(2, size // 2)["inner"], plan)
            return fully_shard(model, mesh=mesh(2, size // 2)["outer"])


def make_state(strategy, seed=0):
    torch.manual_seed(seed)
    model = parallelise(Net(), strategy)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), 0.01, foreach=False)}


def train(state, steps, first=0):
    for step in range(first, first + steps):
        batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        state["model"](batch).square().mean().backward()
        state["optim"].step()
        state["optim"].zero_grad()


def whole(value):
    """A copy in which torch itself has gathered every ``DTensor``."""
    if hasattr(value, "state_dict"):
        value = getattr(value, "module", value).state_dict()
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
