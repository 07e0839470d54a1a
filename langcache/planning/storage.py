"""When a stored prefix, which is paid for by the hour, beats a cache that is free and lossy."""

from typing import NamedTuple

from langcache.planning.costs import Rates
from langcache.planning.rules import HOUR

MEMORY = 4
"""Means follow about this many of the latest requests."""
GAPS_HELD, SHORTEST_HOLD_S = 3, 120


class Demand(NamedTuple):
    """How a prefix, and the shorter ones that it grew from, has been sent again."""

    tokens: int
    last: float
    repeats: int = 0
    gap: float = 0.0
    """Seconds between requests, on average."""
    unread: float = 0.0
    """Tokens that a request repeats and yet pays for in full, on average."""

    def repeated(self, now: float, read: int) -> "Demand":
        weight = 1 / min(self.repeats + 1, MEMORY)
        return Demand(
            self.tokens,
            now,
            self.repeats + 1,
            self.gap + weight * (now - self.last - self.gap),
            self.unread + weight * (max(0, self.tokens - read) - self.unread),
        )


def hold_time(gap: float, rates: Rates, storage: float) -> float:
    """For how long to keep an unused object. Past `input / storage`, a new one costs less."""
    return min(max(GAPS_HELD * gap, SHORTEST_HOLD_S), rates.input / storage, HOUR)


def worth_storing(demand: Demand, now: float, rates: Rates, storage: float) -> bool:
    """`storage` is the price of a token for a second.

    A prefix is expected to come as many times more as it has come so far, this time included.
    """
    gap = max(demand.gap, now - demand.last)
    hold = hold_time(gap, rates, storage)
    if not demand.repeats or gap >= hold:
        return False
    saving = demand.unread * (rates.input - rates.read) - demand.tokens * storage * gap
    return (demand.repeats + 1) * saving > demand.tokens * (rates.input + storage * hold)


def forgone(so_far: int, stored: int, repeated: int, implicit_would_hit: bool) -> int:
    """The tokens lost because an object turns the free cache off for all that follows it.

    Going back costs one miss of the object's size, so it pays once this is larger than that.
    """
    return so_far + repeated - stored if implicit_would_hit else max(0, so_far - stored)
