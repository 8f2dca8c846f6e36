import copy
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import optimizer as optimizer_module

import ckptfast
from ckptfast import Checkpointer
from ckptfast.integrations.dcp import StorageReader
from ckptfast.pipeline.snapshot import Snapshot
from tests.support.training import PATIENCE, assert_same, make_state, path_of, train_step, values


class Gate:
    """Keeps the background copy unfinished until a fence waits for it, or ``open`` is set."""

    def __init__(self, monkeypatch):
        self.open = threading.Event()
        finish, fence = Snapshot.finish, Snapshot.fence

        def held(snapshot):
            assert self.open.wait(PATIENCE)
            return finish(snapshot)

        monkeypatch.setattr(Snapshot, "finish", held)
        monkeypatch.setattr(Snapshot, "fence", lambda snapshot: (self.open.set(), fence(snapshot)))


@pytest.fixture
def gate(monkeypatch):
    return Gate(monkeypatch)


@pytest.fixture
def state():
    state = make_state()
    train_step(state)
    return state


def test_forward_and_backward_run_during_the_copy_and_the_step_waits(tmp_path, state, gate):
    expected = values(state)
    with Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, state)
        state["model"](torch.randn(6, 4)).sum().backward()  # It changes BatchNorm's buffers.
        assert not gate.open.is_set()
        state["optim"].step()
        assert gate.open.is_set()
        ckpt.resume(state)
    assert_same(values(state), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_optimizer_that_is_not_in_the_state_waits_too(tmp_path, state, gate, compiled):
    other = torch.optim.SGD(state["model"].parameters(), lr=1)
    step = torch.compile(other.step, backend="eager") if compiled else other.step
    step()
    expected = values(state)
    with Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, state)
        step()
        assert gate.open.is_set()
        ckpt.resume(state)
    assert_same(values(state), expected)


def test_a_save_that_a_signal_handler_starts_during_a_fence_is_fenced(tmp_path, state, monkeypatch):
    fence, fenced = Snapshot.fence, []

    def interrupted(snapshot):
        fence(snapshot)
        fenced.append(snapshot)
        if len(fenced) == 1:
            ckpt.save(1, state)

    monkeypatch.setattr(Snapshot, "fence", interrupted)
    state["model"](torch.randn(6, 4)).sum().backward()
    expected = values(state)
    with Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, state)
        state["optim"].step()
        assert len(set(fenced)) == 2
        assert ckpt.resume(state) == 1
    assert_same(values(state), expected)


def test_weights_that_change_without_a_step_are_copied_at_once(tmp_path, state, gate):
    frozen = torch.nn.Linear(2, 2).requires_grad_(False)
    table = torch.nn.Embedding(2, 2, max_norm=0.01)
    state["optim"].add_param_group({"params": [*frozen.parameters(), table.weight]})
    others = torch.nn.ModuleList([copy.deepcopy(state["model"]), frozen, table])
    expected = copy.deepcopy(others.state_dict())
    with Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, state | {"others": others})
        with torch.no_grad():
            for weight in others[:2].parameters():
                weight.add_(1)
        table(torch.tensor([0, 1]))
        gate.open.set()
    assert_same(ckptfast.load(ckpt.latest)["others"], expected)


def test_without_an_optimizer_it_warns_once_and_copies_at_once(tmp_path, gate):
    model = torch.nn.Linear(2, 2)
    with Checkpointer(tmp_path, overlap=True) as ckpt:
        with pytest.warns(ckptfast.CheckpointWarning, match="holds no optimizer"):
            ckpt.save(0, {"model": model})
        torch.nn.init.zeros_(model.weight)
        gate.open.set()
    assert ckptfast.load(ckpt.latest)["model"]["weight"].all()


def test_a_weight_that_is_changed_during_the_copy_fails_the_save(tmp_path, state, gate):
    with Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, {"nested": [state]})
        torch.nn.init.zeros_(state["model"][0].weight)
        gate.open.set()
        with pytest.raises(ckptfast.CheckpointError, match="overlap"):
            ckpt.wait()
        assert ckpt.steps() == []


def test_a_state_that_is_nested_too_deeply_is_refused_as_without_overlap(tmp_path, state):
    for _ in range(5000):
        state = [state]
    refused = pytest.raises(ckptfast.UnsupportedTypeError, match="nested")
    with Checkpointer(tmp_path, overlap=True) as ckpt, refused:
        ckpt.save(0, state)


def test_resume_waits_for_the_copy_before_it_overwrites_the_weights(tmp_path, state):
    with Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, state)
        train_step(state)
        expected = values(state)
        ckpt.save(1, state)
        assert [ckpt.resume(state, step=0), ckpt.resume(state)] == [0, 1]
    assert_same(values(state), expected)


def restore_in_place(model, path):
    ckptfast.restore({"model": model}, path, select="model")


def restore_by_load_state_dict(model, path):
    class Owner:
        def state_dict(self):
            return {"value": 0}

        def load_state_dict(self, state):
            for weight in model.parameters():
                weight.data.fill_(state["value"])

    ckptfast.restore({"owner": Owner()}, path, select="owner")


def resume_another_run(model, path):
    with Checkpointer(path.parent) as other:
        assert other.resume({"model": model}, select="model") == 0


def apply_a_download(model, path):
    follower = ckptfast.Follower(path.parent, {"model": model}, select="model")
    assert follower.fetch() == 0
    follower.update()


def load_with_dcp(model, path):
    dcp.load({"model": model.state_dict()}, storage_reader=StorageReader(path))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "overwrite",
    [
        restore_in_place,
        restore_by_load_state_dict,
        resume_another_run,
        apply_a_download,
        load_with_dcp,
    ],
)
def test_whatever_overwrites_the_weights_waits_for_the_copy(tmp_path, state, gate, overwrite):
    with Checkpointer(tmp_path / "other") as other:
        other.save(0, {"model": make_state(1)["model"], "owner": {"value": 7}}, blocking=True)
    expected, weight = values(state), state["model"][0].weight
    with Checkpointer(tmp_path / "run", overlap=True) as ckpt:
        ckpt.save(0, state)
        overwrite(state["model"], path_of(tmp_path / "other", 0))
        assert gate.open.is_set()
        assert not weight.equal(expected[0]["0.weight"])
        ckpt.resume(state)
    assert_same(values(state), expected)


def test_closing_removes_the_hook(tmp_path):
    hooks = optimizer_module._global_optimizer_pre_hooks
    before = len(hooks)
    with Checkpointer(tmp_path, overlap=True):
        assert len(hooks) == before + 1
    assert len(hooks) == before
