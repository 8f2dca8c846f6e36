import contextlib
import shutil
import threading
from unittest import mock

import pytest
import torch

import ckptfast
from ckptfast import Checkpointer, CheckpointWarning, CorruptCheckpointError, Follower, Sharded
from ckptfast.pipeline.reader import ReadContext
from ckptfast.reading.updates import Updater
from tests.support.increments import CHUNK, copy_of, links, nudge, shards_in, weights
from tests.support.training import damage_tensor, path_of

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


def fresh(seed=0):
    return {"w": weights(2 * CHUNK, seed), "frozen": weights(CHUNK, seed + 1)}


@contextlib.contextmanager
def trainer(run, mode="delta", **options):
    state = fresh()
    with Checkpointer(run, incremental=mode, **options) as ckpt:

        def advance(*steps):
            for step in steps:
                nudge(state["w"], step)
                ckpt.save(step, state, blocking=True)
            return ckpt.wait().written_bytes

        advance.ckpt = ckpt
        yield state, advance


def counted_update(follower):
    """The report, and the stored bytes of the chunks that were read from files."""
    sizes, run = [], ReadContext.run

    def counting(self, files, patches=None):
        for reads in files:
            if not reads.from_patches:
                sizes.extend(reads.rows["stored_size"][reads.targets["row"]].tolist())
        return run(self, files, patches)

    with mock.patch.object(ReadContext, "run", counting):
        return follower.update(), sum(sizes)


def assert_equal(targets, state):
    torch.testing.assert_close(targets, state, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [None, "reuse", "delta"])
def test_it_reads_and_reports_only_what_changed(tmp_path, mode):
    follower = Follower(tmp_path / "run", targets := fresh(5))
    assert follower.update() is None
    with trainer(tmp_path / "run", mode, keep_last=1, compression="none") as (state, advance):
        advance(0)
        assert follower.update().restored == ("w", "frozen")
        assert follower.update() is None
        for step in 1, 2:
            written = advance(step)
            report, read = counted_update(follower)
            assert (report.step, report.restored) == (step, ("w",))
            assert 0 < read <= min(written, 2 * CHUNK)
            assert_equal(targets, state)


@pytest.mark.parametrize("linked", [True, False])
def test_it_catches_up_within_a_chain_and_across_its_end(tmp_path, linked):
    with links(linked), trainer(tmp_path, full_every=5, keep_last=1) as (state, advance):
        advance(0, 1)
        follower = Follower(tmp_path, targets := fresh(5))
        follower.update()
        advance(2, 3, 4)
        assert counted_update(follower)[1] < CHUNK // 4
        assert_equal(targets, state)
        advance(5, 6)
        assert counted_update(follower)[1] > CHUNK
        assert_equal(targets, state)


def test_a_target_that_was_changed_meanwhile_is_not_patched(tmp_path):
    with trainer(tmp_path) as (state, advance):
        advance(0)
        follower = Follower(tmp_path, targets := fresh(5))
        follower.update()
        targets["w"][3] += 1
        targets["frozen"][3] += 1
        advance(1)
        assert follower.update().restored == ("w", "frozen")
        assert_equal(targets, state)


def test_targets_are_hashed_where_they_now_are_and_after_their_hooks_have_run(tmp_path):
    served = torch.nn.ParameterDict(fresh(5))
    follower = Follower(tmp_path, served)
    with trainer(tmp_path) as (state, advance):
        for step in range(3):
            advance(step)
            if step == 1:
                served["w"].untyped_storage().resize_(0)
                served["w"].data = fresh(7)["w"]
            if step == 2:
                served.register_state_dict_pre_hook(lambda *_: nudge(served["frozen"].data, 0))
            follower.update()
            assert_equal({key: served[key].data for key in state}, state)


@pytest.mark.parametrize("form", ["cast", "strided", "part"])
def test_targets_of_another_form_are_followed_too(tmp_path, form):
    def view(tensor):
        return {"cast": tensor.float(), "strided": tensor, "part": tensor[7:-9]}[form]

    memory = {key: torch.zeros_like(view(tensor)) for key, tensor in fresh().items()}
    if form == "strided":
        memory = {key: tensor.repeat(2)[::2] for key, tensor in memory.items()}
    targets = {
        k: Sharded(t, [len(t) + 16], [7]) if form == "part" else t for k, t in memory.items()
    }
    follower = Follower(tmp_path, targets)
    with trainer(tmp_path) as (state, advance):
        for step, changed in enumerate([("w", "frozen"), ("w",), ("w", "frozen")]):
            advance(step)
            assert follower.update().restored == changed
            assert_equal(memory, {key: view(tensor) for key, tensor in state.items()})
            memory["frozen"][0] += step  # From the second step on, that is a change.


def test_a_damaged_step_is_raised_once_and_leaves_the_old_weights(tmp_path):
    with trainer(tmp_path, "reuse") as (state, advance):
        advance(0)
        follower = Follower(tmp_path, targets := fresh(5))
        follower.update()
        old = copy_of(targets)
        advance(1)
        damage_tensor(next(p for p in shards_in(path_of(tmp_path, 1)) if p.stat().st_nlink == 1))
        with pytest.raises(CorruptCheckpointError, match="'w'") as raised:
            follower.update()
        assert not raised.value.report.changed
        assert follower.update() is None
        assert_equal(targets, old)
        advance(2)
        assert follower.update().step == 2
        assert_equal(targets, state)


def test_a_step_that_is_pruned_while_it_is_read_gives_way_to_the_next(tmp_path):
    dry_run = Updater.dry_run
    with trainer(tmp_path, keep_last=1) as (state, advance):
        advance(0)
        pending, targets = [1], fresh(5)

        def overtaken(*args):
            if pending:
                advance(pending.pop())
            return dry_run(*args)

        with mock.patch.object(Updater, "dry_run", overtaken):
            assert Follower(tmp_path, targets).update().step == 1
        assert_equal(targets, state)


def test_without_room_to_fetch_first_it_fills_in_place(tmp_path, monkeypatch):
    follower = Follower(tmp_path, targets := fresh(5))
    with trainer(tmp_path) as (state, advance):
        for step in range(3):
            advance(step)
            with monkeypatch.context() as patch:
                patch.setenv("CKPTFAST_SNAPSHOT_BYTES", "0")
                read = counted_update(follower)[1]
            assert_equal(targets, state)
    assert read < CHUNK // 8


def test_it_follows_a_rollback_a_repeated_step_and_a_new_run(tmp_path):
    follower = Follower(run := tmp_path / "run", targets := fresh(5))
    with trainer(run) as (state, advance):
        advance(0, 1, 5)
        follower.update()
        advance.ckpt.resume(state, step=1)
        for step in 2, 3, 3, 6, 99_999_999, 100_000_000:
            with pytest.warns(CheckpointWarning) if step == 2 else contextlib.nullcontext():
                advance(step)
            assert follower.update().step == step
            assert follower.update() is None
            assert_equal(targets, state)
    shutil.rmtree(run)
    assert follower.update() is None
    with trainer(run) as (state, advance):
        advance(0)
    assert follower.update().step == 0
    assert_equal(targets, state)


def test_iterating_waits_for_each_step_and_fills_a_renamed_module(tmp_path):
    trained, served = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    follower = Follower(tmp_path, {"served": served}, rename={"model": "served"}, poll_seconds=0.01)
    with Checkpointer(tmp_path, incremental="delta") as ckpt:
        for step in range(2):
            torch.nn.init.normal_(trained.bias)
            saving = threading.Thread(target=ckpt.save, args=(step, {"model": trained, "n": step}))
            saving.start()
            report = next(iter(follower))
            saving.join()
    assert (report.step, report.restored) == (1, ("served/bias",))
    assert_equal(served.state_dict(), trained.state_dict())


def test_a_checkpoint_is_refused_in_the_place_of_a_run(tmp_path):
    ckptfast.save(fresh(), tmp_path / "one")
    with pytest.raises(ckptfast.UnsupportedFormatError, match="not the folder of a run"):
        Follower(tmp_path / "one", fresh()).update()


def test_the_folder_above_a_run_is_warned_of_once(tmp_path):
    with trainer(tmp_path / "run") as (_, advance):
        advance(0)
    follower = Follower(tmp_path, fresh())
    with pytest.warns(CheckpointWarning, match="no checkpoint to follow.*run holds steps"):
        assert follower.update() is None
    assert follower.update() is None


def test_a_link_that_leads_nowhere_is_warned_of_and_followed_once_it_is_back(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    follower = Follower(tmp_path / "link", fresh())
    with pytest.warns(CheckpointWarning, match="no checkpoint to follow.*symbolic link"):
        assert follower.update() is None
    with trainer(tmp_path / "run") as (_, advance):
        advance(0)
    assert follower.update().step == 0


def test_keys_that_the_latest_save_left_out_are_reported_and_not_filled(tmp_path):
    follower = Follower(tmp_path, targets := fresh(5))
    with trainer(tmp_path) as (state, advance):
        advance(0)
        advance.ckpt.save(1, state, select="w")
    report = follower.update()
    assert (report.restored, list(report.skipped)) == (("w",), ["frozen"])
    assert_equal(targets, {"w": state["w"], "frozen": fresh(5)["frozen"]})
