"""``Stages``, and how the states of a rank's pipeline stages are united under one key.

A stage is treated as a rank is: the checkpoint holds the union of all, and each takes its own keys.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptfast.errors import StateMismatchError
from ckptfast.format import walk
from ckptfast.format.nodes import Node
from ckptfast.format.tags import RANKED, Reason
from ckptfast.markers import PerRank, Sharded
from ckptfast.records import KeyPath, key_name
from ckptfast.tree import rng, subclasses
from ckptfast.tree.dtensors import local_tensor
from ckptfast.tree.index import same_bits
from ckptfast.tree.modules import ModuleInfo
from ckptfast.tree.refusal import Refusal

GROUP_LISTS = frozenset(
    (
        *("base_lrs", "max_lrs", "min_lrs", "_init_lrs", "_last_lr"),
        *("base_momentums", "max_momentums", "lr_lambdas"),
    )
)
"""The lists in which torch's schedulers have an item for each parameter group."""
WHOLE_NAMES = (
    "Give each layer the name that it has in the whole model: put None or nn.Identity() in place "
    "of the other stages' layers, or use an nn.ModuleDict. Copies of a layer must be kept equal."
)


class Stages(tuple[Any, ...]):
    """A rank's pipeline stages, which are saved and restored as parts of one whole model.

    >>> state = {"model": Stages(modules), "optim": Stages(optimizers), "sched": Stages(schedulers)}

    It holds modules (or the ``PipelineStage`` of each), optimizers, or learning rate schedulers.
    Each parameter must have the name that it has in the whole model.
    """

    def __new__(cls, stages: Iterable[Any]) -> Stages:
        if isinstance(stages, nn.Module) and not isinstance(stages, nn.ModuleList):
            raise TypeError("Stages takes a list of modules. For one stage, use Stages([module]).")
        if not isinstance(stages, Iterable):
            raise TypeError(f"Stages takes a list. Put this {type(stages).__name__} into one.")
        parts = [s if isinstance(s, nn.Module) else getattr(s, "submod", s) for s in stages]
        if not parts:
            raise ValueError("Stages needs at least one stage. Leave its key out on this rank.")
        kinds = nn.Module, torch.optim.Optimizer
        if not all(map(is_scheduler, parts)) and not any(
            all(isinstance(part, kind) for part in parts) for kind in kinds
        ):
            found = ", ".join(dict.fromkeys(type(part).__name__ for part in parts))
            raise TypeError(
                f"Stages takes only modules, only optimizers or only schedulers, and got {found}."
            )
        return super().__new__(cls, parts)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield each parameter of the modules once, for an optimizer that serves them all."""
        return iter(dict.fromkeys(chain.from_iterable(each.parameters() for each in self)))


def stages_of(value: Any) -> Sequence[Any]:
    """Return the stages of a ``Stages``, or any other value as its only stage."""
    return value if isinstance(value, Stages) else (value,)


def is_module(value: Any) -> bool:
    """Return whether a value is a module, or the ``Stages`` of one."""
    return isinstance(stages_of(value)[0], nn.Module)


def is_scheduler(value: Any) -> bool:
    """Return whether a value is a learning rate scheduler, or Accelerate's wrapper of one."""
    return hasattr(type(value), "get_last_lr") and bool(scheduled_groups(value))


def scheduled_groups(scheduler: Any) -> Any:
    """Return the ``param_groups`` of a scheduler's optimizer, or ``None``."""
    return getattr(getattr(unwrapped(scheduler), "optimizer", None), "param_groups", None)


def unwrapped(scheduler: Any) -> Any:
    """Return the scheduler inside Accelerate's wrapper, or an unwrapped scheduler itself."""
    return scheduler if hasattr(scheduler, "optimizer") else getattr(scheduler, "scheduler", None)


def united_info(infos: Sequence[ModuleInfo]) -> ModuleInfo:
    """Describe the stages as one module. A key that several have must have one value."""
    if len(infos) == 1:
        return infos[0]
    state: Any = OrderedDict()
    state._metadata = OrderedDict()
    for info in infos:
        for key, value in info.state.items():
            check_same(state.setdefault(key, value), value, (key,))
        state._metadata |= getattr(info.state, "_metadata", {})
    parameters = {key: each for info in infos[::-1] for key, each in info.parameters.items()}
    return ModuleInfo(state, None, [each for i in infos for each in i.submodules], parameters)


def unite(values: Sequence[Any], path: KeyPath = ()) -> Any:
    """Return one state for the stages' optimizers or schedulers, with all their groups in turn."""
    first = values[0]
    if len(values) == 1:
        return first
    if all(type(value) is dict for value in values):
        keys = dict.fromkeys(chain.from_iterable(values))
        return {key: unite([v[key] for v in values if key in v], (*path, key)) for key in keys}
    if all(type(value) is list for value in values):
        if path == ("param_groups",) or path[-1] in GROUP_LISTS:
            return list(chain.from_iterable(values))
        if all(len(value) == len(first) for value in values):
            return [unite(items, (*path, n)) for n, items in enumerate(zip(*values, strict=True))]
    for value in values:
        check_same(first, value, path)
    return first


def check_same(one: Any, two: Any, path: KeyPath) -> None:
    """Raise unless the values that two stages have under one key are equal."""
    if not _are_equal(one, two):
        raise Refusal(
            f"two stages use the name {key_name(path)!r} for different values. {WHOLE_NAMES}"
        )


def _are_equal(one: Any, two: Any) -> bool:
    """Return whether two values would be saved alike."""
    if one is two or type(one) is not type(two):
        return one is two
    if isinstance(one, PerRank):
        return _are_equal(one.value, two.value)
    if isinstance(one, torch.Tensor | Sharded):
        one, two = local_tensor(one), local_tensor(two)
        if subclasses.is_flattenable(one):
            return _are_equal(*(subclasses.live_parts(each).inner for each in (one, two)))
        return same_bits(one.to_dense(), two.to_dense().to(one.device))
    if isinstance(one, torch.Generator):
        return torch.equal(one.get_state(), two.get_state())
    if rng.is_generator(one):
        return _are_equal(rng.split(one), rng.split(two))
    if isinstance(one, Mapping):
        return one.keys() == two.keys() and all(_are_equal(v, two[k]) for k, v in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(two) and all(map(_are_equal, one, two))
    if isinstance(one, np.ndarray):
        return bool(one.shape == two.shape and one.tobytes() == two.tobytes())
    return bool(one == two or (one != one and two != two))  # NaN equals NaN.


def check_ranks(outlines: Iterable[Node], paths: Sequence[KeyPath]) -> None:
    """Raise if the stages of two ranks have different values under one name.

    ``paths`` are those of the modules' ``Stages``. Replicas of one stage may differ in buffers.
    """
    for path in paths:
        firsts: dict[str | int, tuple[Node, set[str | int]]] = {}
        for node in outlines:
            for label in ("tree", *path):
                node = dict(walk.children(node)).get(label)
            state = dict(walk.children(node))
            keys = set(state)
            for key, own in state.items():
                other, other_keys = firsts.setdefault(key, (own, keys))
                why = walk.reason_of(own) if walk.tag_of(own) == RANKED else None
                if why == Reason.BUFFER or str(key).endswith("_extra_state"):
                    differs = (why in _UNMARKED or own != other) and keys != other_keys
                else:
                    differs = why in _UNMARKED or own != other
                if differs:
                    raise StateMismatchError(
                        f"Cannot save {key_name((*path, key))!r}: the stages of two ranks use this "
                        f"name for different values. {WHOLE_NAMES} If the ranks are meant to "
                        "differ, save PerRank(Stages(...))."
                    )


_UNMARKED = Reason.BUFFER, Reason.DIVERGED
"""The reasons for which values are kept by rank without ``PerRank``."""
