"""Finds the tensors that a tolerant ``load_state_dict`` leaves unrestored, or throws away.

Before the call, a tensor that is on one side only may be no fault, since a cache grows and shrinks,
and old keys can be translated. The object's ``state_dict()`` after the call shows what happened.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ckptfast.markers import Sharded
from ckptfast.records import KeyPath
from ckptfast.restoring import containers, tensors
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_tensor

_SAMPLED = 256


class KeyDifference:
    """The tensors that only the live state has, and those that only the saved state has.

    Make it before ``load_state_dict`` runs, since that may change both states.
    """

    def __init__(self, live: Any, saved: Any) -> None:
        self._unsaved = {path: (_version(t), _sample(t)) for path, t in _only_in(live, saved)}
        # An object that has no such tensors yet may set the saved ones aside for its first use.
        self._surplus = {path: _sample(t) for path, t in _only_in(saved, live, beside_others=True)}

    def __bool__(self) -> bool:
        return bool(self._unsaved or self._surplus)

    def judge(self, state: Any) -> tuple[dict[KeyPath, Any], list[KeyPath]]:
        """Return the missing tensors and the unexpected keys, given the state after the call."""
        held = dict(tensors_in(state, ()))
        missing = {path: held[path] for path in self._unsaved if path in held}
        unexpected = [path for path in self._surplus if path not in held]
        sources = {self._surplus[path] for path in unexpected}
        translated = {
            path
            for path, tensor in (missing.items() if unexpected else ())
            if (_version(tensor), _sample(tensor)) != self._unsaved[path]
            or _sample(tensor) in sources - {None}
        }
        missing = {path: tensor for path, tensor in missing.items() if path not in translated}
        return missing, [] if translated else unexpected


def is_tensor(value: Any) -> bool:
    """Whether it is a tensor, an array, or an object such as a module that is restored in place."""
    return isinstance(value, torch.Tensor | np.ndarray) or containers.is_owned(value)


def tensors_in(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if is_tensor(value):
        yield path, value
    elif containers.holds(value, is_tensor):
        for label, (_, item) in (containers.items_of(value) or {}).items():
            yield from tensors_in(item, (*path, label))


def _only_in(
    one: Any, other: Any, path: KeyPath = (), *, beside_others: bool = False
) -> Iterator[tuple[KeyPath, Any]]:
    """The tensors of ``one`` for which ``other`` has no key, or has ``None``."""
    if one is other or not containers.holds(one, is_tensor):
        return
    if beside_others and not containers.holds(other, is_tensor):
        return
    if other is None:
        yield from tensors_in(one, path)
    elif (theirs := containers.items_of(other)) is not None:
        for label, (_, item) in (containers.items_of(one) or {}).items():
            here = (*path, label)
            if label in theirs:
                yield from _only_in(item, theirs[label][1], here, beside_others=beside_others)
            else:
                yield from tensors_in(item, here)


def _version(value: Any) -> int | None:
    return value._version if torch.is_tensor(value) and not value.is_inference() else None


def _sample(value: Any) -> str | None:
    """Some of the elements as text, in which NaN equals NaN."""
    if isinstance(value, torch.Tensor | Sharded):
        value = local_tensor(value)
        if type(value) not in PLAIN_TENSORS or value.is_meta or not tensors.is_dense(value):
            return None
    elif not isinstance(value, np.ndarray):
        return None
    flat = value.reshape(-1)
    return repr(flat[:: len(flat) // _SAMPLED + 1].tolist())
