"""Throttling, broken connections and refusals, injected between the client and the store."""

import errno
import logging
import math
import random
import sys
import traceback

import pytest

from ckptfast.errors import CheckpointNotFoundError, CommitUnknownError, StorageError
from ckptfast.storage import locate
from ckptfast.storage.s3 import client
from ckptfast.storage.s3 import writer as s3_writer
from tests.support.s3 import HOST, KEY, SECRET, TOKEN, free_ports
from tests.support.storage import get, put

LARGE = random.Random(1).randbytes(6 << 20)
SLOW_DOWN = (503, "SlowDown")
FINAL_REQUESTS = [
    pytest.param("put", b"new", id="put"),
    pytest.param("complete", LARGE, id="complete"),
]


@pytest.mark.parametrize("fault", [SLOW_DOWN, (500, "InternalError"), "drop"])
def test_every_request_is_retried(s3, at, fault):
    operations = ["list", "begin", "part", "complete", "put", "get", "head", "delete"]
    rules = [s3.proxy.inject(fault, operation, times=2) for operation in operations]
    put(at("large"), LARGE)
    put(at("small"), b"new")
    assert (get(at("large")), get(at("small")), at("small").kind()) == (LARGE, b"new", "file")
    at("small").remove()
    assert (s3.objects(), s3.open_uploads()) == (["large"], [])
    assert [rule.hits for rule in rules] == [2] * len(operations)


def test_a_read_that_is_cut_resumes_where_it_stopped(s3, at):
    s3.put("x", LARGE)
    handle = at("x").open()
    s3.proxy.inject("cut", "get", times=3)
    assert handle.read(0, len(LARGE)) == LARGE
    assert not s3.proxy.requests[-1].headers["range"].startswith("bytes=0-")


def test_a_stalled_connection_is_replaced(s3, at, monkeypatch):
    assert at("x").kind() is None
    monkeypatch.setattr(client, "_STALLED_SECONDS", 0.5)
    s3.proxy.inject("hang", "put")
    put(at("x"), b"new")
    assert s3.get("x") == b"new"


@pytest.mark.parametrize(("fault", "cause"), [(SLOW_DOWN, "SlowDown"), ("hang", "silent")])
def test_a_store_that_never_recovers_times_out(s3, at, fault, cause):
    s3.put("x", b"old")
    s3.proxy.inject(fault, "get", times=math.inf)
    with pytest.raises(StorageError, match=f"{s3.url('x')}.*{cause}") as caught:
        at("x", timeout=0.5).open()
    assert caught.value.errno == errno.ETIMEDOUT
    assert s3.proxy.count("get") <= 9  # pauses that double from 2.5 ms allow no more


@pytest.mark.parametrize("operation", ["begin", "part", "complete"])
def test_a_refused_upload_is_aborted_and_the_old_object_stays(s3, at, operation):
    s3.put("x", b"old")
    s3.proxy.inject((403, "QuotaExceeded"), operation)
    with pytest.raises(StorageError, match="QuotaExceeded") as caught:
        put(at("x"), LARGE)
    assert caught.value.errno == errno.ENOSPC
    assert (s3.get("x"), s3.open_uploads()) == (b"old", [])


def test_an_upload_that_could_not_be_aborted_is_swept_later(s3, at, caplog, monkeypatch):
    monkeypatch.setattr("ckptfast.storage.s3.writer.CLEANUP_SECONDS", 0.5)
    s3.proxy.inject((403, "AccessDenied"), "complete")
    s3.proxy.inject(SLOW_DOWN, "abort", times=math.inf)
    with pytest.raises(StorageError, match="AccessDenied"):
        put(at("x"), LARGE)
    assert s3.open_uploads() == ["x"]
    assert "AbortIncompleteMultipartUpload" in caplog.text
    s3.proxy.reset()
    put(at("y"), b"")
    assert s3.open_uploads() == []


@pytest.mark.parametrize(("operation", "data"), FINAL_REQUESTS)
def test_a_lost_final_answer_is_settled_by_looking(s3, at, operation, data):
    s3.proxy.inject("lose", operation, times=math.inf)
    put(at("x"), data)
    assert s3.get("x") == data


@pytest.mark.parametrize(("operation", "data"), FINAL_REQUESTS)
def test_a_final_request_that_cannot_be_settled_says_so(s3, at, operation, data):
    s3.put("x", b"old")
    s3.proxy.inject("drop", operation, times=2)
    s3.proxy.inject((403, "ExpiredToken"), operation)
    with pytest.raises(CommitUnknownError, match=s3.url("x")):
        put(at("x"), data)
    assert (s3.get("x"), s3.open_uploads()) == (b"old", [])


def test_an_error_inside_a_200_answer_is_not_success(s3, at):
    s3.proxy.inject((200, "InternalError"), "complete")
    put(at("x"), LARGE)
    assert s3.get("x") == LARGE


@pytest.mark.parametrize(
    ("code", "number"),
    [("InvalidPart", errno.EIO), ("AccessDenied", errno.EACCES), ("NoSuchUpload", errno.ENOENT)],
)
def test_a_permanent_error_inside_a_200_answer_is_not_retried(s3, at, code, number):
    s3.put("x", b"old")
    s3.proxy.inject((200, code), "complete")
    with pytest.raises(StorageError, match=code) as caught:
        put(at("x"), LARGE)
    assert (caught.value.errno, s3.get("x"), s3.open_uploads()) == (number, b"old", [])


@pytest.mark.parametrize("method", ["kind", "children", "open", "create", "remove"])
def test_a_wrong_clock_is_not_blamed_on_the_credentials(s3, at, method):
    s3.proxy.inject((403, "RequestTimeTooSkewed"), times=math.inf)
    with pytest.raises(StorageError, match="clock") as caught:
        getattr(at("x"), method)()
    assert "credentials" not in str(caught.value)


@pytest.mark.parametrize("when", ["before opening", "while reading"])
def test_an_archived_object_is_called_that(s3, at, when):
    s3.put("x", LARGE)
    handle = at("x").open()
    s3.proxy.inject((403, "InvalidObjectState"), "get")
    with pytest.raises(StorageError, match=r"archived.*restore-object") as caught:
        at("x").open() if when == "before opening" else handle.read(0, 10)
    assert caught.value.errno == errno.ENOMEDIUM


def test_a_kms_refusal_names_the_permissions(s3, at):
    s3.proxy.inject((403, "AccessDenied", "Not authorized to perform: kms:Decrypt"), "part")
    with pytest.raises(StorageError, match="kms:GenerateDataKey and kms:Decrypt"):
        put(at("x"), LARGE)


def test_the_remedy_for_a_store_with_few_parts_works(s3, at, monkeypatch):
    monkeypatch.setattr(s3_writer, "FEWEST_MAX_PARTS", 2)
    s3.proxy.inject(
        (400, "InvalidArgument"),
        lambda request: int(request.query.get("partNumber", 0)) > 2,
        times=math.inf,
    )
    with pytest.raises(StorageError, match=r"only 2 parts.*default_block_size"):
        put(at("x"), LARGE * 2)
    with pytest.raises(StorageError, match="whole number of bytes"):
        at("x", default_block_size="7M").create()
    put(at("x", default_block_size=7 << 20), LARGE * 2)
    assert (s3.get("x"), s3.open_uploads()) == (LARGE * 2, [])


@pytest.mark.parametrize(("following", "kind"), [("", None), ("<Contents/>", "folder")])
def test_an_empty_page_of_a_listing_decides_nothing(s3, at, following, kind):
    more = "<IsTruncated>true</IsTruncated><NextContinuationToken>a</NextContinuationToken>"
    for page in (more, following):
        s3.proxy.inject(f"<ListBucketResult>{page}</ListBucketResult>".encode(), "list")
    assert at("x").kind() == kind
    assert s3.proxy.requests[-1].query["continuation-token"] == "a"


def test_a_final_put_that_was_only_throttled_is_known_to_have_failed(s3, at):
    s3.proxy.inject(SLOW_DOWN, "put", times=3)
    s3.proxy.inject((403, "AccessDenied"), "put")
    with pytest.raises(StorageError):
        put(at("x"), b"new")


def test_a_writer_need_not_be_allowed_to_list(s3, at):
    s3.proxy.inject((403, "AccessDenied"), "list", times=math.inf)
    put(at("x"), b"new")
    assert (at("x").kind(), get(at("x"))) == ("file", b"new")


@pytest.mark.parametrize("method", ["kind", "children", "open", "create", "remove"])
def test_a_missing_bucket_is_not_a_missing_checkpoint(s3, method):
    location = locate("s3://no-such-bucket/x", storage_options=s3.options)
    with pytest.raises(StorageError, match=r"no-such-bucket.*Create the bucket") as caught:
        getattr(location, method)()
    assert not isinstance(caught.value, CheckpointNotFoundError)


@pytest.mark.parametrize("method", ["kind", "open", "create"])
def test_refused_credentials_are_explained_and_never_shown(s3, at, caplog, method):
    caplog.set_level(logging.DEBUG)
    echo = f"Rejected {KEY} {SECRET} {TOKEN}"
    s3.proxy.inject((503, "SlowDown", echo))
    s3.proxy.inject((403, "InvalidAccessKeyId", echo), times=math.inf)
    location = at("x", token=TOKEN)
    with pytest.raises(StorageError, match="credentials were refused") as caught:
        getattr(location, method)()
    assert caught.value.errno == errno.EACCES
    assert caught.value.__cause__ is caught.value.__context__ is None
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text + repr(location)
    assert "Trying again" in shown
    assert not any(secret in shown for secret in (KEY, SECRET, TOKEN))


def test_having_no_credentials_is_explained(s3):
    location = locate(s3.url("x"), storage_options={"endpoint_url": s3.options["endpoint_url"]})
    with pytest.raises(StorageError, match=r"no usable credentials.*AWS_ACCESS_KEY_ID"):
        location.create()


def test_a_mistyped_endpoint_fails_without_waiting_for_the_timeout(at):
    (port,) = free_ports(1)
    with pytest.raises(StorageError, match=r"cannot be reached.*endpoint_url") as caught:
        at("x", timeout=600, endpoint_url=f"http://{HOST}:{port}").open()
    assert caught.value.errno == errno.ECONNREFUSED


@pytest.mark.parametrize("method", ["kind", "open", "create", "sweep"])
def test_an_unknown_option_is_named(at, method):
    with pytest.raises(StorageError, match=r"regoin.*storage_options"):
        getattr(at("x", regoin="eu"), method)()


@pytest.mark.parametrize(
    "url", ["s3://id:hid/den@bucket/x", "s3://bucket/x?X-Amz-Signature=hid/den", "s3://"]
)
def test_a_url_with_credentials_or_no_bucket_is_refused_without_echo(url):
    with pytest.raises(StorageError, match="s3://bucket/key") as caught:
        locate(url)
    assert "hid" not in str(caught.value)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(StorageError, match="s3 extra"):
        locate("s3://bucket/x")
