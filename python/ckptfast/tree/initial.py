"""Remembers what modules' unlisted tensors first held, which tells a running mean from a table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ckptfast.tree.checksums import checksum
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modules import Survey
from ckptfast.tree.unlisted import (
    Holding,
    Unlisted,
    held_by,
    survey_without_state,
    unlisted_in,
    values_at,
)

_by_owner = WeakIdKeyDictionary()


@dataclass
class Initial:
    """The first value that ckptfast saw in a buffer or a tensor attribute."""

    checksum: str
    """Empty for a buffer that was ``None``."""
    before_training: bool
    """True if a resume or a restore saw it, and false if a save did."""
    has_changed: bool = False


def initial_of(item: Unlisted) -> Initial | None:
    known: dict[str, Initial] = _by_owner.get(item.owner, {})
    return known.get(item.name)


def set_initial(item: Unlisted, initial: Initial) -> None:
    _by_owner.setdefault(item.owner, {})[item.name] = initial


def checksum_text(value: torch.Tensor | None) -> str:
    """Read the whole tensor: a write to a few rows through ``.data`` leaves no other sign."""
    return "" if value is None else str(checksum(value))


def note_initial_values(state: Any) -> None:
    """Record the buffers of a state that is about to be trained from the start."""

    def note(module: nn.Module) -> Survey:
        found = survey_without_state(module)
        for item in unlisted_in(found):
            if item.holding in (Holding.BUFFER, Holding.ATTRIBUTE) and initial_of(item) is None:
                set_initial(item, Initial(checksum_text(item.value), before_training=True))
        return found._replace(state={})

    for path, value in values_at(state, {()}, note):
        for _, held in held_by(value, path) if is_stateful(value) else ():
            if isinstance(held, nn.Module):
                note(held)
