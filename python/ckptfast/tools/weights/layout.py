"""Decides the dtype, the file and the byte offset of each tensor in a set of safetensors files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckptfast.arguments import choice
from ckptfast.errors import UnsupportedTypeError, option
from ckptfast.format.schema import ITEM_SIZES, TensorEntry
from ckptfast.format.sniff import SAFETENSORS_HEADER_LIMIT
from ckptfast.reading.foreign.safetensors import DTYPES

FLOATS = ("float16", "bfloat16", "float32", "float64")
"""These are cast. Narrower ones are quantized values, which mean nothing without their scales."""

_ALIASES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
}
SHARD_SIZE = "5GB"

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_name(dtype: torch.dtype | str) -> str:
    """Return a dtype's name without the prefix ``torch.``."""
    return str(dtype).removeprefix("torch.")


def check_dtype(dtype: torch.dtype | str | None) -> str | None:
    """Read ``dtype=`` as the name of a floating-point dtype, accepting aliases such as "bf16"."""
    return None if dtype is None else choice("dtype", dtype_name(dtype), FLOATS, _ALIASES)


@dataclass(frozen=True)
class WeightsFile:
    """The plan of one safetensors file: its header, the tensors' offsets and its total size."""

    header: bytes
    starts: dict[str, int]
    """The first byte of each tensor, in the order in which they follow the header."""
    size: int


def is_storable(entry: TensorEntry) -> bool:
    """Return whether safetensors can hold a tensor of this dtype and shape."""
    return entry.dtype in _CODES and (_CODES[entry.dtype] != "F4" or bool(entry.shape))


def lay_out(
    entries: Mapping[str, TensorEntry], metadata: Mapping[str, Any], limit: int | None = None
) -> list[WeightsFile]:
    """Divide tensors among safetensors files of at most ``limit`` bytes of data, and plan each.

    A larger tensor has a file to itself.
    """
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
    return [_lay_out_file(group, texts) for group in groups]


def _lay_out_file(entries: dict[str, TensorEntry], metadata: dict[str, str]) -> WeightsFile:
    """Build the header and the offsets of one safetensors file that holds these tensors."""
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
