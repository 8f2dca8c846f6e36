"""Range reads of one version of one object."""

from __future__ import annotations

import asyncio
import errno
import threading
from typing import Any

from ckptfast.errors import StorageError
from ckptfast.storage.base import ReadHandle, ReplacedError, byte_view
from ckptfast.storage.failures import not_found
from ckptfast.storage.s3.client import RequestError, RequestProgress, Requests

# Opening fetches the end of the object, which is where a checkpoint's index is.
_TAIL = 64 << 10
_LONGEST_TAIL = 4 << 20
_HEAD = 4 << 10  # kept once read: recognising a file takes several small looks at its start
_LARGEST_RANGE = 16 << 20
_RANGES_AT_ONCE = 8


def version_tag_of(etag: str | None, size: int) -> str | None:
    """Return the version tag of an object with this ETag and size, or ``None`` without an ETag."""
    return etag and f"{etag.strip(chr(34))}-{size}"


class _Destination:
    """The caller's buffer, which the loop stops touching the moment the caller leaves."""

    def __init__(self, view: memoryview, offset: int) -> None:
        self._view: memoryview | None = view
        self._offset = offset
        self._guard = threading.Lock()

    def put(self, position: int, data: bytes) -> None:
        """Copy in the bytes found at ``position`` in the object, unless the buffer was detached."""
        with self._guard:
            if self._view is not None:
                start = position - self._offset
                self._view[start : start + len(data)] = data

    def detach(self) -> None:
        """Stop all further writes to the buffer."""
        with self._guard:
            self._view = None


class S3Reader(ReadHandle):
    """One version of an object. Opening it fetches its end, where a checkpoint's index is."""

    remote = True

    def __init__(self, requests: Requests, ahead: int | None = None) -> None:
        """Open the object. ``ahead`` is the ``most`` of ``Location.open_ahead``."""
        self.name = requests.name
        self._requests = requests
        self._head = b""
        tail = min(max(ahead or 0, _TAIL), _LONGEST_TAIL)
        self.size, self._etag, self._tail = requests.run(self._open(tail))
        self.version_tag = version_tag_of(self._etag, self.size)
        if ahead is not None and self.size > tail:
            if self.size <= ahead:
                self._tail = self.read(0, self.size - len(self._tail)) + self._tail
            else:
                self.read(0, _HEAD)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end, tail_start = offset + buffer.nbytes, self.size - len(self._tail)
        if end == offset:
            return
        if end > self.size:
            raise StorageError(errno.EIO, f"Cannot read {self.name}: it ends before byte {end}.")
        with byte_view(buffer) as view:
            if offset >= tail_start:
                view[:] = memoryview(self._tail)[offset - tail_start : end - tail_start]
                return
            if end <= _HEAD:
                if not self._head:
                    head = bytearray(min(_HEAD, self.size))
                    self._fill(memoryview(head), 0)
                    self._head = bytes(head)
                view[:] = self._head[offset:end]
                return
            self._fill(view, offset)

    def _fill(self, view: memoryview, offset: int) -> None:
        """Download the object's bytes from ``offset`` into ``view``."""
        destination = _Destination(view, offset)
        try:
            self._requests.run(self._fetch_all(offset, offset + view.nbytes, destination))
        finally:
            destination.detach()

    def close(self) -> None:
        """Connections belong to the client, so there is nothing to release."""

    async def _open(self, most: int) -> tuple[int, str | None, bytes]:
        """Fetch the object's last ``most`` bytes, and return its size, its ETag and those bytes."""

        async def attempt(progress: RequestProgress) -> tuple[int, str | None, bytes]:
            answer = await self._requests.once("get_object", Range=f"bytes=-{most}")
            try:
                if answer["ContentLength"] > most:
                    raise self._no_ranges_error()
                tail = await answer["Body"].read()
            finally:
                answer["Body"].close()
            total = answer.get("ContentRange", "").rpartition("/")[2]
            return int(total) if total.isdigit() else len(tail), answer.get("ETag"), tail

        try:
            try:
                return await self._requests.retry(attempt)
            except RequestError as error:
                if error.fault.status != 416:  # an empty object has no last bytes
                    raise
            head = await self._requests.call("head_object")
            return head["ContentLength"], head.get("ETag"), b""
        except RequestError as error:
            if error.fault.status != 404 or error.fault.code == "NoSuchBucket":
                raise
            raise not_found(self.name) from None

    async def _fetch_all(self, offset: int, end: int, destination: _Destination) -> None:
        """Download the bytes from ``offset`` to ``end``, several ranges at a time."""
        starts = iter(range(offset, end, _LARGEST_RANGE))

        async def drain() -> None:
            for start in starts:
                await self._fetch(start, min(start + _LARGEST_RANGE, end), destination)

        count = min(_RANGES_AT_ONCE, -(-(end - offset) // _LARGEST_RANGE))
        tasks = [asyncio.ensure_future(drain()) for _ in range(count)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _fetch(self, start: int, end: int, destination: _Destination) -> None:
        """Download one range, resuming it after a dropped connection."""
        position = start
        pinned = self._etag is not None and self._requests.client.conditional_reads
        condition = {"IfMatch": self._etag} if pinned else {}

        async def attempt(progress: RequestProgress) -> bool:
            nonlocal position  # a dropped connection resumes where it stopped
            wanted = f"{position}-{end - 1}"
            answer = await self._requests.once("get_object", Range=f"bytes={wanted}", **condition)
            body = answer["Body"]
            try:
                self._check_answer(answer, wanted)
                while position < end:
                    data = await body.read(end - position)
                    if not data:
                        raise ConnectionResetError
                    destination.put(position, data)
                    position += len(data)
                    progress.reach(position - start)
            finally:
                body.close()
            return True

        try:
            await self._requests.retry(attempt)
        except RequestError as error:
            if error.fault.status not in (404, 412, 416):
                raise
            raise self._replaced_error() from None

    def _check_answer(self, answer: dict[str, Any], wanted: str) -> None:
        """Raise unless an answer holds the ``wanted`` range of the version that was opened."""
        if answer.get("ETag", self._etag) != self._etag:  # not every store honours If-Match
            raise self._replaced_error()
        if "ContentRange" not in answer:
            if wanted != f"0-{self.size - 1}":
                raise self._no_ranges_error()
        elif answer["ContentRange"] != f"bytes {wanted}/{self.size}":
            raise self._replaced_error()

    def _replaced_error(self) -> ReplacedError:
        return ReplacedError(f"{self.name} was replaced or removed while being read.")

    def _no_ranges_error(self) -> StorageError:
        return StorageError(
            errno.ENOTSUP,
            f"Cannot read {self.name}: the store ignores range requests. Download it first.",
        )
