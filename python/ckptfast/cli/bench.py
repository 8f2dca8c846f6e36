"""``ckptfast bench``."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

import click

from ckptfast.arguments import byte_size
from ckptfast.cli import output
from ckptfast.cli.invocation import FINE, Invocation, with_invocation
from ckptfast.cli.output import say, size
from ckptfast.errors import CheckpointNotFoundError

if TYPE_CHECKING:
    from ckptfast.tools.bench import Measurements


def _parse_size(context: click.Context, _: click.Parameter, text: str) -> int:
    """Parse ``--size`` as bytes. A number without a unit counts megabytes."""
    try:
        return byte_size("--size", text + "MB" if text[-1:].isdecimal() else text, least=10**6)
    except ValueError:
        raise click.BadParameter("it takes 1MB or more, such as 500MB or 2GiB", context) from None


@click.command(short_help="Measure a disk and a device, and suggest settings.")
@click.argument("folder", metavar="DIR")
@click.option(
    "--size",
    "nbytes",
    default="512MB",
    show_default=True,
    callback=_parse_size,
    metavar="SIZE",
    help="How much to save in each trial.",
)
@click.option("--device", help="Where the tensors live.  [default: the accelerator, or else cpu]")
@click.option(
    "--repeats",
    type=click.IntRange(1),
    default=3,
    metavar="N",
    help="Trials of each.  [default: 3]",
)
@with_invocation
def bench(
    invocation: Invocation, folder: str, nbytes: int, device: str | None, repeats: int
) -> int:
    """Time durable saves and cold loads in DIR under several settings, and suggest the best.

    The data is random, with the spread of trained weights. One file at a time is written to DIR,
    and removed. Run it while the machine is otherwise idle.
    """
    from ckptfast.storage.local import LocalLocation
    from ckptfast.tools import bench as trials

    location = invocation.locate(folder)
    kind = location.kind()
    if kind == "file" or (kind is None and isinstance(location, LocalLocation)):
        raise CheckpointNotFoundError(
            errno.ENOENT, f"There is no folder {location}. Check the path."
        )
    found = trials.run(location, nbytes, device, repeats, invocation.timeout, invocation.progress)
    suggestions = trials.suggest(found.trials)
    if invocation.json:
        rows = [trial.to_json() for trial in found.trials]
        output.say_json({**vars(found), "trials": rows, "suggestions": suggestions})
        return FINE
    _show(found, repeats)
    say()
    for suggestion in suggestions or ["Keep the defaults: no other setting was clearly faster."]:
        say(suggestion, "bold")
    return FINE


def _show(found: Measurements, repeats: int) -> None:
    """Print the machine's plain speeds, and a table of each setting's speeds and file size."""

    def rate(nbytes: int, seconds: float) -> str:
        return f"{size(int(nbytes / seconds))}/s"

    say(f"{found.path}: {size(found.raw_bytes)} from {found.device}, median of {repeats}", "bold")
    facts = [("threads", str(found.threads))]
    facts += [(name, rate(found.raw_bytes, time)) for name, time in found.plain_seconds.items()]
    for line in output.aligned(facts):
        say(f"  {line}")
    say()
    rows = [
        (
            trial.name,
            rate(found.raw_bytes, trial.save_seconds),
            rate(found.raw_bytes, trial.load_seconds),
            f"{trial.stored_bytes / found.raw_bytes:.1%}",
        )
        for trial in found.trials
    ]
    load = "cold load" if found.cold else "load"
    output.say_table(("setting", "durable save", load, "size"), rows, right=(1, 2, 3))
