"""``convert`` and ``average``: the commands of those names, and their Python functions."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from ckptfast.arguments import whole_number
from ckptfast.errors import option, warn
from ckptfast.pipeline.writer import Compression
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.opening import open_checkpoint, with_checkpoint
from ckptfast.reading.plugin_runs import read_any_run
from ckptfast.reports import ConvertResult
from ckptfast.runs.listing import check_is_run
from ckptfast.runs.order import StepChoice
from ckptfast.runtime.background import wait_for_saves
from ckptfast.runtime.progress import Progress
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage import locate
from ckptfast.storage.base import Location
from ckptfast.tools.convert import Input, write_mean
from ckptfast.tools.convert.conversion import settings_for
from ckptfast.tree.select import Patterns

if TYPE_CHECKING:
    import torch

_Path = str | os.PathLike[str]


def convert(
    source: _Path,
    destination: _Path,
    select: Patterns = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    *,
    exclude: Patterns = None,
    step: StepChoice = None,
    to: str | None = None,
    compression: Compression | None = None,
    strip_prefix: str = "",
    allow_pickle: bool = False,
    timeout: float = TIMEOUT,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ConvertResult:
    """Write a checkpoint in another format or dtype, atomically and in bounded memory.

    >>> ckptfast.convert("runs/a", "export/", select="model", dtype=torch.bfloat16)

    Args:
        destination: A file, whose suffix gives its format, or a folder of safetensors shards.
        dtype: Cast floating-point tensors to this.
        max_shard_size: For a folder: a number of bytes, or a text such as the default, "5GB".
        to: "ckptfast", "torch" or "safetensors", whatever the suffix.
        strip_prefix: For safetensors: take this off the names.
    """
    origin, target = (
        locate(path, timeout=timeout, storage_options=storage_options)
        for path in (source, destination)
    )
    settings = settings_for(
        destination,
        target,
        to=to,
        dtype=dtype,
        max_shard_size=max_shard_size,
        compression=compression,
        strip_prefix=strip_prefix,
        allow_pickle=allow_pickle,
        timeout=timeout,
        progress=progress,
    )
    return with_checkpoint(
        origin,
        lambda found: write_mean([_input(found, origin)], target, settings, select, exclude),
        step=step,
        timeout=timeout,
    )


def average(
    sources: _Path | Sequence[_Path],
    destination: _Path,
    weights: Sequence[float] | None = None,
    select: Patterns = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    *,
    last: int | None = None,
    exclude: Patterns = None,
    to: str | None = None,
    compression: Compression | None = None,
    strip_prefix: str = "",
    allow_pickle: bool = False,
    timeout: float = TIMEOUT,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ConvertResult:
    """Write the mean of several checkpoints, as ``convert`` writes one. Sums are in float64.

    >>> ckptfast.average("runs/a", "mean.ckpt", last=5, select="model")

    Whatever is not a floating-point tensor is taken from the last source.

    Args:
        weights: One for each source, or with ``last`` the oldest first. Only their ratios count.
        last: ``sources`` is the folder of a run. Take this many of its latest checkpoints.
    """
    given = [sources] if isinstance(sources, str | os.PathLike) else sources
    *origins, target = (
        locate(path, timeout=timeout, storage_options=storage_options)
        for path in (*given, destination)
    )
    settings = settings_for(
        destination,
        target,
        to=to,
        dtype=dtype,
        max_shard_size=max_shard_size,
        compression=compression,
        strip_prefix=strip_prefix,
        allow_pickle=allow_pickle,
        timeout=timeout,
        progress=progress,
    )
    if last is not None:
        origins = _latest(origins, last, timeout)
    elif len(origins) < 2:
        raise ValueError(f"An average needs two sources or more, or one run and {option('last')}.")
    shares = _check_weights(weights, len(origins))
    with ExitStack() as stack:
        inputs = []
        for origin, share in zip(origins, shares, strict=True):
            found = open_checkpoint(origin, timeout=timeout)
            inputs.append(_input(stack.enter_context(closing(found)), origin, share))
        return write_mean(inputs, target, settings, select, exclude)


def _input(found: Checkpoint, origin: Location, share: float = 1.0) -> Input:
    """Pair an open checkpoint with its weight, and with the folder that may hold its config.

    For a Trainer's output folder, that is the ``checkpoint-N`` inside it.
    """
    inner = origin / found.name.rpartition("/")[2]
    is_step = found.format_version is None and str(inner) == found.name
    return Input(found, inner if is_step else origin, share)


def _latest(origins: list[Location], count: int, timeout: float) -> list[Location]:
    """Return the ``count`` latest checkpoints of one run, oldest first. Raise if it has fewer."""
    count = whole_number(option("last").rstrip("="), count, 1)
    if len(origins) != 1:
        raise ValueError(f"{option('last')} takes the folder of one run as the source.")
    wait_for_saves(reading=origins[0])
    run = read_any_run(origins[0], timeout)
    if not run.entries:
        check_is_run(origins[0], run.names)
    run.check_usable()
    # Lightning's last.ckpt repeats a step, which must count once.
    entries = list({entry.step: entry for entry in run.latest_first()}.values())[:count]
    if len(entries) < count:
        raise ValueError(
            f"{origins[0]} holds {len(entries)} whole checkpoints of a run, not {count}. Lower "
            f"{option('last')}, or keep more of them."
        )
    for problem in run.describe_problems():
        warn(f"The average passes over {problem}")
    return [entry.location for entry in reversed(entries)]


def _check_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    """Return the weights of an average as ``count`` floats, all 1 by default, or raise."""
    if isinstance(weights, str):
        raise TypeError(f"weights takes a number for each source. Did you mean select={weights!r}?")
    shares = [1.0] * count if weights is None else list(map(float, weights))
    if len(shares) != count:
        raise ValueError(f"There are {count} checkpoints to average, but {len(shares)} weights.")
    if not (all(math.isfinite(share) and share >= 0 for share in shares) and any(shares)):
        raise ValueError(f"Weights must be finite, not negative, and not all zero: {shares}.")
    return shares
