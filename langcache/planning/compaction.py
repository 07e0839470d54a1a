"""When to compact, by expected cost. All sizes are in the provider's tokens."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from langcache.planning.costs import Rates

KEEP_AT_MOST = 0.8
"""Of the lowest threshold."""
TIER_MARGIN = 0.98
"""The newest messages' size is an estimate, and one token too many reprices the whole prompt."""


class Band(NamedTuple):
    early: int
    trigger: int
    keep: int


class Prospect(NamedTuple):
    """A prompt, and what compacting it now would do."""

    tokens: int
    tokens_after: int
    head: int
    """Tools and instructions, which a compaction leaves in the cache."""
    summary: int
    """Its expected length, or 0 where none is written."""
    steps: Sequence[int]
    """By how much the prompt grew at each of its latest calls."""

    @property
    def saving(self) -> int:
        return self.tokens - self.tokens_after


class Lapse(NamedTuple):
    """What a compaction during a pause costs, part by part."""

    warm_summary: float
    cold_summary: float
    rewrite: float
    """Of the history that is left."""

    def value(self, chance: float) -> float:
        """The expected cost of the better of compacting now and of doing so on a late return."""
        return min(self.warm_summary, chance * self.cold_summary) + chance * self.rewrite


def worth_a_cut(band: Band, prospect: Prospect, limit: int) -> bool:
    """Every cut rewrites what it keeps, so small ones in a row cost more than none at all."""
    room = limit - band.keep
    return prospect.saving >= (room / 4 if prospect.tokens_after < limit else room / 2)


def reason_to_compact_early(
    band: Band, prospect: Prospect, rates: Rates, ttl: int, *, cold: bool, tiers: Sequence[int]
) -> str | None:
    """For a prompt between `early` and `trigger`."""
    if not worth_a_cut(band, prospect, band.early):
        return None
    if any(prospect.tokens_after < tier * TIER_MARGIN < prospect.tokens for tier in tiers):
        return "the prompt would cross into a dearer price tier"
    if cold:
        return "the cache is cold anyway"
    # A cycle's mean cost is lowest where the reads that it has piled up equal one compaction.
    step = max(1.0, sum(prospect.steps) / max(1, len(prospect.steps)))
    piled_up = prospect.saving * rates.read * (prospect.saving / step) / 2
    costs = lapse(prospect, rates, ttl)
    if piled_up >= costs.warm_summary + costs.rewrite:
        return "the saving in reads pays for it"
    return None


def last_use(band: Band, prospect: Prospect, rates: Rates, ttl: int) -> bool:
    """Whether the next call is so likely to compact that writing this one's history is waste."""
    if not prospect.steps or not worth_a_cut(band, prospect, band.trigger):
        return False
    staying = sum(prospect.tokens + step < band.trigger for step in prospect.steps)
    return rates.write_gain((staying + 0.5) / (len(prospect.steps) + 1), ttl) < 0


def lapse(prospect: Prospect, rates: Rates, ttl: int) -> Lapse:
    rewrite = rates.miss_cost(max(0, prospect.tokens_after - prospect.head), ttl)
    if not prospect.summary:
        return Lapse(0.0, 0.0, rewrite)
    replaced = prospect.head + prospect.saving + prospect.summary
    return Lapse(
        summary_cost(rates, prospect.tokens, prospect.tokens, prospect.summary),
        summary_cost(rates, replaced, 0, prospect.summary),
        rewrite,
    )


def summary_cost(rates: Rates, tokens: int, read: int, length: int) -> float:
    return rates.prompt_cost(tokens, read, 0) + length * rates.output


def before_lapse(
    costs: Lapse, *, ever: float, soon: float, ping_cost: float | None
) -> Literal["compact", "ping", "lapse"]:
    """What to do as an entry in the band is about to expire.

    `ever` is the chance that the conversation returns, and `soon` that it does within the time
    that one ping buys. `ping_cost` is `None` where no ping is allowed.
    """
    if ping_cost is not None:
        later = max(0.0, ever - soon) / (1 - soon) if soon < 1 else 0.0
        if ping_cost + (1 - soon) * costs.value(later) < costs.value(ever):
            return "ping"
    return "compact" if costs.warm_summary < ever * costs.cold_summary else "lapse"
