"""What release 0.3.0 was the first to store. `python -m tests.support.golden_0_3 FOLDER` writes it.

A golden file is never rewritten: it stands for the checkpoints that users already have.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import ckptfast
from ckptfast import Sharded, Stages
from tests.support.classes import Scaled
from tests.support.ranks import Ranks
from tests.support.threaded_ranks import save_from_threads


def fine_tune():
    """Only `head` is in the optimizer, and the save leaves out `base`."""
    model = nn.Module()
    for name, value in {"base": 2.0, "head": 1.0, "outside": 3.0, "later_frozen": 4.0}.items():
        setattr(model, name, nn.Parameter(torch.full((2,), value), requires_grad=name != "base"))
    model.register_buffer("mean", torch.zeros(2), persistent=False)
    model.dropout, model.calls = nn.Dropout(), 0
    return {"model": model, "optim": torch.optim.SGD([model.head], lr=0.25)}


def train(state):
    """Take a step. The gradients are halved and not zeroed, so they carry into the next one."""
    model = state["model"]
    model.calls += 1
    model.mean += 0.5
    (model.head * model.base + model.outside).sum().backward()
    state["optim"].step()
    model.head.grad /= 2


def write_extra(folder):
    state = fine_tune()
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.resume(state)
        state["model"].later_frozen.requires_grad_(False)
        state["model"].dropout.eval()
        for _ in range(3):
            train(state)
        ckpt.save(3, state, exclude="model/base")
        train(state)
        ckpt.save(4, state, exclude=["model/base", "model/head"])


def adversaries():
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])
    return {
        "model": model,
        **{k: torch.optim.SGD([p], 0.25) for k, p in zip("dg", model, strict=True)},
    }


def alternate(state):
    """As in a GAN, each backward pass also gives the other optimizer gradients that it discards."""
    for key in "dg":
        state[key].zero_grad()
        (state["model"][0] * state["model"][1]).backward()
        state[key].step()


def write_adversaries(folder, steps=1):
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.resume(state := adversaries())
        for _ in range(steps):
            alternate(state)
        ckpt.save(steps, state)


def write_used(folder):
    """The second job's critic uses the leftovers that the first job has saved."""
    write_adversaries(folder)
    with ckptfast.Checkpointer(folder, keep_last=1) as ckpt:
        ckpt.resume(state := adversaries())
        (state["model"][0] * state["model"][1]).backward()
        state["d"].step()
        ckpt.save(2, state)


def with_unoptimized():
    model = nn.ParameterList(torch.ones(1) for _ in range(3))
    return {"model": model, "optim": torch.optim.SGD([model[0]], 0.25)}


def train_first(state, zeroed=2):
    """Only the first weight is stepped, and the last one's gradient piles up."""
    for weight in list(state["model"])[:zeroed]:
        weight.grad = None
    sum(state["model"]).backward()
    state["optim"].step()


def write_unoptimized(folder):
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.resume(state := with_unoptimized())
        for _ in range(3):
            train_first(state)
        ckpt.save(3, state)


def accumulating(sharded):
    model = nn.Linear(4, 1, bias=False)
    nn.init.ones_(model.weight)
    if sharded:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    return {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.25)}


def write_gradient_shard(path):
    state = accumulating(sharded=True)
    state["model"](torch.arange(4.0) + dist.get_rank()).backward()
    ckptfast.save(state, path, group=dist.group.WORLD)


def with_shared_log():
    model = nn.Linear(1, 1)
    model.log = []
    return {"model": model, "log": model.log}


def write_shared(folder):
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.resume(state := with_shared_log())
        state["log"].append(7)
        ckpt.save(1, state)


class Meter:
    def __init__(self, total=0):
        self.total, self.format = total, str


def with_recipes():
    model = nn.Linear(1, 1)
    vars(model).update(warmup=1, ids=itertools.count(), rates=iter([1, 2, 3]), meter=Meter())
    return {"model": model}


def write_recipes(folder):
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.resume(state := with_recipes())
        model = state["model"]
        del model.warmup
        model.meter = Meter(next(model.ids) + next(model.rates))
        ckpt.save(1, state)


def write_aliases(folder):
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.save(1, {"a": (array := np.arange(6.0).reshape(3, 2)), "row": array[1]})


def on_a_mesh(values):
    mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("dp",))
    return distribute_tensor(torch.tensor(values), mesh, [Shard(0)])


def write_dtensors(folder):
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.save(1, {"w": on_a_mesh([1.0, 2.0]), "ema": on_a_mesh([3.0, 4.0, 5.0])})


def with_lists():
    """A table needs enough characters for each list, so the scores are not few."""
    return [{"step": n, "ids": list(range(n % 3)), "scores": [n % 8 / 4] * 3} for n in range(1000)]


class Placed(Scaled):
    """It keeps its device in its context, as torchao's NF4Tensor does."""

    def __tensor_flatten__(self):
        return ["codes", "scale"], {"scheme": self.codes.device}


def write_subclass(path):
    ckptfast.save(Placed(torch.tensor([1, 2], dtype=torch.int8), torch.tensor(0.5), None), path)


def write_rollback(directory, local=None):
    """Steps 1 to 4 are saved, and then a job goes back to step 2 and ends before its next save."""
    with ckptfast.Checkpointer(directory, local=local, keep_last=4) as ckpt:
        for step in 1, 2, 3, 4:
            ckpt.save(step, {"w": torch.tensor([step])}, blocking=True)
    with ckptfast.Checkpointer(directory, local=local, keep_last=4, every_steps=100) as ckpt:
        ckpt.resume(state := {"w": torch.tensor([0])}, step=2)
        ckpt.save(3, state)


def write_boxes(path):
    """Rank 0 has the first and the last row, and rank 1 has the two between them."""
    grid = torch.arange(8.0).view(4, 2)
    boxes = [[(grid[:1], (0, 0)), (grid[3:], (3, 0))], [(grid[1:3], (1, 0))]]
    save_from_threads([{"grid": Sharded.from_boxes(own, (4, 2))} for own in boxes], path)


RATES = {"first": 0.5, "second": 0.25}


def pipeline(*names):
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in names})
    for layer in model.values():
        nn.init.ones_(layer.weight)
    groups = [{"params": model[name].parameters(), "lr": RATES[name]} for name in names]
    optim = torch.optim.SGD(groups, momentum=0.5)
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 1, 0.5)}


def write_stage(path):
    state = pipeline(list(RATES)[dist.get_rank()])
    sum(state["model"].parameters()).sum().backward()
    state["optim"].step()
    state["optim"].zero_grad()
    state["sched"].step()
    stages = {key: Stages([value]) for key, value in state.items()}
    ckptfast.save(stages, path, group=dist.group.WORLD)


def on_ranks(size, write, path):
    with Ranks(size) as ranks:
        ranks.run(write, path)


if __name__ == "__main__":
    from tests.support import golden_0_3  # A class is stored under its module's name.

    writers = {
        "extra": write_extra,
        "adversaries": write_adversaries,
        "shared": write_shared,
        "recipes": golden_0_3.write_recipes,
        "aliases": write_aliases,
        "dtensors": lambda path: on_ranks(1, golden_0_3.write_dtensors, path),
        "lists.ckpt": lambda path: ckptfast.save(with_lists(), path),
        "subclass.ckpt": golden_0_3.write_subclass,
        "rollback": write_rollback,
        "local-rollback": lambda path: write_rollback(None, path),
        "boxes.ckpt": write_boxes,
        "stages.ckpt": lambda path: on_ranks(2, golden_0_3.write_stage, path),
        "discarded": lambda path: write_adversaries(path, 3),
        "used": write_used,
        "unoptimized": write_unoptimized,
        "gradient-shards.ckpt": lambda path: on_ranks(2, golden_0_3.write_gradient_shard, path),
    }
    for name, write in writers.items():
        if not (path := Path(sys.argv[1], name)).exists():
            write(path)
