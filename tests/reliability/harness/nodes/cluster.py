"""What a scenario works with: three fresh nodes, a shared folder, and unbroken runs to compare."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ckptfast
from ckptfast.format.names import step_name
from tests.reliability.harness.nodes.jobs import Job
from tests.reliability.harness.nodes.site import Node, Site
from tests.reliability.harness.nodes.worker import STEPS, Plan
from tests.reliability.harness.tally import require

Course = dict[tuple[int, int], tuple[str, str]]
"""By step and rank: the loss, and a fingerprint of the rank's state."""

_launches = itertools.count()
_courses: dict[tuple[Any, ...], Course] = {}


def course_of(job: Job) -> Course:
    return {(e["step"], e["rank"]): (e["loss"], e["state"]) for e in job.entries("trained")}


class Cluster:
    def __init__(self, site: Site, stack: ExitStack) -> None:
        self.site, self.stack = site, stack
        self.directory = str(site.folder / "shared")
        self.nodes: list[Node] = []
        stack.callback(shutil.rmtree, self.directory, ignore_errors=True)
        stack.callback(lambda: [node.remove() for node in self.nodes])
        self.nodes += (site.new_node() for _ in range(3))

    def start(
        self, plan: Plan, nodes: Sequence[Node] = (), per_node: int = 1, restarts: int = 0
    ) -> Job:
        journal = self.site.folder / f"job-{next(_launches)}"
        return Job(nodes or self.nodes, plan, journal, per_node, restarts)

    def stopped_after(self, step: int, plan: Plan, per_node: int = 1) -> Job:
        """A job that is killed whole, once it has saved this step on the nodes."""
        job = self.start(replace(plan, holds=[("step", step + 1)]), per_node=per_node)
        job.wait_for("local", step=step)
        return job.kill()

    def replace(self, place: int) -> Node:
        """Destroy a node with its files, and put an empty one with a new address in its place."""
        self.nodes.pop(place).remove()
        self.nodes.insert(place, self.site.new_node())
        require(not list(self.nodes[place].files.glob("*")), "a new node has files")
        return self.nodes[place]

    def holders(self, step: int, pattern: str) -> list[Path]:
        return [f for node in self.nodes for f in (node.files / step_name(step)).glob(pattern)]

    def check(self, *jobs: Job, course: Course | None = None) -> str:
        """Each step of each job, and the state that each resumed, must be as in an unbroken run."""
        last = jobs[-1].finish()
        course = course or self._unbroken(last.plan.backend, last.size)
        for job in jobs:
            for entry in job.entries("trained"):
                expected = course[entry["step"], entry["rank"]]
                require((entry["loss"], entry["state"]) == expected, f"it diverged: {entry}")
            for entry in job.entries("resumed"):
                if expected := course.get((entry["step"], entry["rank"])):
                    require(entry["state"] == expected[1], f"it resumed wrongly: {entry}")
        is_done = last.resumed() == STEPS or len(last.entries("trained", step=STEPS)) == last.size
        require(is_done, "it did not train to the end")
        if last.plan.directory == self.directory:
            final = Path(self.directory, step_name(STEPS))
            require(final.exists() and ckptfast.verify(final).ok, "the last step is not durable")
            left = [file for node in last.nodes for file in node.files.glob("step-*/*")]
            require(not left, f"a run that is durable has left {left}")
        return "continued bit for bit"

    def _unbroken(self, backend: str, size: int) -> Course:
        """It has no local tier, and its checkpoints stay for ``resized``."""
        if (backend, size) not in _courses:
            plan = Plan(backend, str(self.site.folder / f"unbroken-{backend}-{size}"))
            _courses[backend, size] = course_of(self.start(plan, self.nodes[:1], size).finish())
        return _courses[backend, size]

    def resized(self, old: int, new: int, step: int) -> Course:
        """That of a run with no local tier, which changes its number of ranks after ``step``."""
        self._unbroken("gloo", old)
        folder = self.site.folder / f"resized-{next(_launches)}"
        shutil.copytree(self.site.folder / f"unbroken-gloo-{old}", folder)
        job = self.start(Plan("gloo", str(folder), resume_at=step), self.nodes[:1], new).finish()
        shutil.rmtree(folder)
        resumed = {(step, entry["rank"]): ("", entry["state"]) for entry in job.entries("resumed")}
        return course_of(job) | resumed


@contextmanager
def fresh_cluster(site: Site) -> Iterator[Cluster]:
    with ExitStack() as stack:
        yield Cluster(site, stack)
