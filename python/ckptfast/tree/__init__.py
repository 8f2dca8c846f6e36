"""Converts Python objects to and from a tree of nodes and a flat list of tensors."""
