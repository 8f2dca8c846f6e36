"""The root and shards of a collective checkpoint.

docs/reference/format/collective.md specifies them.
"""
