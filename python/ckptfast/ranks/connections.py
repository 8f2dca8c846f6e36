"""Connections between two ranks, each a gloo group of its own, and the pool that owns them.

One group of all ranks will not do: a wait that times out closes every socket of its group, for
good, so one frozen rank would cut the others off from each other.

A gloo group cannot be cancelled, but such a timeout also wakes whatever still waits for its first
byte, and that is how a connection is closed. A transfer that is half done is not woken, so nobody
waits for a large message: they wait for a small one that follows it.
"""

from __future__ import annotations

import ctypes
import math
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch._C import _distributed_c10d as c10d

from ckptfast.ranks.store_client import Store, StoreClient, StoreError
from ckptfast.runtime import waiting
from ckptfast.runtime.threads import after_fork

T = TypeVar("T")
Work = Any

SERVER, CLIENT = 0, 1
"""The ranks of a connection's two ends within its gloo group."""

_UNUSED_TAG = 0
_CONNECT_SECONDS = 10.0
"""The limit on one attempt to connect, from when both ends have each other's address."""
_CLOSE_SECONDS = 15.0
"""Only Linux can end gloo's attempt to reach a lost node. On a local network that takes 12 s."""
_NOT_ACCEPTED = "it did not take the connection"


class PeerError(Exception):
    """The other rank has gone, or does not answer."""


@contextmanager
def _as_peer_error() -> Iterator[None]:
    """Raise gloo's errors as ``PeerError``, without their source location and advice."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise PeerError(cause.partition("] ")[2].partition(". This is")[0] or cause) from None


class Connection:
    """Carries messages of bytes between two ranks. Those with one tag arrive in order."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def send(self, data: memoryview | bytearray, tag: int) -> Work:
        """Start to send a message. Keep the result until it has arrived, or until ``close``."""
        return self._start("send", data, tag)

    def receive(self, buffer: memoryview | bytearray, tag: int) -> Work:
        """Start to receive the next message with this tag. It may be shorter than ``buffer``."""
        return self._start("recv", buffer, tag)

    def _start(self, method: str, buffer: memoryview | bytearray, tag: int) -> Work:
        """Call the gloo group's ``send`` or ``recv`` on a buffer, without copying it."""
        if (group := self.group) is None:
            raise PeerError("the connection was closed")
        with _as_peer_error():
            tensor = torch.frombuffer(buffer, dtype=torch.uint8)
            return getattr(group, method)([tensor], 1 - group.rank(), tag)

    @staticmethod
    def wait(work: Work, seconds: float) -> None:
        """Wait for a send or a receive. A timeout raises ``PeerError`` and ends the connection."""
        with _as_peer_error():
            work.wait(timedelta(seconds=max(seconds, 0.001)))

    def close(self) -> None:
        """End the connection. Once this returns, gloo reads and writes none of its buffers."""
        with suppress(PeerError):
            self.wait(self.receive(bytearray(1), _UNUSED_TAG), 0)
        self.group = None


_pool_of: weakref.WeakKeyDictionary[Connection, ConnectionPool] = weakref.WeakKeyDictionary()
_pool_of_lock = threading.RLock()  # The garbage collector may close a pool at any time.


@after_fork
def _leak_groups_in_child() -> None:
    """Keep a forked child from ever destroying its copies of the gloo groups, even at exit.

    A destructor would wait for a thread that is gone, and edit the epoll set of the parent.
    """
    global _pool_of_lock
    _pool_of_lock = threading.RLock()
    for connection in list(_pool_of):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection.group))
        connection.group = None


class ConnectionPool:
    """Makes one rank's connections, and closes them once no thread is left inside gloo."""

    def __init__(self, store: Store, timeout: float) -> None:
        self.timeout = timeout
        self.closed = threading.Event()
        self._pid = os.getpid()
        self._store, self._client, self._client_lock = store, StoreClient(store), threading.Lock()
        self._threads_in_gloo = 0
        self._idle = threading.Condition()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the pool."""
        return os.getpid() != self._pid

    def with_store(self, use: Callable[[StoreClient], T]) -> T:
        """Call ``use`` with the pool's store client, which threads share one at a time."""
        if not self._client_lock.acquire(timeout=self.timeout):
            raise PeerError(f"the group's store has not answered for {self.timeout:g} s")
        try:
            self._client.patience = self.timeout
            return use(self._client)
        except StoreError as error:
            self._client = StoreClient(self._store)
            raise PeerError(f"the group's store {error}") from None
        finally:
            self._client_lock.release()

    def count_requests(self, server: int, more: int = 0) -> int:
        """Add ``more`` to the number of connections ever asked of a rank, and return the total."""
        return self.with_store(lambda client: client.add(f"{server}/requested", more))

    @contextmanager
    def using_gloo(self) -> Iterator[None]:
        """Make ``close`` wait for this block.

        A thread that returns from gloo while Python exits aborts the process.
        """
        with self._idle:
            if self.closed.is_set():
                raise PeerError("this rank has closed its connections")
            self._threads_in_gloo += 1
        try:
            yield
        finally:
            with self._idle:
                self._threads_in_gloo -= 1
                self._idle.notify_all()

    def connect(self, server: int, number: int, end: int, deadline: float) -> Connection:
        """Make this ``end`` of the ``number``th connection to the rank ``server``.

        It raises ``PeerError`` if the other end has not joined by the monotonic ``deadline``.
        """
        gloo: Any = c10d.ProcessGroupGloo
        rendezvous = _Rendezvous(self, f"{server}/{number}", end)
        # The public constructor would make a socket for each interface and spread the tags over
        # them, so that messages could overtake each other and ``close`` would end only one.
        with _as_peer_error():
            options = gloo._Options()
            options._devices = [_new_device(gloo, server)]
        options._threads = 0  # They only run collectives.
        # Never reached: if a connection comes after gloo has given up on it, the process aborts.
        options._timeout = timedelta(days=1)

        def build() -> Connection | str:
            try:
                with self.using_gloo(), _as_peer_error():
                    connection = Connection(gloo(rendezvous, end, 2, options))
                    with _pool_of_lock:
                        _pool_of[connection] = self
                    if rendezvous.is_cancelled or self.closed.is_set():
                        connection.close()
                    return connection
            except PeerError as error:
                return str(error)
            finally:
                options._devices = []  # Each has a thread that wakes 100 times a second.

        attempt = waiting.start(build)
        while not attempt.ended.wait(waiting.SIGNAL_SECONDS):
            limit = min(deadline, rendezvous.swapped_at + _CONNECT_SECONDS)
            if self.closed.is_set() or time.monotonic() > limit:
                rendezvous.is_cancelled = True
                if devices := options._devices:  # While this is held, the port is still ours.
                    rendezvous.wake_listener()
                    devices.clear()
                raise PeerError(_NOT_ACCEPTED)
        if isinstance(outcome := attempt.result(None), str):
            raise PeerError(outcome)
        return outcome

    def close(self) -> None:
        """Close all connections, and wait briefly for the threads that used them to leave gloo."""
        with self._idle:
            self.closed.set()
        with _pool_of_lock:
            own = [connection for connection, pool in _pool_of.items() if pool is self]
        for connection in own:
            connection.close()
        with self._idle:
            self._idle.wait_for(lambda: not self._threads_in_gloo, _CLOSE_SECONDS)


def _new_device(gloo: Any, server: int) -> Any:
    """Make a gloo device. If several interfaces are set, the server's rank picks one of them."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        choices = names.split(",")
        return gloo.create_device(interface=choices[server % len(choices)], lazy_init=False)
    return gloo.create_default_device(lazy_init=False)


def poll_interval(waited: float) -> float:
    """Return the pause between two polls of the store. It grows, as thousands of ranks may wait."""
    return min(0.001 + waited / 8, 0.2)


class _Rendezvous(c10d.Store):
    """The store through which gloo swaps the addresses of two ends. Its waits can be cancelled.

    Each end has one key in the group's store. It holds gloo's own key and value, or ``None`` once
    that end has given up. Whoever reads a key deletes it.
    """

    def __init__(self, pool: ConnectionPool, name: str, end: int) -> None:
        super().__init__()
        self.is_cancelled = False
        self.swapped_at = math.inf
        self._pool, self._other_end = pool, 1 - end
        self._our_key, self._their_key = f"{name}/{end}", f"{name}/{self._other_end}"
        self._our_address = b""
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        """Publish this end's address."""
        self._our_address = self._values[key] = bytes(value)
        self._pool.with_store(lambda client: client.put({self._our_key: [key, value.hex()]}))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Poll for the other end's address until it comes, or the attempt is cancelled."""
        pool, began = self._pool, time.monotonic()
        while not self._values.keys() >= {*keys}:
            if self.is_cancelled:
                pool.with_store(lambda client: client.put({self._our_key: None}))
                raise PeerError(_NOT_ACCEPTED)
            if found := pool.with_store(lambda client: client.peek(self._their_key)[0]):
                self._consume(found[0])
            else:
                time.sleep(poll_interval(time.monotonic() - began))

    def _consume(self, theirs: list[str] | None) -> None:
        """Record the other end's address and delete its key, or raise if that end has given up."""
        spent = [self._their_key] if theirs else [self._their_key, self._our_key]
        self._pool.with_store(lambda client: client.delete(spent))
        if not theirs:
            raise PeerError("it has given up the connection")
        self._values[theirs[0]], self.swapped_at = bytes.fromhex(theirs[1]), time.monotonic()

    def wake_listener(self) -> None:
        """Connect to this end's own port, in place of a peer that never did.

        Nothing else releases a thread that waits in gloo for the other end to connect.
        """
        with suppress(OSError, ValueError, struct.error):
            # The address is a host name and a sockaddr, each after its size.
            address = self._our_address[16 + struct.unpack_from("N", self._our_address)[0] :]
            (family,), port = struct.unpack_from("H", address), int.from_bytes(address[2:4], "big")
            is_v4 = family == socket.AF_INET
            host = socket.inet_ntop(family, address[4:8] if is_v4 else address[8:24])
            scope = () if is_v4 else (0, *struct.unpack_from("I", address, 24))
            with socket.socket(family) as stand_in:
                stand_in.settimeout(1)
                stand_in.connect((host, port, *scope))
                stand_in.sendall(struct.pack("n", self._other_end))  # The number of gloo's pair.
