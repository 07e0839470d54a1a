"""What a steady conversation's input would cost on a model, before any call is made."""

import math
from dataclasses import dataclass

from langcache.planning.costs import Rates
from langcache.providers.base import Dialect
from langcache.providers.named import dialects_named, unpriced
from langcache.providers.prices import MILLION, Prices


@dataclass(frozen=True)
class SteadyConversation:
    """A conversation that grows by the same amount at each turn, after the same pause."""

    prefix_tokens: int
    growth_tokens: int
    turns: int
    pause_s: float

    def sizes(self) -> list[int]:
        """List the tokens of each turn's prompt."""
        return [self.prefix_tokens + turn * self.growth_tokens for turn in range(self.turns)]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What such a conversation's input would cost on one model."""

    provider: str
    model: str
    ttl_s: int
    min_tokens: int
    best_effort: bool
    input_price: float
    """Dollars for a million tokens, uncached."""
    effective_input_price: float
    input_cost_usd: float
    uncached_input_cost_usd: float
    break_even_reads: int | None
    """The reads that repay a write. `None` if the prompt is not cached, or reads are no cheaper."""
    cold_failover_usd: float
    """The input of the last turn, if it arrives here with nothing cached."""
    cold_failover_extra_usd: float
    """How much more that is than reading it all."""


def estimates(name: str, shape: SteadyConversation, prices: Prices, now: float) -> list[Estimate]:
    """Price a conversation at each lifetime on offer. `name` is "model" or "provider:model"."""
    for dialect in dialects_named(name):
        rates = [prices.rates(dialect.price_list, dialect.model, n, now) for n in shape.sizes()]
        if known := [each for each in rates if each]:
            return [_estimate(dialect, ttl, shape, known) for ttl in dialect.rules.ttls]
    raise LookupError(unpriced(name))


def _estimate(
    dialect: Dialect, ttl: int, shape: SteadyConversation, by_turn: list[Rates]
) -> Estimate:
    sizes, warm, cost, uncached = shape.sizes(), 0, 0.0, 0.0
    for size, rates in zip(sizes, by_turn, strict=True):
        cached = size if size >= dialect.rules.min_tokens else 0
        cost += rates.prompt_cost(size, warm, cached - warm, ttl)
        uncached += rates.prompt_cost(size, 0, 0)
        warm = cached if shape.pause_s < ttl else 0
    return Estimate(
        provider=dialect.provider,
        model=dialect.model,
        ttl_s=ttl,
        min_tokens=dialect.rules.min_tokens,
        best_effort=dialect.rules.best_effort,
        input_price=uncached / sum(sizes) * MILLION,
        effective_input_price=cost / sum(sizes) * MILLION,
        input_cost_usd=cost,
        uncached_input_cost_usd=uncached,
        break_even_reads=_break_even(rates, ttl) if cached else None,
        cold_failover_usd=rates.prompt_cost(size, 0, cached, ttl),
        cold_failover_extra_usd=rates.miss_cost(cached, ttl),
    )


def _break_even(rates: Rates, ttl: int) -> int | None:
    premium, saving = rates.write(ttl) - rates.input, rates.input - rates.read
    return max(0, math.ceil(round(premium / saving, 9))) if saving > 0 else None
