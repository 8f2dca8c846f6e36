"""Reads the folders that ``torch.distributed.checkpoint`` writes, in one process.

Their pickles are parsed, never run. A value of an unknown class stays inert, as in a torch file.
"""

from __future__ import annotations

import functools
import io
import json
import re
from collections import defaultdict
from typing import Any

from ckptfast.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    corrupt,
    problem_of,
)
from ckptfast.format import limits
from ckptfast.format.boxes import tiles
from ckptfast.format.container import damaged, digest
from ckptfast.format.schema import ITEM_SIZES, MalformedError, NewerFormatError, shape_fits
from ckptfast.format.sniff import starts_safetensors
from ckptfast.reading.foreign.base import ForeignCheckpoint, member, missing_shard, parsing
from ckptfast.reading.foreign.pickles import Call, Global, read_pickle
from ckptfast.reading.foreign.safetensors import read_header
from ckptfast.reading.foreign.torchfile import as_dense, integers, parse
from ckptfast.reading.foreign.translation import Lost, Tiled, translate
from ckptfast.reading.foreign.views import Tile, View, Window
from ckptfast.storage.base import Location, ReadHandle

_METADATA_NAME = ".metadata"
_SAVE_AGAIN = "and save the state again with ckptfast.save(..., group=)."


def find_metadata(folder: Location, names: list[str]) -> Location | None:
    """Return the metadata file if DCP wrote this folder. Raise if its shards cannot be joined."""
    shards = [name for name in names if name.endswith(".distcp")]
    if (shards or set(names) <= {_METADATA_NAME}) and (folder / _METADATA_NAME).kind():
        return folder / _METADATA_NAME
    if own := [name for name in names if re.fullmatch(r"__\d+\.metadata", name)]:
        if own == ["__0.metadata"] and all(name.startswith("__0_") for name in shards):
            return folder / own[0]
        raise UnsupportedFormatError(
            f"{folder} is a torch.distributed.checkpoint that several ranks wrote with "
            "use_collectives=False. It does not record how many they were, or that their files "
            "are from one save, so ckptfast does not join them. Load it with dcp.load on the same "
            f"ranks, {_SAVE_AGAIN}"
        )
    if shards:
        raise UnsupportedFormatError(
            f"{folder} holds shards of a torch.distributed.checkpoint, but not the hidden file "
            f"{_METADATA_NAME} that describes them: the save did not finish, or a copy left it "
            "out. Copy it again with its hidden files, or use an earlier checkpoint."
        )
    return None


def refuse_pieces(folder: Location, names: list[str]) -> None:
    """Raise if the folder holds each rank's pieces of the tensors, as safetensors files."""
    if any(re.fullmatch(r"shard-\d+-model-\d+-of-\d+\.safetensors", name) for name in names):
        raise UnsupportedFormatError(
            f"{folder} holds the pieces of tensors that torch.distributed.checkpoint's "
            "HuggingFaceStorageWriter wrote with save_distributed=True. They do not record the "
            "whole shapes, so ckptfast does not join them. Load them with dcp.load and "
            f"HuggingFaceStorageReader, {_SAVE_AGAIN}"
        )


def read_dcp(checkpoint: ForeignCheckpoint, metadata: Location) -> None:
    """Fill in the checkpoint from DCP's metadata file, nesting its flat keys as they were saved."""
    checkpoint.format = "dcp"
    handle = checkpoint.open_file(metadata)
    with parsing(handle.name):
        if handle.size > 4 * limits.SECTION_BYTES:
            raise MalformedError(f"it is over the limit of {4 * limits.SECTION_BYTES} bytes")
        data = handle.read(0, handle.size)
        checkpoint.fingerprint = digest(data)
        match _fields(read_pickle(io.BytesIO(data), len(data))):
            case {"state_dict_metadata": dict(items), "storage_data": dict(places)} as fields:
                paths = fields.get("planner_data")
            case _:
                raise MalformedError("it does not describe a torch.distributed.checkpoint")
        reader = _ItemReader(checkpoint, metadata, places)
        root: dict[Any, Any] = {}
        for name, item in items.items():
            path = paths.get(name, (name,)) if type(paths) is dict else (name,)
            _insert(root, path, reader.value(name, item))
        translate(checkpoint, _with_lists(root), reader.pickle_size + len(data))


def _fields(record: Any) -> Any:
    """Return the attributes of a pickled object's record, or ``None`` for a plain value."""
    return record.state if type(record) is Call else None


class _Branch(dict[Any, Any]):
    """A container that DCP flattened. Integer keys were positions in a list."""


def _insert(root: dict[Any, Any], path: Any, value: Any) -> None:
    """Put a value at its key path in nested dicts, creating the levels on the way."""
    if type(path) is not tuple or not 0 < len(path) <= limits.NESTING:
        raise MalformedError("a key path is malformed")
    for depth, key in enumerate(path, 1):
        if not (type(key) is str or (type(key) is int and 0 <= key < limits.TENSORS)):
            raise MalformedError("a key path is malformed")
        root = root.setdefault(key, _Branch() if depth < len(path) else value)
        if depth < len(path) and type(root) is not _Branch:
            raise MalformedError(f"the key path {path} leads through a value")


def _with_lists(branch: dict[Any, Any]) -> Any:
    """Return the nested dicts with each level whose keys are all integers made a list again."""
    built = {k: _with_lists(v) if type(v) is _Branch else v for k, v in branch.items()}
    if built and all(type(key) is int for key in built):
        return [built.get(position) for position in range(max(built) + 1)]
    match built:
        case {"state": dict(state), "param_groups": list(groups)}:
            built["state"] = _renumbered(state, groups)
    return built


def _renumbered(state: dict[Any, Any], groups: list[Any]) -> dict[Any, Any]:
    """Return an optimizer's state under its integer parameter ids again.

    DCP makes strings of those ids, and under strings the state would go unused.
    """
    lists = [group.get("params") for group in groups if type(group) is dict]
    numbers = {str(n): n for own in lists if type(own) is list for n in own if type(n) is int}
    return {numbers.get(key, key): value for key, value in state.items()}


class _ItemReader:
    """Finds the tensors and other values of a DCP checkpoint in its data files.

    Each chunk of a tensor, and each other value, is a ``torch.save`` within a data file. With
    ``SerializationFormat.SAFETENSORS``, a data file instead ends in one safetensors file that holds
    all its chunks, and the offset of each chunk is the start of that file.
    """

    def __init__(self, checkpoint: ForeignCheckpoint, metadata: Location, places: dict[Any, Any]):
        self._checkpoint = checkpoint
        self._files: dict[str, ReadHandle | None] = {}
        self._metadata = metadata
        self._folder = metadata.parent
        self._bundle = functools.cache(self._read_bundle)
        self._places: dict[str, dict[Any, tuple[str, int, int]]] = defaultdict(dict)
        self.pickle_size = 0
        checkpoint.checksummed = True  # Until a chunk is met that has no checksum.
        for index, place in places.items():
            match _fields(index), _fields(place):
                case _, {"transform_descriptors": [_, *_] as transforms}:
                    raise NewerFormatError(f"its data went through the extensions {transforms}")
                case (
                    {"fqn": str(name)} as key,
                    {"relative_path": str(file), "offset": int(start), "length": int(size)},
                ) if start >= 0 and size >= 0:
                    offsets = None if key.get("offset") is None else integers(key["offset"])
                    self._places[name][offsets] = file, start, size
                    self._open(file)
                case _:
                    raise MalformedError("the place of an item is malformed")

    def _open(self, name: str) -> None:
        """Open a data file once. One that is missing marks the checkpoint as incomplete."""
        if name in self._files:
            return
        place = member(self._folder, name)
        try:
            self._files[name] = self._checkpoint.open_file(place)
        except CheckpointNotFoundError:
            self._files[name] = None
            self._checkpoint.incomplete.append(missing_shard(str(self._folder), place))

    def value(self, name: str, item: Any) -> Any:
        """Return an item of the metadata as a ``Tiled`` tensor, a parsed value, or ``Lost``."""
        if type(item) is Call and item.name.endswith(".BytesStorageMetadata"):
            try:
                return self._parse(name, None)
            except CorruptCheckpointError as error:
                message = (
                    f"{error.file} is damaged: in the value {name!r}, {error.cause}. Copy it "
                    "again, or keep the rest with `ckptfast salvage`."
                )
                self._checkpoint.incomplete.append(corrupt(message, problem_of(error)))
                return Lost(error)
        match _fields(item):
            case {
                "properties": Call(state=(Global("torch", dtype), *_))
                | Call(state={"dtype": Global("torch", dtype)}),
                "size": size,
                "chunks": list(chunks),
            }:
                if dtype not in ITEM_SIZES:
                    raise NewerFormatError(f"tensor {name!r} has the dtype {dtype!r}")
                shape = integers(size)
                pieces = [self._tile(name, dtype, shape, chunk) for chunk in chunks]
                if shape_fits(shape, dtype) and tiles([p.offsets + p.shape for p in pieces], shape):
                    return Tiled(dtype, shape, pieces)
        raise MalformedError(f"the chunks of {name!r} are malformed, or do not cover it")

    def _tile(self, name: str, dtype: str, whole: tuple[int, ...], chunk: Any) -> Tile:
        """Return the tile for one chunk of a tensor. Its data file is not read yet."""
        match _fields(chunk):
            case {"offsets": start, "sizes": sizes}:
                offsets, shape = integers(start), integers(sizes)
                if len(offsets) == len(shape) == len(whole) and min(shape, default=0) >= 0:
                    view = functools.partial(self._view, name, offsets, dtype, shape)
                    return Tile(offsets, shape, functools.cache(view))
        raise MalformedError(f"a chunk of {name!r} is malformed")

    def _view(
        self, name: str, offsets: tuple[int, ...], dtype: str, shape: tuple[int, ...]
    ) -> View:
        """Find a chunk's bytes in its data file. Raise if its dtype or shape is not as listed."""
        handle, start, _ = self._locate(name, offsets)
        if (bundle := self._bundle(handle, start)) is not None:
            view = bundle.get((name, offsets))
        else:
            try:
                dense = as_dense(self._parse(name, offsets))
            except (MalformedError, NewerFormatError) as error:
                raise damaged(handle.name, str(error)) from None
            view = dense.view if dense else None
        if view is None or (view.dtype, view.shape) != (dtype, shape):
            raise damaged(
                handle.name, f"a chunk is not the tensor that {self._metadata.name} describes"
            )
        return view

    def _read_bundle(
        self, handle: ReadHandle, start: int
    ) -> dict[tuple[str, tuple[int, ...]], View] | None:
        """Return the chunks by name and offsets if a safetensors file begins at ``start``."""
        if not starts_safetensors(head := handle.read(start, min(handle.size - start, 9))):
            return None
        if start + 8 + int.from_bytes(head[:8], "little") > handle.size:
            raise damaged(handle.name, "the file is cut off", handle.size)
        self._checkpoint.checksummed = False
        views, metadata = read_header(self._checkpoint, handle, start)
        try:
            saved = json.loads(metadata["DCP_SHARDING_INFO"])
            return {(key, tuple(saved[key]["saved_offsets"])): v for key, v in views.items()}
        except (KeyError, TypeError, ValueError, RecursionError):
            raise damaged(handle.name, "it does not say where its chunks belong", start) from None

    def _locate(self, name: str, offsets: tuple[int, ...] | None) -> tuple[ReadHandle, int, int]:
        """Return the file, offset and size of a chunk, or of a value if ``offsets`` is ``None``."""
        if offsets not in self._places[name]:
            raise damaged(str(self._metadata), "no file is listed for it")
        file, start, size = self._places[name][offsets]
        handle = self._files[file]
        if handle is None:
            raise missing_shard(str(self._folder), member(self._folder, file))
        if start + size > handle.size:
            raise damaged(handle.name, "the file is cut off", handle.size)
        return handle, start, size

    def _parse(self, name: str, offsets: tuple[int, ...] | None) -> Any:
        """Parse the ``torch.save`` that holds a chunk or a value, and return its inert record."""
        handle, start, size = self._locate(name, offsets)
        try:
            parsed = parse(Window(handle, start, size))
        except (MalformedError, NewerFormatError, CorruptCheckpointError):
            raise damaged(handle.name, "its record cannot be parsed", start) from None
        self.pickle_size += parsed.pickle_size
        self._checkpoint.checksummed &= all(b.crc is not None or not b.size for b in parsed.blobs)
        return parsed.value
