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

_states: weakref.WeakKeyDictionary[Any, GroupState] = weakref.WeakKeyDictionary()
_lock = threading.RLock()  # A signal handler may save while its thread holds this.


def default_group() -> Any | None:
    """Return the group of all ranks, or ``None`` unless ``torch.distributed`` is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None


def _c10d_of(group: Any) -> Any:
    """Return torch's ``distributed_c10d`` module if ``group`` is a real process group."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d if c10d is not None and isinstance(group, c10d.ProcessGroup) else None


def store_of(group: Any) -> Store:
    """Return the key-value store of a process group that this process belongs to."""
    with contextlib.suppress(KeyError, ValueError):  # torch does not know the group.
        if (c10d := _c10d_of(group)) and c10d.get_backend(group) == "mpi":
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
    """One public call's position among its group's calls, and how many communicators it has."""

    number: int = 0
    """0 until the call opens its first communicator."""
    communicators: int = 0


class GroupState:
    """This process's state for one group. A random name sets its keys apart from earlier jobs'.

    ``torchrun`` keeps its store across restarts, and its restart count can differ between nodes.
    So rank 0 invents the name. Each other rank adds itself to a counter, and believes only an
    announcement that includes its count, which no earlier attempt can have written.
    """

    def __init__(self, group: Any) -> None:
        self.size: int = group.size()
        self.name = secrets.token_hex(6) if group.rank() == 0 else None
        self.plans: dict[str, Any] = {}
        self.counters: list[Any] = []
        """On rank 0: how far each rank had trained at the last two saves."""
        self.unreported_failures: list[Callable[[StoreClient], None]] = []
        """Each reports the failure of an earlier call that could not reach the others then."""
        self.on_this_node: int | None = None
        """How many of the ranks run on this node. Known once all have met."""
        # Sibling groups from split_group share a store prefix in torch 2.8 and 2.9.
        members = c10d.get_process_group_ranks(group) if (c10d := _c10d_of(group)) else []
        self._prefix = f"ckptfast/{digest(encode_json(members)).hex()}/"
        self._calls = 0
        self._join_number: int | None = None
        self._node_key: str | None = None
        self._idle_clients: list[StoreClient] = []

    @staticmethod
    def of(group: Any) -> GroupState:
        """Return the state of ``group``, making it on first use."""
        with _lock:
            if group not in _states:
                _states[group] = GroupState(group)
            return _states[group]

    @property
    def known_to_all(self) -> bool:
        """Whether an exchange has shown that every rank knows the group's name."""
        return self.on_this_node is not None

    def count_communicator(self, call: CallNumber) -> int:
        """Return the number of a new communicator within its call.

        The first also numbers the call.
        """
        with _lock:
            if not call.number:
                self._calls = call.number = self._calls + 1
            call.communicators += 1
            return call.communicators

    def skip_to(self, call: CallNumber, number: int) -> bool:
        """Give a call another number and return ``True``, unless a later call has one already."""
        with _lock:
            if is_last := self._calls == call.number:
                self._calls = call.number = number
            return is_last

    def acquire_client(self, store: Store) -> StoreClient:
        """Return an idle client of the store, or a new one, for one communicator's sole use."""
        with _lock:
            return self._idle_clients.pop() if self._idle_clients else StoreClient(store)

    def release_client(self, client: StoreClient) -> None:
        """Keep a client for the next communicator, unless it has failed."""
        if client.failure is None:
            self._idle_clients.append(client)

    def announce_name(self, client: StoreClient) -> None:
        """On rank 0, publish the group's name for those that have asked. Repeat until all have."""
        if not self.known_to_all:
            joined = client.add(f"{self._prefix}joined", 0)
            client.put({f"{self._prefix}name": [self.name, joined]})

    def learn_name(self, client: StoreClient) -> bool:
        """Look once for the name that rank 0 announces, and return whether it is known.

        On learning it, this rank also adds itself to its node's count of ranks.
        """
        if self.name is None:
            if self._join_number is None:
                self._join_number = client.add(f"{self._prefix}joined", 1)
            for name, joined in client.peek(f"{self._prefix}name")[0]:
                if joined >= self._join_number:
                    self.name = name
        if self.name is not None and self._node_key is None:
            me = this_process()
            self._node_key = f"ckptfast/{self.name}/node/{me.boot}-{me.namespace}"
            client.add(self._node_key, 1)
        return self.name is not None

    def count_ranks_on_node(self, client: StoreClient) -> None:
        """Read how many ranks run on this node. Call it only once all have joined an exchange."""
        if self.on_this_node is None and self._node_key is not None:
            self.on_this_node = max(1, client.add(self._node_key, 0))


def ranks_on_this_node() -> tuple[int, int]:
    """Return a lower and an upper bound on how many ranks share this node.

    They are equal once the ranks have made a collective call.
    """
    with _lock:
        states = list(_states.values())
    if not states and (world := default_group()) is not None:
        return 1, world.size()
    return (
        max((state.on_this_node or 1 for state in states), default=1),
        max((state.on_this_node or state.size for state in states), default=1),
    )
