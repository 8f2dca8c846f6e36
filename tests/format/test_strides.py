import io
import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard

import ckptfast
from ckptfast.integrations.dcp import StorageWriter
from tests.support.command import run
from tests.support.forging import forge
from tests.support.parallel import mesh
from tests.support.ranks import shared_ranks


def permuted():
    state = {
        f"{shape} {order}": torch.arange(float(np.prod(shape))).view(shape).permute(order)
        for shape in [(2, 3, 4), (3, 1, 2)]
        for order in itertools.permutations(range(3))
    }
    pointwise = torch.nn.Conv2d(3, 2, 1).to(memory_format=torch.channels_last).weight.detach()
    return state | {"1 x 1": pointwise.fill_(1), "two chunks": torch.arange(3e5).view(500, -1).t()}


def described(state):
    return {key: (value.stride(), value.tolist()) for key, value in state.items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("route", ["save", "async", "pt", "to pt", "from pt", "hub", "dcp"])
def test_permuted_tensors_keep_their_strides(tmp_path, route):
    ours, theirs = tmp_path / "a.ckpt", tmp_path / "pytorch_model.bin"
    if route == "async":
        ckptfast.save_async(permuted(), ours).result()
    elif route == "dcp":
        dcp.save(permuted(), storage_writer=StorageWriter(ours), no_dist=True)
    elif route in ("save", "to pt"):
        ckptfast.save(permuted(), ours)
    else:
        torch.save(permuted(), theirs)
    if route == "from pt":
        run("convert", theirs, ours)
    if route == "to pt":
        run("convert", ours, tmp_path / "b.pt")
        loaded = torch.load(tmp_path / "b.pt")
    else:
        loaded = ckptfast.load({"pt": theirs, "hub": tmp_path}.get(route, ours))
    assert described(loaded) == described(permuted())


@pytest.mark.parametrize("save", [ckptfast.save, torch.save])
def test_gaps_and_overlaps_are_closed_and_an_array_keeps_its_order(tmp_path, save):
    base = torch.arange(24.0).view(4, 6)
    views = [base.t()[::2], base.clone()[:1].expand(3, 6), base.clone().numpy().T]
    save(views, tmp_path / "a")
    sliced, expanded, array = ckptfast.load(tmp_path / "a")
    assert (sliced.stride(), expanded.stride(), array.strides) == ((4, 1), (6, 1), (4, 24))
    assert (sliced.tolist(), array.tolist()) == (base.t()[::2].tolist(), base.t().tolist())


@pytest.mark.parametrize(
    "rows", [{}, [[1, [1, 3]]], [[0, [1]]], [[0, [1, 1]]], [[0, [1, 1 << 40]]], [[0, [-1, 3]]]]
)
def test_impossible_strides_are_damage(rows):
    ckptfast.save(torch.ones(2, 3).t(), file := io.BytesIO())
    with pytest.raises(ckptfast.CorruptCheckpointError, match="strides"):
        ckptfast.load(io.BytesIO(forge(file.getvalue(), strides=lambda _: rows)))


def images():
    return torch.arange(72.0).view(3, 2, 3, 4).to(memory_format=torch.channels_last)


def save_together(path):
    whole = images()
    local = whole.chunk(2)[dist.get_rank()].clone()
    cut = DTensor.from_local(local, mesh(2), [Shard(0)], shape=whole.shape, stride=whole.stride())
    state = {"cut": cut, "whole": whole, "own": ckptfast.PerRank(images())}
    ckptfast.save(state, path, group=dist.group.WORLD)


def test_a_collective_save_keeps_the_order_of_shards_replicas_and_private_tensors(tmp_path):
    shared_ranks(2).run(save_together, tmp_path / "a")
    loaded = ckptfast.load(tmp_path / "a")
    loaded |= loaded.pop("own")
    assert described(loaded) == described(dict.fromkeys(["cut", "whole", 0, 1], images()))
