"""Tied weights, of which a folder may hold one, or several that may even differ."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ckptfast.errors import warn
from ckptfast.integrations.transformers.matching import Matched, MatchedCheckpoint
from ckptfast.integrations.transformers.models import twin_of
from ckptfast.reading.batches import BatchReader
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.runtime.progress import Meter
from ckptfast.tree.dtensors import is_dtensor

Change = Callable[[], None]


def settle(
    model: Any, state: Mapping[str, Any], matched: Matched, source: Checkpoint, meter: Meter
) -> list[Change]:
    """Give each tied key its values. Returns the changes that the model's ties need."""
    families: dict[str, list[str]] = {}
    for target, first in twin_of(model).get_expanded_tied_weights_keys(all_submodels=True).items():
        if target in state and first in state:
            families.setdefault(first, [first]).append(target)
    changes: list[Change] = []
    for keys in families.values():
        present = [key for key in keys if key in matched.tensors]
        for key in keys if present else ():
            head = present[0]
            if key in present and _differ(matched, key, head, source, meter):
                if state[key] is state[head] and is_dtensor(state[key]):
                    matched.mismatched[key] = (
                        f"it is tied to {head}, but the folder holds other values for it. Give it "
                        "a parameter of its own before you shard the model"
                    )
                changes.append(_untie(model, state, key, head))
            else:
                matched.tensors[key] = matched.tensors[head]
                if state[key] is not state[head]:
                    changes.append(_tie(model, state, key, head))
    shared = {id(state[key]): tensor for key, tensor in matched.tensors.items()}
    for key, live in state.items():  # Ties that no table lists, such as a layer used twice.
        if id(live) in shared:
            matched.tensors.setdefault(key, shared[id(live)])
    return changes


def _differ(matched: Matched, key: str, other: str, source: Checkpoint, meter: Meter) -> bool:
    a, b = matched.tensors[key], matched.tensors[other]
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is not b
    left, right = (BatchReader(MatchedCheckpoint(source, {key: t}), meter) for t in (a, b))
    return not all(
        torch.equal(left.read(batch)[0], right.read(batch)[0]) for batch in left.batches([0])
    )


def _put(model: Any, key: str, parameter: Any) -> None:
    owner, _, name = key.rpartition(".")
    setattr(model.get_submodule(owner), name, parameter)


def _untie(model: Any, state: Mapping[str, Any], key: str, head: str) -> Change:
    def change() -> None:
        model.all_tied_weights_keys.pop(key, None)
        if (old := state[key]) is state[head]:
            _put(model, key, torch.nn.Parameter(torch.empty_like(old), old.requires_grad))
            warn(
                f"The folder holds different values for {key} and {head}, so they are no longer "
                "tied, as after from_pretrained. Build the optimizer after this call."
            )

    return change


def _tie(model: Any, state: Mapping[str, Any], key: str, head: str) -> Change:
    def change() -> None:
        if state[key].is_meta and not (is_dtensor(state[key]) or is_dtensor(state[head])):
            _put(model, key, state[head])
        else:
            warn(
                f"The config ties {key} to {head}, but in this model they are two parameters. Both "
                "are loaded, and would be trained apart. Call tie_weights() before you shard it."
            )

    return change
