"""Words the error for a checkpoint that does not fit the targets, with its likely cause."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from ckptfast.errors import StateMismatchError
from ckptfast.format.nodes import Node
from ckptfast.format.walk import children, is_optimizer
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers
from ckptfast.restoring.plan import MatchResult, Plan
from ckptfast.restoring.renaming import starts_with
from ckptfast.restoring.saved import SavedState
from ckptfast.tree.frameworks.adapters import Adapters
from ckptfast.tree.modules import inspect_module, owner_of
from ckptfast.tree.refusal import Refusal
from ckptfast.tree.stages import Stages

_SAMPLES = 8
_CANDIDATES = 16
_RULES = 4


def raise_if_mismatched(plan: Plan) -> None:
    """Raise a ``StateMismatchError`` if the plan has refused any key."""
    if plan.result.mismatched:
        raise mismatch_error(plan)


def mismatch_error(plan: Plan) -> StateMismatchError:
    """Return an error that lists the missing, unexpected and mismatched keys, with a remedy."""
    result, saved = plan.result, plan.saved
    lines = [
        f"{saved.checkpoint.name} does not fit the targets.",
        *result.report(saved.checkpoint)._faults(),
    ]
    empty = not result.matched and not result.mismatched
    if result.unmatched_modules and not empty:
        names = ", ".join(repr(key_name(path)) for path in result.unmatched_modules[:_SAMPLES])
        lines.append(f"No key of {names} matches, which is an error even with strict=False.")
    elif empty:
        lines.append("No key matches, which is an error even with strict=False.")
    missing = [name for path, live in result.missing.items() for name in _live_names(live, path)]
    cause = _prefix_advice(result, saved, missing)
    if cause is None and (empty or any(len(path) == 1 for path in result.missing)):
        top = [key for key, _ in children(saved.tree)]
        lines.append(
            f"The checkpoint's top-level keys {'begin' if top[10:] else 'are'} {top[:10]}."
        )
    if cause is not None:
        lines.append(cause)
    elif not result.missing and {path[-2:-1] for path in result.unexpected} == {("state",)}:
        lines.append(
            "The saved optimizer has more parameters. If training had added them, call "
            "add_param_group() before you restore. Pass strict=False only to stop training them."
        )
    elif not result.missing and result.unexpected and all(len(p) == 1 for p in result.unexpected):
        lines.append("Add those to the targets. To go on without them, name them in exclude=.")
    else:
        lines += _growth_advice(plan)
        if saved.options.strict and not (empty or result.mismatched or result.unmatched_modules):
            lines.append(
                "If the model has changed on purpose, map its keys with rename=, or pass "
                "strict=False to restore those that match."
            )
    lines += result.advice
    if plan.continues_training and saved.options.strict and (result.missing or result.unexpected):
        losses = ["the saved values of unexpected keys are lost"] * bool(result.unexpected)
        losses += ["missing keys keep the values that they have now"] * bool(result.missing)
        lines.append(f"strict=False would not resume the run exactly: {', and '.join(losses)}.")
    names = "\n".join([*missing, *map(key_name, result.unexpected)])
    if cause is None and re.search(r"\.\d+\.", names):
        lines.append("It may be from a model with another number of layers.")
    return StateMismatchError("\n".join(lines))._about(saved.checkpoint.name)


def buffer_advice(plan: Plan) -> str:
    """Return the remedy for a buffer that has its saved shape only after training has begun."""
    advice = (
        "If training creates or reshapes a buffer, call register_buffer() first, with any tensor "
        "of the saved shape and dtype."
    )
    if plan.resumes:
        advice += " None serves too, unless a module around it has loading logic of its own."
    return advice


def _growth_advice(plan: Plan) -> list[str]:
    """Return the remedies for unexpected keys that training may have added to a module."""
    advice: dict[str, None] = {}
    for module in plan.modules:
        owners = {sub.canonical: sub for sub in module.info.submodules}
        for path in plan.result.unexpected:
            if path[:-1] != module.path or type(key := path[-1]) is not str:
                continue
            owner = owner_of(owners, key)
            name = key[len(owner.canonical) :]
            if "." in name or isinstance(owner.module, nn.ModuleList | nn.ModuleDict):
                advice[
                    "If training adds submodules, as MetricTracker.increment() does, first add as "
                    "many as the saved run had. They then take their saved state."
                ] = None
            elif name not in owner.module._parameters:
                advice[buffer_advice(plan)] = None
    return [line for line in advice if line not in plan.result.advice]


def _prefix_advice(result: MatchResult, saved: SavedState, missing: list[str]) -> str | None:
    """Return a sentence that suggests a ``rename=``, if the missing keys differ by a prefix."""
    unused = [
        saved.saved_name(leaf) for path, node in result.unused for leaf in _leaf_paths(node, path)
    ]
    rules = _find_rename_rules(missing, unused, [saved.saved_name(path) for path in result.matched])
    if not rules:
        return None
    (old, new), *others = rules.items()
    if not others and not new and old.count("/") == 1 and old.endswith("/"):
        return f"The checkpoint keeps these keys under {old[:-1]!r}: pass {{{old[:-1]!r}: target}}."
    if saved.options.rename is None:
        return f"The keys seem to differ by a prefix: pass rename={rules!r}."
    return f"The keys seem to differ by a prefix: add {rules!r} to rename=."


def _live_names(live: Any, path: KeyPath) -> Iterator[str]:
    """Yield the full key name of each leaf in a live module or container."""
    if isinstance(live, Stages):
        yield from dict.fromkeys(name for each in live for name in _live_names(each, path))
        return
    if isinstance(live, nn.Module):
        with contextlib.suppress(Refusal):
            live = Adapters().adapt(live)
            live = inspect_module(live).state if isinstance(live, nn.Module) else live
    items = containers.items_of(live) if len(path) < _CANDIDATES else None
    if not items:
        yield key_name(path)
    for label, (_, value) in (items or {}).items():
        yield from _live_names(value, (*path, label))


def _leaf_paths(node: Node, path: KeyPath) -> Iterator[KeyPath]:
    """Yield the key path of each leaf in a saved node. An optimizer counts as one leaf."""
    below = [] if is_optimizer(node) else children(node)
    if not below:
        yield path
    for key, child in below:
        yield from _leaf_paths(child, (*path, key))


def _words(name: str) -> list[str]:
    """Split a key name after each slash and dot."""
    return re.split(r"(?<=[/.])", name)


def _find_rename_rules(missing: list[str], unused: list[str], matched: list[str]) -> dict[str, str]:
    """Return new prefixes by old that turn unused saved names into missing ones.

    No rule moves a name that has matched. The result is empty if a choice would be a guess.
    """
    rules: dict[str, str] = {}
    # An optimizer's state follows its parameters, so it needs no rule of its own.
    missing = [name for name in missing if "/state/" not in name]
    while len(rules) < _RULES:
        wanted = set(missing)
        best: dict[str, str] = {}
        for old, new in sorted(_prefix_pairs(missing, unused), key=lambda pair: len("".join(pair))):
            moved = {name: new + name[len(old) :] for name in unused if starts_with(name, old)}
            hits = {name: result for name, result in moved.items() if result in wanted}
            if (
                len(hits) > len(best)
                and not any(starts_with(name, old) for name in matched)
                and not _renumbers(old, new)
            ):
                best, rule = hits, (old, new)
        if not best:
            break
        endings = [name[len(rule[0]) :] for name in best]
        if _is_ambiguous(rule[0], endings, unused) or _is_ambiguous(rule[1], endings, missing):
            return {}
        rules[rule[0]] = rule[1]
        found = set(best.values())
        missing = [name for name in missing if name not in found]
        unused = [name for name in unused if name not in best]
    return rules


def _renumbers(old: str, new: str) -> bool:
    """Return whether two prefixes differ only in their digits.

    Such a rename is never suggested: the layers that seem to match may be the wrong ones too.
    """
    return re.sub(r"\d+", "0", old) == re.sub(r"\d+", "0", new)


def _is_ambiguous(prefix: str, endings: list[str], names: list[str]) -> bool:
    """Return whether some other prefix among ``names`` is also followed by all these endings."""
    known, ending = set(names), max(endings, key=len)
    others = {name.removesuffix(ending) for name in names if name.endswith(ending)} - {prefix}
    return any(all(other + ending in known for ending in endings) for other in others)


def _prefix_pairs(missing: list[str], unused: list[str]) -> set[tuple[str, str]]:
    """Return the ``(old, new)`` prefixes of unused and missing names that share an ending."""
    by_ending = defaultdict(list)
    for name in unused:
        words = _words(name)
        for start in range(len(words)):
            by_ending["".join(words[start:])].append("".join(words[:start]))
    pairs: set[tuple[str, str]] = set()
    for name in missing[:: max(1, len(missing) // _SAMPLES)]:
        words = _words(name)
        for start in range(len(words)):  # The longest ending that an unused name shares.
            if prefixes := by_ending.get("".join(words[start:])):
                new = "".join(words[:start])
                pairs.update((old, new) for old in itertools.islice(prefixes, _CANDIDATES))
                break
    return pairs
