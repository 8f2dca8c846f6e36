"""Draws a run of several jobs from a seed, plays it on real ranks, and checks the promises.

It covers what virtual time cannot carry: the C++ engine, incremental saves and the local tier. The
seed decides the jobs and their faults, but not the order in which the threads run.
"""

from __future__ import annotations

import itertools
import random
import shutil
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ckptfast
from tests.reliability.harness.processes import Child
from tests.reliability.harness.scenarios import scratch
from tests.reliability.harness.tally import Tally, require
from tests.reliability.simulation.jobs import (
    MIXTURE,
    Call,
    Fault,
    Job,
    Settings,
    number_of,
    run_job,
)
from tests.support.run_folders import hearing

_ACTIONS = {"save": 8, "save and wait": 2, "blocking save": 3, "roll back": 2}
_KINDS = {"interrupt": 5, "full local": 4, "full directory": 4, "disk": 3, "delay": 3}
_SLOW_KINDS = "die", "stall"
_NODES = "ab", "ba", "aa", "bc", "abc", "bba"
_UNKNOWN = "CommitUnknownError", "KeyboardInterrupt"


@dataclass(frozen=True)
class Plan:
    settings: Settings
    jobs: tuple[Job, ...]
    wipes: bool = False
    """Whether the first node of each job is lost after it."""
    in_memory: bool = False

    @staticmethod
    def drawn(seed, slow_share=0.15):
        """``slow_share`` of the jobs have a fault that makes the ranks wait for their timeout."""
        draw, numbers = random.Random(seed), itertools.count(1)
        has_directory, has_local = draw.choice([(True, True)] * 4 + [(True, False), (False, True)])
        settings = Settings(
            has_directory,
            has_local,
            has_links=draw.random() < 0.5,
            durable_every=draw.choice([1, 2, 100]) if has_directory and has_local else 1,
            local_copies=draw.choice([1, 2]) if has_local else 1,
            keep_last=draw.choice([1, 2, 3, None]),
        )
        # Without a directory, a node may go only if another has its copies.
        nodes = _NODES if has_directory else ("ab", "ba", "abb")
        jobs = [_draw_job(draw, numbers, settings, nodes, slow_share) for _ in range(2)]
        calls = Call("resume"), Call("list"), Call("blocking save", 1, next(numbers))
        last = Job(draw.choice(nodes), draw.choice([None, "delta"]), calls)
        return Plan(settings, (*jobs, last), draw.random() < 0.3, draw.random() < 0.5)


def _draw_job(draw, numbers, settings, choices_of_nodes, slow_share):
    nodes, calls = draw.choice(choices_of_nodes), [Call("resume")]
    for action in draw.choices(list(_ACTIONS), list(_ACTIONS.values()), k=draw.randint(3, 6)):
        if action == "roll back":
            calls.append(Call(action, -draw.randint(0, 2)))
        else:
            calls.append(Call(action, draw.choice([1, 1, 1, 1, 2, 0]), next(numbers)))
    calm_from, kinds = len(calls), dict(_KINDS)
    kinds["full local"] *= settings.has_local
    kinds["full directory"] *= settings.has_directory
    drawn = draw.choices(list(kinds), list(kinds.values()), k=draw.choice([1, 2, 3]))
    drawn += [draw.choice(_SLOW_KINDS)] * (draw.random() < slow_share)
    faults = []
    for kind in drawn + ["kill"] * (draw.random() < 0.6):
        rank = draw.choice([0, draw.randrange(len(nodes))])
        call = draw.randrange(calm_from - 3 if kind == "kill" else 0, calm_from)
        is_full = kind.startswith("full")
        on_store = not is_full and kind != "disk" and draw.random() < 0.5
        nth = draw.randrange(4 if is_full else 25 if on_store or rank == 0 else 8)
        faults.append(Fault(kind, rank, call, nth, on_store, draw.randint(1, 3) if is_full else 1))
    # The first of these may raise what an earlier save has left to raise.
    calls += [Call("blocking save", 1, next(numbers)) for _ in range(2)]
    incremental = draw.choice([None, "reuse", "delta", "delta"])
    return Job(nodes, incremental, tuple(calls), tuple(faults), calm_from)


class Promises:
    """What the jobs of a run have been told, by the numbers of their saves."""

    def __init__(self, settings):
        self._settings = settings
        self._steps = {0: None}  # The step of each save that has begun. 0 is the initial state.
        self._failed = set()
        self._durable = defaultdict(int)  # By step, and under None for the whole run.
        self._anywhere = defaultdict(int)  # The same, but it may be in the local folders alone.
        self._rollbacks = []  # The target of each that a save may have recorded, and that save.

    def lose_local_folders(self):
        self._anywhere = self._durable.copy()

    def _promise(self, number, is_durable):
        for promised in [self._anywhere] + [self._durable] * is_durable:
            for key in None, self._steps[number]:
                promised[key] = max(promised[key], number)

    def follow(self, job, events):
        """Check the events of a job against the promises so far, and add the new promises."""
        outcomes, resumed, target = defaultdict(dict), defaultdict(set), None
        for event in events:
            call = job.calls[event["call"]]
            if event["event"] == "begin" and call.number:
                self._steps[call.number] = event["step"]
                if target is not None:
                    self._rollbacks.append((target, call.number))
                target = None
            elif event["event"] == "commit":
                self._promise(self._oldest_save(event["step"], event["durable"]), event["durable"])
            elif event["event"] == "end":
                outcomes[event["call"]][event["rank"]] = event
                if call.action in ("blocking save", "save and wait") and not event["error"]:
                    self._promise(call.number, self._settings.has_directory)
            elif event["event"] == "resumed":
                key = event["call"], event["wanted"]
                if not resumed[key]:  # The first rank to return may already be saving again.
                    promised = self._after_rollbacks()
                    self._check(event["number"], event["step"], event["wanted"], promised)
                    if event["wanted"] is None:
                        self._promise(event["number"], is_durable=False)
                    else:
                        target = event["number"]
                resumed[key].add((event["step"], event["number"]))
                require(len(resumed[key]) == 1, f"the ranks resumed {resumed[key]}")
        for index, by_rank in outcomes.items():
            self._check_verdict(job.calls[index], list(by_rank.values()))

    def _after_rollbacks(self):
        """Return the promises for a resume. A rollback holds even if its save never commits."""
        promised = self._anywhere.copy()
        for target, save in reversed(self._rollbacks):
            if promised[None] < save:
                promised[None] = min(promised[None], target)
        return promised

    def _oldest_save(self, step, is_durable):
        """Return the oldest save that a commit of ``step`` can be of, since steps are repeated."""
        least = (self._durable if is_durable else self._anywhere)[None]
        numbers = [n for n, its_step in self._steps.items() if its_step == step and n >= least]
        require(numbers, f"step {step} was committed after the later save {least}")
        return min(numbers)

    def _check_verdict(self, call, ends):
        if call.action in ("blocking save", "save and wait"):
            failed = {end["error"] is not None for end in ends if end["error"] not in _UNKNOWN}
            require(len(failed) <= 1, f"the ranks disagree on save {call.number}: {ends}")
            # With a local tier, a save may fail after its commit there, and is then still resumed.
            if failed == {True} and not self._settings.has_local:
                self._failed.add(call.number)

    def _check(self, number, step, wanted, promised):
        """Check the save that was read as ``step``, when ``wanted`` or the latest was asked for."""
        require(number != MIXTURE, f"step {step} is a mixture of saves")
        require(self._steps.get(number, -1) == step, f"step {step} holds save {number}")
        require(wanted in (None, step), f"step {wanted} was wanted, and step {step} was given")
        require(number not in self._failed, f"save {number} failed, and yet it was committed")
        least = promised[wanted]
        require(number >= least, f"got save {number} for step {wanted}, but {least} was promised")

    def check_directory(self, listed):
        """``listed`` has the step and the number of each checkpoint, with the latest last."""
        for step, number in listed:
            self._check(number, step, step, self._durable)
        step, number = listed[-1] if listed else (None, 0)
        self._check(number, step, None, self._durable)


def _read_directory(directory):
    with hearing() as said:
        steps = ckptfast.Checkpointer(directory).steps()
    require(not said, f"a step is not whole: {said}")
    return [(step, number_of(ckptfast.load(directory, step=step))) for step in steps]


def play(plan, parent):
    """Raise ``Violation``, or return the kinds of the faults that have struck."""
    settings, promises, struck, has_copies = plan.settings, Promises(plan.settings), set(), False
    with scratch(Path("/dev/shm") if plan.in_memory else parent) as folder:
        for earlier, job in itertools.pairwise((None, *plan.jobs)):
            if earlier is not None:
                lost = set(earlier.nodes) - set(job.nodes)
                if plan.wipes and (settings.has_directory or has_copies):
                    lost.add(earlier.nodes[0])
                for node in lost:
                    shutil.rmtree(folder / f"node-{node}", ignore_errors=True)
                if len(lost) > has_copies:
                    promises.lose_local_folders()
            events = run_job(folder, settings, job)
            promises.follow(job, events)
            kinds = {event["kind"] for event in events if event["event"] == "fault"}
            _check_recovery(job, events, kinds)
            if settings.has_directory:
                promises.check_directory(Child(partial(_read_directory, folder / "run")).result())
            has_copies = _has_copies(settings, job, events, kinds)
            struck |= kinds
    return struck


def _has_copies(settings, job, events, kinds):
    """Return whether each promised save of a job is sure to be on two nodes."""
    has_resumed = any(event["event"] == "resumed" for event in events)
    can_copy = settings.local_copies > 1 and len(set(job.nodes)) > 1
    return can_copy and has_resumed and not kinds & {"full local", "disk", "die", "stall"}


def _check_recovery(job, events, kinds):
    """Unless ranks were lost, the last call works on all. With no fault, every save does."""
    if job.has_timeouts or "kill" in kinds:
        return
    ends = [event for event in events if event["event"] == "end"]
    errors = [e for e in ends if e["error"] and job.calls[e["call"]].action != "roll back"]
    require(kinds - {"delay"} or not errors, f"a call failed without a fault: {errors[:1]}")
    if not any(end["call"] == 0 for end in errors):  # A job that cannot resume ends there.
        last = [end["error"] for end in ends if end["call"] == len(job.calls) - 1]
        require(last == [None] * len(job.nodes), f"saves fail for good: {errors[-2:]}")


def run(seeds, parent, slow_share=0.15):
    """A violation names its seed. The outcome of a run is the worst fault that has struck it."""

    def outcome(seed):
        struck = play(Plan.drawn(seed, slow_share), parent)
        return next((kind for kind in (*_SLOW_KINDS, *_KINDS) if kind in struck), "no fault")

    tally = Tally()
    for seed in seeds:
        tally.add(f"seed {seed}", partial(outcome, seed))
    return tally
