"""Every policy's cost for the same traffic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from langcache.replay.baselines import fixed_cost, floor_cost, separate_heads
from langcache.replay.traffic import Conversation
from langcache.replay.worker import SETTINGS, PolicyCost, Simulation

RUNS = {"langcache": (False, False)} | SETTINGS
"""The runs of the planner, beginning with the defaults."""


@dataclass(frozen=True, slots=True)
class Totals:
    """Input costs, in the unit of the conversations' rates."""

    uncached: float
    stock_short: float
    stock_long: float
    langcache: PolicyCost
    keep_alive: PolicyCost
    floor: float
    """The least that these prompts could cost, with no compaction."""
    compaction: PolicyCost
    keep_alive_and_compaction: PolicyCost


def replay(
    conversations: Sequence[Conversation],
    advance: Callable[[int], object] = lambda runs: None,
) -> Totals:
    """Simulate the traffic. `advance` is told how many more of `RUNS` are done."""
    uncached = short = long = floor = 0.0
    for each in separate_heads(conversations):
        uncached += each.rates.input * sum(request.tokens for request in each.requests)
        short += fixed_cost(each, each.ttls[0])
        long += fixed_cost(each, each.ttls[-1])
        floor += floor_cost(each)
    simulation, planned = Simulation(conversations), {}
    for name, setting in RUNS.items():
        planned[name] = simulation.cost(*setting)
        advance(1)
    return Totals(uncached, short, long, floor=floor, **planned)
