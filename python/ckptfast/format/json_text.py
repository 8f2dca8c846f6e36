"""Encodes and decodes the JSON of a manifest, within limits that keep it cheap to parse."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ckptfast.format import limits, tables
from ckptfast.format.schema import MalformedError

_BLOCK = 192 << 10


def encode_json(value: Any) -> bytes:
    """Return compact JSON for a value, which may be a tree that holds column tables."""
    return json.dumps(value, separators=(",", ":"), check_circular=False, default=_stored).encode()


def _stored(value: Any) -> Any:
    """Return the JSON form of a column table. It is the ``default`` hook of ``json.dumps``."""
    if type(value) is not tables.Table:
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return {"rows": "", **value.stored}  # So that it begins with the mark.


def too_many_brackets(text: bytes) -> bool:
    """Return whether JSON text may hold more lists and objects than ``limits.BRACKETS``."""
    return len(text) > limits.BRACKETS and text.count(b"[") + text.count(b"{") > limits.BRACKETS


def too_large_a_tree(text: bytes) -> bool:
    """Return whether JSON text is over ``LARGE_TREE_BRACKETS``, not counting inside strings."""
    if text.count(b"[") + text.count(b"{") <= limits.LARGE_TREE_BRACKETS:
        return False
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    count, quoted = 0, np.zeros(1, bool)
    for start in range(0, len(codes), _BLOCK):  # A mask of the whole would be as large as it.
        block = codes[start : start + _BLOCK]
        quoted = np.logical_xor.accumulate(block == ord('"')) ^ quoted[-1]
        count += sum(int(np.count_nonzero((block == code) > quoted)) for code in b"[{")
    return count > limits.LARGE_TREE_BRACKETS


def decode_json(text: bytes, what: str, large: bool = False, hook: Any = None) -> Any:
    """Parse JSON, or raise ``MalformedError`` naming ``what`` if it is invalid or too large.

    ``large`` selects the limit for a large tree. ``hook`` is the parser's ``object_hook``.
    """
    if too_large_a_tree(text) if large else too_many_brackets(text):
        limit = limits.LARGE_TREE_BRACKETS if large else limits.BRACKETS
        raise MalformedError(f"its {what} is over the limit of {limit} lists and objects")
    try:
        return json.loads(text.decode(), object_hook=hook)
    except (ValueError, RecursionError):
        raise MalformedError(f"its {what} is not valid JSON, or is nested too deeply") from None
