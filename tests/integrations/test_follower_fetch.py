"""``Follower.fetch``, after which an update needs no storage."""

import copy
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import ckptfast
from ckptfast import Checkpointer, Follower, Sharded
from tests.support.increments import CHUNK, nudge, weights
from tests.support.storage_calls import intercepted
from tests.support.training import damage_tensor, path_of
from tests.support.values import assert_same

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


class Doubling(torch.nn.Linear):
    def _load_from_state_dict(self, state, prefix, *args):
        state[prefix + "weight"] = state[prefix + "weight"] * 2
        super()._load_from_state_dict(state, prefix, *args)


class Copying:
    def __init__(self):
        self.t = torch.zeros(64, 32)

    def state_dict(self):
        return {"t": self.t.clone().T}

    def load_state_dict(self, state):
        self.t = state["t"].T.clone()


def trained(step):
    state = {name: weights(CHUNK + 8192, seed) for seed, name in enumerate(["plain", "frozen"])}
    for each in range(step + 1):
        nudge(state["plain"], each)
    torch.manual_seed(step)
    model = torch.nn.Linear(64, 64)
    optim = torch.optim.Adam(model.parameters())
    model(torch.ones(64)).sum().backward()
    optim.step()
    optim.zero_grad()
    state |= {name: state["plain"].clone() for name in ("cast", "strided", "part")}
    state |= {"head": torch.full((8,), step), "tail": torch.full((8,), step)}
    values = {"n": step, "log": [step, "text"], "copying": {"t": torch.ones(32, 64)}}
    return state | values | {"model": model, "optim": optim}


def served():
    like, model, shared = trained(0)["plain"] * 0, Doubling(64, 64), torch.zeros(12, dtype=int)
    return {
        **{"plain": like.clone(), "frozen": like.clone(), "cast": like.float()},
        **{"strided": like.repeat(2)[::2], "part": Sharded(like[7:-9].clone(), like.shape, [7])},
        **{"head": shared[:8], "tail": shared[4:], "n": -1, "log": [], "copying": Copying()},
        **{"model": model, "optim": torch.optim.Adam(model.parameters())},
    }


def values_of(targets):
    def value(target):
        target = target.state_dict() if hasattr(target, "state_dict") else target
        return target.local if isinstance(target, Sharded) else target

    return copy.deepcopy({key: value(target) for key, target in targets.items()})


def update_without(run, follower):
    """Update with the run gone, even for open files, and fail on any storage call."""
    shutil.copytree(run, backup := run.with_name("backup"))
    for file in filter(os.path.isfile, run.rglob("*")):
        os.truncate(file, 0)
    shutil.rmtree(run)
    calls = []
    with intercepted(lambda *call: calls.append(call)):
        report = follower.update()
    assert calls == []
    backup.rename(run)
    return report


@pytest.mark.parametrize("mode", [None, "reuse", "delta"])
def test_the_update_after_a_fetch_needs_no_storage(tmp_path, mode):
    source, run = tmp_path / "source", tmp_path / "run"
    follower = Follower(run, targets := served())
    assert follower.fetch() is None
    with Checkpointer(source, incremental=mode, full_every=9 if mode == "delta" else None) as ckpt:
        for step in range(3):
            ckpt.save(step, trained(step), blocking=True)
            shutil.copytree(source, run, dirs_exist_ok=True)
            before = values_of(targets)
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(follower.fetch).result() == step
            assert_same(values_of(targets), before)
            report = update_without(run, follower)
            assert (report.step, "frozen" in report.restored) == (step, step == 0)
            ckptfast.restore(expected := served(), source)
            assert_same(values_of(targets), values_of(expected))
            assert (follower.fetch(), follower.update()) == (None, None)


def test_the_files_of_another_tool_are_fetched_too(tmp_path):
    (folder := tmp_path / "out" / "checkpoint-3").mkdir(parents=True)
    safetensors.torch.save_file(state := {"w": torch.randn(9, 4)}, folder / "model.safetensors")
    (folder / "trainer_state.json").write_text('{"global_step": 3}')
    follower = Follower(tmp_path / "out", targets := {"w": torch.zeros(4, 9).double().T})
    assert (follower.fetch(), targets["w"].any()) == (3, False)
    assert update_without(tmp_path / "out", follower).step == 3
    assert torch.equal(targets["w"], state["w"].double())


@pytest.fixture
def publish(tmp_path):
    state = {"w": weights(2 * CHUNK, 0), "frozen": weights(CHUNK, 1)}
    with Checkpointer(tmp_path / "run", incremental="delta") as ckpt:

        def publish(step):
            nudge(state["w"], step)
            ckpt.save(step, state, blocking=True)
            return copy.deepcopy(state)

        publish.targets = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
        publish.follower = Follower(tmp_path / "run", publish.targets)
        publish(0)
        publish.follower.update()
        yield publish


def test_targets_that_change_after_a_fetch_still_get_the_step(publish):
    follower, targets, state = publish.follower, publish.targets, publish(1)
    follower.fetch()
    targets["w"][0] += 1
    targets["frozen"] = torch.zeros_like(state["frozen"])
    assert follower.update().restored == ("w", "frozen")
    assert_same(targets, state)


def test_a_second_fetch_keeps_the_step_or_takes_a_later_one(publish):
    follower, opened = publish.follower, []
    publish(1)
    assert follower.fetch() == 1
    with intercepted(lambda action, path: opened.append(path)):
        assert follower.fetch(timeout=None) == 1
    assert not any(path.endswith(".shard") for path in opened)
    second = publish(2)
    assert follower.fetch() == 2
    third = publish(3)
    assert follower.update().step == 2
    assert_same(publish.targets, second)
    publish(4)
    assert (follower.fetch(), follower.update(step=3).step) == (4, 3)
    assert_same(publish.targets, third)
    assert follower.update().step == 4


def test_a_named_step_is_the_runs_present_one_though_another_was_fetched(tmp_path):
    follower = Follower(tmp_path, served := {"w": torch.zeros(4)})
    with Checkpointer(tmp_path, keep_last=2) as ckpt:

        def save(step, value):
            ckpt.save(step, {"w": torch.full((4,), value)}, blocking=True)

        save(21, -21.0)
        assert follower.fetch() == 21
        with pytest.warns(ckptfast.CheckpointWarning, match="already has step 21"):
            save(20, 20.0)
        with pytest.raises(ckptfast.CheckpointNotFoundError):
            follower.update(step=21)
        save(21, -21.0)
        assert follower.fetch() == 21
        save(21, 21.0)
        assert (follower.update(step=21).step, served["w"][0]) == (21, 21)
        save(22, 22.0)
        assert follower.fetch() == 22
        save(23, 23.0)
        save(24, 24.0)  # This prunes step 22.
        assert (follower.update(step=22).step, served["w"][0]) == (22, 22)


def test_an_update_waits_for_a_fetch_on_another_thread(publish, tmp_path):
    follower, state, updates = publish.follower, publish(1), []
    with ThreadPoolExecutor(1) as pool:
        with intercepted(lambda *_: updates or updates.append(pool.submit(follower.update))):
            assert follower.fetch() == 1
        assert updates[0].result().step == 1
    assert_same(publish.targets, state)


def test_a_fetch_raises_for_damage_and_for_want_of_memory(publish, tmp_path, monkeypatch):
    follower, state = publish.follower, publish(1)
    with monkeypatch.context() as patch:
        patch.setenv("CKPTFAST_SNAPSHOT_BYTES", "100")
        with pytest.raises(MemoryError, match=r"limit is 100\. Call update\(\)"):
            follower.fetch()
        assert follower.update().step == 1
    publish(2)
    shards = path_of(tmp_path / "run", 2).glob("*.shard")
    damage_tensor(next(shard for shard in shards if shard.stat().st_nlink == 1))
    with pytest.raises(ckptfast.CorruptCheckpointError):
        follower.fetch()
    assert follower.update() is None
    assert_same(publish.targets, state)
