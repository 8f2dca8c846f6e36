"""What stands in for the store, the storage, threads and the C++ engine."""

from __future__ import annotations

import errno
import posixpath
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from ckptfast.errors import (
    CheckpointNotFoundError,
    CommitUnknownError,
    CoordinationError,
    StorageError,
)
from ckptfast.format.container import Container
from ckptfast.format.names import ROOT_NAME, parse_shard_name, shard_name
from ckptfast.format.schema import CHUNK
from ckptfast.ranks import store_client, store_communicator
from ckptfast.runs import step_folder as folder
from ckptfast.runtime import background as save_queue
from ckptfast.runtime import waiting
from ckptfast.saving import background, collective
from ckptfast.storage.base import Location, ReadHandle, WriteHandle


class Store:
    """The calls of a ``TCPStore`` that ckptfast makes. A read that would block is a violation."""

    def __init__(self, world):
        self.world, self.values = world, {}

    def _request(self, action, key):
        self.world.step(action, key)
        if self.world.store_is_gone:
            raise RuntimeError("Connection reset by peer")

    def clone(self):
        self._request("clone", "")
        return self

    def add(self, key, amount):
        self._request(amount, key)
        total = int(self.values.get(key, 0)) + amount
        self.values[key] = b"%d" % total
        return total

    def append(self, key, text):
        self._request("append", key)
        self.values[key] = self.values.get(key, b"") + text.encode()

    def compare_set(self, key, expected, desired):
        self._request(expected, key)
        expected, desired = (v.encode() if isinstance(v, str) else v for v in (expected, desired))
        if self.values.get(key, b"") == expected:
            self.values[key] = desired
        return self.values.get(key, expected)

    def multi_set(self, keys, values):
        self._request("set", keys[0])
        self.values.update(zip(keys, values, strict=True))

    def multi_get(self, keys):
        self._request("get", keys[0])
        if missing := [key for key in keys if key not in self.values]:
            self.world.pause(300)
            raise RuntimeError(f"wait timeout for {missing}")
        return [self.values[key] for key in keys]

    def get(self, key):
        return self.multi_get([key])[0]

    def check(self, keys):
        self._request("check", keys[0])
        return all(key in self.values for key in keys)

    def delete_key(self, key):
        self._request("delete", "")
        return self.values.pop(key, None) is not None


class StoreRequest:
    """A call of a ``StoreClient``. If the store is slow, the request or else the reply is held up.

    A request that its sender has given up on still takes effect.
    """

    def __init__(self, world, call):
        self.ended, self._world, self._call = self, world, call
        self._outcome, self._ready_at = None, world.rank.cut_off_until if world.rank else 0.0
        if self._ready_at > world.now and world.random.random() < 0.5:
            world.spawn(
                None, lambda: (world.pause(max(0, self._ready_at - world.now)), self._run())
            )
        else:
            self._run()

    def _run(self):
        try:
            self._outcome = self._call(), None
        except RuntimeError as error:
            self._outcome = None, error

    def _has_ended(self):
        return self._outcome is not None and self._world.now >= self._ready_at

    def wait(self, timeout):
        return self._has_ended() or self._world.wait(self._has_ended, timeout)

    def result(self, timeout):
        if not self.wait(timeout):
            raise waiting.DeadlineExceeded
        value, error = self._outcome
        if error:
            raise error
        return value


class Disk:
    """Files by path, as in an object store. It checks every commit and every deletion."""

    def __init__(self, world):
        self.world, self.files, self.locks = world, {}, {}
        self.committed = set()
        """The numbers of the calls whose checkpoints have been put in place."""
        self._needed = {}

    def put(self, path, data):
        self.files[path] = data
        parent, name = posixpath.split(path)
        if name == ROOT_NAME:
            save_id = Container(_Reader(path, data)).save_id
            names = [f"{parent}/{shard_name(save_id, rank.number)}" for rank in self.world.ranks]
            calls = [int(self.files.get(name, -1)) for name in names]
            if -1 in calls:
                self.world.violations.append(f"{parent} was committed without a shard: {calls}")
            elif len(set(calls)) > 1:
                self.world.violations.append(f"{parent} has shards of different calls: {calls}")
            self.committed.update(calls)
            self._needed[path] = names

    def remove(self, path):
        self.files.pop(path, None)
        self._needed.pop(path, None)
        parent, name = posixpath.split(path)
        if parse_shard_name(name) and path in self._needed.get(f"{parent}/{ROOT_NAME}", ()):
            self.world.violations.append(f"a shard of the checkpoint in {parent} was deleted")


class Place(Location):
    def __init__(self, disk, path):
        self._disk, self._path = disk, path

    def __str__(self):
        return self._path

    def __truediv__(self, name):
        return Place(self._disk, f"{self._path}/{name}")

    name = property(lambda self: posixpath.basename(self._path))
    parent = property(lambda self: Place(self._disk, posixpath.dirname(self._path)))
    identity = property(__str__)

    def request(self, action):
        self._disk.world.step(action, self._path, on_storage=True)

    def _names(self):
        prefix = f"{self._path}/"
        below = (path[len(prefix) :] for path in self._disk.files if path.startswith(prefix))
        return list(dict.fromkeys(path.partition("/")[0] for path in below))

    def kind(self):
        self.request("kind")
        return "file" if self._path in self._disk.files else "folder" if self._names() else None

    def children(self):
        self.request("list")
        return self._names()

    def open(self):
        self.request("open")
        if self._path in self._disk.files:
            return _Reader(self._path, self._disk.files[self._path])
        if self._names():
            raise StorageError(errno.EISDIR, f"{self} is a folder")
        raise CheckpointNotFoundError(errno.ENOENT, f"There is no {self}")

    def create(self, expected_size=0, *, replace_link=False):
        self.request("create")
        return _Writer(self, self._disk)

    def remove(self):
        self.request("remove")
        self._disk.remove(self._path)

    def sweep(self):
        self.request("sweep")

    def sync(self):
        self.request("sync")

    @contextmanager
    def lock(self):
        self.request("lock")
        locks = self._disk.locks
        if self._path in locks:
            raise CoordinationError(f"{self} is locked")
        locks[self._path] = self._disk.world.rank
        try:
            yield
        finally:
            del locks[self._path]


class _Reader(ReadHandle):
    def __init__(self, name, data):
        self.name, self.size, self._data = name, len(data), data

    def read_into(self, offset, buffer):
        buffer[:] = self._data[offset : offset + len(buffer)]

    def close(self):
        pass


class _Writer(WriteHandle):
    def __init__(self, place, disk):
        self.name, self._place, self._disk, self._data = str(place), place, disk, b""

    def write(self, data):
        self._place.request("write")
        self._data += data

    def commit(self):
        self._place.request("rename")
        self._disk.put(self.name, self._data)
        try:
            self._place.request("sync")
        except StorageError as error:
            raise CommitUnknownError(f"{self.name} may not be durable: {error}") from None

    def abort(self):
        pass


class ShardWriter:
    """In place of the engine. A shard holds just the number of the call that wrote it."""

    def __init__(self, handle, role, save_id, compression, background, meter):
        self._handle, self._meter, self._call = handle, meter, None
        self.commit, self.move_to_background = handle.commit, lambda: None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._handle.abort()

    def write(self, table):
        self._call = int(table.tensors[0])
        self._meter.advance(1)
        rows = np.zeros(len(table), CHUNK)
        rows["raw_hash"] = self._call
        return rows

    def finish(self, summary, sections):
        self._handle.write(data := b"%d" % self._call)
        return len(data), bytes(16)


def _snapshot(arena, table, wanted, *_):
    def finish():
        table.is_live = False  # No simulated rank changes a tensor.
        return table

    return SimpleNamespace(
        excess=wanted & (arena.room == 0),
        begin=lambda deferred: None,
        settle=lambda: None,
        finish=finish,
        release=table.release,
    )


def _hashes(table, *_):
    return np.full((len(table), 2), int(table.tensors[0]), np.uint64)


def _at_once(function, discard=None):
    future = waiting.Future(function, discard)
    future._run()
    future.ended.set()
    return future


@contextmanager
def installed(world, short_of_memory):
    """Put ckptfast into ``world``. The ranks ``short_of_memory`` have no room for a snapshot."""

    def take_arena(size, *_, **__):
        room = 0 if world.rank.number in short_of_memory else size
        return SimpleNamespace(room=room, give_back=lambda: None)

    def start_thread(name, run, daemon):
        world.spawn(world.rank, run, background=True)
        return True

    def wait(latch, timeout=None):
        return world.wait(lambda: latch.is_set, timeout)

    for_clients = SimpleNamespace(
        start=lambda call: StoreRequest(world, call), DeadlineExceeded=waiting.DeadlineExceeded
    )
    with ExitStack() as stack:
        for owner, name, double in (
            (store_communicator, "time", world),
            (folder, "time", world),
            (store_client, "waiting", for_clients),
            (waiting, "start", _at_once),
            (waiting.Latch, "wait", wait),
            (save_queue, "start_thread", start_thread),
            *((save_queue, name, None) for name in ("_running", "_unreported", "_this_thread")),
            (collective, "ContainerWriter", ShardWriter),
            (collective, "hash_table", _hashes),
            (background, "Arena", SimpleNamespace(take=take_arena)),
            (background, "Snapshot", _snapshot),
        ):
            stack.enter_context(mock.patch.object(owner, name, double))
        yield
