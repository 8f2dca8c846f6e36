"""Plans the restore of the targets that hold no other targets: tensors, arrays and generators."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.walk import tag_of, tags_of, unwrap
from ckptfast.reading.fill import CPU, new_tensor
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import subclasses, tensors
from ckptfast.restoring.plan import NOTHING, Deferred, Fill, Plan, Stage
from ckptfast.restoring.tensors import LiveTensor
from ckptfast.restoring.values import ValuePlanner, match_value, refuse_kind
from ckptfast.tree import rng
from ckptfast.tree.dtensors import local_tensor


def match_tensor(plan: Plan, live: LiveTensor, node: Node, path: KeyPath) -> None:
    """Plan to restore a saved tensor of any kind into a live one, which stays the same object."""
    if is_plain(live, node):
        tensors.plan_fill(plan, path, live, unwrap(node)[0])
    elif (value := match_composite(plan, live, node, path)) is not None:

        def copy() -> None:
            if value() is not live:
                with torch.no_grad():
                    local_tensor(live).copy_(local_tensor(value()))

        plan.add_action(Stage.VALUES, path, copy)


def is_plain(live: Any, node: Node) -> bool:
    """Return whether the live and the saved tensor are both dense and wrap no inner tensors."""
    if type(node) is not list and (
        type(unwrap(node)) is not list or subclasses.is_unsplittable(node)
    ):
        return False
    return tensors.is_dense(live) and not tensors.is_wrapper_subclass(live)


def match_composite(plan: Plan, live: Any, node: Node, path: KeyPath) -> Deferred | None:
    """Plan a tensor that is sparse, quantized or of a subclass, in the target or the checkpoint.

    Returns the value to copy into the target, or ``None`` after a refusal. That value is the target
    itself if it can be filled directly. Otherwise its fit is checked once it is built.
    """
    inner, unsplittable = unwrap(node), subclasses.is_unsplittable(node)
    if unsplittable and not subclasses.check_shard(plan, path, live, node):
        return None
    if unsplittable and subclasses.fill_inner(plan, path, live, node):
        plan.result.matched.append(path)
        return lambda: live
    if not (is_dense := tensors.is_dense(live)):
        possible = tag_of(inner) in (tags.SPARSE, tags.QUANTIZED)
    else:
        is_coded = not {tags.PICKLE, tags.OBJECT}.isdisjoint(tags_of(node))
        possible = torch.is_tensor(live) and (unsplittable or is_coded or type(inner) is list)
    if not possible:
        refuse_kind(plan, path, node, live)
        return None
    if tensors.is_placeholder(live):
        why = "it has no memory yet, and is not a plain tensor"
        plan.refuse(path, why, "Call to_empty() on the module before you restore it.")
        return None
    value = ValuePlanner(plan).value(node, live, path)

    def check() -> None:
        saved = value()
        if not isinstance(saved, torch.Tensor):
            refuse_kind(plan, path, node, live)
        elif saved.layout != live.layout:
            why = f"{saved.layout} in the checkpoint, {live.layout} in the target"
            plan.refuse(path, why)
        elif tensors.check_fit(plan, path, live, tuple(saved.shape), saved.dtype) and is_dense:
            subclasses.check_copy(plan, path, live, saved)

    plan.preparations.append(check)
    tensors.check_range(plan, path, live, value)
    plan.result.matched.append(path)
    return value


def match_random(plan: Plan, live: Any, node: Node, path: KeyPath) -> None:
    """Plan to set a Python or NumPy generator's state in place, since a sampler may refer to it."""
    value = match_value(plan, node, NOTHING, path)
    plan.add_action(Stage.GENERATORS, path, lambda: rng.copy_state(live, value()))


def match_array(plan: Plan, live: Any, node: Node, path: KeyPath) -> Deferred | None:
    """Plan to fill a NumPy array that has the saved shape and dtype, or else to replace it.

    Returns ``None`` if the data is read straight into it, and otherwise the value for its key.
    """
    plan.result.matched.append(path)
    if (view := tensors.view_of_array(plan, live, node)) is not None:
        plan.add(Fill(path, unwrap(node)["p"][0][0], view))
        return None
    value = ValuePlanner(plan).value(node, NOTHING, path)

    def result() -> Any:
        saved = value()
        if not isinstance(saved, np.ndarray):
            return saved
        if saved.shape != live.shape:
            plan.result.resized[key_name(path)] = live.shape, saved.shape
        elif saved.dtype == live.dtype and live.flags.writeable:
            live[...] = saved
            return live
        return saved

    return result


def match_generator(plan: Plan, live: torch.Generator, node: Node, path: KeyPath) -> None:
    """Plan to set a ``torch.Generator``'s state, after trying that state on a spare generator."""
    match unwrap(node):
        case {"t": tags.GENERATOR, "p": [[number]]} | [number]:
            fill = Fill(
                path, number, allocate=lambda: new_tensor(plan.saved.checkpoint, number, CPU)
            )
        case _:
            refuse_kind(plan, path, node, live)
            return

    def check() -> None:
        try:
            torch.Generator(live.device).set_state(fill.value())
        except (RuntimeError, TypeError):
            plan.refuse(path, f"the saved state is not that of a {live.device.type} generator")

    plan.add(fill)
    plan.preparations.append(check)
    plan.result.matched.append(path)
    plan.add_action(Stage.GENERATORS, path, lambda: live.set_state(fill.value()))
