"""What the ranks say to each other during a collective save, in order."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptfast.errors import CoordinationError
from ckptfast.format.container import digest
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.format.sharded import merge
from ckptfast.ranks.communicator import Communicator, Scatter, disagreement
from ckptfast.saving.planner import WritePlan, make_plan

if TYPE_CHECKING:
    from ckptfast.saving.holdings import Assignment, Holdings

_PLANS_KEPT = 4


class Agreed(NamedTuple):
    """A plan as a rank remembers it. It holds numbers and names only, and no tensor."""

    token: str
    """Equal on the ranks that have the same plan."""
    assignment: Assignment
    plan: WritePlan | None
    """On rank 0."""


def remembered(comm: Communicator, key: str) -> Agreed | None:
    plans: dict[str, Agreed] = comm.plans
    return plans.get(key)


def exchange(
    comm: Communicator, terms: Mapping[str, Any], value: Any, decide: Callable[[list[Any]], Any]
) -> Any:
    """``comm.exchange``, which first checks that all ranks make the same save."""

    def check_and_decide(values: list[Any]) -> Any:
        for number, what in enumerate(terms):
            if complaint := disagreement([theirs[number] for theirs, _ in values], what):
                raise CoordinationError(complaint)
        return decide([value for _, value in values])

    return comm.exchange([list(terms.values()), value], check_and_decide)


def plan_holds(tokens: Sequence[str | None]) -> bool:
    """Whether every rank remembers the same plan for the tensors that it has now."""
    return len(set(tokens)) == 1 and None not in tokens


def agree_on_plan(comm: Communicator, holdings: Holdings, described: str, key: str) -> Agreed:
    plan = None

    def decide(values: list[Any]) -> Scatter:
        nonlocal plan
        digests = [described for described, _ in values]
        owners = {described: rank for rank, described in enumerate(digests)}
        descriptions = {d: comm.fetch(f"description/{d}", rank) for d, rank in owners.items()}
        plan, orders = make_plan(digests, [held for _, held in values], descriptions)
        for name, class_orders in orders.by_class.items():
            comm.post(f"orders/{name}", class_orders)
        token = secrets.token_hex(8)
        return Scatter([token, row] for row in orders.by_rank)

    comm.post(f"description/{described}", holdings.description, once=True)
    token, row = comm.exchange([described, holdings.holdings], decide)
    agreed = Agreed(token, holdings.assignment(comm.fetch(f"orders/{described}", 0), row), plan)
    plans = comm.plans
    plans.pop(key, None)
    plans[key] = agreed
    if len(plans) > _PLANS_KEPT:
        del plans[next(iter(plans))]
    return agreed


def find_diverged(comm: Communicator, hashes: Mapping[tuple[int, str], dict[int, str]]) -> set[int]:
    """The slots whose replicas differ anywhere. ``hashes`` is by leader and topic, then by slot.

    A rank reads one digest for each topic from that topic's leader, and more only if it differs.
    """
    own = {key: list(by_slot.items()) for key, by_slot in hashes.items()}
    sums = {key: digest(encode_json(sorted(items))).hex() for key, items in own.items()}
    led = {topic: total for (leader, topic), total in sums.items() if leader == comm.rank}
    for topic in led:
        comm.post(f"hashes/{comm.rank}/{topic}", own[comm.rank, topic])
    if led:
        comm.post(f"sums/{comm.rank}", led)
    leaders = {leader for leader, _ in own} - {comm.rank}
    theirs = {leader: comm.fetch(f"sums/{leader}", leader) for leader in sorted(leaders)}
    differing = 0
    for (leader, topic), total in sums.items():
        if leader != comm.rank and theirs[leader][topic] != total:
            for slot, value in comm.fetch(f"hashes/{leader}/{topic}", leader):
                differing |= (hashes[leader, topic][slot] != value) << slot
    bits = bin(comm.union(differing))[:1:-1]
    return {slot for slot, bit in enumerate(bits) if bit == "1"}


def post_outline(comm: Communicator, outline: Node, leader: int) -> str:
    """Leave an outline for rank 0 under the digest returned, sharing it with similar ranks."""
    name = digest(encode_json(outline)).hex()
    if leader != comm.rank:
        theirs = comm.fetch(f"outline-of/{leader}", leader)
        if theirs == name:
            return name
        outline = merge.mask(outline, fetch_outline(comm, theirs, leader))
        name = digest(encode_json(outline)).hex()
    comm.post(f"outline/{name}", outline, once=True)
    if leader == comm.rank:
        comm.post(f"outline-of/{leader}", name)
    return name


def fetch_outline(comm: Communicator, name: str, rank: int) -> Node:
    return comm.fetch(f"outline/{name}", rank)
