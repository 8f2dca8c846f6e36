"""Training time lost to one checkpoint: the stall, and the slower steps while it is written."""

from __future__ import annotations

import time
from functools import partial

from benchmarks.measure import Figures, interleave, timed
from benchmarks.savers import Session
from benchmarks.settings import Outcome, Settings
from benchmarks.tensors import wait_for_stream

_BASELINE_STEPS = 2
_BLOCKING = ("ckptfast.save", "torch.save")


def run(settings: Settings, workload: str) -> Outcome:
    session = Session(settings, workload)

    def step() -> None:
        session.run.step()
        wait_for_stream(settings.device)

    def figures(name: str) -> Figures:
        if name in _BLOCKING:
            with session.checkpoint(name) as saver:
                return {"lost_s": timed(saver.start)}
        if not session.has_used(name):
            with session.checkpoint(name) as saver:
                saver.start()
        start = time.perf_counter()
        for _ in range(_BASELINE_STEPS):
            step()
        usual = (time.perf_counter() - start) / _BASELINE_STEPS
        with session.checkpoint(name) as saver:
            start = time.perf_counter()
            saver.start()
            steps = 0
            while not saver.done():
                step()
                steps += 1
            saver.finish()
            wait_for_stream(settings.device)
            seconds = time.perf_counter() - start
        return {"lost_s": seconds - steps * usual, "step_s": usual, "steps": steps}

    names = session.chosen(
        "ckptfast.save_async", "ckptfast overlapped", "dcp.async_save", *_BLOCKING
    )
    rows = interleave({name: partial(figures, name) for name in names}, settings.repeats)
    note = (
        "Lost is the time until the save is durable, less what the steps taken meanwhile cost "
        f"just before it. {session.note}"
    )
    return Outcome(rows, session.raw_bytes, [note])
