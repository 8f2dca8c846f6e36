import copy
import functools
import shutil
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckptfast
from ckptfast import Checkpointer, CheckpointWarning, CorruptCheckpointError, Sharded
from ckptfast.pipeline import arena
from ckptfast.saving.incremental import base_index
from ckptfast.saving.incremental.increment import Increment
from tests.support.increments import (
    CHUNK,
    assert_all_load,
    copy_of,
    disk_usage,
    links,
    nudge,
    shards_in,
    weights,
)
from tests.support.ranks import shared_ranks
from tests.support.training import damage_tensor, make_state, path_of, train_step, values

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")
SMALL = 16 << 10  # More than the manifests of these states take.


@pytest.fixture(params=[True, False], ids=["links", "no links"])
def linked(request):
    with links(request.param):
        yield request.param


def previous_values(ckpt):
    """Return the chunks that ``ckpt`` keeps in memory to compute the next deltas from."""
    return list(ckpt._incremental.previous._copies.values())


def adapter_state():
    return {"frozen": weights(3 * CHUNK + 100, 0), "adapter": weights(8192, 1), "n": 0}


def save_steps(ckpt, state, steps, change, **options):
    """Returns the states that were saved, and the results, both by step."""
    saved, results = {}, {}
    for step in steps:
        change(state, step)
        saved[step] = copy_of(state)
        ckpt.save(step, state, **options)
        results[step] = ckpt.wait()
    return saved, results


def train_adapter(state, step):
    state["adapter"].copy_(weights(8192, 100 + step))
    state["n"] = step


def train_a_little(state, step):
    nudge(state["w"], step)


@pytest.mark.parametrize("blocking", [False, True])
def test_a_few_constant_bytes_keep_no_earlier_file_in_full_training(tmp_path, linked, blocking):
    def train(state, step):
        state["w"].copy_(weights(2 * CHUNK, min(step, 5)))

    state = {"w": weights(2 * CHUNK, 0), "mask": torch.ones(100)}
    with Checkpointer(tmp_path, incremental="reuse") as ckpt:
        saved, results = save_steps(ckpt, state, range(9), train, blocking=blocking)
    assert assert_all_load(tmp_path, saved) == list(range(9))
    assert all(results[step].stored_bytes == results[step].written_bytes for step in range(2, 6))
    assert all(results[step].written_bytes < SMALL for step in range(6, 9))


@pytest.mark.parametrize("mode", ["reuse", "delta"])
@pytest.mark.parametrize("blocking", [False, True])
def test_unchanged_chunks_are_stored_once_and_outlive_their_step(tmp_path, linked, mode, blocking):
    with Checkpointer(tmp_path, incremental=mode, keep_last=2) as ckpt:
        saved, results = save_steps(
            ckpt, adapter_state(), range(5), train_adapter, blocking=blocking
        )
    assert assert_all_load(tmp_path, saved) == [3, 4]
    assert results[0].written_bytes == results[0].stored_bytes > CHUNK
    assert results[4].written_bytes < SMALL < CHUNK < results[4].stored_bytes
    assert results[4].stored_bytes == ckptfast.inspect(tmp_path).stored_bytes
    assert disk_usage(tmp_path) < results[0].written_bytes + 2 * SMALL
    assert path_of(tmp_path, 0).exists() != linked


def test_shards_go_when_the_last_checkpoint_that_needs_them_does(tmp_path, linked):
    state = adapter_state()
    with Checkpointer(tmp_path, incremental="reuse", keep_last=1) as ckpt:
        save_steps(ckpt, state, range(3), train_adapter)
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        assert ckpt.resume(state) == 2
        ckpt.save(3, state)
    assert sorted(path.name for path in tmp_path.glob("*step*")) == ["step-00000003.ckpt"]


def test_only_the_chunk_that_changed_is_stored(tmp_path):
    state = {"table": weights(4 * CHUNK, 0), "turned": weights(2 * CHUNK, 1).view(-1, 64).T}

    def touch(state, step):
        state["table"][step * CHUNK // 2] += 1

    with Checkpointer(tmp_path, incremental="reuse", compression="none") as ckpt:
        saved, results = save_steps(ckpt, state, range(4), touch)
    assert_all_load(tmp_path, saved)
    assert all(CHUNK < results[step].written_bytes < CHUNK + SMALL for step in (1, 2, 3))


def test_a_change_is_seen_however_it_was_made(tmp_path):
    weight = torch.nn.Parameter(weights(CHUNK, 0), requires_grad=False)
    with Checkpointer(tmp_path, incremental="reuse") as ckpt:
        for step in range(3):
            ckpt.save(step, {"w": weight})
        weight.view(torch.int16).numpy()[5] += 1  # Behind the version counter.
        ckpt.save(3, {"w": weight})
    assert torch.equal(ckptfast.load(tmp_path)["w"], weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_deltas_are_small_and_a_chain_ends_at_full_every(tmp_path, linked, dtype):
    state = {"w": weights(2 * CHUNK + 8192, 0, dtype)}
    with Checkpointer(tmp_path, incremental="delta", full_every=3) as ckpt:
        saved, results = save_steps(ckpt, state, range(8), train_a_little)
    assert_all_load(tmp_path, saved)
    small = [step for step, result in results.items() if result.written_bytes < CHUNK // 8]
    assert small == [1, 2, 4, 5, 7]


def test_what_changes_beyond_recognition_is_stored_whole_and_not_kept_in_memory(tmp_path):
    state = {"w": weights(CHUNK, 0), "noise": weights(CHUNK, 1, torch.float32)}

    def change(state, step):
        nudge(state["w"], step)
        state["noise"].copy_(weights(CHUNK, 10 + step, torch.float32))

    with Checkpointer(tmp_path, incremental="delta") as ckpt:
        saved, _ = save_steps(ckpt, state, range(4), change)
        assert [len(copy.array) for copy in previous_values(ckpt)] == [CHUNK]
    assert_all_load(tmp_path, saved)


@pytest.mark.parametrize("mode", ["reuse", "delta"])
def test_a_restart_builds_on_what_it_resumed(tmp_path, linked, mode):
    def fresh():
        return {"w": weights(2 * CHUNK, 0), "frozen": weights(2 * CHUNK, 1)}

    saved = {}
    for steps in range(2), range(2, 4), range(4, 6):
        with Checkpointer(tmp_path, incremental=mode, keep_last=1) as ckpt:
            ckpt.resume(state := fresh())
            more, results = save_steps(ckpt, state, steps, train_a_little)
        saved |= more
    assert assert_all_load(tmp_path, saved) == [5]
    assert results[4].written_bytes < (2 * CHUNK + SMALL if mode == "reuse" else CHUNK // 8)


def test_a_rollback_and_a_repeated_step_spoil_nothing(tmp_path, linked):
    state = {"w": weights(CHUNK, 0), "frozen": weights(CHUNK, 1)}
    with Checkpointer(tmp_path, incremental="delta") as ckpt:
        saved, _ = save_steps(ckpt, state, [0, 1, 2, 3], train_a_little)
        ckpt.resume(state, step=1)
        with pytest.warns(CheckpointWarning, match="abandons steps 2, 3"):
            more, results = save_steps(ckpt, state, [1, 1, 2], train_a_little)
        assert results[2].written_bytes < CHUNK // 8
        saved |= more
        assert assert_all_load(tmp_path, saved) == [0, 3, 1, 2]
        with pytest.warns(CheckpointWarning, match="already has"):
            saved |= save_steps(ckpt, state, [0], train_a_little)[0]
    assert assert_all_load(tmp_path, saved) == [3, 1, 2, 0]


def test_tensors_may_come_go_and_change_shape(tmp_path):
    a, b = weights(2 * CHUNK, 0), weights(CHUNK, 1)
    states = [
        {"a": a},
        {"b": b, "a": a, "empty": torch.ones(0)},
        {"a": a[: CHUNK // 2 + 9].clone(), "b": b.view(torch.int32)},
        {},
        {"a": a},
    ]
    with Checkpointer(tmp_path, incremental="delta") as ckpt:
        for step, state in enumerate(states):
            ckpt.save(step, state)
    assert_all_load(tmp_path, states)


def test_a_lone_process_loads_and_resumes_as_from_one_file(tmp_path):
    state = make_state() | {"own": ckptfast.PerRank({"x": torch.ones(3)})}
    with Checkpointer(tmp_path / "run", incremental="delta") as ckpt:
        for step in range(3):
            train_step(state)
            ckpt.save(step, state)
    ckptfast.save(state, tmp_path / "one")
    loaded, single = (ckptfast.load(tmp_path / name, exclude="rng") for name in ("run", "one"))
    assert repr(loaded) == repr(single)
    train_step(state)
    again = make_state(seed=1) | {"own": ckptfast.PerRank({"x": torch.zeros(3)})}
    Checkpointer(tmp_path / "run").resume(again)
    train_step(again)
    torch.testing.assert_close(values(again), values(state), rtol=0, atol=0)


def test_a_reused_nan_is_still_flagged(tmp_path):
    state = {"w": torch.full([8], torch.nan)}
    with Checkpointer(tmp_path, incremental="reuse") as ckpt, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(3):
            ckpt.save(step, state, blocking=step == 1)
            assert not ckpt.wait().finite


def test_unchanged_bytes_are_judged_by_the_dtype_that_they_have_now(tmp_path):
    bits = torch.full([8], -1, dtype=torch.int32)
    with Checkpointer(tmp_path, incremental="reuse") as ckpt, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step, dtype in enumerate([torch.int32, torch.int32, torch.float32, torch.int32]):
            ckpt.save(step, {"w": bits.view(dtype)})
            assert ckpt.wait().finite == (dtype == torch.int32)


@pytest.mark.parametrize("first", [None, "reuse"])
def test_a_step_is_repeated_after_the_option_is_switched(tmp_path, first):
    for number, mode in enumerate([first, None if first else "reuse"]):
        with Checkpointer(tmp_path, incremental=mode) as ckpt:
            ckpt.resume({"n": 0})
            ckpt.save(7, {"n": number})
    assert ckptfast.load(tmp_path) == {"n": 1}


def test_with_hard_links_each_checkpoint_stands_alone(tmp_path):
    state = {"w": weights(CHUNK, 0), "frozen": weights(CHUNK, 1)}
    with Checkpointer(tmp_path / "run", incremental="delta") as ckpt:
        saved, _ = save_steps(ckpt, state, range(4), train_a_little)
    shutil.copytree(path_of(tmp_path / "run", 3), tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    torch.testing.assert_close(ckptfast.load(tmp_path / "copy"), saved[3], rtol=0, atol=0)


def test_a_copy_under_another_step_keeps_the_shards_it_refers_to(tmp_path):
    state = {"w": weights(CHUNK, 0)}
    with (
        links(False),
        Checkpointer(tmp_path, incremental="delta", full_every=3, keep_last=1) as ckpt,
    ):
        saved, _ = save_steps(ckpt, state, range(10, 13), train_a_little)
        shutil.copytree(path_of(tmp_path, 12), path_of(tmp_path, 1))
        save_steps(ckpt, state, range(13, 16), train_a_little)
    assert torch.equal(ckptfast.load(path_of(tmp_path, 1))["w"], saved[12]["w"])


def oldest_shards(run):
    return [path for path in shards_in(run) if path.stat().st_size > CHUNK]


@pytest.mark.parametrize("harm", ["missing", "rotten"])
def test_a_bad_base_is_named_and_resume_falls_back_past_all_that_need_it(tmp_path, linked, harm):
    state = adapter_state()
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, state)
    with Checkpointer(tmp_path, incremental="reuse") as ckpt:
        ckpt.resume(state)
        save_steps(ckpt, state, range(1, 4), train_adapter)
    bases = oldest_shards(tmp_path)
    for base in bases if harm == "missing" else bases[:1]:
        base.unlink() if harm == "missing" else damage_tensor(base)
    with pytest.raises(CorruptCheckpointError, match=bases[0].name):
        ckptfast.load(path_of(tmp_path, 3))
    problem = ckptfast.verify(path_of(tmp_path, 3)).problems[0]
    assert problem.file.endswith(bases[0].name)
    assert problem.key is not None
    with pytest.warns(CheckpointWarning, match="passing over the damaged step"):
        assert Checkpointer(tmp_path).resume(state | {"frozen": -state["frozen"]}) == 0


def test_damage_to_a_delta_names_its_file(tmp_path):
    state = {"w": weights(CHUNK, 0)}
    with Checkpointer(tmp_path, incremental="delta") as ckpt:
        save_steps(ckpt, state, range(3), train_a_little)
    (delta,) = {p.name for p in shards_in(path_of(tmp_path, 1))} - {
        p.name for p in shards_in(path_of(tmp_path, 0))
    }
    damage_tensor(path_of(tmp_path, 1) / delta)
    with pytest.raises(CorruptCheckpointError, match=f"{delta}.*fails its checksum"):
        ckptfast.load(tmp_path)


@pytest.mark.parametrize("harm", ["missing", "rotten"])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_running_job_heals_a_bad_base(tmp_path, linked, harm, blocking):
    state = adapter_state()
    with Checkpointer(tmp_path, incremental="reuse") as ckpt:
        save_steps(ckpt, state, range(3), train_adapter)
        bases = oldest_shards(tmp_path)
        for base in bases if harm == "missing" else bases[:1]:
            base.unlink() if harm == "missing" else damage_tensor(base)
        with pytest.warns(CheckpointWarning, match=bases[0].name):
            saved, results = save_steps(ckpt, state, range(3, 8), train_adapter, blocking=blocking)
    assert_all_load(tmp_path, saved, steps=[7])
    assert results[7].written_bytes < SMALL


def test_a_run_goes_on_when_its_last_checkpoint_is_moved_away(tmp_path):
    state = adapter_state()
    with Checkpointer(tmp_path / "run", incremental="reuse") as ckpt:
        save_steps(ckpt, state, range(3), train_adapter)
        path_of(tmp_path / "run", 2).rename(tmp_path / "kept")
        saved, _ = save_steps(ckpt, state, [3], train_adapter)
    assert_all_load(tmp_path / "run", saved, steps=[3])


def test_a_failed_save_does_not_become_the_base_of_a_delta(tmp_path):
    state = {"w": weights(CHUNK, 0)}
    with Checkpointer(tmp_path, incremental="delta") as ckpt:
        saved, _ = save_steps(ckpt, state, range(2), train_a_little)
        with mock.patch.object(Increment, "finish", side_effect=OSError), pytest.raises(OSError):  # noqa: PT011
            save_steps(ckpt, state, [2], train_a_little)
        more, results = save_steps(ckpt, state, [3], train_a_little)
    assert assert_all_load(tmp_path, saved | more) == [0, 1, 3]
    assert results[3].written_bytes < CHUNK // 8


def test_a_previous_value_that_was_spoilt_in_memory_is_not_used(tmp_path):
    state = {"w": weights(CHUNK, 0)}
    with Checkpointer(tmp_path, incremental="delta") as ckpt:
        saved, _ = save_steps(ckpt, state, range(2), train_a_little)
        previous_values(ckpt)[0].array[100] ^= 1
        saved |= save_steps(ckpt, state, [2], train_a_little)[0]
    assert_all_load(tmp_path, saved)


@pytest.mark.parametrize("blocking", [False, True])
def test_the_files_that_a_checkpoint_needs_are_bounded(tmp_path, linked, blocking):
    state = {str(n): weights(512, n) for n in range(12)}

    def change_one(state, step):
        state[str(step % 12)] += 1

    with (
        mock.patch.object(base_index, "MOST_FILES", 3),
        Checkpointer(tmp_path, incremental="reuse", keep_last=1) as ckpt,
    ):
        saved, _ = save_steps(ckpt, state, range(12), change_one, blocking=blocking)
    assert_all_load(tmp_path, saved)
    assert len(shards_in(tmp_path)) <= 4


def test_the_dead_bytes_that_a_checkpoint_pins_are_bounded(tmp_path):
    state = {str(n): weights(CHUNK, n) for n in range(8)}

    def freeze_one_more(state, step):
        for n in range(step, 8):
            state[str(n)].neg_()

    with Checkpointer(tmp_path, incremental="reuse", keep_last=1, compression="none") as ckpt:
        saved, _ = save_steps(ckpt, state, range(10), freeze_one_more, blocking=True)
    assert_all_load(tmp_path, saved)
    assert disk_usage(tmp_path) < 2.1 * 8 * CHUNK  # Keeping every file would take 36 chunks.


def test_unchanged_chunks_take_no_room_in_the_snapshot(tmp_path):
    state = {"frozen": torch.zeros(40 * CHUNK, dtype=torch.uint8), "adapter": weights(8192, 1)}
    with Checkpointer(tmp_path, incremental="reuse") as ckpt:
        save_steps(ckpt, state, range(3), train_adapter)
    assert arena._spare[0].size < 3 * CHUNK  # It has the slice that is reread.


def frozen_model():
    model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.Linear(2048, 1))
    model[0].requires_grad_(False)
    return {"model": model, "optim": torch.optim.SGD(model[1].parameters(), lr=0.1, momentum=0.9)}


def step_and_save(ckpt, state, step):
    state["model"](torch.ones(512)).sum().backward()
    state["optim"].step()
    ckpt.save(step, state)
    return copy.deepcopy(state["model"].state_dict())


def train_for_a_step(layer):
    layer.requires_grad_(True)(torch.ones(512)).sum().backward()
    torch.optim.AdamW(layer.parameters(), fused=True).step()
    layer.requires_grad_(False)


def replace_one_value(layer):
    values = layer.weight.numpy().copy()
    values[0, 0] += 1
    layer.weight.data = torch.from_numpy(values)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.load_state_dict(frozen_model()["model"][0].state_dict(), assign=True),
        lambda layer: layer.bfloat16().float(),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight.data[300, 300].add_(1),
        train_for_a_step,
        replace_one_value,
    ],
)
def test_with_overlap_a_change_that_torch_does_not_count_is_seen_at_the_call(tmp_path, change):
    state = frozen_model()
    layer = state["model"][0]
    with Checkpointer(tmp_path, incremental="reuse", overlap=True) as ckpt:
        for step in range(3):
            step_and_save(ckpt, state, step)
        ckpt.wait()
        before = layer.weight.clone()
        change(layer)
        expected = step_and_save(ckpt, state, 3)
        layer.weight.data.copy_(before)
    torch.testing.assert_close(ckptfast.load(tmp_path)["model"], expected, rtol=0, atol=0)


def test_full_every_without_deltas_warns(tmp_path):
    with pytest.warns(CheckpointWarning, match="full_every has no effect"):
        Checkpointer(tmp_path, incremental="reuse", full_every=5).close()


@functools.cache
def whole_state(step):
    if step < 0:
        return {key: weights(4 * CHUNK, n) for n, key in enumerate(["sharded", "shared", "frozen"])}
    state = copy_of(whole_state(step - 1))
    for key in "sharded", "shared":
        state[key].view(torch.int16)[step::50] += 1
    return state


def own_state(step):
    state, rank, size = copy_of(whole_state(step)), dist.get_rank(), dist.get_world_size()
    part = state["sharded"].chunk(size)[rank]
    return state | {"sharded": Sharded(part, [size * len(part)], [rank * len(part)])}


def run_on_ranks(folder, steps, linked, replicas):
    with (
        links(linked),
        Checkpointer(
            folder, incremental="delta", full_every=20, keep_last=2, replicas=replicas
        ) as ckpt,
    ):
        if (last := ckpt.resume(state := own_state(-1))) is not None:
            assert torch.equal(state["sharded"].local, own_state(last)["sharded"].local)
        written = []
        for step in steps:
            ckpt.save(step, own_state(step))
            written.append(ckpt.wait().written_bytes)
    return written


@pytest.mark.parametrize("replicas", ["verify", "trust"])
def test_ranks_build_on_their_shards_and_may_change_in_number(tmp_path, linked, replicas):
    written = [
        size
        for ranks, steps in [(2, range(3)), (2, range(3, 5)), (4, range(5, 8)), (2, range(8, 10))]
        for size in shared_ranks(ranks).run(run_on_ranks, tmp_path, steps, linked, replicas)[0]
    ]
    assert [step for step, size in enumerate(written) if size > CHUNK] == [0, 5, 8]
    assert assert_all_load(tmp_path, {step: whole_state(step) for step in (8, 9)}) == [8, 9]
    box = Sharded(torch.zeros(CHUNK, dtype=torch.bfloat16), [2 * CHUNK], [CHUNK // 3])
    ckptfast.restore({"sharded": box}, tmp_path)
    assert torch.equal(box.local, whole_state(9)["sharded"][CHUNK // 3 :][:CHUNK])


@pytest.mark.parametrize(
    ("incremental", "compression"), [("Delta", "FAST"), (True, None), (False, "None")]
)
def test_options_may_be_spelt_in_other_ways(tmp_path, monkeypatch, incremental, compression):
    monkeypatch.setenv("CKPTFAST_SNAPSHOT_BYTES", "5GB")
    with Checkpointer(tmp_path, incremental=incremental, compression=compression) as ckpt:
        _, results = save_steps(ckpt, adapter_state(), range(2), train_adapter)
    assert (results[0].written_bytes < 3 * CHUNK) == (compression == "FAST")
    assert (results[1].written_bytes < 2 * SMALL) == bool(incremental)


def test_text_is_not_taken_for_permission_to_pickle(tmp_path):
    with pytest.raises(TypeError, match="allow_pickle must be True or False"):
        Checkpointer(tmp_path, allow_pickle="false")


@pytest.mark.parametrize(
    "options", [{"incremental": "diff"}, {"full_every": 0}, {"full_every": 9999}]
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Checkpointer(tmp_path, **options)
