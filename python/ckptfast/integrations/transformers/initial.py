"""Values for what a folder does not hold: new heads, and buffers such as rotary tables.

Transformers computes them in a twin of the model, which has memory for nothing else.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ckptfast.integrations.transformers.models import plain_name, twin_of
from ckptfast.pipeline.staging import copy_bits, cut
from ckptfast.restoring.tensors import adopt, allocate_like
from ckptfast.tree.dtensors import is_dtensor, local_boxes


def initialise(model: Any, state: Mapping[str, Any], missing: Collection[str], seed: int) -> None:
    """Set the ``missing`` keys of ``state``, and the buffers that are no part of it."""
    buffers = {plain_name(key): value for key, value in model.named_buffers(remove_duplicate=False)}
    wanted = {key: value for key, value in buffers.items() if key not in state}
    wanted |= {key: state[key] for key in missing if torch.is_tensor(state[key])}
    if not wanted:
        return
    # Whatever the class leaves alone differs between two twins that start from other values.
    first, second = (_compute(model, wanted, seed, start) for start in (0, 1))
    meshes = (value.device_mesh for value in state.values() if is_dtensor(value))
    device = torch.device(next((mesh.device_type for mesh in meshes), "cpu"))
    for key, value in first.items():
        live = wanted[key]
        if not torch.equal(value, second[key]) and not (live.is_meta and key in state):
            continue
        if live.is_meta:
            adopt(live, allocate_like(live, tuple(live.shape), None, device))
        for view, offsets in local_boxes(live):
            copy_bits(view, cut(value, (offsets, tuple(view.shape))))


def _compute(
    model: Any, wanted: Mapping[str, torch.Tensor], seed: int, start: int
) -> dict[str, torch.Tensor]:
    needed = set(map(id, wanted.values()))
    places: dict[int, tuple[dict[str, Any], str]] = {}

    def stand_in(owner: dict[str, Any], name: str, live: torch.Tensor) -> torch.Tensor:
        device = "cpu" if id(live) in needed else "meta"
        value: Any = torch.full(live.shape, start, dtype=live.dtype, device=device)
        if isinstance(live, torch.nn.Parameter):
            value = torch.nn.Parameter(value, requires_grad=False)
        value._is_hf_initialized = id(live) not in needed
        places.setdefault(id(live), (owner, name))
        return value  # type: ignore[no-any-return]

    twin = twin_of(model)
    for module in twin.modules():
        module._is_hf_initialized = False
        for owner in module._parameters, module._buffers:
            owner.update({k: stand_in(owner, k, v) for k, v in owner.items() if v is not None})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        twin.initialize_weights()
    found = {key: places[id(live)] for key, live in wanted.items() if id(live) in places}
    return {key: owner[name].detach() for key, (owner, name) in found.items()}
