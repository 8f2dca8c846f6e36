"""Incremental saves, which store only the chunks that changed since the save before."""
