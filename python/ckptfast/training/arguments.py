"""Checks the numbers that a ``Checkpointer`` is given, which may be tensors."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping
from typing import Any, SupportsIndex


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must map names to numbers, not be a {type(metrics).__name__}")
    plain = {}
    for name, value in (metrics or {}).items():
        if value is None:
            continue
        single = hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", [0]))
        number = value.item() if single else value
        if not isinstance(name, str) or not isinstance(number, numbers.Real):
            raise TypeError(f"metrics must map names to single numbers, but {name!r} is {value!r}")
        plain[name] = float(number)
    return plain
