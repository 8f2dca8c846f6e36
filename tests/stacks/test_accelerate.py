"""`training_state` with a `Checkpointer`, on one process and on gloo ranks."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
from accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
)
from torch.utils.data import DataLoader, RandomSampler

import ckptfast
from ckptfast.integrations.accelerate import training_state
from tests.support.increments import reused_and_deltas
from tests.support.ranks import Ranks, shared_ranks
from tests.support.trainers import accelerating, kill_ranks, killed, whole_weights, with_deepspeed
from tests.support.training import assert_same

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")

DATA = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
STEPS = 10


class Losses(list):
    def state_dict(self):
        return {"count": len(self)}

    def load_state_dict(self, state):
        self[:] = [None] * state["count"]


def prepared(seed=0, fsdp=False, stateful=True, deepspeed=None, width=6):
    torch.manual_seed(seed)
    accelerator = Accelerator(
        cpu=not deepspeed,
        deepspeed_plugin=deepspeed and DeepSpeedPlugin(hf_ds_config=deepspeed),
        gradient_accumulation_steps=2,
        dataloader_config=DataLoaderConfiguration(
            use_stateful_dataloader=stateful, use_seedable_sampler=stateful
        ),
        fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2) if fsdp else None,
    )
    layers = torch.nn.Linear(4, width), torch.nn.Dropout(), torch.nn.Linear(width, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(DATA, 2, sampler=RandomSampler(DATA), generator=torch.Generator())
    accelerator.register_for_checkpointing(losses := Losses())
    return accelerator, losses, *accelerator.prepare(model, optimizer, scheduler, loader)


def train(folder, kill=None, every=1, steps=STEPS, exclude=None, incremental=None, **options):
    tier = options.pop("tier", {})
    with (
        accelerating(options.get("fsdp", False)),
        killed(kill) if kill else contextlib.nullcontext(),
        warnings.catch_warnings(),
        ckptfast.Checkpointer(folder, keep_last=1, incremental=incremental, **tier) as checkpointer,
    ):
        warnings.simplefilter("ignore" if exclude else "error", ckptfast.CheckpointWarning)
        accelerator, losses, model, optimizer, scheduler, loader = prepared(**options)
        state = training_state(accelerator)
        step = checkpointer.resume(state, exclude=exclude) or 0
        while step < steps:
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := model(batch).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                losses.append(loss.item())
                step += accelerator.sync_gradients
                if accelerator.sync_gradients and step % every == 0:
                    checkpointer.save(step, state)
                if step == steps:
                    break
        return whole_weights(model), len(losses), scheduler.get_last_lr()


@pytest.mark.parametrize(("size", "fsdp"), [(1, False), (2, False), (2, True)], ids=str)
def test_a_run_killed_in_a_save_resumes_exactly(tmp_path, size, fsdp):
    unbroken = shared_ranks(size).run(train, tmp_path / "unbroken", fsdp=fsdp)
    kill_ranks(size, train, tmp_path / "run", kill="step-00000007.ckpt", fsdp=fsdp)
    assert ckptfast.inspect(tmp_path / "run").step == 6
    assert_same(shared_ranks(size).run(train, tmp_path / "run", seed=1, fsdp=fsdp), unbroken)


@pytest.mark.parametrize(("size", "fsdp"), [(1, False), (2, False), (2, True)], ids=str)
def test_an_incremental_run_resumes_exactly_and_builds_on_what_it_resumed(tmp_path, size, fsdp):
    ranks, options = shared_ranks(size), {"fsdp": fsdp, "width": 2048}
    unbroken = ranks.run(train, tmp_path / "unbroken", **options)
    options["incremental"] = "delta"
    ranks.run(train, tmp_path / "run", steps=STEPS - 1, **options)
    assert_same(ranks.run(train, tmp_path / "run", seed=1, **options), unbroken)
    assert reused_and_deltas(tmp_path / "run", STEPS)[0]


def test_a_run_with_a_local_tier_resumes_exactly_from_a_step_that_is_not_durable(
    tmp_path, memory_folder
):
    run, options = tmp_path / "run", {"fsdp": True}
    unbroken = shared_ranks(2).run(train, tmp_path / "unbroken", **options)
    options["tier"] = {"local": memory_folder, "durable_every": 100}
    kill_ranks(2, train, run, kill="step-00000007.ckpt", **options)
    assert (ckptfast.Checkpointer(run).steps(), ckptfast.inspect(memory_folder).step) == ([], 6)
    assert_same(shared_ranks(2).run(train, run, seed=1, **options), unbroken)
    assert ckptfast.inspect(run).step == STEPS


def train_with_deepspeed(folder, **options):
    zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 2}
    with accelerating(), with_deepspeed():
        return train(folder, deepspeed=config | {"gradient_accumulation_steps": 2}, **options)


def test_a_deepspeed_run_resumes_exactly(tmp_path):
    with Ranks(2) as two:  # DeepSpeed changes the processes that import it.
        unbroken = two.run(train_with_deepspeed, tmp_path / "unbroken")
        two.run(train_with_deepspeed, tmp_path / "run", steps=6)
        assert_same(two.run(train_with_deepspeed, tmp_path / "run", seed=1), unbroken)
        again = functools.partial(two.run, train_with_deepspeed, tmp_path / "reuse")
        options = {"incremental": "reuse", "tier": {"local": tmp_path / "local"}}
        again(steps=6, **options)
        assert_same(again(seed=1, **options), unbroken)
    assert "counters" in ckptfast.load(tmp_path / "run", select="models")["models"][0]


@pytest.mark.parametrize("stop", [3, 8, 9])
def test_one_process_resumes_within_an_epoch_and_at_its_end(tmp_path, stop):
    train(tmp_path / "run", steps=stop)
    assert_same(train(tmp_path / "run", seed=1, steps=18), train(tmp_path / "unbroken", steps=18))


def train_batches(path, count, seed=0, **options):
    """Resume if there is a checkpoint, and save after ``count`` batches, whatever they leave."""
    group = torch.distributed.group.WORLD if torch.distributed.is_initialized() else None
    with accelerating(options.get("fsdp", False)):
        accelerator, _, model, optimizer, scheduler, loader = prepared(seed, **options)
        state = training_state(accelerator)
        if path.exists():
            ckptfast.restore(state, path, group=group)
        for batch in itertools.islice(loader, count):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        ckptfast.save(state, path, group=group)
        return whole_weights(model)


@pytest.mark.parametrize("size", [1, 2])
def test_a_save_between_two_optimizer_steps_resumes_exactly(tmp_path, size):
    ranks = shared_ranks(size)
    unbroken = ranks.run(train_batches, tmp_path / "unbroken", 6)
    ranks.run(train_batches, tmp_path / "run", 3)
    assert_same(ranks.run(train_batches, tmp_path / "run", 3, seed=1), unbroken)


def test_a_save_between_two_optimizer_steps_is_refused_under_fsdp2(tmp_path):
    for outcome in shared_ranks(2).attempt(train_batches, tmp_path / "run", 3, fsdp=True):
        assert isinstance(outcome, ckptfast.CheckpointError)
        assert "sync_gradients" in str(outcome)


def test_the_default_loader_resumes_exactly_between_epochs(tmp_path):
    ranks, options = shared_ranks(2), {"stateful": False, "every": 4}
    unbroken = ranks.run(train, tmp_path / "unbroken", **options)
    ranks.run(train, tmp_path / "run", steps=4, **options)
    assert_same(ranks.run(train, tmp_path / "run", seed=1, **options), unbroken)


def test_a_loader_saved_between_epochs_resumes_on_another_number_of_ranks(tmp_path):
    saved = shared_ranks(2).run(train, tmp_path, stateful=False, steps=4, every=4)[0]
    with pytest.raises(ckptfast.CheckpointWarning, match="rng"):  # No error, only this warning.
        train(tmp_path, seed=1, stateful=False, steps=4)
    assert_same(train(tmp_path, seed=1, stateful=False, steps=4, exclude="rng"), saved)


def test_one_process_takes_over_from_fsdp2_without_the_positions(tmp_path):
    saved = shared_ranks(2).run(train, tmp_path, fsdp=True)[0]
    assert_same(train(tmp_path, seed=1, exclude="loaders/*/position"), saved)


def test_what_would_not_be_saved_is_refused(tmp_path):
    with accelerating():
        with pytest.raises(ValueError, match="after prepare"):
            training_state(Accelerator(cpu=True))
        accelerator = prepared()[0]
        state = training_state(accelerator)
        accelerator.prepare(torch.nn.Linear(1, 1))
        with pytest.raises(ckptfast.UnsupportedTypeError, match="Call training_state again"):
            ckptfast.save(state, tmp_path / "a.ckpt")


def test_hooks_that_would_not_be_called_are_refused():
    with accelerating():
        accelerator = prepared()[0]
        accelerator.register_save_state_pre_hook(print)
        with pytest.raises(ckptfast.UnsupportedTypeError, match="hooks"):
            training_state(accelerator)


@pytest.mark.parametrize("name", ["_custom_objects", "iteration"])
def test_an_accelerate_without_a_private_name_is_refused_by_that_name(name):
    with accelerating():
        accelerator, *_, loader = prepared()
        delattr(loader if name == "iteration" else accelerator, name)
        with pytest.raises(ckptfast.UnsupportedTypeError, match=rf"needs accelerate.*\.{name},"):
            training_state(accelerator)
