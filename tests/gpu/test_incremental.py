"""Incremental saves and followers on a GPU."""

import pytest
import torch

import ckptfast
from tests.gpu.streams import everywhere, write_late
from tests.support.increments import (
    CHUNK,
    assert_all_load,
    copy_of,
    nudge,
    reused_and_deltas,
    weights,
)
from tests.support.values import assert_same

pytestmark = [
    everywhere(pytest.mark.gpu),
    pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning"),
]


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(("incremental", "deltas"), [("reuse", 0), ("delta", 5)])
def test_increments_load_and_are_followed(tmp_path, device, incremental, deltas, blocking):
    host = {"w": weights(5 * CHUNK, 0), "frozen": weights(5 * CHUNK, 1)}
    state = {key: tensor.to(device, copy=True) for key, tensor in host.items()}
    targets = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    follower, saved = ckptfast.Follower(tmp_path, targets), {}
    full_every = 10 if deltas else None
    with ckptfast.Checkpointer(tmp_path, incremental=incremental, full_every=full_every) as ckpt:
        for step in range(4):
            nudge(host["w"], step)
            write_late(state["w"], host["w"])
            ckpt.save(step, state, blocking=blocking)
            saved[step] = copy_of(state)
            state["w"].zero_()
            ckpt.wait()
            assert reused_and_deltas(tmp_path, step) == ((5, deltas) if step else (0, 0))
            assert follower.update().restored == (("w",) if step else ("w", "frozen"))
            assert_same(targets, saved[step])
    assert_all_load(tmp_path, saved)


def test_a_follower_hashes_what_earlier_kernels_leave_in_its_targets(tmp_path, device):
    state = {"w": weights(3 * CHUNK, 0), "frozen": weights(3 * CHUNK, 1)}
    targets = {key: torch.zeros_like(tensor, device=device) for key, tensor in state.items()}
    follower = ckptfast.Follower(tmp_path, targets)
    with ckptfast.Checkpointer(tmp_path, incremental="delta") as ckpt:
        for step in range(3):
            nudge(state["w"], step)
            ckpt.save(step, state, blocking=True)
            write_late(targets["frozen"], weights(3 * CHUNK, 2))
            assert follower.update().restored == ("w", "frozen")
            assert_same({key: tensor.cpu() for key, tensor in targets.items()}, state)


def test_a_follower_fills_cast_and_strided_targets(tmp_path, device):
    state = {"cast": weights(2 * CHUNK, 0), "strided": weights(2 * CHUNK, 1).view(512, 2048)}
    targets = {
        "cast": torch.zeros(CHUNK, device=device),
        "strided": torch.zeros(2048, 512, dtype=torch.bfloat16, device=device).t(),
    }
    follower = ckptfast.Follower(tmp_path, targets)
    with ckptfast.Checkpointer(tmp_path, incremental="delta") as ckpt:
        for step in range(3):
            for tensor in state.values():
                nudge(tensor, step)
            ckpt.save(step, state, blocking=True)
            follower.update()
            assert torch.equal(targets["cast"].cpu(), state["cast"].float())
            assert torch.equal(targets["strided"].cpu(), state["strided"])
