"""The records of a manifest, and their validation. docs/reference/format specifies them."""

from __future__ import annotations

import dataclasses
import math
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from ckptfast.format import limits
from ckptfast.format.names import shard_name
from ckptfast.records import KeyPath, key_name

CHUNK_SIZE = 1 << 20

CHUNK = np.dtype(
    [
        ("offset", "<u8"),
        ("stored_size", "<u4"),
        ("raw_size", "<u4"),
        ("stored_sum", "<u8"),
        ("raw_hash", "<u8", (2,)),
        ("file", "<u4"),
        ("codec", "u1"),
        ("flags", "u1"),
        ("reserved", "<u2"),
    ]
)
ChunkTable = npt.NDArray[np.void]
HAS_NAN, HAS_INFINITY = 1, 2
DELTA_CODEC = 3

ITEM_SIZES: Mapping[str, int] = {
    name: size
    for size, names in {
        1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
        "float8_e8m0fnu float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2 "
        + " ".join(f"int{n} uint{n}" for n in range(1, 8)),
        2: "uint16 int16 float16 bfloat16 bits16",
        4: "uint32 int32 float32 complex32 bcomplex32",
        8: "uint64 int64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}
"""Bytes per element, by the dtype's name in torch."""

Kind = Literal["weight", "buffer", "optimizer", "other"]
"""Where a tensor was found: a module's parameter, the rest of a module's state, and so on."""
_KINDS = frozenset(("weight", "buffer", "optimizer", "other"))
_KEY_TYPES = frozenset((str, int))
_SURELY_FITS = limits.TENSOR_BYTES // max(ITEM_SIZES.values())

IS_PARAMETER, REQUIRES_GRAD = 1, 2


class MalformedError(ValueError):
    """Part of a manifest breaks the format. Its reader adds the file's name."""


class NewerFormatError(ValueError):
    """Part of a manifest needs a later release. Its reader adds the file's name."""


class TensorEntry(NamedTuple):
    """One dense tensor. Its id is its position in the index; ``shape`` is the global shape."""

    path: KeyPath
    dtype: str
    shape: tuple[int, ...]
    device: str
    kind: Kind = "other"
    flags: int = 0
    strides: tuple[int, ...] | None = None
    """The strides to restore, or ``None`` for row-major. ``resize_strides`` gives a shard's."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


def chunk_count(nbytes: int) -> int:
    """Return how many chunks of at most ``CHUNK_SIZE`` are needed for this many bytes."""
    return -(-nbytes // CHUNK_SIZE)


def parse_entries(rows: Any) -> list[TensorEntry]:
    """Check the JSON rows of a tensor index, and return them as entries without strides."""
    if type(rows) is not list or len(rows) > limits.TENSORS:
        raise MalformedError(f"the tensor index is not a list of at most {limits.TENSORS} entries")
    with suppress(TypeError, ValueError):
        return _parse_columns(rows)
    return [_parse_entry(row, number) for number, row in enumerate(rows)]


def _parse_columns(rows: list[Any]) -> list[TensorEntry]:
    """Check an index a column at a time, which is quick. Raise if any row needs a closer look."""
    paths, dtypes, shapes, devices, kinds, flags = zip(*rows, strict=True)
    # Equal strings become one object, and any other type raises.
    dtypes, devices, kinds = (tuple(map(sys.intern, texts)) for texts in (dtypes, devices, kinds))
    sizes = list(chain.from_iterable(shapes))
    if not (
        {list}.issuperset(map(type, chain(rows, paths, shapes)))
        and _KEY_TYPES.issuperset(map(type, chain.from_iterable(paths)))
        and {int}.issuperset(map(type, chain(sizes, flags)))
        and ITEM_SIZES.keys() >= set(dtypes)
        and _KINDS.issuperset(kinds)
        and 0 <= min(flags) <= max(flags) <= IS_PARAMETER | REQUIRES_GRAD
        and max(map(len, shapes)) <= limits.DIMENSIONS
        and 0 <= min(sizes, default=0) <= max(sizes, default=0) <= _SURELY_FITS
        and max(counts := list(map(math.prod, shapes))) <= _SURELY_FITS
        and all(shape_fits(shapes[at], dtypes[at]) for at, count in enumerate(counts) if not count)
    ):
        raise ValueError
    fields = map(tuple, paths), dtypes, map(tuple, shapes), devices, kinds, flags, repeat(None)
    return list(map(tuple.__new__, repeat(TensorEntry), zip(*fields, strict=False)))


def _parse_entry(row: Any, number: int) -> TensorEntry:
    """Check one JSON row of the tensor index in full, and return it as a ``TensorEntry``."""
    match row:
        case [list(path), str(dtype), list(shape), str(device), str(kind), int(flags)] if (
            kind in _KINDS and _KEY_TYPES.issuperset(map(type, path))
        ):
            entry = TensorEntry(tuple(path), dtype, tuple(shape), device, *row[4:])
        case _:
            raise MalformedError(f"entry {number} of the tensor index is malformed")
    if dtype not in ITEM_SIZES:
        raise NewerFormatError(f"tensor {key_name(entry.path)!r} has the dtype {dtype!r}")
    if not 0 <= flags <= IS_PARAMETER | REQUIRES_GRAD or not shape_fits(shape, dtype):
        raise MalformedError(f"tensor {key_name(entry.path)!r} has an impossible shape or flags")
    return entry


def shape_fits(shape: list[Any] | tuple[Any, ...], dtype: str) -> bool:
    """Return whether a shape is valid and within the limits. An empty dimension counts as 1."""
    if len(shape) > limits.DIMENSIONS:
        return False
    nbytes = ITEM_SIZES[dtype]
    for size in shape:
        if type(size) is not int or size < 0:
            return False
        nbytes *= size or 1
    return nbytes <= limits.TENSOR_BYTES


class Ranking(NamedTuple):
    """The metric by which a run picks its best checkpoint, and whether lower or higher wins."""

    metric: str
    mode: Literal["min", "max"]


def _parse_ranking(value: Any) -> Ranking | None:
    """Return the ``Ranking`` that a summary stores as ``[metric, mode]``, if it has one."""
    match value:
        case None:
            return None
        case [str(), "min" | "max"]:
            return Ranking(*value)
    raise MalformedError("the ranking in the summary is malformed")


class Base(NamedTuple):
    """Shards of an earlier save that an incremental checkpoint needs."""

    save_id: str
    """In hex."""
    step: int | None
    """The step of the run whose folder has them, or ``None`` for the checkpoint's own folder."""
    ranks: list[list[int]]
    """``[start, stop]`` for each stretch of the ranks whose shards they are."""

    def has(self, rank: int) -> bool:
        """Return whether this rank's shard of the earlier save is among those needed."""
        return any(start <= rank < stop for start, stop in self.ranks)

    def names(self) -> list[str]:
        """Return the file names of the needed shards."""
        save_id = bytes.fromhex(self.save_id)
        return [shard_name(save_id, rank) for pair in self.ranks for rank in range(*pair)]


def excess_of_bases(bases: Sequence[Base]) -> str | None:
    """Return words for the limit that a root's list of bases exceeds, or ``None`` if it fits."""
    if len(bases) > limits.ROOT_BASES:
        return f"more than {limits.ROOT_BASES} earlier saves, which is the limit"
    if sum(stop - start for base in bases for start, stop in base.ranks) > limits.BASE_FILES:
        return f"more than {limits.BASE_FILES} shards of earlier saves, which is the limit"
    return None


def _parse_bases(rows: Any, world_size: int) -> tuple[Base, ...]:
    """Check the JSON rows of a summary's ``bases``, and return them as records."""

    def parse(row: Any) -> Base:
        match row:
            case [str(save_id), int() | None as step, list(ranks)] if (
                re.fullmatch("[0-9a-f]{32}", save_id)
                and not isinstance(step, bool)
                and 0 <= (step or 0) < 10**40
                and all(type(pair) is list and [*map(type, pair)] == [int, int] for pair in ranks)
            ):
                edges = [0, *(edge for pair in ranks for edge in pair), world_size]
                if edges == sorted(edges):
                    return Base(save_id, step, ranks)
        raise MalformedError("a base in the summary is malformed")

    listed = rows[: limits.ROOT_BASES + 1] if isinstance(rows, list | tuple) else [None]
    bases = tuple(map(parse, listed))
    if excess := excess_of_bases(bases):
        raise MalformedError(f"its summary names {excess}")
    return bases


_STORED_AS = {"run_id": "history", "writer_id": "stint"}
"""The fields of a summary that have another name in a file."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The part of a manifest that is always read. A root's sizes cover all of its shards."""

    writer: Mapping[str, str] = field(default_factory=dict)
    created: float = 0.0
    world_size: int = 1
    metadata: Mapping[str, Any] = field(default_factory=dict)
    finite: bool = True
    raw_bytes: int = 0
    shard_bytes: int = 0
    """The total size of the other files of this checkpoint."""
    step: int | None = None
    sequence: int | None = None
    """The position of this save among the commits of its run."""
    run_id: str | None = None
    """Names the line of commits that ``sequence`` counts. The first release has none."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    ranking: Ranking | None = None
    bases: tuple[Base, ...] = ()
    base_bytes: int = 0
    """The total size of their files."""
    writer_id: str | None = None
    """Names the ``Checkpointer`` that saved it, if that had a local tier."""
    forced: bool = False
    """Whether the local tier must copy it to the run's folder, however far the copy is behind."""
    partial: str = ""
    """If a ``Checkpointer`` saved it with ``select`` or ``exclude``, a name for their patterns."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields under their stored names, without those of unused features."""
        fields = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        if not self.bases:
            del fields["bases"], fields["base_bytes"]
        if self.writer_id is None:
            del fields["writer_id"], fields["forced"]
        if fields.pop("partial"):
            fields |= {"partial": True, "selection": self.partial}
        return {_STORED_AS.get(name, name): value for name, value in fields.items()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Summary:
        """Return the summary for parsed JSON. Raise ``MalformedError`` if a field is invalid."""
        match fields:
            case {
                "writer": dict(writer),
                "created": int(created) | float(created),
                "world_size": int(world_size),
                "metadata": dict(),
                "finite": bool(),
                "raw_bytes": int(),
                "shard_bytes": int(),
                "step": int() | None,
                "sequence": int() | None,
                "metrics": dict(metrics),
            } if (
                0 <= created < 2**37
                and isinstance(fields.get("history"), str | None)
                and isinstance(fields.get("stint"), str | None)
                and isinstance(fields.get("forced", False), bool)
                and isinstance(fields.get("partial", False), bool)
                and isinstance(fields.get("selection", ""), str)
                and type(fields.get("base_bytes", 0)) is int
                and fields.get("base_bytes", 0) >= 0
                and 1 <= world_size <= limits.RANKS
                and all(type(value) is str for value in writer.values())
                and all(type(value) in (int, float) for value in metrics.values())
            ):
                fields = {
                    "base_bytes": 0,
                    "forced": False,
                    **fields,
                    **{name: fields.get(stored) for name, stored in _STORED_AS.items()},
                    "partial": fields.get("selection", "unknown") if fields.get("partial") else "",
                    "bases": _parse_bases(fields.get("bases", ()), world_size),
                    "ranking": _parse_ranking(fields.get("ranking")),
                }
                return cls(**{item.name: fields[item.name] for item in dataclasses.fields(cls)})
        raise MalformedError("a field of the summary is missing or malformed")
