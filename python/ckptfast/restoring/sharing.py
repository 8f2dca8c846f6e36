"""Handles targets that are one object or share memory. Their saved values must agree."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any, cast

import torch

from ckptfast.format.boxes import span
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.format.walk import renumber, rewrite
from ckptfast.reading.fill import META, new_tensor
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import tensors
from ckptfast.restoring.plan import Fill, Plan, Priority, Stage
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor, local_parts, local_tensor


def resolve_ties(plan: Plan) -> None:
    """Make sure that only one fill writes to each live tensor that several keys share.

    The others follow that fill, get new memory, or must have equal saved values.
    """
    _separate_aliases(plan)
    if plan.resumes and plan.optimizers and _is_same_cut(plan):
        _refuse_untied(plan)
    leaders: dict[Hashable, Fill] = {}
    roots = {
        each.path: next((sub.module for sub in each.info.submodules if not sub.is_wrapper), None)
        for each in (plan.modules if plan.continues_training else ())
    }
    fills = _at_shared_addresses(plan.fills)
    for fill in sorted(fills, key=lambda fill: -fill.priority):
        if fill.live is None:
            continue
        leader = leaders.setdefault(tensors.memory_key(fill.live), fill)
        if leader is fill:
            continue
        entry, other = plan.saved.entry(fill.tensor), plan.saved.entry(leader.tensor)
        if fill.tensor == leader.tensor:
            fill.leader = leader
        elif fill.priority != Priority.REQUIRED:
            _give_new_memory(plan, fill, local_tensor(fill.live).device)
        elif (
            (here := fill.path[:-1]) != (there := leader.path[:-1])
            and roots.get(here, False) is roots.get(there, True)
            and isinstance(fill.live, torch.nn.Parameter)
            and plan.saved.origin(here) is not None  # Other formats do not record ties.
        ):
            plan.refuse(
                here,
                f"it is the same module as {key_name(there)}, but they were saved as two",
                "Put a copy.deepcopy() of the module under the key that is not trained.",
            )
        elif entry.shape != other.shape:
            refuse_tie(plan, fill.path, leader.path)
        else:
            fill.leader = leader
            plan.comparisons.append((fill, leader))
    for fill in fills:
        if fill.copied_into is not None:
            first = leaders.setdefault(tensors.memory_key(fill.copied_into), fill)
            shapes = {plan.saved.entry(each.tensor).shape for each in (fill, first)}
            if (
                first.tensor != fill.tensor
                and first.priority == Priority.REQUIRED
                and len(shapes) == 1
            ):
                plan.comparisons.append((fill, first))


def _at_shared_addresses(fills: list[Fill]) -> list[Fill]:
    """Return the fills whose targets start at the same address as another's, and so may be tied.

    An address costs far less than a ``memory_key``.
    """
    found = [fill for fill in fills if fill.live is not None or fill.copied_into is not None]
    addresses = [tensors.address_of(f.copied_into if f.live is None else f.live) for f in found]
    counts = Counter(addresses)
    return [fill for fill, address in zip(found, addresses, strict=True) if counts[address] > 1]


def _separate_aliases(plan: Plan) -> None:
    """Give new memory to a plain tensor that shares another target's, unless it was saved that way.

    ``best = model.state_dict()`` is such an alias until the run first replaces it with a copy.
    """
    if not any(fill.replace is not None for fill in plan.fills):
        return
    groups: dict[Hashable, list[Fill]] = {}
    for fill in _at_shared_addresses(plan.fills):
        live = fill.copied_into if fill.live is None else fill.live
        if live is not None and fill.priority == Priority.REQUIRED:
            groups.setdefault(tensors.memory_key(live), []).append(fill)
    for fills in groups.values():
        owners = [fill for fill in fills if fill.replace is None]
        if not owners:  # Nothing shows which of several trained tensors is only a copy.
            owners = fills if getattr(fills[0].live, "requires_grad", False) else fills[:1]
        kept, first = {fill.tensor for fill in owners}, owners[0]
        leaders: dict[int, Fill] = {}
        for fill in fills:
            if fill.tensor in kept or fill.live is None:
                continue
            if first.replace and first.live is not fill.live and first.path[:-1] == fill.path[:-1]:
                # This looks like the state_dict() of a tied module, which can take one value only.
                plan.comparisons.append((fill, first))
            device = tensors.device_for(plan, plan.saved.entry(fill.tensor), fill.live)
            if (position := plan.new_fills.get((fill.tensor, device))) is not None:
                leaders.setdefault(fill.tensor, plan.fills[position])  # It is being read already.
            if (leader := leaders.setdefault(fill.tensor, fill)) is not fill:
                fill.leader = leader
            _give_new_memory(plan, fill, device)
            plan.add_action(Stage.VALUES, fill.path, functools.partial(_replace_alias, fill))


def _give_new_memory(plan: Plan, fill: Fill, device: torch.device) -> None:
    """Redirect a fill from its live tensor to a new one of the same kind."""
    shape, live, fill.live = plan.saved.entry(fill.tensor).shape, fill.live, None
    assert live is not None
    fill.allocate = functools.partial(tensors.allocate_like, live, shape, None, device)


def _replace_alias(fill: Fill) -> None:
    """Put a fill's new tensor into the container that held the aliased one."""
    assert fill.replace is not None
    fill.replace(fill.memory())


def restore_views(plan: Plan) -> None:
    """Make the newly read tensors share storage as the saved ones did."""
    new = {
        number: plan.fills[position].new
        for (number, where), position in plan.new_fills.items()
        if isinstance(where, torch.device)
    }
    if len(new) > 1:
        with torch.inference_mode(False):
            plan.saved.links.share_memory(cast("dict[int, torch.Tensor]", new))


def tie_as_saved(plan: Plan) -> None:
    """Make each restored tensor share the memory that it shared when saved, if it can move."""
    untargeted, is_same_cut = set(plan.untargeted), _is_same_cut(plan)
    viewed, counts = plan.saved.links.view_ids(), Counter(fill.tensor for fill in plan.fills)

    def can_move(fill: Fill) -> bool:
        live: Any = fill.live
        if type(live) not in PLAIN_TENSORS or not is_same_cut or fill.maybe_copy:
            return fill in untargeted
        # A part of a larger storage may belong to a flat buffer, which other code updates.
        is_whole = live.nbytes == live.untyped_storage().nbytes()
        return not live.is_inference() and (fill.replace is not None or is_whole)

    fills = [
        fill
        for fill in plan.fills
        if (counts[fill.tensor] > 1 or fill.tensor in viewed)
        and (type(fill.value()) in PLAIN_TENSORS or is_dtensor(fill.value()))
    ]
    fills.sort(
        key=lambda fill: (
            fill in untargeted,
            fill.live is None,
            can_move(fill),
            not fill.value().requires_grad,
            fill.replace is not None,
        )
    )
    firsts: dict[int, Fill] = {}
    for fill in fills:
        first, own = firsts.setdefault(fill.tensor, fill).value(), fill.value()
        if first is not own and can_move(fill) and is_dtensor(first) == is_dtensor(own):
            first, own = local_tensor(first), local_tensor(own)
            if first.shape == own.shape and (first.dtype, first.device) == (own.dtype, own.device):
                own.data = first.data
    plain = {n: fill.value() for n, fill in firsts.items() if type(fill.value()) in PLAIN_TENSORS}
    fixed = {id(fill.value()) for fill in firsts.values() if not can_move(fill)}
    plan.saved.links.share_memory(plain, fixed)


def _is_same_cut(plan: Plan) -> bool:
    """Return whether ties must be as they were saved, which other ranks or stages may change."""
    paths = [each.path for each in plan.modules]
    has_stages = plan.saved.record.has("stages") or len(set(paths)) < len(paths)
    return plan.saved.same_world and not has_stages


def _refuse_untied(plan: Plan) -> None:
    """Refuse two trained parameters of a module that were saved as one, and are two now."""
    firsts: dict[int, Fill] = {}
    for fill in plan.fills:
        if type(fill.live) is torch.nn.Parameter and fill.live.requires_grad:
            first = firsts.setdefault(fill.tensor, fill)
            if (
                first.live is not fill.live
                and first.path[:-1] == fill.path[:-1]
                and tensors.memory_key(cast(Any, first.live)) != tensors.memory_key(fill.live)
            ):
                plan.refuse(
                    fill.path,
                    f"it was tied to {key_name(first.path)} at the save, and is separate now",
                    "Tie them before you resume. To train them apart, use ckptfast.restore().",
                )


def refuse_tie(plan: Plan, path: KeyPath, other: KeyPath) -> None:
    """Record that two keys are tied in the targets, but have different saved values."""
    plan.refuse(
        path,
        f"it is tied to {key_name(other)} in the targets, but their saved values differ",
        "Untie the targets, or choose one of the values with exclude=.",
    )


def overlapping(fills: list[Fill]) -> list[Fill]:
    """Return the fills whose targets overlap each other or themselves, once ties are resolved."""
    spans: list[tuple[int, int, int, Fill]] = []
    found: dict[Fill, None] = {}
    for fill, local in ((each, part) for each in fills for part in local_parts(each.value())):
        if not (count := local.numel()):
            continue
        reach = count if local.is_contiguous() else span(local.shape, local.stride())
        if reach < count:
            found[fill] = None
        start = local.data_ptr()
        spans.append((start, start + reach * local.itemsize, len(spans), fill))
    spans.sort()
    furthest, owner = 0, None
    for start, stop, _, fill in spans:
        if start < furthest and owner is not None:
            found[owner] = found[fill] = None
        if stop > furthest:
            furthest, owner = stop, fill
    return list(found)


class RepeatedTargets:
    """Checks that an object which the targets hold under several keys gets one saved value."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._first: dict[Hashable, tuple[Any, Node, KeyPath]] = {}

    def note(self, owner: Any, node: Node, path: KeyPath) -> None:
        """Remember an object's saved node. On a repeat, refuse it or plan to compare tensors."""
        _, first, there = self._first.setdefault(id(owner), (owner, node, path))
        if there != path:
            check_equal(self._plan, (node, path), (first, there))


def check_equal(plan: Plan, one: tuple[Node, KeyPath], other: tuple[Node, KeyPath]) -> None:
    """Refuse the first of two saved values that have one target, or plan to compare tensors."""
    (node, path), (first, there) = one, other
    nodes = [rewrite(each, lambda n, _: plan.saved.for_rank(n)) for each in (node, first)]
    if _structure_of(plan, nodes[0]) != _structure_of(plan, nodes[1]):
        refuse_tie(plan, path, there)
        return
    for mine, theirs in zip(*map(_every_tensor, nodes), strict=True):
        if mine != theirs:
            whole = new_tensor(plan.saved.checkpoint, theirs, META)
            plan.comparisons.append((Fill(path, mine), Fill(there, theirs, new=whole)))


def _every_tensor(node: Node) -> list[int]:
    """Return the id of each saved tensor in a node, in order and with repeats."""
    found: list[int] = []
    renumber(node, lambda number: found.append(number) or 0)  # type: ignore[func-returns-value]
    return found


def _structure_of(plan: Plan, node: Node) -> bytes:
    """Return all of a node but its tensors' elements as JSON, in which 1 differs from 1.0."""
    entries = map(plan.saved.entry, _every_tensor(node))
    return encode_json([renumber(node, lambda _: 0), [(e.dtype, e.shape) for e in entries]])
