"""`training_state` with a `Checkpointer`, beside Accelerate's `save_state` and `load_state`."""

from __future__ import annotations

from pathlib import Path

from accelerate import Accelerator

import ckptfast
from benchmarks import files
from benchmarks.calls.jobs import resuming, saving
from benchmarks.calls.runs import flat, with_adamw
from benchmarks.calls.trial import OURS, Clock, Sides, Trial, copy_of, scramble
from benchmarks.training import State
from ckptfast.integrations.accelerate import training_state
from tests.support.identical import check_identical

STOCK = "Accelerate"


class _Job:
    def __init__(self, trial: Trial) -> None:
        self._accelerator = Accelerator(cpu=True)
        self._model, self._optimizer = self._accelerator.prepare(*with_adamw(trial))
        self._state = training_state(self._accelerator)
        self._expected = copy_of(self._tensors())

    def _tensors(self) -> State:
        return flat(self._model.state_dict(), self._optimizer.state_dict())

    def save(self, name: str, clock: Clock, folder: Path) -> None:
        if name == OURS:
            with ckptfast.Checkpointer(folder) as checkpointer:
                checkpointer.resume(self._state)  # It locks the folder, which a job does once.
                with clock:
                    checkpointer.save(1, self._state, blocking=True)
        else:
            with clock:
                self._accelerator.save_state(str(folder))
                files.make_durable(folder)

    def resume(self, name: str, clock: Clock, folder: Path) -> None:
        scramble(self._tensors())
        if name == OURS:
            with clock, ckptfast.Checkpointer(folder) as checkpointer:
                checkpointer.resume(self._state)
        else:
            with clock:
                self._accelerator.load_state(str(folder))
        check_identical(self._tensors(), self._expected)


def accelerate_save(trial: Trial) -> Sides:
    return saving(_Job(trial), STOCK)


def accelerate_resume(trial: Trial) -> Sides:
    return resuming(_Job(trial), STOCK, trial.folder)
