"""What a load gives in place of a value that it cannot rebuild. Misuse names the way out."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NoReturn

from ckptfast.errors import UnsupportedTypeError


class PlaceholderError(UnsupportedTypeError, AttributeError):
    """It is an ``AttributeError`` too, so that ``hasattr`` and ``copy`` work on a placeholder."""


class InnerState(dict[Any, Any]):
    """The ``state_dict()`` of an object that stood within the state of another object.

    The outer object's ``load_state_dict`` may put it in the place of the inner object.
    """

    def __getattr__(self, name: str) -> NoReturn:
        raise PlaceholderError(
            f"{name!r} is used on the saved state_dict() of an object, which has taken the place "
            "of that object. Use ckptfast.restore() on the outer object, which keeps the inner "
            "one, or pass this dict to the inner object's load_state_dict()."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_metadata":
            self.__getattr__(name)
        vars(self)[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as a class that ``torch.load`` accepts."""
        return OrderedDict, (), vars(self) or None, None, iter(self.items())


class UnsavedAttribute:
    """An attribute of a tensor whose value a checkpoint could not hold."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise PlaceholderError(
            f"The attribute {vars(self).get('_name')!r} of this tensor was not saved, since it was "
            "not plain data. Set it again, or use ckptfast.restore(), which keeps the live tensor."
        )

    __getattr__ = __call__ = __bool__ = __iter__ = __getitem__ = _refuse

    def __repr__(self) -> str:
        return f"<attribute {self._name!r}, which was not saved>"
