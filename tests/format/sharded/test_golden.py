"""A golden folder is never rewritten: it stands for the checkpoints that users already have.

collective.ckpt was made by ``shared_ranks(4).run(save_golden, GOLDEN)``.
"""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import ckptfast
from ckptfast import PerRank, Sharded
from tests.support import golden_shards, reference_reader
from tests.support.parallel import mesh
from tests.support.ranks import shared_ranks
from tests.support.values import assert_same, raw_bytes

GOLDEN = Path(__file__).parents[2] / "golden" / "v1" / "collective.ckpt"
STRETCHES, PLACEMENTS = GOLDEN.with_name("stretches.ckpt"), GOLDEN.with_name("placements.ckpt")
GRID = torch.arange(15.0).view(5, 3)


def save_golden(path):
    rank = dist.get_rank()
    top, left, height, width = [(0, 0, 1, 3), (1, 0, 4, 1), (1, 1, 4, 2), (1, 1, 4, 2)][rank]
    norm = nn.BatchNorm1d(1)
    norm.running_mean += rank + 1
    state = {
        "mesh": distribute_tensor(GRID, mesh(2, 2), [Shard(1), Shard(0)]),
        "replicas": distribute_tensor(GRID, mesh(2, 2), [Replicate(), Shard(0)]),
        "strided": distribute_tensor(
            torch.arange(16), mesh(4), [_StridedShard(0, split_factor=2)], src_data_rank=None
        ),
        "cuts": Sharded(GRID[rank : rank + 1 + rank // 3], (5, 3), (rank, 0)),
        "boxes": Sharded(GRID[top : top + height, left : left + width], (5, 3), (top, left)),
        "pool": [torch.full([3], n) for n in range(6)],
        "norm": norm,
        "own": PerRank(torch.arange(rank)),
        "loss": rank / 2,
        f"stage{rank // 2}": rank // 2,
    }
    ckptfast.save(state, path, group=dist.group.WORLD, compression="none")


def test_a_collective_checkpoint_still_loads():
    assert ckptfast.verify(GOLDEN).ok
    with pytest.warns(ckptfast.CheckpointWarning, match="'loss'"):
        loaded = ckptfast.load(GOLDEN)
    assert loaded.pop("norm")["running_mean"].tolist() == [1]
    assert_same(
        loaded,
        {
            "mesh": GRID,
            "replicas": GRID,
            "strided": torch.arange(16),
            "cuts": GRID,
            "boxes": GRID,
            "pool": [torch.full([3], n) for n in range(6)],
            "own": {rank: torch.arange(rank) for rank in range(4)},
            "loss": {0: 0.0, 1: 0.5, 2: 1.0, 3: 1.5},
            "stage0": 0,
            "stage1": 1,
        },
    )


def root_of(folder):
    return reference_reader.read_manifest((folder / "root.ckpt").read_bytes())


def test_stretches_still_load_and_lie_where_the_specification_says():
    assert ckptfast.verify(STRETCHES).ok
    assert_same(ckptfast.load(STRETCHES), golden_shards.WHOLE)
    assert root_of(STRETCHES)[0]["features"] == ["stretches"]
    tensors, _ = reference_reader.read_incremental(STRETCHES)
    assert tensors == {(key,): raw_bytes(whole) for key, whole in golden_shards.WHOLE.items()}
    cuts, origins = reference_reader.read_boxes(STRETCHES)
    assert cuts == {(key,): own for key, own in golden_shards.CUTS.items()}
    assert origins == {
        ("cube",): {0: [0, 12, 16], 1: [17, 20, 24]},
        ("grid",): {0: [0], 1: [1, 3]},
    }


def restore_placements():
    run = golden_shards.new_run()
    ckptfast.restore(run, PLACEMENTS, group=dist.group.WORLD)
    state = run["optim"].state[run["model"]["w"]]
    assert_same(state.pop("plain"), golden_shards.own_state())
    return {key: (value.full_tensor(), *value.placements) for key, value in state.items()}


def test_recorded_placements_still_reach_a_new_optimizer():
    assert ckptfast.verify(PLACEMENTS).ok
    for state in shared_ranks(2).run(restore_placements):
        assert state.keys() == golden_shards.STATE.keys()
        for key, (whole, placement) in golden_shards.STATE.items():
            assert (state[key][0].tolist(), state[key][1]) == (whole.tolist(), placement)


def test_recorded_placements_are_spelt_as_the_specification_says():
    recorded = {"rows": [[0, 1]], "columns": [[1, 1]], "replica": [[]], "plain": None}
    text = json.dumps({"placements": recorded}, separators=(",", ":"))
    assert f'"a":{text}' in root_of(PLACEMENTS)[1]["tree"].decode()
