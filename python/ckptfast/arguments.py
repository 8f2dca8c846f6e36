"""Checks the arguments that users give, and converts them to plain values.

Each function raises an error that names the argument. A NumPy scalar or a tensor of one element
counts as the value in it.
"""

from __future__ import annotations

import numbers
import operator
import re
from collections.abc import Collection, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any, SupportsIndex, TypeVar

T = TypeVar("T")

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(?:([KMGT])(I?))?B?")


def _scalar(value: Any) -> Any:
    """Return the Python value in a NumPy scalar or one-element tensor, or else ``value`` itself."""
    single = hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", [0]))
    return value.item() if single else value


def flag(name: str, value: Any, default: bool = False) -> bool:
    """Read a boolean. ``None`` means the default. Text is refused, since "false" is truthy."""
    if value is None:
        return default
    if not isinstance(plain := _scalar(value), int) or plain not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(plain)


def choice(
    name: str, value: Any, allowed: Collection[T], aliases: Mapping[Any, T] | None = None
) -> T:
    """Read one of ``allowed``, or a key of ``aliases``. The case of text plays no part."""
    key = value.strip().lower() if isinstance(value, str) else _scalar(value)
    known = {**{option: option for option in allowed}, **(aliases or {})}
    if not isinstance(key, str | int | None) or key not in known:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return known[key]


def whole_number(name: str, value: Any, least: int) -> int:
    """Read an integer that is at least ``least``. A boolean is refused."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def seconds(name: str, value: Any, *, allow_zero: bool = False) -> float:
    """Read a positive number of seconds, or a ``timedelta``. Infinity is allowed."""
    number = _scalar(value)
    if isinstance(number, timedelta):
        number = number.total_seconds()
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not is_number or not (number > 0 or (allow_zero and number == 0)):
        wanted = "zero or more" if allow_zero else "a positive number of"
        raise ValueError(f"{name} must be {wanted} seconds, not {value!r}")
    return float(number)


def byte_size(name: str, value: Any, least: int = 1) -> int:
    """Read a number of bytes. As in Transformers, 5GB is 5 * 10**9 and 5GiB is 5 * 2**30."""
    found = _SIZE.fullmatch(str(_scalar(value)).strip().upper())
    if found:
        unit = (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")
        if (count := int(Decimal(found[1]) * unit)) >= least:
            return count
    raise ValueError(
        f"{name} must be a number of bytes, at least {least}, or a size such as '5GB' or '1MiB', "
        f"not {value!r}"
    )


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Read ``metrics=`` as a dict from names to floats, dropping values that are ``None``."""
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must map names to numbers, not be a {type(metrics).__name__}")
    plain = {}
    for name, value in (metrics or {}).items():
        if value is None:
            continue
        if not isinstance(name, str) or not isinstance(number := _scalar(value), numbers.Real):
            raise TypeError(f"metrics must map names to single numbers, but {name!r} is {value!r}")
        plain[name] = float(number)
    return plain
