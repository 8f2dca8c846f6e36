"""Times real saves and loads for ``ckptfast bench``, and suggests settings from the results."""

from __future__ import annotations

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from ckptfast.errors import corrupt
from ckptfast.pipeline.resources import cores
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.operation import Operation
from ckptfast.reading.checkpoint import Checkpoint, Request
from ckptfast.reading.opening import with_checkpoint
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter
from ckptfast.saving.request import (
    Destination,
    SaveOptions,
    SaveRequest,
)
from ckptfast.saving.save import save_now
from ckptfast.storage.base import Location
from ckptfast.storage.local import LocalLocation

_VARIABLES = ("CKPTFAST_IO", "CKPTFAST_THREADS")
_TENSOR_BYTES = 16 << 20
_CLEAR_SPEEDUP = 1.1


@dataclass
class Trial:
    """One combination of settings, and the seconds that each save and load took under it."""

    compression: Compression = "auto"
    environment: Mapping[str, str] = field(default_factory=dict)
    saves: list[float] = field(default_factory=list)
    loads: list[float] = field(default_factory=list)
    stored_bytes: int = 0

    @property
    def name(self) -> str:
        changes = [f"{name}={value}" for name, value in self.environment.items()]
        changes += [f'compression="{self.compression}"'] * (self.compression != "auto")
        return " ".join(changes) or "defaults"

    @property
    def save_seconds(self) -> float:
        return statistics.median(self.saves)

    @property
    def load_seconds(self) -> float:
        return statistics.median(self.loads)

    def to_json(self) -> dict[str, Any]:
        medians = {"save_seconds": self.save_seconds, "load_seconds": self.load_seconds}
        return {"name": self.name, **medians, **vars(self)}


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """All results of one ``ckptfast bench``."""

    path: str
    device: str
    threads: int
    raw_bytes: int
    cold: bool
    """Whether the file was dropped from the page cache before each load."""
    plain_seconds: dict[str, float]
    """The same bytes, moved without the engine."""
    trials: list[Trial]


def run(
    folder: Location, nbytes: int, device: str | None, repeats: int, timeout: float, progress: bool
) -> Measurements:
    """Time saves and loads of ``nbytes`` of tensors in ``folder``, under each setting."""
    where = _device(device)
    local = isinstance(folder, LocalLocation)
    with _environment({}):
        threads = cores()
    trials = [Trial(), Trial("none"), Trial("fast"), Trial("max")]
    if local:
        trials += [Trial("auto", {"CKPTFAST_IO": mode}) for mode in ("buffered", "direct")]
    counts = sorted({max(1, threads // 2), 2 * threads} - {threads})
    trials += [Trial("auto", {"CKPTFAST_THREADS": str(count)}) for count in counts]

    file = folder / f"ckptfast-bench-{os.urandom(4).hex()}.ckpt"
    file.create().abort()  # Fail before the data is made.
    bench = _Bench(_random_tensors(nbytes, where), file, timeout)
    plain: dict[str, list[float]] = defaultdict(list)
    steps = [None, *trials] * repeats  # Interleaved, so that a busy spell hits all alike.
    try:
        bench.time_trial(Trial())  # The first use of the engine and of the device is slow.
        for step in track(steps, "Measuring", console=Console(stderr=True), disable=not progress):
            if step is not None:
                bench.time_trial(step)
                continue
            for name, seconds in bench.time_plain().items():
                plain[name].append(seconds)
    finally:
        file.remove()
    return Measurements(
        path=str(folder),
        device=str(where),
        threads=threads,
        raw_bytes=sum(tensor.nbytes for tensor in bench.tensors),
        cold=local,
        plain_seconds={name: statistics.median(times) for name, times in plain.items()},
        trials=trials,
    )


def suggest(trials: list[Trial]) -> list[str]:
    """Return a sentence of advice for each setting that beat the first trial, the defaults.

    A gain counts if it is large, and showed in every repeat.
    """
    default, *others = trials
    advice = []
    for knob in "compression", *_VARIABLES:
        faster = [
            trial
            for trial in others
            if trial.name.startswith(knob)
            and trial.save_seconds * _CLEAR_SPEEDUP < default.save_seconds
            and max(trial.saves) < min(default.saves)
            and trial.save_seconds + trial.load_seconds
            < default.save_seconds + default.load_seconds
        ]
        if faster:
            best = min(faster, key=lambda trial: trial.save_seconds)
            advice.append(
                f"{'Pass' if knob == 'compression' else 'Set'} {_describe_effect(best, default)}"
            )
    for trial in others:
        smaller = trial.stored_bytes < 0.95 * default.stored_bytes
        affordable = trial.save_seconds < 1.5 * default.save_seconds
        if trial.compression == "fast" and smaller and affordable and "fast" not in "".join(advice):
            advice.append(f"To save space, pass {_describe_effect(trial, default)}")
    return advice


def _describe_effect(trial: Trial, default: Trial) -> str:
    """Return a sentence that compares a trial's speeds and file size with the default's."""
    return (
        f"{trial.name}: saves run at {default.save_seconds / trial.save_seconds:.2f}x the default "
        f"speed and loads at {default.load_seconds / trial.load_seconds:.2f}x, with files "
        f"{trial.stored_bytes / default.stored_bytes:.2f}x the size."
    )


def _device(name: str | None) -> torch.device:
    """Return the named device, or by default the accelerator or CPU. Raise if it is unusable."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"The device {name!r} cannot be used here: {reason}") from None
    return torch.device(name)


def _random_tensors(nbytes: int, device: torch.device) -> list[torch.Tensor]:
    """Return tensors like trained weights: half of ``nbytes`` in bfloat16, half in float32."""
    generator = torch.Generator().manual_seed(0)
    pairs = -(-nbytes // (2 * _TENSOR_BYTES))
    try:
        return [
            torch.empty(nbytes // (2 * pairs * dtype.itemsize))
            .normal_(0, 0.02, generator=generator)
            .to(device, dtype)
            for _ in range(pairs)
            for dtype in (torch.bfloat16, torch.float32)
        ]
    except RuntimeError as error:
        raise ValueError(
            f"{device} has no room for {nbytes} bytes. Pass a smaller --size."
        ) from error


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set ckptfast's tuning variables to exactly ``values`` for the length of the context."""
    before = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


class _Bench:
    """Times writes and reads of one set of tensors through one temporary file."""

    def __init__(self, tensors: list[torch.Tensor], file: Location, timeout: float) -> None:
        self.tensors = tensors
        self._copies = [torch.zeros_like(tensor) for tensor in tensors]
        self._device = tensors[0].device
        self._file, self._timeout = file, timeout

    def _timed(self, call: Callable[[], object]) -> float:
        """Return the seconds that a call takes, including the work that it queues on the device."""
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize(self._device)
        began = time.perf_counter()
        call()
        synchronize(self._device)
        return time.perf_counter() - began

    def _evict(self) -> int:
        """Drop the file from the page cache where that can be done, and return its size."""
        with closing(self._file.open()) as handle:
            if handle.fd is not None:
                with suppress(OSError):
                    os.posix_fadvise(handle.fd, 0, 0, os.POSIX_FADV_DONTNEED)
            return handle.size

    def time_trial(self, trial: Trial) -> None:
        """Time one save and one cold load, add both to ``trial``, and check the loaded values."""

        def fill(checkpoint: Checkpoint) -> None:
            requests = [Request(id_, copy) for id_, copy in enumerate(self._copies)]
            checkpoint.read(requests, Meter(self._timeout))

        options = SaveOptions(compression=trial.compression)
        request = SaveRequest(Operation(None, self._timeout), [Destination(self._file)], options)
        for copy in self._copies:
            copy.zero_()
        with _environment(trial.environment):
            trial.saves.append(self._timed(lambda: save_now(self.tensors, request)))
            trial.stored_bytes = self._evict()
            load = self._timed(lambda: with_checkpoint(self._file, fill, timeout=self._timeout))
            trial.loads.append(load)
        self._file.remove()
        if not all(map(torch.equal, self.tensors, self._copies)):
            raise corrupt(
                f"What was loaded from {self._file} with {trial.name} is not what was saved. Do "
                "not trust this machine's memory or device until that is explained.",
                Problem(file=str(self._file), cause="what was loaded is not what was saved"),
            )

    def time_plain(self) -> dict[str, float]:
        """Return the seconds of a plain device copy, synced write and read of the same bytes."""
        sizes = [tensor.nbytes for tensor in self.tensors]
        on_cpu = self._device.type == "cpu"
        host = torch.zeros(max(sizes), dtype=torch.uint8, pin_memory=not on_cpu)
        memory = host.numpy().data

        def copy() -> None:
            for tensor in self.tensors:
                host[: tensor.nbytes].copy_(tensor.view(torch.uint8), non_blocking=True)

        def write() -> None:
            with self._file.create(sum(sizes)) as handle:
                for size in sizes:
                    handle.write(memory[:size])
                handle.commit()

        def read() -> None:
            with closing(self._file.open()) as handle:
                for offset in range(0, handle.size, len(memory)):
                    handle.read_into(offset, memory[: handle.size - offset])

        seconds = {"memory copy" if on_cpu else "copy to host": self._timed(copy)}
        seconds["plain write"] = self._timed(write)
        self._evict()
        seconds["plain read"] = self._timed(read)
        self._file.remove()
        return seconds
