"""Object trees, to and from manifest nodes and a flat list of tensors."""
