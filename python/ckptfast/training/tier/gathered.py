"""A checkpoint whose files lie on many nodes, as a place that ``restore`` can read."""

from __future__ import annotations

import errno
import re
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
from ckptfast.storage.base import Location, ReadHandle, WriteHandle
from ckptfast.training.tier.census import Stock
from ckptfast.training.tier.nodes import Nodes
from ckptfast.training.tier.placement import ROOT

_PAGE = 64  # Units. A rank looks up only the pages that it needs.
_COPY = re.compile(r"(?:.*/)?([^/]+) on the node of rank (\d+)")


def pages_of(stock: Stock) -> list[list[list[int]]]:
    holders = [stock.holders[unit] for unit in range(ROOT, len(stock.holders) + ROOT)]
    return [holders[at : at + _PAGE] for at in range(0, len(holders), _PAGE)]


def copy_named(file: str) -> tuple[int, int] | None:
    """The unit and the node, if this is the name of a file that was opened here."""
    match = _COPY.fullmatch(file)
    return match and (_unit_of(match[1]), int(match[2]))


def _unit_of(name: str) -> int:
    return shard[1] if (shard := parse_shard_name(name)) else ROOT


class Finder:
    """Opens the nearest copy of a file."""

    def __init__(self, folder: Location, nodes: Nodes, comm: Communicator) -> None:
        self.folder, self._nodes, self._comm = folder, nodes, comm
        self._pages: dict[int, list[list[int]]] = {}
        self._lock = threading.Lock()

    def holders(self, unit: int) -> list[int]:
        page, at = divmod(unit - ROOT, _PAGE)
        with self._lock:
            if page not in self._pages:
                self._pages[page] = self._comm.fetch(f"holders/{page}", 0)
        return self._pages[page][at]

    def open(self, path: str) -> ReadHandle:
        nodes, holders = self._nodes, self.holders(_unit_of(path.rpartition("/")[2]))
        node = nodes.leader if nodes.leader in holders else holders[nodes.rank % len(holders)]
        name = f"{path} on the node of rank {node}"
        assert nodes.peers is not None
        try:
            if node != nodes.leader:
                return nodes.peers.open(node, path)
            handle = (self.folder / path).open()
        except CheckpointNotFoundError:
            raise damaged(name, "it is missing") from None
        handle.name = name
        return handle


@contextmanager
def gathering(
    folder: Location, stock: Stock | None, nodes: Nodes, comm: Communicator
) -> Iterator[Finder]:
    """On all ranks, while they read one save. Only rank 0 has its ``stock``."""
    assert nodes.peers is not None
    for number, page in enumerate(pages_of(stock) if stock else ()):
        comm.post(f"holders/{number}", page)
    with nodes.peers.serving(folder):
        try:
            yield Finder(folder, nodes, comm)
        except CheckpointError as error:
            if not isinstance(error, CoordinationError):
                comm.barrier()  # The others read from this rank until they learn of the error.
            raise
        comm.barrier()


class Gathered(Location):
    """``path`` is a step, or a file in its folder."""

    def __init__(self, finder: Finder, path: str, is_single: bool) -> None:
        self._finder, self._path, self._is_single = finder, path, is_single

    def __str__(self) -> str:
        return str(self._finder.folder / self._path)

    def __truediv__(self, name: str) -> Location:
        return Gathered(self._finder, f"{self._path}/{name}", self._is_single)

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        above = self._path.rpartition("/")[0]
        return Gathered(self._finder, above, self._is_single) if above else self._finder.folder

    @property
    def identity(self) -> str:
        return str(self)

    def kind(self) -> Literal["file", "folder"] | None:
        return "file" if self._is_single or "/" in self._path else "folder"

    def children(self) -> list[str]:
        return [ROOT_NAME] if self.kind() == "folder" else []

    def open(self) -> ReadHandle:
        return self._finder.open(self._path)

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
