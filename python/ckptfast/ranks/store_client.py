"""A private connection to a process group's key-value store, on which no call waits for ever."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import zstandard

from ckptfast.format import tables
from ckptfast.format.json_text import encode_json
from ckptfast.runtime import waiting
from ckptfast.runtime.waiting import TIMEOUT

T = TypeVar("T")
Store = Any

_PIECE = 2 << 20  # A TCPStore drops the connection of a client that sends more than 8 MiB.
_BATCH = 512
_ABSENT = "?"
_PLAIN, _COMPRESSED, _PIECES = b"j", b"z", b"p"


class StoreError(Exception):
    """The store has gone, or does not answer."""


def pack(value: Any) -> bytes:
    """Encode a JSON value as bytes for the store, compressed if it is long."""
    text = encode_json(value)
    return _PLAIN + text if len(text) < 512 else _COMPRESSED + zstandard.compress(text, 1)


def unpack(data: bytes) -> Any:
    """Decode the bytes that ``pack`` made."""
    text = data[1:] if data[:1] == _PLAIN else zstandard.decompress(data[1:])
    return json.loads(text, object_hook=tables.reviver() if tables.MARK in text else None)


class StoreClient:
    """Makes store calls on a worker thread, since the store's timeouts ignore a frozen host.

    One thread uses it at a time. After a ``StoreError`` every further call raises it again.
    """

    def __init__(self, store: Store) -> None:
        self.patience = TIMEOUT
        """The seconds that one call may take."""
        self.failure: str | None = None
        """What went wrong with the store, once something has."""
        self._store, self._is_private = store, False
        self._last: waiting.Future[Any] | None = None

    def call(self, use: Callable[[Store], T]) -> T:
        """Return ``use(store)``, or raise ``StoreError`` if that fails or outlasts ``patience``."""
        if self.failure is None:
            try:
                # Ctrl-C may have left the last call running, and calls must keep their order.
                if self._last is not None and not self._last.ended.wait(self.patience):
                    raise waiting.DeadlineExceeded
                call = waiting.start(lambda: use(self._connection()))
                self._last = call
                # If this process is frozen during one wait, the other still gives the store time.
                call.ended.wait(self.patience / 2)
                return call.result(self.patience / 2)
            except waiting.DeadlineExceeded:
                self.failure = f"has not answered for {self.patience:g} s"
            except (RuntimeError, OSError) as error:
                self.failure = f"cannot be reached ({str(error).strip().partition(chr(10))[0]})"
        raise StoreError(self.failure)

    def _connection(self) -> Store:
        """Return this client's own connection to the store, cloning the group's on first use."""
        if not self._is_private:  # Holding the original would keep its server alive.
            self._store, self._is_private = self._store.clone(), True
        return self._store

    def add(self, key: str, amount: int) -> int:
        """Add to a counter atomically, and return its new value."""
        return int(self.call(lambda store: store.add(key, amount)))

    def put(self, values: Mapping[str, Any]) -> list[str]:
        """Store JSON values of any size. Return every key used, for the caller to delete."""
        return self._set_many(
            [item for key, value in values.items() for item in _split_value(key, value)]
        )

    def put_first(self, key: str, value: Any, used: list[str] | None = None) -> Any:
        """Store a value, unless the key has one. Return the value that it then has.

        The keys of a large value's pieces are added to ``used``. Only one rank may offer such.
        """
        *pieces, (_, data) = _split_value(key, value)
        if pieces and used is not None:
            used += self._set_many(pieces)
        return unpack(
            self.call(lambda store: _join_pieces(store, key, store.compare_set(key, "", data)))
        )

    def _set_many(self, items: list[tuple[str, bytes]]) -> list[str]:
        """Set keys to bytes, in order and in batches, and return the keys."""

        def send(store: Store) -> None:
            for start in range(0, len(items), _BATCH):
                keys, data = zip(*items[start : start + _BATCH], strict=True)
                store.multi_set(list(keys), list(data))

        self.call(send)
        return [key for key, _ in items]

    def peek(self, *keys: str) -> list[list[Any]]:
        """Return ``[value]`` for each key that is set and ``[]`` for the rest, without waiting."""
        found = self.call(lambda store: [_peek(store, key) for key in keys])
        return [[] if data is None else [unpack(data)] for data in found]

    def get(self, keys: Sequence[str]) -> list[Any]:
        """Return the values of keys that are known to be set."""

        def receive(store: Store) -> list[bytes]:
            values = []
            for start in range(0, len(keys), _BATCH):
                values += store.multi_get(keys[start : start + _BATCH])
            return [_join_pieces(store, key, data) for key, data in zip(keys, values, strict=True)]

        return [unpack(data) for data in self.call(receive)]

    def absent(self, keys: Sequence[str]) -> list[int]:
        """Return the positions in ``keys`` of those that are not set."""
        return self.call(lambda store: [n for n, key in enumerate(keys) if not store.check([key])])

    def delete(self, keys: Iterable[str]) -> None:
        self.call(lambda store: [store.delete_key(key) for key in keys])


def _split_value(key: str, value: Any) -> list[tuple[str, bytes]]:
    """Return the keys and bytes that store a value, in pieces if it is large.

    ``key`` comes last.
    """
    data = pack(value)
    if len(data) <= _PIECE:
        return [(key, data)]
    starts = range(0, len(data), _PIECE)
    pieces = [(f"{key}+{n}", data[at : at + _PIECE]) for n, at in enumerate(starts)]
    return [*pieces, (key, _PIECES + b"%d" % len(starts))]


def _peek(store: Store, key: str) -> bytes | None:
    """Return the packed value of a key, or ``None`` if it is not set."""
    data = store.compare_set(key, _ABSENT, _ABSENT)  # Unlike get, it returns at once.
    return None if data in (b"", _ABSENT.encode()) else _join_pieces(store, key, data)


def _join_pieces(store: Store, key: str, data: bytes) -> bytes:
    """Return ``data``, the value of ``key``, or the joined pieces if it only says how many there
    are.
    """
    if data[:1] != _PIECES:
        return data
    return b"".join(store.get(f"{key}+{n}") for n in range(int(data[1:])))
