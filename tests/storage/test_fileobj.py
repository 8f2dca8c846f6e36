"""File objects of every shape."""

import errno
import gzip
import io
import os
import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ckptfast.errors import StorageError
from ckptfast.storage import fileobj

DATA = random.Random(0).randbytes(200_000)


class Trickle(io.RawIOBase):
    """Cannot seek, and moves only a little at a time."""

    def __init__(self, data=b""):
        self.data = bytearray(data)

    def write(self, data):
        self.data += data[:3000]
        return min(len(data), 3000)

    def read(self, size):
        piece, self.data = self.data[: min(size, 3000)], self.data[min(size, 3000) :]
        return bytes(piece)


class Hoarder:
    """Has only write(), which returns nothing and keeps its argument."""

    def __init__(self):
        self.pieces = []

    def write(self, data):
        self.pieces.append(data)


def write(file, data, timeout=30):
    writer = fileobj.writer(file, timeout)
    writer.write(data)
    writer.commit()


def test_paths_are_not_file_objects():
    assert not any(map(fileobj.is_file_object, ["x", b"x", Path("x"), None]))
    assert all(map(fileobj.is_file_object, [io.BytesIO(), Hoarder(), io.StringIO()]))


def test_short_writes_lose_nothing():
    write(file := Trickle(), memoryview(DATA))
    assert file.data == DATA


def test_a_file_may_keep_what_it_is_given():
    buffer = bytearray(b"new")
    write(file := Hoarder(), memoryview(buffer))
    buffer[:] = b"old"
    assert file.pieces == [b"new"]


def test_a_real_file_is_appended_to_flushed_and_left_open(tmp_path):
    with open(tmp_path / "x", "wb") as file:
        file.write(b"prefix")
        write(file, b"new")
        assert (tmp_path / "x").read_bytes() == b"prefixnew"


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_nonblocking_pipe_carries_everything(buffering):
    ends = os.pipe2(os.O_NONBLOCK)
    with open(ends[0], "rb", buffering) as source, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(fileobj.reader, source, 30)
        with open(ends[1], "wb", buffering) as sink:
            write(sink, DATA)
        assert reading.result().read(0, len(DATA)) == DATA
        reading.result().close()


@pytest.mark.parametrize("skipped", [0, 5])
@pytest.mark.parametrize("kind", ["memory", "file", "unlinked", "gzip", "trickle"])
def test_reading_starts_at_the_current_position(tmp_path, kind, skipped):
    (tmp_path / "x").write_bytes(DATA)
    file = {
        "memory": lambda: io.BytesIO(DATA),
        "file": lambda: (tmp_path / "x").open("rb"),
        "unlinked": tempfile.TemporaryFile,
        "gzip": lambda: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(DATA))),
        "trickle": lambda: Trickle(DATA),
    }[kind]()
    with file, ThreadPoolExecutor(4) as pool:
        if kind == "unlinked":
            file.write(DATA)
            file.seek(0)
        file.read(skipped)
        reader = fileobj.reader(file, 30)
        assert reader.size == len(DATA) - skipped
        starts = range(190_000, -1, -10_000)
        found = pool.map(lambda start: reader.read(start, 9000), starts)
        assert list(found) == [DATA[skipped + start :][:9000] for start in starts]
        with pytest.raises(StorageError):
            reader.read(reader.size - 1, 2)
        reader.close()
        assert file.read(1) == b""


@pytest.mark.parametrize("use", [fileobj.reader, fileobj.writer])
def test_a_text_or_closed_file_is_refused(use):
    with tempfile.NamedTemporaryFile("w+") as text:
        for file in (text, io.StringIO()):
            with pytest.raises(TypeError, match="text mode"):
                use(file, 30)
    (closed := io.BytesIO()).close()
    with pytest.raises(StorageError, match="closed"):
        use(closed, 30)


def test_a_file_open_the_other_way_is_refused(tmp_path):
    with open(tmp_path / "x", "wb") as file, pytest.raises(StorageError, match="'rb'"):
        fileobj.reader(file, 30)
    with open(tmp_path / "x", "rb") as file, pytest.raises(StorageError, match="'wb'"):
        fileobj.writer(file, 30)


def test_a_pipe_with_no_reader_reports_its_errno():
    source, sink = os.pipe()
    os.close(source)
    with open(sink, "wb", 0) as file, pytest.raises(StorageError) as caught:
        write(file, b"new")
    assert caught.value.errno == errno.EPIPE


@pytest.mark.parametrize("blocks", [True, False])
def test_a_file_that_takes_nothing_times_out(blocks):
    file, release = Hoarder(), threading.Event()
    file.write = lambda _: release.wait() if blocks else 0
    with pytest.raises(StorageError) as caught:
        write(file, b"new", timeout=0.05)
    release.set()
    assert caught.value.errno == errno.ETIMEDOUT
