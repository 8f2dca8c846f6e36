"""Opens a file on another rank's node as a ``ReadHandle``, so that any reader works on it."""

from __future__ import annotations

import errno
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, TypeVar

from ckptfast.errors import CheckpointNotFoundError, CoordinationError
from ckptfast.format.container import damaged
from ckptfast.ranks.connections import CLIENT, Connection, ConnectionPool, PeerError
from ckptfast.ranks.peer_server import (
    MAX_KEPT_ALIVE,
    MESSAGE_SIZE,
    REQUEST_TAG,
    PeerReply,
    PeerRequest,
    PeerServer,
    decode_message,
    encode_message,
    is_served,
)
from ckptfast.ranks.store_client import Store
from ckptfast.runtime import waiting
from ckptfast.runtime.threads import start_thread
from ckptfast.storage.base import Location, ReadHandle, ReplacedError, byte_view

T = TypeVar("T")

_LARGEST_READ = 128 << 20
_SMALL_FILE = 2 << 20
_TRUSTED_SECONDS = 1.0
"""A connection that has been idle for longer is pinged before it is used."""
_PING_SECONDS = 2.0
_IDLE_SECONDS = 0.25
"""How long a connection may be idle if its server has refused to keep it alive."""


class Peers:
    """Serves this rank's checkpoints to the other ranks, and reads theirs.

    Making one waits for nobody. ``store`` has a prefix that only the ranks' ``Peers`` use.
    """

    def __init__(self, store: Store, rank: int, timeout: float) -> None:
        self._pool = ConnectionPool(store, timeout)
        self._server = PeerServer(self._pool, rank)
        self._clients: dict[int, _Client] = {}
        self._finalizer = weakref.finalize(self, self._server.close)  # It also runs at exit.

    @contextmanager
    def serving(self, folder: Location) -> Iterator[None]:
        """Let the other ranks read the checkpoints in ``folder`` until the block ends.

        Then close this rank's own connections to others, if the block did not use them.
        """
        began = time.monotonic()
        with self._server.serving(folder):
            yield
        self._close_idle_connections(unused_since=began)

    def open(self, rank: int, path: str) -> ReadHandle:
        """Open a step that is a file, or a file in a step, in the folder that ``rank`` serves."""
        name = f"{path} on the node of rank {rank}"
        _refuse_in_child(self._pool, name)
        if not is_served(path):
            raise CheckpointNotFoundError(errno.ENOENT, f"{name} is not part of a checkpoint.")
        self._close_idle_connections(unused_since=0)
        return _PeerFile(
            self, self._clients.setdefault(rank, _Client(self._pool, rank)), path, name
        )

    def close(self) -> None:
        """End all connections. Reads that are under way raise ``CoordinationError``."""
        self._finalizer.detach()
        self._server.close()

    def _close_idle_connections(self, unused_since: float) -> None:
        """Close the idle connections last used before that time, and all but the latest few."""
        connected = [client for client in self._clients.copy().values() if client.connection]
        for age, client in enumerate(sorted(connected, key=lambda client: -client.used_at)):
            if age >= MAX_KEPT_ALIVE or client.used_at < unused_since:
                client.close_if_idle()


class _Client:
    """Sends requests to one rank over at most one connection at a time, shared by all threads."""

    def __init__(self, pool: ConnectionPool, rank: int) -> None:
        self.pool, self.rank = pool, rank
        self.connection: Connection | None = None
        self.used_at = 0.0
        self._open_files = 0
        self._slots: set[int] = set()
        """The slots of the requests that are under way."""
        self._keep_alive = self._has_idle_timer = self._needs_ping = False
        self._state, self._connecting = threading.Lock(), threading.Lock()

    def request(self, request: PeerRequest, into: memoryview | None = None) -> PeerReply:
        """Send a request, connecting first if need be. A ``read`` puts its bytes ``into``."""
        with self.pool.using_gloo():
            with self._state:
                if not self._slots:
                    self._needs_ping = time.monotonic() - self.used_at > _TRUSTED_SECONDS
                slot = min({*range(len(self._slots) + 1)} - self._slots)
                self._slots.add(slot)
            try:
                request = request._replace(slot=slot)
                return self._round_trip(self._connect(slot), request, into, self.pool.timeout)
            finally:
                with self._state:
                    self._slots.remove(slot)
                    if self.connection and not self._keep_alive and not self._has_idle_timer:
                        self._has_idle_timer = bool(start_thread("ckptfast-idle", self._idle_timer))

    def count_open_files(self, change: int) -> None:
        """Count a handle in or out. After the last, have the server release its files."""
        with self._state:
            self._open_files += change
            if not self._open_files:
                self._notify_if_idle("idle" if self._keep_alive else "close")

    def close_if_idle(self) -> None:
        """Close the connection, unless a request is under way. A later request makes a new one."""
        with self._state:
            self._notify_if_idle("close")

    def _idle_timer(self) -> None:
        """Close the connection as soon as it is idle, so that a busy server can take another."""
        while not self.pool.closed.wait(_IDLE_SECONDS):
            with self._state:
                if not self._keep_alive and time.monotonic() - self.used_at > _IDLE_SECONDS:
                    self._notify_if_idle("close")
                if self._keep_alive or not self.connection:
                    self._has_idle_timer = False
                    return

    def _notify_if_idle(self, verb: Literal["idle", "close"]) -> None:
        """Send the server ``verb``, unless a request is under way. The caller holds ``_state``.

        Closing the socket would not tell the server, if a forked child has a copy of it.
        """
        if (connection := self.connection) and not self._slots:
            self.connection = None
            with suppress(PeerError), self.pool.using_gloo():
                try:
                    message = encode_message(PeerRequest(verb))
                    connection.wait(connection.send(message, REQUEST_TAG), _TRUSTED_SECONDS)
                    self.connection = connection if verb == "idle" else None
                finally:
                    if not self.connection:
                        connection.close()

    def _connect(self, slot: int) -> Connection:
        """Return the connection if it still works, or else try for a new one until the timeout."""
        pool = self.pool
        deadline = time.monotonic() + pool.timeout
        if not self._connecting.acquire(timeout=pool.timeout):
            raise PeerError("it did not take the connection")
        try:
            needs_ping, self._needs_ping = self._needs_ping, False
            if needs_ping and self.connection:
                with suppress(PeerError):
                    seconds = min(_PING_SECONDS, pool.timeout / 4)
                    self._round_trip(self.connection, PeerRequest("ping", slot=slot), None, seconds)
            while not (connection := self.connection):
                try:
                    number = pool.count_requests(self.rank, 1)
                    self.connection = pool.connect(self.rank, number, CLIENT, deadline)
                    self.used_at = time.monotonic()
                except PeerError:
                    if time.monotonic() > deadline or pool.closed.wait(0.1):
                        raise
            return connection
        finally:
            self._connecting.release()

    def _round_trip(
        self, connection: Connection, request: PeerRequest, into: memoryview | None, seconds: float
    ) -> PeerReply:
        """Send one request and wait ``seconds`` for its reply. Any error closes the connection."""
        data_tag, reply_tag = request.tags
        buffer, works = bytearray(MESSAGE_SIZE), []
        try:
            if into is not None:
                works.append(connection.receive(into, data_tag))
            works.append(connection.receive(buffer, reply_tag))
            works.append(connection.send(encode_message(request), REQUEST_TAG))
            connection.wait(works[-2], seconds)
            if into is not None:
                connection.wait(works[0], seconds)  # It came before the reply.
        except BaseException:
            connection.close()
            with self._state:
                self.connection = None if self.connection is connection else self.connection
            raise
        finally:
            works.clear()
        reply = PeerReply(*decode_message(buffer))
        self.used_at, self._keep_alive = time.monotonic(), reply.keep_alive
        return reply


class _PeerFile(ReadHandle):
    """One version of a file on another node. It keeps its ``Peers`` alive."""

    remote = True

    def __init__(self, peers: Peers, client: _Client, path: str, name: str) -> None:
        self.name, self._peers, self._client, self._path = name, peers, client, path
        self._unclosed, self._contents = [client], b""
        client.count_open_files(1)
        try:
            reply = _interruptibly(lambda: self._request(PeerRequest("open", path)))
            self.size, self._version = reply.size, reply.version
            if not reply.keep_alive and self.size <= _SMALL_FILE:  # Others wait for the server.
                self._contents = self.read(0, self.size)
                self.close()
        except BaseException:
            self.close()
            raise

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with byte_view(buffer) as view:
            if offset + len(view) <= len(self._contents):
                view[:] = memoryview(self._contents)[offset : offset + len(view)]
                return
            for start in range(0, len(view), _LARGEST_READ):
                with view[start : start + _LARGEST_READ] as part:
                    if threading.current_thread() is threading.main_thread():
                        own = memoryview(bytearray(len(part)))  # Ctrl-C leaves the worker behind.
                        _interruptibly(partial(self._read_range, offset + start, own))
                        part[:] = own
                    else:
                        self._read_range(offset + start, part)

    def _read_range(self, offset: int, into: memoryview) -> None:
        """Fill ``into`` with one request, or raise ``ReplacedError`` if the file has changed."""
        request = PeerRequest("read", self._path, self._version, offset, len(into))
        if self._request(request, into).version != self._version:
            raise ReplacedError(f"{self.name} was replaced while being read.")

    def _request(self, request: PeerRequest, into: memoryview | None = None) -> PeerReply:
        """Send a request about this file, and raise any failure as one of ckptfast's errors."""
        _refuse_in_child(self._client.pool, self.name)
        reply: PeerReply | str
        try:
            reply = self._client.request(request, into)
        except PeerError as error:
            reply = str(error)  # Its traceback would keep the connection's thread alive.
        if isinstance(reply, str):
            raise CoordinationError(
                f"Cannot read {self.name}: rank {self._client.rank} has died, is frozen or cannot "
                f"be reached ({reply}). Check its log and the network. If the nodes' host "
                "names do not lead to the right network, set GLOO_SOCKET_IFNAME."
            )
        if reply.is_missing:
            raise CheckpointNotFoundError(errno.ENOENT, f"{self.name} does not exist.")
        if reply.read_error is not None:
            raise damaged(self.name, f"its node cannot read it ({reply.read_error})")
        return reply

    def close(self) -> None:
        if not self._client.pool.is_inherited:
            with suppress(IndexError):  # Of two threads that close it, only one gets the client.
                self._unclosed.pop().count_open_files(-1)


def _refuse_in_child(pool: ConnectionPool, name: str) -> None:
    """Raise in a forked child, which cannot use its parent's connections to read ``name``."""
    if pool.is_inherited:
        raise CoordinationError(f"Cannot read {name} in a forked process.")


def _interruptibly(call: Callable[[], T]) -> T:
    """Make a call off the main thread, since no signal handler runs while that waits in gloo."""
    if threading.current_thread() is threading.main_thread():
        return waiting.start(call).result(None)
    return call()
