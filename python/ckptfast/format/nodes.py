"""The shapes that a node of the object tree can take.

docs/reference/format/values.md lists the tags.

A node is plain JSON, in memory as on disk, so that large trees cost no conversion:

===========  =====================================  ===========================================
scalar       null, a bool, a number or a string     that value
tensor       ``[id]``                               an entry of the tensor index
mapping      ``{"t": tag, "k": [...], "v": [...]}``  key nodes and value nodes, in order
sequence     ``{"t": tag, "v": [...]}``              its keys are 0, 1, 2, ...
wrapper      ``{"t": tag, "w": node}``               adds no key to the path
atom         ``{"t": tag, "p": [...]}``              one value, built from its parts, if any
===========  =====================================  ===========================================

Each of the last four may carry ``"a"``: JSON attributes that refer to no tensor. The ``"v"`` of a
long sequence may be a ``tables.Table``, which reads like a list.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

Node = Any
SCALARS = frozenset((type(None), bool, int, float, str))
SURROGATE = re.compile("[\ud800-\udfff]")
"""JSON would join two of these into one character."""


class Given(NamedTuple):
    """A node that exists only in memory: a live value, which ``build`` returns as it is."""

    value: Any
