"""fsspec file systems other than S3."""

import errno
import secrets
import tarfile
import threading
import traceback
import zipfile
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ckptfast.errors import (
    CheckpointNotFoundError,
    CommitUnknownError,
    CoordinationError,
    StorageError,
)
from ckptfast.runtime.waiting import in_parallel
from ckptfast.storage import locate
from ckptfast.storage.base import ReplacedError
from ckptfast.storage.host import this_process
from tests.support.storage import get, put, serving


@pytest.fixture
def folder():
    url = f"memory://{secrets.token_hex(4)}"
    put(locate(f"{url}/x"), b"old")
    yield locate(url)
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_file_appears_only_at_commit(folder):
    for end, content in [("abort", b"old"), ("commit", b"new")]:
        writer = (folder / "x").create()
        writer.write(memoryview(b"new"))
        assert get(folder / "x") == b"old"
        getattr(writer, end)()
        assert (folder.children(), get(folder / "x")) == (["x"], content)


def test_files_and_folders_come_and_go(folder):
    file = folder / "run[1]" / "*"
    put(file, b"")
    assert locate(f"{file}/") == file
    assert (file.kind(), file.parent.kind(), file.children()) == ("file", "folder", [])
    with pytest.raises(StorageError, match="is a folder"):
        file.parent.create()
    for location in (file.parent, file, file, file.parent):
        location.remove()
    assert folder.children() == ["x"]
    with pytest.raises(CheckpointNotFoundError):
        file.open()


def test_a_reader_notices_a_replacement_of_the_same_size(folder):
    reader = (folder / "x").open()
    put(folder / "x", b"new")
    with pytest.raises(ReplacedError):
        reader.read(0, 3)


def test_only_dead_writers_are_swept(folder):
    me = this_process()
    kept = f".{'0' * 12}-{me.namespace}-{me.pid}-1.00000000.ckptfast-tmp"
    for name in (kept, f".{me.boot}-{me.namespace}-{me.pid}-1.00000000.ckptfast-tmp"):
        fsspec.filesystem("memory").pipe_file(str(folder / name), b"")
    put(folder / "x", b"new")
    assert folder.children() == [kept, "x"]


def test_a_lock_has_one_holder(folder):
    lock = folder / ".lock"
    with lock.lock(), pytest.raises(CoordinationError), lock.lock():
        pass
    assert folder.children() == ["x"]


def test_a_failed_publication_is_an_unknown_commit_that_shows_no_secret(folder, monkeypatch):
    def fail(self, source, destination):
        raise RuntimeError(f"bad token {self.storage_options['token']}")

    monkeypatch.setattr(MemoryFileSystem, "cp_file", fail)
    secret = secrets.token_hex(8)
    with pytest.raises(CommitUnknownError, match="bad token") as caught:
        put(locate(f"{folder}/x", storage_options={"token": secret}), b"new")
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert folder.children() == ["x"]


def test_storage_that_cannot_copy_is_known_to_be_unchanged(folder, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "cp_file", fsspec.AbstractFileSystem.cp_file)
    with pytest.raises(StorageError) as caught:
        put(folder / "x", b"new")
    assert (type(caught.value), caught.value.errno) == (StorageError, errno.ENOTSUP)
    assert (folder.children(), get(folder / "x")) == (["x"], b"old")


def test_a_stuck_call_times_out(folder, monkeypatch):
    location, release = locate(str(folder), timeout=0.3), threading.Event()
    monkeypatch.setattr(MemoryFileSystem, "ls", lambda *_, **__: release.wait())
    with pytest.raises(StorageError) as caught:
        location.children()
    release.set()
    assert caught.value.errno == errno.ETIMEDOUT


def test_storage_with_no_atomic_replacement_is_read_but_not_written(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("x", b"old")
    location = locate(f"zip://x::{tmp_path}/a.zip")
    assert get(location) == b"old"
    with pytest.raises(StorageError, match="atomically"):
        location.create()


class Ranges(BaseHTTPRequestHandler):
    def do_GET(self):
        status = {"/x": 206, "/private": 403}.get(self.path.partition("?")[0], 404)
        first, _, last = self.headers.get("Range", "bytes=0-9")[6:].partition("-")
        body = b"0123456789"[int(first) : int(last) + 1]
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def test_a_signed_http_url_is_read_and_a_refusal_is_not_taken_for_absence():
    signature = secrets.token_hex(8)
    with serving(Ranges) as site:
        location = locate(f"{site}/x?signature={signature}")
        assert (str(location), location.open().read(2, 3)) == (f"{site}/x", b"234")
        assert locate(f"{site}/missing").kind() is None
        with pytest.raises(StorageError, match="403") as caught:
            locate(f"{site}/private?signature={signature}").kind()
    assert signature not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("etag", [{}, {"ETag": '"same"'}])
def test_http_goes_by_the_time_only_without_an_etag(etag):
    headers = {"Last-Modified": "Mon, 01 Jun 2026 10:00:00 GMT", **etag}

    class Dated(Ranges):
        def end_headers(self):
            for name, value in headers.items():
                self.send_header(name, value)
            super().end_headers()

    with serving(Dated) as site:
        reader = locate(f"{site}/x").open()
        assert reader.read(0, 2) == b"01"
        headers["Last-Modified"] = "Mon, 01 Jun 2026 10:00:01 GMT"
        with nullcontext() if etag else pytest.raises(ReplacedError):
            assert reader.read(2, 2) == b"23"


def test_threads_do_not_share_the_position_in_a_tar_file(tmp_path):
    data = secrets.token_bytes(4 << 20)
    (tmp_path / "x").write_bytes(data)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "x", "x")
    reader, step = locate(f"tar://x::{tmp_path}/a.tar").open(), 16 << 10
    pieces = in_parallel(lambda offset: reader.read(offset, step), range(0, len(data), step))
    assert b"".join(pieces) == data


def test_an_unknown_scheme_is_named_without_its_password():
    with pytest.raises(StorageError, match=r"nonesuch://host/x.*install") as caught:
        locate("nonesuch://me:hidden@host/x")
    assert "hidden" not in str(caught.value)
