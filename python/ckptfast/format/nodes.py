"""The shapes that a node of the object tree can take. docs/format-values.md lists the tags.

A node is plain JSON, in memory as on disk, so that large trees cost no conversion:

===========  =====================================  ===========================================
scalar       null, a bool, a number or a string     that value
tensor       ``[id]``                               an entry of the tensor index
mapping      ``{"t": tag, "k": [...], "v": [...]}``  key nodes and value nodes, in order
sequence     ``{"t": tag, "v": [...]}``              its keys are 0, 1, 2, ...
wrapper      ``{"t": tag, "w": node}``               adds no key to the path
atom         ``{"t": tag, "p": [...]}``              one value, built from its parts, if any
===========  =====================================  ===========================================

Each of the last four may carry ``"a"``: JSON attributes that refer to no tensor.
"""

from __future__ import annotations

from typing import Any

Node = Any

MODULE = "module"
"""Wraps the ``state_dict()`` of an ``nn.Module``, with DDP and similar wrappers seen through."""
STATEFUL = "stateful"
"""Wraps the ``state_dict()`` of any other object."""
OPTIMIZER = "optimizer"
"""Wraps the ``state_dict()`` of an optimizer.

A parameter that was found in a module of the same tree is identified, in the keys of ``state`` and
in each group's ``params``, by a string: ``key_name`` of its key path, as in ``"model/fc.weight"``.
Any other parameter keeps torch's integer.
"""
RNG = "rng"
"""Wraps the state of an ``RNGState``. It always stands directly inside a ``PER_RANK`` node."""
PER_RANK = "per_rank"
"""Wraps the value of a ``PerRank``, in a single file or a shard."""
RANKED = "ranked"
"""An atom of a root's tree that stands for a value that each rank keeps in its own shard.

Its attributes are ``why`` (``"per_rank"``, ``"rng"``, ``"buffer"`` for a module's buffer that
diverged, or ``"diverged"``) and whatever ``Checkpoint.rank_node`` needs to find the values.
"""
