"""What a save leaves out must be in the targets already, or the resume raises."""

import ast
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptfast
from ckptfast import Checkpointer, StateMismatchError
from ckptfast.markers import Sharded
from ckptfast.restoring import assumed
from ckptfast.tree import checksums
from tests.support import parallel
from tests.support.counting import lines_run
from tests.support.ranks import shared_ranks
from tests.support.run_folders import hearing
from tests.support.training import path_of

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")
ADAPTERS = ["model/lora*", "optim"]


def make(seed=0, width=8):
    torch.manual_seed(seed)
    base = nn.Linear(width, width).requires_grad_(False)
    model = nn.ModuleDict({"base": base, "lora": nn.Linear(width, 2)})
    return {"model": model, "optim": torch.optim.AdamW(model.lora.parameters())}


def train(state):
    model = state["model"]
    model.lora(model.base(torch.ones(model.base.in_features))).sum().backward()
    state["optim"].step()
    return state


def test_adapters_resume_on_their_own_base_and_on_no_other(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, saved := train(make()), select=ADAPTERS)
        assert ckpt.resume(live := make()) == 1
        assert torch.equal(live["model"].lora.bias, saved["model"].lora.bias)

        other = make()
        other["model"].base.weight[3, 5] += 1e-6
        for attempt in ckpt.resume, lambda state: ckptfast.restore(state, tmp_path):
            with pytest.raises(StateMismatchError, match=r"base\.weight: .*frozen") as caught:
                attempt(other)
            assert not caught.value.report.changed
        assert ckpt.resume(other, exclude="model/base.*") == 1


@pytest.mark.parametrize("select", [None, "model", "model/lora*"])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_adapters_alone_are_restored_onto_another_base_only_on_purpose(tmp_path, select, is_frozen):
    def target(seed):
        return {"model": make(seed)["model"].requires_grad_(not is_frozen)}

    ckptfast.save(saved := train(make()), path := tmp_path / "a.ckpt", select=ADAPTERS)
    with pytest.raises(StateMismatchError, match=r"base\.weight: .*frozen") as caught:
        ckptfast.restore(target(1), path, select=select)
    assert not caught.value.report.changed
    for seed, options in (0, {}), (1, {"exclude": "model/base.*"}), (1, {"strict": False}):
        report = ckptfast.restore(live := target(seed), path, select=select, **options)
        assert torch.equal(live["model"].lora.bias, saved["model"].lora.bias)
    assert "differ" in report.skipped["model/base.weight"]


def test_a_base_is_compared_only_where_adapters_land_on_it(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, train(make()) | {"epoch": 3}, select=[*ADAPTERS, "epoch"])
        with pytest.raises(StateMismatchError, match=r"base\.weight: .*frozen"):
            ckpt.resume(make(1), select=ADAPTERS)
        assert ckpt.resume(make(), select=ADAPTERS) == 1
    ckptfast.restore(live := make(1) | {"epoch": 0}, tmp_path, select="epoch")
    assert live["epoch"] == 3
    ckptfast.restore({"net": make()["model"]}, tmp_path, rename={"model": "net"})
    with pytest.raises(StateMismatchError, match=r"net/base\.weight: .*frozen"):
        ckptfast.restore({"net": make(1)["model"]}, tmp_path, rename={"model": "net"})
    (model := make()["model"]).base.weight.untyped_storage().resize_(0)  # As offloading does.
    ckptfast.restore({"model": model}, tmp_path, select="model/lora*")


def test_a_follower_compares_each_base_of_a_run_once(tmp_path, monkeypatch):
    def save(step, state):
        with Checkpointer(tmp_path) as ckpt:
            ckpt.save(step, train(state), select=ADAPTERS)

    save(1, state := make())
    wrong = ckptfast.Follower(tmp_path, {"model": make(1)["model"]})
    for call in wrong.fetch, wrong.update, wrong.update:
        with pytest.raises(StateMismatchError, match=r"base\.weight: .*frozen"):
            call()
    assert ckptfast.Follower(tmp_path, {"model": make(1)["model"]}, strict=False).update()
    follower = ckptfast.Follower(tmp_path, {"model": make()["model"]})
    assert follower.update().step == 1
    save(2, state)
    with monkeypatch.context() as patch:
        patch.setattr("ckptfast.restoring.assumed.checksum", None)
        assert follower.update().step == 2
    save(3, make(1))
    with pytest.raises(StateMismatchError, match=r"base\.weight: .*frozen"):
        follower.update()


def test_a_base_is_summed_once_unless_it_changes(tmp_path, monkeypatch):
    state, calls, real = make(), [], checksums.checksum
    monkeypatch.setattr(checksums, "checksum", lambda t: calls.append(t) or real(t))
    with Checkpointer(tmp_path) as ckpt:
        for step in range(3):
            ckpt.save(step, train(state), select=ADAPTERS)
        assert len(calls) == 2
        state["model"].base.weight.data[3, 5] += 1  # The version counter does not show it.
        ckpt.save(3, state, select=ADAPTERS)
        with pytest.raises(StateMismatchError, match=r"base\.weight"):
            ckpt.resume(make())
        assert ckpt.resume(make(), step=2) == 2


@pytest.mark.parametrize("key", ["optim", "sched", "rng", "epoch", "model/lora.bias"])
def test_resume_passes_over_a_save_that_lacks_what_training_changed(tmp_path, key):
    def full():
        state = make()
        sched = torch.optim.lr_scheduler.StepLR(state["optim"], 1)
        return {**state, "sched": sched, "rng": ckptfast.RNGState(), "epoch": 0}

    names = ["optim", "sched", "rng", "epoch", "model/lora.bias", "model/lora.weight"]
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state := train(full()))
        for step in 2, 3:
            ckpt.save(step, {**state, "epoch": 1}, select=[n for n in names if n != key])
        with pytest.warns(ckptfast.CheckpointWarning, match=f"from step 1, since .*lacks {key},"):
            assert ckpt.resume(full()) == 1
        with pytest.raises(StateMismatchError, match="not enough"):
            ckpt.resume(full(), step=2)
        assert ckpt.resume(full(), exclude=key) == 3


@pytest.mark.parametrize("incremental", [None, "reuse"])
def test_a_damaged_base_is_no_error_for_a_model_that_has_it(tmp_path, incremental):
    with Checkpointer(tmp_path, incremental=incremental, compression="none") as ckpt:
        ckpt.save(1, saved := train(make(width=1024)))
    files = [path_of(tmp_path, 1), *path_of(tmp_path, 1).glob("*.shard")]
    with open(files[-1], "r+b") as file:
        file.seek(3 << 20)
        file.write(b"damage")
    with pytest.raises(ckptfast.CorruptCheckpointError):
        Checkpointer(tmp_path).resume(make(1, width=1024))
    with Checkpointer(tmp_path, incremental=incremental) as ckpt:
        live = make(width=1024)
        assert ckpt.resume(live) == 1
        torch.testing.assert_close(
            live["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0
        )
        with hearing():  # An incremental save says that it has stored the base afresh.
            ckpt.save(2, train(live), blocking=True)
    assert ckptfast.verify(tmp_path, step=2).ok


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex64])
def test_the_checksums_of_shards_add_up_and_notice_any_change(dtype):
    whole = (torch.randn(6, 5, 4) > 0) if dtype == torch.bool else torch.randn(6, 5, 4, dtype=dtype)
    expected = checksums.checksum(whole)
    parts = [
        Sharded(whole[:, :2], whole.shape, (0, 0, 0)),
        Sharded(whole[:, 2:], whole.shape, (0, 2, 0)),
    ]
    assert checksums.combined(map(checksums.checksum, parts * 2)) == (120, expected.value)
    assert checksums.checksum(whole.transpose(0, 2).contiguous().transpose(0, 2)) == expected
    for changed in ~whole if dtype == torch.bool else -whole, whole.flip(0), whole.roll(1, 2):
        assert checksums.checksum(changed) != expected


def test_the_checksum_is_the_one_that_the_format_specifies():
    def factor(dim, index):
        x = index + 1 + (dim << 56)
        for _ in range(3):
            x = x * 0x9E3779B97F4A7C15 % 2**64
            x ^= x >> 32
        return x | 1

    rows = [[1, -2, 3], [4, 5, -6]]
    terms = (
        v * factor(0, i) * factor(1, j) for i, row in enumerate(rows) for j, v in enumerate(row)
    )
    found = checksums.checksum(torch.tensor(rows, dtype=torch.int16))
    assert str(found) == f"int16[2, 3]:0:6:{sum(terms) % 2**64:016x}"


def sharded_state(strategy, seed=0):
    torch.manual_seed(seed)
    model = parallel.Net()
    model.up.requires_grad_(False)
    model.register_buffer("count", torch.zeros(1), persistent=False)
    model = parallel.parallelise(model, strategy)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return {"model": model, "optim": torch.optim.AdamW(trained, 0.01, foreach=False)}


def accumulate(state, seed):
    batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(seed))
    state["model"](batch).square().mean().backward()


def save_between_steps(folder, strategy):
    state = sharded_state(strategy)
    parallel.train(state, 1)
    getattr(state["model"], "module", state["model"]).count += 1
    accumulate(state, 7)
    with Checkpointer(folder) as ckpt:
        ckpt.save(1, state, exclude="model/up.*")
    parallel.train(state, 1, 1)
    return parallel.whole(state["model"])


def resume_and_step(folder, strategy):
    with pytest.raises(StateMismatchError, match=r"up\.weight: .*frozen"):
        Checkpointer(folder).resume(sharded_state(strategy, 1))
    Checkpointer(folder).resume(state := sharded_state(strategy))
    assert getattr(state["model"], "module", state["model"]).count == 1
    parallel.train(state, 1, 1)
    return parallel.whole(state["model"])


@pytest.mark.skipif(torch.__version__ < "2.9", reason="FSDP2 on gloo sums, and does not average")
@pytest.mark.parametrize(("before", "after"), [("fsdp", "fsdp"), ("fsdp", "ddp"), ("ddp", "fsdp")])
def test_a_base_and_gradients_are_recognised_however_they_are_cut(tmp_path, before, after):
    run = tmp_path / "run"
    expected = shared_ranks(2).run(save_between_steps, run, before)[0]
    for size in 2, 4:
        found = shared_ranks(size).run(resume_and_step, run, after)[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(resume_and_step(run, "plain"), expected, rtol=0, atol=0)
    ckptfast.convert(run, path_of(tmp_path, 1))
    with pytest.raises(StateMismatchError, match=r"up\.weight"):
        ckptfast.restore(sharded_state("plain", 1), path_of(tmp_path, 1))
    ckptfast.restore(sharded_state("plain"), path_of(tmp_path, 1))


def resume_unreduced(folder, strategy):
    def start():
        state = sharded_state(strategy)
        if strategy == "fsdp":
            state["model"].set_requires_gradient_sync(False)
        else:
            state["model"].require_backward_grad_sync = False
        return state

    accumulate(state := start(), dist.get_rank())
    with Checkpointer(folder) as ckpt:
        if strategy == "fsdp":
            state["model"].set_requires_gradient_sync(True)  # As at the end of a no_sync().
            with pytest.raises(ckptfast.UnsupportedTypeError, match="has not reduced"):
                ckpt.save(1, state)
            return
        ckpt.save(1, state)
        ckpt.resume(live := start())
    assert torch.equal(*(each["model"].module.head.bias.grad for each in (live, state)))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_unreduced_gradients_go_back_to_their_rank_or_are_refused(tmp_path, strategy):
    shared_ranks(2).run(resume_unreduced, tmp_path, strategy)
    if strategy == "ddp":
        with pytest.raises(StateMismatchError, match="optim/gradients: saved per rank"):
            Checkpointer(tmp_path).resume(sharded_state("plain"))
        assert Checkpointer(tmp_path).resume(sharded_state("plain"), exclude="optim/gradients") == 1


def test_the_work_to_compare_constant_buffers_is_linear_in_the_layers(tmp_path):
    def work(layers):
        model = nn.ModuleList(nn.Linear(2, 2) for _ in range(layers))
        for layer in model:
            layer.register_buffer("table", torch.arange(17_000.0), persistent=False)
        state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
        with Checkpointer(tmp_path / str(layers)) as ckpt:
            ckpt.resume(state)
            ckpt.save(1, state, blocking=True)
            return lines_run(lambda: ckpt.resume(state))

    work(1)  # For the imports.
    assert work(160) < 4.2 * work(40)


@pytest.mark.parametrize("unchanged", [0, 6])
def test_tensors_outside_modules_are_all_compared_only_if_some_are_unchanged(
    tmp_path, monkeypatch, unchanged
):
    saved = {str(n): torch.full((1 << 18,), n + 1.0) for n in range(12)}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, saved)
    live = {key: tensor * (int(key) < unchanged) for key, tensor in saved.items()}
    hashed, real = set(), assumed.hash_parts

    def hash_parts(parts, *rest):
        hashed.update(part[0].data_ptr() for part in parts)
        return real(parts, *rest)

    monkeypatch.setattr(assumed, "hash_parts", hash_parts)
    Checkpointer(tmp_path).resume(live)
    torch.testing.assert_close(live, saved, rtol=0, atol=0)
    assert len(hashed) == (12 if unchanged else 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("call", ["resume", "restore", "follow"])
def test_the_remedy_for_another_base_works_at_the_first_try(tmp_path, call, dtype):
    def build(seed, dtype):
        torch.manual_seed(seed)
        body, top = (nn.Sequential(*(nn.Linear(2, 2) for _ in range(n))) for n in (12, 2))
        model = nn.ModuleDict({"body[a]": body, "top": top}).requires_grad_(False).to(dtype)
        trained = top[1].float().requires_grad_().parameters()
        return {"model": model, "optim": torch.optim.AdamW(trained)}

    def attempt(**options):
        if call == "resume":
            Checkpointer(tmp_path).resume(live, **options)
        elif call == "restore":
            ckptfast.restore({"model": live["model"]}, tmp_path, **options)
        else:
            ckptfast.Follower(tmp_path, {"model": live["model"]}, **options).update()

    saved, live = build(0, torch.float32), build(1, dtype)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, saved, select=["model/top.1.*", "optim"])
    with pytest.raises(StateMismatchError, match="left it out as frozen") as caught:
        attempt()
    name, value = re.search(r"purpose, pass (\w+)=(.*)\.", str(caught.value)).groups()
    assert len(value) < 150
    attempt(**{name: ast.literal_eval(value)})
    assert torch.equal(live["model"].top[1].weight, saved["model"].top[1].weight)
