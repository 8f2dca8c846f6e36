"""Connections between two ranks, each a gloo group of its own, and what makes and ends them.

A gloo group cannot be cancelled, but a wait that times out closes its socket and wakes whatever is
still waiting for its first byte. That is how a line is hung up. An operation that is half done is
not woken, so nobody waits for a large one: they wait for a small one that follows it.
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

_UNUSED_TAG = 0
_CONNECT_SECONDS = 10.0
"""For one attempt, from when both sides have shown up."""
_CLOSE_SECONDS = 15.0
"""Only Linux can end gloo's calls to a lost node. On a local network that takes it 12 s."""


class LineError(Exception):
    """The other rank has gone, or does not answer."""


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise LineError(cause.partition("] ")[2].partition(". This is")[0] or cause) from None


class Line:
    """Messages with one tag arrive in order. One may be shorter than the buffer that takes it."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self._other = 1 - group.rank()

    def send(self, data: memoryview | bytearray, tag: int) -> Work:
        """The result must be kept until the message has arrived, or the line is hung up."""
        return self._post("send", data, tag)

    def receive(self, buffer: memoryview | bytearray, tag: int) -> Work:
        return self._post("recv", buffer, tag)

    def _post(self, verb: str, buffer: memoryview | bytearray, tag: int) -> Work:
        if (group := self.group) is None:
            raise LineError("the connection was closed")
        with _translated():
            tensor = torch.frombuffer(buffer, dtype=torch.uint8)
            return getattr(group, verb)([tensor], self._other, tag)

    @staticmethod
    def wait(work: Work, seconds: float) -> None:
        """Running out of time ends the line."""
        with _translated():
            work.wait(timedelta(seconds=max(seconds, 0.001)))

    def hang_up(self) -> None:
        """Once this returns, no buffer is read or written any more."""
        with suppress(LineError):
            self.wait(self.receive(bytearray(1), _UNUSED_TAG), 0)
        self.group = None


_lines: weakref.WeakKeyDictionary[Line, Switchboard] = weakref.WeakKeyDictionary()
_lines_lock = threading.RLock()  # The garbage collector may close a board at any time.


@after_fork
def _forget_in_child() -> None:
    """Destroying a group here would wait for threads that are gone, and edit the parent's epoll."""
    global _lines_lock
    _lines_lock = threading.RLock()
    for line in list(_lines):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(line.group))
        line.group = None


class Switchboard:
    """One rank's lines, and the threads that may be inside gloo on their account."""

    def __init__(self, store: Store, timeout: float) -> None:
        self.timeout = timeout
        self.closed = threading.Event()
        self._pid = os.getpid()
        self._store, self._link, self._link_lock = store, StoreClient(store), threading.Lock()
        self._busy = 0
        self._idle = threading.Condition()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def with_store(self, use: Callable[[StoreClient], T]) -> T:
        if not self._link_lock.acquire(timeout=self.timeout):
            raise LineError(f"the group's store has not answered for {self.timeout:g} s")
        try:
            self._link.patience = self.timeout
            return use(self._link)
        except StoreError as error:
            self._link = StoreClient(self._store)
            raise LineError(f"the group's store {error}") from None
        finally:
            self._link_lock.release()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around each use of gloo. A thread that leaves it as Python exits aborts the process."""
        with self._idle:
            if self.closed.is_set():
                raise LineError("this rank has closed its connections")
            self._busy += 1
        try:
            yield
        finally:
            with self._idle:
                self._busy -= 1
                self._idle.notify_all()

    def connect(self, holder: int, ticket: int, side: int, deadline: float) -> Line:
        """Meet the other side of this ticket."""
        gloo: Any = c10d.ProcessGroupGloo
        mailbox = _Mailbox(self, f"{holder}/{ticket}", side)
        with _translated():
            options = gloo._Options()
            options._devices = [_device(gloo, holder)]
        options._threads = 0  # They only run collectives.
        # Never reached: if a connection comes just as gloo gives up on it, the process crashes.
        options._timeout = timedelta(days=1)

        def build() -> Line | str:
            try:
                with self.busy(), _translated():
                    line = Line(gloo(mailbox, side, 2, options))
                    with _lines_lock:
                        _lines[line] = self
                    if mailbox.is_given_up or self.closed.is_set():
                        line.hang_up()
                    return line
            except LineError as error:
                return str(error)
            finally:
                options._devices = []  # Each has a thread that wakes 100 times a second.

        attempt = waiting.start(build)
        while not attempt.ended.wait(waiting.SIGNAL_SECONDS):
            limit = min(deadline, mailbox.swapped + _CONNECT_SECONDS)
            if self.closed.is_set() or time.monotonic() > limit:
                mailbox.is_given_up = True
                if devices := options._devices:  # While this is held, the port is still ours.
                    mailbox.call_self()
                    devices.clear()
                raise LineError("it did not take the connection")
        if isinstance(outcome := attempt.result(None), str):
            raise LineError(outcome)
        return outcome

    def close(self) -> None:
        if self.is_inherited:
            return
        with self._idle:
            self.closed.set()
        with _lines_lock:
            own = [line for line, board in _lines.items() if board is self]
        for line in own:
            line.hang_up()
        with self._idle:
            self._idle.wait_for(lambda: not self._busy, _CLOSE_SECONDS)


def _device(gloo: Any, holder: int) -> Any:
    """A new one for each line. Of several interfaces, both sides take the holder's choice."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        choices = names.split(",")
        return gloo.create_device(interface=choices[holder % len(choices)], lazy_init=False)
    return gloo.create_default_device(lazy_init=False)


def pause_after(waited: float) -> float:
    """Between two looks at the store. Thousands of ranks may be waiting at once."""
    return min(0.001 + waited / 8, 0.2)


class _Mailbox(c10d.Store):
    """Where gloo swaps the two addresses. Unlike a real store's, its waits can be given up."""

    def __init__(self, board: Switchboard, name: str, side: int) -> None:
        super().__init__()
        self.is_given_up = False
        self.swapped = math.inf
        self._board, self._other = board, 1 - side
        self._ours, self._theirs = f"{name}/{side}", f"{name}/{self._other}"
        self._own = b""
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._own = self._values[key] = bytes(value)
        self._board.with_store(lambda link: link.put({self._ours: [key, value.hex()]}))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        board, began = self._board, time.monotonic()
        while not self._values.keys() >= {*keys}:
            if self.is_given_up:
                board.with_store(lambda link: link.put({self._ours: None}))
                raise LineError("it did not take the connection")
            if found := board.with_store(lambda link: link.peek(self._theirs)[0]):
                self._take(found[0])
            else:
                time.sleep(pause_after(time.monotonic() - began))

    def _take(self, theirs: list[str] | None) -> None:
        spent = [self._theirs] if theirs else [self._theirs, self._ours]
        self._board.with_store(lambda link: link.delete(spent))
        if not theirs:
            raise LineError("it has given up the connection")
        self._values[theirs[0]], self.swapped = bytes.fromhex(theirs[1]), time.monotonic()

    def call_self(self) -> None:
        """If gloo is waiting for the other side to call, only a call releases it. So make one."""
        with suppress(OSError, ValueError, struct.error):
            # A host name and a sockaddr, each after its size.
            address = self._own[16 + struct.unpack_from("N", self._own)[0] :]
            (family,), port = struct.unpack_from("H", address), int.from_bytes(address[2:4], "big")
            is_v4 = family == socket.AF_INET
            host = socket.inet_ntop(family, address[4:8] if is_v4 else address[8:24])
            scope = () if is_v4 else (0, *struct.unpack_from("I", address, 24))
            with socket.socket(family) as call:
                call.settimeout(1)
                call.connect((host, port, *scope))
                call.sendall(struct.pack("n", self._other))  # The number of the pair.
