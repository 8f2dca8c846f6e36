"""Keeps Python's garbage collector out of the loops that make a few objects for each tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfast.runtime.threads import after_fork

_pauses: set[object] = set()


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector for a block that makes many objects without cycles."""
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
    """Turn the collector back on in a child that was forked during a pause, and cannot end it."""
    if _pauses:
        _pauses.clear()
        gc.enable()
