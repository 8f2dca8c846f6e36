"""``ckptfast rollback`` and ``ckptfast prune``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from ckptfast.cli import output
from ckptfast.cli.invocation import FINE, Invocation, parse_step, with_invocation
from ckptfast.cli.output import say, size
from ckptfast.format.names import RUN_RECORD_NAME
from ckptfast.runs.order import StepChoice, describe_steps
from ckptfast.runs.retention import Mode, Retention, implied_mode

if TYPE_CHECKING:
    from ckptfast.runs.listing import Run


@click.command(short_help="Make an earlier step the latest, and abandon those after it.")
@click.argument("run")
@click.option(
    "--step",
    "target",
    required=True,
    metavar="N|best",
    callback=parse_step,
    help="The step from which the next job resumes.",
)
@with_invocation
def rollback(invocation: Invocation, run: str, target: StepChoice) -> int:
    """Make a step the latest of a run, so that the next job resumes from it.

    The later steps are abandoned, and nothing is deleted. To undo it, roll back to one of them. A
    run that a job is writing is refused.
    """
    from ckptfast.tools.upkeep import roll_back

    folder = invocation.locate(run)
    step, abandoned = roll_back(folder, None if target == "latest" else target, invocation.timeout)
    if invocation.json:
        output.say_json({"path": str(folder), "latest": step, "abandoned": abandoned})
    else:
        say(f"{folder} now resumes from step {step}. This abandons {describe_steps(abandoned)}.")
        if (folder / RUN_RECORD_NAME).kind():
            say("Any later steps in the nodes' local folders are abandoned too.")
    return FINE


@click.command(short_help="Delete steps of a run, but no file that another step needs.")
@click.argument("run")
@click.option(
    "--step",
    "steps",
    multiple=True,
    type=click.IntRange(0),
    metavar="N",
    help="Delete this step. Repeatable.",
)
@click.option("--keep-last", type=click.IntRange(1), metavar="N", help="Keep the N latest.")
@click.option("--keep-best", type=click.IntRange(1), metavar="N", help="Keep the N best.")
@click.option(
    "--keep-every",
    type=click.IntRange(1),
    metavar="N",
    help="Keep the first save at or past each multiple of N steps.",
)
@click.option("--metric", help="What --keep-best goes by. By default, what the run ranks by.")
@click.option(
    "--mode",
    type=click.Choice(["min", "max"], case_sensitive=False),
    help="Whether lower or higher is better.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@with_invocation
def prune(
    invocation: Invocation,
    run: str,
    steps: tuple[int, ...],
    keep_last: int | None,
    keep_best: int | None,
    keep_every: int | None,
    metric: str | None,
    mode: Mode | None,
    dry_run: bool,
) -> int:
    """Delete the steps named, or those that a Checkpointer with these options would not keep.

    A run that a job is writing is refused, except with --dry-run.
    """
    from ckptfast.tools import upkeep

    if bool(steps) == bool(keep_last or keep_best or keep_every):
        raise ValueError(
            "Give either --step, or some of --keep-last, --keep-best and --keep-every."
        )
    if (metric or mode) and not keep_best:
        raise ValueError("--metric and --mode only rank steps. Add --keep-best N to keep the best.")
    folder = invocation.locate(run)
    found = upkeep.read_existing(folder)
    if keep_best:
        metric, mode = _ranking(found, metric, mode)
    retention = Retention(
        keep_last=keep_last, keep_best=keep_best, keep_every=keep_every, metric=metric, mode=mode
    )
    result = upkeep.prune(folder, steps, retention, dry_run)
    if invocation.json:
        output.say_json({"path": str(folder), "dry_run": dry_run, **result._asdict()})
    else:
        deletes, frees = ("Would delete", "would free") if dry_run else ("Deleted", "freed")
        freed = size(result.freed_bytes)
        say(f"{deletes} {describe_steps(result.deleted)} of {folder}, which {frees} {freed}.")
        say(f"That leaves {describe_steps(result.kept)}.")
    return FINE


def _ranking(run: Run, metric: str | None, mode: Mode | None) -> tuple[str, Mode]:
    """Complete the options from what the run records. Unlike ``ls``, it never guesses."""
    names = sorted({name for commit in run.whole for name in commit.metrics})
    if run.ranking is not None and metric in (None, run.ranking.metric):
        metric, mode = run.ranking.metric, mode or run.ranking.mode
    if metric is None or metric not in names:
        raise ValueError(f"--keep-best needs --metric with one of the run's metrics: {names}.")
    if (mode := mode or implied_mode(metric)) is None:
        raise ValueError(
            f"Add --mode max if a higher {metric!r} is better, or --mode min if a lower one is."
        )
    return metric, mode
