"""List prices: genai-prices, and a small table for what it lacks."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import genai_prices
from genai_prices.types import ModelInfo, Provider

# https://developers.openai.com/api/docs/guides/prompt-caching: 2.5x, where 30 minutes cost 1.25x.
OPENAI_12H_SURCHARGE = 1.25


@dataclass(frozen=True, slots=True)
class Usage:
    """A prompt's tokens. `read` and `write` are parts of `input`, and `long_write` of `write`."""

    input: int
    read: int = 0
    write: int = 0
    long_write: int = 0
    long_ttl: str | None = None

    @property
    def plain(self) -> int:
        return self.input - self.read - self.write

    @property
    def claude_split(self) -> dict[str, int]:
        return {
            "ephemeral_5m_input_tokens": self.write - self.long_write,
            "ephemeral_1h_input_tokens": self.long_write,
        }


@dataclass(frozen=True)
class Bill:
    """A cost. `units` is the input's, in tokens of plain input at the model's lowest tier."""

    input_usd: float = 0.0
    output_usd: float = 0.0
    units: float = 0.0

    def __add__(self, other: "Bill") -> "Bill":
        return Bill(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def times(self, factor: float) -> "Bill":
        """Apply a surcharge, which leaves the units as they are."""
        return Bill(self.input_usd * factor, self.output_usd * factor, self.units)


@lru_cache(maxsize=256)
def listing(seller: str, model: str) -> tuple[Provider, ModelInfo] | None:
    """Find a model in genai-prices."""
    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model, provider_id=seller)
    except LookupError:
        return None
    return found.provider, found.model


def list_price(
    seller: str, model: str, usage: Usage, output: int, at: float, context: Any = None
) -> Bill:
    """The bill at list prices. A model that has none is free, and only its reads save units."""
    if not listing(seller, model):
        return Bill(units=usage.input - usage.read)

    def price(**counts: int) -> Any:
        return genai_prices.calc_price(
            genai_prices.Usage(**counts),
            model,
            provider_id=seller,
            genai_request_timestamp=datetime.fromtimestamp(at, UTC),
            price_context=context,
        )

    counts = {"cache_read_tokens": usage.read, "cache_write_tokens": usage.write}
    if usage.long_ttl == "1h" and usage.long_write:
        counts["cache_write_1h_tokens"] = usage.long_write
    priced = price(input_tokens=usage.input, output_tokens=output, **counts)
    input_usd = float(priced.input_price)
    if usage.long_ttl == "12h" and usage.long_write:
        input_usd += usage.long_write * OPENAI_12H_SURCHARGE * _rate(price, usage.input)
    if "amazon.nova" in model:  # AWS lists its writes at $0, and genai-prices has no such rate
        input_usd -= usage.write * _rate(price, 1)
    unit = _rate(price, 1)
    return Bill(input_usd, float(priced.output_price), input_usd / unit if unit else 0.0)


def _rate(price: Callable[..., Any], size: int) -> float:
    """Dollars for a token of plain input, in a prompt of this size."""
    return float(price(input_tokens=size).input_price) / size
