"""Checks that the targets already hold what a checkpoint has left out, before training goes on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ckptfast.errors import StateMismatchError
from ckptfast.format.nodes import Node
from ckptfast.format.tags import RANKED
from ckptfast.format.walk import tag_of
from ckptfast.markers import Sharded
from ckptfast.ranks.communicator import Communicator
from ckptfast.records import KeyPath, key_name, some
from ckptfast.restoring.buffers import refuse_constant
from ckptfast.restoring.diagnosis import mismatch_error
from ckptfast.restoring.plan import LEFT_OUT, Assumed, Plan
from ckptfast.tree.checksums import Checksum, checksum, combined
from ckptfast.tree.dtensors import is_sharded
from ckptfast.tree.initial import Initial, set_initial
from ckptfast.tree.modules import inspect_module
from ckptfast.tree.unlisted import values_at


def is_incomplete_save(error: BaseException) -> bool:
    """Return whether a partial save lacks trained state, so that an earlier step may be better."""
    return "_lacking" in vars(error)


def check_before(plan: Plan, targets: Any, comm: Communicator) -> None:
    """Raise on all ranks if the checkpoint is not enough for these targets. Nothing has changed."""
    saved = plan.saved
    if not (saved.record.has("assumed") or saved.record.has("trained")):
        return
    lacking: list[KeyPath] = []
    surveys = {id(each.survey.submodules[0].module): each.survey for each in plan.modules}
    left_out = plan.left_out if plan.continues_training else ()
    for path, live in values_at(
        targets, left_out, lambda m: surveys.get(id(m)) or inspect_module(m)
    ):
        if not saved.keeps(path):
            continue
        if saved.record.get("trained", path) is not None:
            lacking.append(path)
        elif (node := saved.record.get("assumed", path)) is not None:
            plan.assumed.append(Assumed(path, live, node, None, is_late=False))
    for each in _differing(plan, comm, late=False):
        if each.item is not None or (
            isinstance(each.live, nn.Parameter) and not each.live.requires_grad
        ):
            _refuse(plan, each)
        else:  # Training may have changed it, as it does the running mean of a frozen layer.
            lacking.append(each.path)
    if not plan.resumes:
        lacking = []
    if not plan.found.mismatched and comm.any(bool(lacking)):
        error = StateMismatchError(
            f"{saved.checkpoint.name} is not enough to resume from. It was saved with select= or "
            f"exclude=, and lacks {some(lacking) or 'state of another rank'}, which the targets do "
            "not hold as the saving job did. To go on without that, pass exclude= to resume."
        )._about(saved.checkpoint.name)
        vars(error)["_lacking"] = lacking
        raise error
    _raise_mismatches(plan)


def check_after(plan: Plan, comm: Communicator) -> None:
    """Check the tensors that a module's own loading logic may have computed."""
    if plan.saved.record.has("assumed"):
        for each in _differing(plan, comm, late=True):
            _refuse(plan, each)
        _raise_mismatches(plan)


def _raise_mismatches(plan: Plan) -> None:
    if plan.found.mismatched:
        raise mismatch_error(plan.found, plan.saved)


def _refuse(plan: Plan, each: Assumed) -> None:
    why = "the save left it out as frozen, and its values differ from those that the saving job had"
    if not isinstance(each.live, nn.Parameter):
        refuse_constant(plan, each.path, can_take_saved=False)
    elif plan.saved.options.strict or plan.resumes:
        plan.found.refuse(
            each.path,
            why,
            "Load the same pretrained weights first, in the same dtype. If you changed them on "
            "purpose, name them in exclude=.",
        )
    else:
        plan.found.skipped[key_name(each.path)] = why


def _differing(plan: Plan, comm: Communicator, *, late: bool) -> Iterator[Assumed]:
    """Compare checksums. The ranks add theirs up only if a tensor is cut otherwise than it was."""
    sharded: dict[str, tuple[Assumed, Checksum]] = {}
    verdicts: dict[KeyPath, tuple[Assumed, bool]] = {}
    for each in (each for each in plan.assumed if each.is_late == late):
        comm.heartbeat()
        live = getattr(each.item.owner, each.item.name, each.live) if each.item else each.live
        text = _recorded(plan, each.node)[0]
        if not isinstance(live, torch.Tensor | Sharded) or ":" not in str(text):
            verdicts[each.path] = each, repr(live) == text
            continue
        ours, theirs = checksum(live), Checksum.parse(text)
        if ours.form != theirs.form and each.item and not isinstance(live, nn.Parameter):
            continue  # A cache of another size, or a table of a model that has been cast.
        if ours.form != theirs.form or ours[1:3] == theirs[1:3]:
            verdicts[each.path] = each, ours == theirs
        if ours.form == theirs.form and (is_sharded(live) or ours[1:3] != theirs[1:3]):
            sharded[plan.saved.saved_name(each.path)] = each, ours
        if each.item and ours == theirs:
            set_initial(each.item, Initial(text, before_training=True))
    if comm.any(any(each.path not in verdicts for each, _ in sharded.values())):
        wholes = comm.exchange({name: list(ours) for name, (_, ours) in sharded.items()}, _add_up)
        for name, (each, _) in sharded.items():
            elements, value = combined(map(Checksum.parse, _recorded(plan, each.node, every=True)))
            if wholes[name][0] == elements:  # Otherwise some shards are outside this call's group.
                verdicts[each.path] = each, wholes[name][1] == value
    for path, (each, is_equal) in verdicts.items():
        if not is_equal:
            yield each
        elif each.item is None:
            plan.found.skipped[key_name(path)] = f"{LEFT_OUT}, and unchanged since"


def _add_up(by_rank: list[dict[str, list[Any]]]) -> dict[str, tuple[int, int]]:
    names = {name for own in by_rank for name in own}
    return {
        name: combined(Checksum(*own[name]) for own in by_rank if name in own) for name in names
    }


def _recorded(plan: Plan, node: Node, *, every: bool = False) -> list[Any]:
    """Return this rank's recorded checksum, or the lowest rank's. With ``every``, return all."""
    checkpoint = plan.saved.checkpoint
    node = node if every else plan.saved.own(node)
    if tag_of(node) != RANKED:
        return [node]
    ranks = checkpoint.ranks_of(node)
    return [checkpoint.rank_node(node, rank) for rank in (ranks if every else [ranks[0]])]
