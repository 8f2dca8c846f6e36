"""Converts random number generators to and from plain data: single ones, and the global ones."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ckptfast.errors import StateMismatchError, warn
from ckptfast.tree.refusal import NeedsPickle

# By name, since the first use of ``np.random`` is a slow import.
_BITS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_NUMPY = frozenset(("Generator", "RandomState", *_BITS))
_LARGEST_POOL = 1024


def is_generator(value: object) -> bool:
    """Return whether a value is a generator of Python or NumPy, and not of a subclass."""
    cls, name = type(value), type(value).__name__
    return cls is random.Random or (name in _NUMPY and cls is getattr(np.random, name))


def _bit_generator_of(generator: Any) -> Any:
    """Return the NumPy bit generator behind a ``Generator`` or ``RandomState``, or the value
    itself.
    """
    if type(generator) is np.random.RandomState:
        return generator._bit_generator
    return getattr(generator, "bit_generator", generator)


def kind_of(generator: Any) -> str | None:
    """Return the stored name of a generator's class, such as ``"Random"`` or ``"Generator/PCG64"``.

    Return ``None`` for a value that is no generator of Python or NumPy.
    """
    if not is_generator(generator):
        return None
    name, bits = type(generator).__name__, _bit_generator_of(generator)
    return name if bits is generator else f"{name}/{type(bits).__name__}"


def check_supported(generator: Any) -> None:
    """Raise if a NumPy generator has a bit generator that is not one of NumPy's own."""
    if not is_generator(_bit_generator_of(generator)):
        raise NeedsPickle("its bit generator is not one of NumPy's own", "Save its state")


def split(generator: Any) -> list[Any]:
    """Return the state of a generator of Python or NumPy as plain data, for ``join``."""
    if type(generator) is random.Random:
        return list(generator.getstate())
    bits = _bit_generator_of(generator)
    is_legacy = type(generator) is np.random.RandomState
    state = generator.get_state(legacy=False) if is_legacy else bits.state
    seeds = bits._seed_seq  # spawn() draws on it.
    return [
        _as_plain_data(state),
        _as_plain_data(seeds.state) if type(seeds) is np.random.SeedSequence else None,
    ]


def _as_plain_data(value: Any) -> Any:
    """Return nested containers with lists and numbers in place of arrays, tuples and ranges."""
    if isinstance(value, dict):
        return {key: _as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_plain_data(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def check_position(state: Any) -> None:
    """Raise if a saved position is out of range, since NumPy would read past its state."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("NumPy's position is out of range")


def join(kind: str, parts: list[Any]) -> Any:
    """Return a new generator of the class that ``kind_of`` named, with the state that ``split``
    gave.
    """
    if kind == "Random":
        generator = random.Random(0)
        generator.setstate(tuple(parts))
        return generator
    outer, _, name = kind.rpartition("/")
    state, seeds = parts
    check_position(state)
    if seeds is not None and not seeds["pool_size"] <= _LARGEST_POOL:
        raise ValueError("its pool of seeds is too large")
    cls = {each: getattr(np.random, each) for each in _BITS}[name]
    bits = cls(0 if seeds is None else np.random.SeedSequence(**seeds))
    if outer == "RandomState":
        legacy = np.random.RandomState(bits)
        legacy.set_state(state)
        return legacy
    bits.state = state
    return {"Generator": np.random.Generator(bits), "": bits}[outer]


def copy_state(live: Any, built: Any) -> None:
    """Give the generator ``live`` the state of ``built``, which is of the same kind."""
    if type(live) is random.Random:
        live.setstate(built.getstate())
    elif type(live) is np.random.RandomState:
        live.set_state(built.get_state(legacy=False))
    else:
        _bit_generator_of(live).__setstate__(_bit_generator_of(built).__getstate__())


class RNGState:
    """The global generators of Python, NumPy and torch (CPU and CUDA), as state to checkpoint.

    It holds nothing itself: a save reads the generators as they are then, and ``restore`` sets
    them. Each rank keeps its own. Saving never initialises CUDA.
    """

    def state_dict(self) -> dict[str, Any]:
        """Return the present state of the global generators, as tensors and plain data."""
        version, words, gauss = random.getstate()
        state = {
            "python": {
                "version": version,
                "words": torch.from_numpy(np.array(words, np.int64)),
                "gauss": gauss,
            },
            "numpy": _convert(np.random.get_state(legacy=False), np.ndarray, torch.from_numpy),
            "torch": torch.get_rng_state(),
            "cuda": [],
        }
        if torch.cuda.is_initialized():
            state |= {"cuda": torch.cuda.get_rng_state_all(), "device": torch.cuda.current_device()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set every generator, or none. The tensors of ``state`` may be on any device."""
        before = self.state_dict()
        try:
            _set_global_state(state)
        except (
            AttributeError,
            LookupError,
            OverflowError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            _set_global_state(before)
            raise StateMismatchError(
                f"The saved state does not fit the random number generators ({error!r}). It must "
                "be all that an RNGState saved; leave it out to keep the generators as they are."
            ) from error
        saved = len(state["cuda"])
        if saved and saved > (present := _count_gpus()):
            warn(
                f"The checkpoint holds the generators of {saved} CUDA devices, but this process "
                f"has {present}. Those of the absent devices were skipped."
            )

    def __repr__(self) -> str:
        return "RNGState()"


def _count_gpus() -> int:
    """Return the number of CUDA devices, without initialising CUDA."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _set_global_state(state: Mapping[str, Any]) -> None:
    """Set the global generators of Python, NumPy and torch from a state of ``RNGState``."""
    python, numpy = (
        state["python"],
        _convert(state["numpy"], torch.Tensor, lambda t: t.cpu().numpy()),
    )
    check_position(numpy)
    random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
    np.random.set_state(numpy)
    torch.set_rng_state(state["torch"].cpu())
    if len(state["cuda"]) and _count_gpus():
        # Left to itself, torch would apply an earlier manual_seed after these, when CUDA starts.
        torch.cuda.init()
        for device, saved in enumerate(state["cuda"][: _count_gpus()]):
            torch.cuda.set_rng_state(saved.cpu(), device)
        if (
            used := state.get("device", 0)
        ) >= _count_gpus():  # The run has moved to another device.
            torch.cuda.set_rng_state(state["cuda"][used].cpu(), torch.cuda.current_device())


def _convert(value: Any, cls: type, function: Callable[[Any], Any]) -> Any:
    """Return nested dicts with ``function`` applied to each instance of ``cls`` in them."""
    if isinstance(value, dict):
        return {key: _convert(item, cls, function) for key, item in value.items()}
    return function(value) if isinstance(value, cls) else value
