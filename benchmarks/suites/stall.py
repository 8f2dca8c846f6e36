"""How long training stands still for an asynchronous save."""

from __future__ import annotations

import os
import time
from functools import partial

from benchmarks.measure import Figures, interleave, timed
from benchmarks.savers import Overlapped, Saver, Session
from benchmarks.settings import Outcome, Settings
from benchmarks.targets import time_ratio
from benchmarks.tensors import wait_for_stream
from benchmarks.training import Training

# ckptfast's two ways share one arena, which only the first can find empty.
_HAS_FIRST = ("ckptfast.save_async", "dcp.async_save", "dcp.async_save, reused buffers")


def run(settings: Settings, workload: str) -> Outcome:
    session = Session(settings, workload)

    def stall(name: str) -> float:
        with session.checkpoint(name) as saver:
            seconds = timed(partial(_pause, saver, settings.device))
            if isinstance(saver, Overlapped):
                seconds += _wait_before_update(session.run, settings.device)
        return seconds

    def figures(name: str) -> Figures:
        first = None if session.has_used(name) else stall(name)
        steady = {"stall_s": stall(name)}
        return {"first_stall_s": first, **steady} if first and name in _HAS_FIRST else steady

    names = session.chosen(
        "ckptfast.save_async",
        "ckptfast overlapped",
        "dcp.async_save",
        "dcp.async_save, reused buffers",
        "plain copy",
    )
    rows = interleave({name: partial(figures, name) for name in names}, settings.repeats)
    note = f"The overlapped stall is the call plus the wait before the next update. {session.note}"
    return Outcome(rows, session.raw_bytes, [note])


def run_excess(settings: Settings, workload: str) -> Outcome:
    """The snapshot has room for half of the state."""
    session = Session(settings, workload)
    os.environ["CKPTFAST_SNAPSHOT_BYTES"] = str(session.raw_bytes // 2)  # The process is its own.

    def figures(name: str) -> Figures:
        with session.checkpoint(name) as saver:
            return {"stall_s": timed(partial(_pause, saver, settings.device))}

    names = "ckptfast.save_async", "ckptfast.save"
    figures(names[0])  # The buffer gets its pages.
    rows = interleave({name: partial(figures, name) for name in names}, settings.repeats)
    what = "Stall at twice the snapshot's limit, over a blocking save"
    target = time_ratio(what, rows, *names, None if settings.in_memory else 0.6, True, "stall_s")
    return Outcome(rows, session.raw_bytes, targets=[target])


def _pause(saver: Saver, device: str) -> None:
    saver.start()
    wait_for_stream(device)


def _wait_before_update(run: Training, device: str) -> float:
    """Takes one step, and returns the time spent in the optimizer's pre-step hooks."""
    run.compute_gradients()
    wait_for_stream(device)
    released = []

    def after_other_hooks(*_: object) -> None:
        wait_for_stream(device)
        released.append(time.perf_counter())

    with run.optimizer.register_step_pre_hook(after_other_hooks):
        start = time.perf_counter()
        run.update()
    return released[0] - start
