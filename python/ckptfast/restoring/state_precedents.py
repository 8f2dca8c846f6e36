"""Plans the state of a parameter as that of an earlier one was planned, if the two are alike."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch

from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.walk import SCALARS
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring.optimizer_state import Verdict
from ckptfast.restoring.pairing import Pair
from ckptfast.restoring.plan import NOTHING, Fill, Later, NamedParameter, Plan
from ckptfast.restoring.precedents import live_form, saved_form


class StatePrecedents:
    """Covers state that is a flat dict of tensors and scalars, and is selected whole."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._verdicts: dict[Hashable, list[Verdict | None]] = {}
        """One for each item of the state; ``None`` for a scalar."""

    def case_of(
        self,
        parameter: torch.Tensor,
        known: NamedParameter | None,
        group: dict[str, Any],
        entry: Node,
        live: Any,
        path: KeyPath,
        pair: Pair,
    ) -> Hashable | None:
        """All that the checks and a ``StateComposer`` look at. ``None`` if it is not covered."""
        saved, mismatched = self._plan.saved, self._plan.found.mismatched
        if type(entry) is not dict or entry["t"] != tags.DICT or not (form := live_form(parameter)):
            return None
        if mismatched and known is not None and key_name(known.path) in mismatched:
            return None
        keys, entries = entry["k"], saved.entries
        if live is not NOTHING and (type(live) is not dict or len(live) not in (0, len(keys))):
            return None
        is_new = live is NOTHING or not live
        case = [form, id(group), pair.by_name, is_new, "a" in entry and repr(entry["a"])]
        case.append(known and known.fill and saved_form(entries[known.fill.tensor]))
        for key, node in zip(keys, entry["v"], strict=True):
            if type(key) is not str or (saved.selective and not saved.keeps((*path, key))):
                return None
            if type(node) is list:
                held: Any = is_new or live_form(live.get(key))
                case += key, saved_form(entries[node[0]]), held
            else:
                held = type(node) in SCALARS and (is_new or type(live.get(key, NOTHING)) in SCALARS)
                case += key, None, held
            if not held:
                return None
        return tuple(case)

    def record(
        self, case: Hashable, entry: Node, path: KeyPath, verdicts: dict[KeyPath, Verdict]
    ) -> None:
        if len(verdicts) == sum(type(node) is list for node in entry["v"]):
            self._verdicts[case] = [verdicts.get((*path, key)) for key in entry["k"]]

    def follow(self, case: Hashable, entry: Node, live: Any, path: KeyPath) -> Later | None:
        """``None`` if the case has not been recorded."""
        if (verdicts := self._verdicts.get(case)) is None:
            return None
        plan, items = self._plan, {}
        for key, node, verdict in zip(entry["k"], entry["v"], verdicts, strict=True):
            here = (*path, key)
            if plan.saved.size > 1:
                plan.present.append(here)
            if verdict is not None:
                target = None if verdict.allocate else live[key]
                node = plan.fills[verdict.apply(plan, node[0], target, here)]
            items[key] = node
        return functools.partial(_values, items)


def _values(items: dict[str, Any]) -> dict[str, Any]:
    return {key: item.value() if type(item) is Fill else item for key, item in items.items()}
