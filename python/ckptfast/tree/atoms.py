"""Defines the *atoms*: immutable values, such as dates, that are stored as a few plainer ones."""

from __future__ import annotations

import functools
import pathlib
import struct
import zoneinfo
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta, timezone
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.torch_version import TorchVersion

from ckptfast.errors import UnsupportedTypeError, leave_out
from ckptfast.tree.refusal import NeedsPickle


class Atom(NamedTuple):
    """How one type is stored: ``join(*split(value))`` gives the value back.

    ``join`` may raise anything for bad parts.
    """

    tag: str
    cls: type
    split: Callable[[Any], Sequence[Any]]
    join: Callable[..., Any]
    parts: tuple[type, ...] | None = None
    """The exact types of the parts, where ``join`` is not strict enough itself."""


def torch_name(constant: object) -> str:
    """Return the name of a dtype, layout or similar constant, without ``torch.``."""
    return str(constant).removeprefix("torch.")


@functools.cache
def _constants(cls: type) -> dict[str, Any]:
    """Return all of torch's constants of one class, such as its dtypes, by name."""
    return {torch_name(value): value for value in list(vars(torch).values()) if type(value) is cls}


def torch_constant(cls: type, name: str) -> Any:
    """Return a dtype, layout or similar constant by name, or raise if this torch lacks it.

    It avoids ``getattr(torch, name)``, which could import a module.
    """
    if name not in _constants(cls):
        raise UnsupportedTypeError(
            f"torch {torch.__version__} has no {cls.__name__} {name[:80]!r}. Load the checkpoint "
            f"with the version of torch that saved it, or {leave_out()}."
        )
    return _constants(cls)[name]


def _constant_atom(tag: str, cls: type) -> Atom:
    """Return the atom of a class of torch's constants, which are stored by name."""
    join = functools.partial(torch_constant, cls)
    return Atom(tag, cls, lambda value: [torch_name(value)], join, (str,))


def _text_atom(tag: str, cls: type) -> Atom:
    """Return the atom of a class whose values are stored as their ``str``."""
    return Atom(tag, cls, lambda value: [str(value)], cls, (str,))


_zone_keys = functools.cache(zoneinfo.available_timezones)


def _split_zone(zone: zoneinfo.ZoneInfo) -> list[str]:
    """Return the parts of a time zone, which is stored by its standard name."""
    if zone.key not in _zone_keys():
        raise NeedsPickle("its time zone has no standard name", "Convert it to UTC")
    return [zone.key]


def _join_zone(key: str) -> zoneinfo.ZoneInfo:
    """Return the time zone of a stored name, or raise if this machine does not know it."""
    if key not in _zone_keys():  # ZoneInfo would make a file path and an import of any key.
        raise UnsupportedTypeError(
            f"this machine does not know the time zone {key[:80]!r}. Install the tzdata package."
        )
    return zoneinfo.ZoneInfo(key)


def _time_fields(value: time | datetime) -> list[Any]:
    """Return the fields of a time of day: hour, minute, second, microsecond, zone and fold."""
    return [value.hour, value.minute, value.second, value.microsecond, value.tzinfo, value.fold]


def _join_size(*sizes: int) -> torch.Size:
    """Return a ``torch.Size`` of stored numbers, after checking that they fit."""
    if not all(type(size) is int and -(1 << 63) <= size < 1 << 63 for size in sizes):
        raise ValueError("a size is not a 64-bit integer")
    return torch.Size(sizes)


_TABLE = (
    Atom("int", int, lambda value: [f"{value:x}"], lambda text: int(text, 16), (str,)),
    Atom(
        "float",
        float,
        lambda value: [struct.pack(">d", value).hex()],
        lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
        (str,),
    ),
    Atom(
        "str",
        str,
        lambda value: [value.encode(errors="surrogatepass").hex()],
        lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
        (str,),
    ),
    Atom("complex", complex, lambda value: [value.real, value.imag], complex, (float, float)),
    Atom("range", range, lambda value: [value.start, value.stop, value.step], range, (int,) * 3),
    Atom("slice", slice, lambda value: [value.start, value.stop, value.step], slice),
    Atom("numpy_str", np.str_, lambda value: [str.__str__(value)], np.str_, (str,)),
    Atom("numpy_bytes", np.bytes_, lambda value: [bytes(value)], np.bytes_, (bytes,)),
    _text_atom("path", type(pathlib.Path())),
    _text_atom("pure_posix_path", pathlib.PurePosixPath),
    _text_atom("pure_windows_path", pathlib.PureWindowsPath),
    Atom("date", date, lambda value: [value.year, value.month, value.day], date, (int,) * 3),
    Atom("time", time, _time_fields, lambda *parts: time(*parts[:-1], fold=parts[-1])),
    Atom(
        "datetime",
        datetime,
        lambda value: [value.year, value.month, value.day, *_time_fields(value)],
        lambda *parts: datetime(*parts[:-1], fold=parts[-1]),
    ),
    Atom(
        "timedelta",
        timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        timedelta,
        (int,) * 3,
    ),
    Atom("timezone", timezone, lambda value: value.__getinitargs__(), timezone),
    Atom("zoneinfo", zoneinfo.ZoneInfo, _split_zone, _join_zone, (str,)),
    _constant_atom("dtype", torch.dtype),
    _constant_atom("layout", torch.layout),
    _constant_atom("memory_format", torch.memory_format),
    _constant_atom("qscheme", torch.qscheme),
    _text_atom("device", torch.device),
    Atom("size", torch.Size, list, _join_size),
    _text_atom("torch_version", TorchVersion),
)
BY_TYPE = {atom.cls: atom for atom in _TABLE}
BY_TAG = {atom.tag: atom for atom in _TABLE}
