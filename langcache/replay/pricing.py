"""Gives recorded conversations their prices and TTLs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import median_low

from langcache.planning.costs import Rates
from langcache.providers.named import dialects_named
from langcache.providers.prices import HOUR, Prices
from langcache.replay.traffic import Conversation, Recorded, claude_rates


@dataclass(slots=True)
class Priced:
    """Conversations with their prices, and those that have none."""

    conversations: list[Conversation]
    read_price: float | None = None
    """Set if costs are in plain input tokens under Claude's rules, and not in dollars."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Conversations, by the model that has no known price."""


def at_read_price(recorded: Sequence[Recorded], read: float) -> Priced:
    """Price conversations in plain input tokens, under Claude's rules and this read price."""
    rates = claude_rates(read)
    return Priced([_conversation(each, rates, (300, HOUR)) for each in recorded], read)


def at_list_prices(
    recorded: Sequence[Recorded], prices: Prices, now: float, model: str | None = None
) -> Priced:
    """Price conversations as `model` ("name" or "provider:name") or their own, at `now`."""
    priced = Priced([])
    dialects = cache(lambda names: [each for name in names for each in dialects_named(name)])
    for each in recorded:
        tokens = median_low(request.tokens for request in each.requests)
        for dialect in dialects((model,) if model else _names(each)):
            if rates := prices.rates(dialect.price_list, dialect.model, tokens, now):
                rules = dialect.rules
                ttls = tuple(ttl for ttl in rules.ttls if ttl <= HOUR)  # no default asks for more
                priced.conversations.append(_conversation(each, rates, ttls, not rules.best_effort))
                break
        else:
            priced.left_out[each.model or "no model"] += 1
    return priced


def _names(each: Recorded) -> tuple[str, ...]:
    if not each.model:
        return ()
    return (f"{each.provider}:{each.model}", each.model) if each.provider else (each.model,)


def _conversation(
    each: Recorded, rates: Rates, ttls: tuple[int, ...], pingable: bool = True
) -> Conversation:
    return Conversation(
        each.requests,
        rates,
        ttls,
        each.site,
        first_turn=each.first_turn,
        pingable=pingable,
        weight=each.weight,
    )
