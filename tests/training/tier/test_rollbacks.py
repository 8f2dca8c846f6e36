"""Going back to an earlier step with a local tier."""

import pytest

import ckptfast
from ckptfast import Checkpointer
from tests.support.command import run as command
from tests.support.tiers import big, kill, steps_in, value_of
from tests.support.training import path_of

pytestmark = pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")


def job(run, local, saves=(), step=None, end=kill, **options):
    """Return the step that it resumed. Only saves of even steps are due."""
    options |= {"durable_every": 3} if run and local else {}
    ckpt = Checkpointer(run, local=local, every_steps=2, metric="loss", **options)
    resumed = ckpt.resume(state := big(-1), step)
    assert value_of(state) == (-1 if resumed is None else resumed)
    for each in saves:
        assert ckpt.save(each, big(each), metrics={"loss": -each}) == (each % 2 == 0)
        ckpt.steps()
    end(ckpt)
    return resumed


@pytest.mark.parametrize("step", [6, 20])
@pytest.mark.parametrize("end", [kill, Checkpointer.close])
def test_resuming_an_earlier_step_deletes_nothing(run, local, step, end):
    job(run, local, range(2, 24, 2), keep_last=3)
    assert (steps_in(run), steps_in(local)) == ([6, 12, 18], [20, 22])
    for _ in range(2):
        assert job(run, local, step=step, end=end, keep_last=3) == step
        assert (steps_in(run), steps_in(local)) == ([6, 12, 18, 22], [20, 22])
    assert job(run, local) == 22


@pytest.mark.parametrize("end", [kill, Checkpointer.close])
@pytest.mark.parametrize(("has_directory", "step"), [(True, 6), (True, 8), (False, 6)])
def test_a_rollback_holds_from_the_first_call_of_save(run, local, has_directory, step, end):
    run = run if has_directory else None
    job(run, local, range(2, 12, 2), keep_last=3)
    job(run, local, [step + 1], step, end, keep_last=3)
    for wanted in None, "best", None:
        assert job(run, local, step=wanted, end=end, keep_last=3) == step
    assert value_of(ckptfast.load(run or local)) == 6
    assert job(run, local, [11], 10, end, keep_last=3) == 10
    assert job(run, local) == 10


@pytest.mark.parametrize("other_has_tier", [True, False])
def test_a_rollback_holds_against_steps_on_nodes_that_it_never_saw(run, local, other_has_tier):
    job(run, local, range(2, 18, 2))
    for step in 12, 6:
        job(run, local.with_name("other") if other_has_tier else None, [step + 1], step)
        assert job(run, local) == step


def test_without_a_directory_abandoned_steps_count_towards_no_option(local):
    keep = {"keep_last": 3, "keep_best": 1}
    job(None, local, [2, 10, 20], **keep)
    job(None, local, [4, 6], 2, **keep)
    assert steps_in(local) == [2, 4, 6, 10, 20]
    job(None, local, [12], **keep)
    assert steps_in(local) == [4, 6, 12, 20]
    assert Checkpointer(None, local=local, metric="loss").best == str(path_of(local, 12))


def test_a_rollback_is_set_aside_and_taken_back_with_its_steps(run, local):
    job(None, local, [2, 4])
    job(None, local, [3], 2)
    job(run, local, [2, 4])
    assert job(None, local) == 2


def history_of(folder):
    """The steps that count, and those among them that are the latest and the best."""
    rows = command("ls", folder, "--json").json["checkpoints"]
    return [[row["step"] for row in rows if row[key]] for key in ("latest", "best")], [
        row["step"] for row in rows if not row["abandoned"]
    ]


@pytest.mark.parametrize("by_command", [False, True])
def test_a_copy_of_a_local_run_abandons_the_steps_that_were_pruned_since(run, local, by_command):
    def train(steps, step=None):
        with Checkpointer(None, local=local, keep_last=2, metric="loss") as ckpt:
            ckpt.resume(big(-1), step)
            for each in steps:
                ckpt.save(each, big(each), metrics={"loss": 0 if each == 4 else 1 / each})

    train([2, 4])
    if by_command:
        command("cp", local, run)
        command("rollback", local, "--step", 2)
    command("cp", local, run)
    train([5, 6, 7], None if by_command else 2)
    train([8, 9], 6)
    command("cp", local, run)
    assert history_of(run) == ([[9], [9]], [2, 8, 9])
