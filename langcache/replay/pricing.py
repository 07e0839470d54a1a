"""Gives recorded conversations their prices and TTLs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

from langcache.ledger.prices import HOUR, Prices
from langcache.planning.costs import Rates
from langcache.providers.openai import gpt_rules
from langcache.replay.files import Recorded
from langcache.replay.traffic import Conversation, claude_rates

ASSUMED_READ = 0.1
MAKERS = ("anthropic", "openai", "google", "deepseek")
"""Whose price lists are searched for a model that is named without a provider."""


@dataclass(slots=True)
class Priced:
    conversations: list[Conversation]
    read_price: float | None = None
    """Set if costs are in plain input tokens under Claude's rules, and not in dollars."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Conversations, by the model that has no known price."""


def at_read_price(recorded: Sequence[Recorded], read: float) -> Priced:
    rates = claude_rates(read)
    return Priced([_conversation(each, rates, (300, HOUR)) for each in recorded], read)


def at_list_prices(recorded: Sequence[Recorded], now: float, model: str | None = None) -> Priced:
    """Today's prices of `model` ("name" or "provider:name"), or of each conversation's own."""
    prices, priced = Prices(), Priced([])
    for each in recorded:
        tokens = median_low(request.tokens for request in each.requests)
        routes = _routes(model, None) if model else _routes(each.model, each.provider)
        for provider, name in routes:
            if rates := prices.rates(provider, name, tokens, now):
                ttls = _ttls(provider, name, rates, None if model else each.ttl)
                priced.conversations.append(_conversation(each, rates, ttls))
                break
        else:
            priced.left_out[each.model or "no model"] += 1
    if priced.conversations:
        return priced
    if model:
        raise ValueError(f"No price is known for {model!r}. Try provider:model, or --read-price.")
    return at_read_price(recorded, ASSUMED_READ)


def _routes(model: str | None, provider: str | None) -> list[tuple[str, str]]:
    if not model:
        return []
    prefix, colon, rest = model.partition(":")
    named = [(provider, model)] if provider else [(prefix, rest)] if colon else []
    return named + [(maker, model) for maker in MAKERS]


def _ttls(provider: str, model: str, rates: Rates, logged: int | None) -> tuple[int, ...]:
    if HOUR in rates.writes:
        return 300, HOUR
    if logged and 0 < logged <= HOUR:
        return (logged,)
    return gpt_rules(model).ttls if provider in ("openai", "azure") else (300,)


def _conversation(each: Recorded, rates: Rates, ttls: tuple[int, ...]) -> Conversation:
    return Conversation(each.requests, rates, ttls, each.site, each.threaded, each.first_turn)
