"""Streams a file into one object, which appears whole with a single final request."""

from __future__ import annotations

import asyncio
import base64
import errno
import hashlib
import io
import mmap
import os
import secrets
import threading
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ckptfast.errors import CheckpointError, StorageError, logger
from ckptfast.storage import locks
from ckptfast.storage.base import WriteHandle, byte_view
from ckptfast.storage.failures import CLEANUP_SECONDS, already_ended, commit_unknown
from ckptfast.storage.s3 import journal, loop
from ckptfast.storage.s3.client import RequestError, RequestProgress, Requests
from ckptfast.storage.s3.faults import Fault

# Object metadata that tells this upload from any other, should the final answer be lost.
_TOKEN_KEY = "ckptfast-upload"
_LOOK_SECONDS = 30.0


class S3Writer(WriteHandle):
    """Uploads a file in parts as it is written, or with one PUT if it fits in one part."""

    def __init__(self, requests: Requests, expected_size: int) -> None:
        self.name = requests.name
        self._requests = requests
        least = requests.client.least_part_size
        if not isinstance(least, int):
            raise StorageError(
                errno.EINVAL,
                f"Cannot save {self.name}: default_block_size is {least!r}. "
                "Give a whole number of bytes in storage_options.",
            )
        self._expected, self._least = expected_size, least
        self._pid = os.getpid()
        self._token = secrets.token_hex(16)
        self._ended = False
        self._ending = threading.Lock()  # abort() may come while another thread is in write()
        self._written = self._count = 0
        self._part: UploadPart | None = UploadPart(part_size(expected_size, 0, least))
        self._sending: list[Future[UploadPart]] = []
        # The rest belongs to the loop.
        self._upload: asyncio.Future[str] | None = None
        self._entry: journal.Entry | None = None
        self._stored: dict[int, dict[str, Any]] = {}
        self._in_doubt = False

    def write(self, data: bytes | memoryview) -> None:
        self._check_open()
        with byte_view(data) as view:
            done = 0
            while done < view.nbytes:
                part = self._part or self._next_part()
                if part.size == part.capacity:  # only now, so that one full part is still one PUT
                    self._send(part)
                    continue
                with view[done:] as rest:
                    done += part.append(rest)

    def commit(self) -> None:
        self._check_open()
        part = self._part or self._next_part()
        try:
            if self._count:
                self._send(part)
                while self._sending:
                    self._wait_for_part()
            locks.confirm(self.name)
            self._requests.run(self._complete() if self._count else self._put(part))
        except StorageError as error:
            self.abort()
            if not self._in_doubt:
                raise
            raise commit_unknown(self.name, error) from error
        self._ended, self._part = True, None

    def abort(self) -> None:
        if self._pid != os.getpid():
            return
        with self._ending:
            if self._ended:
                return
            self._ended, self._part = True, None
            sending, self._sending = self._sending, []
        for future in list(sending):
            future.cancel()
        if self._count:
            with suppress(Exception):  # if this takes longer, it carries on in the background
                loop.submit(self._abort()).result(2 * CLEANUP_SECONDS)

    def _check_open(self) -> None:
        """Raise after a commit or an abort, and in a forked child."""
        if self._ended or self._pid != os.getpid():
            raise already_ended(self.name)

    def _next_part(self) -> UploadPart:
        """Return an empty buffer for the next part, waiting if too many are being uploaded."""
        size = part_size(self._expected, self._written, self._least)
        spare = None
        while len(self._sending) >= buffer_count(size) or (
            spare is None and any(future.done() for future in self._sending)
        ):
            spare = self._wait_for_part()
        self._part = spare if spare is not None and spare.capacity == size else UploadPart(size)
        self._part.clear()
        return self._part

    def _send(self, part: UploadPart) -> None:
        """Start to upload a part, without waiting for it."""
        if self._count == MAX_PARTS:
            self.abort()
            raise StorageError(
                errno.EFBIG,
                f"Cannot save {self.name}: it needs more than S3's {MAX_PARTS:,} parts. "
                "Save it from several ranks with group=.",
            )
        with self._ending:
            self._check_open()
            self._count += 1
            self._written += part.size
            self._part = None
            self._sending.append(loop.submit(self._upload_part(self._count, part)))

    def _wait_for_part(self) -> UploadPart:
        """Wait for any part to be stored, and return its buffer. If one failed, abort and raise."""
        try:
            sending = self._sending
            self._check_open()
            future = loop.first_done(sending, "save", self.name, self._requests.timeout)
            sending.remove(future)
            self._check_open()
            return future.result()
        except BaseException:
            self.abort()
            raise

    async def _checksums(self, **parameters: str) -> dict[str, str]:
        """Return ``parameters``, or none if the user has turned checksums off for this store."""
        s3 = await self._requests.client.connect(self._requests.bucket)
        return {} if s3.meta.config.request_checksum_calculation == "when_required" else parameters

    async def _create_upload(self) -> str:
        """Begin the multipart upload, record it in the journal, and return its id."""

        async def attempt(progress: RequestProgress) -> dict[str, Any]:
            checksums = await self._checksums(ChecksumAlgorithm="CRC32")
            return await self._requests.once(
                "create_multipart_upload", Metadata={_TOKEN_KEY: self._token}, **checksums
            )

        upload_id: str = (await self._requests.retry(attempt))["UploadId"]
        upload = journal.Upload(await _store_id(self._requests), self._requests.key, upload_id)
        with suppress(asyncio.TimeoutError):
            recording = asyncio.to_thread(journal.record, upload)
            self._entry = await asyncio.wait_for(recording, CLEANUP_SECONDS)
        return upload_id

    async def _upload_id(self) -> str:
        """Return the multipart upload's id. The first caller begins the upload."""
        if self._upload is None:
            self._upload = asyncio.ensure_future(self._create_upload())
        return await asyncio.shield(self._upload)

    async def _upload_part(self, number: int, part: UploadPart) -> UploadPart:
        """Upload one part with retries, note its ETag, and return its buffer for reuse."""
        upload_id = await self._upload_id()
        checksums = await self._checksums(ChecksumCRC32=part.checksum)
        try:
            answer = await self._requests.retry(
                lambda progress: self._requests.once(
                    "upload_part",
                    UploadId=upload_id,
                    PartNumber=number,
                    Body=part.body(progress.reach),
                    **checksums,
                )
            )
        except RequestError as error:
            refused = error.errno == errno.EIO and error.fault.status == 400
            if not refused or number <= FEWEST_MAX_PARTS:
                raise
            raise StorageError(
                errno.EFBIG,
                f"Cannot save {self.name}: at part {number:,}, {error.fault.cause}. Some stores "
                f"allow only {FEWEST_MAX_PARTS:,} parts. For larger parts, set "
                f"default_block_size in storage_options to more than {part.capacity} bytes.",
            ) from None
        self._stored[number] = {"PartNumber": number, "ETag": answer["ETag"], **checksums}
        return part

    async def _put(self, part: UploadPart) -> None:
        """Commit a file of one part with a single PUT."""

        async def attempt(progress: RequestProgress) -> dict[str, Any]:
            checksums = await self._checksums(ChecksumCRC32=part.checksum)
            return await self._requests.once(
                "put_object",
                Body=part.body(progress.reach),
                Metadata={_TOKEN_KEY: self._token},
                **checksums,
            )

        await self._publish(attempt)

    async def _complete(self) -> None:
        """Commit the multipart upload, whose parts have all been stored."""
        upload_id = await self._upload_id()
        stored = {"Parts": [self._stored[number + 1] for number in range(self._count)]}

        async def attempt(progress: RequestProgress) -> dict[str, Any]:
            answer = await self._requests.once(
                "complete_multipart_upload", UploadId=upload_id, MultipartUpload=stored
            )
            if "ETag" not in answer:  # the 200 is sent before the outcome is known
                raise ConnectionResetError
            return answer

        await self._publish(attempt)
        if self._entry is not None:
            self._entry.release(finished=True)

    async def _publish(
        self, attempt: Callable[[RequestProgress], Coroutine[Any, Any, dict[str, Any]]]
    ) -> None:
        """Retry the request that commits the object.

        If an answer is lost, look for this upload's token in the object's metadata to see whether
        the request took effect.
        """
        unanswered = False

        async def look_for_token(fault: Fault) -> dict[str, Any] | None:
            nonlocal unanswered
            # Not finding our token proves nothing: the request may still be on its way.
            self._in_doubt = unanswered = unanswered or fault.maybe_done
            if unanswered or fault.status:  # aiohttp may have repeated a PUT without telling
                with suppress(CheckpointError):
                    head = await self._requests.limited_to(_LOOK_SECONDS).call("head_object")
                    tokens = {
                        name.lower(): token for name, token in head.get("Metadata", {}).items()
                    }
                    if tokens.get(_TOKEN_KEY) == self._token:
                        return head
            return None

        def attempt_in_doubt(progress: RequestProgress) -> Coroutine[Any, Any, dict[str, Any]]:
            self._in_doubt = True
            return attempt(progress)

        await self._requests.retry(attempt_in_doubt, look_for_token)

    async def _abort(self) -> None:
        """Abort the multipart upload, if one was begun, and release its journal entry."""
        if self._upload is None:
            return
        requests = self._requests
        finished = await _abort_upload(requests, requests.key, await self._upload_id())
        if self._entry is not None:
            self._entry.release(finished=finished)


async def sweep(requests: Requests) -> None:
    """Abort the uploads to this bucket that dead processes on this machine left open."""
    with suppress(asyncio.TimeoutError):
        finding = asyncio.to_thread(journal.orphans, await _store_id(requests))
        entries = await asyncio.wait_for(finding, CLEANUP_SECONDS)

        async def abort(entry: journal.Entry) -> None:
            finished = False
            try:
                finished = await _abort_upload(requests, entry.upload.key, entry.upload.upload_id)
            finally:
                entry.release(finished=finished)

        await asyncio.gather(*map(abort, entries))


async def _store_id(requests: Requests) -> str:
    """Return the digest of the endpoint and bucket that the journal files uploads under."""
    s3 = await requests.client.connect(requests.bucket)
    return hashlib.sha256(f"{s3.meta.endpoint_url}/{requests.bucket}".encode()).hexdigest()


async def _abort_upload(requests: Requests, key: str, upload_id: str) -> bool:
    """Abort a multipart upload. Return ``False`` if that failed and is worth trying again later."""
    try:
        brief = requests.limited_to(CLEANUP_SECONDS)
        await brief.call("abort_multipart_upload", Key=key, UploadId=upload_id)
    except RequestError as error:
        if error.fault.status != 404:
            logger.warning(
                "An unfinished upload of s3://%s/%s remains, because %s. The bucket's "
                "AbortIncompleteMultipartUpload rule, if it has one, will remove it.",
                requests.bucket,
                key,
                error.fault.cause,
            )
        return not error.fault.transient
    return True


MAX_PARTS = 10_000
FEWEST_MAX_PARTS = 1_000  # the limit of some other stores
MAX_PART_SIZE = 5 << 30
PART_SIZE = 16 << 20
MEMORY_BUDGET = 256 << 20  # with the engine's own buffers, a save stays under 512 MB
_MOST_BUFFERS = 10
_PLANNED_PARTS = 9_900
_SEND_STEP = 1 << 20


def part_size(expected: int, written: int, least: int = 0) -> int:
    """Return the size of the part that starts at byte ``written`` of about ``expected``.

    Parts are equal, as some stores require, unless the stream outgrows its estimate. Then they
    grow with it, so that even no estimate at all fits 1 TB.
    """
    planned = expected + expected // 20 + (1 << 30)
    size = max(PART_SIZE, least, planned // _PLANNED_PARTS)
    if written > planned:
        size = max(size, written // 2000)
    return min(-(-size >> 20) << 20, MAX_PART_SIZE)


def buffer_count(size: int) -> int:
    """Return how many parts of this size may be in memory, being filled or being sent."""
    return max(2, min(_MOST_BUFFERS, MEMORY_BUDGET // size))


class UploadPart:
    """The buffer of one part, reused once it is stored. Untouched pages cost no memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._memory = memoryview(mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE))
        self.clear()

    def clear(self) -> None:
        self.size = self._crc = 0

    def append(self, data: memoryview) -> int:
        """Take what fits of ``data``, and return how much that was."""
        count = min(len(data), self.capacity - self.size)
        with data[:count] as piece:
            self._memory[self.size : self.size + count] = piece
            self._crc = zlib.crc32(piece, self._crc)
        self.size += count
        return count

    @property
    def checksum(self) -> str:
        """The CRC32 of the contents, in base64 as S3 takes it."""
        return base64.b64encode(self._crc.to_bytes(4, "big")).decode()

    def body(self, sent: Callable[[int], None]) -> Body:
        """Return the contents as a request body that tells ``sent`` how many bytes have gone."""
        return Body(self._memory[: self.size], sent)


class Body:
    """A request body that is sent without a copy, and reports how far it has got.

    botocore wants a file. aiohttp would read an ``IOBase`` in small pieces on another thread, but
    takes anything else that is iterable as it is.
    """

    def __init__(self, data: memoryview, sent: Callable[[int], None]) -> None:
        self._data, self._sent = data, sent
        self._position = 0

    def __len__(self) -> int:
        return len(self._data)

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for start in range(0, len(self._data), _SEND_STEP):
            yield self._data[start : start + _SEND_STEP]
            self._sent(start + _SEND_STEP)

    def read(self, size: int = -1) -> bytes:
        data = bytes(self._data[self._position :][: None if size < 0 else size])
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def tell(self) -> int:
        return self._position
