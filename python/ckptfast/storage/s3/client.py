"""Requests to one S3 endpoint, retried with back-off until they stop making progress."""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import random
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import s3fs
from aiobotocore.session import AioSession
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import CredentialRetrievalError
from fsspec.config import apply_config

from ckptfast.errors import CheckpointError, StorageError, logger, option
from ckptfast.runtime import waiting
from ckptfast.runtime.threads import after_fork
from ckptfast.storage import loop
from ckptfast.storage.s3.faults import CredentialFault, Fault, diagnose
from ckptfast.storage.urls import scrub, secrets_in

T = TypeVar("T")

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 10.0
_STALLED_SECONDS = 60.0  # a connection this silent is dropped, and the request made again
# An endpoint that has never answered is more likely mistyped than down.
_FIRST_CONTACT_TRIES = 4
_ROTATION_SECONDS = 60.0  # how long credentials that used to work are given to be replaced
_QUIET_RETRIES = 3
_CONNECTIONS = 64
_CACHED_CLIENTS = 8

_jitter = random.SystemRandom()  # leaves the training run's generator alone
_clients: dict[str, Client] = {}
_clients_guard = threading.Lock()


class RequestError(StorageError):
    """An S3 request that failed for good. ``fault`` has the store's answer."""

    fault: Fault


class RequestProgress:
    """When a request last moved a byte, and when it last got further than ever before."""

    def __init__(self) -> None:
        self.moved = self.advanced = time.monotonic()
        self._furthest = 0

    def reach(self, position: int) -> None:
        """Record that the current attempt has transferred ``position`` bytes."""
        self.moved = time.monotonic()
        if position > self._furthest:
            self._furthest, self.advanced = position, self.moved


def client_for(options: Mapping[str, Any]) -> Client:
    """Return the cached client for these options and this environment. A new one takes 0.1 s."""
    settings = apply_config(s3fs.S3FileSystem, dict(options))
    environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    key = repr((sorted(settings.items()), sorted(environment.items())))
    loop.running()  # now, because it cannot be started while the interpreter exits
    with _clients_guard:
        client = _clients.pop(key, None) or Client(settings, environment)
        _clients[key] = client
        oldest = _clients.pop(next(iter(_clients))) if len(_clients) > _CACHED_CLIENTS else None
    del oldest  # closes it if no location uses it, which must not happen under the lock
    return client


@after_fork
def _reset_in_child() -> None:
    global _clients_guard
    _clients_guard = threading.Lock()


class Client:
    """The connections and credentials for one set of options. Its coroutines run on the loop."""

    def __init__(self, settings: dict[str, Any], environment: Mapping[str, str]) -> None:
        self._settings = settings
        self._secrets = [*secrets_in(settings), *secrets_in(environment)]
        self._filesystem: Any = None
        self._connected: list[Any] = []
        self._retired = 0  # how many of those, at the front, have old credentials
        self._renewing = asyncio.Lock()
        self._pid = 0
        self.answered = self.accepted = False
        self.renewals = 0

    @property
    def conditional_reads(self) -> bool:
        """Whether reads may send ``If-Match``, which s3fs's ``local_expiry_check`` turns off."""
        return not self._settings.get("local_expiry_check")

    @property
    def least_part_size(self) -> object:
        """The user's ``default_block_size``, not yet validated, or 0."""
        return self._settings.get("default_block_size") or 0

    def scrub(self, text: str) -> str:
        """Return ``text`` with every credential that this client has seen masked."""
        return scrub(text, self._secrets)

    async def connect(self, bucket: str) -> Any:
        """Return the aiobotocore client for ``bucket``, setting up anew in a forked child."""
        if self._pid != os.getpid():
            if self._pid:
                loop.keep_from_parent(self._filesystem)
            loop.mute_request_logs()
            self._filesystem, self._connected, self._pid = self._new_filesystem(), [], os.getpid()
            self._renewing, self._retired = asyncio.Lock(), 0
            weakref.finalize(self, _disconnect, self._connected, self._pid)
        return await self._connect(self._filesystem, bucket)

    async def _connect(self, filesystem: Any, bucket: str) -> Any:
        """Return the file system's client for ``bucket``, and remember to close it."""
        await filesystem.set_session()
        s3 = await filesystem.get_s3(bucket)
        if s3 not in self._connected:
            self._connected.append(s3)
            _track_signing(s3)
            loop.mute_request_logs()
        return s3

    async def renew(self, bucket: str, credential_fault: CredentialFault, renewals: int) -> None:
        """Switch to other credentials if there are any, unless that was done since ``renewals``."""
        if _has_explicit_credentials(self._filesystem) or self._settings.get("session"):
            return
        async with self._renewing:
            if renewals != self.renewals:
                return
            session = await _find_other_credentials(
                self._filesystem, credential_fault, self._secrets
            )
            if session is None:
                return
            filesystem, earlier = self._new_filesystem(session=session), len(self._connected)
            await self._connect(filesystem, bucket)
            self._filesystem, self.renewals = filesystem, renewals + 1
            # Requests may still be using the clients just replaced, so close the ones before them.
            unused, self._retired = self._connected[: self._retired], earlier - self._retired
            del self._connected[: len(unused)]
            for s3 in unused:
                await s3.close()

    def may_recover(self, credential_fault: CredentialFault) -> bool:
        """Return whether credentials that used to work may yet be replaced from outside."""
        if (
            not self.accepted
            or credential_fault is CredentialFault.POSSIBLE
            or _has_explicit_credentials(self._filesystem)
        ):
            return False
        return "AWS_ACCESS_KEY_ID" not in os.environ or bool(self._settings.get("profile"))

    async def call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Send one request, with whichever of the user's ``s3_additional_kwargs`` apply to it."""
        s3 = await self.connect(parameters["Bucket"])
        model = s3.meta.service_model.operation_model(s3.meta.method_to_api_mapping[operation])
        extras = {**self._filesystem.s3_additional_kwargs, **self._filesystem.req_kw}
        extras = {
            name: value
            for name, value in extras.items()
            if name in model.input_shape.members and not name.startswith("Checksum")
        }
        if "Metadata" in parameters:
            parameters["Metadata"] = {**extras.get("Metadata", {}), **parameters["Metadata"]}
        with _naming_failed_refreshes():
            answer: dict[str, Any] = await getattr(s3, operation)(**{**extras, **parameters})
        self.accepted = True
        return answer

    def _new_filesystem(self, **settings: Any) -> Any:
        """Make an s3fs file system with the user's options, and without botocore's retries."""
        config = {
            "max_pool_connections": _CONNECTIONS,
            "connect_timeout": 10,
            "read_timeout": None,  # retry() watches for silence, in both directions
            "response_checksum_validation": "when_required",  # every chunk has its own
            **(self._settings.get("config_kwargs") or {}),
            # A retry that we did not see could hide that a commit took effect.
            "retries": {"total_max_attempts": 1, "mode": "standard"},
        }
        # Uploads carry a signed CRC32 instead, which costs a fraction of SHA-256.
        config["s3"] = {"payload_signing_enabled": False, **(config.get("s3") or {})}
        forced = {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True}
        return s3fs.S3FileSystem(**{**self._settings, **settings, **forced, "loop": None})


def _disconnect(connected: list[Any], pid: int) -> None:
    """Close the aiobotocore clients, unless this is a forked child of the process ``pid``."""

    async def close() -> None:
        for s3 in connected:
            await s3.close()

    if pid == os.getpid() and connected:
        with suppress(Exception):
            wait([loop.submit(close())], 0 if loop.is_this_thread() else 1.0)


class Requests:
    """Requests about one key, whose errors say what could not be done to it."""

    def __init__(
        self, client: Client, bucket: str, key: str, action: str, timeout: float | None
    ) -> None:
        self.client, self.bucket, self.key = client, bucket, key
        self.action, self.timeout = action, timeout
        self.name = f"s3://{bucket}/{key}".rstrip("/")

    def limited_to(self, seconds: float) -> Requests:
        """Return a copy whose timeout is at most ``seconds``."""
        timeout = min(waiting.bounded(self.timeout), seconds)
        return Requests(self.client, self.bucket, self.key, self.action, timeout)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop from another thread, and return its result."""
        return loop.run(work, self.action, self.name, self.timeout)

    async def once(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Send one request about this key, without retrying."""
        if not operation.startswith("list_objects"):
            parameters.setdefault("Key", self.key)
        return await self.client.call(operation, Bucket=self.bucket, **parameters)

    async def call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Send a request about this key, retrying while its faults are transient."""
        return await self.retry(lambda _: self.once(operation, **parameters))

    async def retry(
        self,
        attempt: Callable[[RequestProgress], Coroutine[Any, Any, T]],
        recover: Callable[[Fault], Awaitable[T | None]] | None = None,
    ) -> T:
        """Repeat ``attempt`` while its faults are transient and the timeout has not passed.

        ``recover`` sees each fault first, and may end the matter by returning a result.
        """
        with suppress(Exception):  # set-up is not the store's time; the attempt reports faults
            patience = waiting.bounded(self.timeout) + _STALLED_SECONDS
            if not self.client.answered:
                await asyncio.wait_for(self.client.connect(self.bucket), patience)
        progress, limit = RequestProgress(), waiting.bounded(self.timeout)
        tries, pause, silence, reported = 0, FIRST_PAUSE, _STALLED_SECONDS, None
        refusals: list[float] = []
        while True:
            advanced, renewals = progress.advanced, self.client.renewals
            outcome = await _attempt_until_stalled(attempt, progress, silence, limit)
            if not isinstance(outcome, Fault):
                self.client.answered = True
                return outcome
            self.client.answered |= outcome.status != 0
            if outcome.credential_fault and await self._retry_with_credentials(
                outcome.credential_fault, renewals, refusals
            ):
                outcome = replace(outcome, transient=True)
            if recover is not None and (recovered := await recover(outcome)) is not None:
                return recovered
            # An attempt cut short by the deadline says less than the one before it.
            reported = reported if outcome.errno == errno.ETIMEDOUT and reported else outcome
            tries += 1
            if not outcome.transient or (
                not self.client.answered
                and outcome.errno == errno.ECONNREFUSED
                and tries >= _FIRST_CONTACT_TRIES
            ):
                raise self._error(outcome, outcome.errno, "")
            if outcome.errno == errno.ETIMEDOUT:
                silence *= 2  # it may only be slow, as when joining thousands of parts
            if progress.advanced > advanced:
                pause = FIRST_PAUSE
            rest = _jitter.uniform(pause / 2, pause)
            if time.monotonic() + rest - progress.advanced >= limit:
                after = f", and there was no progress for {limit:g} s"
                raise self._error(reported, errno.ETIMEDOUT, after)
            level = logging.WARNING if tries > _QUIET_RETRIES else logging.DEBUG
            cause = self.client.scrub(outcome.cause)
            logger.log(level, "Trying again to %s %s: %s.", self.action, self.name, cause)
            await asyncio.sleep(rest)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _retry_with_credentials(
        self, credential_fault: CredentialFault, renewals: int, refusals: list[float]
    ) -> bool:
        """Look for other credentials, and return whether another attempt is worth making.

        ``refusals`` collects the times at which this request's credentials failed.
        """
        refusals.append(time.monotonic())
        with suppress(Exception):  # the fault that led here is the one to report
            patience = min(waiting.bounded(self.timeout), _STALLED_SECONDS)
            await asyncio.wait_for(
                self.client.renew(self.bucket, credential_fault, renewals), patience
            )
        if self.client.renewals != renewals and len(refusals) == 1:
            return True
        return (
            self.client.may_recover(credential_fault)
            and refusals[-1] - refusals[0] < _ROTATION_SECONDS
        )

    def _error(self, fault: Fault, number: int, after: str) -> RequestError:
        """Return a fault as an error with errno ``number``, adding ``after`` to its cause."""
        cause = self.client.scrub(fault.cause)
        error = RequestError(
            number, f"Cannot {self.action} {self.name}: {cause}{after}. {fault.remedy}"
        )
        error.fault = replace(fault, cause=cause)
        return error


async def _attempt_until_stalled(
    attempt: Callable[[RequestProgress], Coroutine[Any, Any, T]],
    progress: RequestProgress,
    silence: float,
    limit: float,
) -> T | Fault:
    """Make one attempt, and return its result or its ``Fault``.

    It is cancelled after ``silence`` seconds without a byte, or ``limit`` without getting further
    than any earlier attempt.
    """
    progress.reach(0)
    task = asyncio.ensure_future(attempt(progress))
    try:
        while not task.done():
            left = min(progress.moved + silence, progress.advanced + limit) - time.monotonic()
            if left <= 0:
                remedy = f"Check that it is reachable, or raise {option('timeout')}."
                return Fault(
                    errno.ETIMEDOUT, "the store is silent", remedy, transient=True, maybe_done=True
                )
            await asyncio.wait([task], timeout=left)
        return task.result()
    except CheckpointError:
        raise
    except Exception as error:
        return diagnose(error)
    finally:
        task.cancel()
        task.add_done_callback(lambda done: done.cancelled() or done.exception())


_signing = ContextVar("signing", default=False)


def _track_signing(s3: Any) -> None:
    """Have the client ``s3`` record when it is signing, for ``_naming_failed_refreshes``."""

    def begin(**_: object) -> None:
        _signing.set(True)

    def end(**_: object) -> None:
        _signing.set(False)

    s3.meta.events.register("before-sign.s3", begin)
    s3.meta.events.register("before-send.s3", end)


@contextmanager
def _naming_failed_refreshes() -> Iterator[None]:
    """Raise any error during the signing of a request as a failure to get credentials.

    Signing refreshes them, and another service's answer must not pass for the store's.
    """
    _signing.set(False)
    try:
        yield
    except Exception as error:
        if not _signing.get():
            raise
        cause = f"{type(error).__name__}: {error}"
        raise CredentialRetrievalError(provider="their source", error_msg=cause) from None


def _has_explicit_credentials(filesystem: Any) -> bool:
    """Return whether the options fix the credentials, so that there is nowhere else to look."""
    key = filesystem.key or filesystem.client_kwargs.get("aws_access_key_id")
    return bool(key or filesystem.anon)


async def _find_other_credentials(
    filesystem: Any, credential_fault: CredentialFault, secrets: list[str]
) -> Any | None:
    """Return a new session if its credentials differ from those that failed, or else ``None``.

    botocore reads a file only once, and remembers having found none. Both sets of credentials are
    added to ``secrets``.
    """

    async def values(credentials: Any) -> list[str]:
        frozen = await credentials.get_frozen_credentials()
        found = [text for text in (frozen.access_key, frozen.secret_key, frozen.token) if text]
        secrets.extend(set(found) - set(secrets))
        return found

    failed = None
    if credential_fault is not CredentialFault.MISSING:
        current = await filesystem.session.get_credentials()
        if credential_fault is CredentialFault.POSSIBLE and isinstance(
            current, RefreshableCredentials
        ):
            return None  # They are up to date, and asking for more would cost a request.
        with suppress(Exception):
            failed = await values(current)
    session = AioSession(**filesystem.kwargs)
    found = await session.get_credentials()
    return None if found is None or await values(found) == failed else session
