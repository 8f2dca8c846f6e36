"""Runs one job of a training run, with a real process for each rank and faults at chosen calls.

The ranks use only the public API. Faults enter at two seams: the storage calls and
``StoreClient.call``. Each rank appends what it does and hears to one log, which outlives a kill.
"""

from __future__ import annotations

import errno
import json
import multiprocessing
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import ckptfast
from ckptfast.ranks.store_client import StoreClient
from ckptfast.storage.local import LocalLocation
from tests.reliability.harness.tally import require
from tests.support.increments import nudge, weights
from tests.support.storage_calls import WRITES, intercepted
from tests.support.threaded_ranks import ThreadGroup

MIXTURE = -1
"""Stands for the number of a state that is not wholly that of one save."""
_ROWS = 6  # Of the sharded tensor. Any number of ranks in use divides it.
_TIMEOUT, _SHORT_TIMEOUT, _HANG = 15.0, 1.0, 90.0
_KILLED, _GAVE_UP = 70, 71


class Call(NamedTuple):
    """``action`` is "resume", "roll back", "save", "save and wait", "blocking save" or "list"."""

    action: str
    stride: int = 0
    """What it adds to the step."""
    number: int = 0
    """Of a save. The numbers grow through the whole run, and decide the values that are saved."""


class Fault(NamedTuple):
    """It strikes ``rank`` at the ``nth`` request that it can strike, from call ``call`` on.

    ``kill``: the whole job ends at once. ``die``: only this rank does, and the others time out.
    ``delay``, ``stall``: the thread stops for a moment, or for longer than the timeout.
    ``interrupt``: the training thread gets Ctrl-C.
    ``disk``: one request to the storage fails.
    ``full local``, ``full directory``: ``times`` writes to that folder fail.
    """

    kind: str
    rank: int
    call: int
    nth: int
    on_store: bool = False
    """Whether it counts requests to the group's store, and not those to the storage."""
    times: int = 1


@dataclass(frozen=True)
class Job:
    nodes: str
    """A letter for each rank, which names its local folder."""
    incremental: str | None
    calls: tuple[Call, ...]
    faults: tuple[Fault, ...] = ()
    calm_from: int = 0
    """No fault strikes from this call on."""

    @property
    def has_timeouts(self):
        return any(fault.kind in ("die", "stall") for fault in self.faults)


@dataclass(frozen=True)
class Settings:
    """What all jobs of a run have in common."""

    has_directory: bool = True
    has_local: bool = True
    has_links: bool = True
    """Whether the directory has hard links."""
    durable_every: int = 1
    local_copies: int = 1
    keep_last: int | None = None


def values_at(number):
    """Return the whole tensors of a save. From save to save, some stay, some change a little."""
    nudged, sharded = weights(8192, 1), weights(_ROWS * 4096, 2).view(_ROWS, -1)
    nudge(nudged, number // 2)
    nudge(sharded, number)
    return {
        "number": torch.tensor(number),
        "frozen": weights(16384, 0),
        "nudged": nudged,
        "redrawn": weights(4096, number // 3),
        "sharded": sharded,
    }


def number_of(values, rows=slice(None)):
    """Return the number of the save that all of ``values`` are from, or else ``MIXTURE``."""
    expected = values_at(number := int(values["number"]))
    expected["sharded"] = expected["sharded"][rows]
    is_whole = values.keys() == expected.keys() and all(
        values[k].equal(expected[k]) for k in values
    )
    return number if is_whole else MIXTURE


class _Rank:
    def __init__(self, folder, settings, job, rank, store_file, log):
        self._settings, self._job, self._rank, self._log = settings, job, rank, log
        self._directory, self._local = folder / "run", folder / f"node-{job.nodes[rank]}"
        self._group = ThreadGroup(dist.FileStore(store_file, -1), rank, len(job.nodes))
        self._timeout = _SHORT_TIMEOUT if job.has_timeouts else _TIMEOUT
        self._requests = {fault: 0 for fault in job.faults if fault.rank == rank}
        self._call = self._step = 0
        share = _ROWS // len(job.nodes)
        self._rows = slice(rank * share, (rank + 1) * share)
        self._live = self._own_values(0)
        whole = values_at(0)["sharded"].shape
        part = ckptfast.Sharded(self._live["sharded"], whole, (self._rows.start, 0))
        self._state = {**self._live, "sharded": part}

    def _own_values(self, number):
        values = values_at(number)
        return {**values, "sharded": values["sharded"][self._rows].clone()}

    def _set_values(self, number):
        for key, value in self._own_values(number).items():
            self._live[key].copy_(value)

    def _record(self, event, **facts):
        line = json.dumps({"event": event, "rank": self._rank, "call": self._call, **facts})
        os.write(self._log, f"{line}\n".encode())

    def run(self):
        settings, request, link = self._settings, StoreClient.call, LocalLocation.hard_link

        def call_store(client, *args, **kwargs):
            self._before_request("store", "")
            return request(client, *args, **kwargs)

        def hard_link(place, source):
            is_possible = settings.has_links or not Path(str(place)).is_relative_to(self._directory)
            return is_possible and link(place, source)

        with (
            mock.patch.object(StoreClient, "call", call_store),
            mock.patch.object(LocalLocation, "hard_link", hard_link),
            intercepted(self._before_request),
            ckptfast.Checkpointer(
                self._directory if settings.has_directory else None,
                local=self._local if settings.has_local else None,
                durable_every=settings.durable_every,
                local_copies=settings.local_copies,
                keep_last=settings.keep_last,
                incremental=self._job.incremental,
                on_commit=lambda r: self._record("commit", step=r.step, durable=r.durable),
                group=self._group,
                timeout=self._timeout,
            ) as ckpt,
        ):
            for index, call in enumerate(self._job.calls):
                self._call = index
                self._attempt(ckpt, call)

    def _attempt(self, ckpt, call):
        """Make a call and log its outcome. The rank goes on after an error, if it can."""
        self._step = max(0, self._step + call.stride)
        self._record("begin", step=self._step)
        try:
            self._make(ckpt, call)
        except (ckptfast.CheckpointError, KeyboardInterrupt) as error:
            self._record("end", error=type(error).__name__, message=str(error))
            has_lost_a_rank = isinstance(error, ckptfast.CoordinationError) and any(
                fault.kind == "die" for fault in self._job.faults
            )
            if call.action == "resume" or has_lost_a_rank:
                raise SystemExit(_GAVE_UP) from None
        else:
            self._record("end", error=None)

    def _make(self, ckpt, call):
        if call.action == "resume":
            self._step = self._resume(ckpt, None) or 0
        elif call.action == "roll back":
            self._resume(ckpt, self._step)
        elif call.action == "list":
            for step in ckpt.steps():
                self._resume(ckpt, step)
        else:
            self._set_values(call.number)
            try:
                ckpt.save(self._step, self._state, blocking=call.action == "blocking save")
            finally:
                self._set_values(0)  # Training goes on, and the save must not see that.
            if call.action == "save and wait":
                ckpt.wait()

    def _resume(self, ckpt, wanted):
        self._set_values(0)
        step = ckpt.resume(self._state, wanted)
        self._record("resumed", wanted=wanted, step=step, number=number_of(self._live, self._rows))
        return step

    def _before_request(self, action, path):
        for fault in self._requests:
            if fault.call <= self._call < self._job.calm_from and self._fits(fault, action, path):
                self._requests[fault] += 1
                if 0 < self._requests[fault] - fault.nth <= fault.times:
                    self._record("fault", kind=fault.kind, at=f"{action} {path}")
                    self._strike(fault.kind, path)

    def _fits(self, fault, action, path):
        """Return whether the fault can strike this request."""
        is_local = Path(path).is_relative_to(self._local)
        if fault.on_store != (action == "store"):
            return False
        if fault.kind == "interrupt":
            return threading.current_thread() is threading.main_thread()
        if fault.kind == "disk":  # A local file that cannot be read is damaged, and may be lost.
            return action != "committed" and (action in WRITES or not is_local)
        if fault.kind.startswith("full"):
            return action in WRITES and is_local == (fault.kind == "full local")
        return True

    def _strike(self, kind, path):
        if kind in ("kill", "die"):
            os._exit(_KILLED if kind == "kill" else 0)
        if kind == "interrupt":
            raise KeyboardInterrupt
        if kind in ("delay", "stall"):
            time.sleep(0.1 if kind == "delay" else 1.5 * self._timeout)
        else:
            code = errno.EIO if kind == "disk" else errno.ENOSPC
            raise ckptfast.StorageError(code, f"Cannot use {path}: {os.strerror(code)}")


def _run_rank(*args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # torch rebuilds its pool after a fork.
    with suppress(ckptfast.CheckpointError):  # What ``close`` raises promises nothing.
        _Rank(*args).run()
    os._exit(0)


def run_job(folder, settings, job):
    """Return the events of a job in their order. Call it from a process that has no threads.

    As under torchrun, all ranks are killed once one has failed.
    """
    log_file, store_file = folder / "log", folder / "store"
    log = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=_run_rank, args=(folder, settings, job, rank, str(store_file), log)
        )
        for rank in range(len(job.nodes))
    ]
    try:
        for rank in ranks:
            rank.start()
        running, codes = {rank.sentinel: rank for rank in ranks}, set()
        while running and not any(codes):
            ended = wait(running, _HANG)
            require(ended, f"a rank hangs after {log_file.read_text()[-600:]}")
            (rank := running.pop(ended[0])).join()
            codes.add(rank.exitcode)
    finally:
        for rank in filter(lambda rank: rank.pid, ranks):
            rank.kill()
            rank.join()
        os.close(log)
        store_file.unlink(missing_ok=True)
    require(codes <= {0, _KILLED, _GAVE_UP}, f"the ranks ended with {codes}")
    return [json.loads(line) for line in log_file.read_text().splitlines()]
