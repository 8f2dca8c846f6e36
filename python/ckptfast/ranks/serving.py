"""The side of ``Peers`` that holds the files, and the messages that it answers.

A reader takes a numbered ticket in the store, and the holder connects to each ticket in turn. A
request names a *lane*, which is a pair of tags: one for the bytes, and one for the reply that
follows them. Requests carry all that is needed, so any line will do for any of them.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from ckptfast.errors import CheckpointError, CheckpointNotFoundError
from ckptfast.format.json_text import encode_json
from ckptfast.format.names import parse_step_name
from ckptfast.ranks.lines import Line, LineError, Switchboard, Work, pause_after
from ckptfast.runtime.threads import start_thread
from ckptfast.storage.base import Location, ReadHandle
from ckptfast.storage.zero_copy import view_range

REQUEST_TAG = 1
MESSAGE_SIZE = 4096
KEPT_LINES = 16
"""How many idle lines a rank keeps to others, and how many it lets others keep to it."""
MOST_LINES = 64
"""How many readers a rank serves at once. Others wait their turn."""
_KEPT_SECONDS = 3600.0
_REQUESTS_AHEAD = 4
_OPEN_FILES = 4


class Ask(NamedTuple):
    """``ping``, ``open`` and ``read`` get a reply. ``rest`` and ``leave`` do not."""

    verb: str
    lane: int = 0
    path: str = ""
    version: str = ""
    offset: int = 0
    size: int = 0


def tags_of(lane: int) -> tuple[int, int]:
    return 2 + 2 * lane, 3 + 2 * lane


def to_message(value: Any) -> bytearray:
    return bytearray(encode_json(value))


def from_message(buffer: bytearray) -> Any:
    return json.loads(buffer.partition(b"\0")[0])


def is_served(path: str) -> bool:
    step, slash, file = path.partition("/")
    plain = file not in ("", ".", "..") and "/" not in file and file.isprintable()
    return len(path) < 300 and parse_step_name(step) is not None and (plain or not slash)


class Door:
    """Admits readers while a folder is being served, with a thread for each line."""

    def __init__(self, board: Switchboard, rank: int) -> None:
        self.board, self.rank = board, rank
        self._state = threading.Condition()
        self._folders: list[Location] = []
        self._admitted = self._lines = 0
        self._kept: set[object] = set()
        self._is_watched = False

    @contextmanager
    def serving(self, folder: Location) -> Iterator[None]:
        with self._state:
            if not self._is_watched:
                self._is_watched = bool(start_thread("ckptfast-door", self._watch))
            self._folders.append(folder)
            self._state.notify_all()
        try:
            yield
        finally:
            if not self.board.is_inherited:
                with self._state:
                    self._folders.remove(folder)
                    self._state.notify_all()

    def folder(self) -> Location:
        """A request may come a moment early."""
        with self._state:
            self._state.wait_for(
                lambda: self._folders or self.board.closed.is_set(), self.board.timeout
            )
            if not self._folders:
                raise LineError("nothing is being served")
            return self._folders[-1]

    def wake(self) -> None:
        with self._state:
            self._state.notify_all()

    def keeps(self, clerk: object) -> bool:
        with self._state:
            if len(self._kept) < KEPT_LINES:
                self._kept.add(clerk)
            return clerk in self._kept

    def _watch(self) -> None:
        active = time.monotonic()
        while True:
            tickets = 0
            with suppress(LineError), self.board.busy():  # The readers report a lost store.
                tickets = self.board.with_store(lambda link: link.add(f"{self.rank}/tickets", 0))
            with self._state:
                if not self._folders or self.board.closed.is_set():
                    self._is_watched = False
                    return
                while self._admitted < tickets and self._lines < MOST_LINES:
                    self._admitted, self._lines = self._admitted + 1, self._lines + 1
                    start_thread("ckptfast-line", partial(self._serve, self._admitted))
                    active = time.monotonic()
                self._state.wait(pause_after(time.monotonic() - active))

    def _serve(self, ticket: int) -> None:
        clerk = _Clerk(self)
        try:
            with suppress(LineError), self.board.busy():
                deadline = time.monotonic() + min(self.board.timeout, 30)
                clerk.serve(self.board.connect(self.rank, ticket, 0, deadline))
        finally:
            with self._state:
                self._lines -= 1
                self._kept.discard(clerk)
                self._state.notify_all()


class _Clerk:
    """Answers the requests of one line in order. It never waits for an answer to be sent."""

    def __init__(self, door: Door) -> None:
        self._door, self._timeout = door, door.board.timeout
        self._files: dict[str, tuple[ReadHandle, str]] = {}
        self._sent: dict[int, list[Work]] = {}
        """By lane. The next request on a lane shows that the last answer has arrived."""

    def serve(self, line: Line) -> None:
        inbox: deque[tuple[bytearray, Work]] = deque()
        is_kept = False
        try:
            while True:
                while len(inbox) < _REQUESTS_AHEAD:
                    buffer = bytearray(MESSAGE_SIZE)
                    inbox.append((buffer, line.receive(buffer, REQUEST_TAG)))
                is_resting = is_kept and not self._sent
                line.wait(inbox[0][1], _KEPT_SECONDS if is_resting else self._timeout + 2)
                ask = Ask(*from_message(inbox.popleft()[0]))
                if ask.verb == "leave":
                    return
                if ask.verb == "rest":
                    self._release()
                    continue
                is_kept = self._door.keeps(self)
                self._answer(line, ask, is_kept)
        finally:
            line.hang_up()
            inbox.clear()
            self._release()

    def _answer(self, line: Line, ask: Ask, is_kept: bool) -> None:
        data: memoryview | bytearray = bytearray(1)
        reply: dict[str, Any] = {"kept": is_kept}
        try:
            if ask.verb != "ping":
                file, version = self._open(ask)
                reply |= {"size": file.size, "version": version}
                if ask.verb == "read" and version == ask.version:
                    data = view_range(file, ask.offset, ask.size, self._timeout)
        except CheckpointNotFoundError:
            reply["missing"] = True
        except (CheckpointError, OSError) as error:
            reply["unreadable"] = str(getattr(error, "strerror", None) or error)[:300]
        data_tag, reply_tag = tags_of(ask.lane)
        done = self._sent.get(ask.lane)
        sent: list[Work] = []
        self._sent[ask.lane] = sent
        if ask.verb == "read":
            sent.append(line.send(data, data_tag))
        sent.append(line.send(to_message(reply), reply_tag))
        del done  # Unmapping takes time, so it comes after the sends have begun.

    def _open(self, ask: Ask) -> tuple[ReadHandle, str]:
        folder = self._door.folder()
        if not is_served(ask.path):
            raise CheckpointNotFoundError(ask.path)
        if ask.path not in self._files or self._files[ask.path][1] != ask.version:
            self._close(ask.path if len(self._files) < _OPEN_FILES else next(iter(self._files)))
            self._close(ask.path)
            file = (folder / ask.path).open()
            self._files[ask.path] = file, _version(file)
        return self._files[ask.path]

    def _close(self, path: str) -> None:
        if path in self._files:
            self._files.pop(path)[0].close()

    def _release(self) -> None:
        self._sent.clear()
        for path in list(self._files):
            self._close(path)


def _version(file: ReadHandle) -> str:
    if file.fd is None:
        return f"{file.size} {file.version_tag}"
    status = os.fstat(file.fd)
    return f"{file.size} {status.st_ino} {status.st_mtime_ns}"
