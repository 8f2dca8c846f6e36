"""The state of the global random number generators."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ckptfast.errors import StateMismatchError, warn
from ckptfast.tree.generators import check_position


class RNGState:
    """The global generators of Python, NumPy and torch (CPU and CUDA), as state to checkpoint.

    It holds nothing itself: a save reads the generators as they are then, and ``restore`` sets
    them. Each rank keeps its own. Saving never initialises CUDA.
    """

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        state = {
            "python": {
                "version": version,
                "words": torch.from_numpy(np.array(words, np.int64)),
                "gauss": gauss,
            },
            "numpy": _arrays_to_tensors(np.random.get_state(legacy=False)),
            "torch": torch.get_rng_state(),
            "cuda": [],
        }
        if torch.cuda.is_initialized():
            state |= {"cuda": torch.cuda.get_rng_state_all(), "device": torch.cuda.current_device()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set every generator, or none. The tensors of ``state`` may be on any device."""
        before = self.state_dict()
        try:
            _set(state)
        except (
            AttributeError,
            LookupError,
            OverflowError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            _set(before)
            raise StateMismatchError(
                f"The saved state does not fit the random number generators ({error!r}). It must "
                "be all that an RNGState saved; leave it out to keep the generators as they are."
            ) from error
        saved = len(state["cuda"])
        if saved and saved > (present := _gpus()):
            warn(
                f"The checkpoint holds the generators of {saved} CUDA devices, but this process "
                f"has {present}. Those of the absent devices were skipped."
            )

    def __repr__(self) -> str:
        return "RNGState()"


def _gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _set(state: Mapping[str, Any]) -> None:
    python, numpy = state["python"], _tensors_to_arrays(state["numpy"])
    check_position(numpy)
    random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
    np.random.set_state(numpy)
    torch.set_rng_state(state["torch"].cpu())
    if len(state["cuda"]) and _gpus():
        # Left to itself, torch would apply an earlier manual_seed after these, when CUDA starts.
        torch.cuda.init()
        for device, saved in enumerate(state["cuda"][: _gpus()]):
            torch.cuda.set_rng_state(saved.cpu(), device)
        if (used := state.get("device", 0)) >= _gpus():  # The run has moved to another device.
            torch.cuda.set_rng_state(state["cuda"][used].cpu(), torch.cuda.current_device())


def _arrays_to_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrays_to_tensors(item) for key, item in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _tensors_to_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tensors_to_arrays(item) for key, item in value.items()}
    return value.cpu().numpy() if isinstance(value, torch.Tensor) else value
