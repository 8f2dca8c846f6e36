"""The folders of a run: what they hold, in which order, and how steps enter and leave them."""
