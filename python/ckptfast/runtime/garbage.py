"""Keeps Python's garbage collector out of the loops that make a few objects for each tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfast.runtime.threads import after_fork

_pauses: set[object] = set()


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the collector: such objects hold no cycles, and scanning them is slow."""
    collecting, pause = gc.isenabled(), object()
    try:
        # If it is off, another thread may be about to turn it on. Disabling it just after that
        # would leave it off for good.
        if collecting:
            _pauses.add(pause)
            gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()
            _pauses.discard(pause)


@after_fork
def _collect_in_child() -> None:
    """A worker that a loader's ``state_dict()`` forks would never reach the end of the pause."""
    if _pauses:
        _pauses.clear()
        gc.enable()
