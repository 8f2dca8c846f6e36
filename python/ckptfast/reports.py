"""What ``inspect``, ``verify``, ``convert`` and ``Checkpointer.status`` return.

They are apart from ``records.py`` because each takes time to define, and a save or load needs none.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ckptfast.records import KeyPath, Problem


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """Where the saves of a ``Checkpointer`` stand, as far as this rank knows."""

    committed_step: int | None
    """The step last committed or resumed."""
    durable_step: int | None
    """The last that has reached the ``directory``. It lags only with ``local``."""
    saving_step: int | None
    """The step of a save that has begun, and has neither committed nor failed."""
    stall_seconds: float
    """How long all of this ``Checkpointer``'s saves have kept training waiting."""
    error: BaseException | None
    """The last failure of a save, a copy or ``on_commit``, until a later save commits."""


@dataclass(frozen=True, kw_only=True)
class ConvertResult:
    """What ``convert`` or ``average`` wrote."""

    source: str
    """For an average, the last one."""
    path: str
    format: str
    tensors: int
    raw_bytes: int
    stored_bytes: int
    left_out: tuple[str, ...]
    """The keys of the values that the format cannot hold."""
    notes: tuple[str, ...]
    """How else the result differs from its source."""


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """One stored tensor. Tied tensors appear once, under their first key."""

    key: KeyPath
    dtype: str
    shape: tuple[int, ...]
    device: str
    raw_bytes: int
    stored_bytes: int


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    """What a checkpoint holds."""

    path: str
    format: str
    """``"ckptfast"``, ``"torch"`` or ``"safetensors"``."""
    format_version: int | None
    created: datetime | None
    writer: Mapping[str, str]
    world_size: int
    metadata: Mapping[str, Any]
    step: int | None
    metrics: Mapping[str, float]
    finite: bool | None
    raw_bytes: int
    stored_bytes: int
    tensors: tuple[TensorInfo, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    """The outcome of reading every byte. It is true when the checkpoint is whole."""

    path: str
    problems: tuple[Problem, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems)) or f"{self.path}: ok"
