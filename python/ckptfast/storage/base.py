"""What the engine needs from a place that keeps files.

Every method raises ``StorageError`` (``CheckpointNotFoundError`` for a missing file) with the errno
and the path, and gives up with ``ETIMEDOUT`` after its storage's ``timeout`` without progress.
"""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from typing import Literal, NamedTuple, TypeVar

from ckptfast.errors import StorageError

T = TypeVar("T")

READ_ATTEMPTS = 20
"""How often a read is tried while writers keep replacing what it reads."""


def byte_view(buffer: bytes | memoryview) -> memoryview:
    """Return a flat view of a buffer's bytes.

    Use it in a ``with``, or a traceback could keep the caller's memory exported.
    """
    with memoryview(buffer) as view:
        return view.cast("B") if view.nbytes else memoryview(bytearray())


class ReplacedError(StorageError):
    """What was being read has been replaced. The reader opens the checkpoint again."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.ESTALE, message)


def retry_if_replaced(call: Callable[[], T], also: tuple[type[Exception], ...] = ()) -> T:
    """Return ``call()``, and call it again whenever a writer replaces what it is reading.

    It is repeated after a ``ReplacedError`` or an error of a class in ``also``, so it must open
    its files anew each time. The error of the last of ``READ_ATTEMPTS`` calls is raised.
    """
    for _ in range(READ_ATTEMPTS - 1):
        with suppress(ReplacedError, *also):
            return call()
    return call()


class ReadHandle(ABC):
    """One version of one file, open for reading. Safe to use from several threads."""

    name: str
    size: int
    fd: int | None = None
    """A descriptor that the native engine may read directly, in place of ``read_into``."""
    version_tag: str | None = None
    """What ``Location.version_tags`` gives for this version of the file, if it gives any."""
    remote: bool = False
    """Whether requests are slow to start, so that they should be large and concurrent."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill ``buffer`` exactly, or raise. Keeps no reference to it."""

    def version(self) -> str:
        """Return a text that differs for another file that has taken this one's place."""
        if self.fd is None:
            return f"{self.size} {self.version_tag}"
        status = os.fstat(self.fd)
        return f"{self.size} {status.st_ino} {status.st_mtime_ns}"

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly ``size`` bytes from ``offset``, or raise."""
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    @abstractmethod
    def close(self) -> None:
        """Release the file. It never raises, and may be called again."""


class Mapped(NamedTuple):
    """The memory of a new file. Beyond ``ready`` bytes, pages must be allocated before use."""

    memory: memoryview
    ready: int


class WriteHandle(ABC):
    """A new, empty file, which nobody sees at its path until ``commit``.

    As a context manager, it discards the file unless that was committed.
    """

    name: str
    fd: int | None = None
    """A descriptor that the native engine may fill directly, in place of ``write``."""
    in_memory = False
    """Whether it is written at the speed of memory, so that compressing it cannot save time."""

    def __enter__(self) -> WriteHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None:
        """Append all of ``data``, keeping no reference to it. One thread calls at a time."""

    def reserve(self, size: int) -> memoryview | None:
        """Return the whole file's memory to fill in place of ``write``, or ``None`` if it has none.

        It may hold old bytes, so fill all of it before ``commit``. Then drop every view of it:
        until then its pages are neither freed nor reused.
        """
        return None

    def map_memory(self, likely_size: int) -> Mapped | None:
        """Return memory for the native engine to write the file into, or ``None`` if it has none.

        The engine writes whatever does not fit to ``fd``, and sets the file's size.
        """
        return None

    @abstractmethod
    def commit(self) -> None:
        """Make the file durable and put it at its path, replacing atomically what was there.

        After ``StorageError`` the path is as it was; after ``CommitUnknownError``, old or new.
        """

    @abstractmethod
    def abort(self) -> None:
        """Discard the file, unless it was committed. It never raises, and may be called again."""


class Location(ABC):
    """A path on some storage. ``str()`` gives it without credentials."""

    parallel_reads = 1
    """How many small files are worth reading at once, to hide the storage's latency."""
    has_links = False
    """Whether ``hard_link`` is worth trying."""
    has_version_tags = False
    """Whether ``version_tags`` gives any."""

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @property
    @abstractmethod
    def identity(self) -> str:
        """A spelling that is equal for equal places: absolute, with links resolved."""

    @abstractmethod
    def kind(self) -> Literal["file", "folder"] | None:
        """Return whether a file, a folder or nothing is here now. It is never cached."""

    @abstractmethod
    def children(self) -> list[str]:
        """Return the names in this folder, never cached, or none if there is no such folder."""

    def children_like(self, prefix: str) -> list[str]:
        """Return the names in this folder that start with ``prefix``. A store lists only these."""
        return [name for name in self.children() if name.startswith(prefix)]

    def version_tags(self, prefix: str, after: str = "") -> dict[str, str]:
        """Map the relative paths of files below this folder to tags that change with the content.

        Only storage that can list them in a few requests has any. It gives the paths that start
        with ``prefix``, and reads them in order of name. One may be cut short after a further
        hyphen or slash, to stand for all that start so. Its text is then empty, as is that of an
        archived file. Paths that sort no later than ``after`` are left out.
        """
        return {}

    def in_one_trip(
        self, read: Callable[[], T], on_progress: Callable[[], object] = lambda: None
    ) -> T:
        """Call ``read``, which makes several calls to this storage, and neither writes nor warns.

        A mounted file system runs it all on one worker, as ``failures.in_one_trip`` describes.
        """
        return read()

    def is_link(self) -> bool:
        """Return whether this is a symbolic link.

        All other methods follow links, but ``remove``.
        """
        return False

    def followed(self) -> Location:
        """Return what this leads to if it is a symbolic link, and otherwise itself."""
        return self

    def rename_link(self, name: str) -> None:
        """Give this symbolic link another name in its folder, durably."""
        raise NotImplementedError

    def hard_link(self, source: Location) -> bool:
        """Make this a second name of the file at ``source``, or return ``False`` if it cannot be.

        The next commit in this folder makes it durable.
        """
        return False

    @abstractmethod
    def open(self) -> ReadHandle:
        """Open the current version of this file for reading."""

    def open_ahead(self, most: int) -> ReadHandle:
        """Open the file.

        An object store prefetches both ends, or all if it is within ``most`` bytes.
        """
        return self.open()

    def read_bytes(self, limit: int | None = None) -> bytes:
        """Return the contents of a small file, cut off after ``limit`` bytes."""
        with closing(self.open()) as handle:
            return handle.read(0, handle.size if limit is None else min(handle.size, limit))

    @abstractmethod
    def create(self, expected_size: int = 0, *, replace_link: bool = False) -> WriteHandle:
        """Start a file, making its folders and deleting dead writers' unfinished copies of it.

        It replaces the file that a symbolic link leads to, or with ``replace_link`` the link.
        """

    def publish(self, data: bytes) -> None:
        """Write and commit a small file, under a name that only ckptfast uses."""
        with self.create(len(data), replace_link=True) as handle:
            handle.write(data)
            handle.commit()

    @abstractmethod
    def remove(self) -> None:
        """Delete this file or empty folder. Nothing here, or a folder with files, is no error."""

    @abstractmethod
    def sweep(self) -> None:
        """Delete the unfinished files in this folder whose writers are provably gone."""

    @abstractmethod
    def sync(self) -> None:
        """Make earlier removals in this folder durable."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Hold this path as a lock while the context lasts, or raise ``CoordinationError``.

        A holder that is killed does not keep it, and a forked child does not inherit it. Where the
        storage has no locks, judging a holder on another host takes up to 30 s, and one that was
        frozen for that long loses it: its commits and removals in this folder then raise.
        """
