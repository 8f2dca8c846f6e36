import copy
import errno
import io
import itertools
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import ckptfast
from ckptfast.pipeline import arena, snapshot
from ckptfast.ranks.operation import Operation
from ckptfast.runtime import background as inflight
from ckptfast.runtime import waiting
from ckptfast.saving import background
from ckptfast.saving.background import start_save
from ckptfast.saving.request import (
    Destination,
    SaveRequest,
)
from ckptfast.storage import locate
from tests.support.files import GatedFile
from tests.support.values import assert_same


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ckpt"


@pytest.fixture
def unwritable(tmp_path):
    (tmp_path / "file").touch()
    return tmp_path / "file" / "model.ckpt"


class Pause:
    """A progress function that holds the save until it is resumed."""

    def __init__(self):
        self.reached, self.resume = threading.Event(), threading.Event()

    def __call__(self, done, total):
        self.reached.set()
        assert self.resume.wait(60)


def test_values_are_those_of_the_call_while_the_optimizer_steps_on():
    model = torch.nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    optim, losses = torch.optim.AdamW(model.parameters()), []

    def step():
        loss = model(torch.randn(1, 4, 3, 3)).sum()
        loss.backward()
        optim.step()
        losses.append(loss.item())

    step()
    expected = copy.deepcopy([model.state_dict(), optim.state_dict(), losses])
    file = GatedFile()
    pending = ckptfast.save_async([model, optim, losses], file)
    assert file.reached.wait(60)
    step()
    assert not pending.done()
    with pytest.raises(TimeoutError):
        pending.result(timeout=0)
    file.gate.set()
    assert pending.result().stored_bytes == len(file.getvalue())
    assert_same(ckptfast.load(io.BytesIO(file.getvalue())), expected)


def test_an_unsupported_value_is_refused_by_the_call_itself(path):
    with pytest.raises(ckptfast.UnsupportedTypeError, match="lock"):
        ckptfast.save_async({"lock": threading.Lock()}, path)


def test_saves_commit_in_call_order(path):
    for number in range(5):
        ckptfast.save_async(torch.full((1 << (22 - 4 * number),), number), path)
    ckptfast.save("last", path)
    assert ckptfast.load(path) == "last"


def test_a_load_waits_for_a_save_to_its_path_but_not_to_another(path, tmp_path):
    ckptfast.save("old", path)
    ckptfast.save("other", tmp_path / "other")
    pause, loaded = Pause(), []
    ckptfast.save_async(torch.ones(3), path, progress=pause)
    assert pause.reached.wait(60)
    reader = threading.Thread(target=lambda: loaded.append(ckptfast.load(path)))
    reader.start()
    assert ckptfast.load(tmp_path / "other") == "other"
    pause.resume.set()
    reader.join()
    assert_same(loaded, [torch.ones(3)])


def test_a_failure_is_logged_and_raised_by_result_and_then_saves_go_on(unwritable, path, caplog):
    pending = ckptfast.save_async({}, unwritable)
    with pytest.raises(ckptfast.StorageError, match=r"model\.ckpt") as caught:
        pending.result()
    assert caught.value.errno == errno.ENOTDIR
    assert "background save failed" in caplog.text
    ckptfast.save(1, path)
    assert ckptfast.load(path) == 1


@pytest.mark.parametrize("following", [ckptfast.save, ckptfast.save_async])
def test_a_failure_that_nobody_collects_is_raised_once_by_the_next_save(
    unwritable, path, following
):
    ckptfast.save_async({}, unwritable)
    with pytest.raises(ckptfast.StorageError):
        following(1, path)
    following(2, path)
    assert ckptfast.load(path) == 2


def test_the_arena_is_reused(path):
    ckptfast.save_async(torch.ones(1 << 20), path).result()
    (first,) = arena._spare
    ckptfast.save_async(torch.ones(1 << 19), path).result()
    assert arena._spare == [first]


def test_a_parameter_may_be_cast_as_soon_as_the_call_returns(path, monkeypatch):
    weight, finish = torch.nn.Parameter(torch.ones(3).half()), snapshot.Snapshot.finish
    cast = threading.Event()
    monkeypatch.setattr(snapshot.Snapshot, "finish", lambda self: cast.wait(60) and finish(self))
    pending = ckptfast.save_async(weight, path)
    weight.data = weight.data.float()
    cast.set()
    pending.result()
    assert_same(ckptfast.load(path), torch.nn.Parameter(torch.ones(3).half()))


def with_handler_at(point, handler, call):
    """Run ``handler`` at one of the points where Python runs signal handlers. False past them."""
    files = [module.__file__ for module in (background, inflight, waiting, snapshot)]
    points = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_code.co_filename in files
        if ours and event in ("call", "c_return") and next(points) == point:
            handler()

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(points) > point


@pytest.mark.parametrize("limit", ["1MB", "64"])
@pytest.mark.parametrize("handler", ["raises", "saves"])
def test_a_signal_at_any_point_of_a_background_save_blocks_no_later_save(
    handler, limit, monkeypatch
):
    monkeypatch.setenv("CKPTFAST_SNAPSHOT_BYTES", limit)
    monkeypatch.setattr(arena, "_spare", [])
    state = [torch.ones(3), torch.ones(3)]

    def handle():
        if handler == "raises":
            raise KeyboardInterrupt
        ckptfast.save(0, io.BytesIO())

    def sweep():
        for point in itertools.count():
            if not with_handler_at(point, handle, lambda: ckptfast.save_async(state, io.BytesIO())):
                return reached.append(point)
            ckptfast.save(2, io.BytesIO())

    reached, thread = [], threading.Thread(target=sweep, daemon=True)
    thread.start()
    thread.join(60)
    assert reached > [10]


def test_a_signal_handler_may_save_at_any_point_of_a_fence(monkeypatch):
    interrupted, close = threading.Semaphore(0), snapshot.Snapshot._close_transfers

    def close_late(self):
        if self._deferred is not None:
            interrupted.acquire()
        close(self)

    def handle():
        interrupted.release()
        ckptfast.save(0, io.BytesIO())

    def sweep():
        for point in itertools.count():
            file = io.BytesIO()
            pending = start_save(
                torch.ones(9),
                SaveRequest(Operation(), [Destination(file)]),
                overlap=lambda part: True,
            )
            if not (handled := with_handler_at(point, handle, inflight.wait_for_copies)):
                interrupted.release()
            pending.result()
            assert_same(ckptfast.load(io.BytesIO(file.getvalue())), torch.ones(9))
            if not handled:
                return reached.append(point)

    monkeypatch.setattr(snapshot.Snapshot, "_close_transfers", close_late)
    reached, thread = [], threading.Thread(target=sweep, daemon=True)
    thread.start()
    thread.join(60)
    assert reached > [3]


def test_the_end_of_one_fence_does_not_close_the_copy_under_another(path, monkeypatch):
    other_fence_ended, close = threading.Event(), snapshot.Snapshot._close_transfers
    streams, calls = snapshot.current_streams, itertools.count()

    def overtaken(devices):
        if next(calls) == 0:
            inflight.wait_for_copies()
            other_fence_ended.set()
            pending.result()
        return streams(devices)

    monkeypatch.setattr(
        snapshot.Snapshot, "_close_transfers", lambda s: other_fence_ended.wait(60) and close(s)
    )
    pending = start_save(
        torch.ones(9),
        SaveRequest(Operation(), [Destination(locate(path))]),
        overlap=lambda part: True,
    )
    monkeypatch.setattr(snapshot, "current_streams", overtaken)
    inflight.wait_for_copies()
    assert other_fence_ended.is_set()
    assert_same(ckptfast.load(path), torch.ones(9))


@pytest.mark.parametrize("action", ["start another", "wait for"])
def test_a_progress_function_cannot_wait_for_its_own_save(path, action):
    pause = Pause()

    def progress(done, total):
        pause(done, total)
        pending.result() if action == "wait for" else ckptfast.save_async(1, io.BytesIO())

    pending = ckptfast.save_async(torch.ones(3), path, progress=progress)
    pause.resume.set()
    with pytest.raises(RuntimeError, match=f"progress .* cannot {action}"):
        pending.result(timeout=60)
    assert not path.exists()


@pytest.mark.parametrize("overlap", [None, lambda part: True])
def test_a_dropped_tensor_is_freed_before_the_write_ends(path, overlap):
    pause, state = Pause(), {"gathered": torch.ones(1000)}
    storage = StorageWeakRef(state["gathered"].untyped_storage())
    pending = start_save(
        state, SaveRequest(Operation(progress=pause), [Destination(locate(path))]), overlap=overlap
    )
    state.clear()
    assert pause.reached.wait(60)
    freed = storage.expired()
    pause.resume.set()
    pending.result()
    assert freed
    assert_same(ckptfast.load(path), {"gathered": torch.ones(1000)})


def test_a_deferred_tensor_that_changes_before_the_fence_fails_the_save(path, monkeypatch):
    tensor, finish = torch.ones(10), snapshot.Snapshot.finish
    monkeypatch.setattr(snapshot.Snapshot, "finish", lambda self: (tensor.add_(1), finish(self))[1])
    pending = start_save(
        tensor, SaveRequest(Operation(), [Destination(locate(path))]), overlap=lambda part: True
    )
    with pytest.raises(ckptfast.CheckpointError, match="overlap=True"):
        pending.result()
    assert not path.exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_save_harms_neither_side(path, tmp_path):
    pause, tensor = Pause(), torch.arange(1 << 14)
    pending = ckptfast.save_async(tensor, path, progress=pause)
    assert pause.reached.wait(60)
    batches = list(torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=2))
    if (child := os.fork()) == 0:
        status = 1
        try:
            ckptfast.save_async(tensor + 1, tmp_path / "child").result()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    pause.resume.set()
    pending.result()
    assert len(batches) == 4
    assert_same([ckptfast.load(path), ckptfast.load(tmp_path / "child")], [tensor, tensor + 1])


EXIT_MID_SAVE = """
import sys, threading, torch, ckptfast
def after_the_script_ends(done, total):
    threading.main_thread().join()
    if sys.argv[2] == "fail":
        raise OSError("the disk is on fire")
ckptfast.save_async(torch.ones(1000), sys.argv[1], progress=after_the_script_ends)
"""


@pytest.mark.parametrize("outcome", ["commit", "fail"])
def test_a_script_that_ends_mid_save_commits_or_fails_loudly(path, outcome):
    command = [sys.executable, "-c", EXIT_MID_SAVE, path, outcome]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if outcome == "commit":
        assert run.returncode == 0, run.stderr
        assert ckptfast.load(path).eq(1).all()
    else:
        assert run.returncode == 1
        assert "the disk is on fire" in run.stderr
        assert not os.listdir(path.parent)


def test_a_save_from_an_exit_handler_commits(path):
    script = (
        "import atexit, sys, time, ckptfast\n"
        "slow = lambda *_: time.sleep(0.5)\n"
        "atexit.register(lambda: ckptfast.save_async(b'x' * 9999, sys.argv[1], progress=slow))\n"
        "import torch"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)
    assert ckptfast.load(path) == b"x" * 9999
