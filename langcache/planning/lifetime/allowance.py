"""The cap on what pings may lose, net of the misses that they avoid, in any 24 hours."""

from msgspec import Struct

from langcache.planning.rules import DAY
from langcache.planning.tables import Table, Update

PERIOD_S = 600
"""Sums are kept by period, so that the record stays small however many pings there are."""
PERIODS = DAY // PERIOD_S + 1


class Allowance(Struct, frozen=True):
    """What keep-alive has spent and saved lately."""

    periods: dict[int, tuple[float, float]] = {}
    """Dollars spent and dollars avoided, by period."""

    def add(self, now: float, spent: float = 0.0, avoided: float = 0.0) -> "Allowance":
        """Add dollars to the current period, and forget the periods over a day old."""
        period = int(now // PERIOD_S)
        before = self.periods.get(period, (0.0, 0.0))
        periods = {p: sums for p, sums in self.periods.items() if p > period - PERIODS}
        return Allowance(periods | {period: (before[0] + spent, before[1] + avoided)})

    def loss(self, now: float) -> float:
        """Find the most lost since any moment of the last day, so old gains buy no new losses."""
        worst = later = 0.0
        for period in sorted(self.periods, reverse=True):
            if period > now // PERIOD_S - PERIODS:
                spent, avoided = self.periods[period]
                worst = max(worst, later + spent)
                later += spent - avoided
        return worst


ALLOWANCES = Table("allowance", Allowance, capacity=1, lifetime=2 * DAY)
ALLOWANCE = b"pings"


def book(now: float, spent: float = 0.0, avoided: float = 0.0) -> Update:
    """Make the update that adds dollars to the allowance."""
    return ALLOWANCES.change(ALLOWANCE, lambda old: (old or Allowance()).add(now, spent, avoided))
