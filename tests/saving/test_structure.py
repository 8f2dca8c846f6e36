"""A later save reuses what it knows of the state's structure, and sees every change to it."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import ckptfast
from ckptfast.saving.shards import LocalShards
from ckptfast.tree import recall
from ckptfast.tree.index import TensorIndex
from tests.support.parallel import mesh
from tests.support.ranks import Ranks, shared_ranks


def whole(number):
    return torch.arange(16.0).view(4, 4) + number


def spread(number, placement):
    return distribute_tensor(whole(number), mesh(2), [placement], src_data_rank=None)


def moments():
    """Runs in which ``DTensor``s and plain tensors alternate, as in an optimizer under FSDP."""
    return [{"step": torch.tensor(n), "mean": spread(n, Shard(0))} for n in range(recall.RUN)]


def save(state, path):
    ckptfast.save_async(state, path, group=dist.group.WORLD, timeout=30).result()
    return ckptfast.load(path)


def save_again_without_walking(path):
    state = moments()
    save(state, path)
    state[5]["mean"] = spread(100, Shard(0))
    with (
        mock.patch.object(TensorIndex, "_append", side_effect=AssertionError),
        mock.patch.object(LocalShards, "__init__", side_effect=AssertionError),
    ):
        return save(state, path)[5]["mean"]


def test_new_values_in_the_same_structure_need_no_walk_and_no_plan(tmp_path):
    for saved in shared_ranks(2).run(save_again_without_walking, tmp_path / "a"):
        assert saved.equal(whole(100))


def rows_of(number, rank):
    return ckptfast.Sharded(whole(number)[2 * rank :][:2], (4, 4), (2 * rank, 0))


def save_changes(path):
    state, rank = moments(), dist.get_rank()
    save(state, path)
    for number, make in enumerate(
        [
            lambda n: spread(n, Shard(1)),
            lambda n: spread(n, Replicate()),
            whole,
            lambda n: rows_of(n, rank),
            lambda n: rows_of(n, 1 - rank),
            lambda n: spread(n, Shard(0)),
        ]
    ):
        state[5]["mean"] = make(number)
        assert save(state, path)[5]["mean"].equal(whole(number))
    state[5]["mean"] = state[4]["mean"]
    saved = save(state, path)
    assert saved[5]["mean"] is saved[4]["mean"]
    state[5]["mean"] = spread(5, Replicate())
    save(state, path)
    state[5]["mean"] = DTensor.from_local(whole(5), mesh(2), [Partial()])
    with pytest.raises(ckptfast.UnsupportedTypeError, match="not been reduced"):
        save(state, path)
    state[5]["mean"] = spread(5, Shard(0))
    save(state, path)
    state[5]["mean"].to_local().untyped_storage().resize_(0)
    with pytest.raises(ckptfast.UnsupportedTypeError, match="freed"):
        save(state, path)


def test_a_change_of_sharding_between_saves_is_seen(tmp_path):
    shared_ranks(2).run(save_changes, tmp_path / "a")


def save_after_the_ranks_swap(folder):
    before = spread(1, Shard(0))
    save([before], folder / "a")
    rank = 1 - dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    new_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=before.device_mesh.mesh_dim_names)
    after = DTensor.from_local(whole(2).chunk(2)[rank], new_mesh, [Shard(0)])
    return save([after], folder / "b")[0]


def test_an_equal_mesh_in_which_the_ranks_have_swapped_is_seen(tmp_path):
    with Ranks(2) as ranks:
        for saved in ranks.run(save_after_the_ranks_swap, tmp_path):
            assert saved.equal(whole(2))


def save_one_of_two_ties(path):
    module = torch.nn.Module()
    module.register_buffer("rows", spread(1, Shard(0)))
    module.register_buffer("columns", spread(1, Shard(1)))
    for tensor in module.rows, module.columns:
        module.register_buffer("chosen", tensor)
        ckptfast.save(module, path, select="chosen", group=dist.group.WORLD, timeout=30)
        assert ckptfast.load(path)["chosen"].equal(whole(1))


def test_a_selected_key_that_is_tied_to_another_sharding_is_seen(tmp_path):
    shared_ranks(2).run(save_one_of_two_ties, tmp_path / "a")


@pytest.mark.parametrize("left", [0, 3996])
@pytest.mark.parametrize("view", [slice(None), slice(500, None), slice(1, None, 2)], ids=str)
def test_a_storage_that_another_state_dict_frees_fails_the_save(tmp_path, view, left):
    class Frees:
        def state_dict(self):
            tensor.untyped_storage().resize_(left)
            return {}

    tensor = torch.ones(1000)[view]
    with pytest.raises(ckptfast.CheckpointError, match="'w' changed while it was being read"):
        ckptfast.save({"w": tensor, "other": Frees()}, tmp_path / "a")


def test_a_tensor_that_another_state_dict_resizes_fails_the_save(tmp_path):
    class Shrinks:
        def state_dict(self):
            tensor.data = torch.ones(2)
            return {}

    tensor = torch.ones(1000)
    with pytest.raises(ckptfast.CheckpointError, match="'w' changed while it was being read"):
        ckptfast.save({"w": tensor, "other": Shrinks()}, tmp_path / "a")
