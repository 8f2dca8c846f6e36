"""A long sequence of flat dicts, such as a log, stored by column.

docs/reference/format/values.md has it.

The columns are strings, so parsing the tree only skips over them. In memory a ``Table`` is the
``"v"`` of its sequence, and reads like the list of nodes that it stands for. So code that knows
nothing of tables is slow on them, but right.
"""

from __future__ import annotations

import base64
import json
import math
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import accumulate, chain, repeat
from operator import setitem
from typing import Any, NamedTuple

import numpy as np

from ckptfast.format import limits, tags
from ckptfast.format.nodes import SCALARS, SURROGATE, Node
from ckptfast.format.schema import MalformedError

FEWEST_ROWS = 1000
"""Shorter sequences are written as plain lists of nodes."""
LEVELS = 3
"""The most of nesting below the sequence: a row, a list in it, and an atom in that."""
MARK = b'"v":{"rows":"'
"""Begins each table in the JSON that we write."""
LISTS_MARK = b'{"lengths":"'
"""Begins each column of lists."""

_ATOMS = ("int", "float", "str", tags.NUMPY_SCALAR)
_ATOM_FIELDS = frozenset("tpa")
_SEQUENCES = tuple(tags.SEQUENCES)
_MOST_GROUPS = 256

Column = list[Node]
"""Its floats may be NaN or infinite, if it holds nothing else."""


class Lists(NamedTuple):
    """A column whose values are all lists: the length of each, and their items end to end."""

    lengths: list[int]
    items: Column


class _Parsed(NamedTuple):
    """A column as it was read. ``lengths`` is ``None`` unless its values are lists."""

    items: Column
    has_atoms: bool
    lengths: list[int] | None = None

    def cells(self, items: list[Any]) -> Iterable[Any]:
        """Return each row's value, given ``items`` in the place of the column's own."""
        if self.lengths is None:
            return items
        edges = [0, *accumulate(self.lengths)]
        return map(items.__getitem__, map(slice, edges, edges[1:]))

    def nodes(self) -> Iterable[Node]:
        """Return each row's node."""
        cells = self.cells(_as_nodes(self.items))
        return cells if self.lengths is None else [{"t": tags.LIST, "v": cell} for cell in cells]


class Table(Sequence[Node]):
    """A sequence of dict nodes that is stored by column, and parsed on first use.

    ``stored`` is untrusted JSON: ``check_outline`` checks its structure, and parsing checks the
    rest.
    """

    def __init__(self, stored: Any, errors: AbstractContextManager[None] | None = None) -> None:
        self.stored = stored
        self._errors = errors or nullcontext()
        """Names the file. A table may be parsed long after its tree was."""

    def __len__(self) -> int:
        return len(self.stored["rows"]) // 2

    def __getitem__(self, position: Any) -> Any:
        return self._nodes[position]

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes)

    def characters(self) -> int:
        """Return the total length of the strings in which the table is stored."""
        return len(self.stored["rows"]) + sum(map(len, self._texts()))

    def is_within_limit(self) -> bool:
        """Return whether the table stores enough characters for the objects that it expands to.

        This bounds the memory that a hostile file can make a reader allocate.
        """
        brackets = sum(text.count("[") + text.count("{") for text in self._texts())
        lists = sum(column["lengths"].count(",") + 1 for column in self._columns(dict))
        return self.characters() >= limits.TABLE_CHARACTERS * (len(self) + brackets + lists)

    def has_lists(self) -> bool:
        return any(self._columns(dict))

    def _columns(self, cls: type) -> Iterator[Any]:
        """Yield the stored columns of one JSON type: objects for lists, and strings for others."""
        return (one for _, columns in self.stored["groups"] for one in columns if type(one) is cls)

    def _texts(self) -> Iterator[str]:
        """Yield the stored strings of all columns."""
        return chain(self._columns(str), *map(dict.values, self._columns(dict)))

    def check_outline(self) -> None:
        """Raise ``MalformedError`` if the table's JSON structure is wrong. No column is parsed."""
        match self.stored:
            case {"rows": str(rows), "groups": list(groups), **others} if (
                rows and not others and len(groups) <= _MOST_GROUPS and all(map(_is_group, groups))
            ):
                return
        raise MalformedError("a table of the tree is malformed")

    def check(self) -> None:
        """Raise if the table's structure or any of its columns is malformed."""
        self.check_outline()
        self._parse()

    def dicts(self, values: Callable[[Column], list[Any]]) -> list[dict[str, Any]]:
        """Return the rows as new Python dicts. ``values`` builds each column that holds an atom."""
        order, groups = self._parse()
        made = []
        for count, keys, columns in groups:
            # Filling copies, a column at a time, is twice as fast as making each row at once.
            rows = list(map(dict.copy, repeat(dict.fromkeys(keys), count)))
            for key, column in zip(keys, columns, strict=True):
                items = values(column.items) if column.has_atoms else column.items
                deque(map(setitem, rows, repeat(key), column.cells(items)), 0)
            made.append(rows)
        return _interleaved(order, made)

    @cached_property
    def _nodes(self) -> list[Node]:
        """The rows as ordinary dict nodes, for code that walks the tree."""
        order, groups = self._parse()
        made = []
        for count, keys, columns in groups:
            cells = [column.nodes() for column in columns]
            rows = zip(*cells, strict=True) if keys else repeat((), count)
            made.append([{"t": tags.DICT, "k": keys, "v": list(row)} for row in rows])
        return _interleaved(order, made)

    def _parse(self) -> tuple[bytes, list[tuple[int, list[str], list[_Parsed]]]]:
        """Return each row's group number, and each group's row count, keys and parsed columns.

        A group is the rows that have the same keys.
        """
        with self._errors:
            if not self.is_within_limit():
                raise MalformedError("a table of the tree is over the limit for its size")
            try:
                order, groups = bytes.fromhex(self.stored["rows"]), self.stored["groups"]
                counts = list(map(order.count, range(len(groups))))
                if 2 * sum(counts) != len(self.stored["rows"]):
                    raise ValueError("a row is in no group")
                return order, [
                    (count, keys, [_parse_column(text, count) for text in columns])
                    for count, (keys, columns) in zip(counts, groups, strict=True)
                ]
            except (ValueError, RecursionError) as error:
                raise MalformedError(f"a table of the tree is malformed ({error})") from None


def _is_group(group: Any) -> bool:
    """Return whether JSON is a list of distinct keys, and a list of one column for each key."""
    match group:
        case [list(keys), list(columns)] if {str}.issuperset(map(type, keys)):
            return len(set(keys)) == len(keys) == len(columns) and all(map(_is_column, columns))
    return False


def _is_column(stored: Any) -> bool:
    match stored:
        case {"lengths": str(), "items": str(), **others}:
            return not others
    return type(stored) is str


def _interleaved(order: bytes, groups: list[list[Any]]) -> list[Any]:
    """Merge the groups' rows into one list, taking the next from the group that ``order`` names."""
    if len(groups) == 1:
        return groups[0]
    return list(map(next, map(list(map(iter, groups)).__getitem__, order)))


def _parse_column(text: str | dict[str, str], count: int) -> _Parsed:
    """Return the ``count`` values of a stored column.

    A column is a JSON list, base64 of doubles if all of its values are floats, or two of these if
    all are lists.
    """
    if isinstance(text, dict):
        lengths = _parse_column(text["lengths"], count).items
        if not {int}.issuperset(map(type, lengths)) or min(lengths, default=0) < 0:
            raise ValueError("a list has an impossible length")
        return _parse_column(text["items"], sum(lengths))._replace(lengths=lengths)
    column: Column
    if not text.startswith("["):
        column = np.frombuffer(base64.b64decode(text, validate=True), "<f8").tolist()
    else:
        column = json.loads(text)
    if len(column) != count:
        raise ValueError("a column does not have one value for each row")
    has_atoms = "{" in text or text.find("[", 1) > 0
    if has_atoms and not _are_cells(column):
        raise ValueError("a column holds what is neither a number nor a string")
    return _Parsed(column, has_atoms)


def _are_cells(column: Column) -> bool:
    """Return whether every node of a column is one that a table can hold."""
    return SCALARS.issuperset(map(type, column)) or all(map(_is_cell, column))


def _is_cell(node: Node) -> bool:
    """Return whether a table can hold this node: a scalar, or the atom of a number or string."""
    if type(node) is not dict:
        return type(node) in SCALARS
    parts = node.get("p")
    return (
        node.get("t") in _ATOMS
        and _ATOM_FIELDS.issuperset(node)
        and type(parts) is list
        and len(parts) == 1
        and type(parts[0]) is str
    )


def _as_nodes(column: Column) -> list[Node]:
    """Return a column with each NaN or infinity as a ``float`` atom, which JSON can hold."""
    return [
        {"t": "float", "p": [struct.pack(">d", cell).hex()]}
        if type(cell) is float and not math.isfinite(cell)
        else cell
        for cell in column
    ]


def make_table(
    keys: Iterable[tuple[str, ...]],
    rows: Iterable[Any],
    columns_of: Callable[[tuple[str, ...], list[Any]], Iterable[Column | Lists]],
) -> Table | None:
    """Return rows as a ``Table``, or ``None`` if they cannot be stored by column.

    ``keys`` gives the keys of each row. ``columns_of`` turns the rows that share keys into columns.
    """
    numbers: dict[tuple[str, ...], int] = {}
    order = [numbers.setdefault(own, len(numbers)) for own in keys]
    if len(numbers) > _MOST_GROUPS or any(map(SURROGATE.search, chain.from_iterable(numbers))):
        return None
    members: list[list[Any]] = [[] for _ in numbers]
    deque(map(list.append, map(members.__getitem__, order), rows), 0)
    groups = []
    for own, group in zip(numbers, members, strict=True):
        texts = []
        for column in columns_of(own, group):
            if (text := _column_text(column)) is None:
                return None
            texts.append(text)
        groups.append([list(own), texts])
    table = Table({"rows": bytes(order).hex(), "groups": groups})
    return table if table.is_within_limit() else None


def _column_text(column: Column | Lists) -> Any:
    """Return the stored form of a column, or ``None`` if a table cannot hold a value of it."""
    if isinstance(column, Lists):
        items = _column_text(column.items)
        return items and {"lengths": _column_text(column.lengths), "items": items}
    classes = set(map(type, column))
    if not classes <= SCALARS:
        if not _are_cells(column):
            return None
        if all(type(cell) is float or _is_float_atom(cell) for cell in column):
            column, classes = list(map(_as_float, column)), {float}
    if classes == {float}:
        return base64.b64encode(struct.pack(f"<{len(column)}d", *column)).decode()
    return json.dumps(column, separators=(",", ":"), check_circular=False)


def _is_float_atom(cell: Node) -> bool:
    return type(cell) is dict and cell["t"] == "float"


def _as_float(cell: Node) -> Any:
    """Return the Python float that a float or a ``float`` atom stands for."""
    return cell if type(cell) is float else struct.unpack(">d", bytes.fromhex(cell["p"][0]))[0]


def table_of_nodes(rows: list[Node]) -> Table | None:
    """Return a list of dict nodes as a ``Table``, or ``None`` if a save would not make it one."""
    if len(rows) < FEWEST_ROWS or not all(map(_is_row, rows)):
        return None
    try:
        return make_table(
            (tuple(row["k"]) for row in rows),
            (row["v"] for row in rows),
            lambda _, group: map(_column_of_nodes, zip(*group, strict=True)),
        )
    except (ValueError, struct.error):  # A bad atom from a file, which ``build`` will name.
        return None


def _column_of_nodes(cells: Sequence[Node]) -> Column | Lists:
    """Return the nodes of one key of the rows as a column."""
    if not all(type(cell) is dict and cell["t"] == tags.LIST and "a" not in cell for cell in cells):
        return list(cells)
    return Lists([len(cell["v"]) for cell in cells], [item for cell in cells for item in cell["v"]])


def _is_row(node: Node) -> bool:
    """Return whether a node is a plain dict with string keys, as a table's rows must be."""
    return (
        type(node) is dict
        and node["t"] == tags.DICT
        and "a" not in node
        and {str}.issuperset(map(type, node["k"]))
    )


def reviver(make: Callable[[Any], Table] = Table) -> Callable[[dict[str, Any]], Any]:
    """Return a JSON ``object_hook`` that wraps each stored column table with ``make``."""

    def revive(node: dict[str, Any]) -> Any:
        if type(node.get("v")) is dict and node.get("t") in _SEQUENCES:
            node["v"] = make(node["v"])
        return node

    return revive


def is_table(node: Node) -> bool:
    """Return whether a node is a sequence stored as a ``Table``, which never holds a tensor."""
    return type(node) is dict and type(node.get("v")) is Table
