"""The ways to checkpoint a live training run, behind one interface."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ckptfast
from benchmarks import files, workloads
from benchmarks.peers import PEERS, dcp_writer
from benchmarks.settings import Settings
from benchmarks.tensors import copy_into, host_buffers, wait_for_device
from benchmarks.training import SEQUENCE, State, Training
from ckptfast.runtime.background import run_in_background
from tests.support.identical import blank_like, check_identical


class Saver(ABC):
    """Saves one checkpoint at a time, each into an empty folder."""

    def __init__(self, run: Training) -> None:
        self.run = run

    @contextmanager
    def into(self, folder: Path) -> Iterator[None]:
        """Set-up that a training script does once, and that is not timed."""
        self.path = folder / "checkpoint"
        yield

    @abstractmethod
    def start(self) -> None:
        """Returns when training may go on."""

    def done(self) -> bool:
        return True

    def finish(self) -> None:  # noqa: B027
        """Returns when the checkpoint is on stable storage."""

    @abstractmethod
    def read_back(self, expected: State) -> State:
        """What was saved, laid out like `expected`."""


class Blocking(Saver):
    def __init__(self, peer: str, run: Training) -> None:
        super().__init__(run)
        self._peer = PEERS[peer]

    def start(self) -> None:
        self._peer.save(self.run.state(), self.path)

    def read_back(self, expected: State) -> State:
        targets = blank_like(expected)
        self._peer.restore(targets, self.path)
        return targets


class Background(Blocking):
    def __init__(self, run: Training) -> None:
        super().__init__("ckptfast", run)
        self._save = ckptfast.save_async  # Imports it, as for DCP, before the first stall.

    def start(self) -> None:
        self._pending = self._save(self.run.state(), self.path)

    def done(self) -> bool:
        return self._pending.done()

    def finish(self) -> None:
        self._pending.result()


class Overlapped(Saver):
    @contextmanager
    def into(self, folder: Path) -> Iterator[None]:
        self._drained: threading.Event | None = None
        with ckptfast.Checkpointer(folder, overlap=True, every_steps=2) as self._checkpointer:
            self._checkpointer.save(1, {})  # Not due. It locks the folder, which a job does once.
            yield

    def start(self) -> None:
        self._checkpointer.save(2, {"model": self.run.model, "optimizer": self.run.optimizer})

    def done(self) -> bool:
        # A Checkpointer can only be waited for, so ask the engine to say when its queue is empty.
        if self._drained is None:
            self._drained = threading.Event()
            run_in_background(self._drained.set)
        return self._drained.is_set()

    def finish(self) -> None:
        self._checkpointer.wait()

    def read_back(self, expected: State) -> State:
        assert self._checkpointer.latest is not None
        saved = ckptfast.load(self._checkpointer.latest)
        state = {}
        for index, (name, _) in enumerate(self.run.model.named_parameters()):
            state[f"model.{name}"] = saved["model"][name]
            for slot, value in saved["optimizer"]["state"][index].items():
                state[f"optimizer.{name}.{slot}"] = value
        return state


class DcpBackground(Blocking):
    """With `reuse`, it stages into buffers that it keeps (pinned, for a GPU)."""

    def __init__(self, run: Training, *, reuse: bool) -> None:
        from torch.distributed.checkpoint.staging import BlockingAsyncStager
        from torch.distributed.checkpoint.state_dict_saver import async_save

        super().__init__("dcp", run)
        self._save = async_save
        self._stager = BlockingAsyncStager(cache_staged_state_dict=True) if reuse else None

    def start(self) -> None:
        state: dict[str, Any] = self.run.state()
        if self._stager is not None and self._stager.state_dict_cache is None:
            # Left to itself it always pins them, which fails without a GPU.
            self._stager.state_dict_cache = dict(host_buffers(state))
        self._future: Any = self._save(
            state, storage_writer=dcp_writer(self.path), async_stager=self._stager, no_dist=True
        )

    def done(self) -> bool:
        return bool(self._future.done())

    def finish(self) -> None:
        self._future.result()
        files.make_durable(self.path)


class PlainCopy(Saver):
    """The floor for a snapshot: no file, only a copy into memory that is already mapped."""

    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._state = run.state()
        self._buffers = host_buffers(self._state)

    def start(self) -> None:
        copy_into(self._buffers, self._state)

    def read_back(self, expected: State) -> State:
        return {key: self._buffers[key].to(tensor.device) for key, tensor in expected.items()}


_SAVERS: Mapping[str, tuple[str, Callable[[Training], Saver]]] = {
    "ckptfast.save_async": ("ckptfast", Background),
    "ckptfast overlapped": ("ckptfast", Overlapped),
    "ckptfast.save": ("ckptfast", partial(Blocking, "ckptfast")),
    "dcp.async_save": ("dcp", partial(DcpBackground, reuse=False)),
    "dcp.async_save, reused buffers": ("dcp", partial(DcpBackground, reuse=True)),
    "torch.save": ("torch.save", partial(Blocking, "torch.save")),
    "plain copy": ("ckptfast", PlainCopy),
}


class Session:
    """A training run, and the savers that take turns to checkpoint it."""

    def __init__(self, settings: Settings, workload: str) -> None:
        self._settings = settings
        self._savers: dict[str, Saver] = {}
        self.run = workloads.load_training(workload, size=settings.size, device=settings.device)
        if settings.device != "cpu":
            self.run.batch = 64
        self.run.step()
        self._expected = blank_like(self.run.state())
        self.raw_bytes = workloads.nbytes(self._expected)
        self.note = f"A step is {self.run.batch * SEQUENCE:,} tokens in fp32."

    def chosen(self, *names: str) -> list[str]:
        return [name for name in names if _SAVERS[name][0] in self._settings.peers]

    def has_used(self, name: str) -> bool:
        return name in self._savers

    @contextmanager
    def checkpoint(self, name: str) -> Iterator[Saver]:
        """For one save. Afterwards, checks that it holds the state as it was on entry."""
        if name not in self._savers:
            self._savers[name] = _SAVERS[name][1](self.run)
        saver = self._savers[name]
        with files.scratch(self._settings.folder) as folder, saver.into(folder):
            copy_into(self._expected, self.run.state())
            wait_for_device(self._settings.device)
            yield saver
            saver.finish()
            check_identical(saver.read_back(self._expected), self._expected)
