"""DeepSpeed engines on gloo ranks. The right values come from DeepSpeed's own accessors."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist

import ckptfast
from ckptfast.pipeline.table import Part
from ckptfast.training.overlap import deferrable
from ckptfast.tree.flatten import flatten
from tests.support.engines import library
from tests.support.partitioned import (
    MANY_WORDS,
    Awkward,
    assert_increments_are_exact,
    assert_same_files,
    batch,
    die_while_saving,
    in_order,
    restore,
    save,
    two_groups,
)
from tests.support.ranks import Died, Ranks
from tests.support.values import assert_same

BEFORE, AFTER = 7, 4
BF16 = {"bf16": {"enabled": True}}
FP16 = {
    "fp16": {"enabled": True, "initial_scale_power": 15, "hysteresis": 1, "loss_scale_window": 2}
}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CASES = {
    "0": ({"stage": 0}, {}),
    "1": ({"stage": 1}, {"gradient_accumulation_steps": 2}),
    "1 fp32 gradients": ({"stage": 1}, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}),
    "2 bf16": ({"stage": 2, **OFFLOAD}, BF16),
    "2 fp16": ({"stage": 2, "parameter_alignment": True, "round_robin_gradients": True}, FP16),
    "3": ({"stage": 3, "stage3_param_persistence_threshold": 10, "sub_group_size": 30}, {}),
    "3 bf16": ({"stage": 3, "offload_param": {"device": "cpu"}, **OFFLOAD}, BF16),
    "3 fp16": ({"stage": 3, "stage3_param_persistence_threshold": 0}, FP16),
}


def build(case, seed, *, trains=True, words=11, **changes):
    zero, rest = CASES[case]
    model = Awkward(seed, words=words)
    optimizer = torch.optim.AdamW(two_groups(model), 0.01) if trains else None
    zero = {**zero, "memory_efficient_linear": False}  # It would change all models in the process.
    buckets = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {**dict.fromkeys(buckets, 1000), **zero, **changes},
        "zero_force_ds_cpu_optimizer": False,
        **rest,
    }
    return library().initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=optimizer and torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12),
        config=config,
    )[0]


def train(engine, steps):
    losses = []
    for _ in range(steps):
        for micro in range(engine.gradient_accumulation_steps()):
            loss = engine(batch(2 * engine.global_steps + micro))
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    if engine.zero_optimization_stage() in (1, 2):  # Or its accessors know only the first group.
        engine.optimizer._relink_hp_params_optimizer_state()
    return losses


def gathered(engine):
    """The masters and moments in their own shapes, and the weights that the model computes with."""
    tools, found = library().utils, {}
    for name, parameter in engine.module.named_parameters():
        with library().zero.GatheredParameters(parameter):
            entry = found[name] = {"weight": parameter.detach().clone()}
        if parameter.requires_grad and engine.zero_optimization():
            entry["master"] = tools.safe_get_full_fp32_param(parameter).detach().clone()
            for moment in "exp_avg", "exp_avg_sq":
                entry[moment] = tools.safe_get_full_optimizer_state(parameter, moment).clone()
    scale = getattr(engine.optimizer, "loss_scale", None)
    return found, scale, engine.skipped_steps, engine.get_lr(), engine.module.note


def run_until_killed(run):
    """Returns through a file, since a rank dies."""
    engines = {case: build(case, 0) for case in CASES}
    checkpointer = ckptfast.Checkpointer(run / "run", timeout=10, overlap=True)
    for engine in engines.values():
        train(engine, BEFORE)
    checkpointer.save(BEFORE, engines)  # Training goes on while it is written.
    unbroken = {
        case: (gathered(engine), train(engine, AFTER), gathered(engine))
        for case, engine in engines.items()
    }
    torch.save(unbroken, run / f"{dist.get_rank()}.pt")
    checkpointer.wait()
    die_while_saving(checkpointer, BEFORE + AFTER, engines)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    with Ranks(2) as ranks:
        ranks.start(run_until_killed, folder)
        (outcome,) = ranks.collect([1], timeout=280)
        if not isinstance(outcome, Died):
            raise outcome
    return folder


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def three():
    with Ranks(3) as ranks:
        yield ranks


def unbroken(run, case, rank=0):
    return torch.load(run / f"{rank}.pt")[case]


def resume(run, case):
    engine = build(case, 1)
    saved, losses, end = unbroken(run, case, dist.get_rank())
    for _ in "into a new engine", "back in time":
        with ckptfast.Checkpointer(run / "run") as checkpointer, warnings.catch_warnings():
            warnings.simplefilter("error", ckptfast.CheckpointWarning)
            assert checkpointer.resume({case: engine}, select=case) == BEFORE
        assert_same(gathered(engine), saved)
        assert train(engine, AFTER) == losses
        assert_same(gathered(engine), end)


@pytest.mark.parametrize("case", CASES)
def test_a_run_killed_in_a_save_resumes_bit_for_bit(run, two, case):
    two.run(resume, run, case)


@pytest.mark.parametrize("case", ["1", "2 bf16", "3", "3 bf16"])
def test_incremental_saves_are_exact(two, tmp_path, case):
    large = functools.partial(build, case, words=MANY_WORDS)
    two.run(assert_increments_are_exact, tmp_path, large, train)


def test_the_loss_scale_moved_before_and_after_the_save(run):
    (_, scale, skipped, *_), _, (_, _, later, *_) = unbroken(run, "3 fp16")
    assert 0 < skipped < BEFORE
    assert scale < 2**15
    assert later > skipped  # The scale grew until it overflowed again.


@pytest.mark.parametrize("case", list(CASES)[1:])
def test_one_plain_process_loads_fp32_weights_in_their_own_shapes(run, case):
    loaded, model = ckptfast.load(run / "run")[case], Awkward(1)
    model.load_state_dict(loaded["module"])
    optimizer = torch.optim.AdamW(two_groups(model))
    targets = {case: {"module": model, "optimizer": optimizer}}
    ckptfast.restore(targets, run / "run", select=[(case, "module"), (case, "optimizer")])
    for name, expected in unbroken(run, case)[0][0].items():
        assert_same(loaded["module"][name], expected.get("master", expected["weight"]))
        if "master" in expected:
            assert loaded["module"][name].dtype == torch.float32
            assert_same(optimizer.state[model.get_parameter(name)]["exp_avg"], expected["exp_avg"])
    assert len({state["step"].data_ptr() for state in optimizer.state.values()}) == 4


def reshard(run, case, into, path):
    engine = build(into, 1)
    restore({case: engine}, run / "run")
    found, expected = gathered(engine), unbroken(run, case)[0]
    assert_same(found, expected)
    save({case: engine}, path)
    assert all(map(torch.isfinite, torch.tensor(train(engine, 1))))


@pytest.mark.parametrize(
    ("case", "into"),
    [*((case, case) for case in CASES), ("2 fp16", "3 fp16"), ("3 bf16", "2 bf16")],
)
def test_it_restores_on_three_ranks_and_in_another_stage(run, three, tmp_path, case, into):
    three.run(reshard, run, case, into, tmp_path / "again")
    loaded = (ckptfast.load(path)[case] for path in (tmp_path / "again", run / "run"))
    assert_same(*map(in_order, loaded))


def save_without_talking(case, path):
    engine = build(case, 0)
    train(engine, 1)
    with torch.profiler.profile() as profile:
        save(engine, path)
    assert not [event.name for event in profile.events() if "gloo" in event.name]
    with torch.profiler.profile() as profile:
        train(engine, 1)
    assert [event.name for event in profile.events() if "gloo" in event.name]


@pytest.mark.parametrize("case", ["2 bf16", "3"])
def test_a_save_runs_no_collective(two, tmp_path, case):
    two.run(save_without_talking, case, tmp_path / "ckpt")


def deferred_keys(case):
    engine = build(case, 0)
    train(engine, 1)
    flat, defers = flatten(engine), deferrable({"engine": engine})
    return {
        entry.path[-1]
        for entry, tensor in zip(flat.entries, flat.tensors, strict=True)
        if defers and defers(Part(getattr(tensor, "local", tensor), 0, 0, entry.kind))
    }


@pytest.mark.parametrize("case", ["2 bf16", "3"])
def test_with_overlap_only_what_a_step_changes_is_copied_later(two, case):
    trained = {"gain", "embed.weight", "conv.weight", "conv.bias", "exp_avg", "exp_avg_sq"}
    assert two.run(deferred_keys, case) == [trained, trained]


def restore_from_another_key(path):
    with pytest.raises(ckptfast.StateMismatchError, match="engine"):
        restore({"engine": build("3", 0)}, path)


def test_an_engine_that_was_not_saved_is_reported(two, tmp_path):
    ckptfast.save({"model": Awkward(0)}, tmp_path / "ckpt")
    two.run(restore_from_another_key, tmp_path / "ckpt")


def start_from_weights(case, folder):
    reference = build(case, 0)
    losses = train(reference, 2)
    for name in "plain", "prefixed":
        engine = build(case, 1)
        restore({"model": engine}, folder / name)
        assert train(engine, 2) == losses


@pytest.mark.parametrize("case", ["0", "1", "3"])
def test_an_engine_takes_the_weights_of_a_plain_model_and_keeps_them(two, tmp_path, case):
    ckptfast.save({"model": Awkward(0)}, tmp_path / "plain")
    ckptfast.save({"model": torch.nn.ModuleDict({"module": Awkward(0)})}, tmp_path / "prefixed")
    two.run(start_from_weights, case, tmp_path)


def save_early_and_in_part(case, folder):
    first, second = build(case, 0), build(case, 1)
    save(first, folder / "new")
    train(second, 1)
    restore(second, folder / "new")
    assert train(second, 2) == train(first, 2)
    save({"engine": first}, folder / "part", exclude="engine/optimizer")
    save({"engine": second}, folder / "whole")
    restore({"engine": second}, folder / "part")
    save({"engine": second}, folder / "after")
    assert_same_files(folder / "after", folder / "whole")


@pytest.mark.parametrize("case", ["2 bf16", "3"])
def test_a_save_before_the_first_step_and_a_partial_save_restore(two, tmp_path, case):
    two.run(save_early_and_in_part, case, tmp_path)


def restore_for_inference(path):
    first, second = build("3", 0, trains=False), build("3", 1, trains=False)
    save(first, path)
    with torch.no_grad():
        assert second(batch(0)) != first(batch(0))
        restore(second, path)
        assert second(batch(0)) == first(batch(0))


def test_an_engine_without_an_optimizer_restores(two, tmp_path):
    two.run(restore_for_inference, tmp_path / "ckpt")
    assert_same(
        *map(in_order, (ckptfast.load(tmp_path / "ckpt")["module"], Awkward(0).state_dict()))
    )


def use_parts_alone(case, folder):
    engine = build(case, 0)
    train(engine, 1)
    refused = functools.partial(pytest.raises, ckptfast.UnsupportedTypeError, match="'x'.*engine")
    for part in engine.optimizer, engine.basic_optimizer:
        with refused():
            save({"x": part}, folder / "part")
    if engine.zero_optimization_stage() == 3:
        with refused():
            save({"x": engine.module}, folder / "part")
    with library().zero.GatheredParameters(list(engine.module.parameters())):
        save({"x": engine.module}, folder / "weights")
    with refused():
        restore({"x": engine.module}, folder / "weights")
    restore({"x": engine}, folder / "weights")


@pytest.mark.parametrize("case", ["1 fp32 gradients", "2 bf16", "3"])
def test_a_partitioned_part_without_its_engine_is_refused(two, tmp_path, case):
    two.run(use_parts_alone, case, tmp_path)


def save_without_a_private_name(path):
    engine = build("1", 0)
    del engine.optimizer.round_robin_bit16_offsets
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"bit16_offsets.*Upgrade"):
        save(engine, path)


def test_a_private_name_that_deepspeed_has_dropped_is_named(two, tmp_path):
    two.run(save_without_a_private_name, tmp_path / "ckpt")


def restore_under_masters(path):
    for config in BF16, FP16:
        model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).half()
        engine = library().initialize(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters()),
            config={"train_micro_batch_size_per_gpu": 2, **config},
        )[0]
        with pytest.raises(ckptfast.UnsupportedTypeError, match=r"before deepspeed\.initialize"):
            restore(engine.module, path)
        restore(other, path)


def test_the_module_of_a_16_bit_engine_without_zero_is_refused(two, tmp_path):
    ckptfast.save(torch.nn.Linear(2, 2), tmp_path / "ckpt")
    two.run(restore_under_masters, tmp_path / "ckpt")


def save_unsupported(path):
    deepspeed = library()
    config = {"train_micro_batch_size_per_gpu": 2}
    layers = [torch.nn.Linear(2, 2) for _ in range(2)]
    moe = deepspeed.moe.layer.MoE(2, torch.nn.Linear(2, 2), num_experts=2)
    half = torch.nn.Linear(2, 2)
    engines = {
        "zero_hpz_partition_size": build("3", 0, zero_hpz_partition_size=2),
        "FP16_.*Optimizer": deepspeed.initialize(
            model=half, optimizer=torch.optim.AdamW(half.parameters()), config={**config, **FP16}
        )[0],
        "MoE": deepspeed.initialize(model=moe, config=config)[0],
        "NVMe": build("2 bf16", 0),
    }
    engines["NVMe"].zero_offload_optimizer().device = "nvme"  # A real one needs libaio.
    stages = deepspeed.PipelineModule(layers, num_stages=2)
    engines["pipeline"] = deepspeed.initialize(
        model=stages, optimizer=torch.optim.AdamW(stages.parameters()), config=config
    )[0]
    for name, engine in engines.items():
        with pytest.raises(ckptfast.UnsupportedTypeError, match=f"'x'.*{name}"):
            save({"x": engine}, path)


def save_between_steps(case, by_hand, path):
    engine = build(case, 0)
    refused = functools.partial(pytest.raises, ckptfast.UnsupportedTypeError, match="accumulated")
    save(engine, path)
    for micro in range(steps := 2 if by_hand else engine.gradient_accumulation_steps()):
        if by_hand:
            engine.set_gradient_accumulation_boundary(micro == steps - 1)
        engine.backward(engine(batch(micro)))
        for call in save, restore:
            with refused():
                call(engine, path)
        engine.step()
        if micro < steps - 1:
            with refused():
                save(engine, path)
            save(engine, path.with_name("weights"), select="module")
    save(engine, path)


@pytest.mark.parametrize(
    ("case", "by_hand"),
    [("1", False), *((case, True) for case in ("0", "1 fp32 gradients", "2 fp16", "3 bf16"))],
)
def test_an_engine_is_refused_between_optimizer_steps(two, tmp_path, case, by_hand):
    two.run(save_between_steps, case, by_hand, tmp_path / "ckpt")


def test_what_is_not_supported_is_refused_by_name(two, tmp_path):
    """Last, since a pipeline changes DeepSpeed's groups for good."""
    two.run(save_unsupported, tmp_path / "ckpt")
    assert not (tmp_path / "ckpt").exists()
