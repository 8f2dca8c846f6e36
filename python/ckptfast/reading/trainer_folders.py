"""Recognizes and checks the ``checkpoint-N`` folders of a Transformers ``Trainer``.

``TrainerMixin`` writes a list of each folder's files, with their sizes and hashes, as
``LIST_NAME``.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import xxhash

from ckptfast.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    corrupt,
)
from ckptfast.format.sniff import SAFETENSORS_HEADER_LIMIT, ZIP_MAGIC
from ckptfast.records import Problem
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import Location, ReadHandle

STATE_NAME = "optimizer.ckpt"
LIST_NAME = "ckptfast-files.json"
PROGRESS_NAME = "trainer_state.json"

PLACEHOLDER_NAMES = ("optimizer.pt", "scheduler.pt")
PLACEHOLDER = (
    b"\x80\x02cckptfast\n"
    b"TrainerMixin saved this state in optimizer.ckpt, so resume with TrainerMixin\n."
)
"""The content of those files beside an ``optimizer.ckpt``.

Without them, a plain Trainer would resume with a new optimizer. It is a pickle that refers to a
name which does not exist, so ``torch.load`` fails and quotes that sentence.
"""

_VERSION = 1
_BLOCK = 8 << 20
_CACHED_BYTES = 256 << 10  # So many stay in the CPU's cache from a read to their hash.
_ZIP_END_SIZE = 22
_WEIGHTS = re.compile(r"(.*/)?(adapter_|pytorch_)?model([-.][^/]*|_fsdp.bin)")
_TRAINERS_OWN = re.compile(
    r"((adapter_|pytorch_)?model(-\d+-of-\d+|_fsdp)?|optimizer|scheduler|scaler|rng_state(_\d+)?)"
    r"\.(safetensors|bin|pt|pth)"
)
_TRAINERS_FOLDERS = re.compile(r"global_step\d+|(optimizer|pytorch_model_fsdp)_\d+")


class Listed(NamedTuple):
    """The size and the hash that a folder's list records for one file."""

    size: int
    xxh128: str | None
    """``None`` for the files of ``optimizer.ckpt``, which have checksums of their own."""


def step_of(name: str) -> int | None:
    """Return N for the name ``checkpoint-N``, and ``None`` for any other name."""
    match = re.fullmatch(r"checkpoint-([0-9]+)", name)
    return int(match[1]) if match else None


def is_trainer_folder(location: Location) -> bool:
    """Tell whether a Trainer wrote this folder. A plain Trainer and release 0.1.0 write no list."""
    if location.kind() != "folder":
        return False
    names = location.children()
    signs = [STATE_NAME in names, PROGRESS_NAME in names, step_of(location.name) is not None]
    return LIST_NAME in names or sum(signs) > 1


def describe(folder: Location, name: str, meter: Meter, hashed: bool = True) -> Listed:
    """Return the size of a file in the folder and, with ``hashed``, the hash of all its bytes."""
    with closing((folder / name).open()) as handle:
        if not hashed or name.partition("/")[0] == STATE_NAME:
            return Listed(handle.size, None)
        digest, step = xxhash.xxh3_128(), _BLOCK if handle.remote else _CACHED_BYTES

        def add(start: int, stop: int) -> None:
            for offset in range(start, stop, step):
                digest.update(handle.read(offset, min(step, stop - offset)))

        for start in range(0, handle.size, _BLOCK):
            stop = min(start + _BLOCK, handle.size)
            folder.in_one_trip(functools.partial(add, start, stop))
            meter.advance(stop - start)
        return Listed(handle.size, digest.hexdigest())


def encode_list(files: Mapping[str, Listed]) -> bytes:
    """Return the JSON content of a folder's list of files."""
    entries = {name: files[name]._asdict() for name in sorted(files)}
    return json.dumps({"version": _VERSION, "files": entries}, indent=1).encode()


def read_list(folder: Location) -> dict[str, Listed] | Problem | None:
    """Return the listed files by relative path, the list's damage, or ``None`` if it is absent."""
    place = folder / LIST_NAME
    try:
        content = json.loads(place.read_bytes())
        if content["version"] > _VERSION:
            raise UnsupportedFormatError(f"{place} was written by a newer ckptfast. Upgrade it.")
        files = {name: Listed(**entry) for name, entry in content["files"].items()}
        for name, entry in files.items():
            if {"", ".", ".."} & set(name.split("/")) or type(entry.size) is not int:
                raise ValueError(f"its entry for {name!r} is invalid")
    except CheckpointNotFoundError:
        return None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        return Problem(file=str(place), cause=f"it is not a list of files ({error})")
    return files


def check_files(folder: Location, meter: Meter, hashed: bool = True) -> Iterator[Problem]:
    """Yield a problem for each file that differs from the list, in size or also in hash."""
    files = read_list(folder)
    if isinstance(files, Problem):
        yield files
    elif files is None:
        yield from _check_unlisted(folder)
    else:
        for name, listed in files.items():
            if cause := _difference_from_list(folder, name, listed, meter, hashed):
                yield Problem(file=str(folder / name), cause=cause)


def _check_unlisted(folder: Location) -> Iterator[Problem]:
    """Yield the files of a folder without a list that a kill or a power cut left short."""
    cause = "it is missing or cut off, as when a save is killed"
    if read_trainer_state(folder) is None:
        yield Problem(file=str(folder / PROGRESS_NAME), cause=cause)
    names = folder.children()
    files = [folder / name for name in names if _TRAINERS_OWN.fullmatch(name)]
    for below in (folder / name for name in names if _TRAINERS_FOLDERS.fullmatch(name)):
        files += [below / n for n in below.children() if n.endswith((".pt", ".distcp"))]
        files += [] if below.name.startswith("global_step") else [below / ".metadata"]
    for file in files:
        if file.kind() != "file":
            yield Problem(file=str(file), cause=cause)
            continue
        with closing(file.open()) as handle:
            if handle.size == len(PLACEHOLDER) and handle.read(0, handle.size) == PLACEHOLDER:
                if STATE_NAME not in names:
                    yield Problem(file=str(folder / STATE_NAME), cause=cause)
            elif not _is_full_length(handle, file.name):
                yield Problem(file=str(file), cause=cause)


def _is_full_length(handle: ReadHandle, name: str) -> bool:
    """Tell whether a safetensors file, a ``torch.save`` file or a pickle ends as it should."""
    size = handle.size
    if size < _ZIP_END_SIZE:
        return size == 0 and name.endswith(".distcp")  # A rank may have had nothing to write.
    head = handle.read(0, 8)
    if name.endswith(".safetensors"):
        length = int.from_bytes(head, "little")
        try:
            header = json.loads(handle.read(8, min(length, size - 8, SAFETENSORS_HEADER_LIMIT)))
            ends = [v["data_offsets"][1] for k, v in header.items() if k != "__metadata__"]
            return bool(8 + length + max(ends, default=0) == size)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            return False
    tail = handle.read(size - _ZIP_END_SIZE, _ZIP_END_SIZE)
    if name == ".metadata":
        return tail.endswith(b".")
    return tail.startswith(b"PK\x05\x06") if head.startswith(ZIP_MAGIC) else any(head)


def check_weights(folder: Location, meter: Meter) -> None:
    """Raise if the folder has a list and its weights differ from it. Other files may be gone."""
    files = read_list(folder) or {}
    if isinstance(files, Problem):
        raise corrupt(f"{files}. To use the weights unchecked, delete that file.", files)
    for name in filter(_WEIGHTS.fullmatch, files):
        if cause := _difference_from_list(folder, name, files[name], meter, hashed=True):
            problem = Problem(file=str(folder / name), cause=cause)
            raise corrupt(
                f"{problem}. If you changed it on purpose, delete {folder / LIST_NAME}.", problem
            )


def _difference_from_list(
    folder: Location, name: str, listed: Listed, meter: Meter, hashed: bool
) -> str:
    """Say how a file differs from its entry in the list, or return an empty string."""
    try:
        found = describe(folder, name, meter, hashed)
    except CheckpointNotFoundError:
        return "it is missing"
    if found.size != listed.size:
        return f"it has {found.size} bytes, but was saved with {listed.size}"
    return "it has changed since it was saved" if hashed and found != listed else ""


def read_trainer_state(folder: Location) -> dict[str, object] | None:
    """Return the content of ``trainer_state.json``, or ``None`` if it is missing or malformed."""
    try:
        content = json.loads((folder / PROGRESS_NAME).read_bytes())
    except (CheckpointNotFoundError, RecursionError, ValueError):
        return None
    return content if isinstance(content, dict) else None


@dataclass(frozen=True)
class ListedFile:
    """A file of weights that must match its folder's list before it is read."""

    folder: Location
    name: str
    expected: Listed | Problem
    """Its entry in the folder's list, or the reason why that list cannot be read."""

    def damage(self, meter: Meter) -> CorruptCheckpointError | None:
        """Hash the whole file, and return an error if it differs from its entry."""
        if isinstance(problem := self.expected, Listed):
            if describe(self.folder, self.name, meter) == self.expected:
                return None
            problem = Problem(
                file=str(self.folder / self.name), cause="it has changed since it was saved"
            )
        remedy = f"to read the weights unchecked, delete {self.folder / LIST_NAME}"
        problem = replace(problem, cause=f"{problem.cause} ({remedy})")
        return corrupt(f"{problem}.", problem)


def find_listed(files: Sequence[Location]) -> list[ListedFile | None]:
    """Return the list's entry for each of these files of one folder, or ``None`` if it has none."""
    folder, prefix = files[0].parent, ""
    if step_of(folder.parent.name) is not None:  # An adapter with a name has a subfolder.
        folder, prefix = folder.parent, f"{folder.name}/"
    entries = (read_list(folder) if (folder / LIST_NAME).kind() == "file" else None) or {}
    names = [prefix + file.name for file in files]
    if isinstance(entries, Problem):
        return [ListedFile(folder, name, entries) for name in names]
    return [ListedFile(folder, name, entries[name]) if name in entries else None for name in names]
