"""Restores subclasses of ``Tensor`` that wrap other tensors, such as torchao's weights."""

from __future__ import annotations

from typing import Any

import torch

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.walk import tag_of, unwrap
from ckptfast.records import KeyPath
from ckptfast.restoring import tensors
from ckptfast.restoring.plan import Fill, Plan
from ckptfast.tree.dtensors import describe_shard, is_dtensor, is_sharded, local_tensor
from ckptfast.tree.flatten import inline_node
from ckptfast.tree.subclasses import is_flattenable, live_parts, replace_device, saved_parts


def shard_of(node: Node) -> Any:
    """Return which part of a ``DTensor`` a node holds, or ``None`` if it is no single shard."""
    while type(node) is dict and "w" in node:
        if node["t"] == tags.LOCAL:
            return node.get("a", {})
        node = node["w"]
    return None


def is_unsplittable(node: Node) -> bool:
    """Return whether a node is a tensor subclass or one rank's shard, so cannot be resharded."""
    return type(node) is dict and (
        tag_of(unwrap(node)) == tags.SUBCLASS or shard_of(node) is not None
    )


def check_shard(plan: Plan, path: KeyPath, live: Any, node: Node) -> bool:
    """Return whether an unsplittable node is sharded as ``live`` is, and refuse it if not."""
    saved = shard_of(node)
    if saved is None and not is_sharded(live):
        return True
    if is_dtensor(live) and saved == describe_shard(live):
        return True
    plan.refuse(
        path,
        "it was sharded in another way when it was saved",
        "A subclass of Tensor cannot be cut anew. Shard it as it was, or use exclude=.",
    )
    return False


def fill_inner(plan: Plan, path: KeyPath, live: Any, node: Node) -> bool:
    """Plan to read straight into a subclass's inner tensors. Returns false unless all fit."""
    fills = _inner_fills(plan, path, local_tensor(live), unwrap(node))
    for fill in fills or ():
        plan.add(fill)
    return fills is not None


def _inner_fills(plan: Plan, path: KeyPath, live: Any, node: Node) -> list[Fill] | None:
    """Return a fill for each inner tensor, or ``None`` if any class, setting or shape differs."""
    if type(node) is list:
        entry = plan.saved.entry(node[0])
        if tensors.can_fill(live, entry.shape) and tensors.dtype_name(live.dtype) == entry.dtype:
            return [Fill(path, node[0], live)]
        return None
    if tag_of(node) != tags.SUBCLASS or not is_flattenable(live):
        return None
    saved, mine = saved_parts(node), live_parts(live)
    if (saved.name, saved.shape, list(saved.inner)) != (mine.name, mine.shape, list(mine.inner)):
        return None
    if replace_device(saved.context, None, "") != _context_of(live):
        return None
    fills: list[Fill] = []
    for name, inner in mine.inner.items():
        if (more := _inner_fills(plan, (*path, name), inner, unwrap(saved.inner[name]))) is None:
            return None
        fills += more
    return fills


def _context_of(tensor: torch.Tensor) -> Node:
    """Return a subclass's settings from ``__tensor_flatten__``, as a node without devices."""
    try:
        return replace_device(inline_node(live_parts(tensor).context), None, "")
    except UnsupportedTypeError:  # It holds an instance of a class that is not trusted here.
        return repr(live_parts(tensor).context)


def check_copy(plan: Plan, path: KeyPath, live: torch.Tensor, saved: torch.Tensor) -> None:
    """Refuse a saved subclass that ``copy_`` cannot put into the live one, by trying on a clone."""
    live, saved = local_tensor(live).detach(), local_tensor(saved).detach()
    try:
        trial = live.clone()
    except (NotImplementedError, RuntimeError):
        return
    try:
        trial.copy_(saved)
    except Exception as error:
        why = f"{type(error).__name__}: {str(error)[:200]}"
    else:
        if not (type(trial) is type(saved) and is_flattenable(saved)):
            return
        if _context_of(trial) == _context_of(saved):
            return
        why = "their settings differ"
    plan.refuse(
        path,
        f"the saved {type(saved).__name__} does not fit the target's {type(live).__name__} ({why})",
        "Quantize or convert the target as the saved one was.",
    )


def as_shard(local: torch.Tensor, like: Any) -> Any:
    """Wrap a local tensor in a ``DTensor`` with the mesh, placements and shape of ``like``."""
    return type(like).from_local(
        local.detach(), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
