"""Bounds that writers refuse to exceed and that readers check before they allocate."""

SUMMARY_BYTES = 16 << 20
SECTION_BYTES = 256 << 20
"""A section that is read whole: the tree or the tensor index. About two million tensors."""
CHUNKS = 1 << 24
"""Per file: 16 TiB of large tensors."""
TENSORS = 1 << 21
TENSOR_BYTES = 1 << 44
DIMENSIONS = 64
NESTING = 100
RANKS = 1 << 20
