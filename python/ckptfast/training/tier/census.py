"""Rank 0's account of what the nodes hold, and of which steps are whole across them. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptfast.errors import CoordinationError
from ckptfast.format.schema import Summary
from ckptfast.ranks.communicator import Scatter, name_ranks
from ckptfast.runs.local_records import NodeRecord
from ckptfast.runs.order import Commit
from ckptfast.training.tier.placement import ROOT, place_repairs

Inventories = Mapping[int, Mapping[str, Any]]
"""By leader, what ``Shelf.inventory`` gave."""


@dataclass
class Stock:
    """One save."""

    save_id: str
    summary: Summary
    holders: dict[int, list[int]]
    """By unit, the nodes that have it."""

    @property
    def commit(self) -> Commit:
        s = self.summary
        return Commit(s.step or 0, s.sequence, s.finite, s.run_id, s.metrics, s.partial)

    def missing(self) -> list[int]:
        units = range(ROOT, self.summary.world_size if self.save_id else 0)
        return [unit for unit in units if not self.holders.get(unit)]


@dataclass
class Census:
    nodes: list[int]
    run: str | None = None
    whole: list[Stock] = field(default_factory=list)
    """Oldest first."""
    flaws: dict[int, str] = field(default_factory=dict)
    """By step, why it is not whole."""
    is_damaged: bool = False
    """Whether a flaw is more than a file that is missing."""
    has_committed: bool = False
    """Whether some node says that a save has once been whole."""
    strays: list[int] = field(default_factory=list)
    """The steps of other runs, and of other lines of this one."""
    next_sequence: int = 1

    def shapes(self) -> dict[int, bool]:
        """By step, whether it is a folder."""
        return {stock.commit.step: bool(stock.save_id) for stock in self.whole}

    def discard(self, stock: Stock, copies: list[tuple[int, int]], cause: str) -> None:
        """Give up these damaged copies, each a unit and a node. If none is named, the save."""
        self.is_damaged = True
        known = [(unit, node) for unit, node in copies if node in stock.holders.get(unit, ())]
        for unit, node in set(known):
            stock.holders[unit].remove(node)
        if not known or stock.missing():
            self.whole.remove(stock)
            self.flaws[stock.commit.step] = cause

    def orders(self, ranks: int, copies: int) -> Scatter:
        """For each rank and each whole save: the units that it answers for, and those to fetch."""
        orders = Scatter([[[], []] for _ in self.whole] for _ in range(ranks))
        for at, stock in enumerate(self.whole):
            for unit, holders in stock.holders.items():
                for turn, node in enumerate(holders):
                    orders[node][at][0].append([unit, turn])
            for node, pulls in place_repairs(stock.holders, self.nodes, copies).items():
                orders[node][at][1] = pulls
        return orders


def take(inventories: Inventories, run: str | None, belongs: Callable[[Summary], bool]) -> Census:
    """Of the nodes whose folders are those of ``run``, and the saves that ``belongs`` accepts."""
    census = Census(list(inventories), run)
    stocks: dict[tuple[str, int | None], Stock] = {}
    shards: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    strays, problems, finished = set(), {}, set()
    for node, found in inventories.items():
        note = found["note"] and NodeRecord(*found["note"])
        is_ours = bool(note) and note.run == run
        for save_id, fields in found["roots"]:
            summary = Summary.from_json(fields)
            if is_ours and belongs(summary):
                new = Stock(save_id, summary, {ROOT: []})
                stocks.setdefault((save_id, summary.sequence), new).holders[ROOT].append(node)
            else:
                strays.add(summary.step or 0)
        if is_ours:
            census.has_committed |= note.committed
            problems.update(found["problems"])
            finished.update(found["finished"])
            for save_id, ranks in found["shards"]:
                for rank in ranks:
                    shards[save_id][rank].append(node)
    census.strays, census.is_damaged = sorted(strays), bool(problems)
    by_step: dict[int, Stock] = {}
    for stock in sorted(stocks.values(), key=lambda s: (s.summary.sequence, s.summary.created)):
        step = stock.commit.step
        # One more than that may have been committed on nodes that are not here.
        census.next_sequence = (stock.summary.sequence or 0) + 2
        stock.holders |= shards.get(stock.save_id, {})
        if missing := stock.missing():
            lack = f"no node has the shard of {name_ranks(missing)}"
            census.flaws[step] = problems.get(step, lack)
        else:
            by_step.pop(step, None)
            by_step[step] = stock
            census.flaws.pop(step, None)
    census.whole = list(by_step.values())
    problems = dict.fromkeys(finished - strays, "no node has its root") | problems
    census.flaws = {s: cause for s, cause in problems.items() if s not in by_step} | census.flaws
    return census


def take_without_directory(inventories: Inventories) -> Census:
    """Nothing says which run is meant, so there must be only one that can be continued."""
    by_run: dict[str, dict[int, Mapping[str, Any]]] = defaultdict(dict)
    for node, found in inventories.items():
        if found["note"] and NodeRecord(*found["note"]).directory is None:
            by_run[NodeRecord(*found["note"]).run][node] = found
    counts = {run: take(own, run, lambda _: True) for run, own in by_run.items()}
    whole = [census for census in counts.values() if census.whole]
    if len(whole) > 1:
        first, second = (name_ranks(census.nodes) for census in whole[:2])
        raise CoordinationError(
            f"The local folders hold two runs: one on the nodes of {first}, and one on those of "
            f"{second}. Delete the folders of the run that you do not want to continue."
        )
    chosen = whole or [census for census in counts.values() if census.has_committed]
    return take(inventories, next((c.run for c in chosen or counts.values()), None), lambda _: True)
