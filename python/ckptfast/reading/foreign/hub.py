"""Reads a Hugging Face folder: the files and the tensors that ``from_pretrained`` would read."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from contextlib import closing

from ckptfast.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    corrupt,
)
from ckptfast.format import limits
from ckptfast.format.container import damaged
from ckptfast.format.schema import MalformedError, TensorEntry
from ckptfast.format.sniff import SAFETENSORS_HEADER_LIMIT, identify
from ckptfast.reading.foreign.base import ForeignCheckpoint, member, missing_shard, parsing
from ckptfast.reading.foreign.safetensors import add_view, read_header, read_json
from ckptfast.reading.foreign.torchfile import read_named_views
from ckptfast.reading.foreign.views import View
from ckptfast.records import Problem
from ckptfast.storage.base import Location, ReadHandle

# In each library's order. Transformers prefers one file to an index, and Diffusers the reverse.
WEIGHTS_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
CONFIG_NAME = "config.json"
CONFIG_KEY = "transformers_weights"
_NAMEABLE = re.compile(r".*\.safetensors(\.index\.json)?")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.(safetensors|bin)$")


def find_weights(folder: Location, names: list[str]) -> Location | None:
    """Return the file that holds or lists a model's weights, or ``None`` if the folder has none."""
    if CONFIG_NAME in names and (named := _weights_named_by_config(folder, names)):
        return named
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    known = [name for name in WEIGHTS_NAMES if name in names] or indexes[: len(indexes) == 1]
    if known:
        places = [folder / name for name in known]
        return next((place for place in places if place.kind() == "file"), places[0])
    return None


def refuse_unlisted(folder: Location, names: list[str]) -> None:
    """Raise if the folder holds a model's shards without their index."""
    if any(map(_SHARD.search, names)):
        raise UnsupportedFormatError(
            f"{folder} holds shards of a model, but no model.safetensors.index.json or "
            "pytorch_model.bin.index.json to list them. Copy that file too, or give the path "
            "of one shard."
        )


def check_encoding(config: bytes, name: str) -> None:
    """Raise for a config in UTF-16 or UTF-32, in which a search for a key would find nothing."""
    if not (encoding := json.detect_encoding(config)).startswith("utf-8"):
        raise UnsupportedFormatError(
            f"{name} is encoded as {encoding.upper()}, which from_pretrained cannot read either. "
            "Save that file as UTF-8."
        )


def _weights_named_by_config(folder: Location, names: list[str]) -> Location | None:
    """Return the weights file that ``config.json`` names, if any. Raise if it is missing."""
    if (folder / CONFIG_NAME).kind() != "file":
        return None
    with closing((folder / CONFIG_NAME).open()) as handle, parsing(handle.name):
        data = handle.read(0, min(handle.size, SAFETENSORS_HEADER_LIMIT))
        check_encoding(data, handle.name)
        # A broken config is harmless only if it is silent about weights, and had none to choose.
        choices = [n for n in names if _NAMEABLE.fullmatch(n) and not _SHARD.search(n)]
        if CONFIG_KEY.encode() not in data and len(choices) < 2:
            return None
        name = read_json(handle, 0, handle.size, "content").get(CONFIG_KEY)
        if name is None:
            return None
        place = member(folder, name)
    if place.kind() != "file":
        raise corrupt(
            f"{folder} is incomplete: its {CONFIG_NAME} puts the weights in {place}, which is "
            "missing. Copy that file, or give the path of the weights.",
            Problem(file=str(place), cause=f"it is missing, though {CONFIG_NAME} names it"),
        )
    return place


def read_index(checkpoint: ForeignCheckpoint, handle: ReadHandle, folder: Location | None) -> None:
    """Fill in the checkpoint from an ``*.index.json`` and its safetensors or ``torch.save`` shards.

    As in ``from_pretrained``, the index only chooses the shards. Every tensor in them is read, and
    where two hold the same name, the shard whose name sorts last wins.
    """
    if folder is None:
        raise UnsupportedFormatError(
            f"{handle.name} is the index of a model that is split over several files, which "
            "cannot be found from a file object. Give its path instead."
        )
    checkpoint.format = "safetensors"
    checkpoint.checksummed = True
    with parsing(handle.name):
        index = read_json(handle, 0, handle.size, "index")
        files = index.get("weight_map")
        if type(files) is not dict or len(files) > limits.TENSORS:
            raise MalformedError("its weight_map is not a mapping of tensors to files")
        places = {key: member(folder, name) for key, name in files.items()}
    if type(index.get("metadata")) is dict:
        checkpoint.metadata = index["metadata"]
    listed: dict[Location, list[str]] = defaultdict(list)
    for key in sorted(files, key=files.__getitem__):
        listed[places[key]].append(key)
    found: dict[str, View | CorruptCheckpointError | None] = dict.fromkeys(files)
    for place, keys in listed.items():
        shard = _read_shard(checkpoint, place)
        found.update(shard if isinstance(shard, dict) else dict.fromkeys(keys, shard))
    nodes = []
    for key, view in found.items():
        if view is None:
            view = corrupt(
                f"{places[key]} lacks the tensor {key!r}, which {handle.name} lists for it, so "
                "they are from different saves. Copy the folder again.",
                Problem(file=str(places[key]), cause="the index puts it here, but it is not here"),
            )
            checkpoint.incomplete.append(view)
        if isinstance(view, View):
            nodes.append(add_view(checkpoint, key, view))
        else:
            nodes.append(checkpoint.add(TensorEntry((key,), "uint8", (0,), "cpu"), view))
    checkpoint.root = {"t": "dict", "k": list(found), "v": nodes}


def _read_shard(
    checkpoint: ForeignCheckpoint, place: Location
) -> dict[str, View] | CorruptCheckpointError:
    """Return the tensors of one shard by name, or the error that makes it unreadable."""
    try:
        handle = checkpoint.open_file(place)
        kind = identify(handle)
        if kind == "torch":
            checkpoint.format = "torch"
            return read_named_views(checkpoint, handle)
        if kind != "safetensors":
            raise corrupt(
                f"{place} is not a shard of a model. Copy it again.",
                Problem(file=str(place), cause="it is not a shard of a model"),
            )
        checkpoint.checksummed = False
        return read_header(checkpoint, handle)[0]
    except CheckpointNotFoundError:
        error = missing_shard(checkpoint.name, place)
    except CorruptCheckpointError as damage:
        error = damage
    except UnsupportedFormatError as other:
        checkpoint.incomplete.append(other)
        return damaged(str(place), str(other))
    checkpoint.incomplete.append(error)
    return error
