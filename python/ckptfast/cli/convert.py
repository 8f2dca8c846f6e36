"""``ckptfast convert``."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ckptfast.cli import output
from ckptfast.cli.invocation import (
    FINE,
    Invocation,
    exclude_option,
    pickle_option,
    select_option,
    step_option,
    with_invocation,
)
from ckptfast.cli.output import count, say, size

if TYPE_CHECKING:
    from ckptfast.records import ConvertResult

_LISTED = 12

to_option = click.option(
    "--to",
    type=click.Choice(["ckptfast", "torch", "safetensors"], case_sensitive=False),
    help="The format of DST. By default its suffix decides: .ckpt, .pt, .pth, .bin, .safetensors.",
)


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those that ``convert`` and ``average`` share, named as their functions name them."""
    options = [
        to_option,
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
@output_options
@step_option
@pickle_option
@with_invocation
def convert(invocation: Invocation, src: str, dst: str, **options: Any) -> int:
    """Write the checkpoint SRC as DST, a slab at a time.

    DST is one file, or a folder of safetensors shards. It is replaced atomically, and SRC is never
    changed. For the weights of a folder that from_pretrained opens:

    \b
        ckptfast convert runs/a export/ --select model --dtype bfloat16
    """
    from ckptfast.tools import commands

    return write_with(commands.convert, invocation, src, dst, step=invocation.step, **options)


def write_with(
    function: Callable[..., ConvertResult],
    invocation: Invocation,
    *paths: Any,
    select: tuple[str, ...],
    exclude: tuple[str, ...],
    **options: Any,
) -> int:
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
        show_written(written)
    return FINE


def show_written(written: ConvertResult) -> None:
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
