"""Works out which saved parameter each of an optimizer's live parameters corresponds to."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ckptfast.errors import CorruptCheckpointError
from ckptfast.format.nodes import Node
from ckptfast.format.schema import CHUNK_SIZE
from ckptfast.pipeline.hashing import hash_parts
from ckptfast.pipeline.table import Part
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring.plan import NamedParameter, Plan
from ckptfast.restoring.tensors import can_fill
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.tree.dtensors import PLAIN_TENSORS

Label = str | int
_SHAPED_STATE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum", "square_avg"),
    *("acc_delta", "grad_avg", "ax", "prev", "step_size", "row_var", "col_var", "variance"),
    *("d", "prev_flat_grad"),
}
"""The keys whose shapes torch's optimizers rely on. A hook may keep anything beside them."""
_FROM_STAGES = (
    " If it was saved as Stages, load and convert to .pt have dropped the names that tell the "
    "stages' groups apart: restore from the original checkpoint."
)


class SavedGroup(NamedTuple):
    """One saved parameter group. A label is a parameter's key name, or else its number."""

    labels: list[Label]
    names: list[Node]
    """torch's own ``param_names``, if the optimizer was given any."""
    settings: dict[Label, Node]


class Pair(NamedTuple):
    """The saved label and group of a live parameter. ``by_name`` is false if by position."""

    label: Label
    group: int
    by_name: bool
    others: tuple[Label, ...] = ()
    """The labels of stages' copies of it, which are now tied."""
    is_retied: bool = False
    """Whether it had copies that are now tied, or was tied and is now a copy."""


def pair_parameters(
    plan: Plan, groups: list[dict[str, Any]], saved: list[SavedGroup], path: KeyPath
) -> dict[int, Pair] | None:
    """Return the saved counterpart of each live parameter, by ``id(parameter)``.

    It tries names, then the parameters' values, then positions. If the groups' sizes rule those out
    too, it refuses the optimizer and returns ``None``.
    """
    members = {id(parameter) for group in groups for parameter in group["params"]}
    given = [
        (name, parameter)
        for group in groups
        for name, parameter in zip(group.get("param_names", ()), group["params"], strict=False)
    ]
    by_given_name = dict(given)
    if len(by_given_name) != len(members) or set(by_given_name).isdisjoint(
        name for group in saved for name in group.names if type(name) is str
    ):
        by_given_name = {}
    # torch.distributed.checkpoint names a parameter by its key within its module.
    by_key: dict[Label, NamedParameter | None] = {}
    for each in plan.parameters.values():
        if id(each.parameter) in members:
            by_key[each.path[-1]] = None if each.path[-1] in by_key else each

    pairs: dict[int, Pair] = {}
    for number, group in enumerate(saved):
        for position, label in enumerate(group.labels):
            name = plan.saved.new_names.get(label, label) if isinstance(label, str) else None
            found = None if name is None else plan.parameters.get(name) or by_key.get(name)
            parameter = None if found is None else found.parameter
            if parameter is None and position < len(group.names):
                parameter = by_given_name.get(str(group.names[position]))
            if id(parameter) in members:
                first = pairs.setdefault(id(parameter), Pair(label, number, True))
                if first.label != label:
                    others = (*first.others, label)
                    pairs[id(parameter)] = first._replace(others=others, is_retied=True)
    if len(pairs) < len(members):
        pairs |= _pair_copies(plan, members - pairs.keys(), saved)

    # A key that its module may make from others was saved under a name that we cannot know.
    renamed = plan.result.maybe_missing
    named = {id(each.parameter) for each in plan.parameters.values() if each.path not in renamed}
    numbered = any(type(label) is int for group in saved for label in group.labels)
    unpaired = {key for key in members - pairs.keys() if numbered or key not in named}
    if not unpaired or by_given_name:
        return pairs
    if not (pairs or numbered) and (by_value := _pair_by_value(plan, groups, saved)):
        return by_value
    sizes = [len(group["params"]) for group in groups]
    saved_sizes = [len(group.labels) for group in saved]
    if sizes != saved_sizes:
        if pairs:
            return pairs
        plan.refuse(
            (*path, "param_groups"),
            f"groups of {saved_sizes} parameters in the checkpoint, {sizes} in the target",
            "An optimizer is matched by position unless its module is saved and restored with it."
            + _FROM_STAGES * (numbered and len(saved) > len(groups)),
        )
        return None
    taken = {pair.label for pair in pairs.values()}
    for number, (live, group) in enumerate(zip(groups, saved, strict=True)):
        for parameter, label in zip(live["params"], group.labels, strict=True):
            anonymous = type(label) is int or id(parameter) not in named
            if id(parameter) in unpaired and label not in taken and anonymous:
                pairs.setdefault(id(parameter), Pair(label, number, False))
    return pairs


def _pair_copies(plan: Plan, unpaired: set[int], saved: list[SavedGroup]) -> dict[int, Pair]:
    """Pair the copies that stages have of a parameter, by its name or one that was tied to it."""
    groups = {label: number for number, group in enumerate(saved) for label in group.labels}
    pairs = {}
    for path, parameter, *_ in plan.parameters.values():
        names = plan.saved.tied_names(path) if id(parameter) in unpaired else []
        if (label := next(filter(groups.__contains__, names), None)) is not None:
            pairs[id(parameter)] = Pair(label, groups[label], True, is_retied=label != names[0])
    return pairs


def _pair_by_value(
    plan: Plan, groups: list[dict[str, Any]], saved: list[SavedGroup]
) -> dict[int, Pair] | None:
    """Pair parameters that an earlier call has restored, by the hashes of their first chunks.

    The result is ``None`` unless every one is found. Equal parameters are paired in their order.
    """
    checkpoint, parameters = plan.saved.checkpoint, [p for g in groups for p in g["params"]]
    if not isinstance(checkpoint, NativeCheckpoint) or not all(
        type(p) in PLAIN_TENSORS and can_fill(p, tuple(p.shape)) and p.numel() for p in parameters
    ):
        return None
    ids = {key_name(entry.path): id_ for id_, entry in enumerate(checkpoint.tensors)}
    candidates: dict[Any, list[Pair]] = {}
    for number, group in enumerate(saved):
        for label in filter(ids.__contains__, group.labels):
            with suppress(CorruptCheckpointError):  # This restore needs none of those bytes.
                for extent in checkpoint.extents(ids[str(label)], None):
                    if extent.chunks and not extent.first:
                        row = extent.container.chunks(extent.row, extent.row + 1)
                        key = extent.shape, row["raw_hash"].tobytes()
                        candidates.setdefault(key, []).append(Pair(label, number, True))
    parts = [Part(p.detach(), 0, min(p.nbytes, CHUNK_SIZE)) for p in parameters]
    hashes = hash_parts(parts, checkpoint.name, Meter(TIMEOUT, 0))
    pairs = {}
    for parameter, found in zip(parameters, hashes, strict=True):
        if not (equal := candidates.get((tuple(parameter.shape), found.tobytes()))):
            return None
        pairs[id(parameter)] = equal.pop(0)
    return pairs


def has_known_shape(optimizer: torch.optim.Optimizer, key: Label) -> bool:
    """Return whether the shape of a state item, such as ``exp_avg``, can be checked.

    In torch's own optimizers an unknown key comes from a hook, and may have any shape.
    """
    is_known = _is_builtin(optimizer) or isinstance(
        optimizer, torch.optim.Adafactor | torch.optim.LBFGS
    )
    return key in _SHAPED_STATE or not is_known


def _is_builtin(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether an optimizer's class is defined in ``torch.optim``."""
    return type(optimizer).__module__.startswith("torch.optim.")


def state_fits(
    optimizer: torch.optim.Optimizer,
    shape: tuple[int, ...],
    state: list[tuple[int, ...]],
    by_name: bool,
) -> bool:
    """Return whether state tensors of these shapes can belong to a parameter of ``shape``.

    torch's optimizers are known. Another may keep anything, such as a low-rank projection. Its
    state is rejected only where the parameter was not matched by name, no tensor has a shape that
    derives from it, and one has the shape of another parameter or of its transpose.
    """
    state = [item for item in state if item]
    if isinstance(optimizer, torch.optim.LBFGS):
        total = sum(p.numel() * (1 + p.is_complex()) for p in optimizer.param_groups[0]["params"])
        return all(item == (total,) for item in state)
    if isinstance(optimizer, torch.optim.Adafactor):
        return set(state) <= {shape, (*shape[:-1], 1), (*shape[:-2], 1, *shape[-1:])}
    if _is_builtin(optimizer):
        return all(item == shape for item in state)
    if by_name or has_derived_shape(state, shape):
        return True
    members = (p for group in optimizer.param_groups for p in group["params"] if not is_lazy(p))
    return {shape[::-1], *(tuple(p.shape) for p in members)}.isdisjoint(state)


def has_derived_shape(state: list[tuple[int, ...]], shape: tuple[int, ...]) -> bool:
    """Return whether the state is all scalars, or has a shape that derives from the parameter's."""
    return not any(state) or any(_is_derived(item, shape) for item in state if item)


def _is_derived(state: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Return whether a state's shape is the parameter's, or that reduced, flattened or factored."""
    if len(state) == len(shape):
        return all(size in (1, whole) for size, whole in zip(state, shape, strict=True))
    return state == (torch.Size(shape).numel(),) or set(state) <= {1, *shape}
