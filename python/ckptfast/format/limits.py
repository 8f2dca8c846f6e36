"""Bounds that writers refuse to exceed and that readers check before they allocate."""

SUMMARY_BYTES = 16 << 20
SECTION_BYTES = 256 << 20
"""A section that is read whole: the tree or the tensor index. About two million tensors."""
EXPANSION = 64
EXPANSION_GRACE = 4 << 20
"""Such a section decodes to at most the grace plus ``EXPANSION`` times its stored size."""
CHUNKS = 1 << 24
"""Per file: 16 TiB of large tensors."""
TENSORS = 1 << 21
BRACKETS = 3 * TENSORS + 1
"""The bytes ``[`` and ``{`` in a JSON section: what a full index has, counted before parsing."""
LARGE_TREE_BRACKETS = 1 << 25
"""The lists and objects of a tree in a file that declares the feature ``large_tree``."""
TABLE_CHARACTERS = SECTION_BYTES // LARGE_TREE_BRACKETS
"""The least that a table stores for each row, list and object, so that it makes no more of them."""
TENSOR_BYTES = 1 << 44
DIMENSIONS = 64
NESTING = 100
RANKS = 1 << 20
CHAIN = 1000
"""Stored chunks that make up one chunk: a whole one, and its deltas."""
BASES = 4096
"""Of one shard."""
ROOT_BASES = 1 << 16
"""The rows of a root's ``bases``. Ranks need not build on the same saves."""
BASE_FILES = 1 << 24
"""The shards that those rows name."""
