"""``ckptfast salvage``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from ckptfast.cli import output
from ckptfast.cli.convert import show_written, to_option
from ckptfast.cli.invocation import (
    DAMAGED,
    FINE,
    Invocation,
    pickle_option,
    step_option,
    with_invocation,
)
from ckptfast.cli.output import count, say
from ckptfast.errors import CorruptCheckpointError, corrupt, problem_of

if TYPE_CHECKING:
    from ckptfast.reading.checkpoint import Checkpoint
    from ckptfast.tools.salvage import Salvaged


@click.command(short_help="Keep every intact tensor of a damaged checkpoint.")
@click.argument("src")
@click.argument("dst")
@to_option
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
    from ckptfast.tools.convert.target import format_of, names_folder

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
        name, result = invocation.read_remains(source, use)
    except CorruptCheckpointError as error:
        raise corrupt(
            f"Nothing can be salvaged, since what says where the tensors are is lost. {error}",
            problem_of(error),
        ) from None
    if invocation.json:
        lost = list(map(output.problem_json, result.lost))
        output.say_json({"written": result.written and vars(result.written), "lost": lost})
    else:
        _show(name, result)
    return DAMAGED if result.lost else FINE


def _show(name: str, result: Salvaged) -> None:
    if result.written is None:
        say(f"Nothing in {name} is intact, so no file was written.", "red")
    else:
        show_written(result.written)
    if not result.lost:
        say("Nothing was lost.")
        return
    say(f"Lost {count(len(result.lost), 'value')}:", "red")
    output.say_problems(result.lost, name)
