"""Saves any value as a pickle, if the caller allows that. Its tensors stay outside the pickle."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import _weights_only_unpickler as restricted

from ckptfast.errors import UnsupportedTypeError, allow_pickles, leave_out
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor
from ckptfast.tree.refusal import Refusal
from ckptfast.tree.registry import safe_globals


def dumps(value: Any, *, external_tensors: bool) -> tuple[bytes, list[torch.Tensor]]:
    """Return a value's pickle, and the tensors that its persistent ids 1, 2, ... stand for.

    Without ``external_tensors``, the tensors are in the pickle and the list is empty.
    """
    tensors: list[torch.Tensor] = []
    numbers: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            is_plain = type(item) in PLAIN_TENSORS and not item.is_nested
            if not external_tensors or not (is_plain or is_dtensor(item)):
                return None
            if id(item) not in numbers:
                tensors.append(item)
                numbers[id(item)] = len(tensors)
            return numbers[id(item)]

    data = io.BytesIO()
    try:
        Pickler(data, protocol=4).dump(value)
    except Exception as error:
        raise Refusal(
            f"pickle cannot save it either ({error}). Register its class, or leave it out."
        ) from error
    return data.getvalue(), tensors


def loads(
    data: bytes, parts: Sequence[Any], name: str, unpickler: type[pickle.Unpickler] | None
) -> Any:
    """Return the value of a pickle of the class ``name``.

    A persistent id is a position in ``parts``. Without an ``unpickler``, only torch's restricted
    one is used, and only for safe globals.
    """
    base: Any = unpickler
    if base is None:
        if not _needs_only_safe_globals(data):
            raise UnsupportedTypeError(
                f"it is a pickle of {name[:200]!r}, and a pickle can run any code. If you trust "
                f"the checkpoint, {allow_pickles()}; otherwise {leave_out()}."
            )
        base = restricted.Unpickler

    def persistent_load(_: Any, position: Any) -> Any:
        return parts[position[1] if type(position) is tuple else position]

    try:
        reader = type("Unpickler", (base,), {"persistent_load": persistent_load})
        return reader(io.BytesIO(data)).load()
    except Exception as error:
        raise UnsupportedTypeError(
            f"its pickle of {name[:200]!r} does not load ({error!r}). Make the class importable, "
            f"or {leave_out()}."
        ) from error


def _needs_only_safe_globals(data: bytes) -> bool:
    """Return whether a pickle uses any of ``add_safe_globals``, and none that torch forbids."""
    try:
        names = restricted.get_globals_in_pkl(io.BytesIO(data))
    except Exception:  # It is not a pickle that torch would read with weights_only.
        return False
    given = names & safe_globals().keys()
    return bool(given) and names - given <= restricted._get_allowed_globals().keys()
