"""Makes instances of the classes that a tree names, if this process trusts them."""

from __future__ import annotations

import enum
import pkgutil
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

from ckptfast.errors import UnsupportedTypeError, leave_out, warn
from ckptfast.format.schema import NewerFormatError
from ckptfast.tree import instances, registry

_MOST_WORDS = 32
_HOW_TO_TRUST = (
    "ckptfast.register(cls) or torch.serialization.add_safe_globals([cls]) before loading (if a "
    "class has moved, give register the old name=)"
)


class Classes:
    """The classes of one ``build``."""

    def __init__(self, given: Mapping[str, type], may_import: bool = False) -> None:
        self.untrusted: set[str] = set()
        """Those that got stand-ins."""
        self._found: dict[str, Any] = dict(given)
        self._may_import = may_import
        self._required = False

    def _find(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = registry.trusted(name)
            if self._found[name] is None and self._may_import:
                with suppress(AttributeError, ImportError, ValueError):
                    self._found[name] = pkgutil.resolve_name(name)
        return self._found[name]

    def named(self, name: str) -> Any:
        """The class or function that was saved under a name, or else an inert placeholder."""
        found = self._find(name)
        return found if callable(found) else registry.resolve(name)

    @contextmanager
    def required(self) -> Iterator[None]:
        """Allow no stand-ins, since what is built here goes to code that needs the real thing."""
        before, self._required = self._required, True
        try:
            yield
        finally:
            self._required = before

    def make(
        self, name: str, real: Callable[[Any], Any], stand_in: Callable[[], Any] | None = None
    ) -> Any:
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
        if stand_in is None or self._required:
            raise UnsupportedTypeError(
                f"its class {name[:200]!r} is not trusted in this process, and a checkpoint "
                f"imports nothing. Import it and call {_HOW_TO_TRUST}, or {leave_out()}."
            )
        self.untrusted.add(name)
        return stand_in()

    def instance(self, name: str, kind: str, fields: dict[str, Any]) -> Any:
        if kind not in (instances.DATACLASS, instances.NAMED_TUPLE, instances.OBJECT):
            raise NewerFormatError(f"the tree holds an instance of the kind {kind[:80]!r}")
        return self.make(
            name,
            lambda cls: instances.instance_of(cls, kind, fields),
            None if kind == instances.OBJECT else lambda: instances.stand_in(name, kind, fields),
        )

    def member(self, name: str, parts: list[Any]) -> Any:
        # Programs compare members with ``is``, which a stand-in would fail without an error.
        if name not in self._found and (member := _imported_member(name, parts[0])) is not None:
            return member
        return self.make(
            name,
            lambda cls: instances.member_of(cls, *parts[:2]),
            lambda: instances.MemberStandIn(name, *parts),
        )

    def decode(self, name: str, value: Any) -> Any:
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
    found = imported_class(name) if registry.trusted(name) is None else None
    if isinstance(found, enum.EnumMeta) and member is not None:
        return cast(enum.Enum | None, found.__members__.get(member))
    return None


def warn_of_stand_ins(names: Collection[str]) -> None:
    if names:
        shown = ", ".join(name[:200] for name in sorted(names)[:20])
        warn(
            f"These classes are not trusted in this process, so their instances were loaded as "
            f"stand-ins with the same fields: {shown}. To get the classes, call {_HOW_TO_TRUST}."
        )
