"""Lets ranks read each other's files, over gloo groups of two that are made on demand."""

from __future__ import annotations

import errno
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from ckptfast.errors import CheckpointNotFoundError, CoordinationError
from ckptfast.format.container import damaged
from ckptfast.ranks.lines import Line, LineError, Switchboard
from ckptfast.ranks.serving import (
    KEPT_LINES,
    MESSAGE_SIZE,
    MOST_LINES,
    REQUEST_TAG,
    Ask,
    Door,
    from_message,
    is_served,
    tags_of,
    to_message,
)
from ckptfast.ranks.store_client import Store
from ckptfast.runtime import waiting
from ckptfast.runtime.threads import start_thread
from ckptfast.storage.base import Location, ReadHandle, ReplacedError, byte_view

T = TypeVar("T")

_LARGEST_READ = 128 << 20
_SMALL_FILE = 2 << 20
_TRUSTED_SECONDS = 1.0
"""A line that has been idle for longer is tested before it is used."""
_PING_SECONDS = 2.0
_LINGER_SECONDS = 0.25
"""How long an idle line may keep a place that a busy holder wants back."""


class Peers:
    """``store`` has a prefix that is private to this object and its peers. It waits for nobody."""

    def __init__(self, store: Store, rank: int, timeout: float) -> None:
        self._board = Switchboard(store, timeout)
        self._door = Door(self._board, rank)
        self._routes: dict[int, _Route] = {}
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, _shut, self._door)  # It also runs at exit.

    @contextmanager
    def serving(self, folder: Location) -> Iterator[None]:
        """Meanwhile, the other ranks can read the checkpoints in this folder."""
        began = time.monotonic()
        with self._door.serving(folder):
            yield
        self._leave_idle(unused_since=began)

    def open(self, rank: int, path: str) -> ReadHandle:
        """A step that is a file, or a file in a step, in the folder that ``rank`` serves."""
        name = f"{path} on the node of rank {rank}"
        if self._board.is_inherited:
            raise CoordinationError(f"Cannot read {name} in a forked process.")
        if not is_served(path):
            raise CheckpointNotFoundError(errno.ENOENT, f"{name} is not part of a checkpoint.")
        with self._lock:
            route = self._routes.pop(rank, None) or _Route(self._board, rank)
            self._routes[rank] = route  # The last is the latest.
        self._leave_idle(unused_since=0)
        return _PeerFile(self, route, path, name)

    def close(self) -> None:
        """End all connections. Reads that are under way raise ``CoordinationError``."""
        self._close.detach()
        _shut(self._door)

    def _leave_idle(self, unused_since: float) -> None:
        with self._lock:
            for route in list(self._routes.values())[:-MOST_LINES]:
                if not route.line and not route.files:
                    del self._routes[route.rank]
            routes = [route for route in self._routes.values() if route.line]
        for age, route in enumerate(reversed(routes)):
            if age >= KEPT_LINES or route.used < unused_since:
                route.leave_if_idle()


def _shut(door: Door) -> None:
    if not door.board.is_inherited:
        door.board.closed.set()
        door.wake()
        door.board.close()


class _Route:
    """This rank's way to one holder: at most one line at a time, shared by all threads."""

    def __init__(self, board: Switchboard, rank: int) -> None:
        self.board, self.rank = board, rank
        self.line: Line | None = None
        self.used = 0.0
        self._is_kept = self._is_lingering = False
        self.files = 0
        self._lanes: set[int] = set()
        """Those of the requests that are under way."""
        self._sent: set[int] = set()
        """Those among them that have got a line."""
        self._state, self._dialling = threading.Lock(), threading.Lock()

    def ask(self, ask: Ask, into: memoryview | None = None) -> dict[str, Any]:
        with self.board.busy():
            with self._state:
                lane = min({*range(len(self._lanes) + 1)} - self._lanes)
                self._lanes.add(lane)
            try:
                line = self._dial(lane, time.monotonic() + self.board.timeout)
                return self._exchange(line, ask._replace(lane=lane), into, self.board.timeout)
            finally:
                with self._state:
                    self._lanes.remove(lane)
                    self._sent.discard(lane)
                    if self.line and not self._is_kept and not self._is_lingering:
                        self._is_lingering = bool(start_thread("ckptfast-idle", self._linger))

    def count_files(self, change: int) -> None:
        with self._state:
            self.files += change
            if not self.files:
                self._tell("rest" if self._is_kept else "leave")

    def leave_if_idle(self) -> None:
        with self._state:
            self._tell("leave")

    def _linger(self) -> None:
        while not self.board.closed.wait(_LINGER_SECONDS):
            with self._state:
                if not self._is_kept and time.monotonic() - self.used > _LINGER_SECONDS:
                    self._tell("leave")
                if self._is_kept or not self.line:
                    self._is_lingering = False
                    return

    def _tell(self, verb: str) -> None:
        """Closing the socket would not tell it, if a forked child has a copy of that."""
        if (line := self.line) and not self._lanes:
            self.line = None
            with suppress(LineError), self.board.busy():
                try:
                    line.wait(line.send(to_message(Ask(verb)), REQUEST_TAG), _TRUSTED_SECONDS)
                    self.line = line if verb == "rest" else None
                finally:
                    if not self.line:
                        line.hang_up()

    def _dial(self, lane: int, deadline: float) -> Line:
        if not self._dialling.acquire(timeout=self.board.timeout):
            raise LineError("it did not take the connection")
        try:
            is_stale = not self._sent and time.monotonic() - self.used > _TRUSTED_SECONDS
            if self.line and is_stale:
                with suppress(LineError):
                    patience = min(_PING_SECONDS, self.board.timeout / 4)
                    self._exchange(self.line, Ask("ping", lane), None, patience)
            while not (line := self.line):
                try:
                    ticket = self.board.with_store(lambda link: link.add(f"{self.rank}/tickets", 1))
                    self.line = self.board.connect(self.rank, ticket, 1, deadline)
                    self.used = time.monotonic()
                except LineError:
                    if time.monotonic() > deadline or self.board.closed.wait(0.1):
                        raise
            self._sent.add(lane)
            return line
        finally:
            self._dialling.release()

    def _exchange(
        self, line: Line, ask: Ask, into: memoryview | None, seconds: float
    ) -> dict[str, Any]:
        data_tag, reply_tag = tags_of(ask.lane)
        buffer, works = bytearray(MESSAGE_SIZE), []
        try:
            if into is not None:
                works.append(line.receive(into, data_tag))
            works.append(line.receive(buffer, reply_tag))
            works.append(line.send(to_message(ask), REQUEST_TAG))
            line.wait(works[-2], seconds)
            if into is not None:
                line.wait(works[0], seconds)  # It came before the reply.
        except BaseException:
            line.hang_up()
            with self._state:
                self.line = None if self.line is line else self.line
            raise
        finally:
            works.clear()
        reply: dict[str, Any] = from_message(buffer)
        self.used, self._is_kept = time.monotonic(), reply["kept"]
        return reply


class _PeerFile(ReadHandle):
    remote = True

    def __init__(self, owner: Peers, route: _Route, path: str, name: str) -> None:
        self.name, self._owner, self._route, self._path = name, owner, route, path
        self._open, self._whole = [route], b""
        route.count_files(1)
        try:
            reply = _interruptibly(lambda: self._ask(Ask("open", path=path)))
            self.size, self._version = reply["size"], reply["version"]
            if not reply["kept"] and self.size <= _SMALL_FILE:  # Others are waiting for the line.
                self._whole = self.read(0, self.size)
                self.close()
        except BaseException:
            self.close()
            raise

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with byte_view(buffer) as view:
            if offset + len(view) <= len(self._whole):
                view[:] = memoryview(self._whole)[offset : offset + len(view)]
                return
            for start in range(0, len(view), _LARGEST_READ):
                with view[start : start + _LARGEST_READ] as part:
                    if threading.current_thread() is threading.main_thread():
                        own = memoryview(bytearray(len(part)))  # Ctrl-C leaves the worker behind.
                        _interruptibly(partial(self._read, offset + start, own))
                        part[:] = own
                    else:
                        self._read(offset + start, part)

    def _read(self, offset: int, into: memoryview) -> None:
        ask = Ask("read", 0, self._path, self._version, offset, len(into))
        if self._ask(ask, into)["version"] != self._version:
            raise ReplacedError(f"{self.name} was replaced while being read.")

    def _ask(self, ask: Ask, into: memoryview | None = None) -> dict[str, Any]:
        route = self._route
        if route.board.is_inherited:
            raise CoordinationError(f"Cannot read {self.name} in a forked process.")
        try:
            reply = route.ask(ask, into)
        except LineError as error:
            reply = {"lost": str(error)}  # Its traceback would keep the line's thread alive.
        if "lost" in reply:
            raise CoordinationError(
                f"Cannot read {self.name}: rank {route.rank} has died, is frozen or cannot be "
                f"reached ({reply['lost']}). Check its log and the network. If the nodes' host "
                "names do not lead to the right network, set GLOO_SOCKET_IFNAME."
            )
        if "missing" in reply:
            raise CheckpointNotFoundError(errno.ENOENT, f"{self.name} does not exist.")
        if "unreadable" in reply:
            raise damaged(self.name, f"its node cannot read it ({reply['unreadable']})")
        return reply

    def close(self) -> None:
        if not self._route.board.is_inherited:
            with suppress(IndexError):
                self._open.pop().count_files(-1)


def _interruptibly(call: Callable[[], T]) -> T:
    """No signal handler runs while a thread waits in gloo, so the main thread never does."""
    if threading.current_thread() is threading.main_thread():
        return waiting.start(call).result(None)
    return call()
