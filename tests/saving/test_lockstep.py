"""A rank that leaves out a save to a fixed path never commits shards of two steps."""

import pytest
import torch
import torch.distributed as dist

import ckptfast
from tests.support.ranks import shared_ranks


def trained(optimizer, key="model"):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return {key: model, "optim": getattr(torch.optim, optimizer)(model.parameters(), lr=0.1)}


def leave_out_a_save(path, optimizer, talk, skipped, stages, replicas):
    group, rank = dist.new_group(), dist.get_rank()
    state = trained(optimizer, f"stage{rank}" if stages else "model")
    dist.barrier(group)
    for step in range(skipped + 2):
        state["optim"].step()
        if talk:
            dist.all_reduce(torch.ones(1), group=group)
        if step < skipped or step == skipped + (rank == 1):
            pending = ckptfast.save_async(state, path, group=group, replicas=replicas)
    pending.result()


@pytest.mark.parametrize(
    ("ranks", "optimizer", "talk", "skipped", "stages", "replicas"),
    [
        (2, "Adam", False, 0, False, "verify"),
        (2, "Adam", False, 1, False, "trust"),
        (2, "Adam", True, 1, False, "verify"),
        (2, "Adam", False, 2, True, "verify"),
        (2, "SGD", True, 0, False, "verify"),
        (4, "SGD", True, 2, False, "verify"),
    ],
)
def test_a_save_of_two_steps_is_refused(
    tmp_path, ranks, optimizer, talk, skipped, stages, replicas
):
    path = tmp_path / "last.ckpt"
    arguments = optimizer, talk, skipped, stages, replicas
    for error in shared_ranks(ranks).attempt(leave_out_a_save, path, *arguments):
        assert isinstance(error, ckptfast.CoordinationError)
        assert "different training steps" in str(error)
    assert (path / "root.ckpt").exists() == bool(skipped)


def pipeline(state, group, rank, step):
    """The stages in the middle send and receive twice as often as those at the ends."""
    if rank:
        dist.recv(torch.ones(1), rank - 1, group)
    if rank < group.size() - 1:
        dist.send(torch.ones(1), rank + 1, group)
    state["optim"].step()


def uneven_inputs(state, group, rank, step):
    for batch in range(8):
        dist.all_reduce(torch.ones(1), group=group)
        if batch <= rank:
            state["optim"].step()


def own_pace(state, group, rank, step):
    for _ in range(1 + rank * step):
        state["optim"].step()


def report_to_rank_0(state, group, rank, step):
    """The counts of collectives keep pace until gloo counts the messages of this barrier."""
    dist.all_reduce(torch.ones(1), group=group)
    if step == 2:
        dist.monitored_barrier(group)


def train_and_save(path, train, optimizers, own_keys=False, per_rank=False):
    group, rank = dist.new_group(), dist.get_rank()
    state = trained(optimizers[rank % len(optimizers)], f"part{rank}" if own_keys else "model")
    saved = {**state, "optim": ckptfast.PerRank(state["optim"])} if per_rank else state
    dist.barrier(group)
    ckptfast.save(saved, path, group=group)
    for step in range(3):
        train(state, group, rank, step)
        ckptfast.save(saved, path, group=group)
    ckptfast.save(saved, path, group=group)


@pytest.mark.parametrize(
    "arguments",
    [
        (pipeline, ["SGD"]),
        (pipeline, ["Adam"], True),
        (report_to_rank_0, ["SGD"]),
        (uneven_inputs, ["Adam"]),
        (own_pace, ["Adam"], True),
        (own_pace, ["Adam", "RMSprop", "SGD", "Adagrad"]),
        (own_pace, ["Adam"], False, True),
    ],
)
def test_ranks_whose_counters_differ_for_a_reason_are_not_refused(tmp_path, arguments):
    shared_ranks(4).run(train_and_save, tmp_path / "last.ckpt", *arguments)
    assert ckptfast.verify(tmp_path / "last.ckpt").ok
