"""The local tier on a GPU."""

import queue

import pytest
import torch

import ckptfast
from tests.gpu.streams import everywhere, write_late
from tests.support.increments import CHUNK, weights

pytestmark = [
    everywhere(pytest.mark.gpu),
    pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning"),
]


@pytest.mark.parametrize("blocking", [False, True])
def test_tensors_are_saved_over_old_pages_and_resumed(tmp_path, memory_folder, device, blocking):
    state = {"w": weights(5 * CHUNK + 6, 0).to(device), "host": weights(CHUNK, 1)}
    targets = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    commits, files = queue.SimpleQueue(), set()

    def note(result):
        if not result.durable:
            commits.put(result.path)

    with ckptfast.Checkpointer(
        tmp_path, local=memory_folder, durable_every=100, on_commit=note
    ) as ckpt:
        for step in range(6):
            write_late(state["w"], weights(5 * CHUNK + 6, step + 2))
            ckpt.save(step, state, blocking=blocking)
            path = memory_folder / commits.get(timeout=60)
            files.add(path.stat().st_ino)
            ckptfast.restore(targets, path)
            torch.testing.assert_close(targets, state, rtol=0, atol=0)
        targets["w"].zero_()
        assert ckpt.resume(targets) == 5
        torch.testing.assert_close(targets, state, rtol=0, atol=0)
    assert len(files) == 2
    assert torch.equal(ckptfast.load(tmp_path)["w"].cpu(), state["w"].cpu())
