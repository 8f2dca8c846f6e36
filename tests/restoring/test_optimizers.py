import pytest
import torch
from torch import nn, optim

import ckptfast
from tests.support.restoring import (
    assert_same_state,
    holder,
    network,
    refusal,
    state_of,
    step_randomly,
    train,
)

OPTIMIZERS = {
    "adamw": optim.AdamW,
    "fused": lambda p: optim.AdamW(p, fused=True),
    "foreach_amsgrad": lambda p: optim.Adam(p, foreach=True, amsgrad=True),
    "tensor_lr": lambda p: optim.Adam(p, lr=torch.tensor(0.01)),
    "sgd": lambda p: optim.SGD(p, lr=0.1, momentum=0.9),
    "stateless": lambda p: optim.SGD(p, lr=0.1),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "asgd": optim.ASGD,
    "nadam": optim.NAdam,
    "rmsprop": optim.RMSprop,
    "rprop": optim.Rprop,
    "lbfgs": lambda p: optim.LBFGS(p, max_iter=2),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


def run(seed, make=optim.AdamW, steps=0, **options):
    model = network(seed, **options)
    state = {"model": model, "optim": make(model.parameters())}
    train(*state.values(), range(steps))
    return state


@pytest.mark.parametrize("before", ["fresh", "gradients", "trained"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_three_steps_a_resume_and_three_more_equal_six(path, kind, before):
    ckptfast.save(run(0, OPTIMIZERS[kind], 3), path)
    resumed = run(1, OPTIMIZERS[kind], 5 if before == "trained" else 0)
    if before == "gradients":
        resumed["model"](torch.randn(4, 3)).sum().backward()
    ckptfast.restore(resumed, path)
    train(*resumed.values(), range(3, 6))
    assert_same_state(resumed, run(0, OPTIMIZERS[kind], 6))


@pytest.mark.parametrize("write", [ckptfast.save, torch.save])
def test_plain_state_dicts_restore_into_module_and_optimizer(path, write):
    write(state_of(run(0, steps=3)), path)
    resumed = run(1)
    ckptfast.restore(resumed, path)
    train(*resumed.values(), range(3, 6))
    assert_same_state(resumed, run(0, steps=6))


def test_live_moments_are_filled_in_place(path):
    saved, live = run(0, steps=3), run(1, steps=1)
    ckptfast.save(saved, path)
    tensors = [t for entry in live["optim"].state.values() for t in entry.values()]
    ckptfast.restore(live, path)
    after = [t for entry in live["optim"].state.values() for t in entry.values()]
    assert list(map(id, after)) == list(map(id, tensors))
    assert_same_state(live, saved)


class MasterWeights(optim.Optimizer):
    """Keeps fp32 and integer state, and text, whatever the parameter's dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for p in self.param_groups[0]["params"]:
            self.state[p] = {
                "moment": torch.randn(p.shape),
                "codes": torch.randint(255, (7,), dtype=torch.uint8),
                "kind": "dense",
            }


@pytest.mark.parametrize("fresh", [True, False])
def test_fp32_moments_of_bf16_parameters_keep_their_bits(path, fresh):
    def make():
        model = nn.Linear(5, 3).bfloat16()
        return {"model": model, "optim": MasterWeights(model.parameters())}

    saved, live = make(), make()
    saved["optim"].step()
    ckptfast.save(saved, path)
    if not fresh:
        live["optim"].step()
    assert ckptfast.restore(live, path).casts == {}
    assert_same_state(live, saved)
    assert live["optim"].state[live["model"].weight]["moment"].dtype == torch.float32


def test_moments_follow_a_parameter_that_is_cast(path):
    ckptfast.save(run(0, steps=2), path)
    model = network(1).double()
    adam = optim.AdamW(model.parameters())
    report = ckptfast.restore({"model": model, "optim": adam}, path)
    assert report.casts["optim/state/model/0.weight/exp_avg"] == ("float32", "float64")
    assert adam.state[model[0].weight]["step"].dtype == torch.float32
    step_randomly(adam)


def two_parameters(order, groups=None):
    model = holder(**{name: torch.randn(4) for name in order})
    groups = groups or dict.fromkeys([order], 0.1)
    adam = optim.Adam(
        [{"params": [getattr(model, n) for n in names], "lr": lr} for names, lr in groups.items()]
    )
    return {"model": model, "optim": adam}


def moment(state, name):
    return state["optim"].state[getattr(state["model"], name)]["exp_avg"]


def test_reordered_parameters_keep_their_own_moments_and_settings(path):
    saved = two_parameters("ab", {"a": 0.1, "b": 0.2})
    step_randomly(saved["optim"])
    ckptfast.save(saved, path)
    live = two_parameters("ba", {"b": 1.0, "a": 1.0})
    report = ckptfast.restore(dict(reversed(live.items())), path)
    for name in "ab":
        assert torch.equal(moment(live, name), moment(saved, name))
    assert [group["lr"] for group in live["optim"].param_groups] == [0.2, 0.1]
    assert report.hyperparameters == {
        "optim/param_groups/0/lr": (1.0, 0.2),
        "optim/param_groups/1/lr": (1.0, 0.1),
    }


def test_groups_merge_only_if_their_settings_were_equal(path):
    ckptfast.save(two_parameters("ab", {"a": 0.3, "b": 0.3}), path)
    live = two_parameters("ab")
    ckptfast.restore(live, path)
    assert live["optim"].param_groups[0]["lr"] == 0.3
    ckptfast.save(two_parameters("ab", {"a": 0.1, "b": 0.2}), path)
    refusal(live, path, "saved in groups 0 and 1, with 0.1 and 0.2")
    ckptfast.restore(live, path, exclude="optim/param_groups")
    assert live["optim"].param_groups[0]["lr"] == 0.3


def test_names_given_to_the_optimizer_order_a_plain_state_dict(path):
    saved, live = (holder(**{n: torch.randn(4) for n in order}) for order in ("ab", "ba"))
    first, second = (optim.Adam(model.named_parameters()) for model in (saved, live))
    step_randomly(first)
    torch.save(first.state_dict(), path)
    ckptfast.restore(second, path)
    assert torch.equal(second.state[live.a]["exp_avg"], first.state[saved.a]["exp_avg"])
    assert second.param_groups[0]["param_names"] == ["b", "a"]


def test_state_keyed_by_module_key_finds_its_parameters(path):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    saved, live = two_parameters("ab"), two_parameters("ba")
    step_randomly(saved["optim"])
    ckptfast.save({**saved, "optim": get_optimizer_state_dict(*saved.values())}, path)
    ckptfast.restore(live, path)
    assert torch.equal(moment(live, "a"), moment(saved, "a"))


@pytest.mark.parametrize(
    "rename",
    [
        {"model/a": "net/x", "model/b": "net/y"},
        {"model": "net", "model/a": "net/x", "model/b": "net/y"},
        lambda name: name.replace("model", "net").replace("/a", "/x").replace("/b", "/y"),
    ],
)
def test_state_follows_renamed_parameters(path, rename):
    saved, live = two_parameters("ab"), two_parameters("yx")
    step_randomly(saved["optim"])
    ckptfast.save(saved, path)
    ckptfast.restore({"net": live["model"], "optim": live["optim"]}, path, rename=rename)
    assert torch.equal(live["model"].x, saved["model"].a)
    assert torch.equal(moment(live, "x"), moment(saved, "a"))
    assert torch.equal(moment(live, "y"), moment(saved, "b"))


def test_selecting_only_the_optimizer_still_goes_by_name(path):
    saved, live = two_parameters("ab"), two_parameters("ba")
    step_randomly(saved["optim"])
    ckptfast.save(saved, path)
    weights = state_of(live["model"])
    ckptfast.restore(live, path, select="optim")
    assert torch.equal(moment(live, "a"), moment(saved, "a"))
    assert_same_state(live["model"], weights)


def test_excluding_a_parameter_excludes_its_state(path):
    saved = run(0, steps=2)
    ckptfast.save(saved, path)
    model = network(1)
    model[2] = nn.Linear(4, 7)
    adam = optim.AdamW(model.parameters())
    ckptfast.restore({"model": model, "optim": adam}, path, exclude="model/2.*")
    assert len(adam.state) == 4
    assert model[2].weight not in adam.state


def test_other_parameters_are_missing_or_unexpected(path):
    saved, live = two_parameters("ab"), two_parameters("ac")
    step_randomly(saved["optim"])
    ckptfast.save(saved, path)
    report = refusal(live, path).report
    assert report.missing == ("model/c", "optim/state/model/c")
    assert report.unexpected == ("model/b", "optim/state/model/b")
    ckptfast.restore(live, path, strict=False)
    assert list(map(id, live["optim"].state)) == [id(live["model"].a)]


def test_stale_state_is_dropped(path):
    ckptfast.save(run(0), path)
    live = run(1, steps=2)
    ckptfast.restore(live, path)
    assert not live["optim"].state

    ckptfast.save(run(0, optim.Adam, 1), path)
    live = run(1, lambda p: optim.Adam(p, amsgrad=True), 1)
    report = ckptfast.restore(live, path)
    assert all("max_exp_avg_sq" not in entry for entry in live["optim"].state.values())
    assert report.hyperparameters == {"optim/param_groups/0/amsgrad": (True, False)}


def test_going_back_to_the_start_drops_what_steps_added_to_a_group(path):
    ckptfast.save(run(0), path)
    live = run(1, steps=1)
    live["optim"].param_groups[0].update(step=1, name="all")
    ckptfast.restore(live, path)
    assert live["optim"].param_groups[0].keys() & {"step", "name"} == {"name"}


def test_without_its_module_an_optimizer_goes_by_position_with_checks(path):
    saved, live = run(0, steps=2), run(1)
    ckptfast.save(saved, path)
    ckptfast.restore({"optim": live["optim"]}, path)
    assert_same_state(live["optim"], saved["optim"])
    refusal({"optim": run(1, width=5)["optim"]}, path, r"shape \(4, 3\).*shape \(5, 3\)")
    fewer = optim.AdamW(network(1)[0].parameters())
    refusal({"optim": fewer}, path, r"groups of \[6\] parameters in the checkpoint, \[2\]")


def test_an_optimizer_that_is_restored_after_its_module_finds_reordered_parameters(path):
    def make(order):
        model = holder(a=torch.randn(2, 3), b=torch.randn(2, 3).t().contiguous().t())
        return {"model": model, "optim": optim.Adam([getattr(model, name) for name in order])}

    saved, live = make("ab"), make("ba")
    step_randomly(saved["optim"])
    ckptfast.save(saved, path)
    for key in live:
        ckptfast.restore({key: live[key]}, path)
    for name in "ab":
        assert torch.equal(moment(live, name), moment(saved, name))


def test_a_foreign_optimizer_by_position_has_its_shapes_checked(path):
    saved = MasterWeights([nn.Parameter(torch.zeros(2, 3))])
    saved.step()
    ckptfast.save(saved, path)
    refusal(MasterWeights([nn.Parameter(torch.zeros(3, 2))]), path, "matched by position")


def test_another_kind_of_optimizer_is_refused(path):
    ckptfast.save(run(0, steps=1), path)
    refusal(run(1, OPTIMIZERS["sgd"]), path, "another kind of optimizer than SGD", strict=False)


def test_the_live_optimizer_keeps_its_way_of_running(path):
    state = state_of(run(0, steps=2))
    for entry in state["optim"]["state"].values():
        entry["step"] = entry["step"].double()
    state["optim"]["param_groups"][0]["capturable"] = True
    ckptfast.save(state, path)
    live = run(1, OPTIMIZERS["fused"])
    report = ckptfast.restore(live, path)
    group = live["optim"].param_groups[0]
    assert (group["fused"], group["capturable"]) == (True, False)
    assert "optim/param_groups/0/capturable" in report.skipped
    assert {entry["step"].dtype for entry in live["optim"].state.values()} == {torch.float32}
    train(*live.values(), [2])


def test_an_old_file_with_integer_steps_resumes(path):
    state = state_of(run(0, steps=3))
    for entry in state["optim"]["state"].values():
        entry["step"] = int(entry["step"])
    torch.save(state, path)
    resumed = run(1)
    ckptfast.restore(resumed, path)
    train(*resumed.values(), range(3, 6))
    assert_same_state(resumed, run(0, steps=6))


def test_a_tensor_learning_rate_stays_the_same_tensor(path):
    ckptfast.save(run(0, lambda p: optim.Adam(p, lr=torch.tensor(0.5))), path)
    rate = torch.tensor(0.25)
    live = run(1, lambda p: optim.Adam(p, lr=rate))
    report = ckptfast.restore(live, path)
    assert live["optim"].param_groups[0]["lr"] is rate
    assert report.hyperparameters == {"optim/param_groups/0/lr": (0.25, 0.5)}


def test_hooks_see_torchs_layout_and_none_of_ours_stay(path):
    saved, live = run(0, steps=1), run(1)
    ckptfast.save(saved, path)
    seen = []
    adam = live["optim"]
    adam.register_load_state_dict_pre_hook(lambda _, state: seen.append(state_of(state)))
    adam.register_load_state_dict_post_hook(lambda _: seen.append(state_of(adam)))
    ckptfast.restore(live, path)
    assert len(seen) == 2
    for state in seen:
        assert_same_state(state["state"], saved["optim"].state_dict()["state"])
    assert len(adam._optimizer_load_state_dict_pre_hooks) == 1
    assert len(adam._optimizer_load_state_dict_post_hooks) == 1


def test_fresh_state_takes_its_parameters_memory_format(path):
    def make():
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optim": optim.AdamW(model.parameters(), fused=True)}

    saved, live = make(), make()
    step_randomly(saved["optim"])
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert moment(live, "weight").stride() == live["model"].weight.stride()
    assert torch.equal(moment(live, "weight"), moment(saved, "weight"))


@pytest.mark.parametrize("warm", [False, True])
def test_state_keeps_a_layout_of_its_own(path, warm):
    def make(**state):
        model = nn.Linear(4, 4, bias=False)
        sgd = optim.SGD(model.parameters())
        sgd.state[model.weight].update(state)
        return {"model": model, "optim": sgd}

    basis, live = torch.randn(4, 4).T, make(basis=torch.eye(4)) if warm else make()
    ckptfast.save(make(basis=basis), path)
    ckptfast.restore(live, path)
    restored = live["optim"].state[live["model"].weight]["basis"]
    assert (restored.stride(), restored.tolist()) == (basis.stride(), basis.tolist())


def test_low_rank_state_is_matched_by_position(path):
    def make():
        model = nn.Linear(6, 8, bias=False)
        return {"model": model, "optim": MasterWeights(model.parameters())}

    saved, live = make(), make()
    saved["optim"].state[saved["model"].weight]["moment"] = torch.ones(8, 2)
    torch.save(state_of(saved), path)
    ckptfast.restore(live, path)
    assert_same_state(live, saved)
    with pytest.warns(ckptfast.CheckpointWarning, match="matched by position"):
        ckptfast.restore({"optim": live["optim"]}, path)


def test_groups_cannot_move_under_a_scheduler_that_tells_them_apart(path):
    def make(groups):
        state = two_parameters("ab", groups)
        return state | {"sched": optim.lr_scheduler.LambdaLR(state["optim"], lambda _: 1)}

    ckptfast.save(make({"a": 0.1, "b": 0.2}), path)
    live = make({"b": 0.2, "a": 0.1})
    refusal(live, path, "sched: it keeps values for each group of 'optim'")
    ckptfast.restore(live, path, exclude="sched")
    ckptfast.save(make({"a": 0.3, "b": 0.3}), path)
    ckptfast.restore(live, path)
    assert live["sched"].base_lrs == [0.3, 0.3]
    refusal(make({"ab": 0.3}), path, "whose groups have changed")


def test_a_restore_under_inference_mode_can_be_trained_on(path):
    ckptfast.save(run(0, steps=3), path)
    resumed = run(1)
    with torch.inference_mode():
        ckptfast.restore(resumed, path)
    train(*resumed.values(), range(3, 6))
    assert_same_state(resumed, run(0, steps=6))


def test_state_that_belongs_to_no_listed_parameter_is_unexpected(path):
    state = state_of(run(0, steps=1))
    state["optim"]["state"] = {str(key): entry for key, entry in state["optim"]["state"].items()}
    ckptfast.save(state, path)
    assert "optim/state/0" in refusal(run(1), path).report.unexpected


class Delegating(optim.Optimizer):
    """Like the wrappers of Accelerate, it skips the base class's constructor."""

    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


def test_a_wrapped_optimizer_keeps_the_bits_of_its_state(path):
    saved, live = (MasterWeights([nn.Parameter(torch.zeros(3).bfloat16())]) for _ in range(2))
    saved.step()
    ckptfast.save(Delegating(saved), path)
    ckptfast.restore(Delegating(live), path)
    assert_same_state(live, saved)


@pytest.mark.parametrize("is_stepped", [False, True])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
def test_what_a_hook_keeps_in_the_state_and_a_shared_step_come_back(tmp_path, kind, is_stepped):
    def make(steps):
        model = nn.Linear(4, 4)
        optimizer = kind(model.parameters())
        for _ in range(steps):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        return {"model": model, "optim": optimizer}

    saved, targets = make(2), make(is_stepped)
    first, second = saved["optim"].state.values()
    first["norm"], first["projection"] = torch.ones(1), torch.randn(4, 2)
    second["step"] = first["step"]
    ckptfast.save(saved, tmp_path / "a")
    ckptfast.restore(targets, tmp_path / "a")
    expected = saved["optim"].state_dict()["state"]
    torch.testing.assert_close(targets["optim"].state_dict()["state"], expected, rtol=0, atol=0)
    first, second = targets["optim"].state.values()
    assert first["step"].data_ptr() == second["step"].data_ptr()
