"""What a failed S3 request means: whether to retry it, and what to tell the user."""

from __future__ import annotations

import asyncio
import enum
import errno
from dataclasses import dataclass, replace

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
    {
        "ExpiredToken",
        "InvalidAccessKeyId",
        "InvalidToken",
        "SignatureDoesNotMatch",
        "TokenRefreshRequired",
    }
)
# An error can come inside a 200, which botocore reports as a 500. These are the statuses that S3
# gives the same errors when it knows of them in time.
_USUAL_STATUS = {
    **dict.fromkeys(_BAD_CREDENTIALS, 403),
    **dict.fromkeys(("AccessDenied", "AccountProblem", "AllAccessDisabled"), 403),
    **dict.fromkeys(("EntityTooLarge", "EntityTooSmall", "InvalidPart", "InvalidPartOrder"), 400),
    **dict.fromkeys(("InvalidArgument", "InvalidRequest", "MalformedXML"), 400),
    **dict.fromkeys(("KMS.DisabledException", "KMS.NotFoundException"), 400),
    **dict.fromkeys(("NoSuchBucket", "NoSuchUpload"), 404),
    "PreconditionFailed": 412,
    "NotImplemented": 501,
}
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


class CredentialFault(enum.Enum):
    """What a fault says about the credentials."""

    MISSING = enum.auto()
    REFUSED = enum.auto()
    POSSIBLE = enum.auto()


@dataclass(frozen=True)
class Fault:
    """Why a request failed, in plain values: its exception may hold credentials, and is dropped."""

    errno: int
    cause: str
    remedy: str
    code: str = ""
    status: int = 0
    """The HTTP status, or 0 if there was no answer."""
    transient: bool = False
    maybe_done: bool = False
    """The store may have carried out the request all the same."""
    credential_fault: CredentialFault | None = None


def diagnose(error: Exception) -> Fault:
    """Return the cause, remedy and errno of a failed request, and whether to retry it."""
    if isinstance(error, boto.ClientError):
        return _from_answer(error)
    if isinstance(error, _NO_CREDENTIALS):
        cause = f"there are no usable credentials ({' '.join(str(error).split())})"
        return Fault(
            errno.EACCES, cause, _GIVE_CREDENTIALS, credential_fault=CredentialFault.MISSING
        )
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
    """Return the fault for an error that the store itself answered with."""
    response = getattr(error, "response", {})
    code = str(response.get("Error", {}).get("Code") or "")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    message = str(response.get("Error", {}).get("Message") or "").rstrip(".")[:300]
    if status == 500:
        status = _USUAL_STATUS.get(code, status)
    cause = f"the store answered {status} {code if code != str(status) else ''}".rstrip()
    cause += f" ({message})" if message else ""

    def fault(number: int, remedy: str, credential_fault: CredentialFault | None = None) -> Fault:
        return Fault(number, cause, remedy, code, status, credential_fault=credential_fault)

    if status == 507 or "Quota" in code or "StorageFull" in code:
        return fault(errno.ENOSPC, "Free some space in the bucket, or raise its quota.")
    if code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status != 501):
        refused = 400 <= status < 500 or code == "SlowDown"  # a bare 503 may be a gateway's
        busy = fault(errno.EAGAIN, "Try again later.")
        return replace(busy, transient=True, maybe_done=not refused)
    if code == "NoSuchBucket":
        return fault(errno.ENOENT, "Create the bucket, or check its name and endpoint_url.")
    if code in _BAD_CREDENTIALS:
        return fault(
            errno.EACCES,
            f"The credentials were refused. {_GIVE_CREDENTIALS}",
            CredentialFault.REFUSED,
        )
    if code == "RequestTimeTooSkewed":
        return fault(errno.ETIME, "This machine's clock is too far from the store's. Set it right.")
    if code == "InvalidObjectState":
        remedy = "It is archived. Restore it first, as with 'aws s3api restore-object'."
        return fault(errno.ENOMEDIUM, remedy)
    if code.startswith("KMS.") or (status == 403 and "kms:" in message):
        remedy = "Check that the KMS key is enabled and allows kms:GenerateDataKey and kms:Decrypt."
        return fault(errno.EACCES, remedy)
    if status in (401, 403):
        remedy = "Check the credentials, and their access to this bucket."
        return fault(errno.EACCES, remedy, CredentialFault.POSSIBLE)
    if status == 404:
        return fault(errno.ENOENT, "Check the URL, and that nothing else removes its files.")
    # An expired token gets a 400, and the answer to a HEAD has no body to say so.
    credential_fault = CredentialFault.POSSIBLE if code == "400" else None
    return fault(errno.EIO, "Check the URL and storage_options.", credential_fault)
