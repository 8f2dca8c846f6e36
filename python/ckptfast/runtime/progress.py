"""Reports a transfer's progress, and notices when there is none."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ckptfast.arguments import flag

Progress = bool | Callable[[int, int], object] | None
"""``True`` for a bar on standard error, or a function of the raw bytes done and in all."""


@dataclass
class Meter:
    """Counts a transfer's raw bytes.

    ``timeout`` is the longest that it may go without moving any.
    """

    timeout: float
    total: int = 0
    report: Callable[[int, int], object] | None = None
    done: int = 0

    def advance(self, nbytes: int) -> None:
        """Count ``nbytes`` more as done, and report the new total."""
        self.done += nbytes
        if self.report is not None and nbytes:
            self.report(min(self.done, self.total), self.total)

    def uncounted(self) -> Meter:
        """Return a meter for extra work, which reports that the transfer is alive but adds no
        bytes.
        """

        def report(_done: int, _total: int) -> None:
            if self.report is not None:
                self.report(min(self.done, self.total), self.total)

        return Meter(self.timeout, report=report)


@contextmanager
def metered(progress: Progress, label: str, total: int, timeout: float) -> Iterator[Meter]:
    """Yield a ``Meter`` of ``total`` bytes that calls ``progress``, or draws a bar if it is
    ``True``.
    """
    if callable(progress) or not flag("progress", progress):
        meter = Meter(timeout, total, progress if callable(progress) else None)
        yield meter
        meter.advance(max(0, total - meter.done))
        return

    from rich import console
    from rich import progress as bars

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield Meter(timeout, total, lambda done, _: bar.update(task, completed=done))
        bar.update(task, completed=total)
