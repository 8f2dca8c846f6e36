"""A checkpoint manager for torchtitan. See docs/reference/frameworks/torchtitan.md.

It is torchtitan's own manager, with a ``Checkpointer`` in a subfolder for the saves that a run
resumes from. Exports, seed checkpoints and all loads of other formats stay torchtitan's.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torchtitan.components import checkpointer as stock

from ckptfast.errors import (
    CorruptCheckpointError,
    StateMismatchError,
    UnsupportedFormatError,
    log_and_warn,
)
from ckptfast.format.names import STEP_PREFIX
from ckptfast.pipeline.table import Part
from ckptfast.pipeline.writer import Compression
from ckptfast.restoring.restore import restore
from ckptfast.runtime.background import wait_for_copies
from ckptfast.runtime.private_names import require
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.saving.incremental.state import Incremental
from ckptfast.storage import locate
from ckptfast.training.checkpointer import Checkpointer
from ckptfast.training.overlap import deferrable
from ckptfast.training.resume import Resume
from ckptfast.tree.rng import RNGState

__all__ = ["CheckpointManager"]

_HOOKS = (
    *("_save(curr_step, last_step)", "_save_last_step(curr_step)", "_should_save(curr_step)"),
    *("_load_checkpoint(states, checkpoint_id)", "_states_to_load(model_only)", "_close"),
    *("_find_load_step(folder, max_step)", "_parse_step(dirname)", "_create_checkpoint_id(step)"),
    *("_is_resumable_checkpoint(checkpoint_dir)", "_maybe_wait_for_staging"),
)
require(
    (f"torchtitan.components.checkpointer:CheckpointManager.{name}" for name in _HOOKS),
    "checkpoint manager",
    "torchtitan's own",
)

_RUN, _RNG = "ckptfast", "rng"
_GUARD = "step-999999999"
"""torchtitan's own manager takes this for the latest step and fails, where it would start anew."""
_GUARD_METADATA = (
    # To pickle, this names a module, so the sentence ends up in torchtitan's error.
    b"cckptfast saved this run: go on with its CheckpointManager, whose stock_format=True hands "
    b"the run back to torchtitan\nguard\n"
)
_IN_PLACE = stock.MODEL, stock.OPTIMIZER, stock.EMA
"""These are too large to be loaded into new tensors."""


class CheckpointManager(stock.CheckpointManager):  # type: ignore[misc]
    """Saves and resumes a torchtitan run with ckptfast. The trainer builds it from its config.

    ::

        config.checkpointer = CheckpointManager.Config(interval=100, incremental="delta")
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        """torchtitan's options, and those of ``ckptfast.Checkpointer`` that it has no name for."""

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
        incremental: Incremental | None = None
        full_every: int | None = None
        local: str | None = None
        durable_every: int = 1
        local_copies: int = 1
        compression: Compression | None = "auto"
        timeout: float = TIMEOUT
        stock_format: bool = False
        """Resume from either format, but save in torchtitan's, to go back to its own manager."""

    def __init__(self, config: Config, **parts: Any) -> None:
        self._config, self._is_open = config, False
        if dist.get_backend() == "fake":
            raise ValueError(
                "ckptfast needs real ranks, and comm.backend fakes them. Set checkpointer=None for "
                "this dry run."
            )
        theirs = copy.copy(config)
        theirs.exclude_from_loading = [key for key in config.exclude_from_loading if key != _RNG]
        if not config.stock_format:  # It then needs no process group and no thread.
            theirs.async_mode, theirs.keep_latest_k = "disabled", 0
        super().__init__(theirs, **parts)
        if taken := {_RNG, "step"} & self.states.keys():
            raise ValueError(f"ckptfast saves {min(taken)!r} itself: rename that extra state")
        self._generators = _Generators(parts["model_parts"])
        self._folder = locate(self.folder, timeout=config.timeout)
        self._stock_step, self._is_guarded, self._rolls_back = -1, False, False
        self._run = _Run(
            f"{self.folder.rstrip('/')}/{_RUN}",
            keep_last=config.keep_latest_k or None,
            keep_if=self.purge_exempt,
            incremental=config.incremental,
            full_every=config.full_every,
            local=config.local,
            durable_every=config.durable_every,
            local_copies=config.local_copies,
            compression=config.compression,
            timeout=config.timeout,
            allow_pickle=True,  # As in torchtitan, a state may hold any object.
        )
        self._is_open = True
        if config.async_mode == "async_with_pinned_mem":
            self._run.stepped = [*parts["model_parts"], *parts["optimizers"]]

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Resume from ``step`` or the latest, in either format, or else make the initial load."""
        run = self._run
        self._stock_step = theirs = self._find_load_step()
        if step != -1:
            self._rolls_back = step < theirs
            is_ours = not self._is_resumable_checkpoint(self._create_checkpoint_id(step))
            with contextlib.suppress(CorruptCheckpointError):  # torchtitan's step may be whole.
                is_ours = is_ours or step in run.steps()
                # The resume lets it save before the steps that it has.
                self._rolls_back |= is_ours or run.probe()[0] is not None
        else:
            with self._advising():
                (ours, probed), found = run.probe(), run.last_restore
            passed = found.metadata.get("stock_step", -1) if found else -1
            is_ours = ours is not None and theirs <= max(ours, passed)
            self._rolls_back = theirs < passed  # That step is gone, and a new one is not abandoned.
            if not is_ours:  # Otherwise the real resume warns.
                for each in probed.passed_over:
                    log_and_warn(f"Passing over {each}")
                for warning in probed.warnings if theirs == -1 else ():
                    log_and_warn(warning)
            self._check_later_folders(max(theirs, -1 if ours is None else ours))
        if not is_ours:
            return bool(super().load(step))
        states = self._states_to_load(model_only=False)
        wanted = None if step == -1 else step
        # Without select, each rank would read the whole of any state that is left out.
        self._fill(states, lambda targets: run.resume(targets, wanted, select=list(targets)))
        if stock.EMA in self.states.keys() - states.keys():
            self.states[stock.EMA].load_state_dict({})  # It starts again from the weights.
        return True

    def _check_later_folders(self, latest: int) -> None:
        """Warn of steps after ``latest`` that cannot be resumed, or refuse to start beside them."""
        names = self._folder.children_like(STEP_PREFIX)
        steps = {name: self._parse_step(name) for name in names if name != _GUARD}
        later = [name for name, step in steps.items() if step is None or step > latest]
        # A save of torchtitan's that was killed leaves only these.
        unfinished = (".distcp", ".tmp")
        whole = [
            name
            for name in later
            if (self._folder / name).kind() == "file"
            or not all(file.endswith(unfinished) for file in (self._folder / name).children())
        ]
        if whole and latest == -1 and not self.load_only:
            raise UnsupportedFormatError(
                f"{self._folder} has no checkpoint to resume, but it holds {whole[0]}, which is a "
                "model-only export or another tool's checkpoint. To start a new run, set another "
                "checkpointer.folder, and initial_load_path if it should begin with those weights."
            )
        if later and dist.get_rank() == 0:
            log_and_warn(
                f"Passing over {', '.join(sorted(later))} in {self._folder}: a run cannot resume "
                "from an unfinished save or a model-only export."
            )

    def _fill(self, states: dict[str, Any], read: Callable[[dict[str, Any]], object]) -> None:
        """Have ``read`` restore ``states``, and the generators unless the model alone is wanted."""
        targets: dict[str, Any] = {
            key: dict(state.state_dict()) if key in _IN_PLACE else _StateOnly(state)
            for key, state in states.items()
        }
        if len(states) > 1 and _RNG not in self._config.exclude_from_loading:
            targets[_RNG] = self._generators
        with self._advising():
            read(targets)
        for key in filter(states.__contains__, _IN_PLACE):
            states[key].load_state_dict(targets[key])

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        """Add to a restore's error the remedy that torchtitan's options offer."""
        try:
            yield
        except StateMismatchError as error:
            error.add_note(
                "In torchtitan, leave a state out with checkpointer.exclude_from_loading. Another "
                'data-parallel degree needs ["dataloader"], which starts the data again.'
            )
            raise
        except CorruptCheckpointError as error:
            if (step := self._stock_step) != -1:  # Only the user knows if that was abandoned.
                error.add_note(f"To resume from torchtitan's own step, set load_step={step}.")
            raise

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, **how: bool) -> None:
        if how["from_hf"] or self._is_resumable_checkpoint(checkpoint_id):
            super()._load_checkpoint(states, checkpoint_id, **how)
            return
        options: dict[str, Any] = {"group": dist.group.WORLD, "timeout": self._config.timeout}
        options["allow_pickle"] = len(states) > 1
        self._fill(states, lambda targets: restore(targets, checkpoint_id, **options))

    def _find_load_step(self, folder: str = "", max_step: int | None = None) -> int:
        """Return the last step in torchtitan's format that is a seed or holds more than weights."""
        while (step := int(super()._find_load_step(folder, max_step))) > 0:
            place = locate(self._create_checkpoint_id(step, folder), timeout=self._config.timeout)
            if f"{stock.LR_SCHEDULER}.".encode() in (place / ".metadata").read_bytes():
                break  # That pickle lists the keys, and an export has no such key.
            max_step = step - 1
        return step

    def _parse_step(self, dirname: str) -> int | None:
        return None if dirname == _GUARD else super()._parse_step(dirname)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        is_export = curr_step == 0 or (last_step and self.last_save_model_only)
        # Only a step of ours can record that later steps, in either format, are abandoned.
        if is_export and curr_step > 0 and self._rolls_back:
            self._save_ours(curr_step, blocking=True)
        if self._config.stock_format:
            if not is_export and (self._rolls_back or curr_step <= self._stock_step):
                self._save_ours(curr_step, blocking=True)
            super()._save(curr_step, last_step)
            self._hand_back(curr_step)
        elif is_export:
            self._run.wait()
            self._save_last_step(curr_step)
        else:
            self._save_ours(curr_step, last_step or self._config.async_mode == "disabled")
        return True

    def _save_ours(self, step: int, blocking: bool) -> None:
        if not self._is_guarded and dist.get_rank() == 0:
            (self._folder / _GUARD / ".metadata").publish(_GUARD_METADATA)
        self._is_guarded, self._rolls_back = True, False
        states = {key: state.state_dict() for key, state in self.states.items()}
        self._run.save(
            step,
            {**states, _RNG: self._generators, "step": step},
            metadata={"stock_step": self._stock_step},
            blocking=blocking,
        )

    def _hand_back(self, step: int) -> None:
        """Delete the guard, once torchtitan's own manager would resume from ``step``."""
        if dist.get_rank() == 0 and (guard := self._folder / _GUARD).kind():
            super().maybe_wait_for_saving()
            if self._find_load_step() == step:
                (guard / ".metadata").remove()
                guard.remove()

    def maybe_wait_for_saving(self) -> None:
        """Wait until the last save is durable, and raise if it has failed."""
        super().maybe_wait_for_saving()
        self._run.wait()

    def _maybe_wait_for_staging(self) -> None:
        super()._maybe_wait_for_staging()
        wait_for_copies()

    def close(self) -> None:
        """Finish the save in flight, and release the folder. A job that is failing waits less."""
        if self._is_open:
            self._is_open = False
            try:
                super().maybe_wait_for_saving()
                self._run.__exit__(*sys.exc_info())
            finally:
                self._close()

    def __del__(self) -> None:
        """Leave it to the exit to finish a save: torchtitan's would close, on one rank alone."""


class _Run(Checkpointer):
    """A ``Checkpointer`` that is given flat state dicts, and so must be told what is stepped."""

    stepped: list[Any] | None = None
    """The modules and optimizers whose tensors may be copied until the next optimizer step."""

    def probe(self) -> tuple[int | None, Resume]:
        """Return the step that a resume would take, and that resume, which is not announced.

        Only a resume sees the local tier. Asking for the whole state would step optimizers.
        """
        return self._resume({"step": 0}, None, select="step")  # Or it would add the other keys.

    def _overlapped_parts(self, state: Any) -> Callable[[Part], bool] | None:
        defer = deferrable(self.stepped)
        return defer and (lambda part: defer(part._replace(kind="weight")))


class _Generators(RNGState):
    """The global generators, which are restored only on the meshes that saved them.

    torchtitan seeds some ranks alike and others apart, by their places in the mesh.
    """

    def __init__(self, model_parts: list[torch.nn.Module]) -> None:
        weights = (p for part in model_parts for p in part.parameters() if isinstance(p, DTensor))
        meshes = {weight.device_mesh for weight in weights}
        self._meshes = sorted({f"{mesh.mesh_dim_names} {mesh.shape}" for mesh in meshes})

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "meshes": self._meshes}

    def load_state_dict(self, state: Any) -> None:
        if state["meshes"] == self._meshes:
            super().load_state_dict(state)
        else:
            log_and_warn("The parallelism has changed, so the random generators are not restored.")


class _StateOnly:
    """Shows a restore only the state of an object. The engine's attributes are not its state."""

    def __init__(self, owner: Any) -> None:
        self.state_dict, self.load_state_dict = owner.state_dict, owner.load_state_dict
