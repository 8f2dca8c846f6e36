"""Puts together the whole Transformers model of which the ranks' pipeline stages are parts."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ckptfast.errors import StateMismatchError, UnsupportedTypeError
from ckptfast.integrations.transformers.models import has_adapters, is_peft, shallow_copy, unwrap
from ckptfast.ranks.communicator import Communicator
from ckptfast.records import KeyPath, describe_keys
from ckptfast.tools.weights.layout import dtype_name
from ckptfast.tree.checksums import Checksum, checksum, combined
from ckptfast.tree.dtensors import is_dtensor
from ckptfast.tree.modules import inspect_module
from ckptfast.tree.stages import WHOLE_NAMES, Stages, united_info


class Joined(NamedTuple):
    """A whole model on the meta device, and the tensors that the stages of all ranks have of it."""

    model: Any
    state: dict[str, Any]
    """This rank's tensors, and meta tensors for those of other ranks."""
    holders: dict[str, list[int]]


def whole_model(stage: Any) -> Any:
    """Return the model that a stage was cut from, built from its config on the meta device."""
    base = stage.get_base_model() if is_peft(stage) else stage
    whole = shallow_copy(base)
    with torch.device("meta"):
        fresh = type(whole)(copy.deepcopy(whole.config))
        vars(whole).update({k: vars(fresh)[k] for k in ("_modules", "_parameters", "_buffers")})
        if not has_adapters(stage):
            return whole
        from peft import get_peft_model

        whole = fresh
        whole.name_or_path = base.name_or_path
        for name, config in copy.deepcopy(stage.peft_config).items():
            if not is_peft(stage):
                whole.add_adapter(config, name)
            elif is_peft(whole):
                whole.add_adapter(name, config)
            else:
                whole = get_peft_model(whole, config, name)
    active = stage.active_adapters if is_peft(stage) else stage.active_adapters()
    whole.set_adapter(active[0] if len(active) == 1 else active)
    return whole


def check_complete(whole: Any, held: Iterable[str]) -> None:
    """Raise unless the ranks' stages have all keys of the whole model. One of a tie will do."""
    state, held = whole.state_dict(keep_vars=True), set(held)
    found = {id(value) for key, value in state.items() if key in held}
    lacking: list[KeyPath] = [(key,) for key, value in state.items() if id(value) not in found]
    if lacking:
        raise StateMismatchError(
            f"No stage has {describe_keys(lacking)} of the model that the config describes. Call "
            f"on every rank, with group=torch.distributed.group.WORLD. {WHOLE_NAMES}"
        )


def join_stages(stages: Stages, comm: Communicator) -> Joined:
    """Describe the whole model on all ranks. Raise if a key is missing, or has different values."""
    parts = list(map(unwrap, stages))
    whole, own = whole_model(parts[0]), united_info(list(map(inspect_module, parts))).state
    if any(each.peft_type == "ADALORA" for each in getattr(whole, "peft_config", {}).values()):
        raise UnsupportedTypeError(
            "PEFT prunes an AdaLoRA adapter from the whole model. Use ckptfast.save, and restore "
            "that into one model for save_pretrained."
        )
    own = {key: value.detach() for key, value in own.items() if torch.is_tensor(value)}
    offer = {
        key: [value.shape, dtype_name(value.dtype), _sharers(value)] for key, value in own.items()
    }
    found = comm.exchange(offer, _holders)
    check_complete(whole, found)
    blank = whole.state_dict(keep_vars=True)
    ties: dict[int, list[str]] = {}
    for key in filter(found.__contains__, blank):
        ties.setdefault(id(blank[key]), []).append(key)
    tied = [keys for keys in ties.values() if len(keys) > 1]
    # Replicas of a stage may differ in buffers, and then any one of them serves.
    copied = {
        key
        for key, (_, _, sharers, ranks) in found.items()
        if len(ranks) > sharers and isinstance(blank.get(key), torch.nn.Parameter)
    }
    compared = copied.union(*tied) & own.keys()
    sums = comm.exchange({key: str(checksum(own[key])) for key in compared}, _totals)
    state = {}
    for key in dict.fromkeys([*filter(found.__contains__, blank), *found]):
        shape, dtype, *_ = found[key]
        empty = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        state[key] = own.get(key, empty)
        if key in blank:
            blank[key].data = empty
    for first, *others in tied:
        for key in others:
            if sums[key] != sums[first]:  # They have been trained apart, so both are written.
                owner, _, name = key.rpartition(".")
                setattr(whole.get_submodule(owner), name, torch.nn.Parameter(blank[key].detach()))
    holders = {key: entry[3] for key, entry in found.items()}
    for key, value in blank.items():
        if key not in state:  # A stage has it under the name that it is tied to.
            source = ties[id(value)][0]
            state[key], holders[key] = state[source], holders[source]
    return Joined(whole, state, holders)


def _sharers(value: Any) -> int:
    """Return the number of ranks that hold one copy of a tensor together."""
    return int(value.device_mesh.size()) if is_dtensor(value) else 1


def _holders(offers: list[Mapping[str, Any]]) -> dict[str, Any]:
    """On rank 0: add to what the ranks say of each key the list of those that have it."""
    found: dict[str, Any] = {}
    for rank, offer in enumerate(offers):
        for key, facts in offer.items():
            found.setdefault(key, [*facts, []])[3].append(rank)
            if found[key][:2] != facts[:2]:
                raise _clash_error(key)
    return found


def _totals(by_rank: list[Mapping[str, str]]) -> dict[str, str]:
    """On rank 0: return each whole tensor's checksum. Raise if two ranks' copies differ."""
    parts: dict[str, set[Checksum]] = {}
    for own in by_rank:
        for key, text in own.items():
            parts.setdefault(key, set()).add(Checksum.parse(text))
    for key, each in parts.items():
        if len({(part.start, part.elements) for part in each}) < len(each):
            raise _clash_error(key)
    return {key: f"{min(each).form}{combined(each)}" for key, each in parts.items()}


def _clash_error(key: str) -> StateMismatchError:
    return StateMismatchError(
        f"The stages of two ranks use the name {key!r} for different values. {WHOLE_NAMES}"
    )
