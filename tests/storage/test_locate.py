"""From what a user passes to a Location."""

import os
import subprocess
from pathlib import Path

import pytest

from ckptfast.storage import locate
from ckptfast.storage.urls import without_credentials
from tests.support.storage import get, put, script


def test_spellings_of_one_path_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a b" / "é.ckpt"
    spellings = ["~/a b/é.ckpt", "./a b//é.ckpt/", path, os.fsencode(path), f"file://{path}"]
    spellings += [path.as_uri(), f"FILE://{path}", f"file:{path}", f"file://localhost{path}"]
    spellings += [f"local://{path}", "file://./a%20b/%C3%A9.ckpt", "file://~/a b/é.ckpt"]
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


@pytest.mark.parametrize(
    "path",
    [
        *map(Path, ["sftp://me:hunter2@host/a", "hf://org/m", "S3://bucket/a", "file:///tmp/a"]),
        *map(Path, ["custom://me:hunter2@host/a", "simplecache::gs://bucket/a"]),
        *[" s3://bucket/a", "\ufeffs3://bucket/a", "'s3://bucket/a'", "memory://a\n"],
        *["s3:/bucket/a", "s3//bucket/a", "s3;//bucket/a", "s3 ://bucket/a", "s3:\\\\bucket"],
        *["runs/s3://bucket/a", "/data/sftp:/me:hunter2@host/a", "sftp:me:hunter2@host/a"],
        *["me@host:/data/a", "file://me:hunter2@host/a", "file://tmp/a", "file://"],
    ],
)
def test_a_mistyped_url_is_refused_without_its_password(path):
    with pytest.raises(ValueError, match="URL") as caught:
        locate(path)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "name",
    [
        *["12:00:00/a", "2027-01-01T12:00/a", "llama3:8b/a", "hf:gpt2/a", "notes:/a", "logs:/a"],
        *["lr=0.1,opt:adam@3/a", "model:v1@best", "s3/a", "file:a", "a%20b", " a", "C:/a"],
    ],
)
def test_a_local_name_may_hold_a_colon(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert {str(locate(path)) for path in (name, Path(name), tmp_path / name)} == {
        f"{tmp_path}/{name}"
    }


def test_a_folder_that_is_named_like_a_url_opens_by_its_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hf:").mkdir()
    assert str(locate(tmp_path / "hf:" / "a")) == f"{tmp_path}/hf:/a"
    with pytest.raises(ValueError, match="absolute path"):
        locate(Path("hf://a"))


def test_a_file_url_is_not_decoded_past_a_folder_that_exists(tmp_path):
    (tmp_path / "a%20b").mkdir()
    with pytest.raises(ValueError, match="plain path"):
        locate(f"file://{tmp_path}/a%20b")
    assert str(locate((tmp_path / "a%20b").as_uri())) == f"{tmp_path}/a%20b"


def test_a_scheme_may_be_in_upper_case():
    assert str(locate("MEMORY://Runs/A")) == "memory://Runs/A"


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
