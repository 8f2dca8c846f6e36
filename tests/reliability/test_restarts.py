"""Runs of several jobs on real ranks, with faults, and bugs that the checks must catch."""

from unittest import mock

import pytest

from ckptfast import Checkpointer, CheckpointError
from ckptfast.storage.local import LocalLocation
from tests.reliability.harness.tally import Tally
from tests.reliability.simulation import restarts
from tests.reliability.simulation.jobs import Call, Fault, Job, Settings
from tests.reliability.simulation.restarts import Plan


def test_no_run_of_a_sample_breaks_a_promise(outcomes, tmp_path):
    found = outcomes(restarts.run, range(10), tmp_path, slow_share=0)
    assert {"interrupt", "full local", "full directory"} <= found.keys()


def two_jobs(settings, *faults):
    """Return a plan whose first job is killed as its fourth save begins."""
    actions = "blocking save", "blocking save", "blocking save", "save"
    calls = Call("resume"), *(Call(action, 1, n) for n, action in enumerate(actions, 1))
    kill = Fault("kill", 0, call=4, nth=0, on_store=True)
    first = Job("ab", "delta", calls, (*faults, kill), calm_from=5)
    return Plan(settings, (first, Job("ba", "delta", (Call("resume"), Call("list")))))


@pytest.mark.parametrize("kind", ["die", "stall"])
def test_a_rank_that_is_lost_during_a_save_hangs_no_other(server, tmp_path, kind):
    plan = two_jobs(Settings(local_copies=2), Fault(kind, 1, call=2, nth=3))
    assert violations(server, tmp_path, plan) == []


def _never_blocks(save, ckpt, *args, blocking):
    return save(ckpt, *args)


def _hides_its_error(save, ckpt, *args, blocking):
    try:
        save(ckpt, *args, blocking=blocking)
    except CheckpointError as error:
        if "rank 1" in str(error):  # Only the other rank is told which one has failed.
            raise


def _restores_a_part(resume, ckpt, *args):
    return resume(ckpt, *args, exclude="nudged")


def _resumes_too_early(resume, ckpt, state, step):
    return resume(ckpt, state, step or next(iter(ckpt.steps()), None))


def _pretends_to_link(hard_link, place, source):
    return "/run/" in str(place) or hard_link(place, source)


BUGS = {
    _never_blocks: (Checkpointer, "save", "was promised"),
    _hides_its_error: (Checkpointer, "save", "the ranks disagree"),
    _restores_a_part: (Checkpointer, "resume", "is a mixture"),
    _resumes_too_early: (Checkpointer, "resume", "was promised"),
    _pretends_to_link: (LocalLocation, "hard_link", "a step is not whole"),
}


def _play(plan, folder, bug):
    if bug is not None:  # This process ends after the call, so nothing need be put back.
        owner, name, _ = BUGS[bug]
        method = getattr(owner, name)
        mock.patch.object(owner, name, lambda *a, **options: bug(method, *a, **options)).start()
    tally = Tally()
    tally.add("plan", lambda: str(restarts.play(plan, folder)))
    return tally.violations


def violations(server, folder, plan, bug=None):
    return server.run(_play, plan, folder, bug)


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.__name__.strip("_"))
def test_a_planted_bug_is_caught(server, tmp_path, bug):
    plan = two_jobs(Settings(durable_every=100))
    if bug is _hides_its_error:
        plan = two_jobs(Settings(has_local=False), Fault("full directory", 1, call=2, nth=0))
    (found,) = violations(server, tmp_path, plan, bug)
    assert BUGS[bug][2] in found
