"""Answers other ranks' requests for byte ranges of the checkpoints on this node.

A client asks for a connection by adding to a counter in the store, which the server polls while it
serves a folder: in a resume, nobody knows beforehand who will read from whom. Each request names
its file and range in full, so a connection may be closed and made again between any two.
"""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from ckptfast.errors import CheckpointError, CheckpointNotFoundError, CoordinationError
from ckptfast.format.json_text import encode_json
from ckptfast.format.names import parse_step_name
from ckptfast.ranks.connections import (
    SERVER,
    Connection,
    ConnectionPool,
    PeerError,
    Work,
    poll_interval,
)
from ckptfast.runtime.threads import start_thread
from ckptfast.storage.base import Location, ReadHandle
from ckptfast.storage.zero_copy import view_range

REQUEST_TAG = 1
MESSAGE_SIZE = 4096
MAX_CONNECTIONS = 64
"""How many clients a rank serves at once. Further ones wait."""
MAX_KEPT_ALIVE = 16
"""How many idle connections a rank keeps to others, and how many it lets others keep to it."""
_KEEP_ALIVE_SECONDS = 3600.0
_REQUESTS_AHEAD = 4
_OPEN_FILES = 4


class PeerRequest(NamedTuple):
    """A client's message. ``idle`` releases the open files, and like ``close`` gets no reply."""

    verb: Literal["ping", "open", "read", "idle", "close"]
    path: str = ""
    version: str = ""
    offset: int = 0
    size: int = 0
    slot: int = 0
    """Tells apart the requests that are under way together on one connection."""

    @property
    def tags(self) -> tuple[int, int]:
        """The gloo tags of the file's bytes, and of the reply that follows them."""
        return 2 + 2 * self.slot, 3 + 2 * self.slot


class PeerReply(NamedTuple):
    """The server's answer: the file's size and version, or why it cannot be read."""

    keep_alive: bool
    """Whether the client may keep the connection while it is idle."""
    size: int = 0
    version: str = ""
    is_missing: bool = False
    read_error: str | None = None


def encode_message(message: PeerRequest | PeerReply) -> bytearray:
    return bytearray(encode_json(message))


def decode_message(buffer: bytearray) -> Any:
    """Return the fields of the message at the start of a zero-filled receive buffer."""
    return json.loads(buffer.partition(b"\0")[0])


def is_served(path: str) -> bool:
    """Return whether a relative path names a step, or a file directly in one. No other is sent."""
    step, slash, file = path.partition("/")
    plain = file not in ("", ".", "..") and "/" not in file and file.isprintable()
    return len(path) < 300 and parse_step_name(step) is not None and (plain or not slash)


class PeerServer:
    """Accepts connections while a folder is being served, and gives each a thread."""

    def __init__(self, pool: ConnectionPool, rank: int) -> None:
        self.pool, self._rank = pool, rank
        self._state = threading.Condition()
        self._folders: list[Location] = []
        self._accepted = self._connections = 0
        self._kept_alive: set[_Handler] = set()
        self._is_listening = False

    @contextmanager
    def serving(self, folder: Location) -> Iterator[None]:
        """Accept connections, and answer requests from ``folder``, until the block ends."""
        with self._state:
            if not self._is_listening and not start_thread("ckptfast-listen", self._listen):
                raise CoordinationError(
                    "Cannot start the thread that sends checkpoints to other nodes. Close the "
                    "Checkpointer before Python exits, or raise the limit with 'ulimit -u'."
                )
            self._is_listening = True
            self._folders.append(folder)
            self._state.notify_all()
        try:
            yield
        finally:
            if not self.pool.is_inherited:
                with self._state:
                    self._folders.remove(folder)
                    self._state.notify_all()

    def wait_for_folder(self) -> Location:
        """Return the folder that is being served, waiting if a request has come a moment early."""
        with self._state:
            closed = self.pool.closed
            self._state.wait_for(lambda: self._folders or closed.is_set(), self.pool.timeout)
            if not self._folders:
                raise PeerError("nothing is being served")
            return self._folders[-1]

    def grant_keep_alive(self, handler: _Handler) -> bool:
        """Return whether a handler's connection may stay while idle. The first few to ask may."""
        with self._state:
            if len(self._kept_alive) < MAX_KEPT_ALIVE:
                self._kept_alive.add(handler)
            return handler in self._kept_alive

    def close(self) -> None:
        """Stop serving, and close the whole pool. In a forked child it does nothing."""
        if not self.pool.is_inherited:
            self.pool.closed.set()
            with self._state:
                self._state.notify_all()
            self.pool.close()

    def _listen(self) -> None:
        """Start a thread for each connection that is asked for, until nothing is being served."""
        active_at = time.monotonic()
        while True:
            requested = 0
            with suppress(PeerError), self.pool.using_gloo():  # The clients report a lost store.
                requested = self.pool.count_requests(self._rank)
            with self._state:
                if not self._folders or self.pool.closed.is_set():
                    self._is_listening = False
                    return
                while (
                    self._accepted < requested
                    and self._connections < MAX_CONNECTIONS
                    and start_thread("ckptfast-serve", partial(self._accept, self._accepted + 1))
                ):
                    self._accepted += 1
                    self._connections += 1
                    active_at = time.monotonic()
                self._state.wait(poll_interval(time.monotonic() - active_at))

    def _accept(self, number: int) -> None:
        """Make the server's end of the ``number``th connection, and serve it until it ends."""
        handler = _Handler(self)
        try:
            with suppress(PeerError), self.pool.using_gloo():
                deadline = time.monotonic() + min(self.pool.timeout, 30)
                handler.serve(self.pool.connect(self._rank, number, SERVER, deadline))
        finally:
            with self._state:
                self._connections -= 1
                self._kept_alive.discard(handler)
                self._state.notify_all()


class _Handler:
    """Answers the requests of one connection in order. It never waits for an answer to be sent."""

    def __init__(self, server: PeerServer) -> None:
        self._server, self._timeout = server, server.pool.timeout
        self._files: dict[str, tuple[ReadHandle, str]] = {}
        self._sending: dict[int, list[Work]] = {}
        """The last answer in each slot. The slot's next request shows that it has arrived."""
        self._keep_alive = False

    def serve(self, connection: Connection) -> None:
        """Answer requests until the client closes the connection, or is silent for too long."""
        inbox: deque[tuple[bytearray, Work]] = deque()
        try:
            while True:
                while len(inbox) < _REQUESTS_AHEAD:
                    buffer = bytearray(MESSAGE_SIZE)
                    inbox.append((buffer, connection.receive(buffer, REQUEST_TAG)))
                may_idle = self._keep_alive and not self._sending
                connection.wait(inbox[0][1], _KEEP_ALIVE_SECONDS if may_idle else self._timeout + 2)
                request = PeerRequest(*decode_message(inbox.popleft()[0]))
                if request.verb == "close":
                    return
                if request.verb == "idle":
                    self._release_files()
                else:
                    self._answer(connection, request)
        finally:
            connection.close()
            inbox.clear()
            self._release_files()

    def _answer(self, connection: Connection, request: PeerRequest) -> None:
        """Start to send the reply to a request, after the bytes if it is a ``read``."""
        data: memoryview | bytearray = bytearray(1)  # The client awaits bytes even if it fails.
        self._keep_alive = self._server.grant_keep_alive(self)
        reply = PeerReply(self._keep_alive)
        try:
            if request.verb != "ping":
                file, version = self._open_file(request)
                reply = reply._replace(size=file.size, version=version)
                if request.verb == "read" and version == request.version:
                    data = view_range(file, request.offset, request.size, self._timeout)
        except CheckpointNotFoundError:
            reply = reply._replace(is_missing=True)
        except (CheckpointError, OSError) as error:
            reply = reply._replace(read_error=str(getattr(error, "strerror", None) or error)[:300])
        data_tag, reply_tag = request.tags
        previous = self._sending.get(request.slot)
        sending = self._sending[request.slot] = []
        if request.verb == "read":
            sending.append(connection.send(data, data_tag))
        sending.append(connection.send(encode_message(reply), reply_tag))
        del previous  # Unmapping takes time, so it comes after the sends have begun.

    def _open_file(self, request: PeerRequest) -> tuple[ReadHandle, str]:
        """Return the requested file and its version, opening it unless that version is open."""
        folder, path = self._server.wait_for_folder(), request.path
        if not is_served(path):
            raise CheckpointNotFoundError(path)
        if path in self._files and self._files[path][1] != request.version:
            self._files.pop(path)[0].close()
        if path not in self._files:
            if len(self._files) >= _OPEN_FILES:
                self._files.pop(next(iter(self._files)))[0].close()
            file = (folder / path).open()
            self._files[path] = file, file.version()
        return self._files[path]

    def _release_files(self) -> None:
        """Close the open files and unmap what was sent, so that their pages can be reused."""
        self._sending.clear()
        while self._files:
            self._files.popitem()[1][0].close()
