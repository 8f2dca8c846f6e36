"""What training changes outside ``state_dict()`` is stored beside the tree, and restored."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import ckptfast
from ckptfast import Checkpointer, StateMismatchError, UnsupportedTypeError

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


def with_buffer(value, persistent=False):
    model = nn.Linear(2, 2)
    model.register_buffer("table", value, persistent=persistent)
    return model


def training(model):
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), 0.1)}


def backward(model):
    model(torch.randn(3, 2)).square().sum().backward()


def keys(path):
    return {"/".join(map(str, tensor.key)) for tensor in ckptfast.inspect(path).tensors}


def run_once(folder, state, change=lambda: None, **options):
    with Checkpointer(folder) as ckpt:
        assert ckpt.resume(state) is None
        change()
        ckpt.save(1, state, **options)


def test_a_running_mean_is_restored_and_load_does_not_show_it(path):
    saved, live = with_buffer(torch.zeros(3)), with_buffer(torch.zeros(3))
    saved.table += torch.arange(3)
    ckptfast.save(saved, path)
    table = live.table
    assert "table" in ckptfast.restore(live, path).restored
    assert live.table is table
    assert table.tolist() == [0, 1, 2]
    assert list(ckptfast.load(path)) == ["weight", "bias"]


@pytest.mark.parametrize("size", [3, 1 << 16])
def test_a_resume_restores_a_changed_buffer_whatever_it_starts_from(tmp_path, size):
    saved = with_buffer(torch.rand(size))
    run_once(tmp_path, {"model": saved}, lambda: saved.table.mul_(2))
    for step in 2, 3:  # It counts as changed in the later jobs too, though it stays as it is.
        live = with_buffer(torch.rand(size))
        with Checkpointer(tmp_path) as ckpt:
            ckpt.resume({"model": live})
            assert torch.equal(live.table, saved.table)
            ckpt.save(step, {"model": live})


def test_a_resume_restores_a_few_rows_that_were_written_through_data(tmp_path):
    saved, live = with_buffer(torch.zeros(1000, 64)), with_buffer(torch.zeros(1000, 64))
    run_once(tmp_path, {"model": saved}, lambda: saved.table.data[5:9].fill_(1))
    Checkpointer(tmp_path).resume({"model": live})
    assert torch.equal(live.table, saved.table)


@pytest.mark.parametrize("size", [3, 1 << 16])
def test_a_constant_table_must_be_the_same(tmp_path, size):
    run_once(tmp_path, {"model": with_buffer(torch.arange(float(size)))})
    assert ("model/table" in keys(tmp_path)) == (size == 3)
    assert Checkpointer(tmp_path).resume({"model": with_buffer(torch.arange(float(size)))}) == 1
    live = with_buffer(torch.arange(float(size)) * 2)
    before = live.weight.clone()
    with pytest.raises(StateMismatchError, match=r"(?s)model/table: .*exclude='model/table'"):
        Checkpointer(tmp_path).resume({"model": live}, strict=False)
    assert torch.equal(live.weight, before)
    assert Checkpointer(tmp_path).resume({"model": live}, exclude="model/table") == 1
    assert "model/table" in ckptfast.restore({"model": live}, tmp_path, strict=False).skipped
    assert live.table[1] == 2


def test_a_table_that_was_rounded_otherwise_or_cast_is_accepted(tmp_path):
    table = torch.linspace(1, 2, 5)
    run_once(tmp_path, {"model": with_buffer(table)})
    live = with_buffer(table.nextafter(table + 1))
    Checkpointer(tmp_path).resume({"model": live})
    assert torch.equal(live.table, table)
    ckptfast.restore({"model": with_buffer(table + 1e-7).bfloat16()}, tmp_path)


def test_a_zeroed_table_takes_the_saved_values(path):
    ckptfast.save(saved := with_buffer(torch.randn(4)), path)
    with pytest.raises(StateMismatchError, match="fill with zeros"):
        ckptfast.restore(with_buffer(torch.randn(4)), path)
    ckptfast.restore(live := with_buffer(torch.zeros(4)), path)
    assert torch.equal(live.table, saved.table)


def test_a_cache_of_another_shape_is_neither_stored_nor_restored(tmp_path):
    saved, live = with_buffer(torch.arange(2)), with_buffer(torch.arange(2))
    run_once(tmp_path, {"model": saved}, lambda: setattr(saved, "table", torch.arange(9)))
    assert "model/table" not in keys(tmp_path)
    Checkpointer(tmp_path).resume({"model": live})
    assert live.table.tolist() == [0, 1]


def test_a_buffer_that_a_load_hook_computes_is_judged_afterwards(tmp_path):
    def make():
        model = nn.Linear(2, 2).requires_grad_(False)
        model.register_buffer("table", model.weight * 2, persistent=False)
        model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "table", m.weight * 2))
        return model

    run_once(tmp_path, {"model": (saved := make())})
    Checkpointer(tmp_path).resume({"model": (live := make())})
    assert torch.equal(live.table, saved.table)


def test_buffers_that_start_as_one_tensor_come_apart(tmp_path):
    def make():
        model = with_buffer(start := torch.zeros(2))
        model.register_buffer("best", start, persistent=False)
        return model

    saved, live = make(), make()
    run_once(tmp_path, {"model": saved}, lambda: setattr(saved, "best", torch.ones(2)))
    Checkpointer(tmp_path).resume({"model": live})
    assert (live.table.tolist(), live.best.tolist()) == ([0, 0], [1, 1])


def test_a_module_with_no_other_state_is_restored(path):
    saved, live = nn.Module(), nn.Module()
    for module, value in (saved, 3), (live, 0):
        module.register_buffer("count", torch.tensor(value), persistent=False)
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert live.count == 3


def test_exclude_keeps_a_buffer_out_of_a_save(path):
    ckptfast.save({"model": with_buffer(torch.ones(2))}, path, exclude="model/table")
    assert keys(path) == {"model/weight", "model/bias"}


def test_extra_state_follows_a_rename(path):
    ckptfast.save({"old": with_buffer(torch.ones(2))}, path)
    live = nn.ModuleDict({"body": with_buffer(torch.zeros(2))})
    ckptfast.restore({"new": live}, path, rename={"old/": "new/body."})
    assert live.body.table.tolist() == [1, 1]


@pytest.mark.parametrize(
    "hide", [lambda m: [m], lambda m: {"a": m}, lambda m: (1, [m]), lambda m: [m.weight]]
)
def test_weights_in_a_plain_container_are_restored(path, hide):
    def make():
        model, head = nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1, bias=False)
        model[0].heads, model[0].parent = hide(head), [model]
        model.teacher = [nn.Linear(1, 1).requires_grad_(False)]
        return model, head

    (saved, theirs), (live, ours) = make(), make()
    ckptfast.save(saved, path)
    assert len(keys(path)) == 3
    ckptfast.restore(live, path)
    assert torch.equal(ours.weight, theirs.weight)


def test_a_parameter_in_no_module_is_restored_unless_the_optimizer_is_saved_alone(path):
    def make():
        model, scale = nn.Linear(2, 2), nn.Parameter(torch.randn(()))
        return {"model": model, "optim": torch.optim.SGD([scale, *model.parameters()])}, scale

    (saved, theirs), (live, ours) = make(), make()
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert ours == theirs
    ckptfast.save(saved["optim"], path)
    assert not keys(path)


def test_gradients_are_stored_only_until_a_step_has_used_them(path):
    saved, live = training(nn.Linear(2, 2)), training(nn.Linear(2, 2))
    backward(saved["model"])
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert torch.equal(live["model"].weight.grad, saved["model"].weight.grad)
    assert list(ckptfast.load(path)["optim"]) == ["state", "param_groups"]

    saved["optim"].step()
    ckptfast.save(saved, path)
    assert not any("gradients" in key for key in keys(path))
    ckptfast.restore(live, path)
    assert live["model"].weight.grad is None


def test_zeroed_gradients_take_no_space_and_come_back_as_zeros(path):
    saved, live = training(nn.Linear(2, 2)), training(nn.Linear(2, 2))
    backward(saved["model"])
    saved["optim"].zero_grad(set_to_none=False)
    ckptfast.save(saved, path)
    assert not any("gradients" in key for key in keys(path))
    ckptfast.restore(live, path)
    assert live["model"].bias.grad.tolist() == [0, 0]


def test_steps_are_seen_when_ckptfast_is_imported_before_torch(path):
    script = f"""
import ckptfast, torch
model = torch.nn.Linear(2, 2)
optim = torch.optim.SGD(model.parameters())
model(torch.ones(2)).sum().backward()
optim.step()
print(ckptfast.save({{"model": model, "optim": optim}}, {str(path)!r}).raw_bytes)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "24"


class HidesMoments:
    """Like Megatron's distributed optimizer."""

    def __init__(self, parameters):
        self.optimizer = torch.optim.Adam(parameters)

    def state_dict(self):
        return {"optimizer": {"param_groups": self.optimizer.state_dict()["param_groups"]}}

    def load_state_dict(self, state):
        pass


def test_a_wrapper_that_hides_its_moments_is_refused_and_the_remedy_works(path):
    def make():
        model = nn.Linear(2, 2)
        return {"model": model, "optim": HidesMoments(model.parameters())}

    saved, live = make(), make()
    backward(saved["model"])
    saved["optim"].optimizer.step()
    with pytest.raises(UnsupportedTypeError, match=r"'optim'.*omits the moments.*\(\.optimizer\)"):
        ckptfast.save(saved, path)
    for state in saved, live:
        state["inner"] = state["optim"].optimizer
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert len(live["inner"].state) == 2


def test_a_wrapper_that_returns_copies_of_its_moments_is_saved_once(path):
    class Copies(HidesMoments):
        def state_dict(self):
            return torch.utils._pytree.tree_map_only(
                torch.Tensor, torch.clone, self.optimizer.state_dict()
            )

    model = nn.Linear(2, 2)
    optim = Copies(model.parameters())
    backward(model)
    optim.optimizer.step()
    assert ckptfast.save({"model": model, "optim": optim}, path).raw_bytes == 3 * 24 + 8


def test_a_converted_checkpoint_keeps_the_record(path, tmp_path):
    saved, live = (training(with_buffer(torch.full((2,), value))) for value in (3.0, 0.0))
    backward(saved["model"])
    ckptfast.save(saved, path)
    ckptfast.convert(path, tmp_path / "b.ckpt")
    ckptfast.restore(live, tmp_path / "b.ckpt")
    assert live["model"].table.tolist() == [3, 3]
    assert torch.equal(live["model"].bias.grad, saved["model"].bias.grad)
    ckptfast.convert(path, tmp_path / "c.ckpt", select="model")
    assert keys(tmp_path / "c.ckpt") == {"model/weight", "model/bias", "model/table"}
