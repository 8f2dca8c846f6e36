"""Loads a checkpoint for Lightning, and builds a module or a data module from one."""

from __future__ import annotations

import argparse
import os
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast, get_args, get_type_hints

import torch

from ckptfast.arguments import flag
from ckptfast.errors import UnsupportedTypeError
from ckptfast.format import walk
from ckptfast.format.tags import MODULE, OPTIMIZER, STATEFUL
from ckptfast.integrations.lightning_shared import compat
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.load import load
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage.urls import without_credentials
from ckptfast.tree.instances import StandIn, TupleStandIn, fields_of, kind_of, saved_name
from ckptfast.tree.registry import UnresolvedName, is_trusted

M = TypeVar("M")

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_REMEDY = (
    "If you trust the checkpoint, pass weights_only=False to the call that loads it, such as "
    "trainer.fit or load_from_checkpoint."
)


def load_values(path: Any, map_location: Any, **options: Any) -> dict[str, Any]:
    """Load a checkpoint to resume from.

    Only the hyperparameters may hold stand-ins, since a ``Trainer`` does not restore them.
    """
    checkpoint = _load(path, map_location, **options)
    _refuse_stand_ins({k: v for k, v in checkpoint.items() if k not in _HYPERPARAMETERS}, path)
    return checkpoint


def _load(path: Any, map_location: Any, **options: Any) -> dict[str, Any]:
    """Call ``ckptfast.load``, giving its errors a remedy that Lightning's users can apply."""
    try:
        checkpoint: dict[str, Any] = load(path, map_location, **options)
    except UnsupportedTypeError as error:
        if not options["allow_pickle"]:
            cause = str(error).partition(" If you trust")[0]
            error.args = (f"{cause} {_REMEDY}",)
        raise
    return checkpoint


def _refuse_stand_ins(values: dict[str, Any], path: Any) -> None:
    """Raise if any value holds a placeholder for an instance of a class that is not trusted."""
    for key, value in values.items():
        for found in _values_in(value):
            if isinstance(found, StandIn | TupleStandIn):
                raise UnsupportedTypeError(
                    f"{without_credentials(str(path))} holds a {saved_name(found)[:200]} in "
                    f"{key!r}, and this process does not trust that class. Call ckptfast.register "
                    f"on it before loading. {_REMEDY}"
                )


def _values_in(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield a value, and all that it holds through containers, namespaces and dataclasses."""
    seen = set() if seen is None else seen
    if type(value) in walk.SCALARS or id(value) in seen:
        return
    seen.add(id(value))
    yield value
    items: list[Any] = []
    if isinstance(value, dict):
        items = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        items = list(value)
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        items = list(vars(value).values())
    elif kind_of(type(value)) is not None:
        items = list(fields_of(value).values())
    for item in items:
        yield from _values_in(item, seen)


def _annotated_classes(holder: Callable[..., Any], seen: set[type]) -> Iterator[type]:
    """Yield the dataclasses and named tuples in the annotations of ``holder``, and of theirs."""
    hints: list[Any] = []
    with suppress(NameError, TypeError):  # A name may be imported only for type checkers.
        hints += get_type_hints(holder).values()
    for hint in hints:
        hints += get_args(hint)
        if type(hint) is type and kind_of(hint) is not None and hint not in seen:
            seen.add(hint)
            yield hint
            yield from _annotated_classes(hint, seen)


def _package_of(cls: type) -> Any:
    """Return ``lightning.pytorch`` or ``pytorch_lightning``, whichever ``cls`` derives from."""
    for base in getattr(cls, "__mro__", ()):
        for name in "lightning.pytorch", "pytorch_lightning":
            if base.__module__.startswith(f"{name}."):
                return sys.modules[name]
    raise TypeError(f"cls must be a subclass of LightningModule or LightningDataModule: {cls!r}")


def load_from_checkpoint(
    cls: type[M],
    path: str | os.PathLike[str],
    /,
    map_location: Any = None,
    *,
    strict: bool | None = None,
    weights_only: bool | None = None,
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **hyperparameters: Any,
) -> M:
    """Build a ``LightningModule`` or ``LightningDataModule`` of class ``cls`` from a checkpoint.

    Use it in place of ``cls.load_from_checkpoint(path)``, which bypasses the plugin. Other keyword
    arguments override the saved hyperparameters.
    """
    package = _package_of(cls)
    if "hparams_file" in hyperparameters:
        raise TypeError("hparams_file is not supported: pass its values as keyword arguments")
    strict = None if strict is None else flag("strict", strict)
    is_safe = flag("weights_only", weights_only, default=not flag("allow_pickle", allow_pickle))
    options: dict[str, Any] = {"allow_pickle": not is_safe, "storage_options": storage_options}
    key, type_key = compat.hyperparameter_keys(cls)

    def check(stored: Checkpoint) -> None:
        """Raise if a hyperparameter is only a saved ``state_dict()``, and is not passed anew."""
        for name, node in walk.children(dict(walk.children(stored.tree)).get(key)):
            is_state = type(node) is dict and node["t"] in (MODULE, OPTIMIZER, STATEFUL)
            if is_state and name not in hyperparameters:
                raise UnsupportedTypeError(
                    f"{stored.name} holds only the state_dict() of the hyperparameter {name!r}. "
                    f"Build that object, and pass it as {name}=."
                )._about(stored.name)

    with_checkpoint(path, check, timeout=TIMEOUT, storage_options=storage_options)
    annotated = [each for each in _annotated_classes(cls.__init__, set()) if not is_trusted(each)]
    with torch.serialization.safe_globals([*annotated]):
        saved = _load(path, map_location, **options)
    checkpoint = package.utilities.migration.migrate_checkpoint(saved)[0]
    checkpoint.setdefault(key, {}).update(hyperparameters)
    _refuse_stand_ins({k: checkpoint.get(k) for k in (key, "state_dict")}, path)
    if isinstance(checkpoint.get(type_key), UnresolvedName):
        checkpoint[type_key] = type(checkpoint[key])  # OmegaConf's.
    built = compat.load_state(package, cls, checkpoint, strict, **hyperparameters)
    if isinstance(built, package.LightningModule):
        for value in checkpoint["state_dict"].values():
            if isinstance(value, torch.Tensor):
                built.to(value.device)
                break
    return cast(M, built)
