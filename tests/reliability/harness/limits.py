"""Files past each limit of the format, which must be refused in little time and memory."""

from __future__ import annotations

import io
import json
import struct
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import ckptfast
from ckptfast.format import limits
from ckptfast.format.container import HEADER_SIZE, encode_manifest
from ckptfast.format.names import ROOT_NAME
from ckptfast.format.schema import Summary
from tests.reliability.harness.processes import Child, cap_memory, status_bytes
from tests.reliability.harness.scenarios import on_ranks, scratch
from tests.reliability.harness.tally import Violation, require
from tests.support.forging import forge
from tests.support.reference_reader import read_manifest


class Refusal(NamedTuple):
    file_bytes: int
    cause: str
    seconds: float
    memory: int


def _repeated(item: bytes, count: int) -> bytes:
    return b"[" + (item + b",") * (count - 1) + item + b"]"


def _padded(data: bytes, **sections: bytes) -> bytes:
    """With sections stored as a writer would, so that they do not expand too far."""
    _, old, start = read_manifest(data)
    with mock.patch("ckptfast.format.container.check_section"):  # A writer would refuse them.
        manifest, _ = encode_manifest(data[:HEADER_SIZE], start, Summary(), old | sections)
    return data[:start] + manifest


def _shape(shape: list[int]) -> Callable[[bytes], bytes]:
    return partial(forge, tensors=lambda rows: [[*rows[0][:2], shape, *rows[0][3:]]])


def _summary(**fields: Any) -> Callable[[bytes], bytes]:
    return partial(forge, summary=lambda summary: summary.update(fields))


def _claimed(section: str, size: int) -> Callable[[bytes], bytes]:
    return partial(forge, summary=lambda summary: summary["sections"][section].update(size=size))


def _nested(depth: int) -> Callable[[bytes], bytes]:
    return partial(forge, tree=lambda _: b'{"t":"list","v":[' * depth + b"]}" * depth)


def _rows(data: bytes) -> bytes:
    row = struct.pack("<QII", HEADER_SIZE, 1, 1 << 20) + bytes(32)
    forged: bytes = forge(_shape([1 << 38])(data), chunks=lambda _: row * (1 << 20))
    return forged


def _too_many_tensors(data: bytes) -> bytes:
    row = json.dumps([["w"], "int8", [0], "cpu", "other", 0], separators=(",", ":")).encode()
    return _padded(data, tensors=_repeated(row, limits.TENSORS + 1))


_FULL = limits.SECTION_BYTES // 3 - 1
CASES: dict[str, Callable[[bytes], bytes]] = {
    "summary over 16 MiB": lambda data: _summary(note="x" * limits.SUMMARY_BYTES)(data),
    "section over 256 MiB": _claimed("tree", limits.SECTION_BYTES + 1),
    "tiny file whose tree is 256 MiB": partial(forge, tree=lambda _: _repeated(b"[]", _FULL)),
    "over 2^24 chunks": _claimed("chunks", 48 * (limits.CHUNKS + 1)),
    "more chunks than bytes": _rows,
    "tensor over 16 TiB": _shape([limits.TENSOR_BYTES // 4 + 1]),
    "tensor of 16 TiB with one chunk": _shape([limits.TENSOR_BYTES // 4]),
    "root: tensor of 16 TiB with one chunk": _shape([limits.TENSOR_BYTES // 4]),
    "over 64 dimensions": _shape([100] + [1] * limits.DIMENSIONS),
    "nested 101 deep": _nested(limits.NESTING + 1),
    "nested 100,000 deep": _nested(100_000),
    "over 2^20 ranks": _summary(world_size=limits.RANKS + 1),
    "root: 2^20 ranks with one shard": _summary(world_size=limits.RANKS),
}
SLOW: dict[str, Callable[[bytes], bytes]] = {
    "4 MB file whose tree is 256 MiB": lambda data: _padded(data, tree=_repeated(b"[]", _FULL)),
    "over 2^21 tensors": _too_many_tensors,
}
"""These take seconds to make, and their sections must be decoded to be counted."""
CASES |= SLOW


def refuse(name: str, parent: Path) -> Refusal:
    with scratch(parent) as folder:
        path, ranks = folder / "sample.ckpt", int(name.startswith("root"))
        on_ranks(ranks, lambda group: ckptfast.save({"w": torch.ones(100)}, path, group=group))
        file = path / ROOT_NAME if ranks else path
        size = Child(lambda: file.write_bytes(CASES[name](file.read_bytes()))).result()
        return Refusal(size, *Child(partial(_measure, path)).result())


def _measure(path: Path) -> tuple[str, float, int]:
    file = io.BytesIO()
    ckptfast.save(torch.ones(1), file)
    ckptfast.load(io.BytesIO(file.getvalue()))  # So that a first call's costs are not counted.
    cap_memory()
    base, began = status_bytes("VmHWM"), time.process_time()
    try:
        ckptfast.load(path)
    except ckptfast.CorruptCheckpointError as error:
        refusal = str(error), time.process_time() - began, status_bytes("VmHWM") - base
    else:
        raise Violation("it was loaded")
    require(not ckptfast.verify(path).ok, "verify accepts it")
    return refusal
