"""Golden saves of two ranks. `python -m tests.support.golden_shards FOLDER` writes those it lacks.

"stretches" has tensors cut within their rows. "placements" has optimizer state that is not sharded
like its parameter.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ckptfast
from ckptfast.markers import FlatShard
from tests.support.parallel import mesh
from tests.support.ranks import Ranks

WHOLE = {"cube": torch.arange(36.0).view(3, 3, 4), "grid": torch.arange(15).view(5, 3)}
CUTS = {"cube": [0, 17, 36], "grid": [0, 1, 15]}
GRID = torch.arange(8.0).view(4, 2)
STATE = {
    "like": (GRID + 1, Shard(0)),
    "rows": (GRID[:, :1] + 2, Shard(0)),
    "columns": (GRID + 3, Shard(1)),
    "replica": (GRID + 4, Replicate()),
}


class Factored(torch.optim.Optimizer):
    """Unlike those of torch, it may have state of any shape."""


def stretches():
    found = {}
    for key, whole in WHOLE.items():
        start, stop = CUTS[key][dist.get_rank() :][:2]
        found[key] = FlatShard(whole.view(-1)[start:stop], whole.shape, start)
    return found


def spread(whole, placement):
    return distribute_tensor(whole, mesh(2), [placement], src_data_rank=None)


def new_run():
    model = torch.nn.ParameterDict({"w": torch.nn.Parameter(spread(GRID.clone(), Shard(0)))})
    return {"model": model, "optim": Factored(model.parameters(), {"lr": 0.5})}


def own_state():
    return torch.full((2, 2), float(dist.get_rank()))


def write(folder):
    run = new_run()
    state = {key: spread(*how) for key, how in STATE.items()}
    run["optim"].state[run["model"]["w"]] = state | {"plain": own_state()}
    for name, value in ("stretches", stretches()), ("placements", run):
        path = Path(folder, f"{name}.ckpt")
        if not (path / "root.ckpt").exists():
            ckptfast.save(value, path, group=dist.group.WORLD, compression="none")


if __name__ == "__main__":
    from tests.support import golden_shards  # The ranks find a function by its module's name.

    with Ranks(2) as ranks:
        ranks.run(golden_shards.write, sys.argv[1])
