"""``ckptfast cp``: the copy agrees with its source, whatever happens on the way."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch

import ckptfast
from tests.support.command import flip_in, run
from tests.support.files import flip
from tests.support.golden_increments import state_at
from tests.support.golden_increments import write_run as write_increments
from tests.support.increments import disk_usage, links, needed_shards, shards_in
from tests.support.run_folders import moments, paint, picture, write_run
from tests.support.storage_calls import fills_up, intercepted
from tests.support.threaded_ranks import ThreadedCheckpointer, save_from_threads
from tests.support.tiers import kill
from tests.support.training import assert_same, cut_off, damage_tensor, marked, path_of

GOLDEN = Path(__file__).parents[1] / "golden"
EARLIER_RUNS = [
    *(GOLDEN / "v1" / name for name in ("run", "collective-run", "reuse", "delta", "tiers/run")),
    *sorted(GOLDEN.glob("0.2.0/killed/*/run")),
]


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


def listed(folder):
    """What `ls` says, but for where the files are."""
    found = run("ls", folder, "--json").json
    keys = "step", "state", "created", "metrics", "abandoned", "latest", "best"
    return [{key: row[key] for key in keys} for row in found["checkpoints"]]


def steps_in(folder):
    return [row["step"] for row in listed(folder)]


def assert_agree(source, copy):
    assert listed(copy) == listed(source)
    run("verify", copy)
    for step in steps_in(source):
        assert (
            ckptfast.inspect(copy, step=step).tensors == ckptfast.inspect(source, step=step).tensors
        )


def shard_bytes_once(folder):
    return sum({path.name: path.stat().st_size for path in shards_in(folder)}.values())


@pytest.mark.parametrize("linked", [True, False])
@pytest.mark.parametrize("source", EARLIER_RUNS, ids=lambda path: "-".join(path.parts[-2:]))
def test_runs_of_earlier_releases_are_copied_with_each_base_once(source, linked, b):
    with links(linked):
        run("cp", source, b)
    assert_agree(source, b)
    assert disk_usage(b) == shard_bytes_once(b)
    assert set(shards_in(b)) == needed_shards(b)
    if linked:
        assert not any(row["needs"] for row in run("ls", b, "--json").json["checkpoints"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_copy_keeps_order_metrics_and_rollbacks(ranks, a, b):
    write_run(a, [10, 20, 30, 40], ranks, metric="loss")
    run("rollback", a, "--step", 10)
    write_run(a, [15], ranks, resumes=True, metric="loss")
    assert run("cp", f"{a}/", f"{b}/", "--json").json["copied"] == [10, 15, 20, 30, 40]
    assert_agree(a, b)
    assert ckptfast.inspect(b).step == ckptfast.inspect(b, step="best").step == 15
    write_run(b, [16], ranks, resumes=True)
    assert_same(ckptfast.load(b), marked(16))


def test_a_run_that_went_on_elsewhere_is_copied_back_unless_both_went_on(a, b, tmp_path):
    write_run(a, [10, 20])
    run("cp", a, b)
    write_run(b, [30], resumes=True, keep_last=1)
    write_run(c := b.rename(tmp_path / "c"), [40, 50], resumes=True, keep_last=1)
    run("cp", a, b)
    run("cp", c, b)
    assert (steps_in(b), ckptfast.inspect(b).step) == ([10, 20, 50], 50)
    write_run(a, [25], resumes=True)
    run("cp", c, a, code=2)


@pytest.mark.parametrize(("saves", "latest"), [([], 10), ([15], 15), ([30, 40], 40)])
def test_a_rollback_reaches_a_copied_step_that_the_source_had_pruned(a, b, saves, latest):
    write_run(a, [10, 20], metric="loss")
    run("cp", a, b)
    write_run(a, [30], resumes=True, metric="loss")
    run("prune", a, "--step", 20)
    run("rollback", a, "--step", 10)
    write_run(a, saves, resumes=True, metric="loss")
    assert "abandons step" in run("cp", a, b).err
    assert ckptfast.inspect(b).step == latest
    assert ckptfast.inspect(b, step="best").step != 20
    run("rollback", a, "--step", latest)
    assert not run("cp", a, b).err


@pytest.mark.parametrize("keep_last", [None, 1])
def test_a_copy_does_not_undo_a_rollback_of_the_destination(a, b, keep_last):
    write_run(a, [10, 20, 30])
    run("cp", a, b)
    run("rollback", b, "--step", 20)
    write_run(a, [40], resumes=True, keep_last=keep_last)
    before = picture(b)
    assert "a rollback of its own" in run("cp", a, b, code=2).err
    assert picture(b) == before
    run("rollback", b, "--step", 30)
    run("cp", a, b)
    assert ckptfast.inspect(b).step == 40
    run("rollback", b, "--step", 30)
    run("prune", b, "--step", 40)
    run("cp", a, b, code=2)


def test_a_second_copy_adds_what_is_new_and_abandons_what_the_source_went_back_behind(a, b):
    write_run(a, [10, 20, 30], metric="loss")
    run("cp", a, b)
    run("rollback", a, "--step", 10)
    write_run(a, [35], resumes=True, metric="loss", keep_last=1)
    result = run("cp", a, b, "--json").json
    assert (result["copied"], result["already_there"]) == ([35], [])
    assert [row["step"] for row in listed(b) if row["abandoned"]] == [20, 30]
    assert run("cp", a, b).out == f"{b} already has step 35.\n"


@pytest.mark.parametrize("linked", [True, False])
def test_a_copy_that_is_killed_anywhere_goes_on_without_writing_a_shard_again(linked, a, b):
    write_increments(a, "delta", 2, not linked)
    with links(linked), moments(b) as seen:
        run("cp", a, b)
    assert len(seen) > 20
    for state in seen[::3]:
        paint(b, state)
        for step in steps_in(b) if any(b.glob("*/root.ckpt")) else ():
            assert_same(ckptfast.load(b, step=step), state_at(step))
        had, created = {path.name for path in shards_in(b)}, set()
        note = intercepted(lambda action, path, to=created: action == "create" and to.add(path))
        with links(linked), note:
            run("cp", a, b)
        assert not had & set(map(os.path.basename, created))
        assert_agree(a, b)
        assert set(shards_in(b)) == needed_shards(b)
        assert not [path for path in b.rglob(".*") if path.name not in (".lock", ".rewound")]


def test_a_full_disk_is_an_error_and_the_copy_goes_on_later(a, b):
    write_increments(a, "reuse", 2, True)
    with fills_up(b, 7):
        assert "No space left" in run("cp", a, b, code=1).err
    run("cp", a, b)
    assert_agree(a, b)


def test_a_copy_by_hand_that_was_cut_short_is_finished(a, b):
    write_run(a, [1, 2], ranks=2)
    shutil.copytree(a, b)
    (path_of(b, 2) / "root.ckpt").unlink()
    damage_tensor(shards_in(path_of(b, 2))[0])
    cut_off(shards_in(path_of(b, 2))[1])
    shards_in(path_of(b, 1))[0].unlink()
    run("cp", a, b)
    assert_agree(a, b)


@pytest.mark.parametrize("linked", [True, False])
@pytest.mark.parametrize("step", ["2", "latest", "LATEST"])
def test_a_fork_stands_alone_and_can_be_trained_on(step, linked, a, b):
    write_increments(a, "delta", 1, linked)
    with links(linked):
        run("cp", a, b, "--step", step)
    shutil.rmtree(a)
    assert steps_in(b) == [2]
    with closing(ckptfast.Checkpointer(b, incremental="delta", keep_last=1)) as ckpt:
        ckpt.resume(state := state_at(0))
        assert_same(state, state_at(2))
        ckpt.save(3, state_at(3), blocking=True)
    assert steps_in(b) == [3]
    assert_same(ckptfast.load(b), state_at(3))


def test_a_fork_takes_the_best_or_an_abandoned_step(a, b, tmp_path):
    write_run(a, [10, 20, 30], metric="loss")
    run("cp", a, b, "--step", "best")
    assert steps_in(b) == [20]
    run("rollback", a, "--step", 10)
    run("cp", a, tmp_path / "c", "--step", 30)
    assert_same(ckptfast.load(tmp_path / "c"), marked(30))
    assert "It has steps 10, 20, 30" in run("cp", a, tmp_path / "d", "--step", 7, code=2).err
    assert not (tmp_path / "d").exists()


def test_a_fork_of_the_latest_says_that_it_passed_over_damage(a, b):
    cut_off(path_of(write_run(a, [1, 2]), 2))
    assert "step-00000002" in run("cp", a, b, "--step", "latest", code=1).out
    assert steps_in(b) == [1]


@pytest.mark.parametrize(
    ("destination", "expected"),
    [
        ("one.ckpt", "one.ckpt"),
        ("one.ckpt/", "one.ckpt"),
        ("new/", "new/step-00000002.ckpt"),
        ("old", "old/step-00000002.ckpt"),
    ],
)
@pytest.mark.parametrize("is_incremental", [True, False])
def test_one_checkpoint_is_copied_to_a_name_or_into_a_folder(
    is_incremental, destination, expected, a, tmp_path
):
    write_increments(a, "delta", 2, False) if is_incremental else write_run(a, [2])
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "notes.txt").touch()
    state, command = ckptfast.load(a), ("cp", path_of(a, 2), f"{tmp_path}/{destination}")
    assert str(tmp_path / expected) in run(*command).out
    assert "already has" in run(*command).out
    shutil.rmtree(a)
    assert_same(ckptfast.load(tmp_path / expected), state)


def test_one_folder_that_is_killed_anywhere_is_finished(a, tmp_path):
    write_increments(a, "reuse", 2, False)
    with moments(copy := tmp_path / "one") as seen:
        run("cp", path_of(a, 2), copy)
    for state in seen:
        paint(copy, state)
        run("cp", path_of(a, 2), copy)
        assert_same(ckptfast.load(copy), state_at(2))
        assert set(copy.glob(".*")) <= {copy / ".save-lock"}


def test_the_file_that_torchtitan_looks_for_comes_along(a, b):
    save_from_threads([marked(1)] * 2, a)
    (a / ".metadata").write_bytes(b"x")
    run("cp", a, b)
    assert picture(a) == picture(b)


def another_run(a, b):
    write_run(b, [5])


def another_run_with_the_same_step(a, b):
    write_run(b, [20])


def trained_on(a, b):
    run("cp", a, b, "--step", 10)
    write_run(b, [11], resumes=True)


def saved_again_in_the_source(a, b):
    run("cp", a, b)
    run("rollback", a, "--step", 10)
    write_run(a, [20], resumes=True)


def something_else(a, b):
    b.mkdir()
    torch.save(marked(1), path_of(b, 10))


@pytest.mark.parametrize(
    "prepare",
    [
        another_run,
        another_run_with_the_same_step,
        trained_on,
        saved_again_in_the_source,
        something_else,
    ],
)
def test_it_never_overwrites_or_mixes(prepare, a, b):
    write_run(a, [10, 20])
    prepare(a, b)
    before = picture(b)
    assert "another destination" in run("cp", a, b, code=2).err
    assert picture(b) == before


def test_it_refuses_a_later_step_under_a_fork_and_another_checkpoint_at_a_name(a, b, tmp_path):
    run("cp", write_run(a, [10, 20]), b)
    run("cp", a, b, "--step", 10, code=2)
    run("cp", path_of(a, 10), tmp_path / "one.ckpt")
    run("cp", path_of(a, 20), tmp_path / "one.ckpt", code=2)
    assert_same(ckptfast.load(tmp_path / "one.ckpt"), marked(10))


def test_a_run_can_move_to_another_cluster_and_back(a, b):
    run("cp", write_run(a, [1, 2]), b)
    write_run(b, [3], resumes=True)
    run("cp", b, a)
    assert_agree(b, a)


def test_it_refuses_a_destination_that_a_job_writes_but_reads_such_a_source(a, b):
    with closing(ckptfast.Checkpointer(a)) as job:
        job.save(1, marked(1), blocking=True)
        run("cp", a, b)
        assert "is writing to" in run("cp", b, a, code=1).err


def test_it_says_what_it_left_out(a, b):
    write_run(a, [1, 2, 3, 4], ranks=2)
    damage_tensor(max(shards_in(path_of(a, 2)), key=os.path.getsize))
    shards_in(path_of(a, 3))[1].unlink()
    (a / "config.yaml").touch()
    (path_of(a, 4) / "notes.txt").touch()
    path_of(a, 5).mkdir()
    (a / ".step-00000005.ckpt.unfinished").touch()
    left = run("cp", a, b, "--json", code=1).json["left_out"]
    assert {Path(each["path"]).name: each["reason"] for each in left} == {
        "step-00000002.ckpt": "damaged",
        "step-00000003.ckpt": "damaged",
        "step-00000005.ckpt": "unfinished",
        "config.yaml": "other_file",
        "notes.txt": "other_file",
    }
    assert sorted(path.name for path in b.glob("*step*")) == [path_of(b, n).name for n in (1, 4)]
    run("prune", a, "--step", 2, "--step", 3)
    assert f"Left out {a}/config.yaml" in run("cp", a, b).out


def test_no_changed_byte_gets_into_a_copy(a, b):
    write_increments(a, "reuse", 1, False)
    for file in sorted(needed_shards(a) | {path_of(a, 2) / "root.ckpt"}):
        for offset in range(0, file.stat().st_size, file.stat().st_size // 5):
            flip(file, offset)
            run("cp", a, b, code=1)
            assert not any(b.glob("*/root.ckpt")) or run("verify", b)
            flip(file, offset)
            shutil.rmtree(b)


def test_a_base_that_is_damaged_at_the_destination_is_copied_again(a, b):
    write_increments(a, "reuse", 1, True)
    run("cp", a, b, "--step", 1)
    frozen = state_at(1)["frozen"]
    flip_in(next(p for p in shards_in(b) if frozen.numpy().tobytes() in p.read_bytes()), frozen)
    run("cp", a, b)
    assert_same(ckptfast.load(b), state_at(2))


@pytest.mark.parametrize("options", [{}, {"incremental": "reuse"}])
@pytest.mark.parametrize("nth", range(0, 12, 2))
def test_a_job_may_prune_the_source_meanwhile(nth, options, a, b):
    calls = []

    def train_on(action, path):
        if path.startswith(f"{b}/") and len(calls) <= nth and (calls.append(0) or len(calls) > nth):
            for step in 2, 3:
                job.save(step, state_at(step), blocking=True)

    with links(False), closing(ThreadedCheckpointer(a, 1, keep_last=2, **options)) as job:
        for step in 0, 1:
            job.save(step, state_at(step), blocking=True)
        with intercepted(train_on):
            result = run("cp", a, b, "--json").json
    assert {each["reason"] for each in result["left_out"]} <= {"pruned", "unfinished"}
    assert steps_in(b) == result["copied"]
    assert result["copied"][-1] in (1, 3)
    for step in result["copied"]:
        assert_same(ckptfast.load(b, step=step), state_at(step))
    assert set(shards_in(b)) == needed_shards(b)


def test_steps_that_are_only_in_the_local_tier_are_named(a, b, tmp_path):
    job = ckptfast.Checkpointer(a, local=tmp_path / "local", durable_every=2)
    for step in 1, 2, 3:
        job.save(step, marked(step))
    kill(job)
    (left,) = run("cp", a, b, "--json").json["left_out"]
    assert (left["step"], left["reason"]) == (3, "local")
    for step in 3, "latest":
        assert "only in the local tier" in run("cp", a, b, "--step", step, code=2).err
    run("cp", tmp_path / "local/step-00000003.ckpt", fork := tmp_path / "fork")
    assert_same(ckptfast.load(fork), marked(3))


def test_a_local_step_that_the_run_is_rolled_back_to_is_named_and_then_made_durable(a, b, tmp_path):
    job = ckptfast.Checkpointer(a, local=tmp_path / "local", durable_every=3)
    for step in range(1, 6):
        job.save(step, marked(step))
    kill(job)
    assert "local folders are abandoned" in run("rollback", a, "--step", 4).out
    assert [left["step"] for left in run("cp", a, b, "--json").json["left_out"]] == [4]
    with ckptfast.Checkpointer(a, local=tmp_path / "local", durable_every=3) as job:
        assert job.resume(marked(0)) == 4
    assert ckptfast.inspect(a).step == 4


def test_the_destination_may_be_inside_the_source_but_not_inside_a_checkpoint(a):
    write_run(a, [1], ranks=2)
    for _ in range(2):
        assert run("cp", a, a / "backup", "--json").json["left_out"] == []
    assert_agree(a, a / "backup")
    before = picture(a)
    for arguments in [
        (a, f"{a}/"),
        (a, path_of(a, 1) / "copy"),
        (a, path_of(a, 9)),
        (path_of(a, 1), path_of(a, 1) / "copy.ckpt"),
        (path_of(a, 1), a / "copy", "--step", 1),
        (a / "nothing", a / "copy"),
        (a.parent, a / "copy"),
    ]:
        run("cp", *arguments, code=2)
    assert picture(a) == before


def test_another_format_is_sent_to_convert(a, b):
    torch.save(marked(1), a)
    assert "ckptfast convert" in run("cp", a, b, code=2).err


def test_it_goes_through_an_fsspec_url(a, b):
    url = f"memory://{a}"
    write_increments(a, "delta", 2, True)
    run("cp", a, url)
    assert [row["needs"] for row in run("ls", url, "--json").json["checkpoints"]] == [
        [],
        [1],
    ]
    run("cp", url, b)
    assert_agree(a, b)
    assert disk_usage(b) == disk_usage(a)
