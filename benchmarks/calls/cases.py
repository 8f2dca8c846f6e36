"""The table of cases. A case's name is its kind and its state, as in ``save/medium-many``."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks.calls.states import Spec
from benchmarks.calls.trial import SAFETENSORS, TORCH, Sides, Trial

_DTYPES = "medium-fp32 medium-fp16 medium-int8 medium-uint8 medium-fp8"
_LAYOUTS = "medium-transposed medium-fp32-channels_last"
_USUAL = f"tiny medium large medium-many {_DTYPES} {_LAYOUTS}"

# For each module of this package, its kinds of case and their states. The frameworks come last,
# so that the other cases run in a process that has not imported them.
TABLE = {
    "functions": {
        "save": f"{_USUAL} large-transposed",
        "save_async": "tiny medium-many medium-transposed large-fp32",
        "load": _USUAL,
        "load_select": "medium medium-many",
        "iter_tensors": "large medium-many",
        "restore": _USUAL,
        "restore_cold": "large",
        "restore_cast": "large",
        "restore_safetensors": "large medium-many",
        "restore_torch": "large medium-many",
        "load_dicts": "large",
        "load_nested_dicts": "large",
        "restore_dicts": "large",
    },
    "tools": {
        "inspect": "tiny medium-many",
        "verify": "tiny medium medium-many",
        "convert_from_safetensors": "medium medium-many",
        "convert_to_safetensors": "medium medium-many",
        "convert_from_torch": "medium",
        "convert_to_torch": "medium",
        "average": "large medium-many",
    },
    "runs": {
        "checkpointer_save": "tiny-fp32 medium-fp32",
        "checkpointer_resume": "tiny-fp32 medium-fp32",
        "checkpointer_lora": "large",
        "restore_chain": "large",
        "restore_dense_chain": "large",
        "follower": "medium",
    },
    "first_calls": {
        "first_load": "large",
        "first_save": "medium",
        "first_save_async": "large-fp32",
    },
    "commands": {
        "command_inspect": "medium",
        "command_ls": "tiny",
        "command_verify": "large",
        "command_diff_equal": "large",
        "command_diff": "medium",
        "command_convert": "medium",
        "command_average": "medium",
        "command_salvage": "medium",
        "command_cp": "large",
        "command_prune": "tiny",
        "command_rollback": "tiny",
    },
    "dcp": {"dcp_save": "medium", "dcp_load": "medium"},
    "accelerate": {"accelerate_save": "medium-fp32", "accelerate_resume": "medium-fp32"},
    "transformers": {
        "pretrained_save": "medium",
        "pretrained_load": "medium",
        "trainer_save": "large-fp32",
        "trainer_save_async": "large-fp32",
        "trainer_resume": "medium-fp32",
    },
    "lightning": {
        "lightning_save": "medium-fp32",
        "lightning_load": "medium-fp32",
        "lightning_load_from_checkpoint": "medium-fp32",
    },
}


@dataclass(frozen=True)
class Goal:
    ratio: float | None = None
    """The least that the peer's time over ours should be."""
    peer: str | None = None
    """Without one, the fastest."""
    seconds: float | None = None
    """The most that ours should take, for a goal that is not a ratio."""


GOALS = {
    "first_load/large": Goal(1.5, TORCH),
    "restore/large": Goal(1.2, SAFETENSORS),
    "restore_cast/large": Goal(1, SAFETENSORS),
    "restore_safetensors/large": Goal(1),
    "restore_torch/large": Goal(1),
    "save/large-transposed": Goal(1.5, TORCH),
    "save/large": Goal(2),
    "average/large": Goal(2),
    "save/tiny": Goal(0.67, TORCH),
    "load/tiny": Goal(1, TORCH),
    "save/medium": Goal(1.5, TORCH),
    "load/medium": Goal(1.5, TORCH),
    "load_nested_dicts/large": Goal(0.5),
    "command_diff_equal/large": Goal(seconds=0.4),
    "first_save_async/large-fp32": Goal(1),
    "checkpointer_lora/large": Goal(1 / 1.3),
    "restore_chain/large": Goal(1 / 1.5),
    "restore_dense_chain/large": Goal(1 / 1.5),
    "load_dicts/large": Goal(1 / 3),
    "trainer_save/large-fp32": Goal(1),
    "trainer_save_async/large-fp32": Goal(5),
}
_MODULES = {kind: module for module, kinds in TABLE.items() for kind in kinds}


@dataclass(frozen=True)
class Case:
    kind: str
    state: str

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.state}"

    @property
    def in_new_process(self) -> bool:
        return _MODULES[self.kind] in ("first_calls", "commands")

    def function(self) -> Callable[[Trial], Sides]:
        module = importlib.import_module(f"benchmarks.calls.{_MODULES[self.kind]}")
        found: Callable[[Trial], Sides] = getattr(module, self.kind)
        return found


CASES = [
    Case(kind, state)
    for kinds in TABLE.values()
    for kind, states in kinds.items()
    for state in states.split()
]


def choose(patterns: Sequence[str]) -> list[Case]:
    """The cases whose name or kind a glob matches. A whole name need not be in the table."""
    chosen = []
    for pattern in patterns:
        found = [c for c in CASES if fnmatchcase(c.name, pattern) or fnmatchcase(c.kind, pattern)]
        kind, _, state = pattern.partition("/")
        if not found and kind not in _MODULES:
            raise ValueError(f"{pattern!r} matches no case: --list prints them")
        if not found:
            Spec.parse(state)
        chosen += found or [Case(kind, state)]
    return list(dict.fromkeys(chosen))
