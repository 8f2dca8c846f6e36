"""Makes the values that were saved as one object into one object again, once all are restored.

Each key is restored by itself, and an object's ``load_state_dict`` may copy what it is given. So
only the targets, as they are at the end, can show which of those values are still apart.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ckptfast.markers import PerRank
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers, sharing
from ckptfast.restoring.aliases import Aliases
from ckptfast.restoring.plan import Plan
from ckptfast.tree.links import PathLinks

_ATTRIBUTE_DEPTH = 3


class _Occurrence(NamedTuple):
    """A value at one of the key paths that the save found to be the ``same`` object."""

    same: KeyPath
    value: Any
    in_object: bool
    """Whether it is part of an object's state, which the object may have ignored or changed."""


_Visit = Callable[[_Occurrence], Any]
_Swaps = dict[int, tuple[Any, Any]]


class Repeats:
    """Ties repeated values. Make it before the plan's actions run, and call ``tie`` after them."""

    def __init__(self, plan: Plan, targets: Any) -> None:
        self._plan, self._targets = plan, targets
        self._links, self._aliases = _links_between_owners(plan), Aliases(plan, targets)
        self._objects = {id(each.live): each.before for each in plan.objects}
        # Other code may refer to what the targets held, so that is preferred to a new value.
        self._live = {id(each.value): each.value for each in self._occurrences()}
        self._fixed = {
            identity
            for identity, value in self._live.items()
            if containers.contains(value, containers.is_restored_in_place)
        }

    def tie(self) -> None:
        """Put one object at all the paths of each repeat. One with tensors of its own stays."""
        if self._plan.resumes:
            sharing.tie_as_saved(self._plan)
        self._objects = dict.fromkeys(self._objects)
        chosen: dict[KeyPath, _Occurrence] = {}
        for each in sorted(self._occurrences(), key=self._rank):
            chosen.setdefault(each.same, each)

        def choose(found: _Occurrence) -> Any:
            first = chosen.get(found.same, found)
            if not isinstance(first.value, type(found.value)):
                return found.value
            if id(found.value) in self._fixed and _has_own_targets(found.value, first.value):
                return found.value
            is_doubtful = first.in_object or found.in_object
            if is_doubtful and not containers.are_equal(first.value, found.value):
                return found.value
            return first.value

        self._walk(self._targets, self._links, (), choose, None)
        chosen.clear()  # ``Aliases`` counts the references to arrays.
        self._aliases.tie()

    def _rank(self, found: _Occurrence) -> tuple[bool, bool, bool]:
        """Return a key by which the occurrence that should stay sorts first."""
        return (
            id(found.value) not in self._fixed,
            id(found.value) not in self._live,
            found.in_object,
        )

    def _occurrences(self) -> list[_Occurrence]:
        """Return what the targets now hold at the paths of repeats."""
        found: list[_Occurrence] = []

        def note(each: _Occurrence) -> Any:
            found.append(each)
            return each.value

        self._walk(self._targets, self._links, (), note, None)
        return found

    def _walk(
        self,
        value: Any,
        links: PathLinks,
        path: KeyPath,
        visit: _Visit,
        swaps: _Swaps | None,
    ) -> Any:
        """Replace each occurrence in a value by what ``visit`` gives, and return the value.

        Within an object's state, ``swaps`` gathers each old and new value by the old one's ``id``.
        """
        result = self._plan.result
        if key_name(path) in result.skipped or path in result.missing:
            return value
        if isinstance(value, PerRank):
            if (inner := self._walk(value.value, links, path, visit, swaps)) is not value.value:
                value.value = inner
            return value
        if links.same is not None:
            value = visit(_Occurrence(links.same, value, swaps is not None))
        if not links.below:
            return value
        if states := self._states_of(value, links, path):
            for owner, state in states:
                own: _Swaps = {}
                self._walk(state, PathLinks(links.below), path, visit, own)
                _swap_attributes(owner, own, _ATTRIBUTE_DEPTH)
            return value
        items, changes = containers.items_of(value) or {}, {}
        if self._plan.saved.options.rename is not None:  # A new name is text throughout.
            items = {str(label): item for label, item in items.items()}
        for label in filter(items.__contains__, links.below):  # All ranks take the same order.
            key, item = items[label]
            new = self._walk(item, links.below[label], (*path, label), visit, swaps)
            if new is not item:
                changes[key] = new
                if swaps is not None:
                    swaps[id(item)] = item, new
        return containers.write(value, changes) if changes else value

    def _states_of(self, value: Any, links: PathLinks, path: KeyPath) -> list[tuple[Any, Any]]:
        """Return the parts of an object's state that may hold repeats, each after its owner.

        The ``state_dict()`` of a module or optimizer may gather its tensors, so it is not called.
        """
        if isinstance(value, torch.optim.Optimizer):
            return [(value, {"param_groups": value.param_groups})]
        if isinstance(value, torch.nn.Module):
            return [
                (each.module, {key: each.module.get_extra_state()})
                for live in self._plan.modules
                if live.path == path
                for each in live.info.submodules
                if not each.is_wrapper
                and (key := f"{each.canonical}_extra_state") in links.below
                and key in live.info.state
            ]
        if id(value) not in self._objects:
            return []
        if self._objects[id(value)] is None:
            self._objects[id(value)] = value.state_dict()
        return [(value, self._objects[id(value)])]


def _has_own_targets(value: Any, other: Any) -> bool:
    """Return whether a value holds a tensor or other target that ``other`` lacks in that place."""
    if value is other or containers.is_restored_in_place(value):
        return value is not other
    mine, theirs = containers.items_of(value) or {}, containers.items_of(other) or {}
    return any(
        at not in theirs or _has_own_targets(item, theirs[at][1]) for at, (_, item) in mine.items()
    )


def _links_between_owners(plan: Plan) -> PathLinks:
    """Return the repeats, but for those within one object, which gets them tied in its state.

    That spares it a further ``state_dict()``, which in a data loader would start the workers.
    """
    repeats, links = plan.saved.repeats(), PathLinks()
    objects = {key_name(each.path) for each in plan.objects}
    owners: dict[KeyPath, set[str | None]] = {}
    for path, same in repeats.items():
        above = (key_name(path[:length]) for length in reversed(range(len(path))))
        owners.setdefault(same, set()).add(next(filter(objects.__contains__, above), None))
    for path, same in repeats.items():
        if None in owners[same] or len(owners[same]) > 1:
            links.add(path).same = same
    return links


def _swap_attributes(owner: Any, swaps: _Swaps, room: int) -> None:
    """Make the attributes of an object and of its helpers refer to the new values."""
    attributes = getattr(owner, "__dict__", {}) if swaps and room else {}
    for name, value in attributes.items():
        if id(value) in swaps:
            attributes[name] = swaps[id(value)][1]
        elif not isinstance(value, type):
            _swap_attributes(value, swaps, room - 1)
