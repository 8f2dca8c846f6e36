"""`python -m tests.support.exchange write|read FOLDER` passes files between installations."""

import sys
from pathlib import Path

import torch

import ckptfast
from tests.support.golden import bell, compressible
from tests.support.threaded_ranks import save_from_threads
from tests.support.values import assert_same, every_value

FILES = {"none": every_value, "fast": compressible, "max": compressible}


def training():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optim = torch.optim.AdamW(model.parameters())
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(optim, 10)
    return {"model": model, "optim": optim, "sched": sched, "rng": ckptfast.RNGState()}


def step(state):
    state["model"](torch.rand(8, 4)).sub(torch.rand(8, 4)).square().sum().backward()
    state["optim"].step()
    state["optim"].zero_grad()
    state["sched"].step()
    return dict(state["model"].named_parameters())


def write(folder):
    for compression, make in FILES.items():
        ckptfast.save(make(), folder / compression, compression=compression)
    halves = bell(8200, "a").chunk(2)
    shards = [{"w": ckptfast.Sharded(half, (8200,), (4100 * n,))} for n, half in enumerate(halves)]
    save_from_threads(shards, folder / "collective")
    state = training()
    step(state)
    ckptfast.save(state, folder / "training")
    ckptfast.save(step(state), folder / "next")
    print(torch.__version__)


def read(folder):
    for compression, make in FILES.items():
        assert_same(ckptfast.load(folder / compression), make())
    assert_same(ckptfast.load(folder / "collective"), {"w": bell(8200, "a")})
    state = training()
    assert ckptfast.restore(state, folder / "training").complete
    # Only the weights: another torch may round otherwise, and the bias has no true gradient.
    expected = ckptfast.load(folder / "next")
    torch.testing.assert_close(step(state)["0.weight"], expected["0.weight"])


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
