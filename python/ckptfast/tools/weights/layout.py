"""Where each tensor lies in a set of safetensors files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptfast.errors import UnsupportedTypeError, option
from ckptfast.format.schema import ITEM_SIZES, TensorEntry
from ckptfast.format.sniff import SAFETENSORS_HEADER_LIMIT
from ckptfast.reading.foreign.safetensors import DTYPES

SHARD_SIZE = "5GB"

_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class WeightsFile:
    header: bytes
    starts: dict[str, int]
    """The first byte of each tensor, in the order in which they follow the header."""
    size: int


def fits(entry: TensorEntry) -> bool:
    """Whether safetensors can hold this tensor."""
    return entry.dtype in _CODES and (_CODES[entry.dtype] != "F4" or bool(entry.shape))


def lay_out(
    entries: Mapping[str, TensorEntry], metadata: Mapping[str, Any], limit: int | None = None
) -> list[WeightsFile]:
    """Files with at most ``limit`` bytes of tensors each. A larger tensor has a file to itself."""
    groups: list[dict[str, TensorEntry]] = [{}]
    used = 0
    for name, entry in entries.items():
        if limit is not None and groups[-1] and used + entry.nbytes > limit:
            groups.append({})
            used = 0
        groups[-1][name] = entry
        used += entry.nbytes
    texts = {
        key: value if type(value) is str else json.dumps(value)
        for key, value in {**metadata, "format": "pt"}.items()
    }
    return [_file(group, texts) for group in groups]


def _file(entries: dict[str, TensorEntry], metadata: dict[str, str]) -> WeightsFile:
    fields: dict[str, Any] = {"__metadata__": metadata}
    offsets, end = {}, 0
    # The widest first, so that each tensor is aligned for readers that map the file.
    for name, entry in sorted(entries.items(), key=lambda item: -ITEM_SIZES[item[1].dtype]):
        code, shape = _CODES[entry.dtype], list(entry.shape)
        if code == "F4":
            shape[-1] *= 2
        offsets[name], end = end, end + entry.nbytes
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    if len(text) > SAFETENSORS_HEADER_LIMIT:
        raise UnsupportedTypeError(
            f"{len(entries)} tensors are too many for one safetensors header. Write a folder of "
            f"smaller shards, or a part at a time with {option('select')}."
        )
    header = len(text).to_bytes(8, "little") + text
    starts = {name: len(header) + offset for name, offset in offsets.items()}
    return WeightsFile(header, starts, len(header) + end)
