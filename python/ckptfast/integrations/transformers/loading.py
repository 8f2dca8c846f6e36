"""``load_pretrained``: a Hugging Face folder, into a plain, sharded or meta model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from ckptfast.errors import StateMismatchError, UnsupportedTypeError, warn
from ckptfast.integrations.transformers import compat, ties
from ckptfast.integrations.transformers.adapter_config import check_config
from ckptfast.integrations.transformers.initial import initialise
from ckptfast.integrations.transformers.matching import (
    Matched,
    MatchedCheckpoint,
    match_adapter,
    match_model,
)
from ckptfast.integrations.transformers.models import (
    has_adapters,
    is_peft,
    plain_name,
    refuse_flattened,
    twin_of,
    unwrap,
)
from ckptfast.integrations.transformers.tracing import Traced
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.opening import with_checkpoint
from ckptfast.records import RestoreReport, some
from ckptfast.restoring.restore import restore_leniently
from ckptfast.restoring.tensors import may_cast
from ckptfast.runtime.private_names import require
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage import locate
from ckptfast.storage.base import Location
from ckptfast.tools.weights.folder import ADAPTER_CONFIG_NAME

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def load_pretrained(
    model: torch.nn.Module, folder: str | os.PathLike[str], group: ProcessGroup | None = None
) -> RestoreReport:
    """Give a model the weights that ``from_pretrained(folder)`` would have, in place.

    >>> print(load_pretrained(model, snapshot_download(name), group=dist.group.WORLD))

    The model may be sharded, or on the meta device. Each rank reads only what it holds. A model
    with adapters takes its active one, from the subfolder of that name if there is one.

    Args:
        group: Load on all ranks of this process group together.
    """
    with Operation(group).meet("load_pretrained") as comm:
        require(compat.PRETRAINED, "load_pretrained", "from_pretrained")
        inner = unwrap(model)
        refuse_flattened(model, "load_pretrained")
        if has_adapters(inner):
            return _load_adapter(inner, folder, comm)
        if getattr(inner, "hf_quantizer", None) is not None:
            raise UnsupportedTypeError(
                "load_pretrained cannot fill a quantized model. Use from_pretrained."
            )
        return with_checkpoint(folder, lambda checkpoint: _load_model(inner, checkpoint, comm))


def _state(model: Any) -> dict[str, Any]:
    return {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}


def _load_model(model: Any, checkpoint: Checkpoint, comm: Communicator) -> RestoreReport:
    state = _state(model)
    with comm.metered(None, "Comparing", 0, TIMEOUT) as meter:
        matched = match_model(twin_of(model), state, checkpoint)
        changes = ties.settle(model, state, matched, checkpoint, meter)
        _check(matched, state, checkpoint)
        missing = [key for key in state if key not in matched.tensors]
        # Every rank has passed its checks by now, and all give a new head the same values.
        seed = comm.broadcast(int(torch.randint(1 << 62, (), device="cpu")) if missing else 0)
        for change in changes:
            change()
        initialise(model, state, missing, seed)
    report = restore_leniently(model, MatchedCheckpoint(checkpoint, matched.tensors), comm)
    model._weight_conversions = matched.conversions  # Saving then writes the folder's own names.

    odd = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(matched.unexpected))
    model._adjust_missing_and_unexpected_keys(odd)
    usual = {*missing, *matched.unexpected} - odd.missing_keys - odd.unexpected_keys
    skipped = dict.fromkeys(sorted(usual), f"{type(model).__name__} does not load it")
    return _told(report, sorted(odd.missing_keys), sorted(odd.unexpected_keys), skipped)


def under_live_names(
    model: torch.nn.Module, checkpoint: Checkpoint, folder: Location
) -> tuple[Checkpoint, bool]:
    """The weights in ``folder`` under the model's own keys, and whether they are a PEFT adapter.

    It changes nothing in the model, and leaves it to a restore to report keys that do not match.
    """
    try:
        inner = unwrap(model)
    except TypeError:  # Trainer saves any other module under the keys of its state_dict().
        return checkpoint, False
    require(compat.PRETRAINED, "Follower", "from_pretrained")
    if is_peft(inner):
        check_config(inner.active_peft_config, folder)
        return _adapter_of(inner, inner.active_adapter, checkpoint), True
    if (folder / ADAPTER_CONFIG_NAME).kind() is not None:
        raise StateMismatchError(
            f"{folder} holds a PEFT adapter, and the model is not a PeftModel. Wrap the base model "
            "with peft.PeftModel.from_pretrained(model, that_folder), and follow with the result."
        )
    state = _state(inner)
    matched = match_model(twin_of(inner), state, checkpoint)
    if matched.mismatched:
        _check(matched, state, checkpoint)
    stored = {id(state[key]): tensor for key, tensor in matched.tensors.items()}
    tied = {key: stored[id(live)] for key, live in state.items() if id(live) in stored}
    spare = {key: Traced((0,), torch.float32, []) for key in sorted(matched.unexpected)}
    return MatchedCheckpoint(checkpoint, tied | matched.tensors | spare), False


def _load_adapter(model: Any, folder: str | os.PathLike[str], comm: Communicator) -> RestoreReport:
    name, *others = model.active_adapters if is_peft(model) else model.active_adapters()
    if others:
        raise UnsupportedTypeError(
            "load_pretrained fills one adapter, and this model has several active ones. Call "
            "set_adapter and load_pretrained for each in turn."
        )
    place = locate(folder)
    if place.kind() == "file":
        place = place.parent
    elif (place / name / ADAPTER_CONFIG_NAME).kind() == "file":  # As save_pretrained writes it.
        place, folder = place / name, os.path.join(folder, name)
    check_config(model.peft_config[name], place)
    report = with_checkpoint(
        folder, lambda stored: restore_leniently(model, _adapter_of(model, name, stored), comm)
    )
    return _told(report, [], [], {})


def _adapter_of(model: Any, name: str, checkpoint: Checkpoint) -> MatchedCheckpoint:
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise StateMismatchError(
            "The model's adapter is merged into its base weights, so new values would have no "
            "effect. Call model.unmerge_adapter() first."
        )
    state = _state(model)
    matched = match_adapter(model, name, state, checkpoint)
    if not matched.tensors:
        raise StateMismatchError(
            f"{checkpoint.name} holds nothing of this model's adapter. If it is the base model, "
            "load it before get_peft_model() or add_adapter()."
        )
    matched.mismatched |= dict.fromkeys(sorted(matched.unexpected), "the model has no place for it")
    _check(matched, state, checkpoint)
    return MatchedCheckpoint(checkpoint, matched.tensors)


def _check(matched: Matched, state: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Raise before the model has changed, unless all that matched also fits."""
    for key, tensor in matched.tensors.items():
        live = state[key]
        if tensor.shape != live.shape:
            why = f"shape {tuple(tensor.shape)} in the folder, {tuple(live.shape)} in the model"
            matched.mismatched[key] = why
        elif tensor.dtype == live.dtype or may_cast(tensor.dtype, live.dtype):
            continue
        elif isinstance(live, torch.nn.Parameter):
            why = f"{tensor.dtype} in the folder, which may be quantized, {live.dtype} in the model"
            matched.mismatched[key] = why
        else:  # Masks and indices have changed their dtypes between versions of Transformers.
            matched.tensors[key] = Traced(tensor.shape, live.dtype, tensor.inlays)
    if matched.mismatched or not matched.tensors:
        report = RestoreReport(
            path=checkpoint.name,
            mismatched=matched.mismatched,
            unexpected=tuple(sorted(matched.unexpected)),
        )
        error = StateMismatchError(f"{report}\nBuild the model from the config in that folder.")
        error.report = report
        raise error


def _told(
    report: RestoreReport, missing: list[str], unexpected: list[str], skipped: dict[str, str]
) -> RestoreReport:
    if missing:
        keys = some([(key,) for key in missing])
        warn(f"{report.path} lacks {keys}. They were initialised afresh, and need training.")
    if unexpected:
        warn(f"The model has no place for {some([(key,) for key in unexpected])} of {report.path}.")
    return dataclasses.replace(
        report, missing=tuple(missing), unexpected=tuple(unexpected), skipped=skipped, unsaved={}
    )
