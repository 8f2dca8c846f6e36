import errno
import fcntl
import mmap
import os
import random
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch

import ckptfast
from ckptfast.errors import CheckpointNotFoundError, StorageError
from ckptfast.storage import local, locate
from ckptfast.storage.pages import Pages
from ckptfast.storage.zero_copy import map_range
from tests.reliability.harness import disks
from tests.support import increments

MIB = 1 << 20


@pytest.fixture
def pages(memory_folder):
    pages = Pages(str(memory_folder), 60)
    yield pages
    pages.close()


@pytest.fixture
def small_tmpfs(tmp_path):
    if not disks.can_mount(tmp_path, "tmpfs"):
        pytest.skip("needs the right to mount a tmpfs")
    with disks.small_disk(tmp_path, "tmpfs") as point:
        yield point


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def by_write(place, data, expected=None):
    with place.create(len(data) if expected is None else expected) as handle:
        for at in range(0, len(data), 700_001):
            handle.write(data[at : at + 700_001])
        handle.commit()


def by_reserve(place, data):
    with place.create(len(data)) as handle:
        handle.reserve(len(data))[:] = data
        handle.commit()


def by_engine(place, data):
    ckptfast.save({"x": torch.frombuffer(bytearray(data), dtype=torch.uint8)}, place)


def held(place, write):
    if write is not by_engine:
        return Path(str(place)).read_bytes()
    assert ckptfast.verify(str(place)).ok
    return ckptfast.load(str(place))["x"].numpy().tobytes()


def inode(place):
    return os.stat(str(place)).st_ino


def spare(pages, size, name="old"):
    by_write(pages.folder / name, noise(size, 99))
    number = inode(pages.folder / name)
    (pages.folder / name).remove()
    return number


def pinned(folder, pid="self"):
    """What the process has open or mapped below the folder."""
    names = Path(f"/proc/{pid}/maps").read_text().splitlines()
    names += [os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
    return [name for name in names if str(folder) in name]


WRITES = pytest.mark.parametrize("write", [by_write, by_reserve, by_engine])


@WRITES
def test_a_state_that_grows_and_shrinks_is_written_over_the_same_pages(pages, write):
    first = spare(pages, 3 * MIB)
    for step, size in enumerate([3 * MIB, 3 * MIB + 5, 2 * MIB - 1, 7 * MIB + 3, 4 * MIB]):
        place, data = pages.folder / f"step-{step}" / "shard", noise(size, step)
        write(place, data)
        assert (inode(place), pages.spare_bytes()) == (first, 0)
        assert held(place, write) == data
        size = os.stat(str(place)).st_size
        place.remove()
        assert (place.parent.children(), pages.spare_bytes()) == ([], size)


@pytest.mark.parametrize("size", [0, 10, 2 * MIB, 5 * MIB])
def test_a_wrong_estimate_still_gives_the_exact_file(pages, size):
    spare(pages, 3 * MIB)
    by_write(pages.folder / "new", noise(size), expected=3 * MIB)
    assert held(pages.folder / "new", by_write) == noise(size)


def test_a_manifest_may_outgrow_the_mapping(pages):
    spare(pages, MIB)
    state = {"x": torch.ones(MIB // 4), "text": noise(3 * MIB).hex()}
    ckptfast.save(state, pages.folder / "new")
    assert ckptfast.verify(str(pages.folder / "new")).ok
    assert ckptfast.load(pages.folder / "new")["text"] == state["text"]


@pytest.mark.parametrize("compression", ["auto", "none", "fast", "max"])
def test_only_a_compression_that_is_asked_for_is_done(pages, compression):
    first, place = spare(pages, 3 * MIB), pages.folder / "new"
    state = {"x": torch.arange(MIB) % 7.0, "odd": torch.ones(3, dtype=torch.uint8)}
    result = ckptfast.save(state, place, compression=compression)
    assert (inode(place), os.stat(str(place)).st_size) == (first, result.stored_bytes)
    assert (result.stored_bytes > result.raw_bytes) == (compression in ("auto", "none"))
    assert ckptfast.verify(str(place)).ok
    torch.testing.assert_close(ckptfast.load(place), state, rtol=0, atol=0)


@pytest.mark.parametrize("incremental", ["reuse", "delta"])
def test_incremental_saves_stay_small_and_leave_a_large_spare_alone(pages, incremental):
    state = {"frozen": increments.weights(8 * MIB, 0), "w": increments.weights(2 * MIB, 1)}
    saved = {}
    with ckptfast.Checkpointer(pages.folder / "run", incremental=incremental) as ckpt:
        for step in range(4):
            if step == 1:
                spare(pages, 10 * MIB)
            increments.nudge(state["w"], step)
            ckpt.save(step, state, blocking=True)
            saved[step] = increments.copy_of(state)
        assert ckpt.wait().written_bytes < (MIB if incremental == "delta" else 3 * MIB)
    assert pages.spare_bytes() == 10 * MIB
    assert increments.assert_all_load(str(pages.folder / "run"), saved) == [0, 1, 2, 3]


def test_a_nan_is_found_in_the_copy(pages):
    values = torch.zeros(MIB)
    assert ckptfast.save({"x": values}, pages.folder / "a").finite
    values[-1] = float("nan")
    assert not ckptfast.save({"x": values}, pages.folder / "a").finite


def test_a_tensor_that_changes_meanwhile_cannot_break_the_checksums(pages):
    values, stop = torch.zeros(2 * MIB), threading.Event()

    def change():
        while not stop.is_set():
            values.data[5_000:60_000].add_(1)  # Neither counted nor among the places sampled.

    changer = threading.Thread(target=change)
    changer.start()
    try:
        for _ in range(10):
            ckptfast.save({"x": values}, pages.folder / "a")
            assert ckptfast.verify(str(pages.folder / "a")).ok
            (pages.folder / "a").remove()
    finally:
        stop.set()
        changer.join()


@WRITES
@pytest.mark.parametrize("size", [100, MIB + MIB // 2])
def test_a_spare_is_not_wasted_on_a_much_smaller_file(pages, write, size):
    spare(pages, 4 * MIB)
    (by_write if size < MIB else write)(pages.folder / "small", noise(size))
    assert pages.spare_bytes() == 4 * MIB


def test_the_closest_spare_is_taken(pages):
    sizes = [2 * MIB, 3 * MIB, 4 * MIB]
    for size in sizes:
        by_write(pages.folder / str(size), noise(size))
    wanted = inode(pages.folder / str(3 * MIB))
    for size in sizes:
        (pages.folder / str(size)).remove()
    by_write(pages.folder / "new", noise(3 * MIB + 9))
    assert inode(pages.folder / "new") == wanted


def test_each_rank_gets_back_its_own_file(pages):
    ranks = [pages, Pages(str(pages.folder), 60), Pages(str(pages.folder), 60)]
    for n, rank in enumerate(ranks):
        by_write(rank.folder / f"old-{n}", noise(2 * MIB))
    before = [inode(pages.folder / f"old-{n}") for n in range(3)]
    for n in range(3):
        (pages.folder / f"old-{n}").remove()
    ranks[1].close()  # Anyone may have the file of a rank that has gone.
    for n in 2, 0, 1:
        by_write(ranks[n].folder / f"new-{n}", noise(2 * MIB, n))
    assert [inode(pages.folder / f"new-{n}") for n in range(3)] == before


@pytest.mark.parametrize("how", ["open", "mapped", "process", "link", "late link", "view", "sent"])
def test_a_file_that_is_still_needed_is_not_reused(pages, how):
    old, data = pages.folder / "old", noise(2 * MIB)
    path, link = Path(str(old)), Path(str(pages.folder / "link"))
    with old.create(len(data)) as handle:
        view = handle.reserve(len(data))
        view[:] = data
        handle.commit()
    with path.open("rb") as file:
        if how == "open":
            kept = os.fdopen(os.dup(file.fileno()), "rb")
        elif how == "mapped":
            kept = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        elif how == "sent":
            view = map_range(file.fileno(), 0, len(data))
        elif how == "process":  # It stops when the pipe is full.
            cat = subprocess.Popen(["cat"], stdin=file, stdout=subprocess.PIPE)
    if how == "link":
        link.hardlink_to(path)
    if how not in ("view", "sent"):
        del view
    old.remove()
    if how == "late link":
        link.hardlink_to(*path.parent.glob(".spare/*"))
    by_write(pages.folder / "new", noise(2 * MIB, 1))

    if how in ("open", "mapped"):
        with kept:
            assert kept.read() == data
    elif how == "process":
        assert cat.communicate()[0] == data
    else:
        assert (link.read_bytes() if "link" in how else bytes(view)) == data


def test_an_open_that_breaks_the_lease_sends_no_deadly_signal_and_stops_the_reuse(
    pages, monkeypatch
):
    first, real = spare(pages, 2 * MIB), fcntl.fcntl

    def open_after_the_lease(fd, command, *arguments):
        answer = real(fd, command, *arguments)
        if (command, *arguments) == (fcntl.F_SETLEASE, fcntl.F_WRLCK):
            with pytest.raises(BlockingIOError):
                os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_NONBLOCK)
        return answer

    monkeypatch.setattr(fcntl, "fcntl", open_after_the_lease)
    by_write(pages.folder / "new", noise(2 * MIB))
    assert inode(pages.folder / "new") != first


def test_a_reader_whose_file_is_removed_in_the_middle_of_open_finds_none(pages, monkeypatch):
    old, real = pages.folder / "old", os.open
    by_write(old, noise(2 * MIB))

    def slow_open(path, flags, *arguments):
        if path != str(old):
            return real(path, flags, *arguments)
        found = real(path, os.O_PATH)  # As the kernel has it, between the lookup and the open.
        old.remove()
        by_write(pages.folder / "new", noise(2 * MIB, 1))
        try:
            return real(f"/proc/self/fd/{found}", flags)
        finally:
            os.close(found)

    monkeypatch.setattr(local.os, "open", slow_open)
    with pytest.raises(CheckpointNotFoundError):
        locate(str(old)).open()


def test_without_leases_nothing_is_reused_and_no_spare_stays(pages, monkeypatch):
    first, real = spare(pages, 2 * MIB), fcntl.fcntl

    def refuse(fd, command, *arguments):
        if command == fcntl.F_SETLEASE:
            raise OSError(errno.EINVAL, "no leases")
        return real(fd, command, *arguments)

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    by_write(pages.folder / "new", noise(2 * MIB))
    assert inode(pages.folder / "new") != first
    assert pages.spare_bytes() == 0


@WRITES
def test_a_spare_that_was_cut_and_has_holes_is_filled_again(pages, write):
    first = spare(pages, 3 * MIB)
    (path,) = Path(str(pages.folder)).glob(".spare/*")
    os.truncate(path, 10)
    os.truncate(path, 2 * MIB)
    write(pages.folder / "new", noise(3 * MIB))
    assert inode(pages.folder / "new") == first
    assert held(pages.folder / "new", write) == noise(3 * MIB)


def test_an_aborted_file_leaves_nothing(pages):
    spare(pages, 2 * MIB)
    with (pages.folder / "new").create(2 * MIB) as handle:
        handle.write(b"x")
    assert (pages.folder.children(), pages.spare_bytes()) == ([".spare"], 0)
    assert not pinned(pages.folder)


@pytest.mark.parametrize("how", ["deleted", "replaced", "dropped", "closed"])
def test_the_memory_of_a_file_that_is_gone_is_let_go(pages, how):
    old = pages.folder / "old"
    by_engine(old, noise(2 * MIB))
    assert pinned(pages.folder)
    if how == "deleted":
        os.unlink(str(old))
    elif how == "replaced":
        locate(str(old)).publish(b"other")
    elif how == "dropped":
        old.remove()
        pages.drop_spares()
        assert pages.folder.children() == []
    else:
        pages.close()
    if how in ("deleted", "replaced"):
        (pages.folder / "root").publish(b"small")
    assert not pinned(pages.folder)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_inherits_nothing(pages):
    by_engine(pages.folder / "kept", noise(2 * MIB))
    with (pages.folder / "open").create(2 * MIB) as handle:
        view = handle.reserve(2 * MIB)
        if (child := os.fork()) == 0:
            os._exit(len(pinned(pages.folder)))
        assert os.waitpid(child, 0)[1] == 0
        view[-1] = 1


@WRITES
def test_a_full_tmpfs_is_an_error_and_no_signal(small_tmpfs, write):
    pages = Pages(str(small_tmpfs), 60)
    room = shutil.disk_usage(small_tmpfs).free
    spare(pages, room // 2)
    assert shutil.disk_usage(small_tmpfs).free == room // 2
    with pytest.raises(StorageError) as caught:
        write(pages.folder / "new", noise(room + MIB))
    assert caught.value.errno == errno.ENOSPC
    del caught
    write(pages.folder / "new", noise(room - MIB))
    assert held(pages.folder / "new", write) == noise(room - MIB)


def test_a_spare_that_does_not_fit_gives_way_when_room_is_short(small_tmpfs):
    pages = Pages(str(small_tmpfs), 60)
    spare(pages, shutil.disk_usage(small_tmpfs).free - MIB)
    by_engine(pages.folder / "new", noise(2 * MIB))
    assert pages.spare_bytes() == 0


def test_on_a_disk_it_is_an_ordinary_folder(tmp_path):
    pages = Pages(str(tmp_path), 60)
    if pages.in_memory():
        pytest.skip("the temporary folder is in memory")
    with (pages.folder / "a").create(2 * MIB) as handle:
        assert handle.reserve(2 * MIB) is None
        handle.write(noise(2 * MIB))
        handle.commit()
    assert (pages.folder / "a") == locate(tmp_path / "a")
    assert not pinned(tmp_path)
    (pages.folder / "a").remove()
    assert pages.folder.children() == []
