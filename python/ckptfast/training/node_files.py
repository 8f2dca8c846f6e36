"""Presents a checkpoint whose files lie on many nodes as a path that ``restore`` can read."""

from __future__ import annotations

import errno
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NoReturn

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CoordinationError,
    StorageError,
)
from ckptfast.format.container import damaged
from ckptfast.format.names import ROOT_NAME, parse_shard_name
from ckptfast.ranks.communicator import Communicator
from ckptfast.runs.inventory import ROOT, LocalCommit
from ckptfast.storage.base import Location, ReadHandle, WriteHandle
from ckptfast.training.nodes import Nodes

_SHARDS_PER_PAGE = 64


def holder_pages(local: LocalCommit) -> list[list[list[int]]]:
    """Split the list of each shard's nodes into pages, so that a rank need not fetch it all."""
    holders = [local.holders[shard] for shard in range(ROOT, len(local.holders) + ROOT)]
    return [holders[at : at + _SHARDS_PER_PAGE] for at in range(0, len(holders), _SHARDS_PER_PAGE)]


class NodeFiles:
    """Opens the nearest replica of each file of one local checkpoint."""

    def __init__(self, folder: Location, nodes: Nodes, comm: Communicator) -> None:
        self.folder, self._nodes, self._comm = folder, nodes, comm
        self.replicas: dict[str, tuple[int, int]] = {}
        """The shard and the node of each file that was opened, by the name that errors give it."""
        self._pages: dict[int, list[list[int]]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def serving(self, local: LocalCommit | None) -> Iterator[None]:
        """On all ranks: serve this node's files until all have read. Rank 0 gives ``local``."""
        assert self._nodes.peers is not None
        for number, page in enumerate(holder_pages(local) if local else ()):
            self._comm.post(f"holders/{number}", page)
        with self._nodes.peers.serving(self.folder):
            try:
                yield
            except CheckpointError as error:
                if not isinstance(error, CoordinationError):
                    self._comm.barrier()  # The others read from this rank until they learn of it.
                raise
            self._comm.barrier()

    def open(self, path: str) -> ReadHandle:
        """Open a file on this node if it is here, and otherwise on one of those that have it."""
        parsed = parse_shard_name(path.rpartition("/")[2])
        shard, own, peers = (
            parsed[1] if parsed else ROOT,
            self._nodes.layout.leader,
            self._nodes.peers,
        )
        holders = self._holders_of(shard)
        node = own if own in holders else holders[self._nodes.rank % len(holders)]
        name = f"{path} on the node of rank {node}"
        self.replicas[name] = shard, node
        assert peers is not None
        try:
            handle = (self.folder / path).open() if node == own else peers.open(node, path)
        except CheckpointNotFoundError:
            raise damaged(name, "it is missing") from None
        handle.name = name
        return handle

    def _holders_of(self, shard: int) -> list[int]:
        page, at = divmod(shard - ROOT, _SHARDS_PER_PAGE)
        with self._lock:
            if page not in self._pages:
                self._pages[page] = self._comm.fetch(f"holders/{page}", 0)
        return self._pages[page][at]


class NodesLocation(Location):
    """A step of the local folders, or a file in it, wherever that lies. It can only be read."""

    def __init__(self, files: NodeFiles, path: str, is_single_file: bool) -> None:
        self._files, self._path, self._is_single_file = files, path, is_single_file

    def __str__(self) -> str:
        return str(self._files.folder / self._path)

    def __truediv__(self, name: str) -> Location:
        return NodesLocation(self._files, f"{self._path}/{name}", self._is_single_file)

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        if not (above := self._path.rpartition("/")[0]):
            return self._files.folder
        return NodesLocation(self._files, above, self._is_single_file)

    @property
    def identity(self) -> str:
        return str(self)

    def kind(self) -> Literal["file", "folder"] | None:
        return "file" if self._is_single_file or "/" in self._path else "folder"

    def children(self) -> list[str]:
        return [ROOT_NAME] if self.kind() == "folder" else []

    def open(self) -> ReadHandle:
        return self._files.open(self._path)

    def _refuse(self) -> NoReturn:
        raise StorageError(errno.EROFS, f"{self} lies on many nodes, and can only be read.")

    def create(self, expected_size: int = 0, *, replace_link: bool = False) -> WriteHandle:
        self._refuse()

    def remove(self) -> None:
        self._refuse()

    def sweep(self) -> None:
        self._refuse()

    def sync(self) -> None:
        self._refuse()

    def lock(self) -> AbstractContextManager[None]:
        self._refuse()
