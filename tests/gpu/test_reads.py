"""Loads and restores reach a GPU through pinned memory, and need no room on it."""

import contextlib
import gc

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import ckptfast
from ckptfast.pipeline.staging import STAGING_BYTES
from ckptfast.reading import fill
from tests.gpu.streams import write_late
from tests.support.gpu import GPU, SIMULATED, gpu
from tests.support.identical import check_identical

if SIMULATED:
    from tests.support.gpu import driver as controls

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]

SHAPE = 12, 20, 50, 70  # 3.2 chunks in fp32.
SAVERS = {
    "ckptfast": ckptfast.save,
    "safetensors": safetensors.torch.save_file,
    "torch": torch.save,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
}
TARGETS = {
    "dense": lambda: torch.empty(SHAPE, device=GPU),
    "narrower": lambda: torch.empty(SHAPE, dtype=torch.float16, device=GPU),
    "wider": lambda: torch.empty(SHAPE, dtype=torch.float64, device=GPU),
    "channels_last": lambda: torch.empty(SHAPE, device=GPU, memory_format=torch.channels_last),
    "gaps": lambda: torch.empty(*SHAPE, 2, dtype=torch.bfloat16, device=GPU)[..., 0],
}
every_format = pytest.mark.parametrize("kind", SAVERS)


@pytest.fixture
def values():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def small_buffer(monkeypatch):
    """The staging buffer is then reused several times for one tensor."""
    monkeypatch.setattr(fill, "STAGING_BYTES", 1 << 20)


@contextlib.contextmanager
def pinned(by_engine=0):
    """No bulk copy in the block is pageable, and the engine moves at least so many bytes."""
    if SIMULATED:
        controls.reset_counters()
    yield
    if SIMULATED:
        count = controls.count()
        assert count.pageable_bytes == 0
        assert count.torch_pageable_bytes < 64 << 10
        assert count.to_device_bytes >= by_engine


def assert_holds(target, values):
    """It reads on another stream, which waits for nothing that a restore has left queued."""
    with gpu.stream(gpu.Stream()):
        found = target.detach().cpu()
    assert torch.equal(found, values.to(target.dtype))


@every_format
def test_a_load_is_copied_by_the_engine(kind, path, values):
    SAVERS[kind]({"w": values}, path)
    with pinned(values.nbytes):
        loaded = ckptfast.load(path, GPU)["w"]
    assert loaded.device.type == GPU
    assert_holds(loaded, values)


@every_format
def test_casts_and_strided_targets_are_copied_by_the_engine(kind, path, values, small_buffer):
    SAVERS[kind]({name: values + n for n, name in enumerate([*TARGETS, "host"])}, path)
    with gpu.stream(gpu.Stream()):
        targets = {name: make() for name, make in TARGETS.items()}
        targets["host"] = torch.empty(SHAPE, dtype=torch.float64)
        for target in targets.values():
            write_late(target, torch.ones(SHAPE))
        with pinned(len(TARGETS) * values.nbytes):
            ckptfast.restore(targets, path)
    for n, target in enumerate(targets.values()):
        assert_holds(target, values + n)


@every_format
@pytest.mark.parametrize("offsets", [(5, 0, 0, 0), (0, 7, 0, 31)])
def test_a_shard_is_copied_by_the_engine(kind, offsets, path, values):
    SAVERS[kind]({"w": values}, path)
    wanted = values[tuple(slice(start, None) for start in offsets)]
    local = torch.empty(wanted.shape, device=GPU)
    with pinned(wanted.nbytes):
        ckptfast.restore({"w": ckptfast.Sharded(local, SHAPE, offsets)}, path)
    assert_holds(local, wanted)


def test_views_that_python_reads_pass_through_pinned_memory(path, values):
    saved = {"gaps": values[..., ::2], "conjugated": torch.complex(values, -values).conj()}
    torch.save(saved, path)
    with pinned():
        loaded = ckptfast.load(path, GPU)
    for name, tensor in saved.items():
        assert_holds(loaded[name], tensor)


class Doubling(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.w = nn.Parameter(weight)

    def _load_from_state_dict(self, state, prefix, *rest):
        super()._load_from_state_dict({prefix + "w": state[prefix + "w"] * 2}, prefix, *rest)


@every_format
def test_loading_code_gets_tensors_that_the_engine_has_copied(kind, path, values):
    SAVERS[kind]({"w": values}, path)
    module = Doubling(TARGETS["channels_last"]())
    with pinned(values.nbytes):
        ckptfast.restore(module, path)
    assert torch.equal(module.w.cpu(), values * 2)


@every_format
def test_a_cast_that_overflows_raises(kind, path, values):
    values[0, 0, 0, 0], values[-1, -1, -1, -1] = torch.inf, 1e6
    SAVERS[kind]({"w": values}, path)
    with pytest.raises(ckptfast.StateMismatchError, match=r"'w' holds 1e\+06.*float16"):
        ckptfast.restore({"w": TARGETS["narrower"]()}, path)


def test_a_follower_does_not_take_the_staging_buffer_for_its_target(tmp_path, values, small_buffer):
    target = TARGETS["narrower"]()
    follower = ckptfast.Follower(tmp_path, {"w": target})
    with ckptfast.Checkpointer(tmp_path) as run:
        for step in range(3):
            values[step] += 1
            run.save(step, {"w": values}, blocking=True)
            with pinned() if step else contextlib.nullcontext():  # The kernel's self-test is first.
                follower.update()
            assert_holds(target, values)


def test_the_staging_buffer_is_all_that_a_cast_takes_on_the_gpu(driver, path):
    values = torch.arange(9 << 20, dtype=torch.float32)
    ckptfast.save(values, path)
    target = torch.empty(len(values), dtype=torch.float64, device=GPU)
    gc.collect()  # Or the tensors of earlier tests could be freed during the read.
    driver.memory.peak = before = driver.memory.allocated
    ckptfast.restore(target, path)
    assert STAGING_BYTES <= driver.memory.peak - before < STAGING_BYTES + (1 << 20)
    assert driver.memory.allocated == before
    assert_holds(target, values)


@pytest.mark.parametrize("room", [200_000, STAGING_BYTES + 200_000])
def test_a_full_gpu_is_restored_and_still_refuses_an_overflow(driver, room, path, values):
    values[0, 0, 0, 0] = torch.inf  # To look past it for an overflow takes a copy.
    ckptfast.save(dict.fromkeys(TARGETS, values), path)
    ckptfast.save(values * 1e6, large := path.with_name("large"))
    targets = {name: make() for name, make in TARGETS.items()}
    driver.memory.capacity = driver.memory.allocated + room
    with pinned():
        ckptfast.restore(targets, path)
    for target in targets.values():
        assert_holds(target, values)
    with pytest.raises(ckptfast.StateMismatchError, match="too large for float16"):
        ckptfast.restore(targets["narrower"], large)


@pytest.mark.parametrize("kind", ["tied", "experts"])
def test_pretrained_folders_are_read_and_written_through_pinned_memory(kind, tmp_path):
    pytest.importorskip("transformers")
    from ckptfast.integrations.transformers import load_pretrained, save_pretrained
    from tests.support.pretrained import tiny

    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512}
    sizes |= {"num_hidden_layers": 1, "num_key_value_heads": 2}
    sizes |= {"num_experts": 2, "moe_intermediate_size": 128} if kind == "experts" else {}
    source = tiny(kind, **sizes).bfloat16()
    source.save_pretrained(tmp_path / "theirs")
    model = tiny(kind, seed=1, **sizes).to(GPU)
    model.tie_weights()
    with pinned(sum(parameter.nbytes for parameter in source.parameters())):
        load_pretrained(model, tmp_path / "theirs")
        save_pretrained(model, tmp_path / "ours", torch.bfloat16)
    check_identical(ckptfast.load(tmp_path / "ours"), ckptfast.load(tmp_path / "theirs"))


def test_conversions_that_the_host_computes_pass_through_pinned_memory(tmp_path):
    conversions = pytest.importorskip("transformers.core_model_loading")
    from ckptfast.integrations.transformers import save_pretrained
    from tests.support.pretrained import tiny

    model = tiny("tied", hidden_size=256, num_hidden_layers=1)
    weave = [conversions.Interleave(0)]
    model._weight_conversions = [
        conversions.WeightConverter("woven.weight", "q_proj.weight", weave)
    ]
    model.save_pretrained(tmp_path / "theirs")
    model.to(GPU).tie_weights()
    with pinned():
        save_pretrained(model, tmp_path / "ours")
    check_identical(ckptfast.load(tmp_path / "ours"), ckptfast.load(tmp_path / "theirs"))
