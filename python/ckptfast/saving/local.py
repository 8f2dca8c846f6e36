"""A save to the local tier, which goes to the run's folder instead if the tier fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ckptfast.pipeline.writer import Part
from ckptfast.records import SaveResult
from ckptfast.saving.collective import CollectiveJob
from ckptfast.saving.job import Job, SaveOptions
from ckptfast.saving.single import SingleFileJob
from ckptfast.storage.failures import WRITE_FAILURES


class LocalJob(Job):
    """A failure on one rank is raised on all, so they take the detour together."""

    def __init__(self, job: SingleFileJob | CollectiveJob, options: SaveOptions) -> None:
        self._job, self._local = job, options.local
        self.parts = job.parts

    def is_quick(self) -> bool:
        return self._local is not None and self._local.is_quick(self.parts)

    def settle(self, defer: Callable[[Part], bool] | None) -> None:
        self._job.settle(defer)
        self.parts = self._job.parts

    def run(self, parts: Sequence[Part]) -> SaveResult:
        return self.try_run(parts) or self._job.run(parts)

    def try_run(self, parts: Sequence[Part]) -> SaveResult | None:
        local, self._local = self._local, None
        if local is not None:
            try:
                return self._job.run(parts)
            except WRITE_FAILURES as error:
                self._job.redirect(*local.detour(error))
        return None

    def abandon(self, error: BaseException) -> None:
        self._job.abandon(error)
