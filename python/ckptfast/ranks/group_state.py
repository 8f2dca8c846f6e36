"""What a process remembers about a process group between collective calls."""

from __future__ import annotations

import contextlib
import secrets
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptfast.errors import CoordinationError
from ckptfast.format.container import digest
from ckptfast.format.json_text import encode_json
from ckptfast.ranks.store_client import Store, StoreClient
from ckptfast.storage.host import this_process

_sessions: weakref.WeakKeyDictionary[Any, GroupState] = weakref.WeakKeyDictionary()
_lock = threading.RLock()  # A signal handler may save while its thread holds this.


def default_group() -> Any | None:
    """The group of all ranks, if ``torch.distributed`` has been initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None


def _c10d(group: Any) -> Any:
    """torch's module of process groups, if ``group`` is one of them."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d if c10d is not None and isinstance(group, c10d.ProcessGroup) else None


def store_of(group: Any) -> Store:
    """The key-value store of a process group that this process belongs to."""
    with contextlib.suppress(KeyError, ValueError):  # torch does not know the group.
        if (c10d := _c10d(group)) and c10d.get_backend(group) == "mpi":
            raise CoordinationError(
                "ckptfast cannot use a group of the MPI backend, which has no key-value store for "
                "the ranks to meet in. Call init_process_group with gloo or nccl instead."
            )
        if hasattr(group, "get_group_store"):
            return group.get_group_store()
        if c10d:  # torch 2.8 lacks the method.
            return c10d._get_process_group_store(group)
    raise TypeError(
        "group must be a torch.distributed process group that this process belongs to, "
        f"such as torch.distributed.group.WORLD, not {group!r}"
    )


@dataclass
class CallNumber:
    """One public call's place in the order of its group's calls. It may open several channels."""

    number: int = 0
    """0 until it opens the first."""
    channels: int = 0


class GroupState:
    """One life of a group. Its name keeps its keys apart from those of earlier lives.

    ``torchrun`` keeps its store across restarts, and its restart count can differ between nodes.
    So rank 0 invents the name. Each other rank draws a ticket, and believes only a greeting that
    has counted that ticket, which no earlier life can have written.
    """

    def __init__(self, group: Any) -> None:
        self.size: int = group.size()
        self.name = secrets.token_hex(6) if group.rank() == 0 else None
        self.plans: dict[str, Any] = {}
        self.counters: list[Any] = []
        """On rank 0: how far each rank had trained at the last two saves."""
        self.unfinished: list[Callable[[StoreClient], None]] = []
        """The endings of failed calls that this rank could not tell the others of at the time."""
        self.on_this_node: int | None = None
        """How many of the ranks run on this node. Known once all have met."""
        # Sibling groups from split_group share a store prefix in torch 2.8 and 2.9.
        members = c10d.get_process_group_ranks(group) if (c10d := _c10d(group)) else []
        self._lobby = f"ckptfast/{digest(encode_json(members)).hex()}/"
        self._calls = 0
        self._ticket: int | None = None
        self._node_key: str | None = None
        self._idle: list[StoreClient] = []

    @staticmethod
    def of(group: Any) -> GroupState:
        with _lock:
            if group not in _sessions:
                _sessions[group] = GroupState(group)
            return _sessions[group]

    @property
    def known_to_all(self) -> bool:
        return self.on_this_node is not None

    def open_channel(self, turn: CallNumber) -> int:
        """Count one more channel of a call, and the call itself if this is its first."""
        with _lock:
            if not turn.number:
                self._calls = turn.number = self._calls + 1
            turn.channels += 1
            return turn.channels

    def skip_to(self, turn: CallNumber, number: int) -> bool:
        """Renumber a call, unless a later one has been counted already."""
        with _lock:
            if is_last := self._calls == turn.number:
                self._calls = turn.number = number
            return is_last

    def borrow_link(self, store: Store) -> StoreClient:
        with _lock:
            return self._idle.pop() if self._idle else StoreClient(store)

    def return_link(self, link: StoreClient) -> None:
        if link.failure is None:
            self._idle.append(link)

    def greet(self, link: StoreClient) -> None:
        """Rank 0 calls this again and again, until every rank has answered."""
        if not self.known_to_all:
            tickets = link.add(f"{self._lobby}tickets", 0)
            link.put({f"{self._lobby}greeting": [self.name, tickets]})

    def learn_name(self, link: StoreClient) -> bool:
        if self.name is None:
            if self._ticket is None:
                self._ticket = link.add(f"{self._lobby}tickets", 1)
            for name, tickets in link.peek(f"{self._lobby}greeting")[0]:
                if tickets >= self._ticket:
                    self.name = name
        if self.name is not None and self._node_key is None:
            me = this_process()
            self._node_key = f"ckptfast/{self.name}/node/{me.boot}-{me.namespace}"
            link.add(self._node_key, 1)
        return self.name is not None

    def all_have_met(self, link: StoreClient) -> None:
        if self.on_this_node is None and self._node_key is not None:
            self.on_this_node = max(1, link.add(self._node_key, 0))


def ranks_on_this_node() -> tuple[int, int]:
    """The least and the most that the groups in use allow. They differ until the ranks have met."""
    with _lock:
        sessions = list(_sessions.values())
    if not sessions and (world := default_group()) is not None:
        return 1, world.size()
    return (
        max((session.on_this_node or 1 for session in sessions), default=1),
        max((session.on_this_node or session.size for session in sessions), default=1),
    )
