"""Decides whether a history is compacted before its cache entry lapses."""

from typing import Literal, NamedTuple


class Lapse(NamedTuple):
    """What a compaction during a pause costs, part by part."""

    warm_summary: float
    cold_summary: float
    rewrite: float
    """Of the history that is left."""

    def value(self, chance: float) -> float:
        """Price the better of compacting now and of doing so on a late return."""
        return min(self.warm_summary, chance * self.cold_summary) + chance * self.rewrite


def before_lapse(
    costs: Lapse, *, ever: float, soon: float, ping_cost: float | None
) -> Literal["compact", "ping", "lapse"]:
    """Decide what to do as the entry of a history that is ripe for compaction lapses.

    `ever` is the chance that the conversation returns, and `soon` that it does within the time
    that one ping buys. `ping_cost` is `None` where no ping is allowed.
    """
    if ping_cost is not None:
        later = max(0.0, ever - soon) / (1 - soon) if soon < 1 else 0.0
        if ping_cost + (1 - soon) * costs.value(later) < costs.value(ever):
            return "ping"
    return "compact" if costs.warm_summary < ever * costs.cold_summary else "lapse"
