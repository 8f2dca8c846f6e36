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
from ckptfast.storage.s3.client import Pulse, RequestError, Requests
from ckptfast.storage.s3.faults import Fault

# Object metadata that tells this upload from any other, should the final answer be lost.
_MARK = "ckptfast-upload"
_SETTLE_SECONDS = 30.0


class S3Writer(WriteHandle):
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
        self._mark = secrets.token_hex(16)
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
                    self._collect()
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
        if self._ended or self._pid != os.getpid():
            raise already_ended(self.name)

    def _next_part(self) -> UploadPart:
        size = part_size(self._expected, self._written, self._least)
        spare = None
        while len(self._sending) >= buffer_count(size) or (
            spare is None and any(future.done() for future in self._sending)
        ):
            spare = self._collect()
        self._part = spare if spare is not None and spare.capacity == size else UploadPart(size)
        self._part.clear()
        return self._part

    def _send(self, part: UploadPart) -> None:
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

    def _collect(self) -> UploadPart:
        """Wait for any part to be stored. If one failed, the upload is over."""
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
        """``parameters``, unless the user has turned checksums off for a store that lacks them."""
        s3 = await self._requests.client.connect(self._requests.bucket)
        return {} if s3.meta.config.request_checksum_calculation == "when_required" else parameters

    async def _begin(self) -> str:
        async def attempt(pulse: Pulse) -> dict[str, Any]:
            checksums = await self._checksums(ChecksumAlgorithm="CRC32")
            return await self._requests.once(
                "create_multipart_upload", Metadata={_MARK: self._mark}, **checksums
            )

        upload_id: str = (await self._requests.retry(attempt))["UploadId"]
        upload = journal.Upload(await _store(self._requests), self._requests.key, upload_id)
        with suppress(asyncio.TimeoutError):
            recording = asyncio.to_thread(journal.record, upload)
            self._entry = await asyncio.wait_for(recording, CLEANUP_SECONDS)
        return upload_id

    async def _upload_id(self) -> str:
        if self._upload is None:
            self._upload = asyncio.ensure_future(self._begin())
        return await asyncio.shield(self._upload)

    async def _upload_part(self, number: int, part: UploadPart) -> UploadPart:
        upload_id = await self._upload_id()
        checksums = await self._checksums(ChecksumCRC32=part.checksum)
        try:
            answer = await self._requests.retry(
                lambda pulse: self._requests.once(
                    "upload_part",
                    UploadId=upload_id,
                    PartNumber=number,
                    Body=part.body(pulse.reach),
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
        async def attempt(pulse: Pulse) -> dict[str, Any]:
            checksums = await self._checksums(ChecksumCRC32=part.checksum)
            return await self._requests.once(
                "put_object", Body=part.body(pulse.reach), Metadata={_MARK: self._mark}, **checksums
            )

        await self._publish(attempt)

    async def _complete(self) -> None:
        upload_id = await self._upload_id()
        stored = {"Parts": [self._stored[number + 1] for number in range(self._count)]}

        async def attempt(pulse: Pulse) -> dict[str, Any]:
            answer = await self._requests.once(
                "complete_multipart_upload", UploadId=upload_id, MultipartUpload=stored
            )
            if "ETag" not in answer:  # the 200 is sent before the outcome is known
                raise ConnectionResetError
            return answer

        await self._publish(attempt)
        if self._entry is not None:
            self._entry.release(settled=True)

    async def _publish(
        self, attempt: Callable[[Pulse], Coroutine[Any, Any, dict[str, Any]]]
    ) -> None:
        unanswered = False

        async def settle(fault: Fault) -> dict[str, Any] | None:
            nonlocal unanswered
            # Not finding our mark settles nothing: the request may still be on its way.
            self._in_doubt = unanswered = unanswered or fault.maybe_done
            if unanswered or fault.status:  # aiohttp may have repeated a PUT without telling
                with suppress(CheckpointError):
                    head = await self._requests.limited_to(_SETTLE_SECONDS).call("head_object")
                    marks = {name.lower(): mark for name, mark in head.get("Metadata", {}).items()}
                    if marks.get(_MARK) == self._mark:
                        return head
            return None

        def marked(pulse: Pulse) -> Coroutine[Any, Any, dict[str, Any]]:
            self._in_doubt = True
            return attempt(pulse)

        await self._requests.retry(marked, settle)

    async def _abort(self) -> None:
        if self._upload is None:
            return
        requests = self._requests
        settled = await _abort_upload(requests, requests.key, await self._upload_id())
        if self._entry is not None:
            self._entry.release(settled=settled)


async def sweep(requests: Requests) -> None:
    """Abort the uploads to this bucket that dead processes on this machine left open."""
    with suppress(asyncio.TimeoutError):
        finding = asyncio.to_thread(journal.orphans, await _store(requests))
        entries = await asyncio.wait_for(finding, CLEANUP_SECONDS)

        async def abort(entry: journal.Entry) -> None:
            settled = False
            try:
                settled = await _abort_upload(requests, entry.upload.key, entry.upload.upload_id)
            finally:
                entry.release(settled=settled)

        await asyncio.gather(*map(abort, entries))


async def _store(requests: Requests) -> str:
    s3 = await requests.client.connect(requests.bucket)
    return hashlib.sha256(f"{s3.meta.endpoint_url}/{requests.bucket}".encode()).hexdigest()


async def _abort_upload(requests: Requests, key: str, upload_id: str) -> bool:
    """Whether there is no point in trying again."""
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
    """The size of the part that starts at byte ``written`` of about ``expected``.

    Parts are equal, as some stores require, unless the stream outgrows its estimate. Then they
    grow with it, so that even no estimate at all fits 1 TB.
    """
    planned = expected + expected // 20 + (1 << 30)
    size = max(PART_SIZE, least, planned // _PLANNED_PARTS)
    if written > planned:
        size = max(size, written // 2000)
    return min(-(-size >> 20) << 20, MAX_PART_SIZE)


def buffer_count(size: int) -> int:
    """How many parts may be in memory: one being filled, and the rest on their way."""
    return max(2, min(_MOST_BUFFERS, MEMORY_BUDGET // size))


class UploadPart:
    """A buffer, reused once its contents are stored. Untouched pages cost no memory."""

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
        return base64.b64encode(self._crc.to_bytes(4, "big")).decode()

    def body(self, sent: Callable[[int], None]) -> Body:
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
