"""What the golden run folders hold. `python -m tests.support.golden_runs FOLDER` writes them."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

import ckptfast
from tests.support.golden import bell
from tests.support.threaded_ranks import ThreadGroup

LOSSES = {10: 3.0, 20: 1.0, 30: 2.0, 40: 2.5, 25: 1.5}
"""In the order of the saves: step 25 follows a rollback to step 20."""


def state_at(step):
    model = torch.nn.Linear(4, 2)
    optim = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for name, parameter in model.named_parameters():
        parameter.data = bell(parameter.numel(), f"{name} {step}").float().view_as(parameter)
        optim.state[parameter]["momentum_buffer"] = -parameter.detach()
    return {"model": model, "optim": optim, "step": step}


def write_run(folder, group=None):
    with ckptfast.Checkpointer(folder, metric="loss", group=group) as ckpt:
        for step, loss in LOSSES.items():
            if step == 25:
                ckpt.resume(state_at(0), step=20)
            ckpt.save(step, state_at(step), metrics={"loss": loss}, blocking=True)


def adapters(trained):
    """A frozen base, a running mean, a table, a loose parameter, and gradients not yet used."""
    model = torch.nn.Linear(4, 2)
    model.weight.requires_grad_(False).copy_(bell(8, "base").view(2, 4))
    model.bias.data.fill_(trained)
    model.register_buffer("mean", torch.zeros(2), persistent=False)
    model.register_buffer("table", bell(3, "table"), persistent=False)
    loose = torch.nn.Parameter(torch.full((1,), float(trained)))
    return {"model": model, "optim": torch.optim.SGD([model.bias, loose], lr=0.5)}


def write_adapters(folder):
    state = adapters(trained=1)
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.resume(state)
        state["model"].mean += 2
        state["model"].bias.grad = torch.full((2,), 3.0)
        ckpt.save(1, state, exclude="model/weight")


if __name__ == "__main__":
    if not (partial := Path(sys.argv[1], "adapters")).exists():
        write_adapters(partial)
    if not (alone := Path(sys.argv[1], "run")).exists():
        write_run(alone)
    if not (together := Path(sys.argv[1], "collective-run")).exists():
        store = dist.HashStore()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda rank: write_run(together, ThreadGroup(store, rank, 2)), range(2)))
