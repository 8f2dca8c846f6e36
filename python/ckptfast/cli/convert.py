"""The commands that write a checkpoint: ``convert``, ``average`` and ``salvage``."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ckptfast.cli import output
from ckptfast.cli.invocation import (
    DAMAGED,
    FINE,
    Invocation,
    exclude_option,
    pickle_option,
    select_option,
    step_option,
    with_invocation,
)
from ckptfast.cli.output import count, say, size
from ckptfast.errors import CorruptCheckpointError, corrupt, problem_of

if TYPE_CHECKING:
    from ckptfast.reading.checkpoint import Checkpoint
    from ckptfast.reports import ConvertResult
    from ckptfast.tools.salvage import Salvaged

_LISTED = 12

_to_option = click.option(
    "--to",
    type=click.Choice(["ckptfast", "torch", "safetensors"], case_sensitive=False),
    help="The format of DST. By default its suffix decides: .ckpt, .pt, .pth, .bin, .safetensors.",
)


def _output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that ``convert`` and ``average`` share to a command."""
    options = [
        _to_option,
        select_option,
        exclude_option,
        click.option(
            "--dtype",
            metavar="NAME",
            help="Cast floating-point tensors to bfloat16, float16, float32 or float64.",
        ),
        click.option(
            "--max-shard-size",
            metavar="SIZE",
            help="For a folder: the most bytes of tensors in one file.  [default: 5GB]",
        ),
        click.option(
            "--compression",
            type=click.Choice(["auto", "none", "fast", "max"], case_sensitive=False),
            help="For ckptfast output.  [default: auto]",
        ),
        click.option(
            "--strip-prefix",
            default="",
            metavar="TEXT",
            help="For safetensors: take this off the names.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command(short_help="Write a checkpoint as ckptfast, torch.save or safetensors.")
@click.argument("src")
@click.argument("dst")
@_output_options
@step_option
@pickle_option
@with_invocation
def convert(invocation: Invocation, src: str, dst: str, **options: Any) -> int:
    """Write the checkpoint SRC as DST, in bounded memory.

    DST is one file, or a folder of safetensors shards. It is replaced atomically, and SRC is never
    changed. For the weights of a folder that from_pretrained opens:

    \b
        ckptfast convert runs/a export/ --select model --dtype bfloat16
    """
    from ckptfast.tools import commands

    return _run_and_report(commands.convert, invocation, src, dst, step=invocation.step, **options)


def _run_and_report(
    function: Callable[..., ConvertResult],
    invocation: Invocation,
    *paths: Any,
    select: tuple[str, ...],
    exclude: tuple[str, ...],
    **options: Any,
) -> int:
    """Call ``ckptfast.convert`` or ``average`` with the command's options, and print the result."""
    written = function(
        *paths,
        select=list(select) or None,
        exclude=list(exclude),
        allow_pickle=invocation.allow_pickle,
        timeout=invocation.timeout,
        progress=invocation.progress,
        storage_options=invocation.storage_options,
        **options,
    )
    if invocation.json:
        output.say_json(vars(written))
    else:
        _show_written(written)
    return FINE


def _show_written(written: ConvertResult) -> None:
    """Print what a conversion wrote, its notes, and the values that it left out."""
    facts = f"{written.format}, {count(written.tensors, 'tensor')}, {size(written.stored_bytes)}"
    say(f"Wrote {written.path} ({facts}) from {written.source}.", "green")
    for note in written.notes:
        say(note)
    if written.left_out:
        amount = count(len(written.left_out), "value")
        say(f"Left out {amount} that {written.format} cannot hold:", "yellow")
        for name in written.left_out[:_LISTED]:
            say(f"  {name}")
        if len(written.left_out) > _LISTED:
            say(f"  ... and {len(written.left_out) - _LISTED:,} more, which --json lists")


def _parse_weights(
    context: click.Context, _: click.Parameter, text: str | None
) -> list[float] | None:
    """Parse ``--weights``: numbers separated by commas."""
    try:
        return None if text is None else list(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter("it takes numbers, such as 1,1,2", context) from None


@click.command(short_help="Write the mean of several checkpoints.")
@click.argument("src", nargs=-1, required=True)
@click.argument("dst")
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    help="SRC is a run folder. Take its N latest checkpoints.",
)
@click.option(
    "--weights",
    metavar="A,B,...",
    callback=_parse_weights,
    help="One for each source, or with --last the oldest first. Only their ratios count.",
)
@_output_options
@with_invocation
def average(invocation: Invocation, src: tuple[str, ...], dst: str, **options: Any) -> int:
    """Write the mean of the checkpoints SRC as DST, in bounded memory.

    Floating-point tensors are summed in float64, and all else is taken from the last source. DST is
    a file or a folder, as for convert.

    \b
        ckptfast average runs/a mean.ckpt --last 5 --select model
    """
    from ckptfast.tools import commands

    return _run_and_report(commands.average, invocation, src, dst, **options)


@click.command(short_help="Keep every intact tensor of a damaged checkpoint.")
@click.argument("src")
@click.argument("dst")
@_to_option
@step_option
@pickle_option
@with_invocation
def salvage(invocation: Invocation, src: str, dst: str, to: str | None) -> int:
    """Write all that is intact in SRC to the single file DST, and list what is lost.

    SRC may have damaged bytes or lack a shard, and is never changed. The exit code is 1 if anything
    was lost, though DST is written.
    """
    from ckptfast.tools import salvage as engine
    from ckptfast.tools.convert import Settings
    from ckptfast.tools.convert.conversion import format_of, names_folder

    source, target = invocation.locate(src), invocation.locate(dst)
    if names_folder(dst, target):
        raise ValueError(
            f"{dst} names a folder. Name a file, such as {target / 'model.safetensors'}."
        )
    settings = Settings(
        format=to or format_of(target) or "ckptfast",
        allow_pickle=invocation.allow_pickle,
        timeout=invocation.timeout,
        progress=invocation.progress,
    )

    def use(checkpoint: Checkpoint) -> tuple[str, Salvaged]:
        return checkpoint.name, engine.salvage(checkpoint, source, target, settings)

    try:
        name, result = invocation.read_incomplete(source, use)
    except CorruptCheckpointError as error:
        raise corrupt(
            f"Nothing can be salvaged, since what says where the tensors are is lost. {error}",
            problem_of(error),
        ) from None
    if invocation.json:
        lost = list(map(output.problem_json, result.lost))
        output.say_json({"written": result.written and vars(result.written), "lost": lost})
    else:
        _show_salvaged(name, result)
    return DAMAGED if result.lost else FINE


def _show_salvaged(name: str, result: Salvaged) -> None:
    """Print what a salvage of the checkpoint ``name`` wrote, and what was lost."""
    if result.written is None:
        say(f"Nothing in {name} is intact, so no file was written.", "red")
    else:
        _show_written(result.written)
    if not result.lost:
        say("Nothing was lost.")
        return
    say(f"Lost {count(len(result.lost), 'value')}:", "red")
    output.say_problems(result.lost, name)
