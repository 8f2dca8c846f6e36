"""``load``: a checkpoint into new objects."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import torch

from ckptfast import keywords
from ckptfast.arguments import flag
from ckptfast.errors import warn
from ckptfast.format.nodes import Node
from ckptfast.format.schema import MalformedError
from ckptfast.format.tags import Reason
from ckptfast.format.walk import host_tensor_ids, reason_of, tensor_ids
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.fill import CPU, new_tensor, requests_for
from ckptfast.reading.opening import with_checkpoint
from ckptfast.reading.per_rank import values_by_node
from ckptfast.runs.order import StepChoice
from ckptfast.runtime.garbage import gc_paused
from ckptfast.runtime.progress import Progress, metered
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.tree.build import build
from ckptfast.tree.instances import warn_of_stand_ins
from ckptfast.tree.links import Links, PathLinks
from ckptfast.tree.select import Patterns, prune

MapLocation = str | torch.device | Mapping[Any, Any] | Callable[[Any, str], Any] | None


def load(
    path: str | os.PathLike[str] | IO[bytes] | None = None,
    map_location: MapLocation = None,
    *,
    step: StepChoice = None,
    select: Patterns = None,
    exclude: Patterns = None,
    allow_pickle: bool = False,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    timeout: float = TIMEOUT,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
    **torch_keywords: Any,
) -> Any:
    """Return the saved object, with every checksum verified.

    >>> weights = ckptfast.load("runs/a/last.ckpt", "cpu", select="model")["model"]

    ``path`` may also be a run folder, for its latest checkpoint, or a ``torch.save`` or safetensors
    file. Objects that were saved by their ``state_dict()`` come back as that dict; ``restore`` puts
    them back in place.

    Args:
        map_location: As in ``torch.load``. By default, tensors return to the device that they were
            saved from, or to the CPU with a warning if it is absent.
        step: If ``path`` is a run folder: a step, ``"best"``, or ``"latest"``, the default.
        select: Globs or tuples of keys. Only what they match is read.
        exclude: The same, for what to leave out.
        allow_pickle: Unpickle values that were saved with ``allow_pickle``. That can run any code.
        weights_only: As in ``torch.load``: ``False`` is ``allow_pickle=True``.
        mmap: Accepted as by ``torch.load``. Tensors are read and verified all the same.
        timeout: Seconds without progress after which the call fails.
        progress: ``True`` for a bar, or a function of the bytes done and in all.
        storage_options: Passed to fsspec for a URL.
        torch_keywords: The other keywords of ``torch.load``.
    """
    source = keywords.path_of("load", path, torch_keywords, keywords.LOAD)
    flag("mmap", mmap)
    allow_pickle = flag("allow_pickle", allow_pickle)
    if flag("weights_only", weights_only) and allow_pickle:
        raise ValueError("weights_only=True forbids what allow_pickle=True allows. Pass only one.")
    allow_pickle = allow_pickle or not flag("weights_only", weights_only, default=True)
    unpickler = (torch_keywords.get("pickle_module") or pickle).Unpickler
    timeout = check_timeout(timeout)

    def load_from(checkpoint: Checkpoint) -> Any:
        """Read the selected tensors of the open checkpoint, and build the saved object."""
        with gc_paused():
            tree = prune(checkpoint.tree, select, exclude)
            by_rank = values_by_node(checkpoint, tree)
            nodes = [tree, *(node for values in by_rank.values() for node in values.values())]
            with checkpoint.parsing():
                links = Links(checkpoint.extra, tree)
            nodes += links.attribute_nodes
            tensors = _allocate(checkpoint, nodes, map_location)
            requests = requests_for(tensors)
        total = sum(request.into.nbytes for request in requests)
        with metered(progress, "Loading", total, timeout) as meter:
            checkpoint.read(requests, meter)

        def ranked(node: Node) -> Any:
            """Build a value that was saved per rank: a dict by rank, or one rank's for a buffer."""
            if id(node) not in by_rank:
                raise MalformedError("it refers to values by rank where there can be none")
            values = {rank: rebuild(value) for rank, value in by_rank[id(node)].items()}
            return next(iter(values.values())) if reason_of(node) == Reason.BUFFER else values

        def rebuild(node: Node, by_path: PathLinks | None = None) -> Any:
            return build(
                node,
                tensors.__getitem__,
                allow_pickle=allow_pickle,
                unpickler=unpickler,
                ranked=ranked,
                untrusted=untrusted,
                links=by_path,
            )

        untrusted: set[str] = set()
        try:
            with checkpoint.parsing(), gc_paused():
                links.share_memory(tensors)
                value = rebuild(tree, links.by_path)
        finally:
            tensors.clear()  # The two functions form a cycle, which would keep the memory.
        warn_of_stand_ins(untrusted)
        return value

    return with_checkpoint(
        source, load_from, step=step, timeout=timeout, storage_options=storage_options
    )


def _allocate(
    checkpoint: Checkpoint, nodes: list[Node], map_location: MapLocation
) -> dict[int, torch.Tensor]:
    """Return an empty tensor on the right device for each tensor that the nodes refer to, by id."""
    entries = checkpoint.tensors
    ids = sorted({id_ for node in nodes for id_ in tensor_ids(node)})
    on_host = {id_ for node in nodes for id_ in host_tensor_ids(node)}
    saved = {entries[id_].device for id_ in ids if id_ not in on_host}
    devices = choose_devices(saved, map_location, checkpoint.name)
    return {
        id_: new_tensor(checkpoint, id_, CPU if id_ in on_host else devices[entries[id_].device])
        for id_ in ids
    }


def choose_devices(
    saved: Iterable[str], map_location: MapLocation, name: str
) -> dict[str, torch.device]:
    """Map each device that tensors were saved from to the device to load them to.

    A device that this machine lacks becomes the CPU, with a warning, unless ``map_location`` names
    it. That raises.
    """
    devices, absent = {}, []
    for tag in sorted(saved):
        wanted = _apply_map_location(tag, map_location)
        device = _available_device(tag if wanted is None else wanted)
        if wanted is not None and torch.device(wanted).type == "meta":
            device = torch.device(wanted)
        elif wanted is not None and device is None:
            raise ValueError(f"Cannot load {name}: map_location names {wanted}, which is not here.")
        elif device is None:
            absent.append(tag)
        devices[tag] = device or CPU
    if absent:
        warn(
            f"{name} holds tensors from {', '.join(absent)}, which this machine lacks, so they "
            "were loaded to the CPU. Pass map_location to choose a device."
        )
    return devices


def _apply_map_location(tag: str, map_location: MapLocation) -> str | torch.device | None:
    """Return where ``map_location`` sends the saved device ``tag``, or ``None`` if it is silent."""
    if map_location is None or isinstance(map_location, str | torch.device):
        return map_location
    if isinstance(map_location, Mapping):
        return {str(old): new for old, new in map_location.items()}.get(tag)
    if callable(map_location):
        # torch.load calls it on each storage. One empty storage shows where it would put them.
        moved = map_location(torch.UntypedStorage(0, device=CPU), tag)
        return None if moved is None else torch.device(moved.device)
    raise TypeError(
        f"map_location must be a device, a dict or a function, not {type(map_location).__name__}"
    )


def _available_device(name: str | torch.device) -> torch.device | None:
    """Return the device of this name, or ``None`` if this machine lacks it."""
    try:
        device = torch.device(name)
        if device.type == "cpu":
            return CPU
        module = torch.get_device_module(device.type)
    except RuntimeError:
        return None
    here = module.is_available() and (device.index or 0) < module.device_count()
    return device if here else None
