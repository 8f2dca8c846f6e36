"""Keeps the classes and functions that a checkpoint may name. Nothing else is ever looked up."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar, overload

import numpy as np
import torch

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format.walk import SCALARS
from ckptfast.markers import FlatShard, PerRank, Sharded
from ckptfast.tree import atoms

C = TypeVar("C", bound=Callable[..., Any])


class Registration(NamedTuple):
    """What ``register`` was told about a class or function.

    ``encode`` and ``decode`` are ``None`` if instances are not saved through them.
    """

    target: Any
    name: str
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None
    custom: bool = False
    """Whether the user gave the two functions, so that nothing else can make an instance."""


@dataclass(frozen=True)
class UnresolvedName:
    """Stands for a saved class or function that is not registered in this process."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedTypeError(
            f"{self.name!r} was loaded from a checkpoint as a name only. To get the class or "
            f"function itself, call ckptfast.register(it, name={self.name!r}) before loading."
        )


def qualified_name(target: Any) -> str:
    """Return ``module.qualname`` of a class or function."""
    return f"{getattr(target, '__module__', None) or 'builtins'}.{target.__qualname__}"


_CONTAINERS = (
    *(list, tuple, dict, set, frozenset),
    *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
)
BUILT_IN_ENCODINGS = {
    *(*SCALARS, *atoms.BY_TYPE, *_CONTAINERS, bytes, bytearray, PerRank, Sharded, np.ndarray),
    *(argparse.Namespace, types.SimpleNamespace, torch.Tensor, torch.nn.Parameter, torch.Generator),
    FlatShard,
}
"""The classes that ``flatten`` saves without consulting the registry, besides ``Stages``."""
_BUILT_IN: dict[str, Any] = {
    qualified_name(cls): cls for cls in (bool, int, float, complex, str, bytes, *_CONTAINERS)
}
_NOT_ONLY_FIELDS = (*_CONTAINERS, str, bytes, int, float, np.ndarray, torch.Tensor, UnresolvedName)
_by_target: dict[Any, Registration] = {}
_by_name: dict[str, Registration] = {}
_by_qualified_name: dict[str, Any] = {}


@overload
def register(
    cls: C,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
) -> C: ...


@overload
def register(
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
) -> Callable[[C], C]: ...


def register(
    cls: Any = None,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
) -> Any:
    """Trust a class or a function, so that it and its instances save and load without pickle.

    ``name`` is what the checkpoint stores, ``module.qualname`` by default. A class that has a name
    of its own is free to move. ``encode`` turns an instance into any value that can be saved, and
    ``decode`` turns that value back. Most classes need neither::

        @ckptfast.register
        class Vocabulary: ...

        ckptfast.register(Config, name="myapp.Config")
        ckptfast.register(Fraction, encode=str, decode=Fraction)

    Subclasses are registered separately. Returns ``cls``, or without it, a decorator.
    """
    if cls is None:
        return functools.partial(register, name=name, encode=encode, decode=decode)
    if not callable(cls) or not hasattr(cls, "__qualname__"):
        raise TypeError(f"register takes a class or a function, not {cls!r}")
    if name is None:
        name = qualified_name(cls)
        if cls.__qualname__.endswith("<lambda>"):
            raise ValueError("a lambda has no name of its own, so register needs name=")
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError(f"name must be a printable string that is not empty, not {name!r}")
    custom = encode is not None or decode is not None
    if custom:
        if not (isinstance(cls, type) and callable(encode) and callable(decode)):
            raise TypeError("encode and decode are functions that go together, and with a class")
        # The module of Stages imports this one.
        if cls in BUILT_IN_ENCODINGS or cls.__module__ == "ckptfast.tree.stages":
            raise ValueError(
                f"ckptfast already saves {qualified_name(cls)}; that cannot be changed"
            )
    elif isinstance(cls, type):
        encode, decode = default_coding(cls) or (None, None)
    # A class that is defined again, as in a notebook, takes over its old name.
    holder = _by_name[name].target if name in _by_name else _BUILT_IN.get(name, cls)
    if qualified_name(holder) != qualified_name(cls):
        raise ValueError(f"the name {name!r} is already registered, for {qualified_name(holder)}")
    _by_target[cls] = _by_name[name] = Registration(cls, str(name), encode, decode, custom)
    _by_qualified_name[qualified_name(cls)] = cls
    return cls


def registration_of(target: Any) -> Registration | None:
    """Return what ``register`` was told about a class or function, or ``None``."""
    return _by_target.get(target)


def registration_named(name: str) -> Registration | None:
    """Return the registration for a saved name, or ``None``.

    An enum, named tuple or dataclass that is trusted in another way gets a default one.
    """
    if name in _by_name:
        return _by_name[name]
    cls = trusted(name)
    coding = default_coding(cls) if isinstance(cls, type) else None
    return None if coding is None else Registration(cls, name, *coding)


def name_for(cls: type) -> str:
    """Return the name under which the instances of a class are stored."""
    return _by_target[cls].name if cls in _by_target else qualified_name(cls)


def safe_globals() -> dict[str, Any]:
    """Return all that was given to ``torch.serialization.add_safe_globals``, by name."""
    found = {}
    for item in torch.serialization.get_safe_globals():
        target, *aliases = item if isinstance(item, tuple) else (item,)
        own = [qualified_name(target)] if hasattr(target, "__qualname__") else []
        found.update(dict.fromkeys([*own, *aliases], target))
    return found


def is_trusted(cls: type) -> bool:
    """Return whether a class was given to ``register`` or to torch's ``add_safe_globals``."""
    return cls in _by_target or any(
        (item[0] if isinstance(item, tuple) else item) is cls
        for item in torch.serialization.get_safe_globals()
    )


def trusted(name: str) -> Any:
    """Return the trusted class or function of this name, or ``None``."""
    if name in _by_name:
        return _by_name[name].target
    return _by_qualified_name[name] if name in _by_qualified_name else safe_globals().get(name)


def resolve(name: str) -> Any:
    """Return the built-in or trusted class or function of a name, or else an ``UnresolvedName``."""
    found = _BUILT_IN[name] if name in _BUILT_IN else trusted(name)
    return UnresolvedName(name) if found is None else found


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_asdict")


def default_coding(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None:
    """Return ``encode`` and ``decode`` for an enum, named tuple or dataclass, or else ``None``."""
    if issubclass(cls, enum.Flag):
        return (lambda member: member.value), cls
    if issubclass(cls, enum.Enum):
        return (lambda member: member.name), (lambda name: cls[name])
    if is_named_tuple(cls):
        return (lambda item: dict(item._asdict())), (lambda fields: cls(**fields))
    # The fields are not all there is to a dataclass that is also a container or a module.
    if dataclasses.is_dataclass(cls) and not (
        issubclass(cls, _NOT_ONLY_FIELDS) or hasattr(cls, "state_dict")  # type: ignore[arg-type]
    ):
        return _dataclass_state, functools.partial(_dataclass_from, cls)
    return None


def _dataclass_state(instance: Any) -> dict[str, Any]:
    """Return the fields of a dataclass, and any other attributes that it has been given."""
    names = [field.name for field in dataclasses.fields(instance)]
    state = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    others = getattr(instance, "__dict__", {})
    return state | {name: value for name, value in others.items() if not name.startswith("__")}


def _dataclass_from(cls: Any, state: dict[str, Any]) -> Any:
    """Rebuild a dataclass from its saved fields, with defaults for those that it has gained.

    It skips ``__init__``, since ``__post_init__`` has already had its effect on the state.
    """
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in state:
            continue
        if field.default is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, field.default_factory())
        elif field.init:
            raise ValueError(f"the field {field.name!r} was not saved and has no default")
    for name, value in state.items():
        if name.startswith("__"):
            raise ValueError(f"{name!r} is not a field")
        object.__setattr__(instance, name, value)
    return instance
