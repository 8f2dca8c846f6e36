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

from ckptfast.errors import CheckpointError, StorageError, logger
from ckptfast.runtime import waiting
from ckptfast.runtime.threads import after_fork
from ckptfast.storage.s3 import loop
from ckptfast.storage.s3.faults import Blame, Fault, diagnose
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
    fault: Fault


class Pulse:
    """When a request last moved a byte, and when it last got further than ever before."""

    def __init__(self) -> None:
        self.moved = self.advanced = time.monotonic()
        self._furthest = 0

    def reach(self, position: int) -> None:
        self.moved = time.monotonic()
        if position > self._furthest:
            self._furthest, self.advanced = position, self.moved


def client_for(options: Mapping[str, Any]) -> Client:
    """The client for these options and this environment. Making one takes a tenth of a second."""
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
    """Its coroutines run on the loop."""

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
        return not self._settings.get("local_expiry_check")

    @property
    def least_part_size(self) -> object:
        return self._settings.get("default_block_size") or 0

    def scrub(self, text: str) -> str:
        return scrub(text, self._secrets)

    async def connect(self, bucket: str) -> Any:
        """The aiobotocore client for ``bucket``."""
        if self._pid != os.getpid():
            if self._pid:
                loop.keep_from_parent(self._filesystem)
            loop.mute_request_logs()
            self._filesystem, self._connected, self._pid = self._configure(), [], os.getpid()
            self._renewing, self._retired = asyncio.Lock(), 0
            weakref.finalize(self, _disconnect, self._connected, self._pid)
        return await self._connect(self._filesystem, bucket)

    async def _connect(self, filesystem: Any, bucket: str) -> Any:
        await filesystem.set_session()
        s3 = await filesystem.get_s3(bucket)
        if s3 not in self._connected:
            self._connected.append(s3)
            watch_signing(s3)
            loop.mute_request_logs()
        return s3

    async def renew(self, bucket: str, blame: Blame, renewals: int) -> None:
        """Take up other credentials, if there are any and ``renewals`` is still the count."""
        if are_given(self._filesystem) or self._settings.get("session"):
            return
        async with self._renewing:
            if renewals != self.renewals:
                return
            session = await find_others(self._filesystem, blame, self._secrets)
            if session is None:
                return
            filesystem, earlier = self._configure(session=session), len(self._connected)
            await self._connect(filesystem, bucket)
            self._filesystem, self.renewals = filesystem, renewals + 1
            # Requests may still be using the clients just replaced, so close the ones before them.
            unused, self._retired = self._connected[: self._retired], earlier - self._retired
            del self._connected[: len(unused)]
            for s3 in unused:
                await s3.close()

    def may_recover(self, blame: Blame) -> bool:
        """Whether credentials that used to work may yet be replaced from outside the process."""
        if not self.accepted or blame is Blame.POSSIBLE or are_given(self._filesystem):
            return False
        return "AWS_ACCESS_KEY_ID" not in os.environ or bool(self._settings.get("profile"))

    async def call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """One attempt, with whichever of the user's ``s3_additional_kwargs`` apply to it."""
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
        with naming_failed_refreshes():
            answer: dict[str, Any] = await getattr(s3, operation)(**{**extras, **parameters})
        self.accepted = True
        return answer

    def _configure(self, **settings: Any) -> Any:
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
        timeout = min(waiting.bounded(self.timeout), seconds)
        return Requests(self.client, self.bucket, self.key, self.action, timeout)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return loop.run(work, self.action, self.name, self.timeout)

    async def once(self, operation: str, **parameters: Any) -> dict[str, Any]:
        if not operation.startswith("list_objects"):
            parameters.setdefault("Key", self.key)
        return await self.client.call(operation, Bucket=self.bucket, **parameters)

    async def call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        return await self.retry(lambda _: self.once(operation, **parameters))

    async def retry(
        self,
        attempt: Callable[[Pulse], Coroutine[Any, Any, T]],
        recover: Callable[[Fault], Awaitable[T | None]] | None = None,
    ) -> T:
        """Repeat ``attempt`` while its faults are transient and the timeout has not passed.

        ``recover`` sees each fault first, and may end the matter by returning a result.
        """
        with suppress(Exception):  # set-up is not the store's time; the attempt reports faults
            patience = waiting.bounded(self.timeout) + _STALLED_SECONDS
            if not self.client.answered:
                await asyncio.wait_for(self.client.connect(self.bucket), patience)
        pulse, limit = Pulse(), waiting.bounded(self.timeout)
        tries, pause, silence, reported = 0, FIRST_PAUSE, _STALLED_SECONDS, None
        refusals: list[float] = []
        while True:
            advanced, renewals = pulse.advanced, self.client.renewals
            outcome = await _watch(attempt, pulse, silence, limit)
            if not isinstance(outcome, Fault):
                self.client.answered = True
                return outcome
            self.client.answered |= outcome.status != 0
            if outcome.blame and await self._reconsider(outcome.blame, renewals, refusals):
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
            if pulse.advanced > advanced:
                pause = FIRST_PAUSE
            rest = _jitter.uniform(pause / 2, pause)
            if time.monotonic() + rest - pulse.advanced >= limit:
                after = f", and there was no progress for {limit:g} s"
                raise self._error(reported, errno.ETIMEDOUT, after)
            level = logging.WARNING if tries > _QUIET_RETRIES else logging.DEBUG
            cause = self.client.scrub(outcome.cause)
            logger.log(level, "Trying again to %s %s: %s.", self.action, self.name, cause)
            await asyncio.sleep(rest)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _reconsider(self, blame: Blame, renewals: int, refusals: list[float]) -> bool:
        """Look for other credentials, and say whether another attempt is worth making.

        ``refusals`` collects the times at which this request's credentials failed.
        """
        refusals.append(time.monotonic())
        with suppress(Exception):  # the fault that led here is the one to report
            patience = min(waiting.bounded(self.timeout), _STALLED_SECONDS)
            await asyncio.wait_for(self.client.renew(self.bucket, blame, renewals), patience)
        if self.client.renewals != renewals and len(refusals) == 1:
            return True
        return self.client.may_recover(blame) and refusals[-1] - refusals[0] < _ROTATION_SECONDS

    def _error(self, fault: Fault, number: int, after: str) -> RequestError:
        cause = self.client.scrub(fault.cause)
        error = RequestError(
            number, f"Cannot {self.action} {self.name}: {cause}{after}. {fault.remedy}"
        )
        error.fault = replace(fault, cause=cause)
        return error


async def _watch(
    attempt: Callable[[Pulse], Coroutine[Any, Any, T]], pulse: Pulse, silence: float, limit: float
) -> T | Fault:
    """One attempt, given up when it stalls."""
    pulse.reach(0)
    task = asyncio.ensure_future(attempt(pulse))
    try:
        while not task.done():
            left = min(pulse.moved + silence, pulse.advanced + limit) - time.monotonic()
            if left <= 0:
                remedy = "Check that it is reachable, or raise timeout=."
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


def watch_signing(s3: Any) -> None:
    """Prepare the client ``s3`` for ``naming_failed_refreshes``."""

    def begin(**_: object) -> None:
        _signing.set(True)

    def end(**_: object) -> None:
        _signing.set(False)

    s3.meta.events.register("before-sign.s3", begin)
    s3.meta.events.register("before-send.s3", end)


@contextmanager
def naming_failed_refreshes() -> Iterator[None]:
    """Signing refreshes credentials, and lets through whatever their provider raises.

    That may be another service's answer, which must not pass for the store's.
    """
    _signing.set(False)
    try:
        yield
    except Exception as error:
        if not _signing.get():
            raise
        cause = f"{type(error).__name__}: {error}"
        raise CredentialRetrievalError(provider="their source", error_msg=cause) from None


def are_given(filesystem: Any) -> bool:
    """Whether the options settle the credentials, so that there is nowhere else to look."""
    key = filesystem.key or filesystem.client_kwargs.get("aws_access_key_id")
    return bool(key or filesystem.anon)


async def find_others(filesystem: Any, blame: Blame, secrets: list[str]) -> Any | None:
    """A session whose credentials differ from those that failed. Adds both to ``secrets``."""

    async def values(credentials: Any) -> list[str]:
        frozen = await credentials.get_frozen_credentials()
        found = [text for text in (frozen.access_key, frozen.secret_key, frozen.token) if text]
        secrets.extend(set(found) - set(secrets))
        return found

    failed = None
    if blame is not Blame.MISSING:
        current = await filesystem.session.get_credentials()
        if blame is Blame.POSSIBLE and isinstance(current, RefreshableCredentials):
            return None  # They are up to date, and asking for more would cost a request.
        with suppress(Exception):
            failed = await values(current)
    session = AioSession(**filesystem.kwargs)
    found = await session.get_credentials()
    return None if found is None or await values(found) == failed else session
