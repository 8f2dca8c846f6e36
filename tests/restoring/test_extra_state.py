"""What training changes outside ``state_dict()`` is stored beside the tree, and restored."""

import gc
import logging
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import ckptfast
from ckptfast import Checkpointer, StateMismatchError, UnsupportedTypeError
from tests.support.ranks import shared_ranks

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


class KeyedCache(nn.Linear):
    """Like dynamic rotary embeddings: a number says what the table was computed for."""

    def __init__(self, grows, rate=0.1):
        super().__init__(2, 2)
        self.grows, self.rate, self.length = grows, rate, None
        self.register_buffer("table", None, persistent=False)
        self.table_for(2)

    def table_for(self, length):
        if length != self.length:
            self.length, self.table = length, torch.full((length if self.grows else 2,), 1 / length)
        return self.table.tolist()


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("resumed_first", [False, True])
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_table_and_its_key_come_back_together(tmp_path, grows, resumed_first, weights_only):
    saved, live = KeyedCache(grows), KeyedCache(grows)
    with Checkpointer(tmp_path) as ckpt:
        if resumed_first:
            ckpt.resume(training(saved))
        saved.table_for(4)
        ckpt.save(1, training(saved))
        ckptfast.restore({"model": live}, tmp_path) if weights_only else ckpt.resume(training(live))
    assert live.table[0] == 1 / live.length
    assert live.length == (2 if grows and (weights_only or not resumed_first) else 4)


def test_an_attribute_that_training_left_alone_stays_the_new_jobs(tmp_path):
    saved, live = KeyedCache(True), KeyedCache(True, rate=0.2)
    run_once(tmp_path, training(saved), lambda: saved.table_for(4))
    Checkpointer(tmp_path).resume(training(live))
    assert (live.length, live.rate) == (4, 0.2)


def test_a_rollback_undoes_later_changes_of_attributes(tmp_path):
    model = nn.Linear(2, 2)
    model.count, model.queue, model.mean, model.views = 0, [], None, [model.bias.detach()]
    state, queue = training(model), model.queue
    run_once(tmp_path, state, lambda: model.bias.data.fill_(7))
    model.count, model.mean, model.best = 3, torch.ones(2), 0.5
    queue.append(torch.ones(2))
    model.requires_grad_(False).bias.zero_()
    Checkpointer(tmp_path).resume(state)
    assert (model.count, queue, model.mean, hasattr(model, "best")) == (0, [], None, False)
    assert model.weight.requires_grad
    assert model.bias.tolist() == [7, 7]
    assert model.views[0].data_ptr() == model.bias.data_ptr()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda m: m[0].register_forward_hook(lambda *_: None),
        lambda m: setattr(m, "handle", threading.Lock()),
        lambda m: setattr(m, "flat", m[0].weight.detach().view(-1)),
    ],
)
def test_a_flag_for_something_that_cannot_be_stored_is_not_restored(tmp_path, prepare):
    saved, live = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    run_once(tmp_path, training(saved), lambda: (prepare(saved), setattr(saved, "is_ready", True)))
    Checkpointer(tmp_path).resume(training(live))
    assert not hasattr(live, "is_ready")


def test_remembering_attributes_keeps_no_module_alive(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].parent = [model]
    run_once(tmp_path, training(model))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def resume_own_tables(folder):
    saved, live = KeyedCache(False), KeyedCache(False)
    saved.load_state_dict({"weight": torch.ones(2, 2), "bias": torch.ones(2)})
    with Checkpointer(folder) as ckpt:
        ckpt.resume(training(saved))
        saved.table_for(2 + 2 * torch.distributed.get_rank())
        ckpt.save(1, training(saved))
        ckpt.resume(training(live))
    return live.length, live.table[0].item()


def test_each_rank_gets_its_own_attributes(tmp_path):
    assert list(shared_ranks(2).run(resume_own_tables, tmp_path)) == [(2, 0.5), (4, 0.25)]
    Checkpointer(tmp_path).resume(training(live := KeyedCache(False)))
    assert live.table[0] == 1 / live.length


def test_a_resume_takes_every_saved_key_or_raises(tmp_path):
    added = {"best": 0.5, "center": torch.ones(2), "ema": nn.Linear(2, 2)}
    run_once(tmp_path, training(nn.Linear(2, 2)) | added)
    with pytest.raises(StateMismatchError, match=r"(?s)ema.*exclude="):
        Checkpointer(tmp_path).resume(live := training(nn.Linear(2, 2)))
    Checkpointer(tmp_path).resume(live, exclude="ema")
    assert (live["best"], live["center"].tolist()) == (0.5, [1, 1])
    assert Checkpointer(tmp_path).resume({"model": nn.Linear(2, 2)}) == 1


def test_gradients_outside_the_optimizer_are_restored(path):
    def make():
        model = nn.Linear(2, 2)
        return {"model": model, "optim": torch.optim.SGD([model.weight])}

    backward((saved := make())["model"])
    ckptfast.save(saved, path)
    ckptfast.restore(live := make(), path)
    assert torch.equal(live["model"].bias.grad, saved["model"].bias.grad)


def test_a_step_that_the_scaler_skipped_is_no_divergence(path):
    state = training(nn.Linear(2, 2))
    state["model"].bias.grad = torch.full((2,), torch.nan)
    assert ckptfast.save(state | {"scaler": torch.amp.GradScaler("cpu")}, path).finite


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
    assert not live["model"].weight.grad.any()  # One step cannot show how they will be zeroed.

    saved["optim"].zero_grad()
    backward(saved["model"])
    saved["optim"].step()
    ckptfast.save(saved, path)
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


def _rebind(module):
    module.rate = 0.25


def _retype(module):
    module.count = 1.0


def _append(module):
    module.history["losses"].append(2.5)


def _add(module):
    module.mean = torch.tensor([1.0, 2.0])


def _swap_names(module):
    module.other = vars(module).pop("count")


def _count_in_function(module):
    module.kernels["act"].calls = 3


@pytest.mark.parametrize(
    "change", [_rebind, _retype, _append, _add, _swap_names, _count_in_function]
)
def test_a_change_after_saves_that_found_none_is_restored(tmp_path, change):
    def make():
        model = nn.Sequential(nn.Linear(2, 2))
        vars(model[0]).update(rate=0.5, count=1, history={"losses": []})
        model[0].kernels = {"act": nn.Identity()}
        return {"model": model}

    def shown(state):
        names = "rate", "history", "mean", "other", "count" if change is _retype else "rate"
        module = state["model"][0]
        values = [getattr(module, name, None) for name in names]
        return repr([*values, getattr(module.kernels["act"], "calls", None)])

    with ckptfast.Checkpointer(tmp_path) as ckpt:
        ckpt.resume(state := make())
        for step in range(4):
            if step == 3:
                change(state["model"][0])
            ckpt.save(step, state)
        ckpt.wait()
        ckpt.resume(fresh := make())
    assert shown(fresh) == shown(state) != shown(make())


def test_a_module_in_a_tuple_is_stored_by_every_save(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        model.heads = (nn.Linear(2, 2),)
        return {"model": model, "optim": torch.optim.SGD(model.heads[0].parameters())}

    with ckptfast.Checkpointer(tmp_path) as ckpt:
        ckpt.resume(state := make())
        for step in range(3):
            state["model"].heads[0].calls = step
            ckpt.save(step, state)
        ckpt.wait()
        ckpt.resume(fresh := make())
    assert fresh["model"].heads[0].calls == 2
    assert torch.equal(fresh["model"].heads[0].weight, state["model"].heads[0].weight)


class Scores:
    def __init__(self):
        self.by_name, self.mean, self.count = {}, None, 0


def fill_dict(scores, step):
    scores.by_name["w"] = scores.by_name.get("w", 0) + torch.ones(2) * step


def fill_and_empty_dict(scores, step):
    scores.by_name = {"w": torch.ones(2)} if step == 1 else {}


def fill_attribute(scores, step):
    scores.mean = torch.ones(2) * step + (0 if scores.mean is None else scores.mean)


@pytest.mark.parametrize(
    "update", [fill_dict, fill_and_empty_dict, fill_attribute, lambda *_: None]
)
def test_a_helper_object_may_start_without_tensors(tmp_path, update):
    def run(folder, stop):
        model = nn.Linear(2, 2)
        model.scores, state = Scores(), training(model)
        with Checkpointer(tmp_path / folder) as ckpt:
            last = ckpt.resume(state)
            for step in range(0 if last is None else last + 1, stop + 1):
                if step:
                    model.scores.count += 1
                    update(model.scores, step)
                ckpt.save(step, state)
        return repr(vars(model.scores))

    assert [run("a", stop) for stop in (1, 2, 3, 4)][-1] == run("b", 4)


def test_a_logger_is_left_alone(tmp_path):
    model = nn.Linear(2, 2)
    model.log, state = logging.Logger("mine"), training(model)
    run_once(tmp_path, state, lambda: model.log.setLevel(10))
    model.log.setLevel(20)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.resume(state)
    assert model.log.level == 20
