"""What a destination is to be, by its name and the options."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from ckptfast.arguments import byte_size, choice
from ckptfast.errors import option
from ckptfast.format.names import ROOT_NAME, parse_step_name
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.storage.base import Location
from ckptfast.storage.urls import ends_with_slash
from ckptfast.tools.convert.conversion import Settings
from ckptfast.tools.weights.casting import check_dtype
from ckptfast.tools.weights.layout import SHARD_SIZE

_SUFFIXES = {
    ".ckpt": "ckptfast",
    ".ckptfast": "ckptfast",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
    ".safetensors": "safetensors",
}


def format_of(target: Location) -> str | None:
    return _SUFFIXES.get(PurePosixPath(target.name).suffix.lower())


def names_folder(spelling: str | os.PathLike[str], target: Location) -> bool:
    return ends_with_slash(spelling) or target.kind() == "folder"


def settings_for(
    spelling: str | os.PathLike[str],
    target: Location,
    given: Settings,
    *,
    to: str | None,
    dtype: Any,
    max_shard_size: int | str | None,
    compression: Any,
) -> Settings:
    if to is not None:
        to = choice("to", to, dict.fromkeys(_SUFFIXES.values()))
    unnamed = not (to or PurePosixPath(target.name).suffix)
    sharded = max_shard_size is not None and format_of(target) is None
    folder = names_folder(spelling, target) or unnamed or sharded
    if folder and to not in (None, "safetensors"):
        raise ValueError(f"{target} names a folder. Name a file: only safetensors can be a folder.")
    to = "safetensors" if folder else to or format_of(target)
    if to is None:
        raise ValueError(
            f"The name {target.name!r} does not say which format to write. End it with one of "
            f"{', '.join(_SUFFIXES)}, or with / for a folder, or pass {option('to')}."
        )
    for name, value, only in (
        ("compression", compression, "ckptfast"),
        ("strip_prefix", given.strip_prefix, "safetensors"),
    ):
        if value and to != only:
            raise ValueError(f"{option(name)} is for {only} output, and {target} is to be {to}.")
    if max_shard_size is not None and not folder:
        raise ValueError(
            f"{option('max_shard_size')} is for a folder, and {target} is to be one file."
        )
    limit = SHARD_SIZE if max_shard_size is None else max_shard_size
    return replace(
        given,
        format=to,
        compression="auto" if compression is None else compression,
        dtype=check_dtype(dtype),
        shard_bytes=byte_size("max_shard_size", limit) if folder else None,
    )


def check_target(
    checkpoint: Checkpoint, source: Location, target: Location, settings: Settings
) -> None:
    """Refuse to write over any part of the source, or where a checkpoint would hide the result."""
    used = [source, *checkpoint.locations]
    if settings.shard_bytes is not None:
        used += [place.parent for place in used if place.name.endswith(".safetensors")]
        if any(parse_step_name(name) is not None for name in target.children()):
            raise ValueError(f"{target} is the folder of a run. Choose another path.")
    elif target.kind() == "folder":
        raise ValueError(f"{target} is a folder. Give the path of the file to write.")
    if (target.parent / ROOT_NAME).kind() == "file":
        raise ValueError(f"{target} is inside the checkpoint {target.parent}. Choose another path.")
    if source.kind() == "folder":  # A run folder stands for one of its checkpoints.
        used.append(source / checkpoint.name.rpartition("/")[2])
    if target.identity in {location.identity for location in used}:
        raise ValueError(f"{target} is the source, or a part of it. Choose another path.")
