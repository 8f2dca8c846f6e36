"""An open checkpoint of any format, as ``load``, ``restore`` and the other readers see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from ckptfast.errors import CheckpointError, CorruptCheckpointError, corrupt
from ckptfast.format.boxes import Box
from ckptfast.format.container import Container, damaged, parsing
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.format.schema import Summary, TensorEntry
from ckptfast.format.sharded.layout import Layout
from ckptfast.records import KeyPath, Problem
from ckptfast.runtime.background import wait_for_copies
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import Location, ReadHandle

if TYPE_CHECKING:
    import torch


class Request(NamedTuple):
    """Asks that ``into``, of any strides, dtype and device, be filled from a stored tensor."""

    tensor: int
    into: torch.Tensor
    offsets: tuple[int, ...] | None = None
    """Where the box begins; its shape is that of ``into``. ``None`` for the whole tensor."""

    @property
    def box(self) -> Box | None:
        """The offsets and shape of the part to read, or ``None`` for the whole tensor."""
        return None if self.offsets is None else (self.offsets, tuple(self.into.shape))


class NewRequest(Request):
    """A request for a tensor that has just been allocated, so no other code can free its memory."""

    __slots__ = ()


class Extent(NamedTuple):
    """Consecutive chunks of one box of a tensor, all in one file.

    The box is stored densely in row-major order. The extent holds its chunks ``first`` to
    ``first + chunks``, which the file's chunk table describes from ``row`` on.
    """

    container: Container
    row: int
    first: int
    chunks: int
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


class WholeRequests(NamedTuple):
    """The requests for boxes that one file holds whole, each in consecutive chunks."""

    container: Container
    positions: list[int]
    """Where each is in the list of all requests."""
    rows: list[int]
    """The row of the file's chunk table at which each begins."""


class RawExtent(NamedTuple):
    """One box of a tensor that a file holds in row-major order from byte ``start``, unchunked."""

    handle: ReadHandle
    start: int
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


class Checkpoint(ABC):
    """An open checkpoint: a tree of values, and an index of tensors that are read on request."""

    name: str
    format: str
    summary: Summary
    identity: str
    """Equal for two openings of one save, so that ranks can agree on what they read."""
    checksummed = True
    """Whether ``read`` can notice a changed bit in any tensor."""
    incomplete: Sequence[CheckpointError] = ()
    """Why some of the tensors are known to be lost, before any is read."""
    locations: Sequence[Location] = ()
    """The files of another tool that were found beside the one that was asked for."""
    format_version: int | None = None
    """``None`` for the formats of other tools, which record neither time nor finiteness."""

    @property
    @abstractmethod
    def tree(self) -> Node:
        """The saved object as nodes, which refer to tensors by their position in ``tensors``."""

    @property
    @abstractmethod
    def tensors(self) -> list[TensorEntry]:
        """The tensor index. ``rank_node`` may append to it."""

    @property
    @abstractmethod
    def stored_bytes(self) -> int:
        """The size of all the checkpoint's files."""

    @property
    def extra(self) -> Node:
        """What the save recorded beside the tree for a resume, as a dict node. It may be empty."""
        return dict_node({})

    @property
    def left_out(self) -> Sequence[KeyPath]:
        """The keys that a partial save dropped: the outermost ones, of all ranks, by saved name.

        A key that the tree lacks, at or under one of these, is absent on purpose. A sequence that
        lost items is stored as a dict by position, and an object that lost fields as a dict.
        """
        return ()

    def all_tensors(self) -> list[TensorEntry]:
        """Return ``tensors``, after appending the tensors that only single ranks saved."""
        return self.tensors

    def layout_of(self, tensor: int) -> Layout | None:
        """Return how a tensor was sharded, if it was. Those that were cut alike give one object."""
        return None

    def stored_sizes(self) -> list[int]:
        """Return how many bytes each of ``all_tensors`` takes in the files, after compression."""
        return [entry.nbytes for entry in self.all_tensors()]

    def parsing(self) -> AbstractContextManager[None]:
        """Turn the complaints of a parser into public errors that name this checkpoint."""
        return parsing(self.name, self.summary.writer.get("ckptfast", ""))

    def ranks_of(self, ranked: Node) -> Sequence[int]:
        """Return the ranks that saved a value for a ``RANKED`` node, in order."""
        raise damaged(self.name, "it refers to shards, but has none")

    def rank_node(self, ranked: Node, rank: int) -> Node:
        """Return what ``rank`` saved for a ``RANKED`` node, with this checkpoint's tensor ids."""
        raise damaged(self.name, "it refers to shards, but has none")

    @abstractmethod
    def try_read(self, requests: Sequence[Request], meter: Meter) -> dict[int, Problem]:
        """Fill the requests, in bounded memory, and wait for their devices.

        Damage does not stop it. The result gives, by position in ``requests``, the first problem of
        each one that could not be filled. Those may be partly overwritten; all others are whole.
        """

    def read(self, requests: Sequence[Request], meter: Meter) -> None:
        """Fill the requests as ``try_read`` does, but raise if a tensor is damaged.

        Whatever changes live tensors calls this first, if only with no requests. So this is where
        it waits for an overlapped save that may still be copying them.
        """
        wait_for_copies()
        if requests and (problems := self.try_read(requests, meter)):
            raise damage_error(problems.values())

    @abstractmethod
    def check(self, meter: Meter) -> Iterable[Problem]:
        """Read every byte, in little memory, and return all the damage found."""

    @abstractmethod
    def close(self) -> None: ...


def damage_error(problems: Iterable[Problem]) -> CorruptCheckpointError:
    """Return the error to raise for the problems that ``Checkpoint.try_read`` reported."""
    first, *others = problems
    more = f" {len(others)} more tensors are damaged." if others else ""
    return corrupt(
        f"{first}.{more} Use an earlier checkpoint, or keep the intact tensors with "
        "`ckptfast salvage`.",
        first,
    )
