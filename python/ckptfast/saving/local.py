"""A save to the local tier, which goes to the run's folder instead if the tier fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from ckptfast.pipeline.writer import Part
from ckptfast.ranks.operation import warn_later
from ckptfast.records import SaveResult
from ckptfast.saving.collective import CollectiveJob
from ckptfast.saving.job import Job
from ckptfast.saving.request import SaveRequest
from ckptfast.saving.single import SingleFileJob
from ckptfast.storage.base import Location
from ckptfast.storage.failures import WRITE_FAILURES


class LocalJob(Job):
    """A failure on one rank is raised on all, so they take the detour together."""

    def __init__(self, job: SingleFileJob | CollectiveJob, request: SaveRequest) -> None:
        self._job, self._request, self._left = job, request, list(request.destinations)
        self.parts = job.parts

    def is_quick(self) -> bool:
        return self._left[0].is_quick(all(part.tensor.is_cpu for part in self.parts))

    def settle(self, defer: Callable[[Part], bool] | None) -> None:
        self._job.settle(defer)
        self.parts = self._job.parts

    def run(self, parts: Sequence[Part]) -> SaveResult:
        while (result := self.try_run(parts)) is None:
            pass
        return result

    def try_run(self, parts: Sequence[Part]) -> SaveResult | None:
        del self._left[0]
        try:
            return self._job.run(parts)
        except WRITE_FAILURES as error:
            if not self._left:
                raise
            step, folder = self._request.identity.step, cast(Location, self._left[0].target).parent
            with self._request.operation.running():
                warn_later(f"Saving step {step} straight to {folder}, since: {error}")
            self._job.redirect(self._left[0])
        return None

    def abandon(self, error: BaseException) -> None:
        self._job.abandon(error)
