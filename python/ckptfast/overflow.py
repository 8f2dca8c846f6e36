"""Refuses a cast that would turn a finite value into infinity or NaN."""

from __future__ import annotations

import torch

from ckptfast.errors import StateMismatchError
from ckptfast.records import KeyPath, key_name


def can_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether ``target`` is a floating-point dtype that lacks some of ``source``'s range."""
    if source in (target, torch.bool) or not (target.is_floating_point or target.is_complex):
        return False
    is_float = source.is_floating_point or source.is_complex
    return (torch.finfo if is_float else torch.iinfo)(source).max > torch.finfo(target).max


def check_cast(values: torch.Tensor, dtype: torch.dtype, key: KeyPath, remedy: str) -> None:
    """Raise ``StateMismatchError`` if a finite element of ``values`` is too large for ``dtype``.

    Call it before the cast, so that nothing has changed if it raises. ``remedy`` is a sentence.
    """
    if not can_overflow(values.dtype, dtype) or not values.numel():
        return
    values = values.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point() or values.element_size() == 1:
        values = values.float()  # aminmax lacks kernels for float8 and the unsigned integers.
    bounds = torch.stack(torch.aminmax(values))
    if not bounds.isfinite().all():
        bounds = torch.stack(torch.aminmax(values.nan_to_num(0.0, 0.0, 0.0)))
    bounds = bounds.cpu()
    for bound, cast in zip(bounds.tolist(), bounds.to(dtype.to_real()).double(), strict=True):
        if not cast.isfinite():
            name = str(dtype).removeprefix("torch.")
            raise StateMismatchError(
                f"{key_name(key)!r} holds {bound:g}, which is too large for {name}: the cast would "
                f"leave a value that is not finite. {remedy}"
            )
