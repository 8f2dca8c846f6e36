"""The keywords of ``torch.save`` and ``torch.load``, so that a call needs only its name changed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

SAVE = (
    *("pickle_module", "pickle_protocol"),
    *("_use_new_zipfile_serialization", "_disable_byteorder_record"),
)
LOAD = ("pickle_module", "encoding", "errors", "fix_imports")


def path_of(call: str, path: Any, given: Mapping[str, Any], known: Collection[str]) -> Any:
    """Return the path of a ``save`` or ``load`` call, which may be given as torch's ``f=``.

    ``given`` holds the call's extra keywords. Raise ``TypeError`` for one that is not in ``known``.
    """
    if unknown := given.keys() - {"f", *known}:
        raise TypeError(f"{call}() got an unexpected keyword argument {min(unknown)!r}")
    if (path is None) == (given.get("f") is None):
        raise TypeError(f"{call}() takes one path: a str, a PathLike or a binary file object")
    return given.get("f") if path is None else path
