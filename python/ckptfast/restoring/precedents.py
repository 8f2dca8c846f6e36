"""What makes two tensors one case, so that the verdict on the first holds for the second.

A large model has many tensors of few kinds, and judging each one would take most of a restore.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from ckptfast.format.schema import TensorEntry
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor, local_tensor, sharding_of
from ckptfast.tree.index import lacks_memory


def saved_form(entry: TensorEntry) -> Hashable:
    """All but its key."""
    return entry[1:]


def live_form(live: Any) -> tuple[Any, ...] | None:
    """All that planning asks of a dense tensor or ``DTensor``. ``None`` for any other value."""
    cls = type(live)
    if cls in PLAIN_TENSORS:
        if live.layout is not torch.strided or live.is_nested or live.is_quantized:
            return None
        return cls, live.dtype, live.shape, live.stride(), live.device, lacks_memory(live)
    if is_dtensor(live) and type(local := local_tensor(live)) in PLAIN_TENSORS:
        form = live_form(local)
        return form and (cls, form, live.dtype, live.stride(), sharding_of(live))
    return None


class Series:
    """Makes empty tensors that are all alike: the first with ``make``, and the rest after it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._first: Any = None

    def __call__(self) -> Any:
        first = self._first
        if type(first) is torch.Tensor:
            return torch.empty_like(first)
        if is_dtensor(first) and type(local := local_tensor(first)) is torch.Tensor:
            cls: Any = type(first)  # Its own empty_like takes several times as long.
            return cls(torch.empty_like(local), first._spec, requires_grad=False)
        self._first = self._make()
        return self._first
