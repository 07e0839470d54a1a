"""List prices from genai-prices, the user's overrides, and the bill for one request."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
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
# https://platform.claude.com/docs/en/about-claude/pricing
HOUR_WRITE, REGIONAL_SURCHARGE = 2.0, 1.1
REGIONAL = "@regional"
"""After a provider's name: its listed prices, with the surcharge."""
IMPLICIT = {"cache": "implicit"}
"""The tier of a request that Qwen's automatic cache served."""
SELLERS = {"bedrock": "aws", "vertex": "google", "google_genai": "google", "azure_openai": "azure"}
"""genai-prices' names, where the ledger's differ."""
# Input and output in Singapore; genai-prices has no list for DashScope.
# https://www.alibabacloud.com/help/en/model-studio/explicit-cache-qwen4
QWEN = {"qwen4-max": (1.5, 4.5)}
# For a million tokens an hour. https://ai.google.dev/gemini-api/docs/pricing
GEMINI_STORAGE = {"flash": 1.0, "pro": 4.5}
SATURDAY = 5
# Multiples of the standard price, where genai-prices has no list for a tier.
# https://ai.google.dev/gemini-api/docs/pricing and https://aws.amazon.com/bedrock/pricing/
SERVICE_TIERS = {
    ("google", "flex"): 0.5,
    ("google", "priority"): 1.8,
    ("aws", "flex"): 0.5,
    ("aws", "priority"): 1.75,
}
STANDARD_TIER = re.compile(r"default|standard|auto|on_demand|implicit|.*unspecified")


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
        """Fill in what this price leaves out from `listed`, scaled to this `input`."""
        scale = self.input / listed.input if self.input is not None and listed.input else 1.0
        scaled = {name: value * scale for name, value in vars(listed).items() if value is not None}
        return Price(**scaled | {k: v for k, v in vars(self).items() if v is not None})

    def rates(self, surcharge: float) -> Rates | None:
        """Convert to dollars a token. `None` unless input and output both have a price."""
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
    """What one request cost, in dollars."""

    total: float | None = None
    input: float | None = None
    uncached_input: float | None = None
    expected_miss: float | None = None
    left_out: str | None = None
    """The fees and tiers that have no known price."""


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
        """Look up the standard rates for a prompt of `tokens`. `None` for an unpriced model."""
        return _tier(self._tiers(provider, model, at // PRICE_PERIOD_S), tokens)

    def thresholds(self, provider: str, model: str, at: float) -> list[int]:
        """List the prompt sizes above which the whole request gets dearer, ascending."""
        return [size for size, _ in self._tiers(provider, model, at // PRICE_PERIOD_S)][-2::-1]

    def bill(self, provider: str, model: str, usage: Usage, at: float, ttl: int | None) -> Bill:
        """Price `usage`. Writes whose lifetime the provider does not state are of `ttl`."""
        context = tuple(usage.tier.items())
        tiers = self._tiers(provider, model, at // PRICE_PERIOD_S, context, usage.surcharge)
        tokens, output = max(0, usage.input), max(0, usage.output)
        charged = usage.charged_usd if (usage.charged_usd or 0) >= 0 else None
        if (rates := _tier(tiers, tokens)) is None:
            return Bill(charged)
        read, spent = max(0, min(usage.read or 0, tokens)), rates.input_cost(usage, ttl)
        uncached, rest = tokens * rates.input, output * rates.output
        left_out = [*_tier_price(provider, model, at // PRICE_PERIOD_S, context)[1]]
        if usage.extras:
            input_extra, other_extra = _media(provider, model, usage, at)
            spent, uncached = max(0.0, spent + input_extra), max(0.0, uncached + input_extra)
            rest = max(0.0, rest + other_extra)
        for unit, count in usage.extras.items():
            if not unit.endswith("_tokens"):
                fee = _fee(provider, model, unit, at)
                rest += count * (fee or 0.0)
                left_out += [unit] * (fee is None)
        miss = None if usage.read is None else rates.miss_cost(read, ttl)
        if charged is None:
            return Bill(spent + rest, spent, uncached, miss, ", ".join(left_out) or None)
        share = charged / (spent + rest) if spent + rest else 1.0
        return Bill(charged, spent * share, uncached * share, miss)

    def _look_up(
        self,
        provider: str,
        model: str,
        period: float,
        context: tuple[tuple[str, str], ...] = (),
        surcharge: float = 1.0,
    ) -> Tiers:
        surcharge *= REGIONAL_SURCHARGE if provider.endswith(REGIONAL) else 1.0
        provider, _, region = provider.partition("@")
        if provider == "qwen":
            listed = [(0, _qwen(model, region, dict(context) == IMPLICIT))]
        else:
            listed = _listed(provider, model, period * PRICE_PERIOD_S, dict(context))
            surcharge *= _tier_price(provider, model, period, context)[0]
        override = self._overrides.get(f"{provider}:{model}") or self._overrides.get(model)
        if provider == "vertex" and "gemini" in model:  # as its LangChain class is named
            override = self._overrides.get(f"google_genai:{model}") or override
        if override:
            listed = (
                [(0, override.over(listed[-1][1]))]
                if override.input is not None
                else [(size, override.over(price)) for size, price in listed]
            )
        return [(size, price.rates(surcharge)) for size, price in listed]


def seller_of(url: str) -> str | None:
    """Tell whose price list applies at an address, by genai-prices' own patterns."""
    from genai_prices.data_snapshot import get_snapshot

    sellers = (each.id for each in get_snapshot().providers if re.match(each.api_pattern, url))
    return next(sellers, None)


def storage_rate(model: str) -> float | None:
    """Look up what Gemini charges to hold one token for a second."""
    prices = (price for family, price in GEMINI_STORAGE.items() if family in model)
    return next((price / MILLION / HOUR for price in prices), None)


def qwen_version(model: str) -> float:
    """Read a Qwen model's version. A name without one counts as 3."""
    found = re.search(r"qwen(\d(?:\.\d+)?)", model)
    return float(found[1]) if found else 3.0


def qwen_reads(model: str) -> tuple[float, float]:
    """Give the price of a read, as a multiple of input, with a marker and without."""
    return (0.05, 0.05) if qwen_version(model) >= 4 else (0.1, 0.2)


def _qwen(model: str, region: str, implicit: bool) -> Price:
    """Without a known price, only ratios, for a user's own `input` to scale."""
    ratios = Price(input=1, read=qwen_reads(model)[implicit], write=1.25, write_1h=HOUR_WRITE)
    if region or (known := QWEN.get(model.rpartition("/")[2])) is None:
        return ratios
    return Price(input=known[0], output=known[1]).over(ratios)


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

    # A gateway or an ARN puts a path before the name.
    for name in dict.fromkeys([model, model.rpartition("/")[2]]):
        with suppress(LookupError):
            return get_snapshot().find_provider_model(name, None, _seller(provider), None)[1]
    return None


def _seller(provider: str) -> str:
    name = provider.partition("@")[0]
    return SELLERS.get(name, name)


def _moment(provider: str, at: float) -> datetime:
    """DeepSeek has no peak hours at weekends, which genai-prices does not know."""
    moment = datetime.fromtimestamp(at, UTC)
    off_peak = provider == "deepseek" and moment.weekday() >= SATURDAY
    return moment.replace(hour=12) if off_peak else moment


def _listed(provider: str, model: str, at: float, context: Any) -> list[tuple[int, Price]]:
    if (listing := _listing(provider, model)) is None:
        return [(0, Price())]
    listed = listing.get_prices(_moment(provider, at), context)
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
        if price.input and price.write and not price.write_1h and "claude" in model:
            price = replace(price, write_1h=price.input * HOUR_WRITE)  # resellers' lists lack it
        if price.read and price.write is None and "amazon.nova" in model:
            price = replace(price, write=0.0)  # https://aws.amazon.com/bedrock/pricing/
        tiers.append((size, price))
    return tiers


def _above(size: int, entry: Any) -> float | None:
    if hasattr(entry, "tiers"):
        entry = [entry.base, *(tier.price for tier in entry.tiers if tier.start <= size)][-1]
    return None if entry is None else float(entry)


@lru_cache(1024)
def _tier_price(
    provider: str, model: str, period: float, context: tuple[tuple[str, str], ...]
) -> tuple[float, tuple[str, ...]]:
    """The multiple for the tiers that genai-prices lacks, and those that have no known price."""
    at, multiple, unknown = period * PRICE_PERIOD_S, 1.0, []
    for name, value in context:
        if STANDARD_TIER.fullmatch(value):
            continue
        if _listed(provider, model, at, {name: value}) == _listed(provider, model, at, None):
            if known := SERVICE_TIERS.get((_seller(provider), value)):
                multiple *= known
            else:
                unknown.append(f"{name} {value}")
    return multiple, tuple(unknown)


def _fee(provider: str, model: str, unit: str, at: float) -> float | None:
    """The price of one search, or of another use of a hosted tool."""
    listing = _listing(provider, model)
    listed = vars(listing.get_prices(_moment(provider, at))) if listing else {}
    for_1000 = _above(0, listed.get(f"{unit}_kcount"))
    return None if for_1000 is None else for_1000 / 1000


def _media(provider: str, model: str, usage: Usage, at: float) -> tuple[float, float]:
    """What tokens of audio and images add to the price of the input, and of the rest."""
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
            provider_id=_seller(provider),
            genai_request_timestamp=_moment(provider, at),
            price_context=usage.tier,
        )
        return float(cost.input_price), float(cost.total_price - cost.input_price)

    media = {unit: count for unit, count in usage.extras.items() if unit.endswith("_tokens")}
    if not media:
        return 0.0, 0.0
    try:
        (input_with, rest_with), (input_without, rest_without) = price(**media), price()
    except (LookupError, ValueError):  # priced only by the user, or counts that do not add up
        return 0.0, 0.0
    scale = _tier_price(provider, model, at // PRICE_PERIOD_S, tuple(usage.tier.items()))[0]
    scale *= REGIONAL_SURCHARGE if provider.endswith(REGIONAL) else 1.0
    return (input_with - input_without) * scale, (rest_with - rest_without) * scale
