"""Keeps Python's garbage collector out of the loops that make a few objects for each tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Those objects hold no cycles, yet they set off full collections that outlast the loops."""
    collecting = gc.isenabled()
    try:
        if collecting:  # Or it might undo the work of another thread that is just leaving.
            gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()
