"""What a failed S3 request means: whether to retry it, and what to tell the user."""

from __future__ import annotations

import asyncio
import errno
from dataclasses import dataclass

import aiohttp
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

_TRANSIENT_CODES = frozenset(
    {
        "BadDigest",
        "ConditionalRequestConflict",
        "IncompleteBody",
        "InternalError",
        "OperationAborted",
        "RequestTimeout",
        "SlowDown",
        "Throttling",
        "ThrottlingException",
        "XAmzContentChecksumMismatch",
        "XAmzContentSHA256Mismatch",
    }
)
_BAD_CREDENTIALS = frozenset(
    {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}
)
_BROKEN_CONNECTION = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ResponseParserError,
    aiohttp.ClientError,
    asyncio.TimeoutError,
    ConnectionError,
)
_NO_CREDENTIALS = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.CredentialRetrievalError,
    boto.ProfileNotFound,
)
_CHECK_ENDPOINT = "Check the network, and endpoint_url in storage_options."
_GIVE_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass storage_options."


@dataclass(frozen=True)
class Fault:
    """Only plain values: the exception it came from may hold credentials, and is dropped."""

    errno: int
    cause: str
    remedy: str
    code: str = ""
    status: int = 0
    """The HTTP status, or 0 if there was no answer."""
    transient: bool = False
    maybe_done: bool = False
    """The store may have carried out the request all the same."""


def diagnose(error: Exception) -> Fault:
    if isinstance(error, boto.ClientError):
        return _from_answer(error)
    if isinstance(error, _NO_CREDENTIALS):
        return Fault(errno.EACCES, f"there are no usable credentials ({error})", _GIVE_CREDENTIALS)
    if isinstance(error, boto.SSLError) and "CERTIFICATE" in str(error):
        return Fault(errno.EPROTO, str(error), "Check endpoint_url, or set AWS_CA_BUNDLE.")
    if isinstance(error, _BROKEN_CONNECTION):
        inner = getattr(error, "kwargs", {}).get("error")
        if isinstance(inner, aiohttp.ClientConnectorError) or isinstance(
            error, boto.ConnectTimeoutError | boto.ProxyConnectionError
        ):
            cause = f"the store cannot be reached ({inner or error})"
            return Fault(errno.ECONNREFUSED, cause, _CHECK_ENDPOINT, transient=True)
        cause = f"the connection failed ({type(inner or error).__name__})"
        return Fault(errno.ECONNRESET, cause, _CHECK_ENDPOINT, transient=True, maybe_done=True)
    invalid = isinstance(error, boto.ParamValidationError)
    return Fault(
        errno.EINVAL if invalid or isinstance(error, TypeError | ValueError) else errno.EIO,
        " ".join(f"{type(error).__name__}: {error}".split()),
        "Check the URL and storage_options.",
        maybe_done=not invalid,
    )


def _from_answer(error: Exception) -> Fault:
    response = getattr(error, "response", {})
    code = str(response.get("Error", {}).get("Code") or "")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    message = str(response.get("Error", {}).get("Message") or "").rstrip(".")[:300]
    cause = f"the store answered {status} {code if code != str(status) else ''}".rstrip()
    cause += f" ({message})" if message else ""

    def fault(number: int, remedy: str, *, transient: bool = False, done: bool = False) -> Fault:
        return Fault(number, cause, remedy, code, status, transient, done)

    if status == 507 or "Quota" in code or "StorageFull" in code:
        return fault(errno.ENOSPC, "Free some space in the bucket, or raise its quota.")
    if code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status != 501):
        refused = 400 <= status < 500 or code == "SlowDown"  # a bare 503 may be a gateway's
        return fault(errno.EAGAIN, "Try again later.", transient=True, done=not refused)
    if code == "NoSuchBucket":
        return fault(errno.ENOENT, "Create the bucket, or check its name and endpoint_url.")
    if code in _BAD_CREDENTIALS:
        return fault(errno.EACCES, f"The credentials were refused. {_GIVE_CREDENTIALS}")
    if status in (401, 403):
        return fault(errno.EACCES, "Check the credentials, and their access to this bucket.")
    if status == 404:
        return fault(errno.ENOENT, "Check the URL, and that nothing else removes its files.")
    return fault(errno.EIO, "Check the URL and storage_options.")
