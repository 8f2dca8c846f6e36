"""Saves and rebuilds dataclasses, named tuples, enums and instances of other trusted classes.

An ``INSTANCE`` or ``ENUM`` node names its class. If this process does not trust that class, a load
gives a stand-in with the same fields. A restore passes the classes of its live objects to
``build``, which may use those without further trust.
"""

from __future__ import annotations

import copyreg
import enum
import pkgutil
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

from ckptfast.errors import UnsupportedTypeError, leave_out, warn
from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.schema import NewerFormatError
from ckptfast.format.walk import SCALARS, tag_of
from ckptfast.tree import registry
from ckptfast.tree.registry import default_coding, is_named_tuple, name_for, registration_of

DATACLASS, NAMED_TUPLE, OBJECT = "dataclass", "namedtuple", "object"


class StandIn(types.SimpleNamespace):
    """The fields of a saved dataclass whose class is not trusted in this process."""

    __slots__ = ("_saved_class",)
    _saved_class: str

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, StandIn) and kind_of(type(other)) != DATACLASS:
            return False
        return (saved_name(other), fields_of(other)) == (self._saved_class, vars(self))

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(vars(self).values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return stand_in, (self._saved_class, DATACLASS, vars(self))

    def __repr__(self) -> str:
        return f"<stand-in for {self._saved_class}: {vars(self)}>"


class TupleStandIn(tuple[Any, ...]):
    """The fields of a saved named tuple whose class is not trusted in this process."""

    _saved_class: str
    _fields: tuple[str, ...]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: Any) -> Any:
        return stand_in(self._saved_class, NAMED_TUPLE, self._asdict() | changes)

    def __repr__(self) -> str:
        """Return the text that the real class would give, since it names a key in paths."""
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{self._saved_class.rpartition('.')[2]}({fields})"


class MemberStandIn:
    """A saved member of an enum that is not trusted in this process. It equals that member."""

    def __init__(self, saved_class: str, name: str | None, value: Any, is_value: bool) -> None:
        self._saved_class, self._is_value = saved_class, is_value
        self.name, self.value = name, value

    def __eq__(self, other: Any) -> bool:
        if self._is_value:
            return bool(self.value == (other.value if type(other) is MemberStandIn else other))
        if not isinstance(other, enum.Enum | MemberStandIn):
            return False
        return saved_name(other) == self._saved_class and member_parts(other) == member_parts(self)

    def __hash__(self) -> int:
        return hash(self.value if self._is_value else self.name)

    def __repr__(self) -> str:
        return f"<{self._saved_class.rpartition('.')[2]}.{self.name}: {self.value!r}>"


STAND_INS = (StandIn, TupleStandIn, MemberStandIn)


def class_name(node: Node) -> str | None:
    """Return the class name in an ``INSTANCE``, ``ENUM`` or ``SUBCLASS`` node, or else ``None``."""
    if tag_of(node) in (tags.INSTANCE, tags.ENUM, tags.SUBCLASS):
        match node.get("a"):
            case {"class": str(name)}:
                return name
    return None


def saved_name(value: Any) -> str:
    """Return the name under which the class of a value, or of a stand-in's original, is stored."""
    return value._saved_class if isinstance(value, STAND_INS) else name_for(type(value))


def kind_of(cls: type) -> str | None:
    """Return ``DATACLASS`` or ``NAMED_TUPLE`` if a class is saved by its fields, or ``None``."""
    if cls is TupleStandIn or is_named_tuple(cls):
        return NAMED_TUPLE
    if cls is StandIn or (not issubclass(cls, enum.Enum) and default_coding(cls) is not None):
        return DATACLASS
    return None


def fields_of(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass, a named tuple or a stand-in for one, by name."""
    if isinstance(value, StandIn):
        return vars(value)
    if isinstance(value, TupleStandIn):
        return value._asdict()
    coding = default_coding(type(value))
    assert coding is not None
    fields: dict[str, Any] = coding[0](value)
    return fields


def member_parts(member: Any) -> list[Any]:
    """Return what is stored of an enum member, as a list of three.

    Those are its name, its value if that is plain, and whether it equals that value, as in an
    ``IntEnum``.
    """
    value = member.value if _is_plain(member.value) else None
    if isinstance(member, MemberStandIn):
        return [member.name, value, member._is_value]
    return [member.name, value, isinstance(member, int | float | str) and value is not None]


def _is_plain(value: Any) -> bool:
    """Return whether a value is a scalar, or a tuple of plain values."""
    return type(value) in SCALARS or (type(value) is tuple and all(map(_is_plain, value)))


def member_of(cls: Any, name: Any, value: Any) -> Any:
    """Return an enum's member by its saved name, or a ``Flag`` by its saved value."""
    if not issubclass(cls, enum.Enum):
        raise TypeError("it is not an enum")
    return cls(value) if issubclass(cls, enum.Flag) else cls[name]


def reduce(value: Any) -> dict[str, Any] | None:
    """Return the parts of an object's ``__reduce_ex__`` by name, to save it without a pickle.

    Return ``None`` if it would need any callable other than its own class to be rebuilt.
    """
    try:
        recipe = value.__reduce_ex__(2)
        padded: list[Any] = [*recipe, None, None, None, None]
        maker, args, state, items, pairs, setter = padded[:6]
    except Exception:
        return None
    if type(recipe) is not tuple or setter is not None:
        return None
    if maker is vars(copyreg)["__newobj__"] and args[0] is type(value):
        parts: dict[str, Any] = {"new": args[1:]}
    elif maker is type(value):
        parts = {"call": args}
    else:
        return None
    rest = {"items": items and list(items), "pairs": pairs and dict(pairs), "state": state}
    return parts | {key: part for key, part in rest.items() if part is not None}


def _from_reduced(cls: Any, parts: dict[str, Any]) -> Any:
    """Rebuild an instance from the parts that ``reduce`` gave, as pickle would.

    The parts come from a file, so it refuses whatever a real save of this class could not have
    asked for.
    """
    registration = registration_of(cls)
    if (registration is not None and registration.custom) or hasattr(cls, "state_dict"):
        raise TypeError("its instances are saved in another way")
    reduces = (cls.__reduce__, cls.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__)
    if "call" in parts and not reduces:
        raise TypeError("its instances are not made by calling it")
    instance = cls(*parts["call"]) if "call" in parts else cls.__new__(cls, *parts["new"])
    for item in parts.get("items", ()):
        instance.append(item)
    for key, item in parts.get("pairs", {}).items():
        instance[key] = item
    if (state := parts.get("state")) is None:
        return instance
    if hasattr(cls, "__setstate__"):
        instance.__setstate__(state)
        return instance
    state, slots = state if type(state) is tuple else (state, None)
    if state:
        vars(instance).update(state)
    for name, item in (slots or {}).items():
        if not isinstance(getattr(cls, name), types.MemberDescriptorType):
            raise ValueError(f"{name!r} is not a slot")
        object.__setattr__(instance, name, item)
    return instance


def instance_of(cls: Any, kind: str, fields: dict[str, Any]) -> Any:
    """Rebuild a dataclass, a named tuple or another object of a trusted class from its fields."""
    if kind == OBJECT:
        return _from_reduced(cls, fields)
    coding = default_coding(cls)
    if coding is None or kind_of(cls) is None:
        raise TypeError(f"it is not a {kind}")
    return coding[1](fields)


def stand_in(name: str, kind: str, fields: dict[str, Any]) -> Any:
    """Return a stand-in with the fields of a dataclass or named tuple of an untrusted class."""
    if any(type(key) is not str or key.startswith("__") for key in fields):
        raise ValueError("a field has an impossible name")
    result: Any = TupleStandIn(fields.values()) if kind == NAMED_TUPLE else StandIn()
    vars(result).update(fields)
    if kind == NAMED_TUPLE:
        if any(key.startswith("_") for key in fields):
            raise ValueError("a field has an impossible name")
        result._fields = tuple(fields)
    result._saved_class = name
    return result


_MOST_WORDS = 32
_HOW_TO_TRUST = (
    "ckptfast.register(cls) or torch.serialization.add_safe_globals([cls]) before loading (if a "
    "class has moved, give register the old name=)"
)


class Classes:
    """Finds the classes that one call of ``build`` may use, and makes their instances.

    They are the ``given`` ones, the trusted ones, and with ``may_import`` any that can be imported.
    """

    def __init__(self, given: Mapping[str, type], may_import: bool = False) -> None:
        self.untrusted: set[str] = set()
        """The names of the classes whose instances became stand-ins."""
        self._found: dict[str, Any] = dict(given)
        self._may_import = may_import
        self._required = False

    def _find(self, name: str) -> Any:
        """Return the class or function of a saved name if it may be used, or else ``None``."""
        if name not in self._found:
            self._found[name] = registry.trusted(name)
            if self._found[name] is None and self._may_import:
                with suppress(AttributeError, ImportError, ValueError):
                    self._found[name] = pkgutil.resolve_name(name)
        return self._found[name]

    def named(self, name: str) -> Any:
        """Return the class or function of a saved name, or else an inert placeholder."""
        found = self._find(name)
        return found if callable(found) else registry.resolve(name)

    @contextmanager
    def required(self) -> Iterator[None]:
        """Forbid stand-ins within the block, since what is built there needs the real classes."""
        before, self._required = self._required, True
        try:
            yield
        finally:
            self._required = before

    def make(
        self, name: str, real: Callable[[Any], Any], fallback: Callable[[], Any] | None = None
    ) -> Any:
        """Return ``real(cls)`` for the class of a saved name, or ``fallback()`` if it is not
        trusted.
        """
        if isinstance(cls := self._find(name), type):
            try:
                return real(cls)
            except MemoryError:
                raise
            except Exception as error:
                raise UnsupportedTypeError(
                    f"the class {name[:200]!r} does not accept what was saved ({error!r}). Load it "
                    f"with the version of the class that saved it, or {leave_out()}."
                ) from error
        if fallback is None or self._required:
            raise UnsupportedTypeError(
                f"its class {name[:200]!r} is not trusted in this process, and a checkpoint "
                f"imports nothing. Import it and call {_HOW_TO_TRUST}, or {leave_out()}."
            )
        self.untrusted.add(name)
        return fallback()

    def instance(self, name: str, kind: str, fields: dict[str, Any]) -> Any:
        """Return an instance of the named class with these fields, or a stand-in for it."""
        if kind not in (DATACLASS, NAMED_TUPLE, OBJECT):
            raise NewerFormatError(f"the tree holds an instance of the kind {kind[:80]!r}")
        return self.make(
            name,
            lambda cls: instance_of(cls, kind, fields),
            None if kind == OBJECT else lambda: stand_in(name, kind, fields),
        )

    def member(self, name: str, parts: list[Any]) -> Any:
        """Return the member of the named enum that ``parts`` describe, or a stand-in for it."""
        # Programs compare members with ``is``, which a stand-in would fail without an error.
        if name not in self._found and (member := _imported_member(name, parts[0])) is not None:
            return member
        return self.make(
            name,
            lambda cls: member_of(cls, *parts[:2]),
            lambda: MemberStandIn(name, *parts),
        )

    def decode(self, name: str, value: Any) -> Any:
        """Return what the ``decode`` function that is registered under a name makes of a saved
        value.
        """
        registration = registry.registration_named(name)
        if registration is None or registration.decode is None:
            raise UnsupportedTypeError(
                f"its class was registered as {name[:200]!r} when it was saved, but is not now. "
                f"Call ckptfast.register with that name first, or {leave_out()}."
            )
        try:
            return registration.decode(value)
        except Exception as error:
            raise UnsupportedTypeError(
                f"the class registered as {name!r} does not accept what was saved ({error!r}). "
                "Register it with a decode function that does."
            ) from error


def imported_class(name: str) -> type | None:
    """Look a class up in the modules that this process has already imported. No code is run."""
    words = name.split(".", _MOST_WORDS)
    for count in range(1, len(words)):
        module = sys.modules.get(".".join(words[:count]))
        found = vars(module).get(words[count]) if type(module) is types.ModuleType else None
        for word in words[count + 1 :]:
            found = vars(found).get(word) if isinstance(found, type) else None
        if isinstance(found, type):
            return found
    return None


def _imported_member(name: str, member: str | None) -> enum.Enum | None:
    """Return a member of an untrusted enum that is already imported, or else ``None``."""
    found = imported_class(name) if registry.trusted(name) is None else None
    if isinstance(found, enum.EnumMeta) and member is not None:
        return cast(enum.Enum | None, found.__members__.get(member))
    return None


def warn_of_stand_ins(names: Collection[str]) -> None:
    """Warn that the instances of these classes were loaded as stand-ins, if there are any."""
    if names:
        shown = ", ".join(name[:200] for name in sorted(names)[:20])
        warn(
            f"These classes are not trusted in this process, so their instances were loaded as "
            f"stand-ins with the same fields: {shown}. To get the classes, call {_HOW_TO_TRUST}."
        )
