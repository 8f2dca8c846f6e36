"""Matches a checkpoint with live objects, and puts it into them.

``matching`` walks the targets beside the saved tree and writes a ``Plan``, changing nothing.
``apply`` then carries the plan out in three steps: it reads and builds all that needs new memory,
fills the live tensors, and calls each ``load_state_dict``. The first changes no target.

Throughout, ``live`` is a value among the targets, ``node`` is the saved value as the checkpoint's
tree describes it, ``number`` is a saved tensor's id, and ``path`` is the keys that lead to them.
"""
