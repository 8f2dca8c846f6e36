"""Durable saves, and cold and warm loads, of ckptfast and its peers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import ckptfast
from benchmarks import files, workloads
from benchmarks.measure import Figures, interleave, timed
from benchmarks.memory import PeakMemory
from benchmarks.peers import PEERS, Peer, free_leaked, warm_up
from benchmarks.settings import Outcome, Settings
from benchmarks.suites import limits
from benchmarks.tensors import wait_for_device
from benchmarks.training import State
from tests.support.identical import blank_like, check_identical

T = TypeVar("T")

_SMALL_PEERS = ("ckptfast", "torch.save", "torch.save-defaults", "safetensors")
_RAW_WAYS = (("buffered", 2), ("write-back", 2), ("O_DIRECT", 2), ("O_DIRECT", 8))


def run(settings: Settings, workload: str) -> Outcome:
    state = workloads.load(workload, size=settings.size, device=settings.device)
    caches = ["warm"] if settings.in_memory else ["cold", "warm"]
    trial = _Trial(settings, state, blank_like(state), caches)
    if settings.in_memory:
        return _compare(trial, settings.peers, {})
    with files.scratch(settings.folder) as folder:
        stored = ckptfast.save(state, folder / "checkpoint").stored_bytes
    ways = limits.disk_contestants(settings, stored, _RAW_WAYS)
    outcome = _compare(trial, settings.peers, {f"raw disk, {k}": v for k, v in ways.items()})
    outcome.notes.append("The raw disk gets as many bytes as ckptfast stores, on xN threads.")
    return outcome


def run_small(settings: Settings, workload: str) -> Outcome:
    """Many small tensors. The time goes on tensors, not on the disk, so loads are warm only."""
    state = {k: v.to(settings.device) for k, v in workloads.small(settings.small_count).items()}
    peers = [name for name in settings.peers if name in _SMALL_PEERS]
    outcome = _compare(_Trial(settings, state, None, ["warm"]), peers, {})
    outcome.notes.insert(0, f"{len(state):,} tensors.")
    return outcome


def _compare(
    trial: _Trial, peers: Sequence[str], raw: Mapping[str, Callable[[], Figures]]
) -> Outcome:
    contestants = dict(raw)  # Next to the first library, ckptfast, since the disk's rate drifts.
    contestants |= {name: partial(trial.run, PEERS[name]) for name in peers}
    notes = [
        "Settings: " + "; ".join(f"{name}: {PEERS[name].settings}" for name in peers) + ".",
        "Extra memory leaves out mapped files, and buffers kept from earlier calls.",
    ]
    rows = interleave(contestants, trial.settings.repeats)
    return Outcome(rows, workloads.nbytes(trial.state), notes)


class _Trial:
    def __init__(
        self, settings: Settings, state: State, targets: State | None, caches: Sequence[str]
    ) -> None:
        self.settings = settings
        self.state = state
        self._targets = targets
        self._caches = caches
        self._warmed_up: set[Peer] = set()

    def run(self, peer: Peer) -> Figures:
        """One save into an empty folder, and every kind of load of it."""
        if peer not in self._warmed_up:
            self._warmed_up.add(peer)
            warm_up(peer, self.settings.folder, self.settings.device)
        with files.scratch(self.settings.folder) as folder:
            path = folder / "checkpoint"
            _, seconds, extra = self._measure(lambda: peer.save(self.state, path))
            figures = {
                "save_s": seconds,
                "size_percent": 100 * files.stored_bytes(path) / workloads.nbytes(self.state),
                "save_extra_mb": extra,
            }
            for cache in self._caches:
                if self._targets is not None:
                    seconds, extra = self._restore(peer, path, cache, self._targets)
                    figures[f"{cache}_live_s"] = seconds
                    figures["live_extra_mb"] = max(extra, figures.get("live_extra_mb", 0))
                if peer.load is not None:
                    figures[f"{cache}_new_s"] = self._load(peer.load, path, cache)
            return figures

    def _restore(self, peer: Peer, path: Path, cache: str, targets: State) -> tuple[float, float]:
        for target in targets.values():
            target.fill_(1)
        _set_cache(path, cache)
        _, seconds, extra = self._measure(lambda: peer.restore(targets, path))
        free_leaked()
        check_identical(targets, self.state)
        return seconds, extra

    def _load(self, load: Callable[[Path, str], State], path: Path, cache: str) -> float:
        _set_cache(path, cache)
        loaded, seconds, _ = self._measure(lambda: load(path, self.settings.device))
        check_identical(loaded, self.state)
        # A GPU allocator hands the same memory to the next load, which must not find the answer.
        for tensor in loaded.values():
            if tensor.is_cuda:
                tensor.fill_(1)
        return seconds

    def _measure(self, call: Callable[[], T]) -> tuple[T, float, float]:
        """What `call` returned, its seconds, and its extra memory in MB."""
        returned: list[T] = []

        def complete() -> None:
            returned.append(call())
            wait_for_device(self.settings.device)

        wait_for_device(self.settings.device)
        with PeakMemory() as memory:
            seconds = timed(complete)
        return returned[0], seconds, memory.extra / 1e6


def _set_cache(path: Path, cache: str) -> None:
    if cache == "cold":
        files.drop_cache(path)
    else:
        files.fill_cache(path)
