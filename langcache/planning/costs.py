"""The one cost model. Every decision and every ledger line is priced here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from langcache.planning.usage import Usage


@dataclass(frozen=True, slots=True)
class Rates:
    """What one token costs on one route, for a prompt of one size."""

    input: float
    read: float
    output: float = 0.0
    writes: Mapping[int, float] = field(default_factory=dict)
    """By TTL in seconds. A write price replaces the input price."""
    short_write: float = field(init=False, repr=False, compare=False)
    """The price of the shortest-lived write, and of any whose TTL has none of its own."""

    def __post_init__(self) -> None:
        price = self.writes[min(self.writes)] if self.writes else self.input
        object.__setattr__(self, "short_write", price)

    def write(self, ttl: int | None = None) -> float:
        """Give the price of a write with this TTL."""
        return self.writes.get(ttl or 0, self.short_write)

    def prompt_cost(self, tokens: int, read: int, written: int, ttl: int | None = None) -> float:
        """Price a prompt of `tokens`, of which some are read, some written and the rest plain."""
        write = self.writes.get(ttl or 0, self.short_write)
        return read * self.read + written * write + (tokens - read - written) * self.input

    def input_cost(self, usage: Usage, ttl: int | None = None) -> float:
        """Price the input that `usage` counts. Writes of no stated lifetime are of `ttl`."""
        (read, written), usual = usage.billable(), self.writes.get(ttl or 0, self.short_write)
        cost = self.prompt_cost(max(0, usage.input), read, written, ttl)
        for lifetime, stated in usage.written_by_ttl.items():
            count = max(0, min(stated, written))
            cost += count * (self.writes.get(lifetime, self.short_write) - usual)
            written -= count
        return cost

    def miss_cost(self, tokens: int, ttl: int | None = None) -> float:
        """Price writing `tokens` again in place of reading them. On Nova that costs nothing."""
        return tokens * max(0.0, self.writes.get(ttl or 0, self.short_write) - self.read)

    def premium(self, ttl: int) -> float:
        """Price what a longer TTL adds to the write of one token."""
        return self.writes.get(ttl, self.short_write) - self.short_write

    def write_gain(self, chance: float, ttl: int | None = None) -> float:
        """Estimate the saving from writing one token that a later request reads with `chance`."""
        return chance * self.miss_cost(1, ttl) - (self.write(ttl) - self.input)
