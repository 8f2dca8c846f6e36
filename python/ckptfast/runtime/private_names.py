"""Checks that a framework still has the private names that an adapter relies on.

A name is written as ``module:attribute``. A function that ckptfast overrides or calls may be
followed by the parameters that it must take first.
"""

from __future__ import annotations

import inspect
import pkgutil
import sys
from collections.abc import Iterable

from ckptfast.errors import UnsupportedTypeError


def require(names: Iterable[str], feature: str, alternative: str) -> None:
    """Raise ``UnsupportedTypeError`` for the first name that the installed library lacks."""
    for name in names:
        if not _exists(name):
            raise _refusal(name.replace(":", "."), feature, alternative)


def require_attributes(owner: object, names: Iterable[str], feature: str, alternative: str) -> None:
    """The same, for attributes that only an instance of a library's class has."""
    for name in names:
        if not hasattr(owner, name):
            bases = (c for c in type(owner).__mro__ if not c.__module__.startswith("ckptfast."))
            cls = next(bases)
            raise _refusal(f"{cls.__module__}.{cls.__name__}.{name}", feature, alternative)


def _refusal(name: str, feature: str, alternative: str) -> UnsupportedTypeError:
    library = name.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    return UnsupportedTypeError(
        f"ckptfast's {feature} needs {name}, which {library} {version} does not have. Upgrade "
        f"ckptfast, install another version of {library}, or use {alternative}."
    )


def _exists(name: str) -> bool:
    path, _, parameters = name.removesuffix(")").partition("(")
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return False
    if not parameters:
        return True
    wanted = parameters.split(", ")
    return [p for p in inspect.signature(found).parameters if p != "self"][: len(wanted)] == wanted
