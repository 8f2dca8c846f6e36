"""``iter_tensors``: a checkpoint's tensors one at a time, in bounded memory."""

from __future__ import annotations

import atexit
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from typing import IO, Any
from weakref import WeakSet

import torch

from ckptfast.errors import UnsupportedTypeError, leave_out, naming
from ckptfast.format import tags
from ckptfast.format.boxes import stretch_boxes
from ckptfast.format.nodes import Node
from ckptfast.format.schema import ITEM_SIZES
from ckptfast.format.walk import host_tensor_ids, leaves, reason_of, tag_of, tensor_ids
from ckptfast.pipeline.staging import cut
from ckptfast.reading.batches import BATCH_BYTES, FlatRange, ReadAhead, plan_batches
from ckptfast.reading.checkpoint import Checkpoint, NewRequest, Request, damage_error
from ckptfast.reading.fill import CPU, META, new_tensor
from ckptfast.reading.load import MapLocation, choose_devices
from ckptfast.reading.opening import open_checkpoint
from ckptfast.reading.per_rank import values_by_node
from ckptfast.records import KeyPath, key_name
from ckptfast.runs.order import StepChoice
from ckptfast.runtime.threads import after_fork
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.storage.base import retry_if_replaced
from ckptfast.tree.build import build
from ckptfast.tree.select import Patterns, parse_patterns, prune

_MADE_OF_TENSORS = tags.SPARSE, tags.QUANTIZED, tags.SUBCLASS
_iterators: WeakSet[Generator[Any]] = WeakSet()
after_fork(_iterators.clear)


@atexit.register
def _close_iterators() -> None:
    """Stop the reads of unfinished iterators while their threads and modules still work."""
    for iterator in list(_iterators):
        with suppress(ValueError):  # Another thread is running it.
            iterator.close()


def iter_tensors(
    path: str | os.PathLike[str] | IO[bytes],
    step: StepChoice = None,
    select: Patterns = None,
    exclude: Patterns = None,
    map_location: MapLocation = None,
    *,
    timeout: float = TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
) -> Generator[tuple[str, torch.Tensor]]:
    """Yield the name and the verified value of each tensor, while the next ones are being read.

    >>> for name, tensor in ckptfast.iter_tensors("runs/a", select="model"):
    ...     print(name, tensor.norm())

    A name is the tensor's keys joined by ``/``. Each tensor has memory of its own, also a tied one
    under each of its names. Besides those that the caller keeps, the iterator takes at most the
    largest tensor and 256 MB. If the checkpoint is replaced or pruned midway, it goes on with the
    old one or raises. The arguments are those of ``load``.
    """
    select, exclude = parse_patterns(select, "select"), parse_patterns(exclude, "exclude")
    timeout = check_timeout(timeout)

    def from_the_start() -> Generator[tuple[str, torch.Tensor]]:
        checkpoint = open_checkpoint(
            path, step=step, timeout=timeout, storage_options=storage_options
        )
        with closing(checkpoint), naming(checkpoint.name):
            nodes = tensor_nodes(checkpoint, prune(checkpoint.tree, select, exclude))
            named = [(key_name(key), node) for key, node in nodes.items()]
            yield from read_tensors(checkpoint, named, map_location, timeout)

    def begin() -> tuple[Generator[tuple[str, torch.Tensor]], list[tuple[str, torch.Tensor]]]:
        tensors = from_the_start()
        return tensors, [first] if (first := next(tensors, None)) else []

    def iterate() -> Generator[tuple[str, torch.Tensor]]:
        tensors, first = retry_if_replaced(begin)  # Until one is yielded, a new checkpoint will do.
        with closing(tensors):
            if first:
                yield first.pop()
            yield from tensors

    _iterators.add(iterator := iterate())
    return iterator


def tensor_nodes(checkpoint: Checkpoint, tree: Node) -> dict[KeyPath, Node]:
    """Return the nodes of a tree that ``load`` would make tensors of, by key path."""
    by_rank, found = values_by_node(checkpoint, tree), {}

    def visit(top: Node, above: KeyPath) -> None:
        for key, node in leaves(top, above, into_tables=False):
            if type(node) is list or tag_of(node) in _MADE_OF_TENSORS:
                found[key] = node
            elif tag_of(node) == tags.PICKLE and len(tensor_ids(node)) > len(host_tensor_ids(node)):
                raise UnsupportedTypeError(
                    f"{key_name(key)!r} is a pickled object with tensors inside. Read it with "
                    f"load(allow_pickle=True), or {leave_out()}."
                )
            for rank, value in by_rank.get(id(node), {}).items():
                visit(value, key if reason_of(node) == tags.Reason.BUFFER else (*key, rank))

    visit(tree, ())
    return found


def read_tensors(
    checkpoint: Checkpoint,
    named: Sequence[tuple[str, Node]],
    map_location: MapLocation,
    timeout: float,
) -> Generator[tuple[str, torch.Tensor]]:
    """Yield each name with the tensor of its node. Close the generator before the checkpoint."""
    entries = checkpoint.tensors
    ids = [id_ for _, node in named for id_ in tensor_ids(node)]
    saved = {entries[id_].device for id_ in ids}
    devices = choose_devices(saved, map_location, checkpoint.name)
    on_host = host_tensor_ids(checkpoint.tree)
    places = {id_: CPU if id_ in on_host else devices[entries[id_].device] for id_ in ids}
    stored = [id_ for id_ in ids if places[id_] != META]
    with closing(_whole_tensors(checkpoint, stored, timeout)) as tensors:

        def take(id_: int) -> torch.Tensor:
            """Return the next tensor. It moves on this thread, and so on the caller's stream."""
            if places[id_] == META:
                return new_tensor(checkpoint, id_, META).detach()
            return next(tensors).to(places[id_])

        def value(node: Node) -> Any:
            parts = {id_: take(id_) for id_ in tensor_ids(node)}
            with checkpoint.parsing():
                return parts[node[0]] if type(node) is list else build(node, parts.__getitem__)

        for name, node in named:
            yield name, value(node)


def _whole_tensors(
    checkpoint: Checkpoint, ids: list[int], timeout: float
) -> Generator[torch.Tensor]:
    """Yield a new host tensor for each id. Damage is raised when its tensor's turn comes."""
    entries, ahead = checkpoint.tensors, ReadAhead(timeout)
    whole: deque[torch.Tensor | Exception] = deque()
    unfinished: list[torch.Tensor] = []  # One that takes several batches.

    def read(ranges: list[FlatRange]) -> int:
        """Read a batch straight into its tensors, and return how many it adds to ``whole``."""
        requests: list[Request] = []
        done: list[tuple[int, torch.Tensor]] = []
        for id_, start, stop in ranges:
            into = unfinished.pop() if start else new_tensor(checkpoint, id_, CPU).detach()
            if stop - start == into.numel():
                requests.append(NewRequest(id_, into))
            else:
                boxes = stretch_boxes(entries[id_].shape, start, stop)
                requests += (NewRequest(id_, cut(into, box), box[0]) for box in boxes)
            if stop < into.numel():
                unfinished.append(into)
            else:
                done.append((id_, into))
        problems = checkpoint.try_read(requests, ahead.meter)
        lost = {requests[position].tensor: problem for position, problem in problems.items()}
        if unfinished and lost:  # It is alone in its batch.
            raise damage_error(lost.values())
        whole.extend(damage_error([lost[id_]]) if id_ in lost else into for id_, into in done)
        return len(done)

    def reads() -> Iterator[Callable[[], int]]:
        # A tensor that exceeds a batch shares none, so that only one batch is held beside it.
        for _, group in groupby(ids, lambda id_: entries[id_].nbytes > BATCH_BYTES):
            sizes = ((id_, entries[id_].shape, ITEM_SIZES[entries[id_].dtype]) for id_ in group)
            yield from (partial(read, ranges) for ranges in plan_batches(sizes, BATCH_BYTES))

    def take() -> torch.Tensor:
        if isinstance(tensor := whole.popleft(), Exception):
            raise tensor
        return tensor

    with closing(ahead.results(reads())) as counts:
        for count in counts:
            for _ in range(count):
                yield take()
