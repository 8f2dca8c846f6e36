"""Without hard links, no mishap may delete a shard that a listed step refers to."""

import contextlib
import copy
import errno
import itertools
import shutil
from unittest import mock

import pytest

from ckptfast import Checkpointer, StorageError
from ckptfast.format.names import ROOT_NAME, intent_name
from ckptfast.storage.local import LocalLocation
from tests.support.increments import (
    assert_all_load,
    needed_shards,
    shards_in,
    weights,
    without_links,
)
from tests.support.run_folders import hearing
from tests.support.storage_calls import intercepted
from tests.support.training import cut_off, path_of

STATES = {step: {"w": weights(512, step // 2)} for step in range(8)}  # Odd steps reuse.


@pytest.fixture(autouse=True)
def no_links():
    with without_links():
        yield


def save(ckpt, *steps):
    for step in steps:
        ckpt.save(step, STATES[step], blocking=True)


def write(run, *steps, after=None, **options):
    with Checkpointer(run, incremental="reuse", **options) as ckpt:
        if after is not None:
            ckpt.resume(copy.deepcopy(STATES[after]), after)
        save(ckpt, *steps)


def failing_to_open(path, times):
    real, left = LocalLocation.open, [times]

    def open_(location):
        if str(location) == str(path) and path.exists() and left[0]:
            left[0] -= 1
            raise StorageError(errno.EIO, f"Cannot open {path}")
        return real(location)

    return mock.patch.object(LocalLocation, "open", open_)


def test_a_root_that_cannot_be_read_just_after_its_commit_keeps_its_base(tmp_path):
    with failing_to_open(path_of(tmp_path, 1) / ROOT_NAME, times=1):
        write(tmp_path, 0, 1, keep_last=1)
    assert assert_all_load(tmp_path, STATES) == [1]


def test_a_root_that_cannot_be_read_for_a_while_keeps_its_base_and_no_more(tmp_path):
    write(tmp_path, 0, 1, 2)
    with Checkpointer(tmp_path, incremental="reuse", keep_last=1) as ckpt:
        with failing_to_open(path_of(tmp_path, 1) / ROOT_NAME, times=99):
            save(ckpt, 4)
        save(ckpt, 6)
    assert assert_all_load(tmp_path, STATES) == [1, 6]
    assert set(shards_in(tmp_path)) == needed_shards(tmp_path)


def test_shards_that_were_kept_for_a_damaged_root_go_once_it_is_replaced(tmp_path):
    write(tmp_path, 0, 1, 2, 3, keep_last=3)
    cut_off(path_of(tmp_path, 3) / ROOT_NAME)
    with hearing():
        write(tmp_path, 2, 3, after=1, keep_last=1)
    assert assert_all_load(tmp_path, STATES) == [3]
    assert set(shards_in(tmp_path)) == needed_shards(tmp_path)


def test_ctrl_c_at_any_storage_call_after_a_commit_loses_nothing(tmp_path):
    def is_interrupted(run, nth):
        later = []

        def hook(action, path):
            if later or (action, path) == ("committed", str(path_of(run, 1) / ROOT_NAME)):
                later.append(action)
                if len(later) == nth:
                    raise KeyboardInterrupt

        with Checkpointer(run, incremental="reuse", keep_last=2) as ckpt:
            save(ckpt, 0)
            with intercepted(hook), contextlib.suppress(KeyboardInterrupt):
                save(ckpt, 1)
            save(ckpt, 2)
        assert assert_all_load(run, STATES) == [1, 2]
        return len(later) >= nth

    assert next(n for n in itertools.count(1) if not is_interrupted(tmp_path / str(n), n)) > 2


def test_an_intent_file_that_cannot_be_read_is_not_deleted(tmp_path):
    write(tmp_path, 0, 1, keep_last=1)
    with failing_to_open(tmp_path / intent_name(0), times=1):
        write(tmp_path, 2)
    write(tmp_path, 4, keep_last=1)
    assert [path.name for path in tmp_path.glob("*step*")] == [path_of(tmp_path, 4).name]


def test_a_link_to_an_owning_step_stays_while_it_is_needed(tmp_path):
    run = tmp_path / "run"
    write(run, 0, 1)
    path_of(run, 0).symlink_to(shutil.move(path_of(run, 0), tmp_path / "other disk"))
    with hearing(), pytest.raises(StorageError, match="later steps need files behind it"):
        write(run, 0, after=1)
    write(run, 2, keep_last=2)
    assert assert_all_load(run, STATES) == [0, 1, 2]
    write(run, 4, 6, keep_last=1)
    assert assert_all_load(run, STATES) == [6]
