"""Every policy's cost for the same traffic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from langcache.replay.baselines import fixed_cost, floor_cost, separate_heads
from langcache.replay.traffic import Conversation
from langcache.replay.worker import PolicyCost, planned_cost

PASSES = 2
"""How many times `replay` reports each request as done."""


@dataclass(frozen=True, slots=True)
class Totals:
    """Input costs, in the unit of the conversations' rates."""

    uncached: float
    stock_short: float
    stock_long: float
    langcache: PolicyCost
    keep_alive: PolicyCost
    floor: float


def replay(
    conversations: Sequence[Conversation],
    advance: Callable[[int], object] = lambda requests: None,
) -> Totals:
    """Simulate the traffic. `advance` is told how many more requests are done."""
    uncached = short = long = floor = 0.0
    for each in separate_heads(conversations):
        uncached += each.rates.input * sum(request.tokens for request in each.requests)
        short += fixed_cost(each, each.ttls[0])
        long += fixed_cost(each, each.ttls[-1])
        floor += floor_cost(each)
    default = planned_cost(conversations, keep_alive=False, advance=advance)
    pinged = planned_cost(conversations, keep_alive=True, advance=advance)
    return Totals(uncached, short, long, default, pinged, floor)
