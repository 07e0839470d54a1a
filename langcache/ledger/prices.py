"""List prices from genai-prices, the user's overrides, and the bill for one request."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from langcache.planning.costs import Rates
from langcache.planning.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

MILLION = 1_000_000
SHORT, HOUR, TWELVE_HOURS = 0, 3600, 43_200  # SHORT stands for any provider's default lifetime
# Dated and time-of-day prices change on a quarter of an hour.
PRICE_PERIOD_S = 900
# As a multiple of input; genai-prices has no such rate.
# https://developers.openai.com/api/docs/guides/prompt-caching
TWELVE_HOUR_WRITE = 2.5


@dataclass(frozen=True, kw_only=True)
class Price:
    """US dollars for a million tokens. What is left out keeps its listed ratio to `input`."""

    input: float | None = None
    output: float | None = None
    read: float | None = None
    write: float | None = None
    write_1h: float | None = None
    write_12h: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (type(value) in (int, float) and 0 <= value < math.inf):
                raise ValueError(f"The price {name} must be a number, 0 or more, not {value!r}.")

    def over(self, listed: "Price") -> "Price":
        scale = self.input / listed.input if self.input is not None and listed.input else 1.0
        scaled = {name: value * scale for name, value in vars(listed).items() if value is not None}
        return Price(**scaled | {k: v for k, v in vars(self).items() if v is not None})

    def rates(self, surcharge: float) -> Rates | None:
        if self.input is None or self.output is None:
            return None
        unit = surcharge / MILLION
        short = self.input if self.write is None else self.write
        writes = {SHORT: short, HOUR: self.write_1h, TWELVE_HOURS: self.write_12h}
        return Rates(
            input=self.input * unit,
            read=(self.input if self.read is None else self.read) * unit,
            output=self.output * unit,
            writes={ttl: price * unit for ttl, price in writes.items() if price is not None},
        )


class Bill(NamedTuple):
    total: float | None = None
    input: float | None = None
    uncached_input: float | None = None
    expected_miss: float | None = None


Overrides = Mapping[str, Price | Mapping[str, float]]
Tiers = list[tuple[int, Rates | None]]  # dearest first, each with the size above which it applies


class Prices:
    """Looks up rates by provider, model, prompt size and time."""

    def __init__(self, overrides: Overrides | None = None) -> None:
        if not isinstance(overrides, Mapping | None):
            raise TypeError('prices must map "model" or "provider:model" to a Price.')
        self._overrides = {name: _price(name, value) for name, value in (overrides or {}).items()}
        self._tiers = lru_cache(1024)(self._look_up)
        _listing("anthropic", "claude")  # loads the table now, not inside the first model call

    def rates(self, provider: str, model: str, tokens: int, at: float) -> Rates | None:
        """The standard rates for a prompt of `tokens`, or `None` if the model is not priced."""
        return _tier(self._tiers(provider, model, at // PRICE_PERIOD_S), tokens)

    def thresholds(self, provider: str, model: str, at: float) -> list[int]:
        """The prompt sizes above which the whole request gets dearer, ascending."""
        return [size for size, _ in self._tiers(provider, model, at // PRICE_PERIOD_S)][-2::-1]

    def bill(self, provider: str, model: str, usage: Usage, at: float, ttl: int | None) -> Bill:
        """Price `usage`. Writes whose lifetime the provider does not state are of `ttl`."""
        context = tuple(usage.tier.items())
        tiers = self._tiers(provider, model, at // PRICE_PERIOD_S, context, usage.surcharge)
        tokens, output = max(0, usage.input), max(0, usage.output)
        if (rates := _tier(tiers, tokens)) is None:
            return Bill(usage.charged_usd)
        read, written = usage.billable()
        spent = rates.prompt_cost(tokens, read, written, ttl)
        for lifetime, count in usage.written_by_ttl.items():
            spent += min(count, written) * (rates.write(lifetime) - rates.write(ttl))
        uncached, rest = tokens * rates.input, output * rates.output
        if usage.extras:
            input_extra, other_extra = _extras(provider, model, usage, at)
            spent, uncached, rest = spent + input_extra, uncached + input_extra, rest + other_extra
        if usage.charged_usd is not None and spent + rest:
            share = usage.charged_usd / (spent + rest)
            spent, uncached, rest = spent * share, uncached * share, rest * share
        miss = None if usage.read is None else rates.miss_cost(read, ttl)
        return Bill(usage.charged_usd or spent + rest, spent, uncached, miss)

    def _look_up(
        self,
        provider: str,
        model: str,
        period: float,
        context: tuple[tuple[str, str], ...] = (),
        surcharge: float = 1.0,
    ) -> Tiers:
        listed = _listed(provider, model, period * PRICE_PERIOD_S, dict(context))
        override = self._overrides.get(f"{provider}:{model}") or self._overrides.get(model)
        if override:
            listed = (
                [(0, override.over(listed[-1][1]))]
                if override.input is not None
                else [(size, override.over(price)) for size, price in listed]
            )
        return [(size, price.rates(surcharge)) for size, price in listed]


def _price(name: str, value: Price | Mapping[str, float]) -> Price:
    if isinstance(value, Price):
        return value
    valid = [field.name for field in fields(Price)]
    if not isinstance(value, Mapping) or set(value) - set(valid):
        raise ValueError(f"prices[{name!r}] must be a Price, or a dict with keys from {valid}.")
    return Price(**value)


def _tier(tiers: Tiers, tokens: int) -> Rates | None:
    for size, rates in tiers:
        if tokens > size:
            return rates
    return tiers[-1][1]


def _listing(provider: str, model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, provider, None)[1]
    except LookupError:
        return None


def _listed(provider: str, model: str, at: float, context: Any) -> list[tuple[int, Price]]:
    if (listing := _listing(provider, model)) is None:
        return [(0, Price())]
    listed = listing.get_prices(datetime.fromtimestamp(at, UTC), context)
    entries = {
        "input": listed.input_mtok,
        "output": listed.output_mtok,
        "read": listed.cache_read_mtok,
        "write": listed.cache_write_mtok,
        "write_1h": listed.cache_write_1h_mtok,
    }
    sizes = {tier.start for entry in entries.values() for tier in getattr(entry, "tiers", ())}
    tiers = []
    for size in sorted({0, *sizes}, reverse=True):
        price = Price(**{name: _above(size, entry) for name, entry in entries.items()})
        if price.input and price.write:
            price = replace(price, write_12h=price.input * TWELVE_HOUR_WRITE)
        tiers.append((size, price))
    return tiers


def _above(size: int, entry: Any) -> float | None:
    if hasattr(entry, "tiers"):
        entry = [entry.base, *(tier.price for tier in entry.tiers if tier.start <= size)][-1]
    return None if entry is None else float(entry)


def _extras(provider: str, model: str, usage: Usage, at: float) -> tuple[float, float]:
    """What searches, audio and the like add to the price of the input, and of the rest."""
    import genai_prices

    def price(**extras: int) -> tuple[float, float]:
        counts = genai_prices.Usage(
            input_tokens=usage.input,
            output_tokens=usage.output,
            cache_read_tokens=usage.billable()[0],
            **extras,
        )
        cost = genai_prices.calc_price(
            counts,
            model,
            provider_id=provider,
            genai_request_timestamp=datetime.fromtimestamp(at, UTC),
        )
        return float(cost.input_price), float(cost.total_price - cost.input_price)

    try:
        (input_with, rest_with), (input_without, rest_without) = price(**usage.extras), price()
    except (LookupError, ValueError):  # priced only by the user, or counts that do not add up
        return 0.0, 0.0
    return input_with - input_without, rest_with - rest_without
