"""Keeps Python's garbage collector out of the loops that make a few objects for each tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Those objects hold no cycles, yet they set off full collections that outlast the loops."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
