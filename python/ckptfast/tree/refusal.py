"""How the parts of ``flatten`` decline a value, and how they warn."""

from __future__ import annotations

import inspect
import warnings

from ckptfast.errors import CheckpointWarning, UnsupportedTypeError
from ckptfast.records import KeyPath, key_name


class Refusal(UnsupportedTypeError):
    """A value cannot be saved. The message gives cause and way out; the catcher knows the key."""

    def at(self, path: KeyPath) -> UnsupportedTypeError:
        return UnsupportedTypeError(f"Cannot save {key_name(path)!r}: {self}")


class NeedsPickle(Refusal):
    """A value can be saved only as a pickle."""

    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(f"{cause}. {way_out}, or pass allow_pickle=True to both save and load.")


def warn(message: str) -> None:
    """Issue a ``CheckpointWarning`` at the first caller outside this library."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("ckptfast."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)
