"""Collective saves and restores of GPU tensors, by two gloo ranks that share one GPU."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import ckptfast
from tests.gpu.streams import STREAMS, write_late
from tests.support.gpu import GPU, gpu
from tests.support.increments import CHUNK, weights
from tests.support.ranks import shared_ranks
from tests.support.values import assert_same

pytestmark = pytest.mark.gpu

each_stream = pytest.mark.parametrize("stream", ["default stream", "side stream"])


def values(rank, step):
    return {
        "replica": weights(4 * CHUNK, step),
        "frozen": weights(2 * CHUNK, 100),
        "shard": weights(4 * CHUNK, 10 + step).view(1024, -1).chunk(2)[rank],
        "own": weights(CHUNK, 20 + 2 * step + rank),
    }


def make_state():
    local = {key: torch.zeros_like(each, device=GPU) for key, each in values(0, 0).items()}
    mesh = DeviceMesh.from_group(dist.group.WORLD, GPU)
    shard = DTensor.from_local(local["shard"], mesh, [Shard(0)])
    return local, local | {"shard": shard, "own": ckptfast.PerRank(local["own"])}


def write(local, step):
    sources = {key: each.to(GPU) for key, each in values(dist.get_rank(), step).items()}
    for key, tensor in local.items():
        write_late(tensor, sources[key])


def save_and_resume(folder, stream, blocking, incremental):
    with STREAMS[stream](), ckptfast.Checkpointer(folder, incremental=incremental) as ckpt:
        local, state = make_state()
        for step in range(2):
            write(local, step)
            ckpt.save(step, state, blocking=blocking)
            write(local, 5)
            gpu.synchronize()
        write(local, 6)
        assert ckpt.resume(state) == 1
        gpu.synchronize()
        assert_same({key: each.cpu() for key, each in local.items()}, values(dist.get_rank(), 1))


@each_stream
@pytest.mark.parametrize("incremental", [None, "delta"])
@pytest.mark.parametrize("blocking", [False, True])
def test_replicas_shards_and_own_tensors_are_saved(tmp_path, stream, blocking, incremental):
    shared_ranks(2).run(save_and_resume, tmp_path, stream, blocking, incremental)
    for step in range(2):
        loaded = ckptfast.load(tmp_path, "cpu", step=step, exclude="own")
        first, second = values(0, step), values(1, step)
        del first["own"]
        assert_same(loaded, first | {"shard": torch.cat([first["shard"], second["shard"]])})


def save_diverged(path, stream, background):
    with STREAMS[stream]():
        tensor = weights(4 * CHUNK, 0).to(GPU)
        write_late(tensor[-1:], torch.tensor([dist.get_rank()]))
        if background:
            ckptfast.save_async({"w": tensor}, path, group=dist.group.WORLD).result()
        else:
            ckptfast.save({"w": tensor}, path, group=dist.group.WORLD)
        expected = tensor.cpu()
        ckptfast.restore({"w": tensor.zero_()}, path, group=dist.group.WORLD)
        assert torch.equal(tensor.cpu(), expected)


@each_stream
@pytest.mark.parametrize("background", [False, True])
def test_replicas_that_a_late_kernel_makes_differ_are_both_kept(tmp_path, stream, background):
    shared_ranks(2).run(save_diverged, tmp_path / "a.ckpt", stream, background)
