import contextlib
import math
import shutil

import pytest

import ckptfast
from ckptfast.format.names import shard_name
from ckptfast.runs.local_records import NodeRecord
from ckptfast.runs.step_folder import save_ids_in, write_intent
from ckptfast.storage import locate
from tests.support.command import make_run, run
from tests.support.increments import links, shards_in, weights, without_links
from tests.support.threaded_ranks import ThreadedCheckpointer
from tests.support.tiers import big, kill


def test_it_lists_in_commit_order_and_marks_latest_and_best(tmp_path):
    make_run(tmp_path, {10: {"val_loss": math.nan}, 30: {"val_loss": 1.5}, 20: {"val_loss": 2.0}})
    header, *rows, _, total = run("ls", tmp_path).out.splitlines()
    assert header.split() == ["step", "saved", "size", "ranks", "val_loss"]
    assert [row.split()[0] for row in rows] == ["10", "30", "20"]
    assert [row.split()[7:] for row in rows] == [["nan"], ["1.5", "best"], ["2", "latest"]]
    assert total.endswith("The best has the lowest val_loss.")

    document = run("ls", tmp_path, "--json").json
    assert (document["latest"], document["best"]) == (20, 30)
    first = document["checkpoints"][0]
    assert first["metrics"] == {"val_loss": "NaN"}
    assert first["stored_bytes"] == (tmp_path / "step-00000010.ckpt").stat().st_size


@pytest.mark.parametrize(
    ("options", "best"),
    [("", 2), ("--metric loss", 3), ("--metric x --mode max", 1), ("--mode min", 3)],
)
def test_best_goes_by_the_options_or_else_by_a_held_out_metric(options, best, tmp_path):
    names = "loss", "val_acc", "x"
    values = {1: (3.0, 0.1, 9.0), 2: (2.0, 0.9, 1.0), 3: (1.0, 0.5, 2.0)}
    make_run(tmp_path, {step: dict(zip(names, row, strict=True)) for step, row in values.items()})
    assert run("ls", tmp_path, "--json", *options.split()).json["best"] == best


@pytest.mark.parametrize(
    ("options", "best"), [("", 2), ("--metric x", 2), ("--mode min", 1), ("--metric loss", 3)]
)
def test_best_is_the_checkpointers_unless_the_options_say_otherwise(options, best, tmp_path):
    with ckptfast.Checkpointer(tmp_path, metric="x", mode="max") as ckpt:
        for step, x in (1, 1.0), (2, 9.0), (3, 5.0):
            ckpt.save(step, {}, metrics={"x": x, "loss": 1 / step})
    assert run("ls", tmp_path, "--json", *options.split()).json["best"] == best


def test_it_does_not_guess_between_unknown_metrics(tmp_path):
    make_run(tmp_path, {1: {"x": 1.0, "y": 2.0}})
    assert "Pass --metric" in run("ls", tmp_path).out
    assert "['x', 'y']" in run("ls", tmp_path, "--metric", "z", code=2).err


def test_a_damaged_checkpoint_is_listed_and_is_not_the_latest(tmp_path):
    make_run(tmp_path, {1: {}, 2: {}})
    (tmp_path / "step-00000002.ckpt").write_bytes(b"")
    assert "DAMAGED" in run("ls", tmp_path, code=1).out
    assert run("ls", tmp_path, "--json", code=1).json["latest"] == 1


def test_an_empty_run_is_no_error(tmp_path):
    assert "holds no checkpoint" in run("ls", tmp_path).out
    assert run("ls", tmp_path, "--json").json["checkpoints"] == []


def incremental_run(folder, **options):
    results, frozen = [], weights(200_000, 0)
    options |= {"incremental": "reuse", "on_commit": results.append}
    with ckptfast.Checkpointer(folder, **options) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, {"frozen": frozen, "head": weights(2000, step)}, blocking=True)
    return results


def room_taken(folder):
    files = (path.stat() for path in folder.glob("step-*.ckpt/[!.]*"))
    return sum({file.st_ino: file.st_size for file in files}.values())


@pytest.mark.parametrize("keep_last", [None, 2])
@pytest.mark.parametrize("linked", [True, False])
def test_it_shows_what_each_save_added_and_counts_each_file_once(linked, keep_last, tmp_path):
    with links(linked):
        results = incremental_run(tmp_path, keep_last=keep_last)[-(keep_last or 4) :]
    document = run("ls", tmp_path, "--json").json
    sizes = [(row["stored_bytes"], row["written_bytes"]) for row in document["checkpoints"]]
    assert sizes == [(result.stored_bytes, result.written_bytes) for result in results]
    assert document["total_bytes"] == room_taken(tmp_path) < 1.2 * results[-1].stored_bytes
    lenders = [1] if keep_last and not linked else []
    assert (document["kept_for_later_steps"], document["unfinished"]) == (lenders, [])

    out = run("ls", tmp_path).out
    assert out.split()[:5] == ["step", "saved", "size", "added", "ranks"]
    assert f"checkpoints, {room_taken(tmp_path) / 1000:.1f} kB." in out
    assert ("of the pruned step 1." in out) == bool(lenders)
    assert "killed" not in out


def test_bases_that_a_copy_has_duplicated_count_each_time(tmp_path):
    incremental_run(tmp_path / "run")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    total = run("ls", copy, "--json").json["total_bytes"]
    assert total == room_taken(copy) > 3 * room_taken(tmp_path / "run")


def test_a_lender_that_is_being_saved_again_is_unfinished(tmp_path):
    with without_links():
        incremental_run(tmp_path, keep_last=2)
    lender, save_id = shards_in(tmp_path)[0].parent, bytes(16)
    write_intent(
        locate(tmp_path), 1, {save_id.hex(), *save_ids_in(p.name for p in lender.iterdir())}
    )
    (lender / shard_name(save_id, 0)).write_bytes(b"half")
    document = run("ls", tmp_path, "--json").json
    assert (document["kept_for_later_steps"], document["unfinished"]) == ([], [1])


def test_a_missing_base_is_named_and_not_counted(tmp_path):
    with without_links():
        incremental_run(tmp_path, keep_last=2)
    (base := shards_in(tmp_path)[0]).unlink()
    assert base.name in run("ls", tmp_path, code=1).out
    assert run("ls", tmp_path, "--json", code=1).json["total_bytes"] == room_taken(tmp_path)


def test_it_shows_both_tiers(tmp_path):
    folder, local = tmp_path / "run", tmp_path / "local"
    ckpt = ckptfast.Checkpointer(folder, local=local, durable_every=100)
    ckpt.save(1, big(1))
    ckpt.steps()
    assert f"No checkpoint has reached {folder} yet." in run("ls", folder).out
    ckpt.wait()
    ckpt.save(2, big(2))
    kill(ckpt)
    title, _, first, second = run("ls", folder).out.splitlines()[-4:]
    assert title == f"In this node's local folder, {local}:"
    assert [(row.split()[0], "not durable" in row) for row in (first, second)] == [
        ("1", False),
        ("2", True),
    ]
    document = run("ls", folder, "--json").json
    assert (document["latest"], document["local"]["path"]) == (1, str(local))
    assert [row["step"] for row in document["local"]["checkpoints"]] == [1, 2]
    assert run("ls", local, "--json").json["latest"] == 2
    with ckptfast.Checkpointer(folder) as ckpt:  # The local steps no longer continue the run.
        ckpt.save(2, big(2))
    assert run("ls", folder, "--json").json["local"] is None


def test_one_nodes_part_of_a_step_is_not_called_damage(tmp_path):
    with contextlib.closing(ThreadedCheckpointer(tmp_path, 2)) as ckpt:
        ckpt.save(1, big(1), blocking=True)
    shards_in(tmp_path)[1].unlink()
    NodeRecord("a", None, 2, True).write(locate(tmp_path))
    assert "on several nodes" in run("ls", tmp_path).out
