"""From what a user passes to a Location."""

import os
import subprocess
from pathlib import Path

import pytest

from ckptfast.storage import locate
from ckptfast.storage.redaction import without_credentials
from tests.support.storage import get, put, script


def test_spellings_of_one_path_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a b" / "é.ckpt"
    spellings = ["~/a b/é.ckpt", "./a b//é.ckpt/", path, os.fsencode(path), f"file://{path}"]
    locations = {locate(spelling) for spelling in spellings}
    monkeypatch.chdir("/")
    assert [str(location) for location in locations] == [str(path)]


def test_dots_after_a_link_go_where_the_kernel_goes(tmp_path):
    (tmp_path / "real" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "real" / "inner")
    location = locate(f"{tmp_path}/link/../x")
    put(location, b"new")
    assert (tmp_path / "real" / "x").read_bytes() == get(location) == b"new"
    assert location.identity == locate(tmp_path / "real" / "x").identity


@pytest.mark.parametrize(
    ("path", "options", "error", "message"),
    [
        (3, {}, TypeError, "not int"),
        ("", {}, ValueError, "empty"),
        ("a\0b", {}, ValueError, "NUL"),
        (Path("s3://bucket/x"), {}, ValueError, "as a str"),
        ("x", {"timeout": 0}, ValueError, "positive"),
        ("x", {"timeout": float("nan")}, ValueError, "positive"),
    ],
)
def test_bad_arguments_are_explained(path, options, error, message):
    with pytest.raises(error, match=message):
        locate(path, **options)


def test_a_local_path_imports_neither_torch_nor_fsspec():
    code = "locate('x').kind(); assert not {'torch', 'fsspec'} & set(sys.modules)"
    subprocess.run(script(code), check=True)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:pass@host/x", "sftp://host/x"),
        ("sftp://me:p@ss@host:22/x", "sftp://host:22/x"),
        ("s3://id:se/cret@bucket/x", "s3://bucket/x"),
        ("https://host/x?signature=abc&b=c", "https://host/x"),
        ("zip://a::https://token@host/x", "zip://a::https://host/x"),
        ("https://host:80/model@main/x", "https://host:80/model@main/x"),
        ("s3://bucket/12:00/lr@0.1", "s3://bucket/12:00/lr@0.1"),
    ],
)
def test_only_credentials_are_taken_out_of_a_url(url, shown):
    assert without_credentials(url) == shown
