"""``step=`` and ``--step``."""

import io

import pytest

import ckptfast
from tests.support import command
from tests.support.run_folders import write_run
from tests.support.training import cut_off, marked, path_of


def by_load(run, step):
    return ckptfast.load(run, step=step)["x"][0]


def by_restore(run, step):
    report = ckptfast.restore(state := marked(-1), run, step=step)
    assert report.step == state["x"][0]
    return report.step


def by_inspect(run, step):
    return ckptfast.inspect(run, step=step).step


each_reader = pytest.mark.parametrize("read", [by_load, by_restore, by_inspect])


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", [0, 20, 30], metric="loss")


@each_reader
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_reads_the_step_the_best_or_the_latest(tmp_path, read, ranks):
    write_run(tmp_path, [0, 20, 30], ranks, metric="loss")
    assert [read(tmp_path, step) for step in (0, 30, "best", None)] == [0, 30, 20, 30]


def test_the_best_is_by_the_runs_own_mode(tmp_path):
    assert by_load(write_run(tmp_path, [0, 20, 30], metric="loss", mode="max"), "best") == 0


@each_reader
def test_it_never_takes_another_step_for_the_one_that_is_named(run, read):
    with pytest.raises(ckptfast.CheckpointNotFoundError, match=r"step 25\. It has steps 0, 20, 30"):
        read(run, 25)
    cut_off(path_of(run, 20))
    with pytest.raises(ckptfast.CorruptCheckpointError):
        read(run, 20)
    with pytest.warns(ckptfast.CheckpointWarning, match="passing over the damaged step 20"):
        assert read(run, "best") == 30


@each_reader
@pytest.mark.parametrize("step", ["last", -1, True, 2.0])
def test_it_refuses_what_names_no_step(run, read, step):
    with pytest.raises((TypeError, ValueError), match="step must be"):
        read(run, step)


def test_it_needs_a_run_and_best_needs_a_metric(run, tmp_path):
    with pytest.raises(ckptfast.UnsupportedFormatError, match="not the folder of a run"):
        by_load(path_of(run, 20), 20)
    with pytest.raises(ValueError, match="folder of a run"):
        by_load(io.BytesIO(path_of(run, 20).read_bytes()), 20)
    with pytest.raises(ckptfast.CheckpointNotFoundError, match="metric="):
        by_load(write_run(tmp_path / "unranked", [1]), "best")


@pytest.mark.parametrize(("option", "step"), [("0", 0), ("best", 20)])
def test_the_commands_take_a_step(run, tmp_path, option, step):
    assert command.run("inspect", "--json", "--step", option, run).json["step"] == step
    checked = command.run("verify", "--json", "--step", option, run).json["checkpoints"]
    assert [row["path"] for row in checked] == [str(path_of(run, step))]
    for verb in "convert", "salvage":
        command.run(verb, "--step", option, run, tmp_path / f"{verb}.ckpt")
        assert by_load(tmp_path / f"{verb}.ckpt", None) == step


@pytest.mark.parametrize(("option", "said"), [("25", "step 25"), ("worst", "best"), ("-1", "best")])
def test_a_step_that_is_not_there_is_a_usage_error(run, option, said):
    assert said in command.run("inspect", f"--step={option}", run, code=2).err
