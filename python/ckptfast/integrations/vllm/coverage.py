"""Loads weights through a vLLM model's own ``load_weights``, and finds those that are missing.

vLLM's own check goes by names and exempts linear layers. It would not notice a checkpoint without
``k_proj``, whose part of the fused ``qkv_proj`` keeps whatever was in that memory. So this counts
the elements that are written to each parameter. Nothing here imports vLLM.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckptfast.errors import StateMismatchError
from ckptfast.records import describe_keys

Weights = Iterable[tuple[str, torch.Tensor]]

_WRITES = torch.ops.aten.copy_, torch.ops.aten.fill_, torch.ops.aten.zero_
# A quantized layer may compute its other parameters, such as scales, or have defaults for them.
_ALWAYS_STORED = "weight", "qweight", "weight_packed", "bias"


class _WriteCounter(TorchDispatchMode):
    """Counts the elements that are written to some storages. A dry run skips those writes."""

    def __init__(self, storages: Iterable[torch.UntypedStorage], is_dry_run: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written = dict.fromkeys(storages, 0)
        self._is_dry_run = is_dry_run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _WRITES and args[0].untyped_storage() in self.written:
            self.written[args[0].untyped_storage()] += args[0].numel()
            if self._is_dry_run:
                return args[0]
        return func(*args, **(kwargs or {}))


def load_completely(
    model: Any,
    weights: Weights,
    source: str,
    *,
    is_quantized: bool,
    tied: Collection[str] = (),
    is_dry_run: bool = False,
) -> None:
    """Call ``model.load_weights``, and raise unless that has filled every parameter.

    ``tied`` names parameters that get their values through others.
    """
    parameters = {name: (p, p.untyped_storage()) for name, p in model.named_parameters()}
    sizes: dict[str, int] = {}
    needed = Counter[torch.UntypedStorage]()
    for name, (parameter, storage) in parameters.items():
        if name not in tied and _must_be_stored(model, name, is_quantized):
            sizes[name] = getattr(
                parameter, "weight_loader_numel", parameter.numel()
            )  # No padding.
            needed[storage] += sizes[name]
    with _WriteCounter((storage for _, storage in parameters.values()), is_dry_run) as counter:
        loaded = model.load_weights(weights) or ()

    def is_missing(name: str) -> bool:
        storage = parameters[name][1]
        written, size = counter.written[storage], parameters[name][0].element_size()
        if not written and name in loaded:  # The model has assigned it in some other way.
            return False
        return bool(written < min(needed[storage], storage.nbytes() // size))

    if missing := [name for name in sizes if is_missing(name)]:
        keys = describe_keys([(name,) for name in missing])
        raise StateMismatchError(
            f"{source} lacks all or part of the weights for {keys}. Check that "
            "the model's config is that of the checkpoint, and that the save left nothing out."
        )


def _must_be_stored(model: Any, name: str, is_quantized: bool) -> bool:
    owner, _, last = name.rpartition(".")
    if not is_quantized or not hasattr(model.get_submodule(owner), "quant_method"):
        return True
    return last.endswith(_ALWAYS_STORED)


def check_reload(model: Any, weights: Weights, source: str, **options: Any) -> None:
    """Raise if the weights do not fit a model whose layerwise reload has begun. Change nothing.

    That reload wraps each parameter's loader, to replace a layer as soon as it is complete. The
    dry run calls the loaders inside those wrappers.
    """
    wrapped = [(p, p.weight_loader) for p in model.parameters() if hasattr(p, "weight_loader")]
    try:
        for parameter, loader in wrapped:
            parameter.weight_loader = inspect.unwrap(loader)
        load_completely(model, weights, source, is_dry_run=True, **options)
    finally:
        for parameter, loader in wrapped:
            parameter.weight_loader = loader
