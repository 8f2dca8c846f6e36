"""What ``dtype=`` does to a tensor."""

from __future__ import annotations

import torch

from ckptfast.arguments import choice

FLOATS = ("float16", "bfloat16", "float32", "float64")
"""These are cast. Narrower ones are quantized values, which mean nothing without their scales."""

_ALIASES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
}


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtype(dtype: torch.dtype | str | None) -> str | None:
    return None if dtype is None else choice("dtype", dtype_name(dtype), FLOATS, _ALIASES)
