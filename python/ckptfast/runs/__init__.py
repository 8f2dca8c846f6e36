"""Which checkpoints exist in a folder, and how one is added or removed."""
