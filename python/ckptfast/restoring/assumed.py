"""Compares live tensors with a checkpoint's checksums and hashes.

A save keeps only a checksum of the frozen weights and large constant buffers that it leaves out.
They are *assumed*: the targets must hold them already, which is checked before training goes on. A
resume also finds the stored frozen weights that the targets hold already, and skips them.
"""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import filter as matching
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptfast.errors import CorruptCheckpointError, StateMismatchError
from ckptfast.format.bases import Hashes
from ckptfast.format.nodes import Node
from ckptfast.format.schema import CHUNK_SIZE, chunk_count
from ckptfast.format.tags import RANKED
from ckptfast.format.walk import tag_of
from ckptfast.markers import Sharded
from ckptfast.pipeline.hashing import hash_parts
from ckptfast.pipeline.table import Part
from ckptfast.ranks.communicator import Communicator
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.records import KeyPath, describe_keys, key_name
from ckptfast.restoring.buffers import refuse_constant
from ckptfast.restoring.diagnosis import raise_if_mismatched
from ckptfast.restoring.plan import LEFT_OUT, AssumedValue, Fill, Plan
from ckptfast.restoring.tensors import dtype_name
from ckptfast.runtime.background import wait_for_copies
from ckptfast.runtime.progress import Meter
from ckptfast.tree.checksums import Checksum, checksum, combined, has_values
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_sharded, local_boxes
from ckptfast.tree.initial import Initial, set_initial
from ckptfast.tree.modules import inspect_module
from ckptfast.tree.unlisted import values_at

_SAMPLED = 4


def is_incomplete_save(error: BaseException) -> bool:
    """Return whether an error says that a partial save lacks trained state.

    An earlier step of the run may then be enough to resume from.
    """
    return "_lacking" in vars(error)


def check_before(
    plan: Plan, targets: Any, comm: Communicator, compared: dict[KeyPath, Node]
) -> None:
    """Raise on all ranks if the targets lack what the checkpoint left out. No target has changed.

    It compares the assumed values, and for a resume also refuses a save without trained state. A
    restore of weights alone compares just the base weights, unless ``compared`` has their saved
    checksums from a follower's earlier update.
    """
    saved = plan.saved
    if not (saved.record.has("assumed") or saved.record.has("trained")):
        return
    lacking: list[KeyPath] = []
    infos = {id(each.info.submodules[0].module): each.info for each in plan.modules}
    filled = {fill.path[:-1] for fill in plan.fills} if saved.options.select is not None else ()
    paths = plan.left_out | {each.path for each in plan.modules if each.path in filled}
    for path, live in values_at(targets, paths, lambda m: infos.get(id(m)) or inspect_module(m)):
        is_needed = plan.continues_training and saved.keeps(path)
        is_base = not saved.excludes(path) and _is_base_weight(plan, live)
        if not (is_needed or (is_base and has_values(live))):
            continue
        if saved.record.get("trained", path) is not None:
            lacking.append(path)
        elif (node := saved.record.get("assumed", path)) is not None and (
            is_needed or node != compared.get(path)
        ):
            plan.assumed.append(AssumedValue(path, live, node, None, is_late=False))
    refused = []
    for each in _changed_values(plan, comm, late=False):
        if each.item is not None or _is_base_weight(plan, each.live):
            refused.append(each)
        else:  # Training may have changed it, as it does the running mean of a frozen layer.
            lacking.append(each.path)
    _refuse(plan, refused)
    if not plan.resumes:
        lacking = []
    if not plan.result.mismatched and comm.any(bool(lacking)):
        error = StateMismatchError(
            f"{saved.checkpoint.name} is not enough to resume from. It was saved with select= or "
            f"exclude=, and lacks {describe_keys(lacking) or 'state of another rank'}, which "
            "training may have changed. To go on without that, pass exclude= to resume. Include it "
            "in later saves."
        )._about(saved.checkpoint.name)
        vars(error)["_lacking"] = lacking
        raise error
    raise_if_mismatched(plan)
    compared.update((each.path, each.node) for each in plan.assumed)


def _is_base_weight(plan: Plan, live: Any) -> bool:
    """Return whether a value that the save left out is a weight which this job does not train."""
    return isinstance(live, nn.Parameter) and not (live.requires_grad and plan.continues_training)


def check_after(plan: Plan, comm: Communicator) -> None:
    """Raise if an assumed tensor differs once its module's load hooks have had their turn."""
    if plan.saved.record.has("assumed"):
        _refuse(plan, list(_changed_values(plan, comm, late=True)))
        raise_if_mismatched(plan)


def _refuse(plan: Plan, changed: list[AssumedValue]) -> None:
    """Record that frozen weights or constant buffers do not have their saved checksums."""
    remedy = f"exclude={_base_patterns(plan)!r}" if changed and plan.resumes else "strict=False"
    for each in changed:
        if not isinstance(each.live, nn.Parameter):
            refuse_constant(plan, each.path, can_take_saved=False)
            continue
        plan.refuse_unless_lenient(
            each.path,
            "the save left it out as frozen, and its values differ from those that the saving job "
            "had",
            "Load the same pretrained weights first, in the same dtype. If you changed them on "
            f"purpose, pass {remedy}.",
        )


def _base_patterns(plan: Plan) -> list[str]:
    """Return a few globs that match the assumed weights of all layers, and nothing restored."""
    groups: dict[str, list[str]] = {}
    for each in plan.assumed:
        if isinstance(each.live, nn.Parameter):
            name = glob.escape(key_name(each.path))
            groups.setdefault(re.sub(r"(?<=[./])\d+(?=\.)", "*", name), []).append(name)
    restored = list(map(key_name, {*plan.result.matched, *(fill.path for fill in plan.fills)}))
    return [
        each
        for pattern, names in groups.items()
        for each in (names if matching(restored, pattern) else [pattern])
    ]


def _changed_values(plan: Plan, comm: Communicator, *, late: bool) -> Iterator[AssumedValue]:
    """Yield the assumed values whose live checksums differ from the saved ones.

    ``late`` picks those to compare after the restore. All ranks call it together. They add their
    checksums up only if a tensor is sharded otherwise than it was at the save.
    """
    sharded: dict[str, tuple[AssumedValue, Checksum]] = {}
    outcomes: dict[KeyPath, tuple[AssumedValue, bool]] = {}
    for each in (each for each in plan.assumed if each.is_late == late):
        comm.heartbeat()
        live = getattr(each.item.owner, each.item.name, each.live) if each.item else each.live
        text = next(_all_saved(plan, plan.saved.for_rank(each.node)), "")
        if not isinstance(live, torch.Tensor | Sharded) or ":" not in str(text):
            outcomes[each.path] = each, repr(live) == text
            continue
        ours, theirs = checksum(live), Checksum.parse(text)
        is_same_form = ours.form == theirs.form
        if not is_same_form and each.item and not isinstance(live, nn.Parameter):
            continue  # A cache of another size, or a table of a model that has been cast.
        is_resharded = is_same_form and (ours.start, ours.elements) != (
            theirs.start,
            theirs.elements,
        )
        if not is_resharded:
            outcomes[each.path] = each, ours == theirs
        if is_resharded or (is_same_form and is_sharded(live)):
            sharded[plan.saved.saved_name(each.path)] = each, ours
        if each.item and ours == theirs:
            set_initial(each.item, Initial(text, before_training=True))
    if comm.any(any(each.path not in outcomes for each, _ in sharded.values())):
        totals = comm.exchange({name: str(ours) for name, (_, ours) in sharded.items()}, _total)
        for name, (each, _) in sharded.items():
            elements, value = combined(map(Checksum.parse, _all_saved(plan, each.node)))
            if totals[name][0] == elements:  # Otherwise some shards are outside this call's group.
                outcomes[each.path] = each, totals[name][1] == value
    for path, (each, is_equal) in outcomes.items():
        if not is_equal:
            yield each
        elif each.item is None:
            plan.result.skipped[key_name(path)] = f"{LEFT_OUT}, and unchanged since"


def _total(by_rank: list[dict[str, str]]) -> dict[str, tuple[int, int]]:
    """Add up the ranks' checksums, and return each tensor's number of elements and its sum."""
    return {
        name: combined(Checksum.parse(own[name]) for own in by_rank if name in own)
        for name in set().union(*by_rank)
    }


def _all_saved(plan: Plan, node: Node) -> Iterator[Node]:
    """Yield the checksum that each rank saved in a node, from the lowest rank up."""
    checkpoint = plan.saved.checkpoint
    if tag_of(node) != RANKED:
        return iter([node])
    return (checkpoint.rank_node(node, rank) for rank in checkpoint.ranks_of(node))


def unchanged_fills(plan: Plan, meter: Meter) -> set[Fill]:
    """Return the fills whose frozen targets hold their saved values already.

    Those are neither read nor written, so damage to their stored bytes is no error. Nothing says
    whether a tensor outside a module is trained, so those are compared only if one of a few is
    unchanged.
    """
    checkpoint = plan.saved.checkpoint
    if not isinstance(checkpoint, NativeCheckpoint):
        return set()
    frozen, plain = [], []
    for fill in plan.fills:
        is_frozen = fill.live is not None and not getattr(fill.live, "requires_grad", False)
        if is_frozen and not (fill.allocate or fill.leader):
            entry = checkpoint.tensors[fill.tensor]
            if entry.kind in ("weight", "buffer"):
                frozen.append(fill)
            elif entry.kind == "other" and entry.nbytes >= CHUNK_SIZE:  # Not a counter.
                plain.append(fill)
    wait_for_copies()
    sample = plain[:: len(plain) // _SAMPLED + 1]
    if held := _equal_fills(checkpoint, sample, meter):
        frozen += [fill for fill in plain if fill not in sample]
    return held | _equal_fills(checkpoint, frozen, meter)


def _equal_fills(checkpoint: NativeCheckpoint, fills: list[Fill], meter: Meter) -> set[Fill]:
    """Return the fills whose targets have the saved hashes. Their first chunks are tried first."""
    found: dict[Fill, tuple[Part, Hashes]] = {}
    for fill in fills:
        with suppress(CorruptCheckpointError):  # The read will report it.
            if (stored := _stored_hashes(checkpoint, fill)) is not None:
                found[fill] = stored
    for limit in (CHUNK_SIZE, 1 << 62) if found else ():
        parts = [part._replace(stop=min(part.stop, limit)) for part, _ in found.values()]
        ends = np.cumsum([chunk_count(part.stop) for part in parts], dtype=np.intp)
        hashes = np.split(hash_parts(parts, checkpoint.name, meter), ends[:-1]) if parts else []
        found = {
            fill: stored
            for (fill, stored), live in zip(found.items(), hashes, strict=True)
            if live.tobytes() == stored[1][: len(live)].tobytes()
        }
    return set(found)


def _stored_hashes(checkpoint: NativeCheckpoint, fill: Fill) -> tuple[Part, Hashes] | None:
    """Return a weight's live memory and its saved chunk hashes, if the two can be compared.

    That needs the dtype and the sharding of the save.
    """
    entry = checkpoint.tensors[fill.tensor]
    if len(boxes := local_boxes(fill.memory())) != 1:
        return None
    view, offsets = boxes[0]
    box = tuple(offsets), tuple(view.shape)
    if type(view) not in PLAIN_TENSORS or dtype_name(view.dtype) != entry.dtype:
        return None
    extents = sorted(checkpoint.extents(fill.tensor, box), key=lambda extent: extent.first)
    if any((extent.offsets, extent.shape) != box for extent in extents):
        return None
    rows = [each.container.chunks(each.row, each.row + each.chunks) for each in extents]
    return Part(view, 0, view.nbytes), np.concatenate([each["raw_hash"] for each in rows])
